"""What the options and the settings of every training command have in common.

Options are what the user gave. Settings are derived from them and from the data, and are stored with the run.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from numbers import Real
from typing import Any, Self, TypeVar

import numpy as np

from bertsmith.errors import InputError, check_range
from bertsmith.nn.config import MAX_POSITIONS
from bertsmith.notes import flag, option
from bertsmith.options import DeviceOptions, ReadOptions, RunOptions
from bertsmith.report.page import SettingRow
from bertsmith.training.budget import BUDGET_OPTIONS, Budget
from bertsmith.training.optimizer import OptimizerSettings

MIN_LENGTH = 5  # tokens
_RANGES = {
    "seed": (0, 2**63 - 1),
    "max_length": (MIN_LENGTH, MAX_POSITIONS),
    "batch_tokens": (1, 2**24),
    "layers": (1, 128),
    "hidden": (1, 8192),
    "heads": (1, 256),
    "add_words": (0, 100_000),
}
# A run stores hashes of its inputs, and nothing of where or how it ran.
_NOT_STORED = {
    *("corpus", "data", "rows", "texts", "valid", "model", "teacher", "student", "vocab", "dictionary"),
    *("output", "overwrite", "dry_run", "prepare_only"),
    *(entry.name for entry in (*fields(ReadOptions), *fields(DeviceOptions))),
}

Options = TypeVar("Options", bound=RunOptions)


def validate_options(options: Options) -> Options:
    """Checks the ranges, and returns the options with the budget parsed into numbers."""
    changes = asdict(Budget.given(options.time, options.tokens, options.steps, options.epochs))
    for name, value in stored_options(options).items():
        if name in _RANGES and value is not None:
            check_range(option(name), value, *_RANGES[name])
        if isinstance(getattr(type(options), name), bool):
            changes[name] = bool(value)
        elif isinstance(value, np.generic):  # a sweep may pass NumPy's numbers, which JSON cannot store
            changes.setdefault(name, value.item())
    if options.lr is not None and not (isinstance(options.lr, Real) and 0 < options.lr <= 1):
        raise InputError(f"{option('lr')} must be above 0 and at most 1, such as 1e-4, not {options.lr!r}.")
    return replace(options, **changes)


def stored_options(options: RunOptions) -> dict[str, Any]:
    """The options that decide what a run becomes. A run resumes only if they are the same."""
    return {name: value for name, value in vars(options).items() if name not in _NOT_STORED}


def given_budget(options: RunOptions) -> Budget | None:
    budget = Budget.given(options.time, options.tokens, options.steps, options.epochs)
    return None if budget == Budget() else budget


def with_given_options(defaults: OptimizerSettings, options: RunOptions) -> OptimizerSettings:
    """An option that the user gave, such as `lr`, replaces the optimizer's setting of the same name."""
    given = {name: getattr(options, name, None) for name in asdict(defaults)}
    changes: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    return replace(defaults, **changes)


def set_by(options: RunOptions, *names: str) -> str:
    """The report's reason for a setting that these options decide. Empty if none of them was given."""
    given = [flag(name) for name in names if getattr(options, name)]
    return f"Set by {', '.join(given)}." if given else ""


def two_digits(lr: float) -> float:
    return float(f"{lr:.2g}")


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    """Stored by field name, so that a run resumes alike even if a later release has other defaults."""

    budget: Budget
    schedule: OptimizerSettings
    batch_tokens: int
    seed: int
    # Why each default was chosen, for the report. They are not stored.
    reasons: Mapping[str, str] = field(default_factory=dict, compare=False)

    def stored(self) -> dict[str, Any]:
        values = asdict(self)
        del values["reasons"]
        return values

    def restored(self, stored: dict[str, Any]) -> Self:
        """The values of an earlier run of the same command, with these reasons."""
        nested: dict[str, Any] = {
            "budget": Budget(**stored["budget"]),
            "schedule": OptimizerSettings(**stored["schedule"]),
        }
        return type(self)(**stored | nested, reasons=self.reasons)

    def report_rows(self, options: RunOptions) -> list[SettingRow]:
        why = self.reasons
        return [
            SettingRow("Budget", str(self.budget), set_by(options, *BUDGET_OPTIONS) or why["budget"]),
            SettingRow(
                "Tokens a step", f"{self.batch_tokens:,}", set_by(options, "batch_tokens") or why["batch_tokens"]
            ),
            SettingRow("Peak learning rate", f"{self.schedule.lr:g}", set_by(options, "lr") or why["schedule"]),
            SettingRow("Seed", str(self.seed), set_by(options, "seed") or "The default."),
        ]


@dataclass(frozen=True, kw_only=True)
class TuningSettings(RunSettings):
    """The settings of `finetune` and `distill`."""

    micro_batch_tokens: int
    balance: float | None = None  # as it was given
    lesson_tokens: int | None = None  # how many tokens a teacher is to read, if not all the data
    # Of the few-rows strategy:
    fixed_blocks: int | None = None  # the embeddings and so many of the first layers are frozen
    folds: int = 0  # of cross-validation, which takes the place of held-out rows
    contrasts: bool = False  # whether the contrastive loss is added

    def describe_lr(self) -> str:
        lr, multiplier = self.schedule.lr, self.schedule.head_factor
        return f"{lr:g} ({two_digits(lr * multiplier):g} for the head)" if multiplier > 1 else f"{lr:g}"

    def report_rows(self, options: RunOptions) -> list[SettingRow]:
        rows = super().report_rows(options)
        if self.schedule.head_factor > 1:
            head_lr = two_digits(self.schedule.lr * self.schedule.head_factor)
            why = "A new head for answers needs large weights, to single out one token among hundreds."
            rows.insert(-1, SettingRow("The head's learning rate", f"{head_lr:g}", why))
        return rows
