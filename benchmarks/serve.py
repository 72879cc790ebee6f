"""The server's throughput when clients send one sentence each, as a fraction of that of embedding them in bulk.

    python benchmarks/serve.py DATA [--waits]

The clients share the machine with the server. Every response is compared with the bulk embedding of its own
sentence. With --waits, it measures how long one sentence takes while each of several costly requests is running.

It uses only public names, so to time another checkout, put that one's `src` on PYTHONPATH.
"""

import json
import re
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from functools import partial
from http.client import HTTPConnection
from statistics import median
from time import perf_counter
from typing import Any

import numpy as np
from common import BASE, argument_parser, keep_freed_memory, read_rows, sample_texts

import bertsmith

JSON = {"Content-Type": "application/json"}
WATCHED_SECONDS, LONGEST_WAIT = 6, 20


def client(port: int, texts: list[str], timeout: float | None = None) -> list[list[float]]:
    vectors = []
    with closing(HTTPConnection("127.0.0.1", port, timeout=timeout)) as connection:
        for text in texts:
            connection.request("POST", "/embed", json.dumps({"inputs": text}), JSON)
            response = connection.getresponse()
            if response.status != 200:
                sys.exit(f"The server answered {response.status}: {response.read()!r}")
            vectors += json.load(response)
    return vectors


def one_round(model: bertsmith.Model, port: int, texts: list[str], clients: int) -> tuple[float, float, int]:
    """The seconds in bulk and served, and how many responses are nearer to another sentence than to their own."""
    chunks = [chunk.tolist() for chunk in np.array_split(np.array(texts, dtype=object), clients)]
    started = perf_counter()
    expected = model.embed(texts)
    between = perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        served = np.concatenate(list(pool.map(partial(client, port), chunks)))
    ended = perf_counter()
    cosines = served @ (expected / np.linalg.norm(expected, axis=1, keepdims=True)).T
    return between - started, ended - between, int((cosines.argmax(1) != np.arange(len(texts))).sum())


@contextmanager
def serving(model: str, precision: str) -> Iterator[int]:
    command = [sys.executable, "-m", "bertsmith", "serve", model, "--port", "0", "--precision", precision]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            port = next(int(found[1]) for line in server.stderr if (found := re.search(r"http://.*:(\d+)/", line)))
            client(port, ["a first sentence", "and a second"])
            yield port
        finally:
            server.kill()


def waits_beside(port: int, route: str, body: dict[str, Any]) -> list[float]:
    """The seconds of each of a series of small requests, sent while this one is at work."""
    with closing(HTTPConnection("127.0.0.1", port)) as costly:
        costly.request("POST", route, json.dumps(body), JSON)
        waits: list[float] = []
        while sum(waits) < WATCHED_SECONDS:
            started = perf_counter()
            with suppress(TimeoutError):
                client(port, ["a lovely film"], LONGEST_WAIT)
            waits.append(perf_counter() - started)
        return waits


def print_waits(model: str, precision: str, texts: list[str]) -> None:
    prose = " ".join(texts)
    long_text = (prose * (1 + 200_000 // len(prose)))[:200_000]
    cases = {
        "Nothing": ("/embed", {"inputs": []}),
        "16 groups of 8 masks": ("/predict", {"inputs": ("the " + "[MASK] " * 8) * 16}),
        "`likelihood` of 40,000 characters": ("/predict", {"inputs": long_text[:40_000], "task": "likelihood"}),
        "19 texts of 200,000 characters": ("/embed", {"inputs": [long_text] * 19}),
    }
    print(f"| Beside | Median | Longest (given up at {LONGEST_WAIT} s) |\n|---|---|---|")
    for case, (route, body) in cases.items():
        with serving(model, precision) as port:
            waits = waits_beside(port, route, body)
        print(f"| {case} | {median(waits):.2f} s | {max(waits):.2f} s |", flush=True)


def main() -> None:
    parser = argument_parser(__doc__, "data")
    parser.add_argument("--model", default=BASE)
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=20_000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--waits", action="store_true")
    arguments = parser.parse_args()
    keep_freed_memory()
    model = bertsmith.load(arguments.model, precision=arguments.precision)
    sentences = [row["text"].strip() for row in read_rows(arguments.data, "sst2", "test")]
    texts, tokens = sample_texts(sentences, model.tokenizer, arguments.tokens)
    if arguments.waits:
        print_waits(arguments.model, arguments.precision, texts)
        return
    with serving(arguments.model, arguments.precision) as port:
        rounds = [one_round(model, port, texts, arguments.clients) for _ in range(arguments.rounds)]
    bulk, served, wrong = zip(*rounds, strict=True)
    fractions = np.divide(bulk, served)
    print(
        f"{tokens / median(bulk):,.0f} tokens a second in bulk and {tokens / median(served):,.0f} served: "
        f"{median(fractions):.0%} ({min(fractions):.0%} to {max(fractions):.0%}). "
        f"Of {len(texts) * len(rounds):,} responses, {sum(wrong)} went to the wrong client."
    )


if __name__ == "__main__":
    main()
