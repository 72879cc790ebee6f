"""Atomic writes, after which a reader sees the old file or the whole new one, and the file that -o names."""

import json
import os
import shutil
import stat
import sys
import time
from collections.abc import Callable, Collection, Iterator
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
    CONFIG_FILE,
    MODULES_FILE,
    PARTIAL_SUFFIX,
    RECORD_FILE,
    SETTINGS_PATTERNS,
    STANDARD_OUTPUT,
    WEIGHT_PATTERNS,
    WEIGHTS_FILE,
    real_path,
    register_output,
    user_path,
)
from bertsmith.notes import option, warn
from bertsmith.options import AnyPath

# These stand for a stream that is already open, even if the shell has pointed it at a regular file.
_OPEN_STREAMS = ("/dev/stdout", "/dev/stderr", "/dev/fd/*", "/proc/*/fd/*")
_MAX_LINKS = 40  # as in Linux
_SECONDS_FOR_A_READER = 5


def once_closed(change: Callable[..., object], *paths: Path) -> None:
    """Renames or removes a file. Windows refuses that while a virus scanner or another reader has it open."""
    deadline = time.monotonic() + _SECONDS_FOR_A_READER
    while sys.platform == "win32" and time.monotonic() < deadline:
        with suppress(PermissionError):
            change(*paths)
            return
        time.sleep(0.05)
    change(*paths)


def remove(path: Path) -> None:
    """Removes a file or a folder, if it is there. A link is removed, and not what it leads to."""
    if path.is_dir() and not path.is_symlink():
        once_closed(shutil.rmtree, path)
    elif os.path.lexists(path):
        once_closed(Path.unlink, path)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary path, which replaces `path` atomically if the block succeeds. Mode and owner are kept."""
    partial = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL_SUFFIX}")
    try:
        partial.touch()
        wanted = (path if path.exists() else partial).stat()
        _copy_permissions(wanted, partial)  # before it holds anything private
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        _copy_permissions(wanted, partial)  # safetensors puts a file of its own there
        once_closed(Path.replace, partial, path)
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


@dataclass(frozen=True)
class OutputFile:
    """The file that -o names. It is checked before the work, and replaced only by a complete file."""

    path: Path  # as the user named it, which may be a link

    @staticmethod
    def checked(given: AnyPath, suffixes: Collection[str] = ()) -> "OutputFile":
        """Refuses a path that must not or cannot be written. With `suffixes`, it has to end in one of them."""
        path = user_path(given)
        if suffixes and path == STANDARD_OUTPUT:
            raise InputError(f"This writes a file that ends in {' or '.join(suffixes)}, which cannot go to stdout.")
        if not _is_stream(path):
            _check_name(path, suffixes)
            register_output(path)
            _check_permissions(path)
        elif path != STANDARD_OUTPUT and os.path.isfile(path):  # the shell has pointed the stream at a file
            register_output(path)
        return OutputFile(path)

    @contextmanager
    def writing(self) -> Iterator[IO[bytes]]:
        """Yields a temporary file, which becomes the output if the block succeeds.

        The temporary file has no name, so the system removes it even if the process is killed.
        """
        is_stream = _is_stream(self.path)
        try:
            with TemporaryFile(dir=None if is_stream else real_path(self.path).parent) as draft:
                yield draft
                draft.seek(0)
                if self.path == STANDARD_OUTPUT:
                    sys.stdout.flush()
                    shutil.copyfileobj(draft, sys.stdout.buffer)
                    sys.stdout.buffer.flush()
                elif is_stream:
                    with self.path.open("ab") as stream:
                        shutil.copyfileobj(draft, stream)
                else:
                    self._replace_with(draft)
        except BrokenPipeError:
            raise  # the reader, such as `head`, has closed the pipe
        except OSError as error:
            raise InputError(f"Cannot write {self.path}: {error.strerror or error}.") from None

    def _replace_with(self, draft: IO[bytes]) -> None:
        target = real_path(self.path)
        existed = target.exists()
        try:
            _copy_atomically(draft, target)
        except PermissionError:
            # On Windows, Excel may have opened the file since the work began.
            names = (target.with_stem(f"{target.stem} ({number})") for number in count(2))
            spare = next(name for name in names if not name.exists())
            _copy_atomically(draft, spare)
            raise InputError(
                f"Cannot replace {self.path}, which another program may have open. The result is in {spare}."
            ) from None
        if existed:
            warn(f"Replaced the earlier {self.path}.")
        for leftover in target.parent.glob(f".{escape(target.name)}.[0-9]*{PARTIAL_SUFFIX}"):
            with suppress(OSError):
                leftover.unlink()


def _copy_atomically(source: IO[bytes], path: Path) -> None:
    source.seek(0)
    with replacing(path) as partial, partial.open("wb") as file:
        shutil.copyfileobj(source, file)


def _is_stream(path: Path) -> bool:
    """Whether the path is stdout, a device or a pipe. A stream is written into, and never replaced."""
    if path == STANDARD_OUTPUT or (os.path.exists(path) and not (path.is_file() or path.is_dir())):
        return True
    for _ in range(_MAX_LINKS):
        if any(fnmatch(os.path.normpath(path.absolute()), pattern) for pattern in _OPEN_STREAMS):
            return True
        if not os.path.islink(path):  # noqa: PTH114, as Path raises for a name that is too long
            break
        path = path.parent / path.readlink()
    return False


def _check_name(path: Path, suffixes: Collection[str]) -> None:
    target, output = real_path(path), option("output")
    if os.path.islink(target):  # noqa: PTH114
        raise InputError(f"{path} is a link that leads in a circle. Give {output} another name.")
    if os.path.isdir(target) or not os.path.isdir(target.parent):
        raise InputError(f"{output} takes the name of a file in a folder that exists, not {path}.")
    if suffixes and path.suffix.lower() not in suffixes:
        raise InputError(f"{output} takes a file that ends in {' or '.join(suffixes)}, not {path.name}.")
    if _belongs_to_a_model(path.absolute()) or _belongs_to_a_model(target):
        raise InputError(f"{path} is one of a model's own files. Give {output} another name.")


def _belongs_to_a_model(path: Path) -> bool:
    patterns = (*WEIGHT_PATTERNS, *SETTINGS_PATTERNS, "*.onnx", "metrics.jsonl", "report.html")
    if not any(fnmatch(path.name.lower(), pattern) for pattern in patterns):
        return False
    folder = path.parent
    if (folder.parent / MODULES_FILE).exists() and path.name in (CONFIG_FILE, WEIGHTS_FILE):
        return True
    has_weights = any(any(folder.glob(pattern)) for pattern in WEIGHT_PATTERNS)
    return (folder / RECORD_FILE).exists() or (has_weights and any(folder.glob("*config.json")))


def _check_permissions(path: Path) -> None:
    target, output = real_path(path), option("output")
    if not os.access(target.parent, os.W_OK):
        raise InputError(f"Cannot write in {target.parent}. Give {output} a file in another folder.")
    if not os.path.exists(target):
        return
    # Root could write a read-only file, so the mode is checked too.
    if not path.stat().st_mode & (stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH):
        raise InputError(f"{path} is read-only. Give {output} another name, or make the file writable.")
    try:
        path.open("r+b").close()
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror}. "
            f"If a program such as Excel has it open, close it. Otherwise give {output} another name."
        ) from None
