"""Weight files, and the table between our tensors' names and the standard ones."""

import pickle
import re
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from bertsmith.disk.atomic import replacing
from bertsmith.disk.foreign_checkpoints import refuse_foreign_checkpoint
from bertsmith.disk.model_files import ModelFiles
from bertsmith.errors import InputError

WEIGHTS_FILE = "model.safetensors"
_STANDARD_NAMES = {
    "bert.embeddings.tokens": "bert.embeddings.word_embeddings.weight",
    "bert.embeddings.positions": "bert.embeddings.position_embeddings.weight",
    "bert.embeddings.segments": "bert.embeddings.token_type_embeddings.weight",
    "bert.embeddings.norm": "bert.embeddings.LayerNorm",
    "bert.blocks.N.query": "bert.encoder.layer.N.attention.self.query",
    "bert.blocks.N.key": "bert.encoder.layer.N.attention.self.key",
    "bert.blocks.N.value": "bert.encoder.layer.N.attention.self.value",
    "bert.blocks.N.attention_output": "bert.encoder.layer.N.attention.output.dense",
    "bert.blocks.N.attention_norm": "bert.encoder.layer.N.attention.output.LayerNorm",
    "bert.blocks.N.expand": "bert.encoder.layer.N.intermediate.dense",
    "bert.blocks.N.contract": "bert.encoder.layer.N.output.dense",
    "bert.blocks.N.output_norm": "bert.encoder.layer.N.output.LayerNorm",
    "bert.pooler": "bert.pooler.dense",
    "masked_word.dense": "cls.predictions.transform.dense",
    "masked_word.norm": "cls.predictions.transform.LayerNorm",
    "masked_word.bias": "cls.predictions.bias",
    "next_sentence": "cls.seq_relationship",
    "head": "classifier",
    "mix.layers": "frozen_head.layers",
    "mix.expand": "frozen_head.expand",
    "mix.contract": "frozen_head.contract",
    "seen_tokens": "seen_tokens",  # in checkpoints only
}
# How older releases, and checkpoints of the encoder alone, spell the standard names.
_RESPELLINGS = {r"\.gamma$": ".weight", r"\.beta$": ".bias", r"^(?=(embeddings|encoder|pooler)\.)": "bert."}
_TOKENS, _WORD_BIAS = _STANDARD_NAMES["bert.embeddings.tokens"], _STANDARD_NAMES["masked_word.bias"]
_DECODER, _DECODER_BIAS = "cls.predictions.decoder.weight", "cls.predictions.decoder.bias"


def standard_name(ours: str) -> str:
    if ours.startswith("extra."):  # a task's own module, which no other library has a name for
        return ours
    layer = re.search(r"\d+", ours)
    general = re.sub(r"\d+", "N", ours)
    module, _, tensor = general.rpartition(".")
    name = _STANDARD_NAMES.get(general) or f"{_STANDARD_NAMES[module]}.{tensor}"
    return name.replace(".N.", f".{layer[0]}.") if layer else name


def weight_files(files: ModelFiles) -> list[Path]:
    for name in (WEIGHTS_FILE, "pytorch_model.bin"):
        if path := files.find(name):
            return [path]
        if isinstance(shards := files.settings(f"{name}.index.json").get("weight_map"), dict):
            return [_shard(files, shard) for shard in sorted(set(map(str, shards.values())))]
    refuse_foreign_checkpoint(files.folder)
    raise InputError(f"{files.name} has no weights: neither {WEIGHTS_FILE} nor pytorch_model.bin.")


def _shard(files: ModelFiles, name: str) -> Path:
    if path := files.find(name):
        return path
    raise InputError(f"{files.name} lacks {name}, a part of its weights. Restore it, or download the model again.")


def read_weights(files: ModelFiles) -> dict[str, Tensor]:
    """By standard name."""
    weights = {}
    for path in weight_files(files):
        for name, tensor in _read_tensors(path).items():
            for pattern, spelling in _RESPELLINGS.items():
                name = re.sub(pattern, spelling, name)
            weights[name] = tensor
    # A file keeps just one name of two tied tensors, and writers differ on which.
    for name, twin in ((_TOKENS, _DECODER), (_WORD_BIAS, _DECODER_BIAS)):
        if twin in weights:
            weights.setdefault(name, weights[twin])
    return weights


def _read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        # With `weights_only`, a pickle can hold tensors and cannot run code.
        content = load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
        return {str(name): tensor for name, tensor in content.items() if isinstance(tensor, Tensor)}
    except (SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError, AttributeError, OSError):
        refuse_foreign_checkpoint(path)
        raise InputError(
            f"{path} is damaged, or holds more than tensors. Restore it, or download the model again."
        ) from None


def has_own_decoder(weights: dict[str, Tensor]) -> bool:
    return _DECODER in weights and not torch.equal(weights[_DECODER], weights[_TOKENS])


def take_weights(
    network: nn.Module,
    weights: dict[str, Tensor],
    model_name: str,
    stored_name: Callable[[str], str] = standard_name,
) -> list[str]:
    """Gives the network a copy of each of its tensors that is there, and returns our names of the others."""
    found, missing = {}, []
    for ours, expected in network.named_parameters():
        name = stored_name(ours)
        if name not in weights:
            missing.append(ours)
            continue
        if weights[name].shape != expected.shape or not weights[name].is_floating_point():
            raise InputError(
                f"{model_name}: {name} is {list(weights[name].shape)} of {weights[name].dtype}, and the config "
                f"calls for {list(expected.shape)} of floats. Restore the config that was saved with them."
            )
        # A copy, so that the file may be replaced while the model is in use.
        found[ours] = weights[name].to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        if not is_finite(found[ours]):
            raise InputError(f"{model_name}: {name} holds NaN or infinity. Use a copy from before it diverged.")
    network.load_state_dict(found, strict=False, assign=True)
    return missing


def is_finite(tensor: Tensor) -> bool:
    # One pass and no temporary: a NaN or an infinity shows in the extremes.
    return all(extreme.isfinite() for extreme in tensor.aminmax())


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
