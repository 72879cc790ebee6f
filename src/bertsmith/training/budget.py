"""How long a run lasts."""

import math
import re
from dataclasses import dataclass
from numbers import Real
from typing import Any

from bertsmith.errors import InputError, check_range
from bertsmith.notes import counted
from bertsmith.tasks.protocol import Progress, Step

_NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:e\d+)?"
_SECONDS = {
    **dict.fromkeys(("", "s", "sec", "second"), 1),
    **dict.fromkeys(("m", "min", "minute"), 60),
    **dict.fromkeys(("h", "hr", "hour"), 3600),
    **dict.fromkeys(("d", "day"), 86_400),
}
_MULTIPLES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9}
_EXAMPLES = {"--time": "90s, 10m or 1h30m", "--tokens": "500k or 3M", "--epochs": "3 or 0.5"}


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
            raise InputError("Give only one of --time, --tokens, --steps and --epochs.")
        if time is not None:
            return Budget(time=_amount("--time", time, _SECONDS))
        if tokens is not None:
            return Budget(tokens=math.ceil(_amount("--tokens", tokens, _MULTIPLES)))
        if steps is not None:
            check_range("--steps", steps, 1, 10**12)
            return Budget(steps=int(steps))
        return Budget() if epochs is None else Budget(epochs=_amount("--epochs", epochs, {"": 1}))

    def spent(self, progress: Progress) -> float:
        """The share of the budget that is spent, from 0 to 1 or a little more."""
        return self._share(progress.seconds, progress.tokens, progress.steps, progress.epochs)

    def spent_halfway_through(self, step: Step, progress: Progress) -> float:
        """A schedule that is read here gives neither the first step nor the last a learning rate of zero."""
        usual_seconds = progress.seconds / progress.steps if progress.steps else 0.1
        after = self._share(
            progress.seconds + usual_seconds, progress.tokens + step.tokens, progress.steps + 1, step.epochs
        )
        return (self.spent(progress) + min(after, 1)) / 2

    def _share(self, *done: float) -> float:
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


def _amount(option: str, value: Any, units: dict[str, int]) -> float:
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
        raise InputError(f"{option} takes an amount above zero, such as {_EXAMPLES[option]}, not {value!r}.")
    return amount


def clock(seconds: float) -> str:
    """`45s`, `5m`, `1h02m`."""
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60}h{minutes % 60:02}m"
    if minutes:
        return f"{minutes}m{rest:02}s" if rest else f"{minutes}m"
    return f"{seconds:.0f}s" if seconds >= 10 else f"{seconds:.2g}s"
