import pytest

from bertsmith.runs.verdict import Trend, of_evaluation, of_task_run, trend_of
from bertsmith.tasks.metric_table import METRICS

HEADLINE = ("macro_f1",)


def run_with(accuracy, baseline, **others):
    return {
        "rows": 400,
        "epochs": 3,
        "best_epoch": 3,
        "metrics": {"accuracy": accuracy, "macro_f1": 0.6, "matthews": 0.2},
        "intervals": {
            "accuracy": [accuracy - 0.04, accuracy + 0.04],
            "macro_f1": [0.55, 0.65],
            "matthews": [0.1, 0.3],
        },
        "baseline": {"name": "always yes", "metrics": {"accuracy": baseline, "macro_f1": 0.41, "matthews": 0}},
        **others,
    }


@pytest.mark.parametrize(
    ("accuracy", "relation"),
    [(0.6, "clearly worse than"), (0.657, "within the noise of"), (0.8, "clearly better than")],
)
def test_the_baseline_is_beaten_only_beyond_the_interval(accuracy, relation):
    verdict = of_evaluation(run_with(accuracy, 0.691), HEADLINE)
    assert f'{relation} the baseline "always yes" (0.691)' in verdict
    assert ("do not show that it is any better" in verdict) == (accuracy < 0.8)
    assert ("it does better than guessing" in verdict) == (accuracy < 0.8)


def test_a_lower_error_is_the_better_one():
    report = {"rows": 50, "metrics": {"rmse": 2.0}, "intervals": {"rmse": [1.5, 2.5]}}
    report["baseline"] = {"name": "always 7", "metrics": {"rmse": 4.0}}
    assert "clearly better than" in of_evaluation(report, ("-rmse",))


@pytest.mark.parametrize(
    ("name", "values", "trend"),
    [
        ("accuracy", [0.5, 0.6, 0.7], Trend.IMPROVING),
        ("accuracy", [0.5, 0.7, 0.705], Trend.LEVEL),
        ("accuracy", [0.5, 0.7, 0.6], Trend.WORSENING),
        ("rmse", [0.7, 0.6, 0.5], Trend.IMPROVING),
        ("accuracy", [0.5], Trend.UNKNOWN),
    ],
)
def test_a_trend_must_exceed_the_noise(name, values, trend):
    assert trend_of(values, METRICS[name], noise=0.01) is trend


def test_the_advice_follows_the_trend_and_names_no_private_path(tmp_path):
    run = run_with(0.8, 0.5, probe={"accuracy": 0.79})
    assert "--epochs 6" in of_task_run(run, HEADLINE, Trend.IMPROVING, tmp_path, 300)
    level = of_task_run(run, HEADLINE, Trend.LEVEL, tmp_path / "my model", 300)
    assert "within the noise of a linear probe" in level and "more labelled rows" in level
    assert level.endswith("`bertsmith evaluate 'my model' TEST_FILE`.")


@pytest.mark.parametrize(("accuracy", "advice"), [(0.8, "a lower `--lr`"), (1.0, "too easy to show a gain")])
def test_a_run_that_only_ties_with_its_start_did_not_help(tmp_path, accuracy, advice):
    run = run_with(accuracy, 0.5, metrics_before={"accuracy": accuracy, "macro_f1": 0.6})
    verdict = of_task_run(run, HEADLINE, Trend.LEVEL, tmp_path, 300)
    assert "Training did not help" in verdict and advice in verdict
    run["metrics_before"]["macro_f1"] = 0.5
    assert "did not help" not in of_task_run(run, HEADLINE, Trend.LEVEL, tmp_path, 300)
