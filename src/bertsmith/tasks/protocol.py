"""What the training loop and the inference engine ask of a task."""

from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from torch import Tensor

from bertsmith.notes import warn_counts
from bertsmith.tasks.predictor import Window as Window
from bertsmith.tasks.predictor import pack_windows as pack_windows

Loss = Callable[[], Tensor]
_MOST_LOSS_POINTS = 256


class Step(Protocol):
    """The data of one update of the weights."""

    @property
    def tokens(self) -> int: ...
    @property
    def longest(self) -> int: ...
    @property
    def tallies(self) -> dict[str, int]:
        """Whatever the task wants summed over the run."""

    @property
    def cursor(self) -> Sequence[int]:
        """Where the next step starts."""

    @property
    def epochs(self) -> float:
        """How many are done once this step is."""


@dataclass
class Progress:
    """What a run has done so far."""

    steps: int = 0
    tokens: int = 0
    seconds: float = 0.0
    epochs: float = 0.0
    longest: int = 0
    cursor: Sequence[int] = ()
    tallies: dict[str, int] = field(default_factory=dict)
    history: list[dict[str, float]] = field(default_factory=list)  # a row for each validation
    losses: list[list[float]] = field(default_factory=list)  # for runs of steps: how many, and their summed loss

    def add_loss(self, loss: float) -> None:
        """The runs double in length as the steps grow in number, so a curve always has a few hundred points."""
        if not self.losses or self.losses[-1][0] == self.losses[0][0]:
            if len(self.losses) == _MOST_LOSS_POINTS:
                self.losses = np.reshape(self.losses, (-1, 2, 2)).sum(1).tolist()
            self.losses.append([0, 0])
        self.losses[-1][0] += 1
        self.losses[-1][1] += loss

    def add(self, step: Step, seconds: float) -> None:
        self.steps += 1
        self.tokens += step.tokens
        self.seconds += seconds
        self.epochs = step.epochs
        self.cursor = step.cursor
        self.longest = max(self.longest, step.longest)
        self.tallies = {name: self.tallies.get(name, 0) + count for name, count in step.tallies.items()}


class Objective(Protocol):
    def steps(self, cursor: Sequence[int]) -> Iterator[Step]: ...

    def losses(self, step: Any) -> list[Loss]:
        """One for each of this rank's micro-batches. All ranks' sum to the step's loss, however it is divided."""

    def validate(self, progress: Progress, quick: bool) -> dict[str, float]: ...


def stepwise(answer: Any) -> Generator[Any, Any, Any]:
    yield from ()
    return answer


Predictor = Any


class Abstaining:
    pass


def say_remarks(remarks: Any, noun: str) -> None:
    warn_counts(remarks, noun)
