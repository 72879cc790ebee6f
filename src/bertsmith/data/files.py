"""The files to read, among those that the user named."""

import os
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bertsmith.errors import InputError
from bertsmith.files.archives import is_archive, unpacked, with_archives_unpacked
from bertsmith.files.lines import content_suffix, read_lines
from bertsmith.files.paths import list_files, user_path, will_read
from bertsmith.notes import counted, warn
from bertsmith.options import AnyPath, Paths

_NOT_TEXT = """
    png jpg jpeg gif bmp ico tif tiff webp heic psd   mp3 wav flac ogg m4a mp4 mov avi mkv webm   ttf otf woff woff2
    pdf doc docx odt ppt pptx epub mobi   zip tar tgz 7z rar jar iso dmg   db sqlite sqlite3 exe dll so pyc class
    npy npz pkl pickle pt pth ckpt h5 safetensors onnx arrow
"""
NOT_TEXT_SUFFIXES = frozenset(f".{suffix}" for suffix in _NOT_TEXT.split())


def data_files(paths: Paths) -> list[Path]:
    """The given files and those in the given folders and archives, but for pictures and other such files there."""
    given = [paths] if not isinstance(paths, Iterable) or isinstance(paths, str) else list(paths)
    named = set(map(user_path, given))
    files = []
    skipped: Counter[str] = Counter()
    for path in with_archives_unpacked(list_files(given)):
        suffix = content_suffix(path)
        if suffix in NOT_TEXT_SUFFIXES and path not in named:
            skipped[suffix] += 1
        else:
            files.append(path)
    if skipped:
        kinds = ", ".join(f"{suffix} ({count:,})" for suffix, count in skipped.most_common())
        warn(f"Skipped {counted(skipped.total(), 'file')} with no plain text: {kinds}.")
    if not files:
        raise InputError(
            "None of the files holds text. Save them as plain text." if skipped else "Give at least one file."
        )
    return files


def some_of(names: list[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1:,} more"


# A user's list of terms, one on each line.
_MAX_TERMS = 2_000_000
_MAX_TERM_LENGTH = 200
# jieba's lines go on with a frequency and a part of speech. In English those could be the term's own words.
_JIEBA_LINE = re.compile(r"(\S*[\u3400-\u9fff]\S*)(?:\s+\d+)?(?:\s+[a-z]{1,4})?")
# A comma alone ends no term: 1,2,3-triazole has two.
_CELL_END = re.compile(r"\t|[,;，]\s*(?:\d+(?:[,;，]\s*[a-z]{1,4})?)?[,;，]{0,50}$")


def read_terms(given: AnyPath, encoding: str, errors: str = "strict") -> list[str]:
    path = user_path(given)
    will_read([path])
    terms: set[str] = set()
    for number, line in read_lines(path, encoding, errors):
        first_cell = _CELL_END.split(line.strip(), maxsplit=1)[0]
        term = first_cell.strip().strip('"')
        if len(term) > _MAX_TERM_LENGTH:
            raise InputError(
                f"{path}, line {number}: a term may have up to {_MAX_TERM_LENGTH} characters. Put one on each line."
            )
        jieba_entry = _JIEBA_LINE.fullmatch(term)
        if jieba_entry:
            term = jieba_entry[1]
        if term:
            terms.add(term)
        if len(terms) > _MAX_TERMS:
            raise InputError(f"{path} has over {_MAX_TERMS:,} terms, which is the limit.")
    if not terms:
        raise InputError(f"The dictionary {path} is empty. Put one term on each line.")
    return sorted(terms)


_QRELS = "qrels"


@dataclass(frozen=True)
class BeirFolder:
    folder: Path
    corpus: Path
    chosen_split: Path | None = None  # the file of judgements, if the user named it in place of the folder

    @staticmethod
    def find(given: Any) -> "BeirFolder | None":
        """From the folder, an archive of it, or a file in its qrels. None for anything else."""
        if isinstance(given, list | tuple) and len(given) == 1:
            given = given[0]  # the command line gives a list of paths
        if not isinstance(given, str | os.PathLike):
            return None
        path = user_path(given)
        split = None
        if os.path.isfile(path) and is_archive(path):
            path = _without_wrapper(unpacked(path, quiet=True))
        elif os.path.isfile(path) and path.absolute().parent.name == _QRELS:
            split = path
            path = Path(os.path.normpath(path.parent / ".."))
        corpus = _named(path, "corpus", ".jsonl")
        if corpus and (_named(path, "queries", ".jsonl") or os.path.isdir(path / _QRELS)):
            will_read([corpus, *path.glob("queries.jsonl*"), *path.glob(f"{_QRELS}/*")], [path, path / _QRELS])
            return BeirFolder(path, corpus, split)
        return None

    def split(self, name: str) -> Path | None:
        return _named(self.folder / _QRELS, name, ".tsv")

    def judgements_file(self, default_split: str) -> Path:
        found = self.chosen_split or self.split(default_split)
        if found:
            return found
        others = sorted(map(str, (self.folder / _QRELS).glob("*.tsv*")))
        remedy = f"To use another split, give its file in place of the folder: {', '.join(others[:10])}."
        raise InputError(f"{self.folder} has no {_QRELS}/{default_split}.tsv. {remedy if others else 'Add it.'}")

    @property
    def queries(self) -> Path | None:
        return _named(self.folder, "queries", ".jsonl")


def _without_wrapper(folder: Path) -> Path:
    inside = [path for path in folder.iterdir() if path.name != "__MACOSX"]
    return inside[0] if len(inside) == 1 else folder


def _named(folder: Path, stem: str, suffix: str) -> Path | None:
    """The file, whether it is compressed or not."""
    if not os.path.isdir(folder):
        return None
    found = sorted(folder.glob(f"{stem}{suffix}*"))
    return next((path for path in found if content_suffix(path) == suffix and path.is_file()), None)
