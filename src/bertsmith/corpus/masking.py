"""Choosing the tokens to predict, and hiding them."""

from dataclasses import dataclass, replace

import numpy as np

from bertsmith.corpus.words import Words
from bertsmith.indexing import Ints
from bertsmith.nn.batch import PackedBatch
from bertsmith.text.tokenizer import Tokenizer

_MASKED_SHARE, _RANDOM_SHARE = 0.8, 0.1


@dataclass(frozen=True)
class MaskedBatch:
    packed: PackedBatch
    rows: Ints  # [R] where the chosen tokens stand
    targets: Ints  # [R] what they were
    next_labels: Ints  # [B]

    @staticmethod
    def joined(batches: list["MaskedBatch"]) -> "MaskedBatch":
        fields = zip(*(vars(batch.packed).values() for batch in batches), strict=True)
        starts = np.cumsum([0] + [len(batch.packed.ids) for batch in batches[:-1]])
        return MaskedBatch(
            PackedBatch(*map(np.concatenate, fields)),
            np.concatenate([batch.rows + start for batch, start in zip(batches, starts, strict=True)]),
            np.concatenate([batch.targets for batch in batches]),
            np.concatenate([batch.next_labels for batch in batches]),
        )

    def only(self, start: int, end: int) -> "MaskedBatch":
        """The texts from `start` up to `end`."""
        packed = self.packed
        low, high = int(packed.lengths[:start].sum()), int(packed.lengths[:end].sum())
        kept = (low <= self.rows) & (self.rows < high)
        part = PackedBatch(
            packed.ids[low:high], packed.segments[low:high], packed.positions[low:high], packed.lengths[start:end]
        )
        return MaskedBatch(part, self.rows[kept] - low, self.targets[kept], self.next_labels[start:end])


class Masker:
    def __init__(self, tokenizer: Tokenizer, rate: float, words: Words | None = None) -> None:
        """If `words` is given, each word is chosen whole or not at all."""
        self._rate = rate
        self._mask_id = tokenizer.mask_id
        self._words = words
        self._ordinary_ids = np.array(tokenizer.vocabulary.ordinary_ids, dtype=np.int64)
        self._is_ordinary = np.zeros(len(tokenizer), dtype=bool)
        self._is_ordinary[self._ordinary_ids] = True

    def __call__(self, packed: PackedBatch, next_labels: Ints, generator: np.random.Generator) -> MaskedBatch:
        rows = self._choose(packed, generator)
        targets = packed.ids[rows]
        fate = generator.random(len(rows))
        substitutes = np.where(fate < _MASKED_SHARE, self._mask_id, generator.choice(self._ordinary_ids, len(rows)))
        ids = packed.ids.copy()
        ids[rows] = np.where(fate < _MASKED_SHARE + _RANDOM_SHARE, substitutes, targets)
        return MaskedBatch(replace(packed, ids=ids), rows, targets, next_labels)

    def _choose(self, packed: PackedBatch, generator: np.random.Generator) -> Ints:
        eligible, owners = self._is_ordinary[packed.ids], packed.owners
        available = np.add.reduceat(eligible, packed.starts, dtype=np.int64)
        # Rounded up or down by chance, so that the rate holds for short texts too.
        wanted = available * self._rate + generator.random(len(available))
        draws = generator.random(len(owners))
        opens = eligible.copy()
        if self._words:
            opens[1:] &= self._words.starts(packed.ids)[1:] | ~eligible[:-1]
        rows, firsts = np.flatnonzero(eligible), np.flatnonzero(opens)
        word_of_row = np.cumsum(opens)[rows] - 1
        # Each text's words in random order. One is taken if its middle is within the wanted number, or it is first.
        order = np.argsort(2 * owners[firsts] + draws[firsts])
        sizes, texts = np.bincount(word_of_row)[order], owners[firsts][order]
        before = np.cumsum(sizes) - sizes - (np.cumsum(available) - available)[texts]
        taken = np.empty(len(order), dtype=bool)
        taken[order] = (before == 0) | (before + (sizes + 1) / 2 <= wanted[texts])
        return rows[taken[word_of_row]]
