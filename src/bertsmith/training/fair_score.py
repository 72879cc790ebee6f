"""What makes a score fair: it is on rows that trained neither the model nor the models that it learned from.

Hashes of those rows are kept in the private cache, because a model's folder is shared and a short row's hash can be
guessed.
"""

import hashlib
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bertsmith.checkpoint.record import Record
from bertsmith.errors import InputError
from bertsmith.files.cache import keep, kept
from bertsmith.files.paths import hash_values
from bertsmith.labels import Example
from bertsmith.notes import counted, warn
from bertsmith.pretraining.corpus import CorpusPart, Hashes, all_sentence_keys
from bertsmith.search.judgements import Judgements
from bertsmith.tasks import lexical
from bertsmith.tasks.metrics import with_intervals
from bertsmith.tasks.task import Task
from bertsmith.training.split import twin_key

NO_SCORE: dict[str, Any] = {"rows": 0, "metrics": {}}
_TAG = re.compile(r"</?[a-z]{1,6} ?/?>")
_MOST_REMEMBERED = 2**23  # 64 MB of hashes


def row_keys(rows: Iterable[Sequence[str]]) -> Hashes:
    """A hash of each row's texts, which is equal for near-duplicates."""
    digests = (
        hashlib.blake2b(twin_key(list(map(_plain, texts))).encode(errors="replace"), digest_size=8)
        for texts in rows
    )
    return np.frombuffer(b"".join(digest.digest() for digest in digests), "<u8")


def _plain(text: str) -> str:
    """Without HTML's tags and full-width forms, which another export of the same rows may add."""
    return _TAG.sub("", unicodedata.normalize("NFKC", text)) or text


def keys_of(examples: Iterable[Example]) -> Hashes:
    return row_keys(example.texts for example in examples)


def queries_of(judgements: Judgements) -> list[Example]:
    """In search, what must be new to a model is the query."""
    return [Example((query.text,), None) for query in judgements.queries]


@dataclass(frozen=True)
class Seen:
    """The rows, queries or sentences that a model has trained on, as far as they are known."""

    keys: Hashes = field(default_factory=lambda: np.empty(0, np.uint64))
    is_complete: bool = True
    lineage: Mapping[str, str] = field(default_factory=dict)  # see `Record.lineage`
    lost_data: Collection[str] = ()  # the hashes of its data sets whose single rows' hashes are lost

    @staticmethod
    def by(record: Record | None) -> "Seen":
        """`record` is None for a third-party model."""
        if record is None:
            return Seen(is_complete=False)
        seen = Seen(is_complete=False, lineage=record.lineage)
        if entry := kept("rows", record.run_id):
            with np.load(entry / "rows.npz") as stored:
                seen = Seen(stored["keys"], bool(stored["is_complete"]), record.lineage)
        if seen.is_complete:
            return seen
        lost = [data for run_id, data in record.lineage.items() if not kept("rows", run_id)]
        return replace(seen, lost_data=lost)

    def remember_for(self, record: Record) -> None:
        def write(entry: Path) -> None:
            np.savez(entry / "rows.npz", keys=self.keys, is_complete=self.is_complete)

        with suppress(InputError):  # with no cache to write in, its rows will be reported as unknown
            keep("rows", record.run_id, write)

    def plus(self, keys: Hashes) -> "Seen":
        both = np.union1d(self.keys, keys)
        is_complete = self.is_complete and len(both) <= _MOST_REMEMBERED
        return replace(self, keys=both[:_MOST_REMEMBERED], is_complete=is_complete)

    def plus_text(self, part: CorpusPart) -> "Seen":
        keys = all_sentence_keys(part.corpus, _MOST_REMEMBERED + 1)
        return self.plus(keys[part.has(np.arange(len(keys)))])

    def recognising(self, examples: Sequence[Example]) -> "Seen":
        """Without the cache, a model's record still shows that these are the very rows that it was given."""
        if not self.lost_data or hash_values(examples) not in self.lost_data:
            return self
        return self.plus(row_keys(texts[:1] if label is None else texts for texts, label in examples))

    def among(self, examples: Sequence[Example]) -> NDArray[np.bool_]:
        if not len(self.keys):
            return np.zeros(len(examples), bool)
        # A model that was trained for search knows a pair by its query.
        queries = row_keys(example.texts[:1] for example in examples if len(example.texts) == 2)
        is_seen = np.isin(keys_of(examples), self.keys)
        is_seen[[len(example.texts) == 2 for example in examples]] |= np.isin(queries, self.keys)
        return is_seen

    def counted(self, left_out: int) -> int | None:
        """The value of `seen_rows`."""
        return left_out if left_out or self.is_complete else None


@dataclass(frozen=True)
class FairRows:
    """The rows that a model is scored on."""

    examples: Sequence[Example] = ()
    seen_rows: int | None = 0  # how many were left out because it had seen them. None if that is unknown
    judgements: Judgements | None = None  # of a ranking, whose queries the examples are

    @staticmethod
    def of(examples: Sequence[Example], seen: Seen, name: str) -> "FairRows":
        numbers = _unseen(examples, seen, name, "row")
        return FairRows([examples[number] for number in numbers], seen.counted(len(examples) - len(numbers)))

    @staticmethod
    def of_ranking(judgements: Judgements, seen: Seen) -> "FairRows":
        fair = judgements.of_queries(_unseen(queries_of(judgements), seen, judgements.name, "query"))
        return FairRows(queries_of(fair), seen.counted(len(judgements.queries) - len(fair.queries)), fair)

    def describe(self, report: dict[str, Any]) -> dict[str, Any]:
        """The report of these rows, with what they are and with intervals that count a repeated row once."""
        _, copies = np.unique(keys_of(self.examples), return_counts=True)
        rows = sum(query.rows for query in self.judgements.queries) if self.judgements else len(self.examples)
        # Kish's (1965) effective sample size.
        independent_rows = float(copies.sum() ** 2 / np.square(copies).sum())
        facts = {"rows": rows, "distinct_rows": len(copies), "seen_rows": self.seen_rows}
        return with_intervals(report | facts, independent_rows)


def kept_baseline(task: Task, record: Record | None) -> lexical.Lexical | None:
    """The lexical baseline that was fitted on a model's training rows."""
    entry = kept("lexical", record.run_id) if record else None
    return lexical.load(task, entry) if entry else None


def _unseen(examples: Sequence[Example], seen: Seen, name: str, noun: str) -> list[int]:
    numbers: list[int] = np.flatnonzero(~seen.among(examples)).tolist()
    if not numbers:
        raise _all_seen(name, noun)
    if left_out := len(examples) - len(numbers):
        warn(
            f"Left {left_out:,} of the {counted(len(examples), noun)} of {name} out of the score: "
            "they are in the training data, apart from punctuation and case."
        )
    return numbers


def fair_text(whole: CorpusPart, seen: Seen, name: str) -> tuple[CorpusPart, int | None]:
    """The sentences that are new to a model, and how many others there were."""
    part = whole.without_keys(seen.keys)
    if not part.sentences:
        raise _all_seen(name, "sentence")
    if left_out := whole.sentences - part.sentences:
        warn(
            f"Left {left_out:,} of the {counted(whole.sentences, 'sentence')} of {name} out of the score: "
            "they are in the training text."
        )
    return part, seen.counted(left_out)


def _all_seen(name: str, noun: str) -> InputError:
    return InputError(
        f"Every {noun} of {name} is in the training data of the model, or of a model that it learned from, "
        "so a score on it would overstate quality. Give data that is new to it."
    )
