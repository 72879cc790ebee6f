"""Moved to `sbert`."""

from bertsmith.checkpoint.sbert import Dense, Pooling

__all__ = ["Dense", "Pooling"]
