"""What each column of a table holds, judged by its cells."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from enum import Enum, auto
from functools import cached_property
from itertools import pairwise
from statistics import median
from typing import Any

from bertsmith.data import cells, headers
from bertsmith.data.cells import SENTENCE_ENDS, as_text, fraction, sample_evenly
from bertsmith.data.questions import Reading, quoted
from bertsmith.data.spans import as_span, is_tag_sequence, listed_entities, words_in
from bertsmith.data.table import Row, Table
from bertsmith.errors import InputError
from bertsmith.labels import label_key

_CODE = re.compile(r"(?=.*[\d@])[!-~]+|[a-z]{7}|https?://\S+")
_DATE = re.compile(r"\d[-/.]\w+[-/.]\d|\d:\d\d")
_PAIR_SUFFIX = re.compile(r"(?:^|(?<= ))[12ab](?= |$)|[12]$")
_MAX_COMPARED = 50  # columns, so that a very wide table does not take quadratic time
_MANY_CLASSES = 2000  # more distinct phrases are texts, unless a header says otherwise
_FEW_ROWS = 8  # too few for a class to show by repeating


class Kind(Enum):
    EMPTY = auto()
    IDS = auto()  # row numbers, dates, links and codes
    NUMBERS = auto()
    CLASSES = auto()  # short names that repeat, alone or in lists
    NESTED = auto()  # other lists, and objects
    NAMES = auto()  # a word or two, which differ from row to row
    PROSE = auto()


TEXT_KINDS = (Kind.PROSE, Kind.NAMES, Kind.CLASSES)


@dataclass(frozen=True, eq=False)
class Column:
    """Counts are over all rows. What is costly to measure is measured on `sample`, which spans them."""

    index: int
    name: str  # empty if there is no header
    rows: Sequence[Row]

    @property
    def key(self) -> str:
        return headers.header_key(self.name)

    @property
    def title(self) -> str:
        return self.name or str(self.index + 1)

    def cell(self, row: Row) -> Any:
        return row.cells[self.index] if self.index < len(row.cells) else None

    def where(self, table: Table, cell: str) -> str:
        return table.where(self.rows[self.texts.index(cell)])

    @cached_property
    def texts(self) -> list[str]:
        """Each row's cell."""
        index = self.index
        return [as_text(row.cells[index]).strip() if index < len(row.cells) else "" for row in self.rows]

    @cached_property
    def cells(self) -> list[str]:
        """The cells that are not empty."""
        return list(filter(None, self.texts))

    @cached_property
    def counts(self) -> Counter[str]:
        return Counter(self.cells)

    @cached_property
    def sample(self) -> Sequence[str]:
        return sample_evenly(self.cells)

    @cached_property
    def words(self) -> float:
        return cells.median_words(self.sample)

    @cached_property
    def holds_sentences(self) -> bool:
        return self.words >= 2 and fraction(cell.endswith(SENTENCE_ENDS) for cell in self.sample) > 0.5

    @cached_property
    def kind(self) -> Kind:
        sample = [cell for cell in self.sample if not cells.is_missing_marker(cell) and cell not in ("[]", "{}")]
        if not sample:
            return Kind.EMPTY
        if fraction(map(cells.is_score, sample)) > 0.9:
            return Kind.IDS if self._are_row_numbers(sample) else Kind.NUMBERS
        if fraction(map(_is_date, sample)) > 0.9:
            return Kind.IDS
        nested = [value for value in map(cells.parse_nested, sample) if isinstance(value, list | dict)]
        are_flat = all(isinstance(value, list) and {list, dict}.isdisjoint(map(type, value)) for value in nested)
        if are_flat and not self.holds_sentences and self._repeats_names():
            return Kind.CLASSES
        if len(nested) > len(sample) / 2:
            return Kind.NESTED
        if len(sample) >= _FEW_ROWS and fraction(bool(_CODE.fullmatch(cell[:200])) for cell in sample) > 0.9:
            return Kind.IDS
        return Kind.PROSE if self.holds_sentences or self.words >= 3 else Kind.NAMES

    def _are_row_numbers(self, sample: list[str]) -> bool:
        """Whether they count up by one, are padded with zeros, or have no header and are too many for classes."""
        first = [int(cell) for cell in self.cells[:200] if cell.isdecimal() and len(cell) < 40]
        if not all(map(str.isdecimal, sample)):
            return False
        count_up = fraction(after == before + 1 for before, after in pairwise(first)) > 0.5
        are_many = len(self.counts) > max(200, len(self.cells) / 10) or min(map(len, sample)) > 5
        are_codes = len(self.counts) > 200 and min(map(len, sample)) > 4 and any(cell[0] == "0" for cell in sample)
        return (count_up and len(set(sample)) == len(sample) > 2) or are_codes or (not self.name and are_many)

    def _repeats_names(self) -> bool:
        names = {label_key(name) for cell in set(self.sample) for name in cells.split_labels(cell[:2000])}
        if cells.median_words(list(names)) > 4 or self.words > 8:
            return False
        if len(self.cells) < _FEW_ROWS:
            return len(self.counts) < len(self.cells)
        return len(names) <= len(self.sample) / 2 or len(self.counts) <= min(len(self.cells) / 3, _MANY_CLASSES)

    @property
    def is_filled(self) -> bool:
        """Whether most rows have it, unlike a column of occasional remarks."""
        return 2 * len(self.cells) >= len(self.rows)

    @property
    def is_running_text(self) -> bool:
        return self.kind is Kind.PROSE and self.is_filled

    @property
    def is_constant(self) -> bool:
        return len(set(self.sample)) <= 1 < len(self.rows) and len(self.counts) <= 1

    @property
    def can_be_label(self) -> bool:
        is_named = headers.names_label(self.name) or headers.names_topic(self.name)
        are_rare_classes = self.kind is Kind.NAMES and (is_named or len(self.cells) < _FEW_ROWS)
        return (self.kind in (Kind.NUMBERS, Kind.CLASSES) or are_rare_classes) and not self.is_constant

    @property
    def holds_booleans(self) -> bool:
        return self.kind is Kind.NUMBERS and all(map(cells.is_boolean, self.counts))

    @property
    def is_flag(self) -> bool:
        """Whether it has a header and says yes or no, perhaps by a tick or an empty cell."""
        if self.is_constant:
            return bool(self.name) and 0 < len(self.cells) < len(self.rows) and self.cells[0].lower() in cells.TICKS
        return bool(self.name) and self.holds_booleans

    @property
    def is_verdict(self) -> bool:
        """Whether it accepts or rejects a row's label, corrects it, or adds one."""
        if self.kind not in (Kind.NUMBERS, Kind.CLASSES, Kind.NAMES) or (self.is_constant and self.is_filled):
            return False
        rejects = len(set(self.sample)) <= 5 and not headers.VERDICTS.isdisjoint(map(label_key, set(self.sample)))
        adds = not self.is_filled and bool(re.fullmatch(r"label ?\d", self.key))
        return rejects or adds or headers.names_verdict(self.name)

    @property
    def repeats(self) -> bool:
        return 2 * len(set(self.sample)) <= len(self.sample)

    @property
    def is_qualifier(self) -> bool:
        """Whether the label may be about it: an aspect, a list of keywords, or one of a few claims."""
        has_topics = self.kind is Kind.PROSE and (
            headers.names_topic(self.name) or (self.repeats and self.holds_sentences)
        )
        is_list = self.kind is Kind.NESTED and self.sample[0].startswith(('["', "['"))
        return headers.names_qualifier(self.name) or has_topics or (is_list and self.key not in headers.WORDS)

    def adds_to(self, texts: list["Column"]) -> bool:
        """Whether it is running text that is no part or parse of these texts, and does not explain the label."""
        is_derived = any(
            self.texts[0] in own.texts[0] or (own.key and self.key.startswith(own.key)) for own in texts
        )
        return self.is_running_text and not is_derived and not headers.names_explanation(self.name)

    def is_title_of(self, body: "Column") -> bool:
        """A `subject` of a word or two that repeats is a class, which may give the label away."""
        is_class = self.kind is Kind.CLASSES and self.words <= 2
        return headers.names_title_of(self.name, body.name) and self.kind in TEXT_KINDS and not is_class

    def picks_among(self, choices: int) -> bool:
        """Whether its cells are just the numbers or the letters of this many choices."""
        keys = {label_key(cell) for cell in self.sample if not cells.is_missing_marker(cell)}
        return any(keys == set(numbering[:choices]) for numbering in ("0123456789", "123456789", "abcdefghij"))

    def renames(self, other: "Column") -> bool:
        """Whether it has another name for each of the other's classes."""
        if not len(self.counts) == len(other.counts) <= len(self.rows) / 3:
            return False
        return len(set(zip(self.texts, other.texts, strict=True)) - {("", "")}) == len(self.counts)


def _is_date(cell: str) -> bool:
    """Such as `2024-02-29`, or `Mon Apr 06 22:19:45 PDT 2009`."""
    return len(cell) <= 40 and bool(_DATE.search(cell)) and fraction(map(str.isdigit, cell)) > 1 / 3


def example(texts: Sequence[Column], label: Column | None = None) -> str:
    """The first row that has the last of these columns, for a message."""
    row = next((row for row, cell in enumerate((label or texts[-1]).texts) if cell), 0)
    parts = [quoted(*(column.texts[row] for column in texts)), quoted(label.texts[row]) if label else ""]
    return " -> ".join(filter(None, parts))


def explain_conflicts(texts: list[Column], labels: list[Column], others: list[Column]) -> list[Column]:
    """If many equal texts have different labels, those of `others` that tell most of them apart."""

    def count_distinct(columns: list[Column]) -> int:
        return len(set(zip(*(column.texts for column in columns), strict=True)))

    def count_conflicts(columns: list[Column]) -> int:
        return count_distinct(columns + labels) - count_distinct(columns)

    if not others or (conflicts := count_conflicts(texts)) <= len(labels[0].rows) / 10:
        return []
    return [column for column in others[:_MAX_COMPARED] if count_conflicts([*texts, column]) < conflicts / 2]


def are_corrections(first: Column, second: Column) -> bool:
    pairs = sample_evenly(list(zip(first.texts, second.texts, strict=True)), 50)
    likeness = [SequenceMatcher(None, one[:150], other[:150]).ratio() for one, other in pairs]
    return len(pairs) >= _FEW_ROWS and median(likeness) >= 0.85


class Columns:
    def __init__(self, table: Table) -> None:
        self.table = table
        names = table.names or [""] * table.width
        self.all = [Column(index, name.strip(), table.sample) for index, name in enumerate(names)]

    def find(self, name: str) -> Column:
        """By its name, or by its number from 1."""
        found = [column for column in self.all if column.name and column.key == headers.header_key(name)]
        if len(found) > 1:
            remedy = "Rename one, or give a column's number from 1."
            raise InputError(f"{self.table.name} has several columns named {name!r}. {remedy}")
        if not found and name.isdecimal() and 1 <= int(name) <= len(self.all):
            return self.all[int(name) - 1]
        if not found:
            raise InputError(f"{self.table.name} has no column {name!r}. {self.describe()}")
        return found[0]

    def first_named(self, names: Iterable[str]) -> Column | None:
        return next((self.find(name) for name in names if name in self.table.keys), None)

    def named(self, name_sets: Iterable[Sequence[str]]) -> list[Column]:
        """The columns of the first set of names that the table has in full."""
        keys = set(self.table.keys) - {""}
        return list(map(self.find, next((names for names in name_sets if set(names) <= keys), ())))

    def others(self, taken: Iterable[Column | None]) -> list[Column]:
        """The columns that are not taken, and are not named as ids, dates or predictions."""
        taken = set(taken)
        return [column for column in self._of_content if column not in taken]

    @cached_property
    def _of_content(self) -> list[Column]:
        first = self.all[0]
        has_pandas_index = self.table.names and not first.name and first.kind in (Kind.NUMBERS, Kind.IDS)
        columns = self.all[1:] if has_pandas_index else self.all
        return [column for column in columns if not headers.names_bookkeeping(column.name)]

    def prose(self, taken: Iterable[Column | None]) -> list[Column]:
        return [column for column in self.others(taken) if column.is_running_text]

    def twins(self, free: list[Column]) -> list[Column]:
        """Two texts whose names differ just in a number or a letter, such as `q1` and `q2`."""
        by_stem = defaultdict(list)
        for column in [column for column in free if column.is_running_text] or free:
            stem, is_numbered = _PAIR_SUFFIX.subn("", headers.words_of(column.name))
            if is_numbered and column.kind in (Kind.PROSE, Kind.NAMES):
                by_stem[stem].append(column)
        pairs = [columns for columns in by_stem.values() if len(columns) == 2]
        return sorted(pairs[0], key=lambda column: column.key) if len(pairs) == 1 else []

    def choices(self, among: list[Column]) -> list[Column]:
        """The columns that are named as the choices of a multiple-choice task, or the one that lists them."""
        among = among or self.all
        listed = [column for column in among if headers.CHOICES.search(column.key) and column.sample]
        listed = [column for column in listed if column.sample[0].startswith(("[", "{"))]
        named = [column for column in among if headers.CHOICE.fullmatch(column.key)]
        named = [] if all(column.is_flag for column in named) else named  # labels may be lettered too
        is_pair = len(named) == 2 and len(named[0].key) == 1  # `a` and `b`
        return listed[:1] or (named if len(named) > 1 and not is_pair else [])

    def reading(self, texts: Sequence[Column], label: Column | None = None) -> Reading:
        """These texts, or else this label, as the answer to a question."""
        if label:
            return f"{example(texts, label)} (one of {len(label.counts):,})", {
                "label_column": self._as_option(label)
            }
        names = list(map(self._as_option, texts))
        return example(texts), {"text_column": names if len(names) > 1 else names[0]}

    def _as_option(self, column: Column) -> str | int:
        return column.name if column.name and self.table.keys.count(column.key) == 1 else column.index + 1

    def describe(self) -> str:
        shown = (f"{column.title[:60]} ({''.join(column.cells[:1])[:30]!r})" for column in self.all[:30])
        return f"Its columns are {', '.join(shown)}."

    def holds_entities(self, column: Column) -> bool:
        """Whether it has spans, sequences of tags, or lists with an item for each word of another column."""
        lists = [listed_entities(cell) or [] for cell in set(column.sample)]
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
    lengths_vary = len(set(map(len, tag_lists))) > 2
    has_few_tags = len(set().union(*tag_lists)) < len(set().union(*word_lists)) / 2
    return words.key in headers.WORDS or (lengths_vary and has_few_tags)
