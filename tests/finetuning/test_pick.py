"""`pick`: which rows it chooses, and the sheet that `finetune` reads back."""

import csv
from functools import partial

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import bertsmith
from bertsmith import InputError
from bertsmith.finetuning.pick import _Candidate, _central_rows, _least_sure
from support.beir import random_texts
from support.commands import call
from support.samples import write
from support.tasks import QUICK, rows_for

POOL = list(dict.fromkeys(random_texts(300, words=(6, 9))))


@given(st.lists(st.integers(0, 30)), st.integers(1, 10))
def test_the_least_sure_distinct_rows_are_kept(keys, count):
    kept = _least_sure((_Candidate(key % 7 / 7, key, None, {}) for key in keys), count)
    assert [one.key for one in kept] == sorted(set(keys), key=lambda key: (key % 7, key), reverse=True)[:count]


def test_each_group_of_like_rows_gives_its_central_one():
    vectors = np.array([[centre + offset, 0] for centre in (0, 100, 200) for offset in (-1, 0, 1)], np.float32)
    assert _central_rows(vectors, np.repeat([0.2, 0.9, 0.5], 3), 3) == [4, 7, 1]
    assert len(set(_central_rows(np.ones((9, 2), np.float32), np.zeros(9), 3))) == 3


@pytest.mark.parametrize("task", ["classify", "multilabel"])
def test_picked_rows_are_among_the_least_sure(tuned, task):
    model = bertsmith.load(tuned(task), precision="fp32")
    predictions = model.predict(POOL)
    margins = [min(abs(2 * score - 1) for score in one["scores"].values()) for one in predictions]
    picked = model.pick(POOL, rows=5)
    assert len({row["row"] for row in picked}) == 5
    for row in picked:
        assert row["text"] == POOL[row["row"]] and margins[row["row"]] <= sorted(margins)[49] + 1e-5
        assert row["label"] == predictions[row["row"]]["label" if task == "classify" else "labels"]


def test_rows_that_need_no_label_are_left_out(tuned, caplog):
    model, trained_on = bertsmith.load(tuned("classify")), rows_for("classify", 1)[0]["text"]
    texts = [trained_on.upper(), " ", "Привет мир", POOL[0], f"{POOL[0]}!", POOL[1], POOL[2]]
    frame = pd.DataFrame({"text": texts, "label": [None] * 5 + ["beast", None]})
    assert sorted(row["row"] for row in model.pick(frame)) == [3, 6]
    assert "1 row that already had a label" in caplog.text and "1 row that the model was trained on" in caplog.text
    assert sorted(row["row"] for row in model.pick(frame, label_column="")) == [3, 5, 6]
    with pytest.raises(InputError, match="label_column=''"):
        model.pick(frame.assign(label="beast"))


@pytest.mark.parametrize("name", ["sheet.csv", "sheet.xlsx", "sheet.jsonl"])
def test_finetune_reads_the_sheet_back_and_its_labels_are_never_written_over(trained, tmp_path, name):
    first, sheet = tmp_path / "first.csv", tmp_path / name
    pd.DataFrame(rows_for("classify", 20)).set_axis(["ticket", "dept"], axis=1).to_csv(first, index=False)
    bertsmith.finetune(first, tmp_path / "model", model=trained, steps=1, **QUICK)
    command = ["pick", tmp_path / "model", write(tmp_path / "pool.txt", "\n".join(POOL)), "--rows", 12, "-o", sheet]
    picked = call(*command, "--json").lines

    read = {"csv": pd.read_csv, "xlsx": partial(pd.read_excel, engine="calamine")}
    frame = read.get(sheet.suffix[1:], partial(pd.read_json, lines=True))(sheet)
    assert list(frame) == ["row_id", "ticket", "dept", "predicted_label", "predicted_score"]
    assert frame["row_id"].tolist() == [row["row"] for row in picked] and frame["dept"].isna().all()
    frame["dept"] = ["beast", "鸟"] * 5 + [None] * 2
    if sheet.suffix == ".jsonl":
        frame.to_json(sheet, orient="records", lines=True)
    elif sheet.suffix == ".csv":
        frame.to_csv(sheet, index=False)
    else:
        frame.to_excel(sheet, index=False)
    alone, both = (bertsmith.finetune(data, dry_run=True) for data in (sheet, [first, sheet]))
    assert (alone["rows"], both["rows"], both["labels"]) == (10, 30, ["beast", "鸟"])
    assert alone["examples"][0] == {"text": picked[0]["text"], "label": "beast"}
    filled = sheet.read_bytes()
    assert "would be lost" in call(*command).err and sheet.read_bytes() == filled


def test_an_encoder_picks_rows_with_no_guess(tuned, tmp_path):
    picked = bertsmith.load(tuned("similarity")).pick(POOL, rows=7, output=tmp_path / "sheet.csv")
    assert [(row["label"], row["score"]) for row in picked] == [(None, None)] * 7
    with (tmp_path / "sheet.csv").open(encoding="utf-8-sig", newline="") as file:
        assert list(csv.reader(file))[:2] == [
            ["row_id", "text", "label"],
            [str(picked[0]["row"]), picked[0]["text"], ""],
        ]


def test_what_cannot_work_is_refused(tuned, tmp_path):
    pool = write(tmp_path / "pool.txt", "\n".join(POOL))
    for named, arguments in {
        "--rows": [tuned("classify"), pool, "--rows", 0],
        "is for tag": [tuned("tag"), pool],
        str(pool): [tuned("classify"), pool, "-o", pool],
        "absent.csv": [tmp_path / "no-model", tmp_path / "absent.csv"],
    }.items():
        assert named in call("pick", *arguments).err
    assert pool.read_text("utf-8") == "\n".join(POOL)
