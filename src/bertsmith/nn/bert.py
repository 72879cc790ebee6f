"""BERT (Devlin et al., 2019), from the embeddings to the pre-training heads. Its attention is in `attention.py`.

Three things differ from the usual code. `__init__.py` explains the letters in shapes.

- A batch is packed: the tokens of all its texts stand end to end, with no padding. So `x` is [T, H] and not
  [B, L, H], and only attention needs to know where one text ends and the next begins.
- `dense` makes a linear layer that also applies what follows it, so that a fast kernel can do it all in one pass:
  `layer(x, activation, dropout, residual)` is `residual + dropout(activation(x @ weight.T + bias))`.
- The same code runs BERT's relatives, whose differences `config.py` lists. A first reading can skip each line
  that is marked with another model's name, with "pruned" or with "for speed".
"""

from collections.abc import Iterator
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from bertsmith.errors import InputError
from bertsmith.indexing import Ints
from bertsmith.kernels.dropout import dropout
from bertsmith.nn.attention import Attention
from bertsmith.nn.batch import PackedBatch
from bertsmith.nn.config import Architecture, BertConfig
from bertsmith.nn.layers import Rotation, dense, layer_norm, low_precision, relative_bias, rotations_for, table
from bertsmith.nn.layout import Layout, Planner

IS_NEXT, NOT_NEXT = 0, 1  # the classes of next sentence prediction, as in Google's release


class Embeddings(nn.Module):
    """The first block's input: the sum of a token, a segment and a position embedding (the paper's Figure 2)."""

    def __init__(self, config: Architecture) -> None:
        super().__init__()
        self.config = config
        width = config.embedding_width  # H in BERT
        position_count = config.first_position + config.max_position_embeddings  # BERT's first position is 0
        self.tokens = table(config.vocab_size, width, config)
        self.positions = table(position_count, width, config) if config.has_positions else None
        self.segments = table(config.type_vocab_size, width, config) if config.has_segments else None
        self.norm = layer_norm(width, config, present=config.has_embedding_norm)
        self.task_types = table(config.task_types, width, config) if config.task_types else None  # ERNIE
        self.widen = dense(width, config.hidden_size, config) if width != config.hidden_size else None  # ELECTRA

    def look_up(self, ids: Tensor, sparse_gradient: bool = False) -> Tensor:
        """Token ids [T] to token embeddings [T, H]. A separate step, so that a caller can bring its own."""
        return functional.embedding(ids, self.tokens, self.config.pad_token_id, sparse=sparse_gradient)

    def forward(self, token_vectors: Tensor, segments: Tensor, positions: Tensor) -> Tensor:
        x = token_vectors
        if self.segments is not None:
            x = x + functional.embedding(segments, self.segments)
        if self.positions is not None:
            x = x + functional.embedding(self.config.first_position + positions, self.positions)
        if self.task_types is not None:  # ERNIE
            x = x + self.task_types[0]
        x = self.norm(x)
        if not self.config.norm_first:  # for speed: it saves a cast at each linear layer. Pre-norm x is too large
            x = low_precision(x)
        x = dropout(x, self.config.dropouts_when(self.training).embeddings)
        if self.widen:  # ELECTRA
            x = self.widen(x)
        return x

    def train_positions(self, trainable: bool) -> None:
        if self.positions is not None:
            self.positions.requires_grad_(trainable)


class Block(nn.Module):
    """One Transformer layer: self-attention and then a feed-forward network, each followed by "add and norm"."""

    def __init__(self, config: Architecture, index: int) -> None:
        super().__init__()
        self.config = config
        self.shape = config.shape_of_block(index)  # pruned: it may have fewer heads and units than the config says
        hidden, intermediate = config.hidden_size, self.shape.units
        all_heads = len(self.shape.heads) * config.head_width  # H in BERT

        self.query = dense(hidden, all_heads, config, config.attention_bias)
        self.key = dense(hidden, all_heads, config, config.attention_bias)
        self.value = dense(hidden, all_heads, config, config.attention_bias)
        self.attention_output = dense(all_heads, hidden, config, config.attention_bias)
        self.attention_norm = layer_norm(hidden, config, present=index > 0 or config.has_first_norm)

        self.expand = dense(hidden, intermediate, config, config.feed_forward_bias)
        self.gate = dense(hidden, intermediate, config, config.feed_forward_bias) if config.gated else None
        self.contract = dense(intermediate, hidden, config, config.feed_forward_bias)
        self.output_norm = layer_norm(hidden, config)

        self.kind = config.kind_of_block(index)  # ModernBERT: this block's attention window and rotary positions
        self.joined_qkv: nn.Module | None = None  # for speed: inference joins query, key and value in one layer

    def forward(
        self,
        x: Tensor,
        attention: Attention,
        rows: Tensor | None = None,  # for speed: compute only these rows, which gives [R, H]
        rotation: Rotation | None = None,  # ModernBERT
        score_bias: Tensor | None = None,  # MPNet
    ) -> Tensor:
        """[T, H] to [T, H]."""
        if self.config.norm_first:  # ModernBERT
            normalised = low_precision(self.attention_norm(x))
            x = self.self_attention(normalised, attention, rows, rotation, score_bias, residual=x)
            normalised = low_precision(self.output_norm(x))
            return self.feed_forward(normalised, residual=x)

        x = self.self_attention(x, attention, rows, rotation, score_bias, residual=x)
        x = self.attention_norm(x)
        x = self.feed_forward(x, residual=x)
        return self.output_norm(x)

    def self_attention(
        self,
        x: Tensor,
        attention: Attention,
        rows: Tensor | None,
        rotation: Rotation | None,
        score_bias: Tensor | None,
        residual: Tensor,
    ) -> Tensor:
        if not self.shape.heads:  # pruned
            return _add_bias(_select(residual, rows), self.attention_output)
        if score_bias is not None and len(score_bias) > len(self.shape.heads):  # pruned
            score_bias = score_bias[list(self.shape.heads)]
        dropouts = self.config.dropouts_when(self.training)
        query, key, value = self.query_key_value(x, rows)
        if rotation:  # ModernBERT
            query, key = rotation(query), rotation(key)
        attended = attention(query, key, value, self.kind.window, score_bias, dropouts.attention_weights)
        return self.attention_output(attended, dropout=dropouts.attention_output, residual=_select(residual, rows))

    def query_key_value(self, x: Tensor, rows: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        if self.joined_qkv:  # for speed
            query, key, value = self.joined_qkv(x).chunk(3, dim=-1)
            return _select(query, rows), key, value
        return self.query(_select(x, rows)), self.key(x), self.value(x)

    def feed_forward(self, x: Tensor, residual: Tensor) -> Tensor:
        if not self.shape.units:  # pruned
            return _add_bias(residual, self.contract)
        dropouts = self.config.dropouts_when(self.training)
        gate = self.gate(x) if self.gate else None  # ModernBERT multiplies the next line's result by this
        expanded = self.expand(x, activation=self.config.hidden_act, gate=gate)  # [T, 4H], through GELU
        expanded = dropout(expanded, dropouts.after_activation)  # ModernBERT
        return self.contract(expanded, dropout=dropouts.feed_forward_output, residual=residual)


class BertOutput(NamedTuple):
    last_hidden_state: Tensor  # [B, L, H], zero at padding
    pooler_output: Tensor  # [B, H]


class Bert(nn.Module):
    """The encoder: the embeddings, a stack of blocks, and the pooler.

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
        self.planner = Planner(config)  # for speed: chooses the attention kernel of each batch

    def layers(self, layout: Layout, token_vectors: Tensor | None = None) -> Iterator[Tensor]:
        """The whole forward pass. It yields the output of the embeddings, and then that of each block.

        `layout` holds a batch's token ids, segments and positions, each [T], and the attention for that batch.
        """
        if token_vectors is None:
            token_vectors = self.embeddings.look_up(layout.ids)
        x = self.embeddings(token_vectors, layout.segments, layout.positions)
        yield x

        rotations = rotations_for(self.architecture, layout.positions)  # ModernBERT
        score_bias = None if self.relative_positions is None else relative_bias(self.relative_positions)  # MPNet
        for number, block in enumerate(self.block_list, 1):
            heads = len(block.shape.heads) or 1  # pruned: a block with none never calls its attention
            is_last = number == len(self.blocks)
            if is_last and layout.last_attention:  # for speed: nothing reads the other rows of the last block
                x = block(x, layout.last_attention(heads), layout.last_rows)
            else:  # `run_block` calls `block(x, attention, ...)`, and on a GPU it may compile it
                x = layout.run_block(block, x, layout.attention(heads), None, rotations.get(block.kind), score_bias)
            if is_last:
                x = low_precision(self.final_norm(x))  # ModernBERT
            yield x

    def pool(self, first_tokens: Tensor) -> Tensor:
        """[B, H] to [B, H]: a vector for each text, by a linear layer and tanh on the final vector of its [CLS]."""
        config = self.architecture
        x = dropout(first_tokens, config.dropouts_when(self.training).before_pooler)  # RoBERTa
        x = self.pooler(x, activation=config.pooler_activation)
        return self.pooler_norm(x)  # ModernBERT

    # The rest of this class is ways to call `layers`.

    def encode(
        self, batch: PackedBatch, rows: Ints | None = None, *, tied: bool = False, tokens: Tensor | None = None
    ) -> Tensor:
        """The final vectors [R, H] of the given rows, or by default [T, H] of all.

        The two keywords are for speed. `tied` says that the loss also reads the whole token embedding matrix, as
        the masked-word head does. Its gradient is then dense anyway, and the look-up only adds a sparse one to it.
        `tokens` is a smaller matrix to look the ids up in, which fine-tuning trains in place of the whole.
        """
        layout = self.lay_out(batch, rows)
        if tokens is None:
            token_vectors = self.embeddings.look_up(layout.ids, sparse_gradient=tied and layout.ids.is_cpu)
        else:
            token_vectors = functional.embedding(layout.ids, tokens)
        for output in self.layers(layout, token_vectors):
            final = output
        return layout.select_output(final)

    def hidden_states(self, batch: PackedBatch) -> Iterator[Tensor]:
        """The output [T, H] of the embeddings, and then that of each block."""
        layout = self.lay_out(batch, None)
        return map(layout.select_output, self.layers(layout))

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

    def lay_out(self, batch: PackedBatch, rows: Ints | None) -> Layout:
        """The batch as tensors on this model's device."""
        if self.architecture.has_segments and batch.segments.max() >= self.config.type_vocab_size:
            raise InputError("This model has too few segment types for a pair. It takes single texts only.")
        return self.planner.lay_out(batch, rows, self.embeddings.tokens, self.training)

    @property
    def architecture(self) -> Architecture:
        return self.embeddings.config

    @property
    def block_list(self) -> list[Block]:
        return cast(list[Block], list(self.blocks))


class MaskedWordHead(nn.Module):
    """The masked language model's head, up to its output layer, which `PretrainingBert.word_logits` applies.

    That layer's weights are tied to the token embeddings, so only its bias is stored here.
    """

    def __init__(self, config: Architecture) -> None:
        super().__init__()
        self.activation = config.masked_word_activation or config.hidden_act
        self.dense = dense(config.hidden_size, config.embedding_width, config, config.head_bias)
        self.norm = layer_norm(config.embedding_width, config)
        self.bias = nn.Parameter(torch.zeros(config.vocab_size))

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.dense(x, activation=self.activation))


class PretrainingBert(nn.Module):
    """BERT with its two pre-training heads. Their losses are in `pretraining/objective.py`."""

    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        self.config = Architecture.of(config)
        self.bert = Bert(self.config)
        self.masked_word = MaskedWordHead(self.config)
        self.next_sentence = dense(config.hidden_size, 2, config) if self.config.has_next_sentence else None

    def word_logits(self, x: Tensor, vocabulary_size: int) -> Tensor:
        """Masked language model: [R, H] to [R, V]. Embeddings past the end of the vocabulary are left out."""
        weight = self.bert.embeddings.tokens[:vocabulary_size]
        bias = self.masked_word.bias[:vocabulary_size]
        return functional.linear(self.masked_word(x), weight, bias)

    def next_logits(self, first_tokens: Tensor) -> Tensor:
        """Next sentence prediction: [B, H] to [B, 2]. The classes are `IS_NEXT` and `NOT_NEXT`."""
        assert self.next_sentence is not None
        return self.next_sentence(self.bert.pool(first_tokens))


def _add_bias(residual: Tensor, layer: nn.Linear) -> Tensor:
    """All that a layer with no inputs adds."""
    return residual if layer.bias is None else residual + layer.bias.to(residual.dtype)


def _select(x: Tensor, rows: Tensor | None) -> Tensor:
    return x if rows is None else x.index_select(0, rows)
