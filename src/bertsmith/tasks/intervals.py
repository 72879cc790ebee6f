"""95% intervals: how far a metric could move on another sample of as many rows."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from bertsmith.indexing import Ints
from bertsmith.tasks.metric_table import METRICS, metric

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
