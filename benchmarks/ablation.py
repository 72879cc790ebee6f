"""The ablations of the BERT paper's sections 5.1 and 5.3, at the size of `tiny` with a vocabulary of 8,192.

    python benchmarks/ablation.py DATA RUNS

Each model is pre-trained on 3M tokens of Wikipedia, on one thread, and fine-tuned for 6 epochs of `chemprot` and
8 of `wnut17`. A seed covers both stages. Each variant's learning rate is the best of three on the first seed's
validation rows, which also choose each run's epoch. The scores are on the test files.

- Left to right is GPT's objective on the same network and examples, and stays causal when fine-tuned. It represents
  a text by its last token and a word by its last piece. It trains on nearly every token, and the others on 30%.
- Frozen is the feature-based approach of `--freeze`, as in ELMo.
- No pre-training starts from random weights, without the word vectors of `--recipe fast`.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import mean, stdev
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from common import SETS, argument_parser, keep_freed_memory
from left_to_right import CausalBert, NextToken
from threadpoolctl import threadpool_limits

from bertsmith.checkpoint.folder import write_model
from bertsmith.options import PretrainOptions
from bertsmith.pretraining.initialization import HiddenLayout, init_neighbour_heads
from bertsmith.pretraining.run import build_trainer, read_inputs, tokenize_and_split
from bertsmith.runtime.hardware import Hardware
from bertsmith.task_table import TASKS

LENGTH = 128
# The metric that is published, and the epochs of fine-tuning.
TARGETS = {"chemprot": ("accuracy", 6), "wnut17": ("f1", 8)}
# The first of each is `finetune`'s default for this shape.
RATES, FROZEN_RATES = (3.4e-4, 1e-3, 3e-3), (1e-3, 3e-3, 1e-2)
Figures = dict[str, Any]


class Variant(NamedTuple):
    objective: str  # one of `pretrain`'s, left-to-right or none
    freeze: bool = False


VARIANTS = {
    "BERT": Variant("mlm+nsp"),
    "No next sentence": Variant("mlm"),
    "Left to right, no next sentence": Variant("left-to-right"),
    "BERT, frozen": Variant("mlm+nsp", freeze=True),
    "No pre-training": Variant("none"),
}


def hardware() -> Hardware:
    return Hardware.for_training("cpu", "auto")


@contextmanager
def causal_models() -> Iterator[None]:
    """Inside the block, every model that is loaded is causal, and its heads read the last token."""
    tasks = {
        "classify": replace(TASKS["classify"], implementation="left_to_right:ClassifyAtTheEnd"),
        "tag": replace(TASKS["tag"], implementation="left_to_right:TagAtTheEnd"),
    }
    with patch("bertsmith.nn.bert.Bert", CausalBert), patch.dict(TASKS, tasks):
        yield


@dataclass(frozen=True)
class Bench:
    data: Path
    runs: Path
    tokens: int

    def cached(self, name: str, measure: Callable[[], Figures]) -> Figures:
        path = self.runs / f"{name}.json"
        if not path.exists():
            path.write_text(json.dumps(measure(), default=float))
        return json.loads(path.read_text())

    def model(self, objective: str, seed: int) -> tuple[Path, Figures]:
        folder = self.runs / f"{objective}-{self.tokens}-{seed}"
        return folder, self.cached(folder.name, lambda: self._pretrain(objective, seed, folder))

    def _pretrain(self, name: str, seed: int, folder: Path) -> Figures:
        options = PretrainOptions(
            self.data / "enwiki/train",
            preset="tiny",
            vocab_size=8192,
            tokens=self.tokens,
            objective="mlm+nsp" if name == "mlm+nsp" else "mlm",
            recipe="paper" if name == "none" else "fast",  # whose starting weights already know the corpus
            seed=seed,
        )
        inputs = read_inputs(options)
        trainer, objective = build_trainer(options, hardware(), inputs, tokenize_and_split(options, inputs))
        model = objective.model
        if name == "left-to-right":
            # Heads that start by looking ahead would be wasted on it.
            layout = HiddenLayout(model.network.config)
            init_neighbour_heads(model.network.bert, layout, offsets=(-1, -2, -3, -4))
            model.network.bert = CausalBert.sharing(model.network.bert)
            trainer.objective = NextToken(objective, hardware())
        folder.mkdir(exist_ok=True)
        if name != "none":
            trainer.fit(lambda: None, folder)
        write_model(folder, replace(model, positions=LENGTH))
        return {"tokens": trainer.progress.tokens} | trainer.metrics

    def scores(self, variant: Variant, target: str, seed: int, lr: float) -> Figures:
        folder = self.model(variant.objective, seed)[0]
        name = f"{folder.name}{'-frozen' * variant.freeze}-{target}-{lr:g}"
        return self.cached(name, lambda: self._finetune(variant, folder, target, seed, lr))

    def _finetune(self, variant: Variant, folder: Path, target: str, seed: int, lr: float) -> Figures:
        splits = SETS[target]
        metric, epochs = TARGETS[target]
        direction = causal_models() if variant.objective == "left-to-right" else nullcontext()
        with direction, TemporaryDirectory() as output:
            tuned = splits.finetune(
                self.data, Path(output), folder, freeze=variant.freeze, epochs=epochs, lr=lr, seed=seed
            )
            report = tuned.evaluate(self.data / splits.test)
        return {"valid": tuned.run["metrics"][metric], "test": report["metrics"][metric], "lr": lr}

    def result(self, variant: Variant, target: str, seed: int) -> Figures:
        trials = [self.scores(variant, target, 0, lr) for lr in (FROZEN_RATES if variant.freeze else RATES)]
        return self.scores(variant, target, seed, max(trials, key=lambda trial: trial["valid"])["lr"])


def spread(values: list[float]) -> str:
    return f"{mean(values):.3f}" + (f" ± {stdev(values):.3f}" if len(values) > 1 else "")


def report(bench: Bench, seeds: list[int]) -> None:
    for name, variant in VARIANTS.items():
        cells = [name]
        for target in TARGETS:
            runs = [bench.result(variant, target, seed) for seed in seeds]
            tests = [run["test"] for run in runs]
            cells.append(f"{spread(tests)} ({min(tests):.3f} to {max(tests):.3f}) at {runs[0]['lr']:g}")
        models = [bench.model(variant.objective, seed)[1] for seed in seeds]
        cells.append(", ".join(f"{key} {spread([model[key] for model in models])}" for key in models[0]))
        print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argument_parser(__doc__, "data", "runs")
    parser.add_argument("--tokens", type=int, default=3_000_000, help="of each pre-training")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments = parser.parse_args()
    keep_freed_memory()
    torch.set_num_threads(1)
    threadpool_limits(1)  # NumPy's, which the word vectors use
    arguments.runs.mkdir(parents=True, exist_ok=True)
    bench = Bench(arguments.data, arguments.runs, arguments.tokens)
    for seed in arguments.seeds:
        for variant in VARIANTS.values():
            for target in TARGETS:
                bench.result(variant, target, seed)
    print(f"On {hardware()}.\n\n| Model | {' | '.join(TARGETS)} | Pre-training |\n" + "|---" * 4 + "|")
    report(bench, arguments.seeds)


if __name__ == "__main__":
    main()
