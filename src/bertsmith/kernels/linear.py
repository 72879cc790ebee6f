"""A linear layer that also applies what follows it: an activation, a gate, dropout and a residual."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from bertsmith.indexing import round_up
from bertsmith.kernels.activations import ACTIVATION_CODES, ACTIVATIONS
from bertsmith.kernels.calling import gradients_by_reference, new_column_sums, with_plain_rows
from bertsmith.kernels.dropout import NO_DROPOUT, HashedDropout
from bertsmith.kernels.dropout import dropout as apply_dropout
from bertsmith.runtime import native
from bertsmith.runtime.native import FLOAT_TYPES, Argument, Kernels

# The layout of a packed weight: blocks of this many outputs, whose inputs are padded to this many bytes.
_BLOCK, _STEP_BYTES = 32, 64
# With fewer rows, packing an fp32 weight takes longer than PyTorch's whole multiplication.
_FEWEST_FP32_ROWS = 8


def finish(
    y: Tensor, activation: str | None, dropout: float, residual: Tensor | None, gate: Tensor | None
) -> Tensor:
    """The reference for all that follows the multiplication."""
    if activation:
        y = ACTIVATIONS[activation](y)
    if gate is not None:
        y = y * gate
    return apply_dropout(y, dropout, residual)


class Linear(nn.Linear):
    def forward(
        self,
        input: Tensor,
        activation: str | None = None,
        dropout: float = 0,
        residual: Tensor | None = None,
        gate: Tensor | None = None,
    ) -> Tensor:
        """`residual + dropout(activation(input @ weight.T + bias) * gate)`."""
        kernels = native.for_tensor(input)
        dtype = self._type_for_kernels(input) if kernels else None
        if kernels is None or dtype is None:
            return finish(super().forward(input), activation, dropout, residual, gate)
        if gate is not None:  # only inference fuses it
            return finish(self.forward(input, activation), None, dropout, residual, gate)
        weight = self.weight
        is_learning = torch.is_grad_enabled()
        hashed = HashedDropout.draw(dropout)
        return _FusedLinear.apply(
            input, weight, self.bias, residual, activation, hashed, dtype, kernels, is_learning
        )

    def _type_for_kernels(self, input: Tensor) -> torch.dtype | None:
        dtype = self.weight.dtype
        if dtype not in FLOAT_TYPES:
            return None
        if torch.is_autocast_enabled("cpu"):
            return torch.bfloat16 if torch.get_autocast_dtype("cpu") == torch.bfloat16 else None
        is_slower = dtype == torch.float32 and len(input) < _FEWEST_FP32_ROWS
        return None if is_slower or input.dtype != dtype else dtype


def pack_weight(kernels: Kernels, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Casts [N, K] and lays it out for the kernel, in one pass. It reads a transposed weight as it lies."""
    outputs, inputs = weight.shape
    shape = (round_up(outputs, _BLOCK) // _BLOCK, _BLOCK * round_up(inputs, _STEP_BYTES // dtype.itemsize))
    packed = weight.new_empty(shape, dtype=dtype)
    kernels.run("pack_weight", weight if 1 in weight.stride() else weight.contiguous(), packed)
    return packed


def run_linear(
    kernels: Kernels,
    x: Tensor,
    packed_weight: Argument,
    output: Tensor,
    bias: Argument | None = None,
    activation: str | None = None,
    gate: Tensor | None = None,
    residual: Tensor | None = None,
    scaling: tuple[Argument | None, Argument | None] = (None, None),
    slopes: Tensor | None = None,
    dropout: HashedDropout = NO_DROPOUT,
    norm: tuple[Argument | None, float] = (None, 0),
) -> None:
    """`linear` of c/kernels.h."""
    code = ACTIVATION_CODES[activation]
    kernels.run("linear", x, packed_weight, output, bias, code, gate, residual, *scaling, slopes, *dropout, *norm)


def _multiply(kernels: Kernels, x: Tensor, weight: Tensor, dtype: torch.dtype, result_type: torch.dtype) -> Tensor:
    """`x @ weight.T`, with both rounded to `dtype`. Either may be transposed."""
    result = x.new_empty((len(x), len(weight)), dtype=result_type)
    run_linear(kernels, x, pack_weight(kernels, weight, dtype), result)
    return result


def matmul(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T` as the layers compute it, for measuring a device."""
    if kernels := native.for_tensor(x):
        return _multiply(kernels, x, weight, x.dtype, x.dtype)
    return functional.linear(x, weight)


class _FusedLinear(torch.autograd.Function):
    """The weight is packed at each use, straight from fp32. A kept copy would last one step, and cost memory."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        residual: Tensor | None,
        activation: str | None,
        dropout: HashedDropout,
        dtype: torch.dtype,
        kernels: Kernels,
        is_learning: bool,
    ) -> Tensor:
        output_type = dtype
        if residual is not None:
            output_type = torch.promote_types(dtype, residual.dtype)
            residual = with_plain_rows(residual)
        output = x.new_empty((len(x), len(weight)), dtype=output_type)
        slopes = torch.empty_like(output, dtype=dtype) if activation and is_learning else None
        packed = pack_weight(kernels, weight, dtype)
        run_linear(
            kernels,
            with_plain_rows(x),
            packed,
            output,
            bias,
            activation,
            residual=residual,
            slopes=slopes,
            dropout=dropout,
        )
        ctx.save_for_backward(x, weight, bias, slopes)
        ctx.settings = activation, dropout, dtype, kernels
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, slopes = ctx.saved_tensors
        activation, dropout, dtype, kernels = ctx.settings
        needs_x, needs_weight, needs_bias, needs_residual = ctx.needs_input_grad[:4]
        rest = (grad if needs_residual else None, *[None] * 5)

        def reference(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            y = finish(functional.linear(x, weight, bias), activation, 0, None, None)
            return y * dropout.factors(torch.arange(len(y)), y.shape[1])

        if torch.is_grad_enabled():
            return *gradients_by_reference(reference, (x, weight, bias), grad), *rest

        grad = with_plain_rows(grad)
        grad_bias = None
        if activation or dropout.rate or needs_bias:
            before = grad.new_empty(grad.shape, dtype=dtype) if activation or dropout.rate else None
            column_sums = new_column_sums(grad)
            kernels.run("linear_backward", grad, before, column_sums, slopes, *dropout)
            grad = grad if before is None else before
            grad_bias = column_sums.sum(0) if needs_bias else None
        grad_x = _multiply(kernels, grad, weight.T, dtype, x.dtype) if needs_x else None
        grad_weight = _multiply(kernels, grad.T, x.T, dtype, weight.dtype) if needs_weight else None
        return grad_x, grad_weight, grad_bias, *rest
