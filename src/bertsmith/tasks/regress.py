"""A number for a text or a pair."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bertsmith.checkpoint.sbert import SCORE_RANGES
from bertsmith.errors import InputError
from bertsmith.labels import Dataset, Example
from bertsmith.tasks.metrics import bootstrap, correlations
from bertsmith.tasks.protocol import Window, pack_windows
from bertsmith.tasks.task import (
    Ask,
    Claim,
    Floats,
    Report,
    TrainingExample,
    WholeText,
    constant_warning,
    targets,
)

_SMALLEST_SCALE = 1e-30  # fp32 ends near 1e-38, and the weights are smaller than the scores
_COARSEST_GAP = 0.1  # between neighbouring outputs, in standard deviations of the scores
_MOST_DWARFING = 10  # the standard deviation of the scores, over the range of most of them
_OTHER_UNITS = 10  # outputs so many standard deviations from the scores' mean are in other units
_SAMPLE_ROWS = 32


def check_varied(data: Dataset) -> None:
    if len({example.label for example in data.examples}) < 2:
        raise InputError(f"Every row of {data.name} has the same score. Check --label-column.")


def _check_scale(data: Dataset) -> None:
    """A standard model's outputs are fp32, and its loss is the squared error in the scores' own units."""
    values = np.array([example.label for example in data.examples])
    low, high, largest = values.min(), values.max(), np.abs(values).max()
    if largest < _SMALLEST_SCALE:
        raise InputError(
            f"The scores of {data.name} run from {low:g} to {high:g}, and a model's 32-bit numbers cannot work at "
            f"that scale. Divide them by {largest:.0e}, and multiply the predictions by it."
        )
    gap = float(np.spacing(np.float32(largest)))
    if gap > _COARSEST_GAP * values.std():
        raise InputError(
            f"The scores of {data.name} run from {low:.16g} to {high:.16g}, and at that size a model's 32-bit "
            f"outputs move in steps of {gap:g}. Subtract {low:.16g} from them, and add it to the predictions."
        )
    first, last = np.quantile(np.unique(values), [0.1, 0.9], method="nearest")
    usual_range = max(last - first, np.ptp(np.quantile(values, [0.05, 0.95], method="nearest")))
    if 0 < usual_range < values.std() / _MOST_DWARFING:
        extreme = low if first - low > high - last else high
        raise InputError(
            f"Most scores of {data.name} lie from {first:.10g} to {last:.10g}, and a few, such as {extreme:.10g}, "
            "are so far off that the model would learn nothing of the rest. Remove those rows if they are "
            "mistakes or mean that the score is missing, or else train on the scores' logarithms."
        )


class Regress(WholeText):
    headline = ("-rmse",)
    probe_penalty = 2.0
    _spread = 1.0

    @staticmethod
    def settings_for(data: Dataset) -> dict[str, Any]:
        check_varied(data)
        _check_scale(data)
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
        else:
            self._convert_units(examples, float(values.mean()))
        network.standardize_targets(float(values.mean()), self._spread)

    def _convert_units(self, examples: Sequence[TrainingExample], mean: float) -> None:
        """Brings a starting model's outputs to these scores' scale, if they are too far off for training to."""
        network = self.head.network
        sample = examples[:: math.ceil(len(examples) / _SAMPLE_ROWS)]
        outputs = network.eval()(*pack_windows([example.windows[0] for example in sample])).double()
        scale = (self._spread / outputs.std(correction=0)).nan_to_num(posinf=1)
        are_too_small = self._spread > _OTHER_UNITS**2 * outputs.abs().max()
        if are_too_small or (outputs - mean).abs().mean() > _OTHER_UNITS * self._spread:
            network.rescale_logits(scale, mean - scale * outputs.mean())

    def loss(self, outputs: Tensor, examples: Sequence[TrainingExample]) -> Tensor:
        values = self.model.cross_encoder.activate(self.merged(outputs, examples)[:, 0])
        return ((values - targets(examples, outputs)) / self._spread).square().sum()

    def answer(self, sides: Sequence[str], windows: list[Window], readings: list[Floats]) -> dict[str, Any]:
        output = torch.from_numpy(self.merged_readings(readings, sides))
        return {"value": float(self.model.cross_encoder.activate(output)[0])}

    def as_label(self, answer: dict[str, Any]) -> float:
        return answer["value"]

    def claims(self, sides: Sequence[str], answer: dict[str, Any]) -> list[Claim]:
        return [Claim.whole(self.in_words(answer["value"], sides), lambda other: other["value"], "the value")]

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
