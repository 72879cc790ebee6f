"""The few-rows strategy, for up to a few thousand single texts.

The head reads a sentence vector and starts from the linear probe, the lower third of the encoder stays frozen,
and a few epochs are enough. With the fewest rows, it adds a contrastive loss and cross-validation.
"""

import math
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from time import perf_counter
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from bertsmith.checkpoint.folder import TrainedBert
from bertsmith.checkpoint.head import HeadSettings
from bertsmith.finetuning.probe import (
    Probe,
    RowOutputs,
    has_probe,
    label_name_examples,
    run_network,
    sentence_pooling,
)
from bertsmith.indexing import Ints
from bertsmith.labels import Dataset, Example
from bertsmith.nn.batch import PackedBatch
from bertsmith.notes import counted, note
from bertsmith.options import FinetuneOptions
from bertsmith.runtime.hardware import Hardware
from bertsmith.runtime.ranks import ALONE
from bertsmith.tasks.classify import Classify
from bertsmith.tasks.task import SequenceTask, Task, TrainingExample, targets
from bertsmith.training.budget import Budget, clock
from bertsmith.training.hyperparameters import base_size_ratio, usual_learning_rate
from bertsmith.training.loop import Trainer
from bertsmith.training.objective import TaskObjective, TokenizedDataset
from bertsmith.training.settings import TuningSettings, given_budget, two_digits, with_given_options
from bertsmith.training.split import Seen
from bertsmith.training.start import continued_head, new_task
from bertsmith.training.task_training import FinetuneRun

_FEW_ROWS = 2000
_FEW_ROWS_PER_LABEL = 50
_MAX_ROWS = 20_000
_FOLDS = 3
_MAX_CROSS_VALIDATED_ROWS = 1000
_SMALL_BATCH = 16
_MAX_ROWS_IN_SMALL_BATCHES = 500
# For a model of MiniLM's size or larger. A smaller one has further to go.
_MIN_EPOCHS, _MAX_EPOCHS = 4, 8
_WANTED_STEPS = 24
_MINILM_SIZE_RATIO = 4
_LR_MULTIPLIER = 2.5
_PAIR_WEIGHT = 4


class Strategy(NamedTuple):
    """How a run trains. The default is ordinary fine-tuning."""

    few_rows: bool = False
    pooling: str = ""  # of the sentence vector that the head reads, if it does not read the pooler
    folds: int = 0  # of cross-validation


def choose_strategy(run: FinetuneRun, data: Dataset, head: HeadSettings, seen: Seen) -> Strategy:
    if run.earlier:
        tuning = run.earlier.settings["tuning"]
        pooling = run.earlier.settings["head"].get("pooling", "")
        return Strategy(tuning.get("fixed_blocks") is not None, pooling, tuning.get("folds", 0))
    start = run.start.model
    if old := continued_head(start, head):
        return Strategy(pooling=old.settings.pooling)
    rows = len(data.examples)
    is_few = rows <= min(max(_FEW_ROWS, _FEW_ROWS_PER_LABEL * len(head.labels)), _MAX_ROWS)
    # Never for pairs: a frozen encoder's vector says little of how two texts relate.
    if not (is_few and head.layout.sides == 1 and not head.frozen and has_probe(head, start)):
        return Strategy()
    cross_validates = (
        run.options.valid is None
        and rows <= _MAX_CROSS_VALIDATED_ROWS
        # The user's budget is for one model, and a long one needs held-out rows to pick its best epoch.
        and not given_budget(run.options)
        and run.hardware.ranks.size == 1
        and not seen.contains(data.examples).any()
    )
    return Strategy(True, sentence_pooling(start), _FOLDS if cross_validates else 0)


def name_rows(task: Task) -> list[Example]:
    rows = label_name_examples(task)
    if rows:
        note(f"The names of {counted(len(set(rows)), 'label')} count as examples, such as {rows[0].texts[0]!r}.")
    return rows


def adjust_settings(
    usual: TuningSettings, options: FinetuneOptions, task: Task, dataset: TokenizedDataset, cross_validates: bool
) -> TuningSettings:
    config, head = task.model.network.config, task.settings
    has_small_batches = len(dataset.examples) <= _MAX_ROWS_IN_SMALL_BATCHES
    batch_size = _SMALL_BATCH if has_small_batches else 2 * _SMALL_BATCH
    batch_tokens = options.batch_tokens or math.ceil(batch_size * dataset.sizes.mean())
    steps_per_epoch = dataset.steps_per_epoch(batch_tokens)
    epochs = min(max(_MIN_EPOCHS, math.ceil(_WANTED_STEPS / steps_per_epoch)), _MAX_EPOCHS)
    # A dozen rows are soon memorized, and then the model is better the nearer it stays to the probe.
    damping = min(1, epochs * steps_per_epoch / _WANTED_STEPS) ** 0.5
    default_lr = two_digits(damping * _LR_MULTIPLIER * usual_learning_rate(config))
    schedule = with_given_options(replace(usual.schedule, lr=default_lr), options)

    budget = given_budget(options)
    if not budget:
        budget = Budget(epochs=round(epochs * max(1, base_size_ratio(config) / _MINILM_SIZE_RATIO) ** (1 / 3)))
        schedule = replace(schedule, fewest_warmup_steps=1)  # a few dozen steps are too few for the usual minimum

    # A step needs about two rows of each label, to have pairs of both kinds.
    has_pairs = has_small_batches and 2 * len(head.labels) <= _SMALL_BATCH
    contrasts = has_pairs and isinstance(task, Classify) and bool(head.pooling)
    method = "With few rows, the head starts from a linear probe and the lower layers stay frozen."
    if contrasts:
        method += " Rows with one label are drawn together, and then the head is fitted again."
    return replace(
        usual,
        budget=budget,
        schedule=schedule,
        batch_tokens=batch_tokens,
        fixed_blocks=config.num_hidden_layers // 3,
        folds=_FOLDS if cross_validates else 0,
        contrasts=contrasts,
        reasons={
            **usual.reasons,
            "budget": "A head that starts from a linear probe needs only a few epochs.",
            "schedule": "It follows the model's size, and is higher for a head that starts from a linear probe.",
            "batch_tokens": f"{batch_size} rows of the mean length.",
            "fixed_blocks": method,
        },
    )


def objective(task: Task, dataset: TokenizedDataset, settings: TuningSettings, hardware: Hardware) -> TaskObjective:
    task.head.network.freeze_lower_blocks(settings.fixed_blocks or 0)
    return (ContrastiveObjective if settings.contrasts else TaskObjective)(task, dataset, settings, hardware)


@dataclass
class ContrastiveObjective(TaskObjective):
    """Adds a loss on all pairs of a step's rows, after SetFit (Tunstall et al., 2022).

    The cross-entropy of a few rows is soon satisfied, by whatever happens to tell them apart. Asking rows with one
    label for the same vector keeps removing the features that they do not share. The output layer stays frozen,
    and is fitted again after training.
    """

    def __post_init__(self) -> None:
        assert self.task.head.network.head is not None
        self._output_layer = self.task.head.network.head.requires_grad_(False)

    @property
    def has_in_batch_loss(self) -> bool:
        return True

    def forward(self, batch: PackedBatch, rows: Ints | None) -> Tensor:
        return self.task.head.network.vectors(batch, rows)

    def summed_loss(self, outputs: Tensor, examples: list[TrainingExample]) -> Tensor:
        assert isinstance(self.task, SequenceTask)
        pairs = pair_loss(self.task.merged(outputs, examples), targets(examples, outputs))
        return self.task.loss(self._output_layer(outputs), examples) + _PAIR_WEIGHT * len(examples) * pairs


def pair_loss(vectors: Tensor, labels: Tensor) -> Tensor:
    """The squared error of cosines that should be 1 within a label and 0 across. Both kinds count equally."""
    units = functional.normalize(vectors)
    first, second = torch.triu_indices(len(units), len(units), offset=1, device=units.device)
    cosines = (units @ units.T)[first, second]
    same = labels[first] == labels[second]
    within = ((1 - cosines).square() * same).sum() / same.sum().clamp(min=1)
    across = (cosines.square() * ~same).sum() / (~same).sum().clamp(min=1)
    return (within + across) / 2


def cross_validate(
    probe: Probe, folds: Sequence[list[int]], start: TrainedBert, settings: TuningSettings
) -> RowOutputs:
    """Returns each fold's logits from a model that was trained without it, and sets the probe's likewise."""
    started = perf_counter()
    logits, probe_logits = [], []
    for done, fold in enumerate(folds):
        left = f", {clock((perf_counter() - started) * (len(folds) / done - 1))} left" if done else ""
        note(f"Cross-validating: fold {done + 1} of {len(folds)}{left}.")
        fold_probe = probe.without(fold)
        # If torchrun has resumed the run, its other ranks are only waiting by now.
        fold_probe.hardware = replace(probe.hardware, ranks=ALONE)
        held_out = probe.vectors.take(fold)
        logits.append(run_network(_train_fold(fold_probe, start, settings), held_out.rows, probe.hardware))
        probe_logits.append(fold_probe.layer(held_out))
    probe.held_out = RowOutputs.concatenate(probe_logits)
    return RowOutputs.concatenate(logits)


def _train_fold(probe: Probe, start: TrainedBert, settings: TuningSettings) -> Task:
    """Trains a copy of the starting model on the probe's rows, as the run's own model is trained."""
    model = replace(probe.task.model, network=deepcopy(start.network))
    task = new_task(type(probe.task), model, probe.task.settings)
    dataset = TokenizedDataset.of(task, probe.vectors.targets, len(probe.vectors.rows))
    outputs = list(range(len(probe.layer.bias)))
    task.init_head(dataset.examples, outputs)
    probe.init_head(task, outputs)

    fold_objective = objective(task, dataset, settings, probe.hardware)
    trainer = Trainer(task.head.network, fold_objective, probe.hardware, settings, dropout=True)
    while settings.budget.spent(trainer.progress) < 1:
        trainer.step()
    if settings.contrasts:
        probe.refit_head(task)
    return task
