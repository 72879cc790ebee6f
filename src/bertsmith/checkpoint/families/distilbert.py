"""DistilBERT (Sanh et al., 2019): BERT with no segments and no pooler, and its own name for everything."""

from bertsmith.checkpoint.families.bert import require_keys
from bertsmith.checkpoint.families.family import CHOICE, SEQUENCE, Config, Family
from bertsmith.nn.config import Architecture, Dropouts

_LAYER = "distilbert.transformer.layer.N"


def _read_config(config: Config) -> Architecture:
    require_keys(config, "vocab_size", "dim", "n_layers", "n_heads", "hidden_dim")
    dropout = config.get("dropout", 0.1)
    return Architecture(
        vocab_size=config["vocab_size"],
        hidden_size=config["dim"],
        num_hidden_layers=config["n_layers"],
        num_attention_heads=config["n_heads"],
        intermediate_size=config["hidden_dim"],
        max_position_embeddings=config.get("max_position_embeddings", 512),
        hidden_act=config.get("activation", "gelu"),
        initializer_range=config.get("initializer_range", 0.02),
        pad_token_id=config.get("pad_token_id", 0),
        has_segments=False,
        has_own_pooler=False,
        pooler_activation="relu",
        has_next_sentence=False,
        own_dropouts=Dropouts(
            embeddings=dropout,
            attention_weights=config.get("attention_dropout", 0.1),
            feed_forward_output=dropout,
            classifier=config.get("seq_classif_dropout", 0.2),
        ),
    )


DISTILBERT = Family(
    model_type="distilbert",
    class_prefix="DistilBert",
    read_config=_read_config,
    write_config=lambda config: {
        "vocab_size": config.vocab_size,
        "n_layers": config.num_hidden_layers,
        "hidden_dim": config.intermediate_size,
    },
    names={
        "bert.embeddings.tokens": "distilbert.embeddings.word_embeddings.weight",
        "bert.embeddings.positions": "distilbert.embeddings.position_embeddings.weight",
        "bert.embeddings.norm": "distilbert.embeddings.LayerNorm",
        "bert.blocks.N.query": f"{_LAYER}.attention.q_lin",
        "bert.blocks.N.key": f"{_LAYER}.attention.k_lin",
        "bert.blocks.N.value": f"{_LAYER}.attention.v_lin",
        "bert.blocks.N.attention_output": f"{_LAYER}.attention.out_lin",
        "bert.blocks.N.attention_norm": f"{_LAYER}.sa_layer_norm",
        "bert.blocks.N.expand": f"{_LAYER}.ffn.lin1",
        "bert.blocks.N.contract": f"{_LAYER}.ffn.lin2",
        "bert.blocks.N.output_norm": f"{_LAYER}.output_layer_norm",
        "bert.pooler": "pre_classifier",
        "masked_word.dense": "vocab_transform",
        "masked_word.norm": "vocab_layer_norm",
        "masked_word.bias": "vocab_projector.bias",
    },
    decoder="vocab_projector",
    classes_with_pooler=(SEQUENCE, CHOICE),
)
