"""What each reader gives to `convert`, and the checks that they share."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from bertsmith.checkpoint.families.family import Family
from bertsmith.errors import InputError
from bertsmith.nn.bert import PretrainingBert
from bertsmith.nn.config import Architecture
from bertsmith.notes import counted, warn
from bertsmith.runtime.hardware import CPU
from bertsmith.text.vocabulary import Vocabulary


@dataclass(frozen=True)
class Original:
    config: Architecture
    vocabulary: Vocabulary
    tensors: dict[str, Tensor]  # by our names
    skipped: int  # tensors of the checkpoint that were left out
    heads: frozenset[str] = frozenset()
    sinusoidal: bool = False


def architecture_of(family: Family, config: Mapping[str, Any], name: str) -> Architecture:
    try:
        return replace(family.read_config(config), family=family.model_type, stored_config=config)
    except InputError as error:
        raise InputError(f"The config of {name}: {error}") from None


def expected_shapes(config: Architecture, name: str) -> dict[str, tuple[int, ...]]:
    """By our names. Nothing is read that has another shape, so this also bounds the memory."""
    with torch.device("meta"):
        parameters = dict(PretrainingBert(config).named_parameters())
    size = sum(parameter.nbytes for parameter in parameters.values())
    if CPU.memory and 2 * size > CPU.memory:
        raise InputError(
            f"Converting {name} takes {2 * size / 2**30:,.1f} GB of memory, and this machine has "
            f"{CPU.memory / 2**30:.1f}. Convert it on a larger one."
        )
    return {ours: tuple(parameter.shape) for ours, parameter in parameters.items()}


def check_shape(name: str, tensor_name: str, shape: tuple[int, ...] | None, expected: tuple[int, ...]) -> None:
    if shape is None:
        raise InputError(f"{name} lacks the tensor {tensor_name}, so it is another network than its tool's BERT.")
    if shape != expected:
        raise InputError(
            f"{name}: {tensor_name} has the shape {list(shape)}, and the model's settings call for "
            f"{list(expected)}. Use the settings that it was trained with."
        )


def warn_of_other_head(name: str, tensor_names: list[str]) -> None:
    if tensor_names:
        warn(
            f"Left out {counted(len(tensor_names), 'tensor')} of a head that {name} has on top of BERT, such as "
            f"{tensor_names[0][:80]!r}. Train a new head with `bertsmith finetune`."
        )
