"""A number for a text or a pair."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bertsmith.data.labelled import Dataset
from bertsmith.data.labels.examples import Example
from bertsmith.errors import InputError
from bertsmith.store.sbert.cross_encoder import SCORE_RANGES
from bertsmith.tasks.claims import Claim
from bertsmith.tasks.intervals import bootstrap
from bertsmith.tasks.metrics import correlations
from bertsmith.tasks.protocol import Window
from bertsmith.tasks.supervised.task import (
    Ask,
    Floats,
    Report,
    TrainingExample,
    WholeText,
    constant_warning,
    targets,
)


def check_varied(data: Dataset) -> None:
    if len({example.label for example in data.examples}) < 2:
        raise InputError(f"Every row of {data.name} has the same score. Check --label-column.")


class Regress(WholeText):
    headline = ("-rmse",)
    probe_penalty = 2.0
    _spread = 1.0

    @staticmethod
    def settings_for(data: Dataset) -> dict[str, Any]:
        check_varied(data)
        return {}

    def prior(self, examples: Sequence[TrainingExample]) -> tuple[NDArray[Any], float]:
        values = np.array([example.target for example in examples])
        self._spread = float(values.std()) or 1.0  # the loss is in these units
        return values.mean(keepdims=True), self._spread

    @torch.no_grad()
    def start(self, examples: Sequence[TrainingExample], new_outputs: list[int]) -> None:
        values, network = np.array([example.target for example in examples]), self.head.network
        self._spread = float(values.std()) or 1.0
        if self.model.cross_encoder.activation in SCORE_RANGES:
            return  # the activation sets the units
        if new_outputs and network.head:
            network.head.weight *= self._spread
            network.head.bias.fill_(values.mean())
        network.learn_in_units(float(values.mean()), self._spread)

    def loss(self, outputs: Tensor, examples: Sequence[TrainingExample]) -> Tensor:
        values = self.model.cross_encoder.activate(self.merged(outputs, examples)[:, 0])
        return ((values - targets(examples, outputs)) / self._spread).square().sum()

    def answer(self, sides: Sequence[str], windows: list[Window], readings: list[Floats]) -> dict[str, Any]:
        output = torch.from_numpy(self.merged_readings(readings))
        return {"value": float(self.model.cross_encoder.activate(output)[0])}

    def as_label(self, answer: dict[str, Any]) -> float:
        return answer["value"]

    def claims(self, sides: Sequence[str], answer: dict[str, Any]) -> list[Claim]:
        return [Claim.whole(self.in_words(answer["value"], sides), lambda other: other["value"], "the value")]

    def error(self, example: Example, answer: dict[str, Any]) -> float:
        return abs(answer["value"] - example.label)

    def evaluate(self, examples: Sequence[Example], ask: Ask) -> Report:
        truths = [example.label for example in examples]

        def scored(guesses: list[float]) -> dict[str, float]:
            return correlations(truths, guesses) | {
                "rmse": float(np.mean(np.subtract(truths, guesses) ** 2) ** 0.5)
            }

        guesses, mean = [answer["value"] for answer in self.answers(examples, ask)], float(np.mean(truths))
        squares = np.subtract(truths, guesses) ** 2
        return {
            "metrics": scored(guesses),
            "intervals": bootstrap(lambda rows: {"rmse": float(squares[rows].mean() ** 0.5)}, len(truths)),
            "baseline": {"name": f"always {mean:.4g}", "metrics": scored([mean] * len(truths))},
            "warnings": constant_warning(truths, guesses),
        }
