"""Sampled softmax (Jean et al., 2015): a masked word competes with a sample of the vocabulary, and not all of it.

With 32,768 tokens, the output layer is nearly half of the arithmetic of `mini`, and most tokens are rare.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bertsmith.indexing import Ints

# Rare tokens are drawn more often than they occur, so that none stands in for too many others.
_SMOOTHING_POWER = 0.75


class Candidates(NamedTuple):
    ids: Ints  # [C] in order, with every target among them
    log_chances: NDArray[np.float32]  # [C] subtracted from the logits, so that a token counts for those left out
    targets: Ints  # [R] places in `ids`


class CandidateSampler:
    def __init__(self, counts: Ints, draws: int) -> None:
        """`counts` are the corpus's. A sample has up to about `draws` tokens, beside the targets."""
        self._frequencies = counts / counts.sum()
        smoothed = (counts + 1) ** _SMOOTHING_POWER
        self._chances = np.minimum(1, draws * smoothed / smoothed.sum())

    def __call__(self, targets: Ints) -> Candidates:
        # The batch is its own seed, so a resumed run draws the same.
        generator = np.random.default_rng(targets.astype(np.uint32))
        is_candidate = generator.random(len(self._chances)) < self._chances
        is_candidate[targets] = True
        ids = np.flatnonzero(is_candidate)
        not_drawn = 1 - self._chances[ids]
        not_a_target = (1 - self._frequencies[ids]) ** len(targets)
        log_chances = np.log(1 - not_drawn * not_a_target)
        return Candidates(ids, log_chances.astype(np.float32), np.searchsorted(ids, targets))
