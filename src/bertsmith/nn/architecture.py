"""The ways in which the encoders that came after BERT differ from it. Every default is BERT's own."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from bertsmith.errors import InputError, check_choice, check_range
from bertsmith.kernels.activations import ACTIVATIONS
from bertsmith.nn.config import MAX_POSITIONS, BertConfig


class Dropouts(NamedTuple):
    """The rate at each place in the network."""

    embeddings: float = 0
    attention_weights: float = 0
    attention_output: float = 0
    after_activation: float = 0
    feed_forward_output: float = 0
    before_pooler: float = 0
    classifier: float = 0


class BlockKind(NamedTuple):
    window: int | None = None  # how far a token sees to either side
    rotary_base: float | None = None


@dataclass(frozen=True, kw_only=True)
class Architecture(BertConfig):
    """`max_position_embeddings` is the longest text that it takes, whatever rows its table has besides."""

    family: str = "bert"  # the `model_type` of its config
    stored_config: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)

    # Embeddings
    embedding_size: int | None = None  # if narrower than the blocks
    has_positions: bool = True
    first_position: int = 0  # the row of the table that a text's first token reads
    has_segments: bool = True
    task_types: int = 0  # rows of a further table, of which every token gets the first
    has_embedding_norm: bool = True

    # Blocks
    block_kinds: tuple[BlockKind, ...] = ()  # one for each block, if they are not all BERT's
    relative_buckets: int = 0  # for a bias of the attention scores by distance
    norm_first: bool = False
    has_first_norm: bool = True  # that before the first block's attention
    has_final_norm: bool = False
    unbiased_norm: bool = False
    gated: bool = False
    attention_bias: bool = True
    feed_forward_bias: bool = True
    norm_bias: bool = True

    # What a classifier reads
    has_own_pooler: bool = True  # otherwise that layer belongs to the classifier
    pooler_activation: str = "tanh"
    has_pooler_norm: bool = False
    pools_mean: bool = False  # of all tokens, in place of the first
    pooler_reads_tokens: bool = False  # also under a head that labels each token
    head_bias: bool = True  # of the pooler, and of the masked-word head's first layer

    # Pre-training heads
    masked_word_activation: str | None = None  # if not that of the blocks
    has_next_sentence: bool = True

    own_dropouts: Dropouts | None = None  # if they do not follow from BertConfig's two rates

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("embedding_size", self.embedding_width, 1, 8192)
        check_range("task_type_vocab_size", self.task_types, 0, 1024)
        check_range("relative_attention_num_buckets", self.relative_buckets, 0, 1024)
        check_choice("The classifier's activation", self.pooler_activation, ACTIVATIONS)
        for window, rotary_base in self.block_kinds:
            check_range("Half of local_attention", window or 0, 0, MAX_POSITIONS)
            if rotary_base is not None and not (isinstance(rotary_base, int | float) and rotary_base > 0):
                raise InputError(f"rope_theta must be a positive number, not {rotary_base!r}.")
        for rate in self.dropouts:
            if not isinstance(rate, int | float) or not 0 <= rate < 1:
                raise InputError(f"A dropout rate must be at least 0 and under 1, not {rate!r}.")

    @staticmethod
    def of(config: BertConfig) -> "Architecture":
        return config if isinstance(config, Architecture) else Architecture(**asdict(config))

    @property
    def embedding_width(self) -> int:
        return self.embedding_size or self.hidden_size

    @property
    def head_width(self) -> int:
        return self.hidden_size // self.num_attention_heads

    @cached_property
    def dropouts(self) -> Dropouts:
        return self.own_dropouts or bert_dropouts(self.hidden_dropout_prob, self.attention_probs_dropout_prob)

    def dropouts_when(self, training: bool) -> Dropouts:
        return self.dropouts if training else _NO_DROPOUT

    def kind_of_block(self, index: int) -> BlockKind:
        return self.block_kinds[index] if self.block_kinds else BlockKind()


_NO_DROPOUT = Dropouts()


def bert_dropouts(hidden: float, attention: float, classifier: float | None = None) -> Dropouts:
    return Dropouts(
        embeddings=hidden,
        attention_weights=attention,
        attention_output=hidden,
        feed_forward_output=hidden,
        classifier=hidden if classifier is None else classifier,
    )
