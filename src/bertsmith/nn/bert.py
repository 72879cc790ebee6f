"""BERT (Devlin et al., 2019), from embeddings to pre-training heads. Its attention is in `attention.py`.

A batch is packed: the tokens of all its texts stand end to end, with no padding. So `x` is [T, H], and only
attention needs to know where one text ends and the next begins. `__init__.py` has the legend of shapes.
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
from bertsmith.kernels.linear import Linear
from bertsmith.nn.attention import Attention
from bertsmith.nn.batch import PackedBatch
from bertsmith.nn.config import BertConfig
from bertsmith.nn.layers import dense, layer_norm, table
from bertsmith.nn.layout import Layout, Planner


class Embeddings(nn.Module):
    """A token enters as the sum of three vectors: what it is, which segment it is in, and where it stands."""

    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        self.config = config
        self.tokens = table(config.vocab_size, config.hidden_size, config)
        self.positions = table(config.max_position_embeddings, config.hidden_size, config)
        self.segments = table(config.type_vocab_size, config.hidden_size, config)
        self.norm = layer_norm(config.hidden_size, config)

    def look_up(self, ids: Tensor, sparse_gradient: bool = False) -> Tensor:
        return functional.embedding(ids, self.tokens, self.config.pad_token_id, sparse=sparse_gradient)

    def forward(self, token_vectors: Tensor, segments: Tensor, positions: Tensor) -> Tensor:
        x = token_vectors + functional.embedding(segments, self.segments)
        x = x + functional.embedding(positions, self.positions)
        x = self.norm(x)
        if torch.is_autocast_enabled(x.device.type):
            # From here on x stays in low precision, which spares a cast at every linear layer.
            x = x.to(torch.get_autocast_dtype(x.device.type))
        return dropout(x, self.config.hidden_dropout_prob if self.training else 0)


class Block(nn.Module):
    """Self-attention, then a feed-forward network. Each is added to its input, and the sum is normalised."""

    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        self.config = config
        hidden = config.hidden_size
        self.query = dense(hidden, hidden, config)
        self.key = dense(hidden, hidden, config)
        self.value = dense(hidden, hidden, config)
        self.attention_output = dense(hidden, hidden, config)
        self.attention_norm = layer_norm(hidden, config)
        self.expand = dense(hidden, config.intermediate_size, config)
        self.contract = dense(config.intermediate_size, hidden, config)
        self.output_norm = layer_norm(hidden, config)
        self.joined_qkv: nn.Module | None = None  # inference puts the first three layers into one

    def forward(self, x: Tensor, attention: Attention, rows: Tensor | None = None) -> Tensor:
        """[T, H] to [T, H]. With `rows`, only those are updated, and the result is [R, H]."""
        hidden_dropout = self.config.hidden_dropout_prob if self.training else 0
        attention_dropout = self.config.attention_probs_dropout_prob if self.training else 0

        query, key, value = self.project(x, rows)
        attended = attention(query, key, value, None, None, attention_dropout)
        x = self.attention_output(attended, dropout=hidden_dropout, residual=select(x, rows))
        x = self.attention_norm(x)

        expanded = self.expand(x, activation=self.config.hidden_act)
        x = self.contract(expanded, dropout=hidden_dropout, residual=x)
        return self.output_norm(x)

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
        self.embeddings = Embeddings(config)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.num_hidden_layers))
        self.pooler: Linear = dense(config.hidden_size, config.hidden_size, config)
        heads = config.num_attention_heads
        self.planner = Planner(heads, config.hidden_size // heads, config.attention_probs_dropout_prob)

    def layers(self, layout: Layout, token_vectors: Tensor | None = None) -> Iterator[Tensor]:
        """The output of the embeddings, and then that of each block."""
        if token_vectors is None:
            token_vectors = self.embeddings.look_up(layout.ids)
        x = self.embeddings(token_vectors, layout.segments, layout.positions)
        yield x
        for block in self.blocks:
            if block is self.blocks[-1] and layout.last_attention:
                x = block(x, layout.last_attention, layout.last_rows)
            else:
                x = layout.run_block(block, x, layout.attention)
            yield x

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
        if batch.segments.max() >= self.config.type_vocab_size:
            raise InputError("This model has too few segment types for a pair. It takes single texts only.")
        return self.planner.lay_out(batch, rows, self.embeddings.tokens, self.training)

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
        is_token = torch.ones_like(input_ids, dtype=torch.bool) if attention_mask is None else attention_mask.bool()
        segments = torch.zeros_like(input_ids) if token_type_ids is None else token_type_ids
        batch = PackedBatch.from_padded(input_ids, segments, is_token)
        vectors = self.encode(batch)
        padded = vectors.new_zeros(*input_ids.shape, vectors.shape[1]).index_put((is_token,), vectors)
        return BertOutput(padded, self.pool(vectors[batch.starts]))


class MaskedWordHead(nn.Module):
    """Its output weights are the token embeddings themselves, so only their bias lives here."""

    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        self.config = config
        self.dense = dense(config.hidden_size, config.hidden_size, config)
        self.norm = layer_norm(config.hidden_size, config)
        self.bias = nn.Parameter(torch.zeros(config.vocab_size))

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.dense(x, activation=self.config.hidden_act))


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
        weight = self.bert.embeddings.tokens[:vocabulary_size]
        bias = self.masked_word.bias[:vocabulary_size]
        return functional.linear(self.masked_word(x), weight, bias)

    def next_logits(self, first_tokens: Tensor) -> Tensor:
        """[B, H] to [B, 2]. As in Google's release, class 0 is a true continuation."""
        return self.next_sentence(self.bert.pool(first_tokens))
