"""The network's size: its parameters, the memory that it takes, and so how many tokens go in a batch."""

from typing import Any

import torch

from bertsmith.errors import InputError
from bertsmith.nn.bert import PretrainingBert
from bertsmith.nn.config import Architecture, BertConfig
from bertsmith.notes import option
from bertsmith.runtime import native
from bertsmith.runtime.hardware import Hardware

# A weight, its gradient and Adam's two moments, in fp32.
_BYTES_PER_PARAMETER = 16
# A masked token's logits and their gradient are each there twice, in fp32.
_BYTES_PER_LOGIT = 16
_CPU_MICRO_BATCH_TOKENS = 4096
_GPU_MICRO_BATCH_TOKENS = 65_536
_TRAINING_MEMORY_FRACTION = 0.6
# A larger batch would keep no GPU busier, and its results would come later.
_GPU_INFERENCE_TOKENS = 32_768
# The rest is for the weights, and for a run's own tensors while it validates.
_INFERENCE_MEMORY_FRACTION = 0.15
# What 2,560 tokens of BERT-Base take in fp32, without their attention scores.
_FINETUNING_ACTIVATION_BYTES = 2160 * 2**20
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
    """The dimensions and parameter counts that `bertsmith info` shows."""
    with torch.device("meta"):
        network = PretrainingBert(config)
    sizes: dict[str, int] = {}
    for name, parameter in network.named_parameters():
        if name.startswith("bert.pooler") and not network.config.has_own_pooler:
            continue
        part = next(part for part, patterns in _PARTS.items() if any(pattern in name for pattern in patterns))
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


def parameter_bytes(config: BertConfig) -> int:
    """The memory of the weights, their gradients and the optimizer."""
    shape = describe_shape(config)
    return _BYTES_PER_PARAMETER * (shape["parameters"] + sum(shape["head_parameters"].values()))


def _attention_scores(config: BertConfig, length: int) -> int:
    """How many scores a token has, over all layers, in a text of this length."""
    return config.num_hidden_layers * config.num_attention_heads * length


def activation_bytes(config: BertConfig, length: int, dtype: torch.dtype) -> int:
    """An upper bound on what the encoder keeps of a token for the backward pass."""
    is_gated = isinstance(config, Architecture) and config.gated
    feed_forward = (4 if is_gated else 2) * config.intermediate_size
    # This leaves room for a residual stream in fp32, which a pre-norm model has.
    vectors = config.num_hidden_layers * (16 * config.hidden_size + feed_forward)
    # The scores are kept after the softmax and after dropout, with the dropout's mask.
    return (vectors + 3 * _attention_scores(config, length)) * dtype.itemsize


def min_training_bytes(config: BertConfig, length: int, hardware: Hardware) -> int:
    """A lower bound on the memory for training on one text of this length."""
    values = config.num_hidden_layers * (4 * config.hidden_size + config.intermediate_size)
    # A GPU's attention need not keep the scores, and our CPU kernel does not.
    if hardware.device.type == "cpu" and hardware.kernels == native.PLAIN:
        values += _attention_scores(config, length)
    return parameter_bytes(config) + length * values * hardware.dtype.itemsize


def check_memory(config: BertConfig, length: int, hardware: Hardware) -> None:
    needed = min_training_bytes(config, length, hardware)
    if needed > hardware.memory:
        smaller = ", ".join(map(option, ("preset", "hidden", "layers")))
        raise InputError(
            f"Training this model takes over {needed / 2**30:,.1f} GB, and the {hardware.device.type} has "
            f"{hardware.memory / 2**30:.1f}. Choose a smaller {smaller} or {option('max_length')}."
        )


def pretraining_micro_batch_tokens(config: BertConfig, mask_rate: float, length: int, hardware: Hardware) -> int:
    """Depends on the total memory and not the free memory, so that runs are reproducible."""
    limit = _GPU_MICRO_BATCH_TOKENS if hardware.device.type == "cuda" else _CPU_MICRO_BATCH_TOKENS
    logit_bytes = mask_rate * config.vocab_size * _BYTES_PER_LOGIT
    token_bytes = activation_bytes(config, length, hardware.dtype) + logit_bytes
    return min(max(_tokens_that_fit(config, token_bytes, hardware), length), limit)


def _tokens_that_fit(config: BertConfig, token_bytes: float, hardware: Hardware) -> int:
    return int(_TRAINING_MEMORY_FRACTION * (hardware.memory - parameter_bytes(config)) / token_bytes)


def finetuning_micro_batch_tokens(config: BertConfig, length: int, hardware: Hardware) -> int:
    """As many as fit on a GPU. A CPU gains nothing from large batches, so there memory is only an upper limit."""
    if hardware.device.type == "cuda":
        fitting = _tokens_that_fit(config, activation_bytes(config, length, hardware.dtype), hardware)
        return min(max(fitting, length), _GPU_MICRO_BATCH_TOKENS)
    token_bytes = activation_bytes(config, 0, hardware.dtype)
    fitting = min(
        round(_FINETUNING_ACTIVATION_BYTES / token_bytes), _tokens_that_fit(config, token_bytes, hardware)
    )
    return min(max(fitting, 512), 8192)


def inference_batch_tokens(config: BertConfig, length: int, hardware: Hardware) -> int:
    """For a GPU. Only one block's tensors are alive at a time."""
    values = 8 * config.hidden_size + 3 * config.intermediate_size + config.num_attention_heads * min(length, 512)
    fitting = int(_INFERENCE_MEMORY_FRACTION * hardware.memory / (values * hardware.dtype.itemsize))
    return min(max(fitting, 2 * length), _GPU_INFERENCE_TOKENS)
