"""Dividing a corpus into runs of sentences, which are the unit of shuffling and of holding out."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bertsmith.corpus.token_cache import Corpus
from bertsmith.indexing import Ints

_RUN_TOKENS = 2048
_SMALL_RUN_TOKENS = 512
_HELD_OUT_SHARE, _HELD_OUT_TOKENS = 0.05, 2**16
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
        stays_whole = corpus.is_pair[documents] | (
            corpus.sentence_edges[past] - corpus.sentence_edges[first] <= size
        )
        starts = np.unique(np.where(stays_whole, first, cuts))
        return CorpusPart(corpus, starts, np.append(starts[1:], corpus.sentences))

    def only(self, runs: Ints) -> "CorpusPart":
        return CorpusPart(self.corpus, self.starts[runs], self.ends[runs])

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

    def rank(self, sentence: int) -> int:
        """How many of the part's sentences come before this sentence of the corpus."""
        run = int(self.starts.searchsorted(sentence, side="right")) - 1
        return 0 if run < 0 else int(self.sentences_before[run] + min(sentence, self.ends[run]) - self.starts[run])

    def sentence_at(self, rank: int) -> tuple[int, int]:
        """The opposite of `rank`, with the end of the sentence's run."""
        run = int(self.sentences_before.searchsorted(rank, side="right")) - 1
        return int(self.starts[run] + rank - self.sentences_before[run]), int(self.ends[run])

    def token_counts(self) -> Ints:
        corpus, counts = self.corpus, np.zeros_like(self.corpus.counts)
        for start, end in zip(corpus.sentence_edges[self.starts], corpus.sentence_edges[self.ends], strict=True):
            counts += np.bincount(corpus.tokens[start:end], minlength=len(counts))
        return counts


def hold_out(corpus: Corpus, share: float | None = None) -> tuple[CorpusPart, CorpusPart | None]:
    """The part to train on and the part to measure on. The seed has no say, so runs can be compared."""
    whole = CorpusPart.whole(corpus)
    if share and len(whole.starts) > 1:
        held_out = whole.spread_runs(share * whole.tokens)[: len(whole.starts) - 1]
    elif whole.tokens >= SMALLEST_TO_SPLIT and len(whole.starts) >= 10:
        held_out = whole.spread_runs(min(_HELD_OUT_SHARE * whole.tokens, _HELD_OUT_TOKENS))
    else:
        return whole, None
    return whole.only(np.delete(np.arange(len(whole.starts)), held_out)), whole.only(held_out)
