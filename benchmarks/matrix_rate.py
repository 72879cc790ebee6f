"""The best rate of large matrix multiplications on this CPU, which is an upper bound for training and inference."""

from collections.abc import Callable
from functools import partial

import torch
from common import seconds_of

from bertsmith.kernels.packed_linear import int8_linear, packed_linear
from bertsmith.runtime import native
from bertsmith.runtime.hardware import Hardware

ROWS, INPUTS, OUTPUTS = 2048, 2048, 2048
OPERATIONS = 2.0 * ROWS * INPUTS * OUTPUTS


@torch.no_grad()
def fastest_product(precision: str) -> Callable[[], object]:
    """PyTorch's own, oneDNN's or ours, whichever is the fastest here. The last two have their weight packed."""
    dtype = Hardware(torch.device("cpu"), precision).dtype
    layer = torch.nn.Linear(INPUTS, OUTPUTS).requires_grad_(False)
    x, weight = torch.randn(ROWS, INPUTS, dtype=dtype), layer.weight.to(dtype)
    has_onednn = hasattr(torch.ops.mkldnn, "_linear_pointwise")
    products = [partial(torch.nn.functional.linear, x, weight)]
    if has_onednn and precision == "int8":
        codes = torch.randint(64, (OUTPUTS, INPUTS), dtype=torch.int8)
        packed = torch.ops.onednn.qlinear_prepack(codes, [ROWS, INPUTS])
        operands = (
            x.to(torch.int8).view(torch.uint8),
            1.0,
            128,
            packed,
            torch.ones(OUTPUTS),
            torch.zeros(1).long(),
        )
        products.append(partial(torch.ops.onednn.qlinear_pointwise, *operands, None, 1.0, 0, dtype, "none", [], ""))
    elif has_onednn:
        packed = torch.ops.mkldnn._reorder_linear_weight(weight, ROWS)
        products.append(partial(torch.ops.mkldnn._linear_pointwise, x, packed, None, "none", [], ""))
    if kernels := native.active():
        if precision == "int8":
            ours = int8_linear(kernels, [layer], x, False)
        elif precision == "int16":
            ours = packed_linear(kernels, [layer], torch.int16)
        else:
            ours = packed_linear(kernels, [layer], dtype)
        products.append(partial(ours, x))
    return min(products, key=lambda product: min(seconds_of(product) for _ in range(4)))


def rates(product: Callable[[], object], seconds: float) -> tuple[float, float]:
    """Operations a second: sustained for this long, and in the quickest single product."""
    durations = [seconds_of(product)]
    while sum(durations) < seconds:
        durations.append(seconds_of(product))
    return OPERATIONS * len(durations) / sum(durations), OPERATIONS / min(durations)
