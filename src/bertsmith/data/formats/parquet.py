"""Parquet, with the names of numbered labels that Hugging Face's `datasets` stores in it."""

import json
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from bertsmith.data.headers import header_key
from bertsmith.data.table import Records
from bertsmith.errors import InputError, require_extra
from bertsmith.files import lines

_BATCH = 8  # few rows, because a value that is stored once may be in every row
_SEEK_BATCH = 1024


def import_pyarrow() -> Any:
    require_extra("parquet", "Parquet", "pyarrow")
    import pyarrow.parquet

    return pyarrow


def read(path: Path) -> Records:
    table = Records.open(str(path), "Parquet", "row", partial(_rows, path), rows_at=partial(_rows_at, path))
    with suppress(AttributeError, KeyError, TypeError, ValueError, RecursionError):
        features = json.loads(import_pyarrow().parquet.read_schema(path).metadata[b"huggingface"])["info"][
            "features"
        ]
        return replace(table, label_names={header_key(name): class_names(own) for name, own in features.items()})
    return table


def _rows(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    pyarrow = import_pyarrow()
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            # The limits are checked before anything is decompressed.
            if file.metadata.num_columns > lines.MAX_COLUMNS:
                raise lines.too_many_columns(str(path))
            for group in map(file.metadata.row_group, range(file.num_row_groups)):
                if group.total_byte_size > 4 * lines.MAX_ROW * max(1, group.num_rows):
                    raise lines.row_too_long(str(path))
            batches = file.iter_batches(_BATCH, use_threads=False)
            for number, row in enumerate((row for batch in batches for row in _records(batch)), 1):
                if sum(len(cell) for cell in row.values() if isinstance(cell, str)) > lines.MAX_ROW:
                    raise lines.row_too_long(f"{path}, row {number}")
                yield number, row
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"Cannot read {path} as Parquet: {error}") from None


def _records(batch: Any) -> list[dict[str, Any]]:
    """Hive and Impala store strings as binary. What is not UTF-8, such as a picture, stays bytes."""
    rows = batch.to_pylist()
    for row in rows:
        for name, cell in row.items():
            if isinstance(cell, bytes):
                with suppress(UnicodeDecodeError):
                    row[name] = cell.decode()
    return rows


def _rows_at(path: Path, numbers: Iterable[int]) -> Iterator[dict[str, Any]]:
    """The rows with these ascending numbers from 0. Only the row groups that have one are read."""
    wanted = deque(numbers)
    end = 0
    with import_pyarrow().parquet.ParquetFile(path) as file:
        for group in range(file.num_row_groups):
            start, end = end, end + file.metadata.row_group(group).num_rows
            batches = file.iter_batches(_SEEK_BATCH, [group])
            while wanted and wanted[0] < end:
                batch = next(batches)
                while wanted and wanted[0] < start + len(batch):
                    yield from _records(batch.slice(wanted.popleft() - start, 1))
                start += len(batch)


def class_names(feature: Any) -> list[str]:
    """The names of a `datasets.ClassLabel`, alone or in a list, given as the object or as its JSON."""
    if isinstance(feature, list) and feature:
        return class_names(feature[0])
    fields = feature if isinstance(feature, dict) else getattr(feature, "__dict__", {})
    if "feature" in fields:
        return class_names(fields["feature"])
    return list(map(str, fields["names"])) if isinstance(fields.get("names"), list) else []
