"""Metrics that several tasks share. scikit-learn and SciPy take a second to import, so only scoring does it."""

import math
import warnings
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from heapq import nlargest
from typing import Any

from bertsmith.data.labels.values import in_order

METRIC_MEANINGS = {
    "mlm_loss": "nats for each masked word; lower is better",
    "unigram_loss": "the loss of word frequency alone",
    "context_gain": "nats that context saves on a hidden word",
    "nsp_accuracy": "chance is 0.5",
}
_SHOWN_LABELS, _SHOWN_MISTAKES = 100, 15


def class_metrics(truths: Sequence[str], guesses: Sequence[str]) -> dict[str, float]:
    from sklearn import metrics

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about a single class, or about many
        return {
            "accuracy": float(metrics.accuracy_score(truths, guesses)),
            "macro_f1": float(metrics.f1_score(truths, guesses, average="macro")),
            "matthews": matthews(truths, guesses),
        }


def matthews(truths: Sequence[str], guesses: Sequence[str]) -> float:
    """Matthews' correlation for any number of classes (Gorodkin, 2004). Zero where one side is constant.

    It needs only each label's totals. scikit-learn builds the whole confusion matrix, gigabytes at 15,000 labels.
    """
    rows, true_counts, guessed_counts = len(truths), Counter(truths), Counter(guesses)
    hits = sum(truth == guess for truth, guess in zip(truths, guesses, strict=True))
    covariance = hits * rows - sum(count * guessed_counts[label] for label, count in true_counts.items())
    true_variance = rows**2 - sum(count**2 for count in true_counts.values())
    guessed_variance = rows**2 - sum(count**2 for count in guessed_counts.values())
    if not true_variance or not guessed_variance:
        return 0.0
    return covariance / math.sqrt(true_variance * guessed_variance)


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
