"""The speed and exactness of embedding raw text, compared with `transformers` and four inference engines.

    pip install ctranslate2 gguf natsort ninja pydot tabulate jsonschema
    pip install --no-deps openvino nncf   # which leaves out their telemetry package
    conda install -c conda-forge llama.cpp
    python benchmarks/inference.py DATA RUNS

The texts are SST-2's dev sentences, SQuAD's paragraphs, and 20 sentences one at a time. RUNS keeps the engines'
copies of the model. Each contender has its own process with our allocator setting, and they take turns. The others
get batches sorted by length, and the best of three batch sizes. OpenVINO's static int8 is calibrated by NNCF on
training rows of the same two sets.
"""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from random import Random
from statistics import median
from time import perf_counter, sleep
from typing import Any

import numpy as np
import torch
from baselines import engines
from baselines.llama_server import with_llama_cpp
from common import BASE, SETS, argument_parser, keep_freed_memory, median_and_range, sample_texts
from matrix_rate import fastest_product, rates
from readers import read_labelled

import bertsmith
from bertsmith.runtime.hardware import Hardware

BATCH_TOKENS = (256, 512, 2048)
SINGLE_TEXTS = 20
REFERENCE = "transformers, fp32"


class Ours:
    def __init__(self, precision: str, model: str, _: Path) -> None:
        self._model = bertsmith.load(model, device="cpu", precision=precision)

    def embed(self, texts: list[str], _: int) -> np.ndarray:
        return self._model.embed(texts)


CONTENDERS: dict[str, Callable[[str, Path], Any]] = {
    "bertsmith": partial(Ours, "auto"),
    "bertsmith, fp32": partial(Ours, "fp32"),
    "bertsmith, int8": partial(Ours, "int8"),
    REFERENCE: partial(engines.with_transformers, torch.float32),
    "transformers, bf16": partial(engines.with_transformers, torch.bfloat16),
    "ONNX Runtime, fp32": partial(engines.with_onnxruntime, "fp32"),
    "ONNX Runtime, dynamic int8": partial(engines.with_onnxruntime, "int8"),
    "ONNX Runtime, dynamic int8, attention not fused": partial(engines.with_onnxruntime, "int8-unfused"),
    "OpenVINO, for latency": partial(engines.with_openvino, "plain.onnx", "LATENCY"),
    "OpenVINO, for throughput": partial(engines.with_openvino, "plain.onnx", "THROUGHPUT"),
    "OpenVINO, static int8, for latency": partial(engines.with_openvino, engines.STATIC_INT8, "LATENCY"),
    "OpenVINO, static int8, for throughput": partial(engines.with_openvino, engines.STATIC_INT8, "THROUGHPUT"),
    "CTranslate2, fp32": partial(engines.with_ctranslate2, "float32"),
    "CTranslate2, int8": partial(engines.with_ctranslate2, "int8"),
    "llama.cpp, F16": partial(with_llama_cpp, "F16"),
    "llama.cpp, Q8_0": partial(with_llama_cpp, "Q8_0"),
}
_contender: Any = None


def default_hardware() -> Hardware:
    return Hardware.choose("cpu", "auto").for_inference()


def start(name: str, model: str, converted: Path) -> None:
    global _contender
    keep_freed_memory()
    _contender = CONTENDERS[name](model, converted)


def timed(calls: list[list[str]], batch_tokens: int) -> tuple[float, np.ndarray]:
    sleep(0.2)  # for the threads of the contender before it to stop spinning
    started = perf_counter()
    vectors = [_contender.embed(texts, batch_tokens) for texts in calls]
    return perf_counter() - started, np.concatenate(vectors)


def sample(data: Path, name: str, tokenizer: bertsmith.Tokenizer, tokens: int) -> tuple[list[str], int]:
    """Sentences of sst2 or paragraphs of squad1, and how many tokens they have."""
    examples = read_labelled(data / SETS[name].test).examples
    return sample_texts((example.texts[-1] for example in examples), tokenizer, tokens)


def calibration_texts(data: Path) -> list[str]:
    """For static int8: training rows of the same two data sets."""
    texts = []
    for name in ("sst2", "squad1"):
        examples = read_labelled(data / SETS[name].train).examples
        texts += Random(0).sample(sorted({example.texts[-1] for example in examples}), 64)
    return texts


def needed_operations(model: str, tokenizer: bertsmith.Tokenizer, texts: list[str]) -> float:
    """Those of the blocks' matrix multiplications, with no padding."""
    info = bertsmith.load(model).info()
    lengths = np.array([len(tokenizer.encode(text)) for text in texts])
    return float(info["layers"] * (24 * info["hidden"] ** 2 * lengths + 4 * info["hidden"] * lengths**2).sum())


def report_upper_bounds(
    pools: dict[str, ProcessPoolExecutor], texts: list[str], operations: float, rounds: int
) -> None:
    """Our work and large multiplications take turns of equal length."""
    for name, precision in (("bertsmith", default_hardware().precision), ("bertsmith, int8", "int8")):
        product = fastest_product(precision)
        fractions = []
        for _ in range(rounds):
            seconds, _ = pools[name].submit(timed, [texts], 0).result()
            sleep(0.1)
            fractions.append([operations / seconds / rate for rate in rates(product, seconds)])
        for kind, each in zip(("sustained", "peak"), np.transpose(fractions), strict=True):
            print(f"{name}: {median(each):.0%} of the {kind} matrix rate ({min(each):.0%} to {max(each):.0%})")


def compare(pools: dict[str, ProcessPoolExecutor], calls: list[list[str]], rounds: int) -> dict[str, Any]:
    """For each contender: the seconds of each round, and its cosines to the reference."""
    sizes, vectors = {}, {}
    for name, pool in pools.items():
        choices = BATCH_TOKENS if len(calls) == 1 and not name.startswith("bertsmith") else BATCH_TOKENS[:1]
        trials = {size: pool.submit(timed, calls, size).result() for size in choices}
        sizes[name] = min(trials, key=lambda size: trials[size][0])
        vectors[name] = (found := trials[sizes[name]][1]) / np.linalg.norm(found, axis=1, keepdims=True)
    seconds = [
        {name: pool.submit(timed, calls, sizes[name]).result()[0] for name, pool in pools.items()}
        for _ in range(rounds)
    ]
    return {name: ([row[name] for row in seconds], (vectors[name] * vectors[REFERENCE]).sum(1)) for name in pools}


def report(title: str, results: dict[str, Any], figure: Callable[[float], str]) -> None:
    print(f"\n| | {title} | Cosine, mean and worst | Our default is faster by | Our int8 is faster by |")
    print("|---" * 5 + "|")
    for name, (seconds, cosines) in results.items():
        ratios = (np.divide(seconds, results[ours][0]) for ours in ("bertsmith", "bertsmith, int8"))
        faster = " | ".join(median_and_range(each.tolist()) for each in ratios)
        print(
            f"| {name} | {figure(median(seconds))} | {cosines.mean():.4f}, {cosines.min():.4f} | {faster} |",
            flush=True,
        )


def main() -> None:
    parser = argument_parser(__doc__, "data", "runs")
    parser.add_argument("--model", default=BASE)
    parser.add_argument("--tokens", type=int, default=3000, help="of each data set")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--skip", action="append", default=[], help="leave out contenders with this in their name")
    arguments = parser.parse_args()
    model, hardware = arguments.model, default_hardware()
    skipped = arguments.skip + ["bf16"] * (hardware.precision != "bf16")
    engines.convert(model, arguments.runs)
    tokenizer, spawn = bertsmith.Tokenizer.load(model), multiprocessing.get_context("spawn")
    if "static" not in skipped and "OpenVINO" not in skipped:
        engines.calibrate(model, arguments.runs, calibration_texts(arguments.data))
    print(f"On {hardware}.")
    with ExitStack() as stack:
        pools = {
            name: stack.enter_context(ProcessPoolExecutor(1, spawn, start, (name, model, arguments.runs)))
            for name in CONTENDERS
            if not any(word in name for word in skipped)
        }
        singles = [[text] for text in sample(arguments.data, "sst2", tokenizer, 4000)[0][:SINGLE_TEXTS]]
        results = compare(pools, singles, arguments.rounds)
        report("One text, ms", results, lambda seconds: f"{1000 * seconds / len(singles):.1f}")
        for name in ("sst2", "squad1"):
            texts, tokens = sample(arguments.data, name, tokenizer, arguments.tokens)
            results = compare(pools, [texts], arguments.rounds)
            report(f"{name}, tokens a second", results, lambda seconds, tokens=tokens: f"{tokens / seconds:,.0f}")
            report_upper_bounds(pools, texts, needed_operations(model, tokenizer, texts), arguments.rounds)


if __name__ == "__main__":
    main()
