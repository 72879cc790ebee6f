"""Weight initialisation for the `fast` recipe: a model starts out knowing what it would be slow to learn.

- `embeddings.py`: which tokens are alike, and how frequent each is.
- `neighbours.py`: where a token's neighbours are.
- `matching.py`: which tokens the two texts of a pair have in common.

Each writes its own part of the hidden vector, as `dimensions.py` lays out. Only the initial values differ, so the
result is still an ordinary BERT.

When training ends, `further_positions.py` readies the positions that it never reached.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from bertsmith.indexing import Ints
from bertsmith.nn.bert import Bert, PretrainingBert
from bertsmith.nn.config import BertConfig

# What each dimension of the hidden vector holds at the start: position first, then the word, then the marks.
# The standard deviation of a word dimension in the embeddings. Their LayerNorm takes it to about 1.
EMBEDDING_STD = 0.05
_FEWEST_WAVE_DIMENSIONS, _MOST_WAVE_DIMENSIONS = 16, 64
# With narrower heads, different words look alike by chance.
_NARROWEST_MATCHING_HEAD = 32
_MARK_SIZE = 1.5


class Mark(IntEnum):
    """A number that the matching heads keep for each token."""

    SEGMENT = 0  # 1 in the first text and -1 in the second
    RARITY = 1  # from -1.5 for the commonest tokens to 0.5
    SEGMENT_SEEN = 2  # the segment in which the token found its like
    MATCH = 3  # 2 if that is the other segment, and 0 if it is its own
    OVERLAP = 4  # the mean of MATCH over the pair
    OVERLAP_NEARBY = 5  # the same, over the tokens close by


@dataclass(frozen=True)
class Dimensions:
    config: BertConfig
    sinusoidal: bool = False

    @property
    def head_size(self) -> int:
        return self.config.hidden_size // self.config.num_attention_heads

    @property
    def can_match(self) -> bool:
        """Matching takes a head in each of two layers, and must leave some to read the neighbours."""
        config = self.config
        has_room = config.num_hidden_layers >= 2 and config.num_attention_heads >= 2
        return has_room and self.head_size >= _NARROWEST_MATCHING_HEAD

    @property
    def position_width(self) -> int:
        hidden = self.config.hidden_size
        # The frequencies of sinusoids lie close together, so it takes more of them to tell positions apart.
        wanted = hidden if self.sinusoidal else max(hidden // 8, _FEWEST_WAVE_DIMENSIONS)
        width = min(wanted, _MOST_WAVE_DIMENSIONS, self.head_size, hidden // 2)
        return width - width % 2  # a sine and a cosine for each frequency

    @property
    def word_width(self) -> int:
        mark_width = 2 * len(Mark) if self.can_match else 0
        return self.config.hidden_size - self.position_width - mark_width

    @property
    def position(self) -> slice:
        return slice(0, self.position_width)

    @property
    def word(self) -> slice:
        return slice(self.position_width, self.position_width + self.word_width)

    @property
    def marks(self) -> slice:
        return slice(self.word.stop, self.config.hidden_size)

    def writing(self, mark: Mark) -> Tensor:
        """[H]: adding it raises the mark by 1. Its two entries cancel, so that LayerNorm's mean stays as it was."""
        vector = torch.zeros(self.config.hidden_size)
        first = self.marks.start + 2 * mark
        vector[first] = _MARK_SIZE
        vector[first + 1] = -_MARK_SIZE
        return vector

    def reading(self, mark: Mark) -> Tensor:
        """[H]: its dot product with a hidden vector is the mark."""
        vector = self.writing(mark)
        return vector / vector.square().sum()


# Starting the token embeddings from the corpus's counts, and letting them reach the masked-word head.
# These are divided by √H.
_HEAD_NORM_GAIN = 22.6
_BLOCK_WEIGHT_STD = 0.7
# A deeper or wider model's blocks start quieter, so that together they add as much noise as this one's.
_TUNED_LAYERS, _TUNED_INTERMEDIATE_SIZE = 4, 1024


@torch.no_grad()
def start_with_word_vectors(network: PretrainingBert, dimensions: Dimensions, vectors: Tensor) -> None:
    """Puts `vectors` [V, W] in the word dimensions of the token embeddings, and passes them on to the head."""
    bert, head, config = network.bert, network.masked_word, network.config
    hidden = config.hidden_size
    bert.embeddings.tokens.zero_()
    bert.embeddings.tokens[:, dimensions.word] = EMBEDDING_STD * vectors

    # The head's linear layer starts as the identity on the word dimensions, and drops the others.
    head.dense.weight.zero_()
    head.dense.weight[dimensions.word, dimensions.word] = torch.eye(dimensions.word_width)
    head.get_parameter("norm.weight").fill_(_HEAD_NORM_GAIN * hidden**-0.5)

    # At BERT's standard deviation of 0.02, a narrow block's output is next to nothing beside its input.
    gain = _BLOCK_WEIGHT_STD * hidden**-0.5 / config.initializer_range
    depth_scale = min(1, _TUNED_LAYERS / config.num_hidden_layers) ** 0.5
    width_scale = min(1, _TUNED_INTERMEDIATE_SIZE / config.intermediate_size) ** 0.5
    for block in bert.blocks:
        value = block.get_parameter("value.weight").mul_(gain)
        output = block.get_parameter("attention_output.weight").mul_(gain * depth_scale)
        block.get_parameter("expand.weight").mul_(gain)
        contract = block.get_parameter("contract.weight").mul_(depth_scale * width_scale)
        # Attention's values neither read nor write the position, and no random weight writes a mark.
        value[:, dimensions.position] = 0
        output[dimensions.position] = 0
        output[dimensions.marks] = 0
        contract[dimensions.marks] = 0


@torch.no_grad()
def start_at_token_frequency(network: PretrainingBert, counts: Ints) -> None:
    """Sets the masked-word head's bias to the log unigram distribution (Meister et al., 2023)."""
    log_counts = (torch.from_numpy(counts) + 1).log()
    # A constant does not change the softmax. This one puts a typical token near zero, where bf16 is most exact.
    typical = (log_counts.softmax(0) * log_counts).sum()
    network.masked_word.bias[: len(counts)] = log_counts - typical


# Position embeddings that start as waves, and attention heads that start on a neighbouring token.
#
# A randomly initialised BERT stays near the unigram loss until it has learned what its position embeddings mean.
# This skips that plateau.
_WAVE_AMPLITUDE = 0.08
_LOWEST_FREQUENCY, _HIGHEST_FREQUENCY = 0.03, 2.2  # in radians per position
# The attention score, before the softmax, that a head starts with for its neighbour.
_NEIGHBOUR_SCORE = 6.5


def waves(positions: int, frequencies: Tensor) -> Tensor:
    """Row p holds sin(pf), cos(pf) for each frequency f in turn."""
    angles = torch.arange(positions, dtype=torch.float64)[:, None] * frequencies
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1).float()


def _sinusoid_frequencies(hidden: int) -> Tensor:
    return 10_000 ** (-torch.arange(0, hidden, 2, dtype=torch.float64) / hidden)


def wave_frequencies(dimensions: Dimensions) -> Tensor:
    """One for each pair of the position's dimensions."""
    count = dimensions.position_width // 2
    if dimensions.sinusoidal:
        return _sinusoid_frequencies(dimensions.config.hidden_size)[:count]
    # Evenly spaced frequencies would all come back into phase at some distance.
    spacing = torch.linspace(0, 1, count, dtype=torch.float64) ** 1.5
    return _LOWEST_FREQUENCY + (_HIGHEST_FREQUENCY - _LOWEST_FREQUENCY) * spacing


@torch.no_grad()
def start_with_sinusoids(bert: Bert) -> None:
    """The position encodings of Vaswani et al. (2017).

    They multiply the token embeddings by √H. A LayerNorm follows here, so dividing the positions does the same.
    """
    table = bert.embeddings.positions
    assert table is not None
    positions, hidden = table.shape
    sinusoids = waves(positions, _sinusoid_frequencies(hidden))
    table.copy_(sinusoids[:, :hidden] * hidden**-0.5)


@torch.no_grad()
def start_with_waves(bert: Bert, dimensions: Dimensions) -> None:
    """Leaves the position's dimensions to waves, and the others as free of them as can be."""
    embeddings = bert.embeddings
    assert embeddings.positions is not None and embeddings.segments is not None
    embeddings.segments.zero_()
    if dimensions.sinusoidal:
        # Sinusoids fill every dimension. The slow ones are nearly constant, so the segments can cancel them.
        others = slice(dimensions.position_width, None)
        embeddings.segments[:, others] = -embeddings.positions[:128, others].mean(0)
    else:
        table = waves(len(embeddings.positions), wave_frequencies(dimensions))
        embeddings.positions.zero_()
        embeddings.positions[:, dimensions.position] = _WAVE_AMPLITUDE * table


@torch.no_grad()
def start_reading_neighbours(bert: Bert, dimensions: Dimensions, offsets: tuple[int, ...] = (1, -1, 2, -2)) -> None:
    """Makes each head attend to the token at one of `offsets`.

    A key is its token's waves, and a query is its token's waves shifted by the offset. So their dot product peaks
    where the key's position is the query's plus the offset.
    """
    embeddings = bert.embeddings
    assert embeddings.positions is not None and embeddings.segments is not None
    width = dimensions.position_width
    if width == 0:
        return

    # The LayerNorm rescales the waves, so their length is measured after it, on a sample of tokens and positions.
    samples = min(len(embeddings.tokens), len(embeddings.positions))
    summed = embeddings.tokens[:samples] + embeddings.positions[:samples] + embeddings.segments[0]
    squared_length = embeddings.norm(summed)[:, :width].square().sum(1).mean()
    gain = (_NEIGHBOUR_SCORE * dimensions.head_size**0.5 / squared_length).sqrt()

    frequencies = wave_frequencies(dimensions)
    query_weights = [gain * _shift_matrix(frequencies, offset) for offset in offsets]
    for depth, block in enumerate(bert.blocks):
        for head in range(bert.config.num_attention_heads):
            # Every other block swaps the heads in pairs, so that a model with one such head also looks both ways.
            place = head ^ (depth % 2)
            outputs = slice(head * dimensions.head_size, head * dimensions.head_size + width)
            block.get_parameter("key.weight")[outputs, :width] = gain * torch.eye(width)
            block.get_parameter("query.weight")[outputs, :width] = query_weights[place % len(offsets)]


def _shift_matrix(frequencies: Tensor, offset: int) -> Tensor:
    """The rotation that takes the waves of position p to those of position p + offset."""
    angles = frequencies * offset
    sin, cos = angles.sin(), angles.cos()
    rotations = torch.stack([cos, sin, -sin, cos], dim=1).view(-1, 2, 2)  # one for each frequency
    return torch.block_diag(*rotations).float()


# Attention heads that start by comparing the two texts of a pair.
#
# Tasks on pairs turn on which words the texts share, and pre-training alone takes very long to find that out. Here
# it takes three steps, which pass on their results as the marks of `dimensions.py`:
#
# 1. In the first block, a head looks for a token's like, and prefers to find it in the other segment. 2. That
# block's feed-forward network marks the tokens that did find it there. 3. In the second block, a head averages
# those marks over the pair, with more weight on rare tokens.
#
# The next-sentence head starts by reading that average, and `tasks.objectives.overlap` keeps all three in use.
# Attention scores, before the softmax.
_SAME_WORD_SCORE = 12.0
_OTHER_SEGMENT_SCORE = 2.0
_RARITY_SCORE = 1.5
_NEARNESS_SCORE = 5.0
# Tokens that are rarer than this all count alike, as in the weights of Arora et al. (2017).
_RARE_FREQUENCY = 1e-3
_LOWEST_RARITY, _HIGHEST_RARITY = -1.5, 0.5
_NEARBY_POSITIONS = 4
# The weights of what the averaging heads write.
_OVERLAP_GAIN = 2.0
_TOPIC_GAIN, _NEARBY_TOPIC_GAIN = 1.5, 1.0
# GELU is close to ReLU only away from zero.
_STEEPNESS = 1.5
_POOLER_UNITS = 8
_NEXT_SENTENCE_WEIGHT = 0.1


class _Head(NamedTuple):
    """Views of one attention head's weights. Its last dimension carries a mark, and the others the word."""

    query: Tensor  # [D, H]
    query_bias: Tensor  # [D]
    key: Tensor  # [D, H]
    value: Tensor  # [D, H]
    output: Tensor  # [H, D]

    @staticmethod
    def cleared(block: nn.Module, number: int, size: int) -> "_Head":
        """With scores of zero, so that it no longer attends to a neighbour."""
        own = slice(number * size, (number + 1) * size)
        return _Head(
            block.get_parameter("query.weight")[own].zero_(),
            block.get_parameter("query.bias")[own],
            block.get_parameter("key.weight")[own].zero_(),
            block.get_parameter("value.weight")[own],
            block.get_parameter("attention_output.weight")[:, own],
        )

    def gain(self, score: float) -> float:
        """Given to both a query and a key whose product is 1, it makes this attention score."""
        return float((score * len(self.query) ** 0.5) ** 0.5)


@torch.no_grad()
def start_matching(network: PretrainingBert, dimensions: Dimensions, counts: Ints) -> None:
    """Takes over the last heads of the first two blocks. `counts` are those of the tokens in the corpus."""
    first, second = network.bert.blocks[:2]
    last_head = network.config.num_attention_heads - 1
    size = dimensions.head_size
    _mark_embeddings(network, dimensions, counts)
    _find_likes(_Head.cleared(first, last_head, size), dimensions)
    _mark_matches(first, dimensions)
    _average(_Head.cleared(second, last_head, size), dimensions, Mark.OVERLAP, _TOPIC_GAIN)
    if last_head >= 3:
        nearby = _Head.cleared(second, last_head - 1, size)
        _average(nearby, dimensions, Mark.OVERLAP_NEARBY, _NEARBY_TOPIC_GAIN)
        _prefer_nearby(nearby, dimensions)
    _predict_next_from_overlap(network, dimensions)


def _mark_embeddings(network: PretrainingBert, dimensions: Dimensions, counts: Ints) -> None:
    embeddings = network.bert.embeddings
    assert embeddings.segments is not None
    embeddings.segments[0] += EMBEDDING_STD * dimensions.writing(Mark.SEGMENT)
    embeddings.segments[1] -= EMBEDDING_STD * dimensions.writing(Mark.SEGMENT)

    rarity = torch.from_numpy(_rarities(counts)).float()
    embeddings.tokens.addr_(rarity, dimensions.writing(Mark.RARITY), alpha=EMBEDDING_STD)


def match_weights(counts: Ints) -> NDArray[np.float64]:
    """How much each token counts in the averaging heads' means."""
    return np.exp(_RARITY_SCORE * _rarities(counts))


def _rarities(counts: Ints) -> NDArray[np.float64]:
    """Each token's RARITY."""
    weights = _RARE_FREQUENCY / (_RARE_FREQUENCY + counts / counts.sum())
    rarity = (_HIGHEST_RARITY + np.log(weights) / 2).clip(min=_LOWEST_RARITY)
    rarity[counts == 0] = _LOWEST_RARITY  # [CLS], [SEP] and [MASK] say nothing of the text
    return rarity


def _word_projection(dimensions: Dimensions) -> Tensor:
    """[at most D - 1, H]: random orthogonal directions among the word dimensions, which keep words apart."""
    rows = min(dimensions.head_size - 1, dimensions.word_width)
    projection = torch.zeros(rows, dimensions.config.hidden_size)
    projection[:, dimensions.word] = torch.linalg.qr(torch.randn(dimensions.word_width, rows)).Q.T
    return projection


def _find_likes(head: _Head, dimensions: Dimensions) -> None:
    """A token attends to the same word in the other segment if there is one, and otherwise to itself."""
    projection = _word_projection(dimensions)
    rows = len(projection)
    head.query[:rows] = head.key[:rows] = head.gain(_SAME_WORD_SCORE / rows) * projection
    segment = dimensions.reading(Mark.SEGMENT)
    head.query[-1] = -head.gain(_OTHER_SEGMENT_SCORE) * segment
    head.key[-1] = head.gain(_OTHER_SEGMENT_SCORE) * segment
    head.value[-1] = segment
    head.output[:, -1] = dimensions.writing(Mark.SEGMENT_SEEN)


def _mark_matches(block: nn.Module, dimensions: Dimensions) -> None:
    """MATCH = 2 - |SEGMENT + SEGMENT_SEEN|, from two units, as |x| = relu(x) + relu(-x)."""
    both_segments = dimensions.reading(Mark.SEGMENT) + dimensions.reading(Mark.SEGMENT_SEEN)
    match = dimensions.writing(Mark.MATCH)
    for unit, sign in enumerate((1, -1)):
        block.get_parameter("expand.weight")[unit] = sign * _STEEPNESS * both_segments
        block.get_parameter("contract.weight")[:, unit] = -match / _STEEPNESS
    block.get_parameter("contract.bias").add_(2 * match)


def _average(head: _Head, dimensions: Dimensions, mark: Mark, topic_gain: float) -> None:
    """Writes the mean of MATCH to `mark`. It also adds the mean word vector, so those words are likelier."""
    head.query_bias[-1] = head.gain(_RARITY_SCORE)
    head.key[-1] = head.gain(_RARITY_SCORE) * dimensions.reading(Mark.RARITY)
    head.value[-1] = dimensions.reading(Mark.MATCH)
    head.output[:, -1] = _OVERLAP_GAIN * dimensions.writing(mark)
    projection = _word_projection(dimensions)
    head.value[: len(projection)] = projection
    head.output[:, : len(projection)] = topic_gain * projection.T


def _prefer_nearby(head: _Head, dimensions: Dimensions) -> None:
    """A sum of cosines of the distance, with weights that fall as a bell curve, is itself a bell curve."""
    weights = torch.exp(-((wave_frequencies(dimensions) * _NEARBY_POSITIONS) ** 2) / 2).float()
    gains = head.gain(_NEARNESS_SCORE / 2) * (weights / weights.sum()).sqrt().repeat_interleave(2)
    width = min(len(gains), len(head.query) - 2)
    head.query[:width, :width] = head.key[:width, :width] = torch.diag(gains[:width])


def _predict_next_from_overlap(network: PretrainingBert, dimensions: Dimensions) -> None:
    assert network.next_sentence is not None
    signs = torch.tensor([1.0, -1.0]).repeat(_POOLER_UNITS // 2)
    network.bert.pooler.weight[:_POOLER_UNITS] = torch.outer(signs, dimensions.reading(Mark.OVERLAP))
    is_next, is_random = network.next_sentence.weight
    is_next[:_POOLER_UNITS] = _NEXT_SENTENCE_WEIGHT * signs
    is_random[:_POOLER_UNITS] = -_NEXT_SENTENCE_WEIGHT * signs
