"""Writing files so that a reader sees the old one or the new one, never a part."""

import json
import os
import shutil
import stat
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fnmatch import fnmatch
from glob import escape
from itertools import count
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

from bertsmith.errors import InputError
from bertsmith.files.paths import (
    RECORD_FILE,
    SETTINGS_FILES,
    STANDARD_OUTPUT,
    WEIGHT_PATTERNS,
    WEIGHTS_FILE,
    user_path,
    will_write,
)
from bertsmith.notes import warn
from bertsmith.options import AnyPath

PARTIAL_SUFFIX = ".partial"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a temporary path to write. If the block ends well it becomes `path`, keeping its mode and owner."""
    partial = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL_SUFFIX}")
    try:
        partial.touch()
        wanted = (path if path.exists() else partial).stat()
        _copy_permissions(wanted, partial)  # before it holds anything private
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        _copy_permissions(wanted, partial)  # safetensors puts a file of its own there
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _copy_permissions(source: os.stat_result, path: Path) -> None:
    # Only root may give a file away, and some file systems have neither owners nor modes.
    if sys.platform != "win32":
        with suppress(OSError):
            os.chown(path, -1, source.st_gid)
            os.chown(path, source.st_uid, -1)
    with suppress(OSError):
        path.chmod(stat.S_IMODE(source.st_mode))


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_bytes(text.encode(errors="replace"))


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


# The file that -o names: checked before the work, and replaced only by a complete one.
_MODEL_FILES = (*WEIGHT_PATTERNS, *SETTINGS_FILES, "*.onnx", "metrics.jsonl", "report.html")
# These stand for a stream that is already open, even if the shell has pointed it at a regular file.
_OPEN_STREAMS = ("/dev/stdout", "/dev/stderr", "/dev/fd/*", "/proc/*/fd/*")
_MAX_LINKS = 40  # as in Linux
_WRITE_BITS = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH


@dataclass(frozen=True)
class OutputFile:
    path: Path  # as the user named it, which may be a link

    @staticmethod
    def checked(given: AnyPath, suffixes: Collection[str] = ()) -> "OutputFile":
        """With `suffixes`, a slip of the hand cannot replace a file of another kind."""
        output = OutputFile(user_path(given))
        if suffixes and output.path == STANDARD_OUTPUT:
            raise InputError(f"-o takes a file that ends in {' or '.join(suffixes)} here, and not - for stdout.")
        if output._is_stream:
            if os.path.isfile(output.path) and output.path != STANDARD_OUTPUT:  # the shell points it at a file
                will_write(output.path)
            return output
        path, target = output.path, output._target
        if os.path.islink(target):  # noqa: PTH114, as Path raises for a name that is too long
            raise InputError(f"{path} is a link that leads in a circle. Give -o another name.")
        if os.path.isdir(target) or not os.path.isdir(target.parent):
            raise InputError(f"-o takes the name of a file in a folder that exists, not {path}.")
        if suffixes and path.suffix.lower() not in suffixes:
            raise InputError(f"-o takes a file that ends in {' or '.join(suffixes)}, not {path.name}.")
        if _belongs_to_a_model(path.absolute()) or _belongs_to_a_model(target):
            raise InputError(f"{path} is one of a model's own files. Give -o another name.")
        will_write(path)
        if not os.access(target.parent, os.W_OK):
            raise InputError(f"Cannot write in {target.parent}. Give -o a file in another folder.")
        if os.path.exists(target):
            output._check_may_be_replaced()
        return output

    @property
    def _target(self) -> Path:
        return Path(os.path.realpath(self.path))

    @property
    def _is_stream(self) -> bool:
        """A device or a pipe, which is written into and never replaced."""
        if self.path == STANDARD_OUTPUT:
            return True
        if any(fnmatch(name.as_posix(), pattern) for name in _names_of(self.path) for pattern in _OPEN_STREAMS):
            return True
        return os.path.exists(self.path) and not (self.path.is_file() or self.path.is_dir())

    def _check_may_be_replaced(self) -> None:
        # The system would let root write it, but the missing bit says what its owner wants.
        if not self.path.stat().st_mode & _WRITE_BITS:
            raise InputError(f"{self.path} is read-only. Give -o another name, or make the file writable.")
        try:
            self.path.open("r+b").close()
        except OSError as error:
            raise InputError(
                f"Cannot write {self.path}: {error.strerror}. "
                "If a program such as Excel has it open, close it. Otherwise give -o another name."
            ) from None

    @contextmanager
    def writing(self) -> Iterator[IO[bytes]]:
        """Gives a draft to write, which becomes the output if the block ends well.

        The draft has no name, so the system removes it even if the process is killed.
        """
        try:
            with TemporaryFile(dir=None if self._is_stream else self._target.parent) as draft:
                yield draft
                if self.path == STANDARD_OUTPUT:
                    _copy_to_stdout(draft)
                elif self._is_stream:
                    _copy(draft, self.path, "ab")
                else:
                    self._replace_with(draft)
        except BrokenPipeError:
            raise  # the reader has seen enough
        except OSError as error:
            raise InputError(f"Cannot write {self.path}: {error.strerror or error}.") from None

    def _replace_with(self, draft: IO[bytes]) -> None:
        target = self._target
        existed = target.exists()
        try:
            with replacing(target) as partial:
                _copy(draft, partial, "wb")
        except PermissionError:
            # On Windows, Excel may have opened the file since the work began.
            names = (target.with_stem(f"{target.stem} ({number})") for number in count(2))
            spare = next(name for name in names if not name.exists())
            with replacing(spare) as partial:
                _copy(draft, partial, "wb")
            raise InputError(
                f"Cannot replace {self.path}, which another program may have open. The result is in {spare}."
            ) from None
        if existed:
            warn(f"Replaced the earlier {self.path}.")
        for leftover in target.parent.glob(f".{escape(target.name)}.[0-9]*{PARTIAL_SUFFIX}"):
            with suppress(OSError):
                leftover.unlink()


def _names_of(path: Path) -> Iterator[Path]:
    """The path, and each link's target on the way to its file."""
    for _ in range(_MAX_LINKS):
        yield Path(os.path.normpath(path.absolute()))
        if not os.path.islink(path):  # noqa: PTH114
            return
        path = path.parent / path.readlink()


def _copy(draft: IO[bytes], path: Path, mode: str) -> None:
    draft.seek(0)
    with path.open(mode) as file:
        shutil.copyfileobj(draft, file)


def _copy_to_stdout(draft: IO[bytes]) -> None:
    sys.stdout.flush()
    draft.seek(0)
    shutil.copyfileobj(draft, sys.stdout.buffer)
    sys.stdout.buffer.flush()


def _belongs_to_a_model(path: Path) -> bool:
    folder = path.parent
    if not any(fnmatch(path.name.lower(), pattern) for pattern in _MODEL_FILES):
        return False
    has_weights = any(any(folder.glob(pattern)) for pattern in WEIGHT_PATTERNS)
    is_a_module = (folder.parent / "modules.json").exists() and path.name in ("config.json", WEIGHTS_FILE)
    return (folder / RECORD_FILE).exists() or is_a_module or (has_weights and any(folder.glob("*config.json")))
