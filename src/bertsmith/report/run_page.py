"""`report.html`: how a training run went. It is shared with the model, so it quotes no row and no path."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from bertsmith.report import wording
from bertsmith.report.charts import Chart, Line
from bertsmith.report.page import Page, render
from bertsmith.task_table import LabelKind, label_kind
from bertsmith.tasks.metric_table import metric
from bertsmith.tasks.metrics import commonest_labels, commonest_mistakes, confused_labels
from bertsmith.tasks.protocol import Progress

_WIDEST_MATRIX = 30


class SettingRow(NamedTuple):
    name: str
    value: str
    why: str


@dataclass(frozen=True)
class ReportContent:
    """What a command has to say of its run, beyond the metrics that every run has."""

    settings: Sequence[SettingRow]
    baselines: dict[str, tuple[str, float]] = field(default_factory=dict)  # for a metric: a name, and its value
    curves_on_a_sample: bool = False  # but for their first and last points
    loss_caption: str = ""
    headline: tuple[str, ...] = ()  # of the task, which gives the direction of a metric of its own


def run_page(heading: dict[str, Any], run: dict[str, Any], progress: Progress, content: ReportContent) -> Page:
    """`heading` has the run's `name`, `command`, `task`, `hardware`, `duration` and `finished`."""
    # An unfinished run may have trained on since it was scored, and those metrics are not the saved model's.
    scored = run if run.get("scored_at_step", run["steps"]) == run["steps"] else {"metrics": {}}
    metrics = {name: value for name, value in scored["metrics"].items() if name != "unigram_loss"}
    confusion = scored.get("confusion", {})
    labels = scored.get("labels", {})
    classes = confused_labels(confusion)
    values = {
        "run": run,
        "has_entities": label_kind(heading["task"]) is LabelKind.ENTITIES,
        "content": content,
        "wording": wording,
        "metrics": metrics,
        "described": partial(metric, headline=content.headline),
        "coverage": scored.get("coverage", []),
        "charts": _charts(run, progress, content),
        "labels": commonest_labels(labels),
        "columns": [metric(name) for name in next(iter(labels.values()), ()) if name != "support"],
        "rarer_labels": len(labels) - len(commonest_labels(labels)),
        "classes": classes if len(classes) <= _WIDEST_MATRIX else [],
        "confusions": commonest_mistakes(confusion),
    }
    return render("run.html", heading | values)


def _charts(run: dict[str, Any], progress: Progress, content: ReportContent) -> list[Chart]:
    by_epoch = "best_epoch" in run
    axis = "epoch" if by_epoch else "step"
    scale = progress.epochs / progress.steps if by_epoch else 1
    history = [row for row in progress.history if not row.get("saved")]

    def curve(name: str) -> list[tuple[float, float]]:
        return [(row.get(axis, 0), row[name]) for row in history if name in row]

    def flat(value: float) -> list[tuple[float, float]]:
        return [(0, value), (progress.steps * scale, value)]

    charts = []
    for name, (baseline, value) in content.baselines.items():
        if (points := curve(name)) and "folds" not in run:
            # Joined up, the step from a sample's metric to the whole text's would look like a turn in the curve.
            whole_text_at = (0, progress.steps) if content.curves_on_a_sample else ()
            whole = [point for point in points if point[0] in whole_text_at]
            on_the_way = [point for point in points if point not in whole]
            lines = [
                Line("a sample" if content.curves_on_a_sample else "validation", on_the_way),
                Line("all validation text", whole, "dots"),
                Line(baseline, flat(value), "baseline"),
            ]
            if run.get("best_epoch") is not None:
                lines.append(Line("the saved model", [(run["best_epoch"], run["metrics"][name])], "dots"))
            if name in (run.get("lexical") or {}):
                lines.append(Line(wording.lexical_name(run), flat(run["lexical"][name]), "lexical"))
            if name in run.get("probe", {}):
                lines.append(Line("linear probe", flat(run["probe"][name]), "probe"))
            lines = [line for line in lines if line.points]
            known = metric(name, content.headline)
            # An axis that fits the points would make a small change look like a large one.
            span = [0, 1] if known.highest == 1 else [0]
            charts.append(Chart(known.title, axis, lines, known.direction, span))
    if progress.losses:
        # A checkpoint of the first release has no losses from before it was resumed.
        unrecorded = progress.steps - sum(steps for steps, _ in progress.losses)
        ends = list(accumulate((steps for steps, _ in progress.losses), initial=unrecorded))[1:]
        losses = [(end * scale, total / steps) for end, (steps, total) in zip(ends, progress.losses, strict=True)]
        caption = "; ".join(filter(None, [content.loss_caption, "lower is better"]))
        charts.append(Chart("training loss", axis, [Line("training", losses)], caption, includes=[0]))
    rows = [{"tokens": 0, "train_seconds": 0.0}, *(row for row in history if row["step"])]
    speeds = [
        (row[axis], (row["tokens"] - earlier["tokens"]) / (row["train_seconds"] - earlier["train_seconds"]))
        for earlier, row in pairwise(rows)
        if row["train_seconds"] > earlier["train_seconds"]
    ]
    if len(speeds) > 1:
        caption = "between validations, without padding"
        charts.append(Chart("tokens a second", axis, [Line("training", speeds)], caption, includes=[0]))
    return charts
