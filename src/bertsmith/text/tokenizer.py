"""Text to token ids, and back."""

import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import replace
from string import ascii_lowercase, ascii_uppercase
from typing import cast

from bertsmith.errors import InputError, check_range
from bertsmith.files.lines import MAX_TEXT
from bertsmith.notes import note, option
from bertsmith.options import AnyPath
from bertsmith.results import Tokens
from bertsmith.text.spans import Scripts, Spans, Spelling
from bertsmith.text.template import truncate_lengths
from bertsmith.text.vocabulary import CONTINUATION, Vocabulary, plain_backend, without_surrogates
from bertsmith.text.vocabulary_files import open_vocabulary

_MAX_LENGTH = 2**20


class Tokenizer:
    """A model's tokenizer: BERT's WordPiece, or whatever its `tokenizer.json` describes.

    A special token that occurs in a text, such as `[SEP]`, is ordinary text.
    With a vocabulary of BERT-pytorch's kind, it splits text at white space only.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self._backend = plain_backend(vocabulary)
        self.template = vocabulary.template
        self.spelling = Spelling(vocabulary)
        self.scripts = Scripts(vocabulary, self.spelling)
        ids, specials = vocabulary.ids, vocabulary.specials
        self.pad_id = ids[specials.pad]
        self.unk_id = ids.get(specials.unk)  # byte-level BPE may have none
        self.cls_id = ids[specials.cls]
        self.sep_id = ids[specials.sep]
        self.mask_id = ids[specials.mask]

    def __reduce__(self) -> tuple[type["Tokenizer"], tuple[Vocabulary]]:
        return type(self), (self.vocabulary,)

    @classmethod
    def load(cls, source: AnyPath) -> "Tokenizer":
        """Opens a vocabulary.

        Args:
            source: A `vocab.txt`, a pickled `WordVocab`, a vocabulary or model folder, or a name on the hub.

        Returns:
            Its tokenizer.
        """
        return cls(open_vocabulary(source))

    @property
    def vocab(self) -> dict[str, int]:
        """Maps each token to its id."""
        return self.vocabulary.ids

    def __len__(self) -> int:
        return len(self.vocabulary.tokens)

    def encode(self, text: str, pair: str | None = None, *, max_length: int | None = None) -> list[int]:
        """Turns a text into token ids.

        Args:
            text: The text, or the first of a pair.
            pair: The second text.
            max_length: Cut or pad to this many tokens.

        Returns:
            The ids of `[CLS] text [SEP]`, or of `[CLS] text [SEP] pair [SEP]`, in the model's own special tokens.
        """
        return self.tokenize(text, pair, max_length=max_length)["ids"]

    def tokenize(self, text: str, pair: str | None = None, *, max_length: int | None = None) -> Tokens:
        """Turns a text into tokens, with the offsets of each in the text.

        Args:
            text: The text, or the first of a pair.
            pair: The second text.
            max_length: Cut or pad to this many tokens.

        Returns:
            A dict of `tokens`, `ids`, `segments` and `offsets`, and how many tokens were `cut`.
        """
        segments = list(map(self.spans, [text] if pair is None else [text, pair]))
        template, lengths = self.template, [len(segment) for segment in segments]
        if max_length is not None:
            check_range(option("max_length"), max_length, template.size(len(segments)), _MAX_LENGTH)
            lengths = truncate_lengths(lengths, max_length - template.size(len(segments)))
        ids = template.wrap([segment.ids[:length] for segment, length in zip(segments, lengths, strict=True)])
        padding = (max_length or len(ids)) - len(ids)
        ids += [self.pad_id] * padding
        offsets = [(0, 0)] * len(ids)
        for segment, start, length in zip(segments, template.starts(lengths), lengths, strict=True):
            offsets[start : start + length] = segment.offsets[:length]
        return {
            "tokens": [self.vocabulary.tokens[index] for index in ids],
            "ids": ids,
            "segments": template.token_types(lengths) + [0] * padding,
            "offsets": [list(span) for span in offsets],
            "cut": sum(map(len, segments)) - sum(lengths),
        }

    def decode(self, ids: Iterable[int]) -> str:
        """Turns token ids back into text.

        Args:
            ids: The token ids.

        Returns:
            Their text, without `[CLS]`, `[SEP]` and `[PAD]`.
        """
        hidden = {*self.template.ids, self.pad_id}
        shown = [int(index) for index in ids if int(index) not in hidden]
        for index in shown:
            check_range("A token id", index, 0, len(self) - 1)
        if not self.vocabulary.pipeline:
            return self._backend.decode(shown)
        if self._backend.decoder is None:
            return self.spelling.text(shown).strip()
        return self._backend.decoder.decode([self.vocabulary.tokens[index] for index in shown])

    def spans(self, text: str) -> Spans:
        """A text's tokens with their offsets and words, and no special tokens."""
        encoding = self._backend.encode(_validate(text))
        if self.vocabulary.pipeline:
            return Spans.regroup(text, encoding, self.spelling)
        return Spans(encoding.ids, encoding.offsets, cast(list[int], encoding.word_ids))

    def pieces(self, texts: Sequence[str]) -> list[list[int]]:
        """Each text's token ids, with no special tokens. The batch is tokenized on all cores."""
        return [encoding.ids for encoding in self._backend.encode_batch_fast(list(map(_validate, texts)))]


def _validate(text: str) -> str:
    if not isinstance(text, str):
        raise InputError(f"A text is a string, not {repr(text)[:60]}.")
    if len(text) > MAX_TEXT:
        raise InputError(f"One text may have up to {MAX_TEXT:,} characters, and this has {len(text):,}. Split it.")
    return without_surrogates(text)


def lowercase_if_needed(tokenizer: Tokenizer) -> Tokenizer:
    """Turns lower-casing on for a cased vocabulary that has no capitals, such as that of `bert-base-chinese`.

    Every word with a capital would otherwise be unknown. Any other tokenizer is returned as it is.
    """
    vocabulary = tokenizer.vocabulary
    if vocabulary.lowercase or vocabulary.whitespace or vocabulary.pipeline:
        return tokenizer
    if 2 * len(vocabulary.ids.keys() & ascii_uppercase) > len(vocabulary.ids.keys() & ascii_lowercase) > 0:
        return tokenizer
    words = [word for line in vocabulary.lines if (word := line.removeprefix(CONTINUATION)).isalnum()]
    lettered = [word for word in words if word.lower() != word.upper()]
    if not lettered or sum(word != word.lower() for word in lettered) > len(lettered) / 100:
        return tokenizer
    strip_accents = vocabulary.strip_accents
    # Lower-casing strips accents by default, which would make the tokens that have one unreachable.
    if strip_accents is None and not all(unicodedata.is_normalized("NFD", word) for word in words):
        strip_accents = False
    note("Lower-casing the text, as the model's vocabulary has almost no capitals.")
    return Tokenizer(replace(vocabulary, lowercase=True, strip_accents=strip_accents))
