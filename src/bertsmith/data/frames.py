"""Rows in memory: data frames, arrays, and lists of dicts or tuples. No library of data frames is imported."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from bertsmith.data.formats.parquet import class_names
from bertsmith.data.tables.cells import builtin, header_key
from bertsmith.data.tables.table import Grid, Objects, Table
from bertsmith.errors import InputError
from bertsmith.inputs import frame_columns
from bertsmith.inputs import is_frame as is_frame
from bertsmith.inputs import readable_twice as readable_twice
from bertsmith.options import ReadOptions


def files_or_rows(given: Any) -> tuple[Any, Any]:
    """Tells paths from rows in memory, for an argument that takes either. One of the two results is None."""
    if given is None or isinstance(given, str | os.PathLike):
        return given, None
    if is_frame(given) or isinstance(given, Mapping):
        return None, given
    if not isinstance(given, Iterable):
        raise InputError(f"Give files, a data frame or a list of rows, not {repr(given)[:60]}.")
    items = list(map(builtin, given))
    if all(isinstance(item, str | os.PathLike) for item in items):
        return items, None
    return None, items


def table_in_memory(rows: Any) -> Table:
    if is_frame(rows):
        records = list(map(builtin, _records(rows)))
        return Objects.open(
            "the data frame", "objects", "row", partial(enumerate, records, 1), None, _label_names(rows)
        )

    given = list(map(builtin, rows)) if isinstance(rows, Iterable) else [rows]
    if all(isinstance(row, dict) for row in given):
        return Objects.open("rows=", "objects", "row", partial(enumerate, given, 1))
    if all(isinstance(row, list) for row in given):
        grid = Grid.open("rows=", partial(enumerate, given, 1), None, ReadOptions(header=False))
        return replace(grid, kind="tuples")
    raise InputError('rows= takes a list of dicts, such as {"text": "Fine.", "label": "good"}, or a data frame.')


def _label_names(frame: Any) -> dict[str, list[str]]:
    """A Hugging Face dataset has them in its `features`."""
    features = frame.features if hasattr(type(frame), "features") else {}
    return {header_key(column): class_names(feature) for column, feature in features.items()}


def _records(frame: Any) -> Iterable[Any]:
    if isinstance(frame, Mapping):
        raise InputError(f"Give one of the splits {', '.join(map(str, frame))}, and not all of them.")
    if hasattr(type(frame), "collect"):  # polars' lazy frames, and Spark's
        raise InputError("This data frame has not been computed yet. Give the result of its collect().")
    names = list(frame_columns(frame))
    if repeated := [str(name) for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"The data frame has more than one column named {repeated[0]!r}. Rename or drop one.")
    if hasattr(type(frame), "to_dicts"):  # polars
        return frame.to_dicts()
    if hasattr(type(frame), "to_pylist"):  # pyarrow
        return frame.to_pylist()
    if isinstance(frame, np.ndarray):
        return (dict(zip(names, row, strict=True)) for row in frame.tolist())
    if hasattr(type(frame), "column_names"):  # a dataset, whose rows may be formatted as tensors or frames
        return frame.with_format(None)
    return frame.to_dict("records")
