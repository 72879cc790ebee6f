"""Attention heads that start by comparing the two texts of a pair.

Tasks on pairs turn on which words the texts share, and pre-training alone takes very long to find that out. Here
it takes three steps, which pass on their results as the marks of `dimensions.py`:

1. In the first block, a head looks for a token's like, and prefers to find it in the other segment.
2. That block's feed-forward network marks the tokens that did find it there.
3. In the second block, a head averages those marks over the pair, with more weight on rare tokens.

The next-sentence head starts by reading that average, and `tasks.objectives.overlap` keeps all three in use.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from bertsmith.indexing import Ints
from bertsmith.nn.bert import PretrainingBert
from bertsmith.nn.start.dimensions import EMBEDDING_STD, Dimensions, Mark
from bertsmith.nn.start.neighbours import wave_frequencies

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
