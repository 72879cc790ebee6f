"""Preparing a corpus, beside the `tokenizers` library alone.

    python benchmarks/prepare.py CORPUS VOCAB_TXT

The peer reads the same files and encodes their lines by its quickest call, and keeps nothing. We also hash the files,
split sentences, count tokens and write the cache.
"""

import argparse
import logging
import os
from collections.abc import Callable
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter

from bertsmith.corpus.token_cache import prepare
from bertsmith.files.options import ReadOptions
from bertsmith.files.paths import list_files
from bertsmith.files.sources import open_source
from bertsmith.text.backend import plain_backend
from bertsmith.text.tokenizer import Tokenizer


def timed(work: Callable[[], object]) -> float:
    started = perf_counter()
    work()
    return perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", help="uncompressed text")
    parser.add_argument("vocab")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    logging.getLogger("bertsmith").disabled = True
    tokenizer, files = Tokenizer.load(arguments.vocab), list_files(arguments.corpus)
    backend = plain_backend(tokenizer.vocabulary)

    def peer() -> None:
        for path in files:
            with path.open(encoding="utf-8") as file:
                while lines := file.readlines(2**20):
                    backend.encode_batch_fast(lines)

    def ours() -> None:
        prepare(open_source(arguments.corpus, None, ReadOptions()), tokenizer)

    rounds = []
    for _ in range(arguments.rounds):
        with TemporaryDirectory() as os.environ["BERTSMITH_CACHE"]:
            rounds.append((timed(peer), timed(ours), timed(ours)))
    alone, first, second = map(median, zip(*rounds, strict=True))
    print(f"{sum(path.stat().st_size for path in files) / 1e6:.1f} MB")
    print(f"tokenizers alone: {alone:.1f} s")
    print(f"bertsmith: {first:.1f} s, {median(run[1] / run[0] for run in rounds):.2f} times as long")
    print(f"bertsmith, second run: {second:.2f} s")


if __name__ == "__main__":
    main()
