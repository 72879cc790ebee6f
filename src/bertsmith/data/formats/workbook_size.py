"""Measuring a zipped workbook as a stream. The library that reads one allocates whatever the file asks for."""

import re
import zlib
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import IO
from xml.parsers import expat
from zipfile import BadZipFile, ZipFile, is_zipfile

from bertsmith.disk.limits import MAX_ROW, MAX_WHOLE, long_row
from bertsmith.errors import InputError

MAX_CELLS, MAX_UNPACKED = 50_000_000, 2**30
_CHUNK = 2**22
_MEASURED = re.compile(r"sharedstrings|worksheets/[^/]*$|^content\.xml")


def check_workbook(path: Path) -> None:
    if not is_zipfile(path):
        return  # a sheet of the older .xls has at most 65,536 rows of 256 cells
    try:
        with ZipFile(path) as archive:
            parts = [part for part in archive.infolist() if part.filename.lower().endswith((".xml", ".rels"))]
            if sum(part.file_size for part in parts) > MAX_UNPACKED:
                raise InputError(f"{path}: a workbook may unpack to {MAX_UNPACKED >> 20:,} MB. Save it as CSV.")
            gauge = _Gauge(path)
            for part in sorted(parts, key=lambda part: "sharedstrings" not in part.filename.lower()):
                if _MEASURED.search(part.filename.lower()):
                    # Some programs write XML that is not well-formed, and the reader forgives more than expat.
                    with archive.open(part) as stream, suppress(expat.ExpatError):
                        gauge.measure(stream)
    except InputError:
        raise
    except (BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as error:
        raise unreadable(path, error) from None


def unreadable(path: Path, error: Exception) -> InputError:
    return InputError(f"Cannot read {path} as a spreadsheet ({error}). Save it again as .xlsx or CSV.")


@cache
def _column_number(letters: str) -> int:
    return sum((ord(letter) - ord("A") + 1) * 26**place for place, letter in enumerate(reversed(letters.upper())))


class _Gauge:
    """Excel's cells point at shared strings and OpenDocument's are repeated, so both may unfold to any size."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._shared: list[int] = []  # the length of each string
        self._characters = self._in_cell = 0
        self._row = self._column = self._last_row = self._last_column = 0
        self._row_copies = self._copies = 1
        self._in_strings = self._points = False

    def measure(self, stream: IO[bytes]) -> None:
        parser, fed = expat.ParserCreate(), 0
        parser.buffer_text, parser.StartElementHandler, parser.CharacterDataHandler = True, self._open, self._text
        while chunk := stream.read(_CHUNK):
            parser.Parse(chunk)
            if (fed := fed + len(chunk)) - parser.CurrentByteIndex > MAX_ROW:
                raise long_row(str(self._path))  # a tag without end

    def _open(self, tag: str, attributes: dict[str, str]) -> None:
        match tag.rpartition(":")[2]:
            case "c":
                place = attributes.get("r", "")
                letters = place.rstrip("0123456789")
                self._column = _column_number(letters[:8]) if letters else self._column + 1
                self._row = int(place[len(letters) :] or self._row)
                self._points, self._in_cell = attributes.get("t") == "s", 0
            case "v" | "is":
                self._fill()
            case "si":
                self._shared.append(0)
                self._in_cell = 0
            case "row" | "table-row":
                self._row_copies = int(attributes.get("table:number-rows-repeated", 1))
                self._row, self._column = int(attributes.get("r", self._row + self._row_copies)), 0
            case "table-cell" | "covered-table-cell":
                across = int(attributes.get("table:number-columns-repeated", 1))
                self._column, self._copies, self._in_cell = self._column + across, 1, 0
                if "office:value-type" in attributes:
                    self._copies = across * self._row_copies
                    self._fill()
            case "sst" | "worksheet" | "table" as part:
                self._in_strings, self._row, self._last_row, self._last_column = part == "sst", 0, 0, 0

    def _fill(self) -> None:
        self._last_row, self._last_column = max(self._last_row, self._row), max(self._last_column, self._column)
        if self._last_row * self._last_column > MAX_CELLS:
            raise InputError(f"{self._path}: a sheet may span up to {MAX_CELLS:,} cells. Save it as CSV.")

    def _text(self, text: str) -> None:
        size = len(text)
        if self._in_strings and self._shared:
            self._shared[-1] += size
        elif self._points and text.isdecimal() and int(text) < len(self._shared):
            size = self._shared[int(text)]
        self._in_cell += size
        self._characters += size * self._copies
        if self._in_cell > MAX_ROW:
            raise long_row(str(self._path))
        if self._characters > MAX_WHOLE:
            raise InputError(f"{self._path}: a workbook may have up to {MAX_WHOLE:,} characters. Save it as CSV.")
