"""Pickles of earlier releases name this module, so it must stay where it is."""

from bertsmith.model import _from_snapshot

__all__ = ["_from_snapshot"]
