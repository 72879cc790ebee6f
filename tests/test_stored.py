"""What users stored with a release must open whole in every later one.

Each folder in `stored/` was written by a release, with `stored/write.py`. It is never written again.
"""

import json
import pickle
import shutil
from pathlib import Path
from unittest.mock import patch

import pytest
from safetensors.torch import load_file

import bertsmith
from bertsmith.store.record import FORMAT_VERSION
from bertsmith.training.loop import Trainer

STORED = Path(__file__).parent / "stored"
MODELS = sorted(path.parent for path in STORED.glob("format-*/*/bertsmith.json"))
UNFINISHED = [path for path in MODELS if path.name.startswith("unfinished")]
FINISHED = [path for path in MODELS if path not in UNFINISHED]
STOPPED_AT = 7


def each(paths):
    return pytest.mark.parametrize("stored", paths, ids=lambda path: f"{path.parent.name}/{path.name}")


def read(path):
    return json.loads(path.read_text(encoding="utf-8"))


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def folder(stored, tmp_path, monkeypatch):
    """A copy of the model, in a working directory with all that its command names."""
    monkeypatch.chdir(shutil.copytree(stored.parent, tmp_path / "stored"))
    return Path(stored.name)


def run_its_command(folder):
    function, keywords = read(Path("commands.json"))[folder.name]
    return getattr(bertsmith, function)(output=folder, **keywords)


def assert_matches(answer, recorded):
    """A later release may add keys."""
    if isinstance(recorded, dict):
        for key, value in recorded.items():
            assert_matches(answer[key], value)
    elif isinstance(recorded, list):
        for item, value in zip(answer, recorded, strict=True):
            assert_matches(item, value)
    elif isinstance(recorded, float):
        assert answer == pytest.approx(recorded, rel=1e-5, abs=1e-5)
    else:
        assert answer == recorded


def assert_answers_as_recorded(model, stored):
    if stored.parent.name == "format-1":  # it has its scores and the start of one vector in `expected.json`
        answer = model.predict(text := "The owl hunts [MASK] in the barn.")
        scores = answer.get("scores") or {guess["token"]: guess["score"] for guess in answer["masks"][0]}
        vector = {str(index): value for index, value in enumerate(model.embed(text))}
        assert_matches(scores | vector, read(stored.parent / "expected.json")[stored.stem])
        return
    for method, arguments, recorded in read(stored.parent / "answers.json")[stored.stem]:
        assert_matches(getattr(model, method)(*arguments), recorded)


def test_the_current_format_is_among_them():
    assert (STORED / f"format-{FORMAT_VERSION}").is_dir()


@each(MODELS)
def test_it_answers_as_it_did_and_opening_it_changes_nothing(stored, folder):
    model = bertsmith.load(folder, precision="fp32")
    assert_answers_as_recorded(model, stored)
    assert model.run["steps"] == read(stored / "bertsmith.json")["run"]["steps"]
    assert contents(folder) == contents(stored)


@each(sorted(STORED.glob("format-*/*.pickle")))
def test_a_pickle_answers_as_it_did(stored):
    assert_answers_as_recorded(pickle.loads(stored.read_bytes()), stored)


@each(FINISHED)
def test_the_command_of_a_finished_run_leaves_it_as_it_is(stored, folder, caplog):
    try:
        run_its_command(folder)
    except bertsmith.InputError as error:
        assert stored.parent.name != f"format-{FORMAT_VERSION}" and "overwrite" in str(error)
    else:
        assert "already holds this run" in caplog.text
    assert contents(folder) == contents(stored)


@each(UNFINISHED)
def test_an_unfinished_run_goes_on_from_its_step_weights_and_optimizer_state(stored, folder, tmp_path):
    steps, step = [], Trainer.step

    def watched(trainer):
        if not steps:
            trainer.write_checkpoint(tmp_path)
        steps.append(trainer.progress.steps)
        step(trainer)

    with patch.object(Trainer, "step", watched):
        model = run_its_command(folder)
    assert steps[0] == STOPPED_AT
    resumed, saved = (load_file(path / "checkpoint.safetensors") for path in (tmp_path, stored))
    state = [name for name in saved if not name.startswith("best/")]
    assert [name for name in state if not resumed[name].equal(saved[name])] == []

    whole = read(stored.with_name(stored.name.removeprefix("unfinished-")) / "bertsmith.json")
    assert model.run["steps"] == whole["run"]["steps"]
    assert read(folder / "bertsmith.json")["finished"] and not (folder / "checkpoint.safetensors").exists()
