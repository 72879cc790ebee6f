"""The default learning rate, batch size and epochs of a task's run, from the sizes of the model and the data."""

import math
from dataclasses import replace
from typing import Any

from bertsmith.nn.config import BertConfig
from bertsmith.nn.memory import finetuning_micro_batch_tokens
from bertsmith.tasks.task import Classifier, Task
from bertsmith.training.budget import Budget
from bertsmith.training.objective import TokenizedDataset
from bertsmith.training.optimizer import OptimizerSettings
from bertsmith.training.settings import TuningSettings, given_budget, set_by, two_digits, with_given_options
from bertsmith.training.start import DEFAULT_MAX_LENGTH
from bertsmith.training.task_training import TaskRun

# BERT-Base's layers times its width, and the learning rate and number of steps that suit it.
_BASE_SIZE = 12 * 768
_BASE_LR = 4e-5
_BASE_STEPS = 300
# A new head with many labels takes longer to tell them apart.
_STEPS_PER_LABEL = 20
_MAX_STEPS_FOR_LABELS = 10_000
_FROZEN_LR = 1e-3
_FROZEN_STEPS = 1000
_MAX_EPOCHS = 30
_MAX_HEAD_LR = 1e-2
_OPTIMIZER = OptimizerSettings(_BASE_LR, warmup_share=0.1, decay_share=0.9, beta2=0.999, epsilon=1e-8)


def default_settings(
    run: TaskRun[Any], task: Task, dataset: TokenizedDataset, new_head: bool = False, adapting: bool = False
) -> TuningSettings:
    """The user's options, and defaults for the rest. `adapting` is for a model that already ranks documents."""
    options, config = run.options, task.model.network.config
    ratio = base_size_ratio(config)
    lr, lr_why = _learning_rate(task)

    token_multiplier: float = 1
    if task.defaults.slow_embeddings:
        token_multiplier = min(1, _pretraining_multiplier(task) * ratio**-0.6)
    head_multiplier = 1.0
    if new_head and task.defaults.high_lr and not task.settings.frozen and options.lr is None:
        # A narrow model has few weights to make a logit from, so each has further to go.
        head_multiplier = max(1, round(min(ratio**1.4, _MAX_HEAD_LR / lr)))
    schedule = replace(_OPTIMIZER, lr=lr, token_share=token_multiplier, head_factor=head_multiplier)

    batch_tokens = options.batch_tokens or _batch_tokens(task, dataset)
    epochs, epochs_why = _epochs(task, dataset, batch_tokens, adapting)
    length_why = f"As long as the model was trained on, up to {DEFAULT_MAX_LENGTH}."
    if dataset.max_length > task.model.positions:
        length_why = f"Up to {DEFAULT_MAX_LENGTH}, so that a pair is read whole. The model learns new positions."
    return TuningSettings(
        budget=given_budget(options) or Budget(epochs=epochs),
        schedule=with_given_options(schedule, options),
        batch_tokens=batch_tokens,
        micro_batch_tokens=finetuning_micro_batch_tokens(config, task.settings.length, run.hardware),
        seed=options.seed,
        balance=getattr(options, "balance", None),
        reasons={
            "budget": epochs_why,
            "schedule": lr_why,
            "batch_tokens": "From 8 to 128 rows of the mean length, more where there is more data.",
            "length": set_by(options, "max_length") or f"{length_why} A longer text is read in several.",
            "shape": "That of the --model.",
        },
    )


def base_size_ratio(config: BertConfig) -> float:
    """How many times smaller than BERT-Base the model is, by layers times width."""
    return min(_BASE_SIZE / (config.num_hidden_layers * config.hidden_size), 100)


def usual_learning_rate(config: BertConfig) -> float:
    return _BASE_LR * base_size_ratio(config) ** 0.6


def _pretraining_multiplier(task: Task) -> float:
    """A learning rate multiplier of up to 4, for a model pre-trained on under 1B tokens: it has little to forget.

    The limit keeps the rate below that of pre-training.
    """
    tokens = task.model.tokens_from_scratch
    return 1 if tokens is None else min(max((1e9 / tokens) ** (1 / 3), 1), 4)


def _learning_rate(task: Task) -> tuple[float, str]:
    if task.settings.frozen:
        return _FROZEN_LR, "The default for a head that learns alone."
    lr = usual_learning_rate(task.model.network.config)
    why = "It follows the model's size: a smaller model takes larger steps."
    if task.defaults.high_lr:
        lr *= _pretraining_multiplier(task)
        why += " In this task, so does a model that had little pre-training."
    return two_digits(lr), why


def _batch_tokens(task: Task, dataset: TokenizedDataset) -> int:
    count = len(dataset.examples)
    batch_size = 2 ** round(math.log2(math.sqrt(count) / 2.5))
    if task.defaults.in_batch_loss and dataset.rows > count:
        batch_size = batch_size * count // dataset.rows  # an example is a document with several of its queries
    smallest = 16 if task.defaults.in_batch_loss else 8  # more pairs in a step give each more negatives
    largest = 128 if count > 250_000 else 64
    return round(min(max(batch_size, smallest), largest) * dataset.sizes.mean())


def _epochs(task: Task, dataset: TokenizedDataset, batch_tokens: int, adapting: bool) -> tuple[int, str]:
    if adapting and not task.settings.frozen:
        steps: float = _BASE_STEPS
        min_epochs = 1
        why = f"The model already ranks, so about {_BASE_STEPS} steps will do, or one epoch of more data."
    else:
        ratio = base_size_ratio(task.model.network.config)
        steps = _FROZEN_STEPS if task.settings.frozen else _BASE_STEPS * max(1, ratio) ** 0.45
        if isinstance(task, Classifier):
            steps = max(steps, min(_STEPS_PER_LABEL * len(task.settings.labels), _MAX_STEPS_FOR_LABELS))
        count = len(dataset.examples)
        min_epochs = 3 if count <= 100_000 else 2 if count <= 500_000 else 1
        why = "Enough steps for this model: fewer rows, more labels or a smaller model take more epochs."
    epochs = round(steps / dataset.steps_per_epoch(batch_tokens))
    return min(max(epochs, min_epochs), _MAX_EPOCHS), why
