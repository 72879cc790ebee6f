"""RoBERTa (Liu et al., 2019), and XLM-RoBERTa and CamemBERT, which differ from it only in their vocabularies."""

from dataclasses import replace
from typing import Any

from bertsmith.checkpoint.families.bert import bert_fields, encoder_names
from bertsmith.checkpoint.families.family import CHOICE, ENCODER, SEQUENCE, Config, Family
from bertsmith.nn.config import Architecture

LM_HEAD = {
    "masked_word.dense": "lm_head.dense",
    "masked_word.norm": "lm_head.layer_norm",
    "masked_word.bias": "lm_head.bias",
}
# Its classifier leaves the pooler out, and has a layer of the same shape in its place.
CLASSIFICATION_HEAD = {"bert.pooler": "classifier.dense", "head": "classifier.out_proj"}


def roberta_fields(config: Config, first_position: int) -> dict[str, Any]:
    found = bert_fields(config, pad_token_id=1, max_position_embeddings=512)
    dropouts = found["own_dropouts"]
    return found | {
        "first_position": first_position,
        "max_position_embeddings": found["max_position_embeddings"] - first_position,
        "masked_word_activation": "gelu",
        "has_next_sentence": False,
        "own_dropouts": dropouts._replace(before_pooler=dropouts.classifier),
    }


def _read_config(config: Config) -> Architecture:
    return Architecture(**roberta_fields(config, first_position=config.get("pad_token_id", 1) + 1))


ROBERTA = Family(
    model_type="roberta",
    class_prefix="Roberta",
    read_config=_read_config,
    names=encoder_names("roberta") | LM_HEAD,
    names_by_class={SEQUENCE: CLASSIFICATION_HEAD},
    decoder="lm_head.decoder",
    classes_with_pooler=(ENCODER, SEQUENCE, CHOICE),
)
XLM_ROBERTA = replace(ROBERTA, model_type="xlm-roberta", class_prefix="XLMRoberta")
CAMEMBERT = replace(ROBERTA, model_type="camembert", class_prefix="Camembert")
