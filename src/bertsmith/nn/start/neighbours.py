"""Position embeddings that start as waves, and attention heads that start on a neighbouring token.

A randomly initialised BERT stays near the unigram loss until it has learned what its position embeddings mean.
This skips that plateau.
"""

import torch
from torch import Tensor

from bertsmith.nn.bert import Bert
from bertsmith.nn.start.dimensions import Dimensions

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
