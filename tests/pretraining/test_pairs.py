from collections import Counter
from random import Random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bertsmith.nn.bert import IS_NEXT, NOT_NEXT
from bertsmith.pretraining.corpus import CorpusPart, hold_out
from bertsmith.pretraining.masking import NO_LABEL
from bertsmith.pretraining.stream import Sampler, Sampling
from support.samples import corpus_of, numbered_documents, numbered_tokenizer, tokenizer_of

TOKENIZER, FEW_WORDS = numbered_tokenizer(30_000), numbered_tokenizer(4050)


def whole(shapes):
    tokenizer = FEW_WORDS if sum(map(sum, shapes)) <= 4050 else TOKENIZER
    return CorpusPart.whole(corpus_of(numbered_documents(shapes), tokenizer))


def length_of(example):
    """With [CLS] and each [SEP]."""
    second = example.second_end - example.second_start
    return example.first_end - example.first_start + 2 + (second + 1 if second else 0)


def draw(part, length, epochs=1, next_sentence=True, short_probability=0.0, order=False):
    sampler = Sampler(
        part, Sampling(length, next_sentence, short_probability, order), tokenizer_of().template, Random(0)
    )
    return [
        example for _ in range(epochs) for chunk in range(len(part.starts)) for example in sampler.examples(chunk)
    ]


def first(example):
    return range(example.first_start, example.first_end)


def second(example):
    return range(example.second_start, example.second_end)


def test_negatives_come_from_the_other_document_and_the_labels_are_even():
    examples = [example for example in draw(whole([[5] * 20] * 2), 24, epochs=200) if example.label != NO_LABEL]
    assert len(examples) > 2000
    assert np.mean([example.label == IS_NEXT for example in examples]) == pytest.approx(0.5, abs=0.03)
    for example in examples:
        (document_of_a,), (document_of_b,) = (
            {token // 100 for token in segment(example)} for segment in (first, second)
        )
        assert (document_of_a == document_of_b) == (example.label == IS_NEXT)
        assert example.label == NOT_NEXT or example.second_start == example.first_end


def test_in_a_lone_document_negatives_do_not_touch_the_first_text():
    negatives = [example for example in draw(whole([[5] * 12]), 18, epochs=200) if example.label == NOT_NEXT]
    assert len(negatives) > 300
    for example in negatives:
        assert example.second_end <= example.first_start - 5 or example.second_start >= example.first_end + 5


def test_a_false_answer_is_an_answer_and_never_the_true_one():
    pairs = [("q", "yes"), ("q q", "yes"), ("q q q", "yes"), ("q q q q", "no")]
    corpus = corpus_of(pairs, tokenizer := tokenizer_of("q", "yes", "no"))
    examples = draw(CorpusPart.whole(corpus), 16, epochs=100)
    assert Counter(example.label for example in examples)[NOT_NEXT] > 150
    for example in examples:
        answer = tokenizer.decode(corpus.tokens[second(example)])
        assert answer in ("yes", "no")
        assert (answer == pairs[len(first(example)) - 1][1]) == (example.label != NOT_NEXT)


def test_where_no_negative_exists_no_pair_is_labelled():
    assert {example.label for example in draw(whole([[4, 4]]), 16, epochs=20)} == {NO_LABEL}


def test_a_line_of_2000_tokens_is_used_whole_at_length_32():
    examples = draw(whole([[2000]]), 32)
    assert all(3 <= length_of(example) <= 32 for example in examples)
    assert {token for example in examples for token in (*first(example), *second(example))} == set(range(2000))


@given(
    shapes=st.lists(st.lists(st.integers(1, 90), min_size=1, max_size=9), min_size=1, max_size=5),
    length=st.integers(5, 64),
    next_sentence=st.booleans(),
)
def test_examples_fit_and_every_token_is_used_or_counted(shapes, length, next_sentence):
    examples = draw(whole(shapes), length, next_sentence=next_sentence, short_probability=0.1)
    assert all(length_of(example) <= length and first(example) for example in examples)
    used = Counter(t for e in examples for t in (*first(e), *(second(e) if e.label != NOT_NEXT else ())))
    assert set(used.values()) == {1}
    assert sum(map(sum, shapes)) - len(used) <= sum(example.trimmed for example in examples)


@given(
    shapes=st.lists(st.lists(st.integers(1, 30), min_size=1, max_size=6), min_size=1, max_size=4),
    length=st.integers(5, 40),
    order=st.booleans(),
)
def test_every_pair_has_the_right_label(shapes, length, order):
    document_of = [document for document, shape in enumerate(shapes) for _ in range(sum(shape))]
    for example in draw(whole(shapes), length, epochs=3, short_probability=0.1, order=order):
        one, other = ({document_of[token] for token in segment(example)} for segment in (first, second))
        assert len(one) == 1 >= len(other) and set(first(example)).isdisjoint(second(example))
        if example.label == IS_NEXT:
            assert one == other and example.second_start == example.first_end
        elif example.label == NOT_NEXT and order:
            assert one == other and example.second_end <= example.first_start
        elif example.label == NOT_NEXT and len(shapes) > 1:
            assert one != other
        elif example.label == NOT_NEXT:
            assert example.second_end < example.first_start or example.second_start > example.first_end


def test_the_longer_segment_is_trimmed_away_from_where_the_two_meet():
    (example,) = draw(CorpusPart.whole(corpus_of([("q " * 30, "a a a")], tokenizer_of("q", "a"))), 13)
    assert (first(example), second(example), example.trimmed) == (range(23, 30), range(30, 33), 23)


def test_a_tenth_of_the_examples_are_short():
    part = whole([[2] * 12_000])
    # The end of a chunk leaves a short example either way.
    chunk_ends = set(part.corpus.sentence_edges[part.ends].tolist())
    examples = draw(part, 66, 10, next_sentence=False, short_probability=0.1)
    short = [length_of(example) < 66 for example in examples if example.first_end not in chunk_ends]
    assert np.mean(short) == pytest.approx(0.1, abs=0.02)


@pytest.mark.parametrize("shapes", [[[10] * 8] * 300, [[10] * 2400]], ids=["many documents", "one document"])
def test_held_out_text_never_enters_training_even_as_a_negative(shapes):
    train, valid = hold_out(whole(shapes).corpus)
    seen, held = ({t for e in draw(part, 64, 3) for t in (*first(e), *second(e))} for part in (train, valid))
    assert seen.isdisjoint(held)
    assert len(seen | held) == 24_000
    assert len(held) == pytest.approx(1200, rel=0.25)


def test_sentence_order_swaps_half_the_pairs_of_one_long_document():
    examples = [e for e in draw(whole([[5] * 400]), 24, epochs=20, order=True) if e.label != NO_LABEL]
    assert np.mean([example.label == NOT_NEXT for example in examples]) == pytest.approx(0.5, abs=0.03)
    for example in examples:
        earlier, later = (first, second) if example.label == IS_NEXT else (second, first)
        assert earlier(example).stop == later(example).start
    used = Counter(
        token
        for example in draw(whole([[5] * 400]), 24, order=True)
        for token in (*first(example), *second(example))
    )
    assert used == Counter(range(2000))


def test_trimming_does_not_give_the_order_away():
    # In either order, the first segment loses its start and the second its end.
    examples = draw(whole([[10, 10]]), 15, epochs=20, order=True)
    assert {(e.label, first(e), second(e)) for e in examples} == {
        (IS_NEXT, range(4, 10), range(10, 16)),
        (NOT_NEXT, range(14, 20), range(6)),
    }
