"""Fitting tokens into a model's length."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple


class Span(NamedTuple):
    """A window reads tokens `start` to `end`, and answers for those in `owned`."""

    start: int
    end: int
    owned: range


def trim_longer(first: int, second: int, room: int) -> tuple[int, int]:
    """The two lengths, once tokens have been taken from the longer side until both fit."""
    if first + second <= room:
        return first, second
    shorter = min(first, second, room // 2)
    return (shorter, room - shorter) if first <= second else (room - shorter, shorter)


def trim_sides(lengths: Sequence[int], room: int) -> list[int]:
    """`trim_longer`, for one text or two."""
    return list(trim_longer(lengths[0], sum(lengths[1:]), room))[: len(lengths)]


def even_cuts(start: int, end: int, room: int) -> list[int]:
    """The edges, `start` and `end` among them, of the fewest pieces of equal size that fit."""
    pieces = max(1, -(-(end - start) // room))
    return [start + (end - start) * index // pieces for index in range(pieces + 1)]


def overlapping(length: int, room: int) -> list[Span]:
    """Full windows that overlap by half or more. Each token is owned by one that has context on both its sides."""
    if length <= room:
        return [Span(0, length, range(length))]
    spans = []
    for low, high in pairwise(even_cuts(0, length, max(1, room // 2))):
        start = min(max(0, (low + high - room) // 2), length - room)
        spans.append(Span(start, start + room, range(low, high)))
    return spans


def paired_cuts(lengths: list[int], room: int) -> list[list[slice]]:
    """For each window, its piece of a text or of each side of a pair. Every token is in one of them.

    A short side stands whole beside each piece of a long one. Two long sides are read in step.
    """
    if sum(lengths) <= room:
        return [[slice(None)] * len(lengths)]
    rooms = trim_sides(lengths, room)
    sides = [list(pairwise(even_cuts(0, size, max(1, own)))) for size, own in zip(lengths, rooms, strict=True)]
    windows = max(map(len, sides))
    return [[slice(*side[index * len(side) // windows]) for side in sides] for index in range(windows)]
