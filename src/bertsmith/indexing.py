"""Arithmetic on lengths and row numbers."""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]


def positions_within(lengths: Ints) -> Ints:
    """Counts from 0 in each group: lengths 2 and 3 give 0 1 0 1 2."""
    starts = (lengths.cumsum() - lengths).repeat(lengths)
    return np.arange(len(starts)) - starts


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def batch_slices(sizes: Iterable[int], limit: int) -> Iterator[slice]:
    """Yields the longest slices whose sizes sum to at most `limit`. A larger item has a slice of its own."""
    start = total = index = 0
    for index, size in enumerate(sizes):
        if total and total + size > limit:
            yield slice(start, index)
            start, total = index, 0
        total += size
    if total:
        yield slice(start, index + 1)
