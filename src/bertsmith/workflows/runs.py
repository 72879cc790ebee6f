"""A training run and its folder: whether a command continues what is there, and saving."""

import json
from dataclasses import replace
from typing import Any

from bertsmith.errors import InputError
from bertsmith.files.atomic import write_text
from bertsmith.store.card import write_card
from bertsmith.store.folder import TrainedBert, write_model
from bertsmith.store.output import Output
from bertsmith.store.record import MODEL, Record
from bertsmith.training.budget import clock
from bertsmith.training.loop import Trainer
from bertsmith.workflows.recipes import flag

_HASHED = {"data": "the data", "valid": "the --valid data", "vocab": "the --vocab", "model": "the starting --model"}


def run_to_continue(output: Output, asked: Record) -> Record | None:
    """The earlier run of this very command, if the folder holds one. Anything else there needs --overwrite."""
    previous = output.previous
    if previous is None:
        return None
    if previous.kind != MODEL:
        raise InputError(
            f"{output.folder} holds a vocabulary. Pass --overwrite to replace it, or give -o another folder."
        )
    changes = [
        f"{flag(name)} was {_shown(name, previous.options.get(name))} and is now {_shown(name, value)}"
        for name, value in asked.options.items()
        if previous.options.get(name) != value
    ]
    changes += [
        f"{_HASHED[name]} has changed" for name, hash in asked.hashes.items() if previous.hashes.get(name) != hash
    ]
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


def save_run(output: Output, asked: Record, model: TrainedBert, trainer: Trainer, finished: bool) -> None:
    progress = trainer.progress
    record = replace(
        asked,
        finished=finished,
        trained_heads=sorted(model.heads),
        trained_positions=model.positions,
        sinusoidal=model.sinusoidal,
        run={
            "steps": progress.steps,
            "tokens": progress.tokens,
            "train_seconds": progress.seconds,
            "epochs": progress.epochs,
            "metrics": trainer.metrics,
        },
    )
    with output.saving(record) as folder:
        write_model(folder, model)
        write_card(folder, model, record)
        write_text(folder / "metrics.jsonl", "".join(f"{json.dumps(row)}\n" for row in progress.history))
        if not finished:
            trainer.write_checkpoint(folder)
