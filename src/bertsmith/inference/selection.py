"""An earlier name, until its callers have moved."""

from typing import NamedTuple


class Selection(NamedTuple):
    min_score: float | None
    top_k: int | None
