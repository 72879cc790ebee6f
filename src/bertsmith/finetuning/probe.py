"""A linear layer on fixed vectors: reading the vectors, and fitting the layer."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bertsmith.checkpoint.weights import is_finite
from bertsmith.errors import InputError
from bertsmith.indexing import Ints, batch_slices, positions_within
from bertsmith.labels import Example
from bertsmith.nn.batch import PackedBatch
from bertsmith.notes import Heartbeat
from bertsmith.runtime.hardware import Hardware
from bertsmith.tasks.protocol import Predictor, Window, pack_windows, stepwise
from bertsmith.tasks.task import Task, TrainingExample
from bertsmith.text.readability import CountingTokenizer

_BATCH_TOKENS = 2048
_ITERATIONS = 40
# A bias is penalised only so that a label with no rows has a finite one.
_BIAS_PENALTY = 0.01


class TokenizedRow(NamedTuple):
    example: Example
    windows: list[Window]
    targets: list[TrainingExample]  # none if the head lacks the row's label

    @property
    def tokens(self) -> int:
        return sum(len(window.ids) for window in self.windows)


def tokenized(task: Task, examples: Iterable[Example]) -> Iterator[TokenizedRow]:
    tokenizer = CountingTokenizer(task.tokenizer)
    remarks = Counter[str]()
    for example in tokenizer.read_ahead(examples, lambda example: example.texts if task.takes_pieces else ()):
        windows = task.windows(example.texts, tokenizer, remarks)
        yield TokenizedRow(example, windows, task.examples_in(windows, example, remarks))


@dataclass(frozen=True)
class Readings:
    """Rows of data, and what a network gave for them: vectors or logits."""

    rows: Sequence[TokenizedRow]
    values: Tensor  # [R, C], for the wanted tokens of each window of each row, in order

    @staticmethod
    @torch.no_grad()
    def by(
        network: Callable[[PackedBatch, Ints | None], Tensor], rows: Sequence[TokenizedRow], hardware: Hardware
    ) -> "Readings":
        windows = [window for row in rows for window in row.windows]
        by_length = sorted(range(len(windows)), key=lambda index: len(windows[index].ids))
        heartbeat = Heartbeat("Encoded", "window")
        outputs: dict[int, Tensor] = {}
        for run in batch_slices((len(windows[index].ids) for index in by_length), _BATCH_TOKENS):
            batch = [windows[index] for index in by_length[run]]
            with hardware.autocast():
                values = network(*pack_windows(batch)).float().cpu()
            if not is_finite(values):
                raise InputError(f"The model overflows on {hardware}. Try --precision fp32.")
            outputs.update(zip(by_length[run], values.split([len(window.rows) for window in batch]), strict=True))
            heartbeat.add(len(batch))
        return Readings(rows, torch.cat([outputs[index] for index in range(len(windows))]))

    @staticmethod
    def joined(parts: Sequence["Readings"]) -> "Readings":
        return Readings([row for part in parts for row in part.rows], torch.cat([part.values for part in parts]))

    @property
    def examples(self) -> list[Example]:
        return [row.example for row in self.rows]

    @property
    def targets(self) -> list[TrainingExample]:
        return list(chain.from_iterable(row.targets for row in self.rows))

    @cached_property
    def _edges(self) -> Ints:
        return np.cumsum([0, *(sum(len(window.rows) for window in row.windows) for row in self.rows)])

    def of_row(self, row: int) -> Tensor:
        return self.values[self._edges[row] : self._edges[row + 1]]

    def take(self, rows: Iterable[int]) -> "Readings":
        numbers = np.fromiter(rows, np.int64)
        starts = self._edges[numbers]
        sizes = self._edges[numbers + 1] - starts
        values = self.values[np.repeat(starts, sizes) + positions_within(sizes)]
        return Readings([self.rows[number] for number in numbers], values)

    def answer(self, row: int, predictor: Predictor) -> Any:
        """The predictor's answer, if these are its logits."""
        example, windows, _ = self.rows[row]
        readings = [predictor.read(part) for part in self.of_row(row).split([len(w.rows) for w in windows])]
        steps = stepwise(predictor.answer(example.texts, windows, readings if windows else []))
        while True:
            try:
                next(steps)
            except StopIteration as end:
                return end.value

    def ask(self, inputs: Iterable[Sequence[str]], predictor: Predictor) -> Iterator[Any]:
        """Stands in for `Engine.ask`, for texts that are among these rows."""
        row_of = {row.example.texts: number for number, row in enumerate(self.rows)}
        return (self.answer(row_of[tuple(sides)], predictor) for sides in inputs)


@dataclass(frozen=True)
class LinearLayer:
    weight: Tensor  # [C, H]
    bias: Tensor  # [C]
    centre: Tensor  # [H]: the mean of the vectors that it was fitted to

    def __call__(self, vectors: Readings) -> Readings:
        return replace(vectors, values=vectors.values @ self.weight.T + self.bias)

    def softened(self, factor: float, keeps_mean: bool) -> "LinearLayer":
        """With its logits scaled towards zero, or with `keeps_mean` towards those of an average text."""
        kept = (1 - factor) * (self.weight @ self.centre + self.bias) if keeps_mean else 0
        return replace(self, weight=self.weight * factor, bias=self.bias * factor + kept)


def fit_probe(task: Task, vectors: Readings, fixed: Tensor | None = None) -> LinearLayer:
    """The layer with the least of the task's own loss, under an L2 penalty: logistic or ridge regression.

    The vectors are centred and scaled to a mean length of 1, so that one penalty suits every encoder.
    `fixed` [R, C] has the logits of outputs that are not to be fitted, and NaN for the others.
    """
    examples = vectors.targets
    centre = vectors.values.mean(0)
    inputs = vectors.values - centre
    spread = float(inputs.square().sum(1).mean().sqrt()) or 1.0
    inputs /= spread
    prior, unit = task.prior(examples)
    start = torch.tensor(prior, dtype=torch.float32)
    weight = torch.zeros(len(start), len(centre), requires_grad=True)
    bias = torch.zeros(len(start), requires_grad=True)

    def loss() -> Tensor:
        logits = start + unit * (inputs @ weight.T + bias)
        if fixed is not None:
            logits = logits.where(fixed.isnan(), fixed)
        penalty = task.probe_penalty * weight.square().sum() + _BIAS_PENALTY * bias.square().sum()
        return (task.loss(logits, examples) + penalty / 2) / len(inputs)

    minimise(loss, [weight, bias])
    scaled = weight.detach() * unit / spread
    return LinearLayer(scaled, start + unit * bias.detach() - scaled @ centre, centre)


@torch.enable_grad()
def minimise(loss: Callable[[], Tensor], parameters: list[Tensor]) -> None:
    optimizer = torch.optim.LBFGS(parameters, max_iter=_ITERATIONS, history_size=10, line_search_fn="strong_wolfe")

    def with_gradient() -> Tensor:
        optimizer.zero_grad()
        value = loss()
        value.backward()
        return value.detach()

    optimizer.step(with_gradient)
