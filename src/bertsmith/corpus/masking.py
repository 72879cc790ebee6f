"""Choosing the tokens to predict, and hiding them."""

from dataclasses import dataclass, replace

import numpy as np

from bertsmith.nn.batch import Ints, PackedBatch
from bertsmith.text.tokenizer import Tokenizer

_MASKED_SHARE, _RANDOM_SHARE = 0.8, 0.1


@dataclass(frozen=True)
class MaskedBatch:
    packed: PackedBatch
    rows: Ints  # [R] where the chosen tokens stand
    targets: Ints  # [R] what they were
    next_labels: Ints  # [B]


class Masker:
    def __init__(self, tokenizer: Tokenizer, rate: float) -> None:
        self._rate, self._mask_id = rate, tokenizer.mask_id
        self._ordinary_ids = np.array(tokenizer.vocabulary.ordinary_ids, dtype=np.int64)
        self._is_ordinary = np.zeros(len(tokenizer), dtype=bool)
        self._is_ordinary[self._ordinary_ids] = True

    def __call__(self, packed: PackedBatch, next_labels: Ints, generator: np.random.Generator) -> MaskedBatch:
        rows = self._choose(packed, generator)
        targets, fate = packed.ids[rows], generator.random(len(rows))
        substitutes = np.where(fate < _MASKED_SHARE, self._mask_id, generator.choice(self._ordinary_ids, len(rows)))
        ids = packed.ids.copy()
        ids[rows] = np.where(fate < _MASKED_SHARE + _RANDOM_SHARE, substitutes, targets)
        return MaskedBatch(replace(packed, ids=ids), rows, targets, next_labels)

    def _choose(self, packed: PackedBatch, generator: np.random.Generator) -> Ints:
        eligible, owners = self._is_ordinary[packed.ids], packed.owners
        available = np.add.reduceat(eligible, packed.starts, dtype=np.int64)
        # Rounded up or down by chance, so that the rate holds for short texts too.
        wanted = np.floor(available * self._rate + generator.random(len(available)))
        wanted = np.minimum(available, np.maximum(1, wanted))
        # Within each text, its eligible rows in random order and then the others.
        shuffled = np.argsort(2 * owners + np.where(eligible, generator.random(len(owners)), 1.5))
        return np.sort(shuffled[packed.positions < wanted[owners]])
