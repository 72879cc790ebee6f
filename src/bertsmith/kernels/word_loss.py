"""The masked-word loss: the projection onto the vocabulary and its cross-entropy, fused into one step.

In a small model this is a quarter of the work. The gradient of the logits is their softmax, minus 1 at the target.
So one [R, V] buffer in low precision is enough, where autograd would make several in fp32.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from bertsmith.indexing import round_up
from bertsmith.kernels.calling import gradients_by_reference, with_plain_rows
from bertsmith.runtime import native
from bertsmith.runtime.native import Kernels

# A library's matrix multiplication is fastest when the vocabulary fills whole tiles.
_VOCABULARY_STEP = 64
# The kernel takes this many words at a time. In the backward pass it deals those chunks into shares.
_CHUNK = 256
_FEWEST_SHARES = 8


def word_loss(x: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, words: int) -> Tensor:
    """The summed cross-entropy of the logits `x @ weight.T + bias`, for a vocabulary of the first `words` rows."""
    kernels = native.for_tensor(x)
    if kernels and weight.dtype == bias.dtype == torch.float32:
        return _FusedWordLoss.apply(x, weight, bias, targets, words, kernels)
    return plain_word_loss(x, weight, bias, targets, words)


def plain_word_loss(x: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, words: int) -> Tensor:
    padding = round_up(words, _VOCABULARY_STEP) - words
    weight = functional.pad(weight[:words], (0, 0, 0, padding))
    bias = functional.pad(bias[:words], (0, padding), value=-torch.inf)  # so the padding gets no probability
    logits = functional.linear(x, weight, bias)
    return functional.cross_entropy(logits.float(), targets, reduction="sum")


class _FusedWordLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, words: int, kernels: Kernels
    ) -> Tensor:
        rows = len(x)
        chunks = round_up(words, _CHUNK) // _CHUNK
        targets = targets.long().contiguous()
        exponentials = x.new_empty(chunks * rows, _CHUNK)
        largest, sums = bias.new_empty(2, chunks, rows)
        target_logits = bias.new_empty(rows)
        inputs = with_plain_rows(x), with_plain_rows(weight[:words]), bias[:words], targets
        kernels.run("word_loss", *inputs, exponentials, largest, sums, target_logits)

        log_totals = (largest + sums.log()).logsumexp(0)
        to_probabilities = (largest - log_totals).exp()
        ctx.save_for_backward(x, weight, bias, targets, exponentials, to_probabilities)
        ctx.settings = words, kernels
        return (log_totals - target_logits).sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, targets, exponentials, to_probabilities = ctx.saved_tensors
        words, kernels = ctx.settings
        if torch.is_grad_enabled():
            reference = partial(plain_word_loss, targets=targets, words=words)
            return *gradients_by_reference(reference, (x, weight, bias), grad), None, None, None

        shares = min(len(to_probabilities), max(_FEWEST_SHARES, torch.get_num_threads()))
        grad_x = bias.new_empty(shares, *x.shape)
        grad_weight = weight.new_empty(weight.shape)
        grad_weight[words:] = 0
        grad_bias = torch.zeros_like(bias)
        inputs = with_plain_rows(x), with_plain_rows(weight[:words]), targets, exponentials
        results = grad_x.flatten(0, 1), grad_weight[:words], grad_bias[:words]
        kernels.run("word_loss_backward", *inputs, to_probabilities * grad, float(grad), *results)
        return grad_x.sum(0), grad_weight, grad_bias, None, None, None
