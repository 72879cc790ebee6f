"""Moved to `search.tasks`."""

from bertsmith.search.tasks import mine_negatives

__all__ = ["mine_negatives"]
