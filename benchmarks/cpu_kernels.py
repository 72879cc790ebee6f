"""Each CPU kernel's speed-up over plain PyTorch, in each instruction set that this processor has.

    python benchmarks/cpu_kernels.py

A cell is the median of rounds in which the two take turns. Training's kernels run forward and backward. To hold
PyTorch to the same instructions, run one set at a time:

    ONEDNN_MAX_CPU_ISA=AVX2 ATEN_CPU_CAPABILITY=avx2 python benchmarks/cpu_kernels.py --set avx2
"""

from collections.abc import Callable
from statistics import median

import numpy as np
import torch
from common import argument_parser, keep_freed_memory, seconds_of

from bertsmith.kernels.cpu_attention import CpuAttention
from bertsmith.kernels.fused_ops import LayerNorm, Linear, word_loss
from bertsmith.kernels.packed_linear import PlainLinear, int8_linear, packed_linear
from bertsmith.kernels.torch_attention import GroupedAttention
from bertsmith.runtime import native
from bertsmith.runtime.instruction_sets import PORTABLE
from bertsmith.runtime.native import Kernels

# MiniLM's shape, on 1,024 tokens.
HIDDEN, HEADS, WORDS = 384, 12, 30_522
LENGTHS = np.array([128, 128, 112, 96, 96, 80, 80, 64, 64, 48, 48, 32, 32, 16])
Work = Callable[[], object]


def with_backward(forward: Callable[..., torch.Tensor], *inputs: torch.Tensor) -> Work:
    gradient = torch.ones_like(forward(*inputs))
    return lambda: forward(*inputs).backward(gradient)


def jobs(kernels: Kernels | None, dtype: torch.dtype) -> dict[str, Work]:
    rows = int(LENGTHS.sum())
    x, key, value = (torch.randn(rows, HIDDEN, dtype=dtype, requires_grad=True) for _ in range(3))
    wide = torch.randn(rows, 4 * HIDDEN, dtype=dtype, requires_grad=True)
    expand, contract, words = Linear(HIDDEN, 4 * HIDDEN), Linear(4 * HIDDEN, HIDDEN), Linear(HIDDEN, WORDS)
    targets = torch.randint(WORDS, (rows // 7,))
    with torch.no_grad():
        if kernels:
            attention = CpuAttention.of(kernels, LENGTHS, LENGTHS, HEADS)
            packed = packed_linear(kernels, [expand], dtype)
            int16 = packed_linear(kernels, [expand], torch.int16)
            int8 = int8_linear(kernels, [expand], x.float(), False)
        else:
            attention = GroupedAttention.of(LENGTHS, rows, HEADS, x.device, dtype)
            packed = int16 = int8 = PlainLinear([expand], dtype)
    return {
        "Linear and GELU": with_backward(lambda: expand(x, "gelu")),
        "Linear, dropout and residual": with_backward(lambda: contract(wide, dropout=0.1, residual=x)),
        "Norm of bf16": with_backward(LayerNorm(HIDDEN), x.detach().bfloat16().requires_grad_()),
        "Attention with dropout": with_backward(attention, x, key, value, None, None, 0.1),
        "MLM loss": with_backward(lambda: word_loss(x[: len(targets)], words.weight, words.bias, targets, WORDS)),
        "Inference: linear and GELU": lambda: packed(x.detach(), "gelu"),
        "The same in int16": lambda: int16(x.detach(), "gelu"),
        "The same in int8": lambda: int8(x.detach(), "gelu"),
    }


def speedups(kernels: Kernels, rounds: int) -> dict[str, float]:
    def timed(which: Kernels | None, work: Work) -> float:
        # Each turn has an autocast block of its own, as a step has, so that no cast weight is kept.
        with native.using(which), torch.autocast("cpu", enabled=kernels.has_bf16):
            return seconds_of(work)

    works = {}
    for which in (kernels, None):
        with native.using(which), torch.autocast("cpu", enabled=kernels.has_bf16):
            works[which] = jobs(which, torch.bfloat16 if kernels.has_bf16 else torch.float32)
    return {
        name: median(timed(None, works[None][name]) / timed(kernels, work) for _ in range(rounds))
        for name, work in works[kernels].items()
    }


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--set", action="append", choices=native.runnable_sets())
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    keep_freed_memory()
    names = arguments.set or [name for name in native.runnable_sets() if name != PORTABLE]
    results = [speedups(native.load(name), arguments.rounds) for name in names]
    print(f"| | {' | '.join(names)} |\n{'|---' * (len(names) + 1)}|")
    for job in results[0]:
        print(f"| {job} | {' | '.join(f'{result[job]:.1f}' for result in results)} |")


if __name__ == "__main__":
    main()
