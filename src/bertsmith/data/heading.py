"""The rows of a spreadsheet that are not data: titles, the header, a row of units, and totals."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from itertools import compress
from typing import Any, NamedTuple

from bertsmith.data.cells import as_text, is_missing_marker, is_number, looks_numeric, median_words, possible_values
from bertsmith.data.headers import header_key, is_common_name, is_known_name
from bertsmith.data.questions import ask, quoted

MAX_TITLE_ROWS = 10
_ENOUGH_ROWS = 20  # for a class that occurs just once to be a surprise
TOTAL = re.compile(
    r"(?P<before>(?:(?!grand )\w+ ){0,2})(?:grand )?(?:(?:sub-?)?totale?s?|sum(?:me)?|gesamt\w*|ergebnis|总和"
    r"|\w{0,6}[合总總小] ?[计計]|(?P<mean>average|mean|平均[值分]?))(?P<after>(?: [\w.]+){0,2})"
    r" ?(?:[(（].{0,30}[)）])? ?[:：]?",
    re.IGNORECASE,
)
_IDENTIFIER = re.compile(r"[A-Za-z]+(?:[_.]\w|[A-Z][a-z])[\w.]*")
_BRACKETED = re.compile(r"[(（\[].{0,40}[)）\]]")

Cells = list[str]


class Heading(NamedTuple):
    """The rows above a table's data."""

    titles: int = 0  # rows above the header, or above the data if there is no header
    names: Cells | None = None
    units: bool = False  # whether a row of units or translations follows the header

    @property
    def rows(self) -> int:
        return self.titles + bool(self.names) + self.units


def count_title_rows(rows: list[Cells]) -> int | None:
    """A title fills one cell of its row. None if no row near the top fills more."""
    return next((n for n, cells in enumerate(rows[: MAX_TITLE_ROWS + 1]) if _count_filled(cells) > 1), None)


def find_heading(
    name: str, rows: list[Cells], after_blank: list[bool], width: int, header: bool | None, wanted: Sequence[str]
) -> Heading:
    """`rows` are the first that are not empty, and `wanted` are the column names that the caller looks for."""
    if header is False or not rows:
        return Heading()
    wanted = [header_key(column) for column in wanted if not column.isdecimal()]
    # pandas writes a header that starts with an empty cell, so such a row is no title.
    first = (count_title_rows(rows) or 0) if width > 1 and rows[0][0].strip() else 0
    first = _under_a_preamble(rows, after_blank, width, wanted) or first
    is_header = header or _is_header(rows[first], rows[first + 1 :], wanted)
    if is_header is None:
        readings = [("column names", {"header": True}), ("a row of data", {"header": False})]
        raise ask(name, f"is the row {quoted(*rows[first][:4])} a header?", readings)
    if is_header:
        names, *under = rows[first:]
        return Heading(first, names, bool(under) and under[0] != names and _are_units(under[0], names, under[1:]))
    # With no header under it, a single cell may be a row that lacks its label. A title stands apart, or is a name.
    is_title = after_blank[first] or any(is_known_name(cells[0]) for cells in rows[:first])
    return Heading(first if is_title else 0)


def _under_a_preamble(rows: list[Cells], after_blank: list[bool], width: int, wanted: Sequence[str]) -> int:
    """The index of a header under an export's details, groups of columns, or a title with a comma in it. Else 0."""
    top = rows[: MAX_TITLE_ROWS + 1]
    known = [sum(header_key(cell) in wanted or is_known_name(cell) for cell in cells) for cells in top]
    for n in range(1, len(top)):
        after_one_blank = after_blank[n] and not any(after_blank[n + 1 : n + 3])
        is_wider = all(_count_filled(above) < _count_filled(rows[n]) for above in rows[:n])
        is_better_named = known[n] > max(known[:n])
        stands_apart = is_better_named and (after_one_blank or is_wider or known[n] >= max(2, width - 1))
        under_prose = n == 1 and after_one_blank and _is_prose(rows[0]) and not _is_prose(rows[1])
        if len(rows[n]) >= width and (stands_apart or under_prose) and _is_header(rows[n], rows[n + 1 :], wanted):
            return n
    return 0


def _is_header(first: Cells, rest: list[Cells], wanted: Sequence[str]) -> bool | None:
    """None if the row may as well be data."""
    keys = list(map(header_key, first))
    # Files that were concatenated repeat their header.
    columns = _columns([row for row in rest if list(map(header_key, row)) != keys], len(first))
    are_numeric = [bool(column) and all(map(looks_numeric, column)) for column in columns]
    named = keys[1:] if keys[0] == "" else keys
    is_numbered_by_pandas = len(keys) > 1 and named == list(map(str, range(len(named)))) and not all(are_numeric)
    if is_numbered_by_pandas or not set(wanted).isdisjoint(keys):
        return True
    has_a_statement = any(key.endswith((".", "!", "。", "！")) and not is_common_name(key) for key in keys)
    known = [key for key, column in zip(keys, columns, strict=True) if is_known_name(key) and key not in column]
    spelled_as_names = [cell for cell in first if _IDENTIFIER.fullmatch(cell.strip()) and is_common_name(cell)]
    if (known or len(spelled_as_names) > 1) and not has_a_statement:
        return True
    if _has_data(keys, columns) or not any(columns):
        return False
    if any(compress(keys, are_numeric)) or (keys[0] == "" and are_numeric[0] and len(columns[0]) == len(rest)):
        is_named = any(key in known or key.endswith(("?", "？")) for key in compress(keys, are_numeric))
        return is_named or not has_a_statement or None

    # No cell is a number or occurs again. A header stands out from every column, as a survey's questions do.
    stands_out = [_stands_out(cell.strip(), column) for cell, column in zip(first, columns, strict=True)]
    if len(keys) == 1:
        is_short = median_words(keys) <= 1 or any(map(is_known_name, keys[0].split()[:3]))
        is_doubtful = stands_out[0] and (is_short or keys[0].endswith(("?", "？")))
        return (bool(_IDENTIFIER.fullmatch(first[0].strip())) or None) if is_doubtful else False
    are_names = all(" " not in cell.strip() or cell.istitle() or cell.endswith(("?", "？")) for cell in first)
    if all(stands_out) and are_names and len(rest) > 1 and not has_a_statement:
        return True
    lacks_its_class = any(len(set(column)) > 1 and _are_classes(column) for column in columns)
    are_short = all(median_words([key]) <= 2 for key in keys) and not has_a_statement
    return None if (lacks_its_class and len(rest) >= _ENOUGH_ROWS) or are_short else False


def _stands_out(cell: str, column: Cells) -> bool:
    """Whether a cell that is not in its column is unlike all that are."""
    if cell.endswith(("?", "？")) and not any(other.endswith(("?", "？")) for other in column):
        return True
    words = median_words([cell])
    is_shortest = words <= 3 and all(median_words([other]) > words for other in column)
    return is_shortest or _are_classes(column) or (bool(_IDENTIFIER.fullmatch(cell)) and "_" not in "".join(column))


def _are_units(cells: Cells, names: Cells, rest: list[Cells]) -> bool:
    """Whether the row has units such as `(1 to 5)` or dashes above numbers, or is the header in another script."""
    keys = list(map(header_key, cells))
    is_translated = "".join(cells).isascii() != "".join(names).isascii()
    if is_translated and len(names) > 1 and all(map(is_known_name, cells)):
        return True
    columns = _columns([row for row in rest if row != names], len(cells))
    over_numbers = list(compress(keys, (len(column) > 2 and all(map(looks_numeric, column)) for column in columns)))
    if any(_BRACKETED.fullmatch(key) and not looks_numeric(key[1:-1]) for key in over_numbers):
        return all(median_words([key]) <= 2 or _BRACKETED.fullmatch(key) for key in keys)
    return any(over_numbers) and not "".join(keys).strip("-–— ")


def _columns(rows: list[Cells], width: int) -> list[Cells]:
    """The keys of each column's cells that are not empty."""
    return [[header_key(row[n]) for row in rows if n < len(row) and row[n].strip()] for n in range(width)]


def _count_filled(cells: Cells) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _has_data(keys: Cells, columns: list[Cells]) -> bool:
    return any(
        looks_numeric(key) or is_number(key) or is_missing_marker(key) or key in column
        for key, column in zip(keys, columns, strict=True)
    )


def _is_prose(cells: Cells) -> bool:
    """In prose, a space follows each comma."""
    return len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])


def _are_classes(column: Cells) -> bool:
    """Whether every value repeats, so that one more that does not is no class."""
    return min(Counter(column).values(), default=2) > 1


def are_totals(word: re.Match[str], number: int, cells: list[Any], summary_of: Callable[[int], "Summary"]) -> bool:
    """For the row `number`, whose first cell matches `TOTAL`. A review may be `A total mess`, so it must add up."""
    _, *numbers = [(n, text) for n, cell in enumerate(cells) if (text := as_text(cell).strip())]
    if not all(is_number(text) for _, text in numbers):
        return False
    new = [(summary_of(n), text) for n, text in numbers if text not in summary_of(n).cells]
    if word["mean"]:
        return bool(new) and all(summary.has_mean(text) for summary, text in new)
    return any(
        summary.has_sum(text, number, may_be_stale=not word["before"] + word["after"]) for summary, text in new
    )


class Summary:
    """The cells of one column, in the runs of rows that end where a row may be totals."""

    def __init__(self, runs: dict[int, list[str]]) -> None:
        self.runs = runs  # by the number of the row that ends each
        self.cells = Counter(cell for run in runs.values() for cell in run)

    @cached_property
    def _whole(self) -> dict[str, tuple[float, float, float]]:
        return {mark: _statistics(self.cells.elements(), mark) for mark in ".,"}

    def has_mean(self, cell: str) -> bool:
        return any(abs(value - self._whole[mark][1]) < 0.051 for mark, value in possible_values(cell).items())

    def has_sum(self, cell: str, row: int, may_be_stale: bool) -> bool:
        """Of the column, or of the run above this row. A stale sum is still far above every number."""
        for mark, value in possible_values(cell).items():
            total, _, largest = self._whole[mark]
            subtotal, _, _ = _statistics(self.runs[row], mark)
            if (
                math.isclose(value, total)
                or math.isclose(value, subtotal)
                or (may_be_stale and value > 2 * largest)
            ):
                return self.cells.total() > 1 and value != 0
        return False


def _statistics(cells: Iterable[str], decimal_mark: str) -> tuple[float, float, float]:
    """The sum, the mean and the largest of the cells that are numbers."""
    numbers = map(possible_values, filter(is_number, cells))
    values = [number.get(decimal_mark, max(number.values())) for number in numbers] or [0]
    return sum(values), sum(values) / len(values), max(values)
