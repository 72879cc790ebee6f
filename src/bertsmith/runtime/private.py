"""The private parts of PyTorch that our kernels call, and which of them this PyTorch lacks."""

from operator import attrgetter

import torch

ATTENTION_OPERATORS = ("ops.aten._flash_attention_forward", "ops.aten._efficient_attention_forward")


def missing(*names: str) -> list[str]:
    """The names, each relative to `torch`, that do not exist."""
    absent = []
    for name in names:
        try:
            attrgetter(name)(torch)
        except AttributeError:
            absent.append(f"torch.{name}")
    return absent


def cpu_has(feature: str) -> bool:
    """`avx512_bf16` or `amx_tile`. Where PyTorch cannot tell, no is the safe answer."""
    query = getattr(torch.cpu, f"_is_{feature}_supported", None)
    return bool(query and query())
