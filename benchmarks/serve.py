"""The server under clients that send one sentence each, beside the same sentences in bulk.

    python benchmarks/serve.py DATA

The clients share the machine with the server. Every answer is compared with the bulk answer to its own sentence.
"""

import argparse
import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from statistics import median
from time import perf_counter

import numpy as np
from finetune import BASE
from infer import sample

import bertsmith
from bertsmith.cli.allocator import keep_freed_memory


def client(port: int, texts: list[str]) -> list[list[float]]:
    vectors = []
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        for text in texts:
            connection.request("POST", "/embed", json.dumps({"inputs": text}), {"Content-Type": "application/json"})
            response = connection.getresponse()
            if response.status != 200:
                sys.exit(f"The server answered {response.status}: {response.read()!r}")
            vectors += json.load(response)
    return vectors


def one_round(model: bertsmith.Model, port: int, texts: list[str], clients: int) -> tuple[float, float, int]:
    """The seconds in bulk and served, and how many answers are nearer to another sentence's than to their own."""
    shares = [share.tolist() for share in np.array_split(np.array(texts, dtype=object), clients)]
    started = perf_counter()
    expected = model.embed(texts)
    between = perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        served = np.concatenate(list(pool.map(partial(client, port), shares)))
    ended = perf_counter()
    cosines = served @ (expected / np.linalg.norm(expected, axis=1, keepdims=True)).T
    return between - started, ended - between, int((cosines.argmax(1) != np.arange(len(texts))).sum())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default=BASE)
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=20_000)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    keep_freed_memory()
    model = bertsmith.load(arguments.model, precision=arguments.precision)
    texts, tokens = sample(arguments.data, "sst2", model.tokenizer, arguments.tokens)
    command = ["-m", "bertsmith", "serve", arguments.model, "--port", "0", "--precision", arguments.precision]
    with subprocess.Popen([sys.executable, *command], stderr=subprocess.PIPE, text=True) as server:
        try:
            port = next(int(found[1]) for line in server.stderr if (found := re.search(r"Serving .*:(\d+)/", line)))
            client(port, texts[:2])
            rounds = [one_round(model, port, texts, arguments.clients) for _ in range(arguments.rounds)]
        finally:
            server.terminate()
    bulk, served, wrong = zip(*rounds, strict=True)
    shares = np.divide(bulk, served)
    print(
        f"{tokens / median(bulk):,.0f} tokens a second in bulk and {tokens / median(served):,.0f} served: "
        f"{median(shares):.0%} ({min(shares):.0%} to {max(shares):.0%}). "
        f"Of {len(texts) * len(rounds):,} answers, {sum(wrong)} went to the wrong client."
    )


if __name__ == "__main__":
    main()
