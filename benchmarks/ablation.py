"""The comparisons of the BERT paper's sections 5.1 and 5.3, at the size of `tiny`, for docs/figures-recipe.md.

    python benchmarks/ablation.py DATA RUNS

DATA holds the data sets, and RUNS keeps the models and scores, so a stopped benchmark goes on. It runs on one
thread. A seed covers both pre-training and fine-tuning. Each line's learning rate is the best of three on the first
seed's validation rows, which also choose each run's epoch. The scores are on the test files.
"""

import argparse
import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import mean, stdev
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from finetune import SETS
from left_to_right import CausalBert, ClassifyAtTheEnd, NextToken, TagAtTheEnd
from recipe import hardware, on_one_thread

from bertsmith.checkpoint.folder import write_model
from bertsmith.data.sources import open_source
from bertsmith.finetuning.run import FinetuneJob
from bertsmith.inference.engine import Engine
from bertsmith.options import ReadOptions
from bertsmith.pretraining.initialization import Dimensions, start_reading_neighbours
from bertsmith.pretraining.recipes import PretrainOptions
from bertsmith.pretraining.run import PretrainJob
from bertsmith.training.labels import read_like
from bertsmith.training.tuning import TuningOptions

LENGTH = 128
# The metric that is published, and the epochs of fine-tuning.
TARGETS = {"chemprot": ("accuracy", 6), "wnut17": ("f1", 8)}
# The first of each is `finetune`'s default for this shape.
RATES, FROZEN_RATES = (3.4e-4, 1e-3, 3e-3), (1e-3, 3e-3, 1e-2)
Figures = dict[str, Any]


class Line(NamedTuple):
    objective: str  # one of `pretrain`'s, left-to-right or none
    freeze: bool = False


LINES = {
    "BERT": Line("mlm+nsp"),
    "No next sentence": Line("mlm"),
    "Left to right, no next sentence": Line("left-to-right"),
    "BERT, frozen": Line("mlm+nsp", freeze=True),
    "No pre-training": Line("none"),
}


@dataclass(frozen=True)
class Bench:
    data: Path
    runs: Path
    tokens: int

    def kept(self, name: str, measure: Callable[[], Figures]) -> Figures:
        path = self.runs / f"{name}.json"
        if not path.exists():
            path.write_text(json.dumps(measure(), default=float))
        return json.loads(path.read_text())

    def model(self, objective: str, seed: int) -> tuple[Path, Figures]:
        folder = self.runs / f"{objective}-{self.tokens}-{seed}"
        return folder, self.kept(folder.name, lambda: self._pretrain(objective, seed, folder))

    def _pretrain(self, name: str, seed: int, folder: Path) -> Figures:
        options = PretrainOptions(
            preset="tiny",
            vocab_size=8192,
            tokens=self.tokens,
            objective="mlm+nsp" if name == "mlm+nsp" else "mlm",
            recipe="paper" if name == "none" else "fast",  # whose starting weights already know the corpus
            seed=seed,
        )
        source = open_source(self.data / "enwiki/train", None, ReadOptions())
        run = PretrainJob(options, hardware(), source).set_up()
        trainer, objective = run.trainer, run.objective
        model = objective.start
        if name == "left-to-right":
            # Heads that start by looking ahead would be wasted on it.
            dimensions = Dimensions(model.network.config)
            start_reading_neighbours(model.network.bert, dimensions, offsets=(-1, -2, -3, -4))
            model.network.bert = CausalBert.sharing(model.network.bert)
            trainer = replace(trainer, objective=NextToken(objective))
        folder.mkdir(exist_ok=True)
        if name != "none":
            trainer.run(lambda finished: None, folder)
        write_model(folder, replace(model, positions=LENGTH))
        return {"tokens": trainer.progress.tokens} | trainer.metrics

    def scores(self, line: Line, target: str, seed: int, lr: float) -> Figures:
        folder = self.model(line.objective, seed)[0]
        name = f"{folder.name}{'-frozen' * line.freeze}-{target}-{lr:g}"
        return self.kept(name, lambda: self._finetune(line, folder, target, seed, lr))

    def _finetune(self, line: Line, folder: Path, target: str, seed: int, lr: float) -> Figures:
        files, (metric, epochs), reading = SETS[target], TARGETS[target], ReadOptions()
        options = TuningOptions(freeze=line.freeze, epochs=epochs, lr=lr, seed=seed)
        train = files.read(self.data, files.train)
        job = FinetuneJob.read(options, hardware(), train, self.data / files.valid, reading, folder)
        if line.objective == "left-to-right":
            network = job.start.model.network
            network.bert = CausalBert.sharing(network.bert)
            job.task_type = ClassifyAtTheEnd if train.task == "classify" else TagAtTheEnd
        run = job.set_up()
        trainer, objective = run.trainer, run.objective
        with TemporaryDirectory() as curves:
            trainer.run(lambda finished: None, Path(curves))
        task, test = objective.task, read_like(self.data / files.test, reading, train.layout, job.head.labels)
        report = task.evaluate(test.examples, Engine(task.model, job.hardware, None).ask)
        return {"valid": trainer.metrics[metric], "test": report["metrics"][metric], "lr": lr}

    def result(self, line: Line, target: str, seed: int) -> Figures:
        trials = [self.scores(line, target, 0, lr) for lr in (FROZEN_RATES if line.freeze else RATES)]
        return self.scores(line, target, seed, max(trials, key=lambda trial: trial["valid"])["lr"])


def spread(values: list[float]) -> str:
    return f"{mean(values):.3f}" + (f" ± {stdev(values):.3f}" if len(values) > 1 else "")


def report(bench: Bench, seeds: list[int]) -> None:
    for name, line in LINES.items():
        cells = [name]
        for target in TARGETS:
            runs = [bench.result(line, target, seed) for seed in seeds]
            tests = [run["test"] for run in runs]
            cells.append(f"{spread(tests)} ({min(tests):.3f} to {max(tests):.3f}) at {runs[0]['lr']:g}")
        models = [bench.model(line.objective, seed)[1] for seed in seeds]
        cells.append(", ".join(f"{key} {spread([model[key] for model in models])}" for key in models[0]))
        print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("runs", type=Path)
    parser.add_argument("--tokens", type=int, default=3_000_000, help="of each pre-training")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments = parser.parse_args()
    on_one_thread()
    arguments.runs.mkdir(parents=True, exist_ok=True)
    bench = Bench(arguments.data, arguments.runs, arguments.tokens)
    for seed in arguments.seeds:
        for line in LINES.values():
            for target in TARGETS:
                bench.result(line, target, seed)
    print(f"On {hardware()}.\n\n| Model | {' | '.join(TARGETS)} | Pre-training |\n" + "|---" * 4 + "|")
    report(bench, arguments.seeds)


if __name__ == "__main__":
    main()
