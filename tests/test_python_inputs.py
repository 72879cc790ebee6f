"""Labels come back in the type that they were given in, and a `Path` is read where a string is not."""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import bertsmith
from bertsmith import InputError
from support.commands import call
from support.tasks import rows_for, sentence

TEXTS = [row["text"] for row in rows_for("classify", 24)]
IS_OWL = np.array(["owl" in text for text in TEXTS])


def tuned_on(column, trained, folder, **options):
    frame = pd.DataFrame({"text": TEXTS, "label": column})
    return bertsmith.finetune(frame, folder, model=trained, steps=1, **{"task": "classify"} | options)


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (IS_OWL * 11 - 1, [-1, 10]),
        (IS_OWL, [False, True]),
        ([None, *(IS_OWL[1:] * 1.0)], [0, 1]),
        (IS_OWL + 0.5, [0.5, 1.5]),
        (list(map(str, IS_OWL * 1)), ["0", "1"]),
    ],
)
def test_labels_keep_their_type_also_when_loaded_again(trained, tmp_path, labels, expected):
    model = tuned_on(labels, trained, tmp_path)
    for same in (model, bertsmith.load(tmp_path), pickle.loads(pickle.dumps(model))):
        result, blank = same.predict([TEXTS[0], ""])
        assert repr(list(result["scores"])) == repr(expected)
        assert repr(result["label"]) == repr(max(result["scores"], key=result["scores"].get))
        assert blank["label"] is None
    assert model.predict(TEXTS[0], min_score=1, top_k=1)["label"] is None
    names = list(json.loads((tmp_path / "config.json").read_text())["id2label"].values())
    assert names == list(map(str, expected))
    assert call("predict", tmp_path, TEXTS[0], "--json").json["label"] in names


def test_lists_of_integers_come_back_as_such(trained, tmp_path):
    model = tuned_on([[3, 7] if owl else [3] for owl in IS_OWL], trained, tmp_path, task="multilabel")
    result = model.predict(TEXTS[0])
    assert list(result["scores"]) == [3, 7]
    assert 3 in result["labels"]


def test_numbers_that_were_given_names_come_back_as_names(trained, tmp_path):
    model = tuned_on(IS_OWL * 1, trained, tmp_path, labels=["10", "20"])
    assert list(model.predict(TEXTS[0])["scores"]) == ["10", "20"]


def test_a_path_is_read_and_a_string_is_not(tuned, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    texts = [sentence("owl", "barn"), sentence("cat", "barn")]
    pd.DataFrame({"id": [1, 2], "text": texts}).to_csv("new.csv", index=False)
    model = bertsmith.load(tuned("classify"))
    assert model.predict(Path("new.csv")) == model.predict(texts)
    np.testing.assert_array_equal(model.embed(Path("new.csv")), model.embed(texts))
    for method in (model.predict, model.embed):
        with pytest.raises(InputError, match=r"give Path\('new.csv'\)"):
            method("new.csv")
        with pytest.raises(InputError, match=r"absent\.csv"):
            method(Path("absent.csv"))
    assert "--input new.csv" in call("predict", tuned("classify"), "new.csv").err
    (as_text,) = model.predict(["new.csv"])
    Path("new.csv").unlink()
    assert model.predict("new.csv") == as_text
