"""The metrics that tasks share, their 95% confidence intervals, and what each metric means."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from heapq import nlargest
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bertsmith.indexing import Ints
from bertsmith.labels import Entity, in_order
from bertsmith.results import Coverage, Difference, Metrics

Intervals = dict[str, list[float]]
Measure = Callable[[Ints], Metrics]  # the metrics of the rows at some indices, which may repeat
Confusion = dict[str, dict[str, int]]  # from true label to predicted label to count

_NO_ANSWER = "(no answer)"
_SHOWN_LABELS, _SHOWN_MISTAKES = 100, 15
_CALIBRATION_BINS = 10
_MIN_SCORES = (0.0, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)
_Z = 1.96  # standard errors to either side
_RESAMPLES, _MAX_RESAMPLED_ROWS = 200, 20_000
# Fisher's transform of a correlation has this variance, divided by n - 3 (Fieller et al., 1957).
_CORRELATION_VARIANCE = {"pearson": 1.0, "spearman": 1.06}


class Metric(NamedTuple):
    """A metric's name in words, its meaning, its range and its direction."""

    title: str
    meaning: str
    lowest: float = 0
    highest: float = 1
    lower_is_better: bool = False

    @property
    def direction(self) -> str:
        return "lower is better" if self.lower_is_better else "higher is better"

    @property
    def is_fraction(self) -> bool:
        return (self.lowest, self.highest) == (0, 1)

    def gain(self, value: float, other: float) -> float:
        """Returns how much better `value` is than `other`."""
        return other - value if self.lower_is_better else value - other

    def clip(self, low: float, high: float) -> list[float]:
        return [max(self.lowest, low), min(self.highest, high)]


METRICS = {
    "accuracy": Metric("accuracy", "The fraction of rows that are predicted correctly"),
    "macro_f1": Metric("macro F1", "The mean of each label's F1, so a rare label counts as much as a common one"),
    "micro_f1": Metric("micro F1", "Precision and recall in one, over all the labels given"),
    "matthews": Metric("Matthews correlation", "1 if every prediction is correct, and 0 for guessing", lowest=-1),
    "ece": Metric("calibration error", "The mean gap between confidence and accuracy", lower_is_better=True),
    "precision": Metric("precision", "The fraction of the model's predictions that are correct"),
    "recall": Metric("recall", "The fraction of the true labels or entities that the model finds"),
    "f1": Metric("F1", "Precision and recall in one: their harmonic mean"),
    "exact_match": Metric("exact match", "The fraction of answers that are right word for word"),
    "pearson": Metric("Pearson correlation", "How linearly the predictions follow the labels", lowest=-1),
    "spearman": Metric("Spearman correlation", "How well the predictions keep the labels' order", lowest=-1),
    "rmse": Metric("root mean square error", "A typical error, in the labels' units", 0, math.inf, True),
    "recall_at_1": Metric("recall at 1", "How often the first document is relevant"),
    "recall_at_100": Metric("recall at 100", "The fraction of the relevant documents that are in the first 100"),
    "mrr_at_10": Metric("MRR at 10", "The mean of 1 over the rank of the first relevant document, up to 10"),
    "ndcg_at_10": Metric("nDCG at 10", "How close the first 10 documents are to the best possible order"),
    "mlm_loss": Metric("masked-word loss", "Surprise at a masked word: cross-entropy, in nats", 0, math.inf, True),
    "unigram_loss": Metric("unigram loss", "The loss of word frequency alone", 0, math.inf, True),
    "context_gain": Metric("gain from context", "The unigram loss minus the masked-word loss", -math.inf, math.inf),
    "mlm_accuracy": Metric("masked-word accuracy", "The fraction of masked words that are guessed exactly"),
    "nsp_accuracy": Metric("next-sentence accuracy", "The fraction of pairs judged correctly, where chance is 0.5"),
}


def metric(name: str) -> Metric:
    """Looks a metric up. An unknown one has its name as its title, and higher is better."""
    return METRICS.get(name) or Metric(name, "", -math.inf, math.inf)


class Matches:
    """Each row's true and predicted items, which are labels or entities, counted by label.

    scikit-learn would build the whole confusion matrix, which takes gigabytes at 15,000 labels. Each metric
    takes the indices of the rows to score, which may repeat in a bootstrap.
    """

    def __init__(
        self, truths: Iterable[Iterable[str | Entity]], predictions: Iterable[Iterable[str | Entity]]
    ) -> None:
        self._label_ids: dict[str, int] = {}
        # For the hits, the predicted items and the true items: each item's row and label id, in one flat list.
        items: tuple[list[int], ...] = ([], [], [])
        rows = 0
        for truth, predicted in zip(map(set, truths), map(set, predictions), strict=True):
            for listed, of_row in zip(items, (truth & predicted, predicted, truth), strict=True):
                for item in sorted(of_row):
                    label = item if isinstance(item, str) else item.label
                    listed += rows, self._label_ids.setdefault(label, len(self._label_ids))
            rows += 1
        self._items = [np.array(listed, np.int64).reshape(-1, 2).T for listed in items]
        self.all_rows = np.arange(rows)

    def _counts(self, rows: Ints) -> list[NDArray[Any]]:
        """Returns each label's hits, predicted items and true items in these rows."""
        repeats = np.bincount(rows, minlength=len(self.all_rows))
        return [np.bincount(ids, repeats[owners], len(self._label_ids)) for owners, ids in self._items]

    def precision_recall_f1(self, rows: Ints) -> Metrics:
        return _precision_recall_f1(*(counts.sum().item() for counts in self._counts(rows)))

    def micro_and_macro_f1(self, rows: Ints) -> Metrics:
        hits, predicted, support = self._counts(rows)
        micro = 2 * hits.sum() / max(1, predicted.sum() + support.sum())
        return {"micro_f1": float(micro), "macro_f1": _macro_f1(hits, predicted, support)}

    def classification(self, rows: Ints) -> Metrics:
        """For rows that each have one true label, and one predicted label or none."""
        hits, predicted, support = self._counts(rows)
        # Matthews' correlation for any number of classes (Gorodkin, 2004). "No prediction" counts as a class.
        total = len(rows)
        covariance = hits.sum() * total - support @ predicted
        true_variance = total**2 - support @ support
        predicted_variance = total**2 - predicted @ predicted - (total - predicted.sum()) ** 2
        scale = math.sqrt(true_variance * predicted_variance)
        return {
            "accuracy": float(hits.sum() / total),
            "macro_f1": _macro_f1(hits, predicted, support),
            "matthews": float(covariance / scale) if scale else 0.0,
        }

    def by_label(self) -> dict[str, Metrics]:
        counts = np.array(self._counts(self.all_rows), np.int64).T.tolist()
        table = {}
        for label in in_order(self._label_ids):
            hits, predicted, support = counts[self._label_ids[label]]
            table[label] = _precision_recall_f1(hits, predicted, support) | {"support": support}
        return table


def _precision_recall_f1(hits: float, predicted: float, support: float) -> Metrics:
    return {
        "precision": hits / max(1, predicted),
        "recall": hits / max(1, support),
        "f1": 2 * hits / max(1, predicted + support),
    }


def _macro_f1(hits: NDArray[Any], predicted: NDArray[Any], support: NDArray[Any]) -> float:
    """The mean over the labels that are true or predicted at least once."""
    occurrences = predicted + support
    occurs = occurrences > 0
    return float(np.mean(2 * hits[occurs] / occurrences[occurs])) if occurs.any() else 0.0


def calibration_error(scores: NDArray[np.float64], is_correct: NDArray[np.bool_]) -> float:
    """ECE (Guo et al., 2017): the gap between mean score and accuracy in bins of equal width, weighted by size."""
    bins = np.minimum(scores * _CALIBRATION_BINS, _CALIBRATION_BINS - 1).astype(np.int64)
    return float(np.abs(np.bincount(bins, scores - is_correct)).sum() / len(scores))


def coverage(scores: NDArray[np.float64], is_correct: NDArray[np.bool_]) -> list[Coverage]:
    """For some values of `min_score`, the fraction of rows that get a label, and the accuracy on those rows."""
    table: list[Coverage] = []
    for min_score in _MIN_SCORES:
        kept = is_correct[scores >= min_score]
        fraction = len(kept) / len(is_correct)
        if fraction and (not table or fraction < table[-1]["coverage"]):
            table.append({"min_score": min_score, "coverage": fraction, "accuracy": float(kept.mean())})
    return table


def correlations(truths: Sequence[float], predicted: Sequence[float]) -> Metrics:
    """Both are 0 if either sequence is constant."""
    if min(len(set(truths)), len(set(predicted))) < 2:
        return {"pearson": 0.0, "spearman": 0.0}
    return {
        "pearson": float(np.corrcoef(truths, predicted)[0, 1]),
        "spearman": float(np.corrcoef(ranks(truths), ranks(predicted))[0, 1]),
    }


def ranks(values: Sequence[float]) -> NDArray[np.float64]:
    """Equal values share their mean rank. SciPy has this too, but takes a second to import."""
    _, groups, sizes = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(sizes) - (sizes - 1) / 2)[groups]


def constant_warning(truths: Sequence[Hashable], predicted: Sequence[Hashable]) -> list[str]:
    if len(set(predicted)) == 1 < len(set(truths)):
        return ["The predictions are constant: the model gives every row the same answer."]
    return []


def confusion(pairs: Iterable[tuple[object, object]]) -> Confusion:
    """Counts pairs of a true label and a predicted label or None. Zeros are left out."""
    table: dict[str, Counter[str]] = {}
    for truth, predicted in pairs:
        table.setdefault(str(truth), Counter())[_NO_ANSWER if predicted is None else str(predicted)] += 1
    return {truth: {label: table[truth][label] for label in in_order(table[truth])} for truth in in_order(table)}


def confused_labels(table: Confusion) -> list[str]:
    return in_order({*table, *(label for row in table.values() for label in row)})


def commonest_mistakes(table: Confusion) -> list[tuple[str, str, int]]:
    """Returns the true label, the predicted label and the count of each."""
    mistakes = ((truth, label, n) for truth, row in table.items() for label, n in row.items() if truth != label)
    return nlargest(_SHOWN_MISTAKES, mistakes, lambda mistake: mistake[2])


def commonest_labels(by_label: dict[str, Metrics]) -> dict[str, Metrics]:
    """Returns the labels with the most support, in their given order."""
    commonest = set(nlargest(_SHOWN_LABELS, by_label, lambda label: by_label[label]["support"]))
    return {label: metrics for label, metrics in by_label.items() if label in commonest}


# 95% intervals: how far a metric could move on another sample of as many rows.


def wilson(fraction: float, rows: float) -> list[float]:
    """Wilson's (1927) interval for a proportion. For any other mean of values from 0 to 1, it is conservative."""
    centre = fraction + _Z**2 / (2 * rows)
    radius = _Z * math.sqrt(max(0, fraction * (1 - fraction)) / rows + _Z**2 / (4 * rows**2))
    low, high = ((centre + sign * radius) / (1 + _Z**2 / rows) for sign in (-1, 1))
    return [max(0.0, min(low, fraction)), min(1.0, max(high, fraction))]


def around(name: str, value: float, standard_error: float) -> list[float]:
    """The normal interval, clipped to the metric's range."""
    return metric(name).clip(value - _Z * standard_error, value + _Z * standard_error)


def standard_error(interval: list[float]) -> float:
    return (interval[1] - interval[0]) / (2 * _Z)


def _standard_errors(measure: Measure, rows: int) -> Metrics:
    generator = np.random.default_rng(0)
    drawn = min(rows, _MAX_RESAMPLED_ROWS)
    resamples = [measure(generator.integers(rows, size=drawn)) for _ in range(_RESAMPLES)]
    return {
        name: float(np.std([one[name] for one in resamples])) * math.sqrt(drawn / rows) for name in resamples[0]
    }


def bootstrap(measure: Measure, rows: int) -> Intervals:
    """Returns each metric's bootstrap interval.

    A metric that never varies is left to `with_intervals`: 12 right answers of 12 do not prove perfection.
    """
    errors = _standard_errors(measure, rows)
    return {
        name: around(name, value, errors[name])
        for name, value in measure(np.arange(rows)).items()
        if errors[name] > 1e-12 or math.isinf(metric(name).highest)
    }


def paired_differences(own: Measure, other: Measure, rows: int, independent_rows: float) -> dict[str, Difference]:
    """Each resample scores both models on the same rows, so what is hard for both adds no noise."""

    def differences(drawn: Ints) -> Metrics:
        theirs = other(drawn)
        return {name: value - theirs[name] for name, value in own(drawn).items()}

    errors = _standard_errors(differences, rows)
    found: dict[str, Difference] = {}
    for name, value in differences(np.arange(rows)).items():
        radius = _Z * errors[name] * math.sqrt(rows / independent_rows)
        found[name] = {"value": value, "interval": [value - radius, value + radius]}
    return found


def with_intervals(report: Mapping[str, Any], independent_rows: float | None = None) -> dict[str, Any]:
    """Returns the report with an interval for each metric, by a formula where the task gave none.

    Where rows repeat, they count as `independent_rows`, and the intervals are as much wider.
    """
    rows = report.get("queries", report["rows"])
    independent_rows = independent_rows or rows
    widening = math.sqrt(rows / independent_rows)
    given = report.get("intervals", {})
    intervals = {}
    for name, value in report["metrics"].items():
        if name in given:
            low, high = (end + (widening - 1) * (end - value) for end in given[name])
            intervals[name] = metric(name).clip(low, high)
        elif interval := _formula_interval(name, value, independent_rows):
            intervals[name] = interval
    return {**report, "intervals": intervals}


def _formula_interval(name: str, value: float, rows: float) -> list[float] | None:
    if math.isinf(metric(name).highest):
        return None
    if metric(name).is_fraction:
        return wilson(value, rows)
    if name not in _CORRELATION_VARIANCE or abs(value) >= 1:
        return [2 * end - 1 for end in wilson((value + 1) / 2, rows)]
    if rows <= 3:
        return [-1.0, 1.0]
    radius = _Z * math.sqrt(_CORRELATION_VARIANCE[name] / (rows - 3))
    return [math.tanh(math.atanh(value) - radius), math.tanh(math.atanh(value) + radius)]
