"""The documents in users' tables, corpora and lists, one at a time."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby, islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple

from bertsmith.data.cells import as_text
from bertsmith.data.columns import Columns, prose_columns
from bertsmith.data.files import data_files, summarize_paths
from bertsmith.data.formats.prose import Prose
from bertsmith.data.headers import distinct_names, header_key
from bertsmith.data.opening import open_data_file, open_files_as_one, table_in_memory
from bertsmith.data.roles import find_roles
from bertsmith.data.table import Table
from bertsmith.data.tables.columns import listing
from bertsmith.errors import InputError
from bertsmith.files.lines import MAX_TEXT, read_lines
from bertsmith.files.paths import user_path
from bertsmith.inputs import is_frame
from bertsmith.notes import note, warn
from bertsmith.options import ReadOptions

# Plain text has a blank line between documents if one comes this often. Otherwise each line is a document.
_LINES_A_DOCUMENT = 50
_SAMPLE_LINES = 500
_QUESTION_HEADERS = [("query",), ("question",), ("问题",)]


Fields = Mapping[str, Any]


class Document(NamedTuple):
    text: str
    fields: Fields  # its row's other columns
    line: int = 0  # on which its row starts


@dataclass(frozen=True)
class Part:
    """The documents of one file, or of one table or list."""

    read: Callable[[Counter[str]], Iterator[Document]]  # counts what it leaves out, by reason
    layout: str = ""  # how it is read, in words
    path: Path | None = None
    # Ways to a row's fields that need not read the rows before it: from its lines, or by its number from 0.
    fields_in: Callable[[str], Fields] | None = None
    fields_at: Callable[[Iterable[int]], Iterator[Fields]] | None = None
    shared_fields: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class DocumentSource:
    name: str
    parts: Sequence[Part]
    files: Sequence[Path] = ()  # none for documents in memory
    origin: Sequence[str] = ()  # the files or folders that the user named

    @property
    def layout(self) -> list[str]:
        return list(dict.fromkeys(part.layout for part in self.parts))


def as_paths(given: Any) -> list[Path]:
    """Empty for documents in memory. A string is a path, and a list of strings is a list of texts."""
    if isinstance(given, str | os.PathLike):
        return [user_path(given)]
    if isinstance(given, list | tuple) and all(isinstance(item, os.PathLike) for item in given):
        return list(map(user_path, given))
    return []


def open_files(paths: Sequence[Path], options: ReadOptions) -> DocumentSource:
    """Looks at the start of every file, so that most mistakes show early."""
    files = data_files(paths)
    name = summarize_paths(list(map(str, files)))
    origin = [str(path.absolute()) for path in paths]
    if len(files) > 1 and (table := open_files_as_one(files, options, labelled=False)):
        note(f"Reading {table.name} as {table.kind}; a file is one document.")
        columns = ((table.names or []).index("text"),)
        return DocumentSource(table.name, [_table_part(table, columns, table.kind)], files, origin)

    parts = [_open_file(path, options) for path in files]
    if len(parts) > 1:
        parts = [replace(part, shared_fields={"file": str(part.path)}) for part in parts]
    source = DocumentSource(name, parts, files, origin)
    for layout in source.layout:
        note(f"Reading {summarize_paths([str(part.path) for part in parts if part.layout == layout])} as {layout}.")
    return source


def open_in_memory(given: Any, options: ReadOptions) -> DocumentSource:
    """A data frame, or a list of strings, dicts or tuples."""
    if is_frame(given):
        return _open_table(table_in_memory(given), options)
    if all(isinstance(item, str) or not as_text(item) for item in given):  # pandas has NaN for a blank cell
        given = list(map(as_text, given))
        if given and all(map(os.path.isfile, given)):
            raise InputError(
                "Each of these strings names a file, and a string in a list is never opened. To search the files, "
                'give each as a pathlib.Path. To search their names, give each as {"text": name}.'
            )
        return DocumentSource("the given list", [Part(partial(_listed_documents, given))])
    if not any(all(isinstance(item, kind) for item in given) for kind in (Mapping, list | tuple)):
        odd = next(item for item in given if not isinstance(item, str))
        raise InputError(f"Documents are all strings, all dicts or all tuples, and one is {repr(odd)[:60]}.")
    return _open_table(replace(table_in_memory(given), name="the given list"), options)


def _listed_documents(texts: Iterable[str], skipped: Counter[str]) -> Iterator[Document]:
    for row, text in enumerate(texts):
        yield Document(within_limit(text, f"Document {row}"), {})


def _open_file(path: Path, options: ReadOptions) -> Part:
    data = open_data_file(path, options)
    if isinstance(data, Table):
        return replace(_searched_table(data, options), path=path)
    for doubt in data.doubts:
        warn(doubt.replace("{}", str(path), 1))
    if data.wiki or (options.format != "text" and _has_blank_lines_between_documents(data)):
        return Part(partial(_prose_documents, data), data.description, path)
    return Part(partial(_line_documents, data), "one document a line", path)


def _open_table(table: Table, options: ReadOptions) -> DocumentSource:
    part = _searched_table(table, options)
    note(f"Reading {table.name} as {part.layout}.")
    return DocumentSource(table.name, [part])


def _searched_table(table: Table, options: ReadOptions) -> Part:
    columns = searched_columns(table, options)
    titles = " and ".join(map(table.title_of, columns))
    return _table_part(table, columns, f"{table.layout}, searching column{'s' * (len(columns) > 1)} {titles}")


def searched_columns(table: Table, options: ReadOptions) -> tuple[int, ...]:
    """Those that --text-column names. By default the column of text, or the questions of a table of pairs."""
    if not table.sample:
        return (0,)
    columns = Columns(table, table.sample_rows, strings_only=True)
    if options.text_columns:
        return tuple(columns.find(name).index for name in options.text_columns)
    try:
        return find_roles(table, table.sample_rows, options, None, labelled=False).texts[:1]
    except InputError:
        if questions := columns.named(_QUESTION_HEADERS):
            return (questions[0].index,)
        raise InputError(
            f"{table.name}: which column is to be searched? Pass --text-column. Several are searched as one text. "
            f"The candidates are {listing(prose_columns(columns.all) or columns.all)}."
        ) from None


def query_column(table: Table) -> int:
    named = Columns(table, table.sample_rows, strings_only=True).named(_QUESTION_HEADERS)
    try:
        return named[0].index if named else searched_columns(table, ReadOptions())[0]
    except InputError:
        raise InputError(f"{table.name}: which column holds the queries? Give it the header query.") from None


def _table_part(table: Table, columns: Sequence[int], layout: str) -> Part:
    names = distinct_names(name.strip() for name in table.names or [""] * table.width)
    searched = {header_key(table.title_of(column)) for column in columns}

    def fields_of(row: list[Any] | Fields) -> Fields:
        if isinstance(row, list):
            cells = [*row, *[""] * (len(names) - len(row))]
            return {name: as_text(cells[column]) for column, name in enumerate(names) if column not in columns}
        return {str(key): cell for key, cell in row.items() if header_key(str(key)) not in searched}

    def read(skipped: Counter[str]) -> Iterator[Document]:
        for row in table.rows(skipped, columns):
            text = " ".join(filter(None, (table.text(row, column) for column in columns)))
            fields = fields_of(row.cells if row.fields is None else row.fields)
            yield Document(within_limit(text, table.where(row)), fields, row.number)

    parse_row, rows_at = table.parse_row, table.rows_at
    return Part(
        read,
        layout,
        fields_in=(lambda lines: fields_of(parse_row(lines))) if parse_row else None,
        fields_at=(lambda numbers: map(fields_of, rows_at(numbers))) if rows_at else None,
    )


def _lines_of(prose: Prose) -> Iterator[tuple[int, str]]:
    return read_lines(prose.path, prose.options.codec, prose.options.encoding_errors)


def _has_blank_lines_between_documents(prose: Prose) -> bool:
    lines = islice(_lines_of(prose), _SAMPLE_LINES)
    numbers = [number for number, line in lines if line.strip()]
    breaks = sum(after > before + 1 for before, after in pairwise(numbers))
    return breaks > 0 and len(numbers) <= _LINES_A_DOCUMENT * (breaks + 1)


def _line_documents(prose: Prose, skipped: Counter[str]) -> Iterator[Document]:
    for number, line in _lines_of(prose):
        yield Document(within_limit(line.removesuffix("\n"), f"{prose.path}, line {number}"), {})


def _prose_documents(prose: Prose, skipped: Counter[str]) -> Iterator[Document]:
    def numbered() -> Iterator[tuple[int, str]]:
        number = 0
        for paragraph, opens_document in prose.paragraphs(skipped):
            number += opens_document
            yield number, paragraph

    for number, paragraphs in groupby(numbered(), key=lambda item: item[0]):
        parts = []
        size = 0
        for _, paragraph in paragraphs:
            parts.append(paragraph)
            size += len(paragraph)
            if size > MAX_TEXT:
                raise _too_long(f"{prose.path}, document {number}")
        yield Document("".join(parts).strip(), {})


def within_limit(text: str, where: str) -> str:
    if len(text) > MAX_TEXT:
        raise _too_long(where)
    return text


def _too_long(where: str) -> InputError:
    return InputError(f"{where}: a document may have up to {MAX_TEXT:,} characters. Split it.")
