"""A blank or unreadable text gets a null prediction, and a reranker no vectors."""

import csv
import re

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from sklearn.metrics import f1_score

import bertsmith
from bertsmith import InputError
from support.commands import call
from support.oracle import WORDS, random_reference, save_reference
from support.samples import write
from support.tasks import TASKS, as_input, rows_for, sentence

RUSSIAN = "Этот магазин ужасен."
OWL, CAT = sentence("owl", "barn"), sentence("cat", "barn")


def reason_in(result):
    """Returns "blank", "unreadable" or "", and removes the reason from the result."""
    return "".join(re.findall("blank|unreadable", result.pop("reason")))


def with_text(row, text):
    """The row with `text` in place of each of its texts."""
    changes = {key: text for key in ("text", "pair", "question", "context") if key in row}
    return row | changes | ({"choices": [text] * len(row["choices"])} if "choices" in row else {})


@pytest.mark.parametrize("task", TASKS)
def test_every_task_keeps_its_rows_in_order_and_says_why_one_has_no_prediction(tuned, task):
    model = bertsmith.load(tuned(task), precision="fp32")
    first, last = map(as_input, rows_for(task, 2))
    one, blank, unreadable, other = model.predict([first, with_text(first, " "), with_text(last, RUSSIAN), last])
    assert [one, other] == model.predict([first, last])
    assert "reason" not in one
    assert (reason_in(blank), reason_in(unreadable)) == ("blank", "unreadable")
    assert blank == unreadable == dict.fromkeys(one)


@pytest.mark.parametrize(
    ("options", "given"),
    [
        ({}, f"{RUSSIAN} [MASK]"),
        ({"task": "likelihood"}, RUSSIAN),
        ({"task": "next"}, {"text": OWL, "pair": RUSSIAN}),
        ({"task": "similarity", "choices": ["owl", "cat"], "top_k": 1, "min_score": 0.1}, RUSSIAN),
        ({"task": "similarity", "prompt": "the owl in the barn "}, {"text": "Этот", "pair": OWL}),
    ],
)
def test_a_pretrained_model_gives_null_predictions_too(trained, options, given):
    result = bertsmith.load(trained).predict(given, **options)
    assert reason_in(result) == "unreadable"
    assert set(result.values()) == {None}


def test_masks_are_no_unknown_words(trained):
    assert len(bertsmith.load(trained).predict("[MASK] [MASK] [MASK] owl")["masks"]) == 3


def test_an_unreadable_choice_is_refused(trained):
    with pytest.raises(InputError, match="'ужасен'"):
        bertsmith.load(trained).predict(OWL, task="similarity", choices=["owl", "ужасен"])


def test_the_command_line_gives_one_label_and_one_null(tuned):
    labelled, null = call("predict", tuned("classify"), OWL, "", "--json").lines
    assert (labelled["label"], null["label"], reason_in(null)) == ("鸟", None, "blank")
    for options in ([], ["--top-k", 1]):
        assert re.fullmatch(r"\n  \(no answer\) .*blank.*\n", call("predict", tuned("classify"), "", *options).out)


@pytest.mark.parametrize("task", ["classify", "multilabel"])
@pytest.mark.parametrize("texts", [["", OWL, CAT], [OWL, CAT, RUSSIAN]])
def test_a_table_has_the_reasons_in_a_column(tuned, tmp_path, task, texts):
    pd.DataFrame({"id": [1, 2, 3], "text": texts}).to_csv(tmp_path / "new.csv", index=False)
    assert call("predict", tuned(task), "--input", tmp_path / "new.csv", "-o", tmp_path / "out.csv").code == 0
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text(encoding="utf-8-sig").splitlines()))
    reasons = [reason_in({"reason": row["predicted_reason"]}) for row in rows]
    assert reasons == [{"": "blank", RUSSIAN: "unreadable"}.get(text, "") for text in texts]
    assert [bool(row["predicted_scores"]) for row in rows] == [text in (OWL, CAT) for text in texts]


@pytest.mark.parametrize("command", ["predict", "embed"])
def test_a_file_of_mostly_unreadable_text_is_refused(tuned, tmp_path, command):
    path = write(tmp_path / "new.txt", f"{OWL}\n{RUSSIAN}\n{RUSSIAN}\n")
    outcome = call(command, tuned("classify"), "--input", path)
    assert (outcome.code, outcome.out) == (2, "")
    assert "67%" in outcome.err
    for given in (path, pd.DataFrame({"text": [OWL, RUSSIAN, RUSSIAN]})):
        with pytest.raises(InputError, match="67%"):
            getattr(bertsmith.load(tuned("classify")), command)(given)


def test_embed_gives_zeros_and_keeps_the_rows_in_place(trained):
    model = bertsmith.load(trained, precision="fp32")
    vectors = model.embed([OWL, "", RUSSIAN, CAT])
    assert vectors.any(1).tolist() == [True, True, False, True]
    np.testing.assert_allclose(vectors[[0, 3]], model.embed([OWL, CAT]), atol=1e-5)


def test_a_row_with_a_null_prediction_is_a_mistake_and_no_further_label(tuned):
    model = bertsmith.load(tuned("classify"))
    rows = rows_for("classify", 30, seed=5)
    rows += [{"text": text, "label": label} for text in ("", RUSSIAN) for label in ("鸟", "beast")]
    report = model.evaluate(rows=[row | {"text": row["text"] + " " * n} for n, row in enumerate(rows)])
    assert report["labels"].keys() == {"鸟", "beast"}
    assert sum(row.get("(no answer)", 0) for row in report["confusion"].values()) == 4
    pairs = [(t, g) for t, row in report["confusion"].items() for g, count in row.items() for _ in range(count)]
    expected = f1_score(*zip(*pairs, strict=True), labels=["鸟", "beast"], average="macro")
    assert report["metrics"]["macro_f1"] == pytest.approx(expected)


@pytest.mark.parametrize("task", ["multilabel", "regress", "choice", "similarity"])
def test_validation_and_the_report_take_a_row_with_a_null_prediction(trained, tmp_path, task):
    valid = rows_for(task, 20, seed=1)
    valid[0] = with_text(valid[0], RUSSIAN)
    model = bertsmith.finetune(rows_for(task, 8), tmp_path, model=trained, task=task, valid=valid, steps=2)
    assert np.isfinite(list(model.run["metrics"].values())).all()


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    network = random_reference(transformers.BertForSequenceClassification, num_labels=1, max_position_embeddings=16)
    return save_reference(network, tmp_path_factory.mktemp("reranker")), network


def test_a_reranker_scores_a_long_document_by_its_best_window(reranker):
    folder, network = reranker
    model, query = bertsmith.load(folder, precision="fp32"), WORDS[0]
    windows = [" ".join(WORDS[start : start + 12]) for start in (1, 7, 13)]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    with torch.no_grad():
        logits = network(**tokenizer([query] * 3, windows, return_tensors="pt")).logits
    value = model.predict({"text": query, "pair": " ".join(windows)})["value"]
    assert value == pytest.approx(logits.max().item(), abs=1e-5)
    assert value != pytest.approx(logits.mean().item(), abs=1e-4)
    blank = model.predict({"text": query, "pair": ""})
    assert (reason_in(blank), blank) == ("blank", {"value": None})


def test_a_reranker_gives_no_vectors(reranker):
    model = bertsmith.load(reranker[0])
    with pytest.raises(InputError, match="reranker"):
        model.embed(WORDS[0])
    with pytest.raises(InputError, match="reranker"):
        model.predict({"text": WORDS[0], "pair": WORDS[1]}, task="similarity")


def test_a_text_with_no_score_is_ranked_last(reranker):
    ranks = bertsmith.load(reranker[0]).rerank(WORDS[0], [RUSSIAN, WORDS[1]], raw_scores=True)
    assert [rank["index"] for rank in ranks] == [1, 0]
    assert (ranks[1]["score"], reason_in(ranks[1])) == (None, "unreadable")


@pytest.mark.parametrize("task", ["choice", "similarity"])
def test_a_repeated_choice_keeps_its_whole_score(tuned, task):
    model = bertsmith.load(tuned(task), precision="fp32")
    once = model.predict("The owl", choices=["barn", "cat"])["scores"]
    assert model.predict("The owl", choices=["barn", "barn", "cat"])["scores"] == pytest.approx(
        [once[0], 0, once[1]], abs=1e-5
    )
    assert model.predict("The owl", choices=["barn", "cat", "barn"], top_k=3)["scores"] == pytest.approx(
        {"barn": once[0], "cat": once[1]}, abs=1e-5
    )
