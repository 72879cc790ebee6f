"""A table's rows as examples. Each reader looks at all the labels first, and then reads the rows one by one."""

from collections import Counter
from collections.abc import Sequence
from pkgutil import resolve_name
from typing import Any, NamedTuple

from bertsmith.data.formats.conll import is_by_character
from bertsmith.data.formats.squad import parse_answers
from bertsmith.data.labels import values
from bertsmith.data.labels.spans import from_spans, from_tags, listed_entities
from bertsmith.data.labels.tags import BIO, OUTSIDE, bare_role, scheme_of, split_tag
from bertsmith.data.tables.cells import as_text, structured
from bertsmith.data.tables.column_names import WORDS_HEADERS, header_key
from bertsmith.data.tables.roles import ColumnSchema, Roles
from bertsmith.data.tables.table import Grid, Row, Table
from bertsmith.errors import InputError
from bertsmith.notes import counted, warn
from bertsmith.task_table import TASKS, LabelKind, TaskSpec, label_kind


class Example(NamedTuple):
    texts: tuple[str, ...]
    # classify: str. multilabel: a tuple of str. regress: float. choice: int. tag: Annotation.
    # qa: a tuple of Answer. similarity: float, or None for a bare pair.
    label: Any


def texts_of(table: Table, row: Row, columns: Sequence[int], task: str | None) -> tuple[str, ...]:
    if label_kind(task) is LabelKind.ENTITIES and isinstance(row.cells[columns[0]], list):
        words = list(map(as_text, row.cells[columns[0]]))
        return (("" if is_by_character([words]) else " ").join(words),)
    if label_kind(task) is not LabelKind.CHOICE:
        return tuple(table.text(row, column) for column in columns)
    listed = structured(row.cells[columns[-1]]) if len(columns) == 2 else None
    listed = listed.get("text") if isinstance(listed, dict) else listed
    endings = list(map(as_text, listed if isinstance(listed, list) else [row.cells[n] for n in columns[1:]]))
    # A row may have fewer endings than the table has columns for.
    while len(endings) > 2 and not endings[-1].strip():
        endings.pop()
    if len(endings) < 2:
        raise InputError(f"{table.where(row)}: a choice needs two endings or more. Pass --text-column for each.")
    return (table.text(row, columns[0]), *endings)


class Reader:
    """For bare pairs, and the base of the others."""

    scheme, by_character = BIO, False

    def __init__(self, table: Table, roles: Roles, rows: list[Row], schema: ColumnSchema) -> None:
        self.table, self.roles, self.first_choice = table, roles, schema.first_choice
        self.keys = list(map(header_key, table.names or []))
        self.remarks: Counter[str] = Counter()
        self.survey(rows)

    def survey(self, rows: list[Row]) -> None:
        """Settles what one row cannot tell."""

    def read(self, row: Row) -> Example | None:
        """None for a row with no label."""
        return Example(self.texts(row), None)

    def texts(self, row: Row) -> tuple[str, ...]:
        return texts_of(self.table, row, self.roles.texts, self.roles.task)

    def cell(self, row: Row) -> Any:
        return row.cells[self.roles.labels[0]]

    def spelled(self, row: Row) -> str:
        return as_text(self.cell(row)).strip()


class _Classes(Reader):
    def read(self, row: Row) -> Example | None:
        names = values.listed_labels(self.cell(row))
        if names is not None and len(names) > 1:
            raise InputError(f"{self.spelled(row)[:40]} is not one label. For several, pass --task multilabel.")
        label = self.spelled(row) if names is None else "".join(names)
        return Example(self.texts(row), label) if label else None


class _LabelSets(Reader):
    def survey(self, rows: list[Row]) -> None:
        self._marked = values.are_marks([self.spelled(row) for row in rows])
        if self._marked:
            warn("The lists of 0 and 1 are read as marks, and each label is named by its place, from 0.")

    def read(self, row: Row) -> Example:
        if len(self.roles.labels) > 1:
            names = [self.table.title_of(n) for n in self.roles.labels if values.is_set(as_text(row.cells[n]))]
        else:
            names = values.split_labels(self.spelled(row))
            names = [str(n) for n, mark in enumerate(names) if values.is_set(mark)] if self._marked else names
            values.listed_labels(self.cell(row))  # which refuses what is nested
        self.remarks["rows with none of the labels"] += not names
        return Example(self.texts(row), tuple(names))


class _Numbers(Reader):
    def survey(self, rows: list[Row]) -> None:
        self._decimal_commas = values.commas_are_decimal(map(self.spelled, rows))

    def read(self, row: Row) -> Example | None:
        cell = self.spelled(row)
        return Example(self.texts(row), values.parse_number(cell, self._decimal_commas)) if cell else None


class _Choices(Reader):
    def survey(self, rows: list[Row]) -> None:
        given = [(self.cell(row), self.texts(row)[1:]) for row in rows if self.spelled(row)]
        # Then `a` and `1` are the endings of that name, and not places.
        self._by_text = all(
            not isinstance(cell, int) and values.label_key(as_text(cell)) in map(values.label_key, endings)
            for cell, endings in given
        )
        if not self._by_text:
            most = max(len(endings) for _, endings in given)
            self.first_choice = values.first_choice(map(self.spelled, rows), most, self.first_choice)
            if self.first_choice:
                warn("The labels number the endings from 1. Predictions number them from 0.")

    def read(self, row: Row) -> Example | None:
        texts, cell, first = self.texts(row), self.spelled(row), None if self._by_text else self.first_choice
        return Example(texts, values.parse_choice(cell, texts[1:], first)) if cell else None


class _Entities(Reader):
    def survey(self, rows: list[Row]) -> None:
        named = (self.keys.index(key) for (key,) in WORDS_HEADERS if key in self.keys)
        self._words_column = next(named, self.roles.texts[0])
        items = [item for row in rows for item in listed_entities(self.cell(row)) or []]
        tags = {item for item in items if isinstance(item, str)}
        self._has_tags = any(isinstance(item, str | int) for item in items)
        self.scheme, self._bare = scheme_of(tags), bare_role(tags)
        self.by_character = self._has_tags and is_by_character([self._words(row) for row in rows])

    def _words(self, row: Row) -> list[str]:
        cell = structured(row.cells[self._words_column])
        if isinstance(cell, list):
            return list(map(as_text, cell))
        text, tags = as_text(cell), len(listed_entities(self.cell(row)) or [])
        return list(text) if len(text.split()) != tags == len(text) else text.split()

    def read(self, row: Row) -> Example:
        items = listed_entities(self.cell(row))
        if items is None:
            raise InputError(f"{self.spelled(row)[:40]} is no list of tags, or of entities as [start, end, label].")
        if not self._has_tags:
            return Example(texts := self.texts(row), from_spans(texts[0], items, self.remarks))
        words = self._words(row)
        if len(words) != len(items) or not all(isinstance(tag, str) and tag for tag in items):
            raise InputError(f"give each of its {counted(len(words), 'word')} one tag by name, such as B-PER or O.")
        if self._bare == "I":
            self.remarks["tags with no prefix such as B-"] += sum(not split_tag(tag, "")[0] for tag in items)
        text, annotation = from_tags(words, items, "" if self.by_character else " ", self._bare)
        return Example((text,), annotation)


class _Answers(Reader):
    def read(self, row: Row) -> Example:
        texts, cell = self.texts(row), self.cell(row)
        offset = row.cells[self.keys.index("answer_start")] if "answer_start" in self.keys else None
        if isinstance(cell, str) and (cell not in texts[1] or cell == "[]"):
            cell = structured(cell)
        try:
            return Example(texts, parse_answers(cell, offset, texts[1], self.remarks))
        except (KeyError, TypeError, ValueError, OverflowError):
            raise InputError("each answer needs its text, and a whole number as any answer_start.") from None


_READERS: dict[LabelKind, type[Reader]] = {
    LabelKind.CLASS: _Classes,
    LabelKind.LABEL_SET: _LabelSets,
    LabelKind.NUMBER: _Numbers,
    LabelKind.CHOICE: _Choices,
    LabelKind.ENTITIES: _Entities,
    LabelKind.ANSWERS: _Answers,
}


def _reader_class(spec: TaskSpec) -> type[Reader]:
    return resolve_name(spec.reader) if spec.reader else _READERS[spec.label]


def reader_for(table: Table, roles: Roles, rows: list[Row], schema: ColumnSchema) -> Reader:
    task = roles.task
    if task is None:
        (column,) = roles.labels
        cells = [cell for row in rows if (cell := as_text(row.cells[column]).strip())]
        task = values.infer_task(cells, header_key(table.title_of(column))) if cells else "classify"
        if label_kind(task) is LabelKind.LABEL_SET and all(map(values.is_decimal, cells)):
            # Where a comma marks decimals, a spreadsheet saves CSV with semicolons.
            if (
                isinstance(table, Grid)
                and table.separator == ";"
                and header_key(table.title_of(column)) != "labels"
            ):
                task = "regress"
                warn("Beside semicolons, a comma is read as decimal. For several labels, pass --task multilabel.")
            else:
                warn(
                    "Numbers with a comma between them are read as several labels. "
                    "For decimals, pass --task regress."
                )
        if (
            label_kind(task) is LabelKind.CLASS
            and OUTSIDE in cells
            and any(cell.startswith("B-") for cell in cells)
        ):
            warn("The labels look like tags, and are read as classes. For entities, save it as CoNLL, with tabs.")
    reader = _reader_class(TASKS[task]) if roles.labels else Reader
    return reader(table, roles._replace(task=task), rows, schema)
