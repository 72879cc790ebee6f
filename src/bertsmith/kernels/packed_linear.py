"""Linear layers for inference on a CPU, with their weights laid out once: in floating point, or in int8.

Each is made from one or more layers that read the same input, and gives their outputs side by side. It is called as
`Linear` is, and ignores `dropout`.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from bertsmith.kernels import linear
from bertsmith.kernels.activations import ACTIVATIONS

# Added to a small float, this rounds it and leaves the whole number in the lowest bits.
_ROUNDER = 1.5 * 2**23
# The uint8 code that stands for 0. The output of an activation is nearly all positive.
_ZERO_POINT = 128
_ZERO_POINT_AFTER_ACTIVATION = 24


class PackedLinear(nn.Module):
    def __init__(self, layers: Sequence[nn.Linear], dtype: torch.dtype) -> None:
        super().__init__()
        weight, bias = _joined(layers)
        self._weight = linear.pack_weight(weight.to(dtype))
        self._bias = bias.to(dtype)

    def forward(
        self, x: Tensor, activation: str | None = None, dropout: float = 0, residual: Tensor | None = None
    ) -> Tensor:
        if residual is not None and residual.dtype != x.dtype:
            return residual + self(x)
        if linear.suits_fused_matmul(x, self._weight):
            return linear.fused_matmul(x, self._weight, self._bias, activation, residual)
        return _finish(functional.linear(x, self._weight, self._bias), activation, residual)

    __call__ = forward  # no hook is ever set, and a short text pays for each step in Python


class Int8Linear(nn.Module):
    """Each token and each output channel has its own scale, so no text's result depends on another's.

    BERT has a few channels that are far larger than the rest, and they would use up a token's levels. So the
    input is centred and smoothed by what `sample` shows of each channel, and the weights make up for it (Xiao et
    al., 2023). The input `after_activation` is not smoothed, because it is four times as wide.
    """

    def __init__(self, layers: Sequence[nn.Linear], sample: Tensor, after_activation: bool) -> None:
        super().__init__()
        weight, bias = _joined(layers)
        mean = sample.mean(0)
        self._bias = bias + weight @ mean
        self._zero_point = _ZERO_POINT_AFTER_ACTIVATION if after_activation else _ZERO_POINT
        # A whole row, because PyTorch vectorises an operation only if at most one of its inputs is a scalar.
        self._rounder = torch.full_like(mean, _ROUNDER + self._zero_point)

        self._smoothing: tuple[Tensor, Tensor] | None = None
        if not after_activation:
            input_range = _floored((sample - mean).abs().amax(0))
            weight_range = _floored(weight.abs().amax(0))
            gain = (weight_range / input_range).sqrt()
            self._smoothing = (-mean * gain, gain)
            weight = weight / gain

        self._weight_scales = weight.abs().amax(1).clamp(min=1e-12) / linear.INT8_WEIGHT_LIMIT
        codes = (weight / self._weight_scales[:, None]).round_()
        if after_activation:
            # The input is not centred, which leaves the bias to undo the mean rounding error.
            self._bias -= self._weight_scales * (codes @ mean)
        self._weight = linear.pack_int8_weight(codes.to(torch.int8))

    def forward(
        self, x: Tensor, activation: str | None = None, dropout: float = 0, residual: Tensor | None = None
    ) -> Tensor:
        if self._smoothing:
            shift, gain = self._smoothing
            x = torch.addcmul(shift, x, gain)
        scale_above = x.amax(1, keepdim=True) / (255 - self._zero_point)
        scale_below = x.amin(1, keepdim=True) / -self._zero_point
        scales = torch.maximum(scale_above, scale_below).clamp_(min=1e-20)
        codes = torch.addcmul(self._rounder, x, scales.reciprocal()).view(torch.int32).to(torch.uint8)
        y = linear.int8_matmul(codes, self._zero_point, self._weight, self._weight_scales)
        return _finish(torch.addcmul(self._bias, y, scales, out=y), activation, residual)

    __call__ = forward


def _joined(layers: Sequence[nn.Linear]) -> tuple[Tensor, Tensor]:
    weight = torch.cat([layer.weight for layer in layers]) if len(layers) > 1 else layers[0].weight.detach()
    if layers[0].bias is None:
        return weight, weight.new_zeros(len(weight))
    return weight, torch.cat([layer.bias for layer in layers])


def _floored(ranges: Tensor) -> Tensor:
    """A channel that is quiet in the sample may not be so in the user's text."""
    return ranges.clamp(min=max(0.25 * float(ranges.median()), 1e-12))


def _finish(y: Tensor, activation: str | None, residual: Tensor | None) -> Tensor:
    if activation:
        return ACTIVATIONS[activation](y)
    return y if residual is None else y.add_(residual)
