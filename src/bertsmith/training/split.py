"""Which rows train a model, and which rows score it.

Splits and folds are stratified, and keep near-duplicates together. A model is scored only on rows that trained
neither it nor the models that it learned from. The hashes of those rows are kept in the private cache, because a
model's folder is shared and a short row's hash can be guessed.
"""

import hashlib
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Real
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bertsmith.checkpoint.record import Record
from bertsmith.errors import InputError
from bertsmith.files.cache import find_entry, store_entry
from bertsmith.files.paths import hash_values
from bertsmith.labels import Dataset, Example
from bertsmith.notes import counted, note, option, warn
from bertsmith.options import RunOptions
from bertsmith.tasks.metrics import with_intervals

# For each row, the labels to stratify by.
Classes = Sequence[Sequence[Hashable]]
_NOT_A_LETTER = re.compile(r"[\W_]+")
_HTML_TAG = re.compile(r"</?[a-z]{1,6} ?/?>")
_FRACTION = re.compile(r"(?P<number>\d*[.,]?\d+)(?P<percent>%?)")
_MAX_HELD_OUT_ROWS = 2000
_ENOUGH_HELD_OUT_ROWS = 50
Hashes = NDArray[np.uint64]
MAX_REMEMBERED = 2**23  # 64 MB of hashes
TOO_FEW_ROWS = "It had too few distinct rows to hold any out."
ALL_SEEN = "No row could be held out, because the starting model or the teacher had already trained on them."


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


def has_markup(text: str) -> bool:
    """Whether HTML tags or full-width forms change the text's key. Splits of format 1 did not see past them."""
    return _letters(_without_markup(text)) != _letters(text)


def _without_markup(text: str) -> str:
    return _HTML_TAG.sub("", unicodedata.normalize("NFKC", text)) or text


def _letters(text: str) -> str:
    return _NOT_A_LETTER.sub("", text).casefold() or text.strip()


def default_fraction(rows: int) -> float:
    """A tenth of the rows, or up to a fifth of a small set."""
    for_a_small_set = min(0.2 * rows, _ENOUGH_HELD_OUT_ROWS)
    return min(max(0.1 * rows, for_a_small_set), _MAX_HELD_OUT_ROWS) / rows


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


def row_hashes(rows: Iterable[Sequence[str]]) -> Hashes:
    """A hash of each row's texts, which is equal for near-duplicates."""
    keys = (duplicate_key(texts).encode(errors="replace") for texts in rows)
    return np.frombuffer(b"".join(hashlib.blake2b(key, digest_size=8).digest() for key in keys), "<u8")


@dataclass(frozen=True)
class Seen:
    """The rows, queries or sentences that a model has trained on, as far as they are known."""

    keys: Hashes = field(default_factory=lambda: np.empty(0, np.uint64))
    is_complete: bool = True
    lineage: Mapping[str, str] = field(default_factory=dict)  # see `Record.lineage`
    lost_data: Collection[str] = ()  # the hashes of its data sets whose rows' hashes are no longer cached
    is_assumed: bool = False  # whether all rows of such a data set count as seen, though some were held out

    @staticmethod
    def by(record: Record | None) -> "Seen":
        """`record` is None for a third-party model."""
        if record is None:
            return Seen(is_complete=False)
        seen = Seen(is_complete=False, lineage=record.lineage)
        if entry := find_entry("rows", record.run_id):
            with np.load(entry / "rows.npz") as stored:
                seen = Seen(stored["keys"], bool(stored["is_complete"]), record.lineage)
        if seen.is_complete:
            return seen
        lost = [data for run_id, data in record.lineage.items() if not find_entry("rows", run_id)]
        return replace(seen, lost_data=lost)

    def remember_for(self, record: Record) -> None:
        def write(entry: Path) -> None:
            np.savez(entry / "rows.npz", keys=self.keys, is_complete=self.is_complete)

        with suppress(InputError):  # with no cache to write in, its rows will be reported as unknown
            store_entry("rows", record.run_id, write)

    @staticmethod
    def by_any(records: Iterable[Record | None], examples: Sequence[Example]) -> "Seen":
        """For scoring several models on these rows."""
        seen, *others = (Seen.by(record).with_known_dataset(examples) for record in records)
        for other in others:
            seen = replace(seen, is_complete=seen.is_complete and other.is_complete).plus(other.keys)
        return seen

    def plus(self, keys: Hashes) -> "Seen":
        both = np.union1d(self.keys, keys)
        is_complete = self.is_complete and len(both) <= MAX_REMEMBERED
        return replace(self, keys=both[:MAX_REMEMBERED], is_complete=is_complete)

    def with_known_dataset(self, examples: Sequence[Example]) -> "Seen":
        """Adds these rows if they are one of the model's data sets, which its record shows without the cache."""
        if not self.lost_data or hash_values(examples) not in self.lost_data:
            return self
        keys = row_hashes(texts[:1] if label is None else texts for texts, label in examples)
        return replace(self.plus(keys), is_assumed=True)

    def contains(self, examples: Sequence[Example]) -> NDArray[np.bool_]:
        """Whether each row has been seen."""
        if not len(self.keys):
            return np.zeros(len(examples), bool)
        is_seen = np.isin(row_hashes(texts for texts, _ in examples), self.keys)
        # A model that was trained for search knows a pair by its query.
        queries = row_hashes(texts[:1] for texts, _ in examples if len(texts) == 2)
        is_seen[[len(texts) == 2 for texts, _ in examples]] |= np.isin(queries, self.keys)
        return is_seen

    def counted(self, left_out: int) -> int | None:
        """The value of `seen_rows`: None where rows may have been seen without our knowing."""
        return left_out if left_out or self.is_complete else None


def unseen_rows(examples: Sequence[Example], seen: Seen, name: str, noun: str = "row") -> list[int]:
    """The indices of the rows that are new to a model. Warns of the others, and raises if none is new."""
    indices: list[int] = np.flatnonzero(~seen.contains(examples)).tolist()
    if not indices and seen.is_assumed:
        raise InputError(
            f"{name} was the training data of the model, or of a model that it learned from, and the cache no "
            f"longer knows whether any {noun} was held out. Give data that is new to the model."
        )
    if not indices:
        raise InputError(
            f"Every {noun} of {name} is in the training data of the model, or of a model that it learned from, "
            "so a score on it would overstate quality. Give data that is new to the model."
        )
    if left_out := len(examples) - len(indices):
        warn(
            f"Left {left_out:,} of the {counted(len(examples), noun)} of {name} out of the score: "
            "they are in the training data, apart from punctuation and case."
        )
    return indices


@dataclass(frozen=True)
class ScoredRows:
    """The rows that a model is scored on."""

    examples: Sequence[Example] = ()
    seen_rows: int | None = 0  # how many were left out because the model had seen them. None if that is unknown

    @staticmethod
    def unseen(examples: Sequence[Example], seen: Seen, name: str) -> "ScoredRows":
        new = [examples[index] for index in unseen_rows(examples, seen, name)]
        return ScoredRows(new, seen.counted(len(examples) - len(new)))

    @cached_property
    def hashes(self) -> Hashes:
        return row_hashes(texts for texts, _ in self.examples)

    @property
    def independent_rows(self) -> float:
        """Fewer than the rows, if some repeat (Kish, 1965)."""
        _, copies = np.unique(self.hashes, return_counts=True)
        return float(copies.sum() ** 2 / np.square(copies).sum())

    def describe(self, report: Mapping[str, Any]) -> dict[str, Any]:
        """Adds the numbers of rows to their report, and intervals that count a repeated row once."""
        rows = report.get("rows", len(self.examples))
        counts = {"rows": rows, "distinct_rows": len(np.unique(self.hashes)), "seen_rows": self.seen_rows}
        return with_intervals({**report, **counts}, self.independent_rows)


@dataclass
class Split:
    """The rows that a run trains on, and those that score it. In search, a row is a query."""

    train: Sequence[Example]
    seen: Seen  # by the starting model
    valid: ScoredRows = field(default_factory=ScoredRows)
    is_held_out: bool = False  # whether `valid` was taken out of the run's own data
    folds: Sequence[list[int]] = ()  # of cross-validation, in which every row trains
    why_unscored: str = ""  # for the verdict, if `valid` is empty

    @cached_property
    def train_hashes(self) -> Hashes:
        return row_hashes(texts for texts, _ in self.train)

    @staticmethod
    def given(train: Sequence[Example], valid: Dataset, seen: Seen) -> "Split":
        """For the user's own validation data. Those of its rows that train the model are left out."""
        split = Split(train, seen)
        trained_on = seen.with_known_dataset(valid.examples).plus(split.train_hashes)
        split.valid = ScoredRows.unseen(valid.examples, trained_on, valid.name)
        return split


def hold_out(
    examples: Sequence[Example], keys: Sequence[str], classes: Classes, seen: Seen, options: RunOptions
) -> Split:
    """Rows with one key stay together. A row that the starting model has seen is never held out."""
    fraction = held_out_fraction(options.valid)
    chosen = sorted(validation_rows(keys, classes, options.seed, fraction))
    if fraction and not chosen:
        raise InputError(
            f"{option('valid', fraction)} holds out none of the {counted(len(keys), 'row')}, as near-duplicates "
            "stay together and each label keeps a row for training. Give a larger fraction, or a file."
        )
    is_seen = seen.contains([examples[row] for row in chosen])
    seen_keys = {keys[row] for row, was_seen in zip(chosen, is_seen, strict=True) if was_seen}
    held_out = {row for row in chosen if keys[row] not in seen_keys}
    train = [example for row, example in enumerate(examples) if row not in held_out]
    valid = ScoredRows([examples[row] for row in sorted(held_out)], seen.counted(len(chosen) - len(held_out)))
    if held_out:
        note(
            f"Training on {counted(len(train), 'row')} and validating on {len(held_out):,}, held out with "
            f"near-duplicates kept together. Give {option('valid')} a file to train on them all."
        )
    return Split(train, seen, valid, is_held_out=True, why_unscored=ALL_SEEN if chosen else TOO_FEW_ROWS)
