"""Which rows have no label: those with a marker such as `NA`, and empty ones that nobody has reached yet."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import groupby

from bertsmith.data.cells import NO_VALUE, is_missing_marker, is_number, possible_values, split_labels
from bertsmith.data.columns import Column
from bertsmith.data.questions import ask, quoted
from bertsmith.data.table import Table
from bertsmith.labels import label_key
from bertsmith.notes import counted

_SENTINELS = ("-1", "99", "999", "-99", "-999")  # numbers that may stand for a missing one
_FEW = 20  # classes, or rows


def find_markers(table: Table, column: Column, known: Collection[str]) -> set[str]:
    """The cells that mean "no label". `known` are the labels that the model has, or that the user named."""
    suspects = [cell for cell in column.counts if is_missing_marker(cell) or label_key(cell[:20]) in _SENTINELS]
    others = Counter({cell: count for cell, count in column.counts.items() if cell not in suspects})
    if (
        known
        and suspects
        and ({*map(label_key, others)} <= {*map(label_key, known)} or all(map(is_number, others)))
    ):
        return {cell for cell in suspects if label_key(cell) not in map(label_key, known)}

    odd = [] if known else _unlike_the_classes(others)
    labels = [cell for cell in others if cell not in odd]
    verdicts = {cell: _is_missing(cell, labels) for cell in suspects} | dict.fromkeys(odd)
    missing = [cell for cell, verdict in verdicts.items() if verdict is not False]
    if doubtful := next((cell for cell in missing if verdicts[cell] is None), None):
        readings = [
            (f"{counted(column.counts[doubtful], 'row')} with no label", {"missing": missing}),
            (
                f"a label beside {quoted(*labels[:3])}",
                {"missing": [cell for cell in missing if verdicts[cell]] or ""},
            ),
        ]
        raise ask(column.where(table, doubtful), f"what does the label {doubtful[:60]!r} mean?", readings)
    return set(missing)


def _is_missing(cell: str, labels: list[str]) -> bool | None:
    """None if it may as well be a class."""
    key = label_key(cell)
    numbers = [max(possible_values(label).values()) for label in labels] if all(map(is_number, labels)) else []
    if key == "-1" and (numbers or not labels):
        is_on_the_scale = len(numbers) < 2 or min(numbers) < 0 or set(numbers) == {0, 1}
        return False if is_on_the_scale else None
    if key in _SENTINELS:
        return False if numbers and max(map(abs, numbers)) > 10 else None
    if (key == "-" and "+" in labels) or (cell in ("none", "NONE") and not numbers):
        return False
    return bool(numbers) or key.strip("()[]") in NO_VALUE or (key == "-" and len(labels) != 1) or None


def _unlike_the_classes(counts: Counter[str]) -> list[str]:
    """A word among numbers, or a cell that occurs once and has another form than any class, as a footer has."""
    if len(counts) > _FEW or counts.total() < _FEW or any(len(split_labels(cell)) != 1 for cell in counts):
        return []
    words = [cell for cell in counts if not is_number(cell)]
    if 2 * len(words) < len(counts) - 1:
        return words
    forms = {_form(cell) for cell in counts if counts[cell] > 1}
    once = [
        cell for cell in counts if counts[cell] == 1 and (" " not in cell or not {*cell.split()} <= counts.keys())
    ]
    return [cell for cell in once if _form(cell) not in forms] if 2 * len(once) <= len(counts) + 2 and forms else []


def _form(label: str) -> tuple[bool, bool, bool]:
    return is_number(label), label.isascii(), label.count(" ") > 1 or bool(re.search("[:：?？]", label))


def ask_if_unfinished(table: Table, are_empty: Sequence[bool], noun: str, always: bool) -> None:
    """Scattered rows with no `noun` are negatives. More together than chance allows may be unfinished."""
    runs = (list(rows) for is_empty, rows in groupby(range(len(are_empty)), are_empty.__getitem__) if is_empty)
    run = max(runs, key=len, default=[])
    if not run or len(run) == len(are_empty):
        return
    chance = (sum(are_empty) - len(run) + 1) / (len(are_empty) - len(run) + 2)
    is_at_an_end = run[0] == 0 or run[-1] == len(are_empty) - 1
    is_long = len(run) >= 3 if is_at_an_end else len(run) > max(10, len(are_empty) / 5)
    if always or (is_long and chance ** len(run) < 0.001):
        readings = [
            ("rows that nobody has labelled yet", {"missing": ""}),
            (f"finished rows, which teach that there is no {noun}", {"missing": "NA"}),
        ]
        problem = f"no {noun} is given in {counted(sum(are_empty), 'row')}, {len(run):,} of them from here on."
        raise ask(table.where(table.sample[run[0]]), f"{problem} Are they done?", readings)
