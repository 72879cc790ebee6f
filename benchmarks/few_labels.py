"""Learning from a few rows a label, from the labels' names alone, and from wrong labels.

python benchmarks/few_labels.py DATA LINE [--draws N...] [--setfit PYTHON] [--characters N] [--test-rows N]

Each draw takes its rows at random from the training file, trains with the defaults, and scores on the test file.
The probe is scikit-learn's logistic regression on the frozen encoder's normalised vectors. Seconds are processor
time, so run it with OMP_NUM_THREADS=1.
"""

import argparse
import csv
import gzip
import json
import subprocess
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from random import Random
from statistics import fmean

from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import normalize

import bertsmith

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
# The model, and the rows for each label.
TRAINED = {
    "banking77": (MINILM, 10),
    "trec": (MINILM, 8),
    "sst2": (MINILM, 8),
    "zh_news": ("google-bert/bert-base-chinese", 8),
}
AUDITED_ROWS, WRONG_ROWS = 2000, 100
Rows = list[dict[str, str]]


def read(data: Path, name: str, split: str) -> Rows:
    if name == "banking77":
        with (data / f"banking77/{split}.csv").open(encoding="utf-8", newline="") as file:
            pairs = list(csv.reader(file))[1:]
    elif name == "trec":
        lines = (data / f"trec/TREC.{split}.all").read_text("latin-1").strip().split("\n")
        pairs = [line.strip().split(" ", 1)[::-1] for line in lines]
    elif name == "sst2":
        packed = (data / "sst2/train.tsv.gz").read_bytes()
        content = gzip.decompress(packed) if split == "train" else (data / "sst2/dev.tsv").read_bytes()
        pairs = [line.split("\t") for line in content.decode().splitlines()[1:]]
    else:
        content = gzip.decompress((data / "zh_news/cnews.val.txt.gz").read_bytes())
        pairs = [line.split("\t", 1)[::-1] for line in content.decode().strip().split("\n")]
    return [{"text": text, "label": label} for text, label in pairs]


def draw(rows: Rows, per_label: int, seed: int) -> Rows:
    by_label = defaultdict(list)
    for row in rows:
        by_label[row["label"]].append(row)
    random = Random(seed)
    return [row for label in sorted(by_label) for row in random.sample(by_label[label], per_label)]


def texts(rows: Rows) -> list[str]:
    return [row["text"] for row in rows]


def labels(rows: Rows) -> list[str]:
    return [row["label"] for row in rows]


class Training:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments = arguments
        self.model, self.per_label = TRAINED[arguments.line]
        self.pool = self._read("train")
        self.test = self._read("test")
        if arguments.test_rows:
            self.test = Random(0).sample(self.test, arguments.test_rows)
        self.encoder = bertsmith.load(self.model)
        self.test_vectors = normalize(self.encoder.embed(texts(self.test)))
        if arguments.line in ("trec", "sst2"):
            with tempfile.TemporaryDirectory() as folder:  # so that no import is timed
                bertsmith.finetune(
                    rows=draw(self.pool, self.per_label, 0), output=folder, model=self.model, steps=1
                )

    def _read(self, split: str) -> Rows:
        rows = read(self.arguments.data, self.arguments.line, split)
        return [row | {"text": row["text"][: self.arguments.characters]} for row in rows]

    def __call__(self, seed: int) -> dict[str, float]:
        train = draw(self.pool, self.per_label, seed)
        # The news has one file, so its test rows are those that were not drawn.
        kept = [n for n, row in enumerate(self.test) if self.arguments.line != "zh_news" or row not in train]
        test = [self.test[n] for n in kept]
        probe = LogisticRegression(C=100, max_iter=300)
        probe.fit(normalize(self.encoder.embed(texts(train))), labels(train))
        figures = {"probe": probe.score(self.test_vectors[kept], labels(test))}
        with tempfile.TemporaryDirectory() as folder:
            output = Path(self.arguments.keep or folder, f"{self.arguments.line}-{seed}")
            started = time.process_time()
            model = bertsmith.finetune(rows=train, output=output, model=self.model, seed=seed)
            figures["seconds"] = time.process_time() - started
            figures["its_own_estimate"] = model.run["metrics"]["accuracy"]
            figures |= self._scores(model, test)
            if self.arguments.setfit:
                figures |= self._setfit(train, test, seed, Path(folder))
        return figures

    def _scores(self, model: bertsmith.Model, test: Rows) -> dict[str, float]:
        answers = model.predict(texts(test))
        right = [answer["label"] == row["label"] for answer, row in zip(answers, test, strict=True)]
        scores = [answer["score"] for answer in answers]
        gaps = defaultdict(float)
        for score, is_right in zip(scores, right, strict=True):
            gaps[min(int(10 * score), 9)] += score - is_right
        figures = {"accuracy": fmean(right), "ece": sum(map(abs, gaps.values())) / len(test)}
        if self.arguments.line == "banking77":
            others = [answer["score"] for answer in model.predict(texts(read(self.arguments.data, "trec", "test")))]
            figures["auroc"] = roc_auc_score([1] * len(scores) + [0] * len(others), scores + others)
        return figures

    def _setfit(self, train: Rows, test: Rows, seed: int, folder: Path) -> dict[str, float]:
        files = [folder / "train.json", folder / "test.json"]
        for file, rows in zip(files, (train, test), strict=True):
            file.write_text(json.dumps(rows), "utf-8")
        command = [self.arguments.setfit, Path(__file__).with_name("setfit_peer.py"), self.model, *files, str(seed)]
        done = subprocess.run(command, stdout=subprocess.PIPE, encoding="utf-8", check=True)
        return json.loads(done.stdout.splitlines()[-1])


def names_alone(data: Path) -> dict[str, float]:
    test = read(data, "banking77", "test")
    answers = bertsmith.load(MINILM).predict(texts(test), choices=sorted(set(labels(test))))
    return {"accuracy": fmean(answer["label"] == row["label"] for answer, row in zip(answers, test, strict=True))}


def audit(data: Path, seed: int) -> dict[str, float]:
    random = Random(seed)
    rows = random.sample(read(data, "banking77", "train"), AUDITED_ROWS)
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
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("line", choices=[*TRAINED, "names", "audit"])
    parser.add_argument("--draws", type=int, nargs="+", default=range(5), help="their seeds")
    parser.add_argument("--setfit", metavar="PYTHON", help="of an environment that has setfit")
    parser.add_argument("--characters", type=int, help="cut each text to this many")
    parser.add_argument("--test-rows", type=int, help="score on a sample of this many")
    parser.add_argument("--keep", metavar="FOLDER", help="for the models, so that a stopped draw resumes")
    arguments = parser.parse_args()

    if arguments.line == "names":
        print(names_alone(arguments.data))
        return
    measure = Training(arguments) if arguments.line in TRAINED else lambda seed: audit(arguments.data, seed)
    draws = []
    for seed in arguments.draws:
        draws.append(measure(seed))
        print(seed, {name: round(value, 4) for name, value in draws[-1].items()}, flush=True)
    print("mean", {name: round(fmean(figures[name] for figures in draws), 4) for name in draws[0]})


if __name__ == "__main__":
    main()
