"""A small third loss, which keeps a model comparing the two texts of a pair.

The heads of `nn.start.matching` find the words that the texts share. Masked words have little use for that, so
training would put the heads to other work. Here a token's last vector must also say how much is shared around it.
The answers are read along fixed directions, so the model gains no weights.
"""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bertsmith.indexing import Ints
from bertsmith.nn.batch import PackedBatch
from bertsmith.nn.start.matching import match_weights
from bertsmith.runtime.transfer import to_device

Floats = NDArray[np.float64]

# The last block computes only the tokens that a loss reads, so a sample of them is cheaper.
_EVERY = 8
_OFFSETS = np.arange(-12, 13)
_FADING = np.exp(-abs(_OFFSETS) / 2)
# [offsets, 3]: how much each token counts as just before, just after, and nearby.
_WINDOWS = np.stack([_FADING * (_OFFSETS < 0), _FADING * (_OFFSETS > 0), np.exp(-(_OFFSETS**2) / 32)], axis=1)
# They give each of `shares` a like spread.
_SCALES = np.array([2, 3, 3, 4, 4, 4])
_NEARLY_NOTHING = 1e-3


class OverlapLoss:
    def __init__(self, counts: Ints, hidden_size: int, weight: float, device: torch.device) -> None:
        """`counts` are those of the tokens in the corpus."""
        self._is_word = counts > 0
        self._token_weights = match_weights(counts)
        self._weight = weight
        self._directions = _directions(hidden_size, len(_SCALES)).to(device)

    def rows(self, batch: PackedBatch) -> Ints:
        """The tokens that are asked: in each pair, its [CLS] and every eighth of the others."""
        is_pair = batch.segments[batch.starts + batch.lengths - 1] > 0
        # The lengths vary, so the sample falls on every position in turn without a random draw.
        is_sampled = (batch.positions + batch.lengths[batch.owners]) % _EVERY == 0
        return np.flatnonzero(is_pair[batch.owners] & (is_sampled | (batch.positions == 0)))

    def summed(self, vectors: Tensor, batch: PackedBatch, rows: Ints) -> Tensor:
        """An estimate of the weighted squared error of all the batch's tokens, from the vectors of `rows`."""
        targets = to_device((_SCALES * self.shares(batch, rows)).astype(np.float32), vectors.device)
        errors = vectors.float() @ self._directions - targets
        return self._weight * _EVERY * errors.square().sum()

    def shares(self, batch: PackedBatch, rows: Ints) -> Floats:
        """[rows, 6]: how much stands in both texts, with more weight on rare tokens.

        That is of the token itself, those just before it, just after it and nearby, its text, and the other text.
        """
        words = batch.owners.astype(np.int64) * len(self._is_word) + batch.ids
        is_shared = np.isin(2 * words + 1 - batch.segments, 2 * words + batch.segments) & self._is_word[batch.ids]
        weights = self._token_weights[batch.ids]
        shared_weights = weights * is_shared

        texts = 2 * batch.owners + batch.segments
        of_texts = np.bincount(texts, shared_weights) / (np.bincount(texts, weights) + _NEARLY_NOTHING)

        around = rows[:, None] + _OFFSETS
        clipped = around.clip(0, len(texts) - 1)
        in_text = (around == clipped) & (texts[clipped] == texts[rows, None])
        shared_around = (shared_weights[clipped] * in_text) @ _WINDOWS
        all_around = (weights[clipped] * in_text) @ _WINDOWS
        of_windows = shared_around / (all_around + _NEARLY_NOTHING)
        return np.column_stack([is_shared[rows], of_windows, of_texts[texts[rows]], of_texts[texts[rows] ^ 1]])


def _directions(hidden_size: int, count: int) -> Tensor:
    """[H, count]: orthonormal cosines, which spread over all the dimensions, and have a mean of zero."""
    places = (torch.arange(hidden_size) + 0.5) / hidden_size
    half_turns = hidden_size // 2 + torch.arange(count)
    return math.sqrt(2 / hidden_size) * torch.cos(math.pi * torch.outer(places, half_turns.float()))
