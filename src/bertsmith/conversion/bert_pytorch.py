"""The checkpoints of the package BERT-pytorch: its whole `BERT` module, pickled after each epoch."""

import io
import math
import pickletools
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch
from torch import Tensor

from bertsmith.checkpoint.families.bert_pytorch import BERT_PYTORCH
from bertsmith.checkpoint.families.family import Naming
from bertsmith.conversion.original import (
    Original,
    architecture_of,
    check_shape,
    expected_shapes,
    warn_of_other_head,
)
from bertsmith.errors import InputError
from bertsmith.text.vocabulary import Vocabulary

# Reading a pickle as plain data. Where it would import a name or call it, it gets a stand-in that does nothing.
#
# Python's own unpickler can be kept from importing. But a few bytes can still make it fill the memory, or hash a
# nested tuple for years. Here each opcode costs one step, and only the keys that are strings are kept.
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_VALUES = {
    *("BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT"),
    *("BINUNICODE", "SHORT_BINUNICODE", "BINSTRING", "SHORT_BINSTRING", "BINBYTES", "SHORT_BINBYTES"),
}
_TUPLE_SIZES = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}


class Name(NamedTuple):
    """A class or a function that was not imported."""

    module: str
    name: str


@dataclass(eq=False, repr=False)
class Call:
    """A call that was not made, with what the pickle would have put into its result."""

    function: Any
    arguments: Any
    state: Any = None
    items: dict[Any, Any] = field(default_factory=dict)


class Persistent(NamedTuple):
    """A reference to something that is stored outside the pickle."""

    id: Any


def load_inert(stream: IO[bytes]) -> Any:
    """Reads one binary pickle. Damage raises ValueError, TypeError, LookupError or AttributeError."""
    stack: list[Any] = []
    outer_stacks: list[list[Any]] = []
    memo: dict[Any, Any] = {}
    for opcode, argument, _ in pickletools.genops(stream):
        name = opcode.name
        if name in _VALUES:
            stack.append(argument)
        elif name in _CONSTANTS:
            stack.append(_CONSTANTS[name])
        elif name in ("EMPTY_LIST", "EMPTY_SET"):
            stack.append([])
        elif name == "EMPTY_DICT":
            stack.append({})
        elif name in _TUPLE_SIZES:
            stack.append(tuple(_pop(stack, _TUPLE_SIZES[name])))
        elif name in ("BINPUT", "LONG_BINPUT", "MEMOIZE"):
            memo[len(memo) if name == "MEMOIZE" else argument] = stack[-1]
        elif name in ("BINGET", "LONG_BINGET"):
            stack.append(memo[argument])
        elif name == "GLOBAL":
            stack.append(Name(*str(argument).split(" ", 1)))
        elif name == "STACK_GLOBAL":
            stack.append(Name(*_pop(stack, 2)))
        elif name in ("REDUCE", "NEWOBJ"):
            stack.append(Call(*_pop(stack, 2)))
        elif name == "BUILD":
            state = stack.pop()
            stack[-1].state = state
        elif name == "BINPERSID":
            stack.append(Persistent(stack.pop()))
        elif name == "APPEND":
            item = stack.pop()
            stack[-1].append(item)
        elif name == "SETITEM":
            key_and_value = _pop(stack, 2)
            _set_items(stack[-1], key_and_value)
        elif name == "MARK":
            outer_stacks.append(stack)
            stack = []
        elif name in ("TUPLE", "APPENDS", "ADDITEMS", "SETITEMS"):
            marked, stack = stack, outer_stacks.pop()
            if name == "TUPLE":
                stack.append(tuple(marked))
            elif name == "SETITEMS":
                _set_items(stack[-1], marked)
            else:
                stack[-1].extend(marked)
        elif name not in ("PROTO", "FRAME", "STOP"):
            raise ValueError(f"the opcode {name}")
    return stack.pop()


def items_of(mapping: Any) -> dict[Any, Any]:
    """Those of a dict, or of what would have been an OrderedDict."""
    if isinstance(mapping, Call):
        return mapping.items
    if isinstance(mapping, dict):
        return mapping
    raise TypeError("no mapping")


def _pop(stack: list[Any], count: int) -> list[Any]:
    return [stack.pop() for _ in range(count)][::-1]


def _set_items(mapping: Any, keys_and_values: list[Any]) -> None:
    for key, value in zip(keys_and_values[::2], keys_and_values[1::2], strict=True):
        # The others are of no use here, and could be chosen to collide.
        if isinstance(key, str):
            items_of(mapping)[key] = value


# The two formats of `torch.save`, read without making any of the objects that they describe.
#
# Since PyTorch 1.6 the file is a zip of `data.pkl` and a file for each storage. Before, it was five pickles in a
# row, and then each storage after its length.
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
_DAMAGE = (
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    OverflowError,
    RuntimeError,
    EOFError,
    OSError,  # from a seek to a place that no file has
    zipfile.BadZipFile,
)


class StoredTensor(NamedTuple):
    storage: str
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class SavedModule:
    """A pickled `nn.Module`: its tensors by their names in a state dict, and the attributes of each submodule."""

    def __init__(self, file: IO[bytes]) -> None:
        self.tensors: dict[str, StoredTensor] = {}
        self.attributes: dict[str, dict[str, Any]] = {}  # by the prefix of the submodule's names, such as "a.b."
        self._file = file
        self._places: dict[str, tuple[int, int]] = {}  # the start and size of each storage, in the old format
        is_zip = file.read(2) == b"PK"
        file.seek(0)
        self._archive = zipfile.ZipFile(file) if is_zip else None
        if self._archive:
            self._folder = self._archive.namelist()[0].partition("/")[0]
            self._walk(load_inert(io.BytesIO(self._member("data.pkl", _MAX_PICKLE_BYTES))))
        else:
            self._read_old_format()

    def read(self, name: str) -> Tensor:
        stored = self.tensors[name]
        last = stored.offset + sum((n - 1) * step for n, step in zip(stored.shape, stored.strides, strict=True))
        if min(stored.offset, *stored.strides) < 0 or last >= 2**10 * math.prod(stored.shape):
            raise ValueError("a tensor that is spread over too large a storage")
        needed = (last + 1) * stored.dtype.itemsize
        if self._archive:
            content = self._member(f"data/{stored.storage}", needed)
        else:
            start, size = self._places[stored.storage]
            self._file.seek(start)
            content = self._file.read(min(size, needed))
        storage = torch.frombuffer(bytearray(content), dtype=stored.dtype)
        view = storage.as_strided(stored.shape, stored.strides, stored.offset)
        return view.to(torch.float32, copy=True, memory_format=torch.contiguous_format)

    def _member(self, name: str, max_bytes: int) -> bytes:
        assert self._archive
        member = self._archive.getinfo(f"{self._folder}/{name}")
        if member.compress_type != zipfile.ZIP_STORED:
            raise ValueError("torch.save compresses nothing")
        with self._archive.open(member) as file:
            return file.read(max_bytes)

    def _read_old_format(self) -> None:
        pickles = io.BytesIO(self._file.read(_MAX_PICKLE_BYTES))
        magic, _version, system, content, storages = (load_inert(pickles) for _ in range(5))
        if magic != _OLD_MAGIC or not system["little_endian"]:
            raise ValueError("not from torch.save")
        self._walk(content)
        if not self.tensors:
            return
        dtypes = {tensor.storage: tensor.dtype for tensor in self.tensors.values()}
        position, end = pickles.tell(), self._file.seek(0, io.SEEK_END)
        for storage in map(_checked_key, storages):
            self._file.seek(position)
            size = int.from_bytes(self._file.read(8), "little") * dtypes[storage].itemsize
            self._places[storage] = (position + 8, size)
            position += 8 + size
            if position > end:
                raise EOFError

    def _walk(self, root: Any) -> None:
        waiting, members = [("", root)], 0
        while waiting:
            prefix, module = waiting.pop()
            if not (isinstance(module, Call) and isinstance(module.state, dict) and "_modules" in module.state):
                continue
            self.attributes[prefix] = module.state
            tensors = items_of(module.state["_parameters"]) | items_of(module.state["_buffers"])
            children = items_of(module.state["_modules"])
            # A pickle can hold one module in many places, or in itself.
            members += len(tensors) + len(children)
            if members > _MAX_MEMBERS or any(len(prefix + name) > _MAX_NAME_LENGTH for name in tensors | children):
                raise ValueError("too many modules")
            self.tensors |= {prefix + name: _stored_tensor(call) for name, call in tensors.items() if call}
            waiting += [(f"{prefix}{name}.", child) for name, child in children.items()]


@contextmanager
def open_saved_module(path: Path) -> Iterator[SavedModule]:
    """Damage that shows while the caller reads it is explained too."""
    with path.open("rb") as file:
        try:
            yield SavedModule(file)
        except InputError:
            raise
        except _DAMAGE:
            raise InputError(f"{path} is damaged or cut short, or holds more than a network. Restore it.") from None


def _stored_tensor(call: Call) -> StoredTensor:
    if call.function.name in ("_rebuild_parameter", "_rebuild_parameter_with_state", "Parameter"):
        call = call.arguments[0]
    if call.function.name not in ("_rebuild_tensor", "_rebuild_tensor_v2"):
        raise TypeError("no plain tensor")
    storage, offset, shape, strides = call.arguments[:4]
    if not isinstance(storage, Persistent) or len(shape) > 8 or len(strides) != len(shape):
        raise TypeError("no plain tensor")
    _, storage_type, key, _device, _length, *view = storage.id[:6]
    if any(view) or not all(isinstance(number, int) for number in (offset, *shape, *strides)):
        raise TypeError("no plain tensor")
    dtype = _STORAGE_TYPES[_checked_key(storage_type.name)]
    return StoredTensor(_checked_key(key), dtype, offset, tuple(shape), tuple(strides))


def _checked_key(key: object) -> str:
    if not isinstance(key, str):
        raise TypeError("a name is a string")
    return key


_TOKENS, _POSITIONS, _SEGMENTS = "embedding.token.weight", "embedding.position.pe", "embedding.segment.weight"
_BLOCK = "transformer_blocks.N"
_NAMING = Naming(
    {
        "bert.embeddings.tokens": _TOKENS,
        "bert.embeddings.positions": _POSITIONS,
        "bert.embeddings.segments": _SEGMENTS,
        "bert.blocks.N.attention_norm.weight": f"{_BLOCK}.input_sublayer.norm.a_2",
        "bert.blocks.N.attention_norm.bias": f"{_BLOCK}.input_sublayer.norm.b_2",
        "bert.blocks.N.query": f"{_BLOCK}.attention.linear_layers.0",
        "bert.blocks.N.key": f"{_BLOCK}.attention.linear_layers.1",
        "bert.blocks.N.value": f"{_BLOCK}.attention.linear_layers.2",
        "bert.blocks.N.attention_output": f"{_BLOCK}.attention.output_linear",
        "bert.blocks.N.output_norm.weight": f"{_BLOCK}.output_sublayer.norm.a_2",
        "bert.blocks.N.output_norm.bias": f"{_BLOCK}.output_sublayer.norm.b_2",
        "bert.blocks.N.expand": f"{_BLOCK}.feed_forward.w_1",
        "bert.blocks.N.contract": f"{_BLOCK}.feed_forward.w_2",
    }
)


def read_bert_pytorch_checkpoint(path: Path, vocabulary: Vocabulary | None) -> Original:
    if vocabulary is None:
        raise InputError(f"{path} holds no vocabulary. Give --vocab the file that `bert-vocab` wrote for it.")
    name = str(path)
    with open_saved_module(path) as saved:
        # `BERTLM` and `DataParallel` hold the network under a name of their own.
        prefix = next((key.removesuffix(_TOKENS) for key in saved.tensors if key.endswith(_TOKENS)), None)
        if prefix is None:
            raise InputError(
                f"{path} does not hold BERT-pytorch's whole network. A state dict alone does not say how many "
                "attention heads there are: load it into its `BERT`, and save that with `torch.save(bert, path)`."
            )
        config = architecture_of(BERT_PYTORCH, _config(saved, prefix), name)
        if len(vocabulary.tokens) != config.vocab_size:
            raise InputError(
                f"The vocabulary has {len(vocabulary.tokens):,} tokens, and {path} was trained with "
                f"{config.vocab_size:,}. Give --vocab the file that its `bert` command got as -v."
            )

        tensors, taken = {}, set()
        for ours, shape in expected_shapes(config, name).items():
            if not ours.startswith(("bert.embeddings.", "bert.blocks.")):
                continue
            theirs = _NAMING.stored_name(ours)
            stored = saved.tensors.get(prefix + theirs)
            stored_shape = {_POSITIONS: (1, *shape), _SEGMENTS: (3, config.hidden_size)}.get(theirs, shape)
            check_shape(name, theirs, stored.shape if stored else None, stored_shape)
            tensor = saved.read(prefix + theirs)
            # Its segments are 1 and 2, and row 0 is for padding.
            tensors[ours] = tensor[1:].clone() if theirs == _SEGMENTS else tensor.reshape(shape)
            taken.add(prefix + theirs)

    others = sorted(saved.tensors.keys() - taken)
    if in_encoder := [key for key in others if key.startswith(prefix)]:
        raise InputError(f"{path} has the tensor {in_encoder[0]!r}, so it is not BERT-pytorch's own network.")
    warn_of_other_head(name, others)
    return Original(config, vocabulary, tensors, skipped=len(others), sinusoidal=True)


def _config(saved: SavedModule, prefix: str) -> dict[str, Any]:
    first_block = f"{prefix}transformer_blocks.0."
    block = re.compile(rf"{re.escape(prefix)}transformer_blocks\.\d+\.")
    try:
        vocab_size, hidden_size = saved.tensors[prefix + _TOKENS].shape
        config = {
            "vocab_size": vocab_size,
            "hidden_size": hidden_size,
            "num_hidden_layers": sum(bool(block.fullmatch(key)) for key in saved.attributes),
            "num_attention_heads": saved.attributes[f"{first_block}attention."]["h"],
            "intermediate_size": saved.tensors[f"{first_block}feed_forward.w_1.weight"].shape[0],
            "max_position_embeddings": saved.tensors[prefix + _POSITIONS].shape[1],
            "layer_norm_eps": saved.attributes[f"{first_block}input_sublayer.norm."]["eps"],
            "hidden_dropout_prob": saved.attributes[f"{first_block}dropout."]["p"],
            "attention_probs_dropout_prob": saved.attributes[f"{first_block}attention.dropout."]["p"],
        }
    except KeyError as missing:
        raise InputError(f"The network lacks {missing}, so it is not that of BERT-pytorch 0.0.1a4.") from None
    if not all(isinstance(value, int | float) for value in config.values()):
        raise TypeError("a setting is no number")
    return config
