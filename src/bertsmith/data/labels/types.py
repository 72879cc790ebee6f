"""Labels are strings inside. Those that were given in Python as numbers or booleans go back as such."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from bertsmith.data.tables.cells import as_text

_READERS: dict[str, Callable[[str], Any]] = {
    "int": int,
    "float": float,
    "bool": {"False": False, "True": True}.__getitem__,
}


def type_of_labels(cells: Iterable[Any]) -> str:
    """Each cell is a label or a list of them. pandas makes floats of a column of integers that has a gap."""
    labels = [label for cell in cells for label in (cell if isinstance(cell, list) else [cell]) if as_text(label)]
    types = set(map(type, labels))
    if types == {bool}:
        return "bool"
    if not types or not types <= {int, float}:
        return "str"
    return "int" if all(label % 1 == 0 for label in labels) else "float"


def typed_labels(labels: Sequence[str], label_type: str) -> dict[str, Any]:
    """From each label to its value. Empty if they stay strings, as they do once a name is among them."""
    try:
        return {label: _READERS[label_type](label) for label in labels}
    except (KeyError, ValueError):
        return {}


def with_typed_labels(result: dict[str, Any], values: dict[str, Any]) -> dict[str, Any]:
    if "reason" in result:
        return result
    typed = result | {"scores": {values[label]: score for label, score in result["scores"].items()}}
    if "labels" in result:
        return typed | {"labels": [values[label] for label in result["labels"]]}
    return typed | {"label": values.get(result["label"])}
