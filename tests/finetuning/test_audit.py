import csv

import pytest
from python_calamine import CalamineWorkbook

import bertsmith
from bertsmith import InputError
from support.commands import call
from support.samples import PLACES, write
from support.tasks import ANIMALS, BIRDS, rows_for, sentence


def distinct(task):
    return list({row["text"]: row for row in rows_for(task, 400)}.values())


def table_with_mistakes(path):
    """Data row 0 has no label, row 4 has a wrong one, and the last two are one text."""
    rows = [(sentence(animal, place), animal) for place in PLACES for animal in ANIMALS]
    rows[3] = (rows[3][0], "cat")
    rows = [("The cow.", ""), *rows, ("=The hen lays eggs", "hen"), ("=the hen  lays eggs", "dog")]
    return write(path, "text,label\n" + "".join(f"{text},{label}\n" for text, label in rows))


def test_wrong_labels_come_first_with_their_rows_and_the_right_label(trained, tmp_path):
    table = table_with_mistakes(tmp_path / "rows.csv")
    suspects = call("audit", table, "--model", trained, "--json").lines
    assert {(s["row"], s["label"], s["suggested"]) for s in suspects[:2]} == {(4, "cat", "bee"), (50, "dog", "hen")}
    by_row = {suspect["row"]: suspect for suspect in suspects}
    assert by_row[4]["where"] == f"{table}, line 6" and by_row[4]["text"] == sentence("bee", PLACES[0])
    assert by_row[49]["reason"].endswith("line 52: dog") and by_row[50]["reason"].endswith("line 51: hen")
    assert [s["score"] for s in suspects] == sorted((s["score"] for s in suspects), reverse=True)
    assert "line 6: The bee makes honey" in call("audit", table, "--model", trained).out


def test_rows_count_on_through_several_files(trained, tmp_path):
    first = write(tmp_path / "a.csv", "text,label\nThe cat drinks milk.,cat\nThe owl hunts mice.,owl\nThe dog.,\n")
    suspects = bertsmith.audit([first, table_with_mistakes(tmp_path / "b.csv")], model=trained)
    assert {suspect["row"] for suspect in suspects[:2]} == {7, 53}


def test_the_table_opens_in_excel_and_never_replaces_the_data(trained, tmp_path):
    table = table_with_mistakes(tmp_path / "rows.csv")
    suspects = bertsmith.audit(table, tmp_path / "suspects.xlsx", model=trained)
    header, *rows = (
        CalamineWorkbook.from_path(tmp_path / "suspects.xlsx")
        .get_sheet_by_index(0, load_merged_cells=False)
        .to_python()
    )
    assert header == ["row", "where", "text", "label", "suggested", "score", "reason"]
    assert [row[2] for row in rows] == [suspect["text"] for suspect in suspects]
    with pytest.raises(InputError, match=r"rows\.csv"):
        bertsmith.audit(table, table, model=trained)


def test_a_missing_label_is_found(trained, tmp_path):
    rows = distinct("multilabel")
    wrong = next(n for n, row in enumerate(rows) if row["labels"] == ["bird", "barn"])
    rows[wrong] = rows[wrong] | {"labels": ["barn"]}
    worst = bertsmith.audit(rows=rows, output=tmp_path / "out.csv", model=trained, task="multilabel")[0]
    assert (worst["row"], worst["label"], worst["suggested"]) == (wrong, ["barn"], ["barn", "bird"])
    with (tmp_path / "out.csv").open(encoding="utf-8-sig") as file:
        assert next(csv.DictReader(file))["suggested"] == "barn, bird"


def test_a_missing_entity_is_found(trained):
    rows = distinct("tag")
    rows[7] = rows[7] | {"label": rows[7]["label"][1:]}
    worst = bertsmith.audit(rows=rows, model=trained)[0]
    assert worst["row"] == 7 and [entity["label"] for entity in worst["label"]] == ["WHERE"]
    assert worst["suggested"][0] == {"text": rows[7]["text"][4:7], "label": "WHO", "start": 4, "end": 7}


def test_clean_labels_give_a_table_with_no_rows(trained, tmp_path):
    rows = [{"text": sentence(a, place), "label": a in BIRDS} for a in ("owl", "cow") for place in PLACES]
    assert bertsmith.audit(rows=rows, output=tmp_path / "out.csv", model=trained) == []
    assert (tmp_path / "out.csv").read_text("utf-8-sig").strip() == "row,where,text,label,suggested,score,reason"


def test_what_would_mislead_is_refused_or_said(trained, tuned, monkeypatch):
    with pytest.raises(InputError, match="regress"):
        bertsmith.audit(rows=rows_for("regress", 40), model=trained)
    with pytest.raises(InputError, match=r"empty.*text.column"):
        bertsmith.audit(rows=[row | {"text": " "} for row in distinct("classify")], model=trained)
    with pytest.raises(InputError, match=r"trained on 40\b"):
        bertsmith.audit(rows=rows_for("classify", 40), model=tuned("classify"))
    assert bertsmith.audit(rows=rows_for("classify", 40, seed=2), model=tuned("classify")) == []
    monkeypatch.setattr("bertsmith.finetuning.audit._MAX_VALUES", 660)
    with pytest.raises(InputError, match="10 rows"):
        bertsmith.audit(rows=distinct("classify"), model=trained)
