"""Reading a checkpoint of BERT-pytorch, which is its whole pickled `BERT` module, without running code from it.

Since PyTorch 1.6, `torch.save` writes a zip of `data.pkl` and a file for each storage. Before, it wrote five
pickles and then each storage after its length. `torch.load(weights_only=True)` refuses a module in that format.
"""

import io
import re
import zipfile
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch
from torch import Tensor

from bertsmith.checkpoint.weights import check_memory
from bertsmith.errors import InputError
from bertsmith.text.pickles import PICKLE_ERRORS, Call, items_of, read_pickle

_TOKENS, _POSITIONS, _SEGMENTS = "embedding.token.weight", "embedding.position.pe", "embedding.segment.weight"
# From the parts of its names to those of `transformers`.
_RENAMINGS = {
    _TOKENS: "embeddings.word_embeddings.weight",
    _POSITIONS: "embeddings.position_embeddings.weight",
    _SEGMENTS: "embeddings.token_type_embeddings.weight",
    "transformer_blocks": "encoder.layer",
    "input_sublayer.norm": "attention.output.LayerNorm",
    "linear_layers.0": "self.query",
    "linear_layers.1": "self.key",
    "linear_layers.2": "self.value",
    "output_linear": "output.dense",
    "output_sublayer.norm": "output.LayerNorm",
    "feed_forward.w_1": "intermediate.dense",
    "feed_forward.w_2": "output.dense",
    ".a_2": ".weight",
    ".b_2": ".bias",
}
_MAX_PICKLE_BYTES = 2**22  # that of 24 layers has 200 KB
_MAX_MEMBERS = 20_000
_MAX_NAME_LENGTH = 200
_OLD_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGE_TYPES = {
    "FloatStorage": torch.float32,
    "DoubleStorage": torch.float64,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
}

# The attributes of each submodule, by the prefix of its tensors' names, such as "a.b.".
Modules = dict[str, dict[str, Any]]


def read_bert_pytorch_checkpoint(path: Path) -> tuple[dict[str, Any], dict[str, Tensor], int]:
    """Returns the config, the weights by their names in `transformers`, and the number of stored tensors."""
    modules, tensors = read_saved_module(path)
    # `BERTLM` and `DataParallel` hold the network under a name of their own.
    prefix = next((name.removesuffix(_TOKENS) for name in tensors if name.endswith(_TOKENS)), None)
    if prefix is None:
        raise InputError(
            f"{path} does not hold BERT-pytorch's whole network. A state dict alone does not say how many "
            "attention heads there are: load it into its `BERT`, and save that with `torch.save(bert, path)`."
        )
    try:
        tensors[prefix + _POSITIONS] = tensors[prefix + _POSITIONS][0]
        tensors[prefix + _SEGMENTS] = tensors[prefix + _SEGMENTS][1:]  # its segments are 1 and 2, and 0 is padding
        config = _read_config(modules, tensors, prefix)
    except PICKLE_ERRORS as error:
        raise InputError(f"{path} does not hold the network of BERT-pytorch 0.0.1a4: {error!r}.") from None

    weights = {}
    for name, tensor in tensors.items():
        if name.startswith(prefix):
            name = f"bert.{name.removeprefix(prefix)}"
            for theirs, standard in _RENAMINGS.items():
                name = name.replace(theirs, standard)
        weights[name] = tensor
    return config, weights, len(tensors)


def _read_config(modules: Modules, tensors: dict[str, Tensor], prefix: str) -> dict[str, Any]:
    first_block = f"{prefix}transformer_blocks.0."
    block = re.compile(rf"{re.escape(prefix)}transformer_blocks\.\d+\.")
    vocab_size, hidden_size = tensors[prefix + _TOKENS].shape
    config = {
        "vocab_size": vocab_size,
        "hidden_size": hidden_size,
        "num_hidden_layers": sum(bool(block.fullmatch(name)) for name in modules),
        "num_attention_heads": modules[f"{first_block}attention."]["h"],
        "intermediate_size": len(tensors[f"{first_block}feed_forward.w_1.weight"]),
        "max_position_embeddings": len(tensors[prefix + _POSITIONS]),
        "layer_norm_eps": modules[f"{first_block}input_sublayer.norm."]["eps"],
        "hidden_dropout_prob": modules[f"{first_block}dropout."]["p"],
        "attention_probs_dropout_prob": modules[f"{first_block}attention.dropout."]["p"],
    }
    if not all(isinstance(value, int | float) for value in config.values()):
        raise TypeError("a setting is no number")
    return config | {"model_type": "bert-pytorch"}


class _StoredTensor(NamedTuple):
    storage: str
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def read_saved_module(path: Path) -> tuple[Modules, dict[str, Tensor]]:
    """Returns the attributes and the state dict of the `nn.Module` in a file. Both are empty if it holds none."""
    size = path.stat().st_size
    check_memory(str(path), 2 * size)  # the weights are copied once
    with path.open("rb") as file:
        try:
            read = _read_zip_format if file.peek(2).startswith(b"PK") else _read_old_format
            modules, stored, storages = read(file, size)
            tensors = {}
            for name, (storage, dtype, offset, shape, strides) in stored.items():
                tensors[name] = torch.frombuffer(storages[storage], dtype=dtype).as_strided(shape, strides, offset)
        except (*PICKLE_ERRORS, RuntimeError, OSError, zipfile.BadZipFile):
            raise InputError(f"{path} is damaged or cut short, or holds more than a network. Restore it.") from None
    return modules, tensors


def _read_zip_format(file: IO[bytes], size: int) -> tuple[Modules, dict[str, _StoredTensor], dict[str, bytearray]]:
    with zipfile.ZipFile(file) as archive:
        members = archive.infolist()
        is_compressed = any(member.compress_type != zipfile.ZIP_STORED for member in members)
        if is_compressed or sum(member.compress_size for member in members) > size:
            raise ValueError("not from torch.save")
        contents = {member.filename.rpartition("/")[2]: bytearray(archive.read(member)) for member in members}
    root, _ = read_pickle(io.BytesIO(contents["data.pkl"][:_MAX_PICKLE_BYTES]))
    return *_walk_modules(root), contents


def _read_old_format(file: IO[bytes], size: int) -> tuple[Modules, dict[str, _StoredTensor], dict[str, bytearray]]:
    pickles = io.BytesIO(file.read(_MAX_PICKLE_BYTES))
    magic, _version, system, root, keys = (read_pickle(pickles)[0] for _ in range(5))
    if magic != _OLD_MAGIC or not system["little_endian"] or not all(isinstance(key, str) for key in keys):
        raise ValueError("not from torch.save")
    modules, stored = _walk_modules(root)
    dtypes = {tensor.storage: tensor.dtype for tensor in stored.values()}
    storages = {}
    file.seek(pickles.tell())
    for key in keys if stored else ():
        length = int.from_bytes(file.read(8), "little") * dtypes[key].itemsize
        if file.tell() + length > size:
            raise EOFError
        storages[key] = bytearray(file.read(length))
    return modules, stored, storages


def _walk_modules(root: Any) -> tuple[Modules, dict[str, _StoredTensor]]:
    modules: Modules = {}
    stored: dict[str, _StoredTensor] = {}
    waiting, members = [("", root)], 0
    while waiting:
        prefix, module = waiting.pop()
        if not (isinstance(module, Call) and isinstance(module.state, dict) and "_modules" in module.state):
            continue
        modules[prefix] = module.state
        tensors = items_of(module.state["_parameters"]) | items_of(module.state["_buffers"])
        children = items_of(module.state["_modules"])
        # A pickle can hold one module in many places, or in itself.
        members += len(tensors) + len(children)
        if members > _MAX_MEMBERS or any(len(prefix + name) > _MAX_NAME_LENGTH for name in tensors | children):
            raise ValueError("too many modules")
        stored |= {prefix + name: _parse_tensor(call) for name, call in tensors.items() if call}
        waiting += [(f"{prefix}{name}.", child) for name, child in children.items()]
    return modules, stored


def _parse_tensor(call: Call) -> _StoredTensor:
    if call.function.name in ("_rebuild_parameter", "_rebuild_parameter_with_state", "Parameter"):
        call = call.arguments[0]
    storage, offset, shape, strides = call.arguments[:4]
    _, storage_type, key, _device, _length, *view = storage[:6]
    if call.function.name not in ("_rebuild_tensor", "_rebuild_tensor_v2") or any(view) or not isinstance(key, str):
        raise TypeError("no plain tensor")
    if len(shape) > 8 or len(strides) > 8 or not all(isinstance(n, int) for n in (offset, *shape, *strides)):
        raise TypeError("no plain shape")
    return _StoredTensor(key, _STORAGE_TYPES[storage_type.name], offset, tuple(shape), tuple(strides))
