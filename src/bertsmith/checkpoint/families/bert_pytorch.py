"""The network of the package BERT-pytorch, as `bertsmith convert` stores it. `transformers` has no class for it.

It normalises before each sublayer and nowhere else, and its norm divides by the unbiased standard deviation.
"""

from dataclasses import replace

from bertsmith.checkpoint.families.bert import BERT, bert_fields
from bertsmith.checkpoint.families.family import Config
from bertsmith.nn.config import Architecture


def _read_config(config: Config) -> Architecture:
    found = bert_fields(config, hidden_act="gelu_new", layer_norm_eps=1e-6)
    return Architecture(**found, norm_first=True, has_embedding_norm=False, unbiased_norm=True)


BERT_PYTORCH = replace(BERT, model_type="bert-pytorch", class_prefix="BertPytorch", read_config=_read_config)
