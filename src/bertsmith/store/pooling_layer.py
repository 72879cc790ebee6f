"""Storing a head that reads a sentence vector as a standard classifier, which reads [CLS] through its pooler.

The stored model has one more block, which puts the sentence vector in the place of [CLS]:

- Its queries and keys are zero, so it attends evenly to every token, and that is their mean.
- The mean is half a million times as large as the residual that it is added to, so the residual is lost.
- Its norms centre the sum and scale it to length 1. Its feed-forward network adds nothing.

The pooler then works where its activation is a straight line. Every gain is a power of two, so reading undoes it
exactly, and the large one is split between two places so that nothing overflows in fp16.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from bertsmith.nn.architecture import Architecture
from bertsmith.store.families.family import Naming

_SHRINKING = 1024  # of the encoder's output, which the added block's values undo
_GAIN = 512  # of their mean
# For each activation, the gain and the shift that take a unit vector to its straight part.
_STRAIGHT_PART = {"tanh": (1 / 256, 0), "relu": (8, 16), "gelu": (8, 16)}


def storable_pooling(config: Architecture, wanted: str) -> str:
    """The nearest to "mean" or "cls" that this family's classifier can be made to do. "" if it can do neither."""
    if config.norm_first or config.unbiased_norm or config.pooler_activation not in _STRAIGHT_PART:
        return ""
    # MPNet adds a bias by distance to the scores of every block, so none attends evenly.
    return "cls" if config.relative_buckets else wanted


def with_pooling_layer(tensors: Mapping[str, Tensor], config: Architecture, pooling: str) -> dict[str, Tensor]:
    """Both take and give tensors by our names."""
    stored = {name: tensor.cpu() for name, tensor in tensors.items()}
    last, added = _blocks(config.num_hidden_layers)
    for name in tensors:
        if name.startswith(last):
            stored[added + name.removeprefix(last)] = torch.zeros_like(stored[name])
    identity = torch.eye(config.hidden_size)
    stored[f"{added}attention_norm.weight"] += 1
    stored[f"{added}output_norm.weight"] += config.hidden_size**-0.5
    if pooling == "mean":
        for kind in ("weight", "bias"):
            stored[f"{last}output_norm.{kind}"] = stored[f"{last}output_norm.{kind}"] / _SHRINKING
        stored[f"{added}value.weight"] = identity * _SHRINKING
        stored[f"{added}attention_output.weight"] = identity * _GAIN

    gain, shift = _STRAIGHT_PART[config.pooler_activation]
    stored["bert.pooler.weight"] = identity * gain
    stored["bert.pooler.bias"] = torch.full((config.hidden_size,), float(shift))
    stored["head.weight"] = stored["head.weight"] / gain
    stored["head.bias"] = stored["head.bias"] - shift * stored["head.weight"].sum(1)
    return stored


def remove_pooling_layer(weights: dict[str, Tensor], naming: Naming, stored: Architecture, pooling: str) -> bool:
    """Undoes `with_pooling_layer`, in weights that have their stored names.

    False, with nothing changed, if another library has trained the block since. It is then a block like any other.
    """
    last, added = _blocks(stored.num_hidden_layers - 1)
    name = naming.stored_name
    gain, shift = _STRAIGHT_PART.get(stored.pooler_activation, (0, 0))
    pooler = weights.get(name("bert.pooler.weight"))
    if pooler is None or not torch.equal(pooler.float(), torch.eye(stored.hidden_size) * gain):
        return False
    needed = (f"{last}output_norm.weight", f"{last}output_norm.bias", f"{added}contract.weight")
    if any(name(ours) not in weights for ours in (*needed, "head.weight", "head.bias")):
        return False

    if pooling == "mean":
        for kind in ("weight", "bias"):
            weights[name(f"{last}output_norm.{kind}")] = weights[name(f"{last}output_norm.{kind}")] * _SHRINKING
    head_weight = weights[name("head.weight")].float()
    weights[name("head.bias")] = weights[name("head.bias")] + shift * head_weight.sum(-1)
    weights[name("head.weight")] = head_weight * gain
    # The rest of the block is never asked for.
    for ours in (f"{added}contract.weight", "bert.pooler.weight"):
        del weights[name(ours)]
    return True


def _blocks(layers: int) -> tuple[str, str]:
    """How the names start in the encoder's last block, and in the added one."""
    return f"bert.blocks.{layers - 1}.", f"bert.blocks.{layers}."
