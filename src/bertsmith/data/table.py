"""A table from any source: a `Grid` of cells, or `Records` with named fields."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from itertools import pairwise
from typing import Any, NamedTuple, Self

from bertsmith.data.cells import as_integer, as_text, commonest_width, first_rows
from bertsmith.data.formats.delimited import SEPARATOR_NAMES, TOUTIAO_SEPARATOR
from bertsmith.data.headers import header_key
from bertsmith.data.heading import TOTAL, Heading, Summary, are_totals, find_heading
from bertsmith.errors import InputError
from bertsmith.files.lines import MAX_COLUMNS, too_many_columns
from bertsmith.notes import Counts, Event, option
from bertsmith.options import ReadOptions

_EMPTY = Event("empty_row", "Found {counted}.", "empty row")
_TITLES = Event("title", "Skipped {counted} above the {detail}.", "title row")
_UNITS = Event("units", "Skipped {counted} of units or names under the header.", "row")
_REPEATED_HEADER = Event("repeated_header", "Skipped {counted}.", "repeated header")
_TOTALS = Event("totals", "Skipped {counted} of totals.", "row")
_EXTRA_CELLS = Event("extra_cell", "Skipped {counted} past the last column.", "cell")


class Row(NamedTuple):
    number: int
    cells: list[Any]
    fields: Mapping[str, Any] | None = None  # the record that the cells were taken from
    is_data: bool = True  # unlike totals or a repeated header, which only keep their place


@dataclass(frozen=True, kw_only=True)
class Table(ABC):
    name: str
    kind: str  # the format, as messages name it
    unit: str  # what a row's number counts, such as "line"
    read: Callable[[], Iterator[tuple[int, Any]]]  # numbered lists of cells or records, from the start at each call
    names: list[str] | None
    width: int
    sample: list[Row]  # the first rows, or all of a table that is `loaded`
    # Set if the format has chosen the fields itself, so that no option picks a column. Describes that choice.
    fields_used: str | None = None
    annotated: Sequence[str] = ()  # the columns among which the format keeps its labels
    task: str | None = None  # if the format tells
    label_names: Mapping[str, Sequence[str]] = field(default_factory=dict)  # by column, for numbered labels
    # Random access, for formats that have it: from the text that starts with a row, or by row numbers from 0.
    parse_row: Callable[[str], list[Any] | Mapping[str, Any]] | None = None
    rows_at: Callable[[Iterable[int]], Iterator[Mapping[str, Any]]] | None = None
    skipped: Counts | None = None  # of a table that is `loaded`

    @property
    def layout(self) -> str:
        return self.kind

    @cached_property
    def keys(self) -> list[str]:
        """Each column's `header_key`, which is empty if there is no header."""
        return list(map(header_key, self.names or [""] * self.width))

    def where(self, row: Row) -> str:
        return row.cells[0] if self.unit == "file" else f"{self.name}, {self.unit} {row.number}"

    def title_of(self, column: int) -> str:
        """The column's name, or else its number from 1."""
        return (self.names[column].strip() if self.names else "") or str(column + 1)

    def text(self, row: Row, column: int) -> str:
        cell = row.cells[column]
        if isinstance(cell, list | dict | bytes):
            problem = f"{self.title_of(column)!r} is not a string. Pick another with {option('text_column')}."
            raise InputError(f"{self.where(row)}: {problem}")
        return as_text(cell) if row.is_data else ""

    def loaded(self, limits: tuple[int, int] | None = None) -> Self:
        """The table in memory, so that its file is not read again. Past `limits` (rows, characters), itself."""
        if self.skipped is not None:
            return self
        reader = self.read()
        numbered = first_rows(reader, *limits) if limits else list(reader)
        if next(reader, None):
            return self
        whole, skipped = self._of(numbered), Counts()
        return replace(whole, sample=list(whole._rows(skipped)), skipped=skipped)

    def rows(self, counts: Counts, texts: Sequence[int] = (), others: Sequence[int] = ()) -> Iterator[Row]:
        """Yields the data rows and counts the skipped ones. Each row must have the columns `texts` and `others`."""
        counts.update(self.skipped)
        for row in self._rows(counts) if self.skipped is None else self.sample:
            if texts or others:
                self.check(row, texts, others)
            yield row

    def _of(self, numbered: list[tuple[int, Any]]) -> Self:
        return replace(self, read=partial(iter, numbered))

    @abstractmethod
    def _rows(self, counts: Counts) -> Iterator[Row]: ...

    @abstractmethod
    def check(self, row: Row, texts: Sequence[int], others: Sequence[int]) -> None: ...


@dataclass(frozen=True, kw_only=True)
class Grid(Table):
    """CSV, TSV, a spreadsheet, or tuples in memory. As in pandas, `,,` is a row, and a blank line is not."""

    heading: Heading
    heading_end: int  # the number of its last row
    separator: str | None

    @staticmethod
    def open(
        name: str, read: Callable[[], Any], separator: str | None, options: ReadOptions, wanted: Sequence[str] = ()
    ) -> "Grid":
        """`wanted` are column names to look for."""
        numbered = first_rows(
            (number, list(map(as_text, cells))) for number, cells in read() if not is_empty(cells)
        )
        rows = [cells for _, cells in numbered]
        if any(len(cells) > MAX_COLUMNS for cells in rows):
            raise too_many_columns(name)
        width = max(commonest_width(rows), 2 if options.format == "pairs" else 1)

        after_blank = [False]
        for (number, cells), (next_number, _) in pairwise(numbered):
            quoted_newlines = max("".join(cells).count(end) for end in "\r\n") if separator else 0
            after_blank.append(next_number > number + quoted_newlines + 1)
        heading = find_heading(name, rows, after_blank, width, options.header, wanted)
        end = numbered[heading.rows - 1][0] if heading.rows else 0
        if heading.titles and not heading.names:
            end = numbered[heading.titles][0] - 1  # with the empty row under the title
        return Grid(
            name=name,
            kind={None: "Excel", "\t": "TSV", TOUTIAO_SEPARATOR: "TSV"}.get(separator, "CSV"),
            unit="line" if separator else "row",
            read=read,
            names=heading.names,
            width=len(heading.names) if heading.names else width,
            sample=[Row(n, cells) for n, cells in numbered[heading.rows :] if cells != heading.names],
            heading=heading,
            heading_end=end,
            separator=separator,
        )

    @property
    def layout(self) -> str:
        return f"{self.kind} {'with' if self.names else 'without'} a header"

    def check(self, row: Row, texts: Sequence[int], others: Sequence[int]) -> None:
        if len(row.cells) == self.width:
            return
        last = max((*texts, *others))
        # Without a header, further tabs may be harmless. A further comma is more likely part of an unquoted text.
        allows_extra = not self.names and self.kind != "CSV"
        separator = SEPARATOR_NAMES.get(self.separator or "", "cell")
        if len(row.cells) <= last:
            problem = f"there is no column {last + 1}. Add the missing {separator} or remove the line."
        elif not allows_extra and not is_empty(row.cells[self.width :]):
            problem = f"{len(row.cells)} columns where the table has {self.width}."
            problem += f" Put quotes around a text with a {separator} in it."
        else:
            return
        or_text = "" if others else f" If the file is not a table, pass {option('format', 'text')}."
        raise InputError(f"{self.where(row)}: {problem}{or_text}")

    def _rows(self, counts: Counts) -> Iterator[Row]:
        counts[_TITLES.about("header" if self.names else "table")] += self.heading.titles
        counts[_UNITS] += self.heading.units
        first_key = next(filter(None, self.keys), None) if self.width > 1 else None
        summary_of = cache(self._summary)  # read only for a row that may be totals
        gaps: list[Row] = []  # rows that are no data keep their place, unless they end the table
        for number, cells in self.read():
            first = _first_text(cells)
            if not first and is_empty(cells):
                counts[_EMPTY] += 1
            elif number <= self.heading_end:
                continue
            elif first.casefold() == first_key and [header_key(as_text(cell)) for cell in cells] == self.keys:
                counts[_REPEATED_HEADER] += 1
            elif (word := TOTAL.fullmatch(first)) and are_totals(word, number, cells, summary_of):
                counts[_TOTALS] += 1
            else:
                if len(cells) > self.width and not is_empty(cells[self.width :]):
                    counts[_EXTRA_CELLS] += len(cells) - self.width
                if self.separator and "\n" in (line := self.separator.join(cells)):
                    self._refuse_stray_quotes(number, [own.split(self.separator) for own in line.splitlines()])
                yield from gaps
                yield Row(number, cells)
                gaps = []
                continue
            if cells and number > self.heading_end:
                gaps.append(Row(number, [*cells, *[""] * self.width][: self.width], is_data=False))

    def _summary(self, column: int) -> Summary:
        runs: dict[int, list[str]] = {}
        run: list[str] = []
        for number, cells in self.read():
            if TOTAL.fullmatch(_first_text(cells)):
                runs[number], run = run, []
            elif number > self.heading_end and column < len(cells):
                run.append(as_text(cells[column]).strip()[:100])
        return Summary(runs | {-1: run})

    def _refuse_stray_quotes(self, number: int, lines: list[list[str]]) -> None:
        """Two stray quotes make one field of the rows between them, whose lines then hold labels or row numbers."""
        if len(lines) < 2 or self.width < 2 or any(len(cells) != self.width for cells in lines):
            return
        for index, cells in enumerate(zip(*lines, strict=True)):
            numbers = list(map(as_integer, cells))
            count_up = all(before is not None and after == before + 1 for before, after in pairwise(numbers))
            others = {row.cells[index] for row in self.sample if row.number != number and index < len(row.cells)}
            if count_up or set(cells) <= others - {""}:
                raise InputError(
                    f"{self.name}, line {number}: a quote opens here and closes {len(lines) - 1:,} lines later, "
                    'around rows of their own. Put each text with a " in quotes, and write the " inside it as "".'
                )


def _first_text(cells: list[Any]) -> str:
    return as_text(next(filter(None, cells), ""))[:80].strip()


def is_empty(cells: list[Any]) -> bool:
    return not any(map(str.strip, map(as_text, cells)))


@dataclass(frozen=True, kw_only=True)
class Records(Table):
    """JSON objects, Parquet rows, CoNLL sentences, or dicts in memory. Their fields are the columns."""

    @staticmethod
    def open(name: str, kind: str, unit: str, read: Callable[[], Iterator[Any]], **fields: Any) -> "Records":
        """`fields` are the optional ones of `Table`."""
        empty = Records(name=name, kind=kind, unit=unit, read=read, names=[], width=0, sample=[], **fields)
        start = empty._of(first_rows(read()))
        return replace(start, sample=list(start._rows(Counts())), read=read)

    @staticmethod
    def like(table: Table, kind: str, numbered: list[tuple[int, Any]], **fields: Any) -> "Records":
        """A table that a format has made of the rows of `table`."""
        return Records.open(table.name, kind, table.unit, partial(iter, numbered), **fields)

    def _of(self, numbered: list[tuple[int, Any]]) -> Self:
        fields: dict[Any, Any] = {}
        for _, record in numbered:
            fields |= record
            if len(fields) > MAX_COLUMNS:
                raise too_many_columns(self.name)
        names = list({header_key(str(name)): str(name) for name in fields}.values()) or ["text"]
        return replace(super()._of(numbered), names=names, width=len(names))

    def _rows(self, counts: Counts) -> Iterator[Row]:
        names = dict.fromkeys(self.names or ()).keys()
        for number, record in self.read():
            cells = map(record.get, names) if record.keys() <= names else map(_by_key(record).get, self.keys)
            yield Row(number, list(cells), record)

    def missing_key(self, row: Row, columns: Sequence[int]) -> str | None:
        """The first of these columns that the record does not have, not even as null."""
        for column in columns:
            if row.cells[column] is None and (key := self.keys[column]) not in _by_key(row.fields or {}):
                return key
        return None

    def check(self, row: Row, texts: Sequence[int], others: Sequence[int]) -> None:
        if None in row.cells and (key := self.missing_key(row, (*texts, *others))) is not None:
            raise InputError(f"{self.where(row)}: there is no {key!r}. Add it, or remove the {self.unit}.")


def _by_key(record: Mapping[str, Any]) -> dict[str, Any]:
    return {header_key(str(name)): cell for name, cell in record.items()}
