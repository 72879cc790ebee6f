"""BERT (Devlin et al., 2019), from embeddings to pre-training heads. Its attention is in `attention.py`.

A batch is packed: the tokens of all its texts stand end to end, with no padding. So `x` is [T, H], and only
attention needs to know where one text ends and the next begins. `__init__.py` has the legend of shapes.

The same code runs BERT's relatives. `architecture.py` lists how they differ, and a first reading can skip each part
that is None for BERT.
"""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from bertsmith.errors import InputError
from bertsmith.indexing import Ints
from bertsmith.kernels.dropout import dropout
from bertsmith.nn.architecture import Architecture
from bertsmith.nn.attention import Attention
from bertsmith.nn.batch import PackedBatch
from bertsmith.nn.config import BertConfig
from bertsmith.nn.layers import dense, layer_norm, low_precision, table
from bertsmith.nn.layout import Layout, Planner
from bertsmith.nn.positions import Rotation, relative_bias, rotations_for


class Embeddings(nn.Module):
    """A token enters as the sum of three vectors: what it is, which segment it is in, and where it stands."""

    def __init__(self, config: Architecture) -> None:
        super().__init__()
        self.config = config
        width = config.embedding_width
        position_rows = config.first_position + config.max_position_embeddings
        self.tokens = table(config.vocab_size, width, config)
        self.positions = table(position_rows, width, config) if config.has_positions else None
        self.segments = table(config.type_vocab_size, width, config) if config.has_segments else None
        self.norm = layer_norm(width, config, present=config.has_embedding_norm)
        self.task_types = table(config.task_types, width, config) if config.task_types else None  # ERNIE
        self.widen = dense(width, config.hidden_size, config) if width != config.hidden_size else None  # ELECTRA

    def look_up(self, ids: Tensor, sparse_gradient: bool = False) -> Tensor:
        return functional.embedding(ids, self.tokens, self.config.pad_token_id, sparse=sparse_gradient)

    def train_positions(self, trainable: bool) -> None:
        if self.positions is not None:
            self.positions.requires_grad_(trainable)

    def forward(self, token_vectors: Tensor, segments: Tensor, positions: Tensor) -> Tensor:
        x = token_vectors
        if self.segments is not None:
            x = x + functional.embedding(segments, self.segments)
        if self.positions is not None:
            x = x + functional.embedding(self.config.first_position + positions, self.positions)
        if self.task_types is not None:
            x = x + self.task_types[0]
        x = self.norm(x)
        if not self.config.norm_first:
            # This spares a cast at every linear layer. With the norms first, x grows too large for it.
            x = low_precision(x)
        x = dropout(x, self.config.dropouts_when(self.training).embeddings)
        return self.widen(x) if self.widen else x


class Block(nn.Module):
    """Self-attention, then a feed-forward network. Each is added to its input, and BERT normalises the sum."""

    def __init__(self, config: Architecture, index: int) -> None:
        super().__init__()
        self.config = config
        self.kind = config.kind_of_block(index)
        hidden, inner = config.hidden_size, config.intermediate_size
        self.query = dense(hidden, hidden, config, config.attention_bias)
        self.key = dense(hidden, hidden, config, config.attention_bias)
        self.value = dense(hidden, hidden, config, config.attention_bias)
        self.attention_output = dense(hidden, hidden, config, config.attention_bias)
        self.attention_norm = layer_norm(hidden, config, present=index > 0 or config.has_first_norm)
        self.expand = dense(hidden, inner, config, config.feed_forward_bias)
        self.gate = dense(hidden, inner, config, config.feed_forward_bias) if config.gated else None  # ModernBERT
        self.contract = dense(inner, hidden, config, config.feed_forward_bias)
        self.output_norm = layer_norm(hidden, config)
        self.joined_qkv: nn.Module | None = None  # inference puts the first three layers into one

    def forward(
        self,
        x: Tensor,
        attention: Attention,
        rows: Tensor | None = None,
        rotation: Rotation | None = None,
        score_bias: Tensor | None = None,
    ) -> Tensor:
        """[T, H] to [T, H]. With `rows`, only those are updated, and the result is [R, H]."""
        rates = self.config.dropouts_when(self.training)
        norm_first = self.config.norm_first

        inputs = low_precision(self.attention_norm(x)) if norm_first else x
        query, key, value = self.project(inputs, rows)
        if rotation:
            query, key = rotation(query), rotation(key)
        attended = attention(query, key, value, self.kind.window, score_bias, rates.attention_weights)
        x = self.attention_output(attended, dropout=rates.attention_output, residual=select(x, rows))
        if not norm_first:
            x = self.attention_norm(x)

        inputs = low_precision(self.output_norm(x)) if norm_first else x
        expanded = self.expand(inputs, activation=self.config.hidden_act)
        if self.gate:
            expanded = expanded * self.gate(inputs)
        expanded = dropout(expanded, rates.after_activation)
        x = self.contract(expanded, dropout=rates.feed_forward_output, residual=x)
        return x if norm_first else self.output_norm(x)

    def project(self, x: Tensor, rows: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        if self.joined_qkv:
            query, key, value = self.joined_qkv(x).chunk(3, dim=-1)
            return select(query, rows), key, value
        return self.query(select(x, rows)), self.key(x), self.value(x)


def select(x: Tensor, rows: Tensor | None) -> Tensor:
    return x if rows is None else x.index_select(0, rows)


class BertOutput(NamedTuple):
    last_hidden_state: Tensor  # [B, L, H], zero at padding
    pooler_output: Tensor  # [B, H]


class Bert(nn.Module):
    """The embeddings, the blocks and the pooler.

    Args:
        config: The shape of the network. Its weights start at random.
    """

    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        self.config = config
        config = Architecture.of(config)
        hidden, heads, buckets = config.hidden_size, config.num_attention_heads, config.relative_buckets
        self.embeddings = Embeddings(config)
        self.blocks = nn.ModuleList(Block(config, index) for index in range(config.num_hidden_layers))
        self.pooler = dense(hidden, hidden, config, config.head_bias)
        self.pooler_norm = layer_norm(hidden, config, present=config.has_pooler_norm)  # ModernBERT
        self.final_norm = layer_norm(hidden, config, present=config.has_final_norm)  # ModernBERT
        self.relative_positions = table(buckets, heads, config) if buckets else None  # MPNet
        self.planner = Planner(config)

    @property
    def architecture(self) -> Architecture:
        return self.embeddings.config

    def layers(self, layout: Layout, token_vectors: Tensor | None = None) -> Iterator[Tensor]:
        """The output of the embeddings, and then that of each block."""
        if token_vectors is None:
            token_vectors = self.embeddings.look_up(layout.ids)
        x = self.embeddings(token_vectors, layout.segments, layout.positions)
        yield x

        rotations = rotations_for(self.architecture, layout.positions)
        score_bias = None if self.relative_positions is None else relative_bias(self.relative_positions)
        for number, block in enumerate(self.blocks, 1):
            is_last = number == len(self.blocks)
            if is_last and layout.last_attention:
                x = block(x, layout.last_attention, layout.last_rows)
            else:
                x = layout.run_block(block, x, layout.attention, None, rotations.get(block.kind), score_bias)
            yield low_precision(self.final_norm(x)) if is_last else x

    def encode(
        self, batch: PackedBatch, rows: Ints | None = None, *, tied: bool = False, tokens: Tensor | None = None
    ) -> Tensor:
        """The final vectors [R, H] of the given rows, or of all.

        `tied` promises that the loss also reads the whole token table, as the masked-word head does. That gives
        the table a dense gradient, and adding a sparse one to it spares a second table of zeros.
        `tokens` is read in place of the table.
        """
        layout = self.lay_out(batch, rows)
        if tokens is None:
            token_vectors = self.embeddings.look_up(layout.ids, sparse_gradient=tied and layout.ids.is_cpu)
        else:
            token_vectors = functional.embedding(layout.ids, tokens)
        (last,) = deque(self.layers(layout, token_vectors), maxlen=1)
        return layout.take_wanted(last)

    def hidden_states(self, batch: PackedBatch) -> Iterator[Tensor]:
        """The vectors [T, H] of the embeddings, and then of each block."""
        layout = self.lay_out(batch, None)
        return map(layout.take_wanted, self.layers(layout))

    def lay_out(self, batch: PackedBatch, rows: Ints | None) -> Layout:
        if self.architecture.has_segments and batch.segments.max() >= self.config.type_vocab_size:
            raise InputError("This model has too few segment types for a pair. It takes single texts only.")
        return self.planner.lay_out(batch, rows, self.embeddings.tokens, self.training)

    def pool(self, first_tokens: Tensor) -> Tensor:
        """A vector for each text, from the final vector of its [CLS]."""
        config = self.architecture
        x = dropout(first_tokens, config.dropouts_when(self.training).before_pooler)
        return self.pooler_norm(self.pooler(x, activation=config.pooler_activation))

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
        is_token = torch.ones_like(input_ids, dtype=torch.bool) if attention_mask is None else attention_mask.bool()
        segments = torch.zeros_like(input_ids) if token_type_ids is None else token_type_ids
        batch = PackedBatch.from_padded(input_ids, segments, is_token)
        vectors = self.encode(batch)
        padded = vectors.new_zeros(*input_ids.shape, vectors.shape[1]).index_put((is_token,), vectors)
        return BertOutput(padded, self.pool(vectors[batch.starts]))


class MaskedWordHead(nn.Module):
    """Its output weights are the token embeddings themselves, so only their bias lives here."""

    def __init__(self, config: Architecture) -> None:
        super().__init__()
        self.activation = config.masked_word_activation or config.hidden_act
        self.dense = dense(config.hidden_size, config.embedding_width, config, config.head_bias)
        self.norm = layer_norm(config.embedding_width, config)
        self.bias = nn.Parameter(torch.zeros(config.vocab_size))

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.dense(x, activation=self.activation))


class PretrainingBert(nn.Module):
    """BERT with its two pre-training heads."""

    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        self.config = Architecture.of(config)
        self.bert = Bert(self.config)
        self.masked_word = MaskedWordHead(self.config)
        self.next_sentence = dense(config.hidden_size, 2, config) if self.config.has_next_sentence else None

    def word_logits(self, x: Tensor, vocabulary_size: int) -> Tensor:
        """[R, H] to [R, V]. Spare embedding rows, past the vocabulary's end, are left out."""
        weight = self.bert.embeddings.tokens[:vocabulary_size]
        bias = self.masked_word.bias[:vocabulary_size]
        return functional.linear(self.masked_word(x), weight, bias)

    def next_logits(self, first_tokens: Tensor) -> Tensor:
        """[B, H] to [B, 2]. As in Google's release, class 0 is a true continuation."""
        assert self.next_sentence is not None
        return self.next_sentence(self.bert.pool(first_tokens))
