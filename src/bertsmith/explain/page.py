"""The page of `explain`."""

from base64 import b64encode
from heapq import nlargest
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bertsmith.report.page import Page, render
from bertsmith.tasks.task import LOG_ODDS

# For each chosen position: whether it was masked, replaced or kept, and the token that the model then sees.
Draw = dict[int, tuple[str, str]]
_LISTED = 6


class Guessed(NamedTuple):
    position: int
    score: float | None  # of the true token. A typed mask has none
    guesses: list[dict[str, Any]]


class Stretch(NamedTuple):
    text: str
    effect: float | None = None  # what the claim loses without it. What stands between words has none
    named: bool = False  # by the claim, as its entity or its answer


class Influence(NamedTuple):
    claim: str
    unit: str
    sides: list[list[Stretch]]
    strong_effect: float = 1.0  # a page that has only weaker effects is pale

    @property
    def in_log_odds(self) -> bool:
        return self.unit == LOG_ODDS

    @property
    def full_colour(self) -> float:
        return max([self.strong_effect, *(abs(stretch.effect or 0) for stretch in self.strongest)])

    @property
    def strongest(self) -> list[Stretch]:
        words = (stretch for side in self.sides for stretch in side if stretch.effect)
        return nlargest(_LISTED, words, lambda stretch: abs(stretch.effect or 0))


def explanation_page(content: dict[str, Any], attention: NDArray[np.float32]) -> Page:
    layers, heads = attention.shape[:2]
    # A byte for each weight. The square root spends its steps on the small ones, which are most.
    packed = b64encode((np.sqrt(attention) * 255).round().astype(np.uint8).tobytes()).decode()
    for_script = {key: content[key] for key in ("tokens", "examples")}
    return render(
        "explain.html", content | {"data": for_script | {"layers": layers, "heads": heads, "attention": packed}}
    )
