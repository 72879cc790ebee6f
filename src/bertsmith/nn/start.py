"""Starting weights that already know something: where a token's neighbours are, and how common each token is.

A stock BERT sits near the unigram loss until it has worked out what its position table means. These starts skip
that wait, and the result is still an ordinary BERT.
"""

from itertools import cycle

import torch
from torch import Tensor

from bertsmith.nn.batch import Ints
from bertsmith.nn.bert import Bert, PretrainingBert

_WAVE_DIMENSIONS = 64
_WAVE_AMPLITUDE = 0.07
_SLOWEST_WAVE, _FASTEST_WAVE = 0.03, 1.6
_OFFSETS = (1, -1, 2, -2)
# The attention score that a head starts with for its neighbour.
_PEAK_SCORE = 6.5


def _waves(positions: int, frequencies: Tensor) -> Tensor:
    """Row p holds sin(pf), cos(pf) for each frequency f in turn."""
    angles = torch.arange(positions, dtype=torch.float64)[:, None] * frequencies
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1).float()


def _sinusoid_frequencies(hidden: int) -> Tensor:
    return 10_000 ** (-torch.arange(0, hidden, 2, dtype=torch.float64) / hidden)


@torch.no_grad()
def start_with_sinusoids(bert: Bert) -> None:
    """The table of Vaswani et al. (2017). They multiply the tokens by √H. Dividing the table does the same."""
    table = bert.embeddings.positions
    positions, hidden = table.shape
    table.copy_(_waves(positions, _sinusoid_frequencies(hidden))[:, :hidden] * hidden**-0.5)


@torch.no_grad()
def start_reading_neighbours(bert: Bert, sinusoidal: bool) -> None:
    """Sets some dimensions aside for position, and points each head at the token 1 or 2 places away."""
    embeddings, hidden = bert.embeddings, bert.config.hidden_size
    head_width = hidden // bert.config.num_attention_heads
    waves = min(_WAVE_DIMENSIONS, head_width, hidden // 2) // 2
    if waves == 0:
        return
    width = 2 * waves
    if sinusoidal:
        frequencies = _sinusoid_frequencies(hidden)[:waves]
    else:
        frequencies = torch.linspace(_SLOWEST_WAVE, _FASTEST_WAVE, waves, dtype=torch.float64)
        embeddings.positions.zero_()
        embeddings.positions[:, :width] = _WAVE_AMPLITUDE * _waves(len(embeddings.positions), frequencies)
    embeddings.segments.zero_()
    embeddings.tokens[:, :width] = 0

    rows = min(len(embeddings.tokens), len(embeddings.positions))
    entering = embeddings.norm(embeddings.tokens[:rows] + embeddings.positions[:rows])
    gain = (_PEAK_SCORE * head_width**0.5 / entering[:, :width].square().sum(1).mean()).sqrt()
    # The offsets run on from block to block, so that a model with one head also looks both ways.
    queries = cycle([gain * _shift(frequencies, offset) for offset in _OFFSETS])
    for block in bert.blocks:
        for first in range(0, hidden, head_width):
            block.get_parameter("key.weight")[first : first + width, :width] = gain * torch.eye(width)
            block.get_parameter("query.weight")[first : first + width, :width] = next(queries)


def _shift(frequencies: Tensor, offset: int) -> Tensor:
    """The rotation that takes position p's waves to those of position p + offset."""
    sin, cos = (frequencies * offset).sin(), (frequencies * offset).cos()
    return torch.block_diag(*torch.stack([cos, sin, -sin, cos], dim=1).view(-1, 2, 2)).float()


@torch.no_grad()
def start_at_token_frequency(network: PretrainingBert, counts: Ints) -> None:
    """Before any training, the masked-word head then guesses as well as frequency can (Meister et al., 2023)."""
    log_counts = (torch.from_numpy(counts) + 1).log()
    # Centred on a typical token, because bf16 is most exact near zero.
    network.masked_word.bias[: len(counts)] = log_counts - (log_counts.softmax(0) * log_counts).sum()
