"""A model as other runtimes take it: from padded tensors, through the same blocks and heads."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from bertsmith.store.folder import MASKED_WORD, TrainedBert

INPUTS = ("input_ids", "attention_mask", "token_type_ids")


@dataclass(frozen=True)
class Padding:
    key_bias: Tensor  # [B, 1, 1, L]
    heads: int

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        query, key, value = (x.unflatten(2, (self.heads, -1)).transpose(1, 2) for x in (query, key, value))
        scores = query @ key.mT * query.shape[-1] ** -0.5 + self.key_bias
        return (scores.softmax(-1) @ value).transpose(1, 2).flatten(2)


class PaddedModel(nn.Module):
    def __init__(self, model: TrainedBert) -> None:
        super().__init__()
        head = model.own_head
        self.network, self.head = model.network, head.network if head else None
        self.task = head.settings.task if head else "fill" if MASKED_WORD in model.heads else None
        self.words = len(model.tokenizer)
        self.pooling = model.pooling() if self.task in (None, "fill", "similarity") else None
        self.eval().requires_grad_(False)

    @property
    def outputs(self) -> list[str]:
        if self.task == "qa":
            return ["start_logits", "end_logits"]
        return ["logits"] * (self.task not in (None, "similarity")) + ["embeddings"] * bool(self.pooling)

    def forward(self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor) -> tuple[Tensor, ...]:
        bert, head, real = self.network.bert, self.head, attention_mask.float()[:, :, None]
        padding = Padding((real.mT[:, None] - 1) * torch.finfo().max, bert.config.num_attention_heads)
        layers = [bert.embeddings.summed(input_ids, token_type_ids, torch.arange(input_ids.shape[1]))]
        for block in bert.blocks:
            layers.append(block(layers[-1], layers[-1], padding))
        x = layers[-1]
        if head and head.mix:
            x = head.read(torch.stack([_mean(layer, real) if head.pooled else layer for layer in layers], dim=-1))
        elif head:
            x = head.read(x[:, 0] if head.pooled else x)
        if not self.pooling:
            return x.unbind(-1) if self.task == "qa" else (x,)
        mode = self.pooling.mode
        vectors = x[:, 0] if mode == "cls" else _mean(x, real) if mode == "mean" else (x + (real - 1) * 1e9).amax(1)
        vectors = functional.normalize(vectors) if self.pooling.normalize else vectors
        return (self.network.word_logits(x, self.words), vectors) if self.task == "fill" else (vectors,)


def _mean(x: Tensor, real: Tensor) -> Tensor:
    return (x * real).sum(1) / real.sum(1)
