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
from bertsmith.runtime.hardware import to_device

# Takes queries, keys and values [T, A, D], the texts' offsets, a bound on their length, a window and dropout.
PackedKernel = Callable[[Tensor, Tensor, Tensor, Tensor, int, int | None, float], Tensor]

# Each text takes one index on an axis of CUDA's launch grid, and this is the length of that axis.
_MAX_TEXTS = 65_535
_OPERATORS = ("_flash_attention_forward", "_efficient_attention_forward")
_MAX_HEAD_WIDTH, _HEAD_MULTIPLE = 128, 8
# The kernels want only a bound on the length, and one that seldom changes spares a compilation.
_LENGTH_MULTIPLE = 128
_BACKENDS_WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def flash_kernel(
    query: Tensor, key: Tensor, value: Tensor, offsets: Tensor, longest: int, window: int | None, dropout: float
) -> Tensor:
    """FlashAttention-2, for Ampere and later."""
    radius = -1 if window is None else window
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
        window_size_left=radius,
        window_size_right=radius,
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
    """The packed kernels that this build of PyTorch can run on this GPU, in this type."""
    if device.type != "cuda" or head_width > _MAX_HEAD_WIDTH or head_width % _HEAD_MULTIPLE:
        return ()
    if missing := [name for name in _OPERATORS if not hasattr(torch.ops.aten, name)]:
        warn(f"PyTorch {torch.__version__} lacks {', '.join(missing)}, so attention is padded, which is slower.")
        return ()
    sample = torch.empty(1, 1, _LENGTH_MULTIPLE, head_width, device=device, dtype=dtype)
    params = torch.backends.cuda.SDPAParams(sample, sample, sample, None, 0.0, False, False)
    kernels: list[PackedKernel] = []
    with torch.cuda.device(device):  # these checks are for the current GPU
        if torch.backends.cuda.can_use_flash_attention(params):
            kernels.append(flash_kernel)
        if torch.backends.cuda.can_use_efficient_attention(params):
            kernels.append(efficient_kernel)
    return tuple(kernels)


def choose_packed_kernel(
    device: torch.device, dtype: torch.dtype, head_width: int, texts: int, *, has_dropout: bool, has_window: bool
) -> PackedKernel | None:
    """None where the batch must be padded. So must one with a bias for the scores, which neither kernel adds."""
    if texts + 1 > _MAX_TEXTS:  # the padding rows are one more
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
        # Padding rows are a text of their own. The kernel would leave a row that is in no text uninitialized.
        offsets = np.unique(np.concatenate([[0], np.cumsum(lengths), [rows]]))
        longest = round_up(int(np.diff(offsets).max()), _LENGTH_MULTIPLE)
        longest = min(longest, rows)  # the memory-efficient backward pass refuses a bound above the rows
        return PackedAttention(kernel, to_device(offsets, device, torch.int32), longest, heads)

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, window: int | None, bias: Tensor | None, dropout: float
    ) -> Tensor:
        assert bias is None
        query, key, value = (x.unflatten(1, (self.heads, -1)) for x in (query, key, value))
        return self.kernel(query, key, value, self.offsets, self.longest, window, dropout).flatten(1)


def padded_gpu_kernel(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, dropout: float) -> Tensor:
    """Attention on a tensor [B, A, L, D] of padded texts."""
    if len(query) > _MAX_TEXTS:
        parts = []
        for start in range(0, len(query), _MAX_TEXTS):
            texts = slice(start, start + _MAX_TEXTS)
            own_bias = bias if bias is None or len(bias) == 1 else bias[texts]
            parts.append(padded_gpu_kernel(query[texts], key[texts], value[texts], own_bias, dropout))
        return torch.cat(parts)
    if dropout and not query.is_cuda:  # on mps, PyTorch refuses dropout in a frozen block, which has no gradient
        scores = query * query.shape[-1] ** -0.5 @ key.mT
        weights = (scores if bias is None else scores + bias).softmax(-1)
        return functional.dropout(weights, dropout) @ value
    with sdpa_kernel(_BACKENDS_WITHOUT_CUDNN):
        return functional.scaled_dot_product_attention(query, key, value, bias, dropout)
