"""The shape of a BERT, and the ways in which the encoders that came after it differ."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from bertsmith.errors import InputError, check_choice, check_range
from bertsmith.files.lines import MAX_TOKENS
from bertsmith.kernels.fused_ops import ACTIVATIONS
from bertsmith.notes import option

_HEAD_WIDTH = 64
MAX_POSITIONS = 65_536
_MAX_WEIGHTS = 10**10
_ACTIVATION_NAMES = ("gelu", "gelu_new", "gelu_pytorch_tanh", "relu")
# Layers and width.
PRESETS = {
    "tiny": (2, 128),
    "mini": (4, 256),
    "small": (4, 512),
    "medium": (8, 512),
    "base": (12, 768),
    "large": (24, 1024),
}
_LIMITS = {
    "vocab_size": MAX_TOKENS,
    "hidden_size": 8192,
    "num_hidden_layers": 128,
    "num_attention_heads": 256,
    "intermediate_size": 65_536,
    "max_position_embeddings": MAX_POSITIONS,
    "type_vocab_size": 1024,
}


@dataclass(frozen=True, kw_only=True)
class BertConfig:
    """The field names are those of a Hugging Face `config.json`, and the defaults are BERT-base."""

    vocab_size: int = 30_522
    hidden_size: int = 768
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    intermediate_size: int = 3072
    max_position_embeddings: int = 512
    type_vocab_size: int = 2
    hidden_act: str = "gelu"
    hidden_dropout_prob: float = 0.1
    attention_probs_dropout_prob: float = 0.1
    layer_norm_eps: float = 1e-12
    initializer_range: float = 0.02
    pad_token_id: int | None = 0

    def __post_init__(self) -> None:
        for name, limit in _LIMITS.items():
            check_range(name, getattr(self, name), 1, limit)
        for name in ("hidden_dropout_prob", "attention_probs_dropout_prob", "layer_norm_eps", "initializer_range"):
            value = getattr(self, name)
            if not isinstance(value, int | float) or not 0 <= value < 1:
                raise InputError(f"{name} must be at least 0 and under 1, not {value!r}.")
        check_choice("hidden_act", self.hidden_act, _ACTIVATION_NAMES)
        if self.pad_token_id is not None:
            check_range("pad_token_id", self.pad_token_id, 0, self.vocab_size - 1)
        if self.hidden_size % self.num_attention_heads:
            raise InputError(
                f"A width of {self.hidden_size} does not divide into {self.num_attention_heads} heads. "
                f"Make {option('hidden')} a multiple of {option('heads')}."
            )
        embeddings = self.vocab_size + self.max_position_embeddings + self.type_vocab_size
        layers = self.num_hidden_layers * (4 * self.hidden_size + 2 * self.intermediate_size)
        if (weights := self.hidden_size * (embeddings + layers)) > _MAX_WEIGHTS:
            raise InputError(
                f"These dimensions make {weights:,} weights, and the limit is {_MAX_WEIGHTS:,}. "
                "Make the model narrower, or give it fewer layers."
            )


def preset_config(
    preset: str, layers: int | None = None, hidden: int | None = None, heads: int | None = None
) -> BertConfig:
    """A preset, with any of its dimensions replaced."""
    check_choice(option("preset"), preset, PRESETS)
    hidden = PRESETS[preset][1] if hidden is None else hidden
    check_range(option("hidden"), hidden, 1, _LIMITS["hidden_size"])
    default_heads = max((n for n in range(1, hidden // _HEAD_WIDTH + 1) if hidden % n == 0), default=1)
    return BertConfig(
        hidden_size=hidden,
        num_hidden_layers=PRESETS[preset][0] if layers is None else layers,
        num_attention_heads=default_heads if heads is None else heads,
        intermediate_size=4 * hidden,
    )


class Dropouts(NamedTuple):
    """The dropout rate at each place in the network."""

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


class BlockShape(NamedTuple):
    heads: tuple[int, ...]  # their numbers, which skip those that were pruned
    units: int  # of the feed-forward network


@dataclass(frozen=True, kw_only=True)
class Architecture(BertConfig):
    """Any encoder that `Bert` can run. Every default is BERT's own.

    `max_position_embeddings` is the longest text that it takes, without the rows before `first_position`.
    """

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
    block_shapes: tuple[BlockShape, ...] = field(default=(), repr=False)  # one for each block, if any is pruned
    relative_buckets: int = 0  # for a bias of the attention scores by distance
    norm_first: bool = False
    has_first_norm: bool = True  # the norm before the first block's attention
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
    masked_word_activation: str | None = None  # if not the blocks' activation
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

    def shape_of_block(self, index: int) -> BlockShape:
        if self.block_shapes:
            return self.block_shapes[index]
        return BlockShape(tuple(range(self.num_attention_heads)), self.intermediate_size)


_NO_DROPOUT = Dropouts()


def bert_dropouts(hidden: float, attention: float, classifier: float | None = None) -> Dropouts:
    return Dropouts(
        embeddings=hidden,
        attention_weights=attention,
        attention_output=hidden,
        feed_forward_output=hidden,
        classifier=hidden if classifier is None else classifier,
    )
