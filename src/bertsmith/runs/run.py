"""A training run and its folder: whether a command continues what is there, and saving."""

import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any

import torch

from bertsmith.disk.atomic import write_text
from bertsmith.disk.paths import AnyPath, hash_values, user_path
from bertsmith.errors import InputError
from bertsmith.notes import keeping_notes, kept_notes, status, warn
from bertsmith.report.run_page import Account, run_page
from bertsmith.runs.recipes import flag
from bertsmith.runtime.hardware import Hardware
from bertsmith.runtime.ranks import Ranks
from bertsmith.store.card import write_card
from bertsmith.store.folder import TrainedBert, write_model
from bertsmith.store.output import REPORT_FILE, Output, claim_output, has_successor
from bertsmith.store.record import MODEL, Record
from bertsmith.training.budget import clock
from bertsmith.training.curves import Curves
from bertsmith.training.loop import Trainer

_HASHED = {
    "data": "the data",
    "valid": "the --valid data",
    "vocab": "the --vocab",
    "model": "the starting --model",
    "teacher": "the teacher",
    "dictionary": "the --dictionary",
}


@contextmanager
def training_output(output: AnyPath, hardware: Hardware, in_place: bool, overwrite: bool) -> Iterator[Output]:
    """`in_place` is whether the run starts from the model in `output`, which may then be a third party's."""
    remedy = "Lower --batch-tokens or --max-length, or take a smaller --preset or --model."
    replaces_any_model = in_place and (overwrite or has_successor(output))
    with (
        torch.inference_mode(False),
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
    yield Output.read(folder)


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

    earlier = _run_to_continue(output, asked, overwrite, in_place)
    if earlier and earlier.finished:
        warn(f"{output.folder} already holds this run, finished. Pass --overwrite to train it again.")
        return
    if output.successor:
        warn(f"This run will replace the {output.replaces or MODEL} in {output.folder}, once it has finished.")
    train(earlier)
    if ranks.leads:
        status(f"The run's report is {output.folder / REPORT_FILE}.")


def _run_to_continue(output: Output, asked: Record, overwrite: bool, in_place: bool) -> Record | None:
    """The earlier run of this very command, if the folder holds one. Anything else there needs --overwrite.

    A run that will replace something gets `output.successor` to work in.
    """
    successor = output.read_successor()
    if successor.previous and not _differences(successor.previous, asked):
        output.successor = successor
        return successor.previous
    if overwrite:
        if output.replaces or successor.previous:
            output.successor = successor
        return None

    previous = output.previous
    if previous and in_place and previous.hashes.get("model"):
        # The run has since replaced the weights that it started from.
        asked.hashes["model"] = previous.hashes["model"]
    if previous and previous.kind == MODEL and not _differences(previous, asked):
        return previous

    if successor.previous:
        held = f"another run, unfinished: {'; '.join(_differences(successor.previous, asked))}"
    elif previous and previous.kind == MODEL:
        held = f"another run: {'; '.join(_differences(previous, asked))}"
    elif output.replaces:
        held = f"a {output.replaces}"
    else:
        return None
    raise InputError(f"{output.folder} holds {held}. Pass --overwrite to replace it, or give -o another folder.")


def _differences(earlier: Record, asked: Record) -> list[str]:
    if earlier.command != asked.command:
        return [f"it is from {earlier.command}"]
    differences = []
    for name, value in asked.options.items():
        old_value = earlier.options.get(name)
        if old_value != value:
            differences.append(f"{flag(name)} was {_shown(name, old_value)} and is now {_shown(name, value)}")
    for name, digest in asked.hashes.items():
        if earlier.hashes.get(name) != digest:
            differences.append(f"{_HASHED[name]} has changed")
    return differences


def _shown(name: str, value: Any) -> str:
    if value is None or isinstance(value, bool):
        return "given" if value else "not given"
    return clock(value) if name == "time" else str(value)


def resume(output: Output, trainer: Trainer) -> None:
    output.working.continues_previous = True
    trainer.restore(output.working.folder)
    status(f"Resuming after step {trainer.progress.steps:,}.")


def run_trainer(output: Output, trainer: Trainer, save: Callable[[bool], None]) -> None:
    if trainer.hardware.ranks.leads:
        _check_disk_space(output, trainer)
    if output.successor:
        how_to_resume = (
            f"What {output.folder} held is as it was, and this run is saved in {output.successor.folder}. "
            "The same command resumes it."
        )
    else:
        how_to_resume = (
            "The model is saved and usable. "
            "The same command resumes the run, unless it has --overwrite, which starts again."
        )
    trainer.run(save, output.working.folder, how_to_resume)


def _check_disk_space(output: Output, trainer: Trainer) -> None:
    parameters = list(trainer.network.parameters())
    model_bytes = sum(parameter.nbytes for parameter in parameters)
    # A checkpoint has each trained weight and AdamW's two moments, and in fine-tuning the best weights too.
    copies = 4 if trainer.best else 3
    checkpoint_bytes = copies * sum(parameter.nbytes for parameter in parameters if parameter.requires_grad)
    one_save = model_bytes + checkpoint_bytes
    # A save is written beside the last one, and the checkpoint before that.
    peak = 2 * one_save + checkpoint_bytes

    free = shutil.disk_usage(output.folder).free
    if output.working.continues_previous:
        peak -= sum(path.stat().st_size for path in output.working.folder.glob("*.safetensors"))
    has = f"The disk of {output.folder} has {free / 2**20:,.0f} MB free"
    if free < one_save:
        raise InputError(
            f"{has}, and one save of this run takes {one_save / 2**20:,.0f} MB. "
            "Make room, or give -o a folder on another disk."
        )
    if free < peak:
        warn(f"{has}, and a run of more than a few minutes needs {peak / 2**20:,.0f} MB for its checkpoints.")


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
    if finished and output.successor:
        with closing(Curves(output.folder)) as curves:
            curves.draw(progress.history)
