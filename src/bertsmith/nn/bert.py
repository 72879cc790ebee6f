"""BERT (Devlin et al., 2019), from embeddings to pre-training heads, on packed batches."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from bertsmith.errors import InputError
from bertsmith.indexing import Ints, round_up
from bertsmith.kernels.activations import ACTIVATIONS
from bertsmith.kernels.dropout import dropout
from bertsmith.kernels.flash import Edges
from bertsmith.kernels.linear import Linear
from bertsmith.nn.attention import Attention, Boundaries, Grid, attend
from bertsmith.nn.batch import PackedBatch
from bertsmith.nn.config import BertConfig
from bertsmith.runtime.compiling import Compiled
from bertsmith.runtime.transfer import to_device

# The CPU compiles a kernel for each new shape, so a few filler rows keep the number of shapes small.
_ROW_STEP = 16


def _normal(rows: int, columns: int, config: BertConfig) -> nn.Parameter:
    weight = torch.empty(rows, columns)
    return nn.Parameter(weight if weight.is_meta else weight.normal_(std=config.initializer_range))


def dense(inputs: int, outputs: int, config: BertConfig) -> Linear:
    layer = Linear(inputs, outputs, device="meta")
    layer.weight, layer.bias = _normal(outputs, inputs, config), nn.Parameter(torch.zeros(outputs))
    return layer


def _norm(config: BertConfig) -> nn.LayerNorm:
    return nn.LayerNorm(config.hidden_size, config.layer_norm_eps)


def _with_filler(indices: Ints, device: torch.device) -> Tensor:
    filled = np.zeros(round_up(len(indices), _ROW_STEP), dtype=np.int64)
    filled[: len(indices)] = indices
    return to_device(filled, device)


class Embeddings(nn.Module):
    """A token enters as the sum of three vectors: what it is, where it stands, and which segment it is in."""

    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        self.config = config
        self.tokens = _normal(config.vocab_size, config.hidden_size, config)
        self.positions = _normal(config.max_position_embeddings, config.hidden_size, config)
        self.segments = _normal(config.type_vocab_size, config.hidden_size, config)
        self.norm = _norm(config)

    def summed(
        self, ids: Tensor, segments: Tensor, positions: Tensor, tokens: Tensor | None = None, sparse: bool = False
    ) -> Tensor:
        table, pad_id = (self.tokens, self.config.pad_token_id) if tokens is None else (tokens, None)
        x = functional.embedding(ids, table, pad_id, sparse=sparse) + functional.embedding(segments, self.segments)
        return self.norm(x + functional.embedding(positions, self.positions))

    def forward(self, batch: PackedBatch, tied: bool = False, tokens: Tensor | None = None) -> Tensor:
        if batch.segments.max() >= len(self.segments):
            raise InputError("This model has too few segment types for a pair. It takes single texts only.")
        device = self.tokens.device
        # A tied head gives the table a dense gradient. Adding a sparse one to it spares a second table of zeros.
        sparse = tied and device.type == "cpu"
        ids, segments, positions = (_with_filler(a, device) for a in (batch.ids, batch.segments, batch.positions))
        x = self.summed(ids, segments, positions, tokens, sparse)
        if torch.is_autocast_enabled(device.type):
            # From here on the residual stream stays in low precision, which spares a cast at every product.
            x = x.to(torch.get_autocast_dtype(device.type))
        return dropout(x, self.config.hidden_dropout_prob * self.training)


class Block(nn.Module):
    """Self-attention, then a feed-forward network. Each is added to its input and then normalised."""

    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        self.config = config
        hidden = config.hidden_size
        self.query = dense(hidden, hidden, config)
        self.key = dense(hidden, hidden, config)
        self.value = dense(hidden, hidden, config)
        self.attention_output = dense(hidden, hidden, config)
        self.attention_norm = _norm(config)
        self.expand = dense(hidden, config.intermediate_size, config)
        self.contract = dense(config.intermediate_size, hidden, config)
        self.output_norm = _norm(config)

    def forward(self, x: Tensor, context: Tensor, boundaries: Boundaries | Attention) -> Tensor:
        """Updates the rows `x` [R, H], which look at all the rows `context` [T, H]."""
        rate = self.config.hidden_dropout_prob * self.training
        attention_rate = self.config.attention_probs_dropout_prob * self.training
        attended = attend(self.query(x), self.key(context), self.value(context), boundaries, attention_rate)
        x = self.attention_norm(dropout(self.attention_output(attended), rate, residual=x))
        expanded = ACTIVATIONS[self.config.hidden_act](self.expand(x))
        return self.output_norm(dropout(self.contract(expanded), rate, residual=x))


@cache
def _compiled_block() -> Compiled:
    return Compiled(Block.forward)


class BertOutput(NamedTuple):
    last_hidden_state: Tensor  # [B, L, H], zero at padding
    pooler_output: Tensor  # [B, H]


class Bert(nn.Module):
    """The embeddings, the encoder and the pooler."""

    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        self.config = config
        self.embeddings = Embeddings(config)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.num_hidden_layers))
        self.pooler = dense(config.hidden_size, config.hidden_size, config)
        self.compiles = False  # its blocks, when it learns with flash attention

    def encode(
        self, batch: PackedBatch, rows: Ints | None = None, *, tied: bool = False, tokens: Tensor | None = None
    ) -> Tensor:
        """The final vectors [R, H] of the given rows, or of all. The last block works on those rows alone,
        except with flash attention, where one compiled block serves every layer.

        `tied` promises that the loss also reads the whole token table, as the masked-word head does.
        `tokens` is read in place of that table.
        """
        heads = self.config.num_attention_heads
        x = self.embeddings(batch, tied, tokens)
        if edges := Edges.of(batch.lengths, x, heads, self.config.attention_probs_dropout_prob * self.training):
            forward = _compiled_block() if self.compiles and torch.is_grad_enabled() else Block.__call__
            for block in self.blocks:
                x = forward(block, x, x, edges)
            return x[: len(batch.ids)] if rows is None else x.index_select(0, to_device(rows, x.device))
        boundaries = Boundaries.of(batch.lengths, len(x), heads, like=x)
        *earlier, last = self.blocks
        for block in earlier:
            x = block(x, x, boundaries)
        if rows is None:
            return last(x, x, boundaries)[: len(batch.ids)]
        wanted = x.index_select(0, _with_filler(rows, x.device))
        queries = Grid(batch.owners[rows], len(wanted), boundaries.groups, heads, x.device)
        return last(wanted, x, replace(boundaries, queries=queries))[: len(rows)]

    def layers(self, batch: PackedBatch) -> Iterator[Tensor]:
        """The vectors [T, H] of the embeddings, and then of each block."""
        x = self.embeddings(batch)
        boundaries = Boundaries.of(batch.lengths, len(x), self.config.num_attention_heads, like=x)
        yield x[: len(batch.ids)]
        for block in self.blocks:
            x = block(x, x, boundaries)
            yield x[: len(batch.ids)]

    def pool(self, first_tokens: Tensor) -> Tensor:
        """A vector for each text, from the final vector of its [CLS]."""
        return torch.tanh(self.pooler(first_tokens))

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, token_type_ids: Tensor | None = None
    ) -> BertOutput:
        """Takes padded tensors, as `transformers.BertModel` does, and does no work on the padding.

        Args:
            input_ids: Token ids [B, L].
            attention_mask: 1 for a token and 0 for padding [B, L]. By default there is no padding.
            token_type_ids: The segment of each token [B, L], 0 by default.

        Returns:
            `last_hidden_state` [B, L, H], which is zero at the padding, and `pooler_output` [B, H].
        """
        real = torch.ones_like(input_ids, dtype=torch.bool) if attention_mask is None else attention_mask.bool()
        if not real.any(dim=1).all():
            raise InputError("Every row of attention_mask needs at least one token.")
        segments = torch.zeros_like(input_ids) if token_type_ids is None else token_type_ids
        fields = (input_ids[real], segments[real], real.nonzero()[:, 1], real.sum(dim=1))
        batch = PackedBatch(*(field.cpu().numpy() for field in fields))
        packed = self.encode(batch)
        padded = packed.new_zeros(*input_ids.shape, packed.shape[1]).index_put((real,), packed)
        return BertOutput(padded, self.pool(packed[batch.starts]))


class MaskedWordHead(nn.Module):
    """Its output weights are the token embeddings themselves, so only the bias lives here."""

    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        self.config = config
        self.dense = dense(config.hidden_size, config.hidden_size, config)
        self.norm = _norm(config)
        self.bias = nn.Parameter(torch.zeros(config.vocab_size))

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(ACTIVATIONS[self.config.hidden_act](self.dense(x)))


class PretrainingBert(nn.Module):
    """BERT with its two pre-training heads."""

    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        self.config = config
        self.bert = Bert(config)
        self.masked_word = MaskedWordHead(config)
        self.next_sentence = dense(config.hidden_size, 2, config)

    def word_logits(self, x: Tensor, vocabulary_size: int) -> Tensor:
        """[R, H] to [R, V]. Spare embedding rows, past the vocabulary's end, are left out."""
        weight, bias = self.bert.embeddings.tokens, self.masked_word.bias
        return functional.linear(self.masked_word(x), weight[:vocabulary_size], bias[:vocabulary_size])

    def next_logits(self, first_tokens: Tensor) -> Tensor:
        """[B, H] to [B, 2]. As in Google's release, class 0 is a true continuation."""
        return self.next_sentence(self.bert.pool(first_tokens))
