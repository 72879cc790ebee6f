"""Text to token ids, and back."""

from collections.abc import Iterable, Sequence
from typing import cast

from bertsmith.errors import InputError, check_range
from bertsmith.files.lines import MAX_TEXT
from bertsmith.options import AnyPath
from bertsmith.results import Tokens
from bertsmith.text.backend import plain_backend, template_of, without_surrogates
from bertsmith.text.spans import Scripts, Spans, Spelling, regrouped
from bertsmith.text.template import trim_sides
from bertsmith.text.vocabulary import Vocabulary
from bertsmith.text.vocabulary_files import open_vocabulary

_MAX_LENGTH = 2**20


class Tokenizer:
    """A model's tokenizer: BERT's WordPiece, or whatever its `tokenizer.json` describes.

    A special token that is typed in a text, such as `[SEP]`, is ordinary text.
    With a vocabulary of BERT-pytorch's kind, it looks up whatever stands between spaces.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self._backend = plain_backend(vocabulary)
        self.template = template_of(vocabulary)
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
        """From token to id."""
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
        """Turns a text into tokens, and says where each came from.

        Args:
            text: The text, or the first of a pair.
            pair: The second text.
            max_length: Cut or pad to this many tokens.

        Returns:
            A dict of `tokens`, `ids`, `segments` and `offsets`, and how many tokens were `cut`.
        """
        sides = [self.spans(side) for side in ([text] if pair is None else [text, pair])]
        template, lengths = self.template, [len(side) for side in sides]
        if max_length is not None:
            check_range("--max-length", max_length, template.size(len(sides)), _MAX_LENGTH)
            lengths = trim_sides(lengths, max_length - template.size(len(sides)))
        ids = template.wrap([side.ids[:length] for side, length in zip(sides, lengths, strict=True)])
        padding = (max_length or len(ids)) - len(ids)
        ids += [self.pad_id] * padding
        offsets = [(0, 0)] * len(ids)
        for side, start, length in zip(sides, template.starts(lengths), lengths, strict=True):
            offsets[start : start + length] = side.offsets[:length]
        return {
            "tokens": [self.vocabulary.tokens[index] for index in ids],
            "ids": ids,
            "segments": template.segments(lengths) + [0] * padding,
            "offsets": [list(span) for span in offsets],
            "cut": sum(map(len, sides)) - sum(lengths),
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
        """A text's own tokens, with their offsets and words."""
        encoding = self._backend.encode(_checked(text))
        if self.vocabulary.pipeline:
            return regrouped(text, encoding, self.spelling)
        return Spans(encoding.ids, encoding.offsets, cast(list[int], encoding.word_ids))

    def pieces(self, texts: Sequence[str]) -> list[list[int]]:
        """The ids of each text's own tokens, worked out on all cores."""
        return [encoding.ids for encoding in self._backend.encode_batch_fast(list(map(_checked, texts)))]


def _checked(text: str) -> str:
    if not isinstance(text, str):
        raise InputError(f"A text is a string, not {repr(text)[:60]}.")
    if len(text) > MAX_TEXT:
        raise InputError(f"One text may have up to {MAX_TEXT:,} characters, and this has {len(text):,}. Split it.")
    return without_surrogates(text)
