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
from bertsmith.checkpoint.migrate import FORMAT_VERSION
from bertsmith.runtime import native
from bertsmith.training.loop import Trainer

STORED = Path(__file__).parent / "stored"
CURRENT = STORED / f"format-{FORMAT_VERSION}"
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


def assert_matches(answer, recorded, tolerance):
    """A later release may add keys."""
    if isinstance(recorded, dict):
        for key, value in recorded.items():
            assert_matches(answer[key], value, tolerance)
    elif isinstance(recorded, list):
        for item, value in zip(answer, recorded, strict=True):
            assert_matches(item, value, tolerance)
    elif isinstance(recorded, float):
        assert answer == pytest.approx(recorded, rel=tolerance, abs=tolerance)
    else:
        assert answer == recorded


def assert_predicts_as_recorded(model, stored, tolerance=1e-5):
    if stored.parent.name == "format-1":  # it has its scores and the start of one vector in `expected.json`
        answer = model.predict(text := "The owl hunts [MASK] in the barn.")
        scores = answer.get("scores") or {guess["token"]: guess["score"] for guess in answer["masks"][0]}
        vector = {str(index): value for index, value in enumerate(model.embed(text))}
        assert_matches(scores | vector, read(stored.parent / "expected.json")[stored.stem], tolerance)
        return
    for method, arguments, recorded in read(stored.parent / "answers.json")[stored.stem]:
        assert_matches(getattr(model, method)(*arguments), recorded, tolerance)


def test_the_current_format_has_stored_folders():
    assert CURRENT.is_dir()


@each(MODELS)
def test_a_stored_model_predicts_as_recorded_and_loading_changes_no_file(stored, folder):
    model = bertsmith.load(folder, precision="fp32")
    assert_predicts_as_recorded(model, stored)
    assert model.run["steps"] == read(stored / "bertsmith.json")["run"]["steps"]
    assert contents(folder) == contents(stored)


@each(sorted(STORED.glob("format-*/*.pickle")))
def test_a_stored_pickle_predicts_as_recorded(stored):
    assert_predicts_as_recorded(pickle.loads(stored.read_bytes()), stored)


@each(FINISHED)
def test_the_command_of_a_finished_run_leaves_it_as_it_is(stored, folder, caplog):
    try:
        run_its_command(folder)
    except bertsmith.InputError as error:
        assert stored.parent != CURRENT and "overwrite" in str(error)
    else:
        assert "already holds this run" in caplog.text
    assert contents(folder) == contents(stored)


@each(UNFINISHED)
def test_an_unfinished_run_resumes_with_its_step_weights_and_optimizer_state(stored, folder, tmp_path, cache):
    if stored == CURRENT / "unfinished-student":
        # The student's split depends on its teacher's rows, which the cache knew when the run began.
        run_its_command(Path("unfinished-classifier"))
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

    unbroken = stored.with_name(stored.name.removeprefix("unfinished-"))
    assert model.run["steps"] == read(unbroken / "bertsmith.json")["run"]["steps"]
    assert read(folder / "bertsmith.json")["finished"] and not (folder / "checkpoint.safetensors").exists()
    # PyTorch's own dropout draws other numbers, and the stored student had another loss.
    if stored.parent == CURRENT and native.active() and unbroken.name != "student":
        assert_predicts_as_recorded(model, unbroken, tolerance=2e-3)  # another processor rounds differently


@each([STORED / "format-1-568657c" / f"unfinished-{name}" for name in ("classifier", "student")])
def test_a_run_whose_split_is_lost_resumes_and_reports_no_score(folder, caplog):
    with Path("data/rows.csv").open("a", encoding="utf-8") as file:
        file.write("The bee makes honey.,insect\n")
    run = run_its_command(folder).run
    assert f"step {STOPPED_AT}" in caplog.text
    assert (run["metrics"], run["rows"]) == ({}, 0)


@each([STORED / "format-1-568657c" / "unfinished-pairs"])
def test_a_run_whose_split_is_lost_is_still_scored_on_given_validation_rows(folder, caplog):
    _, keywords = read(Path("commands.json"))[folder.name]
    keywords["rows"].append({"text": "The bee makes honey.", "label": "insect", "pair": "barn"})
    run = bertsmith.finetune(output=folder, **keywords).run
    assert f"step {STOPPED_AT}" in caplog.text
    assert run["rows"] == len(keywords["valid"]) and "accuracy" in run["metrics"]
