"""Where each head looks. The fast kernels never hold these weights, so the plain formula is run."""

from collections import deque
from dataclasses import dataclass, field

import torch
from torch import Tensor

from bertsmith.nn.attention import PlainAttention
from bertsmith.nn.batch import PackedBatch
from bertsmith.nn.bert import Bert
from bertsmith.nn.layout import Layout


@dataclass
class _RecordingAttention(PlainAttention):
    recorded: list[Tensor] = field(default_factory=list)

    def weights(self, query: Tensor, key: Tensor, window: int | None, bias: Tensor | None) -> Tensor:
        weights = super().weights(query, key, window, bias)
        self.recorded.append(weights)
        return weights


@torch.no_grad()
def attention_maps(bert: Bert, text: PackedBatch) -> Tensor:
    """[layers, A, T, T] for a batch of one text. A row is a token that looks, and sums to 1."""
    ids, segments, positions = map(torch.from_numpy, (text.ids, text.segments, text.positions))
    attention = _RecordingAttention(torch.from_numpy(text.owners), positions, bert.config.num_attention_heads)
    deque(bert.eval().layers(Layout(ids, segments, positions, attention)), maxlen=0)
    return torch.stack(attention.recorded)
