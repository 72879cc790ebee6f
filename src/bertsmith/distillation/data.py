"""The texts that a student learns on, and the rows that it is scored on."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from bertsmith.checkpoint.head import HeadSettings
from bertsmith.data.dataset import show_examples
from bertsmith.data.files import data_files, files_or_rows
from bertsmith.data.formats.prose import Prose
from bertsmith.data.skipped import note_skipped
from bertsmith.data.sources import listed
from bertsmith.data.texts import read_frame_inputs, read_inputs
from bertsmith.errors import InputError
from bertsmith.inputs import is_frame, sides_of
from bertsmith.labels import Dataset, Example
from bertsmith.notes import note, quietly, warn
from bertsmith.options import Paths, ReadOptions, Rows, Texts
from bertsmith.task_table import LabelKind, gives_embeddings, label_kind
from bertsmith.training.labels import (
    check_labels,
    label_counts,
    numbered_like,
    read_like,
    unknown_labels,
)
from bertsmith.training.split import held_out_share


@dataclass(frozen=True)
class TeachingData:
    labelled: Dataset | None
    bare: list[Example]  # the rows with no label
    valid: Dataset | None
    valid_share: float | None

    @property
    def examples(self) -> list[Example]:
        return [*(self.labelled.examples if self.labelled else ()), *self.bare]


@dataclass(frozen=True)
class TeachingReader:
    teacher: str
    head: HeadSettings
    reading: ReadOptions
    numbered: bool  # whether the labels may be given by their numbers, as for a model of the hub

    def read(self, data: Paths | Rows | None, texts: Texts | None, rows: Rows | None, valid: Any) -> TeachingData:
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
        scored = self._labelled(valid) if valid is not None and share is None else None
        return TeachingData(replace(parts[0], examples=labelled) if parts else None, kept, scored, share)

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
        with quietly():  # if it has labels, their reader says how it was read
            file = read(source, self.reading, self.head.expected)
        path = file.path
        data = None
        if not isinstance(file.data, Prose) and file.data.width > len(file.columns):
            try:
                data = self._mostly_known(self._labelled(source))
            except InputError as error:
                if self.reading.label_header is not None:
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
