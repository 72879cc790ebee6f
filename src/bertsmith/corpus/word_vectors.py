"""Token vectors from counting alone. Two tokens get like vectors for any of four reasons:

- They stand beside the same neighbours, which mostly tells their part of speech.
- They stand near the same uncommon words, which tells their topic.
- They are spelled alike. That counts for a rare token, of which the counts say little.
- They are capitalised about as often, which tells names from other words.

The first two are each a truncated SVD of positive pointwise mutual information (Levy and Goldberg, 2014).
"""

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from bertsmith.corpus.cooccurrence import association, neighbour_counts, topic_association, topic_counts
from bertsmith.corpus.parts import CorpusPart
from bertsmith.corpus.word_forms import WordForms

Vectors = NDArray[np.float32]

SAMPLE_TOKENS = 2**24
# The weight of the neighbours at distance 1 and 2.
_DISTANCE_WEIGHTS = (1.0, 0.7)
_MOST_COMPONENTS = 320
_TOPIC_COMPONENT_SHARE = 0.28
# Beside 1 for the neighbours.
_TOPIC_WEIGHT = 0.8
_CAPITAL_WEIGHT = 0.6
_USUAL_CAPITAL_SHARE = 0.2
# A token with this many uses leans as much on its own counts as on a token of the same spelling.
_ENOUGH_USES = 100
_ITERATIONS = 2
# Tokens with the very same neighbours must still differ.
_NOISE = 0.1


def word_vectors(text: CorpusPart, forms: WordForms, width: int, seed: int) -> Vectors:
    """[V, width], with a standard deviation of about 1. A token of which nothing is known gets a random vector."""
    generator = np.random.default_rng(seed)
    vectors = generator.standard_normal((len(text.corpus.counts), width), dtype=np.float32)
    sample = text.only(text.spread_runs(SAMPLE_TOKENS))
    components = min(width - 1, _MOST_COMPONENTS)  # one dimension is for capitals
    topic_components = int(_TOPIC_COMPONENT_SHARE * components)
    by_neighbours = _reduced(_neighbour_contexts(sample), components - topic_components)
    by_topic = _reduced(topic_association(topic_counts(sample, generator)), topic_components)
    found = _unit(np.hstack([by_neighbours, _TOPIC_WEIGHT * by_topic]))
    found = _with_like_spellings(found, forms.spelling, sample.token_counts())

    known = found.any(axis=1)
    capitals = _CAPITAL_WEIGHT * (forms.capital_shares - _USUAL_CAPITAL_SHARE)
    found = _unit(np.column_stack([found, capitals])[known])
    # The rotation spreads the strong components over all dimensions, as Adam's equal steps suit.
    rotation = np.linalg.qr(generator.standard_normal((width, found.shape[1])))[0]
    vectors[known] = np.sqrt(width) * found @ rotation.T + _NOISE * vectors[known]
    return vectors


def _neighbour_contexts(text: CorpusPart) -> sparse.csr_array:
    """A row for each token, and a column for each neighbour on each side at each distance."""
    blocks = []
    for distance, weight in enumerate(_DISTANCE_WEIGHTS, 1):
        pairs = neighbour_counts(text, distance)
        blocks += [weight * association(pairs), weight * association(pairs.T.tocsr())]
    return sparse.hstack(blocks, format="csr", dtype=np.float32)


def _reduced(contexts: sparse.csr_array, most_components: int) -> Vectors:
    """Each row as a short vector of length 1. An empty row gets zeros."""
    from sklearn.utils.extmath import randomized_svd  # slow to import

    rows = np.flatnonzero(np.diff(contexts.indptr))
    columns = np.flatnonzero(np.bincount(contexts.indices))
    components = max(0, min(most_components, len(rows) - 1, len(columns) - 1))
    vectors = np.zeros((contexts.shape[0], components), dtype=np.float32)
    if components:
        used = contexts[rows][:, columns]
        left, values, _ = randomized_svd(used, components + 1, n_iter=_ITERATIONS, random_state=0)
        # The first component says only how common a token is, which the output bias holds.
        vectors[rows] = _unit(left[:, 1:] * np.sqrt(values[1:]))
    return vectors


def _with_like_spellings(vectors: Vectors, spelling: sparse.csr_array, counts: NDArray[np.int64]) -> Vectors:
    """Moves each vector towards those of the tokens that share its character n-grams. A common token's stays."""
    uses = counts[:, None].astype(np.float32)
    trusted = vectors * uses / (uses + _ENOUGH_USES)
    by_spelling = spelling @ (spelling.T @ trusted)
    return _unit(vectors * uses / _ENOUGH_USES + by_spelling)


def _unit(vectors: Vectors) -> Vectors:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-6)
