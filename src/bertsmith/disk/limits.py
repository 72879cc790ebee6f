"""Limits that several readers share. docs/limits.md states them all."""

from pathlib import Path
from typing import Any

from bertsmith.errors import InputError

MAX_ROW = 2**24  # characters
MAX_COLUMNS = 2**15
MAX_WHOLE = 2**29  # characters of a data file that has to be in memory whole
MAX_DEPTH = 100
MAX_TOKENS = 4_000_000  # in a vocabulary
TOO_DEEP = f"nested too deeply: the limit is {MAX_DEPTH} levels"


def long_row(where: str, remedy: str = "Split it.") -> InputError:
    return InputError(f"{where}: a row may have up to {MAX_ROW:,} characters. {remedy}")


def wide_table(where: str) -> InputError:
    return InputError(f"{where}: a table may have up to {MAX_COLUMNS:,} columns. Keep those that are needed.")


def check_bytes(path: Path, most: int, kind: str) -> None:
    if path.stat().st_size > most:
        raise InputError(f"{path} is too large for {kind}: the limit is {most >> 20} MB.")


def is_too_deep(value: Any) -> bool:
    """A level at a time, as recursion is what such a value would break."""
    level = [value] if isinstance(value, list | dict) else []
    for _ in range(MAX_DEPTH):
        if not level:
            break
        inside = (item for own in level for item in (own.values() if isinstance(own, dict) else own))
        level = [item for item in inside if isinstance(item, list | dict)]
    return bool(level)
