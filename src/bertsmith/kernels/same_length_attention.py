"""Attention for inference without the CPU kernels. Adjacent texts of one length are a grid as they stand."""

from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from bertsmith.indexing import Ints
from bertsmith.kernels.dense_attention import attend, cpu_inference_kernel


class _Rows(NamedTuple):
    """Adjacent texts that have the same number of rows."""

    start: int
    texts: int
    length: int


class SameLengthAttention:
    def __init__(self, query_counts: Ints, lengths: Ints, heads: int) -> None:
        """Each text has `query_counts` queries and `lengths` keys."""
        self._heads = heads
        self._runs: list[tuple[_Rows, _Rows]] = []
        query_start = key_start = 0
        for (queries, keys), run in groupby(zip(query_counts.tolist(), lengths.tolist(), strict=True)):
            texts = len(list(run))
            if queries:
                self._runs.append((_Rows(query_start, texts, queries), _Rows(key_start, texts, keys)))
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
            for queries, keys in self._runs:
                grids = self._grid(query, queries), self._grid(key, keys), self._grid(value, keys)
                self._grid(result, queries).copy_(attend(cpu_inference_kernel, grids, None, window, bias, dropout))
        finally:
            torch.set_autocast_enabled("cpu", was_autocast)
        return result

    def _grid(self, x: Tensor, rows: _Rows) -> Tensor:
        """A view [B, A, L, D]. It is one operation, because a short text pays for their number."""
        head_width = x.shape[1] // self._heads
        row_stride = x.stride(0)
        shape = (rows.texts, self._heads, rows.length, head_width)
        strides = (rows.length * row_stride, head_width, row_stride, 1)
        return x.as_strided(shape, strides, x.storage_offset() + rows.start * row_stride)
