"""Linear layers for inference on a CPU, with their weights prepared once: in floating point, int16 or int8.

Each is made from one or more layers that read the same input, and gives their outputs side by side. It is called as
`Linear` is, and ignores `dropout`.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from bertsmith.kernels.fused_ops import ACTIVATION_CODES, contiguous_rows, epilogue, pack_weight
from bertsmith.runtime.native import Constant, Kernels


class PlainLinear(nn.Module):
    """The reference, by PyTorch's operators."""

    def __init__(self, layers: Sequence[nn.Linear], dtype: torch.dtype) -> None:
        super().__init__()
        self._weight, self._bias = (tensor.to(dtype) for tensor in concatenate(layers))

    def forward(
        self,
        x: Tensor,
        activation: str | None = None,
        dropout: float = 0,
        residual: Tensor | None = None,
        gate: Tensor | None = None,
    ) -> Tensor:
        return epilogue(functional.linear(x, self._weight, self._bias), activation, 0, residual, gate)


class PackedLinear(nn.Module):
    """One call of the kernel. Its output has the type of the residual, if there is one, and otherwise `dtype`."""

    def __init__(
        self,
        kernels: Kernels,
        packed_weight: Tensor,
        bias: Tensor,
        dtype: torch.dtype,
        smoothing: Tensor | None = None,
    ) -> None:
        super().__init__()
        self._kernels = kernels
        self._weight = Constant(packed_weight)
        self._bias = Constant(bias.detach().clone())
        self._outputs = len(bias)
        self._dtype = dtype
        self._smoothing = None if smoothing is None else Constant(smoothing)
        self._norm: tuple[Constant | None, float] = None, 0

    def absorb(self, norm: nn.LayerNorm) -> None:
        """Fuses the norm in: from now on the layer applies it to its output, while that is in the cache."""
        bias = torch.zeros_like(norm.weight) if norm.bias is None else norm.bias
        self._norm = Constant(torch.stack([norm.weight, bias])), norm.eps

    def forward(
        self,
        x: Tensor,
        activation: str | None = None,
        dropout: float = 0,
        residual: Tensor | None = None,
        gate: Tensor | None = None,
    ) -> Tensor:
        x = contiguous_rows(x)
        y = x.new_empty(x.shape[0], self._outputs, dtype=self._dtype if residual is None else residual.dtype)
        epilogue = self._bias, ACTIVATION_CODES[activation], gate, residual
        self._kernels.run("linear", x, self._weight, y, *epilogue, self._smoothing, *self._norm)
        return y

    __call__ = forward  # no hook is ever set, and a short text pays for each step in Python


def packed_linear(kernels: Kernels, layers: Sequence[nn.Linear], dtype: torch.dtype) -> PackedLinear:
    """In fp32, bf16 or int16, which is more precise than bf16."""
    weight, bias = concatenate(layers)
    output_dtype = dtype if dtype.is_floating_point else torch.float32
    return PackedLinear(kernels, pack_weight(kernels, weight, dtype), bias, output_dtype)


def int8_linear(
    kernels: Kernels, layers: Sequence[nn.Linear], sample: Tensor, after_activation: bool
) -> PackedLinear:
    """Each token and each output channel has its own scale, so no text's result depends on another's."""
    weight, bias = concatenate(layers)
    gain, shift = smoothing_for(weight, sample, after_activation)
    packed = pack_weight(kernels, weight / gain, torch.int8)
    smoothing = torch.stack([gain, shift])
    # The bias undoes the shift, and the mean rounding error on the sample.
    unbiased = PackedLinear(kernels, packed, torch.zeros_like(bias), torch.float32, smoothing)
    bias = bias + weight @ sample.mean(0) - unbiased(sample).mean(0)
    # Attention multiplies in the type of what it is given.
    return PackedLinear(kernels, packed, bias, torch.bfloat16 if kernels.has_bf16 else torch.float32, smoothing)


def smoothing_for(weight: Tensor, sample: Tensor, after_activation: bool) -> tuple[Tensor, Tensor]:
    """Returns the gain and the shift of each input channel. The weight is to be divided by the gain.

    BERT has a few outlier channels, which would use up a token's quantization levels. So each input channel is
    centred and scaled by its statistics in `sample`, and the weights compensate, as in SmoothQuant (Xiao et al.,
    2023). An input `after_activation` is left as it is: a channel there fires on rare tokens that no sample has.
    """
    mean = sample.mean(0)
    if after_activation:
        return torch.ones_like(mean), torch.zeros_like(mean)
    input_range = _with_floor((sample - mean).abs().amax(0))
    weight_range = _with_floor(weight.abs().amax(0))
    gain = (weight_range / input_range).sqrt()
    return gain, -mean * gain


def row_scales(x: Tensor, largest_code: int = 127) -> Tensor:
    """[..., 1]: what each row is divided by, so that its largest value becomes that code."""
    return x.abs().amax(-1, keepdim=True).clamp(min=1e-12) / largest_code


def concatenate(layers: Sequence[nn.Linear]) -> tuple[Tensor, Tensor]:
    weight = torch.cat([layer.weight for layer in layers]) if len(layers) > 1 else layers[0].weight.detach()
    if layers[0].bias is None:
        return weight, weight.new_zeros(len(weight))
    return weight, torch.cat([layer.bias for layer in layers])


def _with_floor(ranges: Tensor) -> Tensor:
    """A channel that is small in the sample may be larger in the user's text."""
    return ranges.clamp(min=max(0.25 * float(ranges.median()), 1e-12))
