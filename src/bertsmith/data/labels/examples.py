"""A table's rows as examples. Each reader looks at all the labels first, and then reads the rows one by one."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any

from bertsmith.data.formats.squad import parse_answers
from bertsmith.data.formats.word_rows import is_by_character
from bertsmith.data.labels import numbers, spans, values
from bertsmith.data.tables.cells import WORDS_HEADERS, as_text, header_key, structured
from bertsmith.data.tables.roles import Roles
from bertsmith.data.tables.table import Row, Table
from bertsmith.errors import InputError
from bertsmith.labels import BIO, ColumnSchema, bare_role, is_tag, scheme_of
from bertsmith.labels import Example as Example
from bertsmith.notes import counted, note, shortened, warn
from bertsmith.options import ReadOptions
from bertsmith.task_table import TASKS, LabelKind, gives_embeddings, label_kind

_ATIS_SENTENCE = re.compile(r"BOS (.*) EOS")
_ATIS = "rows in the form of ATIS, whose BOS, EOS and intent are dropped"
_NO_ENTITY = "rows with no entity, which teach that there is none (remove any that are not annotated yet)"


@dataclass(frozen=True)
class KnownLabels:
    names: Sequence[str] = ()  # of the training data, or of the model that is scored
    model_tags: Callable[[], Sequence[str]] = tuple  # asked only for a file that numbers its tags


def texts_of(table: Table, row: Row, columns: Sequence[int], task: str | None) -> tuple[str, ...]:
    first, last = row.cells[columns[0]], row.cells[columns[-1]]
    if label_kind(task) is LabelKind.ENTITIES and (isinstance(first, list) or "\x02" in as_text(first)):
        words = spans.words_in(first)
        gap = "" if is_by_character([words]) else " "
        return (spans.SplitText.of(words, gap),)
    if label_kind(task) is LabelKind.ENTITIES and (between := _ATIS_SENTENCE.fullmatch(as_text(first))):
        return (between[1],)
    if label_kind(task) is LabelKind.CHOICE:
        return (table.text(row, columns[0]), *_endings(table, row, columns[1:]))
    if gives_embeddings(task) and len(columns) == 2 and isinstance(last, list):
        return table.text(row, columns[0]), "".join(listed_texts(last)[:1])
    return tuple(table.text(row, column) for column in columns)


def _endings(table: Table, row: Row, columns: Sequence[int]) -> list[str]:
    cells = [row.cells[column] for column in columns]
    listed = structured(cells[0]) if len(cells) == 1 else None
    if isinstance(listed, dict):
        listed = listed.get("text")
    endings = list(map(as_text, listed if isinstance(listed, list) else cells))
    # A row may have fewer endings than the table has columns for.
    while len(endings) > 2 and not endings[-1].strip():
        endings.pop()
    if len(endings) < 2:
        raise InputError(f"{table.where(row)}: a choice needs two endings or more. Pass --text-column for each.")
    return endings


def listed_texts(cell: Any) -> list[str]:
    """A text, a list of texts, or a list of objects that each have a `text`."""
    value = structured(cell)
    items = value if isinstance(value, list) else [cell]
    texts = [as_text(item.get("text") if isinstance(item, dict) else item) for item in items]
    return list(filter(str.strip, texts))


class Reader:
    """Reads bare pairs, and is the base of the other readers."""

    scheme = BIO
    by_character = False
    spans_are_quoted = False

    def __init__(
        self,
        table: Table,
        roles: Roles,
        rows: list[Row],
        schema: ColumnSchema,
        options: ReadOptions,
        known: KnownLabels,
    ) -> None:
        self.table = table
        self.roles = roles
        self.schema = schema
        self.options = options
        self.known_labels = known.names
        self.first_choice = schema.first_choice
        self.label_names = schema.label_names
        self.keys = list(map(header_key, table.names or []))
        self.remarks: Counter[str] = Counter()
        self._model_tags = known.model_tags
        self._name_of: dict[str, str] = {}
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

    def _names_in_the_file(self) -> Sequence[str]:
        return self.table.label_names.get(header_key(self.table.title_of(self.roles.labels[0])), ())

    def _name_numbers(self, labels: Iterable[str], names: Sequence[str], source: str) -> None:
        """From here on, `_named` gives these names for the numbers 0, 1, 2 and so on."""
        keys = set(map(values.label_key, labels))
        if list(names) == list(filter(None, self.schema.label_names)):
            names = self.schema.label_names
        elif "0" not in keys and str(len(names)) in keys:
            names = ["", *names]
        self.label_names = list(names)
        self._name_of = {str(number): name for number, name in enumerate(names) if name}
        pairs = ", ".join(f"{number} is {name}" for number, name in self._name_of.items())
        say = note if source == "--labels" else warn
        say(f"The labels in {self.table.name} are numbers, named by {source}: {shortened(pairs, 400)}.")

    def _name_given_numbers(self, labels: Iterable[str]) -> None:
        """By --labels, or as the training file's numbers were named. A label that is such a name is no number."""
        names = self.options.label_names or self.schema.label_names
        numbered = [label for label in labels if values.label_key(label).isdecimal()]
        if names and numbered and (self.options.label_names or not set(numbered) <= set(names)):
            self._name_numbers(numbered, names, "--labels" if self.options.label_names else "the training data")

    def _named(self, label: str) -> str:
        if not self._name_of:
            return label
        key = values.label_key(label)
        if key not in self._name_of and label not in self.label_names:
            count = counted(len(self._name_of), "name")
            raise InputError(
                f"the label {label[:40]!r} is the number of none of the {count}. Name each label in --labels."
            )
        return self._name_of.get(key, label)


class _Classes(Reader):
    def survey(self, rows: list[Row]) -> None:
        counts = Counter(filter(None, map(self.spelled, rows)))
        self._name_given_numbers(name for cell in counts for name in values.split_labels(cell))
        known = [*self.known_labels, *self._name_of]
        self._no_label = values.no_label_mark(counts, known)
        if self._no_label:
            warn(f"In {self.table.name}, {self._no_label!r} is read as no label. If it is a class, rename it.")
        own_names = self._names_in_the_file()
        if own_names and not self._name_of:
            note(
                f"The file has names for its numbers. To use them, pass --labels {shortened(','.join(own_names))}."
            )

    def read(self, row: Row) -> Example | None:
        names = values.listed_labels(self.cell(row))
        if names is not None and len(names) > 1:
            raise InputError(f"{self.spelled(row)[:40]} is not one label. For several, pass --task multilabel.")
        label = self.spelled(row) if names is None else "".join(names)
        if not label or (self._no_label and values.label_key(label) == self._no_label):
            return None
        return Example(self.texts(row), self._named(label))


class _LabelSets(Reader):
    def survey(self, rows: list[Row]) -> None:
        cells = set(map(self.spelled, rows))
        self._multi_hot = values.are_multi_hot(cells)
        if self._multi_hot:
            warn("The lists of 0 and 1 are read as marks, and each label is named by its place, from 0.")
        if len(self.roles.labels) == 1:
            self._name_given_numbers(name for cell in cells for name in values.split_labels(cell))

    def read(self, row: Row) -> Example:
        if len(self.roles.labels) > 1:
            set_columns = [column for column in self.roles.labels if values.is_set(as_text(row.cells[column]))]
            names = list(map(self.table.title_of, set_columns))
        else:
            values.listed_labels(self.cell(row))  # which refuses what is nested
            names = values.split_labels(self.spelled(row))
            if self._multi_hot:
                names = [str(place) for place, mark in enumerate(names) if values.is_set(mark)]
        self.remarks["rows with none of the labels"] += not names
        return Example(self.texts(row), tuple(map(self._named, names)))


class _Numbers(Reader):
    def survey(self, rows: list[Row]) -> None:
        cells = dict.fromkeys(map(self.spelled, rows))
        self._marks = numbers.decimal_marks(cells)
        if len(self._marks) == 1:
            (mark,) = self._marks
            grouped = next((cell for cell in cells if mark not in cell and numbers.is_ambiguous(cell)), None)
            if grouped:
                value = numbers.parse_number(grouped, self._marks)
                warn(f"Other labels have {mark!r} as their decimal mark, so {grouped} is read as {value:g}.")

    def read(self, row: Row) -> Example | None:
        cell = self.spelled(row)
        return Example(self.texts(row), numbers.parse_number(cell, self._marks)) if cell else None


class _Choices(Reader):
    def survey(self, rows: list[Row]) -> None:
        given = [(self.cell(row), self.texts(row)[1:]) for row in rows if self.spelled(row)]
        # Then `a` and `1` are the endings of that name, and not places.
        self._by_text = all(
            not isinstance(cell, int) and values.label_key(as_text(cell)) in map(values.label_key, endings)
            for cell, endings in given
        )
        if not self._by_text:
            most_endings = max(len(endings) for _, endings in given)
            self.first_choice = values.first_choice(map(self.spelled, rows), most_endings, self.first_choice)
            if self.first_choice:
                warn("The labels number the endings from 1. Predictions number them from 0.")

    def read(self, row: Row) -> Example | None:
        texts = self.texts(row)
        cell = self.spelled(row)
        if not cell:
            return None
        return Example(texts, values.parse_choice(cell, texts[1:], None if self._by_text else self.first_choice))


class _Entities(Reader):
    """Reads spans of characters, or a tag for each word."""

    def survey(self, rows: list[Row]) -> None:
        items = [spans.listed_entities(self.cell(row)) or [] for row in rows]
        tags = {as_text(item) for own in items for item in own if isinstance(item, str | int | float)}
        self._has_tags = bool(tags)
        if not tags:
            spanned = [(self.texts(row)[0], own) for row, own in zip(rows, items, strict=True)]
            _refuse_spans_of_words(self.table, spanned)
            self._inclusive_ends = spans.ends_are_inclusive(spanned)
            if self._inclusive_ends:
                warn(f"In {self.table.name}, the spans' own texts show that their ends are inclusive.")
            self.spans_are_quoted = all(span and span.quote for own in items for span in map(spans.as_span, own))
            return

        named = (self.keys.index(key) for (key,) in WORDS_HEADERS if key in self.keys)
        self._words_column = next(named, self.roles.texts[0])
        if all(tag.lstrip("-").isdecimal() for tag in tags):
            self._name_tags(tags)
            tags = set(filter(None, self.label_names))
        sentences = [self._words_and_tags(row, own) for row, own in zip(rows, items, strict=True)]
        if self.remarks[_ATIS]:
            tags = {as_text(tag) for _, own in sentences for tag in own}
        self.remarks.clear()
        self.scheme = scheme_of(tags)
        self._bare = bare_role(tags)
        self.by_character = is_by_character([words for words, _ in sentences])

    def _name_tags(self, numbered: set[str]) -> None:
        sources: dict[str, Callable[[], Sequence[str]]] = {
            "--labels": lambda: self.options.label_names,
            "the file itself": self._names_in_the_file,
            "the training data": lambda: self.schema.label_names,
            "the model (if the file numbers them otherwise, pass --labels)": self._model_tags,
        }
        for source, names_of in sources.items():
            if names := names_of():
                self._name_numbers(numbered, names, source)
                return
        raise InputError(
            f"{self.table.name} numbers its tags. Give each word one tag by name, such as B-PER, or pass their "
            "names in the order of their numbers, as in --labels O,B-PER,I-PER."
        )

    def _words_and_tags(self, row: Row, tags: list[Any]) -> tuple[list[str], list[Any]]:
        words = spans.words_in(row.cells[self._words_column], len(tags))
        if words[:1] == ["BOS"] and words[-1] == "EOS" and len(tags) == len(words):
            self.remarks[_ATIS] += 1
            return words[1:-1], tags[1:-1]
        return words, tags

    def read(self, row: Row) -> Example:
        items = spans.listed_entities(self.cell(row))
        if items is None:
            raise InputError(f"{self.spelled(row)[:40]} is no list of tags, or of entities as [start, end, label].")
        if not self._has_tags:
            texts = self.texts(row)
            self.remarks[_NO_ENTITY] += not items
            return Example(texts, spans.from_spans(texts[0], items, self.remarks, self._inclusive_ends))

        words, tags = self._words_and_tags(row, items)
        if self._name_of:
            tags = [self._named(as_text(tag)) for tag in tags]
        named = sum(isinstance(tag, str) and bool(tag) for tag in tags)
        if not len(words) == len(tags) == named:
            raise InputError(
                f"it has {counted(len(words), 'word')} and {counted(named, 'tag')}. Give each word one tag by name."
            )
        if self._bare == "I":
            self.remarks["tags with no prefix such as B-"] += sum(not is_tag(tag) for tag in tags)
        text, annotation = spans.from_tags(words, tags, "" if self.by_character else " ", self._bare)
        return Example((text,), annotation)


def _refuse_spans_of_words(table: Table, rows: list[tuple[str, list[Any]]]) -> None:
    found = [(text, span) for text, items in rows for span in map(spans.as_span, items) if span]
    within_words = [
        isinstance(text, spans.SplitText) and not span.quote and span.end <= len(text.word_starts) < len(text)
        for text, span in found
    ]
    if len(within_words) > 2 and all(within_words):
        raise InputError(f"{table.name}: its spans count words. Give a tag for each word, or spans of characters.")


class _Answers(Reader):
    def read(self, row: Row) -> Example:
        texts = self.texts(row)
        cell = self.cell(row)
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


def reader_class(roles: Roles) -> type[Reader]:
    if not roles.labels or roles.task is None:
        return Reader
    spec = TASKS[roles.task]
    return resolve_name(spec.reader) if spec.reader else _READERS[spec.label]
