"""Finding the text that stands in a corpus more than once, by hashes of its tokens."""

from collections.abc import Iterator
from itertools import takewhile

import numpy as np
from numpy.typing import NDArray

from bertsmith.corpus.token_cache import Corpus
from bertsmith.indexing import Ints

Hashes = NDArray[np.uint64]

# A shorter sentence, such as "Thank you.", is a copy only if its neighbours are copies too.
_DISTINCTIVE_TOKENS = 16
_CHUNK_TOKENS = 2**18
_ODD = np.uint64(0x9E3779B97F4A7C15)


def _mixed(values: Hashes) -> Hashes:
    """Spreads each bit over the whole number, so that sums of the results do not collide."""
    for _ in range(2):
        values = values * _ODD
        values ^= values >> np.uint64(32)
    return values


def _hashes_in_place(values: NDArray[np.integer], edges: Ints, first: int) -> Hashes:
    """Hashes each value with its place in its group. The values start at `first`, and groups at `edges`."""
    clipped = np.clip(edges, first, first + len(values))
    places = np.arange(first, first + len(values)) - np.repeat(edges[:-1], np.diff(clipped))
    return _mixed(values.astype(np.uint64) + ((places.astype(np.uint64) + np.uint64(1)) << np.uint64(32)))


def _sentence_hashes(corpus: Corpus, start: int, end: int) -> Hashes:
    edges = corpus.sentence_edges[start : end + 1]
    tokens = corpus.tokens[edges[0] : edges[-1]]
    return np.add.reduceat(_hashes_in_place(tokens, edges, int(edges[0])), edges[:-1] - edges[0])


def _chunks(corpus: Corpus) -> Iterator[tuple[int, int]]:
    """Ranges of sentences, so that memory does not grow with the corpus."""
    start = 0
    while start < corpus.sentences:
        end = int(corpus.sentence_edges.searchsorted(corpus.sentence_edges[start] + _CHUNK_TOKENS))
        end = min(end, corpus.sentences)
        yield start, end
        start = end


def sentence_keys(corpus: Corpus, start: int, end: int) -> Hashes:
    """A number for each of these sentences, which is equal for copies."""
    first, past = max(start - 1, 0), min(end + 1, corpus.sentences)
    hashes = _sentence_hashes(corpus, first, past)
    documents = corpus.document_edges.searchsorted(np.arange(first, past), side="right") - 1
    same_document = documents[1:] == documents[:-1]

    with_neighbours = hashes.copy()
    with_neighbours[1:] += _mixed(hashes[:-1]) * same_document
    with_neighbours[:-1] += _mixed(_mixed(hashes[1:])) * same_document
    lengths = np.diff(corpus.sentence_edges[first : past + 1])
    stands_alone = (lengths >= _DISTINCTIVE_TOKENS) & ~corpus.is_pair[documents]
    return np.where(stands_alone, hashes, with_neighbours)[start - first : end - first]


def all_sentence_keys(corpus: Corpus, most: int) -> Hashes:
    """The keys of the corpus's first sentences, up to `most`."""
    chunks = takewhile(lambda chunk: chunk[0] < most, _chunks(corpus))
    return np.concatenate([sentence_keys(corpus, start, end) for start, end in chunks])[:most]


def find_copies(corpus: Corpus, keys: Hashes) -> tuple[Ints, Hashes]:
    """All the sentences that have one of these keys, and the key of each."""
    wanted = np.unique(keys)
    sentences, their_keys = [], []
    for start, end in _chunks(corpus):
        chunk_keys = sentence_keys(corpus, start, end)
        nearest = wanted[wanted.searchsorted(chunk_keys) % len(wanted)]
        found = np.flatnonzero(nearest == chunk_keys)
        sentences.append(start + found)
        their_keys.append(chunk_keys[found])
    return np.concatenate(sentences), np.concatenate(their_keys)


def count_repeated_documents(corpus: Corpus) -> int:
    """How many documents are a copy of an earlier one."""
    totals = np.zeros(corpus.documents, np.uint64)
    for start, end in _chunks(corpus):
        documents = corpus.document_edges.searchsorted(np.arange(start, end), side="right") - 1
        edges = corpus.document_edges[documents[0] : documents[-1] + 2]
        np.add.at(totals, documents, _hashes_in_place(_sentence_hashes(corpus, start, end), edges, start))
    totals.sort()
    return int((totals[1:] == totals[:-1]).sum())
