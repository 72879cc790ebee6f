"""The training loop."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from random import Random
from statistics import fmean
from time import perf_counter

import torch
from torch import nn

from bertsmith.notes import counted, warn
from bertsmith.runtime.hardware import Hardware
from bertsmith.tasks.protocol import Objective, Progress, Step
from bertsmith.training.budget import Budget
from bertsmith.training.checkpoint import Best, restore_checkpoint, write_checkpoint
from bertsmith.training.display import Curves, Display, describe_metrics
from bertsmith.training.optimizer import Optimizer, Schedule, full_lr
from bertsmith.training.stopping import Stopping

SECONDS_BETWEEN_SAVES = 300
SECONDS_BETWEEN_VALIDATIONS = 10
# A run's pace is known after this long.
SECONDS_BEFORE_COMPILING = 20
# Compiling is taken to cost a minute and to save a fifth of the time, so less than this would not earn it back.
_SECONDS_WORTH_COMPILING = 300
# Validation takes at most this share of a run's time, and a long run needs no more than a curve's worth of it.
_VALIDATION_SHARE = 0.03
_CURVE_GROWTH = 0.02


def compiling_pays(seconds: float, spent: float) -> bool:
    """Whether enough is left of a run that has taken `seconds` for the share `spent` of its budget."""
    if seconds < SECONDS_BEFORE_COMPILING or not spent:
        return False
    seconds_left = seconds * (1 - spent) / spent
    return seconds_left >= _SECONDS_WORTH_COMPILING


@dataclass
class Trainer:
    network: nn.Module
    objective: Objective
    hardware: Hardware
    budget: Budget
    schedule: Schedule
    dropout: bool
    seed: int
    best: Best | None = None  # if given, each epoch is validated and the best one is delivered
    lr_scale: Callable[[str], float] = full_lr  # a parameter's share of the learning rate, by its name
    set_compiling: Callable[[bool], None] | None = None  # is told before each step whether compiling would pay
    compiles: bool = False  # once it does, it goes on to the end
    describe: Callable[[dict[str, float]], str] = describe_metrics  # for the progress bar
    progress: Progress = field(default_factory=Progress)
    metrics: dict[str, float] = field(default_factory=dict)  # the latest

    def __post_init__(self) -> None:
        self.network.to(self.hardware.device)
        self._optimizer = Optimizer(
            self.network, self.schedule, self.hardware, lambda loss: self.progress.add_loss(loss), self.lr_scale
        )
        self._steps: Iterator[Step] = self.objective.steps(self.progress.cursor)
        self._lr = 0.0

    def restore(self, folder: Path, same_data: bool = True) -> None:
        self.progress = restore_checkpoint(folder, self._optimizer, self.best, same_data)
        self._steps = self.objective.steps(self.progress.cursor)

    def write_checkpoint(self, folder: Path) -> None:
        write_checkpoint(folder, self._optimizer, self.progress, self.best)

    def step(self) -> None:
        started = perf_counter()
        progress = self.progress
        step = next(self._steps)
        self._lr = self.schedule.lr_at(self.budget.spent_halfway_through(step, progress), progress.steps)
        self.network.train(self.dropout)
        if self.set_compiling:
            self.compiles = self.compiles or compiling_pays(progress.seconds, self.budget.spent(progress))
            self.set_compiling(self.compiles)
        # A step's dropout follows from its number alone, so neither a resume nor a validation changes it.
        seed = Random(f"{self.seed} {progress.steps}").getrandbits(63) ^ self.hardware.ranks.rank
        with self.hardware.seeded(seed), torch.enable_grad():
            self._optimizer.update(self.objective.losses(step), self._lr)
        progress.add(step, perf_counter() - started)

    def run(self, save: Callable[[bool], None], output: Path, how_to_resume: str = "") -> None:
        """Spends the budget. `save` is told whether the run has finished, and the curves go in `output`."""
        if not self.hardware.ranks.leads:
            self._follow()
            return
        with Stopping() as stopping, closing(Curves(output)) as curves:
            try:
                self._spend_budget(stopping, save, curves)
                if not self.best or self.best.judged < self.progress.steps:
                    self._validate(stopping, quick=False)
                self._go_back_to_best()
            except (KeyboardInterrupt, SystemExit):
                with stopping.held():
                    if self.progress.steps:
                        save(False)
                        warn(f"Stopped after {counted(self.progress.steps, 'step')}. {how_to_resume}")
                    self._dismiss(stopping.received)
                raise
            if self.progress.steps < (warmup := self.schedule.fewest_warmup_steps):
                warn(f"The warm-up takes {warmup} steps, and outlasted the run. Raise its budget.")
            with stopping.held():
                curves.draw(self.progress.history)
                curves.close()  # the last save may remove their folder
                save(True)
                self._dismiss(0)

    def _follow(self) -> None:
        """Steps when the leader does. A signal is passed on to it, so that the run stops only once it is saved."""
        with Stopping() as stopping, stopping.held():
            while self._meet(stopping):
                self.step()

    def _meet(self, stopping: Stopping) -> bool:
        """Before a step, the ranks take the leader's clock and anyone's signal. False if the run is over."""
        ranks = self.hardware.ranks
        own_clock = self.progress.seconds if ranks.leads else 0
        self.progress.seconds, signal_number, over = ranks.highest(own_clock, stopping.pending, 0)
        if signal_number:
            stopping.pending = int(signal_number)
        return not over

    def _dismiss(self, signal_number: int) -> None:
        self.hardware.ranks.highest(self.progress.seconds, signal_number, 1)

    def _spend_budget(self, stopping: Stopping, save: Callable[[bool], None], curves: Curves) -> None:
        progress = self.progress
        validate_at = progress.seconds + SECONDS_BETWEEN_VALIDATIONS
        saved_at = progress.seconds
        with Display() as display:
            while self.budget.spent(progress) < 1:
                epoch_ended = bool(self.best and self.best.is_due(progress))
                if epoch_ended or (progress.steps and progress.seconds >= validate_at):
                    started = perf_counter()
                    display.validated(self._validate(stopping, quick=not epoch_ended))
                    cost = 0 if epoch_ended else perf_counter() - started
                    curves.draw(progress.history)
                    pauses = (cost / _VALIDATION_SHARE, progress.seconds * _CURVE_GROWTH)
                    validate_at = progress.seconds + max(SECONDS_BETWEEN_VALIDATIONS, *pauses)
                with stopping.held():
                    if progress.steps and progress.seconds >= saved_at + SECONDS_BETWEEN_SAVES:
                        save(False)
                        saved_at = progress.seconds
                    self._meet(stopping)
                    self.step()
                display.stepped(progress, self.budget.spent(progress))

    def _validate(self, stopping: Stopping, quick: bool) -> str:
        """Returns what the progress bar should say."""
        progress = self.progress
        losses = self._optimizer.losses
        self._optimizer.read_losses()
        metrics = self.objective.validate(progress, quick)
        row = {"step": progress.steps, "epoch": progress.epochs, "tokens": progress.tokens}
        training = {"lr": self._lr, "train_loss": fmean(losses)} if losses else {}
        with stopping.held():
            self.metrics = metrics or self.metrics
            if metrics or (training and not self.best):
                progress.history.append(row | {"train_seconds": progress.seconds} | training | metrics)
                losses.clear()
            if self.best and not quick:
                self.best.consider(metrics, progress, self._optimizer.parameters)
        if metrics:
            return self.describe(metrics)
        return f"training loss {training['train_loss']:.3f}" if training else ""

    def _go_back_to_best(self) -> None:
        # A run that resumes with its budget spent has no metrics yet.
        if self.best and (self.best.step != self.progress.steps or not self.metrics):
            self.best.give_to(self._optimizer.parameters)
            self.metrics = self.objective.validate(self.progress, quick=False)
