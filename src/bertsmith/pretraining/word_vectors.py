"""Static word vectors from corpus counts, which initialize the token embeddings. Two tokens get similar vectors if:

- they have the same immediate neighbours, which mostly tells their part of speech;
- they occur near the same uncommon words, which tells their topic;
- they share character n-grams. This matters for a rare token, which has few co-occurrences;
- they are capitalised about as often, which tells names from other words.

The first two are each a truncated SVD of positive pointwise mutual information, PPMI (Levy and Goldberg, 2014).
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from bertsmith.indexing import Ints
from bertsmith.pretraining.corpus import CorpusPart
from bertsmith.text.tokenizer import Tokenizer

Vectors = NDArray[np.float32]

SAMPLE_TOKENS = 2**24
_BATCH_TOKENS = 2**21
_MAX_COMPONENTS = 320
_TOPIC_COMPONENT_FRACTION = 0.28
_TOPIC_WINDOW = 5
# Tokens that are more frequent than this say little of the topic, and are subsampled (Mikolov et al., 2013).
_SUBSAMPLING_FREQUENCY = 1e-4
# Context smoothing keeps a rare token from seeming tied to whatever it occurred near (Levy et al., 2015).
_TOPIC_SMOOTHING = 0.75
_DISTANCE_WEIGHTS = (1.0, 0.7)  # of the neighbours at distance 1 and 2
_TOPIC_WEIGHT, _CAPITAL_WEIGHT = 0.8, 0.6  # beside 1 for the neighbours
_USUAL_CAPITAL_RATE = 0.2
_CAPITAL_SAMPLE_CHARACTERS = 2**25
_MAX_WORD_LENGTH = 40
# The first word of a sentence is capitalised whatever it is, so only words that follow another count.
_LATER_WORD = re.compile(rf"(?<=[\w,;] )[^\W\d_]{{1,{_MAX_WORD_LENGTH}}}")
_NGRAM_LENGTHS = (4, 5, 6)
# An n-gram that more tokens have, such as a suffix, does not tell their meaning.
_MAX_TOKENS_PER_NGRAM = 30
# At this many occurrences, a token's own vector weighs as much as that of a token with the same spelling.
_RELIABLE_COUNT = 100
# Tokens with the very same neighbours must still differ.
_NOISE = 0.1


def word_vectors(
    text: CorpusPart, tokenizer: Tokenizer, raw_texts: Iterable[str], width: int, seed: int
) -> Vectors:
    """[V, width], with a standard deviation of about 1. A token with no statistics gets a random vector."""
    generator = np.random.default_rng(seed)
    vectors = generator.standard_normal((len(tokenizer), width), dtype=np.float32)
    sample = text.sample(SAMPLE_TOKENS)
    components = min(width - 1, _MAX_COMPONENTS)  # one dimension is for capitals
    topic_components = int(_TOPIC_COMPONENT_FRACTION * components)
    with ThreadPoolExecutor(1) as pool:  # a sparse SVD keeps one core busy, so the counting goes on beside it
        by_neighbours = pool.submit(_truncated_svd, _neighbour_contexts(sample), components - topic_components)
        topics = ppmi(topic_counts(sample, generator), _TOPIC_SMOOTHING)
        by_topic = pool.submit(_truncated_svd, topics, topic_components)
        capitals = _CAPITAL_WEIGHT * (capital_rates(tokenizer, raw_texts) - _USUAL_CAPITAL_RATE)
    features = _normalize(np.hstack([by_neighbours.result(), _TOPIC_WEIGHT * by_topic.result()]))

    # A rare token's vector moves towards those of the tokens that share its n-grams.
    ngrams = _character_ngrams(tokenizer)
    counts = sample.token_counts()[:, None].astype(np.float32)
    by_spelling = ngrams @ (ngrams.T @ (features * counts / (counts + _RELIABLE_COUNT)))
    features = _normalize(features * counts / _RELIABLE_COUNT + by_spelling)

    known = features.any(axis=1)
    features = _normalize(np.column_stack([features, capitals])[known])
    # The rotation spreads the strong components over all dimensions, which suits Adam's equal steps.
    rotation = np.linalg.qr(generator.standard_normal((width, features.shape[1])))[0]
    vectors[known] = np.sqrt(width) * features @ rotation.T + _NOISE * vectors[known]
    return vectors


def _neighbour_contexts(text: CorpusPart) -> sparse.csr_array:
    """A row for each token, and a column for each neighbour on each side at each distance."""
    blocks = []
    for distance, weight in enumerate(_DISTANCE_WEIGHTS, 1):
        pairs = neighbour_counts(text, distance)
        blocks += [weight * weighted_ppmi(pairs), weight * weighted_ppmi(pairs.T.tocsr())]
    return sparse.hstack(blocks, format="csr", dtype=np.float32)


def neighbour_counts(text: CorpusPart, distance: int) -> sparse.csr_array:
    """At [a, b], how often b occurs `distance` positions after a."""
    return sum(_count_pairs(chunks, distance, len(text.corpus.counts)) for chunks in _batches(text))


def topic_counts(text: CorpusPart, generator: np.random.Generator) -> sparse.csr_array:
    """At [a, b], how often b occurs near a, on either side, once frequent tokens are subsampled."""
    frequencies = (text.corpus.counts + 1) / len(text.corpus.tokens)
    keep_probability = np.sqrt(_SUBSAMPLING_FREQUENCY / frequencies)
    size = len(frequencies)
    counts = sparse.csr_array((size, size), dtype=np.float32)
    for chunks in _batches(text):
        kept = [ids[generator.random(len(ids)) < keep_probability[ids]] for ids in chunks]
        counts += sum(_count_pairs(kept, distance, size) for distance in range(1, _TOPIC_WINDOW + 1))
    return (counts + counts.T).tocsr()


def _batches(text: CorpusPart) -> Iterator[list[Ints]]:
    """Yields the token ids of each chunk, a few million at a time. A longer sentence than that is truncated."""
    count = len(text.starts)
    for chunks in np.array_split(np.arange(count), min(count, -(-text.tokens // _BATCH_TOKENS))):
        yield [ids[:_BATCH_TOKENS].astype(np.int64) for ids in text.select(chunks).chunk_tokens()]


def _count_pairs(chunks: list[Ints], distance: int, size: int) -> sparse.csr_array:
    pair_ids = np.concatenate([ids[:-distance] * size + ids[distance:] for ids in chunks])
    pairs, counts = np.unique(pair_ids, return_counts=True)
    firsts, seconds = (ids.astype(np.int32) for ids in np.divmod(pairs, size))  # for memory
    return sparse.csr_array((counts.astype(np.float32), (firsts, seconds)), shape=(size, size))


def ppmi(counts: sparse.csr_array, smoothing_power: float = 1) -> sparse.csr_array:
    """Positive pointwise mutual information: max(0, log(P(a, b) / (P(a) P(b))))."""
    information = counts.copy()
    if counts.nnz:
        contexts = counts.sum(axis=0) ** smoothing_power
        # In place, as there may be tens of millions of pairs.
        information.data /= np.repeat(counts.sum(axis=1), np.diff(counts.indptr))
        information.data /= (contexts / contexts.sum())[counts.indices]
        np.log(information.data.clip(min=1), out=information.data)
        information.eliminate_zeros()
    return information


def weighted_ppmi(counts: sparse.csr_array) -> sparse.csr_array:
    """PPMI with a norm of 1, and with more weight on frequent neighbours, which are better evidence."""
    information = ppmi(counts)
    information.data *= counts.sum(axis=0)[information.indices] ** 0.25
    information.data /= np.linalg.norm(information.data)
    return information


def _truncated_svd(contexts: sparse.csr_array, max_components: int) -> Vectors:
    """Reduces each row to a short vector of length 1. An empty row gets zeros."""
    from sklearn.utils.extmath import randomized_svd  # slow to import

    rows = np.flatnonzero(np.diff(contexts.indptr))
    columns = np.flatnonzero(np.bincount(contexts.indices))
    components = max(0, min(max_components, len(rows) - 1, len(columns) - 1))
    vectors = np.zeros((contexts.shape[0], components), dtype=np.float32)
    if components:
        left, values, _ = randomized_svd(contexts[rows][:, columns], components + 1, n_iter=2, random_state=0)
        # The first component says only how frequent a token is, which the output bias holds.
        vectors[rows] = _normalize(left[:, 1:] * np.sqrt(values[1:]))
    return vectors


def _character_ngrams(tokenizer: Tokenizer) -> sparse.csr_array:
    """[V, N]: the n-grams that each token shares with a few others, with a norm of at most 1."""
    ngram_ids: dict[str, int] = {}
    rows, columns = [], []
    for token in tokenizer.vocabulary.ordinary_ids:
        # The text has a space in front if the token starts a word.
        text = tokenizer.spelling.text([token]).lower()[:_MAX_WORD_LENGTH] + " "
        ngrams = (text[start : start + n] for n in _NGRAM_LENGTHS for start in range(len(text) - n + 1))
        for ngram in dict.fromkeys(ngrams):
            rows.append(token)
            columns.append(ngram_ids.setdefault(ngram, len(ngram_ids)))
    has_ngram = sparse.csr_array((np.ones(len(rows)), (rows, columns)), shape=(len(tokenizer), len(ngram_ids)))
    tokens_per_ngram = has_ngram.sum(axis=0)
    norms = np.sqrt(has_ngram.sum(axis=1).clip(min=1))
    informative = np.flatnonzero((tokens_per_ngram > 1) & (tokens_per_ngram <= _MAX_TOKENS_PER_NGRAM))
    return sparse.csr_array(has_ngram[:, informative] / norms[:, None], dtype=np.float32)


def capital_rates(tokenizer: Tokenizer, texts: Iterable[str]) -> NDArray[np.float64]:
    """For each token, the fraction of its occurrences in a capitalised word, which an uncased model cannot see."""
    words: Counter[str] = Counter()
    characters_left = _CAPITAL_SAMPLE_CHARACTERS
    for text in texts:
        words.update(_LATER_WORD.findall(text, 0, characters_left))
        characters_left -= len(text)
        if characters_left <= 0:
            break
    total, capitalised = np.zeros((2, len(tokenizer)))
    for (word, count), pieces in zip(words.items(), tokenizer.pieces(list(words)), strict=True):
        total[pieces] += count
        if word[0].isupper():
            capitalised[pieces] += count
    return capitalised / (total + 1)


def _normalize(vectors: Vectors) -> Vectors:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-6)
