"""The folder that a command writes: checked before the work, locked during it, and saved atomically.

A save is written to a hidden staging folder, with its record last. Without the record, the save never happened.
With it, the save is complete, and if the process is killed, whoever opens the folder next moves the files in.
"""

import errno
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from bertsmith.checkpoint.record import MODEL, Record, read_record, write_record
from bertsmith.errors import InputError
from bertsmith.files import paths
from bertsmith.files.atomic import once_closed, remove
from bertsmith.files.cache import hold_lock
from bertsmith.files.model_files import ModelFiles
from bertsmith.files.paths import CONFIG_FILE, OPTIONAL_TOKENIZER_FILES, RECORD_FILE, real_path, user_path
from bertsmith.notes import option, warn
from bertsmith.options import AnyPath
from bertsmith.task_table import PRETRAINING_TASK

CURVES_FOLDER = "tensorboard"
REPORT_FILE = "report.html"
CHECKPOINT_FILE = "checkpoint.safetensors"
PREVIOUS_CHECKPOINT_FILE = "checkpoint.previous.safetensors"
CHECKPOINT_FILES = (PREVIOUS_CHECKPOINT_FILE, CHECKPOINT_FILE)
# Where a run saves until it has finished, if its folder holds something that it will replace.
SUCCESSOR_FOLDER = "bertsmith-unfinished"

_STAGING_FOLDER = ".bertsmith.saving"
_LOCK_FILE = ".bertsmith.lock"
# Nothing opens a folder as a model without these, so they are removed first and moved in last.
_KEY_FILES = (CONFIG_FILE, RECORD_FILE)
# The files of sentence-transformers that one save may write, and the next must not leave behind.
_SBERT_FILES = (
    *(paths.MODULES_FILE, paths.SBERT_MODEL_FILE, paths.SBERT_TEXT_FILE),
    *("1_Pooling/config.json", "2_Dense/config.json", "2_Dense/model.safetensors"),
)
# A fixed list, so that a staging folder in a downloaded model cannot have anything else removed.
_REMOVABLE = (SUCCESSOR_FOLDER, *CHECKPOINT_FILES, *_KEY_FILES, *OPTIONAL_TOKENIZER_FILES, *_SBERT_FILES)
# All that a save may replace or remove.
_SAVED_PATTERNS = (
    *(*paths.WEIGHT_PATTERNS, *paths.SETTINGS_PATTERNS, *_SBERT_FILES),
    *(REPORT_FILE, "README.md", "metrics.jsonl", "*.onnx*", f"{SUCCESSOR_FOLDER}/**/*", f"{_STAGING_FOLDER}/**/*"),
)


@dataclass
class Output:
    """An output folder, and what it held when it was claimed."""

    folder: Path
    previous: Record | None
    replaces: str | None  # the kind of thing that the next save replaces
    continues_previous: bool = False  # the next save is of the run that the folder already holds
    successor: "Output | None" = None  # where unfinished saves go, so that this folder stays as it is

    @staticmethod
    def read(folder: Path) -> "Output":
        if previous := read_record(ModelFiles(str(folder), folder)):
            return Output(folder, previous, replaces=previous.kind)
        return Output(folder, None, replaces=MODEL if _has_foreign_files(folder) else None)

    def read_successor(self) -> "Output":
        return Output.read(self.folder / SUCCESSOR_FOLDER)

    @property
    def working(self) -> "Output":
        """The output that holds the run until it has finished."""
        return self.successor or self

    @contextmanager
    def saving(self, record: Record) -> Iterator[Path]:
        """Yields an empty folder to write in. The output changes only once the block has succeeded."""
        if self.successor and not record.finished:
            with self.successor.saving(record) as staging:
                yield staging
            return

        staging = self.folder / _STAGING_FOLDER
        try:
            remove(staging)
            staging.mkdir(parents=True)
            yield staging
            for name in self._outdated_by(record):
                _removal_marker(staging, name).touch()
            write_record(staging, record)
            _commit_staged_save(self.folder)
        except OSError as error:
            raise _save_error(self.folder, error) from None
        finally:
            if not _has_staged_save(self.folder):
                shutil.rmtree(staging, ignore_errors=True)

        if self.replaces and not self.continues_previous:
            warn(f"Replaced the {self.replaces} that {self.folder} held.")
        self.continues_previous = True

    def _outdated_by(self, record: Record) -> list[str]:
        """Returns the files to remove when a save with this record is committed."""
        names = [SUCCESSOR_FOLDER] if self.successor else []
        if record.finished or not self.continues_previous:
            names += CHECKPOINT_FILES
        if not self.continues_previous:
            # One model's weights beside another's tokenizer files would load, and be wrong.
            names += _KEY_FILES + OPTIONAL_TOKENIZER_FILES
            # A sentence encoder that is pre-trained further in its own folder keeps its pooling.
            was_fine_tuned = self.previous and self.previous.task != PRETRAINING_TASK
            if was_fine_tuned or record.task != PRETRAINING_TASK:
                names += _SBERT_FILES
        return names


@contextmanager
def claim_output(
    output: AnyPath, replaces_any_model: bool = False, starts_from: Iterable[object] = ()
) -> Iterator[Output]:
    """Checks, creates and locks the folder. Within the block, an input that a save would replace is refused.

    `starts_from` are the models and vocabularies as the user gave them. Each may be this very folder.
    """
    folder = user_path(output)
    remedy = f"Give {option('output')} a new or empty folder."
    if folder == paths.STANDARD_OUTPUT:
        raise InputError(f"This writes a folder, which cannot go to stdout. {remedy}")
    if not os.fspath(output) or (os.path.exists(folder) and not os.path.isdir(folder)):
        raise InputError(f"The output {os.fspath(output)!r} is not a folder. {remedy}")

    with paths.protecting_inputs(), ExitStack() as claim:
        try:
            if not replaces_any_model and _has_foreign_files(folder):
                raise InputError(f"{folder} holds files that bertsmith did not write. {remedy}")
            _check_starting_files(starts_from, folder)
            paths.register_output(folder, _SAVED_PATTERNS)
            if not folder.exists():
                folder.mkdir(parents=True, exist_ok=True)
                claim.callback(_remove_if_empty, folder)
            claim.enter_context(hold_lock(FileLock(folder / _LOCK_FILE, timeout=0)))
            _commit_staged_save(folder)
            _prepare_successor(folder / SUCCESSOR_FOLDER)
        except Timeout:
            raise InputError(f"Another run is writing to {folder}. Wait for it, or use another folder.") from None
        except OSError as error:
            raise InputError(f"Cannot write to {folder}: {error.strerror}. {remedy}") from None
        yield Output.read(folder)


def finish_killed_save(folder: Path) -> None:
    """Commits a staged save before the folder is read. A folder that is locked or read-only is left as it is."""
    if _has_staged_save(folder):
        with suppress(OSError), hold_lock(FileLock(folder / _LOCK_FILE, timeout=0)):  # `Timeout` is an OSError
            _commit_staged_save(folder)


def has_successor(output: AnyPath) -> bool:
    return os.path.isdir(user_path(output) / SUCCESSOR_FOLDER)


def is_same_folder(first: object, second: AnyPath) -> bool:
    return isinstance(first, str | os.PathLike) and paths.is_same_path(user_path(first), user_path(second))


def _has_foreign_files(folder: Path) -> bool:
    if not os.path.isdir(folder) or (folder / RECORD_FILE).exists() or _has_staged_save(folder):
        return False
    # A run logs its curves before its first save.
    names = {path.name for path in folder.iterdir()} - {CURVES_FOLDER, SUCCESSOR_FOLDER}
    return any(not name.startswith(".") for name in names)


def _check_starting_files(starts: Iterable[object], folder: Path) -> None:
    """Refuses a starting model or vocabulary that a save would damage, unless it is the folder's own."""
    for start in (user_path(start) for start in starts if isinstance(start, str | os.PathLike)):
        if not is_same_folder(start.parent if start.name in paths.VOCABULARY_FILES else start, folder):
            files = [*start.glob("*"), *start.glob("[0-9]_*/*")] if os.path.isdir(start) else [start]
            paths.check_output_folder(files, folder, _SAVED_PATTERNS)


def _prepare_successor(successor: Path) -> None:
    """A run writes over this folder and then removes it, so it may hold only an unfinished run."""
    if real_path(successor) != real_path(successor.parent) / successor.name:
        raise InputError(f"{successor} is a link, and a run would write over what it leads to. Remove the link.")
    _commit_staged_save(successor)
    record = read_record(ModelFiles(str(successor), successor))
    if _has_foreign_files(successor) or (record and record.finished):
        raise InputError(
            f"{successor} holds something other than an unfinished run, and a run would write over it. "
            f"Move it out of {successor.parent}."
        )


def _save_error(folder: Path, error: OSError) -> InputError:
    if error.errno in (errno.EACCES, errno.EPERM, errno.EBUSY):
        remedy = "Close any program that has its files open, and check that you may write there."
    else:
        remedy = "Check that its disk has room."
    if _has_staged_save(folder):
        remedy += " The save itself is complete, and the next command on this folder moves it in."
    return InputError(f"Cannot save to {folder}: {error.strerror}. {remedy}")


def _has_staged_save(folder: Path) -> bool:
    staging = folder / _STAGING_FOLDER
    return not staging.is_symlink() and (staging / RECORD_FILE).is_file()


def _commit_staged_save(folder: Path) -> None:
    """Moves a staged save, if there is one, into its folder. Interrupted at any point, it can be run again."""
    if not _has_staged_save(folder):
        return
    staging = folder / _STAGING_FOLDER
    for name in _REMOVABLE:
        marker = _removal_marker(staging, name)
        if marker.exists():
            remove(_path_inside(folder, name))
            marker.unlink()

    if (staging / CHECKPOINT_FILE).exists() and (folder / CHECKPOINT_FILE).exists():
        once_closed(Path.replace, folder / CHECKPOINT_FILE, folder / PREVIOUS_CHECKPOINT_FILE)

    names = {path.relative_to(staging).as_posix() for path in staging.rglob("*") if path.is_file()}
    for name in sorted(names - set(_KEY_FILES)) + [name for name in _KEY_FILES if name in names]:
        target = _path_inside(folder, name)
        target.parent.mkdir(exist_ok=True)
        once_closed(Path.replace, staging / name, target)
    shutil.rmtree(staging, ignore_errors=True)


def _path_inside(folder: Path, name: str) -> Path:
    """Returns `folder / name`, after removing any link on the way, so that nothing elsewhere is changed."""
    for parent in reversed(Path(name).parents[:-1]):
        if (folder / parent).is_symlink():
            (folder / parent).unlink()
    return folder / name


def _removal_marker(staging: Path, name: str) -> Path:
    return staging / f"{name.replace('/', '.')}.remove"


def _remove_if_empty(folder: Path) -> None:
    if not any(folder.iterdir()):
        folder.rmdir()
