"""The task `regress`: a number for a text or a pair."""

import math
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bertsmith.checkpoint.sbert import SCORE_RANGES
from bertsmith.errors import InputError
from bertsmith.labels import Dataset, Example
from bertsmith.notes import option
from bertsmith.results import Evaluation, Metrics, Prediction
from bertsmith.tasks.metrics import Measure, bootstrap, constant_warning, correlations
from bertsmith.tasks.predictor import Window, pack_windows
from bertsmith.tasks.task import Floats, SequenceTask, TrainingDefaults, TrainingExample, targets, weighted_sum

_MIN_SCALE = 1e-30  # fp32 ends near 1e-38, and the weights are smaller than the scores
_MAX_FP32_STEP = 0.1  # between neighbouring outputs, in standard deviations of the scores
_MAX_OUTLIER_RATIO = 10  # the standard deviation of the scores, over the range of most of them
_OTHER_UNITS = 10  # outputs this many standard deviations from the scores' mean are in other units
_SAMPLE_ROWS = 32


def check_scores_vary(data: Dataset) -> None:
    if len({example.label for example in data.examples}) < 2:
        raise InputError(f"Every row of {data.name} has the same score. Check {option('label_column')}.")


def _check_scale(data: Dataset) -> None:
    """A standard model's outputs are fp32, and its loss is the squared error in the scores' own units."""
    values = np.array([example.label for example in data.examples])
    low, high, largest = values.min(), values.max(), np.abs(values).max()
    if largest < _MIN_SCALE:
        raise InputError(
            f"The scores of {data.name} run from {low:g} to {high:g}, and a model's 32-bit numbers cannot work at "
            f"that scale. Divide them by {largest:.0e}, and multiply the predictions by it."
        )
    step = float(np.spacing(np.float32(largest)))
    if step > _MAX_FP32_STEP * values.std():
        raise InputError(
            f"The scores of {data.name} run from {low:.16g} to {high:.16g}, and at that size a model's 32-bit "
            f"outputs move in steps of {step:g}. Subtract {low:.16g} from them, and add it to the predictions."
        )
    first, last = np.quantile(np.unique(values), [0.1, 0.9], method="nearest")
    usual_range = max(last - first, np.ptp(np.quantile(values, [0.05, 0.95], method="nearest")))
    if 0 < usual_range < values.std() / _MAX_OUTLIER_RATIO:
        outlier = low if first - low > high - last else high
        raise InputError(
            f"Most scores of {data.name} lie from {first:.10g} to {last:.10g}, and a few, such as {outlier:.10g}, "
            "are so far off that the model would learn nothing of the rest. Remove those rows if they are "
            "mistakes or mean that the score is missing, or else train on the scores' logarithms."
        )


class Regress(SequenceTask):
    keys = ("value",)
    defaults = TrainingDefaults(best_metric="rmse", probe_penalty=2.0)
    _std = 1.0  # of the training scores. The loss is in these units

    @staticmethod
    def head_settings(data: Dataset) -> dict[str, Any]:
        check_scores_vary(data)
        _check_scale(data)
        return {}

    def prior(self, examples: Sequence[TrainingExample]) -> tuple[NDArray[Any], float]:
        values = np.array([example.target for example in examples])
        self._std = float(values.std()) or 1.0
        return values.mean(keepdims=True), self._std

    @torch.no_grad()
    def init_head(self, examples: Sequence[TrainingExample], new_outputs: list[int]) -> None:
        (mean,), std = self.prior(examples)
        network = self.head.network
        if self.model.cross_encoder.activation in SCORE_RANGES:
            return  # the activation sets the units
        if new_outputs and network.head:
            network.head.weight *= std
            network.head.bias.fill_(mean)
        else:
            self._convert_units(examples, float(mean))
        network.standardize_targets(float(mean), std)

    def _convert_units(self, examples: Sequence[TrainingExample], mean: float) -> None:
        """Rescales a starting model's outputs to these scores, if they are too far off for training to do so."""
        network = self.head.network
        sample = examples[:: math.ceil(len(examples) / _SAMPLE_ROWS)]
        outputs = network.eval()(*pack_windows([example.windows[0] for example in sample])).double()
        scale = (self._std / outputs.std(correction=0)).nan_to_num(posinf=1)
        are_too_small = self._std > _OTHER_UNITS**2 * outputs.abs().max()
        if are_too_small or (outputs - mean).abs().mean() > _OTHER_UNITS * self._std:
            network.rescale_logits(scale, mean - scale * outputs.mean())

    def loss(self, outputs: Tensor, examples: Sequence[TrainingExample]) -> Tensor:
        values = self.model.cross_encoder.activate(self.merged(outputs, examples)[:, 0])
        return weighted_sum(((values - targets(examples, outputs)) / self._std).square(), examples)

    def decode(self, texts: Sequence[str], windows: list[Window], outputs: list[Floats]) -> Prediction:
        output = torch.from_numpy(self.logits(texts, outputs))
        return {"value": float(self.model.cross_encoder.activate(output)[0])}

    def to_label(self, prediction: Prediction) -> float:
        return prediction["value"]

    def errors(self, examples: Sequence[Example], predictions: Sequence[Prediction]) -> NDArray[np.float64]:
        return abs(np.subtract(*_values(examples, predictions)))

    def measure(self, examples: Sequence[Example], predictions: Sequence[Prediction]) -> Measure:
        truths, predicted = map(np.array, _values(examples, predictions))
        errors = truths - predicted
        return lambda rows: correlations(truths[rows].tolist(), predicted[rows].tolist()) | _rmse(errors[rows])

    def compute_metrics(self, examples: Sequence[Example], predictions: Iterable[Prediction]) -> Evaluation:
        truths, predicted = _values(examples, predictions)
        mean = fmean(truths)
        errors = np.subtract(truths, predicted)
        baseline = {"pearson": 0.0, "spearman": 0.0} | _rmse(np.subtract(truths, mean))
        return {
            "metrics": correlations(truths, predicted) | _rmse(errors),
            "intervals": bootstrap(lambda rows: _rmse(errors[rows]), len(truths)),
            "baseline": {"name": f"always {mean:.4g}", "metrics": baseline},
            "warnings": constant_warning(truths, predicted),
        }


def _values(examples: Sequence[Example], predictions: Iterable[Prediction]) -> tuple[list[float], list[float]]:
    """The true and the predicted values. A null prediction counts as the mean."""
    truths = [example.label for example in examples]
    mean = fmean(truths)
    return truths, [mean if "reason" in prediction else prediction["value"] for prediction in predictions]


def _rmse(errors: NDArray[np.float64]) -> Metrics:
    return {"rmse": float(np.mean(errors**2) ** 0.5)}
