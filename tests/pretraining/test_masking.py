from itertools import accumulate, pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bertsmith.nn.batch import pack
from bertsmith.pretraining.masking import Masker, Words
from bertsmith.text.tokenizer import Tokenizer
from bertsmith.text.vocabulary import Vocabulary
from support.samples import tokenizer_of

# A word has the id 0, and the specials are scattered.
LINES = ("w", "[SEP]", "[UNK]", "[PAD]", "[CLS]", *(f"w{index}" for index in range(994)), "[MASK]")
SEP, UNK, PAD, CLS, MASK = SPECIAL_IDS = (1, 2, 3, 4, 999)
WORD_IDS = [0, *range(5, 999)]


def mask(texts, rate=0.15):
    packed = pack([[CLS, *text, SEP] for text in texts], [0] * len(texts))
    masker = Masker(Tokenizer(Vocabulary(LINES)), rate)
    return packed, masker(packed, np.zeros(len(texts)), np.random.default_rng(0))


@pytest.mark.parametrize("rate", [0.15, 0.30])
def test_the_rates_hold_over_200000_tokens(rate):
    generator = np.random.default_rng(1)
    texts = [generator.choice(WORD_IDS, generator.integers(10, 120)) for _ in range(3200)]
    packed, batch = mask(texts, rate)
    shown = batch.packed.ids[batch.rows]
    assert len(batch.rows) / sum(map(len, texts)) == pytest.approx(rate, abs=0.002)
    assert (shown == MASK).mean() == pytest.approx(0.8, abs=0.007)
    assert (shown == batch.targets).mean() == pytest.approx(0.1, abs=0.007)
    assert not np.isin(shown, (SEP, UNK, PAD, CLS)).any()
    assert 0 in batch.targets
    place = (packed.positions / (packed.lengths - 1)[packed.text_of_row])[batch.rows]
    assert place.mean() == pytest.approx(0.5, abs=0.01)


@given(texts=st.lists(st.lists(st.sampled_from([0, 7, UNK, SEP]), max_size=20), min_size=1, max_size=6))
def test_only_words_are_chosen_at_least_one_a_text_and_the_rest_is_untouched(texts):
    packed, batch = mask(texts)
    np.testing.assert_array_equal(batch.targets, packed.ids[batch.rows])
    np.testing.assert_array_equal(np.delete(batch.packed.ids, batch.rows), np.delete(packed.ids, batch.rows))
    assert not np.isin(batch.targets, SPECIAL_IDS).any()
    assert set(packed.text_of_row[batch.rows]) == {index for index, text in enumerate(texts) if {0, 7} & set(text)}


@given(st.lists(st.lists(st.integers(1, 4), min_size=1, max_size=15), min_size=1, max_size=4), st.integers(0, 99))
def test_words_are_chosen_whole_and_within_a_word_of_the_rate(shapes, seed):
    tokenizer = tokenizer_of("a", "##b")
    texts = [tokenizer.encode(" ".join("a".ljust(size, "b") for size in shape)) for shape in shapes]
    packed = pack(texts, [0] * len(texts))
    batch = Masker(tokenizer, 0.15, Words(tokenizer))(packed, np.zeros(len(texts)), np.random.default_rng(seed))
    for shape, start in zip(shapes, packed.starts, strict=True):
        words = [set(range(*edges)) for edges in pairwise(accumulate(shape, initial=start + 1))]
        chosen = [word for word in words if word & set(batch.rows)]
        assert chosen and all(word <= set(batch.rows) for word in chosen)
        assert abs(sum(map(len, chosen)) - 0.15 * sum(shape)) <= max(shape)
