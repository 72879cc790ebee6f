"""The training loop and its checkpoints. It knows no task: an `Objective` gives the batches, losses and metrics."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from random import Random
from statistics import fmean
from time import perf_counter
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from bertsmith.checkpoint.output import CHECKPOINT_FILE, PREVIOUS_CHECKPOINT_FILE, SUCCESSOR_FOLDER
from bertsmith.checkpoint.weights import standard_name, write_tensors
from bertsmith.errors import InputError
from bertsmith.kernels.fused_ops import multiply_in_integers
from bertsmith.nn.bert import PretrainingBert
from bertsmith.nn.task_bert import TaskBert
from bertsmith.notes import option, warn
from bertsmith.runtime.hardware import Hardware
from bertsmith.tasks.metrics import metric
from bertsmith.training.budget import Progress, Step
from bertsmith.training.display import Curves, Display, describe_metrics
from bertsmith.training.optimizer import ADAM_STATE, Loss, Optimizer
from bertsmith.training.settings import RunSettings
from bertsmith.training.stopping import StopSignals

SECONDS_BETWEEN_SAVES = 300
SECONDS_BETWEEN_VALIDATIONS = 10
# A run's speed is known after this long.
SECONDS_BEFORE_COMPILING = 20
# Compiling is taken to cost a minute and to save a fifth of the time, so less than this would not earn it back.
_SECONDS_WORTH_COMPILING = 300
_VALIDATION_FRACTION = 0.03  # of a run's time, at most
_CURVE_GROWTH = 0.02  # a long run is validated only once its time has grown by this fraction


@dataclass
class BestEpoch:
    """The weights that have scored best at the end of an epoch."""

    metric_name: str
    keeps_last: bool = False  # for so few validation rows that the best of many scores would be luck
    start_metrics: dict[str, float] | None = None  # the starting model's, if it is worth staying near
    score: float | None = None
    step: int = 0
    epoch: float = 0
    last_validated_step: int = 0
    weights: dict[str, Tensor] = field(default_factory=dict)

    def update(self, metrics: dict[str, float], progress: Progress, parameters: dict[str, nn.Parameter]) -> None:
        """Of two equal scores the later wins: on a few validation rows, an early perfect score is luck.

        If neither beats the starting model, the earlier wins, because it has forgotten less.
        """
        score = self._score(metrics)
        beats_start = self.start_metrics is None or score > self._score(self.start_metrics)
        self.last_validated_step = progress.steps
        if self.score is None or score > self.score or (beats_start and (score == self.score or self.keeps_last)):
            self.score = score
            self.step = progress.steps
            self.epoch = progress.epochs
            self.weights.clear()  # so that two copies are never held at once
            self.weights = {name: parameter.detach().to("cpu", copy=True) for name, parameter in parameters.items()}

    def _score(self, metrics: dict[str, float]) -> float:
        """Higher is better."""
        return metric(self.metric_name).gain(metrics[self.metric_name], 0)

    @torch.no_grad()
    def load_into(self, parameters: dict[str, nn.Parameter]) -> None:
        for name, parameter in parameters.items():
            parameter.copy_(self.weights[name])


class Objective(Protocol):
    def steps(self, cursor: Sequence[int]) -> Iterator[Step]: ...

    def losses(self, step: Any) -> list[Loss]:
        """One for each of this rank's micro-batches. Over all ranks they sum to the step's loss."""

    def validate(self, progress: Progress, quick: bool) -> dict[str, float]:
        """Returns the metrics. A `quick` validation is only for the curves, and may use a sample or give none."""


# Takes the progress and the fraction of the budget that is spent. Returns whether it has replaced any weights.
Prune = Callable[[Progress, float], bool]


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
        prune: Prune | None = None,
    ) -> None:
        self.network = network.to(hardware.device)
        multiply_in_integers(network.bert.blocks, hardware.integer_dtype)
        self.objective = objective
        self.hardware = hardware
        self.settings = settings
        self.budget = settings.budget
        self.dropout = dropout
        self.best = best
        self.compiles = False  # once true, it stays so
        self.progress = Progress()
        self.metrics: dict[str, float] = {}  # the latest
        self.signals = StopSignals()
        self._describe = describe
        self._prune = prune
        self._optimizer = Optimizer(network, settings.schedule, hardware)
        self._steps = objective.steps(())
        self._lr = 0.0
        self._recent_losses: list[float] = []  # since the last row of the history

    def step(self) -> None:
        started = perf_counter()
        progress = self.progress
        step = next(self._steps)
        self._lr = self.settings.schedule.lr_at(self.budget.spent_halfway_through(step, progress), progress.steps)
        self.network.train(self.dropout)
        self.compiles = self.compiles or compiling_pays(progress.seconds, self.budget.spent(progress))
        self.network.bert.planner.compiles = self.compiles
        with self._seeded(), torch.enable_grad():
            self._record(self._optimizer.update(self.objective.losses(step), self._lr))
        progress.add(step, perf_counter() - started)
        if self._prune:
            self._prune_while_due(self._prune)

    def _seeded(self) -> AbstractContextManager[None]:
        """A step's dropout follows from its number alone, so neither a resume nor a validation changes it."""
        seed = Random(f"{self.settings.seed} {self.progress.steps}").getrandbits(63) ^ self.hardware.ranks.rank
        return self.hardware.seeded(seed)

    def _prune_while_due(self, prune: Prune) -> None:
        """Pruning counts as training time, so it may itself spend the budget and make the next round due."""
        while True:
            started = perf_counter()
            (spent,) = self.hardware.ranks.all_max(self.budget.spent(self.progress))
            with self._seeded():
                if not prune(self.progress, spent):
                    return
            self._record(self._optimizer.read_losses())
            self._optimizer.start_again()
            self.progress.seconds += perf_counter() - started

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

    def write_checkpoint(self, folder: Path) -> None:
        """A checkpoint is one file, so that its parts are always of the same step."""
        optimizer, best = self._optimizer, self.best
        tensors = {}
        for name, parameter in optimizer.parameters.items():
            for kind, tensor in {"weight": parameter, **optimizer.adamw.state.get(parameter, {})}.items():
                tensors[f"{kind}/{standard_name(name)}"] = tensor.detach().cpu()
        metadata: dict[str, Any] = {"progress": asdict(self.progress), "scaler": optimizer.scaler.state_dict()}
        if best:
            tensors |= {f"best/{standard_name(name)}": tensor for name, tensor in best.weights.items()}
            metadata["best"] = [best.score, best.step, best.epoch, best.last_validated_step]
        write_tensors(
            folder / CHECKPOINT_FILE, tensors, {key: json.dumps(value) for key, value in metadata.items()}
        )

    def restore(self, folder: Path, same_data: bool) -> None:
        """Loads the newest good checkpoint. Without `same_data`, its scores are of other rows, and are dropped."""
        newest = folder / CHECKPOINT_FILE
        for path in (newest, folder / PREVIOUS_CHECKPOINT_FILE):
            with suppress(OSError, SafetensorError, RuntimeError, KeyError, TypeError, ValueError):
                self._read_checkpoint(path, same_data)
                if path != newest:
                    warn(f"{newest} is missing or damaged, so the run goes back to the checkpoint before it.")
                return
        overwrite = f"add {option('overwrite', True)}"
        start_again = f"remove {folder}" if folder.name == SUCCESSOR_FOLDER else overwrite
        raise InputError(
            f"{newest} is missing or damaged, so the run cannot resume. To start again, {start_again}. To continue "
            f"from the saved weights, {overwrite}, and put {option('model', str(folder))} in place of any options "
            "for shape and vocabulary."
        )

    @torch.no_grad()
    def _read_checkpoint(self, path: Path, same_data: bool) -> None:
        optimizer, best = self._optimizer, self.best
        optimizer.adamw.state.clear()
        with safe_open(path, "pt") as file:
            stored = set(file.keys())
            for name, parameter in optimizer.parameters.items():
                weight = file.get_tensor(f"weight/{standard_name(name)}")
                if not same_data and _has_other_rows(name, parameter, weight):
                    continue  # it keeps the weights of the saved model, and its optimizer state starts again
                parameter.copy_(weight)
                if f"step/{standard_name(name)}" in stored:
                    optimizer.adamw.state[parameter] = {
                        kind: file.get_tensor(f"{kind}/{standard_name(name)}").to(parameter.device, copy=True)
                        for kind in ADAM_STATE
                    }
            if best and same_data:
                keys = {name: f"best/{standard_name(name)}" for name in optimizer.parameters}
                best.weights = {name: file.get_tensor(key).clone() for name, key in keys.items() if key in stored}
                best.score, best.step, best.epoch, best.last_validated_step = json.loads(file.metadata()["best"])
            if scaler := json.loads(file.metadata()["scaler"]):
                optimizer.scaler.load_state_dict(scaler)
            self.progress = Progress(**json.loads(file.metadata()["progress"]))
        if not same_data:
            self.progress.history.clear()
        self._steps = self.objective.steps(self.progress.cursor)


def _has_other_rows(name: str, parameter: Tensor, stored: Tensor) -> bool:
    """Other data may bring other labels, and other token embeddings to train."""
    return parameter.shape != stored.shape or (name == "seen_tokens" and not torch.equal(parameter.cpu(), stored))
