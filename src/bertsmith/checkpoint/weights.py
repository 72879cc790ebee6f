"""Reading and writing weight files, and loading their tensors into a network with nothing missing or left over."""

import math
import pickle
import re
from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from bertsmith.checkpoint.families import FAMILIES
from bertsmith.checkpoint.families.family import ENCODER, Naming
from bertsmith.errors import InputError
from bertsmith.files.atomic import replacing
from bertsmith.files.model_files import ModelFiles, refuse_foreign_checkpoint
from bertsmith.files.paths import WEIGHT_FILES, WEIGHTS_FILE
from bertsmith.nn.bert import MaskedWordHead, PretrainingBert
from bertsmith.nn.config import Architecture
from bertsmith.nn.layers import dense, layer_norm
from bertsmith.notes import counted, option, warn
from bertsmith.runtime.hardware import CPU

# The stored names of the layer mix on a frozen encoder, which no other library has.
FROZEN_HEAD = {f"mix.{part}": f"frozen_head.{part}" for part in ("layers", "expand", "contract")}
MERGE_ADAPTER = "Merge it into the weights, with merge_and_unload() of peft, and save the result in a new folder."
_CHECKPOINT_NAMING = Naming({**FAMILIES["bert"].names, **FROZEN_HEAD, "head": "classifier"})
_OPTIONAL_MODULES = ("bert.pooler", "bert.pooler_norm", "masked_word", "next_sentence")
_HARMLESS_TENSOR = re.compile(
    r"""
    \.(position_ids|token_type_ids|inv_freq)$                  # constants that some releases saved
    | ^(cls\.(predictions|seq_relationship)|lm_head)\.         # pre-training heads, of any family
    | ^(discriminator_predictions|fit_denses?)\.               # those of ELECTRA and TinyBERT
    | ^electra\.embeddings_project\.                           # of no use where embeddings are as wide as blocks
    | ^(loss\w*|criterion)\.|^(class_weights?|pos_weight)$     # a loss's weights
    """,
    re.VERBOSE,
)


def standard_name(ours: str) -> str:
    """Returns a tensor's name in a training checkpoint, which is BERT's name for it in every family."""
    return _CHECKPOINT_NAMING.stored_name(ours)


def weight_files(files: ModelFiles) -> list[Path]:
    """Returns the one weight file, or all the shards."""
    for filename in WEIGHT_FILES:
        path = files.find(filename)
        if path and not filename.endswith(".index.json"):
            return [path]
        if path and isinstance(shards := files.settings(filename).get("weight_map"), dict):
            return [_find_shard(files, shard) for shard in sorted(set(map(str, shards.values())))]
    refuse_foreign_checkpoint(files.folder)
    raise InputError(f"{files.name} has no weights: neither {WEIGHTS_FILE} nor pytorch_model.bin.")


def _find_shard(files: ModelFiles, name: str) -> Path:
    if path := files.find(name):
        return path
    raise InputError(f"{files.name} lacks {name}, a part of its weights. Restore it, or download the model again.")


def read_weights(files: ModelFiles) -> dict[str, Tensor]:
    weights: dict[str, Tensor] = {}
    for path in weight_files(files):
        try:
            # With `weights_only`, a pickle can hold tensors and cannot run code.
            stored = (
                load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
            )
            weights |= {str(name): tensor for name, tensor in stored.items() if isinstance(tensor, Tensor)}
        except (SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError, AttributeError, OSError):
            refuse_foreign_checkpoint(path)
            raise InputError(
                f"{path} is damaged, or holds more than tensors. Restore it, or download the model again."
            ) from None
    return weights


def write_weights(folder: Path, tensors: dict[str, Tensor]) -> None:
    write_tensors(folder / WEIGHTS_FILE, {name: tensor.cpu() for name, tensor in tensors.items()}, {"format": "pt"})


def write_tensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
    if broken := next((name for name, tensor in tensors.items() if not is_finite(tensor)), None):
        raise InputError(
            f"Training diverged: {broken} is not finite, so nothing was saved. Try a lower {option('lr')}."
        )
    try:
        with replacing(path) as partial:
            save_file(tensors, partial, metadata)
    except SafetensorError as error:
        raise OSError(0, str(error)) from None


def is_finite(tensor: Tensor) -> bool:
    # One pass and no temporary: a NaN or an infinity shows in the extremes.
    return not tensor.numel() or all(math.isfinite(extreme.item()) for extreme in tensor.aminmax())


def check_memory(name: str, size: int) -> None:
    # Linux would grant the memory, and then kill the process without a message.
    if size > CPU.memory:
        raise InputError(
            f"The weights of {name} need {size / 2**30:,.1f} GB of memory, and this machine has "
            f"{CPU.memory / 2**30:.1f}. Use a smaller model, or a machine with more memory."
        )


def empty_network(config: Architecture, name: str) -> PretrainingBert:
    """Returns a network on the meta device, for `load_network` to fill."""
    with torch.device("meta"):
        network = PretrainingBert(config)
    check_memory(name, sum(tensor.nbytes for tensor in network.parameters()))
    return network


def load_network(network: PretrainingBert, weights: dict[str, Tensor], naming: Naming, name: str) -> set[str]:
    """Returns the optional modules that the weights lack. They are initialized randomly."""
    missing = load_tensors(network, weights, naming, name)
    absent = {module for module in _OPTIONAL_MODULES for ours in missing if ours.startswith(f"{module}.")}
    if needed := [ours for ours in missing if not any(ours.startswith(f"{module}.") for module in absent)]:
        others = f" and {len(needed) - 1} more" if len(needed) > 1 else ""
        raise InputError(
            f"{name} lacks the tensor {naming.stored_name(needed[0])}{others}. Restore or download its weights."
        )
    if FAMILIES[network.config.family].has_untied_decoder(weights):
        warn(f"The masked-word head of {name} is not tied to its embeddings, as BERT's is. It is left out.")
        absent.add("masked_word")
    with CPU.seeded(0):
        for module in sorted(absent):
            network.set_submodule(module, _new_module(network.config, module))
    return absent


def _new_module(config: Architecture, module: str) -> nn.Module:
    hidden = config.hidden_size
    if module == "masked_word":
        return MaskedWordHead(config)
    if module == "next_sentence":
        return dense(hidden, 2, config)
    if module == "bert.pooler":
        return dense(hidden, hidden, config, config.head_bias)
    return layer_norm(hidden, config)


def load_tensors(network: nn.Module, weights: dict[str, Tensor], naming: Naming, name: str) -> list[str]:
    """Assigns each parameter a copy of its stored tensor. Returns our names of the parameters that have none."""
    found, missing = {}, []
    for ours, expected in network.named_parameters():
        tensor = naming.take(weights, ours)
        if tensor is None:
            missing.append(ours)
            continue
        where = f"{name}: {naming.stored_name(ours)}"
        if tensor.shape != expected.shape or not tensor.is_floating_point():
            raise InputError(
                f"{where} is {list(tensor.shape)} of {tensor.dtype}, and the config calls for "
                f"{list(expected.shape)} of floats. Restore the config that was saved with the weights."
            )
        # A copy, so that the file may be replaced while the model is in use.
        found[ours] = tensor.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        if not is_finite(found[ours]):
            raise InputError(f"{where} holds NaN or infinity. Use a copy from before it diverged.")
    network.load_state_dict(found, strict=False, assign=True)
    return missing


def unused_head_tensors(network: PretrainingBert, stored: Iterable[str], name: str) -> list[str]:
    """Returns the stored names that the network does not read. One inside the encoder is refused."""
    family = FAMILIES[network.config.family]
    stored_name = family.naming(ENCODER).stored_name
    used = {f"{family.decoder}.weight", f"{family.decoder}.bias", *map(stored_name, network.state_dict())}
    unused = sorted(tensor for tensor in stored if tensor not in used and not _HARMLESS_TENSOR.search(tensor))

    layers = network.config.num_hidden_layers
    if stored_name(f"bert.blocks.{layers}.contract.weight") in unused:
        raise InputError(
            f"{name} has more layers in its weights than the {layers} of its config. "
            "Restore the config that was saved with the weights."
        )
    if inside := [tensor for tensor in unused if tensor.startswith(f"{family.prefix}.")]:
        remedy = MERGE_ADAPTER if any(".lora_" in tensor for tensor in inside) else "Use another model."
        raise InputError(
            f"The encoder of {name} has an adapter or another part that bertsmith does not run: "
            f"{describe_tensors(inside)}. {remedy}"
        )
    return unused


def describe_tensors(names: list[str]) -> str:
    return f"{counted(len(names), 'tensor')}, such as {names[0][:100]}"


@torch.no_grad()
def check_vocabulary_size(network: PretrainingBert, tokens: int, name: str, is_json: bool) -> None:
    """Refuses a vocabulary with more tokens than there are embeddings, or without tokens that were trained.

    `is_json` says that it comes from a file that would not parse if it had been truncated.
    """
    table = network.bert.embeddings.tokens
    rows, width = table.shape
    remedy = "Use the vocabulary that it was trained with."
    if tokens > rows:
        raise InputError(
            f"{name} has {tokens:,} tokens in its vocabulary and only {rows:,} embedding rows. {remedy}"
        )
    # Tables are padded to a multiple of a power of two, or by a few rows.
    multiple = min(rows & -rows, max(128, rows // 25))
    if rows - tokens < max(multiple, 16, rows // 400):
        return
    # The rows of tokens that never occurred stay close to their mean.
    used, spare = ((part - part.mean(0)).norm(dim=1) for part in (table[:tokens], table[tokens:]))
    untrained = 0.7 * used.median().item()
    if is_json:
        untrained = max(untrained, 1.5 * network.config.initializer_range * width**0.5)
    if spare.max() > untrained:
        raise InputError(
            f"{name} has {rows:,} embedding rows and only {tokens:,} tokens in its vocabulary, which is cut short "
            f"or is another model's. {remedy}"
        )
