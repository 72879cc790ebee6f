"""Which columns of a labelled table hold its texts and which its label, and what task that makes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from bertsmith.data.labels.spans import holds_entities
from bertsmith.data.labels.values import has_fraction, is_flag, is_score, label_key, split_labels
from bertsmith.data.options import ReadOptions
from bertsmith.data.tables import column_names as headers
from bertsmith.data.tables.cells import as_text, structured
from bertsmith.data.tables.columns import Columns, is_code, is_number
from bertsmith.data.tables.table import Table
from bertsmith.errors import InputError
from bertsmith.keywords import either
from bertsmith.task_table import TASKS, LabelKind, label_kind

_OWN_LABEL_HEADERS: dict[LabelKind | None, Any] = {
    LabelKind.ANSWERS: headers.ANSWER_HEADERS,
    LabelKind.ENTITIES: headers.TAGS_HEADERS,
}


@dataclass(frozen=True)
class ColumnSchema:
    """What is known before a file is opened: from --task, from a model, or from the file read before it."""

    task: str | None = None
    sides: int | None = None
    texts: Sequence[str] = ()  # headers, or numbers from 1
    label: str | None = None
    width: int | None = None  # of a table without a header, in which alone those numbers hold
    first_choice: int = 0

    @property
    def headers(self) -> list[str]:
        return [] if self.width else [*self.texts, *filter(None, [self.label])]


class Roles(NamedTuple):
    task: str | None  # None if the labels must tell
    texts: tuple[int, ...]
    labels: tuple[int, ...] = ()  # several if each label has a column of its own

    def describe(self, table: Table) -> str:
        if table.kind in ("CoNLL", "SQuAD"):
            return table.kind
        unused = tuple(n for n in range(table.width) if self.labels and n not in self.texts + self.labels)
        parts = [table.layout]
        for role, columns in (("text", self.texts), ("label", self.labels), ("unused", unused)):
            if columns:
                titles = ", ".join(map(table.title_of, columns[:30]))
                place = f"column{'s' * (len(columns) > 1)} {titles}"
                parts.append(f"not using {place}" if role == "unused" else f"{role} in {place}")
        return "; ".join(parts)


def find_roles(
    table: Table, sample: list[list[Any]], options: ReadOptions, schema: ColumnSchema, labelled: bool
) -> Roles:
    """What the options say comes first, then what is expected, then the headers, and last the cells."""
    columns = Columns.of(table.name, table.names, [list(map(as_text, cells)) for cells in sample], table.width)
    if table.kind == "CoNLL":
        options = ReadOptions()  # its reader has applied them, to the fields of a line
    texts = tuple(map(columns.find, options.text_columns or (("1", "2") if options.format == "pairs" else ())))
    label = None if options.label_column is None else columns.find(options.label_column, "--label-column")
    if label in texts:
        raise InputError("--label-column is one of the --text-column. Give each column one role.")
    known_texts, known_label = _remembered(columns, schema)
    texts = texts or (() if label in known_texts else known_texts)
    if label is None and known_label not in texts:
        label = known_label

    task = schema.task or _task_by_shape(columns, label)
    if label is None:
        kind = label_kind(task)
        own = _OWN_LABEL_HEADERS.get(kind, [])
        last = [*headers.ANSWER_HEADERS, ("answerkey",)] if kind in (LabelKind.CHOICE, LabelKind.CLASS) else []
        label = next((n for n in columns.named(own + headers.LABEL_HEADERS + last) if n not in texts), None)
    texts = texts or _text_columns(columns, task, schema.sides, label)
    if task is None and len(texts) > 2:
        task = "choice"
    _check_sides(table, task, schema.sides, len(texts))
    if not labelled:
        return Roles(task, texts)
    labels = _label_columns(columns, task, texts) if label is None else (label,)
    return Roles(task or (None if labels else "similarity"), texts, labels)


def _remembered(columns: Columns, schema: ColumnSchema) -> tuple[tuple[int, ...], int | None]:
    if not schema.width:
        texts = columns.named([list(map(headers.header_key, schema.texts))])
        return texts, next(iter(columns.named([[headers.header_key(schema.label)]] if schema.label else [])), None)
    if columns.names or len(columns.cells) != schema.width:
        return (), None
    texts, running = tuple(map(columns.find, schema.texts)), columns.running_text(range(schema.width))
    # An id and a text are as wide as a text and a label.
    if len(running) >= len(texts) and not set(texts) <= set(running):
        return (), None
    return texts, columns.find(schema.label) if schema.label else None


def _endings(columns: Columns) -> tuple[int, ...]:
    named = tuple(n for n, key in enumerate(columns.keys) if headers.names_an_ending(key))
    return columns.named(headers.CHOICES_HEADERS) or (named if len(named) > 1 else ())


def _task_by_shape(columns: Columns, label: int | None) -> str | None:
    answers, endings = columns.named(headers.ANSWER_HEADERS), _endings(columns)
    if columns.named(headers.QUESTION_HEADERS) and answers and label in (None, *answers):
        cells = columns.cells[answers[0]]
        return "classify" if cells and all(map(is_flag, cells)) else "qa"
    # Two columns `a` and `b` may as well be a pair.
    if len(endings) > 2 or (
        endings and len(columns.keys[endings[0]]) > 1 and columns.named(headers.PROMPT_HEADERS)
    ):
        return "choice"
    if columns.named(headers.CHOICES_HEADERS):
        return "choice"
    words = [structured(cell) for column in columns.named(headers.WORDS_HEADERS) for cell in columns.cells[column]]
    sizes = [len(own) if isinstance(own, list) else 0 for own in words] + [0] * columns.rows
    tagged = (label,) if label is not None else columns.named(headers.TAGS_HEADERS)
    for column in tagged or range(len(columns.cells) * (not words)):
        if any(map(holds_entities, map(structured, columns.cells[column]), sizes)):
            return "tag"
    return None


def _is_labels(cells: list[str]) -> bool:
    """A few short names, over and over, alone or in lists."""
    names = {label_key(name) for cell in cells for name in split_labels(cell)}
    repeated = len(names) <= len(cells) / 4 or (len(cells) < 20 and len(set(cells)) < len(cells))
    return (repeated or all(map(is_flag, cells))) and all(
        len(name) <= 60 and name[-1] not in ".?!。？！" for name in names
    )


def _is_id(columns: Columns, column: int) -> bool:
    cells = columns.cells[column]
    if columns.named_as_id(column):
        return True
    # Under a header, distinct numbers that do not count upwards are more likely scores.
    if columns.keys and all(map(str.isdecimal, cells)) and cells != sorted(cells, key=lambda n: (len(n), n)):
        return False
    codes = all(is_code(cell) or (cell.isascii() and cell.isalnum()) for cell in cells)
    return codes and not any(map(has_fraction, cells)) and len(set(cells)) > max(2, len(cells) / 2)


def _others(columns: Columns, taken: Sequence[int | None]) -> list[int]:
    ours = [n for n, key in enumerate(columns.keys) if key.startswith(headers.PREDICTED)]
    return [n for n in range(len(columns.cells)) if n not in taken and n not in ours]


def _picks(cells: list[str], endings: int) -> bool:
    keys = set(map(label_key, cells))
    numberings = ("0123456789"[:endings], "123456789"[:endings], "abcdefghij"[:endings])
    return len(keys) > endings / 2 and any(keys <= set(numbering) for numbering in numberings)


def _text_columns(columns: Columns, task: str | None, sides: int | None, label: int | None) -> tuple[int, ...]:
    kind = label_kind(task)
    endings = _endings(columns) if kind is LabelKind.CHOICE else ()
    keys, free = columns.keys, _others(columns, [label, *endings])
    fewest, most = (1, 1) if endings else _bounds(task, sides)
    by_kind: dict[LabelKind | None, Sequence[Sequence[str]]] = {
        LabelKind.ANSWERS: headers.QUESTION_HEADERS,
        LabelKind.CHOICE: headers.PROMPT_HEADERS,
        LabelKind.ENTITIES: [*headers.TEXT_HEADERS, *headers.WORDS_HEADERS],
    }
    choices = by_kind.get(kind, [*headers.PAIR_HEADERS, *headers.TEXT_HEADERS])
    named = columns.named(names for names in choices if fewest <= len(names) <= most)
    if named and label not in named:
        return named + endings

    found = [n for n in columns.running_text(free) if not keys or not headers.names_labels(keys[n])]
    found = [n for n in found if columns.mostly_full(n) or (kind is LabelKind.CHOICE and len(found) > 3)] or found
    if len(found) > fewest and kind is not LabelKind.CHOICE:
        found = [n for n in found if not _is_labels(columns.cells[n]) and not _is_id(columns, n)] or found
    if len(free) == fewest and len(found) < fewest:
        found = free
    # Three endings or more, and a column that picks among just that many, can only be a choice.
    if (
        task is None
        and len(found) > 3
        and any(_picks(columns.cells[n], len(found) - 1) for n in _others(columns, found))
    ):
        return tuple(found)
    if not fewest <= len(found) <= most:
        how = {(1, 1): either("once", "one column"), (1, 2): None, (2, 2): either("twice", "a list of two")}
        raise columns.which_text(found, how.get((fewest, most), "for the prompt and for each ending"))
    if kind is LabelKind.ANSWERS:
        found.sort(key=lambda n: sum(map(len, columns.cells[n])))  # the context is the longer
    return (*found, *endings)


def _label_columns(columns: Columns, task: str | None, texts: tuple[int, ...]) -> tuple[int, ...]:
    """None for bare pairs."""
    kind = label_kind(task)
    keys, cells = columns.keys, columns.cells
    candidates = [n for n in _others(columns, texts) if cells[n] and not columns.named_as_id(n)]
    flags = [n for n in candidates if keys and all(map(is_flag, cells[n]))]
    if kind is LabelKind.LABEL_SET and len(flags) > 1:
        return tuple(flags)
    may_lack_one = len(texts) == 2 and (task is None or TASKS[task].label_optional)
    if kind is LabelKind.NUMBER:
        numbers = [n for n in candidates if 2 * sum(map(is_score, cells[n])) > len(cells[n])]
        candidates = numbers if may_lack_one else numbers or candidates
    if may_lack_one:
        candidates = [n for n in candidates if not _is_id(columns, n) or (keys and headers.names_labels(keys[n]))]
    if kind is LabelKind.ANSWERS and keys:
        candidates = []
    preferences: list[Callable[[int], object]] = [
        lambda n: kind is LabelKind.CHOICE and _picks(cells[n], len(texts) - 1),
        lambda n: keys and headers.names_labels(keys[n]),
        lambda n: (kind is LabelKind.NUMBER or not (task or keys)) and any(map(has_fraction, cells[n])),
        lambda n: not _is_id(columns, n),
        lambda n: columns.mostly_full(n) and len(set(cells[n])) > 1,
        lambda n: n not in columns.running_text([n, *texts]) or _is_labels(cells[n]),
        lambda n: keys or not all(is_code(cell) and not is_number(cell) for cell in cells[n]),
    ]
    for prefers in preferences:
        candidates = list(filter(prefers, candidates)) or candidates
    if len(candidates) > 1:
        each = ", or --task multilabel if each is a label of its own" * (len(flags) > 1)
        raise InputError(
            f"{columns.table}: which column holds the label? Pass --label-column{each}. "
            f"The candidates are {columns.listing(candidates)}."
        )
    if not candidates and not may_lack_one:
        wanted = "answers" if kind is LabelKind.ANSWERS else "labels"
        raise InputError(
            f"{columns.table} has no column of {wanted}. Add one, or name it with "
            f"--label-column. Its columns are {columns.listing(range(len(cells)))}."
        )
    return tuple(candidates)


def _bounds(task: str | None, sides: int | None) -> tuple[int, int]:
    if sides:
        return sides, sides
    return TASKS[task].text_columns if task else (1, 2)


def _check_sides(table: Table, task: str | None, sides: int | None, given: int) -> None:
    fewest, most = _bounds(task, sides)
    if not fewest <= given <= most:
        wanted = f"{fewest}" if fewest == most else f"{fewest} to {most}"
        raise InputError(
            f"{table.name}: {'the model' if sides else f'the task {task}'} takes {wanted} text "
            f"column{'s' * (most > 1)}, not {given}. "
            f"Pass --text-column {either('once for each', 'a list of them')}."
        )
