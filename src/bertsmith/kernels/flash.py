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


def has_flash(x: Tensor) -> bool:
    """PyTorch's kernel needs Ampere or later, and is not in every build."""
    return (
        x.is_cuda
        and torch.backends.cuda.is_flash_attention_available()
        and torch.cuda.get_device_capability(x.device) >= (8, 0)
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


class Edges(NamedTuple):
    """Where each text starts, and where the last ends."""

    offsets: Tensor
    longest: int
    heads: int

    @staticmethod
    def of(lengths: Ints, x: Tensor, heads: int, dropout_rate: float) -> "Edges | None":
        """For the rows `x` [T, H]. None where the kernel cannot serve: it has no dropout and no fp32."""
        width = x.shape[1] // heads
        if dropout_rate or x.dtype.itemsize != 2 or width > _WIDEST_HEAD or width % _HEAD_STEP or not has_flash(x):
            return None
        # Filler rows are a text of their own. The kernel would leave stray memory in a row that is in none.
        offsets = np.unique(np.concatenate([[0], np.cumsum(lengths), [len(x)]]))
        longest = round_up(int(lengths.max()), _LENGTH_STEP)
        return Edges(to_device(offsets, x.device, torch.int32), longest, heads)

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        # Importing it loads PyTorch's compiler, which would slow every start on a CPU.
        from torch.nn.attention.varlen import varlen_attn

        q, k, v = (x.unflatten(1, (self.heads, -1)) for x in (query, key, value))
        return cast(Tensor, varlen_attn(q, k, v, self.offsets, self.offsets, self.longest, self.longest)).flatten(1)
