"""What a column of labels means: classes, sets of them, or amounts."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache
from itertools import islice
from typing import Any

from bertsmith.data import cells, headers
from bertsmith.data.cells import is_number, possible_values, split_labels
from bertsmith.data.columns import Columns
from bertsmith.data.missing_labels import ask_if_unfinished, find_markers
from bertsmith.data.questions import Question, ask, quoted
from bertsmith.data.roles import Roles
from bertsmith.data.table import Grid, Table
from bertsmith.labels import as_boolean, label_key
from bertsmith.notes import counted
from bertsmith.options import ReadOptions
from bertsmith.task_table import LabelKind, label_kind

_FEW_CLASSES = 20
_FEW_TYPOS = 5  # cells that alone would change the task, in a column of at least twenty times as many
_EMPTY_SETS = {"[]", "{}", "()", "set()"}
_MEASURE = re.compile(r"\(?\d[\d.,]* ?[^\d\s]{1,6}")  # such as 45k, 500 g or (340.00)
_ID_LIST = re.compile(r"(?:0|[1-9]\d{0,17})(?:,(?:0|[1-9]\d{0,17}))*")
# These are matched against a header's words, so that `language` is no `age`. Chinese has no spaces to go by.
_CLASS_WORD = re.compile(r"class(es|ification)?|categor(y|ies)|code|intent|topic|type|id|language|country|.*类.*")
_AMOUNT_WORD = re.compile(r"(price|rent|cost|salary|amount|count|age|year|weight)s?|.*((?<!评)价|(?<!质)量|额).*")
_SCALE_WORD = re.compile(r"(?:score|rating|star|grade|point)s?|similarity|.*[分星].*")
_PLURAL_WORD = re.compile(r"labels|tags|categories|topics|classes|genres|intents|emotions")


class LabelCells:
    def __init__(self, table: Table, roles: Roles, options: ReadOptions, known: Sequence[str]) -> None:
        """`known` are the labels that the model has."""
        self.table = table
        self.roles = roles
        self.options = options
        self.column = Columns(table).all[(roles.labels or roles.texts)[0]]
        found = self.column.counts if roles.labels else Counter()
        self._markers: set[str] = set()
        for given in options.missing_cells or ():  # a marker may have a comma in it
            self._markers.update(map(label_key, [given] if given in found else given.split(",")))
        # An answer such as `None` may be a word of its context, and tags are checked one by one.
        has_markers = len(roles.labels) == 1 and label_kind(roles.task) not in (
            LabelKind.ANSWERS,
            LabelKind.ENTITIES,
        )
        if options.missing is None and has_markers:
            self._markers = set(map(label_key, find_markers(table, self.column, known or options.label_names)))
        labels = (cell for cell in found if not self._markers or label_key(cell) not in self._markers)
        self.counts = Counter({cell: found[cell] for cell in labels})
        self._gap = _find_gap(self.counts)

    def split(self, cell: str) -> list[str]:
        return cell.split(self._gap) if self._gap and cell else split_labels(cell)

    def _header_has(self, word: re.Pattern[str]) -> bool:
        return any(map(word.fullmatch, headers.words_of(self.column.name).split()))

    def _ask(self, cell: str, question: str, readings: dict[str, Any]) -> Question:
        return ask(self.column.where(self.table, cell), question, readings.items())

    def task(self) -> str:
        """`classify`, `multilabel` or `regress`."""
        if len(self.roles.labels) > 1:
            return "multilabel"
        with_commas = [cell for cell in self.counts if "," in cell]
        numbers = list(filter(is_number, self.counts))
        if self.options.label_names:
            return "multilabel" if any(len(self.split(cell)) > 1 for cell in self.counts) else "classify"
        if are_multi_hot(self.counts):
            return "multilabel"
        if with_commas and are_lists_of_ids(self.counts):
            return self._sets_or_decimals(with_commas)
        measures = [cell for cell in self.counts if _MEASURE.fullmatch(cell) and not is_number(cell)]
        if 2 * len(measures) > len(self.counts) and (len(measures) > 10 or self._header_has(_AMOUNT_WORD)):
            problem = f"labels such as {measures[0]!r} are not plain numbers. If they are amounts, write them so."
            raise self._ask(measures[0], problem, {f"{len(self.counts):,} classes": {"task": "classify"}})
        if self._gap:
            return "multilabel"
        if 2 * len(numbers) <= len(self.counts):
            return self._classes_or_sets()
        if self._header_has(_CLASS_WORD) and not self._header_has(_AMOUNT_WORD):
            return "classify"
        if fractions := list(filter(cells.is_fractional, numbers)):
            return self._unless_typos(fractions, "regress") if len(numbers) <= _FEW_CLASSES else "regress"
        return self._classes_or_amounts(numbers)

    def _classes_or_amounts(self, numbers: list[str]) -> str:
        values = {cells.as_integer(number) or 0 for number in numbers}
        low, high = min(values), max(values)
        has_units = any(not number[-1].isdigit() or number[0] in "$€£¥" for number in numbers)
        if (self._header_has(_AMOUNT_WORD) or has_units) and not values <= {0, 1}:
            return "regress"
        is_small = low >= -10 and high <= 10
        # How alike two texts are is scored from 0 to 5, say, and their classes are two or three.
        is_graded_pair = len(self.roles.segments) == 2 and len(values) > 4 and self.column.key not in headers.LABELS
        if self._header_has(_SCALE_WORD) and (is_graded_pair or not is_small):
            return "regress"
        is_named = headers.names_label(self.column.name) or headers.names_topic(self.column.name)
        are_numbered = low in (0, 1) and (high - low < len(values) or (is_named and self.column.repeats))
        if len(values) <= _FEW_CLASSES:
            are_classes = is_small or is_named or are_numbered
        else:
            are_classes = are_numbered and (is_named or not self.column.name)
        if are_classes and not is_graded_pair:
            return "classify"
        readings = {
            f"{len(values):,} classes such as {quoted(*numbers[:3])}": {"task": "classify"},
            f"amounts from {low} to {high}": {"task": "regress"},
        }
        raise self._ask(numbers[0], f"are the numbers in column {self.column.title} classes or amounts?", readings)

    def _sets_or_decimals(self, with_commas: list[str]) -> str:
        lists = [list(map(int, cell.split(","))) for cell in with_commas if _ID_LIST.fullmatch(cell)]
        # Decimals do not always ascend, as `4,27` does, and those of two digits are not whole labels too.
        stand_alone = cells.fraction(str(later) in self.counts for ids in lists for later in ids[1:] if later > 9)
        are_ids = stand_alone > 0.5 and all(ids == sorted(ids) for ids in lists)
        if are_ids or not all(map(is_number, with_commas)) or self._header_has(_PLURAL_WORD):
            return self._unless_typos(with_commas, "multilabel")
        # Where a comma marks decimals, a spreadsheet saves CSV with semicolons.
        is_measure = self._has_semicolons and self.column.key not in ("", *headers.LABELS)
        if is_measure or self._header_has(_SCALE_WORD) or self._header_has(_AMOUNT_WORD):
            return "regress"
        cell = with_commas[0]
        readings = {
            f"the labels {quoted(*cell.split(','))}": {"task": "multilabel"},
            f"the number {cell.replace(',', '.')}": {"task": "regress"},
        }
        raise self._ask(cell, f"what does the label {cell!r} mean?", readings)

    def _classes_or_sets(self) -> str:
        parts = {cell: list(map(label_key, split_labels(cell))) for cell in self.counts}
        several = [cell for cell in parts if len(set(parts[cell])) > 1]
        if any(cell.startswith(("[", "{", "('")) for cell in parts):
            sets = set(map(frozenset, parts.values()))
            is_one_or_none = len(sets) == 2 and frozenset() in sets
            return "multilabel" if several or is_one_or_none else "classify"

        # Separate labels occur anywhere in a list. The parts of one name, or of a path, keep their positions.
        first = {names[0] for names in parts.values() if names}
        if any(not first.isdisjoint(parts[cell][1:]) for cell in several):
            return self._unless_typos(several, "multilabel")
        uses = Counter(name for names in parts.values() for name in set(names))
        alone = {names[0] for names in parts.values() if len(names) == 1}
        apart = [cell for cell in several if parts[cell][0] in alone or min(map(uses.__getitem__, parts[cell])) > 1]
        if not apart:
            return "classify"  # as in "Yes, fully" and "Yes, partly"
        if self._header_has(_PLURAL_WORD):
            return "multilabel"
        readings = {quoted(*split_labels(apart[0])): {"task": "multilabel"}, "one class": {"task": "classify"}}
        raise self._ask(apart[0], f"is {quoted(apart[0])} several labels?", readings)

    def _unless_typos(self, deciding: list[str], task: str) -> str:
        count = sum(self.counts[cell] for cell in deciding)
        if count > min(_FEW_TYPOS, self.counts.total() / 20):
            return task
        problem = f"just {count} of {self.counts.total():,} labels would make the task {task}. Are they mistakes?"
        readings = {
            f"labels such as {quoted(deciding[0])}": {"task": task},
            "classes, without those rows": {"task": "classify", "missing": deciding},
        }
        raise self._ask(deciding[0], problem, readings)

    @property
    def _has_semicolons(self) -> bool:
        return isinstance(self.table, Grid) and self.table.separator == ";"

    def decimal_mark(self, remembered: str | None) -> str | None:
        """Which of the marks in `1.200` and `1,200` is the decimal one. None if no cell has either."""
        typed = {cells.as_text(cell) for cell in map(self.column.cell, self.column.rows) if isinstance(cell, float)}
        unsure = [cell for cell in self.counts if cell not in typed and len({*possible_values(cell).values()}) > 1]
        marks = cells.decimal_marks(self.counts)
        if len(marks) == 1:
            return marks.pop()
        if not unsure or (remembered and not marks):
            return remembered
        cell = unsure[0]
        mark, other = (".", ",") if "." in cell else (",", ".")
        # A writer of three decimals gives them to every number, so beside `650` the mark sets thousands apart.
        bare = (abs(cells.as_integer(own) or 0) for own in self.counts if mark not in own)
        if not marks and any(100 <= number < 1000 for number in bare):
            return other
        are_round = all(own.endswith("0") for own in unsure) and any(len(own) > len("9.990") for own in unsure)
        is_doubtful = are_round or self._has_semicolons or self._header_has(_AMOUNT_WORD) or "€" in cell
        if not marks and (cell.lstrip("-+")[0] in "$£¥￥" or (mark == "." and not is_doubtful)):
            return "."
        readings = {f"{value:g}": {"decimal": own} for own, value in possible_values(cell).items()}
        raise self._ask(cell, f"which number is {cell!r}?", readings)

    def unlabelled_rows(self, noun: str) -> set[int]:
        """For sets and spans, where a row with no `noun` may be a negative. Returns the numbers of the others."""
        texts = self.column.texts
        has_lists = any(isinstance(self.column.cell(row), list) for row in self.table.sample)
        # An annotation tool tells an empty list from a row that nobody has seen, as a sheet does 0 from a blank.
        tells_blanks = has_lists and (bool(self.table.annotated) or self.table.fields_used is not None)
        if len(self.roles.labels) > 1:
            texts, tells_blanks = self._flags_as_sets()

        empty = _EMPTY_SETS if tells_blanks else _EMPTY_SETS | {""}
        if self.options.missing is None and not self.table.annotated:
            has_nulls = has_lists and not tells_blanks and "" in texts
            ask_if_unfinished(self.table, [text in empty for text in texts], noun, always=has_nulls)
        skipped = {"", *self.column.counts} - self.counts.keys()
        skipped = skipped | empty if "" in self._markers else skipped - empty
        return {row.number for row, text in zip(self.table.sample, texts, strict=True) if text in skipped}

    def _flags_as_sets(self) -> tuple[list[str], bool]:
        """A column for each label, as one of sets. Also whether the table has zeros, so that a blank is unknown."""
        columns = [column.texts for column in Columns(self.table).all if column.index in self.roles.labels]
        has_zeros = any(cell and not is_ticked(cell) for cell in set().union(*columns))
        rows = list(zip(*columns, strict=True))
        partial = [index for index, row in enumerate(rows) if has_zeros and any(row) and not all(row)]
        if partial and self.options.missing is None:
            readings = [("leaving those rows out", {"missing": ""}), ("a blank as 0", {"missing": "NA"})]
            problem = f"some labels are neither 0 nor 1 but blank, in {counted(len(partial), 'row')}."
            raise ask(self.table.where(self.table.sample[partial[0]]), problem, readings)
        is_known = all if has_zeros and "" in self._markers else any
        return ["" if not is_known(row) else "[1]" if any(map(is_ticked, row)) else "[]" for row in rows], has_zeros


@lru_cache(maxsize=256)
def is_ticked(cell: str) -> bool:
    return bool(as_boolean(cell)) or cell.strip().lower() in cells.TICKS


def _find_gap(labels: Collection[str]) -> str | None:
    """A space or a slash separates labels only if it is between names that also stand alone."""
    for gap in (" / ", " "):
        joined = [label.split(gap) for label in labels if gap in label]
        if joined and cells.fraction(all(name in labels for name in names) for names in joined) > 0.5:
            return gap
    return None


def are_multi_hot(distinct: Iterable[str]) -> bool:
    """Whether each cell is a list with a 0 or a 1 for every label."""
    lists = list(map(split_labels, islice(distinct, 10_000)))
    repeats = any(len(set(items)) < len(items) for items in lists)
    equally_long = len(set(map(len, lists))) == 1
    return repeats and equally_long and all(cells.is_boolean(item) for items in lists for item in items)


def are_lists_of_ids(distinct: Collection[str]) -> bool:
    """Whether cells such as `4,27` can be sets of labels. `4,05`, `4,4`, `17,0%` and `1,200` alone cannot."""
    if not all(map(_ID_LIST.fullmatch, distinct)):
        return False
    lists = [cell.split(",") for cell in distinct]
    later = {number for ids in lists for number in ids[1:]}
    are_thousands = all(len(number) == 3 for number in later) and later.isdisjoint(distinct)
    return not are_thousands and (max(map(len, lists)) > 2 or all(len(set(ids)) == len(ids) for ids in lists))
