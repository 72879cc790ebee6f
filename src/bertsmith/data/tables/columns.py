"""What each column of a table holds."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

from bertsmith.data.labels.numbers import has_fraction, is_number, is_score
from bertsmith.data.labels.spans import as_span, listed_entities, words_in
from bertsmith.data.labels.values import is_flag, split_labels
from bertsmith.data.tables import cells as headers
from bertsmith.data.tables.cells import SENTENCE_ENDS, as_text, looks_numeric, usual_words
from bertsmith.data.tables.table import Grid, Row, Table
from bertsmith.errors import InputError
from bertsmith.labels import OUTSIDE, is_tag, label_key

_CODE = re.compile(r"(?=.*\d)[!-~]+")
_TIME_OF_DAY = re.compile(r"\d:\d\d")
# Counts are over all rows. What is costly to measure is measured on this many, spread over the whole table.
_SAMPLE_ROWS = 1000
_MAX_COMPARED = 50  # columns, so that a very wide table takes no quadratic time


def spread(items: Sequence[Any], count: int = _SAMPLE_ROWS) -> Sequence[Any]:
    return items[:: max(1, -(-len(items) // count))]


def share(flags: Iterable[bool]) -> float:
    counts = Counter(flags)
    return counts[True] / max(1, counts.total())


def is_code(cell: str) -> bool:
    return bool(_CODE.fullmatch(cell[:200]))


def _is_timestamp(cell: str) -> bool:
    """Such as `Mon Apr 06 22:19:45 PDT 2009`: a time of day, and at least a third of the characters digits."""
    return len(cell) <= 40 and bool(_TIME_OF_DAY.search(cell)) and share(map(str.isdigit, cell)) > 1 / 3


def _is_no_text(cell: str) -> bool:
    return looks_numeric(cell) or is_number(cell) or is_code(cell) or _is_timestamp(cell)


@dataclass(frozen=True, eq=False)
class Column:
    index: int
    title: str  # what --text-column would call it
    key: str  # its header in lower case, or empty
    rows: Sequence[Row]
    strings_only: bool = False

    def cell(self, row: Row) -> Any:
        cell = row.cells[self.index] if self.index < len(row.cells) else None
        return None if self.strings_only and not isinstance(cell, str) else cell

    @cached_property
    def cells(self) -> list[str]:
        """Those that are not empty."""
        texts = (as_text(self.cell(row)).strip() for row in self.rows)
        return list(filter(None, texts))

    @cached_property
    def counts(self) -> Counter[str]:
        return Counter(self.cells)

    @cached_property
    def sample(self) -> Sequence[str]:
        return spread(self.cells)

    @cached_property
    def words(self) -> float:
        return usual_words(self.sample)

    @property
    def filled(self) -> float:
        return len(self.cells) / max(1, len(self.rows))

    @property
    def holds_flags(self) -> bool:
        return bool(self.cells) and all(map(is_flag, self.counts))

    @property
    def holds_scores(self) -> bool:
        return share(map(is_score, self.sample)) > 0.5

    @property
    def holds_fractions(self) -> bool:
        return any(map(has_fraction, self.sample))

    @property
    def holds_codes(self) -> bool:
        """Such as `gj04`."""
        return all(is_code(cell) and not looks_numeric(cell) for cell in self.sample)

    @property
    def holds_labels(self) -> bool:
        """A few short names, over and over, alone or in lists."""
        names = {label_key(name) for cell in set(self.sample) for name in split_labels(cell)}
        size = len(self.sample)
        repeat = len(names) <= size / 4 or (size < 20 and len(self.counts) < size)
        are_short = all(len(name) <= 60 and not name.endswith(SENTENCE_ENDS) for name in names)
        return (repeat or self.holds_flags) and are_short

    def holds_text(self, longest: float) -> bool:
        """`longest` is the usual number of words in the wordiest column."""
        if not self.cells or share(map(_is_no_text, self.sample)) > 0.9:
            return False
        if self.words >= longest:
            return True
        # A short answer beside its question is text. A word or two beside a whole article is its label.
        repeats = len(self.sample) >= 4 and len(set(self.sample)) <= min(len(self.sample) / 2, 30)
        if self.words <= 2:
            return not repeats and longest < 30
        are_phrases = self.words <= 6 and share(cell.endswith(SENTENCE_ENDS) for cell in self.sample) < 0.5
        return not (repeats and are_phrases)

    def picks_among(self, endings: int) -> bool:
        keys = set(map(label_key, self.sample))
        numberings = ("0123456789"[:endings], "123456789"[:endings], "abcdefghij"[:endings])
        return len(keys) > endings / 2 and any(keys <= set(numbering) for numbering in numberings)


class Columns:
    def __init__(self, table: Table, rows: Sequence[Row], strings_only: bool = False) -> None:
        self.table = table
        self.separator = table.separator if isinstance(table, Grid) else None
        self.has_header = bool(table.names)
        keys = list(map(headers.header_key, table.names or [""] * table.width))
        self.all = [Column(index, table.title_of(index), key, rows, strings_only) for index, key in enumerate(keys)]
        self._keys = keys

    def find(self, name: str, option: str = "--text-column") -> Column:
        key = headers.header_key(name)
        if self.has_header and self._keys.count(key) > 1:
            raise InputError(
                f"{self.table.name} has several columns named {name!r}. Give {option} a number from 1."
            )
        if self.has_header and key in self._keys:
            return self.all[self._keys.index(key)]
        if name.isdecimal() and 1 <= int(name) <= len(self.all):
            return self.all[int(name) - 1]
        raise InputError(f"{self.table.name} has no column {name!r}. Its columns are {listing(self.all)}.")

    def named(self, choices: Iterable[Sequence[str]]) -> tuple[Column, ...]:
        """The columns of the first of these sets of headers that is there whole."""
        keys = set(self._keys) if self.has_header else set()
        names = next((names for names in choices if set(names) <= keys), ())
        return tuple(map(self.find, names))

    def others(self, taken: Iterable[Column | None]) -> list[Column]:
        """All but these, and but those that `predict` wrote."""
        taken = set(taken)
        return [c for c in self.all if c not in taken and not c.key.startswith(headers.PREDICTED)]

    def where(self, column: Column, cell: str) -> str:
        return next(self.table.where(row) for row in column.rows if as_text(column.cell(row)).strip() == cell)

    @cached_property
    def endings(self) -> tuple[Column, ...]:
        named = tuple(column for column in self.all if headers.names_an_ending(column.key))
        return self.named(headers.CHOICES_HEADERS) or (named if len(named) > 1 else ())

    def is_named_as_ids(self, column: Column) -> bool:
        # A title above a table with no header passes for a header that names just its first column.
        under_a_title = column.index > 0 and not any(islice(self._keys, 1, None))
        return self.has_header and headers.names_ids(column.key) and not under_a_title

    def holds_ids(self, column: Column) -> bool:
        cells = list(column.sample)
        if self.is_named_as_ids(column) or share(map(_is_timestamp, cells)) > 0.9:
            return True
        # Under a header, distinct numbers that do not count upwards are more likely scores.
        if self.has_header and all(map(str.isdecimal, cells)) and cells != sorted(cells, key=lambda n: (len(n), n)):
            return False
        are_codes = all(is_code(cell) or (cell.isascii() and cell.isalnum()) for cell in cells)
        return are_codes and not column.holds_fractions and len(set(cells)) > max(2, len(cells) / 2)

    def holds_entities(self, column: Column) -> bool:
        """Spans, sequences of tags, or any lists with an item for each word of another column."""
        lists = [listed_entities(cell) or [] for cell in spread(list(column.counts))]
        if any(as_span(items[0]) for items in lists if items):
            return True
        sequences = [list(map(as_text, items)) for items in lists if len(items) > 1]
        tagged = [OUTSIDE in tags and share(map(is_tag, tags)) > 0.7 for tags in sequences]
        if any(tagged) and share(tagged) > 0.2:
            return True
        if not sequences and not any(cell.startswith("[") for cell in column.sample):
            return False
        return any(_has_a_tag_for_each_word(column, words) for words in self.others([column])[:_MAX_COMPARED])


def _has_a_tag_for_each_word(tags: Column, words: Column) -> bool:
    tag_lists, word_lists = [], []
    for row in spread(tags.rows, 100):
        tag_lists.append(list(map(as_text, listed_entities(tags.cell(row)) or [])))
        word_lists.append(words_in(words.cell(row), len(tag_lists[-1])))
    if share(len(own) == len(other) > 0 for own, other in zip(tag_lists, word_lists, strict=True)) < 0.9:
        return False
    if (words.key,) in headers.WORDS_HEADERS:
        return True
    lengths_vary = len(set(map(len, tag_lists))) > 2
    return lengths_vary and len(set().union(*tag_lists)) < len(set().union(*word_lists)) / 2


def running_text(columns: Sequence[Column]) -> list[Column]:
    longest = max((column.words for column in columns), default=0)
    return [column for column in columns if column.holds_text(longest)]


def listing(columns: Iterable[Column]) -> str:
    """Each column's title, and its first cell."""
    return ", ".join(f"{column.title[:60]} ({''.join(column.cells[:1])[:30]!r})" for column in islice(columns, 30))
