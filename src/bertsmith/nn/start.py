"""Starting weights that already know where neighbours are, which tokens are alike, and how common each is.

A stock BERT sits near the unigram loss until it has worked out what its position table means. These starts skip
that wait, and the result is still an ordinary BERT.
"""

from itertools import cycle

import torch
from torch import Tensor

from bertsmith.indexing import Ints
from bertsmith.nn.bert import Bert, PretrainingBert
from bertsmith.nn.config import BertConfig

_TOKEN_DEVIATION, _WAVE_AMPLITUDE = 0.05, 0.08
# These two are divided by √H.
_HEAD_GAIN, _BLOCK_DEVIATION = 22.6, 0.7
_WIDENED = ("value", "attention_output", "expand")
_FEWEST_WAVE_DIMENSIONS, _MOST_WAVE_DIMENSIONS = 16, 64
_SLOWEST_WAVE, _FASTEST_WAVE = 0.03, 2.2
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
    assert table is not None
    positions, hidden = table.shape
    table.copy_(_waves(positions, _sinusoid_frequencies(hidden))[:, :hidden] * hidden**-0.5)


def position_width(config: BertConfig, sinusoidal: bool) -> int:
    """How many of the first dimensions are set aside for position. The rest say what a token is."""
    hidden = config.hidden_size
    # The frequencies of sinusoids lie close together, so it takes more of them to tell places apart.
    wanted = hidden if sinusoidal else max(hidden // 8, _FEWEST_WAVE_DIMENSIONS)
    return min(wanted, _MOST_WAVE_DIMENSIONS, hidden // config.num_attention_heads, hidden // 2) // 2 * 2


@torch.no_grad()
def start_with_word_vectors(network: PretrainingBert, vectors: Tensor) -> None:
    """Puts `vectors` [V, W] in the last W dimensions, and lets them through to the masked-word head."""
    bert, head, hidden = network.bert, network.masked_word, network.config.hidden_size
    width = hidden - vectors.shape[1]
    bert.embeddings.tokens[:, :width] = 0
    bert.embeddings.tokens[:, width:] = _TOKEN_DEVIATION * vectors
    head.dense.weight.copy_(torch.diag((torch.arange(hidden) >= width).float()))
    head.get_parameter("norm.weight").fill_(_HEAD_GAIN * hidden**-0.5)
    # At BERT's deviation of 0.02, a narrow block passes on next to nothing of what it reads.
    gain = _BLOCK_DEVIATION * hidden**-0.5 / network.config.initializer_range
    for block in bert.blocks:
        value, output, expand = (block.get_parameter(f"{name}.weight") for name in _WIDENED)
        for weight in (value, output, expand):
            weight.mul_(gain)
        value[:, :width], output[:width] = 0, 0


@torch.no_grad()
def start_reading_neighbours(bert: Bert, sinusoidal: bool, offsets: tuple[int, ...] = (1, -1, 2, -2)) -> None:
    """Fills the dimensions for position, and points each head at the token one of `offsets` away."""
    embeddings, hidden = bert.embeddings, bert.config.hidden_size
    head_width, width = hidden // bert.config.num_attention_heads, position_width(bert.config, sinusoidal)
    assert embeddings.positions is not None and embeddings.segments is not None
    if width == 0:
        return
    if sinusoidal:
        frequencies = _sinusoid_frequencies(hidden)[: width // 2]
    else:
        # Evenly spaced frequencies would all come back into step at some distance.
        spread = torch.linspace(0, 1, width // 2, dtype=torch.float64) ** 1.5
        frequencies = _SLOWEST_WAVE + (_FASTEST_WAVE - _SLOWEST_WAVE) * spread
        embeddings.positions.zero_()
        embeddings.positions[:, :width] = _WAVE_AMPLITUDE * _waves(len(embeddings.positions), frequencies)
    embeddings.segments.zero_()
    embeddings.tokens[:, :width] = 0

    rows = min(len(embeddings.tokens), len(embeddings.positions))
    entering = embeddings.norm(embeddings.tokens[:rows] + embeddings.positions[:rows])
    gain = (_PEAK_SCORE * head_width**0.5 / entering[:, :width].square().sum(1).mean()).sqrt()
    # The offsets run on from block to block, so that a model with one head also looks both ways.
    queries = cycle([gain * _shift(frequencies, offset) for offset in offsets])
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
