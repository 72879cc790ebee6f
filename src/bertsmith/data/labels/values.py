"""The names in a cell of labels: a class, a set of them, a yes or a no, or the place of the right ending."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from statistics import median
from string import ascii_uppercase
from typing import Any

from bertsmith.data.tables.cells import as_text, structured
from bertsmith.errors import InputError
from bertsmith.labels import in_order as in_order
from bertsmith.labels import label_key as label_key
from bertsmith.labels import spellings as spellings
from bertsmith.labels import typed_labels as typed_labels
from bertsmith.labels import with_typed_labels as with_typed_labels

_SEPARATORS = re.compile(r"[,;|，；、]|(?<=\w)#(?=\w)")
_FLAGS = {"1": 1.0, "true": 1.0, "yes": 1.0, "是": 1.0, "0": 0.0, "false": 0.0, "no": 0.0, "否": 0.0}


def listed_labels(cell: Any) -> list[str] | None:
    """None if the cell is no list."""
    value = structured(cell)
    if not isinstance(value, list | dict):
        return None
    if isinstance(value, dict) or any(isinstance(item, list | dict) for item in value):
        raise InputError(
            f"{as_text(cell)[:40]} is no label. Give a name, a list of names, or entities as [start, end, label]."
        )
    names = [as_text(item).strip() for item in value]
    return list(filter(None, names))


def split_labels(cell: str) -> list[str]:
    """The names in `a, b`, or in a list."""
    value = structured(cell)
    parts = map(as_text, value) if isinstance(value, list) else _SEPARATORS.split(cell.strip().strip("[]"))
    return [part.strip() for part in parts if part.strip()]


def is_flag(cell: str) -> bool:
    return label_key(cell) in _FLAGS


def flag_value(cell: str) -> float:
    return _FLAGS[label_key(cell)]


def is_set(cell: str) -> bool:
    if cell.strip() and not is_flag(cell):
        raise InputError(f"{cell[:40]!r} is neither 0 nor 1.")
    return bool(_FLAGS.get(label_key(cell)))


def are_multi_hot(cells: Iterable[str]) -> bool:
    """Whether each cell is a list with a 0 or a 1 for every label."""
    lists = [split_labels(cell) for cell in set(cells)]
    repeats = any(len(set(marks)) < len(marks) for marks in lists)
    equally_long = len(set(map(len, lists))) == 1
    return repeats and equally_long and all(is_flag(mark) for marks in lists for mark in marks)


def no_label_mark(cells: Mapping[str, int], known: Collection[str] = ()) -> str | None:
    """`-` or `-1`, if it stands for "no label" among these counted cells and is no class. SNLI has both."""
    counts: Counter[str] = Counter()
    for cell, count in cells.items():
        counts[label_key(cell)] += count
    known_keys = set(map(label_key, known))
    for mark in ("-", "-1"):
        others = counts.keys() - {mark}
        if mark not in counts or mark in known_keys:
            continue
        if known_keys and others <= known_keys:
            return mark
        if mark == "-":
            fits = len(others) > 1 and "+" not in others
        else:
            fits = len(others) > 2 and others == set(map(str, range(len(others))))
        if fits and 3 * counts[mark] <= median(counts[other] for other in others):
            return mark
    return None


def first_choice(cells: Iterable[str], endings: int, usual: int) -> int:
    """Whether the endings are numbered from 0 or from 1."""
    keys = set(map(label_key, cells))
    if "0" in keys:
        return 0
    return 1 if str(endings) in keys else usual


def parse_choice(cell: str, endings: Sequence[str], first: int | None) -> int:
    """The cell is the right ending itself. With a `first` number, it may also be a number or a letter."""
    places = {label_key(ending): index for index, ending in enumerate(endings)}
    if first is not None:
        places |= {letter.lower(): index for index, letter in enumerate(ascii_uppercase[: len(endings)])}
        places |= {str(index + first): index for index in range(len(endings))}
    place = places.get(label_key(cell))
    if place is None or not endings[place].strip():
        raise InputError(
            f"the label {cell[:40]!r} names none of the {len(endings)} endings. "
            f"Give a number from {first}, a letter from A, or the ending itself."
        )
    return place


# Labels are strings inside. Those that were given in Python as numbers or booleans go back as such.
def type_of_labels(cells: Iterable[Any]) -> str:
    """Each cell is a label or a list of them. pandas makes floats of a column of integers that has a gap."""
    labels = [label for cell in cells for label in (cell if isinstance(cell, list) else [cell]) if as_text(label)]
    types = set(map(type, labels))
    if types == {bool}:
        return "bool"
    if not types or not types <= {int, float}:
        return "str"
    return "int" if all(label % 1 == 0 for label in labels) else "float"
