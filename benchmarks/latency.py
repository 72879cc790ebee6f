"""The wait for one short text's embedding: from a new process, and from a model that is already loaded.

    python benchmarks/latency.py RUNS
    BERTSMITH_KERNELS=avx2 python benchmarks/latency.py RUNS

`bertsmith embed` reads a local folder, and takes turns with a process that only imports PyTorch. Both have their
bytecode cached. `Model.embed` takes turns with ONNX Runtime in fp32, set up as in `inference.py`, each in its own
process. A turn is the median of 200 calls. RUNS keeps ONNX Runtime's copy of the model.
"""

import multiprocessing
import os
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from statistics import median
from time import sleep

import inference
from baselines import engines
from common import MINILM, argument_parser, median_and_range, seconds_of

from bertsmith.files.model_files import ModelFiles

TEXT = "How do I reset my password?"
CALLS = 200


def process_seconds(*arguments: str) -> float:
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    command = [sys.executable, *arguments]
    return seconds_of(lambda: subprocess.run(command, env=environment, stdout=subprocess.DEVNULL, check=True))


def call_seconds() -> float:
    sleep(0.2)  # for the threads of the contender before it to stop spinning
    return median(seconds_of(lambda: inference._contender.embed([TEXT], 256)) for _ in range(CALLS))


def compare(contenders: dict[str, Callable[[], float]], rounds: int) -> None:
    """Prints the first contender's time over the second's. One more round warms both up."""
    _, *turns = [[contender() for contender in contenders.values()] for _ in range(rounds + 1)]
    for name, seconds in zip(contenders, zip(*turns, strict=True), strict=True):
        print(f"{name}: {1000 * median(seconds):,.2f} ms")
    print(f"Ratio: {median_and_range([first / second for first, second in turns])}\n", flush=True)


def main() -> None:
    parser = argument_parser(__doc__, "runs")
    parser.add_argument("--model", default=MINILM)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    engines.convert_to_onnx(arguments.model, arguments.runs)
    print(f"On {inference.default_hardware()}.\n")

    spawn = multiprocessing.get_context("spawn")
    pools = {
        name: ProcessPoolExecutor(1, spawn, inference.start, (name, arguments.model, arguments.runs))
        for name in ("ONNX Runtime, fp32", "bertsmith")
    }
    calls = {name: lambda pool=pool: pool.submit(call_seconds).result() for name, pool in pools.items()}
    compare(calls, arguments.rounds)
    for pool in pools.values():
        pool.shutdown()

    folder = os.fspath(ModelFiles.locate(arguments.model))
    processes = {
        "bertsmith embed": partial(process_seconds, "-m", "bertsmith", "embed", folder, TEXT),
        "import torch": partial(process_seconds, "-c", "import torch"),
    }
    compare(processes, arguments.rounds)


if __name__ == "__main__":
    main()
