"""Working out, from a table's first rows, which columns hold text."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from statistics import median

from bertsmith.data.tables.column_names import TEXT_HEADERS, header_key, names_ids
from bertsmith.errors import InputError
from bertsmith.keywords import either

_NUMBER = re.compile(r"[-+]?[\d.,:/ -]*\d%?")
_CODE = re.compile(r"(?=.*\d)[!-~]+")
_WORD = re.compile(r"[\u3400-\u9fff]|[^\s\u3400-\u9fff]+")
SENTENCE_ENDS = tuple(".?!。？！")


def is_number(cell: str) -> bool:
    return len(cell) < 40 and bool(_NUMBER.fullmatch(cell.strip()))


def column_of(rows: list[list[str]], index: int) -> list[str]:
    return [row[index].strip() for row in rows if index < len(row) and row[index].strip()]


def _share(flags: list[bool]) -> float:
    return sum(flags) / max(1, len(flags))


def usual_words(cells: list[str]) -> float:
    """The usual number of words in a cell. Two hanzi count as one word."""
    sizes = [sum(1 if word.isascii() or len(word) > 1 else 0.5 for word in _WORD.findall(c[:400])) for c in cells]
    return median(sizes) if sizes else 0


@dataclass(frozen=True)
class Columns:
    """A sample of a table, column by column."""

    table: str
    names: list[str] | None
    cells: list[list[str]]  # those that are not empty
    rows: int

    @staticmethod
    def of(table: str, names: list[str] | None, rows: list[list[str]], width: int) -> "Columns":
        return Columns(table, names, [column_of(rows, index) for index in range(width)], len(rows))

    @cached_property
    def keys(self) -> list[str]:
        return [header_key(name) for name in self.names or []]

    def listing(self, indices: Iterable[int]) -> str:
        return ", ".join(
            f"{(self.names[n].strip()[:60] if self.names else '') or n + 1} ({(self.cells[n] or [''])[0][:30]!r})"
            for n in islice(indices, 30)
        )

    def find(self, name: str, option: str = "--text-column") -> int:
        if self.keys.count(header_key(name)) > 1:
            raise InputError(f"{self.table} has several columns named {name!r}. Give {option} a number from 1.")
        if header_key(name) in self.keys:
            return self.keys.index(header_key(name))
        if name.isdecimal() and 1 <= int(name) <= len(self.cells):
            return int(name) - 1
        raise InputError(
            f"{self.table} has no column {name!r}. Its columns are {self.listing(range(len(self.cells)))}."
        )

    def named(self, choices: Iterable[Sequence[str]]) -> tuple[int, ...]:
        """The columns of the first of these sets of headers that is there whole."""
        return tuple(map(self.find, next((names for names in choices if set(names) <= set(self.keys)), ())))

    def named_as_id(self, index: int) -> bool:
        # A title above a table with no header passes for one that names just its first column.
        under_a_title = index > 0 and not any(islice(self.keys, 1, None))
        return bool(self.keys) and names_ids(self.keys[index]) and not under_a_title

    def mostly_full(self, index: int) -> bool:
        return 2 * len(self.cells[index]) >= self.rows

    def running_text(self, among: Iterable[int]) -> list[int]:
        words = {index: usual_words(self.cells[index]) for index in among}
        longest = max(words.values(), default=0)
        return [index for index in words if _is_text(self.cells[index], words[index], longest)]

    def which_text(self, candidates: Sequence[int], how: str | None = None) -> InputError:
        how = how or either("or pass it twice for pairs", "or a list of two for pairs")
        return InputError(
            f"{self.table}: which column holds the text? Pass --text-column, {how}. "
            f"The candidates are {self.listing(candidates or range(len(self.cells)))}."
        )


def is_code(cell: str) -> bool:
    return bool(_CODE.fullmatch(cell[:200]))


def _is_text(cells: list[str], words: float, longest: float) -> bool:
    numbers_or_codes = _share([is_number(cell) or is_code(cell) for cell in cells]) > 0.9
    repeats = len(cells) >= 4 and len(set(cells)) <= min(len(cells) / 2, 30)
    phrases = words <= 6 and _share([cell.endswith(SENTENCE_ENDS) for cell in cells]) < 0.5
    # A short answer beside its question is text. A word or two beside a whole article is its label.
    label = words < longest and ((repeats or longest >= 30) if words <= 2 else (repeats and phrases))
    return bool(cells) and not numbers_or_codes and not label


def choose_text_columns(columns: Columns, wanted: Sequence[str]) -> tuple[int, ...]:
    """One column for texts, or two for pairs, counted from 0."""
    if settled := tuple(map(columns.find, wanted)) or columns.named(TEXT_HEADERS):
        return settled
    width = len(columns.cells)
    candidates = [0] if width == 1 else columns.running_text(range(width))
    in_use = sum(map(bool, columns.cells))
    # A column of occasional remarks is no second side: as pairs, most rows would be lost.
    if len(candidates) == 1 or (len(candidates) == in_use == 2 and all(map(columns.mostly_full, candidates))):
        return tuple(candidates)
    raise columns.which_text(candidates)
