"""Moved."""

from bertsmith.labels import as_boolean as as_boolean


def is_flag(cell: str) -> bool:
    return as_boolean(cell) is not None


def is_set(cell: str) -> bool:
    return bool(as_boolean(cell))
