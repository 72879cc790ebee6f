"""The task of docs/architecture.md, which has a new kind of label and a parameter of its own."""

import re
from pathlib import Path

import pytest
from safetensors.torch import load_file

import bertsmith
from bertsmith import task_table
from support.commands import call
from support.tasks import QUICK, rows_for
from support.training import interrupted_after

PAGE = (Path(__file__).parents[2] / "docs/architecture.md").read_text(encoding="utf-8")
FILE, ROW = re.findall(r"^```python\n(.*?)^```", PAGE.split("## Adding a task")[1], re.MULTILINE | re.DOTALL)[:2]
INTERVALS = {"beast": "0..1", "鸟": "-1..0"}
ROWS = [{"text": row["text"], "label": INTERVALS[row["label"]]} for row in rows_for("classify", 100)]


@pytest.fixture
def finetune(trained, tmp_path, monkeypatch):
    (tmp_path / "interval.py").write_text(FILE, encoding="utf-8")
    monkeypatch.syspath_prepend(tmp_path)
    added = {}
    exec(ROW, vars(task_table) | {"TASKS": added})
    monkeypatch.setitem(task_table.TASKS, "interval", added["interval"])

    def run(name, rows=ROWS):
        # The radius moves by about the rate at each step. A higher rate would make the encoder's error jump about.
        options = QUICK | {"model": trained, "task": "interval", "steps": 360, "lr": 0.004}
        return bertsmith.finetune(rows=rows, output=tmp_path / name, **options)

    return run


def test_it_learns_and_every_command_takes_its_model(finetune, tmp_path, monkeypatch):
    run = finetune("model").run
    assert run["metrics"]["error"] < run["baseline"]["metrics"]["error"] / 2
    model = bertsmith.load(tmp_path / "model", precision="fp32")
    answer = model.predict(ROWS[0]["text"])
    # The width starts at 0, so this is the task's own parameter: trained, saved and read back.
    assert answer["high"] - answer["low"] == pytest.approx(1, abs=0.2)
    assert run["task"] == model.info()["task"] == model.evaluate(rows=ROWS)["task"] == "interval"
    assert "task interval" in model.explain("The owl.")
    printed = call("predict", tmp_path / "model", ROWS[0]["text"], "--precision", "fp32").out
    assert f"low {answer['low']:.6g}" in printed

    monkeypatch.delitem(task_table.TASKS, "interval")
    with pytest.raises(bertsmith.InputError, match="task interval, which this release"):
        bertsmith.load(tmp_path / "model")


def test_it_resumes_to_the_weights_of_an_unbroken_run(finetune, tmp_path, caplog):
    with interrupted_after(50):
        finetune("resumed")
    finetune("resumed")
    assert "Resuming after step 50" in caplog.text
    finetune("unbroken")
    resumed = load_file(tmp_path / "resumed/model.safetensors")
    unbroken = load_file(tmp_path / "unbroken/model.safetensors")
    assert "extra.radius" in resumed
    assert [name for name in unbroken if not resumed[name].equal(unbroken[name])] == []


def test_its_reader_refuses_a_bad_label(finetune):
    with pytest.raises(bertsmith.InputError, match=r"LOW\.\.HIGH"):
        finetune("model", [*ROWS, {"text": "The owl.", "label": "soon"}])
