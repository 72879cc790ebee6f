"""Reading and writing spreadsheets: .xlsx, .xls and .ods."""

import math
import re
import zlib
from collections.abc import Iterable
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from functools import cache
from io import BytesIO
from pathlib import Path
from traceback import clear_frames
from typing import IO, Any
from xml.parsers import expat
from zipfile import BadZipFile, ZipFile, is_zipfile

from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

from bertsmith.data.cells import as_text, escape_surrogates
from bertsmith.data.headers import PREDICTED, header_key
from bertsmith.data.questions import ask
from bertsmith.errors import InputError
from bertsmith.files.lines import MAX_ROW, MAX_WHOLE, row_too_long
from bertsmith.notes import Counts, Event, counted, note

EXCEL_ROWS = 1_048_576
EXCEL_COLUMNS = 16_384
EXCEL_CHARACTERS = 32_767  # in a cell
_TIME_FORMATS = {date: "yyyy-mm-dd", datetime: "yyyy-mm-dd hh:mm:ss", time: "hh:mm:ss", timedelta: "[h]:mm:ss"}
_TRUNCATED = Event("truncated_cell", f"Cut {{counted}} to Excel's {EXCEL_CHARACTERS:,} characters.", "cell")

MAX_CELLS = 50_000_000
MAX_UNPACKED = 2**30  # bytes
_CHUNK = 2**22
_MEASURED = re.compile(r"sharedstrings|worksheets/[^/]*$|^content\.xml")

Range = tuple[tuple[int, int], tuple[int, int]]  # the row and column of two corners, from 0
Sheets = Iterable[tuple[str | None, Iterable[list[Any]]]]  # each one's name, if it has its own, and its rows


def read_sheet(path: Path, sheet: str | None) -> list[list[Any]]:
    """Reads from cell A1 on, so that rows and columns have the numbers that the user sees."""
    row_spans = _measure(path)
    try:
        with path.open("rb") as file:
            book = CalamineWorkbook.from_filelike(file)
        name = _only_sheet(book, path) if sheet is None else _named_sheet(book.sheet_names, sheet, path)
        is_open_document = name in row_spans
        found = book.get_sheet_by_name(name, load_merged_cells=not is_open_document)
        rows = found.to_python(skip_empty_area=False)
        merged = row_spans[name] if is_open_document else found.merged_cell_ranges
    except CalamineError as error:
        raise _unreadable(path, error) from None

    # A merged cell gives its value to each of its rows. Across columns, that would make a header of a title.
    filled_down_to: dict[int, int] = {}
    for (top, column), (bottom, _) in sorted(merged):
        if filled_down_to.get(column, -1) < top < len(rows) and column < len(rows[top]):
            filled_down_to[column] = bottom
            for cells in rows[top : bottom + 1]:
                cells[column] = rows[top][column]
    return rows


def _only_sheet(book: CalamineWorkbook, path: Path) -> str:
    shown = [sheet.name for sheet in book.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible]
    heights = {name: book.get_sheet_by_name(name, load_merged_cells=False).height for name in shown}
    filled = [name for name in shown if heights[name]]
    filled = [name for name in filled if not name.startswith(PREDICTED)] or filled
    if len(filled) > 1:
        raise ask(str(path), "which sheet?", ((counted(heights[own], "row"), {"sheet": own}) for own in filled))
    name = (filled or book.sheet_names)[0]
    if len(book.sheet_names) > 1:
        note(f"Reading the sheet {name!r} of {path}. The others are empty, hidden or predicted.")
    return name


def _named_sheet(names: list[str], wanted: str, path: Path) -> str:
    by_key = {str(number): name for number, name in enumerate(names, 1)}
    by_key |= {header_key(name): name for name in names}
    if header_key(wanted) not in by_key:
        raise InputError(f"{path} has no sheet {wanted!r}. Its sheets are {', '.join(names)}.")
    return by_key[header_key(wanted)]


def write_sheets(file: IO[bytes], sheets: Sheets, counts: Counts) -> None:
    from xlsxwriter.exceptions import FileCreateError

    # A zip file that fails halfway complains again when it is collected, so it is built in memory.
    packed = BytesIO()
    try:
        _write_workbook(packed, sheets, counts)
    except FileCreateError as error:
        cause = error.args[0]
        clear_frames(cause.__traceback__)  # so that the zip file is collected while `packed` is open
        raise cause from None
    file.write(packed.getbuffer())


def _write_workbook(file: IO[bytes], sheets: Sheets, counts: Counts) -> None:
    from xlsxwriter import Workbook

    with Workbook(file, {"constant_memory": True, "remove_timezone": True}) as book:
        formats = {kind: book.add_format({"num_format": code}) for kind, code in _TIME_FORMATS.items()}
        for name, rows in sheets:
            sheet = book.add_worksheet(name)
            for number, cells in enumerate(rows):
                for column, cell in enumerate(cells):
                    if _keeps_its_type(cell):
                        sheet.write(number, column, cell, formats.get(type(cell)))
                    elif text := escape_surrogates(as_text(cell)):
                        if len(text) > EXCEL_CHARACTERS:
                            counts[_TRUNCATED] += 1
                        sheet.write_string(number, column, text)


def _keeps_its_type(cell: Any) -> bool:
    """Excel would round a longer whole number, and can hold infinity only as a formula."""
    if isinstance(cell, int):
        return abs(cell) < 1e15
    if isinstance(cell, float):
        return math.isfinite(cell)
    return isinstance(cell, tuple(_TIME_FORMATS))


def _measure(path: Path) -> dict[str, list[Range]]:
    """Checks a zipped workbook's size as a stream, because calamine allocates whatever the file asks for.

    Returns the merged cells of each OpenDocument sheet, which calamine does not read.
    """
    if not is_zipfile(path):
        return {}  # a sheet of the older .xls has at most 65,536 rows of 256 cells
    try:
        with ZipFile(path) as archive:
            parts = [part for part in archive.infolist() if part.filename.lower().endswith((".xml", ".rels"))]
            if sum(part.file_size for part in parts) > MAX_UNPACKED:
                raise InputError(f"{path}: a workbook may unpack to {MAX_UNPACKED >> 20:,} MB. Save it as CSV.")
            counter = _SizeCounter(path)
            for part in sorted(parts, key=lambda part: "sharedstrings" not in part.filename.lower()):
                if _MEASURED.search(part.filename.lower()):
                    # Some programs write XML that is not well-formed, and the reader forgives more than expat.
                    with archive.open(part) as stream, suppress(expat.ExpatError):
                        counter.measure(stream)
            return counter.merged
    except InputError:
        raise
    except (BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as error:
        raise _unreadable(path, error) from None


def _unreadable(path: Path, error: Exception) -> InputError:
    return InputError(f"Cannot read {path} as a spreadsheet ({error}). Save it again as .xlsx or CSV.")


@cache
def _column_number(letters: str) -> int:
    """1 for `A`, and 27 for `AA`."""
    number = 0
    for letter in letters.upper():
        number = 26 * number + ord(letter) - ord("A") + 1
    return number


class _SizeCounter:
    """Counts cells and characters as they would be unpacked.

    Excel's cells point at shared strings and OpenDocument's are repeated, so a small file may unpack to any size.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._shared_lengths: list[int] = []
        self._total_characters = self._cell_characters = 0
        self._row = self._column = 0
        self._last_row = self._last_column = 0  # with a value
        self._row_repeats = self._cell_repeats = 1
        self._in_shared_strings = self._cell_is_shared = False
        self._sheet = ""
        self.merged: dict[str, list[Range]] = {}

    def measure(self, stream: IO[bytes]) -> None:
        parser = expat.ParserCreate()
        parser.buffer_text = True
        parser.StartElementHandler = self._on_element
        parser.CharacterDataHandler = self._on_text
        fed = 0
        while chunk := stream.read(_CHUNK):
            parser.Parse(chunk)
            fed += len(chunk)
            if fed - parser.CurrentByteIndex > MAX_ROW:
                raise row_too_long(str(self._path))  # a tag without end

    def _on_element(self, tag: str, attributes: dict[str, str]) -> None:
        match tag.rpartition(":")[2]:
            case "c":
                reference = attributes.get("r", "")  # such as B12
                letters = reference.rstrip("0123456789")
                self._column = _column_number(letters[:8]) if letters else self._column + 1
                self._row = int(reference[len(letters) :] or self._row)
                self._cell_is_shared = attributes.get("t") == "s"
                self._cell_characters = 0
            case "v" | "is":
                self._count_filled_cell()
            case "si":
                self._shared_lengths.append(0)
                self._cell_characters = 0
            case "row" | "table-row":
                self._row_repeats = int(attributes.get("table:number-rows-repeated", 1))
                self._row = int(attributes.get("r", self._row + self._row_repeats))
                self._column = 0
            case "table-cell" | "covered-table-cell":
                column_repeats = int(attributes.get("table:number-columns-repeated", 1))
                self._column += column_repeats
                self._cell_repeats = 1
                self._cell_characters = 0
                if "office:value-type" in attributes:
                    self._cell_repeats = column_repeats * self._row_repeats
                    self._count_filled_cell()
                    if below := int(attributes.get("table:number-rows-spanned", 1)) - 1:
                        top, left = self._row - 1, self._column - 1
                        self.merged[self._sheet].append(((top, left), (top + below, left)))
            case "sst" | "worksheet" | "table" as part:
                self._in_shared_strings = part == "sst"
                self._sheet = attributes.get("table:name", "")
                self.merged[self._sheet] = []
                self._row = self._last_row = self._last_column = 0

    def _count_filled_cell(self) -> None:
        self._last_row = max(self._last_row, self._row)
        self._last_column = max(self._last_column, self._column)
        if self._last_row * self._last_column > MAX_CELLS:
            raise InputError(f"{self._path}: a sheet may span up to {MAX_CELLS:,} cells. Save it as CSV.")

    def _on_text(self, text: str) -> None:
        size = len(text)
        if self._in_shared_strings and self._shared_lengths:
            self._shared_lengths[-1] += size
        elif self._cell_is_shared and text.isdecimal() and int(text) < len(self._shared_lengths):
            size = self._shared_lengths[int(text)]
        self._cell_characters += size
        self._total_characters += size * self._cell_repeats
        if self._cell_characters > MAX_ROW:
            raise row_too_long(str(self._path))
        if self._total_characters > MAX_WHOLE:
            raise InputError(f"{self._path}: a workbook may have up to {MAX_WHOLE:,} characters. Save it as CSV.")
