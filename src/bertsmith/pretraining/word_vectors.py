"""Token vectors from counting alone. Two tokens get like vectors for any of four reasons:

- They stand beside the same neighbours, which mostly tells their part of speech.
- They stand near the same uncommon words, which tells their topic.
- They are spelled alike. That counts for a rare token, of which the counts say little.
- They are capitalised about as often, which tells names from other words.

The first two are each a truncated SVD of positive pointwise mutual information (Levy and Goldberg, 2014).
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from bertsmith.indexing import Ints
from bertsmith.pretraining.corpus import CorpusPart
from bertsmith.text.tokenizer import Tokenizer

# Counting which tokens stand together, and how much more often than by chance.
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


# What a token's written form says of it: the runs of letters that it shares, and how often it is capitalised.
_SAMPLE_CHARACTERS = 2**25
_LONGEST_WORD = 40
# The first word of a sentence is capitalised whatever it is, so only words that follow another count.
_LATER_WORD = re.compile(rf"(?<=[\w,;] )[^\W\d_]{{1,{_LONGEST_WORD}}}")
_NGRAM_LENGTHS = (4, 5, 6)
# A run of letters that more tokens share than this, such as an ending, does not tell their meaning.
_MOST_SHARERS = 30


class WordForms(NamedTuple):
    spelling: sparse.csr_array  # [V, N]: the character n-grams of each token, with a norm of at most 1
    capital_shares: NDArray[np.float64]  # [V]

    @staticmethod
    def of(tokenizer: Tokenizer, texts: Iterable[str]) -> "WordForms":
        return WordForms(character_ngrams(tokenizer), capital_shares(tokenizer, texts))


def character_ngrams(tokenizer: Tokenizer) -> sparse.csr_array:
    numbers: dict[str, int] = {}
    rows, columns = [], []
    for token in tokenizer.vocabulary.ordinary_ids:
        # The spelling has a space in front if the token opens a word.
        written = tokenizer.spelling.text([token]).lower()[:_LONGEST_WORD] + " "
        ngrams = (written[start : start + n] for n in _NGRAM_LENGTHS for start in range(len(written) - n + 1))
        for ngram in dict.fromkeys(ngrams):
            rows.append(token)
            columns.append(numbers.setdefault(ngram, len(numbers)))
    has_ngram = sparse.csr_array((np.ones(len(rows)), (rows, columns)), shape=(len(tokenizer), len(numbers)))
    sharers = has_ngram.sum(axis=0)
    lengths = np.sqrt(has_ngram.sum(axis=1).clip(min=1))
    telling = np.flatnonzero((sharers > 1) & (sharers <= _MOST_SHARERS))
    return sparse.csr_array(has_ngram[:, telling] / lengths[:, None], dtype=np.float32)


def capital_shares(tokenizer: Tokenizer, texts: Iterable[str]) -> NDArray[np.float64]:
    """For each token, the share of its uses that are in a capitalised word. An uncased model cannot see that."""
    words: Counter[str] = Counter()
    characters_left = _SAMPLE_CHARACTERS
    for text in texts:
        words.update(_LATER_WORD.findall(text, 0, characters_left))
        characters_left -= len(text)
        if characters_left <= 0:
            break
    uses = np.zeros(len(tokenizer))
    capitalised = np.zeros(len(tokenizer))
    for (word, count), pieces in zip(words.items(), tokenizer.pieces(list(words)), strict=True):
        uses[pieces] += count
        if word[0].isupper():
            capitalised[pieces] += count
    return capitalised / (uses + 1)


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
