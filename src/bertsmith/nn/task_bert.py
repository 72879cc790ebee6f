"""BERT with the output layer of a fine-tuning task."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from bertsmith.indexing import Ints
from bertsmith.kernels.dropout import dropout
from bertsmith.nn.batch import PackedBatch
from bertsmith.nn.bert import Bert
from bertsmith.nn.layers import dense
from bertsmith.runtime.hardware import to_device


def reduce_groups(x: Tensor, lengths: Ints | list[int], how: str = "mean") -> Tensor:
    """[N, C] to [len(lengths), C]: the `mean`, `sum` or `amax` of each group of consecutive rows."""
    if len(lengths) == len(x):
        return x
    group_of_row = to_device(np.repeat(np.arange(len(lengths)), lengths), x.device)
    initial = x.new_full((len(lengths), x.shape[1]), -torch.inf if how == "amax" else 0)
    return initial.scatter_reduce(0, group_of_row[:, None].expand_as(x), x, how, include_self=False)


class LayerMix(nn.Module):
    """The part that trains on top of a frozen BERT.

    It is a weighted mean of all layers' outputs, as in ELMo (Peters et al., 2018), and one feed-forward network.
    """

    def __init__(self, bert: Bert) -> None:
        super().__init__()
        config = bert.architecture
        self._normalises = config.norm_first  # the outputs of pre-norm blocks grow from layer to layer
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
    """An encoder and a linear layer on top of it.

    Args:
        outputs: How many logits to give for each row. With 0 there is no layer, and the row's vector is the output.
        pooled: Whether the output is for a whole text, from its [CLS], or for each token.
        frozen: Whether the encoder's weights stay as they are, and a `LayerMix` learns instead.
        pooling: "mean" or "cls", for a layer that reads that vector of a text, centred and scaled to length 1. By
            default it reads what the family's own classifier does.
    """

    def __init__(self, bert: Bert, outputs: int, pooled: bool, frozen: bool, pooling: str = "") -> None:
        super().__init__()
        self.config = bert.architecture
        self.bert = bert
        self.pooled = pooled
        self.pooling = pooling
        self.mix = LayerMix(bert) if frozen else None
        self.head = dense(bert.config.hidden_size, outputs, bert.config) if outputs else None

        # See `select_trainable_weights`.
        self.seen_tokens: nn.Parameter | None = None
        self._seen_ids = np.empty(0, dtype=np.int64)
        self._row_of_token = np.empty(0, dtype=np.int64)  # for each token id, its row in `seen_tokens`
        # See `standardize_targets`.
        self._shift = 0.0
        self._scale = 1.0

    @property
    def uses_pooler(self) -> bool:
        reads_tokens = self.head is not None and self.config.pooler_reads_tokens
        return self.mix is None and not self.pooling and (self.pooled or reads_tokens)

    @property
    def reads_mean(self) -> bool:
        """Whether a text's vector is the mean of its tokens. A frozen [CLS] never learned to summarise a text."""
        if self.pooling:
            return self.pooling == "mean"
        return self.pooled and (self.mix is not None or self.config.pools_mean)

    def forward(self, batch: PackedBatch, rows: Ints | None) -> Tensor:
        x = self._encode_rows(batch, rows)
        with torch.autocast(x.device.type, enabled=False):
            return self.read(x.float())

    def vectors(self, batch: PackedBatch, rows: Ints | None) -> Tensor:
        """What the output layer reads: [R, H]."""
        x = self._encode_rows(batch, rows)
        with torch.autocast(x.device.type, enabled=False):
            return self._head_input(x.float())

    def _encode_rows(self, batch: PackedBatch, rows: Ints | None) -> Tensor:
        if self.mix:
            self.bert.eval()
            with torch.no_grad():
                return torch.stack([self.gather(x, batch, rows) for x in self.bert.hidden_states(batch)], dim=-1)
        if self.reads_mean:
            return self.gather(self._encode(batch, None), batch, rows)
        return self._encode(batch, rows)

    def gather(self, x: Tensor, batch: PackedBatch, rows: Ints | None) -> Tensor:
        """From every token's vector [T, H] to those that the head reads [R, H]."""
        if self.reads_mean:
            return reduce_groups(x.float(), batch.lengths)
        return x.float() if rows is None else x[to_device(rows, x.device)].float()

    def read(self, x: Tensor) -> Tensor:
        """Everything after the encoder: [R, H] to [R, outputs]."""
        x = self._head_input(x)
        if self.head is None:
            return x
        if not self.pooling:
            x = dropout(x, self.config.dropouts_when(self.training).classifier)
        logits = self.head(x)
        if self._scale != 1 or self._shift != 0:
            logits = logits * self._scale + self._shift
        return logits

    def _head_input(self, x: Tensor) -> Tensor:
        if self.mix:
            x = self.mix(x)
        if self.uses_pooler:
            x = self.bert.pool(x)
        if self.pooling:
            width = self.config.hidden_size
            x = nn.functional.layer_norm(x, [width], eps=1e-12) * width**-0.5
        return x

    def _encode(self, batch: PackedBatch, rows: Ints | None) -> Tensor:
        if self.seen_tokens is not None and self.training:
            remapped = replace(batch, ids=self._row_of_token[batch.ids])
            return self.bert.encode(remapped, rows, tokens=self.seen_tokens)
        return self.bert.encode(batch, rows)

    def train_pooler_if_used(self) -> None:
        self.bert.pooler.requires_grad_(self.uses_pooler)
        self.bert.pooler_norm.requires_grad_(self.uses_pooler)

    def select_trainable_weights(self, token_ids: Ints) -> None:
        """Chooses the parameters to train. `token_ids` are all that occur in the training data.

        Only their embeddings can get a gradient. So these are copied to a small matrix, `seen_tokens`, which is
        trained in place of the whole one. On a small model that saves most of a step's time.
        """
        self.bert.requires_grad_(self.mix is None)
        self.train_pooler_if_used()
        if self.mix is None:
            table = self.bert.embeddings.tokens.requires_grad_(False)
            self._seen_ids = token_ids
            self._row_of_token = np.zeros(len(table), dtype=np.int64)
            self._row_of_token[token_ids] = np.arange(len(token_ids))
            self.seen_tokens = nn.Parameter(table[token_ids])

    def freeze_lower_blocks(self, fixed_blocks: int) -> None:
        """In place of `select_trainable_weights`: the embeddings and the first `fixed_blocks` blocks are frozen."""
        self.bert.requires_grad_(False)
        self.bert.blocks[fixed_blocks:].requires_grad_(True)
        self.train_pooler_if_used()

    @torch.no_grad()
    def set_output_layer(self, weight: Tensor, bias: Tensor) -> None:
        """`weight` and `bias` are in the units of the outputs."""
        assert self.head is not None
        self.head.weight.copy_(weight / self._scale)
        self.head.bias.copy_((bias - self._shift) / self._scale)

    @torch.no_grad()
    def rescale_logits(self, scale: Tensor, shift: Tensor) -> None:
        """`scale` and `shift` are each one number, or one for each output."""
        assert self.head is not None
        scale, shift = scale.to(self.head.bias), shift.to(self.head.bias)
        self.head.weight.mul_(scale[..., None])
        self.head.bias.mul_(scale).add_(shift)

    @torch.no_grad()
    def write_back_embeddings(self) -> None:
        """Copies `seen_tokens` back into the whole embedding matrix, which evaluation and saving read."""
        if self.seen_tokens is not None:
            self.bert.embeddings.tokens[self._seen_ids] = self.seen_tokens

    @torch.no_grad()
    def standardize_targets(self, shift: float, scale: float) -> None:
        """Makes a regression head learn standardised targets, without changing what it outputs now.

        Adam's steps are about as large as the learning rate, so they would never reach a target such as 300,000.
        """
        assert self.head is not None
        self.head.weight /= scale
        self.head.bias.copy_((self.head.bias - shift) / scale)
        self._shift, self._scale = shift, scale

    def tensors(self) -> dict[str, Tensor]:
        """The weights to save: those of a standard model with the same outputs, with shift and scale folded in."""
        self.write_back_embeddings()
        tensors = {name: tensor for name, tensor in self.state_dict().items() if name != "seen_tokens"}
        if self.head is not None:
            tensors["head.weight"] = tensors["head.weight"] * self._scale
            tensors["head.bias"] = tensors["head.bias"] * self._scale + self._shift
        return tensors
