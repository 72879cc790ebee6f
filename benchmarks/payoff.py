"""Whether a choice in pre-training makes a better model: a line for each comparison in docs/figures-recipe.md.

    python benchmarks/payoff.py DATA RUNS [LINE...]

DATA holds the data sets, and RUNS keeps the models, so a stopped line resumes. It runs on one thread. Each model is
pre-trained once and fine-tuned with three seeds, on short budgets that are the same for all.
"""

import argparse
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import mean, stdev
from typing import Any

import torch
from finetune import SETS

import bertsmith
from bertsmith.cli.main import keep_freed_memory
from bertsmith.data.sources import open_source
from bertsmith.options import ReadOptions
from bertsmith.pretraining.recipes import PretrainOptions
from bertsmith.pretraining.run import PretrainJob
from bertsmith.runtime.hardware import Hardware

SEEDS = (0, 1, 2)
BUDGETS = {"sst2": {"tokens": "300k"}, "chemprot": {"epochs": 2}}
# `paper` gets the best rate of the peer in recipe.py. Its own is for a million steps.
RECIPES = {"fast": {}, "whole_words": {"masking": "word"}, "paper": {"recipe": "paper", "lr": 5e-4}}
Figures = dict[str, Any]


def fine_tuned(root: Path, runs: Path, model: str | Path, name: str) -> Figures:
    """The validation rows come out of the training file, and the score is on the test file, or else on dev."""
    data, scores = SETS[name], []
    for seed in SEEDS:
        folder = runs / f"{name}-{Path(model).name}-{seed}"
        tuned = bertsmith.finetune(root / data.train, folder, model=model, seed=seed, **BUDGETS[name])
        scores.append(tuned.evaluate(root / data.test)["metrics"]["accuracy"])
    return {name: {"accuracy": mean(scores), "deviation": stdev(scores), "seeds": scores}}


def recipe(name: str, root: Path, runs: Path) -> Figures:
    folder = runs / f"{name}-mini"
    options = {"preset": "mini", "vocab_size": 8192, "time": "4m"} | RECIPES[name]
    run = bertsmith.pretrain(root / "enwiki/train", folder, **options).run
    figures = {"tokens": run["tokens"], "mlm_loss": run["metrics"]["mlm_loss"]}
    return figures | fine_tuned(root, runs, folder, "sst2") | fine_tuned(root, runs, folder, "chemprot")


def loss_after(root: Path, _: Path, **options: Any) -> Figures:
    """Scored only at the end, because the large shapes are slow to score."""
    source = open_source(root / "enwiki/train", None, ReadOptions())
    run = PretrainJob(PretrainOptions(vocab_size=8192, **options), Hardware.choose(None, "auto"), source).set_up()
    trainer, progress = run.trainer, run.trainer.progress
    while trainer.budget.spent(progress) < 1:
        trainer.step()
    return {"tokens": progress.tokens, "seconds": progress.seconds} | run.objective.validate(progress, quick=False)


LINES: dict[str, Callable[[Path, Path], Figures]] = {
    **{f"{name}_mini": partial(recipe, name) for name in RECIPES},
    "mini_3M": partial(loss_after, preset="mini", tokens=3_000_000),
    "small_1M": partial(loss_after, preset="small", tokens=1_000_000),
    "base_150k": partial(loss_after, preset="base", tokens=150_000),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("runs", type=Path)
    parser.add_argument("lines", nargs="*", help=f"by default all: {', '.join(LINES)}")
    arguments = parser.parse_args()
    keep_freed_memory()
    torch.set_num_threads(1)
    arguments.runs.mkdir(parents=True, exist_ok=True)
    for name in arguments.lines or LINES:
        figures = json.dumps(LINES[name](arguments.data, arguments.runs), default=float)
        print(name, json.loads(figures, parse_float=lambda number: round(float(number), 4)), flush=True)


if __name__ == "__main__":
    main()
