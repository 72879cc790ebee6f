"""Weight initialisation for the `fast` recipe: a model starts out knowing three things that it would have to learn.

They are where a token's neighbours are, which tokens are alike, and how frequent each token is. A randomly
initialised BERT stays near the unigram loss until it has learned what its position embeddings mean. This skips that
plateau. Only the initial values differ, so the result is still an ordinary BERT.
"""

from itertools import cycle

import torch
from torch import Tensor

from bertsmith.indexing import Ints
from bertsmith.nn.bert import Bert, PretrainingBert
from bertsmith.nn.config import BertConfig

_TOKEN_EMBEDDING_STD = 0.05
# These two are divided by √H.
_HEAD_NORM_GAIN = 22.6
_BLOCK_WEIGHT_STD = 0.7

# Position embeddings start as sine and cosine waves, in the first few dimensions.
_WAVE_AMPLITUDE = 0.08
_FEWEST_WAVE_DIMENSIONS, _MOST_WAVE_DIMENSIONS = 16, 64
_LOWEST_FREQUENCY, _HIGHEST_FREQUENCY = 0.03, 2.2  # in radians per position
# The attention score, before the softmax, that a head starts with for its neighbour.
_NEIGHBOUR_SCORE = 6.5


def _waves(positions: int, frequencies: Tensor) -> Tensor:
    """Row p holds sin(pf), cos(pf) for each frequency f in turn."""
    angles = torch.arange(positions, dtype=torch.float64)[:, None] * frequencies
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1).float()


def _sinusoid_frequencies(hidden: int) -> Tensor:
    return 10_000 ** (-torch.arange(0, hidden, 2, dtype=torch.float64) / hidden)


@torch.no_grad()
def start_with_sinusoids(bert: Bert) -> None:
    """The position encodings of Vaswani et al. (2017).

    They multiply the token embeddings by √H. A LayerNorm follows here, so dividing the positions does the same.
    """
    table = bert.embeddings.positions
    assert table is not None
    positions, hidden = table.shape
    waves = _waves(positions, _sinusoid_frequencies(hidden))
    table.copy_(waves[:, :hidden] * hidden**-0.5)


def position_width(config: BertConfig, sinusoidal: bool) -> int:
    """How many of the first hidden dimensions are reserved for position. The rest identify the token."""
    hidden = config.hidden_size
    head_size = hidden // config.num_attention_heads
    # The frequencies of sinusoids lie close together, so it takes more of them to tell positions apart.
    wanted = hidden if sinusoidal else max(hidden // 8, _FEWEST_WAVE_DIMENSIONS)
    width = min(wanted, _MOST_WAVE_DIMENSIONS, head_size, hidden // 2)
    return width - width % 2  # a sine and a cosine for each frequency


@torch.no_grad()
def start_with_word_vectors(network: PretrainingBert, vectors: Tensor) -> None:
    """Puts `vectors` [V, W] in the last W dimensions of the token embeddings, and passes them on to the head."""
    bert, head = network.bert, network.masked_word
    hidden = network.config.hidden_size
    reserved = hidden - vectors.shape[1]  # the dimensions for position
    bert.embeddings.tokens[:, :reserved] = 0
    bert.embeddings.tokens[:, reserved:] = _TOKEN_EMBEDDING_STD * vectors

    # The head's linear layer starts as the identity on the word dimensions, and drops those for position.
    is_word_dimension = torch.arange(hidden) >= reserved
    head.dense.weight.copy_(torch.diag(is_word_dimension.float()))
    head.get_parameter("norm.weight").fill_(_HEAD_NORM_GAIN * hidden**-0.5)

    # At BERT's standard deviation of 0.02, a narrow block's output is next to nothing beside its input.
    gain = _BLOCK_WEIGHT_STD * hidden**-0.5 / network.config.initializer_range
    for block in bert.blocks:
        value = block.get_parameter("value.weight")
        output = block.get_parameter("attention_output.weight")
        expand = block.get_parameter("expand.weight")
        for weight in (value, output, expand):
            weight.mul_(gain)
        # Attention's values neither read nor write the dimensions for position.
        value[:, :reserved] = 0
        output[:reserved] = 0


@torch.no_grad()
def start_reading_neighbours(bert: Bert, sinusoidal: bool, offsets: tuple[int, ...] = (1, -1, 2, -2)) -> None:
    """Fills the dimensions for position with waves, and makes each head attend to the token at one of `offsets`.

    A key is its token's waves, and a query is its token's waves shifted by the offset. So their dot product peaks
    where the key's position is the query's plus the offset.
    """
    embeddings = bert.embeddings
    assert embeddings.positions is not None and embeddings.segments is not None
    hidden = bert.config.hidden_size
    head_size = hidden // bert.config.num_attention_heads
    width = position_width(bert.config, sinusoidal)
    if width == 0:
        return

    if sinusoidal:
        frequencies = _sinusoid_frequencies(hidden)[: width // 2]
    else:
        # Evenly spaced frequencies would all come back into phase at some distance.
        spacing = torch.linspace(0, 1, width // 2, dtype=torch.float64) ** 1.5
        frequencies = _LOWEST_FREQUENCY + (_HIGHEST_FREQUENCY - _LOWEST_FREQUENCY) * spacing
        embeddings.positions.zero_()
        embeddings.positions[:, :width] = _WAVE_AMPLITUDE * _waves(len(embeddings.positions), frequencies)
    embeddings.segments.zero_()
    embeddings.tokens[:, :width] = 0

    # The LayerNorm rescales the waves, so their length is measured after it, on a sample of tokens and positions.
    samples = min(len(embeddings.tokens), len(embeddings.positions))
    block_inputs = embeddings.norm(embeddings.tokens[:samples] + embeddings.positions[:samples])
    squared_length = block_inputs[:, :width].square().sum(1).mean()
    gain = (_NEIGHBOUR_SCORE * head_size**0.5 / squared_length).sqrt()

    # The offsets continue from block to block, so that a model with one head also looks both ways.
    query_weights = cycle([gain * _shift_matrix(frequencies, offset) for offset in offsets])
    for block in bert.blocks:
        for head_start in range(0, hidden, head_size):
            outputs = slice(head_start, head_start + width)
            block.get_parameter("key.weight")[outputs, :width] = gain * torch.eye(width)
            block.get_parameter("query.weight")[outputs, :width] = next(query_weights)


def _shift_matrix(frequencies: Tensor, offset: int) -> Tensor:
    """The rotation that takes the waves of position p to those of position p + offset."""
    angles = frequencies * offset
    sin, cos = angles.sin(), angles.cos()
    rotations = torch.stack([cos, sin, -sin, cos], dim=1).view(-1, 2, 2)  # one for each frequency
    return torch.block_diag(*rotations).float()


@torch.no_grad()
def start_at_token_frequency(network: PretrainingBert, counts: Ints) -> None:
    """Sets the masked-word head's bias to the log unigram distribution (Meister et al., 2023)."""
    log_counts = (torch.from_numpy(counts) + 1).log()
    # A constant does not change the softmax. This one puts a typical token near zero, where bf16 is most exact.
    typical = (log_counts.softmax(0) * log_counts).sum()
    network.masked_word.bias[: len(counts)] = log_counts - typical
