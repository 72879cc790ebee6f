"""Subsets of a tokenized corpus, and its split into training and validation text with no duplicate in both.

A subset is a list of chunks. A chunk is a range of consecutive sentences, and the unit of shuffling and splitting.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile

import numpy as np
from numpy.typing import NDArray

from bertsmith.indexing import Ints
from bertsmith.notes import counted, warn
from bertsmith.pretraining.token_cache import Corpus

Hashes = NDArray[np.uint64]

_MIN_CHUNK_TOKENS, _MAX_CHUNK_TOKENS = 512, 2048
_VALID_FRACTION = 0.05
_MAX_VALID_TOKENS = 2**16
# A smaller corpus needs all of its text, and what it could spare would measure nothing.
MIN_TOKENS_TO_SPLIT = 10_000
# A shorter sentence, such as "Thank you.", is a duplicate only if its neighbours are duplicates too.
_MIN_DISTINCTIVE_TOKENS = 16
_HASH_BATCH_TOKENS = 2**18
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class CorpusPart:
    """A subset of a corpus. Chunk c is the sentences from `starts[c]` up to `ends[c]`, in the corpus's order."""

    corpus: Corpus
    starts: Ints
    ends: Ints

    @staticmethod
    def whole(corpus: Corpus) -> "CorpusPart":
        """All of the corpus, in chunks of about equal size. Only a long document is cut between two."""
        total = len(corpus.tokens)
        size = min(_MAX_CHUNK_TOKENS, max(_MIN_CHUNK_TOKENS, total // 200))
        cuts = np.searchsorted(corpus.sentence_edges, np.arange(0, total, size), side="right") - 1
        documents = corpus.document_of(cuts)
        first, past = corpus.document_edges[documents], corpus.document_edges[documents + 1]
        document_tokens = corpus.sentence_edges[past] - corpus.sentence_edges[first]
        stays_whole = corpus.is_pair[documents] | (document_tokens <= size)
        starts = np.unique(np.where(stays_whole, first, cuts))
        return CorpusPart(corpus, starts, np.append(starts[1:], corpus.sentences))

    @cached_property
    def tokens(self) -> int:
        edges = self.corpus.sentence_edges
        return int((edges[self.ends] - edges[self.starts]).sum())

    @property
    def sentences(self) -> int:
        return int(self._sentences_before[-1])

    def chunk_tokens(self) -> Iterator[Ints]:
        """Yields the token ids of each chunk."""
        edges = self.corpus.sentence_edges
        for start, end in zip(edges[self.starts], edges[self.ends], strict=True):
            yield self.corpus.tokens[start:end]

    def token_counts(self) -> Ints:
        counts = np.zeros_like(self.corpus.counts)
        for ids in self.chunk_tokens():
            np.add.at(counts, ids, 1)
        return counts

    def has(self, sentences: Ints) -> NDArray[np.bool_]:
        chunks = self.starts.searchsorted(sentences, side="right") - 1
        return (chunks >= 0) & (sentences < self.ends[chunks])

    def select(self, chunks: Ints) -> "CorpusPart":
        return CorpusPart(self.corpus, self.starts[chunks], self.ends[chunks])

    def sample(self, tokens: float) -> "CorpusPart":
        """Evenly spaced chunks that hold about this many tokens."""
        return self.select(self.spaced_chunks(tokens))

    def spaced_chunks(self, tokens: float) -> Ints:
        count = min(len(self.starts), max(1, round(len(self.starts) * tokens / self.tokens)))
        return (2 * np.arange(count) + 1) * len(self.starts) // (2 * count)

    def without(self, sentences: Ints) -> "CorpusPart":
        cuts = np.unique(np.concatenate([self.starts, sentences, sentences + 1, self.ends]))
        kept = self.has(cuts[:-1]) & ~np.isin(cuts[:-1], sentences)
        return CorpusPart(self.corpus, cuts[:-1][kept], cuts[1:][kept])

    def without_keys(self, keys: Hashes) -> "CorpusPart":
        """Removes the sentences that have these `sentence_keys`."""
        return self.without(find_sentences(self.corpus, keys)[0]) if len(keys) else self

    def complement(self) -> "CorpusPart":
        starts = np.append(0, self.ends)
        ends = np.append(self.starts, self.corpus.sentences)
        return CorpusPart(self.corpus, starts[starts < ends], ends[starts < ends])

    def by_document(self) -> "CorpusPart":
        """The same sentences, with the chunks also cut where a document ends."""
        edges = self.corpus.document_edges
        starts, ends = [], []
        for start, end in zip(self.starts, self.ends, strict=True):
            inner = edges[edges.searchsorted(start, side="right") : edges.searchsorted(end)]
            starts += [start, *inner]
            ends += [*inner, end]
        return CorpusPart(self.corpus, np.array(starts), np.array(ends))

    def index_of(self, sentence: int) -> int:
        """How many of the subset's sentences come before this sentence of the corpus."""
        chunk = int(self.starts.searchsorted(sentence, side="right")) - 1
        if chunk < 0:
            return 0
        return int(self._sentences_before[chunk] + min(sentence, self.ends[chunk]) - self.starts[chunk])

    def sentence_at(self, index: int) -> tuple[int, int]:
        """The inverse of `index_of`. Returns the sentence, and the end of its chunk."""
        chunk = int(self._sentences_before.searchsorted(index, side="right")) - 1
        return int(self.starts[chunk] + index - self._sentences_before[chunk]), int(self.ends[chunk])

    @cached_property
    def _sentences_before(self) -> Ints:
        return np.concatenate([[0], np.cumsum(self.ends - self.starts)])


def hold_out(corpus: Corpus, fraction: float | None = None) -> tuple[CorpusPart, CorpusPart | None]:
    """Returns the training and the validation text. The split needs no seed, so that any two runs compare."""
    whole = CorpusPart.whole(corpus)
    if repeated := count_duplicate_documents(corpus):
        warn(f"{repeated:,} of the {counted(corpus.documents, 'document')} repeat an earlier one.")
    if fraction and len(whole.starts) > 1:
        chunks = whole.spaced_chunks(fraction * whole.tokens)[: len(whole.starts) - 1]
    elif whole.tokens >= MIN_TOKENS_TO_SPLIT and len(whole.starts) >= 10:
        chunks = whole.spaced_chunks(min(_VALID_FRACTION * whole.tokens, _MAX_VALID_TOKENS))
    else:
        return whole, None

    valid = whole.select(chunks)
    documents = valid.by_document()
    document_keys = [sentence_keys(corpus, *ends) for ends in zip(documents.starts, documents.ends, strict=True)]
    copies, copy_keys = find_sentences(corpus, np.concatenate(document_keys))
    if len(copies) == valid.sentences:
        return whole.select(np.delete(np.arange(len(whole.starts)), chunks)), valid

    # Some of these sentences also stand elsewhere. Their copies must leave the training text too, so a document
    # is held out only if that costs little enough.
    budget = max(valid.tokens, (fraction or _VALID_FRACTION) * whole.tokens)
    keys, key_of_copy = np.unique(copy_keys, return_inverse=True)
    key_costs = np.bincount(key_of_copy, corpus.sentence_edges[copies + 1] - corpus.sentence_edges[copies])
    is_held_out = np.zeros(len(keys), bool)
    chosen: list[int] = []
    spent = 0
    # The order of their hashes is as good as random, and always the same.
    for document in np.argsort([own[0] for own in document_keys], kind="stable"):
        own = np.unique(keys.searchsorted(document_keys[document]))
        cost = key_costs[own[~is_held_out[own]]].sum()
        allowed = budget if chosen else max(budget, whole.tokens / 2)
        if cost > 0 and spent + cost <= allowed:
            chosen.append(document)
            is_held_out[own] = True
            spent += cost
    if not chosen:
        return whole, None

    valid = documents.select(np.sort(chosen))
    train = whole.without(copies[is_held_out[key_of_copy]])
    if dropped := whole.tokens - train.tokens - valid.tokens:
        warn(f"Left {counted(dropped, 'token')} out of training, as they duplicate the held-out text.")
    return train, valid


def sentence_keys(corpus: Corpus, start: int, end: int) -> Hashes:
    """A hash for each sentence of this range, which is equal for duplicates."""
    first, past = max(start - 1, 0), min(end + 1, corpus.sentences)
    hashes = _sentence_hashes(corpus, first, past)
    documents = corpus.document_of(np.arange(first, past))
    same_document = documents[1:] == documents[:-1]

    with_neighbours = hashes.copy()
    with_neighbours[1:] += _mix(hashes[:-1]) * same_document
    with_neighbours[:-1] += _mix(_mix(hashes[1:])) * same_document
    lengths = np.diff(corpus.sentence_edges[first : past + 1])
    is_distinctive = (lengths >= _MIN_DISTINCTIVE_TOKENS) & ~corpus.is_pair[documents]
    return np.where(is_distinctive, hashes, with_neighbours)[start - first : end - first]


def all_sentence_keys(corpus: Corpus, limit: int) -> Hashes:
    """The keys of the corpus's first `limit` sentences."""
    ranges = takewhile(lambda sentences: sentences[0] < limit, _sentence_ranges(corpus))
    return np.concatenate([sentence_keys(corpus, start, end) for start, end in ranges])[:limit]


def find_sentences(corpus: Corpus, keys: Hashes) -> tuple[Ints, Hashes]:
    """Returns all the sentences that have one of these keys, and the key of each."""
    wanted = np.unique(keys)
    sentences, their_keys = [], []
    for start, end in _sentence_ranges(corpus):
        range_keys = sentence_keys(corpus, start, end)
        nearest = wanted[wanted.searchsorted(range_keys) % len(wanted)]
        found = np.flatnonzero(nearest == range_keys)
        sentences.append(start + found)
        their_keys.append(range_keys[found])
    return np.concatenate(sentences), np.concatenate(their_keys)


def count_duplicate_documents(corpus: Corpus) -> int:
    """How many documents repeat an earlier one."""
    hashes = np.zeros(corpus.documents, np.uint64)
    for start, end in _sentence_ranges(corpus):
        documents = corpus.document_of(np.arange(start, end))
        edges = corpus.document_edges[documents[0] : documents[-1] + 2]
        np.add.at(hashes, documents, _positional_hashes(_sentence_hashes(corpus, start, end), edges, start))
    hashes.sort()
    return int((hashes[1:] == hashes[:-1]).sum())


def _sentence_ranges(corpus: Corpus) -> Iterator[tuple[int, int]]:
    """Yields a bounded range of sentences at a time, so that memory does not grow with the corpus."""
    start = 0
    while start < corpus.sentences:
        end = int(corpus.sentence_edges.searchsorted(corpus.sentence_edges[start] + _HASH_BATCH_TOKENS))
        end = min(end, corpus.sentences)
        yield start, end
        start = end


def _sentence_hashes(corpus: Corpus, start: int, end: int) -> Hashes:
    edges = corpus.sentence_edges[start : end + 1]
    tokens = corpus.tokens[edges[0] : edges[-1]]
    return np.add.reduceat(_positional_hashes(tokens, edges, int(edges[0])), edges[:-1] - edges[0])


def _positional_hashes(values: NDArray[np.integer], edges: Ints, first: int) -> Hashes:
    """Hashes each value with its position in its group. The values start at `first`, and the groups at `edges`."""
    clipped = np.clip(edges, first, first + len(values))
    positions = np.arange(first, first + len(values)) - np.repeat(edges[:-1], np.diff(clipped))
    return _mix(values.astype(np.uint64) + ((positions.astype(np.uint64) + np.uint64(1)) << np.uint64(32)))


def _mix(values: Hashes) -> Hashes:
    """Spreads each bit over the whole number, so that sums of the results do not collide."""
    for _ in range(2):
        values = values * _HASH_MULTIPLIER
        values ^= values >> np.uint64(32)
    return values
