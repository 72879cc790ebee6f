"""Layer normalisation. Its reference is PyTorch's own."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from bertsmith.kernels.calling import gradients_by_reference, new_column_sums, with_plain_rows
from bertsmith.runtime import native
from bertsmith.runtime.native import FLOAT_TYPES, Kernels


class LayerNorm(nn.LayerNorm):
    """Its output has the type of its input, on every device."""

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight
        bias: Tensor | None = self.bias
        if input.is_cuda:
            # CUDA's autocast would return fp32, and so double the residual stream. Its kernel sums in fp32 anyway.
            bias = None if bias is None else bias.to(input.dtype)
            with torch.autocast("cuda", enabled=False):
                return functional.layer_norm(input, self.normalized_shape, weight.to(input.dtype), bias, self.eps)
        kernels = native.for_tensor(input)
        if kernels is None or weight.dtype not in FLOAT_TYPES:
            return super().forward(input)
        if input.dtype == weight.dtype == torch.float32:  # with no cast to save, PyTorch's is as fast
            return super().forward(input)
        if torch.is_grad_enabled():
            return _FusedNorm.apply(input, weight, bias, self.eps, kernels)
        return _normalise(kernels, input, weight, bias, self.eps)


def _normalise(kernels: Kernels, x: Tensor, gain: Tensor, bias: Tensor | None, epsilon: float) -> Tensor:
    x = with_plain_rows(x)
    output = torch.empty_like(x)
    kernels.run("layer_norm", x, output, gain, bias, epsilon)
    return output


class _FusedNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, bias: Tensor | None, epsilon: float, kernels: Kernels) -> Tensor:
        ctx.save_for_backward(x, gain, bias)
        ctx.settings = epsilon, kernels
        return _normalise(kernels, x, gain, bias, epsilon)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, gain, bias = ctx.saved_tensors
        epsilon, kernels = ctx.settings

        def reference(x: Tensor, gain: Tensor, bias: Tensor | None) -> Tensor:
            return functional.layer_norm(x, gain.shape, gain, bias, epsilon)

        if torch.is_grad_enabled():
            return *gradients_by_reference(reference, (x, gain, bias), grad), None, None

        x = with_plain_rows(x)
        grad_x = x.new_empty(x.shape)
        gain_sums = new_column_sums(x)
        bias_sums = new_column_sums(x)
        kernels.run("layer_norm_backward", x, with_plain_rows(grad), gain, epsilon, grad_x, gain_sums, bias_sums)
        return grad_x, gain_sums.sum(0), None if bias is None else bias_sums.sum(0), None, None
