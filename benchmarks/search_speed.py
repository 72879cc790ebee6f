"""The speed of embedding documents and of training a sentence encoder, compared with sentence-transformers.

    python benchmarks/search_speed.py DATA embed|train [--rounds N]

All take turns in one process, with our allocator setting. Loading is not timed.

`embed` takes a sample of NFCorpus, truncated to the model's length. Ours is a whole first search, with an empty
cache. Most of these abstracts fill the window, so sentence-transformers has almost no padding.

In `train`, both take the same steps on the same pairs, with dropout, fused AdamW and clipping. No two pairs share
a text, and every text fits in one window, so neither library saves work by its way of reading.
sentence-transformers runs MultipleNegativesRankingLoss in a bare loop, which spares it the cost of its Trainer.
"""

import copy
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from math import ceil
from pathlib import Path
from random import Random
from statistics import median
from unittest.mock import patch

import torch
from common import MINILM, argument_parser, keep_freed_memory, median_and_range, seconds_of
from search import judged_pairs, texts_by_id
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

import bertsmith
from bertsmith.runtime.hardware import Hardware
from bertsmith.training.loop import Trainer

DOCUMENTS = 128
Pairs = list[tuple[str, str]]
# Each returns its seconds. The first is the one that the others are compared with.
Contenders = dict[str, Callable[[], float]]


def embedding(data: Path) -> Contenders:
    documents = Random(0).sample(list(texts_by_id(data / "nfcorpus" / "corpus.jsonl").values()), DOCUMENTS)

    def ours(model: bertsmith.Model) -> float:
        with tempfile.TemporaryDirectory() as cache, patch.dict(os.environ, BERTSMITH_CACHE=cache):
            return seconds_of(partial(model.search, "a query", documents, truncate=True))

    def theirs(model: SentenceTransformer, batch: int) -> float:
        return seconds_of(partial(model.encode, documents, batch_size=batch))

    contenders: Contenders = {}
    for precision in ("auto", "int8"):
        model = bertsmith.load(MINILM, device="cpu", precision=precision)
        ours(model)  # the model hashes its weights once
        contenders[f"bertsmith, {precision}"] = partial(ours, model)
    baseline = SentenceTransformer(
        MINILM, device="cpu", model_kwargs={"dtype": Hardware.choose("cpu", "auto").dtype}
    )
    quantized = torch.ao.quantization.quantize_dynamic(copy.deepcopy(baseline).float(), {torch.nn.Linear})
    for batch in (4, 8, 32):
        contenders[f"sentence-transformers, batch {batch}"] = partial(theirs, baseline, batch)
    contenders["sentence-transformers, dynamic int8, batch 4"] = partial(theirs, quantized, 4)
    return contenders


def nfcorpus_pairs(data: Path, count: int) -> Pairs:
    folder = data / "nfcorpus"
    queries, documents = (texts_by_id(folder / f"{name}.jsonl") for name in ("queries", "corpus"))
    pairs = [(queries[query], documents[document]) for query, document in judged_pairs(folder, "train")]
    tokenizer = SentenceTransformer(MINILM, device="cpu").tokenizer
    cut = []
    for query, document in distinct(pairs, count):
        spans = tokenizer(document, truncation=True, max_length=256, return_offsets_mapping=True)["offset_mapping"]
        cut.append((query, document[: spans[-2][1]]))
    return cut


def distinct(pairs: Pairs, count: int) -> Pairs:
    seen: set[str] = set()
    chosen = []
    for pair in Random(0).sample(pairs, len(pairs)):
        if len(chosen) < count and seen.isdisjoint(pair):
            chosen.append(pair)
            seen.update(pair)
    return chosen


class Prepared(Exception):
    """Stops `finetune` where it would begin to train."""


def prepared_trainer(**options) -> Trainer:
    """The trainer that `finetune` sets up, before its first step."""
    with (
        tempfile.TemporaryDirectory() as output,
        patch.object(Trainer, "fit", autospec=True, side_effect=Prepared) as fit,
        suppress(Prepared),
    ):
        bertsmith.finetune(output=output, task="similarity", **options)
    return fit.call_args.args[0]


def training(name: str, pairs: Pairs, batch: int) -> Contenders:
    hardware = Hardware.choose("cpu", "auto")
    steps = len(pairs) // batch
    tokenizer = bertsmith.load(name).tokenizer
    tokens = sum(len(tokenizer.encode(text)) for pair in pairs for text in pair)
    valid = [(f"{query} unseen", answer) for query, answer in pairs[:2]]  # so that every pair trains
    trainer = prepared_trainer(rows=pairs, valid=valid, model=name, epochs=100, batch_tokens=ceil(tokens / steps))

    def ours() -> None:
        for _ in range(steps):
            trainer.step()
        assert trainer.progress.epochs % 1 == 0

    def baseline(attention: str) -> Callable[[], None]:
        model = SentenceTransformer(name, device="cpu", model_kwargs={"attn_implementation": attention}).train()
        loss = MultipleNegativesRankingLoss(model)
        optimizer = torch.optim.AdamW(model.parameters(), 2e-5, fused=True)
        batches = [
            [model.preprocess(list(side)) for side in zip(*pairs[start : start + batch], strict=True)]
            for start in range(0, len(pairs), batch)
        ]

        def run() -> None:
            for features in batches:
                with hardware.autocast():
                    value = loss([dict(side) for side in features], None)
                value.backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()

        return run

    runs = {"bertsmith": ours} | {f"sentence-transformers, {kind}": baseline(kind) for kind in ("sdpa", "eager")}
    return {title: partial(seconds_of, run) for title, run in runs.items()}


def main() -> None:
    parser = argument_parser(__doc__, "data")
    parser.add_argument("experiment", choices=["embed", "train"])
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    keep_freed_memory()
    if arguments.experiment == "embed":
        contenders = embedding(arguments.data)
    else:
        contenders = training(MINILM, nfcorpus_pairs(arguments.data, 2 * 16), 16)
    # The first round warms up.
    _, *rounds = ({name: run() for name, run in contenders.items()} for _ in range(1 + arguments.rounds))
    first = next(iter(contenders))
    print(f"| Contender | Seconds | Its time over that of {first} (range) |\n|---|---|---|")
    for name in contenders:
        ratios = [times[name] / times[first] for times in rounds]
        seconds = median(times[name] for times in rounds)
        print(f"| {name} | {seconds:.2f} | {median_and_range(ratios)} |")


if __name__ == "__main__":
    main()
