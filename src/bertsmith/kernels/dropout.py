"""Dropout that is quick on a CPU, where PyTorch's own draws its random numbers one at a time."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

_LEVELS = 2**16


class _MaskAndAdd(torch.autograd.Function):
    """`residual + scale * mask * x` in one pass, with the scale kept in full precision."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, residual: Tensor | None, mask: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(mask)
        ctx.scale = scale
        return torch.addcmul(x.new_zeros(()) if residual is None else residual, x, mask, value=scale)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        (mask,) = ctx.saved_tensors
        grad_x = torch.addcmul(grad.new_zeros(()), grad, mask, value=ctx.scale)
        return grad_x, grad if ctx.needs_input_grad[1] else None, None, None


def dropout(x: Tensor, rate: float, residual: Tensor | None = None) -> Tensor:
    """Drops elements of `x`, then adds `residual`. The mask follows `torch.manual_seed`."""
    if rate == 0:
        return x if residual is None else residual + x
    if x.device.type != "cpu":
        return dropout(functional.dropout(x, rate), 0, residual)
    dropped_levels = min(round(rate * _LEVELS), _LEVELS - 1)
    # One 64-bit draw decides four elements.
    generator = np.random.SFC64(int(torch.randint(2**62, ())))
    draws = torch.from_numpy(generator.random_raw(x.numel() // 4 + 1).view(np.int16)[: x.numel()])
    mask = torch.ge(draws.view(x.shape), dropped_levels - _LEVELS // 2, out=x.new_empty(x.shape))
    return _MaskAndAdd.apply(x, residual, mask, _LEVELS / (_LEVELS - dropped_levels))


class HashedDropout(NamedTuple):
    """The dropout inside a kernel. It stores no mask: the backward pass computes it again from the seed."""

    rate: float
    seed: int

    @staticmethod
    def draw(rate: float) -> "HashedDropout":
        """Draws the seed from PyTorch's generator."""
        return HashedDropout(rate, int(torch.randint(2**62, ()))) if rate else NO_DROPOUT

    def factors(self, rows: Tensor, columns: int) -> Tensor:
        """The reference for c/dropout.h: 0 or the scale, for each column of each of these row numbers."""
        keys = rows.numpy().astype(np.uint64)[..., None] * 0x9E3779B97F4A7C15 + self.seed
        keys = (keys ^ keys >> 30) * 0xBF58476D1CE4E5B9
        keys = (keys ^ keys >> 27) * 0x94D049BB133111EB
        bits = (keys >> 32).astype(np.uint32) + np.arange(columns, dtype=np.uint32) * 0x9E3779B9
        bits = (bits ^ bits >> 16) * 0x85EBCA6B
        bits = (bits ^ bits >> 13) * 0xC2B2AE35
        is_kept = bits >> 1 >= int(self.rate * 2**31)
        return torch.from_numpy(is_kept) / (1 - self.rate)


NO_DROPOUT = HashedDropout(0, 0)
