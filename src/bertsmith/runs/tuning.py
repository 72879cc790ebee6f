"""The settings of `finetune` that follow from the model's size and the data's."""

import math
from dataclasses import dataclass, replace
from typing import Any

from bertsmith.nn.config import BertConfig
from bertsmith.notes import counted
from bertsmith.runs.recipes import TrainingOptions
from bertsmith.runtime.hardware import Hardware
from bertsmith.tasks.objectives.finetuning import TokenizedDataset
from bertsmith.tasks.supervised.task import Task
from bertsmith.training.budget import Budget
from bertsmith.training.optimizer import Schedule

_BASE_SIZE, _BASE_LR, _BASE_STEPS = 12 * 768, 4e-5, 300
_FROZEN_LR, _FROZEN_STEPS = 1e-3, 1000
_MOST_EPOCHS = 30


@dataclass(frozen=True, kw_only=True)
class TuningOptions(TrainingOptions):
    task: str | None = None
    freeze: bool = False


@dataclass(frozen=True)
class Tuning:
    """Derived once and stored with the run."""

    budget: Budget
    schedule: Schedule
    batch_tokens: int
    micro_batch_tokens: int
    seed: int

    @staticmethod
    def derive(
        options: TuningOptions, config: BertConfig, course: TokenizedDataset, task: Task, rate_factor: float = 1
    ) -> "Tuning":
        # A smaller model takes larger steps, and needs more of them.
        smallness = min(_BASE_SIZE / (config.num_hidden_layers * config.hidden_size), 100)
        lr = _FROZEN_LR if options.freeze else rate_factor * _BASE_LR * smallness**0.6
        token_share = min(1, smallness**-0.6) if task.memorises_words else 1
        wanted_steps = _FROZEN_STEPS if options.freeze else _BASE_STEPS * max(1, smallness) ** 0.45
        lessons = len(course.lessons)
        # The more pairs there are in a step, the more each is compared with.
        fewest, most = 16 if task.compares_examples else 8, 128 if lessons > 250_000 else 64
        lessons_a_step = min(max(2 ** round(math.log2(math.sqrt(lessons) / 2.5)), fewest), most)
        batch_tokens = options.batch_tokens or round(lessons_a_step * course.sizes.mean())
        fewest_epochs = 3 if lessons <= 100_000 else 2 if lessons <= 500_000 else 1
        epochs = min(max(round(wanted_steps / course.steps_an_epoch(batch_tokens)), fewest_epochs), _MOST_EPOCHS)
        return Tuning(
            budget=Budget(epochs=epochs) if options.budget == Budget() else options.budget,
            schedule=Schedule(
                options.lr or float(f"{lr:.2g}"), 0.1, 0.9, beta2=0.999, epsilon=1e-8, token_share=token_share
            ),
            batch_tokens=batch_tokens,
            # About 3 GB of activations in fp32.
            micro_batch_tokens=min(max(round(2560 * smallness), 512), 8192),
            seed=options.seed,
        )

    def describe(self, course: TokenizedDataset, task: Task, hardware: Hardware) -> str:
        return (
            f"on {hardware} for {self.budget}: {counted(int(course.sizes.sum()), 'token')} an epoch, "
            f"{self.batch_tokens:,} a step, length {task.settings.length}, learning rate {self.schedule.lr:g}, "
            f"seed {self.seed}."
        )

    @staticmethod
    def restore(stored: dict[str, Any]) -> "Tuning":
        return replace(Tuning(**stored), budget=Budget(**stored["budget"]), schedule=Schedule(**stored["schedule"]))
