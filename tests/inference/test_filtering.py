import csv
import re

import numpy as np
import pytest
from scipy.special import softmax

import bertsmith
from bertsmith import InputError
from bertsmith.inference.predict import filter_prediction
from support.commands import call
from support.samples import write
from support.server import served
from support.tasks import as_input, rows_for, sentence

TEXT = sentence("owl", "barn")
NAMES = ["cat drinks milk", "owl_hunts_mice", "bee makes honey"]


def load(folder):
    return bertsmith.load(folder, precision="fp32")


def test_a_label_under_the_min_score_is_null_everywhere(tuned):
    model = load(tuned("classify"))
    usual = model.predict(TEXT)
    assert model.predict(TEXT, min_score=usual["score"]) == usual
    assert model.predict(TEXT, min_score=1) == usual | {"label": None}
    assert call("predict", tuned("classify"), TEXT, "--min-score", 1, "--json").json["label"] is None
    assert "(none of these)" in call("predict", tuned("classify"), TEXT, "--min-score", 1).out
    with served(tuned("classify")) as client:
        (answer,) = client.post("/predict", json={"inputs": TEXT, "min_score": 1, "top_k": 1}).json()
        assert answer["label"] is None and list(answer["scores"]) == [usual["label"]]
        assert client.post("/predict", json={"inputs": TEXT, "min_score": 80}).is_client_error


def test_coverage_is_what_min_score_gives(trained, tmp_path):
    rows = rows_for("classify", 120)
    rows = [row | {"label": "other"} if number % 4 == 0 else row for number, row in enumerate(rows)]
    train, rows = rows[:60], rows[60:]
    model = bertsmith.finetune(rows=train, output=tmp_path, model=trained, valid=rows, steps=2, precision="fp32")
    table = model.evaluate(rows=rows)["coverage"]
    assert len(table) > 1
    for line in table:
        answers = model.predict([row["text"] for row in rows], min_score=line["min_score"])
        right = [a["label"] == row["label"] for a, row in zip(answers, rows, strict=True) if a["label"]]
        assert (line["coverage"], line["accuracy"]) == pytest.approx((len(right) / len(rows), np.mean(right)))


@pytest.mark.parametrize(
    ("task", "key", "nothing"),
    [("multilabel", "labels", []), ("tag", "entities", []), ("qa", "answer", None), ("choice", "choice", None)],
)
def test_other_tasks_drop_predictions_under_the_min_score(tuned, task, key, nothing):
    model, inputs = load(tuned(task)), list(map(as_input, rows_for(task, 6)))
    assert any(answer[key] != nothing for answer in model.predict(inputs, min_score=0))
    assert all(answer[key] == nothing for answer in model.predict(inputs, min_score=1))


def test_top_k_keeps_the_best_and_every_given_label():
    scores = {"a": 0.2, "b": 0.6, "c": 0.4}
    assert list(filter_prediction({"label": "b", "scores": scores}, ["x"], None, 2)["scores"]) == ["b", "c"]
    assert filter_prediction({"labels": ["a"], "scores": scores}, ["x"], None, 2)["scores"] == {"b": 0.6, "a": 0.2}
    assert filter_prediction({"choice": 1, "scores": [0.3, 0.7]}, ["x", "p", "q"], None, 1)["scores"] == {"q": 0.7}


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        ("classify", {"min_score": 80}, "min_score=.*80"),
        ("classify", {"top_k": 0}, "top_k=.*0"),
        ("regress", {"min_score": 0.5}, "min_score=.*classify"),
        ("tag", {"top_k": 2}, "top_k=.*classify"),
    ],
)
def test_a_filter_that_cannot_apply_is_refused(tuned, task, options, message):
    with pytest.raises(InputError, match=message):
        load(tuned(task)).predict(TEXT, **options)


def test_a_sentence_encoder_chooses_the_nearest_name(tuned, tmp_path):
    model = load(tuned("similarity"))
    cosines = model.embed([name.replace("_", " ") for name in NAMES]) @ model.embed(TEXT)
    answer = model.predict(TEXT, choices=NAMES)
    assert (answer["choice"], answer["label"]) == (1, "owl_hunts_mice")
    assert answer["scores"] == pytest.approx(softmax(20 * cosines), abs=1e-4)
    own_choices = [{"text": TEXT, "choices": names} for names in (NAMES, NAMES[1:], NAMES)]
    assert [answer["choice"] for answer in model.predict(own_choices)] == [1, 0, 1]

    table = write(tmp_path / "in.csv", f"id,text\n1,{TEXT}\n2,{sentence('bee', 'field')}\n")
    choices = [part for name in NAMES for part in ("--choice", name)]
    assert call("predict", tuned("similarity"), "--input", table, "-o", tmp_path / "out.csv", *choices).code == 0
    with (tmp_path / "out.csv").open(encoding="utf-8-sig") as file:
        assert [row["predicted_label"] for row in csv.DictReader(file)] == NAMES[1:]


def test_a_blank_text_is_counted_and_never_passes_the_min_score(tuned, caplog):
    answers = load(tuned("classify")).predict([TEXT, " "], min_score=0.01)
    assert [answer["label"] is None for answer in answers] == [False, True]
    assert re.search(r"\b1 input.*blank", caplog.text)
