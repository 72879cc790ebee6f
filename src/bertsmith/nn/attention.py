"""Scaled dot-product attention: what a block asks of it, and the plain formula.

The faster implementations in `kernels/` give the same results, and the tests hold them to this one.
"""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional


class Attention(Protocol):
    """It is made for one batch, and knows which tokens belong to the same text."""

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, window: int | None, bias: Tensor | None, dropout: float
    ) -> Tensor:
        """Takes a query [R, H] for each row to update, and a key and a value [T, H] for each token. Gives [R, H].

        With a `window`, a token sees only those that are at most that far away. `bias` [A, 2M + 1] is added to
        the scores, by the distance from -M to M. BERT uses neither.
        """


@dataclass
class PlainAttention:
    """softmax(QKᵀ / √D) V. It also takes padded batches, where each tensor has a batch dimension in front."""

    texts: Tensor  # [T], the text that each token belongs to
    positions: Tensor  # [T]
    heads: int

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, window: int | None, bias: Tensor | None, dropout: float
    ) -> Tensor:
        weights = self.weights(self.split_heads(query), self.split_heads(key), window, bias)
        attended = functional.dropout(weights, dropout) @ self.split_heads(value)  # [A, T, D]
        return attended.transpose(-3, -2).flatten(-2)

    def weights(self, query: Tensor, key: Tensor, window: int | None, bias: Tensor | None) -> Tensor:
        """[A, T, T]: how much each token looks at each other one. Every row sums to 1."""
        head_width = query.shape[-1]
        scores = query @ key.mT / head_width**0.5

        visible = self.texts[..., None, :, None] == self.texts[..., None, None, :]
        distances = self.positions[None, :] - self.positions[:, None]
        if window is not None:
            visible = visible & (distances.abs() <= window)
        if bias is not None:
            farthest = bias.shape[1] // 2
            scores = scores + bias[:, distances.clamp(-farthest, farthest) + farthest]

        return scores.masked_fill(~visible, -torch.inf).softmax(-1)

    def split_heads(self, x: Tensor) -> Tensor:
        """[T, H] to [A, T, D]."""
        return x.unflatten(-1, (self.heads, -1)).transpose(-3, -2)
