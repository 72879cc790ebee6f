"""CPU kernels for the two attention operators that PyTorch has only for CUDA.

Autograd and the compiler then see the real operators, with PyTorch's own derivatives and shape rules. Each kernel
also checks what its CUDA original requires.
"""

from contextlib import contextmanager
from itertools import pairwise

import torch


def _visible(query, offsets, longest, left=None, right=None):
    """[T, T]: which keys each query attends to."""
    assert offsets.dtype == torch.int32 and query.ndim == 3 and query.stride(-1) == 1 and query.shape[-1] % 8 == 0
    edges = offsets.tolist()
    lengths = [end - start for start, end in pairwise(edges)]
    assert edges[0] == 0 and edges[-1] == len(query) and all(0 < length <= longest for length in lengths)
    visible = torch.block_diag(*(torch.ones(length, length, dtype=torch.bool) for length in lengths))
    if left not in (None, -1):
        visible = visible.triu(-left)
    if right not in (None, -1):
        visible = visible.tril(right)
    return visible


def _by_head(*tensors):
    assert len({x.dtype for x in tensors}) == 1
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


def _flash_forward(query, key, value, offsets, _, longest, __, dropout, is_causal, debug, **options):
    assert query.dtype.itemsize == 2 and not is_causal
    visible = _visible(query, offsets, longest, options.get("window_size_left"), options.get("window_size_right"))
    state = torch.randint(2**31, (2,))
    attended = _forward(query, key, value, visible, dropout, int(state[0]))
    log_sums = torch.zeros(query.shape[1], len(query))
    return attended, log_sums, state.to(torch.uint64), torch.zeros((), dtype=torch.uint64), query.new_empty(0)


def _flash_backward(grad, query, key, value, out, log_sums, offsets, _, longest, __, dropout, *rest, **options):
    _, state, _ = rest
    visible = _visible(query, offsets, longest, options.get("window_size_left"), options.get("window_size_right"))
    return _backward(grad, query, key, value, visible, dropout, int(state.long()[0]))


def _efficient_forward(query, key, value, bias, offsets, _, longest, __, dropout, mask_type, keeps_log_sums=False):
    assert len(query) == 1 and bias is None and not dropout and not mask_type
    attended = _forward(query[0], key[0], value[0], _visible(query[0], offsets, longest))
    log_sums = torch.zeros(len(offsets) - 1, query.shape[2], -(-longest // 32) * 32 if keeps_log_sums else 0)
    return attended[None], log_sums, torch.tensor(0), torch.tensor(0), longest, longest


def _efficient_backward(grad, query, key, value, bias, out, offsets, _, longest, __, log_sums, *rest):
    assert log_sums.numel()
    grads = _backward(grad[0], query[0], key[0], value[0], _visible(query[0], offsets, longest))
    return *(x[None] for x in grads), torch.zeros(())


@contextmanager
def attention_operators_on_the_cpu():
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", _flash_forward, "CPU")
        library.impl("_flash_attention_backward", _flash_backward, "CPU")
        library.impl("_efficient_attention_forward", _efficient_forward, "CPU")
        library.impl("_efficient_attention_backward", _efficient_backward, "CPU")
        yield
