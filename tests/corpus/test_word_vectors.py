from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from bertsmith.corpus.parts import CorpusPart, hold_out
from bertsmith.corpus.word_vectors import association, neighbour_counts, word_vectors
from support.samples import (
    HABITS,
    PLACES,
    WORDS,
    corpus_of,
    numbered_documents,
    numbered_tokenizer,
    story,
    tokenizer_of,
)


def test_association_by_hand():
    # Of 8 pairs, [0, 0] stands 3 * 8 / (4 * 3) = 2 times as often as by chance, [0, 1] 0.4 and [1, 1] 1.6.
    got = association(sparse.csr_array([[3.0, 1.0], [0.0, 4.0]])).toarray()
    expected = np.diag([np.log(2) * 3**0.25, np.log(1.6) * 5**0.25])
    np.testing.assert_allclose(got, expected / np.linalg.norm(expected))


@pytest.mark.parametrize("distance", [1, 2])
def test_counts_are_those_of_a_plain_loop_however_the_text_is_chunked(monkeypatch, distance):
    monkeypatch.setattr("bertsmith.corpus.word_vectors._CHUNK_TOKENS", 700)
    part = CorpusPart.whole(corpus_of(story(40), tokenizer_of(*WORDS)))
    expected, edges = Counter(), part.corpus.sentence_edges
    for start, end in zip(edges[part.starts], edges[part.ends], strict=True):
        ids = part.corpus.tokens[start:end].tolist()
        expected.update(zip(ids, ids[distance:], strict=False))
    assert len(part.starts) > 3 and dict(neighbour_counts(part, distance).todok().items()) == expected


def test_words_that_stand_in_the_same_places_get_like_vectors():
    tokenizer = tokenizer_of(*WORDS)
    vectors = word_vectors(CorpusPart.whole(corpus_of(story(100), tokenizer)), 64, seed=0)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    places, animals = (vectors[[tokenizer.vocab[word] for word in words]] for words in (PLACES, HABITS))
    assert (places @ places.T).min() > (places @ animals.T).max() + 0.2
    assert len(np.unique(places, axis=0)) == len(PLACES)


def test_held_out_text_is_never_counted():
    train, held_out = hold_out(corpus_of(numbered_documents([[100]] * 120), numbered_tokenizer(12_000)))
    counts, unseen = neighbour_counts(train, 1), held_out.token_counts() > 0
    assert unseen.any() and counts.sum() > 10_000
    assert not counts.sum(axis=0)[unseen].any() and not counts.sum(axis=1)[unseen].any()


@given(st.lists(st.sampled_from(WORDS[:4]), min_size=1, max_size=12), st.integers(1, 300))
def test_any_text_gives_every_token_a_finite_vector_of_a_usual_size(words, width):
    tokenizer = tokenizer_of(*WORDS)
    vectors = word_vectors(CorpusPart.whole(corpus_of([" ".join(words)], tokenizer)), width, seed=0)
    assert vectors.shape == (len(tokenizer), width) and 0.5 < vectors.std() < 1.5
