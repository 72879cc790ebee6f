"""Whether a model is any good, in a few plain sentences. They are stored with the model, so they hold no path.

A difference is beyond the noise when the other model's metric lies outside this one's 95% interval.
Give no advice that benchmarks/advice.py has not found right nine times in ten.
"""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from bertsmith.labels import entities_of
from bertsmith.notes import counted, shortened
from bertsmith.report.page import number
from bertsmith.report.wording import lexical_name, scored_rows, seen_rows
from bertsmith.task_table import PRETRAINING_TASK, LabelKind, label_kind
from bertsmith.tasks.metrics import metric

Report = Mapping[str, Any]
LEAST_CONTEXT_GAIN = 0.1
_RELATIONS = {1: "clearly better than", 0: "within the noise of", -1: "clearly worse than"}
_NOTHING_MASKED = "The text had no word to mask."
_EVALUATE = "`bertsmith evaluate MODEL TEST_FILE`"
_KEPT_START = "Training did not help, so the saved weights are the starting model's."
_FAILED_RECALL = 0.2
_NAMED_LABELS = 5
_POOR_CALIBRATION = 0.1


def deciding_metric(report: Report, headline: tuple[str, ...]) -> str:
    names = [name.lstrip("-") for name in headline]
    return next((name for name in names if name in report["metrics"]), next(iter(report["metrics"])))


def _lead_metric(report: Report, headline: tuple[str, ...]) -> str:
    """Accuracy and micro F1 can be high while the rare labels are never found."""
    return deciding_metric(report, ("macro_f1", *headline))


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


def _chance_macro_f1(report: Report) -> float:
    """The most that guessing can expect, which is more than a constant label scores."""
    fractions = [scores["support"] / report["rows"] for scores in report["labels"].values() if scores["support"]]
    if label_kind(report["task"]) is LabelKind.CLASS:
        return 1 / len(fractions)  # by guessing each label as often as it occurs
    return fmean([2 * fraction / (1 + fraction) for fraction in fractions] or [0])  # by giving every label


def _baselines(report: Report, headline: tuple[str, ...]) -> list[tuple[str, Mapping[str, float]]]:
    """The best one, and then the lexical one. To beat the others says nothing more, and sounds like praise."""
    name = _lead_metric(report, headline)
    lexical = []
    if report.get("lexical"):
        what = "a look-up of known entities" if lexical_name(report) == "look-up" else "TF-IDF"
        how = " cross-validated on these rows" if "lexical_folds" in report else ""
        lexical = [(what + how, report["lexical"])]
    trivial = [(f'the baseline "{shortened(report["baseline"]["name"], 50)}"', report["baseline"]["metrics"])]
    if name == "macro_f1" and "labels" in report:
        trivial.append(("guessing", {name: _chance_macro_f1(report)}))
    best = max(lexical + trivial, key=lambda baseline: metric(name, headline).gain(baseline[1][name], 0))
    return lexical if best in lexical else [best, *lexical]


def _comparison(report: Report, headline: tuple[str, ...]) -> str:
    name = _lead_metric(report, headline)
    rivals = _baselines(report, headline)
    if "probe" in report and report.get("best_epoch") != 0:
        rivals.append(("a linear probe", report["probe"]))
    if "metrics_before" in report and not report.get("kept_start"):
        rivals.append(("the starting model", report["metrics_before"]))
    if report.get("scored_against") == "labels":
        rivals.append(("its teacher", report["teacher"]["metrics"]))
    clauses = [
        f"{_RELATIONS[_standing(report, name, metrics[name], headline)]} {rival} ({number(metrics[name])})"
        for rival, metrics in rivals
        if name in metrics
    ]
    truth = ", with its teacher's answers as the truth" if report.get("scored_against") == "teacher" else ""
    return f"On {scored_rows(report)}{truth}, its {_measured(report, name)}: {', and '.join(clauses)}."


def _listed(names: Sequence[str]) -> str:
    others = len(names) - _NAMED_LABELS
    return ", ".join(names[:_NAMED_LABELS]) + (f" and {others:,} more" if others > 0 else "")


def _weak_labels(report: Report, labels: Sequence[str]) -> list[str]:
    """Sentences on the labels that failed, commonest first, and on those that the scored rows lack."""
    if "labels" not in report or label_kind(report["task"]) is LabelKind.ANSWERS:
        return []
    if label_kind(report["task"]) is LabelKind.ENTITIES:
        labels = [entity.label for tag in labels for entity in entities_of([tag])]
    measured = {label: scores for label, scores in report["labels"].items() if scores["support"]}
    failed = [
        f'"{shortened(label, 40)}" (finds {round(scores["recall"] * scores["support"]):,} of {scores["support"]:,})'
        for label, scores in sorted(measured.items(), key=lambda item: -item[1]["support"])
        if scores["recall"] <= _FAILED_RECALL
    ]
    absent = [f'"{shortened(label, 40)}"' for label in dict.fromkeys(labels) if label not in measured]
    sentences = []
    if failed:
        sentences.append(f"It fails on {counted(len(failed), 'label')}: {_listed(failed)}.")
    if absent:
        sentences.append(
            f"It was never measured on {counted(len(absent), 'label')} that no scored row has: {_listed(absent)}."
        )
    return sentences


def _findings(report: Report, headline: tuple[str, ...], labels: Sequence[str]) -> list[str]:
    sentences = [_comparison(report, headline), seen_rows(report), *_weak_labels(report, labels)]
    return [sentence for sentence in sentences if sentence]


def _unscored(why: str) -> str:
    return f"{why} This model has no score. To get one, run {_EVALUATE} on data that is new to it.".strip()


def of_evaluation(report: Report, headline: tuple[str, ...], labels: Sequence[str] = ()) -> str:
    """`labels` are those of the model's head."""
    sentences = _findings(report, headline, labels)
    if "ece" in report["intervals"] and report["intervals"]["ece"][0] > _POOR_CALIBRATION:
        gap = number(report["metrics"]["ece"])
        sentences.append(f"Its scores are off by {gap} on average, so do not read them as probabilities.")
    return " ".join(sentences)


def of_finetuned(run: Report, headline: tuple[str, ...], labels: Sequence[str], why_unscored: str = "") -> str:
    """For `finetune` and `distill`. `why_unscored` is a sentence, for a run with no metrics."""
    if not run["metrics"]:
        return _unscored(why_unscored)
    sentences = _findings(run, headline, labels)
    if run.get("kept_start"):
        sentences.insert(0, _KEPT_START)
    elif run.get("best_epoch") == 0:
        sentences.append("Fine-tuning did worse than a linear probe, so this model is the probe.")
    if run["epochs"] < 1:
        sentences.append(f"The budget ended training before one pass over the rows, at epoch {run['epochs']:.2g}.")
    return " ".join([*sentences, f"Next, run {_EVALUATE}."])


def of_masked_words(report: Report) -> str:
    """For `evaluate`, which does not know the frequencies of the words that the model was trained on."""
    if "mlm_loss" not in report["metrics"]:
        return f"Nothing was measured. {_NOTHING_MASKED}"
    measured = f"On this text, its {_measured(report, 'mlm_loss')}, and its {_measured(report, 'mlm_accuracy')}."
    return f"{measured} {seen_rows(report)}".strip()


def of_pretrained(run: Report, why_unscored: str = "") -> str:
    """`run` has `metrics`, `intervals`, `epochs`, and any `metrics_before`, `kept_start` and `seen_rows`."""
    metrics = run["metrics"]
    if "mlm_loss" not in metrics:
        return _unscored(why_unscored or _NOTHING_MASKED)
    uses_context = (
        run["intervals"].get("context_gain", [0])[0] > 0 and metrics["context_gain"] >= LEAST_CONTEXT_GAIN
    )
    relation = _RELATIONS[1] if uses_context else "on hidden words, it has learned next to nothing past"
    comparison = f"{relation} word frequency alone ({number(metrics['unigram_loss'])})"
    before = run.get("metrics_before", {}).get("mlm_loss")
    if before is not None and not run.get("kept_start"):
        comparison += (
            f", and {_RELATIONS[_standing(run, 'mlm_loss', before)]} the starting model ({number(before)})"
        )
    sentences = [
        _KEPT_START if run.get("kept_start") else "",
        f"On held-out text, its {_measured(run, 'mlm_loss')}: {comparison}.",
        seen_rows({**run, "task": PRETRAINING_TASK}),
    ]
    if before is None and run["epochs"] < 1:
        sentences.append("To lower the loss, run it again with `--overwrite` and four times the budget.")
    if uses_context:
        sentences.append("To teach it a task, run `bertsmith finetune LABELLED_FILE --model MODEL -o NEW_MODEL`.")
    return " ".join(filter(None, sentences))


def of_unfinished(steps: int, scored_at: int | None) -> str:
    sentences = ["This run has not finished, and the same command resumes it."]
    if scored_at != steps:
        sentences.append(f"Its saved weights, those after step {steps:,}, have not been scored.")
    if scored_at not in (None, steps):
        sentences.append(f"Its last metrics are of other weights, those after step {scored_at:,}.")
    return " ".join(sentences)
