"""A model's vectors for a set of documents, through the cache."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache, cached_property
from itertools import islice, tee
from pathlib import Path
from time import monotonic

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bertsmith.checkpoint.folder import TrainedBert
from bertsmith.errors import InputError
from bertsmith.files.cache import Entry, appendable_entry, entries_of_kind, locked, prune_cache
from bertsmith.files.paths import Stamp, hash_values
from bertsmith.indexing import Ints, positions_within
from bertsmith.inference.engine import Engine
from bertsmith.inference.optimize import optimize_for_inference
from bertsmith.notes import counted, note, warn
from bertsmith.runtime.hardware import Hardware
from bertsmith.search.nearest import BLOCK_WINDOWS, Block, Floats
from bertsmith.search.old_documents import DIGEST, Documents
from bertsmith.search.scoring import SearchEncoder
from bertsmith.text.readability import check_readable, why_unreadable
from bertsmith.text.tokenizer import Tokenizer

# The vectors of documents on disk, found by the digest of their text.
#
# An entry is for one model and one source. Its two files only grow. `vectors` has a row of float32 for each window.
# `texts` has a record for each text, which is written after its vectors and has checksums of both. So a kill or
# damage costs only the texts that it touches: they are embedded and appended again, and the later record counts.
_TEXTS, _VECTORS = "texts", "vectors"
_RECORD = np.dtype(
    [("digest", DIGEST), ("first_row", "<i8"), ("windows", "<i8"), ("vectors_sum", "<u8"), ("own_sum", "<u8")]
)
_FLOAT = np.dtype("<f4")
_SECONDS_BETWEEN_WRITES = 10
# An index up to this size stays in memory. A larger one is read from disk for each batch of queries.
_MOST_BYTES_KEPT = 2**28

Records = NDArray[np.void]
Digests = NDArray[np.bytes_]
# Gives each text's vectors [W, D]. Zeros stand for a text that is never a hit.
EmbedTexts = Callable[[Iterable[str]], Iterator[Floats]]


def index_of(documents: Documents, model_key: str, width: int, embed: EmbedTexts) -> "VectorIndex":
    """Embeds the documents that it has not seen. `model_key` stands for all else that vectors depend on."""

    def is_mostly_stale(folder: Path) -> bool:
        return len(_records(folder, width)) > 2 * len(documents)

    kind = f"vectors-{hash_values(model_key)[:16]}"
    entry = appendable_entry(kind, hash_values(documents.origin), documents.files, is_mostly_stale)
    index = VectorIndex(entry, width, documents.digests)
    is_whole = bool(index.is_sound.all())
    if not is_whole:
        with locked(entry.folder):
            if Stamp.of(entry / _VECTORS) != index.stamp:  # another process has added some
                index = VectorIndex(entry, width, documents.digests)
            missing = np.flatnonzero(~index.is_sound)
            del index  # frees its vectors
            _add(entry, kind, width, documents, missing, embed)
        index = VectorIndex(entry, width, documents.digests)
        if not index.is_sound.all():
            raise InputError(f"{entry.folder} lost vectors as they were written. Check its disk, and try again.")
    if documents.files or not is_whole:
        prune_cache()
    return index


def _add(entry: Entry, kind: str, width: int, documents: Documents, missing: Ints, embed: EmbedTexts) -> None:
    """Copies the vectors that the model has for another source, and embeds the rest."""
    _, distinct = np.unique(documents.digests[missing], return_index=True)
    missing = missing[np.sort(distinct)]
    for other in entries_of_kind(kind):
        if len(missing) and other.folder != entry.folder:
            found = VectorIndex(other, width, documents.digests[missing])
            for numbers in found.in_blocks(np.flatnonzero(found.is_sound)):
                _append(entry, documents.digests[missing[numbers]], found.block_of(numbers))
            missing = missing[~found.is_sound]
    if not len(missing):
        return
    known = len(np.unique(documents.digests)) - len(missing)
    embedded = embed(documents.texts(missing))
    note(f"Embedding {counted(len(missing), 'document')}{f'; the cache has {known:,} more' if known else ''}.")
    for batch in _in_batches(embedded):
        numbers, missing = missing[: len(batch)], missing[len(batch) :]
        _append(entry, documents.digests[numbers], Block.of(batch))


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


def _append(entry: Entry, digests: Digests, block: Block) -> None:
    vectors = np.ascontiguousarray(block.vectors, _FLOAT)
    records = np.zeros(len(digests), _RECORD)
    records["digest"] = digests
    records["first_row"] = _append_rows(entry / _VECTORS, vectors) + block.starts
    records["windows"] = block.windows
    records["vectors_sum"] = np.add.reduceat(_checksums(vectors), block.starts)
    records["own_sum"] = _own_sums(records)
    _append_rows(entry / _TEXTS, records)


def _append_rows(path: Path, rows: NDArray[np.generic]) -> int:
    """Returns the number of the first. A row that a crash left unfinished is written over."""
    path.touch(0o600)
    with path.open("r+b") as file:
        first_row = file.seek(0, os.SEEK_END) // rows[0].nbytes
        file.seek(first_row * rows[0].nbytes)
        file.write(rows.tobytes())
    return first_row


def _checksums(rows: NDArray[np.generic]) -> NDArray[np.uint64]:
    """A weighted sum of each row's words, which any flipped bit changes. It is several times as fast as a CRC."""
    words = rows.view("<u8" if rows.shape[1] * rows.itemsize % 8 == 0 else "<u4")
    return np.einsum("ij,j", words, _weights(words.shape[1]))


@cache
def _weights(count: int) -> NDArray[np.uint64]:
    """Odd, so that no product loses a bit."""
    return np.cumprod(np.full(count, 0x9E3779B97F4A7C15, np.uint64), dtype=np.uint64)


def _own_sums(records: Records) -> NDArray[np.uint64]:
    return _checksums(records.view("<u8").reshape(-1, _RECORD.itemsize // 8)[:, :-1])


def _records(folder: Path, width: int) -> Records:
    """Those that are whole, latest first."""
    try:
        records = np.fromfile(folder / _TEXTS, _RECORD, (folder / _TEXTS).stat().st_size // _RECORD.itemsize)
        rows = (folder / _VECTORS).stat().st_size // (width * _FLOAT.itemsize)
    except OSError:
        return np.empty(0, _RECORD)
    is_whole = (records["own_sum"] == _own_sums(records)) & (records["windows"] > 0)
    return records[is_whole & (records["first_row"] + records["windows"] <= rows)][::-1]


def _records_of(digests: Digests, stored: Records) -> Records:
    """The first record of each digest, or one with no windows."""
    if not len(stored):
        return np.zeros(len(digests), _RECORD)
    order = stored["digest"].argsort(kind="stable")
    found = stored[order[np.searchsorted(stored["digest"][order], digests).clip(max=len(stored) - 1)]]
    found["windows"][found["digest"] != digests] = 0
    return found


class VectorIndex:
    """The vectors of one set of documents, in their order."""

    def __init__(self, entry: Entry, width: int, digests: Digests) -> None:
        """Reads them all once, to check them."""
        self._entry = entry
        self._width = width
        self.stamp = Stamp.of(entry / _VECTORS)
        records = _records_of(digests, _records(entry.folder, width))
        self._first_rows = records["first_row"].copy()
        self.windows = records["windows"].copy()  # how many each document has
        self.is_hidden = records["vectors_sum"] == 0
        self.is_sound = self.windows > 0
        self._kept: list[Block] = []
        fits_memory = self.windows.sum() * width * _FLOAT.itemsize <= _MOST_BYTES_KEPT
        for numbers in self.in_blocks(np.flatnonzero(self.is_sound)):
            block = self.block_of(numbers)
            sums = np.add.reduceat(_checksums(block.vectors), block.starts)
            self.is_sound[numbers] = sums == records["vectors_sum"][numbers]
            if fits_memory:
                self._kept.append(block)

    def blocks(self) -> Iterable[Block]:
        return self._kept or map(self.block_of, self.in_blocks(np.arange(len(self.windows))))

    def in_blocks(self, documents: Ints) -> list[Ints]:
        windows = self.windows[documents]
        block_of_document = (np.cumsum(windows) - windows) // BLOCK_WINDOWS
        return np.split(documents, np.flatnonzero(np.diff(block_of_document)) + 1) if len(documents) else []

    def block_of(self, documents: Ints) -> Block:
        windows = self.windows[documents]
        rows = np.repeat(self._first_rows[documents], windows) + positions_within(windows)
        vectors = np.empty((len(rows), self._width), _FLOAT)
        # Documents that were embedded together lie together, and are read at once.
        starts = [0, *(np.flatnonzero(np.diff(rows) != 1) + 1).tolist()]
        with self.stamp.path.open("rb") as file:
            for start, end in zip(starts, [*starts[1:], len(rows)], strict=True):
                file.seek(rows[start] * self._width * _FLOAT.itemsize)
                if file.readinto(vectors[start:end].data) < vectors[start:end].nbytes:
                    raise OSError(f"{self.stamp.path} was cut short while it was in use. Search again.")
        return Block(vectors, windows, np.flatnonzero(self.is_hidden[documents]).tolist())


_FORMAT = 2  # of the cache's files, of how a text is cut into windows, and of which texts are unreadable
_SAMPLED_DOCUMENTS = 1000
_TEXTS_AT_ONCE = 64


class Indexer:
    def __init__(self, stored: TrainedBert, engine: Engine) -> None:
        """`engine` runs the fast copy of `stored`."""
        self._stored = stored
        self.engine = engine

    @staticmethod
    def during_training(model: TrainedBert, hardware: Hardware) -> "Indexer":
        """For the weights as they are now. It shares its vectors with a search by the same weights."""
        hardware = hardware.for_inference()
        return Indexer(model, Engine(optimize_for_inference(model, hardware), hardware, None))

    def index(self, documents: Documents, encoder: SearchEncoder) -> VectorIndex:
        key = hash_values(_FORMAT, self._fingerprint, self.engine.hardware.precision, encoder.document_settings)
        tokenizer = self._stored.tokenizer

        def check() -> None:
            sample = range(0, len(documents), max(1, len(documents) // _SAMPLED_DOCUMENTS))
            check_readable(tokenizer, zip(documents.texts(sample)), documents.name, self._stored.name)

        def embed(texts: Iterable[str]) -> Iterator[Floats]:
            check()
            asked, screened = tee(texts)
            vectors = encoder.embed_documents(asked, replace(self.engine, noun="document").ask)
            pairs = zip(vectors, reasons_of(tokenizer, screened), strict=True)
            return (np.zeros_like(own[:1]) if reason else own for own, reason in pairs)

        index = index_of(documents, key, encoder.width, embed)
        if hidden := int(index.is_hidden.sum()):
            if 2 * hidden > len(documents):
                check()  # they were all in the cache, as part of other documents
            warn(f"{self._stored.name} cannot read {counted(hidden, 'document')}, which no search finds.")
        return index

    @cached_property
    def _fingerprint(self) -> str:
        """Of the model as it is in memory, so that it is the same under any name, and new after any training."""
        model = self._stored
        pooling = model.pooling()
        network = model.head.network if model.head else model.network.bert
        # In training, `seen_tokens` repeats rows of the token table.
        tensors = [tensor for name, tensor in network.state_dict().items() if name != "seen_tokens"]
        for layer in pooling.dense:
            tensors += [layer.weight] if layer.bias is None else [layer.weight, layer.bias]
        return hash_values(
            _hash_tensors(tensors),
            repr(model.network.config),
            model.tokenizer.vocabulary.fingerprint,
            model.tokenizer.vocabulary.settings.get("truncation_side"),
            repr(replace(pooling, dense=(), max_length=None)),  # the length in use is among the documents' settings
            [(layer.activation, layer.normalize_input) for layer in pooling.dense],
        )


def reasons_of(tokenizer: Tokenizer, texts: Iterable[str]) -> Iterator[str | None]:
    """For each text, why it cannot be read, or None."""
    waiting = iter(texts)
    while batch := list(islice(waiting, _TEXTS_AT_ONCE)):
        for text, ids in zip(batch, tokenizer.pieces(batch), strict=True):
            yield why_unreadable(tokenizer, text, ids)


def _hash_tensors(tensors: Iterable[Tensor]) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()
