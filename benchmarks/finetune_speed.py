"""The time of an epoch of fine-tuning, beside `transformers`' Trainer at its best.

    python benchmarks/finetune_speed.py FILE MODEL [--steps N]

Both train on the same rows, with the same number of them in a step, dropout, fused AdamW and clipping. The peer
pads each batch to its longest row, groups rows by length, and has bf16 where the hardware does. Each has a
process of its own, and they take turns. Loading, tokenizing and validation are outside the time on both sides.

With --steps, the rows are those of that many of the peer's batches, from its shortest to its longest. It groups
the whole file first, because a small sample would cost it more padding than a real epoch does.
"""

import argparse
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from math import ceil
from statistics import mean, median
from time import perf_counter

import torch

from bertsmith.cli.main import keep_freed_memory
from bertsmith.data.labelled import Dataset, read_dataset
from bertsmith.data.tables.roles import ColumnSchema
from bertsmith.finetuning.run import FinetuneJob
from bertsmith.options import ReadOptions
from bertsmith.runtime.hardware import Hardware
from bertsmith.text.tokenizer import Tokenizer
from bertsmith.training.tuning import TuningOptions

OURS = "bertsmith"


def lengths_of(data: Dataset, model: str) -> list[int]:
    tokenizer = Tokenizer.load(model)
    return [len(tokenizer.encode(*example.texts)) for example in data.examples]


def grouped_rows(arguments: argparse.Namespace) -> Dataset:
    """The rows in the order that the peer's `group_by_length` gives them."""
    from transformers.trainer_pt_utils import get_length_grouped_indices

    data = read_dataset(arguments.file, None, ReadOptions(), ColumnSchema())
    lengths = lengths_of(data, arguments.model)
    order = get_length_grouped_indices(lengths, arguments.batch, generator=torch.Generator().manual_seed(0))
    batches = [order[start : start + arguments.batch] for start in range(0, len(order), arguments.batch)]
    if arguments.steps:
        batches = [batch for batch in batches if len(batch) == arguments.batch]
        batches.sort(key=lambda batch: max(lengths[row] for row in batch))
        batches = [batches[int((step + 0.5) * len(batches) / arguments.steps)] for step in range(arguments.steps)]
    return replace(data, examples=[data.examples[row] for batch in batches for row in batch])


def ours(arguments: argparse.Namespace, data: Dataset, _: str) -> float:
    keep_freed_memory()
    options = TuningOptions(epochs=1, batch_tokens=ceil(mean(lengths_of(data, arguments.model)) * arguments.batch))
    job = FinetuneJob.read(
        options, Hardware.choose(arguments.device, "auto"), data, None, ReadOptions(), arguments.model
    )
    # With a validation row of its own, every row trains.
    other = data.examples[0]._replace(texts=tuple(f"{text} unseen" for text in data.examples[0].texts))
    trainer = replace(job, valid=replace(data, examples=[other])).set_up().trainer
    started = perf_counter()
    while trainer.progress.epochs < 1:
        trainer.step()
    return perf_counter() - started


def peer(arguments: argparse.Namespace, data: Dataset, name: str) -> float:
    from trainer_peer import trainer_for

    if "allocator" in name:
        keep_freed_memory()
    hardware = Hardware.choose(arguments.device, "auto")
    trainer = trainer_for(
        arguments.model,
        data,
        max_length=512,
        attention="eager" if "eager" in name else "sdpa",
        per_device_train_batch_size=arguments.batch,
        num_train_epochs=1,
        train_sampling_strategy="sequential",
        optim="adamw_torch_fused",
        bf16=hardware.precision == "bf16",
        use_cpu=hardware.device.type == "cpu",
    )
    return trainer.train().metrics["train_runtime"]


CONTENDERS: dict[str, Callable[[argparse.Namespace, Dataset, str], float]] = {
    OURS: ours,
    "Trainer, sdpa": peer,
    "Trainer, eager": peer,
    "Trainer, our allocator": peer,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file")
    parser.add_argument("model")
    parser.add_argument("--steps", type=int, help="by default a whole epoch")
    parser.add_argument("--batch", type=int, default=32, help="rows in a step")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--skip", action="append", default=[], help="leave out the peers with this in their name")
    parser.add_argument("--device")
    arguments = parser.parse_args()
    data, context = grouped_rows(arguments), multiprocessing.get_context("spawn")
    names = [name for name in CONTENDERS if not any(word in name for word in arguments.skip)]
    pools = {name: ProcessPoolExecutor(1, context) for name in names}
    rounds = [
        {name: pools[name].submit(CONTENDERS[name], arguments, data, name).result() for name in names}
        for _ in range(arguments.rounds)
    ]
    print(f"{arguments.model} on {Hardware.choose(arguments.device, 'auto')}, {len(data.examples):,} rows\n")
    print("| Contender | Seconds | Our speed over theirs (range) |\n|---|---|---|")
    for name in names:
        ratios = [times[name] / times[OURS] for times in rounds]
        seconds = median(times[name] for times in rounds)
        print(f"| {name} | {seconds:.1f} | {median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}) |")


if __name__ == "__main__":
    main()
