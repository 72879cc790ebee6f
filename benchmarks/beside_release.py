"""This checkout's speed as a multiple of another's, such as the last release. The two take turns.

    git worktree add ../release COMMIT
    python benchmarks/beside_release.py ../release DATA

Pre-training is the `bertsmith` contender of each checkout's own `pretrain.py`. Inference is `Model.embed`.
"""

import os
import subprocess
import sys
from pathlib import Path

from common import BASE, MINILM, argument_parser, median_and_range

CHECKOUT = Path(__file__).parents[1]
# Does its job once for each line that it reads, and prints the seconds.
WORKER = """
import argparse, logging, sys, time
from pathlib import Path
import bertsmith, pretrain

logging.disable()
data, jobs = Path(sys.argv[1]), {}
sentences = [line.split("\\t")[0] for line in (data / "sst2/dev.tsv").read_text("utf-8").splitlines()[1:]]

def prepare(kind, name, precision):
    if kind == "pretrain":
        corpus, vocab = data / "enwiki/valid", data / "vocab/bert-base-uncased/vocab.txt"
        options = {"batch_tokens": 2048, "device": "cpu", "no_dropout": False}
        step = pretrain.ours(argparse.Namespace(corpus=corpus, vocab=vocab, preset=name, **options))
        return lambda: [step() for _ in range(2)]
    model = bertsmith.load(name, precision=precision)
    if kind == "bulk":
        return lambda: model.embed(sentences[:50])
    return lambda: [model.embed(sentence) for sentence in sentences[:12]]

for line in sys.stdin:
    if line not in jobs:
        jobs = {line: prepare(*line.split())}
        jobs[line]()
    started = time.perf_counter()
    jobs[line]()
    print(time.perf_counter() - started, flush=True)
"""
JOBS = (
    "pretrain mini auto",
    f"bulk {BASE} auto",
    f"one-text {BASE} auto",
    f"bulk {BASE} int8",
    f"one-text {MINILM} auto",
)


def start(checkout: Path, data: Path) -> subprocess.Popen:
    paths = os.pathsep.join(str(checkout.resolve() / folder) for folder in ("src", "benchmarks"))
    return subprocess.Popen(
        [sys.executable, "-P", "-c", WORKER, data],  # -P keeps the working directory off the import path
        env=os.environ | {"PYTHONPATH": paths},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def seconds(worker: subprocess.Popen, job: str) -> float:
    print(job, file=worker.stdin, flush=True)
    return float(worker.stdout.readline())


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("other", type=Path, help="the other checkout")
    parser.add_argument("data", type=Path)
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    with start(CHECKOUT, arguments.data) as ours, start(arguments.other, arguments.data) as theirs:
        print("| Job | Our speed-up (range) |\n|---|---|")
        for job in JOBS:
            ratios = [seconds(theirs, job) / seconds(ours, job) for _ in range(arguments.rounds)]
            print(f"| {job} | {median_and_range(ratios)} |", flush=True)


if __name__ == "__main__":
    main()
