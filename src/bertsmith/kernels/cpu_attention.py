"""Attention by the CPU kernel, which reads a packed batch as it is, in memory that is linear in a text's length."""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bertsmith.indexing import Ints
from bertsmith.kernels.dropout import HashedDropout
from bertsmith.kernels.fused_ops import contiguous_rows, refuse_double_backward
from bertsmith.runtime.native import Kernels


class CpuAttention(NamedTuple):
    kernels: Kernels
    offsets: Tensor  # [2, texts + 1]: where each text's queries start, and where its keys do
    heads: int

    @staticmethod
    def of(kernels: Kernels, query_counts: Ints, lengths: Ints, heads: int) -> "CpuAttention":
        """Each text has `query_counts` queries and `lengths` keys, both in the order of the texts."""
        offsets = np.zeros((2, len(lengths) + 1), dtype=np.int64)
        offsets[:, 1:] = query_counts, lengths
        return CpuAttention(kernels, torch.from_numpy(offsets.cumsum(1)), heads)

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, window: int | None, bias: Tensor | None, dropout: float
    ) -> Tensor:
        """Multiplies in the type of `value`."""
        if bias is not None:
            bias = bias.float().contiguous()
        inputs = contiguous_rows(query), contiguous_rows(key), contiguous_rows(value)
        hashed = HashedDropout.draw(dropout)
        if torch.is_grad_enabled():
            return _FusedAttention.apply(*inputs, bias, window, hashed, self)
        return self.attend(*inputs, bias, window, hashed)

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        bias: Tensor | None,
        window: int | None,
        dropout: HashedDropout,
    ) -> Tensor:
        output = value.new_empty(*query.shape)
        radius = -1 if window is None else window
        self.kernels.run("attention", query, key, value, self.offsets, self.heads, radius, bias, *dropout, output)
        return output

    def reference(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        bias: Tensor | None,
        window: int | None,
        dropout: HashedDropout,
    ) -> Tensor:
        """What `attend` computes, in plain PyTorch, a text at a time."""
        query, key, value = (x.unflatten(1, (self.heads, -1)).transpose(0, 1) for x in (query, key, value))
        attended = []
        for (first_query, first_key), (end_query, end_key) in pairwise(self.offsets.T.tolist()):
            keys = slice(first_key, end_key)
            scores = query[:, first_query:end_query] @ key[:, keys].mT / query.shape[-1] ** 0.5
            distances = torch.arange(end_key - first_key) - torch.arange(end_query - first_query)[:, None]
            if bias is not None:
                farthest = bias.shape[1] // 2
                scores = scores + bias[:, distances.clamp(-farthest, farthest) + farthest]
            if window is not None:
                scores = scores.masked_fill(distances.abs() > window, -torch.inf)
            rows = torch.arange(first_query, end_query) * self.heads + torch.arange(self.heads)[:, None]
            weights = scores.softmax(-1) * dropout.factors(rows, end_key - first_key)
            attended.append(weights @ value[:, keys])
        return torch.cat(attended, dim=1).transpose(0, 1).flatten(1)


class _FusedAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        bias: Tensor | None,
        window: int | None,
        dropout: HashedDropout,
        attention: CpuAttention,
    ) -> Tensor:
        ctx.save_for_backward(query, key, value, bias)
        ctx.settings = window, dropout, attention
        return attention.attend(query, key, value, bias, window, dropout)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        *inputs, bias = ctx.saved_tensors
        window, dropout, attention = ctx.settings
        kernels, offsets, heads = attention
        grads = [x.new_empty(x.shape) for x in inputs]
        texts = offsets.shape[1] - 1
        grad_bias = None if bias is None else bias.new_empty(texts * heads, bias.shape[1])
        settings = (offsets, heads, -1 if window is None else window, bias, *dropout)
        kernels.run("attention_backward", *inputs, *settings, contiguous_rows(grad), *grads, grad_bias)
        if grad_bias is not None:
            grad_bias = grad_bias.view(texts, heads, -1).sum(0)
        return *grads, grad_bias, None, None, None
