"""The shape of a BERT. Field names are those of a Hugging Face `config.json`."""

from dataclasses import dataclass

from bertsmith.disk.limits import MAX_TOKENS
from bertsmith.errors import InputError, check_choice, check_range

HEAD_WIDTH = 64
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
    """The defaults are BERT-base."""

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
                "Make --hidden a multiple of --heads."
            )
        embeddings = self.vocab_size + self.max_position_embeddings + self.type_vocab_size
        layers = self.num_hidden_layers * (4 * self.hidden_size + 2 * self.intermediate_size)
        if (weights := self.hidden_size * (embeddings + layers)) > _MAX_WEIGHTS:
            raise InputError(
                f"These dimensions make {weights:,} weights, and the limit is {_MAX_WEIGHTS:,}. "
                "Make the model narrower, or give it fewer layers."
            )


def shaped(
    preset: str, layers: int | None = None, hidden: int | None = None, heads: int | None = None
) -> BertConfig:
    """A preset, with any of its dimensions replaced."""
    check_choice("--preset", preset, PRESETS)
    hidden = PRESETS[preset][1] if hidden is None else hidden
    check_range("--hidden", hidden, 1, _LIMITS["hidden_size"])
    narrowest_heads = max((n for n in range(1, hidden // HEAD_WIDTH + 1) if hidden % n == 0), default=1)
    return BertConfig(
        hidden_size=hidden,
        num_hidden_layers=PRESETS[preset][0] if layers is None else layers,
        num_attention_heads=narrowest_heads if heads is None else heads,
        intermediate_size=4 * hidden,
    )
