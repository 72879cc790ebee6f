"""What the options and the settings of every training command have in common.

Options are what the user gave. Settings are derived from them and from the data, and are stored with the run.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from numbers import Real
from typing import Any, Generic, Self, TypeVar

import numpy as np

from bertsmith.errors import InputError, check_range
from bertsmith.nn.config import MAX_POSITIONS
from bertsmith.notes import flag, option
from bertsmith.options import DeviceOptions, ReadOptions, RunOptions
from bertsmith.report.run_page import SettingRow
from bertsmith.training.budget import BUDGET_OPTIONS, Budget
from bertsmith.training.optimizer import Schedule

SHORTEST_PAIR = 5  # tokens
_RANGES = {
    "seed": (0, 2**63 - 1),
    "max_length": (SHORTEST_PAIR, MAX_POSITIONS),
    "batch_tokens": (1, 2**24),
    "layers": (1, 128),
    "hidden": (1, 8192),
    "heads": (1, 256),
    "add_words": (0, 100_000),
}
# A run stores hashes of its inputs, and nothing of where or how it ran.
_NOT_STORED = {
    *("corpus", "data", "rows", "texts", "valid", "model", "teacher", "vocab", "dictionary"),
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
    schedule: Schedule
    batch_tokens: int
    seed: int
    reasons: Mapping[str, str] = field(
        default_factory=dict, compare=False
    )  # for each default, by field; not stored

    def stored(self) -> dict[str, Any]:
        values = asdict(self)
        del values["reasons"]
        return values

    def restored(self, stored: dict[str, Any]) -> Self:
        """The values of an earlier run of the same command, with these reasons."""
        nested: dict[str, Any] = {"budget": Budget(**stored["budget"]), "schedule": Schedule(**stored["schedule"])}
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

    # OLD
    @classmethod
    def from_choices(cls, **choices: Any) -> Self:
        """Takes each field as a `Chosen`, or as a bare value if the report does not explain it."""
        explained = {name: choice for name, choice in choices.items() if isinstance(choice, Chosen)}
        values = choices | {name: choice.value for name, choice in explained.items()}
        return cls(**values, reasons={name: choice.why for name, choice in explained.items()})

    def rows(self) -> list[SettingRow]:
        """The report's table of settings."""
        return [
            SettingRow("Budget", str(self.budget), self.reasons["budget"]),
            SettingRow("Tokens a step", f"{self.batch_tokens:,}", self.reasons["batch_tokens"]),
            SettingRow("Peak learning rate", f"{self.schedule.lr:g}", self.reasons["schedule"]),
            SettingRow("Seed", str(self.seed), self.reasons["seed"]),
        ]


RunSchedule = Schedule
Value = TypeVar("Value")


@dataclass(frozen=True)
class Chosen(Generic[Value]):
    """A setting's value, and the reason that the run's report gives for it."""

    value: Value
    why: str


@dataclass(frozen=True, kw_only=True)
class TrainingOptions:
    """The options that decide what a run becomes, as they were given. None leaves the choice to us."""

    time: float | None = None
    tokens: int | None = None
    steps: int | None = None
    epochs: float | None = None
    max_length: int | None = None
    batch_tokens: int | None = None
    lr: float | None = None
    seed: int = 0

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> Self:
        """The options among a public function's `locals()`. Each field is the argument of the same name."""
        values = {}
        for entry in fields(cls):
            if entry.name in arguments:
                value = arguments[entry.name]
                values[entry.name] = bool(value) if entry.type is bool else value
        budget = Budget.given(values["time"], values["tokens"], values["steps"], values["epochs"])
        return cls(**values | asdict(budget))._in_range()

    def _in_range(self) -> Self:
        for name, value in vars(self).items():
            if name in _RANGES and value is not None:
                check_range(flag(name), value, *_RANGES[name])
        if self.lr is not None and not (isinstance(self.lr, Real) and 0 < self.lr <= 1):
            raise InputError(f"--lr must be above 0 and at most 1, such as 1e-4, not {self.lr!r}.")
        # A sweep may hand over NumPy's numbers, which JSON cannot store.
        converted = {name: value.item() for name, value in vars(self).items() if isinstance(value, np.generic)}
        return replace(self, **converted)

    def set_by(self, *names: str) -> str:
        """The reason for a setting that one of these options decides. Empty if none of them was given."""
        given = [flag(name) for name in names if getattr(self, name)]
        return f"Set by {', '.join(given)}." if given else ""

    def given_or(self, name: str, default: Chosen[Value]) -> Chosen[Value]:
        why = self.set_by(name)
        return Chosen(getattr(self, name), why) if why else default

    def budget_or(self, default: Chosen[Budget]) -> Chosen[Budget]:
        why = self.set_by("time", "tokens", "steps", "epochs")
        return Chosen(Budget(self.time, self.tokens, self.steps, self.epochs), why) if why else default

    def chosen_seed(self) -> Chosen[int]:
        return self.given_or("seed", Chosen(0, "The default."))
