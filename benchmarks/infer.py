"""From raw text to vectors, beside transformers and four inference engines: speed and fidelity.

    pip install ctranslate2 gguf natsort ninja pydot tabulate jsonschema
    pip install --no-deps openvino nncf   # which leaves out their telemetry package
    conda install -c conda-forge llama.cpp
    python benchmarks/infer.py DATA CONVERTED

DATA holds the data sets, and CONVERTED keeps the peers' copies of the model. Each contender has its own process,
and they take turns. A first round picks each peer's batch size. Every process has our allocator setting.
"""

import argparse
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import accumulate
from pathlib import Path
from random import Random
from statistics import median
from time import perf_counter, sleep
from typing import Any

import infer_peers as peers
import numpy as np
import torch
from finetune import BASE, SETS
from llama_peer import with_llama_cpp
from matrix_rate import fastest_product, rates

import bertsmith
from bertsmith.cli.main import keep_freed_memory
from bertsmith.runtime.hardware import Hardware

BATCH_TOKENS = (256, 512, 2048)
SINGLE_TEXTS = 20
LONGEST_TEXT = 256  # MiniLM reads a longer one in windows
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
    REFERENCE: partial(peers.with_transformers, torch.float32),
    "transformers, bf16": partial(peers.with_transformers, torch.bfloat16),
    "ONNX Runtime, fp32": partial(peers.with_onnxruntime, "fp32"),
    "ONNX Runtime, dynamic int8": partial(peers.with_onnxruntime, "int8"),
    "ONNX Runtime, dynamic int8, attention not fused": partial(peers.with_onnxruntime, "int8-unfused"),
    "OpenVINO, for latency": partial(peers.with_openvino, "plain.onnx", "LATENCY"),
    "OpenVINO, for throughput": partial(peers.with_openvino, "plain.onnx", "THROUGHPUT"),
    "OpenVINO, static int8, for latency": partial(peers.with_openvino, peers.STATIC_INT8, "LATENCY"),
    "OpenVINO, static int8, for throughput": partial(peers.with_openvino, peers.STATIC_INT8, "THROUGHPUT"),
    "CTranslate2, fp32": partial(peers.with_ctranslate2, "float32"),
    "CTranslate2, int8": partial(peers.with_ctranslate2, "int8"),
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
    texts = list(dict.fromkeys(example.texts[-1] for example in SETS[name].read(data, SETS[name].test).examples))
    texts = [text for text in texts if len(tokenizer.encode(text)) <= LONGEST_TEXT]
    Random(0).shuffle(texts)
    totals = [total for total in accumulate(len(tokenizer.encode(text)) for text in texts) if total <= tokens]
    return texts[: len(totals)], totals[-1]


def calibration_texts(data: Path) -> list[str]:
    """For static int8: training rows of the same two data sets."""
    texts = []
    for name in ("sst2", "squad1"):
        examples = SETS[name].read(data, SETS[name].train).examples
        texts += Random(0).sample(sorted({example.texts[-1] for example in examples}), 64)
    return texts


def needed_operations(model: str, tokenizer: bertsmith.Tokenizer, texts: list[str]) -> float:
    """Those of the blocks' matrix multiplications, with no padding."""
    info = bertsmith.load(model).info()
    lengths = np.array([len(tokenizer.encode(text)) for text in texts])
    return float(info["layers"] * (24 * info["hidden"] ** 2 * lengths + 4 * info["hidden"] * lengths**2).sum())


def report_ceilings(
    pools: dict[str, ProcessPoolExecutor], texts: list[str], operations: float, rounds: int
) -> None:
    """Our work and large multiplications take turns of equal length."""
    for name, precision in (("bertsmith", default_hardware().precision), ("bertsmith, int8", "int8")):
        product = fastest_product(precision)
        shares = []
        for _ in range(rounds):
            seconds, _ = pools[name].submit(timed, [texts], 0).result()
            sleep(0.1)
            shares.append([operations / seconds / rate for rate in rates(product, seconds)])
        for kind, each in zip(("sustained", "peak"), np.transpose(shares), strict=True):
            print(f"{name}: {median(each):.0%} of the {kind} matrix rate ({min(each):.0%} to {max(each):.0%})")


def race(pools: dict[str, ProcessPoolExecutor], calls: list[list[str]], rounds: int) -> dict[str, Any]:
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
        faster = " | ".join(f"{median(each):.2f} ({min(each):.2f} to {max(each):.2f})" for each in ratios)
        print(
            f"| {name} | {figure(median(seconds))} | {cosines.mean():.4f}, {cosines.min():.4f} | {faster} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("converted", type=Path)
    parser.add_argument("--model", default=BASE)
    parser.add_argument("--tokens", type=int, default=3000, help="of each data set")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--skip", action="append", default=[], help="peers with this in their name")
    arguments = parser.parse_args()
    model, hardware = arguments.model, default_hardware()
    skipped = arguments.skip + ["bf16"] * (hardware.precision != "bf16")
    peers.convert(model, arguments.converted)
    tokenizer, spawn = bertsmith.Tokenizer.load(model), multiprocessing.get_context("spawn")
    if "static" not in skipped and "OpenVINO" not in skipped:
        peers.calibrate(model, arguments.converted, calibration_texts(arguments.data))
    print(f"On {hardware}.")
    with ExitStack() as stack:
        pools = {
            name: stack.enter_context(ProcessPoolExecutor(1, spawn, start, (name, model, arguments.converted)))
            for name in CONTENDERS
            if not any(word in name for word in skipped)
        }
        singles = [[text] for text in sample(arguments.data, "sst2", tokenizer, 4000)[0][:SINGLE_TEXTS]]
        results = race(pools, singles, arguments.rounds)
        report("One text, ms", results, lambda seconds: f"{1000 * seconds / len(singles):.1f}")
        for name in ("sst2", "squad1"):
            texts, tokens = sample(arguments.data, name, tokenizer, arguments.tokens)
            results = race(pools, [texts], arguments.rounds)
            report(f"{name}, tokens a second", results, lambda seconds, tokens=tokens: f"{tokens / seconds:,.0f}")
            report_ceilings(pools, texts, needed_operations(model, tokenizer, texts), arguments.rounds)


if __name__ == "__main__":
    main()
