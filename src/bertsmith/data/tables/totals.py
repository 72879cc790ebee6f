"""Rows of totals at the foot of a table. `Average` can be a review too, so their numbers must add up."""

import math
import re
from collections.abc import Iterable
from typing import Any

from bertsmith.data.labels.numbers import is_score, parse_number
from bertsmith.data.tables.cells import as_text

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
