"""Reading a checkpoint of Google's TensorFlow code, google-research/bert, without TensorFlow.

The format is the "tensor bundle". `PREFIX.index` is a LevelDB table from each tensor's name to a protocol buffer,
which says where its bytes lie in `PREFIX.data-00000-of-00001`. The field numbers are from `tensor_bundle.proto`.
"""

import io
import re
import struct
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import google_crc32c
import torch
from torch import Tensor

from bertsmith.checkpoint.weights import check_memory
from bertsmith.errors import InputError
from bertsmith.files.lines import check_bytes, read_object
from bertsmith.files.model_files import GOOGLE_CONFIG_FILE
from bertsmith.notes import counted, note

# From Google's names to those of `transformers`, in this order.
_RENAMINGS = (
    (r"layer_(\d+)", r"layer/\1"),
    (r"_embeddings$", "_embeddings/weight"),
    (r"/(kernel|gamma|output_weights)$", "/weight"),
    (r"/(beta|output_bias)$", "/bias"),
    (r"/", "."),
)
_OPTIMIZER_STATE = re.compile(
    r"(^|/)(adam_[mv]|(Adam|AdamWeightDecayOptimizer|LAMB\w*)(_1)?|accum_grad|Momentum"
    r"|global_step|beta[12]_power|good_steps|bad_steps|(current_)?loss_scale)$"
)
_MAX_INDEX_BYTES = 2**22  # BERT-large's has 23 KB with its optimizer
_MAX_NAME_BYTES = 1024
_FOOTER_BYTES = 48
_MAGIC = struct.pack("<Q", 0xDB4775248B80FB57)
_FLOAT_TYPES = {1: torch.float32, 2: torch.float64, 14: torch.bfloat16, 19: torch.float16}


class _Entry(NamedTuple):
    dtype: torch.dtype | None  # None for anything but floats
    shape: tuple[int, ...]
    shard: Path
    offset: int
    size: int
    checksum: int


def read_google_checkpoint(prefix: Path) -> tuple[dict[str, Any], dict[str, Tensor], int]:
    """Returns the config, the weights by their names in `transformers`, and the number of stored tensors."""
    entries = _read_index(prefix)
    with _reading(prefix.with_name(GOOGLE_CONFIG_FILE)) as path:
        config = read_object(path)
    wanted = {name: entry for name, entry in entries.items() if entry.dtype and not _OPTIMIZER_STATE.search(name)}
    if len(wanted) < len(entries):
        note(f"Skipped the optimizer's state, {counted(len(entries) - len(wanted), 'tensor')}.")
    check_memory(str(prefix), 2 * sum(entry.size for entry in wanted.values()))  # they are copied once

    weights = {}
    for name, entry in wanted.items():
        tensor = _read_tensor(entry)
        if name.endswith("/kernel") and tensor.ndim == 2:  # TensorFlow stores a dense layer as [inputs, outputs]
            tensor = tensor.T
        for pattern, replacement in _RENAMINGS:
            name = re.sub(pattern, replacement, name)
        weights[name] = tensor
    return config, weights, len(entries)


@contextmanager
def _reading(path: Path) -> Iterator[Path]:
    """Explains a file that is missing, or whose content raises an error in the block."""
    if not path.is_file():
        raise InputError(f"The checkpoint lacks {path}. Put it there, or download the model again.")
    try:
        yield path
    except InputError:
        raise
    except (ValueError, TypeError, LookupError, OverflowError, RuntimeError, struct.error):
        raise InputError(f"{path} is damaged or cut short. Restore it, or download the model again.") from None


def _read_tensor(entry: _Entry) -> Tensor:
    with _reading(entry.shard), entry.shard.open("rb") as file:
        file.seek(entry.offset)
        content = file.read(entry.size)
        _verify(content, entry.checksum)
        assert entry.dtype
        return torch.frombuffer(bytearray(content), dtype=entry.dtype).reshape(entry.shape)


def _verify(content: bytes, stored: int) -> None:
    # LevelDB stores a checksum rotated and shifted, which it calls masked.
    checksum = google_crc32c.value(content)
    if ((checksum >> 15 | checksum << 17) + 0xA282EAD8) & 0xFFFFFFFF != stored:
        raise ValueError("the checksum differs")


def _read_index(prefix: Path) -> dict[str, _Entry]:
    with _reading(Path(f"{prefix}.index")) as path:
        check_bytes(path, _MAX_INDEX_BYTES, "the index of a checkpoint")
        rows = dict(_table_rows(path.read_bytes()))
        header = _parse_message(rows.pop(b""))
        if _number(header, 2):
            raise InputError(f"{path} was written on a big-endian machine. Save it again on another.")
        entries = {}
        for key, row in rows.items():
            name, fields = key.decode(errors="replace"), _parse_message(row)
            if fields[7]:
                raise InputError(
                    f"The tensor {name[:80]!r} of {prefix} is partitioned. Save it as a plain variable."
                )
            dimensions = _parse_message(b"".join(fields[2]))[2]
            entries[name] = _Entry(
                dtype=_FLOAT_TYPES.get(_number(fields, 1)),
                shape=tuple(_number(_parse_message(dimension), 1) for dimension in dimensions),
                shard=Path(f"{prefix}.data-{_number(fields, 3):05}-of-{_number(header, 1):05}"),
                offset=_number(fields, 4),
                size=_number(fields, 5),
                checksum=_number(fields, 6),
            )
        return entries


def _table_rows(table: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yields the keys and values. The footer points to the index block, whose rows point to the data blocks."""
    if not table.endswith(_MAGIC):
        raise ValueError("no table")
    footer = io.BytesIO(table[-_FOOTER_BYTES:])
    _read_block_range(footer)  # of the filters, which are not used
    previous_end = 0
    for _, pointer in _block_rows(table, *_read_block_range(footer)):
        start, end = _read_block_range(io.BytesIO(pointer))
        if start < previous_end:
            raise ValueError("blocks overlap")
        previous_end = end
        yield from _block_rows(table, start, end)


def _read_block_range(stream: io.BytesIO) -> tuple[int, int]:
    start = _read_varint(stream)
    return start, start + _read_varint(stream)


def _block_rows(table: bytes, start: int, end: int) -> Iterator[tuple[bytes, bytes]]:
    compressed, checksum = struct.unpack_from("<BI", table, end)
    _verify(table[start : end + 1], checksum)
    if compressed:
        raise ValueError("TensorFlow never compresses this table")
    (restart_points,) = struct.unpack_from("<I", table, end - 4)
    rows_length = end - start - 4 * (restart_points + 1)
    stream = io.BytesIO(table[start:end])
    key = b""
    while stream.tell() < rows_length:
        # A key is stored as the part that it does not share with the key before it.
        shared, own, value_length = _read_varint(stream), _read_varint(stream), _read_varint(stream)
        key = key[:shared] + stream.read(own)
        if len(key) > _MAX_NAME_BYTES:
            raise ValueError("no tensor has such a name")
        yield key, stream.read(value_length)


def _parse_message(message: bytes) -> defaultdict[int, list[Any]]:
    """Returns the values of a protocol buffer, by field number."""
    fields = defaultdict[int, list[Any]](list)
    stream = io.BytesIO(message)
    while stream.tell() < len(message):
        number, wire_type = divmod(_read_varint(stream), 8)
        if wire_type == 0:
            fields[number].append(_read_varint(stream))
        elif wire_type == 2:
            fields[number].append(stream.read(_read_varint(stream)))
        else:
            fields[number].append(int.from_bytes(stream.read({1: 8, 5: 4}[wire_type]), "little"))
    return fields


def _number(fields: defaultdict[int, list[Any]], field: int) -> int:
    """Returns an integer field. Protocol buffers leave out one that is 0."""
    return int(fields[field][-1]) if fields[field] else 0


def _read_varint(stream: io.BytesIO) -> int:
    """Each byte has seven bits of the number, lowest first. Its top bit says that more follow."""
    value = 0
    for shift in range(0, 64, 7):
        byte = stream.read(1)[0]
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    raise ValueError("a number of more than 64 bits")
