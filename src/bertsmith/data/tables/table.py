"""A table, whatever file it came from: a grid of cells, or a series of objects with named fields."""

from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple, TypeVar

from bertsmith.data.formats.delimited import SEPARATOR_NAMES
from bertsmith.data.tables.cells import as_text
from bertsmith.data.tables.column_names import header_key
from bertsmith.data.tables.header import Heading, find_heading
from bertsmith.data.tables.totals import FOOT_ROWS, adds_up, looks_like_totals
from bertsmith.disk.limits import MAX_COLUMNS, wide_table
from bertsmith.errors import InputError

Item = TypeVar("Item")
_SAMPLE_ROWS, _SAMPLE_CHARACTERS = 200, 2**20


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

    def where(self, row: Row) -> str:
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

    @abstractmethod
    def rows(self, skipped: Counter[str], texts: Sequence[int] = (), others: Sequence[int] = ()) -> Iterator[Row]:
        """Refuses a row that lacks one of the columns `texts` and `others`."""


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
        header: bool | None,
        wanted: Sequence[str],
        narrowest: int = 1,
    ) -> "Grid":
        numbered = first_rows((n, list(map(as_text, cells))) for n, cells in read() if not _is_empty(cells))
        rows = [cells for _, cells in numbered]
        if any(len(cells) > MAX_COLUMNS for cells in rows):
            raise wide_table(name)
        # A quoted field may take several lines.
        ends = [n + (max("".join(cells).count(end) for end in "\r\n") if separator else 0) for n, cells in numbered]
        under_a_gap = [False, *(n > end + 1 for end, (n, _) in zip(ends, numbered[1:], strict=False))]
        widths = Counter(len(cells) for cells in rows)
        width = max(narrowest, max(widths, key=lambda size: (widths[size], size), default=1))
        heading = find_heading(rows, under_a_gap, width, header, wanted)
        names = heading.names
        sample = [cells for cells in rows[heading.rows :] if cells != names]
        return Grid(
            name=name,
            kind={None: "Excel", "\t": "TSV"}.get(separator, "CSV"),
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

    def rows(self, skipped: Counter[str], texts: Sequence[int] = (), others: Sequence[int] = ()) -> Iterator[Row]:
        separator, last = SEPARATOR_NAMES.get(self.separator or "", "cell"), max((*texts, *others), default=0)
        or_text = "" if others else " If the file is not a table, pass --format text."
        for row in self._above_totals(skipped):
            cells = row.cells
            if len(cells) <= last:
                raise InputError(
                    f"{self.where(row)}: there is no column {last + 1}. Add the missing "
                    f"{separator} or remove the line.{or_text}"
                )
            if len(cells) > self.width and not _is_empty(cells[self.width :]):
                # Without a header more columns may be harmless, but a comma in unquoted text cuts that text short.
                if self.names or (self.kind == "CSV" and self.width - 1 in texts):
                    raise InputError(
                        f"{self.where(row)}: {len(cells)} columns where the table has {self.width}. Put "
                        f"quotes around a text with a {separator} in it.{or_text}"
                    )
                skipped["surplus columns"] += len(cells) - self.width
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
        above = self.heading.rows
        for number, cells in self.read():
            # In a table of one column, `""` is how a writer tells an empty text from a blank line.
            if _is_empty(cells) and (above or not len(cells) == self.width == 1):
                skipped["empty rows"] += 1
            elif above:
                above -= 1
            elif cells == self.names and self.width > 1:
                skipped["repeats of the header"] += 1
            else:
                yield Row(number, cells)


@dataclass(frozen=True, kw_only=True)
class Objects(Table):
    """JSON, Parquet, CoNLL's sentences, or rows in memory. The first objects' fields are its columns."""

    read: Callable[[], Iterator[tuple[int, Mapping[str, Any]]]]

    @staticmethod
    def open(name: str, kind: str, unit: str, read: Callable[[], Iterator[tuple[int, Any]]]) -> "Objects":
        objects = [fields for _, fields in first_rows(read())]
        if len({key for fields in objects for key in fields}) > MAX_COLUMNS:
            raise wide_table(name)
        spellings = {header_key(str(key)): str(key) for fields in objects for key in fields} or {"text": "text"}
        sample = [list(map(_by_key(fields).get, spellings)) for fields in objects]
        names = list(spellings.values())
        return Objects(name=name, kind=kind, unit=unit, names=names, width=len(names), sample=sample, read=read)

    def rows(self, skipped: Counter[str], texts: Sequence[int] = (), others: Sequence[int] = ()) -> Iterator[Row]:
        keys = list(map(header_key, self.names or []))
        for number, fields in self.read():
            by_key = _by_key(fields)
            row = Row(number, list(map(by_key.get, keys)), fields)
            for column in (*texts, *others):
                if keys[column] not in by_key:
                    raise InputError(
                        f"{self.where(row)}: there is no {keys[column]!r}. Add it, or remove the {self.unit}."
                    )
            yield row


def _by_key(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {header_key(str(key)): cell for key, cell in fields.items()}
