"""What people put above a table's data: a title, the header, and a row of units.

A row is set aside only on signs that a row of data is most unlikely to have.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress
from typing import NamedTuple

from bertsmith.data.tables.cells import (
    SENTENCE_ENDS,
    header_key,
    is_known,
    is_usual,
    looks_numeric,
    names_labels,
    names_negatives,
    usual_words,
)

MAX_TITLE_ROWS = 10
_NAME = re.compile(r"(?:[\w #()（）/%-]|\.(?=\w)){0,40}")
_BRACKETED = re.compile(r"[(（].{0,40}[)）]")


class Heading(NamedTuple):
    titles: int = 0  # rows above the header, or above the data if there is none
    names: list[str] | None = None
    units: bool = False  # a row under the header that belongs to it
    guessed: bool = False  # the header was told by its shape, and not by any of its names

    @property
    def rows(self) -> int:
        return self.titles + bool(self.names) + self.units


def _count_filled(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def title_rows(rows: list[list[str]]) -> int | None:
    """A title fills one cell of its row. None if no row near the top fills more."""
    return next((n for n, cells in enumerate(rows[: MAX_TITLE_ROWS + 1]) if _count_filled(cells) > 1), None)


def find_heading(
    rows: list[list[str]], under_a_gap: Sequence[bool], width: int, header: bool | None, wanted: Sequence[str]
) -> Heading:
    """From the first rows that are not empty. `under_a_gap` tells which of them stand under an empty one."""
    if header is False or not rows:
        return Heading()
    wanted = [header_key(name) for name in wanted if not name.isdecimal()]
    titles = title_rows(rows) or 0
    places = [n for n in dict.fromkeys((titles if width > 1 else 0, 0)) if len(rows[n]) >= min(width, 2)]
    candidates = [*_under_a_preamble(rows, under_a_gap, width, wanted), *places]
    index = next((n for n in candidates if _looks_like_header(rows[n], rows[n + 1 :], wanted)), None)
    if index is None and header and places:
        # A first row that opens with an empty cell is no title: pandas writes it over its index and one column.
        index = max(places) if rows[0][0].strip() else min(places)
    if index is None:
        # With no header under it, a lone cell may be a row that lacks its label. A title also stands apart.
        lone_rows = [n for n, cells in enumerate(rows) if _count_filled(cells) < 2]
        is_title = under_a_gap[titles] and lone_rows == list(range(titles)) and rows[0][0].strip()
        return Heading(titles if is_title else 0)
    names, *under = rows[index:]
    units = bool(under) and under[0] != names and _are_units(under[0], names, [c for c in under[1:] if c != names])
    return Heading(index, names, units, not header and not _count_usual(names, wanted))


def confirmed(heading: Heading, rows: Iterable[list[str]], wanted: Sequence[str]) -> Heading:
    """Checks a header that rests on a name such as `credit_score` or `情感`, which a class may have too."""
    keys = list(map(header_key, heading.names or []))
    values: dict[int, set[str]] = {index: set() for index, key in enumerate(keys) if names_labels(key)}
    is_sure = any(is_known(key) for key in keys) or not set(keys).isdisjoint(map(header_key, wanted))
    if heading.titles or is_sure or not values:
        return heading
    for cells in rows:
        row_keys = [header_key(cell[:200]) for cell in cells]
        if row_keys != [header_key(name[:200]) for name in heading.names or []]:
            for index in values.keys() & range(len(cells)):
                values[index].add(row_keys[index])

    questions = [key for key in keys if key.endswith(("?", "？"))]
    has_a_sentence = any(key.endswith(SENTENCE_ENDS) or usual_words([key]) >= 6 for key in {*keys} - {*questions})
    for index, own in values.items():
        has_names = not all(map(looks_numeric, filter(None, own)))
        is_spelled_alike = "_" in keys[index] and any("_" in value for value in own)
        if keys[index] in own or (has_names and has_a_sentence) or (questions and is_spelled_alike):
            return Heading()
    return heading._replace(guessed=heading.guessed or bool(questions))


def _count_usual(cells: list[str], wanted: Sequence[str] = ()) -> int:
    return sum(key in wanted or is_usual(key) for key in map(header_key, cells))


def _under_a_preamble(
    rows: list[list[str]], under_a_gap: Sequence[bool], width: int, wanted: Sequence[str]
) -> Iterator[int]:
    """Where a header may stand under an export's details, groups of columns, or a title with a comma in it."""
    usual = [_count_usual(cells, wanted) for cells in rows[: MAX_TITLE_ROWS + 1]]
    for n in range(1, len(usual)):
        after_one_gap = under_a_gap[n] and not any(under_a_gap[n + 1 : n + 3])
        wider = all(_count_filled(above) < _count_filled(rows[n]) for above in rows[:n])
        best_named = usual[n] >= min(2, width) and usual[n] > max(usual[:n])
        under_prose = n == 1 and after_one_gap and usual[0] < 2 and _is_spaced(rows[0]) and not _is_spaced(rows[1])
        stands_out = best_named and (after_one_gap or wider or _numbers_start_under(rows, n, width))
        if len(rows[n]) >= width and (under_prose or stands_out):
            yield n


def _numbers_start_under(rows: list[list[str]], n: int, width: int) -> bool:
    columns = zip(_columns(rows[: n + 1], width), _columns(rows[n + 1 :], width), strict=True)
    return any(_is_numeric(below) and not any(map(looks_numeric, above)) for above, below in columns)


def _is_numeric(column: list[str]) -> bool:
    return len(column) > 2 and all(map(looks_numeric, column))


def _is_spaced(cells: list[str]) -> bool:
    return len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])


def _looks_like_header(first: list[str], rest: list[list[str]], wanted: Sequence[str]) -> bool:
    keys = [header_key(cell) for cell in first]
    if any(name in keys for name in wanted):
        return True
    # Files that were joined end to end repeat their header.
    columns = _columns([row for row in rest if row != first], len(first))
    all_numbers = [bool(column) and all(map(looks_numeric, column)) for column in columns]
    named = keys[1:] if keys[0] == "" else keys
    if len(named) > 1 and named == list(map(str, range(len(named)))) and not all(all_numbers):
        return True  # as pandas names columns that have no names
    if _has_data(first, columns):
        return False
    if len(keys) > 1 and max(map(len, keys)) <= 100 and any(map(names_labels, keys)):
        return True
    if not all(map(_NAME.fullmatch, keys)):
        return False
    if len(keys) > 2 and any(map(names_negatives, keys)):
        return True
    names_prose = (
        all(len(key.split()) <= 2 and key.isascii() for key in keys) and max(map(usual_words, columns)) >= 8
    )
    names_classes = len(keys) > 1 and _are_short(keys) and any(map(_is_few_classes, columns))
    return any(all_numbers) or names_prose or names_classes or any(map(is_known, keys))


def _columns(rows: list[list[str]], width: int) -> list[list[str]]:
    """The cells of each column that are not empty."""
    return [[row[n].strip() for row in rows if n < len(row) and row[n].strip()] for n in range(width)]


def _has_data(cells: list[str], columns: list[list[str]]) -> bool:
    """A number, or something that stands in its column again."""
    return any(looks_numeric(cell.strip()) or cell.strip() in own for cell, own in zip(cells, columns, strict=True))


def _are_short(cells: list[str]) -> bool:
    return all(usual_words([cell]) <= 2 for cell in cells)


def _is_few_classes(cells: list[str]) -> bool:
    counts = Counter(cells)
    return 2 <= len(counts) <= 10 and min(counts.values()) >= 4


def _are_units(cells: list[str], names: list[str], rest: list[list[str]]) -> bool:
    """Such as `(1 to 5)` or mere dashes above numbers, or the header in a second script."""
    columns, keys = _columns(rest, len(cells)), list(map(header_key, cells))
    plain = [key for key in keys if key and not _BRACKETED.fullmatch(key)]
    if any(key.endswith(SENTENCE_ENDS) for key in plain) or not _are_short(plain) or _has_data(cells, columns):
        return False
    numeric = list(map(_is_numeric, columns))
    if any(_BRACKETED.fullmatch(key) and not looks_numeric(key[1:-1]) for key in compress(keys, numeric)):
        return True
    if "".join(compress(cells, numeric)).strip() and not "".join(cells).strip("-–— "):
        return True
    translated = "".join(cells).isascii() != "".join(names).isascii()
    return translated and _count_usual(cells) == _count_usual(names) == len(names) > 1
