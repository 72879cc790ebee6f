"""Limits that several readers share. docs/limits.md states them all."""

from pathlib import Path
from typing import Any

from bertsmith.errors import InputError

MAX_ROW = 2**24  # characters
MAX_TEXT = 2_000_000  # characters of a text that a model reads
MAX_COLUMNS = 2**15
MAX_WHOLE = 2**29  # characters of a data file that has to be in memory whole
MAX_DEPTH = 100
MAX_TOKENS = 4_000_000  # in a vocabulary
TOO_DEEP = f"nested too deeply: the limit is {MAX_DEPTH} levels"


def long_row(where: str, remedy: str = "Split it.") -> InputError:
    return InputError(f"{where}: a row may have up to {MAX_ROW:,} characters. {remedy}")


def wide_table(where: str) -> InputError:
    return InputError(f"{where}: a table may have up to {MAX_COLUMNS:,} columns. Keep those that are needed.")


def check_bytes(path: Path, max_bytes: int, kind: str) -> None:
    if path.stat().st_size > max_bytes:
        raise InputError(f"{path} is too large for {kind}: the limit is {max_bytes >> 20} MB.")


def is_too_deep(value: Any) -> bool:
    """Walks one level at a time, because such a value would overflow a recursive walk."""
    level = [value] if isinstance(value, list | dict) else []
    for _ in range(MAX_DEPTH):
        if not level:
            return False
        next_level = []
        for container in level:
            items = container.values() if isinstance(container, dict) else container
            next_level += [item for item in items if isinstance(item, list | dict)]
        level = next_level
    return bool(level)
