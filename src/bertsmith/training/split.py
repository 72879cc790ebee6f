"""Splitting rows into training and validation, or into folds: stratified, with near-duplicates kept together."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from numbers import Real
from random import Random
from typing import Any

from bertsmith.errors import InputError
from bertsmith.notes import option

# For each row, the labels to stratify by.
Classes = Sequence[Sequence[Hashable]]
_NOT_A_LETTER = re.compile(r"[\W_]+")
_HTML_TAG = re.compile(r"</?[a-z]{1,6} ?/?>")
_FRACTION = re.compile(r"(?P<number>\d*[.,]?\d+)(?P<percent>%?)")
_MAX_ROWS = 2000
_ENOUGH_ROWS = 50


def held_out_fraction(valid: object) -> float | None:
    """The fraction that `valid` asks for, as in `0.2` or `20%`. None if it gives files or rows instead."""
    if isinstance(valid, list | tuple) and len(valid) == 1:
        valid = valid[0]  # the command line gives a list of paths
    if isinstance(valid, Real):
        fraction = float(valid)
    elif isinstance(valid, str | os.PathLike) and not os.path.exists(valid):
        found = _FRACTION.fullmatch(os.fspath(valid))
        if not found:
            return None
        fraction = float(found["number"].replace(",", ".")) / (100 if found["percent"] else 1)
    else:
        return None
    if not 0 < fraction < 1:
        raise InputError(f"A fraction for {option('valid')} lies between 0 and 1, such as 0.2 or 20%, not {valid}.")
    return fraction


def validation_data(valid: Any) -> Any:
    """The files or rows that `valid` gives. None if it is a fraction."""
    return None if held_out_fraction(valid) else valid


def duplicate_key(texts: Sequence[str]) -> str:
    """Equal for rows that differ only in punctuation, spacing, case, HTML tags, full-width forms or order."""
    return "\n".join(sorted([_letters(_without_markup(text)) for text in texts]))


twin_key = duplicate_key  # OLD


def has_markup(text: str) -> bool:
    """Whether HTML tags or full-width forms change the text's key. Splits of format 1 did not see past them."""
    return _letters(_without_markup(text)) != _letters(text)


def _without_markup(text: str) -> str:
    return _HTML_TAG.sub("", unicodedata.normalize("NFKC", text)) or text


def _letters(text: str) -> str:
    return _NOT_A_LETTER.sub("", text).casefold() or text.strip()


def default_fraction(rows: int) -> float:
    """A tenth of the rows, or up to a fifth of a small set."""
    for_a_small_set = min(0.2 * rows, _ENOUGH_ROWS)
    return min(max(0.1 * rows, for_a_small_set), _MAX_ROWS) / rows


def validation_rows(keys: Sequence[str], classes: Classes, seed: int, fraction: float | None = None) -> set[int]:
    """A stratified sample. Rows with one key stay together, and every class keeps a row for training."""
    fraction = fraction or default_fraction(len(keys))
    training_counts = Counter(name for names in classes for name in names)
    random = Random(seed)
    chosen: set[int] = set()
    wanted = 0.0  # rows still to choose, carried from one stratum to the next
    for stratum in _strata(keys, classes, training_counts):
        random.shuffle(stratum)
        wanted += fraction * sum(map(len, stratum))
        for rows in stratum:
            if wanted < 0.5:
                break
            taken = Counter(name for row in rows for name in classes[row])
            max_size = 2 * wanted if chosen else max(2 * wanted, len(keys) / 3)
            keeps_every_class = all(training_counts[name] > number for name, number in taken.items())
            if len(rows) <= max_size and keeps_every_class:
                chosen.update(rows)
                training_counts.subtract(taken)
                wanted -= len(rows)
    return chosen


def fold_rows(
    keys: Sequence[str], classes: Classes, folds: int, seed: int, keeps_classes: bool = True
) -> list[list[int]]:
    """Stratified folds, of which none is empty. Rows with one key stay together.

    With `keeps_classes`, rows are in no fold if they are the last of a class outside it.
    """
    counts = Counter(name for names in classes for name in names)
    random = Random(seed)
    chosen: list[list[int]] = [[] for _ in range(folds)]
    outside = [counts.copy() for _ in range(folds)]
    turn = 0
    for stratum in _strata(keys, classes, counts):
        random.shuffle(stratum)
        for rows in stratum:
            fold = turn % folds
            taken = Counter(name for row in rows for name in classes[row])
            takes_the_last = any(outside[fold][name] <= number for name, number in taken.items())
            if len(chosen[fold]) + len(rows) == len(keys) or (keeps_classes and takes_the_last):
                continue
            chosen[fold] += rows
            outside[fold].subtract(taken)
            turn += 1
    return [sorted(rows) for rows in chosen if rows]


def _strata(keys: Sequence[str], classes: Classes, counts: Counter[Hashable]) -> list[list[list[int]]]:
    """The groups of rows with one key, by their rarest class. The smallest stratum is first."""
    groups = defaultdict(list)
    for row, key in enumerate(keys):
        groups[key].append(row)
    strata = defaultdict(list)
    for rows in groups.values():
        names = (name for row in rows for name in classes[row])
        rarest = min(names, key=counts.__getitem__, default=None)
        strata[rarest].append(rows)
    return sorted(strata.values(), key=len)
