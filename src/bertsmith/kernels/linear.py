"""The matrix multiplication of a linear layer, by the fastest kernel there is.

On an x86 CPU, PyTorch's own linear layer copies the bias into the result before it multiplies, and in fp32 it calls
MKL, which is slow on AMD processors with AVX-512. oneDNN's operators do neither, and also multiply in int8.
They are private, so only this file calls them, and a PyTorch that lacks one gets its own linear layer.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from bertsmith.kernels.activations import ACTIVATIONS
from bertsmith.kernels.dropout import dropout as apply_dropout
from bertsmith.runtime.private import (
    HAS_ONEDNN,
    cpu_has,
)

# Without VNNI, pairs of products are summed in 16 bits, and larger weights would overflow them.
INT8_WEIGHT_LIMIT = 127 if cpu_has("vnni") else 63
# The layout of a weight is chosen for this many rows, and serves any number.
_USUAL_ROWS = 512
# Up to here oneDNN is quicker than MKL even with AVX2 alone.
_FEW_ROWS = 128
_FUSED_ACTIVATIONS = {
    "gelu": ("gelu", "none"),
    "gelu_new": ("gelu", "tanh"),
    "gelu_pytorch_tanh": ("gelu", "tanh"),
    "relu": ("relu", ""),
    None: ("none", ""),
}
_ONEDNN_TYPES: tuple[torch.dtype, ...] = ()
if HAS_ONEDNN:
    # With AVX2 alone, MKL is the quicker of the two.
    if torch.backends.cpu.get_cpu_capability() == "AVX512":
        _ONEDNN_TYPES += (torch.float32,)
    if torch.ops.mkldnn._is_mkldnn_bf16_supported():
        _ONEDNN_TYPES += (torch.bfloat16,)


def _suits_onednn(x: Tensor) -> bool:
    if torch.compiler.is_exporting():  # ONNX has no such operators
        return False
    return x.device.type == "cpu" and x.dtype in _ONEDNN_TYPES and x.ndim == 2 and len(x) > 0


def matmul(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`, for tensors of one type. It has no gradient."""
    # The operator copies a transposed weight, which pays only where the other choice is MKL.
    if _suits_onednn(x) and (weight.is_contiguous() or x.dtype == torch.float32):
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return functional.linear(x, weight, bias)


def pack_weight(weight: Tensor) -> Tensor:
    """A weight that will not change, as the quickest kernel reads it."""
    if _suits_onednn(weight):
        return torch.ops.mkldnn._reorder_linear_weight(weight, _USUAL_ROWS)
    return weight


def suits_fused_matmul(x: Tensor, weight: Tensor) -> bool:
    """For a weight from `pack_weight`."""
    return weight.is_mkldnn or (HAS_ONEDNN and x.dtype == torch.float32 and len(x) <= _FEW_ROWS)


def fused_matmul(
    x: Tensor, weight: Tensor, bias: Tensor, activation: str | None, residual: Tensor | None
) -> Tensor:
    """With either the activation or the residual sum, in the same pass."""
    if residual is not None:
        return torch.ops.mkldnn._linear_pointwise.binary(x, residual, weight, bias, "add")
    name, algorithm = _FUSED_ACTIVATIONS[activation]
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, name, [], algorithm)


def pack_int8_weight(codes: Tensor) -> Tensor:
    return torch.ops.onednn.qlinear_prepack(codes, [_USUAL_ROWS, codes.shape[1]])


def int8_matmul(codes: Tensor, zero: int, weight: Tensor, scales: Tensor) -> Tensor:
    """`(codes - zero) @ weight.T * scales` in fp32. The layout is for unsigned codes whose `zero` is not 0."""
    no_shift = torch.zeros(1, dtype=torch.long)
    return torch.ops.onednn.qlinear_pointwise(
        codes, 1.0, zero, weight, scales, no_shift, None, 1.0, 0, torch.float32, "none", [], ""
    )


class _Matmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return matmul(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        of_x, of_weight, of_bias = ctx.needs_input_grad
        # Only PyTorch's own multiplication can be differentiated a second time.
        multiply = functional.linear if torch.is_grad_enabled() else matmul
        return (
            multiply(grad, weight.T) if of_x else None,
            grad.T @ x if of_weight else None,
            grad.sum(0) if of_bias else None,
        )


class Linear(nn.Linear):
    def forward(
        self, input: Tensor, activation: str | None = None, dropout: float = 0, residual: Tensor | None = None
    ) -> Tensor:
        """`residual + dropout(activation(input @ weight.T + bias))`. Faster layers do these steps in one pass."""
        y = self._multiply(input)
        if activation:
            y = ACTIVATIONS[activation](y)
        return apply_dropout(y, dropout, residual)

    def _multiply(self, input: Tensor) -> Tensor:
        low = torch.is_autocast_enabled("cpu")
        dtype = torch.get_autocast_dtype("cpu") if low else self.weight.dtype
        if not _suits_onednn(input) or input.dtype != dtype:
            return super().forward(input)
        bias = None if self.bias is None else self.bias.to(dtype)
        return _Matmul.apply(input, self.weight.to(dtype), bias)
