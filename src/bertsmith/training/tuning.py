"""The settings of `finetune` and `distill`, which follow from the model's size and the data's."""

import math
from dataclasses import dataclass, replace

from bertsmith.errors import InputError
from bertsmith.nn.config import BertConfig
from bertsmith.nn.memory import finetuning_micro_batch_tokens
from bertsmith.notes import counted
from bertsmith.report.run_page import SettingRow
from bertsmith.runtime.hardware import Hardware
from bertsmith.tasks.task import Task
from bertsmith.training.budget import Budget
from bertsmith.training.objective import Batching, Contrasting, Finetuning, TokenizedDataset
from bertsmith.training.settings import Chosen, RunSchedule, RunSettings, TrainingOptions, two_digits

# BERT-Base's layers times its width, and the learning rate and number of steps that suit it.
_BASE_SIZE = 12 * 768
_BASE_LR = 4e-5
_BASE_STEPS = 300
# A new head with many labels takes longer to tell them apart.
_STEPS_A_LABEL = 20
_MOST_STEPS_FOR_LABELS = 10_000
_FROZEN_LR = 1e-3
_FROZEN_STEPS = 1000
# A student has far to go from where it starts, and a teacher's targets are not noisy, as labels are.
_STUDENT_LR_FACTOR = 4
_MOST_EPOCHS = 30
_HIGHEST_HEAD_LR = 1e-2
# The usual rates suit a model that was pre-trained on so many tokens or more.
_AMPLE_PRETRAINING = 1e9
# This keeps a fine-tuning rate below that of pre-training.
_MOST_RAWNESS = 4


@dataclass(frozen=True, kw_only=True)
class TuningOptions(TrainingOptions):
    task: str | None = None
    freeze: bool = False
    negatives: int | None = None
    balance: float | None = None

    def __post_init__(self) -> None:
        if self.balance is not None and not (isinstance(self.balance, int | float) and 0 <= self.balance <= 1):
            raise InputError(f"--balance must be from 0 to 1, not {self.balance!r}.")


@dataclass(frozen=True, kw_only=True)
class TuningSettings(RunSettings):
    micro_batch_tokens: int
    fixed_blocks: int | None = None  # with few rows, the embeddings and so many of the first blocks do not learn
    folds: int = 0  # of cross-validation, which takes the place of held-out rows
    contrasts: bool = False  # whether pairs of rows train too
    balance: float | None = None  # as it was given

    @classmethod
    def derive(
        cls,
        options: TuningOptions,
        task: Task,
        dataset: TokenizedDataset,
        hardware: Hardware,
        distilling: bool = False,
        adapting: bool = False,
        new_head: bool = False,
    ) -> "TuningSettings":
        """`adapting` is for a model that already ranks, and has only the domain to learn."""
        config = task.model.network.config
        smallness = smallness_of(config)
        rawness = _rawness(task.model.tokens_from_scratch)
        lr = _learning_rate(options, task, smallness, rawness, distilling)
        token_share = min(1, rawness * smallness**-0.6) if task.memorises_words else 1
        schedule = RunSchedule(
            lr.value, warmup_share=0.1, decay_share=0.9, beta2=0.999, epsilon=1e-8, token_share=token_share
        )
        if new_head and task.needs_sharp_head and not options.freeze and options.lr is None:
            schedule = replace(schedule, head_factor=_head_factor(lr.value, smallness))
        batch_tokens = options.given_or("batch_tokens", _batch_tokens(task, dataset))
        labels = len(task.settings.labels) if task.gives_probabilities else 0
        if adapting and not options.freeze:
            epochs = _adapting_epochs(dataset, batch_tokens.value)
        else:
            epochs = _epochs(options, smallness, dataset, batch_tokens.value, labels)
        return cls.from_choices(
            budget=options.budget_or(epochs),
            schedule=Chosen(schedule, lr.why),
            batch_tokens=batch_tokens,
            micro_batch_tokens=finetuning_micro_batch_tokens(config, task.settings.length, hardware),
            seed=options.chosen_seed(),
            balance=options.balance,
        )

    @property
    def batching(self) -> Batching:
        return Batching(self.batch_tokens, self.micro_batch_tokens, self.seed)

    @property
    def objective(self) -> type[Finetuning]:
        return Contrasting if self.contrasts else Finetuning

    @property
    def _head_lr(self) -> float:
        return two_digits(self.schedule.lr * self.schedule.head_factor)

    def describe(self, dataset: TokenizedDataset, task: Task, hardware: Hardware) -> str:
        of_head = f" ({self._head_lr:g} for the head)" if self.schedule.head_factor > 1 else ""
        return (
            f"on {hardware} for {self.budget}: {counted(int(dataset.sizes.sum()), 'token')} an epoch, "
            f"{self.batch_tokens:,} a step, length {task.settings.length}, "
            f"learning rate {self.schedule.lr:g}{of_head}, seed {self.seed}."
        )

    def rows(self) -> list[SettingRow]:
        rows = super().rows()
        if self.schedule.head_factor > 1:
            why = "A new head for answers needs large weights, to single out one token among hundreds."
            rows.insert(-1, SettingRow("The head's learning rate", f"{self._head_lr:g}", why))
        return rows


def smallness_of(config: BertConfig) -> float:
    """How many times smaller than BERT-Base the model is, by layers times width."""
    return min(_BASE_SIZE / (config.num_hidden_layers * config.hidden_size), 100)


def usual_learning_rate(smallness: float) -> float:
    return _BASE_LR * smallness**0.6


def _rawness(pretraining_tokens: int | None) -> float:
    """How many times as fast a model may change, because it has little to forget and much to learn."""
    if pretraining_tokens is None:
        return 1
    return min(max((_AMPLE_PRETRAINING / pretraining_tokens) ** (1 / 3), 1), _MOST_RAWNESS)


def _learning_rate(
    options: TuningOptions, task: Task, smallness: float, rawness: float, distilling: bool
) -> Chosen[float]:
    if options.freeze:
        return options.given_or("lr", Chosen(_FROZEN_LR, "The default for a head that learns alone."))
    lr = usual_learning_rate(smallness)
    why = "It follows the model's size: a smaller one takes larger steps."
    if task.needs_new_skills:
        lr *= rawness
        why += " In this task, so does one that had little pre-training."
    if distilling:
        lr *= _STUDENT_LR_FACTOR
        why += " A student's is higher, as its targets are not noisy."
    return options.given_or("lr", Chosen(two_digits(lr), why))


def _head_factor(lr: float, smallness: float) -> int:
    """A narrow model has few weights to make a logit from, so each has further to go."""
    return max(1, round(min(smallness**1.4, _HIGHEST_HEAD_LR / lr)))


def _batch_tokens(task: Task, dataset: TokenizedDataset) -> Chosen[int]:
    count = len(dataset.examples)
    # The more pairs there are in a step, the more each is compared with.
    fewest = 16 if task.compares_examples else 8
    most = 128 if count > 250_000 else 64
    wanted = 2 ** round(math.log2(math.sqrt(count) / 2.5))
    if task.compares_examples and dataset.rows > count:
        wanted = wanted * count // dataset.rows  # an example is a document with several of its queries
    batch_size = min(max(wanted, fewest), most)
    why = "From 8 to 128 rows of the usual length, more where there is more data."
    return Chosen(round(batch_size * dataset.sizes.mean()), why)


def _adapting_epochs(dataset: TokenizedDataset, batch_tokens: int) -> Chosen[Budget]:
    wanted = round(_BASE_STEPS / dataset.steps_an_epoch(batch_tokens))
    why = f"The model already ranks, so about {_BASE_STEPS} steps will do, or one epoch of more data."
    return Chosen(Budget(epochs=min(max(wanted, 1), _MOST_EPOCHS)), why)


def _epochs(
    options: TuningOptions, smallness: float, dataset: TokenizedDataset, batch_tokens: int, labels: int
) -> Chosen[Budget]:
    wanted_steps = _FROZEN_STEPS if options.freeze else _BASE_STEPS * max(1, smallness) ** 0.45
    wanted_steps = max(wanted_steps, min(_STEPS_A_LABEL * labels, _MOST_STEPS_FOR_LABELS))
    wanted = round(wanted_steps / dataset.steps_an_epoch(batch_tokens))
    if len(dataset.examples) <= 100_000:
        fewest = 3
    elif len(dataset.examples) <= 500_000:
        fewest = 2
    else:
        fewest = 1
    epochs = min(max(wanted, fewest), _MOST_EPOCHS)
    return Chosen(
        Budget(epochs=epochs),
        "Enough steps for this model: fewer rows, more labels or a smaller model take more epochs.",
    )
