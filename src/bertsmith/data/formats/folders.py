"""Labelled data in which a file is one text: brat's `.txt` beside `.ann`, or a folder for each class."""

import os
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from bertsmith.data.labels.spans import Span, quotes
from bertsmith.data.tables.columns import share, spread
from bertsmith.data.tables.table import Objects
from bertsmith.errors import InputError
from bertsmith.files.lines import MAX_ROW, long_row, read_lines
from bertsmith.options import ReadOptions

# As https://brat.nlplab.org/standoff.html has it: `T1<TAB>Organization 0 4;10 14<TAB>Sony Corp`.
_TEXT_BOUND = re.compile(r"T\S*\t(?P<label>\S+) (?P<offsets>\d+ \d+(?:;\d+ \d+)*)\t(?P<quote>.*)")
_SPLITS = {"train", "training", "test", "dev", "val", "valid", "validation"}
_UNLABELLED = {"unsup", "unlabeled", "unlabelled"}
_PROBED_FILES = 25


def _whole_text(path: Path, options: ReadOptions, newline: str | None = None) -> str:
    lines = []
    size = 0
    for _, line in read_lines(path, options.codec, options.encoding_errors, newline):
        size += len(line)
        if size > MAX_ROW:
            raise long_row(str(path))
        lines.append(line)
    return "".join(lines)


def _common_folder(files: list[Path]) -> Path:
    return Path(os.path.commonpath(list({path.absolute().parent for path in files})))


def is_brat(files: list[Path]) -> bool:
    """The sign is a `.ann` file with a `.txt` of the same name."""
    return any(
        map(_is_annotated, spread([path for path in files if path.suffix in (".ann", ".txt")], _PROBED_FILES))
    )


def _is_annotated(path: Path) -> bool:
    return path.with_suffix(".ann").is_file() and path.with_suffix(".txt").is_file()


def read_brat(files: list[Path], options: ReadOptions, skipped: Counter[str]) -> Objects:
    documents = {}
    for path in files:
        if path.suffix in (".ann", ".txt") and _is_annotated(path):
            documents[path.with_suffix(".txt")] = path.with_suffix(".ann")
        else:
            skipped["files that are no .txt with its .ann"] += 1
    rows = []
    for text_file, annotations in documents.items():
        # brat counts a Windows line end as two characters, unless the file got its line ends afterwards.
        text = _whole_text(text_file, options, newline="")
        spans = _read_spans(annotations, options, skipped)
        if "\r" in text and not all(_pieces_of(text, pieces) == span.quote for span, pieces in spans):
            text = text.replace("\r\n", "\n")
        entities = [entity for span, pieces in spans for entity in _entities(span, pieces, text, skipped)]
        rows.append({"file": str(text_file), "text": text.rstrip(), "entities": entities})
    name = str(_common_folder(list(documents)))
    table = Objects.open(name, "brat", "file", partial(enumerate, rows, 1), fields_used="")
    return replace(table, annotated=["entities"])


def _read_spans(path: Path, options: ReadOptions, skipped: Counter[str]) -> list[tuple[Span, list[list[int]]]]:
    """Each entity from its first character to its last, and the offsets of its pieces."""
    spans = []
    for number, line in read_lines(path, options.codec, options.encoding_errors):
        found = _TEXT_BOUND.fullmatch(line.rstrip("\n"))
        if found:
            pieces = [list(map(int, piece.split())) for piece in found["offsets"].split(";")]
            spans.append((Span(pieces[0][0], pieces[-1][1], found["label"], found["quote"]), pieces))
        elif line.startswith("T"):
            raise InputError(
                f"{path}, line {number}: an entity is its id, a tab, `TYPE START END`, a tab and its text."
            )
        elif line.strip():
            skipped["relations, events, attributes and notes"] += 1
    return spans


def _pieces_of(text: str, pieces: list[list[int]]) -> str:
    return " ".join(text[start:end] for start, end in pieces)


def _entities(span: Span, pieces: list[list[int]], text: str, remarks: Counter[str]) -> list[dict[str, Any]]:
    """An entity that only a line break interrupts stays one. One with words between its pieces becomes several."""
    if quotes(span, text) or _pieces_of(text, pieces) != span.quote:
        return [{"start": span.start, "end": span.end, "label": span.label, "text": span.quote}]
    remarks["Entities in several pieces, each of which is read as an entity."] += 1
    return [{"start": start, "end": end, "label": span.label, "text": text[start:end]} for start, end in pieces]


def are_plain_texts(files: list[Path], is_plain_text: Callable[[Path], bool]) -> bool:
    return share(map(is_plain_text, spread(files, _PROBED_FILES))) > 0.5


def has_class_folders(files: list[Path]) -> bool:
    """Whether most of the files stand in two or more folders under their common one."""
    depth = len(_common_folder(files).parts)
    folders = Counter(_class_of(path, depth) for path in files)
    return len(folders.keys() - {None}) > 1 and folders[None] < len(files) / 2


def _class_of(path: Path, depth: int) -> str | None:
    parts = path.absolute().parts
    return parts[depth] if len(parts) > depth + 1 else None


def read_text_files(files: list[Path], options: ReadOptions, labelled: bool, skipped: Counter[str]) -> Objects:
    """A file is a text, and the folder that holds it, under the common one, is its label."""
    root = _common_folder(files)
    labels = [_class_of(path, len(root.parts)) for path in files]
    splits = sorted({label for label in labels if label and label.lower() in _SPLITS})
    if labelled and len(splits) > 1:
        raise InputError(f"{root} has the splits {', '.join(splits)}. Give one of them, and another as --valid.")
    rows = []
    for path, label in zip(files, labels, strict=True):
        if labelled and label is None:
            skipped["files that are in no class's folder"] += 1
        elif labelled and label and label.lower() in _UNLABELLED:
            skipped[f"files in {label}, which have no label"] += 1
        else:
            row = {"file": str(path), "text": _whole_text(path, options).strip()}
            rows.append(row if label is None else row | {"label": [label] if labelled else label})
    kind = "a folder for each class" if labelled else "a folder of texts"
    return Objects.open(str(root), kind, "file", partial(enumerate, rows, 1), fields_used="a file is one text")
