"""Whether a model is any good, in a few plain sentences.

A difference is beyond the noise when the other model's metric lies outside this one's 95% interval.
"""

import shlex
from collections.abc import Mapping, Sequence
from enum import Enum
from pathlib import Path
from typing import Any

from bertsmith.disk.paths import AnyPath
from bertsmith.notes import counted, shortened
from bertsmith.report.page import number
from bertsmith.tasks.metric_table import Metric, metric

Report = Mapping[str, Any]
LEAST_CONTEXT_GAIN = 0.1
_RELATIONS = {1: "clearly better than", 0: "within the noise of", -1: "clearly worse than"}
_NOTHING_MASKED = "The text had no word to mask, so nothing was measured. Give more text."
_NEAR_PERFECT = 0.97
_MANY_ROWS = 2000
_MANY_EPOCHS = 10
_POOR_CALIBRATION = 0.1


class Trend(Enum):
    IMPROVING = "It was still improving when the run ended"
    LEVEL = "It had stopped improving"
    WORSENING = "It had begun to get worse"
    UNKNOWN = "The run was too short to show whether it was still improving"


def trend_of(values: Sequence[float], known: Metric, noise: float) -> Trend:
    """`values` are a metric's, at even intervals of a run. Its last third must move it by more than `noise`."""
    if len(values) < 2:
        return Trend.UNKNOWN
    *earlier, last = values
    if any(known.gain(value, last) > noise for value in earlier):
        return Trend.WORSENING
    first_two_thirds = values[: 2 * len(values) // 3]
    if all(known.gain(last, value) > noise for value in first_two_thirds):
        return Trend.IMPROVING
    return Trend.LEVEL


def deciding_metric(report: Report, headline: tuple[str, ...]) -> str:
    names = [name.lstrip("-") for name in headline]
    return next((name for name in names if name in report["metrics"]), next(iter(report["metrics"])))


def as_argument(path: AnyPath) -> str:
    """A verdict is stored with the model, and a whole path may say more than a shared model should."""
    given = Path(path)
    if given.is_absolute():
        given = given.relative_to(Path.cwd()) if given.is_relative_to(Path.cwd()) else Path(given.name)
    return shlex.quote(given.as_posix())


def _standing(report: Report, name: str, other: float, headline: tuple[str, ...] = ()) -> int:
    """1 if the model is better than `other` beyond the noise, -1 if it is worse beyond it, and otherwise 0."""
    value = report["metrics"][name]
    low, high = report["intervals"].get(name, (value, value))
    if low <= other <= high:
        return 0
    return 1 if metric(name, headline).gain(value, other) > 0 else -1


def _measured(report: Report, name: str) -> str:
    text = f"{metric(name).title} is {number(report['metrics'][name])}"
    if interval := report["intervals"].get(name):
        text += f" (95% interval {number(interval[0])} to {number(interval[1])})"
    return text


def _rivals(report: Report) -> dict[str, Mapping[str, float]]:
    baseline = shortened(report["baseline"]["name"], 50)
    rivals = {f'the baseline "{baseline}"': report["baseline"]["metrics"]}
    if "probe" in report and report.get("best_epoch") != 0:
        rivals["a linear probe on the frozen encoder"] = report["probe"]
    if "metrics_before" in report:
        rivals["the starting model"] = report["metrics_before"]
    if "teacher" in report and report["scored_against"] == "labels":
        rivals["its teacher"] = report["teacher"]["metrics"]
    return rivals


def _lead_metric(report: Report, headline: tuple[str, ...]) -> str:
    return "accuracy" if "accuracy" in report["metrics"] else deciding_metric(report, headline)


def _beats_baseline(report: Report, name: str, headline: tuple[str, ...]) -> bool:
    return _standing(report, name, report["baseline"]["metrics"][name], headline) > 0


def _only_beats_guessing(report: Report, headline: tuple[str, ...]) -> bool:
    if "matthews" not in report["metrics"]:
        return False
    return _beats_baseline(report, "matthews", headline) and not _beats_baseline(report, "accuracy", headline)


def is_no_better_than_start(run: Report, headline: tuple[str, ...]) -> bool:
    name = deciding_metric(run, headline)
    before = run.get("metrics_before", {}).get(name)
    return before is not None and metric(name, headline).gain(run["metrics"][name], before) <= 0


def _comparison(report: Report, headline: tuple[str, ...], rows: str) -> str:
    name = _lead_metric(report, headline)
    clauses = []
    for rival, metrics in _rivals(report).items():
        if name in metrics:
            standing = _standing(report, name, metrics[name], headline)
            clauses.append(f"{_RELATIONS[standing]} {rival} ({number(metrics[name])})")
    sentence = f"On {rows}, its {_measured(report, name)}: {', and '.join(clauses)}"
    # With one common label, accuracy hides whether the rare ones are found.
    if _only_beats_guessing(report, headline):
        sentence += ", though its Matthews correlation shows that it does better than guessing"
    return f"{sentence}."


def _scored_rows(report: Report) -> str:
    return counted(report["queries"], "query") if "queries" in report else counted(report["rows"], "row")


def of_evaluation(report: Report, headline: tuple[str, ...]) -> str:
    comparison = _comparison(report, headline, _scored_rows(report))
    if not _beats_baseline(report, _lead_metric(report, headline), headline):
        return f"{comparison} These rows do not show that it is any better than the baseline."
    if "ece" in report["intervals"] and report["intervals"]["ece"][0] > _POOR_CALIBRATION:
        gap = number(report["metrics"]["ece"])
        return f"{comparison} Its scores are off by {gap} on average, so do not read them as probabilities."
    return comparison


def of_task_run(
    run: Report, headline: tuple[str, ...], trend: Trend, output: AnyPath, training_rows: int, doubt: str = ""
) -> str:
    """`doubt` says why the metrics may flatter the model, and then nothing else can be concluded from them."""
    scoring = f"`bertsmith evaluate {as_argument(output)} TEST_FILE`"
    rows = _scored_rows(run) + (", by cross-validation" if "folds" in run else "")
    comparison = _comparison(run, headline, rows)
    if doubt:
        return f"{doubt} {comparison} For a fair measure, run {scoring} on labelled rows that are new to it."

    name = _lead_metric(run, headline)
    progress = trend.value
    if run["best_epoch"] == 0:
        progress = "Fine-tuning did worse than a linear probe on the frozen encoder, so this model is the probe"
    elif trend is Trend.WORSENING and "folds" not in run:
        progress += ", and its best epoch was kept"
    next_step = scoring
    is_near_perfect = metric(name).highest == 1 and run["metrics"][name] >= _NEAR_PERFECT
    if is_no_better_than_start(run, headline):
        progress = "Training did not help"
        advice = "keep the starting model, or try a lower `--lr` or more data"
        if is_near_perfect:
            advice = "these rows are too easy to show a gain, so keep the starting model unless harder ones do"
    elif is_near_perfect:
        advice = "little is left to gain on rows like these"
    elif trend in (Trend.IMPROVING, Trend.UNKNOWN) and run["best_epoch"] != 0:
        advice = "a longer run would most likely help"
        next_step = (
            f"the same command with `--overwrite` and a budget of `--epochs {max(3, round(2 * run['epochs']))}`"
        )
    elif "teacher" in run:
        advice = "more text or more layers would most likely help"
    elif not _beats_baseline(run, name, headline):
        advice = "more rows, or a stronger starting model in the data's language, would most likely help"
    elif training_rows < _MANY_ROWS:
        advice = "more labelled rows would most likely help"
    else:
        advice = "a larger starting model, or cleaner labels, would most likely help"
    return f"{comparison} {progress}; {advice}. Next, run {next_step}."


def of_masked_words(report: Report) -> str:
    """For `evaluate`, which does not know the frequencies of the words that the model was trained on."""
    if "mlm_loss" not in report["metrics"]:
        return _NOTHING_MASKED
    return f"On this text, its {_measured(report, 'mlm_loss')}, and its {_measured(report, 'mlm_accuracy')}."


def of_pretraining(run: Report, trend: Trend, epochs: float, output: AnyPath, held_out: bool) -> str:
    metrics = run["metrics"]
    if "mlm_loss" not in metrics:
        return _NOTHING_MASKED
    gain = run["intervals"].get("context_gain", [0])[0]
    uses_context = gain > 0 and metrics["context_gain"] >= LEAST_CONTEXT_GAIN
    frequency = f"word frequency alone ({number(metrics['unigram_loss'])})"
    comparison = f"On {'held-out' if held_out else 'its own training'} text, its {_measured(run, 'mlm_loss')}: "
    if uses_context:
        comparison += f"clearly better than {frequency}"
    else:
        comparison += f"on hidden words, it has learned next to nothing past {frequency}"
    if "mlm_loss" in run.get("metrics_before", {}):
        before = run["metrics_before"]["mlm_loss"]
        comparison += (
            f", and {_RELATIONS[_standing(run, 'mlm_loss', before)]} the starting model ({number(before)})"
        )

    needs_text = not held_out or trend is Trend.WORSENING or epochs >= _MANY_EPOCHS
    advice = f"{'more text' if needs_text else 'a larger budget'} would most likely help"
    if uses_context:
        next_step = f"`bertsmith finetune LABELLED_FILE --model {as_argument(output)} -o my-model`"
    else:
        next_step = f"the same command with {'more text' if needs_text else 'a larger budget'} and `--overwrite`"
    return f"{comparison}. {trend.value}; {advice}. Next, run {next_step}."


def of_unfinished(steps: int, scored_at: int | None) -> str:
    sentences = ["This run has not finished, and the same command resumes it."]
    if scored_at != steps:
        sentences.append(f"Its saved weights, those after step {steps:,}, have not been scored.")
    if scored_at not in (None, steps):
        sentences.append(f"Its last metrics are of other weights, those after step {scored_at:,}.")
    return " ".join(sentences)
