"""Labelled data for training and for scoring: splitting it, and saying what the user should know of it."""

from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from bertsmith.checkpoint.head import HeadSettings
from bertsmith.data.dataset import read_dataset
from bertsmith.data.examples import KnownLabels
from bertsmith.errors import InputError
from bertsmith.labels import (
    OUTSIDE,
    Annotation,
    ColumnSchema,
    Dataset,
    Entity,
    Example,
    in_order,
    label_key,
    split_tag,
)
from bertsmith.notes import counted, note, warn
from bertsmith.options import ReadOptions
from bertsmith.task_table import LabelKind, label_kind
from bertsmith.tasks.task import task_class
from bertsmith.training.split import twin_key

_SHOWN_LABELS = 30
_SCORE_BANDS = 5


def read_like(given: Any, options: ReadOptions, schema: ColumnSchema, labels: Sequence[str]) -> Dataset:
    """Files, or rows in memory, with their labels spelled as these are."""
    data = read_dataset(given, None, options, schema, KnownLabels(labels))
    return task_class(data.task).normalised(data, labels)


def label_counts(data: Dataset) -> Counter[str]:
    classes = task_class(data.task).classes
    counts = Counter[str]()
    for example in data.examples:
        counts.update(name for name in classes(example.label) if isinstance(name, str))
    return counts


def listing(names: Iterable[str]) -> str:
    shown = [name[:60] for name in names]
    more = f" and {len(shown) - _SHOWN_LABELS:,} more" if len(shown) > _SHOWN_LABELS else ""
    return ", ".join(shown[:_SHOWN_LABELS]) + more


def say_labels(data: Dataset) -> None:
    if counts := label_counts(data):
        sizes = listing(f"{label[:40]} ({counts[label]:,})" for label in in_order(counts))
        note(f"The data has {counted(len(counts), 'label')}: {sizes}.")
    elif isinstance(data.examples[0].label, float):
        values = [example.label for example in data.examples]
        note(f"The scores run from {min(values):g} to {max(values):g}.")
    if data.by_character:
        note("The file is tagged by character, and the model will read raw text that way too.")


def numbered_like(data: Dataset, settings: HeadSettings) -> HeadSettings:
    """The hub's data sets give a label by its number, where the models that were trained on them have its name."""
    given = set(map(label_key, label_counts(data)))
    numbers = list(map(str, range(len(settings.labels))))
    if (
        label_kind(data.task) is LabelKind.ENTITIES
        or not given
        or not given <= set(numbers)
        or given & set(map(label_key, settings.labels))
    ):
        return settings
    warn(f"Taking the labels for the model's numbers: {listing(map('{} is {}'.format, numbers, settings.labels))}.")
    return replace(settings, labels=numbers)


def known_labels(settings: HeadSettings) -> Collection[str]:
    if settings.spec.label is LabelKind.ENTITIES:
        return {split_tag(tag)[1] for tag in settings.labels if tag.upper() != OUTSIDE}
    return settings.labels


def unknown_labels(data: Dataset, settings: HeadSettings) -> list[str]:
    return in_order(label_counts(data).keys() - set(known_labels(settings)))


def check_labels(data: Dataset, settings: HeadSettings, learner: str) -> None:
    counts = label_counts(data)
    if not (unknown := unknown_labels(data, settings)):
        return
    if len(unknown) == len(counts) and (len(counts) > 1 or len(data.examples) > 1):
        raise InputError(
            f"{data.name} has none of the labels of {learner}. It has {listing(unknown)}, in place of "
            f"{listing(in_order(known_labels(settings)))}. "
            "Rename them, name their numbers with --labels, or check --label-column."
        )
    warn(
        f"{data.name} has {counted(len(unknown), 'label')} never seen by {learner}: {listing(unknown)}. "
        f"They stand there {counted(sum(counts[name] for name in unknown), 'time')}, and count as mistakes."
    )


def with_rows_of(labels: Sequence[str], data: Dataset) -> Dataset:
    """With a stand-in row for each of these labels, so that a head for the data has them too."""
    kind = label_kind(data.task)
    stand_ins = []
    for label in labels:
        if kind is LabelKind.ENTITIES:
            stand_ins.append(Example(("x",), Annotation((Entity(0, 1, label),))))
        else:
            # Twice, or many labels would look like a column of ids.
            stand_ins += 2 * [Example(data.examples[0].texts, (label,) if kind is LabelKind.LABEL_SET else label)]
    return replace(data, examples=[*data.examples, *stand_ins])


def keys_and_classes(data: Dataset) -> tuple[list[str], list[Sequence[Hashable]]]:
    """Returns each row's group key and stratification labels."""
    task = task_class(data.task)
    examples = data.examples
    classes = [task.classes(example.label) for example in examples]
    if isinstance(examples[0].label, float) and len(examples) >= 2 * _SCORE_BANDS:
        for rank, row in enumerate(sorted(range(len(examples)), key=lambda row: examples[row].label)):
            classes[row] = (rank * _SCORE_BANDS // len(examples),)
    return [twin_key(task.twin_texts(example)) for example in examples], classes
