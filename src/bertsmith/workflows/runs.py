"""A training run and its folder: whether a command continues what is there, and saving."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from bertsmith.errors import InputError
from bertsmith.files.atomic import write_text
from bertsmith.files.model_files import ModelFiles
from bertsmith.files.options import AnyPath
from bertsmith.files.paths import hash_values, user_path
from bertsmith.nn.hardware import Hardware
from bertsmith.nn.ranks import Ranks
from bertsmith.notes import keeping_notes, kept_notes, status, warn
from bertsmith.report.run_page import Account, run_page
from bertsmith.store.card import write_card
from bertsmith.store.folder import TrainedBert, write_model
from bertsmith.store.output import REPORT_FILE, Output, claim_output
from bertsmith.store.record import MODEL, Record, read_record
from bertsmith.training.budget import clock
from bertsmith.training.loop import Trainer
from bertsmith.workflows.recipes import flag

_HASHED = {
    "data": "the data",
    "valid": "the --valid data",
    "vocab": "the --vocab",
    "model": "the starting --model",
    "teacher": "the teacher",
    "dictionary": "the --dictionary",
}


@contextmanager
def training_output(output: AnyPath, hardware: Hardware, replaces_any_model: bool) -> Iterator[Output]:
    remedy = "Lower --batch-tokens or --max-length, or take a smaller --preset or --model."
    with (
        hardware.within_memory(remedy),
        keeping_notes(),
        _shared(output, hardware.ranks, replaces_any_model) as out,
    ):
        yield out


@contextmanager
def _shared(output: AnyPath, ranks: Ranks, replaces_any_model: bool) -> Iterator[Output]:
    """The leader claims the folder, and the other ranks only read it."""
    if ranks.leads:
        with claim_output(output, replaces_any_model) as out:
            ranks.wait()
            yield out
        return
    ranks.wait()
    folder = user_path(output)
    if not folder.is_dir():
        raise InputError(f"Rank {ranks.rank} cannot see {folder}. Give -o a folder that all the machines share.")
    yield Output(folder, read_record(ModelFiles(str(folder), folder)))


def run_once(
    output: Output,
    ranks: Ranks,
    asked: Record,
    overwrite: bool,
    in_place: bool,
    train: Callable[[Record | None], None],
) -> None:
    """Calls `train`, with the record of the unfinished run to resume if there is one, unless the run is done."""
    digest = int(hash_values(asked.options, asked.hashes)[:12], 16)
    if ranks.highest(digest, -digest) != [digest, -digest]:
        raise InputError("The ranks differ in their options, data or model. Give every machine the same.")
    if in_place and not overwrite and output.previous and output.previous.hashes.get("model"):
        # The run has since replaced the weights that it started from.
        asked.hashes["model"] = output.previous.hashes["model"]
    earlier = None if overwrite else _run_to_continue(output, asked)
    if earlier and earlier.finished:
        warn(f"{output.folder} already holds this run, finished. Pass --overwrite to train it again.")
    else:
        train(earlier)
        if ranks.leads:
            status(f"The run's report is {output.folder / REPORT_FILE}.")


def resume(output: Output, trainer: Trainer) -> None:
    output.continues_previous = True
    trainer.restore(output.folder)
    status(f"Resuming after step {trainer.progress.steps:,}.")


def _run_to_continue(output: Output, asked: Record) -> Record | None:
    """The earlier run of this very command, if the folder holds one. Anything else there needs --overwrite."""
    previous = output.previous
    if previous is None:
        return None
    if previous.kind != MODEL:
        raise InputError(
            f"{output.folder} holds a {previous.kind}. Pass --overwrite to replace it, or give -o another folder."
        )
    changes = [
        f"{flag(name)} was {_shown(name, previous.options.get(name))} and is now {_shown(name, value)}"
        for name, value in asked.options.items()
        if previous.options.get(name) != value
    ]
    changes += [
        f"{_HASHED[name]} has changed" for name, hash in asked.hashes.items() if previous.hashes.get(name) != hash
    ]
    if previous.command != asked.command:
        changes = [f"it is from {previous.command}"]
    if changes:
        raise InputError(
            f"{output.folder} holds another run: {'; '.join(changes)}. "
            "Pass --overwrite to replace that run, or give -o another folder."
        )
    return previous


def _shown(name: str, value: Any) -> str:
    if value is None or isinstance(value, bool):
        return "given" if value else "not given"
    return clock(value) if name == "time" else str(value)


def save_run(
    output: Output,
    asked: Record,
    model: TrainedBert,
    trainer: Trainer,
    finished: bool,
    outcome: dict[str, Any],
    account: Account,
) -> None:
    progress = trainer.progress
    record = replace(
        asked,
        finished=finished,
        trained_heads=sorted(model.heads),
        trained_positions=model.positions,
        sinusoidal=model.sinusoidal,
        sentence_order=model.sentence_order,
        run={
            "steps": progress.steps,
            "tokens": progress.tokens,
            "train_seconds": progress.seconds,
            "epochs": progress.epochs,
            "metrics": trainer.metrics,
            **outcome,
        },
    )
    heading = {
        "name": output.folder.resolve().name,
        "command": record.command,
        "task": record.task,
        "hardware": str(trainer.hardware),
        "duration": clock(progress.seconds),
        "finished": finished,
        "notes": kept_notes(),
    }
    with output.saving(record) as folder:
        write_model(folder, model)
        write_card(folder, model, record)
        write_text(folder / "metrics.jsonl", "".join(f"{json.dumps(row)}\n" for row in progress.history))
        write_text(folder / REPORT_FILE, run_page(heading, record.run, progress, account))
        if not finished:
            trainer.write_checkpoint(folder)
