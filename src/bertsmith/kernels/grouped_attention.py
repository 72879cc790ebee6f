"""Attention for training, and wherever a packed kernel cannot serve. It is the only place where texts are padded.

Texts of like length form a group. Queries, keys and values are moved into a grid [B, A, L, D] for each group,
attended there, and moved back to their rows.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bertsmith.indexing import Ints, ranks_within, round_up
from bertsmith.kernels.dense_attention import attend, cpu_training_kernel, hidden_score
from bertsmith.kernels.gpu_attention import padded_gpu_kernel
from bertsmith.runtime.transfer import to_device

# The CPU compiles a kernel for each new shape, so grids come in few sizes.
_LENGTH_STEP = 8
# One more group costs about as much as this many scores of padding.
_GROUP_COST = 4 * 128 * 128


@dataclass(frozen=True)
class GroupedAttention:
    groups: list[Ints]  # the texts of each
    queries: "_Grids"
    keys: "_Grids"
    paddings: list[Tensor]  # [B, A, 1, L] for each group: the bias that hides its padding

    @staticmethod
    def of(lengths: Ints, rows: int, heads: int, device: torch.device, dtype: torch.dtype) -> "GroupedAttention":
        """For texts of these lengths, in a tensor of `rows` rows. Any rows past the texts are filler."""
        groups = _group_by_length(lengths)
        owners = np.repeat(np.arange(len(lengths)), lengths)
        grids = _Grids(owners, rows, groups, heads, device)
        paddings = []
        for texts, (_, _, padded_length) in zip(groups, grids.shapes, strict=True):
            is_token = np.arange(padded_length) < lengths[texts][:, None, None, None]
            padding = np.where(is_token, 0, hidden_score(dtype)).repeat(heads, axis=1)
            paddings.append(to_device(padding, device, dtype))
        return GroupedAttention(groups, grids, grids, paddings)

    def for_queries(self, owners: Ints, rows: int) -> "GroupedAttention":
        """For only some tokens' queries, in any order. `owners` gives the text of each."""
        return replace(self, queries=_Grids(owners, rows, self.groups, self.keys.heads, self.paddings[0].device))

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, window: int | None, bias: Tensor | None, dropout: float
    ) -> Tensor:
        kernel = cpu_training_kernel if query.is_cpu else padded_gpu_kernel
        groups = zip(self.queries.spread(query), self.keys.spread(key), self.keys.spread(value), strict=True)
        attended = [
            attend(kernel, grids, padding, window, bias, dropout)
            for grids, padding in zip(groups, self.paddings, strict=True)
        ]
        return self.queries.collect(attended)


def _group_by_length(lengths: Ints) -> list[Ints]:
    longest_first = np.argsort(-lengths, kind="stable")
    cuts = []
    group_length = int(lengths.max())
    for index, length in enumerate(lengths[longest_first].tolist()):
        padding_saved = (len(lengths) - index) * (group_length**2 - length**2)
        if length <= 0.75 * group_length and padding_saved > _GROUP_COST:
            cuts.append(index)
            group_length = length
    return np.split(longest_first, cuts)


class _Move(NamedTuple):
    """For each place in the result: where it comes from, and which places come from nowhere and stay zero."""

    sources: Tensor
    blanks: Tensor

    @staticmethod
    def between(sources: Ints, targets: Ints, size: int, device: torch.device) -> "_Move":
        table = np.full(size, -1)
        table[targets] = sources
        return _Move(*(to_device(a, device) for a in (table.clip(min=0), np.flatnonzero(table < 0))))

    def __call__(self, x: Tensor) -> Tensor:
        return x.index_select(0, self.sources).index_fill_(0, self.blanks, 0)


class _Rearrange(torch.autograd.Function):
    """No place is read twice, so the gradient is the opposite move and needs no slow scatter-add."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, move: _Move, opposite: _Move) -> Tensor:
        ctx.opposite = opposite
        return move(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.opposite(grad), None, None


class _Grids:
    """Moves `rows` rows to a padded grid for each group, and back. `owners` gives the text of each real row."""

    def __init__(self, owners: Ints, rows: int, groups: list[Ints], heads: int, device: torch.device) -> None:
        self.heads = heads
        self.shapes: list[tuple[int, int, int]] = []  # B, A and L
        self._rows = rows

        # A slot holds one head of one token. The groups' grids stand end to end.
        counts = np.bincount(owners, minlength=sum(map(len, groups)))
        first_slots = np.empty_like(counts)
        padded_lengths = np.empty_like(counts)
        slots = 0
        for texts in groups:
            length = round_up(max(1, int(counts[texts].max())), _LENGTH_STEP)
            first_slots[texts] = slots + np.arange(len(texts)) * heads * length
            padded_lengths[texts] = length
            self.shapes.append((len(texts), heads, length))
            slots += len(texts) * heads * length

        places_in_text = np.empty_like(owners)
        places_in_text[np.argsort(owners, kind="stable")] = ranks_within(counts)
        first_head_slots = first_slots[owners] + places_in_text
        in_grids = (first_head_slots[:, None] + padded_lengths[owners, None] * np.arange(heads)).ravel()
        in_rows = np.arange(len(in_grids))
        self._to_grids = _Move.between(in_rows, in_grids, slots, device)
        self._to_rows = _Move.between(in_grids, in_rows, rows * heads, device)

    def spread(self, x: Tensor) -> list[Tensor]:
        """[T, H] to a [B, A, L, D] for each group."""
        slots = _Rearrange.apply(x.reshape(self._rows * self.heads, -1), self._to_grids, self._to_rows)
        sizes = [texts * heads * length for texts, heads, length in self.shapes]
        parts = slots.split(sizes) if len(sizes) > 1 else [slots]
        return [part.view(*shape, -1) for part, shape in zip(parts, self.shapes, strict=True)]

    def collect(self, grids: list[Tensor]) -> Tensor:
        parts = [grid.flatten(0, 2) for grid in grids]
        slots = torch.cat(parts) if len(parts) > 1 else parts[0]
        return _Rearrange.apply(slots, self._to_rows, self._to_grids).view(self._rows, -1)
