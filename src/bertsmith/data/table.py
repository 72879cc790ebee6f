"""A table from any source: a `Grid` of cells, or `Records` with named fields."""

import math
import re
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, NamedTuple, Self

from bertsmith.data.cells import as_text, commonest_width, first_rows, is_score, parse_number
from bertsmith.data.formats.delimited import SEPARATOR_NAMES, TOUTIAO_SEPARATOR
from bertsmith.data.headers import Heading, confirm_heading, find_heading, header_key
from bertsmith.errors import InputError
from bertsmith.files.lines import MAX_COLUMNS, too_many_columns
from bertsmith.notes import Counts, Event, option
from bertsmith.options import ReadOptions

FOOTER_ROWS = 4  # a sum, a mean, and a line or two on the source
_TOTAL = re.compile(
    r"(?:(?:grand )?totals?|sum|[合总總] ?[计計]|总和|(?P<mean>average|mean|平均值?))\s?[:：]?", re.I
)

_TITLES = Event("title", "Skipped {counted} above the {detail}.", "title row")
_UNITS = Event("units", "Skipped {counted} of units or names under the header.", "row")
_GUESSED_HEADER = Event("guessed_header", "Took {counted} for a header. If {detail}.", "first row")
_EMPTY = Event("empty_row", "Skipped {counted}.", "empty row")
_REPEATED_HEADER = Event("repeated_header", "Skipped {counted}.", "repeated header")
_TOTALS = Event("totals", "Skipped {counted} of totals, at {detail}.", "row")
_EXTRA_CELLS = Event("extra_cell", "Skipped {counted} past the last column.", "cell")
_STRAY_QUOTE = Event("stray_quote", "{counted} may hold several rows. Look for a stray quote in {detail}.", "text")


class Row(NamedTuple):
    number: int
    cells: list[Any]
    fields: Mapping[str, Any] | None = None  # the record that the cells were taken from


@dataclass(frozen=True, kw_only=True)
class Table(ABC):
    name: str
    kind: str  # the format, as messages name it
    unit: str  # what a row's number counts, such as "line"
    names: list[str] | None
    width: int
    sample: list[list[Any]]  # the first rows
    # Set if the format has chosen the fields itself, so that no option picks a column. Describes that choice.
    fields_used: str | None = None
    annotated: Sequence[str] = ()  # the columns that the format declares to be labels
    label_names: Mapping[str, Sequence[str]] = field(default_factory=dict)  # by column, for numbered labels
    # Random access, for formats that have it: from the text that starts with a row, or by row numbers from 0.
    parse_row: Callable[[str], list[Any] | Mapping[str, Any]] | None = None
    rows_at: Callable[[Iterable[int]], Iterator[Mapping[str, Any]]] | None = None

    @property
    def layout(self) -> str:
        return self.kind

    @cached_property
    def keys(self) -> list[str]:
        """Each column's `header_key`, which is empty if there is no header."""
        return list(map(header_key, self.names or [""] * self.width))

    @property
    def sample_rows(self) -> list[Row]:
        return [Row(number, cells) for number, cells in enumerate(self.sample, 1)]

    def where(self, row: Row) -> str:
        return row.cells[0] if self.unit == "file" else f"{self.name}, {self.unit} {row.number}"

    def title_of(self, column: int) -> str:
        """The column's name, or else its number from 1."""
        return (self.names[column].strip() if self.names else "") or str(column + 1)

    def text(self, row: Row, column: int) -> str:
        if isinstance(row.cells[column], list | dict):
            problem = f"{self.title_of(column)!r} is not a string. Pick another with {option('text_column')}."
            raise InputError(f"{self.where(row)}: {problem}")
        return as_text(row.cells[column])

    def with_all_columns(self) -> Self:
        """The table with the columns that appear only after the first rows, too."""
        return self

    def rows(self, counts: Counts, texts: Sequence[int] = (), others: Sequence[int] = ()) -> Iterator[Row]:
        """Yields the data rows and counts the skipped ones. Each row must have the columns `texts` and `others`."""
        for row in self._rows(counts):
            if texts or others:
                self.check(row, texts, others)
            yield row

    @abstractmethod
    def _rows(self, counts: Counts) -> Iterator[Row]: ...

    @abstractmethod
    def check(self, row: Row, texts: Sequence[int], others: Sequence[int]) -> None: ...


@dataclass(frozen=True, kw_only=True)
class Grid(Table):
    """CSV, TSV, a spreadsheet, or tuples in memory."""

    read: Callable[[], Iterator[tuple[int, list[Any]]]]  # numbered rows, from the start at each call
    heading: Heading
    separator: str | None

    @staticmethod
    def open(
        name: str,
        read: Callable[[], Iterator[tuple[int, list[Any]]]],
        separator: str | None,
        options: ReadOptions,
        wanted: Sequence[str] = (),
    ) -> "Grid":
        """`wanted` are column names to look for."""

        def filled_rows() -> Iterator[tuple[int, list[str]]]:
            return ((number, list(map(as_text, cells))) for number, cells in read() if not _is_empty(cells))

        numbered = first_rows(filled_rows())
        rows = [cells for _, cells in numbered]
        if any(len(cells) > MAX_COLUMNS for cells in rows):
            raise too_many_columns(name)
        width = max(commonest_width(rows), 2 if options.format == "pairs" else 1)

        after_blank = [False]
        for (number, cells), (next_number, _) in pairwise(numbered):
            quoted_newlines = max("".join(cells).count(end) for end in "\r\n") if separator else 0
            after_blank.append(next_number > number + quoted_newlines + 1)
        heading = find_heading(rows, after_blank, width, options.header, wanted)
        if options.header is None:
            heading = confirm_heading(heading, (cells for _, cells in filled_rows()), wanted)
        sample = [cells for cells in rows[heading.rows :] if not _repeats_header(cells, heading.names)]
        return Grid(
            name=name,
            kind={None: "Excel", "\t": "TSV", TOUTIAO_SEPARATOR: "TSV"}.get(separator, "CSV"),
            unit="line" if separator else "row",
            names=heading.names,
            width=len(heading.names) if heading.names else width,
            sample=[cells for cells in sample if not looks_like_totals(cells)] or sample,
            read=read,
            heading=heading,
            separator=separator,
        )

    @property
    def layout(self) -> str:
        return f"{self.kind} {'with' if self.names else 'without'} a header"

    def check(self, row: Row, texts: Sequence[int], others: Sequence[int]) -> None:
        last = max((*texts, *others))
        # Without a header extra cells may be harmless, but a comma in unquoted text cuts that text short.
        allows_extra = not self.names and not (self.kind == "CSV" and self.width - 1 in texts)
        separator = SEPARATOR_NAMES.get(self.separator or "", "cell")
        if len(row.cells) <= last:
            problem = f"there is no column {last + 1}. Add the missing {separator} or remove the line."
        elif not allows_extra and self._has_extra_cells(row):
            problem = f"{len(row.cells)} columns where the table has {self.width}."
            problem += f" Put quotes around a text with a {separator} in it."
        else:
            return
        or_text = "" if others else f" If the file is not a table, pass {option('format', 'text')}."
        raise InputError(f"{self.where(row)}: {problem}{or_text}")

    def rows_inside(self, row: Row) -> list[list[str]]:
        """The lines of a multi-line row, if each has the shape of a whole row, as between two stray quotes."""
        if self.separator is None or self.width < 2 or not any("\n" in cell for cell in row.cells):
            return []
        lines = [line.split(self.separator) for line in self.separator.join(row.cells).split("\n")]
        if len(lines) == 2:
            are_rows = all(sum(bool(cell.strip()) for cell in cells) >= self.width for cells in lines)
        else:
            are_rows = min(map(len, lines)) >= self.width and all(len(cells) == self.width for cells in lines[1:-1])
        return lines if are_rows else []

    def _has_extra_cells(self, row: Row) -> bool:
        return len(row.cells) > self.width and not _is_empty(row.cells[self.width :])

    def _rows(self, counts: Counts) -> Iterator[Row]:
        stray_quote = None
        for row in self._rows_above_totals(counts):
            if self._has_extra_cells(row):
                counts[_EXTRA_CELLS] += len(row.cells) - self.width
            if self.rows_inside(row):
                stray_quote = stray_quote or _STRAY_QUOTE.about(self.where(row))
                counts[stray_quote] += 1
            yield row

    def _rows_above_totals(self, counts: Counts) -> Iterator[Row]:
        footer: deque[Row] = deque()
        for row in self._rows_under_heading(counts):
            footer.append(row)
            if len(footer) > FOOTER_ROWS:
                yield footer.popleft()
        suspects = [row.number for row in footer if looks_like_totals(row.cells)]
        for row in footer:
            above = (other.cells for other in self._rows_under_heading(Counts()) if other.number < suspects[0])
            if row.number in suspects and _adds_up(row.cells, above):
                counts[_TOTALS.about(f"{self.unit} {row.number}")] += 1
            else:
                yield row

    def _rows_under_heading(self, counts: Counts) -> Iterator[Row]:
        counts[_TITLES.about("header" if self.names else "table")] += self.heading.titles
        counts[_UNITS] += self.heading.units
        if self.names and self.heading.guessed:
            shown = ", ".join(self.names)[:40]
            counts[_GUESSED_HEADER.about(f"{shown!r} is data, pass {option('header', False)}")] += 1
        heading_rows = self.heading.rows
        for number, cells in self.read():
            # In a table of one column, `""` is how a writer tells an empty text from a blank line.
            is_empty_text = not heading_rows and len(cells) == self.width == 1
            if _is_empty(cells) and not is_empty_text:
                counts[_EMPTY] += 1
            elif heading_rows:
                heading_rows -= 1
            elif self.width > 1 and _repeats_header(cells, self.names):
                counts[_REPEATED_HEADER] += 1
            else:
                yield Row(number, cells)


def _is_empty(cells: list[Any]) -> bool:
    return not any(map(str.strip, map(as_text, cells)))


def _repeats_header(cells: list[Any], names: list[str] | None) -> bool:
    if names is None or len(cells) != len(names):
        return False
    return all(header_key(as_text(cell)) == header_key(name) for cell, name in zip(cells, names, strict=True))


def looks_like_totals(cells: list[Any]) -> bool:
    """Whether the row is a word such as `Total`, followed only by numbers."""
    filled = [text for text in map(str.strip, map(as_text, cells)) if text]
    return len(filled) > 1 and bool(_TOTAL.fullmatch(filled[0])) and None not in map(_number_in, filled[1:])


def _number_in(cell: Any) -> float | None:
    text = as_text(cell).strip()
    return parse_number(text, marks=".,") if len(text) < 25 and "e" not in text.lower() and is_score(text) else None


def _adds_up(totals: list[Any], above: Iterable[list[Any]]) -> bool:
    """`Average` may be a review too, so a number must be its column's sum, mean or count, and not a value in it."""
    word = next(filter(None, (_TOTAL.fullmatch(as_text(cell).strip()) for cell in totals)))
    claimed = {column: number for column, number in enumerate(map(_number_in, totals)) if number is not None}
    sums, counts = dict.fromkeys(claimed, 0.0), dict.fromkeys(claimed, 0)
    repeated = set()
    for cells in above:
        for column in claimed:
            if column < len(cells) and (value := _number_in(cells[column])) is not None:
                sums[column] += value
                counts[column] += 1
                if value == claimed[column]:
                    repeated.add(column)

    for column, number in claimed.items():
        if column not in repeated and counts[column] >= 2:
            expected = [sums[column] / counts[column]] if word["mean"] else [sums[column], counts[column]]
            rounding = 0.0051 if number % 1 == 0 else 0.051
            if any(math.isclose(number, total, rel_tol=1e-6, abs_tol=rounding) for total in expected):
                return True
    return False


@dataclass(frozen=True, kw_only=True)
class Records(Table):
    """JSON objects, Parquet rows, CoNLL sentences, or dicts in memory. Their fields are the columns."""

    read: Callable[[], Iterator[tuple[int, Mapping[str, Any]]]]  # numbered records, from the start at each call

    @staticmethod
    def open(name: str, kind: str, unit: str, read: Callable[[], Iterator[Any]], **fields: Any) -> "Records":
        """`fields` are the optional ones of `Table`."""
        records = [record for _, record in first_rows(read())]
        names = _field_names(name, records)
        keys = list(map(header_key, names))
        sample = [list(map(_by_key(record).get, keys)) for record in records]
        return Records(
            name=name, kind=kind, unit=unit, names=names, width=len(names), sample=sample, read=read, **fields
        )

    def with_all_columns(self) -> Self:
        records = list(self.read())
        names = _field_names(self.name, (record for _, record in records))
        return replace(self, names=names, width=len(names), read=partial(iter, records))

    def _rows(self, counts: Counts) -> Iterator[Row]:
        keys = self.keys
        for number, record in self.read():
            yield Row(number, list(map(_by_key(record).get, keys)), record)

    def missing_key(self, row: Row, columns: Sequence[int]) -> str | None:
        """The first of these columns that the record does not have, not even as null."""
        for column in columns:
            if row.cells[column] is None and (key := self.keys[column]) not in _by_key(row.fields or {}):
                return key
        return None

    def check(self, row: Row, texts: Sequence[int], others: Sequence[int]) -> None:
        if (key := self.missing_key(row, (*texts, *others))) is not None:
            raise InputError(f"{self.where(row)}: there is no {key!r}. Add it, or remove the {self.unit}.")


def _field_names(table: str, records: Iterable[Mapping[str, Any]]) -> list[str]:
    names: dict[str, str] = {}
    for record in records:
        for name in record:
            names[header_key(str(name))] = str(name)
        if len(names) > MAX_COLUMNS:
            raise too_many_columns(table)
    return list(names.values()) or ["text"]


def _by_key(record: Mapping[str, Any]) -> dict[str, Any]:
    return {header_key(str(name)): cell for name, cell in record.items()}
