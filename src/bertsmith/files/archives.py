"""Zip and tar archives. Each is unpacked into the cache once, and is then read as a folder."""

import lzma
import shutil
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO
from zipfile import BadZipFile, ZipFile

from bertsmith.errors import InputError
from bertsmith.files.cache import cached, prune_cache
from bertsmith.files.paths import hash_files, hash_values, register_inputs, walk_folder
from bertsmith.notes import counted, note, warn

# An archive may unpack to the larger of these two.
MAX_UNPACKED_BYTES = 2**30
_MAX_RATIO = 100
_BLOCK_BYTES = 4096  # what even an empty file takes on a disk


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith((".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz"))


def expand_archives(files: list[Path]) -> list[Path]:
    """Returns the files, with each archive replaced by the files in it."""
    found = []
    for path in files:
        found += walk_folder(unpack_archive(path)) if is_archive(path) else [path]
    if any(map(is_archive, files)):
        prune_cache()
    return found


def unpack_archive(archive: Path, quiet: bool = False) -> Path:
    """Returns the folder with the archive's files. It has the archive's name, which messages then show."""
    register_inputs([archive])
    key = hash_values(hash_files([archive]), archive.name)
    entry = cached("unpacked", key, lambda new: _unpack(archive, new / archive.name), [archive], prune=False)
    folder = entry.pinned() / archive.name
    if not quiet:
        note(f"{archive} is unpacked in {folder}.")
    return folder


def _unpack(archive: Path, folder: Path) -> None:
    """Writes only regular files, inside `folder`. The filters of `tarfile` would need Python 3.11.4."""
    limit = max(MAX_UNPACKED_BYTES, _MAX_RATIO * archive.stat().st_size)
    written = skipped = 0
    folder.mkdir()
    try:
        for name, size, content in _members(archive):
            parts = [part for part in name.replace("\\", "/").split("/") if part not in ("", ".")]
            if content is None or not parts or ".." in parts:
                skipped += 1
                continue
            written += max(size, _BLOCK_BYTES)
            if written > limit:
                raise InputError(f"{archive} unpacks to over {limit >> 20:,} MB, which is its limit. Unpack it.")
            # On Windows, a part with a colon would name a drive.
            target = folder.joinpath(*(part.replace(":", "_") for part in parts))
            target.parent.mkdir(parents=True, exist_ok=True)
            with target.open("wb") as file:
                shutil.copyfileobj(content, file, 2**20)
    except (BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, EOFError, RuntimeError, OSError) as error:
        raise InputError(f"Cannot unpack {archive}: {getattr(error, 'strerror', None) or error}.") from None
    if skipped:
        warn(f"Skipped {counted(skipped, 'link or path')} in {archive} that may lead out of it.")


def _members(archive: Path) -> Iterator[tuple[str, int, IO[bytes] | None]]:
    """Yields the name, size and content of each member but folders. A link or a device has no content."""
    if archive.suffix.lower() == ".zip":
        with ZipFile(archive) as zipped:
            for entry in zipped.infolist():
                if not entry.is_dir():
                    with zipped.open(entry) as content:
                        yield entry.filename, entry.file_size, content
        return
    with tarfile.open(archive) as tar:
        for member in tar:
            if not member.isdir():
                yield member.name, member.size, tar.extractfile(member) if member.isfile() else None
