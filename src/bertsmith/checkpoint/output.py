"""The folder that a command writes to: checked before the work, locked during it, and changed all at once."""

import errno
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

from filelock import Timeout

from bertsmith.checkpoint import staging
from bertsmith.checkpoint.record import MODEL, Record, read_record, write_record
from bertsmith.checkpoint.sbert import SBERT_FILES
from bertsmith.checkpoint.staging import (
    CHECKPOINT_FILES,
    OPTIONAL_TOKENIZER_FILES,
    SEALS,
    STAGING_FOLDER,
    SUCCESSOR_FOLDER,
)
from bertsmith.errors import InputError
from bertsmith.files.model_files import ModelFiles
from bertsmith.files.paths import (
    RECORD_FILE,
    SETTINGS_FILES,
    STANDARD_OUTPUT,
    VOCABULARY_FILES,
    WEIGHT_PATTERNS,
    check_folder,
    one_command,
    user_path,
    will_write,
)
from bertsmith.notes import warn
from bertsmith.options import AnyPath
from bertsmith.task_table import PRETRAINING_TASK

CURVES_FOLDER = "tensorboard"
REPORT_FILE = "report.html"
_SAVED_FILES = (
    *WEIGHT_PATTERNS,
    *SETTINGS_FILES,
    *SBERT_FILES,
    REPORT_FILE,
    "README.md",
    "metrics.jsonl",
    "*.onnx*",
)


@dataclass
class Output:
    folder: Path
    previous: Record | None  # what the folder held when it was claimed
    replaces: str | None  # the kind of thing that the next save replaces
    continues_previous: bool = False
    successor: "Output | None" = None  # where unfinished saves go, so that this folder stays as it is

    @staticmethod
    def read(folder: Path) -> "Output":
        previous = read_record(ModelFiles(str(folder), folder))
        if previous:
            return Output(folder, previous, replaces=previous.kind)
        return Output(folder, None, replaces=MODEL if _holds_something_else(folder) else None)

    def read_successor(self) -> "Output":
        return Output.read(self.folder / SUCCESSOR_FOLDER)

    @property
    def working(self) -> "Output":
        """The output that holds the run until it has finished."""
        return self.successor or self

    @contextmanager
    def saving(self, record: Record) -> Iterator[Path]:
        """Gives an empty folder to write in. Until all of it is written, the output stays as it was."""
        if self.successor and not record.finished:
            with self.successor.saving(record) as folder:
                yield folder
            return

        try:
            self.folder.mkdir(exist_ok=True)
            folder = staging.empty_staging(self.folder)
            yield folder
            staging.mark_for_removal(self.folder, self._outdated_by(record))
            write_record(folder, record)
            staging.move_in(self.folder)
        except OSError as error:
            raise _cannot_save(self.folder, error) from None
        finally:
            if not staging.has_staged_save(self.folder):
                shutil.rmtree(self.folder / STAGING_FOLDER, ignore_errors=True)

        if self.replaces and not self.continues_previous:
            warn(f"Replaced the {self.replaces} that {self.folder} held.")
        self.continues_previous = True

    def _outdated_by(self, record: Record) -> list[str]:
        names: list[str] = []
        if record.finished or not self.continues_previous:
            names += CHECKPOINT_FILES
        if not self.continues_previous:
            # One model's weights beside another's vocabulary would load, and be wrong.
            names += SEALS + OPTIONAL_TOKENIZER_FILES
            # A sentence encoder that is pre-trained further in its own folder keeps its pooling.
            was_fine_tuned = self.previous and self.previous.task != PRETRAINING_TASK
            if was_fine_tuned or record.task != PRETRAINING_TASK:
                names += SBERT_FILES
        if self.successor:
            names.append(SUCCESSOR_FOLDER)
        return names


def _cannot_save(folder: Path, error: OSError) -> InputError:
    if error.errno in (errno.EACCES, errno.EPERM, errno.EBUSY):
        remedy = "Close any program that has its files open, and check that you may write there."
    else:
        remedy = "Check that its disk has room."
    if staging.has_staged_save(folder):
        remedy += " The save itself is whole, and the next command on this folder moves it in."
    return InputError(f"Cannot save to {folder}: {error.strerror}. {remedy}")


@contextmanager
def claim_output(
    output: AnyPath, replaces_any_model: bool = False, starts_from: Iterable[object] = ()
) -> Iterator[Output]:
    """Data that is read while it is claimed is refused if a save would replace it.

    `starts_from` are the models and vocabularies as the user gave them. Each may be this very folder.
    """
    folder = user_path(output)
    if folder == STANDARD_OUTPUT:
        raise InputError("This writes a folder, which cannot go to stdout. Give -o a name in place of -.")
    if not os.fspath(output) or (os.path.exists(folder) and not os.path.isdir(folder)):
        raise InputError(f"The output {os.fspath(output)!r} is not a folder. Give -o the name of a new folder.")

    with ExitStack() as claim:
        claim.enter_context(one_command())
        try:
            if not replaces_any_model and _holds_something_else(folder):
                raise InputError(
                    f"{folder} holds files that bertsmith did not write. Give -o a new or empty folder."
                )
            _refuse_link(folder / SUCCESSOR_FOLDER)
            _check_starts(starts_from, folder)
            will_write(folder, _is_replaced)
            if not folder.exists():
                folder.mkdir(parents=True, exist_ok=True)
                claim.callback(_remove_if_empty, folder)
            claim.enter_context(staging.locked(folder))
            for saved in (folder, folder / SUCCESSOR_FOLDER):
                if staging.has_staged_save(saved):
                    staging.move_in(saved)
            _check_successor(folder / SUCCESSOR_FOLDER)
        except Timeout:
            raise InputError(
                f"Another run is writing to {folder}. Wait for it, or give -o another folder."
            ) from None
        except OSError as error:
            raise InputError(f"Cannot write to {folder}: {error.strerror}. Give -o another folder.") from None
        yield Output.read(folder)


def _is_replaced(path: Path) -> bool:
    """Whether a save may replace or remove what has this path within its folder."""
    if path.parts[0] in (SUCCESSOR_FOLDER, STAGING_FOLDER):
        return True
    depth = len(path.parts)
    return any(fnmatch(path.as_posix(), name) for name in _SAVED_FILES if name.count("/") + 1 == depth)


def _refuse_link(successor: Path) -> None:
    if Path(os.path.realpath(successor)) != Path(os.path.realpath(successor.parent), successor.name):
        raise InputError(f"{successor} is a link, and a run would write over what it leads to. Remove the link.")


def _check_successor(successor: Path) -> None:
    """A run writes over this folder and then removes it, so it may hold only an unfinished run."""
    record = read_record(ModelFiles(str(successor), successor))
    if _holds_something_else(successor) or (record and record.finished):
        raise InputError(
            f"{successor} holds something other than an unfinished run, and a run would write over it. "
            f"Move it out of {successor.parent}."
        )


def _check_starts(starts: Iterable[object], folder: Path) -> None:
    for start in (user_path(start) for start in starts if isinstance(start, str | os.PathLike)):
        if os.path.isdir(start):
            if not is_same_folder(start, folder):
                check_folder([*start.glob("*"), *start.glob("[0-9]_*/*")], folder, _is_replaced)
        elif not (start.name in VOCABULARY_FILES and is_same_folder(start.parent, folder)):
            check_folder([start], folder, _is_replaced)


def _remove_if_empty(folder: Path) -> None:
    if not any(folder.iterdir()):
        folder.rmdir()


def _holds_something_else(folder: Path) -> bool:
    if not os.path.isdir(folder) or (folder / RECORD_FILE).exists() or staging.has_staged_save(folder):
        return False
    # A run draws its curves before its first save.
    names = {path.name for path in folder.iterdir()} - {CURVES_FOLDER, SUCCESSOR_FOLDER}
    return any(not name.startswith(".") for name in names)


def has_successor(output: AnyPath) -> bool:
    return os.path.isdir(user_path(output) / SUCCESSOR_FOLDER)


def is_same_folder(first: object, second: AnyPath) -> bool:
    try:
        return isinstance(first, str | os.PathLike) and user_path(first).samefile(user_path(second))
    except OSError:
        return False
