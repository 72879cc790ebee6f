"""Changing all the files of a folder as one, even if the process is killed.

A save is written to a hidden staging folder, with its record last. Without the record, the save never happened.
With it, the save has happened, and whoever opens the folder next finishes moving its files in.
"""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from bertsmith.checkpoint.config import CONFIG_FILE
from bertsmith.checkpoint.sbert import SBERT_FILES
from bertsmith.files.paths import RECORD_FILE, TOKENIZER_FILES

STAGING_FOLDER = ".bertsmith.saving"
# Where a run saves until it has finished, if its folder holds something that it will replace.
SUCCESSOR_FOLDER = "bertsmith-unfinished"
CHECKPOINT_FILE = "checkpoint.safetensors"
PREVIOUS_CHECKPOINT_FILE = "checkpoint.previous.safetensors"
CHECKPOINT_FILES = (PREVIOUS_CHECKPOINT_FILE, CHECKPOINT_FILE)
# Nothing opens a folder as a model without these, so they are removed first and move in last.
SEALS = (CONFIG_FILE, RECORD_FILE)
# Not every save writes these, and `transformers` would read another model's beside our tokenizer.json.
OPTIONAL_TOKENIZER_FILES = tuple(
    name for name in TOKENIZER_FILES if name not in ("tokenizer.json", "tokenizer_config.json")
)

_LOCK_FILE = ".bertsmith.lock"
# A fixed list, so that a staging folder in a stranger's model cannot have anything else removed.
_REMOVABLE = (SUCCESSOR_FOLDER, *CHECKPOINT_FILES, *SEALS, *OPTIONAL_TOKENIZER_FILES, *SBERT_FILES)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Raises `filelock.Timeout` at once if another process holds the lock."""
    with FileLock(folder / _LOCK_FILE, timeout=0):
        try:
            yield
        finally:
            with suppress(OSError):
                (folder / _LOCK_FILE).unlink()


def empty_staging(folder: Path) -> Path:
    """What a killed save left is emptied and not removed, because it marks the folder as ours."""
    staging = folder / STAGING_FOLDER
    if staging.is_symlink():
        staging.unlink()  # what it leads to is not ours to empty
    staging.mkdir(exist_ok=True)
    for path in staging.iterdir():
        _remove(path)
    return staging


def mark_for_removal(folder: Path, names: Iterable[str]) -> None:
    """These files of the folder go when the staged save moves in."""
    for name in names:
        _removal_mark(folder, name).touch()


def has_staged_save(folder: Path) -> bool:
    staging = folder / STAGING_FOLDER
    return not staging.is_symlink() and (staging / RECORD_FILE).is_file()


def move_in(folder: Path) -> None:
    """Moves a staged save into its folder. Interrupted at any point, it can be run again."""
    staging = folder / STAGING_FOLDER
    for name in _REMOVABLE:
        mark = _removal_mark(folder, name)
        if mark.exists():
            _stay_inside(folder, folder / name)
            _remove(folder / name)
            mark.unlink()

    if (staging / CHECKPOINT_FILE).exists() and (folder / CHECKPOINT_FILE).exists():
        (folder / CHECKPOINT_FILE).replace(folder / PREVIOUS_CHECKPOINT_FILE)

    names = {path.relative_to(staging).as_posix() for path in staging.rglob("*") if path.is_file()}
    seals = [name for name in SEALS if name in names]
    for name in sorted(names - set(SEALS)) + seals:
        target = folder / name
        _stay_inside(folder, target)
        target.parent.mkdir(exist_ok=True)
        (staging / name).replace(target)
    shutil.rmtree(staging, ignore_errors=True)


def finish_killed_save(folder: Path) -> None:
    """For readers. A folder that is locked or read-only is left as it is."""
    if has_staged_save(folder):
        with suppress(OSError), locked(folder):  # `filelock.Timeout` is an OSError
            move_in(folder)


def _stay_inside(folder: Path, target: Path) -> None:
    """A link to a folder elsewhere gives way to a real folder, so that nothing is written through it."""
    for parent in reversed(target.relative_to(folder).parents[:-1]):
        if (folder / parent).is_symlink():
            (folder / parent).unlink()


def _removal_mark(folder: Path, name: str) -> Path:
    return folder / STAGING_FOLDER / f"{name.replace('/', '.')}.remove"


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
