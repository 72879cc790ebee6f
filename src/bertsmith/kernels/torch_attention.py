"""Attention by PyTorch's operators, for wherever neither the CPU kernel nor a packed GPU kernel can serve.

Those operators want a dense grid [B, A, L, D] of texts that have one length. `GroupedAttention` pads texts of
similar length into grids. `SameLengthAttention`, for inference on a CPU, views adjacent texts of one length as one.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from bertsmith.indexing import Ints, positions_within, round_up
from bertsmith.kernels.dropout import dropout
from bertsmith.kernels.gpu_attention import padded_gpu_kernel
from bertsmith.runtime.hardware import to_device

# Takes queries, keys, values, a bias for the scores, and a dropout rate.
Kernel = Callable[[Tensor, Tensor, Tensor, Tensor | None, float], Tensor]

# The CPU compiles a kernel for each new shape, so grids come in few sizes.
_LENGTH_MULTIPLE = 8
# One more group costs about as much as this many scores of padding.
_GROUP_COST = 4 * 128 * 128
# Under this many multiplications, compiling a bf16 kernel for the shape costs more than it saves. fp32 needs none.
_SMALL_MATMUL = 10**7
# Past this many scores for a head, PyTorch's fused kernel is used, which never holds them all.
_MAX_STORED_SCORES = 1024 * 1024
# With a window, this many queries are taken at once, with only the keys that they can see.
_TILE = 64


@dataclass(frozen=True)
class GroupedAttention:
    groups: list[Ints]  # the texts of each
    queries: "_Grids"
    keys: "_Grids"
    paddings: list[Tensor]  # [B, A, 1, L] for each group: the bias that hides its padding

    @staticmethod
    def of(lengths: Ints, rows: int, heads: int, device: torch.device, dtype: torch.dtype) -> "GroupedAttention":
        """For texts of these lengths, in a tensor of `rows` rows. Any rows past the texts are padding."""
        groups = _group_by_length(lengths)
        text_of_row = np.repeat(np.arange(len(lengths)), lengths)
        grids = _Grids(text_of_row, rows, groups, heads, device)
        paddings = []
        for texts, (_, _, padded_length) in zip(groups, grids.shapes, strict=True):
            is_token = np.arange(padded_length) < lengths[texts][:, None, None, None]
            padding = np.where(is_token, 0, _mask_value(dtype)).repeat(heads, axis=1)
            paddings.append(to_device(padding, device, dtype))
        return GroupedAttention(groups, grids, grids, paddings)

    def for_queries(self, text_of_row: Ints, rows: int) -> "GroupedAttention":
        """For only some tokens' queries, in any order."""
        device = self.paddings[0].device
        return replace(self, queries=_Grids(text_of_row, rows, self.groups, self.keys.heads, device))

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, window: int | None, bias: Tensor | None, dropout: float
    ) -> Tensor:
        kernel = cpu_training_kernel if query.is_cpu else padded_gpu_kernel
        groups = zip(self.queries.to_grids(query), self.keys.to_grids(key), self.keys.to_grids(value), strict=True)
        attended = [
            _attend(kernel, grids, padding, window, bias, dropout)
            for grids, padding in zip(groups, self.paddings, strict=True)
        ]
        return self.queries.to_rows(attended)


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


class _Gather(NamedTuple):
    """Row i of the result is row `sources[i]` of the input, but for the `blanks`, which are zero."""

    sources: Tensor
    blanks: Tensor

    @staticmethod
    def between(sources: Ints, targets: Ints, size: int, device: torch.device) -> "_Gather":
        table = np.full(size, -1)
        table[targets] = sources
        return _Gather(*(to_device(a, device) for a in (table.clip(min=0), np.flatnonzero(table < 0))))

    def __call__(self, x: Tensor) -> Tensor:
        return x.index_select(0, self.sources).index_fill_(0, self.blanks, 0)


class _Rearrange(torch.autograd.Function):
    """No row is read twice, so the gradient is the inverse gather and needs no slow scatter-add."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gather: _Gather, inverse: _Gather) -> Tensor:
        ctx.inverse = inverse
        return gather(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.inverse(grad), None, None


class _Grids:
    """Moves `rows` rows to a padded grid for each group, and back."""

    def __init__(self, text_of_row: Ints, rows: int, groups: list[Ints], heads: int, device: torch.device) -> None:
        self.heads = heads
        self.shapes: list[tuple[int, int, int]] = []  # B, A and L
        self._rows = rows

        # A slot holds one head of one token. The groups' grids are concatenated.
        counts = np.bincount(text_of_row, minlength=sum(map(len, groups)))
        first_slots = np.empty_like(counts)
        padded_lengths = np.empty_like(counts)
        slots = 0
        for texts in groups:
            length = round_up(max(1, int(counts[texts].max())), _LENGTH_MULTIPLE)
            first_slots[texts] = slots + np.arange(len(texts)) * heads * length
            padded_lengths[texts] = length
            self.shapes.append((len(texts), heads, length))
            slots += len(texts) * heads * length

        positions = np.empty_like(text_of_row)
        positions[np.argsort(text_of_row, kind="stable")] = positions_within(counts)
        first_head_slots = first_slots[text_of_row] + positions
        in_grids = (first_head_slots[:, None] + padded_lengths[text_of_row, None] * np.arange(heads)).ravel()
        in_rows = np.arange(len(in_grids))
        self._to_grids = _Gather.between(in_rows, in_grids, slots, device)
        self._to_rows = _Gather.between(in_grids, in_rows, rows * heads, device)

    def to_grids(self, x: Tensor) -> list[Tensor]:
        """[T, H] to a [B, A, L, D] for each group."""
        slots = _Rearrange.apply(x.reshape(self._rows * self.heads, -1), self._to_grids, self._to_rows)
        sizes = [texts * heads * length for texts, heads, length in self.shapes]
        parts = slots.split(sizes) if len(sizes) > 1 else [slots]
        return [part.view(*shape, -1) for part, shape in zip(parts, self.shapes, strict=True)]

    def to_rows(self, grids: list[Tensor]) -> Tensor:
        parts = [grid.flatten(0, 2) for grid in grids]
        slots = torch.cat(parts) if len(parts) > 1 else parts[0]
        return _Rearrange.apply(slots, self._to_rows, self._to_grids).view(self._rows, -1)


class _Rows(NamedTuple):
    """Adjacent texts that have the same number of rows."""

    start: int
    texts: int
    length: int


class SameLengthAttention:
    def __init__(self, query_counts: Ints, lengths: Ints, heads: int) -> None:
        """Each text has `query_counts` queries and `lengths` keys."""
        self._heads = heads
        self._groups: list[tuple[_Rows, _Rows]] = []
        query_start = key_start = 0
        for (queries, keys), group in groupby(zip(query_counts.tolist(), lengths.tolist(), strict=True)):
            texts = len(list(group))
            if queries:
                self._groups.append((_Rows(query_start, texts, queries), _Rows(key_start, texts, keys)))
            query_start += texts * queries
            key_start += texts * keys

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, window: int | None, bias: Tensor | None, dropout: float
    ) -> Tensor:
        result = query.new_empty(query.shape)
        # The kernel chooses its own precision. A `torch.autocast` block in every layer would slow a short text.
        was_autocast = torch.is_autocast_enabled("cpu")
        torch.set_autocast_enabled("cpu", False)
        try:
            for queries, keys in self._groups:
                grids = self._grid(query, queries), self._grid(key, keys), self._grid(value, keys)
                self._grid(result, queries).copy_(_attend(cpu_inference_kernel, grids, None, window, bias, dropout))
        finally:
            torch.set_autocast_enabled("cpu", was_autocast)
        return result

    def _grid(self, x: Tensor, rows: _Rows) -> Tensor:
        """A view [B, A, L, D]. It is one operation, because Python's overhead counts on a short text."""
        head_width = x.shape[1] // self._heads
        row_stride = x.stride(0)
        shape = (rows.texts, self._heads, rows.length, head_width)
        strides = (rows.length * row_stride, head_width, row_stride, 1)
        return x.as_strided(shape, strides, x.storage_offset() + rows.start * row_stride)


def _mask_value(dtype: torch.dtype) -> float:
    """The bias of a key that must not be seen. It is finite, so that a row of padding gives no NaN."""
    return torch.finfo(dtype).min / 4


def _attend(
    kernel: Kernel,
    grids: tuple[Tensor, Tensor, Tensor],
    padding: Tensor | None,
    window: int | None,
    bias: Tensor | None,
    dropout_rate: float,
) -> Tensor:
    """`padding` [B, A, 1, L] hides keys. With a window or a bias, there must be a query for every key."""
    query, key, value = grids
    length = key.shape[2]
    if window is not None and window >= length - 1:
        window = None
    if window is None and bias is None:
        return kernel(query, key, value, padding, dropout_rate)

    radius = length if window is None else window
    tile = _TILE if length > 2 * (_TILE + radius) else length
    positions = torch.arange(length, device=key.device)
    parts = []
    for start, queries in zip(range(0, length, tile), query.split(tile, dim=2), strict=True):
        visible = slice(max(0, start - radius), start + tile + radius)
        distances = positions[None, visible] - positions[start : start + tile, None]
        score_bias = _bias_by_distance(distances, window, bias, query.dtype)
        if padding is not None:
            score_bias = score_bias + padding[..., visible]
        parts.append(kernel(queries, key[:, :, visible], value[:, :, visible], score_bias, dropout_rate))
    return torch.cat(parts, dim=2) if len(parts) > 1 else parts[0]


def _bias_by_distance(distances: Tensor, window: int | None, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    if bias is None:
        score_bias = torch.zeros_like(distances, dtype=dtype)[None]
    else:
        farthest = bias.shape[1] // 2
        score_bias = bias.to(dtype)[:, distances.clamp(-farthest, farthest) + farthest]
    if window is not None:
        score_bias = score_bias.masked_fill(distances.abs() > window, _mask_value(dtype))
    return score_bias[None]


def cpu_training_kernel(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, dropout_rate: float
) -> Tensor:
    """On a CPU, in bf16, two plain matrix multiplications train several times faster than the fused kernel."""
    assert bias is not None
    if _has_many_scores(query, key) and not dropout_rate:
        return functional.scaled_dot_product_attention(query, key, value, bias, 0)

    shape, dtype = query.shape, query.dtype
    bias = bias.expand(*shape[:2], -1, -1)
    query, key, value, bias = (x.flatten(0, 1) for x in (query, key, value, bias))
    if dtype.itemsize == 2 and query.numel() * key.shape[1] < _SMALL_MATMUL:
        query, key, value, bias = (x.float() for x in (query, key, value, bias))
    with torch.autocast("cpu", enabled=False):
        scores = torch.baddbmm(bias, query * shape[-1] ** -0.5, key.mT)
        weights = dropout(scores.softmax(-1), dropout_rate)
        return (weights @ value).to(dtype).view(shape)


def cpu_inference_kernel(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, dropout_rate: float
) -> Tensor:
    """The choice depends on one text's size, so that no text's result depends on how many are in its batch."""
    texts, _, _, head_width = query.shape
    if query.dtype != torch.bfloat16 or query.numel() // texts * key.shape[2] < _SMALL_MATMUL:
        bias = None if bias is None else bias.float()
        query, key, value = query.float(), key.float(), value.float()
        return functional.scaled_dot_product_attention(query, key, value, bias, dropout_rate)
    if _has_many_scores(query, key):
        return functional.scaled_dot_product_attention(query, key, value, bias, dropout_rate)
    scores = query * head_width**-0.5 @ key.mT
    if bias is not None:
        scores += bias
    return dropout(scores.softmax(-1), dropout_rate) @ value


def _has_many_scores(query: Tensor, key: Tensor) -> bool:
    return query.shape[2] * key.shape[2] > _MAX_STORED_SCORES
