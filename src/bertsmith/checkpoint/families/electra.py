"""ELECTRA (Clark et al., 2020): BERT's blocks, on embeddings that may be narrower than they are.

Only its generators have a masked-word head. A discriminator's own head is left out.
"""

from bertsmith.checkpoint.families.bert import bert_fields, encoder_names, require_value
from bertsmith.checkpoint.families.family import CHOICE, SEQUENCE, Config, Family, shape_entries
from bertsmith.checkpoint.families.roberta import CLASSIFICATION_HEAD
from bertsmith.nn.config import Architecture

# The settings of its class for multiple choice.
_SUMMARY = {"summary_type": "first", "summary_use_proj": True, "summary_activation": "gelu"}
_OWN_NAMES = {
    "bert.embeddings.widen": "electra.embeddings_project",
    "masked_word.dense": "generator_predictions.dense",
    "masked_word.norm": "generator_predictions.LayerNorm",
    "masked_word.bias": "generator_lm_head.bias",
}


def _read_config(config: Config) -> Architecture:
    if CHOICE in str(config.get("architectures")):
        for key, value in _SUMMARY.items():
            require_value(config, key, value)
    found = bert_fields(config)
    dropouts = found.pop("own_dropouts")
    return Architecture(
        **found,
        embedding_size=config.get("embedding_size", 128),
        has_own_pooler=False,
        pooler_activation="gelu",
        masked_word_activation="gelu",
        has_next_sentence=False,
        own_dropouts=dropouts._replace(before_pooler=dropouts.classifier),
    )


def _write_config(config: Architecture) -> Config:
    return {
        **shape_entries(config),
        **_SUMMARY,
    }


ELECTRA = Family(
    model_type="electra",
    class_prefix="Electra",
    read_config=_read_config,
    write_config=_write_config,
    names=encoder_names("electra") | _OWN_NAMES,
    names_by_class={SEQUENCE: CLASSIFICATION_HEAD, CHOICE: {"bert.pooler": "sequence_summary.summary"}},
    decoder="generator_lm_head",
    classes_with_pooler=(SEQUENCE, CHOICE),
)
