"""Counting the labels of a data set, and comparing them with a head's."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from bertsmith.checkpoint.head import HeadSettings
from bertsmith.data.dataset import read_dataset
from bertsmith.data.examples import KnownLabels
from bertsmith.errors import InputError
from bertsmith.labels import OUTSIDE, ColumnSchema, Dataset, in_order, label_key, split_tag
from bertsmith.notes import counted, note, option, warn
from bertsmith.options import ReadOptions
from bertsmith.task_table import LabelKind
from bertsmith.tasks.task import task_class
from bertsmith.training.split import Classes, duplicate_key

_SHOWN_LABELS = 30
_SCORE_BINS = 5


def read_like(given: Any, options: ReadOptions, schema: ColumnSchema, labels: Sequence[str]) -> Dataset:
    """Reads files or rows in memory, and spells their labels as `labels` are."""
    data = read_dataset(given, None, options, schema, KnownLabels(labels))
    return task_class(data.task).normalize_labels(data, labels)


def label_counts(data: Dataset) -> Counter[str]:
    classes = task_class(data.task).classes
    return Counter(name for _, label in data.examples for name in classes(label) if isinstance(name, str))


def list_labels(names: Iterable[str]) -> str:
    shown = [name[:60] for name in names]
    more = f" and {len(shown) - _SHOWN_LABELS:,} more" if len(shown) > _SHOWN_LABELS else ""
    return ", ".join(shown[:_SHOWN_LABELS]) + more


def note_labels(data: Dataset) -> None:
    if counts := label_counts(data):
        sizes = list_labels(f"{label[:40]} ({counts[label]:,})" for label in in_order(counts))
        note(f"The data has {counted(len(counts), 'label')}: {sizes}.")
    elif isinstance(data.examples[0].label, float):
        values = [example.label for example in data.examples]
        note(f"The scores run from {min(values):g} to {max(values):g}.")
    if data.by_character:
        note("The file is tagged by character, and the model will read raw text that way too.")


def known_labels(head: HeadSettings) -> Sequence[str]:
    """A head's labels as data has them: for a tagger, the types of entity."""
    if head.spec.label is LabelKind.ENTITIES:
        return list(dict.fromkeys(split_tag(tag)[1] for tag in head.labels if tag.upper() != OUTSIDE))
    return head.labels


def with_numbers_as_labels(head: HeadSettings, data: Dataset) -> HeadSettings:
    """The hub's data sets give a label by its number, where the models that were trained on them have its name."""
    given = set(map(label_key, label_counts(data)))
    numbers = list(map(str, range(len(head.labels))))
    is_numbered = given and given <= set(numbers) and given.isdisjoint(map(label_key, head.labels))
    is_third_party = head.layout.sides is None  # or its student: it remembers no columns
    if not (is_numbered and is_third_party) or head.spec.label is LabelKind.ENTITIES:
        return head
    warn(f"Taking the labels for the model's numbers: {list_labels(map('{} is {}'.format, numbers, head.labels))}.")
    return replace(head, labels=numbers)


def check_labels(data: Dataset, head: HeadSettings, owner: str) -> None:
    """Warns of labels that the head lacks, and raises if it lacks them all. `owner` names the head's source."""
    counts = label_counts(data)
    unknown = in_order(counts.keys() - set(known_labels(head)))
    if not unknown:
        return
    if len(unknown) == len(counts) and (len(counts) > 1 or len(data.examples) > 1):
        raise InputError(
            f"{data.name} has none of the labels of {owner}. It has {list_labels(unknown)}, in place of "
            f"{list_labels(in_order(known_labels(head)))}. "
            f"Rename them, name their numbers with {option('labels')}, or check {option('label_column')}."
        )
    warn(
        f"{data.name} has {counted(len(unknown), 'label')} never seen by {owner}: {list_labels(unknown)}. "
        f"They occur {counted(sum(counts[name] for name in unknown), 'time')}, and count as mistakes."
    )


def keys_and_classes(data: Dataset) -> tuple[list[str], Classes]:
    """Returns each row's group key and stratification labels. Scores are stratified by quintile."""
    task = task_class(data.task)
    examples = data.examples
    classes: list[Sequence[Hashable]] = [task.classes(example.label) for example in examples]
    if isinstance(examples[0].label, float) and len(examples) >= 2 * _SCORE_BINS:
        for rank, row in enumerate(sorted(range(len(examples)), key=lambda row: examples[row].label)):
            classes[row] = (rank * _SCORE_BINS // len(examples),)
    return [duplicate_key(task.group_texts(example)) for example in examples], classes
