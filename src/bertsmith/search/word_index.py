"""An inverted index of the documents' terms, and their BM25 scores for a query.

The documents are indexed in blocks. Where a block ends depends on the texts alone, so an edit leaves the other
blocks as they were, and they are copied from the cache. A posting is one integer: a term's hash, a document's
number in its block, and the term's count there. A block's postings are sorted, and are read through a memory map.
"""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import count
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bertsmith.files.cache import Entry, cached, entries_of_kind, is_intact
from bertsmith.files.paths import hash_values
from bertsmith.indexing import Ints, positions_within
from bertsmith.notes import Heartbeat
from bertsmith.search.documents import Documents
from bertsmith.search.ranking import Floats, Ranking, WordMatches
from bertsmith.search.terms import codes_of, terms_of

_CACHE_VERSION = 1  # of an entry's files, and of how a text is split into terms
_K1, _B = 1.5, 0.75
_COUNT_BITS, _DOCUMENT_BITS = 9, 14
_TERM_SHIFT = _COUNT_BITS + _DOCUMENT_BITS  # which leaves 40 bits for the hash, beside the sign
_MAX_COUNT, _MAX_BLOCK_DOCUMENTS = 2**_COUNT_BITS - 1, 2**_DOCUMENT_BITS
_BLOCK_BYTES = 2**21  # of text, on average
_DOCUMENT_OVERHEAD = 2**8  # in bytes, so that a block of short texts does not have too many
_MAX_UNCACHED_BYTES = 2**18  # so little text is indexed as fast as it is read from the cache


class _Block(NamedTuple):
    postings: Ints
    lengths: Ints  # of each document, in terms


@dataclass
class WordIndex:
    postings: Ints  # of all the blocks, end to end
    lengths: Ints
    sizes: Ints  # [B, 2]: how many postings and documents each block has
    entry: Entry | None = None  # no process evicts an entry while it is held

    @staticmethod
    def of(documents: Documents) -> "WordIndex":
        """Indexes the blocks that the cache lacks. The caller prunes the cache."""
        cuts = list(_block_cuts(documents))
        if documents.records["size"].sum() <= _MAX_UNCACHED_BYTES:
            blocks = [_index_block(documents.texts(cut)) for cut in cuts]
            postings, lengths = map(np.concatenate, zip(*blocks, strict=True))
            return WordIndex(postings, lengths, np.array([list(map(len, block)) for block in blocks]))
        keys = [f"{_CACHE_VERSION}-{_hash(documents.digests[cut.start : cut.stop].tobytes(), 16)}" for cut in cuts]

        def build(folder: Path) -> None:
            _write_entry(folder, documents, keys, cuts)

        files = [stamp.path for stamp in documents.stamps]
        return WordIndex.read(cached("words", hash_values(keys), build, files, prune=False))

    @staticmethod
    def read(entry: Entry) -> "WordIndex":
        path = entry / "postings"
        postings = np.asarray(np.memmap(path, "<i8", "r")) if path.stat().st_size else np.empty(0, np.int64)
        return WordIndex(postings, np.load(entry / "lengths.npy"), np.load(entry / "sizes.npy"), entry)

    @cached_property
    def _starts(self) -> Ints:
        return self.sizes.cumsum(0) - self.sizes

    @cached_property
    def blocks(self) -> list[_Block]:
        return [
            _Block(self.postings[first : first + postings], self.lengths[document : document + documents])
            for (first, document), (postings, documents) in zip(self._starts, self.sizes, strict=True)
        ]

    @cached_property
    def _saturation(self) -> Floats:
        """The count at which a term gives each document half of its weight."""
        mean_length = self.lengths.mean() or 1
        return (_K1 * (1 - _B + _B * self.lengths / mean_length)).astype(np.float32)

    def match(self, query: str, count: int, hidden: NDArray[np.bool_] | None = None) -> WordMatches:
        """Returns the `count` best documents by Lucene's BM25, and the documents that have a code of the query."""
        terms, codes = terms_of(query), codes_of(query)
        scores = np.zeros(len(self.lengths), np.float32)
        code_scores = np.zeros(len(self.lengths) if codes else 0, np.float32)
        total_weight = 0.0
        for documents, counts in self._look_up(terms):
            weight = self._idf(len(documents))
            total_weight += weight
            scores[documents] += np.float32(weight) * counts / (counts + self._saturation[documents])
        for documents in map(self._with_code, codes):
            code_scores[documents] += self._idf(len(documents)) / self._idf(1)
        if hidden is not None:
            scores[hidden] = 0
        with_code = np.flatnonzero(code_scores)
        with_code = with_code[scores[with_code] > 0]

        found = np.flatnonzero(scores > 0)
        if len(found) > count:
            found = found[scores[found] >= np.partition(scores[found], -count)[-count]]
        best = Ranking(found, scores[found]).best(count)
        # The best score is judged by the geometric mean of two: a match of the whole query, and of one unique term.
        good_score = (total_weight * self._idf(1)) ** 0.5 / (1 + _K1)
        strength = float(best.scores[0]) / good_score if len(found) else 0
        return WordMatches(best, strength, Ranking(with_code, code_scores[with_code]))

    def _with_code(self, code: str) -> Ints:
        """If no document has the code as it is, those with all its parts count: `TX 7311` or `TX-7311-B`."""
        *parts, (exact, _) = self._look_up(terms_of(code) if re.search(r"\d{3}", code) else [code])
        if len(exact) or not parts:
            return exact
        return reduce(np.intersect1d, (documents for documents, _ in parts))

    def _idf(self, frequency: int) -> float:
        """A term that no document has counts as much as the rarest."""
        return float(np.log((len(self.lengths) + 1) / (max(frequency, 1) + 0.5)))

    def _look_up(self, terms: list[str]) -> Iterator[tuple[Ints, Floats]]:
        """Yields for each term the documents that have it, and how often."""
        lowest = _hash_terms(terms)
        bounds = np.stack([lowest, lowest + (2**_TERM_SHIFT - 1)])
        starts = np.array([block.postings.searchsorted(bounds[0]) for block in self.blocks])
        ends = np.array([block.postings.searchsorted(bounds[1], "right") for block in self.blocks])
        first_postings, first_documents = self._starts.T
        for start, size in zip(starts.T, (ends - starts).T, strict=True):
            postings = self.postings[(first_postings + start).repeat(size) + positions_within(size)]
            documents = first_documents.repeat(size) + (postings >> _COUNT_BITS) % _MAX_BLOCK_DOCUMENTS
            yield documents, (postings & _MAX_COUNT).astype(np.float32)


def _hash(content: bytes, size: int) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=size).digest())


def _hash_terms(terms: Iterable[str]) -> Ints:
    """Each term's lowest possible posting."""
    return np.array([_hash(term.encode(), 5) for term in terms], np.int64) << _TERM_SHIFT


def _block_cuts(documents: Documents) -> Iterator[range]:
    """A block ends after a document whose hash is small for its size, or else when it is full."""
    sizes = documents.records["size"] + _DOCUMENT_OVERHEAD
    draws = np.ascontiguousarray(documents.digests).view("<u4")[::4] % _BLOCK_BYTES
    start = 0
    for end in np.union1d(np.flatnonzero(draws < sizes) + 1, [len(documents)]).tolist():
        while start < end:
            fits = sizes[start : min(end, start + _MAX_BLOCK_DOCUMENTS)].cumsum() <= 8 * _BLOCK_BYTES
            stop = start + max(1, int(fits.sum()))
            yield range(start, stop)
            start = stop


def _index_block(texts: Iterable[str]) -> _Block:
    term_ids: defaultdict[str, int] = defaultdict(count().__next__)
    ids: list[int] = []
    ends = [0]
    for text in texts:
        ids += map(term_ids.__getitem__, terms_of(text))
        ends.append(len(ids))
    lengths = np.diff(ends)
    documents = np.arange(len(lengths)).repeat(lengths)
    postings, counts = np.unique(_hash_terms(term_ids)[ids] | documents << _COUNT_BITS, return_counts=True)
    return _Block(postings | counts.clip(max=_MAX_COUNT), lengths)


def _write_entry(folder: Path, documents: Documents, keys: list[str], cuts: list[range]) -> None:
    earlier = _cached_blocks(set(keys))
    heartbeat = Heartbeat("Indexed the words of", "document")
    lengths, sizes = [], []
    with (folder / "postings").open("wb") as file:
        for key, cut in zip(keys, cuts, strict=True):
            index, number = earlier.get(key, (None, 0))
            block = index.blocks[number] if index else _index_block(documents.texts(cut))
            file.write(block.postings.astype("<i8", copy=False).data)
            lengths.append(block.lengths)
            sizes.append(list(map(len, block)))
            heartbeat.add(len(cut))
    np.save(folder / "lengths.npy", np.concatenate(lengths))
    np.save(folder / "sizes.npy", sizes)
    (folder / "keys.json").write_text(json.dumps(keys), "ascii")


def _cached_blocks(wanted: set[str]) -> Mapping[str, tuple[WordIndex, int]]:
    """Finds blocks in the other entries of the cache: for each key, an index and the block's number there."""
    found: dict[str, tuple[WordIndex, int]] = {}
    for entry in entries_of_kind("words"):
        try:
            keys = json.loads((entry / "keys.json").read_bytes())
            new = {key: number for number, key in enumerate(keys) if key in wanted and key not in found}
        except (OSError, ValueError):  # it is unfinished or damaged
            continue
        if new and is_intact(entry):
            index = WordIndex.read(entry)
            found |= {key: (index, number) for key, number in new.items()}
    return found
