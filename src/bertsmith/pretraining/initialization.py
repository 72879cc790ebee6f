"""Weight initialization for the `fast` recipe: a model starts out knowing what it would be slow to learn.

- The token embeddings start as static word vectors, which pass through to the MLM head.
- The position embeddings start as sinusoids, and most attention heads start on a neighbouring token. A randomly
  initialized BERT stays near the unigram loss until it has learned that much.
- A few heads start by finding the tokens that both segments of a pair have.

Each has its own dimensions of the hidden vector. Only the initial values differ, so the result is an ordinary BERT.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from bertsmith.indexing import Ints
from bertsmith.nn.bert import Bert, PretrainingBert
from bertsmith.nn.config import Architecture

# The standard deviation of a word dimension in the embeddings. Their LayerNorm takes it to about 1.
_EMBEDDING_STD = 0.05
_POSITION_AMPLITUDE = 0.08
_MIN_FREQUENCY, _MAX_FREQUENCY = 0.03, 2.2  # in radians per position
_MIN_POSITION_WIDTH, _MAX_POSITION_WIDTH = 16, 64
_FEATURE_SCALE = 1.5
# These two are divided by √H.
_MLM_NORM_GAIN, _BLOCK_WEIGHT_STD = 22.6, 0.7
# A deeper or wider model's blocks start smaller, so that together they add as much noise as this shape's.
_TUNED_LAYERS, _TUNED_INTERMEDIATE_SIZE = 4, 1024

# The attention scores that the heads start with, before the softmax.
_NEIGHBOUR_SCORE = 6.5
_SAME_WORD_SCORE = 12.0
_OTHER_SEGMENT_SCORE = 2.0
_RARITY_SCORE = 1.5
_LOCALITY_SCORE = 5.0

# With narrower heads, different words match by chance.
_MIN_MATCHING_HEAD_WIDTH = 32
# Tokens that are rarer than this all count the same, as in the weights of Arora et al. (2017).
_RARE_FREQUENCY = 1e-3
_MIN_RARITY, _MAX_RARITY = -1.5, 0.5
_LOCAL_WINDOW = 4
# The weights of what the averaging heads write.
_OVERLAP_GAIN, _TOPIC_GAIN, _LOCAL_TOPIC_GAIN = 2.0, 1.5, 1.0
# GELU is close to ReLU only away from zero.
_GELU_INPUT_SCALE = 1.5
_POOLER_UNITS = 8
_NSP_WEIGHT = 0.1


class Feature(IntEnum):
    """A scalar that the matching heads keep for each token, in two dimensions of the hidden vector."""

    SEGMENT = 0  # 1 in the first segment and -1 in the second
    RARITY = 1  # from -1.5 for the most frequent tokens to 0.5
    ATTENDED_SEGMENT = 2  # the segment of the token that the first matching head attended to
    MATCH = 3  # 2 if that is the other segment, and 0 if it is the token's own
    OVERLAP = 4  # the mean of MATCH over the pair
    LOCAL_OVERLAP = 5  # the mean of MATCH over the tokens nearby


@dataclass(frozen=True)
class HiddenLayout:
    """What each dimension of the hidden vector holds at first: the position, then the word, then the features."""

    config: Architecture
    sinusoidal: bool = False  # whether the positions are the fixed encodings of Vaswani et al. (2017)

    @property
    def has_matching_heads(self) -> bool:
        """Matching takes a head in each of two layers, and must leave some to attend to the neighbours."""
        config = self.config
        has_room = config.num_hidden_layers >= 2 and config.num_attention_heads >= 2
        return has_room and config.head_width >= _MIN_MATCHING_HEAD_WIDTH

    @property
    def position_width(self) -> int:
        hidden = self.config.hidden_size
        # The fixed encodings' frequencies lie close together, so it takes more of them to tell positions apart.
        wanted = hidden if self.sinusoidal else max(hidden // 8, _MIN_POSITION_WIDTH)
        width = min(wanted, _MAX_POSITION_WIDTH, self.config.head_width, hidden // 2)
        return width - width % 2  # a sine and a cosine for each frequency

    @property
    def word_width(self) -> int:
        feature_width = 2 * len(Feature) if self.has_matching_heads else 0
        return self.config.hidden_size - self.position_width - feature_width

    @property
    def word(self) -> slice:
        return slice(self.position_width, self.position_width + self.word_width)

    @property
    def frequencies(self) -> Tensor:
        """One for each pair of the position's dimensions."""
        count = self.position_width // 2
        if self.sinusoidal:
            return _transformer_frequencies(self.config.hidden_size)[:count]
        # Evenly spaced frequencies would all come back into phase at some distance.
        spacing = torch.linspace(0, 1, count, dtype=torch.float64) ** 1.5
        return _MIN_FREQUENCY + (_MAX_FREQUENCY - _MIN_FREQUENCY) * spacing

    def write_vector(self, feature: Feature) -> Tensor:
        """[H]: adding it raises the feature by 1. Its two entries cancel, so LayerNorm's mean stays as it was."""
        vector = torch.zeros(self.config.hidden_size)
        first = self.word.stop + 2 * feature
        vector[first] = _FEATURE_SCALE
        vector[first + 1] = -_FEATURE_SCALE
        return vector

    def read_vector(self, feature: Feature) -> Tensor:
        """[H]: its dot product with a hidden vector is the feature."""
        vector = self.write_vector(feature)
        return vector / vector.square().sum()


@torch.no_grad()
def initialize(network: PretrainingBert, layout: HiddenLayout, word_vectors: Tensor, counts: Ints) -> None:
    """`word_vectors` are [V, layout.word_width], and `counts` are those of the tokens in the corpus."""
    _init_words(network, layout, word_vectors)
    init_positions(network.bert, layout)
    init_neighbour_heads(network.bert, layout)
    if layout.has_matching_heads:
        _init_matching_heads(network, layout, counts)


@torch.no_grad()
def init_output_bias(network: PretrainingBert, counts: Ints) -> None:
    """Sets the MLM head's bias to the log unigram distribution (Meister et al., 2023)."""
    log_counts = (torch.from_numpy(counts) + 1).log()
    # A constant does not change the softmax. This one puts a typical token near zero, where bf16 is most exact.
    typical = (log_counts.softmax(0) * log_counts).sum()
    network.masked_word.bias[: len(counts)] = log_counts - typical


def _init_words(network: PretrainingBert, layout: HiddenLayout, word_vectors: Tensor) -> None:
    bert, head, config = network.bert, network.masked_word, network.config
    bert.embeddings.tokens.zero_()
    bert.embeddings.tokens[:, layout.word] = _EMBEDDING_STD * word_vectors

    # The MLM head's linear layer starts as the identity on the word dimensions, and drops the others.
    head.dense.weight.zero_()
    head.dense.weight[layout.word, layout.word] = torch.eye(layout.word_width)
    head.get_parameter("norm.weight").fill_(_MLM_NORM_GAIN * config.hidden_size**-0.5)

    # At BERT's standard deviation of 0.02, a narrow block's output is next to nothing beside its input.
    gain = _BLOCK_WEIGHT_STD * config.hidden_size**-0.5 / config.initializer_range
    depth_scale = min(1, _TUNED_LAYERS / config.num_hidden_layers) ** 0.5
    width_scale = min(1, _TUNED_INTERMEDIATE_SIZE / config.intermediate_size) ** 0.5
    position, features = slice(layout.position_width), slice(layout.word.stop, None)
    for block in bert.blocks:
        value = block.get_parameter("value.weight").mul_(gain)
        output = block.get_parameter("attention_output.weight").mul_(gain * depth_scale)
        block.get_parameter("expand.weight").mul_(gain)
        contract = block.get_parameter("contract.weight").mul_(depth_scale * width_scale)
        # Attention's values neither read nor write the position, and no random weight writes a feature.
        value[:, position] = 0
        output[position] = 0
        output[features] = 0
        contract[features] = 0


def _sinusoids(positions: int, frequencies: Tensor) -> Tensor:
    """Row p holds sin(pf), cos(pf) for each frequency f in turn."""
    angles = torch.arange(positions, dtype=torch.float64)[:, None] * frequencies
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1).float()


def _transformer_frequencies(hidden: int) -> Tensor:
    return 10_000 ** (-torch.arange(0, hidden, 2, dtype=torch.float64) / hidden)


@torch.no_grad()
def init_fixed_positions(bert: Bert) -> None:
    """Sets the position embeddings to the sinusoidal encodings of Vaswani et al. (2017).

    They multiply the token embeddings by √H. A LayerNorm follows here, so dividing the positions does the same.
    """
    table = bert.get_parameter("embeddings.positions")
    positions, hidden = table.shape
    table.copy_(_sinusoids(positions, _transformer_frequencies(hidden))[:, :hidden] * hidden**-0.5)


@torch.no_grad()
def init_positions(bert: Bert, layout: HiddenLayout) -> None:
    """Fills the position's dimensions with sinusoids, and keeps the position out of the others."""
    positions, segments = bert.get_parameter("embeddings.positions"), bert.get_parameter("embeddings.segments")
    width = layout.position_width
    segments.zero_()
    if layout.sinusoidal:
        # The fixed encodings fill every dimension. The slow ones are nearly constant, so the segments cancel them.
        segments[:, width:] = -positions[:128, width:].mean(0)
    else:
        positions.zero_()
        positions[:, :width] = _POSITION_AMPLITUDE * _sinusoids(len(positions), layout.frequencies)


@torch.no_grad()
def init_neighbour_heads(bert: Bert, layout: HiddenLayout, offsets: tuple[int, ...] = (1, -1, 2, -2)) -> None:
    """Makes each head attend to the token at one of `offsets`.

    A key is its token's sinusoids, and a query is its token's sinusoids shifted by the offset. So their dot product
    peaks where the key's position is the query's plus the offset.
    """
    width, head_width = layout.position_width, layout.config.head_width
    if width == 0:
        return

    # The LayerNorm rescales the sinusoids, so their norm is measured after it, on a sample of tokens and positions.
    positions, segments = bert.get_parameter("embeddings.positions"), bert.get_parameter("embeddings.segments")
    samples = min(len(bert.embeddings.tokens), len(positions))
    summed = bert.embeddings.tokens[:samples] + positions[:samples] + segments[0]
    squared_norm = bert.embeddings.norm(summed)[:, :width].square().sum(1).mean()
    gain = (_NEIGHBOUR_SCORE * head_width**0.5 / squared_norm).sqrt()

    query_weights = [gain * _shift_matrix(layout.frequencies, offset) for offset in offsets]
    for depth, block in enumerate(bert.blocks):
        for head in range(bert.config.num_attention_heads):
            # Every other block swaps the heads in pairs, so that a model with one such head also looks both ways.
            choice = (head ^ (depth % 2)) % len(offsets)
            outputs = slice(head * head_width, head * head_width + width)
            block.get_parameter("key.weight")[outputs, :width] = gain * torch.eye(width)
            block.get_parameter("query.weight")[outputs, :width] = query_weights[choice]


def _shift_matrix(frequencies: Tensor, offset: int) -> Tensor:
    """The rotation that takes the sinusoids of position p to those of position p + offset."""
    angles = frequencies * offset
    sin, cos = angles.sin(), angles.cos()
    rotations = torch.stack([cos, sin, -sin, cos], dim=1).view(-1, 2, 2)  # one for each frequency
    return torch.block_diag(*rotations).float()


@torch.no_grad()
def extrapolate_positions(bert: Bert, trained: int) -> bool:
    """Updates the untrained positions, from `trained` on. Returns False unless `init_positions` made them.

    Training changes every position that it reaches in much the same way: by a linear function of that position's
    sinusoids. The untrained positions no longer match the model, so they are given the same change.
    """
    table = bert.embeddings.positions
    if table is None:
        return False
    sinusoids = _sinusoids(len(table), HiddenLayout(bert.architecture).frequencies)
    basis = functional.pad(sinusoids, (0, 1), value=1).double()
    # The first and last trained positions also learn that they are the ends of an example, which others are not.
    middle = slice(4, trained - 8)
    if min(middle.stop - middle.start, len(table) - trained) < 1.5 * basis.shape[1]:
        return False  # too few to fit a linear function to

    current = table.cpu().double()
    untrained = current[trained:]
    initial = basis @ _ridge_regression(basis[trained:], untrained, penalty=1e-6)
    # Rounding to 16 bits leaves an error of under 1%.
    if not (untrained - initial[trained:]).norm() < 0.01 * (untrained - untrained.mean(0)).norm():
        return False
    # Slow sinusoids are nearly collinear over a short stretch. The penalty keeps their weights from fitting noise.
    change = basis @ _ridge_regression(basis[middle], (current - initial)[middle], penalty=3.0)
    table[trained:] = (initial + change)[trained:]
    return True


def _ridge_regression(inputs: Tensor, outputs: Tensor, penalty: float) -> Tensor:
    identity = torch.eye(inputs.shape[1], dtype=inputs.dtype)
    return torch.linalg.solve(inputs.T @ inputs + penalty * identity, inputs.T @ outputs)


def _init_matching_heads(network: PretrainingBert, layout: HiddenLayout, counts: Ints) -> None:
    """Makes the last heads of the first two blocks compare the segments of a pair.

    Tasks on pairs turn on which words the segments share, and pre-training alone takes very long to find that out.
    `OverlapLoss` keeps these heads in use.
    """
    bert, write, read = network.bert, layout.write_vector, layout.read_vector
    first_block, second_block = bert.blocks[:2]
    last_head, head_width = network.config.num_attention_heads - 1, network.config.head_width

    segments = bert.get_parameter("embeddings.segments")
    segments[0] += _EMBEDDING_STD * write(Feature.SEGMENT)
    segments[1] -= _EMBEDDING_STD * write(Feature.SEGMENT)
    rarity = torch.from_numpy(_rarity(counts)).float()
    bert.embeddings.tokens.addr_(rarity, write(Feature.RARITY), alpha=_EMBEDDING_STD)

    # 1. One head attends to the same token in the other segment if there is one, and otherwise to the token itself.
    head = _Head.reset(first_block, last_head, head_width)
    projection = _word_projection(layout)
    rows = len(projection)
    head.query[:rows] = head.key[:rows] = head.gain(_SAME_WORD_SCORE / rows) * projection
    head.query[-1] = -head.gain(_OTHER_SEGMENT_SCORE) * read(Feature.SEGMENT)
    head.key[-1] = head.gain(_OTHER_SEGMENT_SCORE) * read(Feature.SEGMENT)
    head.value[-1] = read(Feature.SEGMENT)
    head.output[:, -1] = write(Feature.ATTENDED_SEGMENT)

    # 2. Two feed-forward units compute MATCH = 2 - |SEGMENT + ATTENDED_SEGMENT|, as |x| = relu(x) + relu(-x).
    both_segments = read(Feature.SEGMENT) + read(Feature.ATTENDED_SEGMENT)
    for unit, sign in enumerate((1, -1)):
        first_block.get_parameter("expand.weight")[unit] = sign * _GELU_INPUT_SCALE * both_segments
        first_block.get_parameter("contract.weight")[:, unit] = -write(Feature.MATCH) / _GELU_INPUT_SCALE
    first_block.get_parameter("contract.bias").add_(2 * write(Feature.MATCH))

    # 3. One head averages MATCH over the pair. If another can be spared, it averages over the tokens nearby.
    _init_averaging_head(_Head.reset(second_block, last_head, head_width), layout, Feature.OVERLAP, _TOPIC_GAIN)
    if last_head >= 3:
        head = _Head.reset(second_block, last_head - 1, head_width)
        _init_averaging_head(head, layout, Feature.LOCAL_OVERLAP, _LOCAL_TOPIC_GAIN)
        # A sum of cosines of the distance, with Gaussian weights, is itself a Gaussian of the distance.
        weights = torch.exp(-((layout.frequencies * _LOCAL_WINDOW) ** 2) / 2).float()
        gains = head.gain(_LOCALITY_SCORE / 2) * (weights / weights.sum()).sqrt().repeat_interleave(2)
        width = min(len(gains), head_width - 2)
        head.query[:width, :width] = head.key[:width, :width] = torch.diag(gains[:width])

    # 4. The pooler and the NSP head read OVERLAP.
    signs = torch.tensor([1.0, -1.0]).repeat(_POOLER_UNITS // 2)
    bert.pooler.weight[:_POOLER_UNITS] = torch.outer(signs, read(Feature.OVERLAP))
    is_next, not_next = network.get_parameter("next_sentence.weight")
    is_next[:_POOLER_UNITS] = _NSP_WEIGHT * signs
    not_next[:_POOLER_UNITS] = -_NSP_WEIGHT * signs


class _Head(NamedTuple):
    """Views of one attention head's weights. Its last dimension carries a feature, and the others the word."""

    query: Tensor  # [D, H]
    query_bias: Tensor  # [D]
    key: Tensor  # [D, H]
    value: Tensor  # [D, H]
    output: Tensor  # [H, D]

    @staticmethod
    def reset(block: nn.Module, index: int, width: int) -> "_Head":
        """Zeroes the head's scores, so that it no longer attends to a neighbour."""
        own = slice(index * width, (index + 1) * width)
        return _Head(
            block.get_parameter("query.weight")[own].zero_(),
            block.get_parameter("query.bias")[own],
            block.get_parameter("key.weight")[own].zero_(),
            block.get_parameter("value.weight")[own],
            block.get_parameter("attention_output.weight")[:, own],
        )

    def gain(self, score: float) -> float:
        """The factor for both a query and a key, whose dot product is 1, that gives this attention score."""
        return float((score * len(self.query) ** 0.5) ** 0.5)


def _init_averaging_head(head: _Head, layout: HiddenLayout, feature: Feature, topic_gain: float) -> None:
    """The head writes the mean of MATCH to `feature`. It adds the mean word vector too, as a hint of the topic."""
    head.query_bias[-1] = head.gain(_RARITY_SCORE)
    head.key[-1] = head.gain(_RARITY_SCORE) * layout.read_vector(Feature.RARITY)
    head.value[-1] = layout.read_vector(Feature.MATCH)
    head.output[:, -1] = _OVERLAP_GAIN * layout.write_vector(feature)
    projection = _word_projection(layout)
    head.value[: len(projection)] = projection
    head.output[:, : len(projection)] = topic_gain * projection.T


def _word_projection(layout: HiddenLayout) -> Tensor:
    """[at most D - 1, H]: random orthogonal directions among the word dimensions, which keep words apart."""
    rows = min(layout.config.head_width - 1, layout.word_width)
    projection = torch.zeros(rows, layout.config.hidden_size)
    projection[:, layout.word] = torch.linalg.qr(torch.randn(layout.word_width, rows)).Q.T
    return projection


def _rarity(counts: Ints) -> NDArray[np.float64]:
    weights = _RARE_FREQUENCY / (_RARE_FREQUENCY + counts / counts.sum())
    rarity = (_MAX_RARITY + np.log(weights) / 2).clip(min=_MIN_RARITY)
    rarity[counts == 0] = _MIN_RARITY  # [CLS], [SEP] and [MASK] say nothing of the text
    return rarity


def overlap_weights(counts: Ints) -> NDArray[np.float64]:
    """How much each token counts in the averaging heads' means. A rare one counts for more."""
    return np.exp(_RARITY_SCORE * _rarity(counts))
