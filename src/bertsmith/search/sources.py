"""How each kind of source is divided into documents: a table, a text file, a BEIR corpus or a list."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple

from bertsmith.data.cells import as_text
from bertsmith.data.columns import Columns, describe_columns, prose_columns
from bertsmith.data.files import numbered_lines, summarize_paths
from bertsmith.data.formats.prose import Prose, warn_if_not_prose
from bertsmith.data.headers import distinct_names, header_key
from bertsmith.data.opening import open_data_file, open_files_as_one, table_in_memory
from bertsmith.data.roles import find_roles
from bertsmith.data.table import Table
from bertsmith.errors import InputError
from bertsmith.files.lines import MAX_TEXT, first_object, read_objects
from bertsmith.inputs import is_frame
from bertsmith.notes import Counts, note, option
from bertsmith.options import ReadOptions

BEIR_ID = "_id"
_QUERY_HEADERS = [("query",), ("question",), ("问题",)]
# Blank lines separate a text file's documents if one comes this often. Otherwise each line is a document.
_MAX_LINES_PER_DOCUMENT = 50
_SAMPLE_LINES = 500

Fields = Mapping[str, Any]


class Document(NamedTuple):
    text: str
    fields: Fields  # the columns of its row that are not searched
    line: int = 0  # on which its row starts


@dataclass(frozen=True)
class Source:
    """The documents of one file, table or list."""

    name: str
    description: str  # of how it is read
    read: Callable[[Counts], Iterator[Document]]  # counts the rows that it skips
    path: Path | None = None
    # Random access to fields, if the format allows: from a row's own lines, or by the rows' numbers from 0.
    parse_fields: Callable[[str], Fields] | None = None
    fields_at: Callable[[Iterable[int]], Iterator[Fields]] | None = None


def file_sources(files: list[Path], options: ReadOptions) -> list[Source]:
    """Looks at the start of every file, so that most mistakes show early."""
    if len(files) > 1 and (table := open_files_as_one(files, options, labelled=False)):
        note(f"Reading {table.name} as {table.kind}; a file is one document.")
        return [_table_source(table, [(table.names or []).index("text")])]
    sources = []
    for path in files:
        data = open_data_file(path, options)
        if isinstance(data, Table):
            sources.append(replace(_table_source(data, _searched_columns(data, options)), path=path))
        else:
            sources.append(_text_source(data))
    for description in dict.fromkeys(source.description for source in sources):
        paths = [source.name for source in sources if source.description == description]
        note(f"Reading {summarize_paths(paths)} as {description}.")
    return sources


def memory_source(given: Any, options: ReadOptions) -> Source:
    """`given` is a data frame, or a list of strings, dicts or tuples."""
    if is_frame(given):
        table = table_in_memory(given)
    elif all(isinstance(item, str) or not as_text(item) for item in given):  # pandas has NaN for a blank cell
        return _list_source(list(map(as_text, given)))
    elif any(all(isinstance(item, kind) for item in given) for kind in (Mapping, list | tuple)):
        table = replace(table_in_memory(given), name="the given list")
    else:
        odd = next(item for item in given if not isinstance(item, str))
        raise InputError(f"Documents are all strings, all dicts or all tuples, and one is {repr(odd)[:60]}.")
    source = _table_source(table, _searched_columns(table, options))
    note(f"Reading {table.name} as {source.description}.")
    return source


def _list_source(texts: list[str]) -> Source:
    if texts and all(map(os.path.isfile, texts)):
        raise InputError(
            "Each of these strings names a file, and a string in a list is never opened. To search the files, "
            'give each as a pathlib.Path. To search their names, give each as {"text": name}.'
        )
    documents = [Document(check_length(text, f"Document {row}"), {}) for row, text in enumerate(texts)]
    return Source("the given list", "texts", lambda _: iter(documents))


def _searched_columns(table: Table, options: ReadOptions) -> tuple[int, ...]:
    """Returns the columns that the user named, or else the column of text, or the questions of a table of pairs."""
    if not table.sample:
        return (0,)
    columns = Columns(table, table.sample_rows, strings_only=True)
    if options.text_columns:
        return tuple(columns.find(name).index for name in options.text_columns)
    try:
        return find_roles(table, table.sample_rows, options, None, labelled=False).texts[:1]
    except InputError:
        if questions := columns.named(_QUERY_HEADERS):
            return (questions[0].index,)
        raise InputError(
            f"{table.name}: which column is to be searched? Pass {option('text_column')}. Several are searched as "
            f"one text. The candidates are {describe_columns(prose_columns(columns.all) or columns.all)}."
        ) from None


def query_column(table: Table) -> int:
    named = Columns(table, table.sample_rows, strings_only=True).named(_QUERY_HEADERS)
    try:
        return named[0].index if named else _searched_columns(table, ReadOptions())[0]
    except InputError:
        raise InputError(f"{table.name}: which column holds the queries? Give it the header query.") from None


def _table_source(table: Table, columns: Sequence[int]) -> Source:
    names = distinct_names(name.strip() for name in table.names or [""] * table.width)
    titles = list(map(table.title_of, columns))
    searched = set(map(header_key, titles))

    def other_columns(row: list[Any] | Fields) -> Fields:
        if isinstance(row, list):
            cells = [*row, *[""] * (len(names) - len(row))]
            return {name: as_text(cells[column]) for column, name in enumerate(names) if column not in columns}
        return {str(key): cell for key, cell in row.items() if header_key(str(key)) not in searched}

    def read(skipped: Counts) -> Iterator[Document]:
        for row in table.rows(skipped, columns):
            text = " ".join(filter(None, (table.text(row, column) for column in columns)))
            fields = other_columns(row.cells if row.fields is None else row.fields)
            yield Document(check_length(text, table.where(row)), fields, row.number)

    parse_row, rows_at = table.parse_row, table.rows_at
    return Source(
        table.name,
        f"{table.layout}, searching column{'s' * (len(columns) > 1)} {' and '.join(titles)}",
        read,
        parse_fields=(lambda lines: other_columns(parse_row(lines))) if parse_row else None,
        fields_at=(lambda numbers: map(other_columns, rows_at(numbers))) if rows_at else None,
    )


def _text_source(prose: Prose) -> Source:
    path, options = prose.path, prose.options
    warn_if_not_prose([prose])

    def read_by_line(skipped: Counts) -> Iterator[Document]:
        for number, line in numbered_lines(path, options):
            yield Document(check_length(line.removesuffix("\n"), f"{path}, line {number}"), {})

    if prose.wiki or (options.format != "text" and _has_blank_separators(numbered_lines(path, options))):
        return Source(str(path), prose.description, partial(_read_by_paragraph, prose), path)
    return Source(str(path), "one document a line", read_by_line, path)


def _has_blank_separators(lines: Iterable[tuple[int, str]]) -> bool:
    numbers = [number for number, line in islice(lines, _SAMPLE_LINES) if line.strip()]
    gaps = sum(after > before + 1 for before, after in pairwise(numbers))
    return gaps > 0 and len(numbers) <= _MAX_LINES_PER_DOCUMENT * (gaps + 1)


def _read_by_paragraph(prose: Prose, skipped: Counts) -> Iterator[Document]:
    text = ""
    number = 0
    for paragraph, opens_document in prose.paragraphs(skipped):
        if opens_document and text:
            yield Document(text.strip(), {})
            text = ""
        number += opens_document
        text += paragraph
        check_length(text, f"{prose.path}, document {number}")
    if text:
        yield Document(text.strip(), {})


def beir_source(corpus: Path, options: ReadOptions) -> Source:
    """A document is its title and its text, as in BEIR's own evaluation."""

    def read(skipped: Counts) -> Iterator[Document]:
        for line, fields in read_beir_objects(corpus, options):
            text = f"{as_text(fields.get('title'))} {as_text(fields.pop('text'))}".strip()
            yield Document(check_length(text, f"{corpus}, line {line}"), fields, line)

    def parse_fields(lines: str) -> Fields:
        return {key: value for key, value in _with_string_id(first_object(lines)).items() if key != "text"}

    return Source(str(corpus), "BEIR", read, corpus, parse_fields)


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
