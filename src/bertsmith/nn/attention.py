"""Multi-head scaled dot-product attention (Vaswani et al., 2017).

`PlainAttention` is the formula as the paper has it. ONNX export and the attention pictures run it. Training and
inference run faster implementations from `kernels/`, which the tests compare with it.
"""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional


@dataclass
class PlainAttention:
    """softmax(QKᵀ / √D) V for each head, on one packed batch. A token attends only to the tokens of its own text.

    Axes are counted from the end, so it also takes a padded batch, where the tensors have B as a first axis.
    """

    texts: Tensor  # [T], the number of the text that each token belongs to
    positions: Tensor  # [T], each token's position in its text
    heads: int

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, window: int | None, bias: Tensor | None, dropout: float
    ) -> Tensor:
        """Three tensors [T, H] to one. For BERT, `window` and `bias` are None."""
        query = self.split_heads(query)  # [A, T, D]
        key = self.split_heads(key)
        value = self.split_heads(value)
        weights = self.weights(query, key, window, bias)  # [A, T, T]
        attended = functional.dropout(weights, dropout) @ value  # [A, T, D]
        return self.join_heads(attended)

    def weights(self, query: Tensor, key: Tensor, window: int | None, bias: Tensor | None) -> Tensor:
        """[A, T, T]: at [a, i, j], how much token i attends to token j in head a. Each sum over j is 1."""
        head_size = query.shape[-1]
        scores = query @ key.mT / head_size**0.5

        # The attention mask: true where the query's text is the key's. The new first axis is for the heads.
        visible = self.texts[..., None, :, None] == self.texts[..., None, None, :]
        if window is not None:  # ModernBERT
            visible = visible & (self.distances().abs() <= window)
        if bias is not None:  # MPNet
            farthest = bias.shape[1] // 2
            scores = scores + bias[:, self.distances().clamp(-farthest, farthest) + farthest]

        return scores.masked_fill(~visible, -torch.inf).softmax(-1)

    def split_heads(self, x: Tensor) -> Tensor:
        """[T, H] to [A, T, D]."""
        return x.unflatten(-1, (self.heads, -1)).transpose(-3, -2)

    def join_heads(self, x: Tensor) -> Tensor:
        """[A, T, D] to [T, H]."""
        return x.transpose(-3, -2).flatten(-2)

    def distances(self) -> Tensor:
        """[T, T]: at [i, j], how many positions token j comes after token i."""
        return self.positions[None, :] - self.positions[:, None]


class Attention(Protocol):
    """What a block needs of any implementation. An instance serves one batch, and knows where its texts end."""

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, window: int | None, bias: Tensor | None, dropout: float
    ) -> Tensor:
        """Takes a query [R, H] for each row to compute, and a key and a value [T, H] for each token. Gives [R, H].

        With a `window`, a token attends only to those that are at most that far away. `bias` [A, 2M + 1] is added
        to the scores, by the distance between the two tokens, from -M to M.
        """
