import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bertsmith.pretraining.objective import SampledSoftmax

ZIPF_COUNTS = 100_000 // np.arange(1, 2001)


def test_inclusion_probabilities_by_hand():
    # The smoothed counts are 27, 8 and 1 of 36. So with 2 draws, the second has 4/9, and 15/95 to be the target.
    _, log_probabilities, _ = SampledSoftmax(np.array([80, 15, 0]), draws=2)(np.array([1]))
    assert np.exp(log_probabilities[:2]) == pytest.approx([1, 1 - (5 / 9) * (80 / 95)])


def test_a_sample_estimates_the_softmaxs_denominator_without_bias():
    generator = np.random.default_rng(0)
    scores = generator.random(2000)
    sampler = SampledSoftmax(ZIPF_COUNTS, draws=200)
    estimates = []
    for _ in range(500):
        ids, log_probabilities, _ = sampler(generator.choice(2000, 300, p=ZIPF_COUNTS / ZIPF_COUNTS.sum()))
        assert len(ids) < 400
        estimates.append((scores[ids] / np.exp(log_probabilities)).sum())
    assert np.mean(estimates) == pytest.approx(scores.sum(), rel=0.015)


@given(st.lists(st.integers(0, 1999), min_size=1, max_size=50))
def test_every_target_is_a_candidate_and_the_same_batch_draws_the_same(targets):
    (ids, _, classes), (ids_again, _, _) = (
        SampledSoftmax(ZIPF_COUNTS, draws=100)(np.array(targets)) for _ in range(2)
    )
    assert ids[classes].tolist() == targets
    assert ids.tolist() == ids_again.tolist()
