"""Numbers as people write them: with a unit, a decimal comma, or marks between the thousands."""

import math
import re
from collections.abc import Collection, Iterable
from unicodedata import normalize

from bertsmith.data.labels.values import flag_value, is_flag
from bertsmith.errors import InputError

_UNIT = re.compile(r"^[$€£¥] ?|(?<=^[-+])[$€£¥]| ?[%$€£元]$")
_SPACED_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(?:[ '’]\d{3})+(?:[.,]\d+)?")
_WHOLE = re.compile(r"[-+]?\d+(?:\.0*)?")
_PLAIN = re.compile(r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?|[-+]?\d+,\d+", re.IGNORECASE)
# By the decimal mark. The other mark may stand between the thousands.
_FORMS = {
    ".": re.compile(r"[-+]?(?:(?:[1-9]\d{0,2}(?:,\d{3})+|\d+)(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?", re.IGNORECASE),
    ",": re.compile(r"[-+]?(?:[1-9]\d{0,2}(?:\.\d{3})+|\d+)(?:,\d+)?"),
}
_WITH_A_DECIMAL_POINT = tuple("$£¥￥")
_LARGEST = 1e30


def _bare(cell: str) -> str:
    number = _UNIT.sub("", normalize("NFKC", cell).replace("−", "-"))
    return re.sub("[ '’]", "", number) if _SPACED_THOUSANDS.fullmatch(number) else number


def _readings(cell: str) -> dict[str, float]:
    """The cell's value under each decimal mark with which it is a number. `1,200` has two values."""
    number = _bare(cell)
    readings = {}
    if _FORMS["."].fullmatch(number):
        readings["."] = float(number.replace(",", ""))
    if _FORMS[","].fullmatch(number):
        readings[","] = float(number.replace(".", "").replace(",", "."))
    return readings


def is_number(cell: str) -> bool:
    return len(cell) < 100 and bool(_readings(cell))


def is_plain_number(cell: str) -> bool:
    """With no unit, and no marks between the thousands."""
    return bool(_PLAIN.fullmatch(cell))


def is_score(cell: str) -> bool:
    return is_flag(cell) or is_number(cell)


def whole_number(cell: str) -> int | None:
    number = _bare(cell)
    return int(number.partition(".")[0]) if len(number) < 100 and _WHOLE.fullmatch(number) else None


def has_fraction(cell: str) -> bool:
    return is_number(cell) and whole_number(cell) is None


def is_ambiguous(cell: str) -> bool:
    return len(set(_readings(cell).values())) > 1


def decimal_marks(cells: Iterable[str]) -> set[str]:
    """The marks that some cell can only mean as decimal: the comma for `12,5`, and the point for `1,200.5`."""
    marks: set[str] = set()
    for cell in cells:
        readings = _readings(cell)
        if len(readings) == 1:
            marks.update(readings)
    return marks


def parse_number(cell: str, marks: Collection[str]) -> float:
    """`marks` are the column's `decimal_marks`, which settle what `1,200` and `1.200` mean."""
    if is_flag(cell):
        return flag_value(cell)
    readings = _readings(cell)
    if not readings or not all(map(math.isfinite, readings.values())):
        raise InputError(f"the label {cell[:40]!r} is not a number. Correct it, or empty the cell to skip the row.")
    if any(abs(value) >= _LARGEST for value in readings.values()):
        raise InputError(
            f"the label {cell[:40]!r} is too large for a model's 32-bit numbers. Correct it, or scale all the "
            f"labels to under {_LARGEST:g}."
        )
    if len(set(readings.values())) == 1:
        return next(iter(readings.values()))
    if len(marks) == 1:
        return readings[next(iter(marks))]
    if "," not in normalize("NFKC", cell) or (not marks and cell.lstrip("-+").startswith(_WITH_A_DECIMAL_POINT)):
        return readings["."]
    if not marks:
        raise InputError(f"the comma in {cell} may mark thousands or decimals. Write the numbers without commas.")
    return readings[","]
