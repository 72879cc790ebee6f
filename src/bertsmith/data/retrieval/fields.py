"""The columns of a document's row that are not searched. The cache holds none, so they are read from its file."""

import json
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from io import BytesIO, TextIOWrapper
from itertools import accumulate
from typing import Any

import numpy as np

from bertsmith.data.options import ReadOptions
from bertsmith.data.retrieval.sources import Fields, Part
from bertsmith.disk.lines import open_bytes
from bertsmith.disk.stamps import Stamp
from bertsmith.indexing import Ints


def row_edges(part: Part, lines: Ints, options: ReadOptions) -> Ints:
    """The byte at which each row starts, given its line, and the file's end. Empty if rows cannot be sought."""
    ends_lines_as_ascii = b"a\n".decode(options.encoding, "replace") == "a\n"
    if not (part.path and part.fields_in and ends_lines_as_ascii):
        return np.empty(0, np.int64)
    # In Latin-1 a character is a byte, and lines end where the readers end them.
    with TextIOWrapper(open_bytes(part.path), "latin-1", newline="") as file:
        starts = np.frombuffer(array("q", accumulate(map(len, file), initial=0)), np.int64)
    return np.append(starts[lines - 1], starts[-1])


@dataclass
class FieldReader:
    """Of one part of the documents."""

    part: Part
    options: ReadOptions
    edges: Ints  # from `row_edges`
    stamp: Stamp | None  # of its file
    content: bytes | None = None  # of that file, if it is held in memory

    def read(self, rows: Iterable[int]) -> Iterator[str]:
        """Each row's fields as JSON. `rows` ascend, so that a compressed file is read once."""
        with self.stamp.unchanged() if self.stamp and self.content is None else nullcontext():
            for fields in self._read(rows):
                yield json.dumps(self.part.shared_fields | _as_json(fields), ensure_ascii=False, default=str)

    def _read(self, rows: Iterable[int]) -> Iterator[Fields]:
        part = self.part
        if part.fields_at:
            yield from part.fields_at(rows)
        elif part.path and part.fields_in and len(self.edges):
            with open_bytes(part.path) if self.content is None else BytesIO(self.content) as file:
                for row in rows:
                    start, end = self.edges[row : row + 2].tolist()
                    file.seek(start)
                    text = file.read(end - start).decode(self.options.encoding, self.options.encoding_errors)
                    yield part.fields_in(text.removeprefix("\ufeff"))
        else:
            yield from (self._all_rows[row] for row in rows)

    @cached_property
    def _all_rows(self) -> list[Fields]:
        return [document.fields for document in self.part.read(Counter())]


def _as_json(value: Any) -> Any:
    """JSON has no NaN, which is a data frame's missing value, and its keys are strings."""
    if isinstance(value, Mapping):
        return {str(key): _as_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_as_json, value))
    return None if isinstance(value, float) and not np.isfinite(value) else value
