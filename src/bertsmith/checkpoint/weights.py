"""Reading and writing files of weights."""

import hashlib
import math
import pickle
from contextlib import suppress
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from bertsmith.checkpoint.families.bert import BERT
from bertsmith.checkpoint.families.family import Family, Naming
from bertsmith.errors import InputError
from bertsmith.files.atomic import replacing
from bertsmith.files.cache import cached
from bertsmith.files.model_files import MODULES_FILE, ModelFiles, refuse_foreign_checkpoint
from bertsmith.files.paths import INDEX_SUFFIX, SETTINGS_FILES, WEIGHT_FILES, WEIGHTS_FILE, hash_values

# Of our own parts, which no other library has a name for.
FROZEN_HEAD = {
    "mix.layers": "frozen_head.layers",
    "mix.expand": "frozen_head.expand",
    "mix.contract": "frozen_head.contract",
}
_CHECKPOINT_NAMING = Naming({**BERT.names, **FROZEN_HEAD, "head": "classifier"})


def standard_name(ours: str) -> str:
    """A tensor's name in a checkpoint, which is BERT's in every family."""
    return _CHECKPOINT_NAMING.stored_name(ours)


def weight_files(files: ModelFiles) -> list[Path]:
    for name in WEIGHT_FILES:
        if path := files.find(name):
            return [path]
        if isinstance(shards := files.settings(name + INDEX_SUFFIX).get("weight_map"), dict):
            return [_shard(files, shard) for shard in sorted(set(map(str, shards.values())))]
    refuse_foreign_checkpoint(files.folder)
    raise InputError(f"{files.name} has no weights: neither {' nor '.join(WEIGHT_FILES)}.")


def _shard(files: ModelFiles, name: str) -> Path:
    if path := files.find(name):
        return path
    raise InputError(f"{files.name} lacks {name}, a part of its weights. Restore it, or download the model again.")


def read_weights(files: ModelFiles, family: Family) -> dict[str, Tensor]:
    weights: dict[str, Tensor] = {}
    for path in weight_files(files):
        weights |= read_tensors(path)
    return family.normalised(weights)


def read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        # With `weights_only`, a pickle can hold tensors and cannot run code.
        content = load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
        return {str(name): tensor for name, tensor in content.items() if isinstance(tensor, Tensor)}
    except (SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError, AttributeError, OSError):
        refuse_foreign_checkpoint(path)
        raise InputError(
            f"{path} is damaged, or holds more than tensors. Restore it, or download the model again."
        ) from None


def take_weights(network: nn.Module, weights: dict[str, Tensor], naming: Naming, model_name: str) -> list[str]:
    """Gives the network a copy of each of its tensors that is there, and returns our names of the others."""
    found, missing = {}, []
    for ours, expected in network.named_parameters():
        tensor = naming.take(weights, ours)
        if tensor is None:
            missing.append(ours)
            continue
        where = f"{model_name}: {naming.stored_name(ours)}"
        if tensor.shape != expected.shape or not tensor.is_floating_point():
            raise InputError(
                f"{where} is {list(tensor.shape)} of {tensor.dtype}, and the config calls for "
                f"{list(expected.shape)} of floats. Restore the config that was saved with them."
            )
        # A copy, so that the file may be replaced while the model is in use.
        found[ours] = tensor.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        if not is_finite(found[ours]):
            raise InputError(f"{where} holds NaN or infinity. Use a copy from before it diverged.")
    network.load_state_dict(found, strict=False, assign=True)
    return missing


def is_finite(tensor: Tensor) -> bool:
    # One pass and no temporary: a NaN or an infinity shows in the extremes.
    return all(math.isfinite(extreme.item()) for extreme in tensor.aminmax())


def write_weights(folder: Path, tensors: dict[str, Tensor]) -> None:
    write_tensors(folder / WEIGHTS_FILE, {name: tensor.cpu() for name, tensor in tensors.items()}, {"format": "pt"})


def write_tensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
    if broken := next((name for name, tensor in tensors.items() if not is_finite(tensor)), None):
        raise InputError(f"Training diverged: {broken} is not finite, so nothing was saved. Try a lower --lr.")
    try:
        with replacing(path) as partial:
            save_file(tensors, partial, metadata)
    except SafetensorError as error:
        raise OSError(0, str(error)) from None


# A model's files as bytes, so that a pickled model opens where its folder is not.
# Contents by path within the folder. Built-in types only, so that a stored pickle depends on no class of ours.
Snapshot = dict[str, bytes]


def take_snapshot(files: ModelFiles) -> Snapshot:
    paths = weight_files(files)
    for pattern in (*SETTINGS_FILES, "*/config.json"):
        paths += files.folder.glob(pattern)
        paths += (files.folder / files.subfolder).glob(pattern)
    with suppress(InputError):  # a model that we cannot embed with may still predict
        for module in files.modules() if (files.folder / MODULES_FILE).is_file() else ():
            if module.kind == "Dense":
                paths += weight_files(files.inside(module.path))
    return {path.relative_to(files.folder).as_posix(): path.read_bytes() for path in dict.fromkeys(paths)}


def unpack_snapshot(name: str, snapshot: Snapshot) -> ModelFiles:
    """Into the cache, once for each distinct model."""

    def write(folder: Path) -> None:
        for path, content in snapshot.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_bytes(content)

    digests = {path: hashlib.sha256(content).hexdigest() for path, content in snapshot.items()}
    return ModelFiles(name, cached("model", hash_values(digests), write).pinned()).at_encoder()
