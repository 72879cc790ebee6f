"""Finding the files that the user named, and fingerprinting their contents."""

import hashlib
import json
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from glob import glob
from pathlib import Path

from bertsmith.disk.file_names import RECORD_FILE
from bertsmith.disk.overlap import will_read
from bertsmith.errors import InputError
from bertsmith.notes import counted, warn

AnyPath = str | os.PathLike[str]

STANDARD_OUTPUT = Path("-")  # as the value of -o
_CLUTTER = ("thumbs.db", "desktop.ini", "__macosx")
# So many files are small ones, for which a thread costs more time and memory than it saves.
_MAX_THREADED_FILES = 5000


def user_path(given: AnyPath) -> Path:
    # `Path.expanduser` fails on a name such as `~draft.csv`.
    return Path(os.path.expanduser(given))  # noqa: PTH111


def list_files(paths: AnyPath | Iterable[AnyPath]) -> list[Path]:
    """The given files, and those anywhere under the given folders in order of name, each once."""
    found: list[Path] = []
    for given in [paths] if isinstance(paths, str | os.PathLike) else paths:
        path = user_path(given)
        if os.path.isdir(path):
            found += walk_folder(path)
        elif os.path.isfile(path):
            found.append(path)
        elif os.path.exists(path):
            raise InputError(f"{path} is a pipe or a device, and data is read more than once. Save it as a file.")
        elif not os.path.lexists(path) and (matches := sorted(glob(str(path), recursive=True))):  # noqa: PTH207
            found += list_files(matches)  # Windows' shells leave wildcards to the program
            will_read([], patterns=[path])
        else:
            raise InputError(f"There is no file or folder {str(path)[:200]}.")
    will_read(found)
    distinct = list({os.path.realpath(path): path for path in found}.values())
    if len(distinct) < len(found):
        warn(f"Skipped {counted(len(found) - len(distinct), 'file')} given more than once.")
    return distinct


def walk_folder(folder: Path) -> list[Path]:
    """The files under a folder, depth first, without hidden files and model folders."""
    files = []
    folders = []
    skipped = 0
    visited = set()
    waiting = [folder]
    while waiting:
        path = waiting.pop()
        if path.is_file():
            files.append(path)
        elif not path.is_dir() or path.resolve() in visited or (path != folder and (path / RECORD_FILE).exists()):
            skipped += 1
        else:
            visited.add(path.resolve())
            folders.append(path)
            # Sorted as strings, because Windows would order paths without regard to case.
            names = sorted((child.name for child in path.iterdir()), reverse=True)
            kept = [name for name in names if not _is_clutter(name)]
            skipped += len(names) - len(kept)
            waiting += [path / name for name in kept]
    if skipped:
        warn(f"Skipped {counted(skipped, 'hidden file, broken link or model folder')} in {folder}.")
    if not files:
        raise InputError(f"The folder {folder} has no files in it.")
    will_read(files, folders)
    return files


def _is_clutter(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() in _CLUTTER


def hash_files(paths: Iterable[Path]) -> str:
    def digest(path: Path) -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    paths = list(paths)
    if len(paths) > _MAX_THREADED_FILES:
        return hash_values(*map(digest, paths))
    with ThreadPoolExecutor() as pool:
        return hash_values(*pool.map(digest, paths))


def hash_values(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()
