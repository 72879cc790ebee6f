"""Flash attention on a GPU, which reads a packed batch as it is."""

from functools import cache
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from bertsmith.indexing import Ints, round_up
from bertsmith.notes import warn
from bertsmith.runtime.transfer import to_device

_WIDEST_HEAD, _HEAD_STEP = 128, 8
# The kernel wants only a bound on the length, and a steady one spares a compilation.
_LENGTH_STEP = 128


def has_flash(device: torch.device) -> bool:
    """PyTorch's kernel needs Ampere or later, and is not in every build."""
    return (
        device.type == "cuda"
        and torch.backends.cuda.is_flash_attention_available()
        and torch.cuda.get_device_capability(device) >= (8, 0)
        and _has_varlen_attn()
    )


@cache
def _has_varlen_attn() -> bool:
    try:
        from torch.nn.attention.varlen import varlen_attn  # noqa: F401
    except ImportError:
        warn(f"PyTorch {torch.__version__} lacks varlen_attn, so attention runs on padded batches, more slowly.")
        return False
    return True


def suits_flash(device: torch.device, dtype: torch.dtype, head_width: int) -> bool:
    """The kernel has no fp32. It also has no dropout, window or bias, which the caller must see to."""
    is_supported_head = head_width <= _WIDEST_HEAD and head_width % _HEAD_STEP == 0
    return dtype.itemsize == 2 and is_supported_head and has_flash(device)


class FlashAttention(NamedTuple):
    offsets: Tensor  # where each text starts, and where the last ends
    longest: int
    heads: int

    @staticmethod
    def of(lengths: Ints, rows: int, heads: int, device: torch.device) -> "FlashAttention":
        # Filler rows are a text of their own. The kernel would leave stray memory in a row that is in none.
        offsets = np.unique(np.concatenate([[0], np.cumsum(lengths), [rows]]))
        longest = round_up(int(lengths.max()), _LENGTH_STEP)
        return FlashAttention(to_device(offsets, device, torch.int32), longest, heads)

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, window: int | None, bias: Tensor | None, dropout: float
    ) -> Tensor:
        # Importing it loads PyTorch's compiler, which would slow every start on a CPU.
        from torch.nn.attention.varlen import varlen_attn

        assert window is None and bias is None and not dropout
        query, key, value = (x.unflatten(1, (self.heads, -1)) for x in (query, key, value))
        attended = varlen_attn(query, key, value, self.offsets, self.offsets, self.longest, self.longest)
        return cast(Tensor, attended).flatten(1)
