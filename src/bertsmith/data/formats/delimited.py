"""The rows of a CSV or TSV file."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from io import StringIO
from pathlib import Path
from typing import IO, Any

from bertsmith.data.labels.numbers import is_number
from bertsmith.data.tables.cells import as_text, header_key, is_known, is_usual
from bertsmith.data.tables.header import title_rows
from bertsmith.errors import InputError
from bertsmith.files.lines import MAX_COLUMNS, MAX_ROW, long_row, read_lines, wide_table
from bertsmith.options import ReadOptions

SEPARATOR_NAMES = {"\t": "tab", ";": "semicolon", ",": "comma", "|": "bar"}
# Of the Toutiao headlines and the Chinese data sets made like them, which quote nothing.
TOUTIAO_SEPARATOR = "_!_"
_EXCEL_HINT = re.compile(r'"?sep=([\t;,|])"?\s*', re.IGNORECASE)
# Spreadsheets pass over what is invisible, and those for Chinese and Japanese take the full-width signs too.
# Apostrophes in front count too, so that taking one off again is never in doubt.
_FORMULA = re.compile(r"'*+(?:[\t\r]|[\s\x00-\x1f\u200b-\u200f\ufeff]*+[-=+@－＝＋＠].)", re.DOTALL)
_TSV_FIELD = r'(?:"(?:[^"]++|"")*+"|[^"\t]*+)'
_WELL_QUOTED_TSV = re.compile(rf"{_TSV_FIELD}(?:\t{_TSV_FIELD})*+\n?")


@dataclass(frozen=True)
class Dialect:
    separator: str
    quoted: bool
    padded: bool  # a space after a separator is no part of the field


def find_separator(lines: list[str]) -> str:
    """The separator that gives the most of these lines one and the same number of fields."""
    if lines and (hint := _EXCEL_HINT.fullmatch(lines[0])):
        return hint[1]

    def agreement(separator: str) -> float:
        widths = [len(row) for row in _csv_reader(iter(lines), separator, strict=False, padded=True) if row]
        agreeing = max(Counter(width for width in widths if width > 1).values(), default=0)
        return agreeing / max(1, len(widths))

    best = max(SEPARATOR_NAMES, key=agreement)
    return best if agreement(best) >= 0.5 else ","


def has_toutiao_separators(lines: list[str], options: ReadOptions) -> bool:
    """Whether nearly all of these lines have `_!_` between their columns."""
    if options.format == "csv":
        return False
    separated = sum(TOUTIAO_SEPARATOR in line and "\t" not in line.strip() for line in lines)
    return separated > 0.8 * len(lines)


def has_separated_names(lines: list[str]) -> bool:
    """Whether Excel's `sep=` line or a header shows these lines to be CSV, whatever their file is called."""
    if _EXCEL_HINT.fullmatch(lines[0]):
        return True
    rows = _under_titles(lines, find_separator(lines))
    # In prose, a space follows a comma.
    keys = [header_key(name) for name in rows[0] if not name.startswith(" ")] if rows else []
    return sum(map(is_usual, keys)) > 1 and any(map(is_known, keys)) and _agree(rows, 0.5)


def likely_separator(lines: list[str]) -> str | None:
    """One that splits nearly all of these lines alike. Prose has commas too, but with a space after them."""
    separator = find_separator(lines)
    rows = _under_titles(lines, separator)
    unspaced = sum(not row[-1].startswith(" ") for row in rows if len(row) > 1)
    return separator if len(rows) > 2 and _agree(rows, 0.8) and unspaced > 0.8 * len(rows) else None


def _under_titles(lines: list[str], separator: str) -> list[list[str]]:
    rows = list(_csv_reader(iter(lines), separator, strict=False, padded=False))
    return [] if (titles := title_rows(rows)) is None else rows[titles:]


def _agree(rows: list[list[str]], share: float) -> bool:
    return sum(len(row) == len(rows[0]) for row in rows) >= share * len(rows)


def find_dialect(path: Path, options: ReadOptions, separator: str, first_lines: list[str]) -> Dialect:
    if separator == TOUTIAO_SEPARATOR:
        return Dialect(separator, quoted=False, padded=False)
    if separator == "\t":
        return Dialect(separator, quoted=_quotes_are_csv(path, options), padded=False)
    rows = _csv_reader(iter(first_lines), separator, strict=False, padded=False)
    later_cells = [cell for row in rows for cell in row[1:] if cell]
    spaced = [cell for cell in later_cells if cell.startswith(" ")]
    padded = 2 * len(spaced) > len(later_cells) or any(cell.lstrip().startswith('"') for cell in spaced)
    return Dialect(separator, quoted=True, padded=padded)


def _quotes_are_csv(path: Path, options: ReadOptions) -> bool:
    """Most TSV writers leave quotes bare. Reading those as CSV would merge rows, so one bad field settles it."""
    open_row: list[str] = []
    quotes = size = tabs = 0
    for _, line in read_lines(path, options.codec, options.encoding_errors):
        tabs = tabs or line.count("\t")
        if not open_row and '"' not in line:
            continue
        open_row.append(line)
        quotes, size = quotes + line.count('"'), size + len(line)
        if quotes % 2 == 0:
            # Two stray quotes can look like one field around lines that are each a whole row.
            whole_rows = len(open_row) > 1 and all(0 < part.count("\t") == tabs for part in open_row)
            if whole_rows or not _WELL_QUOTED_TSV.fullmatch("".join(open_row)):
                return False
            open_row, quotes, size = [], 0, 0
        elif size > MAX_ROW:
            return False
    return not open_row


def _csv_reader(lines: Iterator[str], separator: str, strict: bool, padded: bool) -> Iterator[list[str]]:
    csv.field_size_limit(max(MAX_ROW, csv.field_size_limit()))
    return csv.reader(lines, delimiter=separator, strict=strict, skipinitialspace=padded)


def read_cells(path: Path, options: ReadOptions, dialect: Dialect) -> Iterator[tuple[int, list[str]]]:
    """Each row, with the line that it starts on. A blank line has no cells."""
    first_line, last_line, size = 1, 0, 0
    may_be_guarded = False

    def lines() -> Iterator[str]:
        nonlocal first_line, last_line, size, may_be_guarded
        newline = "" if dialect.quoted else None
        for last_line, line in read_lines(path, options.codec, options.encoding_errors, newline):
            if last_line == 1 and _EXCEL_HINT.fullmatch(line):
                first_line = 2
            elif (size := size + len(line)) > MAX_ROW:
                raise long_row(f"{path}, line {first_line}", "Split it, or close the quote that is open.")
            else:
                may_be_guarded = may_be_guarded or "'" in line
                yield line

    bare = (line.removesuffix("\n").split(dialect.separator) if line.strip() else [] for line in lines())
    try:
        for cells in _csv_reader(lines(), dialect.separator, True, dialect.padded) if dialect.quoted else bare:
            if len(cells) > MAX_COLUMNS:
                raise wide_table(f"{path}, line {first_line}")
            yield first_line, _unguarded(cells) if may_be_guarded else cells
            may_be_guarded = False
            first_line, size = last_line + 1, 0
    except csv.Error as error:
        raise InputError(
            f"{path}, line {first_line}: a quote is not closed properly ({error}). "
            'Put the whole field in quotes, and write a quote inside it as "".'
        ) from None


def first_cells(dialect: Dialect, lines: str) -> list[str]:
    """Of the row that these lines start with, which `read_cells` has accepted."""
    if dialect.quoted:
        return _unguarded(next(_csv_reader(StringIO(lines, newline=""), dialect.separator, True, dialect.padded)))
    return _unguarded(StringIO(lines, newline=None).readline().removesuffix("\n").split(dialect.separator))


def _needs_guard(text: str) -> bool:
    """Whether a spreadsheet might run the cell as a formula. A signed number, such as -5% or -1,200.50, is none."""
    return bool(_FORMULA.match(text)) and not is_number(text.strip())


def _unguarded(cells: list[str]) -> list[str]:
    """Without the apostrophes that `write_cells` puts in front."""
    return [cell[1:] if cell[:1] == "'" and _needs_guard(cell[1:]) else cell for cell in cells]


def write_cells(file: IO[str], separator: str, rows: Iterable[list[Any]], remarks: Counter[str]) -> None:
    writer = csv.writer(file, delimiter=separator)
    for cells in rows:
        texts = list(map(as_text, cells))
        for index, text in enumerate(texts):
            if _needs_guard(text):
                texts[index] = f"'{text}"
                remarks["got a ' in front, lest a spreadsheet run them. A .xlsx or .jsonl needs none"] += 1
        writer.writerow(texts)
