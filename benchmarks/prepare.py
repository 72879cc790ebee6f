"""Preparing a corpus, beside the `tokenizers` library alone.

    python benchmarks/prepare.py CORPUS VOCAB_TXT

The peer is handed the text in memory, encodes its lines by its quickest call, and keeps nothing. We also hash,
unpack and read the files, split sentences, count tokens and write the cache.
"""

import argparse
import logging
import os
from collections import Counter
from collections.abc import Callable
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter

from bertsmith.data.sources import open_source
from bertsmith.options import ReadOptions
from bertsmith.pretraining.token_cache import prepare
from bertsmith.text.backend import plain_backend
from bertsmith.text.tokenizer import Tokenizer

LINES_A_CALL = 4096


def timed(work: Callable[[], object]) -> float:
    started = perf_counter()
    work()
    return perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus")
    parser.add_argument("vocab")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    logging.getLogger("bertsmith").disabled = True
    tokenizer = Tokenizer.load(arguments.vocab)
    backend = plain_backend(tokenizer.vocabulary)
    lines = [passage.text for passage in open_source(arguments.corpus, None, ReadOptions()).passages(Counter())]

    def peer() -> None:
        for start in range(0, len(lines), LINES_A_CALL):
            backend.encode_batch_fast(lines[start : start + LINES_A_CALL])

    def ours() -> None:
        prepare(open_source(arguments.corpus, None, ReadOptions()), tokenizer)

    rounds = []
    for _ in range(arguments.rounds):
        with TemporaryDirectory() as os.environ["BERTSMITH_CACHE"]:
            rounds.append((timed(peer), timed(ours), timed(ours)))
    alone, first, second = map(median, zip(*rounds, strict=True))
    print(f"{sum(len(line.encode()) for line in lines) / 1e6:.1f} MB")
    print(f"tokenizers alone: {alone:.1f} s")
    print(f"bertsmith: {first:.1f} s, {median(run[1] / run[0] for run in rounds):.2f} times as long")
    print(f"bertsmith, second run: {second:.2f} s")


if __name__ == "__main__":
    main()
