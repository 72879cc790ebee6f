"""Fine-tuning with default settings on public data: a line for each figure in docs/figures-accuracy.md.

    python benchmarks/finetune.py DATA RUNS [LINE...]

DATA holds the data sets, and RUNS keeps the models, so a stopped line resumes. A score is never on rows that chose
the epoch: where a set has no test split, the validation rows come out of its training file.
"""

import argparse
import gzip
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from scipy.stats import spearmanr

import bertsmith
from bertsmith.cli.main import keep_freed_memory
from bertsmith.data.labelled import Dataset, read_dataset
from bertsmith.data.tables.roles import ColumnSchema
from bertsmith.options import ReadOptions

TINY, MINILM = "google/bert_uncased_L-2_H-128_A-2", "sentence-transformers/all-MiniLM-L6-v2"
BASE, CHINESE = "google-bert/bert-base-uncased", "google-bert/bert-base-chinese"
NER = "dslim/bert-base-NER"


@dataclass(frozen=True)
class Data:
    train: str
    valid: str | None
    test: str
    options: dict[str, Any] = field(default_factory=dict)

    def read(self, root: Path, split: str) -> Dataset:
        return read_dataset(root / split, None, ReadOptions(), ColumnSchema(self.options.get("task")))


STSB = Data("stsb/sts-train.csv", "stsb/sts-dev.csv", "stsb/sts-test.csv", {"task": "regress"})
SETS = {
    "mrpc": Data("mrpc/train.tsv", None, "mrpc/dev.tsv"),
    "resume_ner": Data(*(f"resume_ner/{split}.char.bmes" for split in ("train", "dev", "test"))),
    "chnsenticorp": Data("chnsenticorp/train.tsv.gz", None, "chnsenticorp/dev.tsv"),
    "sst2": Data("sst2/train.tsv.gz", None, "sst2/dev.tsv"),
    "chemprot": Data("chemprot/train.txt", "chemprot/dev.txt", "chemprot/test.txt"),
    "stsb": STSB,
    "wnut17": Data("wnut17/wnut17train.conll", "wnut17/emerging.dev.conll", "wnut17/emerging.test.annotated"),
    "goemotions": Data("goemotions/train.tsv.gz", None, "goemotions/dev.tsv"),
    "squad1": Data("squad1/du-split-test-v1.1.json.gz", None, "squad1/dev-v1.1.json.gz"),
    "codah": Data("codah/fold_0/train.tsv", None, "codah/fold_0/dev.tsv"),
    "similarity": replace(STSB, options={"task": "similarity"}),
}
SQUAD2 = "squad2/dev-v2.0-cs224n-half.json.gz"
Figures = dict[str, Any]


def tuned(root: Path, runs: Path, data: Data, model: str | Path, **options: Any) -> tuple[bertsmith.Model, Figures]:
    name = "-".join([Path(data.train).parts[0], Path(model).name, *data.options.get("task", "").split(), *options])
    valid = data.valid and root / data.valid
    result = bertsmith.finetune(root / data.train, runs / name, model=model, valid=valid, **data.options, **options)
    report, run = result.evaluate(root / data.test), result.run or {}
    parts = report["labels"] if report["task"] == "qa" else {}
    figures = {"bertsmith": report["metrics"], **parts, report["baseline"]["name"]: report["baseline"]["metrics"]}
    return result, figures | {"epochs": run["epochs"], "kept": run["best_epoch"]}


def plain(name: str, model: str, root: Path, runs: Path, **options: Any) -> Figures:
    return tuned(root, runs, SETS[name], model, **options)[1]


def beside_trainer(name: str, model: str, root: Path, runs: Path) -> Figures:
    """The peer trains on the whole training file, for as many epochs."""
    from trainer_peer import score_trainer

    data, figures = SETS[name], plain(name, model, root, runs)
    kept = runs / f"{name}-{Path(model).name}-trainer-{figures['epochs']:g}.json"
    if not kept.exists():
        train, test = data.read(root, data.train), data.read(root, data.test)
        kept.write_text(json.dumps(score_trainer(model, train, test, figures["epochs"]), default=float))
    return figures | {"Trainer": json.loads(kept.read_text())}


def similarity(root: Path, runs: Path) -> Figures:
    pairs = SETS["similarity"].read(root, STSB.test).examples
    answers = bertsmith.load(TINY).predict([{"text": a, "pair": b} for (a, b), _ in pairs], task="similarity")
    before = spearmanr([answer["similarity"] for answer in answers], [pair.label for pair in pairs]).statistic
    return plain("similarity", TINY, root, runs) | {"untrained": {"spearman": before}}


def squad2(model: str, root: Path, runs: Path) -> Figures:
    """There is only a dev file, so every fourth article is set aside to score on.

    Its questions are too few to learn reading from, so the model learns `squad1` first.
    """
    articles = json.loads(gzip.decompress((root / SQUAD2).read_bytes()))["data"]
    for split, held_out in (("train", False), ("test", True)):
        chosen = [article for index, article in enumerate(articles) if (index % 4 == 3) == held_out]
        (runs / f"squad2-{split}.json").write_text(json.dumps({"data": chosen}))
    tuned(root, runs, SETS["squad1"], model)
    data = Data("squad2-train.json", None, "squad2-test.json")
    return tuned(runs, runs, data, runs / f"squad1-{Path(model).name}")[1]


def hub_squad2(root: Path, runs: Path) -> Figures:
    report = bertsmith.load("deepset/bert-base-cased-squad2").evaluate(root / SQUAD2)
    return {"bertsmith": report["metrics"], **report["labels"]}


def hub_ner(root: Path, runs: Path) -> Figures:
    """A tagger of CoNLL-2003 on `wnut17`, beside `transformers` on each word's first piece."""
    from trainer_peer import score_first_pieces

    types = {"person": "PER", "location": "LOC", "corporation": "ORG", "group": "ORG"}
    sentences = []
    for block in re.split(r"\n\s*\n", (root / SETS["wnut17"].test).read_text("utf-8").strip()):
        words, tags = zip(*(line.split("\t") for line in block.split("\n")), strict=True)
        tags = [tag[:2] + types[tag[2:]] if tag[2:] in types else "O" for tag in tags]
        sentences.append({"tokens": list(words), "ner_tags": tags})
    model = bertsmith.load(NER, precision="fp32")
    raw = model.predict("R. Kennedy spoke at the U.N. about trans-Atlantic trade.")["entities"]
    return {
        "bertsmith": model.evaluate(rows=sentences)["metrics"],
        "transformers": score_first_pieces(NER, sentences),
        "raw": [f"{entity['text']} ({entity['label']})" for entity in raw],
    }


LINES: dict[str, Callable[[Path, Path], Figures]] = {
    "mrpc": partial(plain, "mrpc", BASE),
    "mrpc_roberta": partial(plain, "mrpc", "FacebookAI/roberta-base"),
    "mrpc_modernbert": partial(plain, "mrpc", "answerdotai/ModernBERT-base"),
    "resume_ner": partial(plain, "resume_ner", CHINESE),
    "sst2": partial(plain, "sst2", TINY),
    **{name: partial(beside_trainer, name, TINY) for name in ("chemprot", "stsb", "wnut17", "goemotions")},
    "squad1": partial(plain, "squad1", TINY),
    "squad2": partial(squad2, MINILM),
    "squad2_tiny": partial(squad2, TINY),
    "codah": partial(plain, "codah", MINILM),
    "similarity": similarity,
    "freeze": partial(plain, "chemprot", TINY, freeze=True),
    "hub_squad2": hub_squad2,
    "hub_ner": hub_ner,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("runs", type=Path)
    parser.add_argument("lines", nargs="*", help=f"by default all: {', '.join(LINES)}")
    arguments = parser.parse_args()
    keep_freed_memory()
    arguments.runs.mkdir(parents=True, exist_ok=True)
    for name in arguments.lines or LINES:
        figures = json.dumps(LINES[name](arguments.data, arguments.runs), default=float)
        print(name, json.loads(figures, parse_float=lambda number: round(float(number), 4)), flush=True)


if __name__ == "__main__":
    main()
