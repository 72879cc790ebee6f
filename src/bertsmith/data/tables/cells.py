"""A cell of any table, as text or as the list or object that it spells."""

import ast
import json
import re
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from statistics import median
from typing import Any

from bertsmith.disk.limits import MAX_DEPTH, is_too_deep

_NUMPY_ITEM = r"""'[^']*'|"[^"]*"|-?\d++(?:\.\d*)?"""
_NUMPY_LIST = re.compile(rf"\[\s*(?:(?:{_NUMPY_ITEM})\s+)+(?:{_NUMPY_ITEM})\s*\]")
_NUMPY_ARRAY = re.compile(r"array\((\[[^\]]*\]),\s+dtype=\w+\)")
_LONGEST_LITERAL = 2**18
_NUMERIC = re.compile(r"[-+]?[\d.,:/ -]*\d%?")
_WORD = re.compile(r"[\u3400-\u9fff]|[^\s\u3400-\u9fff]+")
SENTENCE_ENDS = tuple(".?!。？！")


def as_text(cell: Any) -> str:
    """The cell as a CSV file would hold it."""
    if isinstance(cell, str):
        return cell
    if cell is None or (isinstance(cell, float) and cell != cell):
        return ""
    if isinstance(cell, list | tuple | dict):
        return json.dumps(cell, ensure_ascii=False, default=str)
    if isinstance(cell, float) and cell.is_integer() and abs(cell) < 1e16:
        return str(int(cell))  # Excel stores every number as a float
    return str(cell)


def looks_numeric(cell: str) -> bool:
    """A number, a date or a time."""
    return len(cell) < 40 and bool(_NUMERIC.fullmatch(cell.strip()))


def usual_words(cells: Sequence[str]) -> float:
    """The median number of words in a cell. Two hanzi count as one word."""
    sizes = []
    for cell in cells:
        words = _WORD.findall(cell[:400])
        sizes.append(sum(1 if word.isascii() or len(word) > 1 else 0.5 for word in words))
    return median(sizes) if sizes else 0


def encodable(cell: Any) -> Any:
    """JSON can hold half an emoji, which UTF-8 cannot."""
    return cell.encode(errors="backslashreplace").decode() if isinstance(cell, str) else cell


def structured(cell: Any) -> Any:
    """The list or object that a cell spells as JSON, or as Python or NumPy prints it. Or else the cell."""
    if not isinstance(cell, str) or not cell.lstrip().startswith(("[", "{")):
        return cell
    value = _parse_literal(cell)
    if cell.count("[") + cell.count("{") > MAX_DEPTH and is_too_deep(value):
        return cell
    return value


def _parse_literal(cell: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(cell)
    if len(cell) > _LONGEST_LITERAL:
        return cell
    text = cell.strip()
    if _NUMPY_LIST.fullmatch(text):  # NumPy prints no commas
        text = "[" + ",".join(re.findall(_NUMPY_ITEM, text)) + "]"
    with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        # It reads literals alone, and runs nothing.
        return builtin(ast.literal_eval(_NUMPY_ARRAY.sub(r"\1", text)))
    return cell


def builtin(value: Any) -> Any:
    """The value with lists, dicts and plain numbers in place of tuples and of NumPy's types."""
    if type(value).__name__ in ("NAType", "NaTType"):  # pandas' missing values
        return None
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {key: builtin(item) for key, item in value.items()}
    return list(map(builtin, value)) if isinstance(value, list | tuple) else value
