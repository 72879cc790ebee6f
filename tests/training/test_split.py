from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from bertsmith.training.split import duplicate_key, validation_rows


def test_sorted_and_skewed_rows_give_each_class_its_fraction():
    labels = ["a"] * 95 + ["b"] * 4 + ["c"]
    chosen = validation_rows(list(map(str, range(100))), list(zip(labels)), seed=0)
    assert Counter(labels[row] for row in chosen) == {"a": 19, "b": 1}


def test_a_large_set_gives_up_no_more_than_it_needs_to():
    assert len(validation_rows(list(map(str, range(50_000))), [()] * 50_000, seed=0)) == 2000


def test_texts_that_differ_in_punctuation_are_duplicates():
    assert duplicate_key(["<< Aspirin >> blocks [[ COX ]]."]) == duplicate_key(["aspirin blocks << COX >>"])
    assert len({duplicate_key([text]) for text in ("😀", "😡", "好", "坏")}) == 4


@given(
    st.lists(st.tuples(st.integers(0, 25), st.sets(st.sampled_from("abcde"), max_size=2)), min_size=1),
    st.integers(),
)
def test_duplicates_stay_together_and_every_class_is_trained(rows, seed):
    keys, classes = [str(key) for key, _ in rows], [sorted(names) for _, names in rows]
    chosen = validation_rows(keys, classes, seed)
    kept = set(range(len(rows))) - chosen
    assert kept and {keys[row] for row in chosen}.isdisjoint(keys[row] for row in kept)
    assert {name for row in kept for name in classes[row]} == {name for names in classes for name in names}
