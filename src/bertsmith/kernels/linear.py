"""A linear layer, and the fastest matrix multiplication that the CPU has for it.

On an x86 CPU, PyTorch's own linear layer copies the bias into the result before it multiplies, and in fp32 it calls
MKL, which is slow on AMD processors with AVX-512. oneDNN's operators do neither, and also multiply in int8.
They are private to PyTorch, so only this file calls them. Where one is missing, `functional.linear` is used.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from bertsmith.kernels.activations import ACTIVATIONS
from bertsmith.kernels.dropout import dropout as apply_dropout
from bertsmith.runtime.private import HAS_ONEDNN, cpu_has

# Without VNNI, pairs of products are summed in 16 bits, and larger weights would overflow them.
INT8_WEIGHT_LIMIT = 127 if cpu_has("vnni") else 63
# oneDNN chooses a weight's memory layout for inputs of this many rows. The layout works for any number.
_USUAL_ROWS = 512
# For inputs of up to this many rows, oneDNN is faster than MKL even with AVX2 alone.
_FEW_ROWS = 128
# oneDNN's name and algorithm for each activation.
_FUSED_ACTIVATIONS = {
    "gelu": ("gelu", "none"),
    "gelu_new": ("gelu", "tanh"),
    "gelu_pytorch_tanh": ("gelu", "tanh"),
    "relu": ("relu", ""),
    None: ("none", ""),
}
# The dtypes that oneDNN multiplies on this CPU.
_ONEDNN_TYPES: tuple[torch.dtype, ...] = ()
if HAS_ONEDNN:
    # With AVX2 alone, MKL is the faster of the two.
    if torch.backends.cpu.get_cpu_capability() == "AVX512":
        _ONEDNN_TYPES += (torch.float32,)
    if torch.ops.mkldnn._is_mkldnn_bf16_supported():
        _ONEDNN_TYPES += (torch.bfloat16,)


def _suits_onednn(x: Tensor) -> bool:
    if torch.compiler.is_exporting():  # ONNX has no such operators
        return False
    return x.device.type == "cpu" and x.dtype in _ONEDNN_TYPES and x.ndim == 2 and len(x) > 0


def matmul(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`, for tensors of one dtype. Autograd cannot differentiate it."""
    # oneDNN first copies a transposed weight. That is worth it only in fp32, where the alternative is MKL.
    if _suits_onednn(x) and (weight.is_contiguous() or x.dtype == torch.float32):
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return functional.linear(x, weight, bias)


def pack_weight(weight: Tensor) -> Tensor:
    """Reorders a constant weight into the memory layout that the fastest kernel reads."""
    if _suits_onednn(weight):
        return torch.ops.mkldnn._reorder_linear_weight(weight, _USUAL_ROWS)
    return weight


def suits_fused_matmul(x: Tensor, weight: Tensor) -> bool:
    """Whether `fused_matmul` is the fastest choice for this input and a weight from `pack_weight`."""
    return weight.is_mkldnn or (HAS_ONEDNN and x.dtype == torch.float32 and len(x) <= _FEW_ROWS)


def fused_matmul(
    x: Tensor, weight: Tensor, bias: Tensor, activation: str | None, residual: Tensor | None
) -> Tensor:
    """`x @ weight.T + bias`, and in the same pass either the activation or the addition of the residual."""
    if residual is not None:
        return torch.ops.mkldnn._linear_pointwise.binary(x, residual, weight, bias, "add")
    name, algorithm = _FUSED_ACTIVATIONS[activation]
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, name, [], algorithm)


def pack_int8_weight(codes: Tensor) -> Tensor:
    return torch.ops.onednn.qlinear_prepack(codes, [_USUAL_ROWS, codes.shape[1]])


def int8_matmul(codes: Tensor, zero: int, weight: Tensor, scales: Tensor) -> Tensor:
    """`(codes - zero) @ weight.T * scales` in fp32. The packed weight expects uint8 codes with a nonzero `zero`."""
    weight_zero_point = torch.zeros(1, dtype=torch.long)
    return torch.ops.onednn.qlinear_pointwise(
        codes, 1.0, zero, weight, scales, weight_zero_point, None, 1.0, 0, torch.float32, "none", [], ""
    )


class _Matmul(torch.autograd.Function):
    """`matmul` with a backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return matmul(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad
        # Only PyTorch's own multiplication can be differentiated a second time.
        multiply = functional.linear if torch.is_grad_enabled() else matmul
        grad_x = multiply(grad, weight.T) if needs_x else None
        grad_weight = grad.T @ x if needs_weight else None
        grad_bias = grad.sum(0) if needs_bias else None
        return grad_x, grad_weight, grad_bias


class Linear(nn.Linear):
    def forward(
        self, input: Tensor, activation: str | None = None, dropout: float = 0, residual: Tensor | None = None
    ) -> Tensor:
        """`residual + dropout(activation(input @ weight.T + bias))`. The layers for inference fuse these steps."""
        y = self._multiply(input)
        if activation:
            y = ACTIVATIONS[activation](y)
        return apply_dropout(y, dropout, residual)

    def _multiply(self, input: Tensor) -> Tensor:
        is_autocast = torch.is_autocast_enabled("cpu")
        dtype = torch.get_autocast_dtype("cpu") if is_autocast else self.weight.dtype
        if not _suits_onednn(input) or input.dtype != dtype:
            return super().forward(input)
        bias = None if self.bias is None else self.bias.to(dtype)
        return _Matmul.apply(input, self.weight.to(dtype), bias)
