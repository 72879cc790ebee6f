"""The settings of `finetune` for a few rows a label, where the head starts from a linear probe."""

import math
from dataclasses import replace
from typing import NamedTuple

from bertsmith.checkpoint.head import HeadSettings
from bertsmith.labels import Dataset
from bertsmith.runtime.hardware import Hardware
from bertsmith.task_table import LabelKind
from bertsmith.tasks.task import Task
from bertsmith.training.budget import Budget
from bertsmith.training.objective import TokenizedDataset
from bertsmith.training.run_folder import EarlierRun
from bertsmith.training.settings import Chosen, two_digits
from bertsmith.training.tuning import TuningOptions, TuningSettings, smallness_of, usual_learning_rate

FOLDS = 3
_FEW_ROWS = 2000
_FEW_ROWS_A_LABEL = 50
_MOST_ROWS = 20_000
_MOST_CROSS_VALIDATED_ROWS = 1000
# For a model of MiniLM's size or larger. A smaller one has further to go.
_FEWEST_EPOCHS, _MOST_EPOCHS = 4, 8
_WANTED_STEPS = 24
_MINILM_SMALLNESS = 4
_LR_FACTOR = 2.5
_SMALL_BATCH, _MOST_ROWS_IN_SMALL_BATCHES = 16, 500


class Plan(NamedTuple):
    """What a run must decide before it has a head."""

    pooling: str = ""
    few_rows: bool = False
    folds: int = 0

    @staticmethod
    def resumed(earlier: EarlierRun) -> "Plan":
        tuning = earlier.settings["tuning"]
        few_rows = tuning.get("fixed_blocks") is not None
        return Plan(earlier.settings["head"].get("pooling", ""), few_rows, tuning.get("folds", 0))


def has_few_rows(data: Dataset, head: HeadSettings) -> bool:
    """Never for pairs: a frozen encoder's vector says little of how two texts relate."""
    most = min(max(_FEW_ROWS, _FEW_ROWS_A_LABEL * len(head.labels)), _MOST_ROWS)
    return head.layout.sides == 1 and not head.frozen and len(data.examples) <= most


def can_cross_validate(data: Dataset, options: TuningOptions, hardware: Hardware) -> bool:
    """A budget that the user gave is for one model, and a long one needs held-out rows to pick its best epoch."""
    has_budget = bool(options.set_by("time", "tokens", "steps", "epochs"))
    return len(data.examples) <= _MOST_CROSS_VALIDATED_ROWS and not has_budget and hardware.ranks.size == 1


def _contrasts(head: HeadSettings, dataset: TokenizedDataset) -> bool:
    """Only where a step has about two rows of each label or more, and so has pairs of both kinds."""
    is_small = len(dataset.examples) <= _MOST_ROWS_IN_SMALL_BATCHES and 2 * len(head.labels) <= _SMALL_BATCH
    return is_small and head.spec.label is LabelKind.CLASS and bool(head.pooling)


def for_few_rows(
    usual: TuningSettings, options: TuningOptions, task: Task, dataset: TokenizedDataset, folds: int
) -> TuningSettings:
    config = task.model.network.config
    smallness = smallness_of(config)
    batch_size = _SMALL_BATCH if len(dataset.examples) <= _MOST_ROWS_IN_SMALL_BATCHES else 2 * _SMALL_BATCH
    batch_tokens = options.given_or(
        "batch_tokens",
        Chosen(math.ceil(batch_size * dataset.sizes.mean()), f"{batch_size} rows of the usual length."),
    )
    steps_an_epoch = dataset.steps_an_epoch(batch_tokens.value)
    epochs = min(max(_FEWEST_EPOCHS, math.ceil(_WANTED_STEPS / steps_an_epoch)), _MOST_EPOCHS)
    # A dozen rows are soon learned by heart, and then the model is better the nearer it stays to the probe.
    caution = min(1, epochs * steps_an_epoch / _WANTED_STEPS) ** 0.5
    why = "It follows the model's size, and is higher for a head that starts from a linear probe."
    lr = options.given_or("lr", Chosen(two_digits(caution * _LR_FACTOR * usual_learning_rate(smallness)), why))
    epochs = round(epochs * max(1, smallness / _MINILM_SMALLNESS) ** (1 / 3))
    default = Chosen(Budget(epochs=epochs), "A head that starts from a linear probe needs only a few epochs.")
    budget = options.budget_or(default)
    schedule = replace(usual.schedule, lr=lr.value)
    if budget is default:
        schedule = replace(schedule, fewest_warmup_steps=1)
    return TuningSettings.from_choices(
        budget=budget,
        schedule=Chosen(schedule, lr.why),
        batch_tokens=batch_tokens,
        micro_batch_tokens=usual.micro_batch_tokens,
        seed=options.chosen_seed(),
        fixed_blocks=config.num_hidden_layers // 3,
        folds=folds,
        balance=options.balance,
        contrasts=_contrasts(task.settings, dataset),
    )
