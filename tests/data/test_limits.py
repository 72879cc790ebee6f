"""Small files that unfold past a limit are refused in a process that has little memory."""

import gzip
import json
import re
import subprocess
import sys
import zipfile

import pyarrow
import pyarrow.parquet
import pytest
import xlsxwriter

from bertsmith import InputError, Tokenizer
from bertsmith.data.cells import parse_nested
from bertsmith.data.formats import excel as workbook_size
from bertsmith.files import lines as json_files
from bertsmith.files.lines import MAX_DEPTH, MAX_ROW, MAX_TOKENS
from support.outside import needs_memory_limit
from support.reading import texts
from support.samples import write

CAPPED = """
import resource, sys
from pathlib import Path
from bertsmith import InputError
from bertsmith.data.texts import read_inputs
from bertsmith.options import ReadOptions

resource.setrlimit(resource.RLIMIT_AS, (2**29, 2**29))
try:
    list(read_inputs(Path(sys.argv[1]), ReadOptions()))
except InputError as error:
    print(error)
"""
LONG_ROW, WIDE = ".*16,777,216 characters", "32,768 columns"


def gigabytes(start, filler):
    """Four of them, as gzip reads members that stand end to end as one file."""
    return lambda path: write(path, gzip.compress(start) + gzip.compress(filler * (2**20 // len(filler))) * 4096)


def sheet_of(*cells):
    def save(path):
        with xlsxwriter.Workbook(path) as book:
            sheet = book.add_worksheet()
            for cell in cells:
                sheet.write(*cell)
        return path

    return save


def zipped(name, content):
    def save(path):
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
            archive.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
            archive.writestr(name, content())
        return path

    return save


def ods(rows, columns):
    """A cell that is repeated, and then the empty rest of the sheet, as LibreOffice writes it."""
    row = '<table:table-row table:number-rows-repeated="{}"><table:table-cell table:number-columns-repeated="{}"{}'
    filled = row.format(rows, columns, ' office:value-type="string"><text:p>Fine.</text:p></table:table-cell>')
    table = "</table:table-row>\n".join([filled, row.format(10**6, 1024, "/>\n"), ""])
    return zipped("content.xml", lambda: f'<table:table table:name="a">{table}</table:table>')


BOMBS = {
    "one-line.txt.gz": (gigabytes(b"", b"word "), LONG_ROW),
    "one-line.jsonl.gz": (gigabytes(b'{"text": "', b"word "), LONG_ROW),
    "open-quote.csv.gz": (gigabytes(b'text\n"', b"word " * 50 + b"\n"), f"line 2: {LONG_ROW}.*quote"),
    "endless-row.csv.gz": (gigabytes(b"text\n", b'"' + b"word " * 200 + b'\n",'), f"line 2: {LONG_ROW}"),
    "wide.csv": (lambda path: write(path, ("ab," * 10**6 + "\n") * 2), WIDE),
    "wide.jsonl": (lambda path: write(path, json.dumps(dict.fromkeys(range(10**5), 0)) + "\n"), WIDE),
    "deep.json": (lambda path: write(path, "[" * 10**6), "100 levels"),
    "far.xlsx": (sheet_of((0, 0, "text"), (10**6, 90, "x")), "50,000,000 cells"),
    "shared.xlsx": (sheet_of(*((n, 0, text) for text in ["a" * 32_000] for n in range(17_000))), "536,870,912"),
    "long.xlsx": (zipped("xl/sharedStrings.xml", lambda: "<sst><si><t>" + "a" * (MAX_ROW + 1) + "</t>"), LONG_ROW),
    "repeated.ods": (ods(10**6, 90), "50,000,000 cells"),
}


@needs_memory_limit
@pytest.mark.parametrize("name", BOMBS)
def test_a_refusal_needs_under_512_mb(tmp_path, name):
    make, message = BOMBS[name]
    command = [sys.executable, "-c", CAPPED, make(tmp_path / name)]
    outcome = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=30)
    assert re.search(message, outcome.stdout), outcome.stderr


def test_the_empty_rest_of_a_sheet_does_not_count(tmp_path):
    assert texts(ods(3, 1)(tmp_path / "a.ods")) == ["Fine."] * 3
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_column(0, 0, ["text", "Fine."])
        sheet.write_blank(10**6, 1000, None, book.add_format({"bold": True}))
    assert texts(tmp_path / "a.xlsx") == ["Fine."]


def test_the_size_of_a_workbook_or_json_is_checked_before_parsing(tmp_path, monkeypatch):
    monkeypatch.setattr(workbook_size, "MAX_UNPACKED", 1000)
    monkeypatch.setattr(json_files, "MAX_WHOLE", 1000)
    with pytest.raises(InputError, match=r"a.xlsx: .* MB"):
        texts(sheet_of((0, 0, "text"))(tmp_path / "a.xlsx"))
    with pytest.raises(InputError, match="1,000 characters"):
        texts(write(tmp_path / "a.json", json.dumps(["word"] * 200)))


def test_a_long_row_of_parquet(tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"text": ["Fine.", "a" * (MAX_ROW + 1)]}), tmp_path / "a.parquet")
    with pytest.raises(InputError, match=f"row 2: {LONG_ROW}"):
        texts(tmp_path / "a.parquet")


def test_nesting_is_read_up_to_the_limit(tmp_path):
    def nested(depth):
        return '{"text": "Fine.", "more": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}"

    assert texts(write(tmp_path / "a.jsonl", nested(MAX_DEPTH))) == ["Fine."]
    with pytest.raises(InputError, match=r"line 1: .*100 levels"):
        texts(write(tmp_path / "a.jsonl", nested(MAX_DEPTH + 1)))
    assert [type(parse_nested(nested(MAX_DEPTH + more))) for more in (0, 1)] == [dict, str]


def test_a_vocabulary_of_too_many_lines(tmp_path):
    with pytest.raises(InputError, match="4,000,000 lines"):
        Tokenizer.load(write(tmp_path / "vocab.txt", "a\n" * (MAX_TOKENS + 1)))
