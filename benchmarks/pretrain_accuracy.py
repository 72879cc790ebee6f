"""The scores of pre-trained models after fine-tuning with the default settings.

    python benchmarks/pretrain_accuracy.py DATA RUNS MODEL... [--sets NAME...] [--seeds N...] [--valid]

A score is on the test file, or on dev where there is none, and never on the rows that chose the epoch. `--valid`
scores on just those rows, and is for choosing between settings. RUNS keeps each score, so several processes can
share the work. Seeds alone move `wnut17` by up to 0.03.

These changes to the recipe gained nothing, by held-out loss and on dev files, mostly in short runs:

- heads that start by copying what followed a repeated word;
- a masking rate that falls from 45% to 15%, and a learning rate of 1.6e-3;
- for `wnut17`: predicting capitals, never replacing a token by a random one, and drawing those by frequency.

A growing batch or length, and ModernBERT's block, have not been tried.
"""

import json
import shutil
from pathlib import Path
from statistics import mean

from common import SETS, argument_parser, keep_freed_memory

METRICS = {
    "chemprot": "accuracy",
    "wnut17": "f1",
    "sst2": "accuracy",
    "stsb": "spearman",
    "mrpc": "accuracy",
    "squad1": "f1",
    "resume_ner": "f1",
}
ENGLISH = [name for name in METRICS if name != "resume_ner"]


def score(data: Path, runs: Path, model: str, name: str, seed: int, on_valid: bool) -> float:
    folder = runs / f"{Path(model).name}-{name}-{seed}"
    saved = folder.with_name(f"{folder.name}{'-valid' if on_valid else ''}.json")
    if not saved.exists():
        tuned = SETS[name].finetune(data, folder, model, seed=seed)
        report = tuned.run if on_valid else tuned.evaluate(data / SETS[name].test)
        saved.write_text(json.dumps(report["metrics"]))
        shutil.rmtree(folder)
    return json.loads(saved.read_text())[METRICS[name]]


def main() -> None:
    parser = argument_parser(__doc__, "data", "runs")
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
