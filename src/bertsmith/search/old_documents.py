"""Documents that can be looked up by number. The texts of files lie in the cache, so that memory holds none."""

import hashlib
import json
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from io import BytesIO, TextIOWrapper
from itertools import accumulate
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bertsmith.data.skipped import note_skipped
from bertsmith.errors import InputError
from bertsmith.files.atomic import write_json
from bertsmith.files.cache import cached
from bertsmith.files.lines import open_bytes, read_object
from bertsmith.files.paths import Stamp, hash_files, hash_values
from bertsmith.indexing import Ints
from bertsmith.notes import Heartbeat
from bertsmith.options import ReadOptions
from bertsmith.search.old_sources import DocumentSource, Fields, Part


# The columns of a document's row that are not searched. The cache holds none, so they are read from its file.
def row_edges(part: Part, lines: Ints, options: ReadOptions) -> Ints:
    """The byte at which each row starts, given its line, and the file's end. Empty if rows cannot be sought."""
    ends_lines_as_ascii = b"a\n".decode(options.codec, "replace") == "a\n"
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
                    text = file.read(end - start).decode(self.options.codec, self.options.encoding_errors)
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


DIGEST = np.dtype("S16")
_FORMAT = 2  # of an entry in the cache, and of how files are read into one
_TEXTS, _INDEX, _EDGES, _SUMMARY = "texts", "index.npy", "edges.npy", "summary.json"
# A row with no text has a number, and is no document.
_DOCUMENT = np.dtype([("row", "<i8"), ("start", "<i8"), ("size", "<i8"), ("digest", DIGEST)])
# Tables up to this size are held in memory, so that an edit does not stop a search that is under way.
_MOST_BYTES_HELD = 2**25


class StoredDocument(NamedTuple):
    row: int  # from 0
    text: str
    fields: dict[str, Any]


class _PartSummary(NamedTuple):
    rows: int
    edges: int
    has_fields: bool


class _Stretch(NamedTuple):
    """The rows of one part."""

    first_row: int
    end_row: int
    shared_fields: dict[str, Any]
    reader: FieldReader | None  # None if they have no other columns


@dataclass(frozen=True)
class Documents:
    name: str
    open_texts: Callable[[], IO[bytes]]
    index: NDArray[np.void]  # of `_DOCUMENT`
    field_names: Sequence[str] = ()
    stretches: Sequence[_Stretch] = ()
    files: Sequence[Path] = ()  # that they come from
    origin: Sequence[str] = ()  # the files or folders that the user named
    stamps: Sequence[Stamp] = ()  # of the files that are read, the user's and the cache's

    def __len__(self) -> int:
        return len(self.index)

    @property
    def digests(self) -> NDArray[np.bytes_]:
        """Of each text."""
        return self.index["digest"]

    def texts(self, numbers: Iterable[int] | None = None) -> Iterator[str]:
        """Of these documents, or of all."""
        starts, sizes = self.index["start"], self.index["size"]
        with self.open_texts() as file:
            for number in range(len(self)) if numbers is None else numbers:
                file.seek(starts[number])
                yield file.read(sizes[number]).decode(errors="surrogatepass")

    def read(self) -> Iterator[StoredDocument]:
        for row, text, fields in zip(
            self.index["row"], self.texts(), self.fields(np.arange(len(self))), strict=True
        ):
            yield StoredDocument(int(row), text, json.loads(fields))

    def fields(self, numbers: Ints) -> Iterator[str]:
        """Of these documents, in ascending order, each as JSON."""
        rows = self.index["row"][numbers]
        for first_row, end_row, shared_fields, reader in self.stretches:
            own = rows[rows.searchsorted(first_row) : rows.searchsorted(end_row)] - first_row
            if len(own):
                yield from reader.read(own) if reader else [json.dumps(shared_fields)] * len(own)

    def subset(self, numbers: Sequence[int]) -> "Documents":
        return replace(self, index=self.index[numbers])

    @staticmethod
    def of_texts(name: str, texts: Iterable[str]) -> "Documents":
        """Keeps even an empty text, so that each has the number of its place."""
        file = BytesIO()
        index = _write_texts(file, enumerate(texts))
        return Documents(name, partial(BytesIO, file.getvalue()), index, (), [_Stretch(0, len(index), {}, None)])

    @staticmethod
    def of(source: DocumentSource, options: ReadOptions) -> "Documents":
        documents = _from_cache(source, options) if source.files else _in_memory(source, options)
        if not len(documents):
            raise InputError(f"There is no text to search in {source.name}.")
        return documents


def _write_texts(file: IO[bytes], texts: Iterable[tuple[int, str]]) -> NDArray[np.void]:
    numbers = array("q")
    digests = bytearray()
    heartbeat = Heartbeat("Read", "document")
    for row, text in texts:
        content = text.encode(errors="surrogatepass")
        numbers.extend((row, file.tell(), len(content)))
        digests += hashlib.sha256(content).digest()[: DIGEST.itemsize]
        file.write(content)
        heartbeat.add()
    index = np.empty(len(numbers) // 3, _DOCUMENT)
    index["row"], index["start"], index["size"] = np.frombuffer(numbers, np.int64).reshape(-1, 3).T
    index["digest"] = np.frombuffer(digests, DIGEST)
    return index


def _scan(source: DocumentSource, options: ReadOptions, file: IO[bytes]) -> tuple[Any, Ints, dict[str, Any]]:
    """Writes the texts. Returns their index, the parts' `row_edges` end to end, and a summary."""
    skipped: Counter[str] = Counter()
    field_names: dict[str, None] = {}
    parts: list[_PartSummary] = []
    edges: list[Ints] = []

    def texts() -> Iterator[tuple[int, str]]:
        row = 0
        for part in source.parts:
            lines = array("q")
            own_names: dict[str, None] = {}
            for text, fields, line in part.read(skipped):
                if text.strip():
                    own_names |= dict.fromkeys(fields)
                    yield row, text
                else:
                    skipped["rows with no text"] += 1
                lines.append(line)
                row += 1
            field_names.update(dict.fromkeys(part.shared_fields) | own_names)
            edges.append(row_edges(part, np.frombuffer(lines, np.int64), options))
            parts.append(_PartSummary(len(lines), len(edges[-1]), bool(own_names)))

    index = _write_texts(file, texts())
    return index, np.concatenate(edges), {"fields": list(field_names), "skipped": skipped, "parts": parts}


def _stretches(
    source: DocumentSource, options: ReadOptions, edges: Ints, summary: dict[str, Any], stamps: Sequence[Stamp] = ()
) -> list[_Stretch]:
    stamp_of = {stamp.path: stamp for stamp in stamps}
    stretches = []
    first_row = 0
    room = _MOST_BYTES_HELD
    for part, (rows, edge_count, has_fields) in zip(source.parts, summary["parts"], strict=True):
        own_edges, edges = edges[:edge_count], edges[edge_count:]
        reader = FieldReader(part, options, own_edges, stamp_of[part.path] if part.path else None)
        if part.path and has_fields and edge_count and own_edges[-1] <= room:
            room -= int(own_edges[-1])
            with open_bytes(part.path) as file:
                reader.content = file.read(own_edges[-1])
        stretches.append(_Stretch(first_row, first_row + rows, part.shared_fields, reader if has_fields else None))
        first_row += rows
    return stretches


def _in_memory(source: DocumentSource, options: ReadOptions) -> Documents:
    skipped: Counter[str] = Counter()
    rows = [document for part in source.parts for document in part.read(skipped)]
    part = Part(lambda _: iter(rows), fields_at=lambda numbers: (rows[number].fields for number in numbers))
    source = replace(source, parts=[part])
    file = BytesIO()
    index, edges, summary = _scan(source, options, file)
    note_skipped(skipped + summary["skipped"])
    stretches = _stretches(source, options, edges, summary)
    return Documents(source.name, partial(BytesIO, file.getvalue()), index, summary["fields"], stretches)


def _from_cache(source: DocumentSource, options: ReadOptions) -> Documents:
    stamps = list(map(Stamp.of, source.files))

    def check_unchanged() -> None:
        for stamp in stamps:
            stamp.check()

    def build(folder: Path) -> None:
        with (folder / _TEXTS).open("wb") as file:
            index, edges, summary = _scan(source, options, file)
        check_unchanged()
        np.save(folder / _INDEX, index)
        np.save(folder / _EDGES, edges)
        write_json(folder / _SUMMARY, summary)

    names = list(map(str, source.files))
    key = hash_values(_FORMAT, hash_files(source.files), names, source.layout, asdict(options))
    # The cache is tidied once the vectors are found, as those of a file that was renamed are still of use.
    entry = cached("documents", key, build, source.files, prune=False)
    summary = read_object(entry / _SUMMARY)
    note_skipped(summary["skipped"])
    stretches = _stretches(source, options, np.load(entry / _EDGES), summary, stamps)
    check_unchanged()
    return Documents(
        source.name,
        lambda: (entry / _TEXTS).open("rb"),  # this also keeps the entry in use
        np.load(entry / _INDEX),
        summary["fields"],
        stretches,
        source.files,
        source.origin,
        [*stamps, Stamp.of(entry / _TEXTS)],
    )
