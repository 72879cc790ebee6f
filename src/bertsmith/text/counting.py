"""Counting the tokens that a vocabulary does not know, and naming the characters behind them."""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from typing import TypeVar

from bertsmith.notes import counted, warn
from bertsmith.text.readability import why_unreadable
from bertsmith.text.spans import Spans
from bertsmith.text.tokenizer import Tokenizer

# Finding the culprits needs offsets, which are slow. A sample of this many characters names the commonest.
_SAMPLE = 500_000
_HIGH_RATE = 0.01
_AHEAD_ITEMS, _AHEAD_CHARACTERS = 256, 2**18
Item = TypeVar("Item")


class CountingTokenizer:
    """A tokenizer that counts the unknown tokens in what it is given."""

    def __init__(self, tokenizer: Tokenizer, names_culprits: bool = True) -> None:
        self._tokenizer, self._names_culprits = tokenizer, names_culprits
        self._tokens = self._unknown = self._sampled = 0
        self._ready: dict[str, list[int]] = {}
        self._recent: deque[tuple[str, list[int]]] = deque(maxlen=2)
        self._culprits: Counter[str] = Counter()
        self._is_unknown = cache(lambda character: tokenizer.unk_id in tokenizer.spans(character).ids)

    def read_ahead(self, items: Iterable[Item], texts_of: Callable[[Item], Iterable[str]]) -> Iterator[Item]:
        """Passes the items on. Their texts are tokenized many at a time, on all cores, ready for `pieces`."""
        waiting = iter(items)
        while True:
            ahead, texts, size = [], [], 0
            for item in waiting:
                ahead.append(item)
                own = list(texts_of(item))
                texts += own
                size += sum(map(len, own))
                if size > _AHEAD_CHARACTERS or len(ahead) == _AHEAD_ITEMS:
                    break
            if not ahead:
                return
            self._ready = dict(zip(texts, self._tokenizer.pieces(texts), strict=True))
            yield from ahead

    def pieces(self, texts: Sequence[str]) -> list[list[int]]:
        """`Tokenizer.pieces`, with the unknown ones counted."""
        ready = all(text in self._ready for text in texts)
        pieces = [self._ready[text] for text in texts] if ready else self._tokenizer.pieces(texts)
        for text, ids in zip(texts, pieces, strict=True):
            self._count(text, ids)
        return pieces

    def spans(self, text: str) -> Spans:
        """`Tokenizer.spans`, likewise."""
        spans = self._tokenizer.spans(text)
        self._count(text, spans.ids)
        return spans

    def why_unreadable(self, text: str) -> str | None:
        """It spares tokenizing a text again that was read ahead, or just before."""
        return why_unreadable(self._tokenizer, text, self._ready.get(text) or dict(self._recent).get(text))

    def _count(self, text: str, ids: list[int]) -> None:
        self._recent.append((text, ids))
        unknown_id = self._tokenizer.unk_id
        unknown = 0 if unknown_id is None else ids.count(unknown_id)
        self._tokens += len(ids)
        self._unknown += unknown
        if unknown and self._names_culprits and self._sampled < _SAMPLE:
            self._sampled += len(text)
            self._blame(text)

    def _blame(self, text: str) -> None:
        spans = self._tokenizer.spans(text)
        for index, (start, end) in zip(spans.ids, spans.offsets, strict=True):
            if index == self._tokenizer.unk_id:
                word = text[start:end]
                characters = "" if self._tokenizer.vocabulary.whitespace else word
                self._culprits.update(list(filter(self._is_unknown, characters)) or [word[:20]])

    @property
    def unknown_tokens(self) -> int:
        return self._unknown

    @property
    def report(self) -> str:
        if not self._unknown:
            return ""
        rate = self._unknown / self._tokens
        commonest = " ".join(c if c.isprintable() else ascii(c) for c, _ in self._culprits.most_common(8))
        verdict = ", which is high" if rate >= _HIGH_RATE else ""
        return (
            f"The vocabulary does not know {self._unknown:,} of {counted(self._tokens, 'token')} "
            f"({rate:.2%}{verdict}). The commonest unknown characters or words: {commonest}"
        )

    def say(self) -> None:
        if self.report:
            warn(self.report)
