"""The private parts of PyTorch that our kernels call, and which of them this PyTorch lacks."""

import platform
from operator import attrgetter

import torch

# Builds for other processors have other operators, and nothing is missing there.
IS_X86_WITH_ONEDNN = torch.backends.mkldnn.is_available() and platform.machine().lower() in ("x86_64", "amd64")
FLOAT_OPERATORS = (
    "ops.mkldnn._is_mkldnn_bf16_supported",
    "ops.mkldnn._linear_pointwise.default",
    "ops.mkldnn._linear_pointwise.binary",
    "ops.mkldnn._reorder_linear_weight",
)
INT8_OPERATORS = ("ops.onednn.qlinear_prepack", "ops.onednn.qlinear_pointwise")
ATTENTION_OPERATORS = ("ops.aten._flash_attention_forward", "ops.aten._efficient_attention_forward")
CPU_QUERIES = ("cpu._is_vnni_supported", "cpu._is_avx512_bf16_supported", "cpu._is_amx_tile_supported")


def missing(*names: str) -> list[str]:
    """The names, each relative to `torch`, that do not exist."""
    absent = []
    for name in names:
        try:
            attrgetter(name)(torch)
        except AttributeError:
            absent.append(f"torch.{name}")
    return absent


HAS_ONEDNN = IS_X86_WITH_ONEDNN and not missing(*FLOAT_OPERATORS)
HAS_INT8 = IS_X86_WITH_ONEDNN and not missing(*INT8_OPERATORS)


def cpu_has(feature: str) -> bool:
    """`vnni`, `avx512_bf16` or `amx_tile`. Where PyTorch cannot tell, no is the safe answer."""
    query = getattr(torch.cpu, f"_is_{feature}_supported", None)
    return bool(query and query())
