"""Text to token ids and back, counting unknown tokens, and telling whether a text has too many to be readable."""

import unicodedata
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property
from itertools import islice
from string import ascii_lowercase, ascii_uppercase
from typing import TypeVar, cast

from bertsmith.errors import InputError, check_range
from bertsmith.files.lines import MAX_TEXT
from bertsmith.notes import counted, note, option, shortened, warn
from bertsmith.options import AnyPath
from bertsmith.results import Tokens
from bertsmith.text.spans import UNSPACED, Scripts, Spans, Spelling
from bertsmith.text.template import truncate_lengths
from bertsmith.text.vocabulary import CONTINUATION, Vocabulary, plain_backend, without_surrogates
from bertsmith.text.vocabulary_files import open_vocabulary

_MAX_LENGTH = 2**20
BLANK = "The text is blank."
UNREADABLE = "The text is unreadable: the model's vocabulary lacks most of its words, or their script."
# With this fraction of unknown tokens or fewer, a text is readable, and its words need no closer look.
_FEW_UNKNOWN = 0.1
_ROWS_AT_ONCE = 1000
# A long text is judged by this many excerpts of this many characters.
_EXCERPTS, _EXCERPT_LENGTH = 10, 200

# Finding the unknown characters needs offsets, which are slow, so only this much text is searched.
_SAMPLE_CHARACTERS = 500_000
_HIGH_RATE = 0.01
_BATCH_ITEMS, _BATCH_CHARACTERS = 256, 2**18
Item = TypeVar("Item")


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
        return self.assemble(list(map(self.spans, [text] if pair is None else [text, pair])), max_length)

    def assemble(self, segments: Sequence[Spans], max_length: int | None) -> Tokens:
        """Joins a text's `spans`, or those of a pair, with the special tokens."""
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


def why_unreadable(tokenizer: Tokenizer, text: str, ids: Sequence[int] | None = None) -> str | None:
    """`BLANK`, `UNREADABLE`, or None for a readable text. Pass the text's `ids` if they are known."""
    if ids is None:
        (ids,) = tokenizer.pieces([text])
    if not ids or text.isspace():
        return BLANK
    foreign = tokenizer.scripts.foreign_letters(text)
    unknown = ids.count(tokenizer.unk_id) + sum(map(text.count, foreign))
    if unknown <= _FEW_UNKNOWN * len(ids):
        return None
    return UNREADABLE if _is_mostly_unknown(tokenizer, _excerpts(text), foreign) else None


def _excerpts(text: str) -> str:
    step = len(text) // _EXCERPTS
    if step <= _EXCERPT_LENGTH:
        return text
    text = text.strip()
    return " ".join(text[start : start + _EXCERPT_LENGTH] for start in range(0, len(text), step))


def _is_mostly_unknown(tokenizer: Tokenizer, text: str, foreign: set[str]) -> bool:
    """Counts words. Emoji, numbers and punctuation count only in a text that has nothing else."""
    spans = tokenizer.spans(text)
    known_words = unknown_words = known_symbols = unknown_symbols = 0.0
    for place in spans.words():
        word = text[place.start : place.end]
        is_foreign = 2 * sum(character in foreign for character in word) > sum(map(str.isalpha, word))
        is_unknown = is_foreign or tokenizer.unk_id in spans.ids[place.first_token : place.end_token]
        if any(map(str.isalpha, word)):
            size = len(UNSPACED.findall(word)) / 2 or 1  # a Chinese word has about two characters
            unknown_words += size * is_unknown
            known_words += size * (not is_unknown)
        else:
            unknown_symbols += is_unknown
            known_symbols += not is_unknown
    if known_words or unknown_words:
        return unknown_words > known_words
    return unknown_symbols >= known_symbols


def check_readable(tokenizer: Tokenizer, rows: Iterable[Sequence[str]], data: str, model: str) -> None:
    """Refuses data that is all blank, or in which most of the rows that have text are unreadable.

    Each row is a sequence of one text or more. Reading stops once most rows so far are readable.
    """
    step = max(1, len(rows) // _ROWS_AT_ONCE) if isinstance(rows, Sequence) else 1
    remaining = islice(rows, 0, None, step)
    readable = unreadable = blank = 0
    example = ""
    while batch := list(islice(remaining, _ROWS_AT_ONCE)):
        pieces = iter(tokenizer.pieces([_excerpts(text) for row in batch for text in row]))
        for row in batch:
            reasons = [why_unreadable(tokenizer, _excerpts(text), next(pieces)) for text in row]
            if UNREADABLE in reasons:
                unreadable += 1
                example = example or row[reasons.index(UNREADABLE)]
            elif None in reasons or not row:
                readable += 1
            else:
                blank += 1
        if readable >= max(unreadable, 1):
            return
    if unreadable:
        raise InputError(
            f"{model} cannot read {unreadable / (unreadable + readable):.0%} of the texts in {data}, such as "
            f"{shortened(example, 40)!r}: its vocabulary lacks most of their words. Use a model for their "
            "language, such as google-bert/bert-base-chinese, or a multilingual one."
        )
    if blank:
        raise InputError(f"Every text in {data} is blank. Check {option('text_column')}.")


class CountingTokenizer:
    """A tokenizer that counts the unknown tokens in what it is given."""

    def __init__(self, tokenizer: Tokenizer, find_characters: bool = True) -> None:
        self._tokenizer, self._find_characters = tokenizer, find_characters
        self.unknown_tokens = self._tokens = self._sampled = 0
        self._prefetched: dict[str, list[int]] = {}
        self._recent: deque[tuple[str, list[int]]] = deque(maxlen=2)
        self._unknown_characters: Counter[str] = Counter()

    def read_ahead(self, items: Iterable[Item], texts_of: Callable[[Item], Iterable[str]]) -> Iterator[Item]:
        """Yields the items, after tokenizing their texts in batches on all cores, for `pieces` to look up."""
        remaining = iter(items)
        while True:
            batch, texts, size = [], [], 0
            for item in remaining:
                batch.append(item)
                own = list(texts_of(item))
                texts += own
                size += sum(map(len, own))
                if size > _BATCH_CHARACTERS or len(batch) == _BATCH_ITEMS:
                    break
            if not batch:
                return
            self._prefetched = dict(zip(texts, self._tokenizer.pieces(texts), strict=True))
            yield from batch

    def pieces(self, texts: Sequence[str]) -> list[list[int]]:
        """`Tokenizer.pieces`, with the unknown tokens counted."""
        ready = all(text in self._prefetched for text in texts)
        pieces = [self._prefetched[text] for text in texts] if ready else self._tokenizer.pieces(texts)
        for text, ids in zip(texts, pieces, strict=True):
            self._count(text, ids)
        return pieces

    def spans(self, text: str) -> Spans:
        """`Tokenizer.spans`, with the unknown tokens counted."""
        spans = self._tokenizer.spans(text)
        self._count(text, spans.ids)
        return spans

    def why_unreadable(self, text: str) -> str | None:
        """As the function `why_unreadable`, but a prefetched or recent text is not tokenized again."""
        return why_unreadable(self._tokenizer, text, self._prefetched.get(text) or dict(self._recent).get(text))

    def _count(self, text: str, ids: list[int]) -> None:
        self._recent.append((text, ids))
        unknown_id = self._tokenizer.unk_id
        unknown = 0 if unknown_id is None else ids.count(unknown_id)
        self._tokens += len(ids)
        self.unknown_tokens += unknown
        if unknown and self._find_characters and self._sampled < _SAMPLE_CHARACTERS:
            self._sampled += len(text)
            self._count_unknown_characters(text)

    @cached_property
    def _is_unknown(self) -> Callable[[str], bool]:
        tokenizer = self._tokenizer
        return cache(lambda character: tokenizer.unk_id in tokenizer.spans(character).ids)

    def _count_unknown_characters(self, text: str) -> None:
        spans = self._tokenizer.spans(text)
        for index, (start, end) in zip(spans.ids, spans.offsets, strict=True):
            if index == self._tokenizer.unk_id:
                word = text[start:end]
                characters = "" if self._tokenizer.vocabulary.whitespace else word
                self._unknown_characters.update(list(filter(self._is_unknown, characters)) or [word[:20]])

    @property
    def summary(self) -> str:
        """A sentence on the unknown tokens so far. Empty if there were none."""
        if not self.unknown_tokens:
            return ""
        rate = self.unknown_tokens / self._tokens
        commonest = " ".join(c if c.isprintable() else ascii(c) for c, _ in self._unknown_characters.most_common(8))
        is_high = ", which is high" if rate >= _HIGH_RATE else ""
        return (
            f"The vocabulary does not know {self.unknown_tokens:,} of {counted(self._tokens, 'token')} "
            f"({rate:.2%}{is_high}). The commonest unknown characters or words: {commonest}"
        )

    def warn(self) -> None:
        if self.summary:
            warn(self.summary)
