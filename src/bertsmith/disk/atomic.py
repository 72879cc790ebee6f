"""Writing files so that a reader sees the old one or the new one, never a part."""

import json
import os
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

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
