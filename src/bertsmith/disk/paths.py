"""Finding the files that the user named, and fingerprinting their contents."""

import hashlib
import json
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from glob import glob
from pathlib import Path

from bertsmith.errors import InputError
from bertsmith.notes import counted, warn

AnyPath = str | os.PathLike[str]

# Marks a folder that we wrote: a model or a vocabulary.
RECORD_FILE = "bertsmith.json"
# What a model's folder may hold to describe its weights and its tokenizer, as patterns.
SETTINGS_FILES = (
    RECORD_FILE,
    "*config.json",
    "*.index.json",
    "config_sentence_transformers.json",
    "modules.json",
    "added_tokens.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer.json",
    "vocab.json",
    "vocab.txt",
)
_CLUTTER = ("thumbs.db", "desktop.ini", "__macosx")


def user_path(given: AnyPath) -> Path:
    # `Path.expanduser` fails on a name such as `~draft.csv`.
    return Path(os.path.expanduser(given))  # noqa: PTH111


def list_files(paths: AnyPath | Iterable[AnyPath]) -> list[Path]:
    """The given files, and those anywhere under the given folders in order of name, each once."""
    found: list[Path] = []
    for given in [paths] if isinstance(paths, str | os.PathLike) else paths:
        path = user_path(given)
        if os.path.isdir(path):
            found += _walk(path)
        elif os.path.isfile(path):
            found.append(path)
        elif os.path.exists(path):
            raise InputError(f"{path} is a pipe or a device, and data is read more than once. Save it as a file.")
        elif not os.path.lexists(path) and (matches := sorted(glob(str(path), recursive=True))):  # noqa: PTH207
            found += list_files(matches)  # Windows' shells leave wildcards to the program
        else:
            raise InputError(f"There is no file or folder {str(path)[:200]}.")
    distinct = list({path.resolve(): path for path in found}.values())
    if len(distinct) < len(found):
        warn(f"Skipped {counted(len(found) - len(distinct), 'file')} given more than once.")
    return distinct


def _walk(folder: Path) -> list[Path]:
    def is_data(path: Path) -> bool:
        ours = path.is_dir() and (path / RECORD_FILE).exists()
        return not (ours or path.name.startswith((".", "~$")) or path.name.lower() in _CLUTTER)

    files, skipped, visited, waiting = [], 0, set(), [folder]
    while waiting:
        path = waiting.pop()
        if path.is_dir() and path.resolve() not in visited:
            visited.add(path.resolve())
            children = list(path.iterdir())
            # By name, as Windows would order paths without regard to case.
            kept = sorted(filter(is_data, children), key=lambda child: child.name, reverse=True)
            skipped += len(children) - len(kept)
            waiting += kept
        elif path.is_file():
            files.append(path)
        else:
            skipped += 1
    if skipped:
        warn(f"Skipped {counted(skipped, 'hidden file, broken link or model folder')} in {folder}.")
    if not files:
        raise InputError(f"The folder {folder} has no files in it.")
    return files


def hash_files(paths: Iterable[Path]) -> str:
    def digest(path: Path) -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    with ThreadPoolExecutor() as pool:
        return hash_values(*pool.map(digest, paths))


def hash_values(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()
