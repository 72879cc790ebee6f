"""A block's linear layers, laid out once for the CPU's kernels: in floating point, or in int8."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from bertsmith.kernels import linear
from bertsmith.kernels.activations import ACTIVATIONS

# Added to a small float, this rounds it and leaves the whole number in the lowest bits.
_ROUNDER = 1.5 * 2**23
# The code that stands for 0. An activation's values are nearly all positive.
_MIDDLE, _LOW = 128, 24


def _joined(layers: list[nn.Linear]) -> tuple[Tensor, Tensor]:
    return torch.cat([layer.weight for layer in layers]), torch.cat([layer.bias for layer in layers])


class PackedLinear:
    """Layers that read the same input, as one."""

    def __init__(self, layers: list[nn.Linear], dtype: torch.dtype) -> None:
        weight, self._bias = (tensor.to(dtype) for tensor in _joined(layers))
        self._weight = linear.laid_out(weight)

    def __call__(self, x: Tensor, activation: str | None = None, residual: Tensor | None = None) -> Tensor:
        if linear.suits_fused_product(x, self._weight):
            return linear.fused_product(x, self._weight, self._bias, activation, residual)
        return _finished(functional.linear(x, self._weight, self._bias), activation, residual)


class Int8Linear:
    """Each token and each output channel has its own scale, so no text's result depends on another's.

    BERT has a few channels that are far larger than the rest, and they would use up a token's levels. So the
    input is centred and evened out by what `sample` shows of each channel, and the weights make up for it (Xiao et
    al., 2023). An `activated` input is left as it is, because it is four times as wide.
    """

    def __init__(self, layers: list[nn.Linear], sample: Tensor, activated: bool) -> None:
        weight, bias = _joined(layers)
        mean = sample.mean(0)
        self._bias, self._zero = bias + weight @ mean, _LOW if activated else _MIDDLE
        # A whole row, because PyTorch vectorises an operation only if at most one of its inputs is a scalar.
        self._rounder = torch.full_like(mean, _ROUNDER + self._zero)
        self._evening: tuple[Tensor, Tensor] | None = None
        if not activated:
            spread, reach = (sample - mean).abs().amax(0), weight.abs().amax(0)
            gain = (_floored(reach) / _floored(spread)).sqrt()
            self._evening, weight = (-mean * gain, gain), weight / gain
        self._scales = _floored(weight.abs().amax(1), share=0) / linear.INT8_WEIGHT_LIMIT
        codes = (weight / self._scales[:, None]).round_()
        if activated:
            self._bias -= self._scales * (codes @ mean)  # which leaves the bias to undo the mean rounding error
        self._weight = linear.laid_out_int8(codes.to(torch.int8))

    def __call__(self, x: Tensor, activation: str | None = None, residual: Tensor | None = None) -> Tensor:
        if self._evening:
            x = torch.addcmul(self._evening[0], x, self._evening[1])
        above, below = x.amax(1, keepdim=True) / (255 - self._zero), x.amin(1, keepdim=True) / -self._zero
        scales = torch.maximum(above, below).clamp_(min=1e-20)
        codes = torch.addcmul(self._rounder, x, scales.reciprocal()).view(torch.int32).to(torch.uint8)
        y = linear.int8_product(codes, self._zero, self._weight, self._scales)
        return _finished(torch.addcmul(self._bias, y, scales, out=y), activation, residual)


def _floored(sizes: Tensor, share: float = 0.25) -> Tensor:
    """A channel that is quiet in the sample may not be so in the user's text."""
    return sizes.clamp(min=max(share * float(sizes.median()), 1e-12))


def _finished(y: Tensor, activation: str | None, residual: Tensor | None) -> Tensor:
    if activation:
        return ACTIVATIONS[activation](y)
    return y if residual is None else y.add_(residual)
