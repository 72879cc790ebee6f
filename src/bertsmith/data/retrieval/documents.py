"""Documents that can be looked up by number. Those of files lie in the cache, so that memory holds no text."""

import hashlib
import json
import shutil
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bertsmith.data.options import ReadOptions
from bertsmith.data.retrieval.sources import Document, DocumentSource
from bertsmith.data.skipped import note_skipped
from bertsmith.disk.atomic import write_json
from bertsmith.disk.cache import cached
from bertsmith.disk.json_files import read_object
from bertsmith.disk.paths import hash_files, hash_values
from bertsmith.disk.stamps import Stamp
from bertsmith.errors import InputError
from bertsmith.indexing import Ints
from bertsmith.notes import Heartbeat

DIGEST = np.dtype("S16")
_FORMAT = 1  # of an entry in the cache, and of how files are read into one
_ROWS, _OFFSETS, _DIGESTS, _SUMMARY = "rows.jsonl", "offsets.npy", "digests.npy", "summary.json"


class StoredDocument(NamedTuple):
    row: int  # from 0. A row with no text has a number, and is no document
    text: str
    fields: dict[str, Any]


@dataclass(frozen=True)
class Documents:
    name: str
    open_rows: Callable[[], IO[bytes]]  # a line of JSON for each document
    offsets: Ints  # where each line starts
    digests: NDArray[np.bytes_]  # of each text
    field_names: Sequence[str]
    stamps: Sequence[Stamp] = ()  # of the files that they come from

    def __len__(self) -> int:
        return len(self.offsets)

    def read(self, numbers: Iterable[int] | None = None) -> Iterator[StoredDocument]:
        """These documents, or all."""
        with self.open_rows() as file:
            for number in range(len(self)) if numbers is None else numbers:
                file.seek(self.offsets[number])
                yield StoredDocument(*json.loads(file.readline().decode(errors="surrogatepass")))

    def texts(self, numbers: Iterable[int] | None = None) -> Iterator[str]:
        return (document.text for document in self.read(numbers))

    def subset(self, numbers: Sequence[int]) -> "Documents":
        return replace(self, offsets=self.offsets[numbers], digests=self.digests[numbers])

    @staticmethod
    def of_texts(name: str, texts: Iterable[str]) -> "Documents":
        """Keeps even an empty text, so that each has the number of its place."""
        return _in_memory(name, (StoredDocument(row, text, {}) for row, text in enumerate(texts)))

    @staticmethod
    def of(source: DocumentSource, options: ReadOptions) -> "Documents":
        skipped: Counter[str] = Counter()
        if source.files:
            documents = _from_cache(source, options, skipped)
        else:
            documents = _in_memory(source.name, _with_text(source.read(skipped), skipped))
        note_skipped(skipped)
        if not len(documents):
            raise InputError(f"There is no text to search in {source.name}.")
        return documents


def _with_text(documents: Iterable[Document], skipped: Counter[str]) -> Iterator[StoredDocument]:
    for row, (text, fields) in enumerate(documents):
        if text.strip():
            yield StoredDocument(row, text, dict(fields))
        else:
            skipped["rows with no text"] += 1


def _write_rows(file: IO[bytes], documents: Iterable[StoredDocument]) -> tuple[Ints, NDArray[np.bytes_], list[str]]:
    offsets = array("q")
    digests = bytearray()
    field_names: dict[str, None] = {}
    heartbeat = Heartbeat("Read", "document")
    for document in documents:
        offsets.append(file.tell())
        digests += hashlib.sha256(document.text.encode(errors="surrogatepass")).digest()[: DIGEST.itemsize]
        field_names |= dict.fromkeys(document.fields)
        line = json.dumps([document.row, document.text, _as_json(document.fields)], ensure_ascii=False, default=str)
        file.write(line.encode(errors="surrogatepass") + b"\n")
        heartbeat.add()
    return np.frombuffer(offsets, np.int64), np.frombuffer(digests, DIGEST), list(field_names)


def _as_json(value: Any) -> Any:
    """JSON has no NaN, which is a data frame's missing value, and its keys are strings."""
    if isinstance(value, Mapping):
        return {str(key): _as_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_as_json, value))
    return None if isinstance(value, float) and not np.isfinite(value) else value


def _in_memory(name: str, documents: Iterable[StoredDocument]) -> Documents:
    file = BytesIO()
    offsets, digests, field_names = _write_rows(file, documents)
    return Documents(name, partial(BytesIO, file.getvalue()), offsets, digests, field_names)


def _from_cache(source: DocumentSource, options: ReadOptions, skipped: Counter[str]) -> Documents:
    stamps = list(map(Stamp.of, source.files))

    def build(entry: Path) -> None:
        counts: Counter[str] = Counter()
        with (entry / _ROWS).open("wb") as file:
            offsets, digests, field_names = _write_rows(file, _with_text(source.read(counts), counts))
        for stamp in stamps:
            stamp.check()
        np.save(entry / _OFFSETS, offsets)
        np.save(entry / _DIGESTS, digests)
        write_json(entry / _SUMMARY, {"fields": field_names, "skipped": counts})

    # The entries of one kind are versions of the same files, and only the newest is kept.
    kind = f"documents-{hash_values(source.origin, asdict(options))[:16]}"
    key = hash_values(_FORMAT, hash_files(source.files), list(map(str, source.files)), source.layout)
    entry = cached(kind, key, build)
    for other in entry.parent.glob(f"{kind}-*"):
        if other != entry and not other.suffix:
            shutil.rmtree(other, ignore_errors=True)

    summary = read_object(entry / _SUMMARY)
    skipped.update(summary["skipped"])
    offsets, digests = np.load(entry / _OFFSETS), np.load(entry / _DIGESTS)
    stamps.append(Stamp.of(entry / _ROWS))
    return Documents(source.name, lambda: (entry / _ROWS).open("rb"), offsets, digests, summary["fields"], stamps)
