"""The fused operations of training, each with its backward pass: a linear layer, layer norm and the MLM loss.

Each calls a CPU kernel if one can serve its input, and otherwise PyTorch's operators, which are also its reference.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from bertsmith.indexing import round_up
from bertsmith.kernels.dropout import HashedDropout
from bertsmith.kernels.dropout import dropout as apply_dropout
from bertsmith.runtime import native
from bertsmith.runtime.native import FLOAT_TYPES, TYPE_CODES, Kernels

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
ACTIVATION_CODES = {None: 0, "gelu": 1, "gelu_new": 2, "gelu_pytorch_tanh": 2, "relu": 3, "silu": 4, "tanh": 5}
# A packed weight has blocks of this many outputs, whose inputs are padded to a multiple of this many bytes.
_BLOCK_OUTPUTS, _INPUT_BYTES = 32, 64
# In integers, each output also has a scale and an offset.
_SCALING_BYTES = 8
# With fewer rows, packing an fp32 weight takes longer than PyTorch's whole multiplication.
_MIN_FP32_ROWS = 8
# The weight's gradient is a sum over the rows, and a longer one could overflow in int8.
_MAX_INT8_ROWS = 65_536
# A library's matrix multiplication is fastest when the vocabulary fills whole tiles.
_VOCABULARY_MULTIPLE = 64
# The MLM kernel takes this many tokens of the vocabulary at a time.
_VOCABULARY_CHUNK = 256
# It is the same for any number of threads, because it decides the order of a sum.
_WORD_LOSS_TASKS = 32


class Linear(nn.Linear):
    """A linear layer that also applies what follows it: an activation, a gate, dropout and a residual."""

    # While gradients are recorded, the CPU kernels multiply in this type. All else stays in floating point.
    integers: torch.dtype | None = None

    def forward(
        self,
        input: Tensor,
        activation: str | None = None,
        dropout: float = 0,
        residual: Tensor | None = None,
        gate: Tensor | None = None,
    ) -> Tensor:
        """`residual + dropout(activation(input @ weight.T + bias) * gate)`."""
        needs_grad = torch.is_grad_enabled()
        integers = self.integers if needs_grad else None
        if integers and input.shape[0] > _MAX_INT8_ROWS:
            integers = torch.int16
        kernels = native.for_tensor(input, integers)
        dtype = self._kernel_dtype(input) if kernels else None
        if kernels is None or dtype is None:
            return epilogue(super().forward(input), activation, dropout, residual, gate)
        if gate is not None:  # only inference fuses it
            return epilogue(self.forward(input, activation), None, dropout, residual, gate)
        settings = _Settings(kernels, integers or dtype, dtype, activation, HashedDropout.draw(dropout), needs_grad)
        return _FusedLinear.apply(input, self.weight, self.bias, residual, settings)

    def _kernel_dtype(self, input: Tensor) -> torch.dtype | None:
        """The floating-point type that the kernel would work in, or None if PyTorch should do it."""
        dtype = self.weight.dtype
        if dtype not in FLOAT_TYPES:
            return None
        if torch.is_autocast_enabled("cpu"):
            return torch.bfloat16 if torch.get_autocast_dtype("cpu") == torch.bfloat16 else None
        is_slower = dtype == torch.float32 and len(input) < _MIN_FP32_ROWS
        return None if is_slower or input.dtype != dtype else dtype


def multiply_in_integers(network: nn.Module, dtype: torch.dtype | None) -> None:
    """Sets the type that its linear layers train in. None is floating point."""
    for layer in network.modules():
        if isinstance(layer, Linear):
            layer.integers = dtype


def epilogue(
    y: Tensor, activation: str | None, dropout: float, residual: Tensor | None, gate: Tensor | None
) -> Tensor:
    """The reference for all that follows the multiplication."""
    if activation:
        y = ACTIVATIONS[activation](y)
    if gate is not None:
        y = y * gate
    return apply_dropout(y, dropout, residual)


class _Settings(NamedTuple):
    kernels: Kernels
    multiplies_in: torch.dtype
    dtype: torch.dtype  # of the activations
    activation: str | None
    dropout: HashedDropout
    needs_grad: bool


class _FusedLinear(torch.autograd.Function):
    """The weight is packed straight from fp32, once for each direction. A kept copy would only cost memory."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, settings: _Settings
    ) -> Tensor:
        kernels, multiplies_in, dtype, activation, dropout, needs_grad = settings
        output_dtype = dtype
        if residual is not None:
            output_dtype = torch.promote_types(dtype, residual.dtype)
            residual = contiguous_rows(residual)
        x = contiguous_rows(x)
        rows, inputs = x.shape
        y = x.new_empty((rows, weight.shape[0]), dtype=output_dtype)
        slopes = torch.empty_like(y, dtype=dtype) if activation and needs_grad else None  # of the activation
        # The weight's gradient reads the input. In integers, that is saved already transposed and quantized.
        packed_input = row_gains = None
        if ctx.needs_input_grad[1] and not multiplies_in.is_floating_point:
            packed_input = _new_packed(inputs, rows, multiplies_in)
            row_gains = x.new_empty(rows, dtype=torch.float32)

        product = x, contiguous_rows(weight), TYPE_CODES[multiplies_in], y
        epilogue = bias, ACTIVATION_CODES[activation], residual, *dropout
        kernels.run("linear_forward", *product, *epilogue, slopes, packed_input, row_gains)
        ctx.save_for_backward(x if multiplies_in.is_floating_point else packed_input, row_gains, weight, slopes)
        ctx.settings = settings, x.dtype
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        saved_input, row_gains, weight, slopes = ctx.saved_tensors
        settings, input_dtype = ctx.settings
        needs_x, needs_weight, needs_bias, needs_residual, _ = ctx.needs_input_grad
        outputs, inputs = weight.shape
        grad_x = grad.new_empty((grad.shape[0], inputs), dtype=input_dtype) if needs_x else None
        grad_weight = weight.new_empty((outputs, inputs)) if needs_weight else None
        grad_bias = weight.new_empty(outputs) if needs_bias else None
        product = saved_input, row_gains, contiguous_rows(weight), TYPE_CODES[settings.multiplies_in]
        grads = grad_x, grad_weight, grad_bias
        settings.kernels.run("linear_backward", contiguous_rows(grad), *product, slopes, *settings.dropout, *grads)
        return *grads, grad if needs_residual else None, None


def _new_packed(outputs: int, inputs: int, dtype: torch.dtype) -> Tensor:
    blocks = round_up(outputs, _BLOCK_OUTPUTS) // _BLOCK_OUTPUTS
    line_bytes = round_up(inputs * dtype.itemsize, _INPUT_BYTES) + (
        0 if dtype.is_floating_point else _SCALING_BYTES
    )
    return torch.empty((blocks, _BLOCK_OUTPUTS * line_bytes // dtype.itemsize), dtype=dtype, device="cpu")


def pack_weight(kernels: Kernels, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds [N, K] to `dtype` and lays it out for the kernel. A transposed weight needs no copy first."""
    outputs, inputs = weight.shape
    packed = _new_packed(outputs, inputs, dtype)
    kernels.run("pack_weight", weight if 1 in weight.stride() else weight.contiguous(), packed)
    return packed


def matmul(x: Tensor, weight: Tensor, integers: torch.dtype | None = None) -> Tensor:
    """`x @ weight.T` as the layers compute it, for measuring a device."""
    kernels = native.for_tensor(x, integers)
    if kernels is None:
        return functional.linear(x, weight)
    settings = _Settings(kernels, integers or x.dtype, x.dtype, None, HashedDropout.draw(0), needs_grad=False)
    return _FusedLinear.apply(x, weight, None, None, settings)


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
        grad_gain = torch.empty_like(gain)
        grad_bias = torch.empty_like(gain) if ctx.needs_input_grad[2] else None
        kernels.run("layer_norm_backward", x, contiguous_rows(grad), gain, epsilon, grad_x, grad_gain, grad_bias)
        return grad_x, grad_gain, grad_bias, None, None


def word_loss(
    x: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, classes: int, integers: torch.dtype | None = None
) -> Tensor:
    """The MLM loss: the summed cross-entropy of the logits `x @ weight.T + bias`, over the first `classes` rows.

    In a small model this is a quarter of the work. The gradient of the logits is their softmax, minus 1 at the
    target. So the kernel needs one [R, V] buffer in low precision, where autograd would make several in fp32.
    """
    kernels = native.for_tensor(x, integers)
    if kernels and weight.dtype == bias.dtype == torch.float32:
        return _FusedWordLoss.apply(x, weight, bias, targets, classes, TYPE_CODES[integers or x.dtype], kernels)
    padding = round_up(classes, _VOCABULARY_MULTIPLE) - classes
    weight = functional.pad(weight[:classes], (0, 0, 0, padding))
    bias = functional.pad(bias[:classes], (0, padding), value=-torch.inf)  # so the padding gets no probability
    return functional.cross_entropy(functional.linear(x, weight, bias).float(), targets, reduction="sum")


class _FusedWordLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        targets: Tensor,
        classes: int,
        type_code: int,
        kernels: Kernels,
    ) -> Tensor:
        rows = len(x)
        chunks = round_up(classes, _VOCABULARY_CHUNK) // _VOCABULARY_CHUNK
        targets = targets.long().contiguous()
        exponentials = x.new_empty(chunks * rows, _VOCABULARY_CHUNK)
        maxima, sums = bias.new_empty(2, chunks, rows)
        target_logits = bias.new_empty(rows)
        inputs = contiguous_rows(x), contiguous_rows(weight[:classes]), type_code, bias[:classes], targets
        kernels.run("word_loss", *inputs, exponentials, maxima, sums, target_logits)

        log_totals = (maxima + sums.log()).logsumexp(0)
        to_probabilities = (maxima - log_totals).exp()
        ctx.save_for_backward(x, weight, bias, targets, exponentials, to_probabilities)
        ctx.settings = classes, type_code, kernels
        return (log_totals - target_logits).sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        x, weight, bias, targets, exponentials, to_probabilities = ctx.saved_tensors
        classes, type_code, kernels = ctx.settings
        # The chunks of the vocabulary are dealt to tasks, each of which sums into its own copy of `grad_x`.
        tasks = min(len(to_probabilities), _WORD_LOSS_TASKS)
        grad_x = bias.new_empty(tasks, *x.shape)
        grad_weight = weight.new_empty(weight.shape)
        grad_weight[classes:] = 0
        grad_bias = torch.zeros_like(bias)
        inputs = contiguous_rows(x), contiguous_rows(weight[:classes]), type_code, targets, exponentials
        results = grad_x.flatten(0, 1), grad_weight[:classes], grad_bias[:classes]
        kernels.run("word_loss_backward", *inputs, to_probabilities * grad, float(grad), *results)
        return grad_x.sum(0), grad_weight, grad_bias, None, None, None, None


def contiguous_rows(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()


def refuse_double_backward() -> None:
    """For a kernel's backward pass. `once_differentiable` stays silent if the incoming gradient is a constant."""
    if torch.is_grad_enabled():
        raise RuntimeError(
            "bertsmith's CPU kernels have no second derivative. "
            f"For create_graph=True, set the environment variable {native.VARIABLE}={native.PLAIN}."
        )
