"""Pre-training speed and memory on a CPU, compared with `transformers`' BertForPreTraining.

    python benchmarks/pretrain.py [CORPUS VOCAB_TXT] --preset mini

Every contender trains the same model on the same examples and masks: length 128, 15% masking, dropout 0.1, fused
AdamW and clipping at 1. `transformers` pads each batch to its longest example. Only real tokens count, and the
time includes making the batches. Each contender has its own process, and they take turns, so a slow moment of the
machine falls on all alike. Memory is the peak resident size.

With no corpus, it makes one up, with a vocabulary as large as that of `bert-base-uncased`. On a processor without
bf16, pass `--skip bf16`, because emulating it takes minutes for each round.
"""

import argparse
import multiprocessing
import platform
import sys
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter
from types import SimpleNamespace

import numpy as np
import torch
from common import argument_parser, keep_freed_memory, median_and_range
from matrix_rate import OPERATIONS, fastest_product

from bertsmith.checkpoint.families.bert import BERT
from bertsmith.nn.config import PRESETS, BertConfig
from bertsmith.nn.memory import pretraining_micro_batch_tokens
from bertsmith.options import PretrainOptions
from bertsmith.pretraining.masking import NO_LABEL, MaskedBatch
from bertsmith.pretraining.objective import Pretraining
from bertsmith.pretraining.run import build_trainer, read_inputs, tokenize_and_split
from bertsmith.runtime.hardware import Hardware, to_device
from bertsmith.training.loop import Trainer

OURS, CEILING = "bertsmith", "matrix products"
# Enough that the ceiling is a sustained rate, as training's is.
_PRODUCTS_A_STEP = 16
# One step, which returns its tokens and the floating-point operations that it needed.
Work = Callable[[], tuple[int, float]]


def write_made_up_corpus(folder: Path) -> tuple[Path, Path]:
    """Two million words with Zipf's frequencies, in sentences of 5 to 40."""
    special_tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "."]
    words = np.array([f"w{number}" for number in range(30_522 - len(special_tokens))])
    generator = np.random.default_rng(0)
    weights, lengths = 1 / np.arange(1, len(words) + 1), generator.integers(5, 41, 90_000)
    drawn = generator.choice(words, lengths.sum(), p=weights / weights.sum())
    lines = [f"{' '.join(sentence)}.\n" for sentence in np.split(drawn, np.cumsum(lengths)[:-1])]
    (folder / "corpus.txt").write_text("\n".join("".join(lines[at : at + 50]) for at in range(0, len(lines), 50)))
    (folder / "vocab.txt").write_text("\n".join([*special_tokens, *words]) + "\n")
    return folder / "corpus.txt", folder / "vocab.txt"


def our_run(arguments: argparse.Namespace) -> tuple[Trainer, Pretraining]:
    options = PretrainOptions(
        arguments.corpus,
        vocab=arguments.vocab,
        preset=arguments.preset,
        recipe="paper",
        steps=10**6,
        batch_tokens=arguments.batch_tokens,
    )
    inputs = read_inputs(options)
    return build_trainer(options, Hardware.for_training("cpu", "auto"), inputs, tokenize_and_split(options, inputs))


def needed_operations(config: BertConfig, batch: MaskedBatch) -> float:
    """Those of the matrix products, with no padding, and in the last layer only for the rows that a head reads."""
    hidden, layers, lengths = config.hidden_size, config.num_hidden_layers, batch.packed.lengths
    tokens, read = lengths.sum(), len(batch.rows) + len(lengths)
    dense = hidden**2 * (12 * (layers - 1) * tokens + 2 * tokens + 10 * read)
    attention = 2 * hidden * (lengths**2).sum() * (layers - 1 + read / tokens)
    head = len(batch.rows) * hidden * (hidden + config.vocab_size)
    return 6.0 * (dense + attention + head)


def ours(arguments: argparse.Namespace, allocator: bool = True) -> Work:
    if allocator:
        keep_freed_memory()
    trainer, objective = our_run(arguments)
    trainer.dropout, trainer.compiles, seen = not arguments.no_dropout, True, []
    trainer.objective = SimpleNamespace(losses=lambda step: seen.append(step) or objective.losses(step))

    def work() -> tuple[int, float]:
        trainer.step()
        step = seen.pop()
        return step.tokens, sum(needed_operations(objective.model.network.config, b) for b in step.batches)

    return work


def padded(batch: MaskedBatch, device: torch.device) -> dict[str, torch.Tensor]:
    packed = batch.packed
    labels = np.full(len(packed.ids), -100)
    labels[batch.rows] = batch.targets

    def grid(values: np.ndarray | int, filler: int = 0) -> np.ndarray:
        result = np.full((len(packed.lengths), packed.lengths.max()), filler)
        result[packed.text_of_row, packed.positions] = values
        return result

    arrays = {
        "input_ids": grid(packed.ids),
        "token_type_ids": grid(packed.segments),
        "attention_mask": grid(1),
        "labels": grid(labels, -100),
        "next_sentence_label": np.where(batch.next_labels == NO_LABEL, -100, batch.next_labels),
    }
    return {name: to_device(array, device) for name, array in arrays.items()}


def with_transformers(
    arguments: argparse.Namespace, precision: str, compiled: bool = False, allocator: bool = False
) -> Work:
    import transformers

    if allocator:
        keep_freed_memory()
    _, objective = our_run(arguments)
    hardware, steps = Hardware.choose("cpu", precision), objective.stream.steps()
    shape = BERT.write_config(objective.model.network.config)
    config = transformers.BertConfig(**shape, attn_implementation=arguments.attention)
    # transformers keeps logits for every token.
    most_tokens = pretraining_micro_batch_tokens(objective.model.network.config, 1, 128, hardware)
    objective.model.network.to("meta")
    model = transformers.BertForPreTraining(config).to(hardware.device).train(not arguments.no_dropout)
    forward = torch.compile(model) if compiled else model
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, weight_decay=0.01, fused=True)

    def work() -> tuple[int, float]:
        step = next(steps)
        batches = step.micro_batches(most_tokens)
        for batch in batches:
            inputs = padded(batch, hardware.device)
            for tensor in inputs.values() if compiled else ():
                torch._dynamo.maybe_mark_dynamic(tensor, 0)
            with hardware.autocast():
                loss = forward(**inputs).loss
            (loss / len(batches)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return step.tokens, 0

    return work


def ceiling(_: argparse.Namespace) -> Work:
    keep_freed_memory()
    hardware = Hardware.for_training("cpu", "auto")
    product = fastest_product(hardware.integers or hardware.precision)

    def work() -> tuple[int, float]:
        for _ in range(_PRODUCTS_A_STEP):
            product()
        return 0, _PRODUCTS_A_STEP * OPERATIONS

    return work


CONTENDERS: dict[str, Callable[[argparse.Namespace], Work]] = {
    OURS: ours,
    CEILING: ceiling,
    "transformers fp32": partial(with_transformers, precision="fp32"),
    "transformers bf16": partial(with_transformers, precision="bf16"),
    "transformers compiled": partial(with_transformers, precision="auto", compiled=True),
    "bertsmith, stock allocator": partial(ours, allocator=False),
    "transformers eager, our allocator": partial(with_transformers, precision="auto", allocator=True),
    "transformers, our allocator and compiled": partial(
        with_transformers, precision="auto", compiled=True, allocator=True
    ),
}


def serve(name: str, arguments: argparse.Namespace, pipe: Connection) -> None:
    import resource  # here, because windows.py uses the rest of this file

    work = CONTENDERS[name](arguments)
    while steps := pipe.recv():
        started = perf_counter()
        tokens, operations = np.sum([work() for _ in range(steps)], axis=0)
        seconds = perf_counter() - started
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        pipe.send({"tokens": tokens / seconds, "operations": operations / seconds, "memory": resident})


def measure(arguments: argparse.Namespace) -> dict[str, list[dict[str, float]]]:
    context, pipes = multiprocessing.get_context("spawn"), {}

    def turn(name: str, steps: int) -> dict[str, float]:
        pipes[name].send(steps)
        return pipes[name].recv()

    for name in CONTENDERS:
        if not any(word in name for word in arguments.skip):
            pipes[name], theirs = context.Pipe()
            context.Process(target=serve, args=(name, arguments, theirs), daemon=True).start()
            theirs.close()
            turn(name, 2 * arguments.steps)
    rounds = [{name: turn(name, arguments.steps) for name in pipes} for _ in range(arguments.rounds)]
    for pipe in pipes.values():
        pipe.send(0)
    return {name: [results[name] for results in rounds] for name in pipes}


def report(results: dict[str, list[dict[str, float]]]) -> None:
    def ratios(name: str, key: str) -> list[float]:
        return [mine[key] / theirs[key] for mine, theirs in zip(results[OURS], results[name], strict=True)]

    print("| Contender | Tokens a second | Our speed-up (range) | Peak memory, GB | Ours over theirs |")
    print("|---|---|---|---|---|")
    for name, rounds in results.items():
        if name != CEILING:
            speed = ratios(name, "tokens")
            print(
                f"| {name} | {median(r['tokens'] for r in rounds):,.0f} "
                f"| {median_and_range(speed)} "
                f"| {rounds[-1]['memory'] / 1e9:.2f} | {ratios(name, 'memory')[-1]:.2f} |"
            )
    rates = {name: median(r["operations"] for r in results[name]) / 1e9 for name in (OURS, CEILING)}
    print(
        f"\nLarge matrix products: {rates[CEILING]:.0f} GFLOP/s. Our training: {rates[OURS]:.0f} GFLOP/s, "
        f"{median(ratios(CEILING, 'operations')):.0%} of that."
    )


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("corpus", nargs="?")
    parser.add_argument("vocab", nargs="?", help="the vocab.txt of bert-base-uncased")
    parser.add_argument("--preset", choices=PRESETS, default="mini")
    parser.add_argument("--batch-tokens", type=int, help="by default, what bertsmith chooses")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--steps", type=int, default=3, help="in each turn")
    parser.add_argument("--attention", choices=("eager", "sdpa"), default="sdpa", help="that of transformers")
    parser.add_argument(
        "--skip", action="append", default=[], help="leave out the contenders with this in their name"
    )
    parser.add_argument("--no-dropout", action="store_true", help="on both sides")
    arguments = parser.parse_args()
    if arguments.corpus and not arguments.vocab:
        parser.error("give a vocabulary with the corpus")
    with TemporaryDirectory() as folder:
        if not arguments.corpus:
            arguments.corpus, arguments.vocab = write_made_up_corpus(Path(folder))
        results = measure(arguments)
    hardware = Hardware.for_training("cpu", "auto")
    print(f"{arguments.preset} on {hardware}, {torch.get_num_threads()} threads, {platform.machine()}\n")
    report(results)


if __name__ == "__main__":
    main()
