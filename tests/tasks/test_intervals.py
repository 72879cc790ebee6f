import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from bertsmith.tasks.metrics import bootstrap, correlations, wilson, with_intervals


@given(st.integers(1, 500), st.floats(0, 1))
def test_wilsons_interval_equals_scipys(rows, share):
    hits = round(share * rows)
    expected = stats.binomtest(hits, rows).proportion_ci(method="wilson")
    assert wilson(hits / rows, rows) == pytest.approx(list(expected), abs=1e-4)


def test_correlations_equal_scipys_also_with_ties():
    x, noise = np.random.default_rng(0).integers(5, size=(2, 40)) + 1e9
    expected = {
        "pearson": stats.pearsonr(x, x + noise).statistic,
        "spearman": stats.spearmanr(x, x + noise).statistic,
    }
    assert correlations(x.tolist(), (x + noise).tolist()) == pytest.approx(expected)


def test_a_correlations_interval_equals_scipys():
    x, noise = np.random.default_rng(0).normal(size=(2, 40))
    expected = stats.pearsonr(x, x + noise)
    report = with_intervals({"rows": 40, "metrics": {"pearson": expected.statistic}})
    assert report["intervals"]["pearson"] == pytest.approx(list(expected.confidence_interval()), abs=1e-4)


@pytest.mark.parametrize("rows", [400, 80_000])
def test_the_bootstrap_of_a_mean_gives_its_standard_error(rows):
    values = np.random.default_rng(0).normal(50, 3, rows)
    low, high = bootstrap(lambda drawn: {"rmse": values[drawn].mean()}, rows)["rmse"]
    assert (low + high) / 2 == pytest.approx(values.mean())
    assert (high - low) / 2 == pytest.approx(1.96 * stats.sem(values), rel=0.15)


def test_a_few_right_answers_do_not_prove_perfection():
    report = {"rows": 12, "metrics": {"macro_f1": 1.0, "matthews": 1.0}}
    report["intervals"] = bootstrap(lambda _: report["metrics"], 12)
    assert all(low < 0.8 and high == pytest.approx(1) for low, high in with_intervals(report)["intervals"].values())
