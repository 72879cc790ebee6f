"""The formats in which each file is one text: brat's `.txt` beside `.ann`, or a folder for each class."""

import re
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

from bertsmith.data.cells import sample_evenly
from bertsmith.data.files import common_folder, numbered_lines
from bertsmith.data.spans import Span
from bertsmith.data.table import Records
from bertsmith.errors import InputError
from bertsmith.files.lines import MAX_ROW, row_too_long
from bertsmith.notes import Counts, Event, option, warn_counts
from bertsmith.options import ReadOptions

PROBED_FILES = 25
# As in https://brat.nlplab.org/standoff.html: `T1<TAB>Organization 0 4;10 14<TAB>Sony Corp`.
_TEXT_BOUND = re.compile(r"T\S*\t(?P<label>\S+) (?P<offsets>\d+ \d+(?:;\d+ \d+)*)\t(?P<quote>.*)")
_SPLITS = {"train", "training", "test", "dev", "val", "valid", "validation"}
_UNLABELLED_FOLDERS = {"unsup", "unlabeled", "unlabelled"}

_NOT_BRAT = Event("not_brat", "Skipped {counted} other than a .txt with its .ann.", "file")
_NOT_ENTITY = Event("not_entity", "Skipped {counted} of relations, events, attributes or notes.", "line")
_DISCONTINUOUS = Event("discontinuous", "Read each fragment of {counted} as an entity.", "discontinuous span")
_NO_CLASS = Event("no_class", "Skipped {counted} in no class's folder.", "file")
_UNLABELLED = Event("unlabelled_folder", "Skipped {counted} in {detail}, which has no labels.", "file")

Fragments = list[list[int]]  # the start and end of each part of an entity


def is_brat(files: list[Path]) -> bool:
    candidates = [path for path in files if path.suffix in (".ann", ".txt")]
    return any(map(_has_annotations, sample_evenly(candidates, PROBED_FILES)))


def _has_annotations(path: Path) -> bool:
    return path.suffix in (".ann", ".txt") and all(path.with_suffix(end).is_file() for end in (".ann", ".txt"))


def read_brat(files: list[Path], options: ReadOptions) -> Records:
    annotated = list(filter(_has_annotations, files))
    counts = Counts({_NOT_BRAT: len(files) - len(annotated)})
    rows = []
    for path in dict.fromkeys(path.with_suffix(".txt") for path in annotated):
        text = _whole_text(path, options, newline="")
        spans = _read_spans(path.with_suffix(".ann"), options, counts)
        # brat counts a Windows line end as two characters, unless the file got its line ends afterwards.
        if "\r" in text and not all(_join_fragments(text, fragments) == span.quote for span, fragments in spans):
            text = text.replace("\r\n", "\n")
        entities = [entity for span, fragments in spans for entity in _entities(span, fragments, text, counts)]
        rows.append({"file": str(path), "text": text.rstrip(), "entities": entities})
    warn_counts(counts)
    name = str(common_folder(annotated))
    return Records.open(name, "brat", "file", partial(enumerate, rows, 1), fields_used="", annotated=["entities"])


def _read_spans(path: Path, options: ReadOptions, counts: Counts) -> list[tuple[Span, Fragments]]:
    """Each entity from its first character to its last, with its fragments."""
    spans = []
    for number, line in numbered_lines(path, options):
        if found := _TEXT_BOUND.fullmatch(line.rstrip("\n")):
            fragments = [list(map(int, fragment.split())) for fragment in found["offsets"].split(";")]
            spans.append((Span(fragments[0][0], fragments[-1][1], found["label"], found["quote"]), fragments))
        elif line.startswith("T"):
            raise InputError(
                f"{path}, line {number}: an entity is its id, a tab, `TYPE START END`, a tab and text."
            )
        elif line.strip():
            counts[_NOT_ENTITY] += 1
    return spans


def _join_fragments(text: str, fragments: Fragments) -> str:
    return " ".join(text[start:end] for start, end in fragments)


def _entities(span: Span, fragments: Fragments, text: str, counts: Counts) -> list[dict[str, Any]]:
    """An entity that only a line break interrupts stays one. One with words between its fragments is split."""
    if span.matches(text) or _join_fragments(text, fragments) != span.quote:
        return [{"start": span.start, "end": span.end, "label": span.label, "text": span.quote}]
    counts[_DISCONTINUOUS] += 1
    return [{"start": start, "end": end, "label": span.label, "text": text[start:end]} for start, end in fragments]


def has_class_folders(files: list[Path]) -> bool:
    """Whether most of the files are in two or more folders under their common one."""
    folders = Counter(_class_folders(files))
    return len(folders.keys() - {None}) > 1 and folders[None] < len(files) / 2


def _class_folders(files: list[Path]) -> list[str | None]:
    """For each file, the folder that holds it directly under the common one."""
    depth = len(common_folder(files).parts)
    return [parts[depth] if len(parts) > depth + 1 else None for parts in (path.absolute().parts for path in files)]


def read_text_files(files: list[Path], options: ReadOptions, labelled: bool) -> Records:
    """Each file is a text, and its folder is its label."""
    root, labels = common_folder(files), _class_folders(files)
    splits = sorted({label for label in labels if label and label.lower() in _SPLITS})
    if labelled and len(splits) > 1:
        raise InputError(f"{root} has the splits {', '.join(splits)}. Give one, and another as {option('valid')}.")
    rows = []
    counts = Counts()
    for path, label in zip(files, labels, strict=True):
        if labelled and label is None:
            counts[_NO_CLASS] += 1
        elif labelled and label and label.lower() in _UNLABELLED_FOLDERS:
            counts[_UNLABELLED.about(label)] += 1
        else:
            row = {"file": str(path), "text": _whole_text(path, options).strip()}
            rows.append(row if label is None else row | {"label": [label] if labelled else label})
    warn_counts(counts)
    kind = "a folder for each class" if labelled else "a folder of texts"
    return Records.open(str(root), kind, "file", partial(enumerate, rows, 1), fields_used="a file is one text")


def _whole_text(path: Path, options: ReadOptions, newline: str | None = None) -> str:
    lines, size = [], 0
    for _, line in numbered_lines(path, options, newline):
        size += len(line)
        if size > MAX_ROW:
            raise row_too_long(str(path))
        lines.append(line)
    return "".join(lines)
