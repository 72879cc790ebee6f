"""Dividing a corpus into runs of sentences, which are the unit of shuffling and of holding out."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise, takewhile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bertsmith.indexing import Ints
from bertsmith.notes import counted, warn
from bertsmith.pretraining.token_cache import Corpus

# Finding the text that stands in a corpus more than once, by hashes of its tokens.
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


_RUN_TOKENS = 2048
_SMALL_RUN_TOKENS = 512
_HELD_OUT_SHARE = 0.05
_HELD_OUT_TOKENS = 2**16
# A smaller corpus needs all of its text, and what it could spare would measure nothing.
SMALLEST_TO_SPLIT = 10_000


@dataclass(frozen=True)
class CorpusPart:
    """Some of a corpus. Run r is the sentences from `starts[r]` up to `ends[r]`, in the corpus's order."""

    corpus: Corpus
    starts: Ints
    ends: Ints

    @staticmethod
    def whole(corpus: Corpus) -> "CorpusPart":
        total = len(corpus.tokens)
        size = min(_RUN_TOKENS, max(_SMALL_RUN_TOKENS, total // 200))
        cuts = np.searchsorted(corpus.sentence_edges, np.arange(0, total, size), side="right") - 1
        documents = np.searchsorted(corpus.document_edges, cuts, side="right") - 1
        first, past = corpus.document_edges[documents], corpus.document_edges[documents + 1]
        document_tokens = corpus.sentence_edges[past] - corpus.sentence_edges[first]
        stays_whole = corpus.is_pair[documents] | (document_tokens <= size)
        starts = np.unique(np.where(stays_whole, first, cuts))
        return CorpusPart(corpus, starts, np.append(starts[1:], corpus.sentences))

    def only(self, runs: Ints) -> "CorpusPart":
        return CorpusPart(self.corpus, self.starts[runs], self.ends[runs])

    def without(self, sentences: Ints) -> "CorpusPart":
        cuts = np.unique(np.concatenate([self.starts, sentences, sentences + 1, self.ends]))
        kept = self.has(cuts[:-1]) & ~np.isin(cuts[:-1], sentences)
        return CorpusPart(self.corpus, cuts[:-1][kept], cuts[1:][kept])

    def without_keys(self, keys: Hashes) -> "CorpusPart":
        """Takes out the sentences that have these keys."""
        return self.without(find_copies(self.corpus, keys)[0]) if len(keys) else self

    def has(self, sentences: Ints) -> NDArray[np.bool_]:
        runs = self.starts.searchsorted(sentences, side="right") - 1
        return (runs >= 0) & (sentences < self.ends[runs])

    def rest(self) -> "CorpusPart":
        """All of the corpus that is not in this part."""
        starts = np.append(0, self.ends)
        ends = np.append(self.starts, self.corpus.sentences)
        return CorpusPart(self.corpus, starts[starts < ends], ends[starts < ends])

    def by_document(self) -> "CorpusPart":
        """The same sentences, with a run for each document, or for the piece of it that a run held."""
        edges = self.corpus.document_edges
        starts, ends = [], []
        for start, end in zip(self.starts, self.ends, strict=True):
            inner = edges[edges.searchsorted(start, side="right") : edges.searchsorted(end)]
            starts += [start, *inner]
            ends += [*inner, end]
        return CorpusPart(self.corpus, np.array(starts), np.array(ends))

    def spread_runs(self, tokens: float) -> Ints:
        """Evenly spaced runs that hold about this many tokens."""
        count = min(len(self.starts), max(1, round(len(self.starts) * tokens / self.tokens)))
        return (2 * np.arange(count) + 1) * len(self.starts) // (2 * count)

    @cached_property
    def tokens(self) -> int:
        edges = self.corpus.sentence_edges
        return int((edges[self.ends] - edges[self.starts]).sum())

    @cached_property
    def sentences_before(self) -> Ints:
        """For each run, and then for the end, how many of the part's sentences come before it."""
        return np.concatenate([[0], np.cumsum(self.ends - self.starts)])

    @property
    def sentences(self) -> int:
        return int(self.sentences_before[-1])

    def rank(self, sentence: int) -> int:
        """How many of the part's sentences come before this sentence of the corpus."""
        run = int(self.starts.searchsorted(sentence, side="right")) - 1
        return 0 if run < 0 else int(self.sentences_before[run] + min(sentence, self.ends[run]) - self.starts[run])

    def sentence_at(self, rank: int) -> tuple[int, int]:
        """The opposite of `rank`, with the end of the sentence's run."""
        run = int(self.sentences_before.searchsorted(rank, side="right")) - 1
        return int(self.starts[run] + rank - self.sentences_before[run]), int(self.ends[run])

    def sample_sentences(self) -> list[NDArray[Any]]:
        """The tokens of a sentence and of the next in its document. Just one if none near the middle has a next."""
        corpus = self.corpus
        middle = len(self.starts) // 2
        sentences = np.arange(self.starts[middle], self.ends[middle])
        documents = corpus.document_edges.searchsorted(sentences, side="right")
        with_a_next = sentences[:-1][documents[:-1] == documents[1:]]
        if len(with_a_next):
            first = with_a_next[(len(with_a_next) - 1) // 2]
            edges = corpus.sentence_edges[first : first + 3]
        else:
            edges = corpus.sentence_edges[sentences[0] : sentences[0] + 2]
        return [corpus.tokens[start:end] for start, end in pairwise(edges)]

    def token_counts(self) -> Ints:
        corpus = self.corpus
        counts = np.zeros_like(corpus.counts)
        for start, end in zip(corpus.sentence_edges[self.starts], corpus.sentence_edges[self.ends], strict=True):
            np.add.at(counts, corpus.tokens[start:end], 1)
        return counts


def hold_out(corpus: Corpus, share: float | None = None) -> tuple[CorpusPart, CorpusPart | None]:
    """The part to train on and the part to measure on. They do not depend on the seed, so runs can be compared."""
    whole = CorpusPart.whole(corpus)
    if repeated := count_repeated_documents(corpus):
        warn(f"{repeated:,} of the {counted(corpus.documents, 'document')} repeat an earlier one.")
    if share and len(whole.starts) > 1:
        runs = whole.spread_runs(share * whole.tokens)[: len(whole.starts) - 1]
    elif whole.tokens >= SMALLEST_TO_SPLIT and len(whole.starts) >= 10:
        runs = whole.spread_runs(min(_HELD_OUT_SHARE * whole.tokens, _HELD_OUT_TOKENS))
    else:
        return whole, None

    train = whole.only(np.delete(np.arange(len(whole.starts)), runs))
    held_out = whole.only(runs)
    budget = max(held_out.tokens, (share or _HELD_OUT_SHARE) * whole.tokens)
    return _split_without_leaks(whole, held_out, budget) or (train, held_out)


def _split_without_leaks(
    whole: CorpusPart, candidates: CorpusPart, budget: float
) -> tuple[CorpusPart, CorpusPart | None] | None:
    """Holds out candidates that, with their copies, have at most `budget` tokens. None if they have no copies."""
    corpus = whole.corpus
    pieces = candidates.by_document()
    piece_keys = [sentence_keys(corpus, start, end) for start, end in zip(pieces.starts, pieces.ends, strict=True)]
    copies, copy_keys = find_copies(corpus, np.concatenate(piece_keys))
    if len(copies) == pieces.sentences_before[-1]:
        return None

    keys, key_numbers = np.unique(copy_keys, return_inverse=True)
    lengths = corpus.sentence_edges[copies + 1] - corpus.sentence_edges[copies]
    key_costs = np.bincount(key_numbers, lengths)
    is_held = np.zeros(len(keys), bool)
    chosen: list[int] = []
    spent = 0
    # The order of their hashes is as good as random, and always the same.
    for piece in np.argsort([own[0] for own in piece_keys], kind="stable"):
        own = np.unique(keys.searchsorted(piece_keys[piece]))
        cost = key_costs[own[~is_held[own]]].sum()
        allowed = budget if chosen else max(budget, whole.tokens / 2)
        if cost > 0 and spent + cost <= allowed:
            chosen.append(piece)
            is_held[own] = True
            spent += cost
    if not chosen:
        return whole, None

    held_out = pieces.only(np.sort(chosen))
    train = whole.without(copies[is_held[key_numbers]])
    if left_out := whole.tokens - train.tokens - held_out.tokens:
        warn(f"Left {counted(left_out, 'token')} out of training, as they are copies of the held-out text.")
    return train, held_out
