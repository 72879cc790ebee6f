import json
import signal
from random import Random
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from sklearn.linear_model import LogisticRegression, Ridge

import bertsmith
from bertsmith.checkpoint.folder import read_model
from bertsmith.checkpoint.head import HeadSettings
from bertsmith.files.model_files import ModelFiles
from bertsmith.finetuning import calibration, few_rows
from bertsmith.finetuning.few_rows import pair_loss
from bertsmith.finetuning.probe import encode_rows, fit_linear, name_in_words, run_network
from bertsmith.labels import Example
from bertsmith.runtime.hardware import CPU
from bertsmith.tasks.task import task_class
from bertsmith.training import run_folder
from bertsmith.training.loop import Trainer
from bertsmith.training.split import fold_rows
from bertsmith.training.start import new_task
from support.commands import call
from support.outside import needs_signals
from support.samples import PLACES, write
from support.tasks import ANIMALS, QUICK, rows_for, sentence
from support.training import interrupted_after

ROWS = [{"text": sentence(animal, place), "label": animal} for animal in ANIMALS for place in PLACES[:5]]
NEW_ROWS = [{"text": sentence(animal, place), "label": animal} for animal in ANIMALS for place in PLACES[5:]]


@pytest.fixture(scope="module")
def few(trained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("few")
    bertsmith.finetune(rows=ROWS, output=folder, model=trained, precision="fp32")
    return folder


def test_every_row_trains_and_every_row_is_scored(few):
    model = bertsmith.load(few, precision="fp32")
    run, settings = model.run, json.loads((few / "bertsmith.json").read_text("utf-8"))["settings"]
    assert (settings["training_rows"], run["rows"], run["folds"]) == (30, 30, 3)
    assert run["intervals"].keys() == run["probe"].keys() == run["metrics"].keys()
    assert all(low <= run["metrics"][name] <= high for name, (low, high) in run["intervals"].items())
    assert "cross-validation" in run["verdict"]
    assert model.evaluate(rows=NEW_ROWS)["metrics"]["accuracy"] == 1


def test_a_default_run_is_not_told_to_raise_its_budget(trained, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(few_rows, "_MINILM_SIZE_RATIO", 100)  # so that this small model gets as few steps as MiniLM
    options = {"rows": ROWS[::3], "model": trained, "precision": "fp32"}
    assert bertsmith.finetune(output=tmp_path / "default", **options).run["steps"] < 20
    assert "outlasted" not in caplog.text
    bertsmith.finetune(output=tmp_path / "given", steps=5, **options)
    assert "outlasted" in caplog.text


def test_random_labels_get_the_score_and_the_confidence_of_chance(trained, tmp_path):
    random = Random(0)
    rows = [{"text": " ".join(random.sample(PLACES, 6)), "label": n % 2} for n in range(200)]
    model = bertsmith.finetune(rows=rows, output=tmp_path, model=trained, precision="fp32")
    assert model.run["metrics"]["accuracy"] < 0.62  # 3.4 standard errors over chance
    new_texts = [" ".join(random.sample(PLACES, 6)) for _ in range(40)]
    assert np.mean([answer["score"] for answer in model.predict(new_texts)]) < 0.65


def test_scores_match_how_often_they_are_right(trained, tmp_path):
    def noisy(count, seed):
        random = Random(seed)
        other = {"鸟": "beast", "beast": "鸟"}
        rows = rows_for("classify", count, seed)
        return [row | {"label": other[row["label"]]} if random.random() < 0.2 else row for row in rows]

    # It trains on clean labels, so only calibration can teach it that a fifth of those to come are wrong.
    options = {"valid": noisy(400, 1), "epochs": 2, **QUICK}
    model = bertsmith.finetune(rows=rows_for("classify", 100), output=tmp_path, model=trained, **options)
    scores = [answer["score"] for answer in model.predict([row["text"] for row in NEW_ROWS])]
    assert np.mean(scores) == pytest.approx(0.8, abs=0.05) and model.run["metrics"]["ece"] < 0.05


def ruined():
    """Each step inside the block leaves every trained weight at zero."""
    step = Trainer.step

    def ruinous(trainer):
        step(trainer)
        for parameter in trainer.network.parameters():
            parameter.data *= not parameter.requires_grad

    return patch.object(Trainer, "step", ruinous)


@pytest.mark.parametrize("task", ["classify", "multilabel", "regress"])
def test_a_ruined_run_saves_its_probe(trained, tmp_path, task):
    valid = rows_for(task, 60, seed=1)
    options = {"task": task, "valid": valid, "steps": 2, "precision": "fp32"}
    with ruined():
        model = bertsmith.finetune(rows=rows_for(task, 100), output=tmp_path, model=trained, **options)
    assert model.run["best_epoch"] == 0 and "is the probe" in model.run["verdict"]
    slack = 0.1 if task == "multilabel" else 1e-4  # the run scores each row with thresholds from the others
    assert model.evaluate(rows=valid)["metrics"] == pytest.approx(model.run["probe"], rel=1e-3, abs=slack)
    before, after = (load_file(folder / "model.safetensors") for folder in (trained, tmp_path))
    name = "bert.encoder.layer.1.intermediate.dense.weight"
    assert torch.equal(before[name], after[name])


@pytest.mark.parametrize("in_a_fold", [False, True])
def test_a_cross_validated_run_resumes_bit_for_bit(trained, few, tmp_path, in_a_fold):
    options = {"rows": ROWS, "output": tmp_path, "model": trained, "precision": "fp32"}
    if in_a_fold:
        with patch.object(few_rows, "deepcopy", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
            bertsmith.finetune(**options)
    else:
        with interrupted_after(5):
            bertsmith.finetune(**options)
    assert bertsmith.load(tmp_path).run["steps"] == (bertsmith.load(few).run["steps"] if in_a_fold else 5)
    assert bertsmith.finetune(**options).run["metrics"] == bertsmith.load(few).run["metrics"]
    whole, resumed = (load_file(folder / "model.safetensors") for folder in (few, tmp_path))
    torch.testing.assert_close(resumed, whole, atol=0, rtol=0)


@needs_signals
@pytest.mark.parametrize(("name", "error"), [("SIGINT", KeyboardInterrupt), ("SIGTERM", SystemExit)])
@pytest.mark.parametrize(
    ("module", "function", "finishes"),
    [(few_rows, "run_network", False), (calibration, "fit_calibration", True), (run_folder, "write_card", True)],
    ids=["cross-validation", "calibration", "final save"],
)
def test_a_signal_after_training_loses_nothing(trained, few, tmp_path, name, error, module, function, finishes):
    original = getattr(module, function)

    def signalled(*arguments):
        signal.raise_signal(signal.Signals[name])
        return original(*arguments)

    options = {"rows": ROWS, "output": tmp_path, "model": trained, "precision": "fp32"}
    with patch.object(module, function, signalled), pytest.raises(error):
        bertsmith.finetune(**options)
    assert json.loads((tmp_path / "bertsmith.json").read_text("utf-8"))["finished"] == finishes
    assert bertsmith.finetune(**options).run["metrics"] == bertsmith.load(few).run["metrics"]
    assert (tmp_path / "model.safetensors").read_bytes() == (few / "model.safetensors").read_bytes()


def test_a_labels_name_is_an_example(trained, tmp_path):
    rows = [{"text": "the", "label": place} for place in PLACES[:3]] * 2
    model = bertsmith.finetune(rows=rows, output=tmp_path, model=trained, steps=1, precision="fp32")
    assert [answer["label"] for answer in model.predict(PLACES[:3])] == list(PLACES[:3])
    assert model.run["metrics"] == {}


def test_the_pair_loss_by_hand():
    # The one pair within a label has a cosine of 0.6, and the two across have 0 and 0.8.
    vectors = torch.tensor([[1.0, 0], [3, 4], [0, 2]])
    assert pair_loss(vectors, torch.tensor([0, 0, 1])).item() == pytest.approx((0.4**2 + 0.8**2 / 2) / 2)
    assert pair_loss(vectors[:1], torch.tensor([0])).item() == 0


def test_rows_with_one_label_are_drawn_together(trained, tmp_path, monkeypatch):
    def loss_after_training(name):
        model = bertsmith.finetune(rows=ROWS, output=tmp_path / name, model=trained, steps=30, precision="fp32")
        vectors = torch.tensor(model.embed([row["text"] for row in ROWS]))
        return pair_loss(vectors, torch.tensor([ANIMALS.index(row["label"]) for row in ROWS]))

    with_pairs = loss_after_training("with")
    monkeypatch.setattr(few_rows, "_PAIR_WEIGHT", 0)
    assert with_pairs < 0.9 * loss_after_training("without")


def test_names_become_words_and_codes_do_not():
    names = ["card_arrival", "LostCard", "体育", "NBA", "3", "-1", "LABEL_2", "B", "class 7"]
    assert list(map(name_in_words, names)) == ["card arrival", "lost card", "体育", "NBA", *[None] * 5]


@pytest.mark.parametrize("task", ["classify", "regress"])
def test_the_probe_equals_scikit_learns(trained, task):
    labels = ANIMALS if task == "classify" else ()
    settings = HeadSettings(task, 32, labels, pooling="mean")
    probed = new_task(task_class(task), read_model(ModelFiles.locate(trained))[0], settings)
    numbers = [ANIMALS.index(row["label"]) for row in ROWS]
    examples = [
        Example((row["text"],), row["label"] if labels else float(n)) for row, n in zip(ROWS, numbers, strict=True)
    ]
    vectors = run_network(probed, list(encode_rows(probed, examples)), CPU, vectors=True)
    outputs = fit_linear(probed, vectors)(vectors).values

    x = vectors.values.double().numpy()
    x = (x - x.mean(0)) / np.sqrt(x.var(0).sum())
    if labels:
        expected = LogisticRegression(C=10, tol=1e-8).fit(x, numbers).predict_proba(x)
        np.testing.assert_allclose(outputs.softmax(1), expected, atol=0.005)
    else:
        np.testing.assert_allclose(outputs[:, 0], Ridge(alpha=1).fit(x, numbers).predict(x), atol=0.005)


@given(st.lists(st.tuples(st.sampled_from("abcdefghij"), st.sampled_from("xyz")), min_size=1, max_size=40))
def test_folds_keep_duplicates_together_and_leave_each_label_a_row(rows):
    keys, labels = zip(*rows, strict=True)
    folds = fold_rows(keys, [(label,) for label in labels], 4, seed=0)
    assert len({row for fold in folds for row in fold}) == sum(map(len, folds))
    for fold in folds:
        others = [row for row in range(len(rows)) if row not in fold]
        assert not {keys[row] for row in fold} & {keys[row] for row in others}
        assert {labels[row] for row in others} == set(labels)


def test_the_terminal_ends_with_the_verdict(few, tmp_path):
    table = write(tmp_path / "test.jsonl", "".join(f"{json.dumps(row)}\n" for row in NEW_ROWS))
    lines = call("evaluate", few, table).out.splitlines()
    assert lines[-1] == call("evaluate", few, table, "--json").json["verdict"]
    header = next(number for number, line in enumerate(lines) if "95% interval" in line)
    assert lines[header + 1].split()[:2] == ["accuracy", "1.0000"]
