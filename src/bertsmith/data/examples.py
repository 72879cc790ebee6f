"""Turning a table's rows into examples, with one reader for each kind of label."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from string import ascii_lowercase
from typing import Any

from bertsmith.data import cells, spans
from bertsmith.data.cells import SENTENCE_ENDS, as_text, fraction, parse_nested, texts_in
from bertsmith.data.columns import Kind
from bertsmith.data.headers import WORDS, header_key
from bertsmith.data.label_cells import LabelCells, are_multi_hot, is_ticked
from bertsmith.data.questions import ask, quoted
from bertsmith.data.roles import Roles
from bertsmith.data.table import Row, Table
from bertsmith.errors import InputError
from bertsmith.labels import (
    BIO,
    ColumnSchema,
    Example,
    SplitText,
    as_boolean,
    bare_role,
    from_tags,
    is_tag,
    label_key,
    scheme_of,
)
from bertsmith.notes import Counts, Event, counted, note, option, shortened
from bertsmith.options import ReadOptions
from bertsmith.task_table import LabelKind, gives_embeddings, label_kind

_ATIS_SENTENCE = re.compile(r"BOS (.*) EOS")
_ATIS = Event("atis", "Dropped BOS, EOS and the intent from {counted} in the format of ATIS.")
_NO_ENTITY = Event("no_entity", "Found {counted} with no entity.")
_NO_PREFIX = Event("no_prefix", "Found {counted} with no prefix such as B-.", "tag")
_EMPTY_SET = Event("empty_label_set", "Found {counted} with none of the labels.")


@dataclass(frozen=True)
class KnownLabels:
    names: Sequence[str] = ()  # of the training data, or of the model that is evaluated
    model_tags: Callable[[], Sequence[str]] = tuple  # called only for a file that numbers its tags


def texts_of(table: Table, row: Row, roles: Roles) -> tuple[str, ...]:
    task, segments = roles.task, roles.segments
    kind = label_kind(task)
    if not row.is_data:
        return ("",) * (3 if kind is LabelKind.CHOICE else len(segments))
    first = row.cells[segments[0][0]]
    if len(segments) == len(segments[0]) == 1 and type(first) is str and kind is not LabelKind.ENTITIES:
        return (first,)
    if kind is LabelKind.ENTITIES and (isinstance(first, list) or spans.PADDLE_SEPARATOR in as_text(first)):
        words = spans.words_in(first)
        return (SplitText.of(words, "" if spans.is_by_character([words]) else " "),)
    if kind is LabelKind.ENTITIES and (between := _ATIS_SENTENCE.fullmatch(as_text(first))):
        return (between[1],)

    parts = [table.text(row, column) for column in segments[0]]
    text = parts[0] if len(parts) == 1 else " ".join(filter(str.strip, parts))
    others = [row.cells[column] for segment in segments[1:] for column in segment]
    if kind is LabelKind.CHOICE:
        choices = texts_in(others[0]) if len(others) == 1 else list(map(as_text, others))
        while len(choices) > 2 and not choices[-1].strip():  # a row may have fewer than the table has columns for
            choices.pop()
        if len(choices) < 2:
            raise InputError(f"{table.where(row)}: give two choices or more, each as a {option('text_column')}.")
        return (text, *choices)
    if len(others) == 1 and not isinstance(parse_nested(others[0]), list | dict):
        return text, table.text(row, segments[1][0])
    # An encoder's list has several right answers. Otherwise a space would not do, as Chinese tokenizers drop it.
    items = [item for cell in others for item in texts_in(cell)]
    return (text, "; ".join(items[:1] if gives_embeddings(task) else items)) if others else (text,)


class Reader:
    """The base of the readers, which reads pairs with no label. Call `survey`, `read` and `check` in turn."""

    scheme = BIO
    by_character = False

    def __init__(
        self, labels: LabelCells, roles: Roles, schema: ColumnSchema, options: ReadOptions, known: KnownLabels
    ) -> None:
        self.labels = labels
        self.table = labels.table
        self.roles = roles
        self.schema = schema
        self.options = options
        self.known = known
        self.first_choice = schema.first_choice
        self.label_names = schema.label_names
        self.decimal = schema.decimal
        self.counts = Counts()
        self._name_by_number: dict[str, str] = {}

    def survey(self, rows: list[Row]) -> None:
        """Decides from all rows what one row cannot tell."""

    def read(self, row: Row) -> Example | None:
        """None for a row with no label."""
        return Example(self.texts(row), None)

    def check(self, examples: list[Example]) -> None:
        """Raises if the examples cannot be what the user meant."""
        texts = [example.texts[0] for example in cells.sample_evenly(examples)]
        for side, segment in enumerate(self.roles.segments[:2]):
            if not any(example.texts[side].strip() for example in examples):
                title = self.table.title_of(segment[-1])
                raise InputError(f"its column {title} is empty. Name another with {option('text_column')}.")
        are_numbers = len(texts) >= spans.MIN_EVIDENCE and all(map(cells.looks_numeric, texts))
        if are_numbers and not self.options.text_columns:
            raise InputError(f"its texts would be numbers, such as {texts[0]!r}. Pass {option('text_column')}.")

    def texts(self, row: Row) -> tuple[str, ...]:
        return texts_of(self.table, row, self.roles)

    def label_cell(self, row: Row) -> Any:
        return row.cells[self.roles.labels[0]]

    def label_text(self, row: Row) -> str:
        """Empty for a cell that means "no label"."""
        text = as_text(row.cells[self.roles.labels[0]]).strip()
        return text if text in self.labels.counts else ""

    def _names_in_the_file(self) -> Sequence[str]:
        return self.table.label_names.get(header_key(self.table.title_of(self.roles.labels[0])), ())

    def _name_numbers(self, labels: Iterable[str], names: Sequence[str], source: str) -> None:
        """Makes `_name_of` give these names for the numbers from 0, or from 1 if the labels start there."""
        keys = set(map(label_key, labels))
        if list(names) == list(filter(None, self.schema.label_names)):
            names = self.schema.label_names
        elif "0" not in keys and str(len(names)) in keys:
            names = ["", *names]
        self.label_names = list(names)
        self._name_by_number = {str(number): name for number, name in enumerate(names) if name}
        pairs = ", ".join(f"{number} is {name}" for number, name in self._name_by_number.items())
        note(f"The labels in {self.table.name} are numbers, named by {source}: {shortened(pairs, 400)}.")

    def _name_of(self, label: str) -> str:
        if not self._name_by_number:
            return label
        key = label_key(label)
        if key not in self._name_by_number and label not in self.label_names:
            names = counted(len(self._name_by_number), "name")
            raise InputError(
                f"the label {label[:40]!r} is the number of none of the {names}. Name each in {option('labels')}."
            )
        return self._name_by_number.get(key, label)


class _NamedLabelReader(Reader):
    """What classes and sets of labels have in common."""

    def _name_numbered_labels(self, distinct_cells: Iterable[str]) -> None:
        """By the option, or as in the training file. A label that is one of those names is not a number."""
        numbered = [
            name for cell in distinct_cells for name in self.labels.split(cell) if label_key(name).isdecimal()
        ]
        if numbered and self.options.label_names:
            self._name_numbers(numbered, self.options.label_names, option("labels"))
        elif self.schema.label_names and not set(numbered) <= set(self.schema.label_names):
            self._name_numbers(numbered, self.schema.label_names, "the training data")

    def _listed_labels(self, row: Row) -> list[str] | None:
        """None if the cell is not a list."""
        value = parse_nested(self.label_cell(row))
        if not isinstance(value, list | dict):
            return None
        if isinstance(value, dict) or any(isinstance(item, list | dict) for item in value):
            remedy = "Give a name, a list of names, or entities as [start, end, label]."
            raise InputError(f"{self.label_text(row)[:40]} is no label. {remedy}")
        return list(filter(None, (as_text(item).strip() for item in value)))

    def check(self, examples: list[Example]) -> None:
        super().check(examples)
        column = self.labels.column
        lists = (spans.listed_entities(label) or [] for label in column.sample)
        if fraction(len(items) > 2 and spans.is_tag_sequence(items) for items in lists) > 0.5:
            problem = f"its labels would be sequences of tags, such as {column.sample[0][:60]!r}."
            raise InputError(f"{problem} Pass {option('task', 'tag')}.")

        is_deliberate = (
            self.known.names or (self.schema.task and self.options.label_header) or are_multi_hot(column.counts)
        )
        are_distinct = len(column.counts) == len(column.cells) >= 2 * spans.MIN_EVIDENCE
        are_texts = column.kind is Kind.PROSE and len(column.cells) >= spans.MIN_EVIDENCE
        if not is_deliberate and (are_texts or (are_distinct and not all(map(cells.is_number, column.sample)))):
            text, label = examples[0].texts[0], column.cells[0]
            texts = [*map(self.table.title_of, self.roles.texts), column.title]
            readings = [
                (f"the pair {quoted(text, label)}", {"text_column": texts}),
                (f"{quoted(text)} -> {quoted(label)}", {"task": self.roles.task, "label_column": column.title}),
            ]
            what = "would be sentences" if are_texts else "would never repeat"
            raise ask(self.table.name, f"its labels {what}. Is column {column.title} a second text?", readings)


class _ClassReader(_NamedLabelReader):
    def survey(self, rows: list[Row]) -> None:
        self._name_numbered_labels(self.labels.counts)
        if self._names_in_the_file() and not self._name_by_number:
            names = shortened(",".join(self._names_in_the_file()))
            note(f"The file has names for its numbers. To use them, pass {option('labels', names)}.")

    def read(self, row: Row) -> Example | None:
        label = self.label_text(row)
        if label.startswith(("[", "{", "('")) and (names := self._listed_labels(row)) is not None:
            if len(names) > 1:
                raise InputError(f"{label[:40]} is not one label. Pass {option('task', 'multilabel')}.")
            label = "".join(names)
        return Example(self.texts(row), self._name_of(label)) if label else None


class _LabelSetReader(_NamedLabelReader):
    def survey(self, rows: list[Row]) -> None:
        self._unlabelled = self.labels.unlabelled_rows("label")
        self._multi_hot = are_multi_hot(self.labels.counts)
        if self._multi_hot:
            note("The lists of 0 and 1 are read as multi-hot vectors. Each label is named by its position, from 0.")
        if len(self.roles.labels) == 1:
            self._name_numbered_labels(self.labels.counts)

    def read(self, row: Row) -> Example | None:
        if row.number in self._unlabelled:
            return None
        if len(self.roles.labels) > 1:
            names = [self.table.title_of(n) for n in self.roles.labels if _is_true(as_text(row.cells[n]))]
        else:
            self._listed_labels(row)  # which refuses what is nested
            names = self.labels.split(self.label_text(row))
            if self._multi_hot:
                names = [str(position) for position, value in enumerate(names) if _is_true(value)]
        self.counts[_EMPTY_SET] += not names
        return Example(self.texts(row), tuple(map(self._name_of, names)))


def _is_true(cell: str) -> bool:
    if not is_ticked(cell) and cell.strip() and as_boolean(cell) is None:
        raise InputError(f"{cell[:40]!r} is neither 0 nor 1.")
    return is_ticked(cell)


class _NumberReader(Reader):
    def survey(self, rows: list[Row]) -> None:
        self.decimal = self.options.decimal or self.labels.decimal_mark(self.schema.decimal)

    def read(self, row: Row) -> Example | None:
        label = self.label_text(row)
        mark = "." if isinstance(self.label_cell(row), float) else self.decimal or "."
        return Example(self.texts(row), cells.parse_number(label, mark)) if label else None


class _ChoiceReader(Reader):
    def survey(self, rows: list[Row]) -> None:
        given = [(self.label_cell(row), self.texts(row)[1:]) for row in rows if self.label_text(row)]
        # If every label is one of its choices, `a` and `1` are the choices of that name, and not positions.
        self._by_text = all(
            not isinstance(cell, int) and label_key(as_text(cell)) in map(label_key, choices)
            for cell, choices in given
        )
        if self._by_text:
            return
        keys = {label_key(as_text(cell)) for cell, _ in given}
        count = max(len(choices) for _, choices in given)
        if self.options.label_names:
            self.first_choice, self.label_names = int(self.options.label_names[0] == "1"), self.options.label_names
        elif "0" in keys or str(count) in keys:
            self.first_choice = int("0" not in keys)
        elif not self.schema.texts and keys <= set(map(str, range(len(given[0][1])))):
            label, choices = int(label_key(as_text(given[0][0]))), given[0][1]
            numberings = [",".join(map(str, range(first, first + count))) for first in (0, 1)]
            readings = [(quoted(choices[label - first]), {"labels": numberings[first]}) for first in (0, 1)]
            raise ask(self.table.name, f"which choice is number {label}?", readings)
        if self.first_choice:
            note("The labels number the choices from 1. Predictions number them from 0.")

    def read(self, row: Row) -> Example | None:
        texts = self.texts(row)
        choices, label = texts[1:], self.label_text(row)
        if not label:
            return None
        indices = {label_key(choice): index for index, choice in enumerate(choices)}
        if not self._by_text:
            indices |= {letter: index for index, letter in enumerate(ascii_lowercase[: len(choices)])}
            indices |= {str(index + self.first_choice): index for index in range(len(choices))}
        index = indices.get(label_key(label))
        if index is None or not choices[index].strip():
            raise InputError(
                f"the label {label[:40]!r} names none of the {len(choices)} choices. "
                f"Give a number from {self.first_choice}, a letter from A, or the choice itself."
            )
        return Example(texts, index)


class _EntityReader(Reader):
    """Reads character spans, or a tag for each word."""

    def survey(self, rows: list[Row]) -> None:
        lists = [spans.listed_entities(self.label_cell(row)) or [] for row in rows]
        tags = {as_text(item) for items in lists for item in items if isinstance(item, str | int | float)}
        self._has_tags = bool(tags) and not any(spans.as_span(items[0]) for items in lists if items)
        self._all_quoted = False
        self._unlabelled = self.labels.unlabelled_rows("entity")
        if not self._has_tags:
            self._survey_spans(rows, lists)
            return

        keys = self.table.keys
        self._words_column = next((keys.index(key) for key in WORDS if key in keys), self.roles.texts[0])
        if all(tag.lstrip("-").isdecimal() for tag in tags):
            self._name_numbers(tags, *self._tag_names())
            tags = set(filter(None, self.label_names))
        sentences = [self._words_and_tags(row, items) for row, items in zip(rows, lists, strict=True)]
        if self.counts.pop(_ATIS, 0):  # `read` counts them again
            tags = {as_text(tag) for _, items in sentences for tag in items}
        self.scheme = scheme_of(tags)
        self._bare = bare_role(tags)
        self.by_character = spans.is_by_character(words for words, _ in sentences)

    def _survey_spans(self, rows: list[Row], lists: list[list[Any]]) -> None:
        texts = [self.texts(row)[0] for row in rows]
        pairs = ((text, item) for text, items in zip(texts, lists, strict=True) for item in items)
        found = [(text, span) for text, item in pairs if (span := spans.as_span(item))]
        if len(found) > 2 and all(
            isinstance(text, SplitText) and not span.quote and span.end <= len(text.word_starts) < len(text)
            for text, span in found
        ):
            raise InputError(f"{self.table.name}: its spans count words. Give character offsets, or a tag a word.")
        self._all_quoted = all(span.quote for _, span in found)
        votes = (span.matches(text, extra=1) - span.matches(text) for text, span in found if span.quote)
        self._inclusive_ends = sum(votes) > 0
        if self._inclusive_ends:
            note(f"In {self.table.name}, the spans' own texts show that their ends are inclusive.")

    def _tag_names(self) -> tuple[Sequence[str], str]:
        """The names of numbered tags, and where they come from."""
        if self.options.label_names:
            return self.options.label_names, option("labels")
        if names := self._names_in_the_file():
            return names, "the file itself"
        if self.schema.label_names:
            return self.schema.label_names, "the training data"
        if names := self.known.model_tags():
            return names, f"the model (if the file numbers them otherwise, pass {option('labels')})"
        raise InputError(
            f"{self.table.name} numbers its tags. Give each word one tag by name, such as B-PER, or pass their "
            f"names in the order of their numbers, as in {option('labels', 'O,B-PER,I-PER')}."
        )

    def _words_and_tags(self, row: Row, tags: list[Any]) -> tuple[list[str], list[Any]]:
        words = spans.words_in(row.cells[self._words_column], len(tags))
        if words[:1] == ["BOS"] and words[-1] == "EOS" and len(tags) == len(words):
            self.counts[_ATIS] += 1
            return words[1:-1], tags[1:-1]
        return words, tags

    def read(self, row: Row) -> Example | None:
        if row.number in self._unlabelled:
            return None
        items = spans.listed_entities(self.label_cell(row))
        if items is None:
            raise InputError(f"{self.label_text(row)[:40]} is no list of tags, or of [start, end, label].")
        if not self._has_tags:
            texts = self.texts(row)
            self.counts[_NO_ENTITY] += not items
            return Example(texts, spans.parse_spans(texts[0], items, self.counts, self._inclusive_ends))

        words, tags = self._words_and_tags(row, items)
        if self._name_by_number:
            tags = [self._name_of(as_text(tag)) for tag in tags]
        named = sum(isinstance(tag, str) and bool(tag) for tag in tags)
        if not len(words) == len(tags) == named:
            raise InputError(
                f"it has {counted(len(words), 'word')} and {counted(named, 'tag')}. Give each word one tag by name."
            )
        if self._bare == "I":
            self.counts[_NO_PREFIX] += sum(not is_tag(tag) for tag in tags)
        text, annotation = from_tags(words, tags, "" if self.by_character else " ", self._bare)
        return Example((text,), annotation)

    def check(self, examples: list[Example]) -> None:
        if not examples[0].label.word_starts:
            if not self.known.names and not any(example.label.entities for example in examples):
                raise InputError(
                    "no span has a key `label` or `type`. Add one, or give each as [start, end, label]."
                )
            if not self._all_quoted:
                spans.check_unquoted_spans(examples)
            return
        spans.check_tagged_words(examples)
        if len(examples) > 1 or self.table.fields_used is None or self.options.format == "conll":
            return
        words = spans.words_of(examples[0])
        stops = sum(word in SENTENCE_ENDS for word in words)
        if stops >= spans.MIN_EVIDENCE:
            raise InputError(
                f"all its {len(words):,} words would be one sentence, although {stops:,} of them end one. Put a "
                "blank line between sentences, or number them in a column sentence_id. "
                f"If it is one text, pass {option('format', 'conll')}."
            )


class _AnswerReader(Reader):
    def read(self, row: Row) -> Example:
        texts, cell, keys = self.texts(row), self.label_cell(row), self.table.keys
        offset = row.cells[keys.index("answer_start")] if "answer_start" in keys else None
        if isinstance(cell, str) and (cell not in texts[1] or cell == "[]"):
            cell = parse_nested(cell)
        try:
            return Example(texts, spans.parse_answers(cell, offset, texts[1], self.counts))
        except (KeyError, TypeError, ValueError, OverflowError):
            raise InputError("each answer needs its text, and a whole number as any answer_start.") from None

    def check(self, examples: list[Example]) -> None:
        super().check(examples)
        answers = [answer for example in examples for answer in example.label]
        if len(answers) >= spans.MIN_EVIDENCE and fraction(answer.start is None for answer in answers) > 0.5:
            remedy = f"For pairs of a question and its answer, pass {option('task', 'similarity')}."
            raise InputError(f"most answers are not in their context, and the task qa only quotes it. {remedy}")


READERS: dict[LabelKind | None, type[Reader]] = {
    None: Reader,
    LabelKind.CLASS: _ClassReader,
    LabelKind.LABEL_SET: _LabelSetReader,
    LabelKind.NUMBER: _NumberReader,
    LabelKind.CHOICE: _ChoiceReader,
    LabelKind.ENTITIES: _EntityReader,
    LabelKind.ANSWERS: _AnswerReader,
}
