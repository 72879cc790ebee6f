import json
import os
import signal
import sys

import pytest
import transformers
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import bertsmith
from bertsmith import InputError
from bertsmith.training import curves, loop
from bertsmith.training.loop import Trainer
from support.commands import flags, python, spawn
from support.samples import SPECK, story, write

# The command line, with a signal that arrives in the middle of one step.
SIGNALLED = """
import os, sys
from bertsmith.cli.main import main
from bertsmith.training.loop import Trainer
number, at, step = int(sys.argv.pop(1)), int(sys.argv.pop(1)), Trainer.step
def signalled(self):
    if self.progress.steps + 1 == at:
        os.kill(os.getpid(), number)
    step(self)
Trainer.step = signalled
main()
"""
# With dropout, so that its random numbers must resume too. An epoch has about five steps.
OPTIONS = SPECK | {"steps": 12, "recipe": "paper", "lr": 0.01}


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


def fail_at(monkeypatch, steps, error):
    step = Trainer.step

    def failing(self):
        if self.progress.steps == steps:
            raise error
        step(self)

    monkeypatch.setattr(Trainer, "step", failing)


def interrupt(monkeypatch, steps, text, folder, **options):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        fail_at(patch, steps, KeyboardInterrupt)
        bertsmith.pretrain(text, folder, **OPTIONS | options)


@pytest.fixture
def validating_every_step(monkeypatch):
    monkeypatch.setattr(loop, "SECONDS_BETWEEN_VALIDATIONS", 0)
    monkeypatch.setattr(loop, "_VALIDATION_SHARE", 1e9)
    monkeypatch.setattr(loop, "_CURVE_GROWTH", 0)


def history(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


@pytest.mark.skipif(sys.platform == "win32", reason="a process cannot signal itself there")
@pytest.mark.parametrize(("number", "at", "code"), [(signal.SIGINT, 3, 130), (signal.SIGTERM, 7, 143)])
def test_a_signal_leaves_a_usable_model_that_resumes_bit_for_bit(
    tmp_path, text, undisturbed, caplog, number, at, code
):
    command = ["pretrain", text, "-o", tmp_path, *flags(OPTIONS), "--json"]
    stopped = python(SIGNALLED, int(number), at, *command)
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


def test_a_crash_resumes_from_the_last_timed_save(tmp_path, text, undisturbed, monkeypatch, caplog):
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(loop, "SECONDS_BETWEEN_SAVES", 0)
        fail_at(patch, 6, MemoryError)
        bertsmith.pretrain(text, tmp_path, **OPTIONS)
    bertsmith.pretrain(text, tmp_path, **OPTIONS)
    assert "Resuming after step 6" in caplog.text
    assert weights(tmp_path) == undisturbed


@pytest.mark.parametrize("damage", [os.remove, lambda path: os.truncate(path, 1000)], ids=["missing", "cut"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(tmp_path, text, undisturbed, monkeypatch, caplog, damage):
    for steps in (3, 7):
        interrupt(monkeypatch, steps, text, tmp_path)
    damage(tmp_path / "checkpoint.safetensors")
    bertsmith.pretrain(text, tmp_path, **OPTIONS)
    assert caplog.text.count("Resuming after step 3") == 2 and "the checkpoint before it" in caplog.text
    assert weights(tmp_path) == undisturbed
    assert not list(tmp_path.glob("checkpoint*"))


def test_with_no_good_checkpoint_of_its_own_a_run_says_what_to_do(tmp_path, text, monkeypatch):
    interrupt(monkeypatch, 3, text, tmp_path, seed=1)
    interrupt(monkeypatch, 2, text, tmp_path, overwrite=True)
    for checkpoint in tmp_path.rglob("checkpoint.safetensors"):
        os.truncate(checkpoint, 1000)
    with pytest.raises(InputError, match=r"cannot resume\. To start again, add overwrite=True"):
        bertsmith.pretrain(text, tmp_path, seed=1, **OPTIONS)
    with pytest.raises(InputError, match=r"cannot resume\. To start again, remove .*bertsmith-unfinished"):
        bertsmith.pretrain(text, tmp_path, **OPTIONS)


def test_validating_more_often_does_not_change_the_weights(tmp_path, text, undisturbed, validating_every_step):
    bertsmith.pretrain(text, tmp_path, **OPTIONS)
    assert [row["step"] for row in history(tmp_path)] == list(range(1, 13))
    assert weights(tmp_path) == undisturbed


def test_tensorboard_has_each_point_once_after_a_crash(tmp_path, text, monkeypatch, validating_every_step):
    def drawn():
        return EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("validation/mlm_loss")

    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        fail_at(patch, 5, MemoryError)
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
    assert low <= bertsmith.pretrain(text, tmp_path, lr=0.01, **SPECK, **budget).run[key] <= high
    assert 0 < history(tmp_path)[-1]["lr"] < 0.0005


def test_the_callers_signal_handlers_come_back(tmp_path, text):
    before = signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)
    bertsmith.pretrain(text, tmp_path, steps=1, **SPECK)
    assert (signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)) == before
