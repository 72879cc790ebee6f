"""Attention on a GPU. Two of PyTorch's kernels read a packed batch as it is, and a third way takes padded groups.

On an H100, `varlen_attn` and `scaled_dot_product_attention` both prefer cuDNN, which builds a plan for each new
shape, and nearly every batch of ours has a new shape. `varlen_attn` has no setting against that, and no dropout.
So the packed kernels are called by their private names, as PyTorch's nested tensors call them.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from bertsmith.indexing import Ints, round_up
from bertsmith.notes import warn
from bertsmith.runtime import gpu as private
from bertsmith.runtime.gpu import to_device

# Takes queries, keys and values [T, A, D], the texts' offsets, a bound on their length, a window and dropout.
PackedKernel = Callable[[Tensor, Tensor, Tensor, Tensor, int, int | None, float], Tensor]

# Each text takes one place on an axis of CUDA's grid, and this is the length of that axis.
MOST_TEXTS = 65_535
_WIDEST_HEAD, _HEAD_STEP = 128, 8
# The kernels want only a bound on the length, and a steady one spares a compilation.
_LENGTH_STEP = 128
_BACKENDS_WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def flash_kernel(
    query: Tensor, key: Tensor, value: Tensor, offsets: Tensor, longest: int, window: int | None, dropout: float
) -> Tensor:
    """FlashAttention-2, for Ampere and later."""
    reach = -1 if window is None else window
    attended, *_ = torch.ops.aten._flash_attention_forward(
        query,
        key,
        value,
        cum_seq_q=offsets,
        cum_seq_k=offsets,
        max_q=longest,
        max_k=longest,
        dropout_p=dropout,
        is_causal=False,
        return_debug_mask=False,
        window_size_left=reach,
        window_size_right=reach,
    )
    return attended


def efficient_kernel(
    query: Tensor, key: Tensor, value: Tensor, offsets: Tensor, longest: int, window: int | None, dropout: float
) -> Tensor:
    """The memory-efficient kernel, which also runs on a T4, and in fp32."""
    assert window is None and not dropout
    attended, *_ = torch.ops.aten._efficient_attention_forward(
        query[None],
        key[None],
        value[None],
        bias=None,
        cu_seqlens_q=offsets,
        cu_seqlens_k=offsets,
        max_seqlen_q=longest,
        max_seqlen_k=longest,
        dropout_p=0.0,
        custom_mask_type=0,
        compute_log_sumexp=torch.is_grad_enabled(),
    )
    return attended[0]


@cache
def usable_kernels(device: torch.device, dtype: torch.dtype, head_width: int) -> tuple[PackedKernel, ...]:
    """PyTorch knows which kernels its build has, and on which GPUs and types they run."""
    if device.type != "cuda" or head_width > _WIDEST_HEAD or head_width % _HEAD_STEP:
        return ()
    if absent := private.missing(*private.ATTENTION_OPERATORS):
        warn(f"PyTorch {torch.__version__} lacks {', '.join(absent)}, so attention is padded, which is slower.")
        return ()
    sample = torch.empty(1, 1, _LENGTH_STEP, head_width, device=device, dtype=dtype)
    question = torch.backends.cuda.SDPAParams(sample, sample, sample, None, 0.0, False, False)
    kernels: list[PackedKernel] = []
    with torch.cuda.device(device):  # the answers are for the current GPU
        if torch.backends.cuda.can_use_flash_attention(question):
            kernels.append(flash_kernel)
        if torch.backends.cuda.can_use_efficient_attention(question):
            kernels.append(efficient_kernel)
    return tuple(kernels)


def choose_packed_kernel(
    device: torch.device, dtype: torch.dtype, head_width: int, texts: int, *, has_dropout: bool, has_window: bool
) -> PackedKernel | None:
    """None where the batch must be padded. So must one with a bias for the scores, which neither kernel adds."""
    if texts + 1 > MOST_TEXTS:  # the filler rows are one more
        return None
    kernels = usable_kernels(device, dtype, head_width)
    if flash_kernel in kernels:
        return flash_kernel
    if efficient_kernel in kernels and not (has_dropout or has_window):
        return efficient_kernel
    return None


class PackedAttention(NamedTuple):
    kernel: PackedKernel
    offsets: Tensor  # where each text starts, and where the last ends
    longest: int
    heads: int

    @staticmethod
    def of(kernel: PackedKernel, lengths: Ints, rows: int, heads: int, device: torch.device) -> "PackedAttention":
        # Filler rows are a text of their own. The kernel would leave stray memory in a row that is in none.
        offsets = np.unique(np.concatenate([[0], np.cumsum(lengths), [rows]]))
        longest = round_up(int(np.diff(offsets).max()), _LENGTH_STEP)
        longest = min(longest, rows)  # the memory-efficient backward pass refuses a bound above the rows
        return PackedAttention(kernel, to_device(offsets, device, torch.int32), longest, heads)

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, window: int | None, bias: Tensor | None, dropout: float
    ) -> Tensor:
        assert bias is None
        query, key, value = (x.unflatten(1, (self.heads, -1)) for x in (query, key, value))
        return self.kernel(query, key, value, self.offsets, self.longest, window, dropout).flatten(1)


def padded_gpu_kernel(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, dropout: float) -> Tensor:
    """Attention on a grid [B, A, L, D] of padded texts."""
    if len(query) > MOST_TEXTS:
        parts = []
        for start in range(0, len(query), MOST_TEXTS):
            texts = slice(start, start + MOST_TEXTS)
            own_bias = bias if bias is None or len(bias) == 1 else bias[texts]
            parts.append(padded_gpu_kernel(query[texts], key[texts], value[texts], own_bias, dropout))
        return torch.cat(parts)
    if dropout and not query.is_cuda:  # on mps, PyTorch refuses dropout in a frozen block, which has no gradient
        scores = query * query.shape[-1] ** -0.5 @ key.mT
        weights = (scores if bias is None else scores + bias).softmax(-1)
        return functional.dropout(weights, dropout) @ value
    with sdpa_kernel(_BACKENDS_WITHOUT_CUDNN):
        return functional.scaled_dot_product_attention(query, key, value, bias, dropout)
