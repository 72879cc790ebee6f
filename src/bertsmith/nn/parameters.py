"""A model's shape, and where its parameters are."""

from typing import Any

import torch

from bertsmith.nn.bert import PretrainingBert
from bertsmith.nn.config import BertConfig

# A parameter belongs to the first part that its name matches.
_PARTS = {
    "masked_word_head": ("masked_word.",),
    "next_sentence_head": ("next_sentence.",),
    "layer_norms": ("norm.",),
    "token_embeddings": (".tokens", ".widen."),
    "position_embeddings": (".positions", ".relative_positions"),
    "segment_embeddings": (".segments", ".task_types"),
    "attention": (".query.", ".key.", ".value.", ".attention_output."),
    "feed_forward": (".expand.", ".gate.", ".contract."),
    "pooler": (".pooler.",),
}


def describe_shape(config: BertConfig) -> dict[str, Any]:
    with torch.device("meta"):
        network = PretrainingBert(config)
    sizes: dict[str, int] = {}
    for name, parameter in network.named_parameters():
        if name.startswith("bert.pooler") and not network.config.has_own_pooler:
            continue
        part = next(part for part, marks in _PARTS.items() if any(mark in name for mark in marks))
        sizes[part] = sizes.get(part, 0) + parameter.numel()
    heads = {part: sizes.pop(part, 0) for part in ("masked_word_head", "next_sentence_head")}
    return {
        "architecture": network.config.family,
        "parameters": sum(sizes.values()),
        "layers": config.num_hidden_layers,
        "hidden": config.hidden_size,
        "heads": config.num_attention_heads,
        "vocab_size": config.vocab_size,
        "task": None,
        "max_length": config.max_position_embeddings,
        "parameters_by_part": sizes,
        "head_parameters": heads,
        "rule_of_thumb": config.vocab_size * config.hidden_size
        + 12 * config.num_hidden_layers * config.hidden_size**2,
    }
