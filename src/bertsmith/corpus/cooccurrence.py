"""Counting which tokens stand together, and how much more often than by chance."""

from collections.abc import Iterator

import numpy as np
from scipy import sparse

from bertsmith.corpus.parts import CorpusPart
from bertsmith.indexing import Ints

_CHUNK_TOKENS = 2**21
# A common neighbour is better evidence than a rare one.
_FREQUENCY_POWER = 0.25
# Tokens that are commoner than this say little of the topic, and are thinned out (Mikolov et al., 2013).
_TOPIC_FREQUENCY = 1e-4
_TOPIC_WINDOW = 5
# Keeps a rare token from seeming tied to whatever it stood near (Levy et al., 2015).
_SMOOTHING_POWER = 0.75


def neighbour_counts(text: CorpusPart, distance: int) -> sparse.csr_array:
    """At [a, b], how often b stands `distance` places after a."""
    size = len(text.corpus.counts)
    counts = sparse.csr_array((size, size), dtype=np.float32)
    for runs in _chunks(text):
        counts += _count_pairs(runs, distance, size)
    return counts


def topic_counts(text: CorpusPart, generator: np.random.Generator) -> sparse.csr_array:
    """At [a, b], how often b stands near a, on either side, once most of the common tokens are dropped."""
    frequencies = (text.corpus.counts + 1) / len(text.corpus.tokens)
    chance_to_stay = np.sqrt(_TOPIC_FREQUENCY / frequencies)
    size = len(frequencies)
    counts = sparse.csr_array((size, size), dtype=np.float32)
    for runs in _chunks(text):
        thinned = [run[generator.random(len(run)) < chance_to_stay[run]] for run in runs]
        counts += sum(_count_pairs(thinned, distance, size) for distance in range(1, _TOPIC_WINDOW + 1))
    return (counts + counts.T).tocsr()


def _chunks(text: CorpusPart) -> Iterator[list[Ints]]:
    """The tokens of each run, a few million at a time."""
    corpus = text.corpus
    spans = np.stack([corpus.sentence_edges[text.starts], corpus.sentence_edges[text.ends]], axis=1)
    for chunk in np.array_split(spans, min(len(spans), -(-text.tokens // _CHUNK_TOKENS))):
        # One endless sentence is sampled too.
        yield [corpus.tokens[start:end][:_CHUNK_TOKENS].astype(np.int64) for start, end in chunk]


def _count_pairs(runs: list[Ints], distance: int, size: int) -> sparse.csr_array:
    numbered = np.concatenate([run[:-distance] * size + run[distance:] for run in runs])
    pairs, uses = np.unique(numbered, return_counts=True)
    firsts, seconds = (ids.astype(np.int32) for ids in np.divmod(pairs, size))  # for memory
    return sparse.csr_array((uses.astype(np.float32), (firsts, seconds)), shape=(size, size))


def association(counts: sparse.csr_array) -> sparse.csr_array:
    """Positive pointwise mutual information, weighted towards common neighbours and scaled to a norm of 1."""
    seconds = counts.sum(axis=0)
    information = positive_information(counts)
    information.data *= seconds[information.indices] ** _FREQUENCY_POWER
    information.data /= np.linalg.norm(information.data)
    return information


def topic_association(counts: sparse.csr_array) -> sparse.csr_array:
    return positive_information(counts, _SMOOTHING_POWER)


def positive_information(counts: sparse.csr_array, smoothing_power: float = 1) -> sparse.csr_array:
    """The log of how many times more often than by chance each pair stands together, where that is above 0."""
    if counts.nnz == 0:
        return counts.copy()
    firsts = counts.sum(axis=1)
    seconds = counts.sum(axis=0) ** smoothing_power
    # In place, as there may be tens of millions of pairs.
    information = counts.copy()
    information.data /= np.repeat(firsts, np.diff(counts.indptr))
    information.data /= (seconds / seconds.sum())[counts.indices]
    np.log(information.data.clip(min=1), out=information.data)
    information.eliminate_zeros()
    return information
