"""Counting the tokens that a vocabulary does not know, and naming the characters behind them."""

from collections import Counter
from collections.abc import Sequence
from functools import cache

from bertsmith.notes import counted, note
from bertsmith.text.tokenizer import Tokenizer

# Finding the culprits needs offsets, which are slow. A sample of this many characters names the commonest.
_SAMPLE = 500_000
_HIGH_RATE = 0.01


class Unknowns:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._tokens = self._unknown = self._sampled = 0
        self._culprits: Counter[str] = Counter()
        self._is_unknown = cache(lambda character: tokenizer.unk_id in tokenizer.spans(character).ids)

    def pieces(self, texts: Sequence[str]) -> list[list[int]]:
        """`Tokenizer.pieces`, with the unknown ones counted."""
        pieces = self._tokenizer.pieces(texts)
        for text, ids in zip(texts, pieces, strict=True):
            unknown = ids.count(self._tokenizer.unk_id)
            self._tokens += len(ids)
            self._unknown += unknown
            if unknown and self._sampled < _SAMPLE:
                self._sampled += len(text)
                self._blame(text)
        return pieces

    def _blame(self, text: str) -> None:
        spans = self._tokenizer.spans(text)
        for index, (start, end) in zip(spans.ids, spans.offsets, strict=True):
            if index == self._tokenizer.unk_id:
                word = text[start:end]
                self._culprits.update(list(filter(self._is_unknown, word)) or [word[:20]])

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
            note(self.report)
