"""ModernBERT (Warner et al., 2024): rotary positions, norms first, a gate, and local windows in most blocks."""

from bertsmith.checkpoint.families.bert import bert_fields, require_value
from bertsmith.checkpoint.families.family import (
    CHOICE,
    QUESTIONS,
    SEQUENCE,
    TOKENS,
    Config,
    Family,
    Slice,
    shape_entries,
)
from bertsmith.errors import InputError, check_choice, check_range
from bertsmith.nn.config import Architecture, BlockKind, Dropouts

_GLOBAL, _LOCAL = "full_attention", "sliding_attention"
_LAYER = "model.layers.N"


def _read_config(config: Config) -> Architecture:
    pooling = config.get("classifier_pooling", "cls")
    check_choice("classifier_pooling", pooling, ("cls", "mean"))
    head_activation = config.get("classifier_activation", "gelu")
    config = {**config, "position_embedding_type": None}  # mmBERT sets it, and `transformers` never reads it
    found = bert_fields(config, max_position_embeddings=8192, pad_token_id=50283)
    found |= {
        "hidden_act": config.get("hidden_activation", "gelu"),
        "layer_norm_eps": config.get("norm_eps", 1e-5),
        "own_dropouts": Dropouts(
            embeddings=config.get("embedding_dropout", 0),
            attention_weights=config.get("attention_dropout", 0),
            attention_output=config.get("attention_dropout", 0),
            after_activation=config.get("mlp_dropout", 0),
            classifier=config.get("classifier_dropout") or 0,
        ),
    }
    return Architecture(
        **found,
        has_positions=False,
        has_segments=False,
        block_kinds=_block_kinds(config),
        norm_first=True,
        has_first_norm=False,
        has_final_norm=True,
        gated=True,
        attention_bias=config.get("attention_bias", False),
        feed_forward_bias=config.get("mlp_bias", False),
        norm_bias=config.get("norm_bias", False),
        has_own_pooler=False,
        pooler_activation=head_activation,
        has_pooler_norm=True,
        pools_mean=pooling == "mean",
        pooler_reads_tokens=True,
        head_bias=config.get("classifier_bias", False),
        masked_word_activation=head_activation,
        has_next_sentence=False,
    )


def _block_kinds(config: Config) -> tuple[BlockKind, ...]:
    """Returns each block's attention window and rotary base, from the keys of `transformers` 4 or 5."""
    if config.get("rope_scaling"):
        raise InputError("it has rope_scaling, which bertsmith does not run.")
    global_base = config.get("global_rope_theta", 160_000.0)
    bases = {_GLOBAL: global_base, _LOCAL: config.get("local_rope_theta", 10_000.0) or global_base}
    for layer_type, rope in (config.get("rope_parameters") or {}).items():
        require_value(rope, "rope_type", "default")
        bases[layer_type] = rope.get("rope_theta", bases[layer_type])
    kinds = {
        _GLOBAL: BlockKind(None, bases[_GLOBAL]),
        _LOCAL: BlockKind(config.get("local_attention", 128) // 2, bases[_LOCAL]),
    }

    layers = config["num_hidden_layers"]
    check_range("num_hidden_layers", layers, 1, 128)
    period = config.get("global_attn_every_n_layers", 3)
    layer_types = config.get("layer_types") or [_LOCAL if index % period else _GLOBAL for index in range(layers)]
    return tuple(kinds[layer_types[index]] for index in range(layers))


def _write_config(config: Architecture) -> Config:
    kinds = map(config.kind_of_block, range(config.num_hidden_layers))
    return {
        **shape_entries(config),
        "layer_types": [_GLOBAL if kind.window is None else _LOCAL for kind in kinds],
        "decoder_bias": True,
    }


MODERNBERT = Family(
    model_type="modernbert",
    class_prefix="ModernBert",
    read_config=_read_config,
    write_config=_write_config,
    names={
        "bert.embeddings.tokens": "model.embeddings.tok_embeddings.weight",
        "bert.embeddings.norm": "model.embeddings.norm",
        "bert.blocks.N.query": Slice(f"{_LAYER}.attn.Wqkv", 0, 3),
        "bert.blocks.N.key": Slice(f"{_LAYER}.attn.Wqkv", 1, 3),
        "bert.blocks.N.value": Slice(f"{_LAYER}.attn.Wqkv", 2, 3),
        "bert.blocks.N.attention_output": f"{_LAYER}.attn.Wo",
        "bert.blocks.N.attention_norm": f"{_LAYER}.attn_norm",
        "bert.blocks.N.expand": Slice(f"{_LAYER}.mlp.Wi", 0, 2),
        "bert.blocks.N.gate": Slice(f"{_LAYER}.mlp.Wi", 1, 2),
        "bert.blocks.N.contract": f"{_LAYER}.mlp.Wo",
        "bert.blocks.N.output_norm": f"{_LAYER}.mlp_norm",
        "bert.final_norm": "model.final_norm",
        # Every head starts with the same two layers, so a classifier continues from the masked-word head's.
        "bert.pooler": "head.dense",
        "bert.pooler_norm": "head.norm",
        "masked_word.dense": "head.dense",
        "masked_word.norm": "head.norm",
        "masked_word.bias": "decoder.bias",
    },
    names_by_class={QUESTIONS: {"head": "classifier"}},
    decoder="decoder",
    classes_with_pooler=(SEQUENCE, CHOICE, TOKENS, QUESTIONS),
)
