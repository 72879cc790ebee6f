"""Judging a fine-tuned model and its probe on rows that did not train them: held out, or by cross-validation."""

import math
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from time import perf_counter

import numpy as np

from bertsmith.checkpoint.folder import TrainedBert
from bertsmith.finetuning.probe import Readings, tokenized
from bertsmith.finetuning.probing import (
    MOST_JUDGED_ROWS,
    Delivery,
    Probe,
    deliver,
    finish_head,
    read_logits,
    read_vectors,
    with_new_head,
)
from bertsmith.inference.engine import Engine
from bertsmith.labels import Example
from bertsmith.nn.bert import PretrainingBert
from bertsmith.notes import note
from bertsmith.runtime.hardware import Hardware
from bertsmith.tasks.metrics import with_intervals
from bertsmith.tasks.task import Report, Task
from bertsmith.training.budget import clock
from bertsmith.training.objective import TokenizedDataset
from bertsmith.training.run_folder import new_trainer
from bertsmith.training.tuning import TuningSettings


@dataclass
class HeldOut:
    probe: Probe
    valid: Sequence[Example]
    settings: TuningSettings
    hardware: Hardware
    read_start: Callable[[], TrainedBert]

    def __post_init__(self) -> None:
        """The probe answers now, before training changes its encoder."""
        sample = self.valid[:: math.ceil(len(self.valid) / MOST_JUDGED_ROWS)]
        rows = list(tokenized(self.probe.task, sample))
        self._probe_logits = self.probe.layer(read_vectors(self.probe.task, rows, self.hardware))

    def deliver(self, task: Task) -> Delivery:
        finish_head(task, self.probe, self.settings, self.hardware)
        logits = read_logits(task, self._probe_logits.rows, self.hardware)
        delivery = deliver(task, logits, self.probe, self._probe_logits, self.read_start, self.settings.balance)
        if len(logits.rows) == len(self.valid):
            return delivery
        task = delivery.task
        task.head.network.to(self.hardware.device).eval()
        whole = task.validate(self.valid, Engine(task.model, self.hardware, None).ask)
        return delivery._replace(report=delivery.report | with_intervals({"rows": len(self.valid)} | whole))


@dataclass
class CrossValidation:
    """Each fold's rows are answered by a model that was trained as the run's own is, but without them."""

    probe: Probe
    folds: list[list[int]]
    settings: TuningSettings
    hardware: Hardware
    read_start: Callable[[], TrainedBert]

    def score(self) -> Report:
        start = self.read_start().network
        started = perf_counter()
        by_fold = []
        for done, fold in enumerate(self.folds):
            left = f", {clock((perf_counter() - started) * (len(self.folds) / done - 1))} left" if done else ""
            note(f"Cross-validating: fold {done + 1} of {len(self.folds)}{left}.")
            by_fold.append(self._answers_to(fold, deepcopy(start)))
        self._probe_logits, self._logits = map(Readings.joined, zip(*by_fold, strict=True))
        task = self.probe.task
        return {"rows": len(self._logits.rows)} | task.validate(self._logits.examples, self._logits.ask)

    def _answers_to(self, fold: list[int], network: PretrainingBert) -> tuple[Readings, Readings]:
        """The logits of the fold's probe, and of its model."""
        held_out = self.probe.vectors.take(fold)
        probe = self.probe.without(fold)
        model = replace(probe.task.model, network=network)
        task = with_new_head(model, type(probe.task), probe.task.settings)
        rows = probe.vectors.rows
        sizes = np.array([row.tokens for row in rows])
        dataset = TokenizedDataset(probe.vectors.targets, sizes, np.empty(0, int), probe.task.settings.length)
        outputs = list(range(len(probe.layer.bias)))
        task.start(dataset.examples, outputs)
        probe.start_head(task, outputs, self.hardware)
        task.head.network.freeze_lower_blocks(self.settings.fixed_blocks or 0)

        objective = self.settings.objective(task, self.hardware, dataset, dict, self.settings.batching)
        trainer = new_trainer(task.head.network, objective, self.settings, dropout=True)
        while self.settings.budget.spent(trainer.progress) < 1:
            trainer.step()
        finish_head(task, probe, self.settings, self.hardware)
        return probe.layer(held_out), read_logits(task, held_out.rows, self.hardware)

    def deliver(self, task: Task) -> Delivery:
        finish_head(task, self.probe, self.settings, self.hardware)
        delivery = deliver(
            task, self._logits, self.probe, self._probe_logits, self.read_start, self.settings.balance
        )
        delivery.report["folds"] = len(self.folds)
        return delivery
