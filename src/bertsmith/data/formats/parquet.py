"""Parquet files, through the optional `pyarrow`."""

import json
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from bertsmith.data.tables.cells import header_key
from bertsmith.errors import InputError, require_extra
from bertsmith.files.lines import MAX_COLUMNS, MAX_ROW, long_row, wide_table

# Few, because a value that is stored once may stand in every row.
_BATCH_ROWS = 8
_SKIPPED_ROWS = 1024
_MAX_ROW_BYTES = 4 * MAX_ROW


def arrow() -> Any:
    require_extra("parquet", "Parquet", "pyarrow")
    import pyarrow.parquet

    return pyarrow


def read_parquet(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    pyarrow = arrow()
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            _check_size(path, file.metadata)
            batches = file.iter_batches(_BATCH_ROWS, use_threads=False)
            rows = (row for batch in batches for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                if sum(len(cell) for cell in row.values() if isinstance(cell, str)) > MAX_ROW:
                    raise long_row(f"{path}, row {number}")
                yield number, row
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"Cannot read {path} as Parquet: {error}") from None


def parquet_rows_at(path: Path, numbers: Iterable[int]) -> Iterator[dict[str, Any]]:
    """The rows with these ascending numbers from 0. It reads only the row groups that have one."""
    wanted = deque(numbers)
    end = 0
    with arrow().parquet.ParquetFile(path) as file:
        for group in range(file.num_row_groups):
            start, end = end, end + file.metadata.row_group(group).num_rows
            batches = file.iter_batches(_SKIPPED_ROWS, [group])
            while wanted and wanted[0] < end:
                batch = next(batches)
                while wanted and wanted[0] < start + len(batch):
                    yield from batch.slice(wanted.popleft() - start, 1).to_pylist()
                start += len(batch)


def read_label_names(path: Path) -> dict[str, list[str]]:
    """Hugging Face's `datasets` stores the names of numbered labels in the schema's metadata."""
    pyarrow = arrow()
    try:
        features = json.loads(pyarrow.parquet.read_schema(path).metadata[b"huggingface"])["info"]["features"]
        names = {header_key(column): class_names(feature) for column, feature in features.items()}
    except (pyarrow.ArrowException, OSError, AttributeError, KeyError, TypeError, ValueError, RecursionError):
        return {}
    return {column: own for column, own in names.items() if own}


def class_names(feature: Any) -> list[str]:
    """Of a `ClassLabel`, alone or in a list, be it the object or its JSON."""
    if isinstance(feature, list) and feature:
        return class_names(feature[0])
    fields = feature if isinstance(feature, dict) else getattr(feature, "__dict__", {})
    if "feature" in fields:
        return class_names(fields["feature"])
    return list(map(str, fields["names"])) if isinstance(fields.get("names"), list) else []


def _check_size(path: Path, metadata: Any) -> None:
    """Checks the limits before anything is decompressed."""
    if metadata.num_columns > MAX_COLUMNS:
        raise wide_table(str(path))
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        if group.total_byte_size > _MAX_ROW_BYTES * max(1, group.num_rows):
            raise long_row(str(path))
