"""Processes that end at random moments. SIGKILL leaves no time to tidy up."""

import json
import shutil
from pathlib import Path

import pytest

import bertsmith
from support.commands import python
from support.outside import needs_fork
from support.samples import SPECK, story, write
from support.tasks import QUICK, rows_for

# Each life is a fork, which spares it the imports. `job(folder)` is ended again and again until it gets through.
LIVES = """
import json, logging, os, random, shutil, signal, sys, time
from pathlib import Path
import bertsmith, sklearn.metrics, torch
from bertsmith.cli.main import run
from bertsmith.training import display, loop

logging.disable()
torch.set_num_threads(1)
root, options = Path(sys.argv[1]), json.loads(sys.argv[2])

def kill_at_random(job, prepare, check, numbers, wanted):
    for name in ("whole", "timed"):
        prepare(root / name)
        started = time.perf_counter()
        job(root / name)
    seconds, moments, kills = time.perf_counter() - started, random.Random(0), []
    while sum(kills) < wanted:
        folder = root / str(len(kills))
        prepare(folder)
        kills.append(0)
        while True:
            if not (child := os.fork()):
                try:
                    job(folder)
                except SystemExit as stop:
                    os._exit(stop.code)
                os._exit(0)
            # Lives lengthen, so that a slow machine gets there too.
            time.sleep(moments.uniform(0, seconds * (0.4 + 0.1 * kills[-1])))
            os.kill(child, number := moments.choice(numbers))
            if not (code := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])):
                break
            assert code in (-number, 128 + number), "it did not resume"
            kills[-1] += 1
            if check(folder) == "done":
                break
    print(json.dumps(kills))
"""
# It saves before every step, so most kills fall inside a save.
TRAINING = """
loop.SECONDS_BETWEEN_SAVES, display.find_spec = 0, lambda _: None
command, earlier = getattr(bertsmith, sys.argv[3]), sys.argv[4]

def job(folder):
    command(output=folder, **{name: str(folder) if value == "OUTPUT" else value for name, value in options.items()})

def prepare(folder):
    if earlier:
        shutil.copytree(earlier, folder)

def check(folder):
    if earlier:
        assert bertsmith.load(folder).info()["finished"]
        weights = (folder / "model.safetensors").read_bytes()
        if weights == (root / "whole/model.safetensors").read_bytes():
            return "done"
        for file in Path(earlier).glob("*.*"):
            assert (folder / file.name).read_bytes() == file.read_bytes(), file.name

kill_at_random(job, prepare, check, [signal.SIGKILL, signal.SIGKILL, signal.SIGHUP], 20)
"""
PREDICTING = """
def job(folder):
    try:
        run(["predict", options["model"], "--input", options["input"], "-o", str(folder / "out.csv")])
    except SystemExit as end:
        assert not end.code

def prepare(folder):
    folder.mkdir()
    (folder / "out.csv").write_bytes(b"old")

def check(folder):
    assert (folder / "out.csv").read_bytes() in (b"old", (root / "whole/out.csv").read_bytes())

kill_at_random(job, prepare, check, [signal.SIGKILL, signal.SIGHUP], 10)
"""


@needs_fork
@pytest.mark.parametrize("case", ["pretrain", "finetune", "pretrain --overwrite", "finetune in place"])
def test_a_run_ended_at_twenty_random_moments_loses_nothing(tmp_path, trained, case):
    pretraining = SPECK | {"texts": story(6), "steps": 8, "recipe": "paper", "lr": 0.01}
    finetuning = QUICK | {"rows": rows_for("classify", 45), "model": str(trained), "epochs": 3}
    options = {
        "pretrain": pretraining,
        "finetune": finetuning,
        "pretrain --overwrite": pretraining | {"overwrite": True},
        "finetune in place": finetuning | {"overwrite": True, "model": "OUTPUT"},
    }[case]
    earlier = trained if "overwrite" in options else ""
    arguments = [tmp_path, json.dumps(options), case.split()[0], earlier]
    kills = python(LIVES + TRAINING, *arguments, TOKENIZERS_PARALLELISM="false").json
    assert sum(kills) >= 20
    for run in range(len(kills)):
        folder = tmp_path / str(run)
        assert (folder / "model.safetensors").read_bytes() == (tmp_path / "whole/model.safetensors").read_bytes()
        assert not list(folder.rglob("checkpoint*"))


@needs_fork
def test_predictions_ended_at_random_moments_leave_the_old_file_or_the_new(tmp_path, tuned):
    options = {"model": str(tuned("classify")), "input": str(write(tmp_path / "in.txt", "\n".join(story(60))))}
    kills = python(LIVES + PREDICTING, tmp_path, json.dumps(options), TOKENIZERS_PARALLELISM="false").json
    assert sum(kills) >= 10
    for run in range(len(kills)):
        assert [path.name for path in (tmp_path / str(run)).iterdir()] == ["out.csv"]
        assert (tmp_path / str(run) / "out.csv").read_bytes() == (tmp_path / "whole/out.csv").read_bytes()


class Killed(BaseException):
    pass


@pytest.mark.parametrize("over_a_model", [False, True])
def test_a_save_may_be_killed_before_any_of_its_moves(tmp_path, monkeypatch, trained, over_a_model):
    def train(folder):
        bertsmith.pretrain(texts=story(3), output=folder, steps=1, recipe="paper", overwrite=over_a_model, **SPECK)

    def state(folder):
        files = {path.name for path in folder.iterdir() if path.is_file()}
        return files, (folder / "model.safetensors").read_bytes(), (folder / "vocab.txt").read_bytes()

    train(tmp_path / "whole")
    expected, move = state(tmp_path / "whole"), Path.replace
    for number, name in enumerate(expected[0]):
        folder = tmp_path / str(number)
        if over_a_model:
            shutil.copytree(trained, folder)

        def dying(source, target, doomed=folder / name):
            if target == doomed:
                raise Killed
            return move(source, target)

        with monkeypatch.context() as patch, pytest.raises(Killed):
            patch.setattr(Path, "replace", dying)
            train(folder)
        (bertsmith.load if over_a_model else train)(folder)
        assert state(folder) == expected
