"""The projection onto the vocabulary and its cross-entropy, as one step.

In a small model this is a quarter of the work. The gradient of the logits is the softmax less one at the target, so
one [R, V] buffer in low precision serves, where autograd would pass over several in fp32.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from bertsmith.indexing import round_up
from bertsmith.kernels.linear import matmul

# Products are quickest when the vocabulary fills whole tiles, and the rows come in few shapes.
_VOCABULARY_STEP, _ROW_STEP = 64, 16


def _resized(x: Tensor, kept: int, rows: int, dtype: torch.dtype, filler: float = 0) -> Tensor:
    """The first `kept` rows of `x`, cast and filled up to `rows` in one pass."""
    result = x.new_empty(rows, *x.shape[1:], dtype=dtype)
    result[:kept], result[kept:] = x[:kept], filler
    return result


class _WordLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, words: int) -> Tensor:
        rows, columns = len(x), round_up(words, _VOCABULARY_STEP)
        x = _resized(x, rows, round_up(rows, _ROW_STEP), x.dtype)
        table = _resized(weight, words, columns, x.dtype)
        grad_logits = matmul(x, table, _resized(bias, words, columns, x.dtype, -torch.inf)).softmax(-1)
        # Indexed, because in bf16 `gather` and `scatter_` copy the whole buffer to fp32 and back.
        at_targets = torch.arange(rows), targets
        right = grad_logits[at_targets]
        grad_logits[at_targets] = right - 1
        grad_logits[rows:] = 0
        ctx.save_for_backward(x, table, grad_logits)
        ctx.sizes = rows, words, len(weight)
        return -right.float().clamp(min=torch.finfo(torch.float32).tiny).log().sum()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        x, table, grad_logits = ctx.saved_tensors
        rows, words, table_rows = ctx.sizes
        grad_weight = _resized(grad_logits.T @ (x * float(scale)), words, table_rows, torch.float32)
        grad_bias = _resized(grad_logits.sum(0), words, table_rows, torch.float32) * scale
        return matmul(grad_logits, table.T)[:rows] * float(scale), grad_weight, grad_bias, None, None


def word_loss(x: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, words: int) -> Tensor:
    """The summed cross-entropy of `x @ weight.T + bias`, over the first `words` rows of `weight`."""
    # fp16 cannot hold the small probabilities, and a GPU does better with PyTorch's own kernels.
    if x.device.type != "cpu" or x.dtype == torch.float16:
        spare = -words % _VOCABULARY_STEP
        table = functional.pad(weight[:words], (0, 0, 0, spare))
        logits = functional.linear(x, table, functional.pad(bias[:words], (0, spare), value=-torch.inf))
        return functional.cross_entropy(logits.float(), targets, reduction="sum")
    return _WordLoss.apply(x, weight, bias, targets, words)
