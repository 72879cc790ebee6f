"""`evaluate --against`, `evaluate -o`, and the columns that a table of predictions gains."""

import json

import numpy as np
import pandas as pd
import pytest

import bertsmith
from bertsmith import InputError
from bertsmith.finetuning.mistakes import Answers
from bertsmith.labels import Example, Place
from support.beir import habits_folder, random_texts
from support.commands import call
from support.samples import write
from support.tasks import QUICK, TASKS, rows_for


def ours(folder):
    return bertsmith.load(folder, precision="fp32")


def barely_trained(trained, folder, task, rows=None):
    rows = rows or rows_for(task, 40)
    return bertsmith.finetune(rows=rows, output=folder, model=trained, task=task, steps=1, seed=1, **QUICK)


@pytest.mark.parametrize("task", TASKS)
def test_the_difference_is_that_of_two_evaluations(tuned, trained, tmp_path, task):
    model, other, rows = ours(tuned(task)), barely_trained(trained, tmp_path / "other", task), rows_for(task, 40, 2)
    report = model.evaluate(rows=rows, against=other, output=tmp_path / "changed.jsonl")
    own, theirs = model.evaluate(rows=rows), other.evaluate(rows=rows, output=tmp_path / "mistakes.csv")
    assert report["metrics"] == own["metrics"] and report["against"]["metrics"] == theirs["metrics"]
    for name, value in own["metrics"].items():
        difference = report["difference"][name]
        assert difference["value"] == pytest.approx(value - theirs["metrics"][name])
        assert difference["interval"][0] <= difference["value"] <= difference["interval"][1]
    for label, metrics in own.get("labels", {}).items():
        assert report["label_differences"][label] == metrics["f1"] - theirs["labels"][label]["f1"]
    saved = (tmp_path / "changed.jsonl").read_text("utf-8").splitlines()
    assert list(map(json.loads, saved)) == report["changed"]
    assert pd.read_csv(tmp_path / "mistakes.csv")["score"].is_monotonic_decreasing

    itself = model.evaluate(rows=rows, against=model)
    assert itself["changed"] == [] and all(one["interval"] == [0, 0] for one in itself["difference"].values())


def test_the_interval_is_paired_and_the_rows_are_those_that_changed(tuned, trained, tmp_path):
    rows = [
        {"text": text, "label": "鸟" if "owl" in text else "beast"} for text in set(random_texts(400, 3, (7, 9)))
    ]
    path = tmp_path / "test.csv"
    pd.DataFrame(rows).to_csv(path, index=False)
    model, other = ours(tuned("classify")), barely_trained(trained, tmp_path / "other", "classify")
    own, theirs = (pd.DataFrame(each.predict(path)) for each in (model, other))
    truth = pd.DataFrame(rows)["label"]
    gains = (own["label"] == truth).astype(int) - (theirs["label"] == truth)

    command = ["evaluate", tuned("classify"), path, "--precision", "fp32"]
    report = call(*command, "--against", tmp_path / "other", "--json").json
    low, high = report["difference"]["accuracy"]["interval"]
    assert (high - low) / 2 == pytest.approx(1.96 * gains.sem(), rel=0.15)
    changes = {row["row"]: {"better": 1, "worse": -1}[row["change"]] for row in report["changed"]}
    assert changes == gains[gains != 0].to_dict() and report["changed"][0]["change"] == "worse"
    assert f"{(gains < 0).sum()} worse" in call(*command, "--against", tmp_path / "other").out

    assert call(*command, "-o", tmp_path / "mistakes.xlsx").code == 0
    mistakes = pd.read_excel(tmp_path / "mistakes.xlsx", engine="calamine").set_index("row")
    assert mistakes["score"].to_dict() == pytest.approx(own["score"][own["label"] != truth].to_dict(), abs=1e-4)
    assert all(where.endswith(f"line {row + 2}") for row, where in mistakes["where"].items())
    assert str(path) in call(*command, "-o", path).err and len(pd.read_csv(path)) == len(rows)


def test_mistakes_whose_scores_round_alike_are_still_surest_first(tuned):
    examples, places = [Example(("the owl",), "鸟")] * 2, [Place(0, "first"), Place(1, "second")]
    predictions = [{"label": "beast", "score": score} for score in (0.99996, 0.99999)]
    answers = Answers.collect(ours(tuned("classify"))._loaded.task(), examples, places, predictions)
    assert [row["where"] for row in answers.mistakes()] == ["second", "first"]


def test_rows_that_either_model_trained_on_are_left_out(tuned, trained, tmp_path):
    rows = rows_for("classify", 40, seed=2)
    other = bertsmith.finetune(
        rows=rows[:15], valid=rows_for("classify", 5, 3), output=tmp_path, model=trained, steps=1, **QUICK
    )
    report = ours(tuned("classify")).evaluate(rows=rows, against=other)
    assert (report["rows"], report["seen_rows"]) == (25, 15)


def test_two_encoders_are_compared_query_by_query(tuned, trained, tmp_path):
    folder, model, other = habits_folder(tmp_path), ours(tuned("similarity")), ours(trained)
    expected = model.evaluate(folder)["metrics"]["ndcg_at_10"] - other.evaluate(folder)["metrics"]["ndcg_at_10"]
    assert model.evaluate(folder, against=other)["difference"]["ndcg_at_10"]["value"] == pytest.approx(expected)


def test_what_cannot_be_compared_is_refused(tuned, trained, corpus_file):
    with pytest.raises(InputError, match="not a model for the task classify"):
        ours(tuned("classify")).evaluate(rows=rows_for("classify", 9, 2), against=tuned("tag"))
    with pytest.raises(InputError, match="against="):
        ours(trained).evaluate(corpus_file, against=trained)


def test_a_table_gains_the_runner_up_and_rounds_its_scores(tuned, tmp_path):
    texts = write(tmp_path / "texts.csv", "id,text\n1,\n2,the owl drinks milk\n3,the hen in the barn\n")
    choices = ["--choice", "owl", "--choice", "cat", "--choice", "barn"]
    for model, options, names in (
        (tuned("classify"), [], ["beast", "鸟"]),
        (tuned("similarity"), choices, choices[1::2]),
    ):
        exact = call("predict", model, "--input", texts, *options, "-o", tmp_path / "out.csv", "--json").lines[1]
        scores = np.array(list(exact["scores"].values()) if not options else exact["scores"])
        table = pd.read_csv(tmp_path / "out.csv")
        assert list(table)[-3:] == ["predicted_reason", "predicted_runner_up", "predicted_runner_up_score"]
        second = scores.argsort()[-2]
        assert table.iloc[1, -2:].tolist() == [names[second], round(scores[second], 4)]
        assert table["predicted_score"][1] == round(exact["score"], 4) != exact["score"]
        assert table.iloc[0, -2:].isna().all()


def test_a_workbook_lists_its_entities_on_a_second_sheet(tuned, tmp_path):
    texts = write(tmp_path / "texts.csv", "text\n" + "\n".join(row["text"] for row in rows_for("tag", 3, 2)))
    predictions = call("predict", tuned("tag"), "--input", texts, "-o", tmp_path / "out.xlsx", "--json").lines
    first, second = pd.read_excel(tmp_path / "out.xlsx", engine="calamine", sheet_name=None).values()
    expected = [
        [row, one["text"], one["label"]] for row, own in enumerate(predictions, 2) for one in own["entities"]
    ]
    assert (
        len(first) == 3 < len(expected) and second[["sheet_row", "text", "label"]].to_numpy().tolist() == expected
    )
    assert call("predict", tuned("tag"), "--input", tmp_path / "out.xlsx", "--json").lines == predictions
