"""Attention on a dense grid [B, A, L, D] of texts that have one length, in memory that is linear in that length."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from bertsmith.kernels.dropout import dropout

# Takes queries, keys, values, a bias for the scores, and a dropout rate.
Kernel = Callable[[Tensor, Tensor, Tensor, Tensor | None, float], Tensor]

# Under this many multiplications, compiling a bf16 kernel for the shape costs more than it saves. fp32 needs none.
_SMALL_MATMUL = 10**7
# Past this many scores for a head, PyTorch's fused kernel is used, which never holds them all.
_MOST_HELD_SCORES = 1024 * 1024
# With a window, this many queries are taken at once, beside only the keys that they can see.
_TILE = 64


def hidden_score(dtype: torch.dtype) -> float:
    """The bias of a key that must not be seen. It is finite, so that a row of padding gives no NaN."""
    return torch.finfo(dtype).min / 4


def attend(
    kernel: Kernel,
    grids: tuple[Tensor, Tensor, Tensor],
    padding: Tensor | None,
    window: int | None,
    bias: Tensor | None,
    dropout_rate: float,
) -> Tensor:
    """`padding` [B, A, 1, L] hides keys. With a window or a bias, there must be a query for every key."""
    query, key, value = grids
    length = key.shape[2]
    if window is not None and window >= length - 1:
        window = None
    if window is None and bias is None:
        return kernel(query, key, value, padding, dropout_rate)

    reach = length if window is None else window
    tile = _TILE if length > 2 * (_TILE + reach) else length
    places = torch.arange(length, device=key.device)
    parts = []
    for start, queries in zip(range(0, length, tile), query.split(tile, dim=2), strict=True):
        seen = slice(max(0, start - reach), start + tile + reach)
        distances = places[None, seen] - places[start : start + tile, None]
        score_bias = _bias_by_distance(distances, window, bias, query.dtype)
        if padding is not None:
            score_bias = score_bias + padding[..., seen]
        parts.append(kernel(queries, key[:, :, seen], value[:, :, seen], score_bias, dropout_rate))
    return torch.cat(parts, dim=2) if len(parts) > 1 else parts[0]


def _bias_by_distance(distances: Tensor, window: int | None, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    if bias is None:
        score_bias = torch.zeros_like(distances, dtype=dtype)[None]
    else:
        farthest = bias.shape[1] // 2
        score_bias = bias.to(dtype)[:, distances.clamp(-farthest, farthest) + farthest]
    if window is not None:
        score_bias = score_bias.masked_fill(distances.abs() > window, hidden_score(dtype))
    return score_bias[None]


def fused_kernel(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, dropout_rate: float) -> Tensor:
    return functional.scaled_dot_product_attention(query, key, value, bias, dropout_rate)


def cpu_training_kernel(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, dropout_rate: float
) -> Tensor:
    """On a CPU, in bf16, two plain matrix multiplications train several times faster than the fused kernel."""
    assert bias is not None
    if _has_many_scores(query, key) and not dropout_rate:
        return fused_kernel(query, key, value, bias, 0)

    shape, dtype = query.shape, query.dtype
    bias = bias.expand(*shape[:2], -1, -1)
    query, key, value, bias = (x.flatten(0, 1) for x in (query, key, value, bias))
    if dtype.itemsize == 2 and query.numel() * key.shape[1] < _SMALL_MATMUL:
        query, key, value, bias = (x.float() for x in (query, key, value, bias))
    with torch.autocast("cpu", enabled=False):
        scores = torch.baddbmm(bias, query * shape[-1] ** -0.5, key.mT)
        weights = dropout(scores.softmax(-1), dropout_rate)
        return (weights @ value).to(dtype).view(shape)


def cpu_inference_kernel(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, dropout_rate: float
) -> Tensor:
    """The choice goes by one text's size, so that no text's result depends on how many are beside it."""
    texts, _, _, head_width = query.shape
    if query.dtype != torch.bfloat16 or query.numel() // texts * key.shape[2] < _SMALL_MATMUL:
        bias = None if bias is None else bias.float()
        return fused_kernel(query.float(), key.float(), value.float(), bias, dropout_rate)
    if _has_many_scores(query, key):
        return fused_kernel(query, key, value, bias, dropout_rate)
    scores = query * head_width**-0.5 @ key.mT
    if bias is not None:
        scores += bias
    return dropout(scores.softmax(-1), dropout_rate) @ value


def _has_many_scores(query: Tensor, key: Tensor) -> bool:
    return query.shape[2] * key.shape[2] > _MOST_HELD_SCORES
