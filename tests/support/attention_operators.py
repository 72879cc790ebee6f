"""CPU kernels for the two attention operators that PyTorch has only for CUDA.

Autograd and the compiler then see the real operators, with PyTorch's own derivatives and shape rules. Each kernel
also makes every check that its CUDA original makes of a packed batch. In PyTorch's `native/transformers/cuda`,
those are in `attention.cu`, `attention_backward.cu`, `flash_attn/flash_api.cpp` and `mem_eff_attention/kernel_*.h`.
"""

from contextlib import contextmanager

import torch

_HALF_TYPES = (torch.float16, torch.bfloat16)
_ALIGNMENT = 16  # bytes, which the kernels load at once
_GRID_AXIS = 65_535  # CUDA launches no more texts or heads than this


def _check_tensors(query, *others):
    """Each is [T, A, D]."""
    assert query.ndim == 3 and 0 < query.shape[1] <= _GRID_AXIS and query.shape[2] > 0
    for x in (query, *others):
        assert (x.shape, x.dtype, x.layout) == (query.shape, query.dtype, torch.strided)
        assert x.stride(2) == 1, "The last dimension must be contiguous"
        steps = x.storage_offset(), x.stride(0), x.stride(1)
        assert not any(step * x.itemsize % _ALIGNMENT for step in steps), "Not correctly aligned"


def _check_offsets(rows, offsets, key_offsets, longest, longest_key):
    for x in (offsets, key_offsets):
        assert x.dtype == torch.int32 and x.ndim == 1 and x.is_contiguous()
    assert 0 < len(offsets) - 1 <= _GRID_AXIS
    assert offsets.equal(key_offsets)
    # The originals take these on trust, and would compute with stray memory.
    assert offsets[0] == 0 and offsets[-1] == rows
    assert 0 < offsets.diff().min() <= offsets.diff().max() <= min(longest, longest_key)


def _check_flash(tensors, texts, dropout, is_causal):
    _check_tensors(*tensors)
    rows, _, head_width = tensors[0].shape
    _check_offsets(rows, *texts)
    assert tensors[0].dtype in _HALF_TYPES
    assert head_width % 8 == 0 and head_width <= 256
    assert 0 <= dropout < 1 and not is_causal


def _check_efficient(tensors, texts, bias, dropout, mask_type):
    assert all(x.ndim == 4 and len(x) == 1 for x in tensors), "cu_seqlen only supports batch_size=1"
    _check_tensors(*(x[0] for x in tensors))
    _check_offsets(tensors[0].shape[1], *texts)
    assert tensors[0].dtype in (*_HALF_TYPES, torch.float32)
    assert bias is None and not dropout and not mask_type


def _visible(offsets, window_size_left=None, window_size_right=None):
    """[T, T]: which keys each query attends to."""
    lengths, left, right = offsets.diff().tolist(), window_size_left, window_size_right
    visible = torch.block_diag(*(torch.ones(length, length, dtype=torch.bool) for length in lengths))
    if left not in (None, -1):
        visible = visible.triu(-left)
    if right not in (None, -1):
        visible = visible.tril(right)
    return visible


def _by_head(*tensors):
    return [x.double().transpose(0, 1) for x in tensors]  # autocast leaves fp64 alone


def _by_token(x, like):
    return x.transpose(0, 1).to(like.dtype).contiguous()


def _weights(query, key, visible, dropout, seed):
    """The softmax of the scores, and the factors by which dropout multiplies it."""
    scores = query @ key.mT * query.shape[-1] ** -0.5
    draws = torch.rand(scores.shape, generator=torch.Generator().manual_seed(seed))
    return scores.masked_fill(~visible, -torch.inf).softmax(-1), (draws >= dropout) / (1 - dropout)


def _forward(query, key, value, visible, dropout=0.0, seed=0):
    q, k, v = _by_head(query, key, value)
    weights, kept = _weights(q, k, visible, dropout, seed)
    return _by_token((weights * kept) @ v, query)


def _backward(grad, query, key, value, visible, dropout=0.0, seed=0):
    grad, q, k, v = _by_head(grad, query, key, value)
    weights, kept = _weights(q, k, visible, dropout, seed)
    grad_weights = grad @ v.mT * kept
    grad_scores = weights * (grad_weights - (grad_weights * weights).sum(-1, keepdim=True)) * q.shape[-1] ** -0.5
    return tuple(_by_token(x, query) for x in (grad_scores @ k, grad_scores.mT @ q, (weights * kept).mT @ grad))


def _flash_forward(query, key, value, *arguments, **window):
    *texts, dropout, is_causal, returns_weights = arguments
    _check_flash((query, key, value), texts, dropout, is_causal)
    assert not returns_weights
    state = torch.randint(2**31, (2,))
    attended = _forward(query, key, value, _visible(texts[0], **window), dropout, int(state[0]))
    log_sums = torch.zeros(query.shape[1], len(query))
    return attended, log_sums, state.to(torch.uint64), torch.zeros((), dtype=torch.uint64), query.new_empty(0)


def _flash_backward(grad, query, key, value, out, log_sums, *arguments, **window):
    *texts, dropout, is_causal, state, _ = arguments
    _check_flash((query, key, value, grad.contiguous(), out.contiguous()), texts, dropout, is_causal)
    assert (log_sums.shape, log_sums.dtype) == ((query.shape[1], len(query)), torch.float32)
    assert state.dtype == torch.uint64
    return _backward(grad, query, key, value, _visible(texts[0], **window), dropout, int(state.long()[0]))


def _log_sums_shape(query, offsets, longest):
    return len(offsets) - 1, query.shape[2], -(-longest // 32) * 32


def _efficient_forward(query, key, value, bias, *arguments):
    texts, (dropout, mask_type, *keeps_log_sums) = arguments[:4], arguments[4:]
    _check_efficient((query, key, value), texts, bias, dropout, mask_type)
    offsets, _, longest, longest_key = texts
    attended = _forward(query[0], key[0], value[0], _visible(offsets))
    log_sums = torch.zeros(_log_sums_shape(query, offsets, longest if any(keeps_log_sums) else 0))
    return attended[None], log_sums, torch.tensor(0), torch.tensor(0), longest, longest_key


def _efficient_backward(grad, query, key, value, bias, out, *arguments):
    *texts, log_sums, dropout, _, _, mask_type, bias_requires_grad = arguments
    _check_efficient((query, key, value, grad.contiguous(), out), texts, bias, dropout, mask_type)
    offsets, _, longest, longest_key = texts
    # Only the backward pass has these two.
    assert longest_key <= key.shape[1], f"Invalid max_seqlen_k: {longest_key}"
    assert longest <= query.shape[1], f"Invalid max_seqlen_q: {longest}"
    assert log_sums.shape == _log_sums_shape(query, offsets, longest) and log_sums.is_contiguous()
    assert out.is_contiguous() and not bias_requires_grad
    grads = _backward(grad[0], query[0], key[0], value[0], _visible(offsets))
    return *(x[None] for x in grads), torch.zeros(())


@contextmanager
def attention_operators_on_the_cpu():
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", _flash_forward, "CPU")
        library.impl("_flash_attention_backward", _flash_backward, "CPU")
        library.impl("_efficient_attention_forward", _efficient_forward, "CPU")
        library.impl("_efficient_attention_backward", _efficient_backward, "CPU")
        yield
