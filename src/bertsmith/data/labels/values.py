"""What a column of labels means: classes, sets of them, numbers, or the place of the right ending."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from string import ascii_uppercase
from typing import Any
from unicodedata import normalize

from bertsmith.data.tables.cells import as_text, structured
from bertsmith.data.tables.column_names import names_amounts, names_classes
from bertsmith.errors import InputError
from bertsmith.notes import counted, warn

_WHOLE = re.compile(r"\+?(-?\d+)(?:\.0*)?")
_DECIMAL = re.compile(r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?", re.IGNORECASE)
_DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_SEPARATORS = re.compile(r"[,;|，；、]|(?<=\w)#(?=\w)")
_UNIT = re.compile(r"^[$€£¥￥] ?| ?[%€元]$")
_FLAGS = {**dict.fromkeys(("1", "true", "yes", "是"), 1.0), **dict.fromkeys(("0", "false", "no", "否"), 0.0)}
_FEW_CLASSES = 20


def label_key(label: str) -> str:
    """Equal for spellings of one label: ` Good` and `good`, `1.0` and `1`."""
    label = " ".join(normalize("NFKC", label).split())
    return whole[1] if (whole := _WHOLE.fullmatch(label)) else label.casefold()


def in_order(labels: Iterable[str]) -> list[str]:
    return sorted(labels, key=lambda label: (float(label) if _DECIMAL.fullmatch(label) else math.inf, label))


def spellings(labels: Iterable[str], known: Sequence[str], source: str) -> dict[str, str]:
    """From each spelling to the one that stands for it: a known one, or else the commonest."""
    counts, chosen = Counter(labels), {label_key(label): label for label in known}
    exact = set(known)
    table = {
        label: label if label in exact else chosen.setdefault(label_key(label), label)
        for label, _ in counts.most_common()
    }
    if respelled := [label for label in table if table[label] != label]:
        warn(
            f"In {source}, {counted(sum(map(counts.__getitem__, respelled)), 'label')} had another spelling and "
            f"went by the usual one, such as {respelled[0]!r} for {table[respelled[0]]!r}."
        )
    return table


def listed_labels(cell: Any) -> list[str] | None:
    """None if the cell is no list."""
    value = structured(cell)
    if isinstance(value, dict) or (
        isinstance(value, list) and any(isinstance(item, list | dict) for item in value)
    ):
        raise InputError(
            f"{as_text(cell)[:40]} is no label. Give a name, a list of names, or entities as [start, end, label]."
        )
    return [name for item in value if (name := as_text(item).strip())] if isinstance(value, list) else None


def split_labels(cell: str) -> list[str]:
    """`a, b`, or a list."""
    value = structured(cell)
    parts = map(as_text, value) if isinstance(value, list) else _SEPARATORS.split(cell.strip().strip("[]"))
    return [part.strip() for part in parts if part.strip()]


def is_flag(cell: str) -> bool:
    return label_key(cell) in _FLAGS


def is_set(cell: str) -> bool:
    if cell.strip() and not is_flag(cell):
        raise InputError(f"{cell[:40]!r} is neither 0 nor 1.")
    return bool(_FLAGS.get(label_key(cell)))


def are_marks(cells: Iterable[str]) -> bool:
    """Whether each is a list with a 0 or a 1 for every label."""
    lists = [split_labels(cell) for cell in set(cells)]
    repeats = any(len(set(marks)) < len(marks) for marks in lists)
    return repeats and len(set(map(len, lists))) == 1 and all(is_flag(mark) for marks in lists for mark in marks)


def _bare(number: str) -> str:
    return _UNIT.sub("", normalize("NFKC", number))


def is_score(cell: str) -> bool:
    return is_flag(cell) or is_decimal(_bare(cell))


def is_decimal(cell: str) -> bool:
    return bool(_DECIMAL.fullmatch(cell) or _DECIMAL_COMMA.fullmatch(cell))


def has_fraction(cell: str) -> bool:
    return is_decimal(cell) and not _WHOLE.fullmatch(cell)


def parse_number(cell: str, commas_are_decimal: bool) -> float:
    if is_flag(cell):
        return _FLAGS[label_key(cell)]
    cell = _bare(cell)
    if _THOUSANDS.fullmatch(cell) and not commas_are_decimal:
        raise InputError(f"the comma in {cell} may mark thousands or decimals. Write the numbers without commas.")
    if not is_decimal(cell) or not abs(number := float(cell.replace(",", "."))) < 1e30:
        raise InputError(f"the label {cell[:40]!r} is not a number. Correct it, or empty the cell to skip the row.")
    return number


def commas_are_decimal(cells: Iterable[str]) -> bool:
    return any(_DECIMAL_COMMA.fullmatch(cell) and not _THOUSANDS.fullmatch(cell) for cell in cells)


def infer_task(cells: Sequence[str], header: str) -> str:
    """`classify`, `multilabel` or `regress`, from the cells that are not empty."""
    distinct = set(cells)
    numbers = [number for cell in distinct if _DECIMAL.fullmatch(number := _bare(cell))]
    # A stray `n/a` among measurements is a mistake to point out, and no reason to make each number a class.
    enough = (0.5 if sum(map(has_fraction, numbers)) > 1 else 0.8) * len(distinct)
    if len(numbers) >= enough and not any(map(_DECIMAL_COMMA.fullmatch, distinct)):
        values = set(map(float, numbers))
        numbered = min(values) in (0, 1) and max(values) < 1.2 * len(values) and not names_amounts(header)
        few = not any(map(has_fraction, numbers)) and (len(values) <= _FEW_CLASSES or numbered)
        return "classify" if few or names_classes(header) else "regress"
    sets = {frozenset(map(label_key, split_labels(cell))) for cell in distinct}
    company = Counter(label for labels in sets for label in labels)
    listed = any(cell.startswith("[") or _DECIMAL_COMMA.fullmatch(cell) for cell in distinct)

    def is_several(labels: frozenset[str]) -> bool:
        # In "Yes, fully" and "Yes, partly" the comma is part of a name: the parts do not stand alone or mix freely.
        mixing = sum(company[label] > 1 for label in labels) > 1
        return len(labels) > 1 and (listed or mixing or any(frozenset([label]) in sets for label in labels))

    return "multilabel" if any(map(is_several, sets)) or (listed and len(company) == 1 < len(sets)) else "classify"


def first_choice(cells: Iterable[str], endings: int, usual: int) -> int:
    """Whether the endings are numbered from 0 or from 1."""
    keys = set(map(label_key, cells))
    return 0 if "0" in keys else 1 if str(endings) in keys else usual


def parse_choice(cell: str, endings: Sequence[str], first: int | None) -> int:
    """The right ending itself, or with a `first` number also a number or a letter."""
    places = {label_key(ending): index for index, ending in enumerate(endings)}
    if first is not None:
        places |= {letter.lower(): index for index, letter in enumerate(ascii_uppercase[: len(endings)])}
        places |= {str(index + first): index for index in range(len(endings))}
    if label_key(cell) not in places or not endings[places[label_key(cell)]].strip():
        raise InputError(
            f"the label {cell[:40]!r} names none of the {len(endings)} endings. "
            f"Give a number from {first}, a letter from A, or the ending itself."
        )
    return places[label_key(cell)]
