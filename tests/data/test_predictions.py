"""Writing predictions beside the input's rows."""

import csv
import datetime
import gzip
import json
import zipfile
from collections import Counter

import pyarrow
import pyarrow.parquet
import pytest
import xlsxwriter
from hypothesis import given
from hypothesis import strategies as st
from python_calamine import CalamineWorkbook

from bertsmith.data.cells import as_text
from bertsmith.data.opening import open_data_file
from bertsmith.data.predictions import PredictionFile
from bertsmith.data.table import Row
from bertsmith.options import ReadOptions
from support.commands import call
from support.reading import warned
from support.samples import write
from support.tasks import sentence

OWL, CAT = sentence("owl", "barn"), sentence("cat", "barn")
RUNNER_UP = ["predicted_runner_up", "predicted_runner_up_score"]
ADDED = ["predicted_label", "predicted_score", "predicted_scores"]


@pytest.fixture
def predict(tuned, tmp_path):
    def run(source, name, task="classify"):
        outcome = call("predict", tuned(task), "--input", source, "-o", tmp_path / name)
        assert (outcome.code, outcome.out) == (0, ""), outcome.err
        return tmp_path / name

    return run


def cells(path, separator=","):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file, delimiter=separator))


def test_a_table_comes_back_with_its_own_columns_first(predict, tmp_path):
    source = write(tmp_path / "in.csv", f"id;label;Text;remark\n007;old;{OWL};see this\n8;;;\n9;x;{CAT};\n")
    header, *rows = cells(predict(source, "out.csv"), ";")
    added = [*ADDED, "predicted_reason", *RUNNER_UP]
    assert header == ["id", "label", "Text", "remark", *added]
    assert [row[:4] for row in rows] == [["007", "old", OWL, "see this"], ["8", "", "", ""], ["9", "x", CAT, ""]]
    assert [rows[0][4], rows[2][4]] == ["鸟", "beast"]
    assert json.loads(rows[0][6])["鸟"] == float(rows[0][5])
    assert cells(predict(tmp_path / "out.csv", "again.csv"), ";")[0][4:] == [
        *added,
        *(f"{name}_2" for name in added),
    ]


def test_a_table_without_a_header_gets_none_and_loses_no_cell(predict, tmp_path):
    rows = cells(predict(write(tmp_path / "in.tsv", f"1\t{OWL}\n2\t{CAT}\n3\t{CAT}\tlate\n"), "out.tsv"), "\t")
    assert [row[:4] for row in rows] == [["1", OWL, "", "鸟"], ["2", CAT, "", "beast"], ["3", CAT, "late", "beast"]]


def test_excel_keeps_its_types_and_gets_no_formula(predict, tmp_path):
    day = datetime.date(2024, 2, 29)
    with xlsxwriter.Workbook(
        tmp_path / "in.xlsx", {"strings_to_formulas": False, "default_date_format": "d/m/yy"}
    ) as book:
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, ["text", "day", "price", "remark"])
        sheet.write_row(1, 0, [OWL, day, 2.5, "=1+1"])
    output = predict(tmp_path / "in.xlsx", "out.xlsx")
    assert CalamineWorkbook.from_path(output).get_sheet_by_index(0, load_merged_cells=False).to_python()[1][:5] == [
        OWL,
        day,
        2.5,
        "=1+1",
        "鸟",
    ]
    assert b"<f>" not in zipfile.ZipFile(output).read("xl/worksheets/sheet1.xml")


def test_csv_gets_no_formula(predict, tmp_path, caplog):
    rows = cells(predict(write(tmp_path / "in.txt", "=cmd|x\n-1.5\n@SUM(A1)\n\n"), "out.csv"))
    assert [row[0] for row in rows] == ["text", "'=cmd|x", "-1.5", "'@SUM(A1)", ""]
    assert warned(caplog, "2 cells")


@pytest.mark.parametrize("name", ["out.csv", "out.tsv", "out.xlsx"])
def test_no_header_cell_or_label_becomes_a_formula(tmp_path, name):
    risky = ["=1+1", "+A1", "-A1", "@A1", " =1", "\t=1", "\r=1", "\ufeff=1", "＝1+1", "＋A1", "－A1", "＠A1"]
    tame = ["{=1}", "<r></r></is></c><c><f>1</f></c><c><is><r></r>", "-1.5", float("inf")]
    names = [f"{text}{n}" for n, text in enumerate(risky)] + list("abcd")
    rows = [(Row(n, [], dict(zip(names, risky + tame, strict=True))), {"label": t}) for n, t in enumerate(risky)]
    PredictionFile.plan(path := tmp_path / name, None, None, (row for row, _ in rows)).write(rows)
    expected = [[*names, "predicted_label"], *([*risky, *map(str, tame), label] for label in risky)]
    if name == "out.xlsx":
        assert b"<f" not in zipfile.ZipFile(path).read("xl/worksheets/sheet1.xml")
        assert (
            CalamineWorkbook.from_path(path).get_sheet_by_index(0, load_merged_cells=False).to_python() == expected
        )
    else:
        guarded = [["'" * (cell in risky + names[:-4]) + cell for cell in row] for row in expected]
        assert cells(path, "," if name == "out.csv" else "\t") == guarded


def saved_cells(path, texts):
    rows = [(Row(n, [], {"text": "owl", "cell": text}), {"label": "x"}) for n, text in enumerate(texts)]
    PredictionFile.plan(path, None, None, (row for row, _ in rows)).write(rows)
    return [row[1] for row in cells(path, "," if path.suffix == ".csv" else "\t")[1:]]


def test_a_signed_number_is_kept_and_a_formula_is_escaped(tmp_path):
    numbers = ["-5%", "-1,200.50", "+3.5", "-1.200,50", "-$4", "-1e-3", "+12 %"]
    formulas = ["-5%+A1", "-1+1", "+44 20 7946 0000", "-1,200.50*cmd|x", "=5", "@5", "-$A$1", "+ve"]
    assert saved_cells(tmp_path / "out.csv", numbers + formulas) == numbers + [f"'{text}" for text in formulas]


@pytest.mark.parametrize("name", ["out.csv", "out.tsv"])
@given(texts=st.lists(st.text("'=+-@＝ \t5%ve,", max_size=5), min_size=1, max_size=20))
def test_every_cell_reads_back_as_it_was(tmp_path, name, texts):
    written = saved_cells(tmp_path / name, ["plain", *texts])
    assert not any(cell.lstrip()[:1] in ("=", "@", "＝") and len(cell.lstrip()) > 1 for cell in written)
    table = open_data_file(tmp_path / name, ReadOptions(header=True))
    if not any(text.startswith(" ") for text in texts):  # those may be taken for padding
        assert [row.cells[1] for row in table.rows(Counter())] == ["plain", *texts]


def test_labels_with_a_sign_are_the_same_labels_in_a_saved_table(tmp_path):
    saved_cells(tmp_path / "out.csv", ["+ve", "-ve", "'tis", "+ve"])
    table = open_data_file(tmp_path / "out.csv", ReadOptions(header=True))
    assert [row.cells[1] for row in table.rows(Counter())] == ["+ve", "-ve", "'tis", "+ve"]


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "xlsx", "parquet"])
def test_a_row_may_have_no_labels_at_all(tmp_path, suffix):
    answers = [{"labels": None, "score": None, "reason": "Blank."}, {"labels": ["a"], "score": 0.5, "reason": None}]
    rows = [(Row(1, [], {"text": "owl"}), answer) for answer in answers]
    PredictionFile.plan(path := tmp_path / f"out.{suffix}", None, None, (row for row, _ in rows)).write(rows)
    found = [list(map(as_text, row.cells[2:])) for row in open_data_file(path, ReadOptions()).rows(Counter())]
    assert found == [["", "Blank."], ["0.5", ""]]


def test_parquet_keeps_its_schema(predict, tmp_path):
    table = pyarrow.table({"n": pyarrow.array([1, None], "int8"), "text": [OWL, CAT], "seen": [[1], []]})
    pyarrow.parquet.write_table(table, tmp_path / "in.parquet")
    written = pyarrow.parquet.read_table(predict(tmp_path / "in.parquet", "out.parquet"))
    assert written.select(table.column_names).to_pylist() == table.to_pylist() and written["n"].type == "int8"
    assert written["predicted_label"].to_pylist() == ["鸟", "beast"]


def test_json_keeps_its_fields_and_nests_the_predictions(predict, tmp_path):
    objects = [{"text": OWL, "meta": {"a": 1}}] * 300 + [{"text": CAT, "late": "\u2028"}]
    source = write(tmp_path / "in.json", json.dumps(objects))
    array = json.loads(predict(source, "out.json", "tag").read_text(encoding="utf-8"))
    lines = gzip.decompress(predict(source, "out.jsonl.gz", "tag").read_bytes()).decode().splitlines()
    assert array == list(map(json.loads, lines))
    assert [row.pop("predicted_entities")[0]["text"] for row in array] == ["owl"] * 300 + ["cat"]
    assert array == objects and cells(predict(source, "out.csv"))[0] == ["text", "meta", "late", *ADDED, *RUNNER_UP]


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ("text\nfine\n", "in.csv", "in.csv"),
        ("text\nfine\n", "out.pdf", "out.pdf"),
        ("text\nfine\n", "missing/out.csv", "missing"),
        ("id,text\n1,fine\n2\n", "out.csv", "line 3"),
        ("text\n" + "owl " * 10_000, "out.xlsx", "32,767"),
    ],
    ids=lambda value: value[:16],
)
def test_a_refusal_writes_nothing(tuned, tmp_path, content, name, message):
    source = write(tmp_path / "in.csv", content)
    outcome = call("predict", tuned("classify"), "--input", source, "-o", tmp_path / name)
    assert outcome.code == 2 and message in outcome.err
    assert list(tmp_path.iterdir()) == [source] and source.read_text("utf-8") == content
