"""BERT (Devlin et al., 2019). The other families are defined by how they differ from it."""

from dataclasses import fields
from typing import Any

from bertsmith.checkpoint.families.family import CHOICE, ENCODER, PRETRAINING, SEQUENCE, Config, Family
from bertsmith.errors import InputError
from bertsmith.nn.config import Architecture, BertConfig, bert_dropouts

_BERT_KEYS = [entry.name for entry in fields(BertConfig)]


def require_keys(config: Config, *keys: str) -> None:
    if missing := [key for key in keys if key not in config]:
        raise InputError(f"it lacks {', '.join(missing)}. Restore it, or download it again.")


def require_value(config: Config, key: str, value: object) -> None:
    """Refuses any other value of a setting that we implement in one way only."""
    if config.get(key) not in (None, value):
        raise InputError(f"{key} is {config[key]!r}, and bertsmith runs only {value!r}.")


def bert_fields(config: Config, **defaults: Any) -> dict[str, Any]:
    """Returns the fields of an `Architecture`, from a config that has BERT's keys."""
    require_keys(
        config, "vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size"
    )
    require_value(config, "position_embedding_type", "absolute")
    found = defaults | {key: config[key] for key in _BERT_KEYS if key in config}
    found["own_dropouts"] = bert_dropouts(
        hidden=found.get("hidden_dropout_prob", BertConfig.hidden_dropout_prob),
        attention=found.get("attention_probs_dropout_prob", BertConfig.attention_probs_dropout_prob),
        classifier=config.get("classifier_dropout"),
    )
    return found


def encoder_names(prefix: str) -> dict[str, str]:
    layer = f"{prefix}.encoder.layer.N"
    return {
        "bert.embeddings.tokens": f"{prefix}.embeddings.word_embeddings.weight",
        "bert.embeddings.positions": f"{prefix}.embeddings.position_embeddings.weight",
        "bert.embeddings.segments": f"{prefix}.embeddings.token_type_embeddings.weight",
        "bert.embeddings.norm": f"{prefix}.embeddings.LayerNorm",
        "bert.blocks.N.query": f"{layer}.attention.self.query",
        "bert.blocks.N.key": f"{layer}.attention.self.key",
        "bert.blocks.N.value": f"{layer}.attention.self.value",
        "bert.blocks.N.attention_output": f"{layer}.attention.output.dense",
        "bert.blocks.N.attention_norm": f"{layer}.attention.output.LayerNorm",
        "bert.blocks.N.expand": f"{layer}.intermediate.dense",
        "bert.blocks.N.contract": f"{layer}.output.dense",
        "bert.blocks.N.output_norm": f"{layer}.output.LayerNorm",
        "bert.pooler": f"{prefix}.pooler.dense",
    }


PRETRAINING_HEADS = {
    "masked_word.dense": "cls.predictions.transform.dense",
    "masked_word.norm": "cls.predictions.transform.LayerNorm",
    "masked_word.bias": "cls.predictions.bias",
    "next_sentence": "cls.seq_relationship",
}

BERT = Family(
    model_type="bert",
    class_prefix="Bert",
    read_config=lambda config: Architecture(**bert_fields(config)),
    write_config=lambda config: {key: getattr(config, key) for key in _BERT_KEYS},
    names=encoder_names("bert") | PRETRAINING_HEADS,
    decoder="cls.predictions.decoder",
    classes_with_pooler=(ENCODER, PRETRAINING, SEQUENCE, CHOICE),
    pretraining_class=PRETRAINING,
)
