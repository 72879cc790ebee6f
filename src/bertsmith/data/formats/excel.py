"""The cells of a spreadsheet."""

import math
from collections import Counter
from collections.abc import Iterable
from datetime import date, datetime, time, timedelta
from io import BytesIO
from pathlib import Path
from traceback import clear_frames
from typing import IO, Any

from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

from bertsmith.data.formats.workbook_size import check_workbook, unreadable
from bertsmith.data.tables.cells import as_text, encodable
from bertsmith.data.tables.column_names import header_key
from bertsmith.errors import InputError
from bertsmith.notes import note

EXCEL_ROWS = 1_048_576
EXCEL_COLUMNS = 16_384
EXCEL_CHARACTERS = 32_767  # in a cell
_TIMES = {date: "yyyy-mm-dd", datetime: "yyyy-mm-dd hh:mm:ss", time: "hh:mm:ss", timedelta: "[h]:mm:ss"}


def read_sheet(path: Path, sheet: str | None) -> list[list[Any]]:
    """Reads from the cell A1 on, so that rows and columns have the numbers that the user sees."""
    check_workbook(path)
    try:
        with path.open("rb") as file:
            book = CalamineWorkbook.from_filelike(file)
        name = _only_sheet(book, path) if sheet is None else _named_sheet(book.sheet_names, sheet, path)
        return book.get_sheet_by_name(name, load_merged_cells=False).to_python(skip_empty_area=False)
    except CalamineError as error:
        raise unreadable(path, error) from None


def _only_sheet(book: CalamineWorkbook, path: Path) -> str:
    shown = [sheet.name for sheet in book.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible]
    filled = [name for name in shown if book.get_sheet_by_name(name, load_merged_cells=False).height]
    if len(filled) > 1:
        raise InputError(f"{path} has several sheets: {', '.join(filled)}. Pick one with --sheet.")
    name = (filled or book.sheet_names)[0]
    if len(book.sheet_names) > 1:
        note(f"Reading the sheet {name!r} of {path}. The others are empty or hidden.")
    return name


def _named_sheet(names: list[str], wanted: str, path: Path) -> str:
    by_key = {str(number): name for number, name in enumerate(names, 1)}
    by_key |= {header_key(name): name for name in names}
    if header_key(wanted) not in by_key:
        raise InputError(f"{path} has no sheet {wanted!r}. Its sheets are {', '.join(names)}.")
    return by_key[header_key(wanted)]


def write_sheet(file: IO[bytes], rows: Iterable[list[Any]], remarks: Counter[str]) -> None:
    from xlsxwriter.exceptions import FileCreateError

    # A zip file that fails halfway complains again when it is collected, so it is packed in memory.
    packed = BytesIO()
    try:
        _write_workbook(packed, rows, remarks)
    except FileCreateError as error:
        cause = error.args[0]
        clear_frames(cause.__traceback__)  # so that the zip file is collected while `packed` is open
        raise cause from None
    file.write(packed.getbuffer())


def _write_workbook(file: IO[bytes], rows: Iterable[list[Any]], remarks: Counter[str]) -> None:
    from xlsxwriter import Workbook

    with Workbook(file, {"constant_memory": True, "remove_timezone": True}) as book:
        sheet = book.add_worksheet()
        formats = {kind: book.add_format({"num_format": code}) for kind, code in _TIMES.items()}
        for number, cells in enumerate(rows):
            for column, cell in enumerate(cells):
                if _keeps_its_type(cell):
                    sheet.write(number, column, cell, formats.get(type(cell)))
                elif text := encodable(as_text(cell)):
                    if len(text) > EXCEL_CHARACTERS:
                        remarks[f"were cut to Excel's {EXCEL_CHARACTERS:,} characters"] += 1
                    sheet.write_string(number, column, text)


def _keeps_its_type(cell: Any) -> bool:
    """Excel would round a longer whole number, and can hold infinity only as a formula."""
    if isinstance(cell, int):
        return abs(cell) < 1e15
    if isinstance(cell, float):
        return math.isfinite(cell)
    return isinstance(cell, tuple(_TIMES))
