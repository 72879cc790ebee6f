"""Token vectors from counting alone: tokens that stand beside the same neighbours get like vectors.

The method is a truncated SVD of positive pointwise mutual information (Levy and Goldberg, 2014), with the left and
right neighbours at each distance kept apart.
"""

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from bertsmith.corpus.parts import CorpusPart

SAMPLE_TOKENS = 2**24
_CHUNK_TOKENS = 2**21
# The weight of the neighbours at distance 1 and 2.
_DISTANCE_WEIGHTS = (1.0, 0.7)
# A common neighbour is better evidence than a rare one.
_FREQUENCY_POWER = 0.25
_MOST_COMPONENTS = 256
_ITERATIONS = 2
# Tokens with the very same neighbours must still differ.
_NOISE = 0.1


def word_vectors(text: CorpusPart, width: int, seed: int) -> NDArray[np.float32]:
    """[V, width], with a deviation of about 1. A token that the text lacks gets a random vector."""
    from sklearn.utils.extmath import randomized_svd  # slow to import

    generator, counts = np.random.default_rng(seed), text.corpus.counts
    vectors = generator.standard_normal((len(counts), width), dtype=np.float32)
    contexts = _contexts(text.only(text.spread_runs(SAMPLE_TOKENS)))
    known = np.flatnonzero(np.diff(contexts.indptr))
    components = min(width, _MOST_COMPONENTS, len(known) - 1)
    if components < 1:
        return vectors
    contexts = contexts[known][:, np.unique(contexts.indices)]
    left, values, _ = randomized_svd(contexts, components + 1, n_iter=_ITERATIONS, random_state=0)
    # The first component says only how common a token is, which the output bias holds.
    found = left[:, 1:] * np.sqrt(values[1:])
    found /= np.linalg.norm(found, axis=1, keepdims=True).clip(min=1e-6)
    # The rotation spreads the strong components over all dimensions, as Adam's equal steps suit.
    found = found @ np.linalg.qr(generator.standard_normal((width, found.shape[1])))[0].T
    vectors[known] = np.sqrt(width) * found + _NOISE * vectors[known]
    return vectors


def _contexts(text: CorpusPart) -> sparse.csr_array:
    """A row for each token, and a column for each neighbour on each side at each distance."""
    blocks = []
    for distance, weight in enumerate(_DISTANCE_WEIGHTS, 1):
        pairs = neighbour_counts(text, distance)
        blocks += [weight * association(pairs), weight * association(pairs.T.tocsr())]
    return sparse.hstack(blocks, format="csr", dtype=np.float32)


def neighbour_counts(text: CorpusPart, distance: int) -> sparse.csr_array:
    """At [a, b], how often b stands `distance` places after a."""
    corpus, size = text.corpus, len(text.corpus.counts)
    spans = np.stack([corpus.sentence_edges[text.starts], corpus.sentence_edges[text.ends]], axis=1)
    counts = sparse.csr_array((size, size))
    for chunk in np.array_split(spans, min(len(spans), -(-text.tokens // _CHUNK_TOKENS))):
        # One endless sentence is sampled too.
        runs = (corpus.tokens[start:end][:_CHUNK_TOKENS].astype(np.int64) for start, end in chunk)
        pairs, uses = np.unique(
            np.concatenate([run[:-distance] * size + run[distance:] for run in runs]), return_counts=True
        )
        counts += sparse.csr_array((uses, np.divmod(pairs, size)), shape=counts.shape)
    return counts


def association(counts: sparse.csr_array) -> sparse.csr_array:
    """The pairs that stand together more often than by chance, weighted and scaled to a norm of 1."""
    pairs, firsts, seconds = counts.tocoo(), counts.sum(axis=1), counts.sum(axis=0)
    information = np.log(pairs.data * firsts.sum() / (firsts[pairs.row] * seconds[pairs.col]))
    kept = information > 0
    rows, columns = pairs.row[kept], pairs.col[kept]
    values = information[kept] * seconds[columns] ** _FREQUENCY_POWER
    return sparse.csr_array((values / np.linalg.norm(values), (rows, columns)), counts.shape)
