"""The masked-word loss: the projection onto the vocabulary and its cross-entropy, fused into one step.

In a small model this is a quarter of the work. The gradient of the logits is their softmax, minus 1 at the target.
So one [R, V] buffer in low precision is enough, where autograd would make several in fp32.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from bertsmith.indexing import round_up
from bertsmith.kernels.linear import matmul

# A matrix multiplication is fastest when the vocabulary fills whole tiles, and the number of rows takes few values.
_VOCABULARY_STEP, _ROW_STEP = 64, 16


def word_loss(x: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, words: int) -> Tensor:
    """The summed cross-entropy of the logits `x @ weight.T + bias`, for a vocabulary of the first `words` rows."""
    # fp16 cannot hold the small probabilities, and a GPU does better with PyTorch's own kernels.
    if x.device.type == "cpu" and x.dtype != torch.float16:
        return _WordLoss.apply(x, weight, bias, targets, words)

    padding = round_up(words, _VOCABULARY_STEP) - words
    weight = functional.pad(weight[:words], (0, 0, 0, padding))
    bias = functional.pad(bias[:words], (0, padding), value=-torch.inf)  # so the padding gets no probability
    logits = functional.linear(x, weight, bias)
    return functional.cross_entropy(logits.float(), targets, reduction="sum")


class _WordLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, words: int) -> Tensor:
        rows = len(x)
        padded_words = round_up(words, _VOCABULARY_STEP)
        padded_x = _pad_and_cast(x, rows, round_up(rows, _ROW_STEP), x.dtype)
        padded_weight = _pad_and_cast(weight, words, padded_words, x.dtype)
        padded_bias = _pad_and_cast(bias, words, padded_words, x.dtype, fill=-torch.inf)
        probabilities = matmul(padded_x, padded_weight, padded_bias).softmax(-1)

        # Indexed, because in bf16 `gather` and `scatter_` copy the whole buffer to fp32 and back.
        at_targets = torch.arange(rows), targets
        target_probabilities = probabilities[at_targets]

        grad_logits = probabilities  # changed in place
        grad_logits[at_targets] = target_probabilities - 1
        grad_logits[rows:] = 0
        ctx.save_for_backward(padded_x, padded_weight, grad_logits)
        ctx.sizes = rows, words, len(weight)

        smallest = torch.finfo(torch.float32).tiny
        return -target_probabilities.float().clamp(min=smallest).log().sum()

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        padded_x, padded_weight, grad_logits = ctx.saved_tensors
        rows, words, weight_rows = ctx.sizes
        # The scale is applied to the small tensors, which saves a pass over `grad_logits`.
        scale = float(grad_loss)
        grad_weight = _pad_and_cast(grad_logits.T @ (padded_x * scale), words, weight_rows, torch.float32)
        grad_bias = _pad_and_cast(grad_logits.sum(0), words, weight_rows, torch.float32) * grad_loss
        grad_x = matmul(grad_logits, padded_weight.T)[:rows] * scale
        return grad_x, grad_weight, grad_bias, None, None


def _pad_and_cast(x: Tensor, kept: int, rows: int, dtype: torch.dtype, fill: float = 0) -> Tensor:
    """The first `kept` rows of `x`, cast to `dtype` and padded to `rows` rows in one pass."""
    result = x.new_empty(rows, *x.shape[1:], dtype=dtype)
    result[:kept] = x[:kept]
    result[kept:] = fill
    return result
