"""TensorFlow's checkpoint format, the "tensor bundle".

`PREFIX.index` is a table in LevelDB's format, from each tensor's name to a protocol buffer that says where its
bytes lie in `PREFIX.data-00000-of-00001`. The field numbers are those of TensorFlow's `tensor_bundle.proto`.
"""

import io
import math
import struct
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cache
from importlib.resources.abc import Traversable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bertsmith.errors import InputError

# CRC-32C, the checksum of TensorFlow's checkpoints. Python's own `crc32` has another polynomial.
_POLYNOMIAL = 0x82F63B78
_LANE_BYTES = 1024
_LANES_AT_ONCE = 4096


def crc32c(data: bytes | bytearray) -> int:
    """A byte at a time would take minutes. So numpy checks many lanes side by side, and their sums are joined."""
    whole = len(data) - len(data) % _LANE_BYTES
    lanes = np.frombuffer(data, "<u4", whole // 4).reshape(-1, _LANE_BYTES // 4)
    state = 0xFFFFFFFF
    a, b, c, d = _effect_of_a_lane_of_zeros()
    for start in range(0, len(lanes), _LANES_AT_ONCE):
        for lane_sum in _checksums(lanes[start : start + _LANES_AT_ONCE]).tolist():
            # The checksum is linear: that of the lane alone, plus what becomes of the state before it.
            state = lane_sum ^ a[state & 255] ^ b[state >> 8 & 255] ^ c[state >> 16 & 255] ^ d[state >> 24]
    table = _table(8).tolist()
    for byte in data[whole:]:
        state = table[(state ^ byte) & 255] ^ (state >> 8)
    return state ^ 0xFFFFFFFF


def _checksums(lanes: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """Of each row of 32-bit words, starting from zero."""
    table = _table(16)
    states: NDArray[Any] = np.zeros(len(lanes), np.uint32)
    for words in np.ascontiguousarray(lanes.T):
        states ^= words
        states = table.take(states & 0xFFFF) ^ (states >> 16)
        states = table.take(states & 0xFFFF) ^ (states >> 16)
    return states


@cache
def _table(bits: int) -> NDArray[np.uint32]:
    states = np.arange(2**bits, dtype=np.uint32)
    for _ in range(bits):
        states = (states >> 1) ^ ((states & 1) * np.uint32(_POLYNOMIAL))
    return states


@cache
def _effect_of_a_lane_of_zeros() -> list[list[int]]:
    """On each value of each of the state's four bytes."""
    lanes = np.zeros((4 * 256, _LANE_BYTES // 4), np.uint32)
    lanes[:, 0] = [value << shift for shift in (0, 8, 16, 24) for value in range(256)]
    return _checksums(lanes).reshape(4, 256).tolist()


_MAX_INDEX_BYTES = 2**22  # BERT-large's has 23 KB with its optimizer
_MAX_NAME_BYTES = 1024
_FOOTER_BYTES = 48
_MAGIC = struct.pack("<Q", 0xDB4775248B80FB57)
_FLOAT_TYPES = {1: torch.float32, 2: torch.float64, 14: torch.bfloat16, 19: torch.float16}
_DAMAGE = (
    ValueError,
    TypeError,
    LookupError,
    OverflowError,
    EOFError,
    struct.error,
    zipfile.BadZipFile,
    zlib.error,
)


class Entry(NamedTuple):
    dtype: torch.dtype | None  # None for anything but floats
    shape: tuple[int, ...]
    shard: str  # the name of its file
    offset: int
    size: int
    checksum: int
    partitioned: bool


def read_index(folder: Traversable, prefix: str) -> dict[str, Entry]:
    path = folder / f"{prefix}.index"
    content = read_small_file(path, _MAX_INDEX_BYTES)
    try:
        rows = dict(_table_rows(content))
        header = _fields(rows.pop(b""))
        if _number(header, 2):
            raise InputError(f"{path} was written on a big-endian machine. Save it again on another.")
        shards = _number(header, 1)
        return {name.decode(errors="replace"): _entry(row, prefix, shards) for name, row in rows.items()}
    except InputError:
        raise
    except _DAMAGE:
        raise _damaged(path) from None


def read_small_file(path: Traversable, max_bytes: int) -> bytes:
    """It may lie in a zip file, whose word on its size counts for nothing."""
    _require(path)
    try:
        with path.open("rb") as file:
            content = file.read(max_bytes + 1)
    except _DAMAGE:
        raise _damaged(path) from None
    if len(content) > max_bytes:
        raise InputError(f"{path} is too large for what it is: the limit is {max_bytes >> 20} MB.")
    return content


def read_tensors(folder: Traversable, entries: Mapping[str, Entry]) -> Iterator[tuple[str, Tensor]]:
    """In the order of their bytes, so that a zip file is unpacked once. The caller has checked their shapes."""
    by_shard = defaultdict(list)
    for name, entry in sorted(entries.items(), key=lambda item: item[1].offset):
        if entry.partitioned or entry.dtype is None:
            raise InputError(f"The tensor {name} is partitioned, or holds no floats. Save it as a plain variable.")
        by_shard[entry.shard].append((name, entry, entry.dtype))

    for shard, located in by_shard.items():
        path = folder / shard
        _require(path)
        try:
            with path.open("rb") as file:
                for name, entry, dtype in located:
                    if entry.size != math.prod(entry.shape) * dtype.itemsize:
                        raise ValueError("the size does not fit the shape")
                    file.seek(entry.offset)
                    content = bytearray(file.read(entry.size))
                    _check(content, entry.checksum)
                    yield name, torch.frombuffer(content, dtype=dtype).reshape(entry.shape)
        except _DAMAGE:
            raise _damaged(path) from None


def _require(path: Traversable) -> None:
    if not path.is_file():
        raise InputError(f"The checkpoint lacks {path}. Put it there, or download the model again.")


def _damaged(path: Traversable) -> InputError:
    return InputError(f"{path} is damaged or cut short. Restore it, or download the model again.")


def _check(content: bytes | bytearray, stored: int) -> None:
    # LevelDB stores a checksum rotated and shifted, which it calls masked.
    checksum = crc32c(content)
    if ((checksum >> 15 | checksum << 17) + 0xA282EAD8) & 0xFFFFFFFF != stored:
        raise ValueError("the checksum differs")


def _entry(message: bytes, prefix: str, shards: int) -> Entry:
    fields = _fields(message)
    dimensions = _fields(b"".join(fields[2]))[2]
    return Entry(
        dtype=_FLOAT_TYPES.get(_number(fields, 1)),
        shape=tuple(_number(_fields(dimension), 1) for dimension in dimensions),
        shard=f"{prefix}.data-{_number(fields, 3):05}-of-{shards:05}",
        offset=_number(fields, 4),
        size=_number(fields, 5),
        checksum=_number(fields, 6),
        partitioned=bool(fields[7]),
    )


def _table_rows(table: bytes) -> Iterator[tuple[bytes, bytes]]:
    """The footer points to the index block, whose rows point to the data blocks."""
    if not table.endswith(_MAGIC):
        raise ValueError("no table")
    footer = io.BytesIO(table[-_FOOTER_BYTES:])
    _block_place(footer)  # that of the filters, which are not used
    previous_end = 0
    for _, pointer in _block_rows(table, *_block_place(footer)):
        start, end = _block_place(io.BytesIO(pointer))
        if start < previous_end:
            raise ValueError("blocks overlap")
        previous_end = end
        yield from _block_rows(table, start, end)


def _block_place(stream: io.BytesIO) -> tuple[int, int]:
    start = _varint(stream)
    return start, start + _varint(stream)


def _block_rows(table: bytes, start: int, end: int) -> Iterator[tuple[bytes, bytes]]:
    compressed, checksum = struct.unpack_from("<BI", table, end)
    _check(table[start : end + 1], checksum)
    if compressed:
        raise ValueError("TensorFlow never compresses this table")
    (restart_points,) = struct.unpack_from("<I", table, end - 4)
    rows_length = end - start - 4 * (restart_points + 1)
    stream = io.BytesIO(table[start:end])
    key = b""
    while stream.tell() < rows_length:
        # A key is stored as the part that it does not share with the key before it.
        shared, own, value_length = _varint(stream), _varint(stream), _varint(stream)
        key = key[:shared] + stream.read(own)
        if len(key) > _MAX_NAME_BYTES:
            raise ValueError("no tensor has such a name")
        yield key, stream.read(value_length)


def _fields(message: bytes) -> defaultdict[int, list[Any]]:
    """The values of a protocol buffer, by field number."""
    fields = defaultdict[int, list[Any]](list)
    stream = io.BytesIO(message)
    while stream.tell() < len(message):
        number, wire_type = divmod(_varint(stream), 8)
        if wire_type == 0:
            fields[number].append(_varint(stream))
        elif wire_type == 2:
            fields[number].append(stream.read(_varint(stream)))
        else:
            fields[number].append(int.from_bytes(stream.read({1: 8, 5: 4}[wire_type]), "little"))
    return fields


def _number(fields: defaultdict[int, list[Any]], field: int) -> int:
    """A field that is 0 is not stored."""
    return int(fields[field][-1]) if fields[field] else 0


def _varint(stream: io.BytesIO) -> int:
    """Seven bits a byte, lowest first. The top bit says that more follow."""
    value = 0
    for shift in range(0, 64, 7):
        byte = stream.read(1)[0]
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    raise ValueError("a number of more than 64 bits")
