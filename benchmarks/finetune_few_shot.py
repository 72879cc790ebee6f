"""Few-shot fine-tuning, and finding wrong labels.

    python benchmarks/finetune_few_shot.py DATA EXPERIMENT [--draws N...] [--setfit PYTHON]

Each draw takes its rows at random from the training file, trains with the defaults, and scores on the test file.
The labels of `trec` and `sst2` are numbers, so their names teach nothing. The probe is scikit-learn's logistic
regression on the frozen encoder's normalised embeddings.

Seconds are processor time, so run it with OMP_NUM_THREADS=1. They cover loading, training and saving, and for
bertsmith also the cross-validation, the probe and the report.
"""

import argparse
import json
import subprocess
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from random import Random
from statistics import fmean

from common import (
    CHINESE,
    MINILM,
    Rows,
    argument_parser,
    labels,
    read_rows,
    texts,
)
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import normalize

import bertsmith

# The model, and the rows for each label.
TRAINED = {
    "banking77": (MINILM, 10),
    "trec": (MINILM, 8),
    "sst2": (MINILM, 8),
    "zh_news": (CHINESE, 8),
}
AUDITED_ROWS, WRONG_ROWS = 2000, 100


def draw(rows: Rows, per_label: int, seed: int) -> Rows:
    by_label = defaultdict(list)
    for row in rows:
        by_label[row["label"]].append(row)
    random = Random(seed)
    return [row for label in sorted(by_label) for row in random.sample(by_label[label], per_label)]


class Training:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments = arguments
        self.model, self.per_label = TRAINED[arguments.experiment]
        self.pool = self._read("train")
        self.test = self._read("test")
        if arguments.test_rows:
            self.test = Random(0).sample(self.test, arguments.test_rows)
        self.encoder = bertsmith.load(self.model)
        self.test_vectors = normalize(self.encoder.embed(texts(self.test)))
        if arguments.experiment in ("trec", "sst2"):
            with tempfile.TemporaryDirectory() as folder:  # so that no import is timed
                bertsmith.finetune(
                    rows=draw(self.pool, self.per_label, 0), output=folder, model=self.model, steps=1
                )

    def _read(self, split: str) -> Rows:
        rows = read_rows(self.arguments.data, self.arguments.experiment, split)
        return [row | {"text": row["text"][: self.arguments.characters]} for row in rows]

    def __call__(self, seed: int) -> dict[str, float]:
        train = draw(self.pool, self.per_label, seed)
        # The news has one file, so its test rows are those that were not drawn.
        kept = [n for n, row in enumerate(self.test) if self.arguments.experiment != "zh_news" or row not in train]
        test = [self.test[n] for n in kept]
        probe = LogisticRegression(C=100, max_iter=300)
        probe.fit(normalize(self.encoder.embed(texts(train))), labels(train))
        figures = {"probe": probe.score(self.test_vectors[kept], labels(test))}
        with tempfile.TemporaryDirectory() as folder:
            output = Path(self.arguments.keep or folder, f"{self.arguments.experiment}-{seed}")
            started = time.process_time()
            model = bertsmith.finetune(rows=train, output=output, model=self.model, seed=seed)
            figures["seconds"] = time.process_time() - started
            figures["cross_validated"] = model.run["metrics"]["accuracy"]
            figures |= self._scores(model, test)
            if self.arguments.setfit:
                figures |= self._setfit(train, test, seed, Path(folder))
        return figures

    def _scores(self, model: bertsmith.Model, test: Rows) -> dict[str, float]:
        results = model.predict(texts(test))
        right = [result["label"] == row["label"] for result, row in zip(results, test, strict=True)]
        scores = [result["score"] for result in results]
        gaps = defaultdict(float)
        for score, is_right in zip(scores, right, strict=True):
            gaps[min(int(10 * score), 9)] += score - is_right
        figures = {"accuracy": fmean(right), "ece": sum(map(abs, gaps.values())) / len(test)}
        if self.arguments.experiment == "banking77":
            others = [
                result["score"] for result in model.predict(texts(read_rows(self.arguments.data, "trec", "test")))
            ]
            figures["auroc"] = roc_auc_score([1] * len(scores) + [0] * len(others), scores + others)
        return figures

    def _setfit(self, train: Rows, test: Rows, seed: int, folder: Path) -> dict[str, float]:
        files = [folder / "train.json", folder / "test.json"]
        for file, rows in zip(files, (train, test), strict=True):
            file.write_text(json.dumps(rows), "utf-8")
        command = [
            self.arguments.setfit,
            Path(__file__).parent / "baselines/run_setfit.py",
            self.model,
            *files,
            str(seed),
        ]
        done = subprocess.run(command, stdout=subprocess.PIPE, encoding="utf-8", check=True)
        return json.loads(done.stdout.splitlines()[-1])


def audit(data: Path, seed: int) -> dict[str, float]:
    random = Random(seed)
    rows = random.sample(read_rows(data, "banking77", "train"), AUDITED_ROWS)
    names = sorted(set(labels(rows)))
    truths = {number: rows[number]["label"] for number in random.sample(range(AUDITED_ROWS), WRONG_ROWS)}
    for number, truth in truths.items():
        rows[number] = rows[number] | {"label": random.choice([name for name in names if name != truth])}
    started = time.process_time()
    suspects = bertsmith.audit(rows=rows, model=MINILM)
    seconds = time.process_time() - started
    found = [suspect for suspect in suspects[:WRONG_ROWS] if suspect["row"] in truths]
    corrected = fmean(suspect["suggested"] == truths[suspect["row"]] for suspect in found)
    return {"found": len(found) / WRONG_ROWS, "corrected": corrected, "listed": len(suspects), "seconds": seconds}


def main() -> None:
    parser = argument_parser(__doc__, "data")
    parser.add_argument("experiment", choices=[*TRAINED, "audit"])
    parser.add_argument("--draws", type=int, nargs="+", default=range(5), help="their seeds")
    parser.add_argument("--setfit", metavar="PYTHON", help="of an environment that has setfit")
    parser.add_argument("--characters", type=int, help="cut each text to this many")
    parser.add_argument("--test-rows", type=int, help="score on a sample of this many")
    parser.add_argument("--keep", metavar="FOLDER", help="for the models, so that a stopped draw resumes")
    arguments = parser.parse_args()

    measure = Training(arguments) if arguments.experiment in TRAINED else lambda seed: audit(arguments.data, seed)
    draws = []
    for seed in arguments.draws:
        draws.append(measure(seed))
        print(seed, {name: round(value, 4) for name, value in draws[-1].items()}, flush=True)
    print("mean", {name: round(fmean(figures[name] for figures in draws), 4) for name in draws[0]})


if __name__ == "__main__":
    main()
