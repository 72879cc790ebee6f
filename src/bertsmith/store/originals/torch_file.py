"""The two formats of `torch.save`, read without making any of the objects that they describe.

Since PyTorch 1.6 the file is a zip of `data.pkl` and a file for each storage. Before, it was five pickles in a row,
and then each storage after its length.
"""

import io
import math
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch
from torch import Tensor

from bertsmith.errors import InputError
from bertsmith.store.originals.inert_pickle import Call, Persistent, items_of, load_inert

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
