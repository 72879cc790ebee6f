"""What pre-trained models are worth: their scores after fine-tuning with default settings.

    python benchmarks/downstream.py DATA RUNS MODEL... [--sets NAME...] [--seeds N...] [--valid]

DATA holds the data sets. RUNS keeps each score, so a stopped benchmark goes on, and several can share the work.
A score is on the test file, or on dev where there is none, and never on the rows that chose the epoch.
`--valid` scores on just those rows, and is for choosing between settings.
"""

import argparse
import json
import shutil
from pathlib import Path
from statistics import mean

from finetune import SETS

import bertsmith
from bertsmith.cli.main import keep_freed_memory

METRICS = {
    "chemprot": "accuracy",
    "wnut17": "f1",
    "sst2": "accuracy",
    "stsb": "spearman",
    "mrpc": "accuracy",
    "squad1": "f1",
    "chnsenticorp": "accuracy",
    "resume_ner": "f1",
}
ENGLISH = list(METRICS)[:6]


def score(root: Path, runs: Path, model: str, name: str, seed: int, on_valid: bool) -> float:
    folder = runs / f"{Path(model).name}-{name}-{seed}"
    kept = folder.with_name(f"{folder.name}{'-valid' if on_valid else ''}.json")
    if not kept.exists():
        data = SETS[name]
        valid = data.valid and root / data.valid
        tuned = bertsmith.finetune(root / data.train, folder, model=model, valid=valid, seed=seed, **data.options)
        report = tuned.run if on_valid else tuned.evaluate(root / data.test)
        kept.write_text(json.dumps(report["metrics"]))
        shutil.rmtree(folder)
    return json.loads(kept.read_text())[METRICS[name]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("runs", type=Path)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--sets", nargs="+", choices=list(METRICS), default=ENGLISH)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--valid", action="store_true")
    arguments = parser.parse_args()
    keep_freed_memory()
    arguments.runs.mkdir(parents=True, exist_ok=True)
    for model in arguments.models:
        for name in arguments.sets:
            scores = [
                score(arguments.data, arguments.runs, model, name, seed, arguments.valid)
                for seed in arguments.seeds
            ]
            print(model, name, round(mean(scores), 4), [round(one, 4) for one in scores], flush=True)


if __name__ == "__main__":
    main()
