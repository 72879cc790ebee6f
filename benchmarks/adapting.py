"""Whether more pre-training on a field's text helps a public model at a task in that field: BERT-Tiny on ChemProt.

    python benchmarks/adapting.py DATA RUNS [LINE...] [--seeds N...]

DATA holds the data sets, and RUNS keeps the models, so a stopped line resumes. Each model is adapted once, and then
fine-tuned with default settings for each seed. The dev file chooses the epoch, and is the one to compare lines on.
"""

import argparse
from collections import Counter
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import mean
from typing import Any

from finetune import SETS, TINY

import bertsmith
from bertsmith.cli.main import keep_freed_memory
from bertsmith.data.sources import open_source
from bertsmith.options import ReadOptions

CHEMPROT = SETS["chemprot"]
TOKENS = "1.5M"
# About a quarter of the mixed text.
REPLAYED_PARAGRAPHS = 2200


def abstracts(root: Path) -> list[str]:
    """Those of ChemProt's training file, and some on other medical topics."""
    columns = {"chemprot_training_abstracts.tsv": "3", "medical_tc_test.csv.gz": "medical_abstract"}
    texts = []
    for name, column in columns.items():
        source = open_source(root / "biomed_unlabelled" / name, None, ReadOptions(text_column=column))
        texts += [passage.text for passage in source.passages(Counter())]
    return texts


def abstracts_and_wikipedia(root: Path) -> list[str]:
    source = open_source(root / "enwiki/train", None, ReadOptions())
    return abstracts(root) + [passage.text for passage in islice(source.passages(Counter()), REPLAYED_PARAGRAPHS)]


def task_texts(root: Path) -> list[str]:
    return [example.texts[0] for example in CHEMPROT.read(root, CHEMPROT.train).examples]


def adapted(texts: Callable[[Path], list[str]], root: Path, folder: Path, **options: Any) -> Path:
    run = bertsmith.pretrain(texts=texts(root), output=folder, model=TINY, tokens=TOKENS, **options).run
    print(f"mlm_loss from {run['metrics_before']['mlm_loss']:.3f} to {run['metrics']['mlm_loss']:.3f}")
    return folder


LINES: dict[str, Callable[[Path, Path], Path | str]] = {
    "not_adapted": lambda root, folder: TINY,
    "abstracts": partial(adapted, abstracts),
    "lower_rate": partial(adapted, abstracts, lr=1e-4),
    "replay": partial(adapted, abstracts_and_wikipedia),
    "task_texts": partial(adapted, task_texts, objective="mlm"),
}


def accuracies(root: Path, folder: Path, model: Path | str, seed: int) -> tuple[float, float]:
    """On the dev file and on the test file."""
    tuned = bertsmith.finetune(root / CHEMPROT.train, folder, model=model, valid=root / CHEMPROT.valid, seed=seed)
    return tuned.run["metrics"]["accuracy"], tuned.evaluate(root / CHEMPROT.test)["metrics"]["accuracy"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("runs", type=Path)
    parser.add_argument("lines", nargs="*", help=f"by default all: {', '.join(LINES)}")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    arguments = parser.parse_args()
    keep_freed_memory()
    root, runs = arguments.data, arguments.runs
    runs.mkdir(parents=True, exist_ok=True)
    for name in arguments.lines or LINES:
        model = LINES[name](root, runs / name)
        by_seed = [accuracies(root, runs / f"{name}-{seed}", model, seed) for seed in arguments.seeds]
        for split, scores in zip(("dev", "test"), zip(*by_seed, strict=True), strict=True):
            print(name, split, round(mean(scores), 4), [round(score, 4) for score in scores], flush=True)


if __name__ == "__main__":
    main()
