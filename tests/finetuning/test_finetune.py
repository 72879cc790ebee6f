import json
import re
import shutil
from itertools import chain, repeat
from random import Random

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from scipy import stats
from sklearn import metrics
from sklearn.preprocessing import MultiLabelBinarizer

import bertsmith
from bertsmith import InputError
from bertsmith.tasks.classify import Classify
from support.outside import hub
from support.samples import PLACES, SPECK, write
from support.tasks import ANIMALS, QUICK, TASKS, as_input, rows_for, sentence
from support.training import interrupted_after

HEADLINES = dict(
    zip(TASKS, ("accuracy", "micro_f1", "pearson", "f1", "exact_match", "accuracy", "pearson"), strict=True)
)


def load(folder):
    return bertsmith.load(folder, precision="fp32")


def weights(folder):
    return load_file(folder / "model.safetensors")


def labelled(*labels):
    return [
        {"text": sentence(animal, place), "label": label}
        for label, animal in zip(labels, ANIMALS, strict=False)
        for place in PLACES
    ]


@pytest.mark.parametrize("task", TASKS)
def test_each_task_is_learned_and_its_figures_are_the_saved_models(tuned, task):
    model = load(tuned(task))
    report = model.evaluate(rows=rows_for(task, 80, seed=3))
    assert (report["task"], report["rows"]) == (task, 80)
    assert report["metrics"][HEADLINES[task]] > 0.8 > report["baseline"]["metrics"][HEADLINES[task]]
    assert model.evaluate(rows=rows_for(task, 60, seed=1))["metrics"] == pytest.approx(
        model.run["metrics"], rel=1e-3
    )


@pytest.mark.parametrize("task", TASKS)
def test_empty_and_long_inputs_each_get_their_answer(tuned, task, caplog):
    usual = as_input(rows_for(task, 1)[0])
    empty = {key: "" if key != "choices" else ["", ""] for key in usual}
    long = {key: value * 30 if key != "choices" else [end * 30 for end in value] for key, value in usual.items()}
    model = load(tuned(task))
    results = model.predict([empty, usual, long])
    keys = model.predict(usual).keys()
    assert [result.keys() for result in results] == [keys | {"reason"}, keys, keys]
    assert "NaN" not in json.dumps(results) and re.search(r"1 input.*longer", caplog.text)


@pytest.mark.parametrize("task", ["classify", "tag", "regress", "similarity"])
def test_a_frozen_encoder_stays_as_it_was(trained, tmp_path, task):
    rows = rows_for(task, 200)
    run = bertsmith.finetune(
        rows=rows, output=tmp_path, model=trained, task=task, freeze=True, epochs=6, **QUICK | {"lr": 0.01}
    ).run
    before, after = weights(trained), weights(tmp_path)
    assert all(torch.equal(after[name], before[name]) for name in after if name.startswith("bert."))
    assert after["frozen_head.layers"].abs().max() > 0 and "classifier.weight" not in after
    assert (
        min(run["metrics"][HEADLINES[task]], load(tmp_path).evaluate(rows=rows)["metrics"][HEADLINES[task]]) > 0.7
    )


def test_bare_pairs_teach_retrieval(trained, tmp_path):
    rows = [
        {"text": sentence(animal, place), "pair": PLACES[n]} for n, animal in enumerate(ANIMALS) for place in PLACES
    ]
    valid = [row | {"text": row["text"].removeprefix("The ")} for row in rows]
    run = bertsmith.finetune(rows=rows, output=tmp_path, model=trained, valid=valid, epochs=12, **QUICK).run
    assert (run["task"], run["candidates"]) == ("similarity", 6)
    assert (
        run["metrics"]["recall_at_1"] > 0.9 > 0.5 > run["metrics_before"]["recall_at_1"]
        and run["baseline"]["name"] == "BM25"
    )


def test_a_clue_at_the_end_of_a_long_text_is_learned(trained, tmp_path, caplog):
    random = Random(0)
    rows = [
        {"text": " ".join(random.choices(PLACES, k=30)) + f" {animal}", "label": animal}
        for animal in ["cat", "owl"] * 120  # with fewer, the model may memorise the random words
    ]
    run = bertsmith.finetune(
        rows=rows, output=tmp_path, model=trained, max_length=12, epochs=10, **QUICK | {"lr": 0.001}
    ).run
    assert run["metrics"]["accuracy"] == 1 and re.search(r"192 training rows.*12 tokens", caplog.text)


def test_metrics_equal_their_libraries(tuned):
    random = Random(0)

    def scored(task, key, answer):
        rows = rows_for(task, 60, seed=4)
        rows = [row | {key: random.choice(rows)[key]} if random.random() < 0.4 else row for row in rows]
        model = load(tuned(task))
        guesses = [result[answer] for result in model.predict([row["text"] for row in rows])]
        return model.evaluate(rows=rows), [row[key] for row in rows], guesses

    report, truths, guesses = scored("classify", "label", "label")
    assert [list(row.values()) for row in report["confusion"].values()] == metrics.confusion_matrix(
        truths, guesses
    ).tolist()
    by_label = np.array([list(figures.values()) for figures in report["labels"].values()])
    np.testing.assert_allclose(by_label.T, metrics.precision_recall_fscore_support(truths, guesses))
    assert report["metrics"]["macro_f1"] == pytest.approx(by_label[:, 2].mean())
    report, truths, guesses = scored("multilabel", "labels", "labels")
    marks = [MultiLabelBinarizer(classes=["barn", "bird"]).fit_transform(rows) for rows in (truths, guesses)]
    assert report["metrics"] == pytest.approx(
        {f"{m}_f1": metrics.f1_score(*marks, average=m) for m in ("micro", "macro")}
    )
    report, truths, guesses = scored("regress", "label", "value")
    assert report["metrics"]["rmse"] == pytest.approx(metrics.root_mean_squared_error(truths, guesses))
    assert report["metrics"]["spearman"] == pytest.approx(stats.spearmanr(truths, guesses).statistic)


def test_the_best_epoch_is_the_one_saved(trained, tmp_path, monkeypatch):
    scores, biases, evaluate = chain([0.2, 0.9, 0.5], repeat(0.9)), [], Classify.compute_metrics

    def scripted(self, *arguments):
        biases.append(self.head.network.bert.blocks[1].query.bias.detach().clone())
        return evaluate(self, *arguments) | {"metrics": {"macro_f1": next(scores)}}

    monkeypatch.setattr(Classify, "compute_metrics", scripted)
    rows = rows_for("classify", 80)
    run = bertsmith.finetune(rows=rows[:40], output=tmp_path, model=trained, valid=rows[40:], epochs=3, **QUICK).run
    assert (run["best_epoch"], run["epochs"]) == (2, 3)
    delivered = weights(tmp_path)["bert.encoder.layer.1.attention.self.query.bias"]
    assert torch.equal(delivered, biases[1]) and not torch.equal(biases[1], biases[2])


@pytest.mark.parametrize(
    ("task", "precision"), [("regress", "fp32"), ("multilabel", "int8"), ("qa", "int16"), ("similarity", "auto")]
)
def test_an_interrupted_run_resumes_bit_for_bit(trained, tmp_path, caplog, task, precision):
    options = {"rows": rows_for(task, 60), "model": trained, "task": task, "epochs": 3, **QUICK}
    options["precision"] = precision
    whole = bertsmith.finetune(output=tmp_path / "whole", **options).run
    with interrupted_after(whole["steps"] // 3 + 1):  # in the second epoch
        bertsmith.finetune(output=tmp_path / "parts", **options)
    assert load(tmp_path / "parts").predict(as_input(options["rows"][0])) and "interrupted" in caplog.text
    resumed = bertsmith.finetune(output=tmp_path / "parts", **options).run
    assert "Resuming after" in caplog.text and resumed["metrics"] == whole["metrics"]
    torch.testing.assert_close(weights(tmp_path / "parts"), weights(tmp_path / "whole"), atol=0, rtol=0)


def test_a_finished_run_is_not_repeated_and_a_corrected_label_is_named(trained, tmp_path, caplog):
    rows, options = labelled("a", "b"), {"output": tmp_path, "model": trained, "steps": 1}
    assert (
        bertsmith.finetune(rows=rows, **options).run
        == bertsmith.finetune(rows=rows, task="classify", **options).run
    )
    assert "already holds this run" in caplog.text
    with pytest.raises(InputError, match=r"data.*overwrite=True"):
        bertsmith.finetune(rows=[rows[0] | {"label": "b"}, *rows[1:]], **options)


def test_a_heads_rows_follow_their_labels(trained, tmp_path, caplog):
    def head(name, start, *labels, lr=1e-12):
        rows = labelled(*labels)
        valid = [{"text": "the", "label": label} for label in labels]  # on which no probe can do better
        bertsmith.finetune(rows=rows, output=tmp_path / name, model=start, valid=valid, steps=2, lr=lr)
        return torch.nn.functional.normalize(weights(tmp_path / name)["classifier.weight"])  # calibration scales it

    first = head("ac", trained, "a", "c", lr=0.01)
    torch.testing.assert_close(head("abc", tmp_path / "ac", "A", "b", "C")[[0, 2]], first)
    assert "; new: b" in caplog.text
    assert not torch.allclose(head("yx", tmp_path / "ac", "y", "x"), first)
    assert "no head for these labels, so the head is new" in caplog.text


def test_only_a_new_head_for_answers_learns_faster_than_the_encoder(trained, tmp_path):
    def head_factor(name, start, task, layer, lr=None):
        """Adam's first step moves each weight by its learning rate."""
        options = QUICK | {"rows": rows_for(task, 40), "model": start, "steps": 1}
        bertsmith.finetune(output=tmp_path / f"{name}-unmoved", **options | {"lr": 1e-12})
        bertsmith.finetune(output=tmp_path / name, **options | {"lr": lr})
        before, after = weights(tmp_path / f"{name}-unmoved"), weights(tmp_path / name)
        head, encoder = (f"{layer}.weight", "bert.encoder.layer.1.output.dense.weight")
        return ((after[head] - before[head]).abs().max() / (after[encoder] - before[encoder]).abs().max()).item()

    # The encoder's rate is 2.1e-3, and the head's is as near as it can be to 0.01.
    assert head_factor("new", trained, "qa", "qa_outputs") == pytest.approx(5, rel=0.02)
    assert "A new head for answers" in (tmp_path / "new/report.html").read_text(encoding="utf-8")
    assert head_factor("old", tmp_path / "new", "qa", "qa_outputs") == pytest.approx(1, rel=0.02)
    assert head_factor("given", trained, "qa", "qa_outputs", lr=0.001) == pytest.approx(1, rel=0.02)
    assert head_factor("tags", trained, "tag", "classifier") == pytest.approx(1, rel=0.02)


@pytest.mark.parametrize(
    "tokens, from_a_model, factor",
    [(10**7, False, 4), (125 * 10**6, False, 2), (10**10, False, 1), (10**7, True, 1)],
)
def test_a_briefly_pretrained_model_learns_answers_and_names_faster(
    trained, tmp_path, tokens, from_a_model, factor
):
    start = shutil.copytree(trained, tmp_path / "start")
    record = json.loads((start / "bertsmith.json").read_text(encoding="utf-8"))
    record["run"]["tokens"] = tokens
    record["hashes"]["model"] = "0" * 64 if from_a_model else None
    write(start / "bertsmith.json", json.dumps(record))

    def schedule(task):
        bertsmith.finetune(rows=rows_for(task, 40), output=tmp_path / task, model=start, steps=1)
        stored = json.loads((tmp_path / task / "bertsmith.json").read_text(encoding="utf-8"))
        return stored["settings"]["tuning"]["schedule"]

    # Two layers of 64 are 72 times smaller than `base`, and 72 ** 0.6 is 13.
    assert schedule("qa")["lr"] == pytest.approx(factor * 13 * 4e-5, rel=0.05)
    tagging = schedule("tag")
    assert tagging["lr"] == pytest.approx(13 * 4e-5, rel=0.05)
    assert tagging["token_share"] == pytest.approx(factor / 13, rel=0.01)


def test_what_is_odd_in_the_validation_data_is_said(trained, tmp_path, caplog):
    valid = write(tmp_path / "valid.csv", f"text,label\n{sentence('cat', 'barn').upper()}!,1\nmilk,2.0\nhoney,7\n")
    run = bertsmith.finetune(
        rows=labelled(1, 2, 2), output=tmp_path / "out", model=trained, valid=valid, steps=1, lr=1e-9
    ).run
    assert re.search(r"valid.csv.*1 label.*: 7", caplog.text)
    assert (run["rows"], run["seen_rows"]) == (2, 1)
    assert {label: sum(row.values()) for label, row in run["confusion"].items()} == dict.fromkeys("27", 1)
    same_text = [{"text": "milk", "label": label} for label in (1, 2)]
    assert "constant" in load(tmp_path / "out").evaluate(rows=same_text)["warnings"][0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rows": labelled("a")}, "label 'a'"),
        ({"valid": labelled("x", "y")}, r"x, y.*a, b"),
        ({"task": "ner"}, r"task=.*ner"),
        ({"max_length": 9999}, r"max_length=.*9999"),
        ({"model": None}, "model"),
        ({"rows": "a.csv"}, "rows="),
    ],
)
def test_a_mistake_leaves_no_folder(trained, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        bertsmith.finetune(**{"rows": labelled("a", "b"), "output": tmp_path / "out", "model": trained} | options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("task", "given", "message"),
    [
        ("classify", {"text": "a", "pair": "b"}, "single"),
        ("classify", {"text": "a", "choices": ["b", "c"]}, "task choice"),
        ("qa", "a", '"pair"'),
        ("choice", "a", "choices"),
        ("similarity", "a", "embed"),
    ],
)
def test_an_input_of_the_wrong_shape_is_refused(tuned, task, given, message):
    with pytest.raises(InputError, match=message):
        load(tuned(task)).predict(given)


def test_another_kind_of_run_leaves_nothing_of_the_old_one(tuned, corpus_file, tmp_path):
    folder = shutil.copytree(tuned("similarity"), tmp_path / "model")
    with pytest.raises(InputError, match=r"finetune.*overwrite"):
        bertsmith.pretrain(corpus_file, folder, steps=1, **SPECK)
    model = bertsmith.pretrain(corpus_file, folder, model=folder, steps=2, max_length=32, overwrite=True)
    assert model.info()["task"] == "fill" and not (folder / "modules.json").exists()


@pytest.mark.parametrize("seed", range(5))
def test_64_easy_rows_are_enough_for_the_defaults(tmp_path, seed):
    things = ("soup", "film", "room", "book", "trip", "song", "game", "shop")
    moods = {"good": ("great", "lovely", "superb", "wonderful"), "bad": ("awful", "boring", "dreadful", "horrible")}
    rows = [
        {"text": f"The {thing} was {word}.", "label": label}
        for label, words in moods.items()
        for word in words
        for thing in things
    ]
    run = bertsmith.finetune(
        rows=rows, output=tmp_path, model=hub("google/bert_uncased_L-2_H-128_A-2"), seed=seed
    ).run
    assert run["metrics"]["accuracy"] > 0.9 > run["baseline"]["metrics"]["accuracy"]


@pytest.mark.parametrize(("task", "freeze"), [*((task, False) for task in TASKS), ("qa", True), ("choice", True)])
def test_bf16_starts_at_the_loss_of_fp32(trained, tmp_path, task, freeze):
    def loss(precision):
        options = {"model": trained, "task": task, "freeze": freeze, "steps": 1, "precision": precision}
        bertsmith.finetune(rows=rows_for(task, 20), output=tmp_path / precision, **options)
        return json.loads((tmp_path / precision / "metrics.jsonl").read_text("utf-8").splitlines()[0])["train_loss"]

    assert loss("bf16") == pytest.approx(loss("fp32"), rel=0.05)
