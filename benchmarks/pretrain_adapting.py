"""Domain adaptation: whether more pre-training on biomedical text helps BERT-Tiny on ChemProt.

    python benchmarks/pretrain_adapting.py DATA RUNS [EXPERIMENT...] [--seeds N...]

Each model is adapted once, and then fine-tuned with the default settings for each seed. The dev file chooses the
epoch, so compare the experiments on it. The loss is on held-out text of the kind that the model is adapted on, so
it cannot be compared between kinds.
"""

import csv
import json
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import mean

from common import SETS, TINY, argument_parser, keep_freed_memory, read_lines
from readers import read_corpus

import bertsmith

CHEMPROT = SETS["chemprot"]
TOKENS = "1.5M"
WIKIPEDIA_PARAGRAPHS = 2200  # about a quarter of the mixed text


def abstracts(data: Path) -> list[str]:
    """The abstracts of ChemProt's training file, and some on other medical topics."""
    folder = data / "biomed_unlabelled"
    own = [line.split("\t")[2] for line in read_lines(folder / "chemprot_training_abstracts.tsv")]
    others = [row["medical_abstract"] for row in csv.DictReader(read_lines(folder / "medical_tc_test.csv"))]
    return own + others


def abstracts_and_wikipedia(data: Path) -> list[str]:
    return [*abstracts(data), *islice(read_corpus(data / "enwiki/train"), WIKIPEDIA_PARAGRAPHS)]


def task_texts(data: Path) -> list[str]:
    return [json.loads(line)["text"] for line in read_lines(data / CHEMPROT.train)]


def adapt(read_texts: Callable[[Path], list[str]], data: Path, folder: Path, **options) -> Path:
    run = bertsmith.pretrain(texts=read_texts(data), output=folder, model=TINY, tokens=TOKENS, **options).run
    print(f"mlm_loss from {run['metrics_before']['mlm_loss']:.3f} to {run['metrics']['mlm_loss']:.3f}")
    return folder


EXPERIMENTS: dict[str, Callable[[Path, Path], Path | str]] = {
    "not_adapted": lambda data, folder: TINY,
    "abstracts": partial(adapt, abstracts),
    "lower_rate": partial(adapt, abstracts, lr=1e-4),
    "replay": partial(adapt, abstracts_and_wikipedia),
    "task_texts": partial(adapt, task_texts, objective="mlm"),
}


def dev_and_test_accuracy(data: Path, folder: Path, model: Path | str, seed: int) -> tuple[float, float]:
    tuned = CHEMPROT.finetune(data, folder, model, seed=seed)
    return tuned.run["metrics"]["accuracy"], tuned.evaluate(data / CHEMPROT.test)["metrics"]["accuracy"]


def main() -> None:
    parser = argument_parser(__doc__, "data", "runs")
    parser.add_argument("experiments", nargs="*", help=f"by default all: {', '.join(EXPERIMENTS)}")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    arguments = parser.parse_args()
    keep_freed_memory()
    data, runs = arguments.data, arguments.runs
    runs.mkdir(parents=True, exist_ok=True)
    for name in arguments.experiments or EXPERIMENTS:
        model = EXPERIMENTS[name](data, runs / name)
        by_seed = [dev_and_test_accuracy(data, runs / f"{name}-{seed}", model, seed) for seed in arguments.seeds]
        for split, scores in zip(("dev", "test"), zip(*by_seed, strict=True), strict=True):
            print(name, split, round(mean(scores), 4), [round(score, 4) for score in scores], flush=True)


if __name__ == "__main__":
    main()
