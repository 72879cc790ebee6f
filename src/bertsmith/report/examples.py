"""Showing a data set's examples, so that the user can check how it was read. It imports no torch."""

from typing import Any

from bertsmith.labels import Dataset, Example, PairsDataset
from bertsmith.notes import note, shortened
from bertsmith.task_table import LabelKind, label_kind

_SHOWN_EXAMPLES = 3


def label_names(data: Dataset, example: Example) -> list[str]:
    """An example's classes, or its entity types."""
    match label_kind(data.task):
        case LabelKind.CLASS if example.label is not None:
            return [example.label]
        case LabelKind.LABEL_SET:
            return list(example.label)
        case LabelKind.ENTITIES:
            return [entity.label for entity in example.label.entities]
    return []


def example_as_dict(data: Dataset, example: Example) -> dict[str, Any]:
    """An example as a dry run returns it."""
    kind = label_kind(data.task)
    text, *others = example.texts
    shown: dict[str, Any] = {"text": text}
    if kind is LabelKind.CHOICE:
        shown["choices"] = others
    elif others:
        shown["pair"] = others[0]

    if kind is LabelKind.ENTITIES:
        shown["entities"] = [
            {"text": text[start:end], "label": label, "start": start, "end": end}
            for start, end, label in example.label.entities
        ]
    elif kind is LabelKind.LABEL_SET:
        shown["labels"] = list(example.label)
    elif kind is LabelKind.ANSWERS:
        shown["label"] = example.label[0].text if example.label else None
    elif example.label is not None:
        shown["label"] = example.label
    if isinstance(data, PairsDataset) and data.negatives:
        shown["negatives"] = list(data.negatives.get(example.texts, ()))
    return shown


def format_example(shown: dict[str, Any]) -> str:
    """One line for the result of `example_as_dict`."""
    line = " and ".join(_quoted(shown[key]) for key in ("text", "pair") if key in shown)
    if "entities" in shown:
        entities = [f"{_quoted(entity['text'])} ({entity['label']})" for entity in shown["entities"]]
        return f"{line} has {shortened(', '.join(entities), 300) or 'no entity'}"
    if "labels" in shown:
        return f"{line} -> {shortened(', '.join(shown['labels'])) or 'no label'}"
    if "choices" in shown:
        return f"{line} -> {_quoted(shown['choices'][shown['label']])}"
    if shown.get("negatives"):
        return f"{line}, and not {_quoted(shown['negatives'][0])}"
    if "label" in shown:
        return f"{line} -> {'no answer' if shown['label'] is None else shortened(str(shown['label']))}"
    return line


def _quoted(text: str) -> str:
    return repr(shortened(text, 100))


def show_examples(data: Dataset) -> None:
    """Shows the first few examples that each bring a new label, and else just the first few."""
    chosen: list[int] = []
    seen: set[str] = set()
    for index, example in enumerate(data.examples[:100_000]):
        if not seen.issuperset(names := label_names(data, example)):
            seen.update(names)
            chosen.append(index)
        if len(chosen) == _SHOWN_EXAMPLES:
            break
    chosen += [index for index in range(min(_SHOWN_EXAMPLES, len(data.examples))) if index not in chosen]
    for index in sorted(chosen[:_SHOWN_EXAMPLES]):
        note(f"Example: {format_example(example_as_dict(data, data.examples[index]))}")
