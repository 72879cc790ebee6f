"""HTML pages from templates, and `report.html`, the page of a training run.

Whatever goes into a template is escaped, so markup in a user's text stays text. A run's page is shared with its
model, so it quotes no row and no path.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from html import escape
from itertools import accumulate, pairwise
from typing import Any, ClassVar, Literal, NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined

from bertsmith.nn.config import BertConfig
from bertsmith.nn.memory import describe_shape
from bertsmith.notes import counted
from bertsmith.report import verdict
from bertsmith.report.verdict import SavedModel, number
from bertsmith.task_table import LabelKind, label_kind
from bertsmith.tasks.metrics import commonest_labels, commonest_mistakes, confused_labels, metric
from bertsmith.text.vocabulary import without_surrogates

Point = tuple[float, float]
History = list[dict[str, float]]
_WIDEST_MATRIX = 30
_TICKS = 5


class Page(str):
    """A whole HTML file. In a notebook it shows inline."""

    def _repr_html_(self) -> str:
        # The frame keeps the page's styles and script apart from the notebook's.
        style = "width: 100%; height: 48rem; border: 1px solid #8886; resize: vertical"
        return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{escape(self)}"></iframe>'

    def __repr__(self) -> str:
        return f"<bertsmith page of {len(self):,} characters>"


def _percent(probability: float) -> str:
    return f"{probability:.1%}" if probability >= 0.0005 else "<0.1%"


@cache
def _templates() -> Environment:
    templates = Environment(
        loader=PackageLoader("bertsmith.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"number": number, "percent": _percent}
    return templates


def render(template: str, content: dict[str, Any]) -> Page:
    return Page(without_surrogates(_templates().get_template(template).render(content)))


class SettingRow(NamedTuple):
    name: str
    value: str
    why: str


@dataclass(frozen=True)
class ReportContent:
    """What a command adds to its run's page, beyond the metrics that every run has."""

    settings: Sequence[SettingRow]
    baselines: dict[str, tuple[str, float]] = field(default_factory=dict)  # for a metric: a name, and its value
    curves_on_a_sample: bool = False  # except for their first and last points
    loss_caption: str = ""


def describe_network(config: BertConfig) -> str:
    shape = describe_shape(config)
    return (
        f"{counted(shape['layers'], 'layer')}, width {shape['hidden']}, {counted(shape['heads'], 'head')} "
        f"and {shape['parameters']:,} parameters"
    )


def task_setting_rows(
    config: BertConfig,
    settings: Mapping[str, Any],
    reasons: Mapping[str, str],
    saved: SavedModel,
    scored_rows: int,
    best_metric: str | None,
) -> list[SettingRow]:
    """The table of a task's run, from the `settings` that it stores. `best_metric` chose the epoch, if any did."""
    head, tuning = settings["head"], settings["tuning"]
    data = f"{counted(settings['training_rows'], 'training row')}, {scored_rows:,} to score on"
    window_why = reasons["length"]
    if head["length"] < settings["length"]:
        window_why = "The model has been trained on nothing longer. A longer text is read in several."

    if saved is SavedModel.PROBE:
        learns = "a linear probe on the frozen encoder", "Fine-tuning scored lower."
    elif saved is SavedModel.START:
        learns = "nothing", "Training scored lower than the starting model."
    elif tuning["fixed_blocks"] is not None:
        layers = config.num_hidden_layers
        trained = f"the last {layers - tuning['fixed_blocks']} of {counted(layers, 'layer')}, and the head"
        learns = trained, reasons["fixed_blocks"]
    elif head["frozen"]:
        learns = "the head, on a mix of the frozen layers", "Set by --freeze."
    else:
        learns = "the whole network", "That usually scores higher than a frozen encoder."

    if saved is not SavedModel.TRAINED:
        epoch = "none", f"The saved model is {saved.value}."
    elif tuning["folds"]:
        epoch = "the last", "Every row trains, and cross-validation gives the metrics."
    elif best_metric:
        epoch = f"the best by {metric(best_metric).title}", "On the validation data."
    else:
        epoch = "the last", reasons.get("epoch", "There are too few validation rows to choose by.")
    return [
        SettingRow("Data", data, "Rows that the model is known to have trained on are not scored."),
        SettingRow("Shape", describe_network(config), reasons["shape"]),
        SettingRow("What learns", *learns),
        SettingRow("Window", counted(head["length"], "token"), window_why),
        SettingRow("Epoch kept", *epoch),
    ]


def run_page(
    heading: dict[str, Any],
    run: dict[str, Any],
    history: History,
    losses: list[list[float]],
    content: ReportContent,
) -> Page:
    """`heading` has the run's `name`, `command`, `task`, `hardware` and `duration`."""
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
        "verdict": verdict,
        "metrics": metrics,
        "described": metric,
        "coverage": scored.get("coverage", []),
        "charts": [
            *_metric_charts(run, history, content),
            *_training_charts(run, history, losses, content.loss_caption),
        ],
        "labels": commonest_labels(labels),
        "columns": [metric(name) for name in next(iter(labels.values()), ()) if name != "support"],
        "rarer_labels": len(labels) - len(commonest_labels(labels)),
        "classes": classes if len(classes) <= _WIDEST_MATRIX else [],
        "confusions": commonest_mistakes(confusion),
    }
    return render("run.html", heading | values)


def _metric_charts(run: dict[str, Any], history: History, content: ReportContent) -> Iterator["Chart"]:
    axis = _axis(run)

    def level(value: float) -> list[Point]:
        return [(0, value), (run[f"{axis}s"], value)]

    for name, (baseline, value) in content.baselines.items():
        points = [(row.get(axis, 0), row[name]) for row in history if name in row]
        if not points:
            continue
        # Joined up, the step from a sample's metric to the whole text's would look like a turn in the curve.
        on_all_text = [point for point in points if content.curves_on_a_sample and point[0] in (0, run["steps"])]
        curve = [point for point in points if point not in on_all_text]
        lines = [
            Line("a sample" if content.curves_on_a_sample else "validation", curve),
            Line("all validation text", on_all_text, "dots"),
            Line(baseline, level(value), "baseline"),
        ]
        if run.get("best_epoch") is not None:
            lines.append(Line("the saved model", [(run["best_epoch"], run["metrics"][name])], "dots"))
        if name in (run.get("lexical") or {}):
            lines.append(Line(verdict.lexical_name(run), level(run["lexical"][name]), "lexical"))
        if name in run.get("probe", {}):
            lines.append(Line("linear probe", level(run["probe"][name]), "probe"))
        # An axis that fits the points would make a small change look like a large one.
        span = [0, 1] if metric(name).highest == 1 else [0]
        yield Chart(metric(name).title, axis, [line for line in lines if line.points], metric(name).direction, span)


def _training_charts(
    run: dict[str, Any], history: History, losses: list[list[float]], loss_caption: str
) -> Iterator["Chart"]:
    axis = _axis(run)
    if losses:
        # A checkpoint of the first release has no losses from before it was resumed.
        unrecorded = run["steps"] - sum(steps for steps, _ in losses)
        ends = list(accumulate((steps for steps, _ in losses), initial=unrecorded))[1:]
        per_step = run[f"{axis}s"] / run["steps"]
        means = [(end * per_step, total / steps) for end, (steps, total) in zip(ends, losses, strict=True)]
        caption = "; ".join(filter(None, [loss_caption, "lower is better"]))
        yield Chart("training loss", axis, [Line("training", means)], caption, includes=[0])
    rows = [{"tokens": 0, "train_seconds": 0.0}, *(row for row in history if row["step"])]
    speeds = [
        (row[axis], (row["tokens"] - earlier["tokens"]) / (row["train_seconds"] - earlier["train_seconds"]))
        for earlier, row in pairwise(rows)
        if row["train_seconds"] > earlier["train_seconds"]
    ]
    if len(speeds) > 1:
        caption = "between validations, without padding"
        yield Chart("tokens a second", axis, [Line("training", speeds)], caption, includes=[0])


def _axis(run: dict[str, Any]) -> str:
    """A task's run goes by epochs, and pre-training by steps."""
    return "epoch" if "best_epoch" in run else "step"


class Line(NamedTuple):
    name: str
    points: Sequence[Point]
    style: Literal["curve", "baseline", "lexical", "probe", "dots"] = "curve"


def ticks(low: float, high: float) -> list[float]:
    """A few round numbers, from at most `low` to at least `high`."""
    if high - low <= 1e-9 * max(abs(high), 1e-100):
        margin = abs(high) / 10 or 1
        if low != 0:
            low -= margin
        high += margin
    unit = 10 ** math.floor(math.log10((high - low) / _TICKS))
    step = next(unit * n for n in (1, 2, 5, 10, 20) if unit * n * _TICKS >= high - low)
    return [step * n for n in range(math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9) + 1)]


def tick_label(value: float) -> str:
    for size, suffix in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= size:
            return f"{value / size:.6g}{suffix}"
    return f"{value:.6g}"


@dataclass(frozen=True)
class Chart:
    """Where a line chart's points and ticks go, in the units of its SVG."""

    title: str
    x_name: str
    lines: Sequence[Line]
    caption: str = ""
    includes: Sequence[float] = ()  # values that the y axis reaches, wherever the points are

    left: ClassVar = 52
    right: ClassVar = 388
    top: ClassVar = 10
    bottom: ClassVar = 190

    @cached_property
    def _points(self) -> list[Point]:
        return [point for line in self.lines for point in line.points]

    @cached_property
    def _x_end(self) -> float:
        return max(x for x, _ in self._points) or 1

    @cached_property
    def _y_ticks(self) -> list[float]:
        values = [*self.includes, *(y for _, y in self._points)]
        return ticks(min(values), max(values))

    def x(self, value: float) -> float:
        return round(self.left + (self.right - self.left) * value / self._x_end, 1)

    def y(self, value: float) -> float:
        low = self._y_ticks[0]
        high = self._y_ticks[-1]
        return round(self.bottom - (self.bottom - self.top) * (value - low) / (high - low), 1)

    @property
    def x_ticks(self) -> list[tuple[float, str]]:
        return [(self.x(tick), tick_label(tick)) for tick in ticks(0, self._x_end) if tick <= self._x_end * 1.001]

    @property
    def y_ticks(self) -> list[tuple[float, str]]:
        return [(self.y(tick), tick_label(tick)) for tick in self._y_ticks]

    def path(self, line: Line) -> str:
        return " ".join(f"{self.x(x)},{self.y(y)}" for x, y in line.points)
