"""The text columns of a table: CSV, TSV or JSON Lines."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from bertsmith.errors import InputError
from bertsmith.files.columns import choose_text_columns, header_key, looks_like_header
from bertsmith.files.delimited import SEPARATOR_NAMES, Dialect, find_dialect, read_cells
from bertsmith.files.json_files import read_objects
from bertsmith.files.options import ReadOptions

Row = TypeVar("Row")
_SAMPLE_ROWS, _SAMPLE_CHARACTERS = 200, 2**20
_MOST_TITLE_ROWS = 10


def first_rows(rows: Iterable[Row]) -> list[Row]:
    """A bounded sample to infer a file's layout from."""
    sample, size = [], 0
    for row in islice(rows, _SAMPLE_ROWS):
        sample.append(row)
        size += len(repr(row))
        if size > _SAMPLE_CHARACTERS:
            break
    return sample


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _describe(labels: list[str]) -> str:
    return f"text in column {labels[0]}" if len(labels) == 1 else f"pairs in columns {labels[0]} and {labels[1]}"


@dataclass(frozen=True)
class DelimitedTable:
    path: Path
    encoding: str
    dialect: Dialect
    names: list[str] | None
    title_rows: int
    width: int
    columns: tuple[int, ...]

    @staticmethod
    def open(path: Path, separator: str, options: ReadOptions) -> "DelimitedTable":
        dialect = find_dialect(path, options.encoding, separator)
        rows = first_rows(cells for _, cells in read_cells(path, options.encoding, dialect) if _filled(cells))
        widths = Counter(len(cells) for cells in rows)
        width = max(widths, key=lambda size: (widths[size], size), default=1)
        wanted = options.text_columns or (("1", "2") if options.format == "pairs" else ())
        width = max(width, 2) if options.format == "pairs" else width

        title_rows, names = _find_header(rows, width, options.header, wanted)
        body = rows[title_rows + 1 :] if names else rows
        width = len(names) if names else width
        columns = choose_text_columns(path, names, body, width, wanted) if body else (0,)
        return DelimitedTable(path, options.encoding, dialect, names, title_rows, width, columns)

    @property
    def description(self) -> str:
        labels = [self.names[index].strip() if self.names else str(index + 1) for index in self.columns]
        kind = "TSV" if self.dialect.separator == "\t" else "CSV"
        return f"{kind} {'with' if self.names else 'without'} a header, {_describe(labels)}"

    def rows(self, skipped: Counter[str]) -> Iterator[list[str]]:
        separator = SEPARATOR_NAMES[self.dialect.separator]
        skipped["title rows above the header"] += self.title_rows
        heading = self.title_rows + bool(self.names)
        for line, cells in read_cells(self.path, self.encoding, self.dialect):
            # In a table of one column, `""` is how a writer tells an empty text from a blank line.
            if not _filled(cells) and (heading or not len(cells) == self.width == 1):
                skipped["empty rows"] += 1
                continue
            if heading:
                heading -= 1
                continue
            if len(cells) <= max(self.columns):
                raise InputError(
                    f"{self.path}, line {line}: there is no column {max(self.columns) + 1}. Add the missing "
                    f"{separator} or remove the line. If the file is not a table, pass --format text."
                )
            if any(map(str.strip, cells[self.width :])):
                # Without a header more columns may be harmless, but a comma in unquoted text cuts that text short.
                if self.names or (self.dialect.separator != "\t" and self.width - 1 in self.columns):
                    raise InputError(
                        f"{self.path}, line {line}: {len(cells)} columns where the table has {self.width}. Put "
                        f"quotes around a text with a {separator} in it, or pass --format text if it is no table."
                    )
                skipped["surplus columns"] += len(cells) - self.width
            yield [cells[index] for index in self.columns]


def _find_header(
    rows: list[list[str]], width: int, header: bool | None, wanted: tuple[str, ...]
) -> tuple[int, list[str] | None]:
    """The number of title rows, and the header under them."""
    if header is False or not rows:
        return 0, None
    # A title fills one cell of its row.
    titles = next((n for n, cells in enumerate(rows[: _MOST_TITLE_ROWS + 1]) if _filled(cells) > 1), 0)
    places = [n for n in dict.fromkeys((titles if width > 1 else 0, 0)) if len(rows[n]) >= min(width, 2)]
    for index in places:
        if looks_like_header(rows[index], rows[index + 1 :], wanted):
            return index, rows[index]
    if not header or not places:
        return 0, None
    # A first row that opens with an empty cell is no title: pandas writes it over its index and one column.
    index = max(places) if rows[0][0].strip() else min(places)
    return index, rows[index]


@dataclass(frozen=True)
class JsonTable:
    path: Path
    encoding: str
    columns: tuple[str, ...]

    @staticmethod
    def open(path: Path, options: ReadOptions) -> "JsonTable":
        objects = [_by_key(value) for _, value in first_rows(read_objects(path, options.encoding))]
        names = list(dict.fromkeys(key for value in objects for key in value))
        if not names:
            return JsonTable(path, options.encoding, ("text",))
        rows = [[cell if isinstance(cell := value.get(name), str) else "" for name in names] for value in objects]
        columns = choose_text_columns(path, names, rows, len(names), options.text_columns)
        return JsonTable(path, options.encoding, tuple(names[index] for index in columns))

    @property
    def description(self) -> str:
        return f"JSON Lines, {_describe(list(self.columns))}"

    def rows(self, skipped: Counter[str]) -> Iterator[list[str]]:
        for line, value in read_objects(self.path, self.encoding):
            fields = _by_key(value)
            yield [self._text(fields, name, line) for name in self.columns]

    def _text(self, fields: dict[str, Any], name: str, line: int) -> str:
        if name not in fields:
            raise InputError(f"{self.path}, line {line}: there is no {name!r}. Add it, or remove the line.")
        if isinstance(fields[name], list | dict):
            raise InputError(
                f"{self.path}, line {line}: {name!r} is not a string. Pick another with --text-column."
            )
        return "" if fields[name] is None else str(fields[name])


def _by_key(value: dict[str, Any]) -> dict[str, Any]:
    return {header_key(key): cell for key, cell in value.items()}


Table = DelimitedTable | JsonTable
