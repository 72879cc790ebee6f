import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import accuracy_score, f1_score, matthews_corrcoef

from bertsmith.tasks.metrics import Matches, calibration_error, coverage
from bertsmith.tasks.multilabel import best_threshold, threshold_levels


def class_metrics(truths, predicted):
    """The label "-" stands for no prediction."""
    matches = Matches(zip(truths), [{label} - {"-"} for label in predicted])
    return matches.classification(matches.all_rows)


@pytest.mark.filterwarnings("ignore:A single label")
@given(st.lists(st.tuples(st.sampled_from("abcd"), st.sampled_from("abce-")), min_size=1))
def test_class_metrics_equal_scikit_learns(rows):
    truths, guesses = zip(*rows, strict=True)
    assert class_metrics(truths, guesses) == pytest.approx(
        {
            "accuracy": accuracy_score(truths, guesses),
            "macro_f1": f1_score(truths, guesses, labels=sorted({*truths, *guesses} - {"-"}), average="macro"),
            "matthews": matthews_corrcoef(truths, guesses),
        }
    )


def test_calibration_error_and_coverage_by_hand():
    scores = np.array([0.55, 0.58, 0.92, 0.96, 1.0])
    right = np.array([True, False, True, True, False])
    # The bin from 0.5 has scores of 1.13 and one hit, and that from 0.9 has 2.88 and two.
    assert calibration_error(scores, right) == pytest.approx((0.13 + 0.88) / 5)
    assert [tuple(row.values()) for row in coverage(scores, right)] == [
        (0, 1, 0.6),
        (0.6, 0.6, 2 / 3),
        (0.95, 0.4, 0.5),
        (0.99, 0.2, 0),
    ]


def test_many_labels_need_no_table_of_labels_by_labels():
    labels = [f"class{number}" for number in range(4000)]
    tracemalloc.start()
    try:
        metrics = class_metrics(labels, labels)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert metrics == {"accuracy": 1, "macro_f1": 1, "matthews": 1}
    assert peak < len(labels) ** 2


@pytest.mark.parametrize("seed", range(3))
def test_no_threshold_has_a_better_f1_than_the_chosen_one(seed):
    random = np.random.default_rng(seed)
    scores = random.integers(0, 101, 60) / 100  # so that scores fall on thresholds
    truths = random.random(60) < scores
    counts, true_counts = (np.bincount(threshold_levels(own), minlength=98) for own in (scores, scores[truths]))
    best = max(f1_score(truths, scores >= percent / 100) for percent in range(2, 99))
    assert f1_score(truths, scores >= best_threshold(counts, true_counts)) == pytest.approx(best)
