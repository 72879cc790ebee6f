"""The time of an epoch of fine-tuning a classifier, compared with `transformers`' Trainer at its best.

    python benchmarks/finetune_speed.py FILE MODEL [--steps N]

Both train on the same rows, with the same batch size, dropout, fused AdamW and clipping. The Trainer pads each
batch to its longest row, groups rows by length, and has bf16 where the hardware does. Each has its own process,
and they take turns. Loading, tokenizing and validation are not timed.

With --steps, the rows are those of that many of the Trainer's batches, from its shortest to its longest. It groups
the whole file first, because a small sample would cost it more padding than a real epoch does.

The last contender is the most that `transformers` could do: a bare loop over ready batches of as many rows and
tokens, cut so that none has padding or a mask. bertsmith's few-shot defaults, which freeze layers, are turned off.
"""

import argparse
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from math import ceil
from pathlib import Path
from statistics import mean, median
from tempfile import TemporaryDirectory
from unittest.mock import patch

import torch
from common import argument_parser, keep_freed_memory, median_and_range, seconds_of
from readers import read_labelled

import bertsmith
from bertsmith.labels import Dataset
from bertsmith.runtime.hardware import Hardware

OURS = "bertsmith"


def token_lengths(data: Dataset, model: str) -> list[int]:
    tokenizer = bertsmith.Tokenizer.load(model)
    return [len(tokenizer.encode(*example.texts)) for example in data.examples]


def grouped_rows(arguments: argparse.Namespace) -> Dataset:
    """The rows in the order that the Trainer's `group_by_length` gives them."""
    from transformers.trainer_pt_utils import get_length_grouped_indices

    data = read_labelled(arguments.file)
    lengths = token_lengths(data, arguments.model)
    order = get_length_grouped_indices(lengths, arguments.batch, generator=torch.Generator().manual_seed(0))
    batches = [order[start : start + arguments.batch] for start in range(0, len(order), arguments.batch)]
    if arguments.steps:
        batches = [batch for batch in batches if len(batch) == arguments.batch]
        batches.sort(key=lambda batch: max(lengths[row] for row in batch))
        batches = [batches[int((step + 0.5) * len(batches) / arguments.steps)] for step in range(arguments.steps)]
    return replace(data, examples=[data.examples[row] for batch in batches for row in batch])


def time_bertsmith(arguments: argparse.Namespace, data: Dataset) -> float:
    keep_freed_memory()
    rows = [
        dict(zip(("text", "pair"), example.texts, strict=False), label=example.label) for example in data.examples
    ]
    # With a validation row of its own, every row trains.
    valid = [rows[0] | {"text": f"{rows[0]['text']} unseen"}]
    with TemporaryDirectory() as folder, patch("bertsmith.finetuning.few_rows._MAX_ROWS", 0):
        model = bertsmith.finetune(
            rows=rows,
            output=folder,
            model=arguments.model,
            valid=valid,
            epochs=1,
            batch_tokens=ceil(mean(token_lengths(data, arguments.model)) * arguments.batch),
            device=arguments.device,
        )
        return model.run["train_seconds"]


def time_trainer(
    arguments: argparse.Namespace, data: Dataset, attention: str = "sdpa", allocator: bool = False
) -> float:
    from baselines.trainer import trainer_for

    if allocator:
        keep_freed_memory()
    hardware = Hardware.choose(arguments.device, "auto")
    trainer = trainer_for(
        arguments.model,
        data,
        max_length=512,
        attention=attention,
        per_device_train_batch_size=arguments.batch,
        num_train_epochs=1,
        train_sampling_strategy="sequential",
        optim="adamw_torch_fused",
        bf16=hardware.precision == "bf16",
        use_cpu=hardware.device.type == "cpu",
    )
    return trainer.train().metrics["train_runtime"]


def time_without_padding(arguments: argparse.Namespace, data: Dataset) -> float:
    from baselines.trainer import trainer_for

    keep_freed_memory()
    hardware = Hardware.choose(arguments.device, "auto")
    trainer = trainer_for(arguments.model, data, max_length=512)
    model, rows, batches = trainer.model.to(hardware.device).train(), trainer.train_dataset, []
    for start in range(0, len(rows), arguments.batch):
        batch = rows[start : start + arguments.batch]
        ids = torch.tensor([token for row in batch for token in row["input_ids"]], device=hardware.device)
        labels = torch.tensor([row["labels"] for row in batch], device=hardware.device)
        batches.append((ids[: len(ids) // len(batch) * len(batch)].view(len(batch), -1), labels))
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5, fused=True)

    def epoch() -> None:
        for ids, labels in batches:
            with hardware.autocast():
                loss = model(ids, labels=labels).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        loss.item()  # waits for a GPU

    return seconds_of(epoch)


CONTENDERS: dict[str, Callable[[argparse.Namespace, Dataset], float]] = {
    OURS: time_bertsmith,
    "Trainer, sdpa": time_trainer,
    "Trainer, eager": partial(time_trainer, attention="eager"),
    "Trainer, our allocator": partial(time_trainer, allocator=True),
    "A bare loop, with no padding": time_without_padding,
}


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("model")
    parser.add_argument("--steps", type=int, help="by default a whole epoch")
    parser.add_argument("--batch", type=int, default=32, help="rows in a step")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--skip", action="append", default=[], help="leave out contenders with this in their name")
    parser.add_argument("--device")
    arguments = parser.parse_args()
    data, context = grouped_rows(arguments), multiprocessing.get_context("spawn")
    names = [name for name in CONTENDERS if not any(word in name for word in arguments.skip)]
    pools = {name: ProcessPoolExecutor(1, context) for name in names}
    rounds = [
        {name: pools[name].submit(CONTENDERS[name], arguments, data).result() for name in names}
        for _ in range(arguments.rounds)
    ]
    print(f"{arguments.model} on {Hardware.for_training(arguments.device, 'auto')}, {len(data.examples):,} rows\n")
    print("| Contender | Seconds | Our speed-up (range) |\n|---|---|---|")
    for name in names:
        seconds = median(times[name] for times in rounds)
        print(f"| {name} | {seconds:.1f} | {median_and_range([times[name] / times[OURS] for times in rounds])} |")


if __name__ == "__main__":
    main()
