"""Reading the data of `distill`: texts with labels or without, and the rows that the student is scored on."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from bertsmith.checkpoint.head import HeadSettings
from bertsmith.data.files import data_files, files_or_rows
from bertsmith.data.questions import Question
from bertsmith.data.table import Table
from bertsmith.data.texts import read_frame_inputs, read_inputs
from bertsmith.errors import InputError
from bertsmith.inputs import as_iterable, is_frame, reiterable, segments_of
from bertsmith.labels import Dataset, Example
from bertsmith.notes import Counts, counted, note, quietly, warn, warn_counts
from bertsmith.options import DistillOptions, ReadOptions
from bertsmith.report.examples import show_examples
from bertsmith.task_table import gives_embeddings
from bertsmith.training.labels import check_labels, known_labels, label_counts, read_like, with_numbers_as_labels
from bertsmith.training.split import validation_data


@dataclass(frozen=True)
class StudentData:
    examples: list[Example]  # the labelled rows, and then the others
    labelled: Dataset | None
    valid: Dataset | None


def read_student_data(
    options: DistillOptions, teacher: str, head: HeadSettings, may_be_numbered: bool
) -> StudentData:
    """For a third-party teacher, the labels `may_be_numbered` as they are in the hub's data sets."""
    if sum(given is not None for given in (options.data, options.texts, options.rows)) != 1:
        raise InputError("Give just one of files, texts= and rows=.")
    reader = _Reader(teacher, head, options.reading, may_be_numbered)
    parts: list[Dataset] = []
    unlabelled: list[Example] = []
    if options.rows is not None:
        parts = [reader.read_labelled(reiterable(options.rows))]
    elif is_frame(options.texts):
        unlabelled = _without_labels(read_frame_inputs(options.texts, options.reading, head.expected))
    elif options.texts is not None:
        unlabelled = _without_labels(as_iterable(options.texts))
    else:
        paths, table = files_or_rows(options.data)
        for source in data_files(paths) if table is None else [table]:
            part, others = reader.read_table(source)
            parts += [part] if part else []
            unlabelled += others

    labelled = [example for part in parts for example in part.examples]
    if parts:
        show_examples(parts[0])
    not_empty = [example for example in unlabelled if "".join(example.texts).strip()]
    if empty := len(unlabelled) - len(not_empty):
        warn(f"Skipped {counted(empty, 'empty text')}.")
    examples = labelled + _in_the_teachers_form(not_empty, teacher, head)
    if not examples:
        raise InputError("There is no text to learn from. Give a file with a text on each line.")
    valid = None if validation_data(options.valid) is None else reader.read_labelled(options.valid)
    return StudentData(examples, replace(parts[0], examples=labelled) if parts else None, valid)


def _without_labels(inputs: Any) -> list[Example]:
    return [Example(tuple(segments_of(given)), None) for given in inputs]


def _in_the_teachers_form(examples: list[Example], teacher: str, head: HeadSettings) -> list[Example]:
    singles = [example.texts[0] for example in examples if len(example.texts) == 1]
    if singles and gives_embeddings(head.task):
        warn("A sentence encoder is scored on pairs, so single texts are taken two at a time.")
        pairs = zip(singles[::2], [*singles[1::2], singles[0]], strict=False)
        return [example for example in examples if len(example.texts) > 1] + [Example(pair, None) for pair in pairs]
    if singles and 2 in (head.spec.text_columns[0], head.layout.sides):
        raise InputError(f"{teacher} takes several texts in a row. Give a table with a column for each.")
    return examples


@dataclass(frozen=True)
class _Reader:
    teacher: str
    head: HeadSettings
    reading: ReadOptions
    may_be_numbered: bool

    def read_labelled(self, given: Any) -> Dataset:
        head = self.head
        data = read_like(given, self.reading, head.expected, head.labels)
        numbers = with_numbers_as_labels(head, data).labels if self.may_be_numbered else head.labels
        if numbers != head.labels:
            names = dict(zip(numbers, head.labels, strict=True))
            examples = [
                Example(texts, names[label] if isinstance(label, str) else tuple(names[one] for one in label))
                for texts, label in data.examples
            ]
            data = replace(data, examples=examples)
        check_labels(data, head, self.teacher)
        return data

    def read_table(self, source: Any) -> tuple[Dataset | None, list[Example]]:
        """Returns the labelled rows of a file or a data frame, and its other rows."""
        read = read_inputs if isinstance(source, Path) else read_frame_inputs
        with quietly():  # if it has labels, their reader says how it was read
            file = read(source, self.reading, self.head.expected)
        counts = Counts()
        rows = _without_labels(given for _, given in file.rows(counts))
        if (
            isinstance(file.data, Table)
            and file.data.width > len(file.roles.texts)
            and self.reading.label_column != ""
        ):
            try:
                data = self.read_labelled(source)  # opened as inputs, a file may have left its labels out
                self._check_mostly_known(data)
            except InputError as error:
                if self.reading.label_column is not None or (isinstance(error, Question) and error.answers):
                    raise
                warn(f"Taking {file.path} as text with no labels, which is enough. As for its labels: {error}")
            else:
                if len(rows) == len(data.examples):
                    return data, []
                note(f"The rows of {file.path} that have no label are learned from too.")
                labelled = {example.texts for example in data.examples}
                return data, [row for row in rows if row.texts not in labelled]
        note(f"Reading {file.path} as {file.description}: {counted(len(rows), 'row')}.")
        warn_counts(counts)
        return None, rows

    def _check_mostly_known(self, data: Dataset) -> None:
        counts = label_counts(data)
        if 2 * sum(counts[label] for label in set(known_labels(self.head))) < counts.total():
            raise InputError(f"most of those in {data.name} are not the teacher's.")
