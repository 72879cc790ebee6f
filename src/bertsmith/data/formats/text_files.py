"""Files that are one text each, such as web pages. With labels, they lie in a folder for each class."""

from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

from bertsmith.data.files import common_folder, whole_text
from bertsmith.data.formats import html
from bertsmith.data.table import Records
from bertsmith.errors import InputError
from bertsmith.notes import Counts, Event, option, warn_counts
from bertsmith.options import ReadOptions

_SPLITS = {"train", "training", "test", "dev", "val", "valid", "validation"}
_UNLABELLED_FOLDERS = {"unsup", "unlabeled", "unlabelled"}
_NO_CLASS = Event("no_class", "Skipped {counted} in no class's folder.", "file")
_UNLABELLED = Event("unlabelled_folder", "Skipped {counted} in {detail}, which has no labels.", "file")


def has_class_folders(files: list[Path]) -> bool:
    """Whether most of the files are in two or more folders under their common one."""
    folders = Counter(_class_folders(files))
    return len(folders.keys() - {None}) > 1 and folders[None] < len(files) / 2


def _class_folders(files: list[Path]) -> list[str | None]:
    """For each file, the folder that holds it directly under the common one."""
    depth = len(common_folder(files).parts)
    return [parts[depth] if len(parts) > depth + 1 else None for parts in (path.absolute().parts for path in files)]


def read(files: list[Path], options: ReadOptions, labelled: bool) -> Records:
    root, labels = common_folder(files), _class_folders(files)
    splits = sorted({label for label in labels if label and label.lower() in _SPLITS})
    if labelled and len(splits) > 1:
        raise InputError(f"{root} has the splits {', '.join(splits)}. Give one, and another as {option('valid')}.")
    rows: list[dict[str, Any]] = []
    counts = Counts()
    for path, label in zip(files, labels, strict=True):
        if labelled and label is None:
            counts[_NO_CLASS] += 1
        elif labelled and label and label.lower() in _UNLABELLED_FOLDERS:
            counts[_UNLABELLED.about(label)] += 1
        else:
            text = whole_text(path, options)
            text = html.page_text(text) if html.matches(path, text, options) else text.strip()
            rows.append({"file": str(path), "text": text} | ({"label": [label]} if labelled else {}))
    warn_counts(counts)
    kind = "a folder for each class" if labelled else "a folder of texts"
    return Records.open(str(root), kind, "file", partial(enumerate, rows, 1), fields_used="a file is one text")
