"""The documents to search, looked up by number.

The texts of files are copied into the cache, so that memory holds none. A table's other columns, a document's
"fields", never reach the cache: they are read from the user's file for each hit.
"""

import hashlib
import json
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from io import BytesIO, TextIOWrapper
from itertools import accumulate
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from bertsmith.data.files import summarize_paths
from bertsmith.errors import InputError
from bertsmith.files.atomic import write_json
from bertsmith.files.cache import Entry, cached
from bertsmith.files.lines import open_bytes, read_object
from bertsmith.files.paths import Stamp, hash_files, hash_values
from bertsmith.indexing import Ints
from bertsmith.notes import Counts, Event, Heartbeat, warn_counts
from bertsmith.options import ReadOptions
from bertsmith.search.sources import Fields, Source

DIGEST = np.dtype("S16")
# A row with no text has a number, but is no document. `start` and `size` are in bytes, in the file of texts.
_RECORD = np.dtype([("row", "<i8"), ("start", "<i8"), ("size", "<i8"), ("digest", DIGEST)])
_CACHE_VERSION = 3  # of an entry's files, and of how sources are read into them
# Tables up to this size are held in memory, so that an edit does not stop a search that is under way.
_MAX_BYTES_HELD = 2**25
_NO_TEXT = Event("no_text", "Skipped {counted} with no text.")

Records = NDArray[np.void]


@dataclass(frozen=True)
class Documents:
    name: str
    records: Records  # one for each document
    storage: bytes | Entry  # the texts end to end, or the cache entry that holds them
    field_names: Sequence[str] = ()
    field_readers: Sequence["_FieldReader"] = ()  # one for each source
    files: Sequence[Path] = ()  # none for documents in memory
    given_paths: Sequence[str] = ()  # the files or folders that the user named
    stamps: Sequence[Stamp] = ()  # of the user's files and the cache's

    @staticmethod
    def from_texts(name: str, texts: Iterable[str]) -> "Documents":
        """Keeps even a blank text, so that a document's number is its index in `texts`."""
        file = BytesIO()
        records = _write_texts(file, enumerate(texts))
        return Documents(name, records, file.getvalue())

    @staticmethod
    def from_memory(source: Source, options: ReadOptions) -> "Documents":
        skipped = Counts()
        rows = list(source.read(skipped))
        sources = [Source(source.name, source.description, lambda _: iter(rows))]
        file = BytesIO()
        records, offsets, summary = _scan(sources, options, file, skipped)
        return _assemble(sources, options, file.getvalue(), records, offsets, summary)

    @staticmethod
    def from_files(
        sources: list[Source], files: list[Path], given_paths: Sequence[Path], options: ReadOptions
    ) -> "Documents":
        """Reads the sources into the cache, unless it has these very files already."""
        stamps = list(map(Stamp.of, files))

        def check_unchanged() -> None:
            for stamp in stamps:
                stamp.check()

        def build(folder: Path) -> None:
            with (folder / "texts").open("wb") as file:
                records, offsets, summary = _scan(sources, options, file, Counts())
            check_unchanged()
            np.save(folder / "records.npy", records)
            np.save(folder / "offsets.npy", offsets)
            write_json(folder / "summary.json", summary)

        descriptions = [source.description for source in sources]
        key = hash_values(_CACHE_VERSION, hash_files(files), list(map(str, files)), descriptions, asdict(options))
        # The cache is tidied later, once the vectors are found, because a renamed file's vectors are still of use.
        entry = cached("documents", key, build, files, prune=False)
        records, offsets = np.load(entry / "records.npy"), np.load(entry / "offsets.npy")
        documents = _assemble(sources, options, entry, records, offsets, read_object(entry / "summary.json"))
        check_unchanged()
        return replace(
            documents,
            files=files,
            given_paths=[str(path.absolute()) for path in given_paths],
            stamps=[*stamps, Stamp.of(entry / "texts")],
        )

    def __len__(self) -> int:
        return len(self.records)

    @property
    def digests(self) -> NDArray[np.bytes_]:
        return self.records["digest"]

    def texts(self, numbers: Iterable[int] | None = None) -> Iterator[str]:
        """Yields the texts of these documents, or of all."""
        starts, sizes, storage = self.records["start"], self.records["size"], self.storage
        with BytesIO(storage) if isinstance(storage, bytes) else (storage / "texts").open("rb") as file:
            for number in range(len(self)) if numbers is None else numbers:
                file.seek(starts[number])
                yield file.read(sizes[number]).decode(errors="surrogatepass")

    def fields_as_json(self, numbers: Ints) -> Iterator[str]:
        """`numbers` must ascend, so that a compressed file is read only once."""
        rows = self.records["row"][numbers]
        for reader in self.field_readers:
            start, end = rows.searchsorted([reader.first_row, reader.first_row + len(reader.offsets)])
            if start < end:
                yield from reader.read(rows[start:end] - reader.first_row)


def _write_texts(file: IO[bytes], texts: Iterable[tuple[int, str]]) -> Records:
    """`texts` come with their rows' numbers."""
    numbers = array("q")
    digests = bytearray()
    heartbeat = Heartbeat("Read", "document")
    for row, text in texts:
        content = text.encode(errors="surrogatepass")
        numbers.extend((row, file.tell(), len(content)))
        digests += hashlib.sha256(content).digest()[: DIGEST.itemsize]
        file.write(content)
        heartbeat.add()
    records = np.empty(len(numbers) // 3, _RECORD)
    records["row"], records["start"], records["size"] = np.frombuffer(numbers, np.int64).reshape(-1, 3).T
    records["digest"] = np.frombuffer(digests, DIGEST)
    return records


def _scan(
    sources: list[Source], options: ReadOptions, file: IO[bytes], skipped: Counts
) -> tuple[Records, Ints, dict[str, Any]]:
    """Writes the texts to `file`. Returns their records, every row's byte offsets, and a summary of the sources."""
    offsets: list[Ints] = []
    field_names: list[list[str]] = []

    def numbered_texts() -> Iterator[tuple[int, str]]:
        row = 0
        for source in sources:
            lines = array("q")
            names: dict[str, None] = {}
            for text, fields, line in source.read(skipped):
                if text.strip():
                    names |= dict.fromkeys(fields)
                    yield row, text
                else:
                    skipped[_NO_TEXT] += 1
                lines.append(line)
                row += 1
            field_names.append(list(names))
            offsets.append(_row_offsets(source, np.frombuffer(lines, np.int64), options.codec))

    records = _write_texts(file, numbered_texts())
    counts = [[*event, count] for event, count in skipped.items()]
    summary = {"rows": list(map(len, offsets)), "field_names": field_names, "skipped": counts}
    return records, np.concatenate(offsets), summary


def _row_offsets(source: Source, lines: Ints, codec: str) -> Ints:
    """[R, 2]: the first byte and the end of the rows that start on `lines`. Zeros if rows cannot be sought."""
    has_ascii_newlines = b"a\n".decode(codec, "replace") == "a\n"
    if not (source.path and source.parse_fields and has_ascii_newlines):
        return np.zeros((len(lines), 2), np.int64)
    # In Latin-1 a character is a byte, and lines end where the readers end them.
    with TextIOWrapper(open_bytes(source.path), "latin-1", newline="") as file:
        line_starts = np.frombuffer(array("q", accumulate(map(len, file), initial=0)), np.int64)
    edges = np.append(line_starts[lines - 1], line_starts[-1])
    return np.column_stack([edges[:-1], edges[1:]])


def _assemble(
    sources: list[Source],
    options: ReadOptions,
    storage: bytes | Entry,
    records: Records,
    offsets: Ints,
    summary: dict[str, Any],
) -> Documents:
    """Makes `Documents` of the results of `_scan`."""
    name = summarize_paths([source.name for source in sources])
    warn_counts(Counts({Event(*event): count for *event, count in summary["skipped"]}))
    if not len(records):
        raise InputError(f"There is no text to search in {name}.")
    readers = []
    all_names: dict[str, None] = {}
    first_row = 0
    bytes_left = _MAX_BYTES_HELD
    for source, rows, names in zip(sources, summary["rows"], summary["field_names"], strict=True):
        constants = {"file": str(source.path)} if len(sources) > 1 else {}
        all_names |= dict.fromkeys([*constants, *names])
        own_offsets = offsets[first_row : first_row + rows]
        reader = _FieldReader(source, options, first_row, own_offsets, constants, has_fields=bool(names))
        if source.path and names and 0 < reader.size <= bytes_left:
            bytes_left -= reader.size
            with open_bytes(source.path) as file:
                reader.content = file.read(reader.size)
        readers.append(reader)
        first_row += rows
    return Documents(name, records, storage, list(all_names), readers)


@dataclass
class _FieldReader:
    """Reads the fields of one source's rows, in the quickest way that its format allows."""

    source: Source
    options: ReadOptions
    first_row: int  # among the rows of all the sources
    offsets: Ints  # from `_row_offsets`
    constants: dict[str, Any]  # fields that every row gets
    has_fields: bool
    content: bytes | None = None  # of the file, if it is held in memory

    def __post_init__(self) -> None:
        self.size = int(self.offsets[-1, 1]) if len(self.offsets) else 0
        self._stamp = Stamp.of(self.source.path) if self.source.path else None

    def read(self, rows: Ints) -> Iterator[str]:
        """Yields each row's fields as JSON."""
        if not self.has_fields:
            yield from [json.dumps(self.constants)] * len(rows)
            return
        with self._stamp.unchanged() if self._stamp and self.content is None else nullcontext():
            for fields in self._read(rows):
                yield json.dumps(self.constants | _json_safe(fields), ensure_ascii=False, default=str)

    def _read(self, rows: Ints) -> Iterator[Fields]:
        source = self.source
        if source.fields_at:
            yield from source.fields_at(rows)
        elif source.path and source.parse_fields and self.size:
            with open_bytes(source.path) if self.content is None else BytesIO(self.content) as file:
                for row in rows:
                    start, end = self.offsets[row].tolist()
                    file.seek(start)
                    text = file.read(end - start).decode(self.options.codec, self.options.encoding_errors)
                    yield source.parse_fields(text.removeprefix("\ufeff"))
        else:
            yield from (self._all_fields[row] for row in rows)

    @cached_property
    def _all_fields(self) -> list[Fields]:
        return [document.fields for document in self.source.read(Counts())]


def _json_safe(value: Any) -> Any:
    """JSON has no NaN, which is a data frame's missing value, and its keys are strings."""
    if isinstance(value, Mapping):
        return {str(key): _json_safe(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_json_safe, value))
    return None if isinstance(value, float) and not np.isfinite(value) else value
