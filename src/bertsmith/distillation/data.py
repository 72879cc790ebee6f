"""Reading the data of `distill`: texts with labels or without, and the rows that the student is scored on."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, groupby
from pathlib import Path
from typing import Any

from bertsmith.checkpoint.head import HeadSettings
from bertsmith.data.files import data_files, files_or_rows
from bertsmith.data.questions import Question
from bertsmith.data.table import Table
from bertsmith.data.texts import InputFile, read_frame_inputs, read_inputs
from bertsmith.distillation.sampling import MAX_SIZE, reservoir, take_up_to
from bertsmith.errors import InputError
from bertsmith.files.paths import user_path
from bertsmith.inputs import as_iterable, is_frame, reiterable, segments_of
from bertsmith.labels import Dataset, Example
from bertsmith.notes import Counts, counted, note, quietly, warn, warn_counts
from bertsmith.options import DistillOptions, ReadOptions
from bertsmith.report.examples import show_examples
from bertsmith.task_table import gives_embeddings
from bertsmith.training.labels import check_labels, known_labels, label_counts, read_like, with_numbers_as_labels
from bertsmith.training.split import validation_data

_EMPTY, _READ = "empty", "read"


@dataclass(frozen=True)
class StudentData:
    examples: list[Example]  # the labelled rows, and then the others
    sources: list[list[Example]]  # the same rows, by the file or folder that was given
    labelled: Dataset | None
    valid: Dataset | None


def read_student_data(options: DistillOptions, teacher: str, head: HeadSettings) -> StudentData:
    if sum(given is not None for given in (options.data, options.texts, options.rows)) != 1:
        raise InputError("Give just one of files, texts= and rows=.")
    reader = _Reader(teacher, head, options.reading)
    # For each source, its labelled tables, which are found while the stream of its other rows is read.
    streams: list[tuple[list[Dataset], Iterable[Example]]] = []
    if options.rows is not None:
        streams = [([reader.read_labelled(reiterable(options.rows))], ())]
    elif is_frame(options.texts):
        streams = [([], _without_labels(read_frame_inputs(options.texts, options.reading, head.expected)))]
    elif options.texts is not None:
        streams = [([], _without_labels(as_iterable(options.texts)))]
    else:
        for tables in _tables_by_source(options.data):
            found: list[Dataset] = []
            streams.append((found, reader.read_tables(tables, found)))

    counts = Counter[str]()
    samples = [reservoir(_not_empty(stream, counts), MAX_SIZE // len(streams)) for _, stream in streams]
    parts = [part for own, _ in streams for part in own]
    if parts:
        show_examples(parts[0])
    if counts[_EMPTY]:
        warn(f"Skipped {counted(counts[_EMPTY], 'empty text')}.")
    if (kept := sum(map(len, samples))) < counts[_READ]:
        note(f"To save memory, a random {kept:,} of the {counts[_READ]:,} unlabelled rows are kept.")
    if gives_embeddings(head.task) and any(len(row.texts) == 1 for row in chain(*samples)):
        warn("A sentence encoder is scored on pairs, so single texts are taken two at a time.")
    samples = [_in_the_teachers_form(rows, teacher, head) for rows in samples]
    sources = [_rows_of(own) + rows for (own, _), rows in zip(streams, samples, strict=True)]
    examples = [*_rows_of(parts), *chain(*samples)]
    if not examples:
        raise InputError("There is no text to learn from. Give a file with a text on each line.")
    labelled = replace(parts[0], examples=_rows_of(parts)) if parts else None
    valid = None if validation_data(options.valid) is None else reader.read_labelled(options.valid)
    return StudentData(examples, sources, labelled, valid)


def _tables_by_source(data: Any) -> list[list[Any]]:
    """The files of each given path, or else the one table in memory."""
    paths, table = files_or_rows(data)
    if table is not None:
        return [[table]]
    files = data_files(paths)
    given = set(map(user_path, paths if isinstance(paths, list) else [paths]))
    return [list(own) for _, own in groupby(files, lambda file: given.intersection([file, *file.parents]))]


def _rows_of(parts: list[Dataset]) -> list[Example]:
    return [row for part in parts for row in part.examples]


def _without_labels(inputs: Iterable[Any]) -> Iterator[Example]:
    return (Example(tuple(segments_of(given)), None) for given in inputs)


def _not_empty(rows: Iterable[Example], counts: Counter[str]) -> Iterator[Example]:
    for row in rows:
        is_empty = not "".join(row.texts).strip()
        counts[_EMPTY if is_empty else _READ] += 1
        if not is_empty:
            yield row


def _in_the_teachers_form(examples: list[Example], teacher: str, head: HeadSettings) -> list[Example]:
    singles = [example.texts[0] for example in examples if len(example.texts) == 1]
    if singles and gives_embeddings(head.task):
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

    def read_labelled(self, given: Any) -> Dataset:
        head = self.head
        data = read_like(given, self.reading, head.expected, head.labels)
        numbers = with_numbers_as_labels(head, data).labels
        if numbers != head.labels:
            names = dict(zip(numbers, head.labels, strict=True))
            examples = [
                Example(texts, names[label] if isinstance(label, str) else tuple(names[one] for one in label))
                for texts, label in data.examples
            ]
            data = replace(data, examples=examples)
        check_labels(data, head, self.teacher)
        return data

    def read_tables(self, sources: list[Any], labelled: list[Dataset]) -> Iterator[Example]:
        """Yields the unlabelled rows of files or a data frame, and adds the other rows to `labelled`."""
        for source in sources:
            read = read_inputs if isinstance(source, Path) else read_frame_inputs
            with quietly():  # if it has labels, their reader says how it was read
                file = read(source, self.reading, self.head.expected)
            counts = Counts()
            remaining = _without_labels(given for _, given in file.rows(counts))
            rows, is_whole = take_up_to(remaining, MAX_SIZE)
            # Labelled data is read whole, so a large table's labels are used only if the user names them.
            data = self._try_labels(source, file) if is_whole or self.reading.label_column else None
            if data is None:
                size = counted(len(rows), "row") if is_whole else "too many rows to keep, so any labels are ignored"
                note(f"Reading {file.path} as {file.description}: {size}.")
                yield from chain(rows, remaining)
                warn_counts(counts)
                continue
            labelled.append(data)
            if len(rows) != len(data.examples):
                texts = {example.texts for example in data.examples}
                note(f"The rows of {file.path} that have no label are learned from too.")
                yield from (row for row in chain(rows, remaining) if row.texts not in texts)

    def _try_labels(self, source: Any, file: InputFile) -> Dataset | None:
        has_other_columns = isinstance(file.data, Table) and file.data.width > len(file.roles.texts)
        if has_other_columns and self.reading.label_column != "":
            try:
                data = self.read_labelled(source)  # opened as inputs, a file may have left its labels out
                self._check_mostly_known(data)
            except InputError as error:
                if self.reading.label_column is not None or (isinstance(error, Question) and error.answers):
                    raise
                warn(f"Taking {file.path} as text with no labels, which is enough. As for its labels: {error}")
            else:
                return data
        return None

    def _check_mostly_known(self, data: Dataset) -> None:
        counts = label_counts(data)
        if 2 * sum(counts[label] for label in set(known_labels(self.head))) < counts.total():
            raise InputError(f"most of those in {data.name} are not the teacher's.")
