"""The documents to search: how files, tables and lists are divided into them, and looking them up by number.

The texts of files are copied into the cache, so that memory holds none. A table's other columns, a document's
"fields", never reach the cache: they are read from the user's file for each hit.
"""

import hashlib
import json
import os
from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from io import BytesIO, TextIOWrapper
from itertools import accumulate, groupby
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bertsmith.data.cells import as_text
from bertsmith.data.files import BeirFolder, data_files, numbered_lines, summarize_paths
from bertsmith.data.formats.prose import MARKUP_SUFFIXES, Prose
from bertsmith.data.headers import distinct_names, header_key
from bertsmith.data.opening import are_texts, may_be_text, open_data_file, open_linked_files, table_in_memory
from bertsmith.data.roles import find_roles
from bertsmith.data.table import Table
from bertsmith.errors import InputError
from bertsmith.files.atomic import write_json
from bertsmith.files.cache import Entry, cached
from bertsmith.files.lines import MAX_TEXT, content_suffix, first_object, open_bytes, read_object, read_objects
from bertsmith.files.paths import Stamp, hash_files, hash_values
from bertsmith.indexing import Ints
from bertsmith.inputs import is_frame
from bertsmith.labels import ColumnSchema
from bertsmith.notes import Counts, Event, Heartbeat, note, warn_counts
from bertsmith.options import ReadOptions
from bertsmith.search.passages import is_page, read_passages

BEIR_ID = "_id"
DIGEST = np.dtype("S16")
# A row with no text has a number, but is not a document. `start` and `size` are in bytes, in the file of texts.
# `line` is 0 but for a text file's document. A passage's text follows its headings, from the character `body`.
_NUMBERS = ("row", "line", "body", "start", "size")
_RECORD = np.dtype([*((name, "<i8") for name in _NUMBERS), ("digest", DIGEST)])
_CACHE_VERSION = 6  # of an entry's files, and of how sources are read into them
# Tables up to this size are held in memory, so that an edit does not stop a search that is under way.
_MAX_BYTES_HELD = 2**25
_NO_TEXT = Event("no_text", "Skipped {counted} with no text.")

Records = NDArray[np.void]
Fields = Mapping[str, Any]


@dataclass(frozen=True)
class Documents:
    name: str
    records: Records  # one for each document
    storage: bytes | Entry  # the texts end to end, or the cache entry that holds them
    field_names: Sequence[str] = ()
    field_readers: Sequence["_FieldReader"] = ()  # one for each source
    stamps: Sequence[Stamp] = ()  # of the user's files
    given_paths: Sequence[Path] = ()  # the files or folders that the user named
    cache_stamps: Sequence[Stamp] = ()

    @staticmethod
    def from_texts(name: str, texts: Iterable[str]) -> "Documents":
        """Keeps even a blank text, so that a document's number is its index in `texts`."""
        file = BytesIO()
        records = _write_texts(file, ((text, row, 0, 0) for row, text in enumerate(texts)))
        return Documents(name, records, file.getvalue())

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
        reader_of = partial(bisect_right, self.field_readers, key=lambda reader: reader.rows.stop)
        for index, own in groupby(rows.tolist(), reader_of):
            reader = self.field_readers[index]
            yield from reader.read(np.array(list(own)) - reader.rows.start)


@dataclass(frozen=True)
class Corpus:
    """Documents that are opened and not yet read. Opening a file reads its start, where most mistakes show."""

    sources: list["_Source"]
    options: ReadOptions
    stamps: Sequence[Stamp] = ()  # of the files, from before they were opened
    given_paths: Sequence[Path] = ()

    @staticmethod
    def from_paths(paths: list[Path], options: ReadOptions) -> "Corpus":
        beir = BeirFolder.find(paths)
        if beir and not options.text_columns:
            note(f"Reading {beir.folder} as a BEIR folder, searching each document's title and text.")
            return Corpus.from_beir(beir, options)
        paths = [beir.corpus] if beir else paths
        files = data_files(paths)
        stamps = list(map(Stamp.of, files))
        return Corpus(_file_sources(files, options), options, stamps, paths)

    @staticmethod
    def from_beir(beir: BeirFolder, options: ReadOptions) -> "Corpus":
        return Corpus([_beir_source(beir.corpus, options)], options, [Stamp.of(beir.corpus)], [beir.folder])

    @staticmethod
    def from_memory(given: Any, options: ReadOptions) -> "Corpus":
        """`given` is a data frame, or a list of strings, dicts or tuples."""
        if is_frame(given):
            table = table_in_memory(given)
        elif all(isinstance(item, str) or not as_text(item) for item in given):  # pandas has NaN for a blank cell
            return Corpus([_list_source(list(map(as_text, given)))], options)
        elif any(all(isinstance(item, kind) for item in given) for kind in (Mapping, list | tuple)):
            table = replace(table_in_memory(given), name="the given list")
        else:
            odd = next(item for item in given if not isinstance(item, str))
            raise InputError(f"Documents are all strings, all dicts or all tuples, and one is {repr(odd)[:60]}.")
        source = _table_source(table, searched_columns(table, options))
        note(f"Reading {table.name} as {source.description}.")
        skipped = Counts()
        rows = list(source.read(skipped))  # so that their fields are not parsed a second time
        warn_counts(skipped)
        return Corpus([_Source(source.name, source.description, lambda _: iter(rows))], options)

    def read(self) -> Documents:
        storage: bytes | Entry
        cache_stamps = []
        if self.stamps:
            storage = self._cache_entry()
            cache_stamps.append(Stamp.of(storage / "texts"))
            records, offsets = np.load(storage / "records.npy"), np.load(storage / "offsets.npy")
            summary = read_object(storage / "summary.json")
        else:
            file = BytesIO()
            records, offsets, summary = self._scan(file)
            storage = file.getvalue()
        name = summarize_paths(source.name for source in self.sources)
        warn_counts(Counts({Event(*event): count for *event, count in summary["skipped"]}))
        if not len(records):
            raise InputError(f"There is no text to search in {name}.")
        readers = list(self._field_readers(offsets, summary))
        self._check_unchanged()
        names = dict.fromkeys(name for reader in readers for name in (*reader.constants, *reader.names))
        return Documents(name, records, storage, list(names), readers, self.stamps, self.given_paths, cache_stamps)

    def _cache_entry(self) -> Entry:
        def build(folder: Path) -> None:
            with (folder / "texts").open("wb") as file:
                records, offsets, summary = self._scan(file)
            self._check_unchanged()
            np.save(folder / "records.npy", records)
            np.save(folder / "offsets.npy", offsets)
            write_json(folder / "summary.json", summary)

        files = [stamp.path for stamp in self.stamps]
        layouts = [source.description for source in self.sources]
        key = hash_values(_CACHE_VERSION, hash_files(files), list(map(str, files)), layouts, asdict(self.options))
        # The cache is pruned later, once the vectors are found, because a renamed file's vectors are still of use.
        return cached("documents", key, build, files, prune=False)

    def _check_unchanged(self) -> None:
        for stamp in self.stamps:
            stamp.check()

    def _scan(self, file: IO[bytes]) -> tuple[Records, Ints, dict[str, Any]]:
        """Writes the texts to `file`. Returns their records, the sources' `_row_offsets` joined, and a summary."""
        skipped = Counts()
        offsets: list[Ints] = []
        sources: list[tuple[int, int, list[str]]] = []  # each one's number of rows and of offsets, and its fields

        def numbered_texts() -> Iterator[tuple[str, int, int, int]]:
            row = 0
            for source in self.sources:
                lines = array("q")
                names: dict[str, None] = {}
                for text, fields, line, body in source.read(skipped):
                    if text.strip():
                        names |= dict.fromkeys(fields)
                        yield text, row, line if source.is_text else 0, body
                    else:
                        skipped[_NO_TEXT] += 1
                    lines.append(line)
                    row += 1
                offsets.append(_row_offsets(source, np.frombuffer(lines, np.int64), self.options.codec))
                sources.append((len(lines), len(offsets[-1]), list(names)))

        records = _write_texts(file, numbered_texts())
        summary = {"sources": sources, "skipped": [[*event, count] for event, count in skipped.items()]}
        return records, np.concatenate(offsets), summary

    def _field_readers(self, offsets: Ints, summary: dict[str, Any]) -> Iterator["_FieldReader"]:
        rows = range(0)
        bytes_left = _MAX_BYTES_HELD
        for source, (row_count, offset_count, names) in zip(self.sources, summary["sources"], strict=True):
            rows = range(rows.stop, rows.stop + row_count)
            own_offsets, offsets = offsets[:offset_count], offsets[offset_count:]
            constants = {"file": str(source.path)} if len(self.sources) > 1 else {}
            stamp = Stamp.of(source.path) if source.path else None
            reader = _FieldReader(source, self.options, rows, own_offsets, names, constants, stamp)
            if source.path and names and offset_count and own_offsets[-1] <= bytes_left:
                bytes_left -= int(own_offsets[-1])
                with open_bytes(source.path) as file:
                    reader.content = file.read(own_offsets[-1])
            yield reader


def _write_texts(file: IO[bytes], texts: Iterable[tuple[str, int, int, int]]) -> Records:
    """Each text comes with the `row`, `line` and `body` of its record."""
    numbers = array("q")
    digests = bytearray()
    heartbeat = Heartbeat("Read", "document")
    for text, *place in texts:
        content = text.encode(errors="surrogatepass")
        numbers.extend((*place, file.tell(), len(content)))
        digests += hashlib.sha256(content).digest()[: DIGEST.itemsize]
        file.write(content)
        heartbeat.add()
    records = np.empty(len(numbers) // len(_NUMBERS), _RECORD)
    for column, name in enumerate(_NUMBERS):
        records[name] = np.frombuffer(numbers, np.int64)[column :: len(_NUMBERS)]
    records["digest"] = np.frombuffer(digests, DIGEST)
    return records


def _row_offsets(source: "_Source", lines: Ints, codec: str) -> Ints:
    """Returns the byte at which each of these lines starts, and the file's size. Empty if rows cannot be sought."""
    has_ascii_newlines = b"a\n".decode(codec, "replace") == "a\n"
    if not (source.path and source.parse_fields and has_ascii_newlines):
        return np.empty(0, np.int64)
    # In Latin-1 a character is a byte, and lines end where the readers end them.
    with TextIOWrapper(open_bytes(source.path), "latin-1", newline="") as file:
        line_starts = np.frombuffer(array("q", accumulate(map(len, file), initial=0)), np.int64)
    return np.append(line_starts[lines - 1], line_starts[-1])


@dataclass
class _FieldReader:
    """Reads the fields of one source's rows, in the quickest way that its format allows."""

    source: "_Source"
    options: ReadOptions
    rows: range  # among the rows of all the sources
    offsets: Ints  # from `_row_offsets`
    names: list[str]  # of the fields
    constants: dict[str, Any]  # further fields that every row gets
    stamp: Stamp | None
    content: bytes | None = None  # of the file, if it is held in memory

    def read(self, rows: Ints) -> Iterator[str]:
        """Yields each row's fields as JSON."""
        if not self.names:
            yield from [json.dumps(self.constants)] * len(rows)
            return
        with self.stamp.unchanged() if self.stamp and self.content is None else nullcontext():
            for fields in self._read(rows):
                yield json.dumps(self.constants | _json_safe(fields), ensure_ascii=False, default=str)

    def _read(self, rows: Ints) -> Iterator[Fields]:
        source = self.source
        if source.fields_at:
            yield from source.fields_at(rows)
        elif source.path and source.parse_fields and len(self.offsets):
            with open_bytes(source.path) if self.content is None else BytesIO(self.content) as file:
                for row in rows:
                    start, end = self.offsets[row : row + 2].tolist()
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


class _Document(NamedTuple):
    text: str
    fields: Fields  # the columns of its row that are not searched
    line: int = 0  # on which it starts
    body: int = 0  # the character at which a passage starts, after its headings


@dataclass(frozen=True)
class _Source:
    """The documents of one file, table or list."""

    name: str
    description: str  # of how it is read
    read: Callable[[Counts], Iterator[_Document]]  # counts the rows that it skips
    path: Path | None = None
    # Random access to fields, if the format allows: from a row's own lines, or by the rows' numbers from 0.
    parse_fields: Callable[[str], Fields] | None = None
    fields_at: Callable[[Iterable[int]], Iterator[Fields]] | None = None
    is_text: bool = False  # and not a table


def _file_sources(files: list[Path], options: ReadOptions) -> list[_Source]:
    if len(files) > 1 and (table := open_linked_files(files, options)):
        source = _table_source(table, searched_columns(table, options))
        note(f"Reading {table.name} as {source.description}.")
        return [source]
    is_folder_of_texts = len(files) > 1 and are_texts(files, options)
    sources = []
    for path in files:
        if may_be_text(path) and (is_folder_of_texts or _has_markup(path, options)):
            sources.append(_passage_source(path, options))
            continue
        data = open_data_file(path, options)
        if isinstance(data, Table):
            sources.append(replace(_table_source(data, searched_columns(data, options)), path=path))
        else:
            sources.append(_text_source(data))
    for description in dict.fromkeys(source.description for source in sources):
        names = [source.name for source in sources if source.description == description]
        note(f"Reading {summarize_paths(names)} as {description}.")
    return sources


def _list_source(texts: list[str]) -> _Source:
    if texts and all(map(os.path.isfile, texts)):
        raise InputError(
            "Each of these strings names a file, and a string in a list is never opened. To search the files, "
            'give each as a pathlib.Path. To search their names, give each as {"text": name}.'
        )
    documents = [_Document(check_length(text, f"Document {row}"), {}) for row, text in enumerate(texts)]
    return _Source("the given list", "texts", lambda _: iter(documents))


def searched_columns(table: Table, options: ReadOptions) -> list[int]:
    """Returns the columns that the user named, or else the text with its title, or the first of a pair."""
    schema = ColumnSchema(sides=1 if options.text_columns else None)
    return find_roles(table, options, schema, labelled=False).segments[0] if table.sample else [0]


def _table_source(table: Table, columns: Sequence[int]) -> _Source:
    names = distinct_names(name.strip() for name in table.names or [""] * table.width)
    titles = list(map(table.title_of, columns))
    searched = set(map(header_key, titles))

    def other_columns(row: list[Any] | Fields) -> Fields:
        if isinstance(row, list):
            cells = [*row, *[""] * (len(names) - len(row))]
            return {name: as_text(cells[column]) for column, name in enumerate(names) if column not in columns}
        return {str(key): cell for key, cell in row.items() if header_key(str(key)) not in searched}

    def read(skipped: Counts) -> Iterator[_Document]:
        for row in table.rows(skipped, columns):
            text = " ".join(filter(None, (table.text(row, column) for column in columns)))
            fields = other_columns(row.cells if row.fields is None else row.fields)
            yield _Document(check_length(text, table.where(row)), fields, row.number)

    parse_row, rows_at = table.parse_row, table.rows_at
    return _Source(
        table.name,
        f"{table.layout}, searching column{'s' * (len(columns) > 1)} {' and '.join(titles)}",
        read,
        parse_fields=(lambda lines: other_columns(parse_row(lines))) if parse_row else None,
        fields_at=(lambda numbers: map(other_columns, rows_at(numbers))) if rows_at else None,
    )


def _text_source(prose: Prose) -> _Source:
    path, options = prose.path, prose.options

    def read_by_line(skipped: Counts) -> Iterator[_Document]:
        for number, line in numbered_lines(path, options):
            yield _Document(check_length(line.removesuffix("\n"), f"{path}, line {number}"), {}, number)

    def read_by_paragraph(skipped: Counts) -> Iterator[_Document]:
        text = ""
        lines = prose.opening_lines()
        line = 0
        for paragraph, opens_document in prose.paragraphs(skipped):
            if opens_document:
                if text:
                    yield _Document(text.strip(), {}, line)
                text, line = "", next(lines)
            text = check_length(text + paragraph, f"{path}, line {line}")
        if text:
            yield _Document(text.strip(), {}, line)

    if prose.has_paragraphs():
        return _Source(str(path), prose.description, read_by_paragraph, path, is_text=True)
    return _Source(str(path), "one document a line", read_by_line, path, is_text=True)


def _has_markup(path: Path, options: ReadOptions) -> bool:
    if content_suffix(path) in MARKUP_SUFFIXES and not (options.format or options.text_columns):
        return True
    return is_page(path, options)


def _passage_source(path: Path, options: ReadOptions) -> _Source:
    """A passage is searched with its headings, which often say what it is about."""

    def read(skipped: Counts) -> Iterator[_Document]:
        for text, line, headings in read_passages(path, options):
            context = "".join(f"{heading}\n" for heading in headings)
            yield _Document(check_length(context + text, f"{path}, line {line}"), {}, line, len(context))

    return _Source(str(path), "passages, cut at headings and paragraphs", read, path, is_text=True)


def _beir_source(corpus: Path, options: ReadOptions) -> _Source:
    """A document is its title and its text, as in BEIR's own evaluation."""

    def read(skipped: Counts) -> Iterator[_Document]:
        for line, fields in read_beir_objects(corpus, options):
            text = f"{as_text(fields.get('title'))} {as_text(fields.pop('text'))}".strip()
            yield _Document(check_length(text, f"{corpus}, line {line}"), fields, line)

    def parse_fields(lines: str) -> Fields:
        return {key: value for key, value in _with_string_id(first_object(lines)).items() if key != "text"}

    return _Source(str(corpus), "BEIR", read, corpus, parse_fields)


def read_beir_objects(path: Path, options: ReadOptions) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yields the number and the object of each line of a BEIR corpus, or of its queries."""
    remedy = "A BEIR file has one whole object a line."
    for line, fields in read_objects(path, options.codec, options.encoding_errors, remedy):
        for key in (BEIR_ID, "text"):
            if key not in fields or isinstance(fields[key], list | dict):
                raise InputError(f"{path}, line {line}: there is no string {key!r}, which each BEIR line needs.")
        yield line, _with_string_id(fields)


def _with_string_id(fields: dict[str, Any]) -> dict[str, Any]:
    return fields | {BEIR_ID: as_text(fields[BEIR_ID]).strip()}


def check_length(text: str, where: str) -> str:
    if len(text) > MAX_TEXT:
        raise InputError(f"{where}: a document may have up to {MAX_TEXT:,} characters. Split it.")
    return text
