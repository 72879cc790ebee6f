"""The texts that a student learns on, and the rows that it is scored on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from bertsmith.corpus.split import held_out_share, twin_key
from bertsmith.data.files import data_files
from bertsmith.data.formats.prose import Prose
from bertsmith.data.frames import files_or_rows, is_frame
from bertsmith.data.inputs import read_frame_inputs, read_inputs, sides_of
from bertsmith.data.labelled import Dataset, Rows
from bertsmith.data.labels.examples import Example
from bertsmith.data.options import ReadOptions
from bertsmith.data.preview import show_examples
from bertsmith.data.skipped import note_skipped
from bertsmith.data.sources import Paths, Texts, listed
from bertsmith.errors import InputError
from bertsmith.notes import caveat, keeping_notes, note, warn
from bertsmith.runs.labelled_data import (
    check_labels,
    held_out_rows,
    label_counts,
    numbered_like,
    read_like,
    say_overlap,
    split,
    unknown_labels,
)
from bertsmith.store.head import HeadSettings
from bertsmith.task_table import LabelKind, gives_embeddings, label_kind
from bertsmith.tasks.table import task_class

_AGREEMENT = "The data has no labels, so these metrics count agreement with the teacher, and not right answers."
_MAYBE_LEARNED = (
    "The teacher may have been trained on the validation rows, and then these metrics are far too good."
)


@dataclass(frozen=True)
class TeachingData:
    train: list[Example]
    valid: list[Example]
    labelled: bool  # whether the validation rows are. Otherwise the teacher's answers stand for the truth
    doubt: str = ""  # why the metrics on those rows may flatter both models


@dataclass(frozen=True)
class TeachingReader:
    teacher: str
    head: HeadSettings
    reading: ReadOptions
    numbered: bool  # whether the labels may be given by their numbers, as for a model of the hub

    def read(
        self, data: Paths | Rows | None, texts: Texts | None, rows: Rows | None, valid: Any, seed: int
    ) -> TeachingData:
        if sum(given is not None for given in (data, texts, rows)) != 1:
            raise InputError("Give just one of files, texts= and rows=.")
        share = held_out_share(valid)
        parts, bare = self._read_parts(data, texts, rows)
        if parts:
            show_examples(parts[0])
        labelled = list(chain.from_iterable(part.examples for part in parts))
        kept = [example for example in bare if "".join(example.texts).strip()]
        note_skipped({"empty texts": len(bare) - len(kept)})
        kept = self._paired(kept)
        if not labelled and not kept:
            raise InputError("There is no text to learn from. Give a file with a text on each line.")
        if valid is not None and share is None:
            scored = self._labelled(valid)
            say_overlap(replace(scored, examples=labelled + kept), scored)
            return TeachingData(labelled + kept, scored.examples, True)
        if not labelled:
            note("With no labels, the student is scored on how often it agrees with its teacher.")
            chosen = held_out_rows([self._key(example) for example in kept], [()] * len(kept), seed, share)
            train = [example for row, example in enumerate(kept) if row not in chosen]
            return TeachingData(train, [kept[row] for row in sorted(chosen)] or train, False, _AGREEMENT)
        learned, scored = split(replace(parts[0], examples=labelled), seed, share)
        caveat(
            "If the teacher has learned the validation rows, they flatter both. Give --valid rows it has not seen."
        )
        return TeachingData(
            learned.examples + self._apart_from(scored.examples, kept), scored.examples, True, _MAYBE_LEARNED
        )

    def _read_parts(self, data: Any, texts: Any, rows: Any) -> tuple[list[Dataset], list[Example]]:
        """The labelled rows, and the others."""
        if rows is not None:
            return [self._labelled(rows)], []
        if is_frame(texts):
            texts = read_frame_inputs(texts, self.reading, self.head.expected)
        if texts is not None:
            return [], [Example(tuple(sides_of(given)), None) for given in listed(texts)]

        paths, table = files_or_rows(data)
        parts = []
        bare = []
        for source in data_files(paths) if table is None else [table]:
            part, others = self._file(source)
            bare += others
            if part:
                parts.append(part)
        return parts, bare

    def _paired(self, examples: list[Example]) -> list[Example]:
        singles = [example.texts[0] for example in examples if len(example.texts) == 1]
        task = self.head.task
        sides = self.head.layout.sides
        if singles and gives_embeddings(task):
            warn("A sentence encoder is scored on pairs, so single texts are taken two at a time.")
            pairs = zip(singles[::2], [*singles[1::2], singles[0]], strict=False)
            given_pairs = [example for example in examples if len(example.texts) > 1]
            return given_pairs + [Example(pair, None) for pair in pairs]
        if singles and (label_kind(task) in (LabelKind.ANSWERS, LabelKind.CHOICE) or sides == 2):
            raise InputError(f"{self.teacher} takes several texts in a row. Give a table with a column for each.")
        return examples

    def _key(self, example: Example) -> str:
        return twin_key(task_class(self.head.task).twin_texts(example))

    def _apart_from(self, valid: Sequence[Example], examples: list[Example]) -> list[Example]:
        held = set(map(self._key, valid))
        apart = [example for example in examples if self._key(example) not in held]
        note_skipped({"texts that are also validation rows": len(examples) - len(apart)})
        return apart

    def _labelled(self, given: Any) -> Dataset:
        data = read_like(given, self.reading, self.head.expected, self.head.labels)
        names = numbered_like(data, self.head).labels if self.numbered else self.head.labels
        if names != self.head.labels:
            name_of = partial(_renamed, dict(zip(names, self.head.labels, strict=True)))
            data = replace(data, examples=[Example(texts, name_of(label)) for texts, label in data.examples])
        check_labels(data, self.head, self.teacher)
        return data

    def _file(self, source: Any) -> tuple[Dataset | None, list[Example]]:
        """The labelled rows of a file or a data frame, and its others."""
        read = read_inputs if isinstance(source, Path) else read_frame_inputs
        with keeping_notes(quiet=True):  # if it has labels, their reader says how it was read
            file = read(source, self.reading, self.head.expected)
        path = file.path
        data = None
        if not isinstance(file.data, Prose) and file.data.width > len(file.columns):
            try:
                data = self._mostly_known(self._labelled(source))
            except InputError as error:
                if self.reading.label_column is not None:
                    raise
                warn(f"Taking {path} as text with no labels, which is enough to learn from. As for labels: {error}")
        if data is None:
            file = read(source, self.reading, self.head.expected)
        examples = [Example(tuple(sides_of(given)), None) for given in file]
        if data is None:
            return None, examples
        if len(data.examples) == len(examples):
            return data, []
        note(f"The rows of {path} that have no label are learned from too.")
        known = {example.texts for example in data.examples}
        return data, [example for example in examples if example.texts not in known]

    def _mostly_known(self, data: Dataset) -> Dataset:
        counts = label_counts(data)
        if 2 * sum(counts[label] for label in unknown_labels(data, self.head)) > counts.total():
            raise InputError(f"most of those in {data.name} are not the teacher's.")
        return data


def _renamed(names: dict[str, str], label: str | tuple[str, ...]) -> Any:
    return names[label] if isinstance(label, str) else tuple(names[one] for one in label)
