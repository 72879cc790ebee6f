"""ERNIE (Sun et al., 2019): BERT, and from version 2 a further embedding for the task."""

from dataclasses import replace

from bertsmith.checkpoint.families.bert import BERT, PRETRAINING_HEADS, bert_fields, encoder_names
from bertsmith.checkpoint.families.family import Config
from bertsmith.nn.config import Architecture

_OWN_NAMES = {"bert.embeddings.task_types": "ernie.embeddings.task_type_embeddings.weight"}


def _read_config(config: Config) -> Architecture:
    task_types = config.get("task_type_vocab_size", 3) if config.get("use_task_id") else 0
    return Architecture(**bert_fields(config), task_types=task_types)


ERNIE = replace(
    BERT,
    model_type="ernie",
    class_prefix="Ernie",
    read_config=_read_config,
    names=encoder_names("ernie") | _OWN_NAMES | PRETRAINING_HEADS,
)
