"""What a task tells the pages about an answer."""

import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from bertsmith.tasks.protocol import Window

LOG_ODDS = "log-odds"


class Outcome(NamedTuple):
    """An answer, and the outputs behind it."""

    answer: dict[str, Any]
    windows: list[Window]
    readings: list[Any]


class Claim(NamedTuple):
    """Something that an answer says."""

    name: str
    # How strongly an outcome says each part of it. A part is missing if its words are gone from the input.
    strengths: Callable[[Outcome], dict[Hashable, float]]
    unit: str = LOG_ODDS
    span: tuple[int, int, int] | None = None  # the side, start and end of the text that it names

    @staticmethod
    def whole(name: str, strength: Callable[[dict[str, Any]], float], unit: str = LOG_ODDS) -> "Claim":
        return Claim(name, lambda outcome: {name: strength(outcome.answer)}, unit)


def log_odds(chance: float) -> float:
    return math.log(max(chance, 1e-15) / max(1 - chance, 1e-15))
