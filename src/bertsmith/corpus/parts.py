"""Dividing a corpus into runs of sentences, which are the unit of shuffling and of holding out."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bertsmith.corpus.repeats import Hashes, count_repeated_documents, find_copies, sentence_keys
from bertsmith.corpus.token_cache import Corpus
from bertsmith.indexing import Ints
from bertsmith.notes import counted, warn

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
