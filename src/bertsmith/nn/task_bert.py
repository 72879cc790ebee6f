"""BERT with the head of a task on it."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from bertsmith.indexing import Ints
from bertsmith.kernels.dropout import dropout
from bertsmith.nn.batch import PackedBatch
from bertsmith.nn.bert import Bert
from bertsmith.nn.layers import dense
from bertsmith.runtime.transfer import to_device


def reduce_runs(x: Tensor, lengths: Ints | list[int], how: str = "mean") -> Tensor:
    """[N, C] to [len(lengths), C]: the `mean`, `sum` or `amax` of each run of rows."""
    if len(lengths) == len(x):
        return x
    owners = to_device(np.repeat(np.arange(len(lengths)), lengths), x.device)
    start = x.new_full((len(lengths), x.shape[1]), -torch.inf if how == "amax" else 0)
    return start.scatter_reduce(0, owners[:, None].expand_as(x), x, how, include_self=False)


class LayerMix(nn.Module):
    """A learned mean of the layers, as in ELMo (Peters et al., 2018), and a small network on top of it."""

    def __init__(self, bert: Bert) -> None:
        super().__init__()
        config = bert.architecture
        self._normalises = config.norm_first  # such blocks' outputs grow from layer to layer
        self.layers = nn.Parameter(torch.zeros(config.num_hidden_layers + 1))
        self.expand = dense(config.hidden_size, config.hidden_size, config)
        self.contract = dense(config.hidden_size, config.hidden_size, config)

    def forward(self, layers: Tensor) -> Tensor:
        """[R, H, layers] to [R, H]."""
        if self._normalises:
            layers = nn.functional.layer_norm(layers.mT, layers.shape[-2:-1]).mT
        x = layers @ self.layers.softmax(0)
        return x + self.contract(nn.functional.gelu(self.expand(x)))


class TaskBert(nn.Module):
    """Gives `outputs` numbers for each wanted row, or with none, the row's vector.

    A head that is `pooled` answers for a whole text, from the row of its [CLS].
    """

    def __init__(self, bert: Bert, outputs: int, pooled: bool, frozen: bool) -> None:
        super().__init__()
        self.config = bert.architecture
        self.bert = bert
        self.pooled = pooled
        self.mix = LayerMix(bert) if frozen else None
        self.head = dense(bert.config.hidden_size, outputs, bert.config) if outputs else None
        self.seen_tokens: nn.Parameter | None = None
        self._seen_ids = np.empty(0, dtype=np.int64)
        self._slots = np.empty(0, dtype=np.int64)
        self._shift = 0.0
        self._scale = 1.0

    @property
    def uses_pooler(self) -> bool:
        reads_tokens = self.head is not None and self.config.pooler_reads_tokens
        return self.mix is None and (self.pooled or reads_tokens)

    @property
    def reads_mean(self) -> bool:
        """Of a text's tokens, in place of its first. A frozen [CLS] was never taught to sum its text up."""
        return self.pooled and (self.mix is not None or self.config.pools_mean)

    def forward(self, batch: PackedBatch, rows: Ints | None) -> Tensor:
        if self.mix:
            x = self._frozen_layers(batch, rows)
        elif self.reads_mean:
            x = self.gather(self._encode(batch, None), batch, rows)
        else:
            x = self._encode(batch, rows)
        with torch.autocast(x.device.type, enabled=False):
            return self.read(x.float())

    def gather(self, x: Tensor, batch: PackedBatch, rows: Ints | None) -> Tensor:
        """From every token's vector [T, H] to those that the head reads [R, H]."""
        if self.reads_mean:
            return reduce_runs(x.float(), batch.lengths)
        return x.float() if rows is None else x[to_device(rows, x.device)].float()

    def read(self, x: Tensor) -> Tensor:
        """The head alone, on the encoder's vectors."""
        if self.mix:
            x = self.mix(x)
        if self.uses_pooler:
            x = self.bert.pool(x)
        if self.head is None:
            return x
        x = self.head(dropout(x, self.config.dropouts_when(self.training).classifier))
        return x if (self._shift, self._scale) == (0, 1) else x * self._scale + self._shift

    def _encode(self, batch: PackedBatch, rows: Ints | None) -> Tensor:
        if self.seen_tokens is not None and self.training:
            return self.bert.encode(replace(batch, ids=self._slots[batch.ids]), rows, tokens=self.seen_tokens)
        return self.bert.encode(batch, rows)

    @torch.no_grad()
    def _frozen_layers(self, batch: PackedBatch, rows: Ints | None) -> Tensor:
        self.bert.eval()
        return torch.stack([self.gather(x, batch, rows) for x in self.bert.hidden_states(batch)], dim=-1)

    def train_pooler_if_used(self) -> None:
        self.bert.pooler.requires_grad_(self.uses_pooler)
        self.bert.pooler_norm.requires_grad_(self.uses_pooler)

    def prepare_to_learn(self, token_ids: Ints) -> None:
        """Of the token table, only the rows that the data has can get a gradient. They are trained in a table of
        their own, which on a small model saves most of a step's time.
        """
        self.bert.requires_grad_(self.mix is None)
        self.train_pooler_if_used()
        if self.mix is None:
            table = self.bert.embeddings.tokens.requires_grad_(False)
            self._seen_ids, self._slots = token_ids, np.zeros(len(table), dtype=np.int64)
            self._slots[token_ids] = np.arange(len(token_ids))
            self.seen_tokens = nn.Parameter(table[token_ids])

    @torch.no_grad()
    def settle(self) -> None:
        """Puts the trained rows back in the token table, which is the one that is read outside training."""
        if self.seen_tokens is not None:
            self.bert.embeddings.tokens[self._seen_ids] = self.seen_tokens

    @torch.no_grad()
    def learn_in_units(self, shift: float, scale: float) -> None:
        """The outputs stay as they are. Adam's steps have a fixed size, which would never reach a price."""
        assert self.head is not None
        self.head.weight /= scale
        self.head.bias.copy_((self.head.bias - shift) / scale)
        self._shift, self._scale = shift, scale

    def tensors(self) -> dict[str, Tensor]:
        """What is stored: a plain network that gives the same outputs."""
        self.settle()
        tensors = {name: tensor for name, tensor in self.state_dict().items() if name != "seen_tokens"}
        if self.head is not None:
            tensors["head.weight"] = tensors["head.weight"] * self._scale
            tensors["head.bias"] = tensors["head.bias"] * self._scale + self._shift
        return tensors
