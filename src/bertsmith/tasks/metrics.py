"""Metrics that several tasks share. SciPy takes a second to import, so only scoring does it."""

import math
import warnings
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from heapq import nlargest
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bertsmith.data.labels.values import in_order
from bertsmith.indexing import Ints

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
