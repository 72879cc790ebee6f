"""Rare labels and ill-scaled scores, from the rows to the saved weights."""

import pytest
import torch
import transformers

import bertsmith
from bertsmith import InputError
from bertsmith.finetuning import few_rows
from support.tasks import ANIMALS, QUICK, rows_for


def skewed(count, seed):
    """A quarter of the rows about owls are rare, and nothing in their text says which."""
    rows = rows_for("classify", count, seed)
    owls = [row["text"] for row in rows if "owl" in row["text"]]
    return [row | {"label": "rare" if row["text"] in owls[::4] else "common"} for row in rows]


def rare_fraction(model, rows):
    answers = model.predict([{key: row[key] for key in row.keys() - {"label"}} for row in rows])
    return sum(answer["label"] == "rare" for answer in answers) / len(rows)


@pytest.mark.parametrize("path", ["few rows", "many rows", "pairs", "frozen", "continued"])
def test_the_shift_is_in_the_saved_weights(trained, tmp_path, monkeypatch, path):
    train, valid = skewed(240, seed=0), skewed(240, seed=1)
    options = {"model": trained, "epochs": 2, "freeze": path == "frozen", **QUICK}
    if path == "many rows":
        monkeypatch.setattr(few_rows, "_MAX_ROWS", 0)
    if path == "pairs":
        train, valid = ([row | {"pair": "the barn"} for row in rows] for rows in (train, valid))
    if path == "continued":
        # From a model that is surely worse, so that the run does not keep it.
        others = rows_for("classify", 60, seed=2)
        others = [row | {"label": "common" if row["label"] == "鸟" else "rare"} for row in others]
        bertsmith.finetune(rows=others, output=tmp_path / "start", **options)
        options["model"] = tmp_path / "start"
    owls = [row for row in valid if "owl" in row["text"]]

    evened = bertsmith.finetune(rows=train, valid=valid, output=tmp_path / "evened", balance=1, **options)
    assert evened.run["balance"] == 1
    assert evened.evaluate(rows=valid)["metrics"] == pytest.approx(evened.run["metrics"], abs=1e-3)
    default = bertsmith.finetune(rows=train, valid=valid, output=tmp_path / "default", **options)
    assert 0 < default.run["balance"] < 1 and rare_fraction(default, owls) < rare_fraction(evened, owls) - 0.2

    if path in ("few rows", "many rows"):
        reference = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "evened")
        tokens = transformers.AutoTokenizer.from_pretrained(tmp_path / "evened")(
            owls[0]["text"], return_tensors="pt"
        )
        scores = list(evened.predict([owls[0]["text"]])[0]["scores"].values())
        torch.testing.assert_close(
            reference(**tokens).logits.softmax(1)[0], torch.tensor(scores), atol=1e-3, rtol=0
        )


def test_a_run_with_no_held_out_row_is_shifted_as_asked(trained, tmp_path):
    rows = [{"text": "the", "label": "1"}] * 9 + [{"text": "the", "label": "2"}]
    plain, evened = (
        bertsmith.finetune(rows=rows, output=tmp_path / str(given), model=trained, balance=given, steps=1, **QUICK)
        for given in (None, 1)
    )
    before, after = (model.predict(["the"])[0]["scores"] for model in (plain, evened))
    assert after["2"] / after["1"] == pytest.approx(9 * before["2"] / before["1"], rel=0.02)
    assert (plain.run["balance"], evened.run["balance"], evened.run["metrics"]) == (0, 1, {})


def scored_rows(score):
    return [row | {"label": score(ANIMALS.index(row["text"].split()[1]))} for row in rows_for("regress", 100)]


@pytest.mark.parametrize(
    ("score", "remedy"),
    [
        (lambda number: 1e9 + 4.5 * number, " 1000000000 "),
        (lambda number: -1e9 - 4.5 * number, "-1000000022.5 "),
        (lambda number: 1e-42 * number, "5e-42"),
        (lambda number: 2e35 * number, "too large"),
    ],
)
def test_scores_that_fp32_cannot_hold_are_refused(trained, tmp_path, score, remedy):
    with pytest.raises(InputError, match=remedy):
        bertsmith.finetune(rows=scored_rows(score), output=tmp_path, model=trained, task="regress")


def test_a_score_that_dwarfs_the_rest_is_named(trained, tmp_path):
    rows = [*scored_rows(float), {"text": "the barn", "label": -9999.0}]
    with pytest.raises(InputError, match="-9999"):
        bertsmith.finetune(rows=rows, output=tmp_path, model=trained, task="regress")


@pytest.mark.parametrize(("offset", "unit"), [(1e6, 4.5), (0, 1e-25), (1.7e9, 86_400.5), (0, 1e25)])
def test_a_regressor_goes_on_in_other_units(tuned, tmp_path, offset, unit):
    rows = scored_rows(lambda number: offset + unit * number)
    options = {"task": "regress", "epochs": 4, "precision": "fp32"}
    model = bertsmith.finetune(rows=rows, output=tmp_path, model=tuned("regress"), **options)
    values = [answer["value"] for answer in model.predict([row["text"] for row in rows])]
    assert sum(abs(value - row["label"]) for value, row in zip(values, rows, strict=True)) / 100 < 0.6 * unit
