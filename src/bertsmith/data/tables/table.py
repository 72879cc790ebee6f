"""A table, whatever file it came from: a grid of cells, or a series of objects with named fields."""

import math
import re
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice, pairwise
from typing import Any, NamedTuple, Self, TypeVar

from bertsmith.data.formats.delimited import SEPARATOR_NAMES, TOUTIAO_SEPARATOR
from bertsmith.data.labels.numbers import is_score, parse_number
from bertsmith.data.tables.cells import as_text, header_key
from bertsmith.data.tables.header import Heading, confirmed, find_heading
from bertsmith.errors import InputError
from bertsmith.files.lines import MAX_COLUMNS, wide_table
from bertsmith.options import ReadOptions

# Rows of totals at the foot of a table. `Average` can be a review too, so their numbers must add up.
# A sum and a mean, and a line or two on the source.
FOOT_ROWS = 4
_TOTAL = re.compile(
    r"(?:(?:grand )?totals?|sum|[合总總] ?[计計]|总和|(?P<mean>average|mean|平均值?))\s?[:：]?", re.IGNORECASE
)


def _number_in(cell: Any) -> float | None:
    text = as_text(cell).strip()
    if len(text) < 25 and "e" not in text.lower() and is_score(text):
        return parse_number(text, marks=".,")
    return None


def _claimed_totals(cells: list[Any]) -> tuple[dict[int, float], bool]:
    """The row's numbers by column, and whether they are means.

    There are none unless the row is a word such as `Total`, followed by numbers alone.
    """
    filled = (column for column, cell in enumerate(cells) if as_text(cell).strip())
    first = next(filled, None)
    word = None if first is None else _TOTAL.fullmatch(as_text(cells[first]).strip())
    if not word:
        return {}, False
    numbers = {}
    for column in filled:
        number = _number_in(cells[column])
        if number is None:
            return {}, False
        numbers[column] = number
    return numbers, bool(word["mean"])


def looks_like_totals(cells: list[Any]) -> bool:
    numbers, _ = _claimed_totals(cells)
    return bool(numbers)


def adds_up(cells: list[Any], above: Iterable[list[Any]]) -> bool:
    """Whether one of the row's numbers is its column's sum, mean or count, and is nowhere else in that column."""
    claimed, are_means = _claimed_totals(cells)
    sums = dict.fromkeys(claimed, 0.0)
    counts = dict.fromkeys(claimed, 0)
    repeated = set()
    for row in above:
        for column in claimed:
            value = _number_in(row[column]) if column < len(row) else None
            if value is None:
                continue
            sums[column] += value
            counts[column] += 1
            if value == claimed[column]:
                repeated.add(column)

    for column, number in claimed.items():
        if column in repeated or counts[column] < 2:
            continue
        totals = [sums[column] / counts[column]] if are_means else [sums[column], counts[column]]
        rounding = 0.0051 if number % 1 == 0 else 0.051
        if any(math.isclose(number, total, rel_tol=1e-6, abs_tol=rounding) for total in totals):
            return True
    return False


Item = TypeVar("Item")
_SAMPLE_ROWS = 200
_SAMPLE_CHARACTERS = 2**20


class Row(NamedTuple):
    number: int
    cells: list[Any]
    fields: Mapping[str, Any] | None = None  # the object that the cells were taken from


def first_rows(rows: Iterable[Item], max_rows: int = _SAMPLE_ROWS) -> list[Item]:
    """A bounded sample to infer a file's layout from."""
    sample, size = [], 0
    for row in islice(rows, max_rows):
        sample.append(row)
        size += len(repr(row))
        if size > _SAMPLE_CHARACTERS:
            break
    return sample


def _is_empty(cells: list[Any]) -> bool:
    return not any(as_text(cell).strip() for cell in cells)


@dataclass(frozen=True, kw_only=True)
class Table(ABC):
    name: str
    kind: str
    unit: str  # what a row's number counts
    names: list[str] | None
    width: int
    sample: list[list[Any]]  # the first rows
    # What a format says of its own columns.
    fields_used: str | None = (
        None  # in words, if its reader has chosen the fields, so that no option picks a column
    )
    annotated: Sequence[str] = ()  # the columns that hold labels
    label_names: Mapping[str, Sequence[str]] = field(default_factory=dict)  # by column, for labels that it numbers
    # Ways to a row that need not read those before it: from the lines that start with it, or by its number from 0.
    parse_row: Callable[[str], list[Any] | Mapping[str, Any]] | None = None
    rows_at: Callable[[Iterable[int]], Iterator[Mapping[str, Any]]] | None = None

    def where(self, row: Row) -> str:
        if self.unit == "file":
            return row.cells[0]
        return f"{self.name}, {self.unit} {row.number}"

    def title_of(self, column: int) -> str:
        """What --text-column would call it."""
        return (self.names[column].strip() if self.names else "") or str(column + 1)

    def text(self, row: Row, column: int) -> str:
        if isinstance(row.cells[column], list | dict):
            raise InputError(
                f"{self.where(row)}: {self.title_of(column)!r} is not a string. Pick another with --text-column."
            )
        return as_text(row.cells[column])

    @property
    def layout(self) -> str:
        return self.kind

    @property
    def sample_rows(self) -> list[Row]:
        return [Row(number, cells) for number, cells in enumerate(self.sample, 1)]

    def with_all_columns(self) -> Self:
        """Also has the columns that appear only after the first rows."""
        return self

    def rows(self, skipped: Counter[str], texts: Sequence[int] = (), others: Sequence[int] = ()) -> Iterator[Row]:
        """Refuses a row that lacks one of the columns `texts` and `others`."""
        for row in self._rows(skipped):
            self.check(row, texts, others)
            yield row

    @abstractmethod
    def _rows(self, skipped: Counter[str]) -> Iterator[Row]: ...

    @abstractmethod
    def lacks(self, row: Row, columns: Sequence[int]) -> bool: ...

    @abstractmethod
    def check(self, row: Row, texts: Sequence[int], others: Sequence[int]) -> None: ...


@dataclass(frozen=True, kw_only=True)
class Grid(Table):
    """CSV, TSV, or a sheet."""

    read: Callable[[], Iterator[tuple[int, list[Any]]]]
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
        """`wanted` are headers to look for."""

        def filled_rows() -> Iterator[tuple[int, list[str]]]:
            return ((number, list(map(as_text, cells))) for number, cells in read() if not _is_empty(cells))

        numbered = first_rows(filled_rows())
        rows = [cells for _, cells in numbered]
        if any(len(cells) > MAX_COLUMNS for cells in rows):
            raise wide_table(name)
        widths = Counter(map(len, rows))
        width = max(widths, key=lambda size: (widths[size], size), default=1)
        if options.format == "pairs":
            width = max(width, 2)

        heading = find_heading(rows, _under_a_gap(numbered, separator), width, options.header, wanted)
        if options.header is None:
            heading = confirmed(heading, (cells for _, cells in filled_rows()), wanted)
        names = heading.names
        sample = [cells for cells in rows[heading.rows :] if not _repeats(cells, names)]
        return Grid(
            name=name,
            kind={None: "Excel", "\t": "TSV", TOUTIAO_SEPARATOR: "TSV"}.get(separator, "CSV"),
            unit="line" if separator else "row",
            names=names,
            width=len(names) if names else width,
            sample=[cells for cells in sample if not looks_like_totals(cells)] or sample,
            read=read,
            heading=heading,
            separator=separator,
        )

    @property
    def layout(self) -> str:
        return f"{self.kind} {'with' if self.names else 'without'} a header"

    def lacks(self, row: Row, columns: Sequence[int]) -> bool:
        return len(row.cells) <= max(columns, default=0)

    def check(self, row: Row, texts: Sequence[int], others: Sequence[int]) -> None:
        needed = (*texts, *others)
        # Without a header more columns may be harmless, but a comma in unquoted text cuts that text short.
        may_have_surplus = not self.names and not (self.kind == "CSV" and self.width - 1 in texts)
        separator = SEPARATOR_NAMES.get(self.separator or "", "cell")
        if self.lacks(row, needed):
            column = max(needed, default=0) + 1
            problem = f"there is no column {column}. Add the missing {separator} or remove the line."
        elif needed and not may_have_surplus and self._has_surplus(row):
            problem = (
                f"{len(row.cells)} columns where the table has {self.width}. "
                f"Put quotes around a text with a {separator} in it."
            )
        else:
            return
        or_text = "" if others else " If the file is not a table, pass --format text."
        raise InputError(f"{self.where(row)}: {problem}{or_text}")

    def _has_surplus(self, row: Row) -> bool:
        return len(row.cells) > self.width and not _is_empty(row.cells[self.width :])

    def rows_inside(self, row: Row) -> list[list[str]]:
        """The lines of a row that spans several, if each of them has the shape of a whole row."""
        if self.separator is None or self.width < 2 or not any("\n" in cell for cell in row.cells):
            return []
        lines = [line.split(self.separator) for line in self.separator.join(row.cells).split("\n")]
        are_rows = all(len(cells) == self.width for cells in lines[1:-1])
        ends_are_rows = all(
            sum(bool(cell.strip()) for cell in cells) >= self.width for cells in (lines[0], lines[-1])
        )
        if len(lines) > 2:
            ends_are_rows = min(len(lines[0]), len(lines[-1])) >= self.width
        return lines if are_rows and ends_are_rows else []

    def _rows(self, skipped: Counter[str]) -> Iterator[Row]:
        doubt = ""
        for row in self._above_totals(skipped):
            if self._has_surplus(row):
                skipped["surplus columns"] += len(row.cells) - self.width
            if self.rows_inside(row):
                doubt = (
                    doubt
                    or f"Quoted texts whose lines look like rows (look for a stray quote in {self.where(row)})."
                )
                skipped[doubt] += 1
            yield row

    def _above_totals(self, skipped: Counter[str]) -> Iterator[Row]:
        foot: deque[Row] = deque()
        for row in self._under_heading(skipped):
            foot.append(row)
            if len(foot) > FOOT_ROWS:
                yield foot.popleft()
        suspects = [row.number for row in foot if looks_like_totals(row.cells)]
        for row in foot:
            above = (other.cells for other in self._under_heading(Counter()) if other.number < suspects[0])
            if row.number in suspects and adds_up(row.cells, above):
                skipped[f"rows of totals ({self.unit} {row.number})"] += 1
            else:
                yield row

    def _under_heading(self, skipped: Counter[str]) -> Iterator[Row]:
        skipped[f"title rows above the {'header' if self.names else 'table'}"] += self.heading.titles
        skipped["rows of units or names under the header"] += self.heading.units
        if self.names and self.heading.guessed:
            shown = ", ".join(self.names)[:40]
            skipped[f"first rows that look like a header (if {shown!r} is data, pass --no-header)"] += 1
        heading_rows = self.heading.rows
        for number, cells in self.read():
            # In a table of one column, `""` is how a writer tells an empty text from a blank line.
            is_an_empty_text = not heading_rows and len(cells) == self.width == 1
            if _is_empty(cells) and not is_an_empty_text:
                skipped["empty rows"] += 1
            elif heading_rows:
                heading_rows -= 1
            elif self.width > 1 and _repeats(cells, self.names):
                skipped["repeats of the header"] += 1
            else:
                yield Row(number, cells)


def _under_a_gap(numbered: list[tuple[int, list[str]]], separator: str | None) -> list[bool]:
    """For each row that is not empty, whether an empty one stands above it."""
    gaps = [False]
    for (number, cells), (next_number, _) in pairwise(numbered):
        # A quoted field may take several lines.
        more_lines = max("".join(cells).count(end) for end in "\r\n") if separator else 0
        gaps.append(next_number > number + more_lines + 1)
    return gaps


def _repeats(cells: list[Any], names: list[str] | None) -> bool:
    if names is None or len(cells) != len(names):
        return False
    return all(header_key(as_text(cell)) == header_key(name) for cell, name in zip(cells, names, strict=True))


@dataclass(frozen=True, kw_only=True)
class Objects(Table):
    """JSON, Parquet, CoNLL's sentences, or rows in memory. The objects' fields are its columns."""

    read: Callable[[], Iterator[tuple[int, Mapping[str, Any]]]]

    @staticmethod
    def open(
        name: str,
        kind: str,
        unit: str,
        read: Callable[[], Iterator[tuple[int, Any]]],
        fields_used: str | None = None,
        label_names: Mapping[str, Sequence[str]] | None = None,
    ) -> "Objects":
        objects = [fields for _, fields in first_rows(read())]
        names = _field_names(name, objects)
        return Objects(
            name=name,
            kind=kind,
            unit=unit,
            names=names,
            width=len(names),
            sample=[_cells(fields, list(map(header_key, names))) for fields in objects],
            read=read,
            fields_used=fields_used,
            label_names=label_names or {},
        )

    def with_all_columns(self) -> Self:
        objects = list(self.read())
        names = _field_names(self.name, (fields for _, fields in objects))
        return replace(self, names=names, width=len(names), read=partial(iter, objects))

    def _rows(self, skipped: Counter[str]) -> Iterator[Row]:
        keys = list(map(header_key, self.names or []))
        for number, fields in self.read():
            yield Row(number, _cells(fields, keys), fields)

    def lacks(self, row: Row, columns: Sequence[int]) -> bool:
        empty = [header_key((self.names or [])[column]) for column in columns if row.cells[column] is None]
        return bool(empty) and not _by_key(row.fields or {}).keys() >= set(empty)

    def check(self, row: Row, texts: Sequence[int], others: Sequence[int]) -> None:
        for column in (*texts, *others):
            if row.cells[column] is None and self.lacks(row, [column]):
                key = header_key(self.title_of(column))
                raise InputError(f"{self.where(row)}: there is no {key!r}. Add it, or remove the {self.unit}.")


def _field_names(table: str, objects: Iterable[Mapping[str, Any]]) -> list[str]:
    spellings: dict[str, str] = {}
    for fields in objects:
        for key in fields:
            spellings[header_key(str(key))] = str(key)
        if len(spellings) > MAX_COLUMNS:
            raise wide_table(table)
    return list(spellings.values()) or ["text"]


def _cells(fields: Mapping[str, Any], keys: list[str]) -> list[Any]:
    return list(map(_by_key(fields).get, keys))


def _by_key(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {header_key(str(key)): cell for key, cell in fields.items()}
