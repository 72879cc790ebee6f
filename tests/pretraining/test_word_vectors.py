from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from bertsmith.pretraining.corpus import CorpusPart, hold_out
from bertsmith.pretraining.word_vectors import (
    capital_rates,
    neighbour_counts,
    ppmi,
    topic_counts,
    weighted_ppmi,
    word_vectors,
)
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


def directions(texts, tokenizer, width=64):
    """The word vectors by token, each with a length of 1."""
    part = CorpusPart.whole(corpus_of(texts, tokenizer))
    vectors = word_vectors(part, tokenizer, texts, width, seed=0)
    return dict(zip(tokenizer.vocabulary.tokens, vectors / np.linalg.norm(vectors, axis=1)[:, None], strict=True))


def test_weighted_ppmi_by_hand():
    # Of 8 pairs, [0, 0] stands 3 * 8 / (4 * 3) = 2 times as often as by chance, [0, 1] 0.4 and [1, 1] 1.6.
    got = weighted_ppmi(sparse.csr_array([[3.0, 1.0], [0.0, 4.0]])).toarray()
    expected = np.diag([np.log(2) * 3**0.25, np.log(1.6) * 5**0.25])
    np.testing.assert_allclose(got, expected / np.linalg.norm(expected))


@pytest.mark.filterwarnings("error")
def test_a_text_too_short_to_have_pairs_has_no_associations_and_no_warning():
    nothing = sparse.csr_array((3, 3), dtype=np.float32)
    assert weighted_ppmi(nothing).nnz == ppmi(nothing).nnz == 0


@pytest.mark.parametrize("distance", [1, 2])
def test_counts_are_those_of_a_plain_loop_however_the_text_is_chunked(monkeypatch, distance):
    monkeypatch.setattr("bertsmith.pretraining.word_vectors._BATCH_TOKENS", 700)
    part = CorpusPart.whole(corpus_of(story(40), tokenizer_of(*WORDS)))
    expected, edges = Counter(), part.corpus.sentence_edges
    for start, end in zip(edges[part.starts], edges[part.ends], strict=True):
        ids = part.corpus.tokens[start:end].tolist()
        expected.update(zip(ids, ids[distance:], strict=False))
    assert len(part.starts) > 3 and dict(neighbour_counts(part, distance).todok().items()) == expected


def test_words_that_stand_in_the_same_places_get_similar_vectors():
    tokenizer = tokenizer_of(*WORDS)
    vectors = directions(story(100), tokenizer)
    places, animals = (np.array([vectors[word] for word in words]) for words in (PLACES, HABITS))
    assert (places @ places.T).min() > (places @ animals.T).max() + 0.2
    assert len(np.unique(places, axis=0)) == len(PLACES)


def test_held_out_text_is_never_counted():
    train, held_out = hold_out(corpus_of(numbered_documents([[100]] * 120), numbered_tokenizer(12_000)))
    counts, unseen = neighbour_counts(train, 1), held_out.token_counts() > 0
    assert unseen.any() and counts.sum() > 10_000
    assert not counts.sum(axis=0)[unseen].any() and not counts.sum(axis=1)[unseen].any()
    topics = topic_counts(train, np.random.default_rng(0))
    assert topics.sum() > 10_000 and not topics.sum(axis=0)[unseen].any()


def test_smoothed_ppmi_by_hand():
    # The columns' sums, 16 and 81, are smoothed to 8 and 27 of 35.
    got = ppmi(sparse.csr_array([[15.0, 1.0], [1.0, 80.0]]), 0.75).toarray()
    np.testing.assert_allclose(got, np.diag(np.log([15 / 16 * 35 / 8, 80 / 81 * 35 / 27])))


def test_topic_counts_reach_five_tokens_each_way():
    # Each token stands once in 20,000, which is too rare to be thinned out.
    part = CorpusPart.whole(corpus_of(numbered_documents([[100]] * 200), numbered_tokenizer(20_000)))
    middle = int(part.corpus.tokens[50])
    near = topic_counts(part, np.random.default_rng(0))[[middle]].toarray()[0]
    assert set(np.flatnonzero(near)) == set(part.corpus.tokens[45:56]) - {middle}


def test_a_word_that_the_text_lacks_resembles_one_of_similar_spelling():
    vectors = directions(
        ["the elephant walks by the river."] * 30,
        tokenizer_of("the", "elephant", "elephants", "walks", "by", "river"),
    )
    assert vectors["elephants"] @ vectors["elephant"] > 0.9
    assert vectors["elephants"] @ vectors["river"] < 0.7


def test_capitals_are_counted_by_hand_and_not_where_a_sentence_opens():
    tokenizer = tokenizer_of("we", "saw", "bill", "the", "par", "##is", "in")
    rates = capital_rates(tokenizer, ["We saw Bill in Paris. We saw the bill.", "Bill saw Bill"])
    got = {token: rates[tokenizer.vocab[token]] for token in ("we", "saw", "bill", "par", "##is")}
    assert got == {"we": 0, "saw": 0, "bill": 2 / (3 + 1), "par": 1 / (1 + 1), "##is": 1 / (1 + 1)}


@given(st.lists(st.sampled_from(WORDS[:4]), min_size=1, max_size=12), st.integers(1, 300))
def test_any_text_gives_every_token_a_finite_vector_of_a_usual_size(words, width):
    tokenizer = tokenizer_of(*WORDS)
    texts = [" ".join(words)]
    vectors = word_vectors(CorpusPart.whole(corpus_of(texts, tokenizer)), tokenizer, texts, width, 0)
    assert vectors.shape == (len(tokenizer), width) and 0.5 < vectors.std() < 1.5
