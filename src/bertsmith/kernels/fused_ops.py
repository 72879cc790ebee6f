"""The fused operations of training, each with its backward pass: a linear layer, layer norm and the MLM loss.

Each calls a CPU kernel if one can serve its input, and otherwise PyTorch's operators, which are also its reference.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from bertsmith.indexing import round_up
from bertsmith.kernels.dropout import NO_DROPOUT, HashedDropout
from bertsmith.kernels.dropout import dropout as apply_dropout
from bertsmith.runtime import native
from bertsmith.runtime.native import FLOAT_TYPES, Argument, Kernels

# By their names in a `config.json`.
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "gelu_new": partial(functional.gelu, approximate="tanh"),
    "gelu_pytorch_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "silu": functional.silu,
    "tanh": torch.tanh,
}
# Their numbers in c/kernels.h.
_ACTIVATION_CODES = {None: 0, "gelu": 1, "gelu_new": 2, "gelu_pytorch_tanh": 2, "relu": 3, "silu": 4, "tanh": 5}
# A packed weight has blocks of this many outputs, whose inputs are padded to a multiple of this many bytes.
_BLOCK_OUTPUTS, _INPUT_BYTES = 32, 64
# With fewer rows, packing an fp32 weight takes longer than PyTorch's whole multiplication.
_MIN_FP32_ROWS = 8
# A sum over rows is taken in parts, whose number does not depend on the threads, so that runs repeat bit for bit.
_ROWS_PER_PARTIAL_SUM = 128
# A library's matrix multiplication is fastest when the vocabulary fills whole tiles.
_VOCABULARY_MULTIPLE = 64
# The MLM kernel takes this many tokens of the vocabulary at a time.
_VOCABULARY_CHUNK = 256


class Linear(nn.Linear):
    """A linear layer that also applies what follows it: an activation, a gate, dropout and a residual."""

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
        dtype = self._kernel_dtype(input) if kernels else None
        if kernels is None or dtype is None:
            return epilogue(super().forward(input), activation, dropout, residual, gate)
        if gate is not None:  # only inference fuses it
            return epilogue(self.forward(input, activation), None, dropout, residual, gate)
        settings = activation, HashedDropout.draw(dropout), dtype, kernels, torch.is_grad_enabled()
        return _FusedLinear.apply(input, self.weight, self.bias, residual, *settings)

    def _kernel_dtype(self, input: Tensor) -> torch.dtype | None:
        """The type that the kernel would multiply in, or None if PyTorch should do it."""
        dtype = self.weight.dtype
        if dtype not in FLOAT_TYPES:
            return None
        if torch.is_autocast_enabled("cpu"):
            return torch.bfloat16 if torch.get_autocast_dtype("cpu") == torch.bfloat16 else None
        is_slower = dtype == torch.float32 and len(input) < _MIN_FP32_ROWS
        return None if is_slower or input.dtype != dtype else dtype


def epilogue(
    y: Tensor, activation: str | None, dropout: float, residual: Tensor | None, gate: Tensor | None
) -> Tensor:
    """The reference for all that follows the multiplication."""
    if activation:
        y = ACTIVATIONS[activation](y)
    if gate is not None:
        y = y * gate
    return apply_dropout(y, dropout, residual)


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
        needs_grad: bool,
    ) -> Tensor:
        output_dtype = dtype
        if residual is not None:
            output_dtype = torch.promote_types(dtype, residual.dtype)
            residual = contiguous_rows(residual)
        y = x.new_empty((len(x), len(weight)), dtype=output_dtype)
        slopes = torch.empty_like(y, dtype=dtype) if activation and needs_grad else None  # of the activation
        rows, packed = contiguous_rows(x), pack_weight(kernels, weight, dtype)
        run_linear(kernels, rows, packed, y, bias, activation, residual=residual, slopes=slopes, dropout=dropout)
        ctx.save_for_backward(x, weight, slopes)
        ctx.settings = dropout, dtype, kernels
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        x, weight, slopes = ctx.saved_tensors
        dropout, dtype, kernels = ctx.settings
        needs_x, needs_weight, needs_bias, needs_residual = ctx.needs_input_grad[:4]
        grad_residual = grad if needs_residual else None
        grad = contiguous_rows(grad)
        grad_bias = None
        has_epilogue = slopes is not None or dropout.rate
        if has_epilogue or needs_bias:
            grad_product = grad.new_empty(grad.shape, dtype=dtype) if has_epilogue else None
            column_sums = _new_partial_sums(grad)
            kernels.run("linear_backward", grad, grad_product, column_sums, slopes, *dropout)
            grad = grad if grad_product is None else grad_product
            grad_bias = column_sums.sum(0) if needs_bias else None
        grad_x = _multiply(kernels, grad, weight.T, dtype, x.dtype) if needs_x else None
        grad_weight = _multiply(kernels, grad.T, x.T, dtype, weight.dtype) if needs_weight else None
        return grad_x, grad_weight, grad_bias, grad_residual, *[None] * 5


def pack_weight(kernels: Kernels, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Casts [N, K] and lays it out for the kernel, in one pass. A transposed weight needs no copy first."""
    outputs, inputs = weight.shape
    blocks = round_up(outputs, _BLOCK_OUTPUTS) // _BLOCK_OUTPUTS
    packed = weight.new_empty(
        (blocks, _BLOCK_OUTPUTS * round_up(inputs, _INPUT_BYTES // dtype.itemsize)), dtype=dtype
    )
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
    """Calls `linear` of c/kernels.h, which describes the arguments."""
    code = _ACTIVATION_CODES[activation]
    kernels.run("linear", x, packed_weight, output, bias, code, gate, residual, *scaling, slopes, *dropout, *norm)


def _multiply(kernels: Kernels, x: Tensor, weight: Tensor, dtype: torch.dtype, y_dtype: torch.dtype) -> Tensor:
    """`x @ weight.T`, with both rounded to `dtype`. Either may be transposed."""
    y = x.new_empty((len(x), len(weight)), dtype=y_dtype)
    run_linear(kernels, x, pack_weight(kernels, weight, dtype), y)
    return y


def matmul(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T` as the layers compute it, for measuring a device."""
    if kernels := native.for_tensor(x):
        return _multiply(kernels, x, weight, x.dtype, x.dtype)
    return functional.linear(x, weight)


class LayerNorm(nn.LayerNorm):
    """Layer norm whose output has the type of its input, on every device."""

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
            return _FusedLayerNorm.apply(input, weight, bias, self.eps, kernels)
        return _layer_norm(kernels, input, weight, bias, self.eps)


def _layer_norm(kernels: Kernels, x: Tensor, gain: Tensor, bias: Tensor | None, epsilon: float) -> Tensor:
    x = contiguous_rows(x)
    output = torch.empty_like(x)
    kernels.run("layer_norm", x, output, gain, bias, epsilon)
    return output


class _FusedLayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, bias: Tensor | None, epsilon: float, kernels: Kernels) -> Tensor:
        ctx.save_for_backward(x, gain)
        ctx.settings = epsilon, kernels
        return _layer_norm(kernels, x, gain, bias, epsilon)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        x, gain = ctx.saved_tensors
        epsilon, kernels = ctx.settings
        x = contiguous_rows(x)
        grad_x = x.new_empty(x.shape)
        gain_sums, bias_sums = _new_partial_sums(x), _new_partial_sums(x)
        kernels.run("layer_norm_backward", x, contiguous_rows(grad), gain, epsilon, grad_x, gain_sums, bias_sums)
        return grad_x, gain_sums.sum(0), bias_sums.sum(0) if ctx.needs_input_grad[2] else None, None, None


def word_loss(x: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, classes: int) -> Tensor:
    """The MLM loss: the summed cross-entropy of the logits `x @ weight.T + bias`, over the first `classes` rows.

    In a small model this is a quarter of the work. The gradient of the logits is their softmax, minus 1 at the
    target. So the kernel needs one [R, V] buffer in low precision, where autograd would make several in fp32.
    """
    kernels = native.for_tensor(x)
    if kernels and weight.dtype == bias.dtype == torch.float32:
        return _FusedWordLoss.apply(x, weight, bias, targets, classes, kernels)
    padding = round_up(classes, _VOCABULARY_MULTIPLE) - classes
    weight = functional.pad(weight[:classes], (0, 0, 0, padding))
    bias = functional.pad(bias[:classes], (0, padding), value=-torch.inf)  # so the padding gets no probability
    return functional.cross_entropy(functional.linear(x, weight, bias).float(), targets, reduction="sum")


class _FusedWordLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, classes: int, kernels: Kernels
    ) -> Tensor:
        rows = len(x)
        chunks = round_up(classes, _VOCABULARY_CHUNK) // _VOCABULARY_CHUNK
        targets = targets.long().contiguous()
        exponentials = x.new_empty(chunks * rows, _VOCABULARY_CHUNK)
        maxima, sums = bias.new_empty(2, chunks, rows)
        target_logits = bias.new_empty(rows)
        inputs = contiguous_rows(x), contiguous_rows(weight[:classes]), bias[:classes], targets
        kernels.run("word_loss", *inputs, exponentials, maxima, sums, target_logits)

        log_totals = (maxima + sums.log()).logsumexp(0)
        to_probabilities = (maxima - log_totals).exp()
        ctx.save_for_backward(x, weight, bias, targets, exponentials, to_probabilities)
        ctx.settings = classes, kernels
        return (log_totals - target_logits).sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        x, weight, bias, targets, exponentials, to_probabilities = ctx.saved_tensors
        classes, kernels = ctx.settings
        # The chunks of the vocabulary are dealt to tasks, each of which sums into its own copy of `grad_x`.
        tasks = min(len(to_probabilities), max(8, torch.get_num_threads()))
        grad_x = bias.new_empty(tasks, *x.shape)
        grad_weight = weight.new_empty(weight.shape)
        grad_weight[classes:] = 0
        grad_bias = torch.zeros_like(bias)
        inputs = contiguous_rows(x), contiguous_rows(weight[:classes]), targets, exponentials
        results = grad_x.flatten(0, 1), grad_weight[:classes], grad_bias[:classes]
        kernels.run("word_loss_backward", *inputs, to_probabilities * grad, float(grad), *results)
        return grad_x.sum(0), grad_weight, grad_bias, None, None, None


def contiguous_rows(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()


def _new_partial_sums(x: Tensor) -> Tensor:
    """A buffer for a kernel's partial sums of the columns of `x`."""
    return x.new_empty((len(x) // _ROWS_PER_PARTIAL_SUM + 1, x.shape[1]), dtype=torch.float32)


def refuse_double_backward() -> None:
    """For a kernel's backward pass. `once_differentiable` stays silent if the incoming gradient is a constant."""
    if torch.is_grad_enabled():
        raise RuntimeError(
            "bertsmith's CPU kernels have no second derivative. "
            f"For create_graph=True, set the environment variable {native.VARIABLE}={native.PLAIN}."
        )
