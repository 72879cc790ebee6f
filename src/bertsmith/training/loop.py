"""The training loop. It knows no task: an `Objective` gives it the batches, the losses and the metrics."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from random import Random
from statistics import fmean
from time import perf_counter
from typing import Any, Protocol

import torch

from bertsmith.nn.bert import PretrainingBert
from bertsmith.nn.task_bert import TaskBert
from bertsmith.notes import warn
from bertsmith.runtime.hardware import Hardware
from bertsmith.training.budget import Progress, Step
from bertsmith.training.checkpoint import BestEpoch, read_checkpoint, write_checkpoint
from bertsmith.training.display import Curves, Display, describe_metrics
from bertsmith.training.optimizer import Loss, Optimizer
from bertsmith.training.settings import RunSettings
from bertsmith.training.stopping import StopSignals

SECONDS_BETWEEN_SAVES = 300
SECONDS_BETWEEN_VALIDATIONS = 10
# A run's speed is known after this long.
SECONDS_BEFORE_COMPILING = 20
# Compiling is taken to cost a minute and to save a fifth of the time, so less than this would not earn it back.
_SECONDS_WORTH_COMPILING = 300
# Validation takes at most this fraction of a run's time, and a long run needs no more than a curve's worth of it.
_VALIDATION_FRACTION = 0.03
_CURVE_GROWTH = 0.02


class Objective(Protocol):
    def steps(self, cursor: Sequence[int]) -> Iterator[Step]: ...

    def losses(self, step: Any) -> list[Loss]:
        """One for each of this rank's micro-batches. Over all ranks they sum to the step's loss."""

    def validate(self, progress: Progress, quick: bool) -> dict[str, float]:
        """Returns the metrics. A `quick` validation is only for the curves, and may use a sample or give none."""


def compiling_pays(seconds: float, spent: float) -> bool:
    """Whether enough is left of a run that has taken `seconds` for the fraction `spent` of its budget."""
    if seconds < SECONDS_BEFORE_COMPILING or not spent:
        return False
    seconds_left = seconds * (1 - spent) / spent
    return seconds_left >= _SECONDS_WORTH_COMPILING


class Trainer:
    """With `best`, each epoch is validated, and the best one's weights are loaded at the end."""

    def __init__(
        self,
        network: PretrainingBert | TaskBert,
        objective: Objective,
        hardware: Hardware,
        settings: RunSettings,
        dropout: bool,
        best: BestEpoch | None = None,
        describe: Callable[[dict[str, float]], str] = describe_metrics,
    ) -> None:
        self.network = network.to(hardware.device)
        self.objective = objective
        self.hardware = hardware
        self.settings = settings
        self.budget = settings.budget
        self.dropout = dropout
        self.best = best
        self.compiles = False  # once it does, it goes on to the end
        self.progress = Progress()
        self.metrics: dict[str, float] = {}  # the latest
        self.signals = StopSignals()
        self._describe = describe
        self._optimizer = Optimizer(network, settings.schedule, hardware)
        self._steps = objective.steps(())
        self._lr = 0.0
        self._recent_losses: list[float] = []  # since the last row of the history

    def restore(self, folder: Path, same_data: bool) -> None:
        self.progress = read_checkpoint(folder, self._optimizer, self.best, same_data)
        self._steps = self.objective.steps(self.progress.cursor)

    def write_checkpoint(self, folder: Path) -> None:
        write_checkpoint(folder, self._optimizer, self.progress, self.best)

    def step(self) -> None:
        started = perf_counter()
        progress = self.progress
        step = next(self._steps)
        self._lr = self.settings.schedule.lr_at(self.budget.spent_halfway_through(step, progress), progress.steps)
        self.network.train(self.dropout)
        self.compiles = self.compiles or compiling_pays(progress.seconds, self.budget.spent(progress))
        self.network.bert.planner.compiles = self.compiles
        # A step's dropout follows from its number alone, so neither a resume nor a validation changes it.
        seed = Random(f"{self.settings.seed} {progress.steps}").getrandbits(63) ^ self.hardware.ranks.rank
        with self.hardware.seeded(seed), torch.enable_grad():
            self._record(self._optimizer.update(self.objective.losses(step), self._lr))
        progress.add(step, perf_counter() - started)

    def _record(self, losses: list[float]) -> None:
        self._recent_losses += losses
        for loss in losses:
            self.progress.add_loss(loss)

    def fit(self, save_checkpoint: Callable[[], None], output: Path) -> None:
        """Trains on rank 0 until the budget is spent. TensorBoard's curves go in `output`."""
        progress, best = self.progress, self.best
        with closing(Curves(output)) as curves:
            self._spend_budget(save_checkpoint, curves)
            if not best or best.last_validated_step < progress.steps:
                self._validate(quick=False)
            curves.draw(progress.history)
        # A run that resumes with its budget spent has no metrics yet.
        if best and (best.step != progress.steps or not self.metrics):
            best.load_into(self._optimizer.parameters)
            self.metrics = self.objective.validate(progress, quick=False)
        if progress.steps < (warmup := self.settings.schedule.fewest_warmup_steps):
            warn(f"The warm-up takes {warmup} steps, and outlasted the run. Raise its budget.")

    def _spend_budget(self, save_checkpoint: Callable[[], None], curves: Curves) -> None:
        progress, best = self.progress, self.best
        validate_at = progress.seconds + SECONDS_BETWEEN_VALIDATIONS
        saved_at = progress.seconds
        with closing(Display()) as display:
            while self.budget.spent(progress) < 1:
                epoch_ended = bool(best and progress.epochs % 1 == 0 and progress.steps > best.last_validated_step)
                if epoch_ended or (progress.steps and progress.seconds >= validate_at):
                    started = perf_counter()
                    display.validated(self._validate(quick=not epoch_ended))
                    cost = 0 if epoch_ended else perf_counter() - started
                    curves.draw(progress.history)
                    pauses = (cost / _VALIDATION_FRACTION, progress.seconds * _CURVE_GROWTH)
                    validate_at = progress.seconds + max(SECONDS_BETWEEN_VALIDATIONS, *pauses)
                with self.signals.deferred():
                    if progress.steps and progress.seconds >= saved_at + SECONDS_BETWEEN_SAVES:
                        save_checkpoint()
                        saved_at = progress.seconds
                    self._synchronize()
                    self.step()
                display.stepped(progress, self.budget.spent(progress))

    def _validate(self, quick: bool) -> str:
        """Adds a row to the history, and returns the text for the progress bar."""
        progress = self.progress
        self._record(self._optimizer.read_losses())
        metrics = self.objective.validate(progress, quick)
        row = {"step": progress.steps, "epoch": progress.epochs, "tokens": progress.tokens}
        training = {"lr": self._lr, "train_loss": fmean(self._recent_losses)} if self._recent_losses else {}
        with self.signals.deferred():
            self.metrics = metrics or self.metrics
            if metrics or (training and not self.best):
                progress.history.append(row | {"train_seconds": progress.seconds} | training | metrics)
                self._recent_losses.clear()
            if self.best and not quick:
                self.best.update(metrics, progress, self._optimizer.parameters)
        if metrics:
            return self._describe(metrics)
        return f"training loss {training['train_loss']:.3f}" if training else ""

    def follow(self) -> None:
        """Steps whenever rank 0 does. A signal is passed on to rank 0, so the run stops only once it is saved."""
        with self.signals.deferred():
            while self._synchronize():
                self.step()

    def _synchronize(self) -> bool:
        """Before a step, the ranks take rank 0's clock and any rank's signal. Returns False if the run is over."""
        ranks = self.hardware.ranks
        own_clock = self.progress.seconds if ranks.is_main else 0
        self.progress.seconds, signal_number, is_over = ranks.all_max(own_clock, self.signals.pending, 0)
        if signal_number:
            self.signals.pending = int(signal_number)
        return not is_over

    def release_followers(self, signal_number: int = 0) -> None:
        self.hardware.ranks.all_max(self.progress.seconds, signal_number, 1)
