"""The cache: a folder of entries that are private to the user, checked before use, and bounded in size.

An entry is a folder. Its manifest has its size, its checksum, and the user's files that it was made from.
Whoever writes or removes an entry holds the lock file beside it, and whoever reads one holds an `Entry`.
"""

import json
import os
import re
import shutil
import sys
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from filelock import FileLock, Timeout
from platformdirs import user_cache_path

from bertsmith.errors import InputError
from bertsmith.files.atomic import PARTIAL_SUFFIX
from bertsmith.files.paths import hash_values
from bertsmith.notes import note

if sys.platform != "win32":
    import fcntl

Write = Callable[[Path], None]

_DEFAULT_GB = 20
_MANIFEST, _IN_USE = ".manifest", ".in-use"
_NAME = re.compile(rf"(?P<kind>[a-z_]+)(-[0-9a-f]{{16}})?-[0-9a-f]{{32}}({re.escape(PARTIAL_SUFFIX)})?")
# BERTSMITH_CACHE may be any folder, so a name does not make an entry ours. The last two mark those of release 0.1.
_MARKS = (_IN_USE, "sizes.json", "vectors")
_USER = 0 if sys.platform == "win32" else os.getuid()
_MOST_SOURCES = 1000
_MOST_OPEN_ENTRIES = 128  # each takes a file descriptor
_CHUNK = 2**20


class Entry:
    """An entry in use. No process evicts it while this object lives."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        _in_use.append(str(folder))
        weakref.finalize(self, _in_use.remove, str(folder))
        with suppress(OSError):  # the entry may be absent or read-only, or its file system may have no locks
            if len(_in_use) <= _MOST_OPEN_ENTRIES:
                descriptor = os.open(folder / _IN_USE, os.O_RDONLY)
                weakref.finalize(self, os.close, descriptor)
                if sys.platform != "win32":  # there, an open file is enough to hold its folder
                    fcntl.flock(descriptor, fcntl.LOCK_SH)
            os.utime(folder / _IN_USE)

    def __truediv__(self, name: str) -> Path:
        return self.folder / name

    def pinned(self) -> Path:
        """The folder, for a caller that hands out bare paths. It is in use until the process ends."""
        _pinned[self.folder] = self
        return self.folder


_in_use: list[str] = []  # the folder of each `Entry` of this process
_pinned: dict[Path, Entry] = {}


@dataclass(frozen=True)
class _Manifest:
    sources: dict[str, str]  # the state of each file, by its path
    contents: str | None  # their checksum, or None for an entry that grows and checks itself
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
        draft.replace(folder / _MANIFEST)

    @property
    def is_orphan(self) -> bool:
        """An entry that grows outlives edits, since most of it stays valid."""
        if self.contents is None:
            return bool(self.sources) and not any(map(os.path.exists, self.sources))
        return any(_state(path) != state for path, state in self.sources.items())


@dataclass(frozen=True)
class Stored:
    """An entry as the cache lists it."""

    folder: Path
    kind: str
    size: int
    last_used: float
    rebuildable: bool
    is_useless: bool  # its source is gone, or it was never finished


def cache_folder() -> Path:
    return Path(os.environ.get("BERTSMITH_CACHE") or user_cache_path("bertsmith")).expanduser().absolute()


def cache_limit() -> int:
    """In bytes."""
    given = os.environ.get("BERTSMITH_CACHE_GB") or str(_DEFAULT_GB)
    if not re.fullmatch(r"\d{1,9}(\.\d+)?", given):
        raise InputError(f"BERTSMITH_CACHE_GB must be a number of gigabytes, such as 50, not {given[:40]!r}.")
    return round(float(given) * 10**9)


def cached(kind: str, key: str, build: Write, sources: Iterable[Path] = (), tidies: bool = True) -> Entry:
    """The entry that `build` filled for this key from the files `sources`. A damaged one is built again.

    Without `tidies`, the caller calls `tidy` once it holds all the entries that it needs.
    """
    folder = _folder_of(kind, key)
    states = _states(sources)
    entry = Entry(folder)
    if not (manifest := _verified(folder)):
        with locked(folder):
            if not (manifest := _verified(folder)):  # another process may have built it
                manifest = _build(folder, build, _Manifest(states, ""))
            entry = Entry(folder)
        if tidies:
            tidy()
    if manifest.sources != states:  # the same bytes, moved or saved again
        with suppress(OSError):
            replace(manifest, sources=states).write(folder)
    return entry


def growing(kind: str, key: str, sources: Iterable[Path], is_mostly_stale: Callable[[Path], bool]) -> Entry:
    """An entry that its user appends to and checks. If it has outgrown the cache on stale data, it starts anew."""
    folder = _folder_of(kind, key)
    wanted = _Manifest(dict.fromkeys(_states(sources), ""), None)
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


def entries_of(kind: str) -> Iterator[Entry]:
    return (Entry(folder) for folder in sorted(cache_folder().glob(f"{kind}-*")) if _is_ours(folder))


def keep(kind: str, key: str, write: Write) -> None:
    """Stores or replaces an entry that cannot be built again. `write` fills its folder."""
    folder = _folder_of(kind, key)
    with locked(folder):
        _build(folder, write, _Manifest({}, "", rebuildable=False))
    tidy()


def kept(kind: str, key: str) -> Path | None:
    """The folder that `keep` stored, or None if it is absent or damaged."""
    entry = Entry(_folder_of(kind, key))
    return entry.folder if _verified(entry.folder) else None


def stored_entries() -> list[Stored]:
    """Least recently used first."""
    found = []
    for folder in cache_folder().glob("*-*"):
        with suppress(OSError):  # another process may remove it meanwhile
            if _is_ours(folder):
                found.append(_describe(folder))
    return sorted(found, key=lambda stored: stored.last_used)


def tidy() -> None:
    """Drops the entries whose source is gone, and then the least recently used until the cache is in its limit."""
    limit = cache_limit()
    left = []
    for stored in stored_entries():
        if stored.is_useless:
            _pinned.pop(stored.folder, None)
        if not (stored.is_useless and _remove(stored.folder)):
            left.append(stored)
    _evict([stored for stored in left if stored.rebuildable], sum(stored.size for stored in left) - limit)
    # One large corpus in use must not push out what cannot be built again.
    lasting = [stored for stored in left if not stored.rebuildable]
    _evict(lasting, sum(stored.size for stored in lasting) - limit)


def clear_cache() -> list[Stored]:
    """Removes every entry that is not in use, and returns those."""
    _pinned.clear()
    return [stored for stored in stored_entries() if _remove(stored.folder)]


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Makes this process the entry's one writer."""
    lock = _lock_of(folder)
    try:
        folder.parent.mkdir(0o700, parents=True, exist_ok=True)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            note("Waiting for another process that is writing the same entry of the cache.")
            lock.acquire()
        yield
    except OSError as error:
        raise InputError(
            f"Cannot write the cache in {cache_folder()}: {error.strerror}. Set BERTSMITH_CACHE to another folder."
        ) from None
    finally:
        _release(lock)


def _lock_of(folder: Path) -> FileLock:
    return FileLock(folder.with_suffix(".lock"), mode=0o600)


def _release(lock: FileLock) -> None:
    if lock.is_locked:
        with suppress(OSError):
            Path(lock.lock_file).unlink()
        lock.release()


def _folder_of(kind: str, key: str) -> Path:
    # Users who share the folder cannot read each other's entries, so each has their own.
    return cache_folder() / f"{kind}-{hash_values(_USER, key)[:32]}"


def _is_ours(folder: Path) -> bool:
    if not _NAME.fullmatch(folder.name) or folder.is_symlink():
        return False
    return any(os.path.isfile(folder / mark) for mark in _MARKS)


def _describe(folder: Path) -> Stored:
    kind = folder.name.partition("-")[0]
    manifest = None if folder.suffix else _Manifest.read(folder)
    if manifest is None:
        return Stored(folder, kind, _size(folder), 0, rebuildable=True, is_useless=True)
    size = _size(folder) if manifest.contents is None else manifest.size
    last_used = (folder / _IN_USE).stat().st_mtime
    return Stored(folder, kind, size, last_used, manifest.rebuildable, manifest.is_orphan)


def _build(folder: Path, write: Write, manifest: _Manifest) -> _Manifest:
    partial = folder.with_suffix(PARTIAL_SUFFIX)
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(0o700)
    try:
        (partial / _IN_USE).touch(0o600)
        write(partial)
        for path in _files_in(partial):
            path.chmod(0o600)
        manifest = replace(manifest, contents=_checksum(partial), size=_size(partial))
        manifest.write(partial)
        shutil.rmtree(folder, ignore_errors=True)
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return manifest


def _verified(folder: Path) -> _Manifest | None:
    manifest = _Manifest.read(folder)
    with suppress(OSError):
        if manifest and manifest.contents == _checksum(folder):
            return manifest
    return None


def _files_in(folder: Path) -> Iterator[Path]:
    """In a fixed order, without the hidden files at the top, which are the cache's own."""
    for parent, subfolders, names in os.walk(folder):
        subfolders.sort()
        is_top = parent == str(folder)
        yield from (Path(parent, name) for name in sorted(names) if not (is_top and name.startswith(".")))


def _checksum(folder: Path) -> str:
    checksum = 0
    for path in _files_in(folder):
        checksum = zlib.crc32(os.fsencode(path)[len(os.fsencode(folder)) :], checksum)
        with path.open("rb", buffering=0) as file:
            while chunk := file.read(_CHUNK):
                checksum = zlib.crc32(chunk, checksum)
    return f"{checksum:08x}"


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in _files_in(folder))


def _states(sources: Iterable[Path]) -> dict[str, str]:
    """A file that was unpacked into the cache stands for its archive."""
    cache = f"{cache_folder()}{os.sep}"
    paths = set()
    unpacked = set()
    for path in (str(source.absolute()) for source in sources):
        name = path.removeprefix(cache).partition(os.sep)[0]
        if path.startswith(cache) and _NAME.fullmatch(name):
            unpacked.add(name)
        else:
            paths.add(path)
    if len(paths) > _MOST_SOURCES:
        paths = set(map(os.path.dirname, paths))  # a folder's time changes when it loses a file
    states = {path: _state(path) for path in sorted(paths)}
    for manifest in filter(None, (_Manifest.read(Path(cache, name)) for name in sorted(unpacked))):
        states |= manifest.sources
    return states


def _state(path: str) -> str:
    try:
        found = Path(path).stat()
    except OSError:
        return "absent"
    return f"{found.st_size} {found.st_mtime_ns}"


def _evict(candidates: list[Stored], excess: int) -> None:
    for stored in candidates:
        if excess > 0 and _remove(stored.folder):
            excess -= stored.size


def _remove(folder: Path) -> bool:
    """False if the entry is being read or written."""
    if str(folder) in _in_use:
        return False
    lock = _lock_of(folder)
    partial = folder.with_suffix(PARTIAL_SUFFIX)
    try:
        lock.acquire(blocking=False)
        with _unread(folder):
            if folder != partial:
                shutil.rmtree(partial, ignore_errors=True)
                folder.rename(partial)  # Windows refuses this while a file in it is open
            shutil.rmtree(partial)
    except OSError:
        return False
    finally:
        _release(lock)
    return True


@contextmanager
def _unread(folder: Path) -> Iterator[None]:
    """Raises `OSError` if another process holds an `Entry` of the folder."""
    if sys.platform == "win32":
        yield
        return
    with (folder / _IN_USE).open("ab") as mark:
        fcntl.flock(mark, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
