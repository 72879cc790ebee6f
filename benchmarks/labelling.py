"""Zero-shot classification, and how much `pick` saves.

    python benchmarks/labelling.py DATA RUNS EXPERIMENT...

- `zero_shot` scores an NLI model and a sentence encoder on the same choices.
- `zero_shot_speed` times the NLI model beside transformers' pipeline: tuned, which is at its best batch size and
  precision on sorted texts, and at its defaults.
- `pick` starts from 2 rows a label of banking77, and adds four rounds of 100 picked rows, or as many random ones.
  Each model is trained from the encoder, with the defaults. The pool's own labels stand for a person's.
- `pool` times `pick` on pools of up to a million rows, with BERT-Tiny, so that the model hides no other cost.
"""

import resource
from functools import partial
from pathlib import Path
from random import Random
from statistics import fmean

from common import (
    MINILM,
    Rows,
    argument_parser,
    keep_freed_memory,
    labels,
    median_and_range,
    read_rows,
    seconds_of,
    texts,
)
from finetune_few_shot import draw

import bertsmith

NLI = "cross-encoder/nli-MiniLM2-L6-H768"
TINY = "google/bert_uncased_L-2_H-128_A-2"
SENTIMENTS = {"0": "negative", "1": "positive"}
ZERO_SHOT_ROWS, TIMED_ROWS = 200, 150
DRAWS, ROUNDS, ROWS_A_ROUND = 3, 4, 100


def accuracy(model: bertsmith.Model, rows: Rows, **options) -> float:
    predictions = model.predict(texts(rows), **options)
    return fmean(one["label"] == label for one, label in zip(predictions, labels(rows), strict=True))


def zero_shot(data: Path, runs: Path) -> None:
    reviews = read_rows(data, "sst2", "test")
    tickets = read_rows(data, "banking77", "test")
    intents = {name: name.replace("_", " ") for name in sorted(set(labels(tickets)))}
    for name, rows, choices in (
        ("sst2", reviews, SENTIMENTS),
        ("banking77", Random(0).sample(tickets, ZERO_SHOT_ROWS), intents),
    ):
        for model in (NLI, MINILM):
            print(name, model, f"{accuracy(bertsmith.load(model), rows, choices=choices):.3f}", flush=True)


def zero_shot_speed(data: Path, runs: Path) -> None:
    import torch
    from transformers import pipeline

    sample, choices = texts(read_rows(data, "sst2", "test"))[:TIMED_ROWS], list(SENTIMENTS.values())
    ours = partial(bertsmith.load(NLI).predict, sample, choices=choices)
    peers = [pipeline("zero-shot-classification", NLI, dtype=dtype) for dtype in (torch.float32, torch.bfloat16)]
    by_length = sorted(sample, key=len)
    theirs = min(
        (partial(peer, by_length, choices, batch_size=n) for peer in peers for n in (16, 64)), key=seconds_of
    )
    in_int8 = partial(bertsmith.load(NLI, precision="int8").predict, sample, choices=choices)
    defaults = partial(peers[0], sample, choices)
    for name, own, peer in (("Tuned", ours, theirs), ("int8", in_int8, theirs), ("Defaults", ours, defaults)):
        own()
        print(name, median_and_range([seconds_of(peer) / seconds_of(own) for _ in range(3)]))
    exact = bertsmith.load(NLI, precision="fp32").predict(sample, choices=choices)
    expected = peers[0](sample, choices, batch_size=16)
    differences = (abs(one["score"] - other["scores"][0]) for one, other in zip(exact, expected, strict=True))
    print(f"Largest difference in fp32: {max(differences):.1e}")


def pick(data: Path, runs: Path) -> None:
    pool, test = read_rows(data, "banking77", "train"), read_rows(data, "banking77", "test")
    gains = []
    for seed in range(DRAWS):

        def train(name: str, rows: Rows, seed: int = seed) -> bertsmith.Model:
            return bertsmith.finetune(rows=rows, output=runs / f"pick-{seed}-{name}", model=MINILM, seed=seed)

        first = draw(pool, 2, seed)
        labelled, model = first, train("0", first)
        start = accuracy(model, test)
        for number in range(1, ROUNDS + 1):
            labelled = labelled + [pool[row["row"]] for row in model.pick(texts(pool), rows=ROWS_A_ROUND)]
            model = train(str(number), labelled)
        others = Random(seed).sample([row for row in pool if row not in first], ROUNDS * ROWS_A_ROUND)
        picked, random = accuracy(model, test), accuracy(train("random", first + others), test)
        gains.append(picked - random)
        print(
            f"Draw {seed}: from {start:.4f} to {picked:.4f} with picked rows, {random:.4f} with random", flush=True
        )
    print(f"Mean gain {fmean(gains):.4f}")


def pool(data: Path, runs: Path) -> None:
    rows = read_rows(data, "banking77", "train")
    model = bertsmith.finetune(rows=draw(rows, 2, 0), output=runs / "tiny", model=TINY, steps=20)
    model.pick(texts(rows))
    for count in (100_000, 1_000_000):
        path = runs / f"pool-{count}.txt"
        with path.open("w", encoding="utf-8") as file:
            for number in range(count):
                print(*rows[number % len(rows)]["text"].split(), number, file=file)
        seconds = seconds_of(partial(model.pick, path))
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(f"{count:,} rows: {seconds:.1f} s, peak {peak:.0f} MB", flush=True)


def main() -> None:
    experiments = {experiment.__name__: experiment for experiment in (zero_shot, zero_shot_speed, pick, pool)}
    parser = argument_parser(__doc__, "data", "runs")
    parser.add_argument("experiments", nargs="+", choices=experiments)
    arguments = parser.parse_args()
    keep_freed_memory()
    for name in arguments.experiments:
        experiments[name](arguments.data, arguments.runs)


if __name__ == "__main__":
    main()
