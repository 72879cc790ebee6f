"""A model's vectors for a set of documents. They are cached on disk, and found by the digest of their text.

A cache entry is for one model and one source, and its two files only grow. `vectors` has a row of float32 for each
window. `texts` has a record for each text, which is written after its vectors and has checksums of both. So a kill
or damage costs only the texts that it touches: they are embedded and appended again, and the later record counts.
"""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache, cached_property, partial
from itertools import islice, tee
from pathlib import Path
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray

from bertsmith.checkpoint.folder import TrainedBert
from bertsmith.errors import InputError
from bertsmith.files.cache import Entry, appendable_entry, entries_of_kind, locked, prune_cache
from bertsmith.files.paths import Stamp, hash_values
from bertsmith.indexing import Ints, positions_within
from bertsmith.inference.engine import Engine
from bertsmith.inference.loaded import LoadedModel, optimize_for_inference
from bertsmith.notes import counted, note, warn
from bertsmith.runtime.hardware import Hardware
from bertsmith.search.documents import DIGEST, Documents, Records
from bertsmith.search.ranking import BLOCK_WINDOWS, BiEncoder, Block, Floats, to_blocks
from bertsmith.text.tokenizer import Tokenizer, check_readable, why_unreadable

_CACHE_VERSION = 2  # of an entry's files, of how a text is cut into windows, and of which texts are unreadable
_TEXTS, _VECTORS = "texts", "vectors"
_RECORD = np.dtype(
    [("digest", DIGEST), ("first_row", "<i8"), ("windows", "<i8"), ("vectors_sum", "<u8"), ("record_sum", "<u8")]
)
_FLOAT = np.dtype("<f4")
_SECONDS_BETWEEN_WRITES = 10
# An index up to this size stays in memory. A larger one is read from disk for each batch of queries.
_MAX_BYTES_IN_MEMORY = 2**28
_SAMPLED_DOCUMENTS = 1000
_TEXTS_AT_ONCE = 64

Digests = NDArray[np.bytes_]
# Yields each text's vectors [W, D]. Zeros stand for a text that is never a hit.
EmbedTexts = Callable[[Iterable[str]], Iterator[Floats]]

_indexers: WeakKeyDictionary[LoadedModel, "Indexer"] = WeakKeyDictionary()


class Indexer:
    """Builds one model's indexes."""

    def __init__(self, model: TrainedBert, engine: Engine) -> None:
        """`engine` runs `model`, or its optimized copy."""
        self._model = model
        self.engine = engine

    @staticmethod
    def for_loaded(model: LoadedModel) -> "Indexer":
        """A loaded model keeps its indexer, so that its weights are hashed only once."""
        return _indexers.setdefault(model, Indexer(model.stored, model.engine))

    @staticmethod
    def for_training(model: TrainedBert, hardware: Hardware) -> "Indexer":
        """For the weights as they are now. It shares its vectors with any search by the same weights."""
        hardware = hardware.for_inference()
        return Indexer(model, Engine(optimize_for_inference(model, hardware), hardware, None))

    def index(self, documents: Documents, encoder: BiEncoder) -> "VectorIndex":
        key = hash_values(
            _CACHE_VERSION, self._model_hash, self.engine.hardware.precision, encoder.document_settings
        )
        index = open_index(documents, key, encoder.documents.width, partial(self._embed, documents, encoder))
        if hidden := int(index.is_hidden.sum()):
            if 2 * hidden > len(documents):
                self._check_readable(documents)  # they were all in the cache, as part of other documents
            warn(f"{self._model.name} cannot read {counted(hidden, 'document')}, which no search finds.")
        return index

    def _embed(self, documents: Documents, encoder: BiEncoder, texts: Iterable[str]) -> Iterator[Floats]:
        self._check_readable(documents)
        to_embed, to_check = tee(texts)
        embedded = replace(self.engine, noun="document").predict(zip(to_embed), encoder.documents)
        pairs = zip(embedded, unreadable_reasons(self._model.tokenizer, to_check), strict=True)
        return (np.zeros_like(vectors[:1]) if reason else vectors for vectors, reason in pairs)

    def _check_readable(self, documents: Documents) -> None:
        sample = range(0, len(documents), max(1, len(documents) // _SAMPLED_DOCUMENTS))
        check_readable(self._model.tokenizer, zip(documents.texts(sample)), documents.name, self._model.name)

    @cached_property
    def _model_hash(self) -> str:
        """Of the model as it is in memory, so that it is the same under any name, and new after any training."""
        model = self._model
        pooling = model.pooling()
        network = model.head.network if model.head else model.network.bert
        # In training, `seen_tokens` repeats rows of the token table.
        tensors = [tensor for name, tensor in network.state_dict().items() if name != "seen_tokens"]
        for layer in pooling.dense:
            tensors += [layer.weight] if layer.bias is None else [layer.weight, layer.bias]
        weights = hashlib.sha256()
        for tensor in tensors:
            weights.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
        return hash_values(
            weights.hexdigest(),
            repr(model.network.config),
            model.tokenizer.vocabulary.fingerprint,
            model.tokenizer.vocabulary.settings.get("truncation_side"),
            repr(replace(pooling, dense=(), max_length=None)),  # the length in use is among the document settings
            [(layer.activation, layer.normalize_input) for layer in pooling.dense],
        )


def unreadable_reasons(tokenizer: Tokenizer, texts: Iterable[str]) -> Iterator[str | None]:
    """Yields for each text why it cannot be read, or None."""
    remaining = iter(texts)
    while batch := list(islice(remaining, _TEXTS_AT_ONCE)):
        for text, ids in zip(batch, tokenizer.pieces(batch), strict=True):
            yield why_unreadable(tokenizer, text, ids)


class VectorIndex:
    """The cached vectors of the texts with these digests, in their order."""

    def __init__(self, entry: Entry, width: int, digests: Digests) -> None:
        """Reads all the vectors once, to check them."""
        self.entry = entry  # no process evicts an entry while it is held
        self.width = width
        self.stamp = Stamp.of(entry / _VECTORS)
        records = _look_up(digests, _read_records(entry.folder, width))
        self._first_rows = records["first_row"].copy()
        self.window_counts = records["windows"].copy()
        self.is_hidden = records["vectors_sum"] == 0
        self.is_valid = self.window_counts > 0
        self._in_memory: list[Block] = []
        fits_memory = self.window_counts.sum() * width * _FLOAT.itemsize <= _MAX_BYTES_IN_MEMORY
        for numbers in self.split_into_blocks(np.flatnonzero(self.is_valid)):
            block = self.read_block(numbers)
            self.is_valid[numbers] = _vector_sums(block) == records["vectors_sum"][numbers]
            if fits_memory:
                self._in_memory.append(block)

    def blocks(self) -> Iterable[Block]:
        return self._in_memory or map(self.read_block, self.split_into_blocks(np.arange(len(self.window_counts))))

    def split_into_blocks(self, numbers: Ints) -> list[Ints]:
        counts = self.window_counts[numbers]
        block_of_document = (np.cumsum(counts) - counts) // BLOCK_WINDOWS
        return np.split(numbers, np.flatnonzero(np.diff(block_of_document)) + 1) if len(numbers) else []

    def read_block(self, numbers: Ints) -> Block:
        counts = self.window_counts[numbers]
        rows = np.repeat(self._first_rows[numbers], counts) + positions_within(counts)
        vectors = np.empty((len(rows), self.width), _FLOAT)
        # Documents that were embedded together lie together, and are read at once.
        starts = [0, *(np.flatnonzero(np.diff(rows) != 1) + 1).tolist()]
        with self.stamp.path.open("rb") as file:
            for start, end in zip(starts, [*starts[1:], len(rows)], strict=True):
                file.seek(rows[start] * self.width * _FLOAT.itemsize)
                if file.readinto(vectors[start:end].data) < vectors[start:end].nbytes:
                    raise OSError(f"{self.stamp.path} was cut short while it was in use. Search again.")
        return Block(vectors, counts, np.flatnonzero(self.is_hidden[numbers]).tolist())


def open_index(documents: Documents, model_key: str, width: int, embed: EmbedTexts) -> VectorIndex:
    """Embeds the documents that the cache lacks. `model_key` stands for all else that the vectors depend on."""

    def is_mostly_stale(folder: Path) -> bool:
        return len(_read_records(folder, width)) > 2 * len(documents)

    kind = f"vectors-{hash_values(model_key)[:16]}"
    files = [stamp.path for stamp in documents.stamps]
    source_key = hash_values([str(path.absolute()) for path in documents.given_paths])
    entry = appendable_entry(kind, source_key, files, is_mostly_stale)
    index = VectorIndex(entry, width, documents.digests)
    was_complete = index.is_valid.all()
    if not was_complete:
        with locked(entry.folder):
            if Stamp.of(entry / _VECTORS) != index.stamp:  # another process has added some
                index = VectorIndex(entry, width, documents.digests)
            missing = np.flatnonzero(~index.is_valid)
            del index  # frees its vectors
            _add_vectors(entry, kind, width, documents, missing, embed)
        index = VectorIndex(entry, width, documents.digests)
        if not index.is_valid.all():
            raise InputError(f"{entry.folder} lost vectors as they were written. Check its disk, and try again.")
    if files or not was_complete:
        prune_cache()
    return index


def _add_vectors(
    entry: Entry, kind: str, width: int, documents: Documents, missing: Ints, embed: EmbedTexts
) -> None:
    """Copies the vectors that the model has for another source, and embeds the rest."""
    _, distinct = np.unique(documents.digests[missing], return_index=True)
    missing = missing[np.sort(distinct)]
    for other in entries_of_kind(kind):
        if len(missing) and other.folder != entry.folder:
            found = VectorIndex(other, width, documents.digests[missing])
            for numbers in found.split_into_blocks(np.flatnonzero(found.is_valid)):
                _append(entry, documents.digests[missing[numbers]], found.read_block(numbers))
            missing = missing[~found.is_valid]
    if not len(missing):
        return
    cached = len(np.unique(documents.digests)) - len(missing)
    embedded = embed(documents.texts(missing))
    note(f"Embedding {counted(len(missing), 'document')}{f'; the cache has {cached:,} more' if cached else ''}.")
    for block in to_blocks(embedded, _SECONDS_BETWEEN_WRITES):
        numbers, missing = np.split(missing, [len(block.window_counts)])
        _append(entry, documents.digests[numbers], block)


def _append(entry: Entry, digests: Digests, block: Block) -> None:
    block = block._replace(vectors=np.ascontiguousarray(block.vectors, _FLOAT))
    records = np.zeros(len(digests), _RECORD)
    records["digest"] = digests
    records["first_row"] = _append_rows(entry / _VECTORS, block.vectors) + block.starts
    records["windows"] = block.window_counts
    records["vectors_sum"] = _vector_sums(block)
    records["record_sum"] = _record_sums(records)
    _append_rows(entry / _TEXTS, records)


def _append_rows(path: Path, rows: NDArray[np.generic]) -> int:
    """Returns the number of the first new row. A row that a crash left unfinished is written over."""
    path.touch(0o600)
    with path.open("r+b") as file:
        first_row = file.seek(0, os.SEEK_END) // rows[0].nbytes
        file.seek(first_row * rows[0].nbytes)
        file.write(rows.tobytes())
    return first_row


def _read_records(folder: Path, width: int) -> Records:
    """Returns the intact records, latest first."""
    try:
        records = np.fromfile(folder / _TEXTS, _RECORD, (folder / _TEXTS).stat().st_size // _RECORD.itemsize)
        rows = (folder / _VECTORS).stat().st_size // (width * _FLOAT.itemsize)
    except OSError:
        return np.empty(0, _RECORD)
    is_intact = (records["record_sum"] == _record_sums(records)) & (records["windows"] > 0)
    return records[is_intact & (records["first_row"] + records["windows"] <= rows)][::-1]


def _look_up(digests: Digests, records: Records) -> Records:
    """Returns the first record of each digest, or one with no windows."""
    if not len(records):
        return np.zeros(len(digests), _RECORD)
    order = records["digest"].argsort(kind="stable")
    found = records[order[np.searchsorted(records["digest"][order], digests).clip(max=len(records) - 1)]]
    found["windows"][found["digest"] != digests] = 0
    return found


def _vector_sums(block: Block) -> NDArray[np.uint64]:
    return np.add.reduceat(_checksums(block.vectors), block.starts)


def _record_sums(records: Records) -> NDArray[np.uint64]:
    return _checksums(records.view("<u8").reshape(-1, _RECORD.itemsize // 8)[:, :-1])


def _checksums(rows: NDArray[np.generic]) -> NDArray[np.uint64]:
    """A weighted sum of each row's words, which any flipped bit changes. It is several times as fast as a CRC."""
    words = rows.view("<u8" if rows.shape[1] * rows.itemsize % 8 == 0 else "<u4")
    return np.einsum("ij,j", words, _checksum_weights(words.shape[1]))


@cache
def _checksum_weights(count: int) -> NDArray[np.uint64]:
    """They are odd, so that no product loses a bit."""
    return np.cumprod(np.full(count, 0x9E3779B97F4A7C15, np.uint64), dtype=np.uint64)
