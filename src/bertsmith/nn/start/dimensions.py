"""What each dimension of the hidden vector holds at the start: position first, then the word, then the marks."""

from dataclasses import dataclass
from enum import IntEnum

import torch
from torch import Tensor

from bertsmith.nn.config import BertConfig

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
