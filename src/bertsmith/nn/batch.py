"""A packed batch: the texts' tokens end to end, and their boundaries."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from bertsmith.errors import InputError
from bertsmith.indexing import Ints, positions_within


@dataclass(frozen=True)
class PackedBatch:
    """The arrays are NumPy's, so that shapes are worked out without waiting for a device."""

    ids: Ints  # [T]
    segments: Ints  # [T]
    positions: Ints  # [T]
    lengths: Ints  # [B]

    @staticmethod
    def from_padded(ids: Tensor, segments: Tensor, is_token: Tensor) -> "PackedBatch":
        """From tensors [B, L], without their padding."""
        if not is_token.any(dim=1).all():
            raise InputError("Every row of attention_mask needs at least one token.")
        return PackedBatch(
            ids=ids[is_token].cpu().numpy(),
            segments=segments[is_token].cpu().numpy(),
            positions=is_token.nonzero()[:, 1].cpu().numpy(),
            lengths=is_token.sum(dim=1).cpu().numpy(),
        )

    @property
    def starts(self) -> Ints:
        """The row of each text's first token."""
        return self.lengths.cumsum() - self.lengths

    @property
    def text_of_row(self) -> Ints:
        """The text that each row belongs to."""
        return np.arange(len(self.lengths)).repeat(self.lengths)


def pack(texts: Sequence[Sequence[int] | Ints], first_lengths: Sequence[int]) -> PackedBatch:
    """Joins texts of token ids. Past its first length, a text's tokens are in the second segment."""
    lengths = np.array([len(text) for text in texts], dtype=np.int64)
    positions = positions_within(lengths)
    segments = (positions >= np.array(first_lengths).repeat(lengths)).astype(np.int64)
    return PackedBatch(np.concatenate(texts, dtype=np.int64), segments, positions, lengths)
