"""Metrics that several tasks share. SciPy takes a second to import, so only scoring does it."""

import math
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from heapq import nlargest
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bertsmith.indexing import Ints
from bertsmith.labels import in_order


# Every metric's name in words, its meaning, its direction and its range.
class Metric(NamedTuple):
    title: str
    meaning: str
    lowest: float = 0
    highest: float = 1
    lower_is_better: bool = False

    @property
    def direction(self) -> str:
        return "lower is better" if self.lower_is_better else "higher is better"

    @property
    def is_share(self) -> bool:
        return (self.lowest, self.highest) == (0, 1)

    def gain(self, value: float, other: float) -> float:
        """How much better `value` is than `other`."""
        return other - value if self.lower_is_better else value - other


METRICS = {
    "accuracy": Metric("accuracy", "The fraction of rows with the right answer"),
    "macro_f1": Metric("macro F1", "The mean of each label's F1, so a rare label counts as much as a common one"),
    "micro_f1": Metric("micro F1", "Precision and recall in one, over all the labels given"),
    "matthews": Metric("Matthews correlation", "1 if every answer is right, and 0 for guessing", lowest=-1),
    "ece": Metric(
        "calibration error", "The usual gap between a score and how often it is right", lower_is_better=True
    ),
    "precision": Metric("precision", "The fraction of the model's answers that are right"),
    "recall": Metric("recall", "The fraction of the right answers that the model finds"),
    "f1": Metric("F1", "Precision and recall in one: their harmonic mean"),
    "exact_match": Metric("exact match", "The fraction of answers that are right word for word"),
    "pearson": Metric("Pearson correlation", "How closely the answers follow the labels in a line", lowest=-1),
    "spearman": Metric("Spearman correlation", "How closely the answers have the labels' order", lowest=-1),
    "rmse": Metric(
        "root mean square error", "The size of a typical error, in the labels' units", 0, math.inf, True
    ),
    "recall_at_1": Metric("recall at 1", "How often the nearest text is a right one"),
    "recall_at_100": Metric("recall at 100", "The fraction of the relevant documents that are in the first 100"),
    "mrr_at_10": Metric("MRR at 10", "The mean of 1 over the rank of the first relevant document, up to 10"),
    "ndcg_at_10": Metric("nDCG at 10", "How close the first 10 documents are to the best possible order"),
    "mlm_loss": Metric(
        "masked-word loss",
        "Surprise at a masked word, in nats: minus the natural logarithm of its probability",
        0,
        math.inf,
        True,
    ),
    "unigram_loss": Metric("unigram loss", "The loss of word frequency alone", 0, math.inf, True),
    "context_gain": Metric(
        "gain from context",
        "How much lower the loss on a hidden word is than by word frequency alone",
        -math.inf,
        math.inf,
    ),
    "mlm_accuracy": Metric("masked-word accuracy", "The fraction of masked words that are guessed exactly"),
    "nsp_accuracy": Metric("next-sentence accuracy", "The fraction of pairs judged rightly, where chance is 0.5"),
}


def metric(name: str, headline: tuple[str, ...] = ()) -> Metric:
    """An added task's own metric goes by its name, and has the direction that the task's `headline` gives it."""
    return METRICS.get(name) or Metric(name, "", -math.inf, math.inf, lower_is_better=f"-{name}" in headline)


# 95% intervals: how far a metric could move on another sample of as many rows.
Intervals = dict[str, list[float]]
Z = 1.96  # standard errors to either side
_RESAMPLES = 200
_MOST_RESAMPLED_ROWS = 20_000
# Fisher's transform of a correlation has this variance, divided by the rows less three (Fieller et al., 1957).
_CORRELATION_VARIANCE = {"pearson": 1.0, "spearman": 1.06}


def wilson(share: float, rows: float) -> list[float]:
    """Wilson's (1927) interval for a proportion. For any other mean of values from 0 to 1, it errs wide."""
    centre = share + Z**2 / (2 * rows)
    radius = Z * math.sqrt(max(0, share * (1 - share)) / rows + Z**2 / (4 * rows**2))
    low, high = ((centre + sign * radius) / (1 + Z**2 / rows) for sign in (-1, 1))
    return [max(0.0, min(low, share)), min(1.0, max(high, share))]


def around(name: str, value: float, standard_error: float) -> list[float]:
    known = metric(name)
    return [max(known.lowest, value - Z * standard_error), min(known.highest, value + Z * standard_error)]


def bootstrap(measure: Callable[[Ints], Mapping[str, float]], rows: int) -> Intervals:
    """`measure` gives the metrics of the rows with these numbers, of which some are repeated.

    A metric that no resample moves is left to `with_intervals`: 12 right answers of 12 do not prove perfection.
    """
    generator = np.random.default_rng(0)
    drawn = min(rows, _MOST_RESAMPLED_ROWS)
    resamples = [measure(generator.integers(rows, size=drawn)) for _ in range(_RESAMPLES)]
    intervals = {}
    for name, value in measure(np.arange(rows)).items():
        standard_error = float(np.std([resample[name] for resample in resamples])) * math.sqrt(drawn / rows)
        if standard_error > 1e-12 or math.isinf(metric(name).highest):
            intervals[name] = around(name, value, standard_error)
    return intervals


def with_intervals(report: Mapping[str, Any], independent_rows: float | None = None) -> dict[str, Any]:
    """The report with an interval for each metric. One that its task gave none gets it from a formula.

    Where rows repeat, they count as `independent_rows`, and the intervals are as much wider.
    """
    rows = report.get("queries", report["rows"])
    independent_rows = independent_rows or rows
    given = report.get("intervals", {})
    intervals = {}
    for name, value in report["metrics"].items():
        # A formula's interval is not symmetric, so it is worked out again and not stretched.
        if name in given and given[name] != _by_formula(name, value, rows):
            intervals[name] = _stretched(name, value, given[name], math.sqrt(rows / independent_rows))
        elif interval := _by_formula(name, value, independent_rows):
            intervals[name] = interval
    return {**report, "intervals": intervals}


def _stretched(name: str, value: float, interval: list[float], factor: float) -> list[float]:
    if factor == 1:
        return interval
    known = metric(name)
    low, high = (value + factor * (end - value) for end in interval)
    return [max(known.lowest, low), min(known.highest, high)]


def _by_formula(name: str, value: float, rows: float) -> list[float] | None:
    if name not in METRICS or math.isinf(METRICS[name].highest):
        return None
    if METRICS[name].is_share:
        return wilson(value, rows)
    if name not in _CORRELATION_VARIANCE or abs(value) >= 1:
        return [2 * end - 1 for end in wilson((value + 1) / 2, rows)]
    if rows <= 3:
        return [-1.0, 1.0]
    radius = Z * math.sqrt(_CORRELATION_VARIANCE[name] / (rows - 3))
    return [math.tanh(math.atanh(value) - radius), math.tanh(math.atanh(value) + radius)]


def standard_error(interval: list[float]) -> float:
    return (interval[1] - interval[0]) / (2 * Z)


_SHOWN_LABELS, _SHOWN_MISTAKES = 100, 15
_CALIBRATION_BINS = 10
_MIN_SCORES = (0.0, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)


def numbered(*sides: Sequence[Hashable]) -> list[Ints]:
    """Each side's labels as numbers, which all sides share."""
    numbers: dict[Hashable, int] = {}
    return [np.array([numbers.setdefault(label, len(numbers)) for label in side], np.int64) for side in sides]


def class_metrics(truths: Ints, guesses: Ints) -> dict[str, float]:
    """From each label's totals. scikit-learn builds the whole confusion matrix, gigabytes at 15,000 labels."""
    labels = max(truths.max(), guesses.max()) + 1
    support = np.bincount(truths, minlength=labels)
    guessed = np.bincount(guesses, minlength=labels)
    hits = np.bincount(truths[truths == guesses], minlength=labels)
    return {
        "accuracy": float(hits.sum() / len(truths)),
        "macro_f1": macro_f1(hits, guessed, support),
        "matthews": _matthews(int(hits.sum()), guessed, support),
    }


def macro_f1(hits: NDArray[Any], guessed: NDArray[Any], support: NDArray[Any]) -> float:
    """The mean over the labels that are true or guessed at least once."""
    occurrences = guessed + support
    occurs = occurrences > 0
    return float(np.mean(2 * hits[occurs] / occurrences[occurs])) if occurs.any() else 0.0


def _matthews(hits: int, guessed: Ints, support: Ints) -> float:
    """Matthews' correlation for any number of classes (Gorodkin, 2004). Zero where one side is constant."""
    rows = int(support.sum())
    covariance = hits * rows - int(support @ guessed)
    true_variance = rows**2 - int(support @ support)
    guessed_variance = rows**2 - int(guessed @ guessed)
    if not true_variance or not guessed_variance:
        return 0.0
    return covariance / math.sqrt(true_variance * guessed_variance)


def calibration_error(scores: NDArray[np.float64], right: NDArray[np.bool_]) -> float:
    """ECE (Guo et al., 2017): the gap between mean score and accuracy in bins of equal width, weighted by size."""
    bins = np.minimum(scores * _CALIBRATION_BINS, _CALIBRATION_BINS - 1).astype(np.int64)
    return float(np.abs(np.bincount(bins, scores - right)).sum() / len(scores))


def coverage(scores: NDArray[np.float64], right: NDArray[np.bool_]) -> list[dict[str, float]]:
    """For some values of --min-score, the share of rows that are answered, and the accuracy on those."""
    table: list[dict[str, float]] = []
    for min_score in _MIN_SCORES:
        answered = right[scores >= min_score]
        share = len(answered) / len(right)
        if share and (not table or share < table[-1]["coverage"]):
            table.append({"min_score": min_score, "coverage": share, "accuracy": float(answered.mean())})
    return table


def correlations(truths: Sequence[float], guesses: Sequence[float]) -> dict[str, float]:
    """Zero where one side is constant."""
    from scipy import stats

    if min(len(set(truths)), len(set(guesses))) < 2:
        return {"pearson": 0.0, "spearman": 0.0}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", stats.NearConstantInputWarning)
        return {
            "pearson": float(stats.pearsonr(truths, guesses).statistic),
            "spearman": float(stats.spearmanr(truths, guesses).statistic),
        }


def _metrics(hits: int, guessed: int, support: int) -> dict[str, Any]:
    return {
        "precision": hits / max(1, guessed),
        "recall": hits / max(1, support),
        "f1": 2 * hits / max(1, guessed + support),
        "support": support,
    }


def overall_retrieval(counts: NDArray[Any]) -> dict[str, float]:
    """From each row's hits, guessed items and true items [N, 3]."""
    metrics = _metrics(*counts.sum(0).tolist())
    return {name: metrics[name] for name in ("precision", "recall", "f1")}


def retrieval(
    rows: Iterable[tuple[Iterable[tuple[Hashable, ...]], Iterable[tuple[Hashable, ...]]]],
) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    """Precision, recall and F1, in all and by label. A row has true and guessed items, each ending in a label."""
    hits, guessed, support = Counter[str](), Counter[str](), Counter[str]()
    for truth, guess in rows:
        true_items, guessed_items = set(truth), set(guess)
        for counts, items in ((hits, true_items & guessed_items), (guessed, guessed_items), (support, true_items)):
            for item in items:
                counts[str(item[-1])] += 1
    by_label = {
        label: _metrics(hits[label], guessed[label], support[label]) for label in in_order(support | guessed)
    }
    return _metrics(hits.total(), guessed.total(), support.total()), by_label


def confusion(pairs: Iterable[tuple[str, str]]) -> dict[str, dict[str, int]]:
    """For each true label, how often each label was guessed. Zeros are left out."""
    table: dict[str, Counter[str]] = {}
    for truth, guess in pairs:
        table.setdefault(truth, Counter())[guess] += 1
    return {truth: {guess: table[truth][guess] for guess in in_order(table[truth])} for truth in in_order(table)}


def confused_labels(table: dict[str, dict[str, int]]) -> list[str]:
    return in_order({*table, *(guess for row in table.values() for guess in row)})


def commonest_mistakes(table: dict[str, dict[str, int]]) -> list[tuple[str, str, int]]:
    """The true label, the guess, and how often."""
    mistakes = ((truth, guess, n) for truth, row in table.items() for guess, n in row.items() if truth != guess)
    return nlargest(_SHOWN_MISTAKES, mistakes, lambda mistake: mistake[2])


def commonest_labels(by_label: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """As many as anyone would read, in the order that they had."""
    commonest = set(nlargest(_SHOWN_LABELS, by_label, lambda label: by_label[label]["support"]))
    return {label: metrics for label, metrics in by_label.items() if label in commonest}
