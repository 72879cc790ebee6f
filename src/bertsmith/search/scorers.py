"""Moved to `search.ranking`."""

from bertsmith.search.ranking import BiEncoder, Score, Scorer, best_first, check_can_search, scorer_for

__all__ = ["BiEncoder", "Score", "Scorer", "best_first", "check_can_search", "scorer_for"]
