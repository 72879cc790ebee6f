"""Fine-tuning with the default settings on public data, and the scores of two models from the hub.

    python benchmarks/finetune_accuracy.py DATA RUNS [EXPERIMENT...]

Each experiment is one run with seed 0. A score is never on the rows that chose the epoch: where a set has no test
split, it is scored on its dev file, and the validation rows come out of its training file.

`chemprot`, `stsb`, `wnut17` and `goemotions` also run `transformers`' Trainer, on the whole training file and for
as many epochs. It has the settings of `run_glue.py` (a learning rate of 2e-5, batches of 32 and length 128) or of
`run_ner.py` (5e-5 and 8). Both libraries tag each word at its first token.
"""

import json
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from common import BASE, CHINESE, MINILM, SETS, TINY, argument_parser, keep_freed_memory
from readers import read_labelled
from scipy.stats import spearmanr

import bertsmith

NER = "dslim/bert-base-NER"
Figures = dict[str, Any]


def finetune(name: str, model: str, data: Path, runs: Path, **options: Any) -> Figures:
    folder = runs / "-".join([name, Path(model).name, *options])
    tuned = SETS[name].finetune(data, folder, model, **options)
    report = tuned.evaluate(data / SETS[name].test)
    return {
        "bertsmith": report["metrics"],
        report["baseline"]["name"]: report["baseline"]["metrics"],
        "epochs": tuned.run["epochs"],
        "best_epoch": tuned.run["best_epoch"],
    }


def compare_with_trainer(name: str, model: str, data: Path, runs: Path) -> Figures:
    from baselines.trainer import score_trainer

    figures = finetune(name, model, data, runs)
    saved = runs / f"{name}-{Path(model).name}-trainer-{figures['epochs']:g}.json"
    if not saved.exists():
        splits = SETS[name]
        train = read_labelled(data / splits.train, splits.task)
        test = read_labelled(data / splits.test, splits.task)
        saved.write_text(json.dumps(score_trainer(model, train, test, figures["epochs"]), default=float))
    return figures | {"Trainer": json.loads(saved.read_text())}


def similarity(data: Path, runs: Path) -> Figures:
    examples = read_labelled(data / SETS["similarity"].test, "similarity").examples
    pairs = [{"text": example.texts[0], "pair": example.texts[1]} for example in examples]
    cosines = [result["similarity"] for result in bertsmith.load(TINY).predict(pairs, task="similarity")]
    before = spearmanr(cosines, [example.label for example in examples]).statistic
    return finetune("similarity", TINY, data, runs) | {"untrained": {"spearman": before}}


def hub_squad2(data: Path, runs: Path) -> Figures:
    model = bertsmith.load("deepset/bert-base-cased-squad2")
    report = model.evaluate(data / "squad2/dev-v2.0-cs224n-half.json.gz")
    return {"bertsmith": report["metrics"], **report["labels"]}


def hub_ner(data: Path, runs: Path) -> Figures:
    """Scores a CoNLL-2003 tagger on the types of `wnut17` that it knows, in both libraries."""
    from baselines.trainer import score_first_pieces

    types = {"person": "PER", "location": "LOC", "corporation": "ORG", "group": "ORG"}
    sentences = []
    for block in re.split(r"\n\s*\n", (data / SETS["wnut17"].test).read_text("utf-8").strip()):
        cells = [line.split("\t") for line in block.split("\n")]
        tags = [tag[:2] + types[tag[2:]] if tag[2:] in types else "O" for _, tag in cells]
        sentences.append({"tokens": [word for word, _ in cells], "ner_tags": tags})
    return {
        "bertsmith": bertsmith.load(NER, precision="fp32").evaluate(rows=sentences)["metrics"],
        "transformers": score_first_pieces(NER, sentences),
    }


EXPERIMENTS: dict[str, Callable[[Path, Path], Figures]] = {
    "mrpc": partial(finetune, "mrpc", BASE),
    "mrpc_roberta": partial(finetune, "mrpc", "FacebookAI/roberta-base"),
    "mrpc_modernbert": partial(finetune, "mrpc", "answerdotai/ModernBERT-base"),
    "resume_ner": partial(finetune, "resume_ner", CHINESE),
    **{name: partial(compare_with_trainer, name, TINY) for name in ("chemprot", "stsb", "wnut17", "goemotions")},
    "codah": partial(finetune, "codah", MINILM),
    "similarity": similarity,
    "freeze": partial(finetune, "chemprot", TINY, freeze=True),
    "hub_squad2": hub_squad2,
    "hub_ner": hub_ner,
}


def main() -> None:
    parser = argument_parser(__doc__, "data", "runs")
    parser.add_argument("experiments", nargs="*", help=f"by default all: {', '.join(EXPERIMENTS)}")
    arguments = parser.parse_args()
    keep_freed_memory()
    arguments.runs.mkdir(parents=True, exist_ok=True)
    for name in arguments.experiments or EXPERIMENTS:
        figures = json.dumps(EXPERIMENTS[name](arguments.data, arguments.runs), default=float)
        print(name, json.loads(figures, parse_float=lambda number: round(float(number), 4)), flush=True)


if __name__ == "__main__":
    main()
