"""`report.html`: how a training run went."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from bertsmith.report.charts import Chart, Line
from bertsmith.report.page import Page, render
from bertsmith.task_table import LabelKind, label_kind
from bertsmith.tasks.claims import Judged
from bertsmith.tasks.metrics import METRIC_MEANINGS, commonest_labels, commonest_mistakes, confused_labels
from bertsmith.tasks.protocol import Progress

_WIDEST_MATRIX = 30


class SettingRow(NamedTuple):
    name: str
    value: str
    why: str


class MaskedSample(NamedTuple):
    """A held-out text with one token hidden."""

    before: str
    truth: str
    after: str
    guesses: list[dict[str, Any]]


@dataclass(frozen=True)
class ReportContent:
    """What a command has to say of its run, beyond the metrics that every run has."""

    settings: Sequence[SettingRow]
    baselines: dict[str, tuple[str, float]] = field(default_factory=dict)  # for a metric: a name, and its value
    curves_on_a_sample: bool = False  # but for their first and last points
    loss_caption: str = ""
    masked: Sequence[MaskedSample] = ()
    samples: Sequence[Judged] = ()
    mistakes: Sequence[Judged] = ()
    searched: int = 0  # how many rows the mistakes are from


def run_page(heading: dict[str, Any], run: dict[str, Any], progress: Progress, content: ReportContent) -> Page:
    """`heading` has the run's `name`, `command`, `task`, `hardware`, `duration`, `notes` and `finished`."""
    metrics = {name: value for name, value in run["metrics"].items() if name != "unigram_loss"}
    confusion = run.get("confusion", {})
    labels = run.get("labels", {})
    classes = confused_labels(confusion)
    values = {
        "run": run,
        "has_entities": label_kind(heading["task"]) is LabelKind.ENTITIES,
        "content": content,
        "metrics": metrics,
        "meanings": METRIC_MEANINGS,
        "charts": _charts(run, progress, content),
        "labels": commonest_labels(labels),
        "rarer_labels": len(labels) - len(commonest_labels(labels)),
        "classes": classes if len(classes) <= _WIDEST_MATRIX else [],
        "confusions": commonest_mistakes(confusion),
    }
    return render("run.html", heading | values)


def _charts(run: dict[str, Any], progress: Progress, content: ReportContent) -> list[Chart]:
    by_epoch = "best_epoch" in run
    axis = "epoch" if by_epoch else "step"
    scale = progress.epochs / progress.steps if by_epoch else 1

    def curve(name: str) -> list[tuple[float, float]]:
        return [(row.get(axis, 0), row[name]) for row in progress.history if name in row]

    def flat(value: float) -> list[tuple[float, float]]:
        return [(0, value), (progress.steps * scale, value)]

    charts = []
    for name, (baseline, value) in content.baselines.items():
        if points := curve(name):
            # Joined up, the step from a sample's metric to the whole text's would look like a turn in the curve.
            whole_text_at = (0, progress.steps) if content.curves_on_a_sample else ()
            whole = [point for point in points if point[0] in whole_text_at]
            on_the_way = [point for point in points if point not in whole]
            lines = [
                Line("a sample" if content.curves_on_a_sample else "validation", on_the_way),
                Line("all validation text", whole, "dots"),
                Line(baseline, flat(value), "baseline"),
            ]
            lines = [line for line in lines if line.points]
            charts.append(Chart(name, axis, lines, METRIC_MEANINGS.get(name, ""), run.get("best_epoch")))
    if progress.losses:
        # A run that began under an earlier release has no losses from before it resumed.
        unrecorded = progress.steps - sum(steps for steps, _ in progress.losses)
        ends = list(accumulate((steps for steps, _ in progress.losses), initial=unrecorded))[1:]
        losses = [(end * scale, total / steps) for end, (steps, total) in zip(ends, progress.losses, strict=True)]
        charts.append(Chart("training loss", axis, [Line("training", losses)], content.loss_caption))
    rows = [{"tokens": 0, "train_seconds": 0.0}, *(row for row in progress.history if row["step"])]
    speeds = [
        (row[axis], (row["tokens"] - earlier["tokens"]) / (row["train_seconds"] - earlier["train_seconds"]))
        for earlier, row in pairwise(rows)
        if row["train_seconds"] > earlier["train_seconds"]
    ]
    if len(speeds) > 1:
        caption = "between validations, without padding"
        charts.append(Chart("tokens a second", axis, [Line("training", speeds)], caption, from_zero=True))
    return charts
