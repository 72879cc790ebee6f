"""Which task a table is for: by the shape of its columns, or else by what its column of labels holds.

Where two readings fit, one is taken and a warning names the option that gives the other.
"""

import re
from collections import Counter

from bertsmith.data.labels import numbers
from bertsmith.data.labels.values import are_multi_hot, no_label_mark, split_labels
from bertsmith.data.tables import cells as headers
from bertsmith.data.tables.columns import Column, Columns
from bertsmith.errors import InputError
from bertsmith.labels import label_key
from bertsmith.notes import counted, warn

_FEW_CLASSES = 20
_ODD_SHARE = 0.05  # cells that are this rare are named, if they alone decide the task
_STRAY_CELLS = 5  # and this few of them are more likely a slip than a task
_MISSING = ("nan", "n/a", "#n/a", "null", "?", "<na>")
_ID_LIST = re.compile(r"(?:0|[1-9]\d*)(?:,(?:0|[1-9]\d*))*")


def task_by_shape(columns: Columns, label: Column | None) -> str | None:
    """None if the labels must tell."""
    answers = columns.named(headers.ANSWER_HEADERS)
    if columns.named(headers.QUESTION_HEADERS) and answers and label in (None, *answers):
        return "classify" if answers[0].holds_flags else "qa"
    endings = columns.endings
    # Two columns `a` and `b` may as well be a pair.
    follow_a_prompt = endings and len(endings[0].key) > 1 and columns.named(headers.PROMPT_HEADERS)
    if len(endings) > 2 or follow_a_prompt or columns.named(headers.CHOICES_HEADERS):
        return "choice"
    candidates = (label,) if label else columns.named(headers.TAGS_HEADERS) or columns.all
    return "tag" if any(map(columns.holds_entities, candidates)) else None


def task_by_labels(columns: Columns, label: Column, are_named: bool) -> str:
    """`classify`, `multilabel` or `regress`. `are_named` is whether --labels names the numbers."""
    mark = no_label_mark(label.counts)
    counts = Counter({cell: count for cell, count in label.counts.items() if label_key(cell) != mark})
    if are_named:
        return "multilabel" if any(len(split_labels(cell)) > 1 for cell in counts) else "classify"
    if any("," in cell for cell in counts) and _are_lists_of_ids(list(counts)):
        return _lists_or_decimals(columns, label, counts)
    numeric = list(filter(numbers.is_number, counts))
    # A stray `n/a` among measurements is a mistake to point out, and no reason to make each number a class.
    enough = 0.5 if sum(map(numbers.has_fraction, numeric)) > 1 else 0.8
    if not numeric or len(numeric) < enough * len(counts):
        task = _classes_or_sets(columns, label, counts)
        if task == "classify" and numeric:
            _name_odd_cells(columns, label, [cell for cell in counts if not numbers.is_number(cell)], "no number")
        elif task == "classify":
            _name_odd_cells(
                columns, label, [cell for cell in counts if cell.lower() in _MISSING], "a missing value"
            )
        return task

    fractions = list(filter(numbers.has_fraction, numeric))
    whole = {value for value in map(numbers.whole_number, numeric) if value is not None}
    if headers.names_classes(label.key):
        return "classify"
    if not fractions:
        return _classes_or_amounts(label, whole)
    if len(whole) <= _FEW_CLASSES:
        _name_odd_cells(columns, label, fractions, "no whole number", "regress")
    return "regress"


def _classes_or_amounts(label: Column, values: set[int]) -> str:
    if len(values) <= _FEW_CLASSES:
        return "classify"
    if headers.names_amounts(label.key):
        return "regress"
    leaves_gaps = max(values) - min(values) >= 1.2 * len(values)
    if min(values) in (0, 1) and not leaves_gaps:
        return "classify"
    if len(label.cells) < 2 * len(values):
        return "regress"
    found = f"The {len(values):,} whole numbers in column {label.title}, from {min(values)} to {max(values)},"
    if leaves_gaps and headers.may_name_classes(label.key):
        warn(f"{found} are read as classes. If they are amounts, pass --task regress.")
        return "classify"
    warn(f"{found} are read as amounts. If they are classes, pass --task classify.")
    return "regress"


def _are_lists_of_ids(cells: list[str]) -> bool:
    """Whether cells such as `4,27` can be sets of labels. `4,05`, `4,4`, `17,0%` and `1,200` alone cannot."""
    if are_multi_hot(cells):
        return True
    if not all(map(_ID_LIST.fullmatch, cells)):
        return False
    lists = [cell.split(",") for cell in cells]
    later = {number for ids in lists for number in ids[1:]}
    are_thousands = all(len(number) == 3 for number in later) and later.isdisjoint(cells)
    repeats = sum(len(set(ids)) < len(ids) for ids in lists)
    return not are_thousands and repeats <= _ODD_SHARE * len(lists)


def _lists_or_decimals(columns: Columns, label: Column, counts: Counter[str]) -> str:
    may_be_decimals = all(map(numbers.is_plain_number, counts))
    # Where a comma marks decimals, a spreadsheet saves CSV with semicolons.
    if may_be_decimals and columns.separator == ";" and label.key != "labels":
        warn("Beside semicolons, a comma is read as decimal. For several labels, pass --task multilabel.")
        return "regress"
    _name_odd_cells(columns, label, [cell for cell in counts if "," in cell], "a comma", "multilabel")
    if may_be_decimals:
        warn("Numbers with a comma between them are read as several labels. For decimals, pass --task regress.")
    return "multilabel"


def _classes_or_sets(columns: Columns, label: Column, counts: Counter[str]) -> str:
    parts = {cell: list(map(label_key, split_labels(cell))) for cell in counts}
    several = [cell for cell in counts if len(set(parts[cell])) > 1]
    if any(cell.startswith(("[", "{")) for cell in counts):
        sets = set(map(frozenset, parts.values()))
        is_one_or_none = len(sets) == 2 and frozenset() in sets
        return "multilabel" if several or is_one_or_none else "classify"
    if not several:
        return "classify"

    # Labels in their own right stand anywhere in a list. The parts of a name, or of a path, keep their places.
    first = {names[0] for names in parts.values() if names}
    later = {name for cell in several for name in parts[cell][1:]}
    if first.isdisjoint(later):
        uses = Counter(name for names in parts.values() for name in set(names))
        stand_alone = any(
            names[0] in {parts[cell][0] for cell in several} for names in parts.values() if len(names) == 1
        )
        mix = any(sum(uses[name] > 1 for name in parts[cell]) > 1 for cell in several)
        if not (stand_alone or mix):
            return "classify"  # as in "Yes, fully" and "Yes, partly"
        are_paths = sum(counts[cell] for cell in several if "#" in cell) > 1
        are_phrases = any(" " in name for name in later) and all("," in cell for cell in several)
        if are_paths or are_phrases:
            warn(f"{several[0][:60]!r} is read as the name of one class. For several, pass --task multilabel.")
            return "classify"
        warn(f"{several[0][:60]!r} is read as several labels. If it is one name, pass --task classify.")
    _name_odd_cells(columns, label, several, "several labels", "multilabel")
    return "multilabel"


def _name_odd_cells(columns: Columns, label: Column, odd: list[str], what: str, task: str | None = None) -> None:
    """Names cells that are unlike nearly all others. If a few would make the table one for `task`, it stops."""
    count = sum(label.counts[cell] for cell in odd)
    if not 0 < count <= _ODD_SHARE * len(label.cells):
        return
    shown = ", ".join(repr(cell[:40]) for cell in odd[:5])
    found = (
        f"{columns.where(label, odd[0])}: column {label.title} has {what} in just {count:,} of its "
        f"{counted(len(label.cells), 'cell')} ({shown})"
    )
    if task is None:
        warn(f"{found}. They are read as classes too. To skip such a row, empty its cell.")
    elif count <= _STRAY_CELLS:
        raise InputError(f"{found}, which would change the task. Correct them, or pass --task {task}.")
    else:
        warn(f"{found}, which make the task {task}. If they are slips, correct them.")
