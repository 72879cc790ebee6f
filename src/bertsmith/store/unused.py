"""Refusing a model folder whose answers depend on something that we would leave unused."""

import re
from collections.abc import Collection, Iterable, Sequence

import torch
from torch import Tensor

from bertsmith.disk.model_files import ModelFiles
from bertsmith.errors import InputError
from bertsmith.nn.architecture import Architecture
from bertsmith.notes import counted

_HARMLESS = re.compile(
    r"""
    \.(position_ids|token_type_ids|inv_freq)$                  # constants that some releases saved
    | ^(cls\.(predictions|seq_relationship)|lm_head)\.         # pre-training heads, of any family
    | ^(discriminator_predictions|fit_denses?)\.               # those of ELECTRA and TinyBERT
    | ^electra\.embeddings_project\.                           # of no use where embeddings are as wide as blocks
    | ^(loss\w*|criterion)\.|^(class_weights?|pos_weight)$     # a loss's weights
    """,
    re.VERBOSE,
)
MERGE_ADAPTER = "Merge it into the weights, with merge_and_unload() of peft, and save the result in a new folder."


def refuse_adapter(files: ModelFiles) -> None:
    if any((folder / "adapter_config.json").is_file() for folder in (files.folder, files.folder / files.subfolder)):
        raise InputError(
            f"{files.name} has an adapter, such as LoRA, in adapter_config.json, and bertsmith applies none. "
            f"{MERGE_ADAPTER} If it is merged already, remove that file."
        )


def unused_tensors(stored: Iterable[str], used: Collection[str]) -> list[str]:
    """The names of those that may change an answer."""
    return sorted(name for name in stored if name not in used and not _HARMLESS.search(name))


def listed(names: Sequence[str]) -> str:
    return f"{counted(len(names), 'tensor')}, such as {names[0][:100]}"


def check_vocabulary_size(name: str, tokens: int, table: Tensor, config: Architecture, is_json: bool) -> None:
    """Refuses a vocabulary that lacks tokens whose embeddings were trained.

    `is_json` says that it comes from a file that would not parse if it had been cut short.
    """
    rows, width = table.shape
    # Tables are padded to a multiple of a power of two, or by a few rows.
    multiple = min(rows & -rows, max(128, rows // 25))
    if rows - tokens < max(multiple, 16, rows // 400):
        return
    # The rows of tokens that never occurred stay close together.
    untrained = 0.7 * _distances(table[:tokens]).median().item()
    if is_json:
        untrained = max(untrained, 1.5 * config.initializer_range * width**0.5)
    if _distances(table[tokens:]).max() > untrained:
        raise InputError(
            f"{name} has {rows:,} embedding rows and only {tokens:,} tokens in its vocabulary, which is cut short "
            "or is another model's. Restore the vocabulary that it was trained with."
        )


@torch.no_grad()
def _distances(rows: Tensor) -> Tensor:
    """Of each row from their mean."""
    return (rows - rows.mean(0)).norm(dim=1)
