"""The cache of prepared corpora, unpacked archives and vectors. It can all be made again, so it may be deleted."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

from bertsmith.disk.atomic import PARTIAL_SUFFIX, write_json
from bertsmith.disk.json_files import read_object
from bertsmith.disk.paths import hash_values
from bertsmith.errors import InputError

_MANIFEST = "sizes.json"


def cache_folder() -> Path:
    return Path(os.environ.get("BERTSMITH_CACHE") or user_cache_path("bertsmith")).expanduser()


def cached(kind: str, key: str, build: Callable[[Path], None]) -> Path:
    """The folder that `build` filled for this key. An entry that is incomplete is built again."""
    entry = cache_folder() / f"{kind}-{key[:32]}"
    if _is_complete(entry):
        return entry
    with writing_cache():
        entry.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(entry.with_suffix(".lock")):
            if not _is_complete(entry):
                _rebuild(entry, build)
    return entry


@contextmanager
def writing_cache() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Cannot write the cache in {cache_folder()}: {error.strerror}. Set BERTSMITH_CACHE to another folder."
        ) from None


def _rebuild(entry: Path, build: Callable[[Path], None]) -> None:
    partial = entry.with_suffix(PARTIAL_SUFFIX)
    for stale in (entry, partial):
        shutil.rmtree(stale, ignore_errors=True)
    partial.mkdir(mode=0o700)
    try:
        build(partial)
        write_json(partial / _MANIFEST, _sizes(partial))
        partial.rename(entry)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _sizes(entry: Path) -> dict[str, int]:
    sizes = {}
    for folder, _, names in os.walk(entry):
        prefix = "".join(f"{part}/" for part in Path(folder).relative_to(entry).parts)
        for name in names:
            sizes[prefix + name] = Path(folder, name).stat().st_size
    sizes.pop(_MANIFEST, None)
    return sizes


def _is_complete(entry: Path) -> bool:
    try:
        return read_object(entry / _MANIFEST).items() <= _sizes(entry).items()
    except (OSError, InputError):
        return False


def keep(kind: str, key: str, write: Callable[[Path], None]) -> None:
    """Stores or replaces an entry that cannot be built again. `write` fills its folder."""
    entry = cache_folder() / f"{kind}-{hash_values(key)[:32]}"
    with writing_cache():
        entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(entry.with_suffix(".lock")):
            _rebuild(entry, write)


def kept(kind: str, key: str) -> Path | None:
    """The folder that `keep` stored, or None if it is absent or damaged."""
    entry = cache_folder() / f"{kind}-{hash_values(key)[:32]}"
    return entry if _is_complete(entry) else None
