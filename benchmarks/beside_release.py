"""This checkout's speed as a multiple of another's, such as the last release. The two take turns.

    git worktree add ../release COMMIT
    python benchmarks/beside_release.py ../release DATA

Pre-training is the `bertsmith` contender of each checkout's own `pretrain.py`, with 2,048 tokens a step.
Fine-tuning is on `chemprot`, with 1,400. Inference is `Model.embed`. Each job has new processes, whose peak
resident sizes are compared too.
"""

import os
import subprocess
import sys
import time
from pathlib import Path

from common import BASE, DISTILBERT, MINILM, argument_parser, median_and_range

CHECKOUT = Path(__file__).parents[1]
# For each line that it reads, repeats its job for half a second, and prints the seconds of one and its peak memory.
WORKER = """
import argparse, contextlib, logging, sys, tempfile, time
from pathlib import Path
from unittest.mock import patch
import bertsmith, pretrain
from bertsmith.training.loop import Trainer

logging.disable()
data = Path(sys.argv[1])
sentences = [line.split("\\t")[0] for line in (data / "sst2/dev.tsv").read_text("utf-8").splitlines()[1:]]

class Prepared(Exception):
    pass

def finetuning_step(name):
    with tempfile.TemporaryDirectory() as output, contextlib.suppress(Prepared):
        with patch.object(Trainer, "step", autospec=True, side_effect=Prepared) as step:
            bertsmith.finetune(data / "chemprot/train.txt", output, model=name, batch_tokens=1400)
    return step.call_args.args[0].step

def prepare(kind, name, precision):
    pretrain.keep_freed_memory()
    if kind == "pretrain":
        corpus, vocab = data / "enwiki/valid", data / "vocab/bert-base-uncased/vocab.txt"
        options = {"batch_tokens": 2048, "device": "cpu", "no_dropout": False}
        return pretrain.ours(argparse.Namespace(corpus=corpus, vocab=vocab, preset=name, **options))
    if kind == "finetune":
        return finetuning_step(name)
    model = bertsmith.load(name, precision=precision)
    if kind in ("bulk", "file"):
        return lambda: model.embed(sentences[:50] if kind == "bulk" else sentences)
    return lambda: [model.embed(sentence) for sentence in sentences[:12]]

job = prepare(*sys.argv[2:])
for _ in sys.stdin:
    started, runs = time.perf_counter(), 0
    while time.perf_counter() < started + 0.5:
        job()
        runs += 1
    seconds, peak = (time.perf_counter() - started) / runs, 0
    if sys.platform == "linux":
        import resource
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(seconds, peak, flush=True)
"""
JOBS = (
    "pretrain mini auto",
    "pretrain base auto",
    f"finetune {DISTILBERT} auto",
    f"bulk {BASE} auto",
    f"one-text {BASE} auto",
    f"bulk {BASE} int8",
    f"one-text {MINILM} auto",
)


def start(checkout: Path, data: Path, job: str) -> subprocess.Popen:
    paths = os.pathsep.join(str(checkout.resolve() / folder) for folder in ("src", "benchmarks"))
    return start_worker([sys.executable], paths, data, job)


def start_worker(python: list, paths: str, data: Path, job: str) -> subprocess.Popen:
    # -P keeps the working directory off the import path.
    command = [*python, "-P", "-W", "ignore", "-c", WORKER, data, *job.split()]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen(command, env=os.environ | {"PYTHONPATH": paths}, text=True, **pipes)


def turn(worker: subprocess.Popen) -> tuple[float, float]:
    """Seconds, and peak GB."""
    time.sleep(0.3)  # Intel's OpenMP keeps the other worker's threads spinning for 0.2 seconds
    print(file=worker.stdin, flush=True)
    seconds, kilobytes = map(float, worker.stdout.readline().split())
    return seconds, kilobytes * 1024 / 1e9


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("other", type=Path, help="the other checkout")
    parser.add_argument("data", type=Path)
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    print("| Job | Our speed-up (range) | Peak GB: ours, theirs |\n|---|---|---|")
    for job in JOBS:
        with start(CHECKOUT, arguments.data, job) as ours, start(arguments.other, arguments.data, job) as theirs:
            _, *rounds = [(*turn(ours), *turn(theirs)) for _ in range(arguments.rounds + 1)]  # the first warms up
        ratios = [their_seconds / our_seconds for our_seconds, _, their_seconds, _ in rounds]
        _, our_peak, _, their_peak = rounds[-1]
        print(f"| {job} | {median_and_range(ratios)} | {our_peak:.2f}, {their_peak:.2f} |", flush=True)


if __name__ == "__main__":
    main()
