"""The example of "Adding a task" in docs/architecture.md."""

import re
import sys
from pathlib import Path

import pytest
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import bertsmith
from bertsmith import task_table, tasks
from bertsmith.tasks.task import TrainingDefaults
from support.commands import call
from support.server import served
from support.tasks import QUICK, rows_for

PAGE = (Path(__file__).parents[2] / "docs/architecture.md").read_text(encoding="utf-8")
FILE, ROW = re.findall(r"^```python\n(.*?)^```", PAGE.split("## Adding a task")[1], re.MULTILINE | re.DOTALL)[:2]
ROWS = [{"text": row["text"], "label": 1 + 5 * (row["label"] == "beast")} for row in rows_for("classify", 100)]


@pytest.fixture
def added_task(tmp_path, monkeypatch):
    (tmp_path / "count.py").write_text(FILE, encoding="utf-8")
    monkeypatch.setattr(tasks, "__path__", [*tasks.__path__, str(tmp_path)])
    exec(ROW, vars(task_table).copy())
    yield
    task_table.TASKS.pop("count", None)
    sys.modules.pop("bertsmith.tasks.count", None)


@pytest.mark.usefixtures("added_task")
def test_the_task_learns_and_every_command_takes_its_model(trained, tmp_path):
    folder, text = tmp_path / "model", ROWS[0]["text"]
    run = bertsmith.finetune(rows=ROWS, output=folder, model=trained, task="count", steps=150, **QUICK).run
    assert run["metrics"]["rmse"] < run["baseline"]["metrics"]["rmse"] / 2
    assert run["lexical"]["rmse"] < run["baseline"]["metrics"]["rmse"]

    model = bertsmith.load(folder, precision="fp32")
    value = model.predict(text)["value"]
    assert value == pytest.approx(ROWS[0]["label"], abs=1.5)
    assert call("predict", folder, text, "--precision", "fp32", "--json").json == {"value": pytest.approx(value)}
    with served(folder) as client:
        assert client.post("/predict", json={"inputs": text}).json() == [{"value": pytest.approx(value)}]
    assert run["task"] == model.evaluate(rows=ROWS)["task"] == model.export(tmp_path / "onnx")["task"] == "count"
    assert "task count" in model.explain(text)
    theirs = AutoModelForSequenceClassification.from_pretrained(folder)
    logits = theirs(**AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt")).logits
    assert logits.exp().item() == pytest.approx(value, rel=1e-4)

    del task_table.TASKS["count"]
    with pytest.raises(bertsmith.InputError, match="count"):
        bertsmith.load(folder)


def test_a_best_metric_of_unknown_direction_is_refused():
    with pytest.raises(ValueError, match="mae"):
        TrainingDefaults(best_metric="mae")
