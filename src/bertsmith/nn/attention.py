"""Attention over a packed batch: the only place where texts are padded.

Texts of like length form a group. Queries, keys and values are moved into a grid of [B * A, L, D] for each group,
attended there, and moved back to their rows.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from bertsmith.indexing import Ints, ranks_within, round_up
from bertsmith.kernels.dropout import dropout
from bertsmith.runtime.transfer import to_device

# The CPU compiles a kernel for each new shape, so grids come in few sizes.
_LENGTH_STEP = 8
# One more group costs about as much as this many scores of padding.
_GROUP_COST = 4 * 128 * 128
# Under this many multiplications, compiling a bf16 kernel for the shape costs more than it saves. fp32 needs none.
SMALL_PRODUCT = 10**7


class Attention(Protocol):
    """Another way to keep texts apart, for a kernel or a runtime that needs its own. It has no dropout."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor: ...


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


class Grid:
    """Moves `rows` rows to padded groups and back. `owners` gives the text of each; rows past those are filler."""

    def __init__(self, owners: Ints, rows: int, groups: list[Ints], heads: int, device: torch.device) -> None:
        counts = np.bincount(owners, minlength=sum(map(len, groups)))
        first_slot, padded_length = np.empty_like(counts), np.empty_like(counts)
        self.shapes: list[tuple[int, int]] = []
        slots = 0
        for texts in groups:
            length = round_up(max(1, int(counts[texts].max())), _LENGTH_STEP)
            first_slot[texts] = slots + np.arange(len(texts)) * heads * length
            padded_length[texts] = length
            self.shapes.append((len(texts) * heads, length))
            slots += len(texts) * heads * length
        rank = np.empty_like(owners)
        rank[np.argsort(owners, kind="stable")] = ranks_within(counts)
        in_grid = ((first_slot[owners] + rank)[:, None] + padded_length[owners, None] * np.arange(heads)).ravel()
        in_rows = np.arange(len(in_grid))
        self._rows, self._heads = rows, heads
        self._to_grid = _Move.between(in_rows, in_grid, slots, device)
        self._to_rows = _Move.between(in_grid, in_rows, rows * heads, device)

    def spread(self, x: Tensor) -> list[Tensor]:
        """[T, H] to a [B * A, L, D] for each group."""
        grid = _Rearrange.apply(x.reshape(self._rows * self._heads, -1), self._to_grid, self._to_rows)
        parts = grid.split([stacks * length for stacks, length in self.shapes]) if len(self.shapes) > 1 else [grid]
        return [part.view(*shape, -1) for part, shape in zip(parts, self.shapes, strict=True)]

    def collect(self, parts: list[Tensor]) -> Tensor:
        flat = [part.flatten(0, 1) for part in parts]
        grid = torch.cat(flat) if len(flat) > 1 else flat[0]
        return _Rearrange.apply(grid, self._to_rows, self._to_grid).view(self._rows, -1)


@dataclass(frozen=True)
class Boundaries:
    """Who may attend to whom. It is worked out once for a batch and serves every layer."""

    groups: list[Ints]
    queries: Grid
    keys: Grid
    key_biases: list[Tensor]  # [B * A, 1, L] for each group: 0 for a token, -inf for padding

    @staticmethod
    def of(lengths: Ints, rows: int, heads: int, like: Tensor) -> "Boundaries":
        groups = _group_by_length(lengths)
        grid = Grid(np.repeat(np.arange(len(lengths)), lengths), rows, groups, heads, like.device)
        biases = [
            np.where(np.arange(length) < lengths[texts].repeat(heads)[:, None, None], 0, -np.inf)
            for texts, (_, length) in zip(groups, grid.shapes, strict=True)
        ]
        return Boundaries(groups, grid, grid, [to_device(bias, like.device, like.dtype) for bias in biases])


def _group_by_length(lengths: Ints) -> list[Ints]:
    longest_first = np.argsort(-lengths, kind="stable")
    cuts, group_length = [], int(lengths.max())
    for index, length in enumerate(lengths[longest_first].tolist()):
        padding_saved = (len(lengths) - index) * (group_length**2 - length**2)
        if length <= 0.75 * group_length and padding_saved > _GROUP_COST:
            cuts.append(index)
            group_length = length
    return np.split(longest_first, cuts)


def attend(
    query: Tensor, key: Tensor, value: Tensor, boundaries: Boundaries | Attention, dropout_rate: float
) -> Tensor:
    """softmax(QKᵀ / √D) V for each head of each text. Query [R, H], key and value [T, H], result [R, H]."""
    if not isinstance(boundaries, Boundaries):
        return boundaries.attend(query, key, value)
    groups = zip(
        boundaries.queries.spread(query),
        boundaries.keys.spread(key),
        boundaries.keys.spread(value),
        boundaries.key_biases,
        strict=True,
    )
    kernel = _products if query.device.type == "cpu" else _fused
    return boundaries.queries.collect([kernel(q, k, v, bias, dropout_rate) for q, k, v, bias in groups])


def _products(query: Tensor, key: Tensor, value: Tensor, key_bias: Tensor, dropout_rate: float) -> Tensor:
    # On a CPU, in bf16, two plain products train several times faster than PyTorch's fused kernel.
    dtype = query.dtype
    if dtype.itemsize == 2 and query.numel() * key.shape[1] < SMALL_PRODUCT:
        query, key, value, key_bias = (x.float() for x in (query, key, value, key_bias))
    with torch.autocast("cpu", enabled=False):
        scores = torch.baddbmm(key_bias, query * query.shape[-1] ** -0.5, key.mT)
        return (dropout(scores.softmax(-1), dropout_rate) @ value).to(dtype)


def _fused(query: Tensor, key: Tensor, value: Tensor, key_bias: Tensor, dropout_rate: float) -> Tensor:
    query, key, value, key_bias = (x.unsqueeze(1) for x in (query, key, value, key_bias))
    return functional.scaled_dot_product_attention(query, key, value, key_bias, dropout_rate).squeeze(1)
