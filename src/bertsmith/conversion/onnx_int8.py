"""A model whose large weights are int8, in ONNX's standard operators.

It is quantized as our own kernels do it: smoothed inputs, and a scale for each token and each output channel. So no
text's result depends on the others in its batch, or on their padding.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from bertsmith.checkpoint.folder import TrainedBert
from bertsmith.inference.loaded import copy_sharing_weights, replace_linear_layers, sample_inputs
from bertsmith.kernels.fused_ops import epilogue
from bertsmith.kernels.packed_linear import concatenate, row_scales, smoothing_for
from bertsmith.runtime.hardware import CPU

_LARGEST_CODE = 127
# On an x86 CPU without VNNI, ONNX Runtime adds two products in 16 bits, which larger weights would saturate.
_LARGEST_WEIGHT_CODE = 64
_ZERO_POINT = 128  # of the inputs, which it multiplies fastest if they are unsigned


@torch.no_grad()
def quantized(model: TrainedBert) -> TrainedBert:
    """Returns a copy that runs only under the ONNX exporter."""
    copy = copy_sharing_weights(model, CPU.device)
    samples = sample_inputs(copy)

    def int8_linear(layers: Sequence[nn.Linear], after_activation: bool) -> nn.Module:
        return _Int8Linear(layers, samples[layers[0]], after_activation)

    replace_linear_layers(copy.network.bert, int8_linear)
    embeddings = copy.network.bert.embeddings
    table = _Int8Table(embeddings.tokens)
    del embeddings.tokens
    embeddings.add_module("tokens", table)
    vars(embeddings)["look_up"] = table.__getitem__
    return copy


class _Int8Table(nn.Module):
    def __init__(self, table: Tensor) -> None:
        super().__init__()
        self.scales = nn.Buffer(row_scales(table, _LARGEST_CODE))
        self.codes = nn.Buffer((table / self.scales).round().to(torch.int8))

    def __getitem__(self, rows: Tensor | slice) -> Tensor:
        return self.codes[rows].float() * self.scales[rows]


class _Int8Linear(nn.Module):
    def __init__(self, layers: Sequence[nn.Linear], sample: Tensor, after_activation: bool) -> None:
        super().__init__()
        weight, bias = concatenate(layers)
        gain, shift = smoothing_for(weight, sample, after_activation)
        self.smooths = not after_activation
        self.gain = nn.Buffer(gain)
        self.shift = nn.Buffer(shift)
        scales = row_scales(weight / gain, _LARGEST_WEIGHT_CODE)
        codes = (weight / gain / scales).round()
        self.codes = nn.Buffer(codes.T.to(torch.int8).contiguous())
        self.scales = nn.Buffer(scales[:, 0])
        # The bias undoes the shift, and the weight's mean rounding error on the sample.
        mean = sample.mean(0)
        self.bias = nn.Buffer(bias + weight @ mean - (codes * scales) @ (mean * gain + shift))

    def forward(
        self,
        x: Tensor,
        activation: str | None = None,
        dropout: float = 0,
        residual: Tensor | None = None,
        gate: Tensor | None = None,
    ) -> Tensor:
        if self.smooths:
            x = x * self.gain + self.shift
        scales = row_scales(x, _LARGEST_CODE)
        zero_point = torch.tensor(_ZERO_POINT, dtype=torch.uint8)
        operator = torch.onnx.ops.symbolic
        inputs = x / scales, torch.tensor(1.0), zero_point
        codes = operator("QuantizeLinear", inputs, dtype=torch.uint8, shape=x.shape)
        shape = (*x.shape[:-1], len(self.bias))
        sums = operator("MatMulInteger", (codes, self.codes, zero_point), dtype=torch.int32, shape=shape)
        return epilogue(sums.float() * self.scales * scales + self.bias, activation, 0, residual, gate)
