"""Parsing a table's cells as text, lists or numbers, and sampling them to infer a table's layout."""

import ast
import json
import math
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from statistics import median
from typing import Any, TypeVar
from unicodedata import normalize

from bertsmith.errors import InputError
from bertsmith.files.lines import MAX_DEPTH, is_too_deep
from bertsmith.labels import as_boolean, label_key
from bertsmith.notes import option

Item = TypeVar("Item")
SENTENCE_ENDS = tuple(".?!。？！")
# What only programs write, and only for a value that is missing.
NO_VALUE = ("nan", "null", "<na>", "\\n", "#n/a", "#value!", "#ref!", "#div/0!", "#name?", "#nv")
_MARKERS = {
    *NO_VALUE,
    "na",
    "n/a",
    "n.a.",
    "none",
    "blank",
    "tbd",
    "todo",
    "unlabeled",
    "unlabelled",
    "未标注",
    "同上",
}
TICKS = ("1", "x", "√", "✓", "✔", "y", "yes", "是")
_WORD = re.compile(r"[\u3400-\u9fff]|[^\s\u3400-\u9fff]+")

_NUMPY_ITEM = r"""'[^']*'|"[^"]*"|-?\d++(?:\.\d*)?"""
_NUMPY_LIST = re.compile(rf"\[\s*(?:(?:{_NUMPY_ITEM})\s+)+(?:{_NUMPY_ITEM})\s*\]")
_NUMPY_ARRAY = re.compile(r"array\((\[[^\]]*\]),\s+dtype=\w+\)")
_LONGEST_LITERAL = 2**18
_MULTI_HOT = re.compile(r"[01](?: [01]){2,}")
_LABEL_SEPARATOR = re.compile(r";#|[,;|，；、\n]|(?<=\w)#(?=\w)")

_NUMBER_OR_DATE = re.compile(r"[-+]?[\d.,:/ -]*\d%?")
_UNIT = re.compile(r"^[$€£¥] ?|(?<=^[-+])[$€£¥]| ?[%$€£元]$")
_SPACED_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(?:[ '’]\d{3})+(?:[.,]\d+)?")
_WITH_DECIMAL_POINT = re.compile(r"[-+]?(?:(?:[1-9]\d{0,2}(?:,\d{3})+|\d+)(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?", re.I)
_WITH_DECIMAL_COMMA = re.compile(r"[-+]?(?:[1-9]\d{0,2}(?:\.\d{3})+|\d+)(?:,\d+)?")
_LARGEST = 1e30


def as_text(cell: Any) -> str:
    """The cell as a CSV file would hold it."""
    if isinstance(cell, str):
        return cell
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return ""
    if isinstance(cell, list | tuple | dict):
        return json.dumps(cell, ensure_ascii=False, default=str)
    if isinstance(cell, float) and cell.is_integer() and abs(cell) < 1e16:
        return str(int(cell))  # Excel stores every number as a float
    return str(cell)


def texts_in(cell: Any) -> list[str]:
    """A text, the texts of a list, or those of objects that each have a `text`."""
    value = parse_nested(cell)
    if isinstance(value, dict):
        value = value.get("text") or [item for item in value.values() if isinstance(item, str)]
    items = value if isinstance(value, list) else [value]
    texts = [as_text(item.get("text") if isinstance(item, dict) else item) for item in items]
    return list(filter(str.strip, texts))


def escape_surrogates(cell: Any) -> Any:
    """JSON can hold half an emoji, which UTF-8 cannot."""
    return cell.encode(errors="backslashreplace").decode() if isinstance(cell, str) else cell


def to_builtin(value: Any) -> Any:
    """Converts tuples and NumPy's types to lists, dicts and Python numbers."""
    if type(value).__name__ in ("NAType", "NaTType"):  # pandas' missing values
        return None
    value = value.tolist() if hasattr(value, "tolist") else value
    value = sorted(value, key=str) if isinstance(value, set | frozenset) else value
    if isinstance(value, Mapping):
        return {key: to_builtin(item) for key, item in value.items()}
    return list(map(to_builtin, value)) if isinstance(value, list | tuple) else value


def parse_nested(cell: Any) -> Any:
    """Parses a list or object that is written as JSON, or as Python or NumPy prints it. Other cells stay."""
    if not isinstance(cell, str) or not cell.lstrip().startswith(("[", "{", "('")):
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
        return to_builtin(ast.literal_eval(_NUMPY_ARRAY.sub(r"\1", text)))  # which runs no code
    return cell


def split_labels(cell: str) -> list[str]:
    """The labels in `a, b`, in PostgreSQL's `{a,b}`, or in a list."""
    if _MULTI_HOT.fullmatch(cell):
        return cell.split()
    value = [] if cell in ("()", "set()") else parse_nested(cell)
    parts = map(as_text, value) if isinstance(value, list) else _LABEL_SEPARATOR.split(cell.strip().strip("[]{}"))
    return [part.strip().strip('"') for part in parts if part.strip()]


def is_boolean(cell: str) -> bool:
    return as_boolean(cell) is not None


def looks_numeric(cell: str) -> bool:
    """Whether the cell looks like a number, a date or a time."""
    return len(cell) < 40 and bool(_NUMBER_OR_DATE.fullmatch(cell.strip()))


def _without_unit(cell: str) -> str:
    number = _UNIT.sub("", normalize("NFKC", cell).replace("−", "-"))
    return re.sub("[ '’]", "", number) if _SPACED_THOUSANDS.fullmatch(number) else number


def possible_values(cell: str) -> dict[str, float]:
    """The cell's value under each decimal mark with which it is a number. `1,200` is 1200 or 1.2."""
    number = _without_unit(cell)
    values = {}
    if _WITH_DECIMAL_POINT.fullmatch(number):
        values["."] = float(number.replace(",", ""))
    if _WITH_DECIMAL_COMMA.fullmatch(number):
        values[","] = float(number.replace(".", "").replace(",", "."))
    return values


def is_number(cell: str) -> bool:
    """Whether it is a number as people write them: perhaps with a unit, a decimal comma or thousands separators."""
    return len(cell) < 100 and bool(possible_values(cell))


def is_score(cell: str) -> bool:
    return is_boolean(cell) or is_number(cell)


def as_integer(cell: str) -> int | None:
    number = label_key(_without_unit(cell[:100]))
    return int(number) if len(cell) < 100 and number.removeprefix("-").isdecimal() else None


def is_fractional(cell: str) -> bool:
    return is_number(cell) and as_integer(cell) is None


def is_missing_marker(cell: str) -> bool:
    """Whether it is what R, pandas, SQL, a spreadsheet or a person writes in place of a value."""
    return len(cell) < 20 and (
        cell.casefold().strip("()[]") in _MARKERS or (bool(cell) and not cell.strip('?？-–—/."'))
    )


def decimal_marks(cells: Iterable[str]) -> set[str]:
    """The marks that are certainly decimal in some cell: the comma in `12,5`, and the point in `1,200.5`."""
    return {mark for values in map(possible_values, cells) if len(values) == 1 for mark in values}


def parse_number(cell: str, decimal_mark: str) -> float:
    """`decimal_mark` decides what `1,200` and `1.200` mean."""
    if (boolean := as_boolean(cell)) is not None:
        return float(boolean)
    values = possible_values(cell)
    if not values:
        remedy = f"Correct it, or pass {option('missing', cell[:40])} to skip such rows."
        raise InputError(f"the label {cell[:40]!r} is not a number. {remedy}")
    value = values.get(decimal_mark, next(iter(values.values())))
    if abs(value) >= _LARGEST:
        remedy = f"Correct it, or scale all the labels to under {_LARGEST:g}."
        raise InputError(f"the label {cell[:40]!r} is too large for a model's 32-bit numbers. {remedy}")
    return value


def first_rows(rows: Iterable[Item], max_rows: int = 200, max_characters: int = 2**20) -> list[Item]:
    """A sample from the start of a file, bounded in rows and in size."""
    sample, size = [], 0
    for row in islice(rows, max_rows):
        sample.append(row)
        size += len(repr(row))
        if size > max_characters:
            break
    return sample


def sample_evenly(items: Sequence[Item], count: int = 1000) -> Sequence[Item]:
    return items[:: max(1, math.ceil(len(items) / count))]


def fraction(flags: Iterable[bool]) -> float:
    """The fraction of the values that are true, and 0 if there are none."""
    counts = Counter(flags)
    return counts[True] / max(1, counts.total())


def commonest_width(rows: Iterable[Sequence[Any]]) -> int:
    """The most frequent number of cells in a row. A tie goes to the larger."""
    widths = Counter(map(len, rows))
    return max(widths, key=lambda width: (widths[width], width), default=1)


def median_words(cells: Sequence[str]) -> float:
    """The median number of words in a cell. Two Chinese characters count as one word."""
    sizes = []
    for cell in cells:
        words = _WORD.findall(cell[:400])
        sizes.append(sum(1 if word.isascii() or len(word) > 1 else 0.5 for word in words))
    return median(sizes) if sizes else 0
