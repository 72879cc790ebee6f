"""Statistics of a table's columns, from which their roles and the task are inferred."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

from bertsmith.data import headers
from bertsmith.data.cells import (
    SENTENCE_ENDS,
    as_text,
    fraction,
    is_boolean,
    is_fractional,
    is_number,
    is_score,
    looks_numeric,
    median_words,
    sample_evenly,
    split_labels,
)
from bertsmith.data.spans import as_span, is_tag_sequence, listed_entities, words_in
from bertsmith.data.table import Row, Table
from bertsmith.errors import InputError
from bertsmith.labels import label_key
from bertsmith.notes import option

_CODE = re.compile(r"(?=.*\d)[!-~]+")
_TIME_OF_DAY = re.compile(r"\d:\d\d")
_MAX_COMPARED = 50  # columns, so that a very wide table does not take quadratic time


def _is_code(cell: str) -> bool:
    """Whether it is one ASCII word with a digit, such as `gj04`."""
    return bool(_CODE.fullmatch(cell[:200]))


def _is_timestamp(cell: str) -> bool:
    """Such as `Mon Apr 06 22:19:45 PDT 2009`: a time of day, and at least a third of the characters digits."""
    return len(cell) <= 40 and bool(_TIME_OF_DAY.search(cell)) and fraction(map(str.isdigit, cell)) > 1 / 3


def _is_not_text(cell: str) -> bool:
    return looks_numeric(cell) or is_number(cell) or _is_code(cell) or _is_timestamp(cell)


@dataclass(frozen=True, eq=False)
class Column:
    """Counts are over all rows. What is costly to measure is measured on `sample`."""

    index: int
    title: str  # its name, or else its number from 1
    key: str  # its `header_key`, which is empty if there is no header
    rows: Sequence[Row]
    strings_only: bool = False

    def cell(self, row: Row) -> Any:
        cell = row.cells[self.index] if self.index < len(row.cells) else None
        return None if self.strings_only and not isinstance(cell, str) else cell

    @cached_property
    def cells(self) -> list[str]:
        """The cells that are not empty."""
        return list(filter(None, (as_text(self.cell(row)).strip() for row in self.rows)))

    @cached_property
    def counts(self) -> Counter[str]:
        return Counter(self.cells)

    @cached_property
    def sample(self) -> Sequence[str]:
        return sample_evenly(self.cells)

    @cached_property
    def words(self) -> float:
        return median_words(self.sample)

    @property
    def filled(self) -> float:
        return len(self.cells) / max(1, len(self.rows))

    @property
    def holds_booleans(self) -> bool:
        return bool(self.cells) and all(map(is_boolean, self.counts))

    @property
    def holds_scores(self) -> bool:
        return fraction(map(is_score, self.sample)) > 0.5

    @property
    def holds_fractions(self) -> bool:
        return any(map(is_fractional, self.sample))

    @property
    def holds_codes(self) -> bool:
        return all(_is_code(cell) and not looks_numeric(cell) for cell in self.sample)

    @property
    def holds_labels(self) -> bool:
        """Whether it repeats a few short names, alone or in lists."""
        names = {label_key(name) for cell in set(self.sample) for name in split_labels(cell)}
        size = len(self.sample)
        repeats = len(names) <= size / 4 or (size < 20 and len(self.counts) < size)
        are_short = all(len(name) <= 60 and not name.endswith(SENTENCE_ENDS) for name in names)
        return (repeats or self.holds_booleans) and are_short

    def holds_text(self, longest: float) -> bool:
        """`longest` is the `words` of the wordiest column."""
        if not self.cells or fraction(map(_is_not_text, self.sample)) > 0.9:
            return False
        if self.words >= longest:
            return True
        # A short answer beside its question is text. A word or two beside a whole article is its label.
        repeats = len(self.sample) >= 4 and len(set(self.sample)) <= min(len(self.sample) / 2, 30)
        if self.words <= 2:
            return not repeats and longest < 30
        are_phrases = self.words <= 6 and fraction(cell.endswith(SENTENCE_ENDS) for cell in self.sample) < 0.5
        return not (repeats and are_phrases)

    def picks_among(self, choices: int) -> bool:
        """Whether its cells are the numbers or letters of this many choices."""
        keys = set(map(label_key, self.sample))
        numberings = ("0123456789"[:choices], "123456789"[:choices], "abcdefghij"[:choices])
        return len(keys) > choices / 2 and any(keys <= set(numbering) for numbering in numberings)


class Columns:
    """All of a table's columns, with the tests that compare one with the others."""

    def __init__(self, table: Table, rows: Sequence[Row], strings_only: bool = False) -> None:
        self.table = table
        self.has_header = bool(table.names)
        self.all = [Column(n, table.title_of(n), key, rows, strings_only) for n, key in enumerate(table.keys)]

    def find(self, name: str, option_name: str = "text_column") -> Column:
        """By its name, or by its number from 1."""
        key, keys = headers.header_key(name), self.table.keys if self.has_header else []
        if keys.count(key) > 1:
            raise InputError(
                f"{self.table.name} has several columns named {name!r}. Give {option(option_name)} a number from 1."
            )
        if key in keys:
            return self.all[keys.index(key)]
        if name.isdecimal() and 1 <= int(name) <= len(self.all):
            return self.all[int(name) - 1]
        raise InputError(f"{self.table.name} has no column {name!r}. Its columns are {describe_columns(self.all)}.")

    def named(self, name_sets: Iterable[Sequence[str]]) -> tuple[Column, ...]:
        """The columns of the first set of names that the table has in full."""
        keys = set(self.table.keys) if self.has_header else set()
        return tuple(map(self.find, next((names for names in name_sets if set(names) <= keys), ())))

    def others(self, taken: Iterable[Column | None]) -> list[Column]:
        """The columns that are not taken, and were not written by `predict`."""
        taken = set(taken)
        return [
            column for column in self.all if column not in taken and not column.key.startswith(headers.PREDICTED)
        ]

    @cached_property
    def choices(self) -> tuple[Column, ...]:
        """The columns that are named as the choices of a multiple-choice task."""
        named = tuple(column for column in self.all if headers.CHOICE_HEADER.fullmatch(column.key))
        return self.named(headers.CHOICES_HEADERS) or (named if len(named) > 1 else ())

    def has_id_header(self, column: Column) -> bool:
        # A title above a table with no header passes for a header that names just its first column.
        under_a_title = column.index > 0 and not any(islice(self.table.keys, 1, None))
        return self.has_header and headers.is_id_header(column.key) and not under_a_title

    def holds_ids(self, column: Column) -> bool:
        cells = list(column.sample)
        if self.has_id_header(column) or fraction(map(_is_timestamp, cells)) > 0.9:
            return True
        # Under a header, distinct numbers that do not count upwards are more likely scores.
        if self.has_header and all(map(str.isdecimal, cells)) and cells != sorted(cells, key=lambda n: (len(n), n)):
            return False
        are_codes = all(_is_code(cell) or (cell.isascii() and cell.isalnum()) for cell in cells)
        return are_codes and not column.holds_fractions and len(set(cells)) > max(2, len(cells) / 2)

    def holds_entities(self, column: Column) -> bool:
        """Whether it has spans, sequences of tags, or lists with an item for each word of another column."""
        lists = [listed_entities(cell) or [] for cell in sample_evenly(list(column.counts))]
        if any(as_span(items[0]) for items in lists if items):
            return True
        sequences = [items for items in lists if len(items) > 1]
        if fraction(map(is_tag_sequence, sequences)) > 0.2:
            return True
        if not sequences and not any(cell.startswith("[") for cell in column.sample):
            return False
        return any(_has_one_tag_per_word(column, words) for words in self.others([column])[:_MAX_COMPARED])


def _has_one_tag_per_word(tags: Column, words: Column) -> bool:
    tag_lists, word_lists = [], []
    for row in sample_evenly(tags.rows, 100):
        tag_lists.append(list(map(as_text, listed_entities(tags.cell(row)) or [])))
        word_lists.append(words_in(words.cell(row), len(tag_lists[-1])))
    if fraction(len(own) == len(other) > 0 for own, other in zip(tag_lists, word_lists, strict=True)) < 0.9:
        return False
    if (words.key,) in headers.WORDS_HEADERS:
        return True
    lengths_vary = len(set(map(len, tag_lists))) > 2
    return lengths_vary and len(set().union(*tag_lists)) < len(set().union(*word_lists)) / 2


def prose_columns(columns: Sequence[Column]) -> list[Column]:
    """The columns that hold running text, rather than labels, numbers or ids."""
    longest = max((column.words for column in columns), default=0)
    return [column for column in columns if column.holds_text(longest)]


def describe_columns(columns: Iterable[Column]) -> str:
    """Each column's title and first cell, for a message."""
    return ", ".join(f"{column.title[:60]} ({''.join(column.cells[:1])[:30]!r})" for column in islice(columns, 30))
