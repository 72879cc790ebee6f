"""Whether a model is any good, in a few plain sentences. They are stored with the model, so they hold no path.

The terminal and the run's report describe a score in the same words. A difference is beyond the noise when the
other model's metric lies outside this model's 95% interval. Give only advice that has been measured to be right
nine times in ten.
"""

from collections.abc import Mapping, Sequence
from enum import Enum
from statistics import fmean
from typing import Any

from bertsmith.notes import counted, shortened
from bertsmith.task_table import PRETRAINING_TASK, LabelKind, gives_embeddings, label_kind
from bertsmith.tasks.metrics import metric

# A `results.Evaluation` or a `results.Run`.
Report = Mapping[str, Any]
LINEAR_PROBE = "A linear probe is a linear model on the starting model's vectors, with no fine-tuning."
_MIN_CONTEXT_GAIN = 0.1
_BETTER, _WITHIN_NOISE, _WORSE = "clearly better than", "within the noise of", "clearly worse than"
_NOTHING_MASKED = "The text had no word to mask."
_EVALUATE = "`bertsmith evaluate MODEL TEST_FILE`"
_KEPT_START = "Training did not help, so the saved weights are the starting model's."
_FAILED_RECALL = 0.2
_NAMED_LABELS = 5
_POOR_CALIBRATION = 0.1


class SavedModel(Enum):
    """Which model a task's run saves."""

    TRAINED = "the trained model"
    PROBE = "the probe"
    START = "the starting model"


def of_evaluation(report: Report, best_metric: str | None = None, labels: Sequence[str] = ()) -> str:
    """`labels` are the model's classes or types of entity. `best_metric` defaults to the report's first."""
    sentences = _findings(report, best_metric, labels, SavedModel.TRAINED)
    if "ece" in report["intervals"] and report["intervals"]["ece"][0] > _POOR_CALIBRATION:
        gap = number(report["metrics"]["ece"])
        sentences.append(f"Its scores are off by {gap} on average, so do not read them as probabilities.")
    if "difference" in report:
        sentences.append(_paired_finding(report, _headline_metric(report, best_metric)))
    return " ".join(sentences)


def _paired_finding(report: Report, name: str) -> str:
    value, (low, high) = report["difference"][name]["value"], report["difference"][name]["interval"]
    relation = _WITHIN_NOISE if low <= 0 <= high else _BETTER if metric(name).gain(value, 0) > 0 else _WORSE
    other = number(report["against"]["metrics"][name])
    difference = f"{value:+.3f} (95% interval {low:+.3f} to {high:+.3f})"
    return f"Row by row, it is {relation} the other model ({other}): the difference is {difference}."


def of_finetuned(
    run: Report, best_metric: str, labels: Sequence[str], saved: SavedModel = SavedModel.TRAINED
) -> str:
    """For `finetune` and `distill`."""
    sentences = _findings(run, best_metric, labels, saved)
    if saved is SavedModel.START:
        sentences.insert(0, _KEPT_START)
    elif saved is SavedModel.PROBE:
        sentences.append("Fine-tuning did worse than a linear probe, so this model is the probe.")
    if run["epochs"] < 1:
        sentences.append(f"The budget ended training before one pass over the rows, at epoch {run['epochs']:.2g}.")
    return " ".join([*sentences, f"Next, run {_EVALUATE}."])


def of_masked_words(report: Report) -> str:
    """For `evaluate`, which does not know the frequencies of the words that the model was trained on."""
    if "mlm_loss" not in report["metrics"]:
        return f"Nothing was measured. {_NOTHING_MASKED}"
    measured = f"On this text, its {_measured(report, 'mlm_loss')}, and its {_measured(report, 'mlm_accuracy')}."
    return f"{measured} {_seen_rows(report)}".strip()


def of_pretrained(run: Report, why_unscored: str = "") -> str:
    """`run` has `metrics`, `intervals`, `epochs`, and any `metrics_before`, `kept_start` and `seen_rows`."""
    metrics = run["metrics"]
    if "mlm_loss" not in metrics:
        return of_unscored(why_unscored or _NOTHING_MASKED)
    lowest_gain = run["intervals"].get("context_gain", [0])[0]
    uses_context = lowest_gain > 0 and metrics["context_gain"] >= _MIN_CONTEXT_GAIN
    relation = _BETTER if uses_context else "on hidden words, it has learned next to nothing past"
    comparison = f"{relation} word frequency alone ({number(metrics['unigram_loss'])})"
    before = run.get("metrics_before", {}).get("mlm_loss")
    if before is not None and not run.get("kept_start"):
        comparison += f", and {_relation(run, 'mlm_loss', before)} the starting model ({number(before)})"
    sentences = [
        _KEPT_START if run.get("kept_start") else "",
        f"On held-out text, its {_measured(run, 'mlm_loss')}: {comparison}.",
        _seen_rows({**run, "task": PRETRAINING_TASK}),
    ]
    if before is None and run["epochs"] < 1:
        sentences.append("To lower the loss, run it again with `--overwrite` and four times the budget.")
    if uses_context:
        sentences.append("To teach it a task, run `bertsmith finetune LABELLED_FILE --model MODEL -o NEW_MODEL`.")
    return " ".join(filter(None, sentences))


def of_unscored(why: str) -> str:
    return f"{why} This model has no score. To get one, run {_EVALUATE} on data that is new to it.".strip()


def of_unfinished(steps: int, scored_at: int | None) -> str:
    sentences = ["This run has not finished, and the same command resumes it."]
    if scored_at != steps:
        sentences.append(f"Its saved weights, from step {steps:,}, have not been scored.")
    if scored_at not in (None, steps):
        sentences.append(f"Its last metrics are of the weights from step {scored_at:,}.")
    return " ".join(sentences)


def number(value: float) -> str:
    """Formats a metric or a count, to the digits that mean something."""
    if isinstance(value, int) or abs(value) >= 1000:
        return f"{value:,.0f}"
    return f"{value:.3f}" if abs(value) >= 0.001 or not value else f"{value:.2g}"


def scored_rows(report: Report, kind: str = "") -> str:
    """Such as "240 validation rows (12 distinct)"."""
    words = counted(report.get("queries", report["rows"]), kind + _row_noun(report, "document"))
    if "queries" not in report and report.get("distinct_rows", report["rows"]) < report["rows"]:
        words += f" ({report['distinct_rows']:,} distinct)"
    return f"{words}, by cross-validation" if "folds" in report else words


def lexical_name(report: Report) -> str:
    return "look-up" if label_kind(report["task"]) is LabelKind.ENTITIES else "TF-IDF"


def lexical_meaning(report: Report) -> str:
    rows = "these rows, by cross-validation" if "lexical_folds" in report else "the training rows"
    if lexical_name(report) == "look-up":
        return f"The look-up tags the phrases that are entities in {rows}."
    if gives_embeddings(report["task"]):
        return "TF-IDF is the cosine of the two texts' weighted word counts."
    return f"TF-IDF is a linear model of word counts, fitted on {rows}."


def _row_noun(report: Report, for_text: str) -> str:
    if "queries" in report:
        return "query"
    return for_text if report.get("task") == PRETRAINING_TASK else "row"


def _seen_rows(report: Report) -> str:
    """A sentence on the rows that the model trained on. Empty if it is known to have seen none."""
    seen = report.get("seen_rows", 0)
    learner = "the model or its teacher" if "teacher" in report else "the model"
    if seen is None:
        return f"It is unknown whether {learner} trained on this data. If so, the score is too high."
    rows = counted(seen, _row_noun(report, "sentence"))
    return f"That leaves out {rows} that {learner} trained on." if seen else ""


def _measured(report: Report, name: str) -> str:
    text = f"{metric(name).title} is {number(report['metrics'][name])}"
    if interval := report["intervals"].get(name):
        text += f" (95% interval {number(interval[0])} to {number(interval[1])})"
    return text


def _relation(report: Report, name: str, other: float) -> str:
    value = report["metrics"][name]
    low, high = report["intervals"].get(name, (value, value))
    if low <= other <= high:
        return _WITHIN_NOISE
    return _BETTER if metric(name).gain(value, other) > 0 else _WORSE


def _headline_metric(report: Report, best_metric: str | None) -> str:
    name = best_metric or next(iter(report["metrics"]))
    if name in ("accuracy", "micro_f1", "f1") and "macro_f1" in report["metrics"]:
        return "macro_f1"  # the others can be high while the rare labels are never found
    return name


def _findings(report: Report, best_metric: str | None, labels: Sequence[str], saved: SavedModel) -> list[str]:
    name = _headline_metric(report, best_metric)
    baselines = _baselines(report, name)
    if "probe" in report and saved is SavedModel.TRAINED:
        baselines.append(("a linear probe", report["probe"]))
    if "metrics_before" in report and saved is not SavedModel.START:
        baselines.append(("the starting model", report["metrics_before"]))
    if report.get("scored_against") == "labels":
        baselines.append(("its teacher", report["teacher"]["metrics"]))
    clauses = [
        f"{_relation(report, name, metrics[name])} {baseline} ({number(metrics[name])})"
        for baseline, metrics in baselines
        if name in metrics
    ]
    truth = ", with its teacher's predictions as the truth" if report.get("scored_against") == "teacher" else ""
    if len(clauses) > 1:
        clauses[-1] = f"and {clauses[-1]}"
    against = f": {', '.join(clauses)}" if clauses else ""
    comparison = f"On {scored_rows(report)}{truth}, its {_measured(report, name)}{against}."
    return list(filter(None, [comparison, _seen_rows(report), *_weak_labels(report, labels)]))


def _baselines(report: Report, name: str) -> list[tuple[str, Mapping[str, float]]]:
    """The best baseline, and then the lexical one. To beat the others says nothing more, and sounds like praise."""
    lexical = []
    if report.get("lexical"):
        what = "a look-up of known entities" if lexical_name(report) == "look-up" else "TF-IDF"
        how = " cross-validated on these rows" if "lexical_folds" in report else ""
        lexical = [(what + how, report["lexical"])]
    trivial = [(f'the baseline "{shortened(report["baseline"]["name"], 50)}"', report["baseline"]["metrics"])]
    if name == "macro_f1" and "labels" in report:
        trivial.append(("guessing", {name: _chance_macro_f1(report)}))
    measured = [baseline for baseline in lexical + trivial if name in baseline[1]]
    best = max(measured, key=lambda baseline: metric(name).gain(baseline[1][name], 0), default=None)
    return lexical if best is None or best in lexical else [best, *lexical]


def _chance_macro_f1(report: Report) -> float:
    """The most that guessing can expect, which is more than a constant label scores."""
    fractions = [scores["support"] / report["rows"] for scores in report["labels"].values() if scores["support"]]
    if label_kind(report["task"]) is LabelKind.CLASS:
        return 1 / len(fractions)  # by guessing each label as often as it occurs
    return fmean([2 * fraction / (1 + fraction) for fraction in fractions] or [0])  # by giving every label


def _weak_labels(report: Report, labels: Sequence[str]) -> list[str]:
    """Sentences on the labels that failed, commonest first, and on those that the scored rows lack."""
    if "labels" not in report or label_kind(report["task"]) is LabelKind.ANSWERS:
        return []
    measured = {label: scores for label, scores in report["labels"].items() if scores["support"]}
    failed = [
        f'"{shortened(label, 40)}" (finds {round(scores["recall"] * scores["support"]):,} of {scores["support"]:,})'
        for label, scores in sorted(measured.items(), key=lambda item: -item[1]["support"])
        if scores["recall"] <= _FAILED_RECALL
    ]
    absent = [f'"{shortened(label, 40)}"' for label in labels if label not in measured]
    sentences = []
    if failed:
        sentences.append(f"It fails on {counted(len(failed), 'label')}: {_first_few(failed)}.")
    if absent:
        never = f"It was never measured on {counted(len(absent), 'label')}"
        sentences.append(f"{never} that no scored row has: {_first_few(absent)}.")
    return sentences


def _first_few(names: Sequence[str]) -> str:
    others = len(names) - _NAMED_LABELS
    return ", ".join(names[:_NAMED_LABELS]) + (f" and {others:,} more" if others > 0 else "")
