import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import transformers
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import bertsmith
from bertsmith import InputError
from bertsmith.training import display as curves
from bertsmith.training import loop
from support.commands import flags, python, spawn
from support.outside import needs_posix_files, needs_windows
from support.samples import SPECK, story, write
from support.training import interrupted_after

# The command line, with a signal that arrives in the middle of one step.
SIGNALLED = """
import signal, sys
from bertsmith.cli.main import main
from bertsmith.training.loop import Trainer
number, at, step = int(sys.argv.pop(1)), int(sys.argv.pop(1)), Trainer.step
def signalled(self):
    if self.progress.steps + 1 == at:
        signal.raise_signal(number)
    step(self)
Trainer.step = signalled
main()
"""
VALID = str(Path(__file__).parents[2] / "docs" / "dialogue.txt")  # the corpus is too small to hold any out
# With dropout, so that its random numbers must resume too. An epoch has about five steps.
OPTIONS = SPECK | {"steps": 12, "recipe": "paper", "lr": 0.01, "valid": VALID}


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return write(tmp_path_factory.mktemp("text") / "story.txt", "\n\n".join(story(12)))


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory, text):
    folder = tmp_path_factory.mktemp("undisturbed")
    assert bertsmith.pretrain(text, folder, **OPTIONS).run["epochs"] > 2
    return weights(folder)


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


def interrupt(steps, text, folder, **options):
    with interrupted_after(steps):
        bertsmith.pretrain(text, folder, **OPTIONS | options)


@pytest.fixture
def validating_every_step(monkeypatch):
    monkeypatch.setattr(loop, "SECONDS_BETWEEN_VALIDATIONS", 0)
    monkeypatch.setattr(loop, "_VALIDATION_FRACTION", 1e9)
    monkeypatch.setattr(loop, "_CURVE_GROWTH", 0)


def history(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(
    ("name", "at", "code"),
    [("SIGINT", 3, 130), ("SIGTERM", 7, 143), pytest.param("SIGBREAK", 5, 149, marks=needs_windows)],
)
def test_a_signal_leaves_a_usable_model_that_resumes_bit_for_bit(
    tmp_path, text, undisturbed, caplog, name, at, code
):
    command = ["pretrain", text, "-o", tmp_path, *flags(OPTIONS), "--json"]
    stopped = python(SIGNALLED, int(signal.Signals[name]), at, *command)
    assert stopped.code == code
    assert f"Stopped after {at} steps" in stopped.err and "Traceback" not in stopped.err
    assert bertsmith.load(tmp_path).predict("The [MASK] drinks milk.")["masks"]
    assert "interrupted" in caplog.text
    transformers.BertForPreTraining.from_pretrained(tmp_path)

    resumed = spawn(*command)
    assert f"Resuming after step {at}" in resumed.err
    assert resumed.json["steps"] == 12
    assert weights(tmp_path) == undisturbed
    assert not list(tmp_path.glob("checkpoint*"))


# The command line on a terminal of its own. It waits at its third step until that terminal has been closed.
ON_A_TERMINAL = """
import fcntl, os, signal, sys, termios
from bertsmith.cli.main import main
from bertsmith.training import display
from bertsmith.training.loop import Trainer
fcntl.ioctl(2, termios.TIOCSCTTY, 0)
signal.signal(signal.SIGHUP, getattr(signal, sys.argv.pop(1)))
step, display._SECONDS_BETWEEN_DRAWS = Trainer.step, 0
def waiting(self):
    if self.progress.steps == 2:
        os.write(2, b"CLOSE NOW")
        os.read(0, 1)
    step(self)
Trainer.step = waiting
main()
"""


@needs_posix_files
@pytest.mark.parametrize(("hangup", "code", "steps"), [("SIG_DFL", 129, 3), ("SIG_IGN", 0, 12)])
def test_a_closed_terminal_costs_nothing(tmp_path, text, undisturbed, hangup, code, steps):
    ours, theirs = os.openpty()
    command = [sys.executable, "-c", ON_A_TERMINAL, hangup, "pretrain", text, "-o", tmp_path, *flags(OPTIONS)]
    streams = {"stdin": subprocess.PIPE, "stdout": theirs, "stderr": theirs}
    with subprocess.Popen(
        command, **streams, start_new_session=True, env=os.environ | {"TERM": "xterm"}
    ) as process:
        os.close(theirs)
        shown = b""
        while b"CLOSE NOW" not in shown:
            shown += os.read(ours, 4096)
        os.close(ours)
    assert b"tokens/s" in shown
    assert (process.returncode, bertsmith.load(tmp_path).run["steps"]) == (code, steps)
    bertsmith.pretrain(text, tmp_path, **OPTIONS)
    assert weights(tmp_path) == undisturbed


@pytest.mark.parametrize("resumed_with_overwrite", [False, True])
def test_a_model_stays_until_its_successor_has_finished(
    tmp_path, trained, text, undisturbed, caplog, resumed_with_overwrite
):
    folder = shutil.copytree(trained, tmp_path / "model")
    interrupt(5, text, folder, overwrite=True)
    assert weights(folder) == weights(trained)
    assert bertsmith.load(folder / "bertsmith-unfinished").run["steps"] == 5
    assert "Replaced" not in caplog.text
    with pytest.raises(InputError, match=r"unfinished.*seed.*0.*1"):
        bertsmith.pretrain(text, folder, seed=1, **OPTIONS)

    bertsmith.pretrain(text, folder, overwrite=resumed_with_overwrite, **OPTIONS)
    assert "Resuming after step 5" in caplog.text and "Replaced the model that" in caplog.text
    assert weights(folder) == undisturbed
    assert {path.name for path in folder.iterdir()} == {path.name for path in trained.iterdir()}
    drawn = EventAccumulator(str(folder / "tensorboard")).Reload().Scalars("validation/mlm_loss")
    assert [point.step for point in drawn] == [12]


def test_a_run_from_before_an_option_existed_resumes_with_its_default(tmp_path, text, undisturbed):
    interrupt(5, text, tmp_path)
    record = json.loads((tmp_path / "bertsmith.json").read_text("utf-8"))
    del record["options"]["objective"]
    write(tmp_path / "bertsmith.json", json.dumps(record))
    with pytest.raises(InputError, match=r"objective.*mlm\+nsp"):
        bertsmith.pretrain(text, tmp_path, objective="mlm", **OPTIONS)
    bertsmith.pretrain(text, tmp_path, **OPTIONS)
    assert weights(tmp_path) == undisturbed


def test_a_third_party_model_trained_in_place_stays_too(tmp_path, trained, text, caplog):
    folder = shutil.copytree(trained, tmp_path / "model")
    (folder / "bertsmith.json").unlink()
    with interrupted_after(2):
        bertsmith.pretrain(text, folder, model=folder, steps=4, overwrite=True)
    assert weights(folder) == weights(trained)
    with pytest.raises(InputError, match=r"unfinished.*steps.*4.*5"):
        bertsmith.pretrain(text, folder, model=folder, steps=5)
    assert bertsmith.pretrain(text, folder, model=folder, steps=4).run["steps"] == 4
    assert "Resuming after step 2" in caplog.text


def test_a_disk_with_no_room_for_a_checkpoint_is_refused_before_the_first_step(tmp_path, text, monkeypatch):
    usage = shutil.disk_usage(tmp_path)
    # The weights take 56 kB, and their checkpoint three times that.
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=100_000))
    with pytest.raises(InputError, match=r"disk.*MB free"):
        bertsmith.pretrain(text, tmp_path, **OPTIONS)
    assert not list(tmp_path.glob("[!.]*"))


def test_broken_curves_do_not_stop_the_run(tmp_path, text, undisturbed, caplog):
    write(tmp_path / "tensorboard", "a file, where a folder should be")
    bertsmith.pretrain(text, tmp_path, **OPTIONS)
    assert weights(tmp_path) == undisturbed
    assert "TensorBoard" in caplog.text


def test_a_crash_resumes_from_the_last_timed_save(tmp_path, text, undisturbed, monkeypatch, caplog):
    with monkeypatch.context() as patch, interrupted_after(6, MemoryError):
        patch.setattr(loop, "SECONDS_BETWEEN_SAVES", 0)
        bertsmith.pretrain(text, tmp_path, **OPTIONS)
    bertsmith.pretrain(text, tmp_path, **OPTIONS)
    assert "Resuming after step 6" in caplog.text
    assert weights(tmp_path) == undisturbed


@pytest.mark.parametrize("damage", [os.remove, lambda path: os.truncate(path, 1000)], ids=["missing", "cut"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(tmp_path, text, undisturbed, caplog, damage):
    for steps in (3, 7):
        interrupt(steps, text, tmp_path)
    damage(tmp_path / "checkpoint.safetensors")
    bertsmith.pretrain(text, tmp_path, **OPTIONS)
    assert caplog.text.count("Resuming after step 3") == 2 and "the checkpoint before it" in caplog.text
    assert weights(tmp_path) == undisturbed
    assert not list(tmp_path.glob("checkpoint*"))


def test_with_no_good_checkpoint_of_its_own_a_run_says_what_to_do(tmp_path, text):
    interrupt(3, text, tmp_path, seed=1)
    interrupt(2, text, tmp_path, overwrite=True)
    for checkpoint in tmp_path.rglob("checkpoint.safetensors"):
        os.truncate(checkpoint, 1000)
    with pytest.raises(InputError, match=r"checkpoint.safetensors.*again, add overwrite=True"):
        bertsmith.pretrain(text, tmp_path, seed=1, **OPTIONS)
    with pytest.raises(InputError, match=r"checkpoint.safetensors.*remove .*bertsmith-unfinished"):
        bertsmith.pretrain(text, tmp_path, **OPTIONS)


def test_validating_more_often_does_not_change_the_weights(tmp_path, text, undisturbed, validating_every_step):
    bertsmith.pretrain(text, tmp_path, **OPTIONS)
    assert [row["step"] for row in history(tmp_path)] == list(range(1, 13))
    assert weights(tmp_path) == undisturbed


def test_tensorboard_has_each_point_once_after_a_crash(tmp_path, text, validating_every_step):
    def drawn():
        return EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("validation/mlm_loss")

    with interrupted_after(5, MemoryError):
        bertsmith.pretrain(text, tmp_path, **OPTIONS)
    assert [point.step for point in drawn()] == [1, 2, 3, 4, 5]
    bertsmith.pretrain(text, tmp_path, **OPTIONS)
    assert [point.value for point in drawn()] == pytest.approx([row["mlm_loss"] for row in history(tmp_path)])


def test_without_tensorboard_there_are_no_curves(tmp_path, text, monkeypatch):
    monkeypatch.setattr(curves, "find_spec", lambda _: None)
    assert bertsmith.pretrain(text, tmp_path, **OPTIONS).run["steps"] == 12
    assert not (tmp_path / "tensorboard").exists()


@pytest.mark.parametrize(
    ("budget", "key", "low", "high"),
    [
        ({"steps": 60}, "steps", 60, 60),
        ({"tokens": "15k"}, "tokens", 15_000, 15_255),
        ({"epochs": 12}, "epochs", 12, 12),
        ({"time": "60s"}, "train_seconds", 60, 60),
    ],
)
def test_the_run_and_its_schedule_end_with_the_budget(tmp_path, text, monkeypatch, budget, key, low, high):
    # A clock on which every step takes one second.
    monkeypatch.setattr(loop, "perf_counter", iter(range(10**6)).__next__)
    assert low <= bertsmith.pretrain(text, tmp_path, lr=0.01, valid=VALID, **SPECK, **budget).run[key] <= high
    assert 0 < history(tmp_path)[-1]["lr"] < 0.0005


def test_the_callers_signal_handlers_come_back(tmp_path, text):
    before = signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)
    bertsmith.pretrain(text, tmp_path, steps=1, **SPECK)
    assert (signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)) == before
