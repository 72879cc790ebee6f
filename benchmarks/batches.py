"""How many tokens a second one core turns into masked batches, with no model to wait for.

python benchmarks/batches.py CORPUS VOCAB
"""

import argparse
from statistics import median
from time import perf_counter

from bertsmith.data.sources import open_source
from bertsmith.options import ReadOptions
from bertsmith.pretraining.corpus import CorpusPart
from bertsmith.pretraining.masking import Words
from bertsmith.pretraining.stream import Sampling, Stream
from bertsmith.pretraining.token_cache import prepare
from bertsmith.text.tokenizer import Tokenizer


def tokens_a_second(stream: Stream, wanted: int) -> float:
    started, steps, tokens = perf_counter(), stream.steps(), 0
    while tokens < wanted:
        tokens += next(steps).tokens
    return tokens / (perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus")
    parser.add_argument("vocab")
    parser.add_argument("--tokens", type=int, default=3_000_000, help="in a round")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    tokenizer = Tokenizer.load(arguments.vocab)
    part = CorpusPart.whole(prepare(open_source(arguments.corpus, None, ReadOptions()), tokenizer))
    streams = {
        masking: Stream(part, tokenizer, Sampling(128, True, 0.1), 0.3, 65_536, 0, words)
        for masking, words in (("token", None), ("word", Words(tokenizer)))
    }
    rounds = [
        {masking: tokens_a_second(stream, arguments.tokens) for masking, stream in streams.items()}
        for _ in range(arguments.rounds)
    ]
    for masking in streams:
        print(f"--masking {masking}: {median(rates[masking] for rates in rounds) / 1e6:.1f}M tokens a second")


if __name__ == "__main__":
    main()
