"""Moved to `folder`."""

from bertsmith.checkpoint.folder import write_card

__all__ = ["write_card"]
