"""The skeleton of every training run: claiming its folder, resuming what is there, training and saving."""

import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch

from bertsmith.checkpoint.card import write_card
from bertsmith.checkpoint.folder import TrainedBert, write_model
from bertsmith.checkpoint.output import REPORT_FILE, Output, claim_output, has_successor, is_same_folder
from bertsmith.checkpoint.record import MODEL, VOCABULARY, Record
from bertsmith.errors import InputError
from bertsmith.files.atomic import write_text
from bertsmith.files.model_files import ModelFiles
from bertsmith.files.paths import user_path
from bertsmith.nn.bert import PretrainingBert
from bertsmith.nn.task_bert import TaskBert
from bertsmith.notes import flag, note, warn
from bertsmith.options import AnyPath
from bertsmith.pretraining.objective import Pretraining
from bertsmith.report import verdict
from bertsmith.report.run_page import ReportContent, run_page
from bertsmith.runtime.hardware import Hardware
from bertsmith.runtime.ranks import Ranks
from bertsmith.training.budget import clock
from bertsmith.training.checkpoint import Best
from bertsmith.training.display import Curves, describe_metrics
from bertsmith.training.loop import Trainer
from bertsmith.training.objective import Finetuning
from bertsmith.training.settings import RunSettings

_HASHED = {
    "data": "the data",
    "valid": "the --valid data",
    "vocab": "the --vocab",
    "model": "the starting --model",
    "teacher": "the teacher",
    "dictionary": "the --dictionary",
}
_AS_READ = {"data": "rows", "valid": "valid_rows"}
_RANKS_DIFFER = "The ranks differ in their options, data or model. Give every machine the same."
SPLIT_LOST = "Another release began the run, and the data that it held out cannot be found again."


class EarlierRun(NamedTuple):
    """An unfinished run of the same command."""

    files: ModelFiles
    record: Record

    @property
    def settings(self) -> dict[str, Any]:
        """As `RunState` gave them."""
        return self.record.settings

    def has_same_data(self, split_hash: str) -> bool:
        """Whether the rows are read and split just as they were. A run that has lost its split has no hash."""
        return bool(split_hash) and self.settings.get("split") == split_hash

    def has_split(self, split_hash: str, rows_hash: str) -> bool:
        """Whether today's held-out rows are that run's. Format 1 has only a hash of all its rows."""
        if "split" in self.settings:
            return self.has_same_data(split_hash)
        return self.record.hashes["rows"] == rows_hash


class RunState(NamedTuple):
    """What a command puts in a save."""

    model: TrainedBert
    settings: dict[str, Any]  # as they were derived
    results: dict[str, Any]  # beyond those that every run has
    report: ReportContent


class Run(Protocol):
    """A run that is ready for its next step."""

    trainer: Trainer
    has_same_data: bool  # whether it resumes on the very rows, split as they were

    def begin(self, record: Record) -> None:
        """Called on the leader, before it takes a step."""

    def state(self, finished: bool) -> RunState: ...


class TrainingJob(Protocol):
    """A command's inputs, once they have been found and checked."""

    def record(self) -> Record:
        """The options and the hashes of the inputs, which tell this run from any other."""

    def set_up(self, earlier: EarlierRun | None = None) -> Run: ...


def train(
    read_job: Callable[[], TrainingJob],
    output: AnyPath,
    hardware: Hardware,
    overwrite: bool,
    model: AnyPath | None = None,
    vocab: AnyPath | None = None,
) -> ModelFiles:
    """Trains a job to its end, unless `output` already holds that run, finished.

    The job is read once the folder is claimed. It starts from `model` or `vocab`, which may be in `output`.
    """
    ranks = hardware.ranks
    in_place = is_same_folder(model, output)
    # A run that starts from the model in its own folder may replace even a third-party one.
    replaces_any_model = in_place and (overwrite or has_successor(output))
    remedy = "Lower --batch-tokens or --max-length, or take a smaller --preset or --model."
    with (
        torch.inference_mode(False),
        hardware.within_memory(remedy),
        _shared(output, ranks, replaces_any_model, [model, vocab]) as out,
    ):
        job = read_job()
        asked = job.record()
        check_ranks_agree(ranks, asked.run_id, _RANKS_DIFFER)
        if is_same_folder(vocab, output) and out.replaces == VOCABULARY:
            out.replaces = None
        earlier = _run_to_continue(out, asked, overwrite, in_place)
        if earlier and earlier.finished:
            warn(f"{out.folder} already holds this run, finished. Pass --overwrite to train it again.")
            return ModelFiles.locate(out.folder)
        if out.successor:
            warn(f"This run will replace the {out.replaces or MODEL} in {out.folder}, once it has finished.")

        if earlier:
            run = job.set_up(EarlierRun(ModelFiles.locate(out.working.folder), earlier))
            out.working.continues_previous = True
            run.trainer.restore(out.working.folder, run.has_same_data)
            note(f"Resuming after step {run.trainer.progress.steps:,}.")
        else:
            run = job.set_up()
        if ranks.leads:
            _check_disk_space(out, run.trainer)
            run.begin(asked)
        run.trainer.run(partial(_save, out, asked, run), out.working.folder, _how_to_resume(out))
        if ranks.leads:
            note(f"The run's report is {out.folder / REPORT_FILE}.")
        return ModelFiles.locate(out.folder)


def new_trainer(
    network: PretrainingBert | TaskBert,
    objective: Pretraining | Finetuning,
    settings: RunSettings,
    dropout: bool,
    best: Best | None = None,
    describe: Callable[[dict[str, float]], str] = describe_metrics,
) -> Trainer:
    def set_compiling(compiles: bool) -> None:
        network.bert.planner.compiles = compiles

    return Trainer(
        network,
        objective,
        objective.hardware,
        settings.budget,
        settings.schedule,
        dropout,
        settings.seed,
        best=best,
        lr_scale=settings.schedule.lr_scale,
        set_compiling=set_compiling,
        describe=describe,
    )


@contextmanager
def _shared(
    output: AnyPath, ranks: Ranks, replaces_any_model: bool, starts_from: list[AnyPath | None]
) -> Iterator[Output]:
    """The leader claims the folder, and the other ranks only read it."""
    if ranks.leads:
        with claim_output(output, replaces_any_model, starts_from=starts_from) as out:
            ranks.wait()
            yield out
        return
    ranks.wait()
    folder = user_path(output)
    if not folder.is_dir():
        raise InputError(f"Rank {ranks.rank} cannot see {folder}. Give -o a folder that all the machines share.")
    yield Output.read(folder)


def check_ranks_agree(ranks: Ranks, hex_digest: str, otherwise: str) -> None:
    digest = int(hex_digest[:12], 16)
    if ranks.highest(digest, -digest) != [digest, -digest]:
        raise InputError(otherwise)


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
    for name, what in _HASHED.items():
        # Data is the same if its bytes are, or else its rows. An unfinished run of format 1 has neither to compare.
        rows = _AS_READ.get(name)
        same_rows = rows and (name not in earlier.hashes or earlier.hashes.get(rows) == asked.hashes.get(rows))
        if earlier.hashes.get(name) != asked.hashes.get(name) and not same_rows:
            differences.append(f"{what} has changed")
    return differences


def _shown(name: str, value: Any) -> str:
    if value is None or isinstance(value, bool):
        return "given" if value else "not given"
    return clock(value) if name == "time" else str(value)


def _how_to_resume(output: Output) -> str:
    if output.successor:
        return (
            f"What {output.folder} held is as it was, and this run is saved in {output.successor.folder}. "
            "The same command resumes it."
        )
    return (
        "The model is saved and usable. "
        "The same command resumes the run, unless it has --overwrite, which starts again."
    )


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


def _save(output: Output, asked: Record, run: Run, finished: bool) -> None:
    model, settings, results, report = run.state(finished)
    trainer = run.trainer
    progress = trainer.progress
    if not finished:
        scored_at = int(progress.history[-1]["step"]) if trainer.metrics else None
        results |= {"scored_at_step": scored_at, "verdict": verdict.of_unfinished(progress.steps, scored_at)}
    record = replace(
        asked,
        finished=finished,
        settings=settings,
        trained_heads=sorted(model.heads),
        trained_positions=model.positions,
        continued_positions=model.continued_positions,
        sinusoidal=model.sinusoidal,
        sentence_order=model.sentence_order,
        run={
            "steps": progress.steps,
            "tokens": progress.tokens,
            "train_seconds": progress.seconds,
            "epochs": progress.epochs,
            "metrics": trainer.metrics,
            **results,
        },
    )
    heading = {
        "name": output.folder.resolve().name,
        "command": record.command,
        "task": record.task,
        "hardware": str(trainer.hardware),
        "duration": clock(progress.seconds),
        "finished": finished,
    }
    history: list[dict[str, Any]] = list(progress.history)
    metrics = record.run["metrics"]
    if finished and history and not metrics.items() <= history[-1].items():
        history.append({"step": progress.steps, "saved": True} | metrics)  # of an earlier epoch, or calibrated
    with output.saving(record) as folder:
        write_model(folder, model)
        write_card(folder, model, record)
        write_text(folder / "metrics.jsonl", "".join(f"{json.dumps(row)}\n" for row in history))
        write_text(folder / REPORT_FILE, run_page(heading, record.run, progress, report))
        if not finished:
            trainer.write_checkpoint(folder)
    if finished and output.successor:
        with closing(Curves(output.folder)) as curves:
            curves.draw(progress.history)
