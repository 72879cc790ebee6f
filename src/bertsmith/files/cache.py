"""The cache: a folder of entries that are private to the user, verified before use, and bounded in size.

An entry is a folder. Its manifest has its size, its checksum, and the user's files that it was made from.
A process that writes or removes an entry holds the lock file beside it. One that reads it holds an `Entry`.
"""

import json
import os
import re
import shutil
import sys
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout
from platformdirs import user_cache_path

from bertsmith.errors import InputError
from bertsmith.files.atomic import once_closed
from bertsmith.files.paths import PARTIAL_SUFFIX, Stamp, hash_values
from bertsmith.notes import note

if sys.platform != "win32":
    import fcntl

_MANIFEST = ".manifest"
_IN_USE = ".in-use"  # readers hold a shared lock on it, and its modification time is the entry's last use
_NAME = re.compile(rf"[a-z_]+(-[0-9a-f]{{16}})?-[0-9a-f]{{32}}({re.escape(PARTIAL_SUFFIX)})?")
# BERTSMITH_CACHE may be any folder, so a name alone does not make an entry ours. Release 0.1 wrote the last two.
_MARKERS = (_IN_USE, "sizes.json", "vectors")
_MAX_SOURCES = 1000
_MAX_OPEN_ENTRIES = 128  # each takes a file descriptor

_in_use: list[str] = []  # the folder of each `Entry` of this process
_pinned: dict[Path, "Entry"] = {}


class Entry:
    """An entry in use. No process evicts it while this object lives."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        _in_use.append(str(folder))
        weakref.finalize(self, _in_use.remove, str(folder))
        with suppress(OSError):  # the entry may be absent or read-only, or its file system may have no locks
            if len(_in_use) <= _MAX_OPEN_ENTRIES:
                descriptor = os.open(folder / _IN_USE, os.O_RDONLY)
                weakref.finalize(self, os.close, descriptor)
                if sys.platform != "win32":  # there, an open file is enough to hold its folder
                    fcntl.flock(descriptor, fcntl.LOCK_SH)
            os.utime(folder / _IN_USE)

    def __truediv__(self, name: str) -> Path:
        return self.folder / name

    def pinned(self) -> Path:
        """Returns the folder, for a caller that hands out bare paths. It stays in use until the process ends."""
        _pinned[self.folder] = self
        return self.folder


@dataclass(frozen=True)
class _Manifest:
    sources: dict[str, str]  # the size and modification time of each file, by its path
    contents: str | None  # the checksum, or None for an entry that is appended to and verifies itself
    size: int = 0
    rebuildable: bool = True

    @staticmethod
    def read(folder: Path) -> "_Manifest | None":
        with suppress(OSError, ValueError, TypeError):
            checksum, text = (folder / _MANIFEST).read_bytes().split(b"\n")
            if int(checksum) == zlib.crc32(text):
                return _Manifest(**json.loads(text))
        return None

    def write(self, folder: Path) -> None:
        text = json.dumps(asdict(self)).encode()
        draft = folder / f"{_MANIFEST}.{os.getpid()}"
        draft.touch(0o600)
        draft.write_bytes(b"%d\n%b" % (zlib.crc32(text), text))
        once_closed(Path.replace, draft, folder / _MANIFEST)

    @property
    def is_orphan(self) -> bool:
        if self.contents is None:  # an appendable entry outlives edits to its sources, as most of it stays valid
            return bool(self.sources) and not any(map(os.path.exists, self.sources))
        return any(_file_state(path) != state for path, state in self.sources.items())


class EntryInfo(NamedTuple):
    """An entry as `bertsmith cache` lists it."""

    folder: Path
    kind: str
    size: int
    last_used: float = 0
    rebuildable: bool = True
    is_orphan: bool = True  # its source is gone, or it was never finished


def cache_folder() -> Path:
    return Path(os.environ.get("BERTSMITH_CACHE") or user_cache_path("bertsmith")).expanduser().absolute()


def cache_limit() -> int:
    """Returns the cache's limit in bytes."""
    given = os.environ.get("BERTSMITH_CACHE_GB") or "20"
    if not re.fullmatch(r"\d{1,9}(\.\d+)?", given):
        raise InputError(f"BERTSMITH_CACHE_GB must be a number of gigabytes, such as 50, not {given[:40]!r}.")
    return round(float(given) * 10**9)


def cached(
    kind: str, key: str, build: Callable[[Path], None], sources: Iterable[Path] = (), prune: bool = True
) -> Entry:
    """Returns the entry for this key. If it is absent or damaged, `build` fills it from the files `sources`.

    Without `prune`, the caller calls `prune_cache` once it holds all the entries that it needs.
    """
    folder = _entry_folder(kind, key)
    states = _source_states(sources)
    entry = Entry(folder)
    if not (manifest := _verify(folder)):
        with locked(folder):
            # Another process may have built it meanwhile.
            manifest = _verify(folder) or _build(folder, build, _Manifest(states, ""))
            entry = Entry(folder)
        if prune:
            prune_cache()
    if manifest.sources != states:  # the same bytes, moved or saved again
        with suppress(OSError):
            replace(manifest, sources=states).write(folder)
    return entry


def appendable_entry(
    kind: str, key: str, sources: Iterable[Path], is_mostly_stale: Callable[[Path], bool]
) -> Entry:
    """Returns an entry that the caller appends to and verifies. One that is too large and mostly stale is reset."""
    folder = _entry_folder(kind, key)
    wanted = _Manifest(dict.fromkeys(_source_states(sources), ""), None)
    if _size(folder) > cache_limit() and is_mostly_stale(folder):
        _remove(folder)
    entry = Entry(folder)
    if _Manifest.read(folder) == wanted:
        return entry
    with locked(folder):
        folder.mkdir(0o700, exist_ok=True)
        (folder / _IN_USE).touch(0o600)
        wanted.write(folder)
        return Entry(folder)


def entries_of_kind(kind: str) -> Iterator[Entry]:
    return (Entry(folder) for folder in sorted(cache_folder().glob(f"{kind}-*")) if _is_entry(folder))


def is_intact(entry: Entry) -> bool:
    return _verify(entry.folder) is not None


def store_entry(kind: str, key: str, write: Callable[[Path], None]) -> None:
    """Stores or replaces an entry that cannot be built again. `write` fills its folder."""
    folder = _entry_folder(kind, key)
    with locked(folder):
        _build(folder, write, _Manifest({}, "", rebuildable=False))
    prune_cache()


def find_entry(kind: str, key: str) -> Path | None:
    """Returns the folder of a stored entry, or None if it is absent or damaged."""
    entry = Entry(_entry_folder(kind, key))
    return entry.folder if is_intact(entry) else None


def stored_entries() -> list[EntryInfo]:
    """Returns all entries, the least recently used first."""
    found = []
    for folder in filter(_is_entry, cache_folder().glob("*-*")):
        with suppress(OSError):  # another process may remove it meanwhile
            found.append(_describe(folder))
    return sorted(found, key=lambda stored: stored.last_used)


def prune_cache() -> None:
    """Removes the orphans, and then the least recently used entries until the cache is within its limit."""
    limit = cache_limit()
    left = []
    for stored in stored_entries():
        if stored.is_orphan:
            _pinned.pop(stored.folder, None)
        if not (stored.is_orphan and _remove(stored.folder)):
            left.append(stored)
    _evict([stored for stored in left if stored.rebuildable], sum(stored.size for stored in left) - limit)
    # Counted separately, so that one large corpus in use cannot evict what cannot be built again.
    irreplaceable = [stored for stored in left if not stored.rebuildable]
    _evict(irreplaceable, sum(stored.size for stored in irreplaceable) - limit)


def clear_cache() -> list[EntryInfo]:
    """Removes every entry that is not in use, and returns the removed entries."""
    _pinned.clear()
    return [stored for stored in stored_entries() if _remove(stored.folder)]


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Makes this process the entry's only writer."""
    try:
        folder.parent.mkdir(0o700, parents=True, exist_ok=True)
        with ExitStack() as held:
            try:
                held.enter_context(_lock_entry(folder, timeout=0))
            except Timeout:
                note("Waiting for another process that is writing the same entry of the cache.")
                held.enter_context(_lock_entry(folder, timeout=-1))
            yield
    except OSError as error:
        raise InputError(
            f"Cannot write the cache in {cache_folder()}: {error.strerror}. Set BERTSMITH_CACHE to another folder."
        ) from None


@contextmanager
def hold_lock(lock: FileLock) -> Iterator[None]:
    """Holds a lock, and leaves no lock file behind."""
    with lock:
        try:
            yield
        finally:
            with suppress(OSError):
                Path(lock.lock_file).unlink()


def _lock_entry(folder: Path, timeout: float) -> AbstractContextManager[None]:
    return hold_lock(FileLock(folder.with_suffix(".lock"), timeout, mode=0o600))


def _entry_folder(kind: str, key: str) -> Path:
    # Users who share the cache cannot read each other's entries, so each has their own.
    user = 0 if sys.platform == "win32" else os.getuid()
    return cache_folder() / f"{kind}-{hash_values(user, key)[:32]}"


def _is_entry(folder: Path) -> bool:
    has_marker = any(os.path.isfile(folder / marker) for marker in _MARKERS)
    return has_marker and bool(_NAME.fullmatch(folder.name)) and not folder.is_symlink()


def _describe(folder: Path) -> EntryInfo:
    kind = folder.name.partition("-")[0]
    manifest = None if folder.suffix == PARTIAL_SUFFIX else _Manifest.read(folder)
    if manifest is None:
        return EntryInfo(folder, kind, _size(folder))
    size = _size(folder) if manifest.contents is None else manifest.size
    last_used = (folder / _IN_USE).stat().st_mtime
    return EntryInfo(folder, kind, size, last_used, manifest.rebuildable, manifest.is_orphan)


def _build(folder: Path, write: Callable[[Path], None], manifest: _Manifest) -> _Manifest:
    partial = folder.with_suffix(PARTIAL_SUFFIX)
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(0o700)
    try:
        (partial / _IN_USE).touch(0o600)
        write(partial)
        for path in _content_files(partial):
            path.chmod(0o600)
        manifest = replace(manifest, contents=_checksum(partial), size=_size(partial))
        manifest.write(partial)
        _move_in(partial, folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return manifest


def _move_in(partial: Path, folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    if sys.platform != "win32" or not folder.exists():
        once_closed(Path.rename, partial, folder)
        return
    # The marker of a damaged entry stays while an `Entry` holds it open, and so does its folder.
    for path in partial.iterdir():
        if path.name != _IN_USE:
            once_closed(Path.replace, path, folder / path.name)


def _verify(folder: Path) -> _Manifest | None:
    """Returns the manifest if the entry is complete and undamaged."""
    manifest = _Manifest.read(folder)
    with suppress(OSError):
        if manifest and manifest.contents == _checksum(folder):
            return manifest
    return None


def _content_files(folder: Path) -> Iterator[Path]:
    """Yields the files in a fixed order, without the hidden ones at the top, which are the cache's own."""
    for parent, subfolders, names in os.walk(folder):
        subfolders.sort()
        is_top = parent == str(folder)
        yield from (Path(parent, name) for name in sorted(names) if not (is_top and name.startswith(".")))


def _checksum(folder: Path) -> str:
    checksum = 0
    for path in _content_files(folder):
        checksum = zlib.crc32(os.fsencode(path)[len(os.fsencode(folder)) :], checksum)
        with path.open("rb", buffering=0) as file:
            while chunk := file.read(2**20):
                checksum = zlib.crc32(chunk, checksum)
    return f"{checksum:08x}"


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in _content_files(folder))


def _source_states(sources: Iterable[Path]) -> dict[str, str]:
    """Returns each file's size and modification time. For an unpacked file, they are those of its archive."""
    cache = f"{cache_folder()}{os.sep}"
    paths = set()
    unpacked = set()
    for path in (str(source.absolute()) for source in sources):
        name = path.removeprefix(cache).partition(os.sep)[0]
        if path.startswith(cache) and _NAME.fullmatch(name):
            unpacked.add(name)
        else:
            paths.add(path)
    if len(paths) > _MAX_SOURCES:
        paths = set(map(os.path.dirname, paths))  # a folder's time changes when it loses a file
    states = {path: _file_state(path) for path in sorted(paths)}
    for manifest in filter(None, (_Manifest.read(Path(cache, name)) for name in sorted(unpacked))):
        states |= manifest.sources
    return states


def _file_state(path: str) -> str:
    state = Stamp.of(Path(path)).state
    return f"{state[0]} {state[1]}" if state else "absent"


def _evict(candidates: list[EntryInfo], excess: int) -> None:
    for stored in candidates:
        if excess > 0 and _remove(stored.folder):
            excess -= stored.size


def _remove(folder: Path) -> bool:
    """Removes an entry. Returns False, and leaves it, if it is being read or written."""
    if str(folder) in _in_use:
        return False
    partial = folder.with_suffix(PARTIAL_SUFFIX)
    with suppress(OSError), _lock_entry(folder, timeout=0), ExitStack() as held:
        # Either of these fails if another process holds an `Entry`.
        marker = held.enter_context((folder / _IN_USE).open("ab"))
        if sys.platform == "win32":
            marker.close()
            (folder / _IN_USE).rename(folder / _IN_USE)
        else:
            fcntl.flock(marker, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if folder != partial:
            shutil.rmtree(partial, ignore_errors=True)
            folder.rename(partial)
        shutil.rmtree(partial)
        return True
    return False
