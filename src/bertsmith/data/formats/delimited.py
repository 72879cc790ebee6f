"""CSV and TSV: detecting a file's dialect, and reading and writing its rows."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from io import StringIO
from pathlib import Path
from typing import IO, Any, NamedTuple

from bertsmith.data.cells import as_text, is_number
from bertsmith.data.files import numbered_lines
from bertsmith.data.headers import is_common_name, is_known_name
from bertsmith.data.heading import count_title_rows
from bertsmith.errors import InputError
from bertsmith.files.lines import MAX_COLUMNS, MAX_ROW, row_too_long, too_many_columns
from bertsmith.notes import Counts, Event
from bertsmith.options import ReadOptions

SEPARATOR_NAMES = {"\t": "tab", ";": "semicolon", ",": "comma", "|": "bar"}
# Of the Toutiao headlines and the Chinese data sets made like them, which quote nothing.
TOUTIAO_SEPARATOR = "_!_"
_EXCEL_HINT = re.compile(r'"?sep=([\t;,|])"?\s*', re.IGNORECASE)
# Spreadsheets ignore invisible characters, and those for Chinese and Japanese accept the full-width signs too.
# Leading apostrophes match as well, so that unescaping is never ambiguous.
_FORMULA = re.compile(r"'*+(?:[\t\r]|[\s\x00-\x1f\u200b-\u200f\ufeff]*+[-=+@－＝＋＠].)", re.DOTALL)
_TSV_FIELD = r'(?:"(?:[^"]++|"")*+"|[^"\t]*+)'
_WELL_QUOTED_TSV = re.compile(rf"{_TSV_FIELD}(?:\t{_TSV_FIELD})*+\n?")
_ESCAPED = Event("formula", "Put a ' before {counted}, which a spreadsheet might run. A .xlsx needs none.", "cell")


class Dialect(NamedTuple):
    separator: str
    quoted: bool
    padded: bool  # whether a space after a separator is dropped


def find_separator(lines: list[str]) -> str:
    """The separator that splits the most lines into the same number of fields."""
    if lines and (hint := _EXCEL_HINT.fullmatch(lines[0])):
        return hint[1]

    def agreement(separator: str) -> float:
        widths = [len(row) for row in _csv_reader(lines, separator, padded=True) if row]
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


def has_csv_header(lines: list[str]) -> bool:
    """Whether Excel's `sep=` line or a header shows these lines to be CSV, whatever their file is called."""
    if _EXCEL_HINT.fullmatch(lines[0]):
        return True
    rows = _rows_under_titles(lines, find_separator(lines))
    # In prose, a space follows a comma.
    names = [name for name in rows[0] if not name.startswith(" ")] if rows else []
    common = sum(is_known_name(name) or is_common_name(name) for name in names)
    return common > 1 and any(map(is_known_name, names)) and _are_equally_wide(rows, 0.5)


def likely_separator(lines: list[str]) -> str | None:
    """A separator that splits nearly all lines alike. Prose has commas too, but with a space after them."""
    separator = find_separator(lines)
    rows = _rows_under_titles(lines, separator)
    unspaced = sum(not row[-1].startswith(" ") for row in rows if len(row) > 1)
    return separator if len(rows) > 2 and _are_equally_wide(rows, 0.8) and unspaced > 0.8 * len(rows) else None


def _rows_under_titles(lines: list[str], separator: str) -> list[list[str]]:
    rows = list(_csv_reader(lines, separator))
    return [] if (titles := count_title_rows(rows)) is None else rows[titles:]


def _are_equally_wide(rows: list[list[str]], fraction: float) -> bool:
    return sum(len(row) == len(rows[0]) for row in rows) >= fraction * len(rows)


def find_dialect(path: Path, options: ReadOptions, format: str, first_lines: list[str]) -> Dialect:
    if has_toutiao_separators(first_lines, options):
        return Dialect(TOUTIAO_SEPARATOR, quoted=False, padded=False)
    separator = find_separator(first_lines) if format == "csv" else "\t"
    if separator == "\t":
        return Dialect(separator, quoted=_quotes_are_csv(path, options), padded=False)
    later_cells = [cell for row in _csv_reader(first_lines, separator) for cell in row[1:] if cell]
    spaced = [cell for cell in later_cells if cell.startswith(" ")]
    padded = 2 * len(spaced) > len(later_cells) or any(cell.lstrip().startswith('"') for cell in spaced)
    return Dialect(separator, quoted=True, padded=padded)


def _quotes_are_csv(path: Path, options: ReadOptions) -> bool:
    """Most TSV writers do not escape quotes. Reading such a file as CSV merges rows, so one bad field decides."""
    open_row: list[str] = []
    quotes = size = tabs = 0
    for _, line in numbered_lines(path, options):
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


def _csv_reader(
    lines: Iterable[str], separator: str, padded: bool = False, strict: bool = False
) -> Iterator[list[str]]:
    csv.field_size_limit(max(MAX_ROW, csv.field_size_limit()))
    return csv.reader(lines, delimiter=separator, strict=strict, skipinitialspace=padded)


def read_cells(path: Path, options: ReadOptions, dialect: Dialect) -> Iterator[tuple[int, list[str]]]:
    """Yields each row with the line that it starts on. A blank line has no cells."""
    first_line, last_line, size = 1, 0, 0
    text, may_be_escaped = "", False

    def lines() -> Iterator[str]:
        nonlocal first_line, last_line, size, text, may_be_escaped
        newline = "" if dialect.quoted else None
        for last_line, line in numbered_lines(path, options, newline):
            if last_line == 1 and _EXCEL_HINT.fullmatch(line):
                first_line = 2
            elif (size := size + len(line)) > MAX_ROW:
                raise row_too_long(f"{path}, line {first_line}", "Split it, or close the quote that is open.")
            else:
                text, may_be_escaped = line, may_be_escaped or "'" in line
                yield line

    unquoted = (line.removesuffix("\n").split(dialect.separator) for line in lines())
    try:
        for cells in (
            _csv_reader(lines(), dialect.separator, dialect.padded, strict=True) if dialect.quoted else unquoted
        ):
            if len(cells) > MAX_COLUMNS:
                raise too_many_columns(f"{path}, line {first_line}")
            is_blank = len(cells) == 1 and not text.strip()  # unlike `""`, which is an empty text
            yield first_line, [] if is_blank else _unescape(cells) if may_be_escaped else cells
            may_be_escaped = False
            first_line, size = last_line + 1, 0
    except csv.Error as error:
        raise InputError(
            f"{path}, line {first_line}: a quote is not closed properly ({error}). "
            'Put the whole field in quotes, and write a quote inside it as "".'
        ) from None


def parse_first_row(dialect: Dialect, lines: str) -> list[str]:
    """The cells of the row that this text starts with. `read_cells` has accepted that row before."""
    if dialect.quoted:
        return _unescape(
            next(_csv_reader(StringIO(lines, newline=""), dialect.separator, dialect.padded, strict=True))
        )
    return _unescape(StringIO(lines, newline=None).readline().removesuffix("\n").split(dialect.separator))


def _is_formula(text: str) -> bool:
    """Whether a spreadsheet might run the cell as a formula. It does not run a signed number, such as -5%."""
    return bool(_FORMULA.match(text)) and not is_number(text.strip())


def _unescape(cells: list[str]) -> list[str]:
    """Removes the apostrophes that `write_cells` puts before formulas."""
    return [cell[1:] if cell[:1] == "'" and _is_formula(cell[1:]) else cell for cell in cells]


def write_cells(file: IO[str], separator: str, rows: Iterable[list[Any]], counts: Counts) -> None:
    writer = csv.writer(file, delimiter=separator)
    for cells in rows:
        texts = list(map(as_text, cells))
        for index, text in enumerate(texts):
            if _is_formula(text):
                texts[index] = f"'{text}"
                counts[_ESCAPED] += 1
        writer.writerow(texts)
