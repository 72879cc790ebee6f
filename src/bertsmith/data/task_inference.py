"""Inferring a table's task from its columns, or else from its labels.

Where two tasks fit, one is taken, and a warning names the option that gives the other.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from statistics import median

from bertsmith.data import headers
from bertsmith.data.cells import as_integer, as_text, is_boolean, is_fractional, is_number, split_labels
from bertsmith.data.columns import Column, Columns
from bertsmith.data.table import Grid
from bertsmith.errors import InputError
from bertsmith.labels import label_key
from bertsmith.notes import counted, option, warn

_FEW_CLASSES = 20
_RARE = 0.05  # cells that are this rare are reported, if they alone decide the task
_FEW_TYPOS = 5  # and this few of them are more likely typos than a task
_MISSING = ("nan", "n/a", "#n/a", "null", "?", "<na>")
_ID_LIST = re.compile(r"(?:0|[1-9]\d*)(?:,(?:0|[1-9]\d*))*")
_PLAIN_NUMBER = re.compile(r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?|[-+]?\d+,\d+", re.IGNORECASE)

# These are matched against a header's words, so that `language` is no `age`. Chinese has no spaces to go by.
_CLASS_WORD = re.compile(r"class(?:es|ification)?|categor(?:y|ies)|code|.*类.*")
_AMOUNT_WORD = re.compile(r"(?:score|price|value|amount|count|age|year)s?|similarity|.*(?:分数|价|量).*")
_NEUTRAL_WORD = re.compile(r"labels?|target|intent|topic|type|id|y|标签")


def task_by_columns(columns: Columns, label: Column | None) -> str | None:
    """None if only the labels can tell."""
    answers = columns.named(headers.ANSWER_HEADERS)
    if columns.named(headers.QUESTION_HEADERS) and answers and label in (None, *answers):
        return "classify" if answers[0].holds_booleans else "qa"
    choices = columns.choices
    # Two columns `a` and `b` may as well be a pair.
    follow_a_prompt = choices and len(choices[0].key) > 1 and columns.named(headers.PROMPT_HEADERS)
    if len(choices) > 2 or follow_a_prompt or columns.named(headers.CHOICES_HEADERS):
        return "choice"
    candidates = (label,) if label else columns.named(headers.TAGS_HEADERS) or columns.all
    return "tag" if any(map(columns.holds_entities, candidates)) else None


def task_by_labels(columns: Columns, label: Column, are_named: bool) -> str:
    """`classify`, `multilabel` or `regress`. `are_named` is whether the `labels` option names the numbers."""
    marker = missing_label_marker(label.counts)
    cells = [cell for cell in label.counts if label_key(cell) != marker]
    if are_named:
        return "multilabel" if any(len(split_labels(cell)) > 1 for cell in cells) else "classify"
    if any("," in cell for cell in cells) and _are_lists_of_ids(cells):
        return _lists_or_decimals(columns, label, cells)
    numbers = list(filter(is_number, cells))
    fractions = list(filter(is_fractional, numbers))
    # A stray `n/a` among measurements is a mistake to point out, and no reason to make each number a class.
    if not numbers or len(numbers) < (0.5 if len(fractions) > 1 else 0.8) * len(cells):
        task = _classes_or_sets(columns, label, cells)
        if task == "classify" and numbers:
            _report_rare(columns, label, [cell for cell in cells if not is_number(cell)], "no number")
        elif task == "classify":
            _report_rare(columns, label, [cell for cell in cells if cell.lower() in _MISSING], "a missing value")
        return task

    if _header_has(label, _CLASS_WORD) and not _header_has(label, _AMOUNT_WORD):
        return "classify"
    integers = {value for value in map(as_integer, numbers) if value is not None}
    if not fractions:
        return _classes_or_amounts(label, integers)
    if len(integers) <= _FEW_CLASSES:
        _report_rare(columns, label, fractions, "no whole number", "regress")
    return "regress"


def missing_label_marker(cells: Mapping[str, int], known: Collection[str] = ()) -> str | None:
    """`-` or `-1`, if among these counted cells it means "no label" and is not a class. SNLI has both."""
    counts: Counter[str] = Counter()
    for cell, count in cells.items():
        counts[label_key(cell)] += count
    known_keys = set(map(label_key, known))
    for marker in ("-", "-1"):
        others = counts.keys() - {marker}
        if marker not in counts or marker in known_keys:
            continue
        if known_keys and others <= known_keys:
            return marker
        if marker == "-":
            fits = len(others) > 1 and "+" not in others
        else:
            fits = len(others) > 2 and others == set(map(str, range(len(others))))
        if fits and 3 * counts[marker] <= median(counts[other] for other in others):
            return marker
    return None


def are_multi_hot(cells: Iterable[str]) -> bool:
    """Whether each cell is a list with a 0 or a 1 for every label."""
    lists = [split_labels(cell) for cell in set(cells)]
    repeats = any(len(set(items)) < len(items) for items in lists)
    equally_long = len(set(map(len, lists))) == 1
    return repeats and equally_long and all(is_boolean(item) for items in lists for item in items)


def _header_has(label: Column, word: re.Pattern[str]) -> bool:
    return any(map(word.fullmatch, re.findall(r"[^\W_\d]+", label.key[:100])))


def _classes_or_amounts(label: Column, values: set[int]) -> str:
    if len(values) <= _FEW_CLASSES:
        return "classify"
    if _header_has(label, _AMOUNT_WORD):
        return "regress"
    has_gaps = max(values) - min(values) >= 1.2 * len(values)
    if min(values) in (0, 1) and not has_gaps:
        return "classify"
    if len(label.cells) < 2 * len(values):
        return "regress"
    found = f"The {len(values):,} whole numbers in column {label.title}, from {min(values)} to {max(values)},"
    if has_gaps and _header_has(label, _NEUTRAL_WORD):
        warn(f"{found} are read as classes. If they are amounts, pass {option('task', 'regress')}.")
        return "classify"
    warn(f"{found} are read as amounts. If they are classes, pass {option('task', 'classify')}.")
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
    return not are_thousands and repeats <= _RARE * len(lists)


def _lists_or_decimals(columns: Columns, label: Column, cells: list[str]) -> str:
    may_be_decimals = all(map(_PLAIN_NUMBER.fullmatch, cells))
    # Where a comma marks decimals, a spreadsheet saves CSV with semicolons.
    has_semicolons = isinstance(columns.table, Grid) and columns.table.separator == ";"
    if may_be_decimals and has_semicolons and label.key != "labels":
        warn(f"Beside semicolons, commas are read as decimal. For label sets, pass {option('task', 'multilabel')}.")
        return "regress"
    _report_rare(columns, label, [cell for cell in cells if "," in cell], "a comma", "multilabel")
    if may_be_decimals:
        warn(f"Numbers with commas are read as several labels. For decimals, pass {option('task', 'regress')}.")
    return "multilabel"


def _classes_or_sets(columns: Columns, label: Column, cells: list[str]) -> str:
    parts = {cell: list(map(label_key, split_labels(cell))) for cell in cells}
    several = [cell for cell in cells if len(set(parts[cell])) > 1]
    if any(cell.startswith(("[", "{")) for cell in cells):
        sets = set(map(frozenset, parts.values()))
        is_one_or_none = len(sets) == 2 and frozenset() in sets
        return "multilabel" if several or is_one_or_none else "classify"
    if not several:
        return "classify"

    # Separate labels occur anywhere in a list. The parts of one name, or of a path, keep their positions.
    first = {names[0] for names in parts.values() if names}
    later = {name for cell in several for name in parts[cell][1:]}
    if first.isdisjoint(later):
        uses = Counter(name for names in parts.values() for name in set(names))
        alone = {names[0] for names in parts.values() if len(names) == 1}
        occur_alone = any(parts[cell][0] in alone for cell in several)
        recombine = any(sum(uses[name] > 1 for name in parts[cell]) > 1 for cell in several)
        if not (occur_alone or recombine):
            return "classify"  # as in "Yes, fully" and "Yes, partly"
        are_paths = sum(label.counts[cell] for cell in several if "#" in cell) > 1
        are_phrases = any(" " in name for name in later) and all("," in cell for cell in several)
        if are_paths or are_phrases:
            warn(f"{several[0][:60]!r} is read as one class. For several, pass {option('task', 'multilabel')}.")
            return "classify"
        warn(f"{several[0][:60]!r} is read as several labels. If it is one, pass {option('task', 'classify')}.")
    _report_rare(columns, label, several, "several labels", "multilabel")
    return "multilabel"


def _report_rare(columns: Columns, label: Column, cells: list[str], what: str, task: str | None = None) -> None:
    """Warns of cells that are unlike nearly all others. Raises if just a few would change the task to `task`."""
    count = sum(label.counts[cell] for cell in cells)
    if not 0 < count <= _RARE * len(label.cells):
        return
    first = next(row for row in label.rows if as_text(label.cell(row)).strip() == cells[0])
    found = (
        f"{columns.table.where(first)}: column {label.title} has {what} in just {count:,} of its "
        f"{counted(len(label.cells), 'cell')} ({', '.join(repr(cell[:40]) for cell in cells[:5])})"
    )
    if task is None:
        warn(f"{found}. They are read as classes too. To skip such a row, empty its cell.")
    elif count <= _FEW_TYPOS:
        raise InputError(f"{found}, which would change the task. Correct them, or pass {option('task', task)}.")
    else:
        warn(f"{found}, which make the task {task}. If they are typos, correct them.")
