"""Several ranks under torchrun, with gloo on loopback."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import bertsmith
from bertsmith.runtime.ranks import Ranks
from support.commands import flags, spawn
from support.samples import SPECK, story, write
from support.tasks import rows_for
from support.training import interrupted_after

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="loopback has another name there")

# Runs each job, and keeps its first step's gradients as AdamW gets them, before clipping.
JOBS = """
import json, os, sys
import bertsmith
from safetensors.torch import save_file
from bertsmith.nn import memory
from bertsmith.training.optimizer import AdamW
memory._CPU_MICRO_BATCH_TOKENS = 100  # so that each rank has several
steps, step = [], AdamW.step
def keep(adamw, *arguments, **options):
    gradients = enumerate(p.grad for group in adamw.param_groups for p in group["params"])
    steps.append({str(n): gradient.clone() for n, gradient in gradients if gradient is not None})
    step(adamw, *arguments, **options)
AdamW.step = keep
for name, (command, options) in json.load(open("../jobs.json")).items():
    steps.clear()
    getattr(bertsmith, command)(output=name, **options)
    if os.environ.get("RANK", "0") == sys.argv[1]:
        save_file(steps[0], name + ".safetensors")
"""
# The command line, with something that befalls rank 1 alone in its third step.
BEFALLS = """
import os, signal, sys
from bertsmith import InputError
from bertsmith.cli.main import main
from bertsmith.training.loop import Trainer
event, step = sys.argv.pop(1), Trainer.step
def befallen(self):
    if (self.progress.steps, os.environ["RANK"]) == (2, "1"):
        if event == "error":
            raise InputError("the fault of rank 1")
        os.kill(os.getpid(), signal.SIGTERM)
    step(self)
Trainer.step = befallen
main()
"""
# The command line, with a stopwatch that counts weights.
COUNTING = f"""
import sys
sys.path.append({str(Path(__file__).parents[1])!r})
from bertsmith.cli.main import main
from support.training import timed_by_weights
with timed_by_weights():
    main()
"""
NAMES = ("pretrain", "one example", "classify", "one row", "tag", "similarity", "one pair", "frozen")


def torchrun(ranks, *arguments, cwd=None):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    return spawn("--nproc-per-node", ranks, *arguments, program=launcher, cwd=cwd, GLOO_SOCKET_IFNAME="lo")


def history(folder):
    rows = map(json.loads, (folder / "metrics.jsonl").read_text("utf-8").splitlines())
    return [row for row in rows if "saved" not in row]


@pytest.fixture(scope="module")
def one_and_three(tmp_path_factory, trained):
    root = tmp_path_factory.mktemp("ranks")
    model = shutil.copytree(trained, root / "model")
    config = json.loads((model / "config.json").read_text("utf-8"))
    write(model / "config.json", json.dumps(config | {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}))

    def tuning(task, valid=7, **options):
        common = {"model": str(model), "task": task, "steps": 2, "precision": "fp32", "batch_tokens": 200}
        return "finetune", common | {"rows": rows_for(task, 40), "valid": rows_for(task, valid, seed=1)} | options

    other_text = write(root / "other.txt", story(1)[0].replace("in the", "the in"))
    pretraining = SPECK | {"texts": story(12), "steps": 2, "valid": str(other_text)}
    jobs = [
        *(("pretrain", pretraining | {"batch_tokens": tokens}) for tokens in (600, 1)),
        *(tuning("classify"), tuning("classify", valid=1, batch_tokens=1), tuning("tag")),
        *(tuning("similarity"), tuning("similarity", batch_tokens=1), tuning("classify", freeze=True)),
    ]
    write(root / "jobs.json", json.dumps(dict(zip(NAMES, jobs, strict=True))))
    script, one, three = write(root / "jobs.py", JOBS), root / "one", root / "three"
    for folder in (one, three):
        folder.mkdir()
    for done in (spawn(script, 0, program=[sys.executable], cwd=one), torchrun(3, script, 2, cwd=three)):
        assert done.code == 0, done.err
    return one, three


@pytest.mark.parametrize("name", NAMES)
def test_three_ranks_have_the_gradients_rates_and_figures_of_one(one_and_three, name):
    one, three = (load_file(folder / f"{name}.safetensors") for folder in one_and_three)
    assert name == "one pair" or max(gradient.abs().max() for gradient in one.values()) > 1e-3
    torch.testing.assert_close(three, one, atol=1e-5, rtol=1e-3)
    one, three = (history(folder / name)[-1] | {"train_seconds": 0} for folder in one_and_three)
    assert three == pytest.approx(one, abs=1e-4) and three["lr"] == one["lr"]


def test_a_signal_to_one_rank_saves_the_run_and_it_resumes_on_another_number(tmp_path):
    text, options = write(tmp_path / "story.txt", "\n\n".join(story(12))), SPECK | {"steps": 9, "lr": 0.01}
    options["valid"] = write(tmp_path / "other.txt", story(1)[0].replace("in the", "the in"))
    command = ["pretrain", text, "-o", tmp_path / "out", *flags(options), "--json"]
    stopped = torchrun(3, write(tmp_path / "script.py", BEFALLS), "signal", *command)
    assert stopped.code != 0 and stopped.err.count("Stopped after 4 steps") == 1
    resumed = torchrun(2, "-m", "bertsmith", *command)
    assert resumed.err.count("Resuming after step 4") == 1 and "on 2 cpu ranks" in resumed.err
    whole = bertsmith.pretrain(text, tmp_path / "whole", **options).run
    assert resumed.json["tokens"] == whole["tokens"]
    assert resumed.json["metrics"]["mlm_loss"] == pytest.approx(whole["metrics"]["mlm_loss"], abs=1e-4)


def test_a_cross_validated_run_resumes_on_several_ranks(trained, tmp_path):
    table = write(tmp_path / "rows.jsonl", "".join(f"{json.dumps(row)}\n" for row in rows_for("classify", 30)))
    with interrupted_after(2):
        bertsmith.finetune(table, tmp_path / "out", model=trained)
    resumed = torchrun(
        2, "-m", "bertsmith", "finetune", table, "-o", tmp_path / "out", "--model", trained, "--json"
    )
    assert resumed.code == 0, resumed.err
    assert (resumed.json["folds"], resumed.json["rows"]) == (3, 30)


def test_several_ranks_prune_alike(tuned, tmp_path):
    texts = write(tmp_path / "texts.txt", "".join(f"{row['text']}\n" for row in rows_for("classify", 60, seed=2)))
    script = write(tmp_path / "script.py", COUNTING)
    command = ["distill", tuned("classify"), texts, "-o", tmp_path / "out", "--speedup", 2, "--steps", 6, "--json"]
    done = torchrun(2, script, *command)
    assert done.code == 0, done.err
    assert 2 < done.json["speedup"] < 3.5
    texts = [row["text"] for row in rows_for("classify", 40, seed=3)]
    teacher, student = (bertsmith.load(folder).predict(texts) for folder in (tuned("classify"), tmp_path / "out"))
    assert sum(ours["label"] == theirs["label"] for ours, theirs in zip(student, teacher, strict=True)) > 32


def test_one_ranks_error_ends_them_all(tmp_path):
    text = write(tmp_path / "story.txt", "\n\n".join(story(12)))
    command = ["pretrain", text, "-o", tmp_path / "out", *flags(SPECK), "--time", "1h"]
    ended = torchrun(2, write(tmp_path / "script.py", BEFALLS), "error", *command)
    assert ended.code != 0 and "Error: the fault of rank 1" in ended.err


@given(sizes=st.lists(st.integers(1, 500), min_size=1, max_size=40), size=st.integers(1, 9))
def test_the_shares_have_each_item_once_and_are_even(sizes, size):
    shares = [sizes[Ranks(rank, size).shard(sizes)] for rank in range(size)]
    assert [item for share in shares for item in share] == sizes
    assert all(abs(sum(share) - sum(sizes) / size) <= max(sizes) for share in shares)
