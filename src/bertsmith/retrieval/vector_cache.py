"""Every text that one model has embedded for search, on disk, found by the text's digest.

An entry has two files, which only grow. `vectors` has a row of float32 for each window. `texts` has a record for
each text, in the same order: its digest, and how many windows it has. Vectors are written first, and a record
counts only if its vectors are all there, so a killed process loses just the texts that it had not yet written.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from time import monotonic

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from bertsmith.data.retrieval.documents import DIGEST, Documents
from bertsmith.disk.cache import cache_folder, writing_cache
from bertsmith.disk.stamps import Stamp
from bertsmith.indexing import Ints, ranks_within
from bertsmith.notes import counted, status
from bertsmith.retrieval.nearest import BLOCK_WINDOWS, Block, Floats

_RECORD = np.dtype([("digest", DIGEST), ("windows", "<i8")])
_FLOAT = np.dtype("<f4")
_SECONDS_BETWEEN_WRITES = 10
# An index up to this size stays in memory. A larger one is read from disk for each batch of queries.
_MOST_BYTES_KEPT = 2**28

# Gives each text's vectors [W, D].
EmbedTexts = Callable[[Iterable[str]], Iterator[Floats]]


class VectorCache:
    def __init__(self, key: str, width: int) -> None:
        """`key` stands for all that a text's vectors depend on."""
        self._folder = cache_folder() / f"vectors-{key[:32]}"
        self._texts = self._folder / "texts"
        self._vectors = self._folder / "vectors"
        self._width = width

    def index(self, documents: Documents, embed: EmbedTexts) -> "VectorIndex":
        """Embeds those of the documents that it has not seen."""
        records = self._records()
        places = _places(documents.digests, records["digest"])
        if (places < 0).any():
            with self._locked():
                self._add_missing(documents, embed)
                records = self._records()
            places = _places(documents.digests, records["digest"])
        first_rows = np.cumsum(records["windows"]) - records["windows"]
        return VectorIndex(self._vectors, self._width, first_rows[places], records["windows"][places])

    def _records(self) -> NDArray[np.void]:
        """Those that are whole."""
        if not (self._texts.is_file() and self._vectors.is_file()):
            return np.empty(0, _RECORD)
        records = np.fromfile(self._texts, _RECORD, self._texts.stat().st_size // _RECORD.itemsize)
        stored_rows = self._vectors.stat().st_size // (self._width * _FLOAT.itemsize)
        is_whole = (records["windows"] > 0) & (np.cumsum(records["windows"]) <= stored_rows)
        return records[np.logical_and.accumulate(is_whole)]

    @contextmanager
    def _locked(self) -> Iterator[None]:
        lock = FileLock(self._folder.with_suffix(".lock"))
        with writing_cache():
            self._folder.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire(blocking=False)
            except TimeoutError:
                status("Waiting for another process that is embedding documents with this model.")
                lock.acquire()
        try:
            yield
        finally:
            lock.release()

    def _add_missing(self, documents: Documents, embed: EmbedTexts) -> None:
        records = self._records()  # another process may have added some
        _, distinct = np.unique(documents.digests, return_index=True)
        distinct.sort()
        missing = distinct[_places(documents.digests[distinct], records["digest"]) < 0]
        if not len(missing):
            return
        known = len(distinct) - len(missing)
        status(
            f"Embedding {counted(len(missing), 'document')}{f'; the cache has {known:,} more' if known else ''}."
        )
        with writing_cache():
            _cut(self._texts, records.nbytes)
            _cut(self._vectors, int(records["windows"].sum()) * self._width * _FLOAT.itemsize)

        written = 0
        for batch in _in_batches(embed(documents.texts(missing))):
            new = np.empty(len(batch), _RECORD)
            new["digest"] = documents.digests[missing[written : written + len(batch)]]
            new["windows"] = list(map(len, batch))
            with writing_cache():
                _append(self._vectors, np.concatenate(batch).astype(_FLOAT).tobytes())
                _append(self._texts, new.tobytes())
            written += len(batch)


def _in_batches(documents: Iterable[Floats]) -> Iterator[list[Floats]]:
    batch: list[Floats] = []
    windows = 0
    started = monotonic()
    for vectors in documents:
        batch.append(vectors)
        windows += len(vectors)
        if windows >= BLOCK_WINDOWS or monotonic() > started + _SECONDS_BETWEEN_WRITES:
            yield batch
            batch = []
            windows = 0
            started = monotonic()
    if batch:
        yield batch


def _places(wanted: NDArray[np.bytes_], stored: NDArray[np.bytes_]) -> Ints:
    """Where each of `wanted` stands in `stored`, or -1."""
    if not len(stored):
        return np.full(len(wanted), -1)
    order = stored.argsort()
    places = order[np.searchsorted(stored[order], wanted).clip(max=len(stored) - 1)]
    return np.where(stored[places] == wanted, places, -1)


def _cut(path: Path, size: int) -> None:
    with path.open("ab") as file:
        if file.tell() > size:
            file.truncate(size)


def _append(path: Path, content: bytes) -> None:
    with path.open("ab") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


class VectorIndex:
    """The vectors of one set of documents, in their order."""

    def __init__(self, path: Path, width: int, first_rows: Ints, windows: Ints) -> None:
        self._path = path
        self.stamp = Stamp.of(path)
        self._width = width
        self._first_rows = first_rows
        self.windows = windows  # how many each document has
        self._kept: list[Block] | None = None

    def blocks(self) -> Iterable[Block]:
        if self._kept is None and self.windows.sum() * self._width * _FLOAT.itemsize <= _MOST_BYTES_KEPT:
            self._kept = list(self._read_blocks())
        return self._kept or self._read_blocks()

    def _read_blocks(self) -> Iterator[Block]:
        block_of_document = (np.cumsum(self.windows) - self.windows) // BLOCK_WINDOWS
        edges = np.flatnonzero(np.diff(block_of_document)) + 1
        for documents in np.split(np.arange(len(self.windows)), edges):
            yield self.block_of(documents)

    def block_of(self, documents: Ints) -> Block:
        windows = self.windows[documents]
        rows = np.repeat(self._first_rows[documents], windows) + ranks_within(windows)
        vectors = np.empty((len(rows), self._width), _FLOAT)
        # Documents that were embedded together lie together, and are read at once.
        starts = [0, *(np.flatnonzero(np.diff(rows) != 1) + 1).tolist()]
        with self._path.open("rb") as file:
            for start, end in zip(starts, [*starts[1:], len(rows)], strict=True):
                file.seek(rows[start] * self._width * _FLOAT.itemsize)
                if file.readinto(vectors[start:end].data) < vectors[start:end].nbytes:
                    raise OSError(f"{self._path} was cut short while it was in use. Search again.")
        return Block(vectors, windows)
