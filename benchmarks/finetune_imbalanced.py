"""Fine-tuning on imbalanced classes, compared with two classifiers of the frozen embeddings that ignore the skew.

    python benchmarks/finetune_imbalanced.py DATA EXPERIMENT [--draws N...] [--balance X]

Each draw takes its labels and rows at random from the training file, trains MiniLM with the defaults, and scores on
the test rows of those labels. The baselines are logistic regression with `class_weight="balanced"`, and the class
mean with the highest cosine. The figures named `skewed` weight the test rows to the training rows' frequencies.
"""

import tempfile
from collections import Counter
from pathlib import Path
from random import Random
from statistics import fmean

import numpy as np
from common import MINILM, Rows, argument_parser, labels, read_rows, texts
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score
from sklearn.preprocessing import normalize

import bertsmith

TAIL = (110, 70, 40, 25, 10, 6, 4, 3, 2)
# The data set, the rows of each label, and among how many of the file's first labels they are drawn.
EXPERIMENTS = {
    "banking77": ("banking77", TAIL, 77),
    "first_nine": ("banking77", TAIL, 9),
    "sst2": ("sst2", (95, 5), 2),
}


def draw(pool: Rows, sizes: tuple[int, ...], among: int, seed: int) -> Rows:
    random = Random(seed)
    left = dict(list(Counter(labels(pool)).items())[:among])
    rows = []
    for size in sizes:
        label = random.choice([name for name, count in left.items() if count >= size])
        rows += random.sample([row for row in pool if row["label"] == label], size)
        del left[label]
    return rows


def baseline_predictions(train: Rows, test: Rows) -> dict[str, np.ndarray]:
    encoder = bertsmith.load(MINILM)
    vectors, test_vectors = (normalize(encoder.embed(texts(rows))) for rows in (train, test))
    names, numbers = np.unique(labels(train), return_inverse=True)
    means = normalize([vectors[numbers == number].mean(0) for number in range(len(names))])
    predictions = {"nearest_mean": names[(test_vectors @ means.T).argmax(1)]}
    for c in (1, 100):
        regression = LogisticRegression(C=c, class_weight="balanced", max_iter=300).fit(vectors, labels(train))
        predictions[f"balanced_c{c}"] = regression.predict(test_vectors)
    return predictions


def measure(data: Path, experiment: str, seed: int, balance: float | None) -> dict[str, float]:
    name, sizes, among = EXPERIMENTS[experiment]
    train = draw(read_rows(data, name, "train"), sizes, among, seed)
    counts = Counter(labels(train))
    test = [row for row in read_rows(data, name, "test") if row["label"] in counts]
    with tempfile.TemporaryDirectory() as folder:
        model = bertsmith.finetune(rows=train, output=folder, model=MINILM, seed=seed, balance=balance)
        predictions = np.array([result["label"] for result in model.predict(texts(test))])
    truths = labels(test)
    test_counts = Counter(truths)
    weights = [counts[truth] / test_counts[truth] for truth in truths]
    by_classifier = {"bertsmith": predictions} | baseline_predictions(train, test)
    return {classifier: f1_score(truths, given, average="macro") for classifier, given in by_classifier.items()} | {
        "balance": model.run["balance"],
        "saved_the_probe": model.run["best_epoch"] == 0,
        "skewed_accuracy": np.average(predictions == truths, weights=weights),
        "skewed_called_rarest": np.average(predictions == train[-1]["label"], weights=weights),
    }


def main() -> None:
    parser = argument_parser(__doc__, "data")
    parser.add_argument("experiment", choices=EXPERIMENTS)
    parser.add_argument("--draws", type=int, nargs="+", default=range(5), help="their seeds")
    parser.add_argument("--balance", type=float)
    arguments = parser.parse_args()

    draws = []
    for seed in arguments.draws:
        draws.append(measure(arguments.data, arguments.experiment, seed, arguments.balance))
        print(seed, {name: round(float(value), 4) for name, value in draws[-1].items()}, flush=True)
    print("mean", {name: round(fmean(figures[name] for figures in draws), 4) for name in draws[0]})


if __name__ == "__main__":
    main()
