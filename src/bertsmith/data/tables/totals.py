"""Rows of totals at the foot of a table. `Average` can be a review too, so their figures must add up."""

import math
import re
from collections.abc import Iterable
from typing import Any

from bertsmith.data.labels.values import is_score, parse_number
from bertsmith.data.tables.cells import as_text

# A sum and a mean, and a line or two on the source.
FOOT_ROWS = 4
_TOTAL = re.compile(
    r"(?:(?:grand )?totals?|sum|[合总總] ?[计計]|总和|(average|mean|平均值?))\s?[:：]?", re.IGNORECASE
)


def _figure(cell: Any) -> float | None:
    text = as_text(cell).strip()
    return (
        parse_number(text, commas_are_decimal=True)
        if len(text) < 25 and "e" not in text.lower() and is_score(text)
        else None
    )


def _claimed(cells: list[Any]) -> tuple[dict[int, float], bool]:
    """Its figures by column, if it has only those after a word such as `Total`, and whether they are means."""
    filled = [n for n, cell in enumerate(cells) if as_text(cell).strip()]
    if not filled or not (word := _TOTAL.fullmatch(as_text(cells[filled[0]]).strip())):
        return {}, False
    figures = {n: figure for n in filled[1:] if (figure := _figure(cells[n])) is not None}
    return figures if len(figures) == len(filled) - 1 else {}, bool(word[1])


def looks_like_totals(cells: list[Any]) -> bool:
    return bool(_claimed(cells)[0])


def adds_up(cells: list[Any], above: Iterable[list[Any]]) -> bool:
    """Whether one of its figures is its column's sum, mean or count, and no value of that column besides."""
    claimed, are_means = _claimed(cells)
    sums, counts, repeated = dict.fromkeys(claimed, 0.0), dict.fromkeys(claimed, 0), set()
    for row in above:
        for n in claimed:
            if n < len(row) and (value := _figure(row[n])) is not None:
                sums[n], counts[n] = sums[n] + value, counts[n] + 1
                repeated |= {n} if value == claimed[n] else set()
    return any(
        math.isclose(claimed[n], true, rel_tol=1e-6, abs_tol=0.0051 if claimed[n] % 1 == 0 else 0.051)
        for n in claimed.keys() - repeated
        if counts[n] > 1
        for true in ([sums[n] / counts[n]] if are_means else [sums[n], counts[n]])
    )
