"""The output folder of a training run: claiming it, resuming what is there, checkpointing and the final save.

with open_run(options, output, hardware) as folder:
    folder.start(record)  # once the inputs have been read and hashed
    folder.prepare(trainer, split_hash)
    folder.fit(snapshot_so_far)
    folder.save(snapshot)
"""

import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from bertsmith.checkpoint.folder import TrainedBert, write_card, write_model
from bertsmith.checkpoint.output import REPORT_FILE, Output, claim_output, has_successor, is_same_folder
from bertsmith.checkpoint.record import MODEL, VOCABULARY, Record
from bertsmith.errors import InputError
from bertsmith.files.atomic import write_text
from bertsmith.files.model_files import ModelFiles
from bertsmith.files.paths import user_path
from bertsmith.notes import counted, note, option, warn
from bertsmith.options import AnyPath, RunOptions
from bertsmith.report import verdict
from bertsmith.report.page import ReportContent, run_page
from bertsmith.runtime.hardware import Hardware
from bertsmith.runtime.ranks import Ranks
from bertsmith.training.budget import clock
from bertsmith.training.display import Curves
from bertsmith.training.loop import Trainer

SPLIT_LOST = "Another release began the run, and the data that it held out cannot be found again."
# The keys of `Record.hashes` that tell one run from another.
_INPUTS = {
    "data": "the data",
    "valid": "the validation data",
    "vocab": "the vocabulary",
    "model": "the starting model",
    "teacher": "the teacher",
    "student": "the student's starting model",
    "dictionary": "the dictionary",
}
_ROWS_OF = {"data": "rows", "valid": "valid_rows"}


class EarlierRun(NamedTuple):
    """An unfinished run of the same command."""

    files: ModelFiles
    record: Record

    @property
    def settings(self) -> dict[str, Any]:
        """Those of the command's `Snapshot`."""
        return {name: value for name, value in self.record.settings.items() if name != "precisions"}

    def has_same_data(self, split_hash: str) -> bool:
        """Whether the rows are read and split just as they were. A run that has lost its split has no hash."""
        return bool(split_hash) and self.settings.get("split") == split_hash


class Snapshot(NamedTuple):
    """What a command puts in a save."""

    model: TrainedBert
    settings: dict[str, Any]  # for `Record.settings`
    results: dict[str, Any]  # for `Record.run`, beside the steps, the time and the trainer's latest metrics
    report: ReportContent


@contextmanager
def open_run(
    options: RunOptions,
    output: AnyPath,
    hardware: Hardware,
    model: AnyPath | None = None,
    vocab: AnyPath | None = None,
) -> Iterator["RunFolder"]:
    """Claims and locks `output`. Read the data inside the block, so that no save can replace an input.

    The run starts from `model` or `vocab`, which may be in `output` itself.
    """
    ranks = hardware.ranks
    in_place = is_same_folder(model, output)
    remedy = f"Lower {option('batch_tokens')} or {option('max_length')}, or take a smaller model."
    with torch.inference_mode(False), hardware.within_memory(remedy), ExitStack() as cleanup:
        if ranks.is_main:
            # A run that starts from the model in its own folder may replace even a third-party one.
            replaces_any_model = in_place and (options.overwrite or has_successor(output))
            claimed = cleanup.enter_context(claim_output(output, replaces_any_model, starts_from=[model, vocab]))
        ranks.barrier()
        if not ranks.is_main:
            if not (path := user_path(output)).is_dir():
                raise InputError(f"Rank {ranks.rank} cannot see {path}. Save in a folder that all machines share.")
            claimed = Output.read(path)
        if is_same_folder(vocab, output) and claimed.replaces == VOCABULARY:
            claimed.replaces = None
        yield RunFolder(claimed, options, hardware, in_place, cleanup)


def check_ranks_agree(ranks: Ranks, hex_digest: str, message: str) -> None:
    digest = int(hex_digest[:12], 16)
    if ranks.all_max(digest, -digest) != [digest, -digest]:
        raise InputError(message)


class RunFolder:
    def __init__(
        self, output: Output, options: RunOptions, hardware: Hardware, in_place: bool, cleanup: ExitStack
    ) -> None:
        self.hardware = hardware
        self.is_finished = False  # whether the folder already held this run, finished
        self.earlier: EarlierRun | None = None  # the run to resume
        self._precisions = [hardware.integers or hardware.precision]  # those that the run has trained in, in order
        self._output = output
        self._options = options
        self._in_place = in_place
        self._cleanup = cleanup

    @property
    def files(self) -> ModelFiles:
        return ModelFiles.locate(self._output.folder)

    def start(self, record: Record) -> None:
        """Compares this run with what the folder holds, and sets `is_finished` or `earlier`."""
        self.record = record
        output = self._output
        message = "The ranks differ in their options, data or model. Give every machine the same."
        check_ranks_agree(self.hardware.ranks, record.run_id, message)
        same_run = self._find_same_run()
        if same_run and same_run.finished:
            warn(f"{output.folder} already holds this run, finished. Pass {option('overwrite', True)} to redo it.")
            self.is_finished = True
            return
        if output.successor:
            warn(f"This run will replace the {output.replaces or MODEL} in {output.folder}, once it has finished.")
        if same_run:
            self.earlier = EarlierRun(ModelFiles.locate(output.working.folder), same_run)
            output.working.continues_previous = True
            (precision,) = self._precisions
            if others := [other for other in same_run.settings.get("precisions", []) if other != precision]:
                note(f"The run has trained in {' and '.join(others)}, and goes on in {precision}.")
                self._precisions = [*others, precision]

    def _find_same_run(self) -> Record | None:
        """Anything else in the folder needs `overwrite`, and stays until this run has finished in a subfolder."""
        output = self._output
        successor = output.read_successor()
        if successor.previous and not self._differences(successor.previous):
            output.successor = successor
            return successor.previous
        if self._options.overwrite:
            if output.replaces or successor.previous:
                output.successor = successor
            return None

        previous = output.previous if output.previous and output.previous.kind == MODEL else None
        if previous and self._in_place and previous.hashes.get("model"):
            # The run has since replaced the weights that it started from.
            self.record.hashes["model"] = previous.hashes["model"]
        if previous and not self._differences(previous):
            return previous

        if successor.previous:
            held = f"another run, unfinished: {'; '.join(self._differences(successor.previous))}"
        elif previous:
            held = f"another run: {'; '.join(self._differences(previous))}"
        elif output.replaces:
            held = f"a {output.replaces}"
        else:
            return None
        raise InputError(
            f"{output.folder} holds {held}. Pass {option('overwrite', True)} to replace it, or save elsewhere."
        )

    def _differences(self, earlier: Record) -> list[str]:
        if earlier.command != self.record.command:
            return [f"it is from {earlier.command}"]
        differences = []
        for name, value in self.record.options.items():
            # An option that the earlier release lacked had its default.
            old_value = earlier.options.get(name, getattr(type(self._options), name, None))
            if old_value != value:
                differences.append(f"{option(name)} was {_show(name, old_value)} and is now {_show(name, value)}")
        # An unfinished run may move to other hardware. A finished one must not pass for one in another precision.
        precisions = earlier.settings.get("precisions", self._precisions)
        if earlier.finished and self._options.precision != "auto" and precisions != self._precisions:
            was, now = " and ".join(precisions), self._precisions[0]
            differences.append(f"{option('precision')} was {was} and is now {now}")
        old, new = earlier.hashes, self.record.hashes
        for name, words in _INPUTS.items():
            # Data is the same if its bytes are, or else its rows. An unfinished run of format 1 has neither.
            rows = _ROWS_OF.get(name)
            same_rows = rows and (name not in old or old.get(rows) == new.get(rows))
            if old.get(name) != new.get(name) and not same_rows:
                differences.append(f"{words} has changed")
        return differences

    def prepare(self, trainer: Trainer, split_hash: str) -> None:
        """Restores the earlier run's checkpoint into the trainer, and checks that the disk has room for more."""
        self._trainer = trainer
        if self.earlier:
            trainer.restore(self._output.working.folder, self.earlier.has_same_data(split_hash))
            note(f"Resuming after step {trainer.progress.steps:,}.")
        if self.hardware.ranks.is_main:
            _check_disk_space(self._output, trainer)

    def fit(self, snapshot: Callable[[], Snapshot]) -> None:
        """Trains, and saves a checkpoint with `snapshot()` every few minutes and on a signal.

        From then on, signals are deferred until the folder is closed. The ranks other than 0 return only after
        rank 0 has called `save`.
        """
        trainer = self._trainer
        self._snapshot = snapshot
        self._cleanup.enter_context(trainer.signals.handled())
        if not self.hardware.ranks.is_main:
            trainer.follow()
            return
        with self.interruptible():
            trainer.fit(self._save_checkpoint, self._output.working.folder)

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """A signal inside the block saves a checkpoint and stops the run."""
        trainer, signals = self._trainer, self._trainer.signals
        try:
            signals.stop_deferring()
            yield
            signals.is_deferring = True
        except (KeyboardInterrupt, SystemExit):
            signals.is_deferring = True
            if trainer.progress.steps:
                self._save_checkpoint()
                advice = _how_to_resume(self._output, self._options.overwrite)
                warn(f"Stopped after {counted(trainer.progress.steps, 'step')}. {advice}")
            trainer.release_followers(signals.received)
            raise

    def save(self, snapshot: Snapshot) -> None:
        """Saves the finished run."""
        self._write(snapshot, finished=True)
        if self._output.successor:  # the curves were in the subfolder, which is now gone
            with closing(Curves(self._output.folder)) as curves:
                curves.draw(self._trainer.progress.history)
        self._trainer.release_followers()
        note(f"The run's report is {self._output.folder / REPORT_FILE}.")

    def _save_checkpoint(self) -> None:
        snapshot, progress = self._snapshot(), self._trainer.progress
        scored_at = int(progress.history[-1]["step"]) if self._trainer.metrics else None
        status = {"scored_at_step": scored_at, "verdict": verdict.of_unfinished(progress.steps, scored_at)}
        self._write(snapshot._replace(results=snapshot.results | status), finished=False)

    def _write(self, snapshot: Snapshot, finished: bool) -> None:
        model, trainer, progress = snapshot.model, self._trainer, self._trainer.progress
        run = {
            "steps": progress.steps,
            "tokens": progress.tokens,
            "train_seconds": progress.seconds,
            "epochs": progress.epochs,
            "metrics": trainer.metrics,
            **snapshot.results,
        }
        record = replace(
            self.record,
            finished=finished,
            settings=snapshot.settings | {"precisions": self._precisions},
            run=run,
            trained_heads=sorted(model.heads),
            trained_positions=model.positions,
            continued_positions=model.continued_positions,
            sinusoidal=model.sinusoidal,
            sentence_order=model.sentence_order,
        )
        history: list[dict[str, Any]] = list(progress.history)
        if finished and history and not run["metrics"].items() <= history[-1].items():
            # The saved model is an earlier epoch, or has been calibrated.
            history.append({"step": progress.steps, "saved": True} | run["metrics"])
        heading = {
            "name": self._output.folder.resolve().name,
            "command": record.command,
            "task": record.task,
            "hardware": ", and earlier in ".join([str(self.hardware), *self._precisions[:-1]]),
            "duration": clock(progress.seconds),
        }
        page = run_page(heading, run, progress.history, progress.losses, snapshot.report)
        with self._output.saving(record) as folder:
            write_model(folder, model)
            write_card(folder, model, record)
            write_text(folder / "metrics.jsonl", "".join(f"{json.dumps(row)}\n" for row in history))
            write_text(folder / REPORT_FILE, page)
            if not finished:
                trainer.write_checkpoint(folder)


def _show(name: str, value: Any) -> str:
    if value is None or isinstance(value, bool):
        return "given" if value else "not given"
    return clock(value) if name == "time" else str(value)


def _how_to_resume(output: Output, overwrite: bool) -> str:
    if output.successor:
        return (
            f"What {output.folder} held is unchanged, and this run is saved in {output.successor.folder}. "
            "The same command resumes it."
        )
    without = f" without {option('overwrite', True)}" if overwrite else ""
    return f"The model is saved and usable. The same command{without} resumes the run."


def _check_disk_space(output: Output, trainer: Trainer) -> None:
    parameters = list(trainer.network.parameters())
    model_bytes = sum(parameter.nbytes for parameter in parameters)
    # A checkpoint has each trained weight and AdamW's two moments, and in fine-tuning the best weights too.
    copies = 4 if trainer.best else 3
    checkpoint_bytes = copies * sum(parameter.nbytes for parameter in parameters if parameter.requires_grad)
    one_save = model_bytes + checkpoint_bytes
    # While a save is written, the disk also holds the last save and the checkpoint before that.
    peak = 2 * one_save + checkpoint_bytes

    free = shutil.disk_usage(output.folder).free
    if output.working.continues_previous:
        peak -= sum(path.stat().st_size for path in output.working.folder.glob("*.safetensors"))
    disk = f"The disk of {output.folder} has {free / 2**20:,.0f} MB free"
    if free < one_save:
        raise InputError(
            f"{disk}, and one save of this run takes {one_save / 2**20:,.0f} MB. "
            "Make room, or save on another disk."
        )
    if free < peak:
        warn(f"{disk}, and a run of more than a few minutes needs {peak / 2**20:,.0f} MB for its checkpoints.")
