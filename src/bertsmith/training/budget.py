"""How long a run may last, and how far it has come."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, Protocol

import numpy as np

from bertsmith.errors import InputError, check_range
from bertsmith.notes import counted, option

BUDGET_OPTIONS = ("time", "tokens", "steps", "epochs")
_NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:e\d+)?"
_SECONDS = {
    **dict.fromkeys(("", "s", "sec", "second"), 1),
    **dict.fromkeys(("m", "min", "minute"), 60),
    **dict.fromkeys(("h", "hr", "hour"), 3600),
    **dict.fromkeys(("d", "day"), 86_400),
}
_MULTIPLES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9}
_EXAMPLES = {"time": "90s, 10m or 1h30m", "tokens": "500k or 3M", "epochs": "3 or 0.5"}
_MAX_LOSS_POINTS = 256


class Step(Protocol):
    """The data of one optimizer step."""

    @property
    def tokens(self) -> int: ...
    @property
    def longest(self) -> int: ...
    @property
    def tallies(self) -> dict[str, int]:
        """Counts that the objective wants summed over the run."""

    @property
    def cursor(self) -> Sequence[int]:
        """The position in the data where the next step starts."""

    @property
    def epochs(self) -> float:
        """The epochs that are done after this step."""


@dataclass
class Progress:
    """What a run has done so far. Checkpoints store these fields by name."""

    steps: int = 0
    tokens: int = 0
    seconds: float = 0.0
    epochs: float = 0.0
    longest: int = 0  # the longest sequence that has been trained on
    pruning_rounds: int = 0
    cursor: Sequence[int] = ()
    tallies: dict[str, int] = field(default_factory=dict)
    history: list[dict[str, float]] = field(default_factory=list)  # a row for each validation
    losses: list[list[float]] = field(default_factory=list)  # for each bin of steps: its size and its summed loss

    def add(self, step: Step, seconds: float) -> None:
        self.steps += 1
        self.tokens += step.tokens
        self.seconds += seconds
        self.epochs = step.epochs
        self.cursor = step.cursor
        self.longest = max(self.longest, step.longest)
        self.tallies = {name: self.tallies.get(name, 0) + count for name, count in step.tallies.items()}

    def add_loss(self, loss: float) -> None:
        """The bins double in size as the run goes on, so the loss curve always has a few hundred points."""
        if not self.losses or self.losses[-1][0] == self.losses[0][0]:
            if len(self.losses) == _MAX_LOSS_POINTS:
                self.losses = np.reshape(self.losses, (-1, 2, 2)).sum(1).tolist()
            self.losses.append([0, 0])
        self.losses[-1][0] += 1
        self.losses[-1][1] += loss


@dataclass(frozen=True)
class Budget:
    """A run ends at the first of these limits that it reaches."""

    time: float | None = None  # seconds
    tokens: int | None = None
    steps: int | None = None
    epochs: float | None = None

    @staticmethod
    def given(
        time: str | float | None, tokens: str | float | None, steps: int | None, epochs: float | None
    ) -> "Budget":
        if sum(limit is not None for limit in (time, tokens, steps, epochs)) > 1:
            raise InputError(f"Give only one of {', '.join(map(option, BUDGET_OPTIONS))}.")
        if time is not None:
            return Budget(time=_parse_amount("time", time, _SECONDS))
        if tokens is not None:
            return Budget(tokens=math.ceil(_parse_amount("tokens", tokens, _MULTIPLES)))
        if steps is not None:
            check_range(option("steps"), steps, 1, 10**12)
            return Budget(steps=int(steps))
        return Budget() if epochs is None else Budget(epochs=_parse_amount("epochs", epochs, {"": 1}))

    def spent(self, progress: Progress) -> float:
        """The fraction of the budget that is spent, from 0 to 1 or a little more."""
        return self._fraction(progress.seconds, progress.tokens, progress.steps, progress.epochs)

    def spent_halfway_through(self, step: Step, progress: Progress) -> float:
        """A schedule that is read here gives neither the first step nor the last a learning rate of zero."""
        mean_seconds = progress.seconds / progress.steps if progress.steps else 0.1
        after = self._fraction(
            progress.seconds + mean_seconds, progress.tokens + step.tokens, progress.steps + 1, step.epochs
        )
        return (self.spent(progress) + min(after, 1)) / 2

    def _fraction(self, *done: float) -> float:
        limits = (self.time, self.tokens, self.steps, self.epochs)
        return max(amount / limit for amount, limit in zip(done, limits, strict=True) if limit)

    def __str__(self) -> str:
        limits = []
        if self.time:
            limits.append(clock(self.time))
        if self.tokens:
            limits.append(counted(self.tokens, "token"))
        if self.steps:
            limits.append(counted(self.steps, "step"))
        if self.epochs:
            limits.append("1 epoch" if self.epochs == 1 else f"{self.epochs:g} epochs")
        return " or ".join(limits) + (", whichever ends first" if len(limits) > 1 else "")


def _parse_amount(name: str, value: Any, units: dict[str, int]) -> float:
    text = re.sub(r"[\s_]|,(?=\d{3})|(?<=[a-z]{2})s", "", str(value).lower())
    terms = re.findall(rf"({_NUMBER})([a-z]*)", text)
    amount = float(value) if isinstance(value, Real) else 0.0
    fully_parsed = "".join(number + unit for number, unit in terms) == text
    known_units = all(unit in units for _, unit in terms)
    # In 1h30 the 30 could be minutes or seconds.
    ambiguous = len(terms) > 1 and not all(unit for _, unit in terms)
    if fully_parsed and known_units and not ambiguous:
        amount = sum(float(number) * units[unit] for number, unit in terms)
    if not 0 < amount < math.inf:
        raise InputError(f"{option(name)} takes an amount above zero, such as {_EXAMPLES[name]}, not {value!r}.")
    return amount


def clock(seconds: float) -> str:
    """Formats a duration as `45s`, `5m` or `1h02m`."""
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60}h{minutes % 60:02}m"
    if minutes:
        return f"{minutes}m{rest:02}s" if rest else f"{minutes}m"
    return f"{seconds:.0f}s" if seconds >= 10 else f"{seconds:.2g}s"
