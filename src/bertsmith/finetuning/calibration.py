"""Calibration: scaling and shifting the logits, so that scores are probabilities and rare labels get predicted."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from bertsmith.finetuning.probe import Probe, RowOutputs, minimize, rows_per_label
from bertsmith.labels import Example
from bertsmith.notes import warn
from bertsmith.report.verdict import SavedModel, number
from bertsmith.results import Evaluation, Run
from bertsmith.tasks.classify import Classify
from bertsmith.tasks.metrics import metric, standard_error, with_intervals
from bertsmith.tasks.multilabel import Multilabel
from bertsmith.tasks.task import Classifier, Task, targets
from bertsmith.training.start import StartingModel, new_task
from bertsmith.training.task_training import Outcome

# A file that lacks some of a starting model's labels is often its mistakes, which are no sample of its inputs.
_MIN_ROWS_TO_RECALIBRATE = 100
# Labels count as even unless the commonest has more than so many times the rows of the rarest.
_EVEN_RATIO = 1.5
_RARE_ROWS = 10
_BALANCE_STEPS = 20
_MAX_ACCURACY_COST = 0.01
_MAX_ECE_COST = 0.02
_ECE_BINS = 10


class Calibration(NamedTuple):
    """The saved logits are `logits * scale + shift`."""

    scale: Tensor | float  # for all labels, or for each
    shift: Tensor | float
    report: Run  # the `temperature`, if one could be fitted, and a classifier's `balance`

    def __call__(self, logits: RowOutputs) -> RowOutputs:
        return RowOutputs(logits.rows, logits.values * self.scale + self.shift)

    def fold_into(self, task: Task) -> None:
        task.head.network.rescale_logits(torch.as_tensor(self.scale), torch.as_tensor(self.shift))


def calibrate_best(
    task: Task, logits: RowOutputs, probe: Probe, start: StartingModel, balance: float | None
) -> Outcome:
    """Calibrates the fine-tuned model or, if that is clearly worse, the probe. `logits` are of held-out rows."""
    calibration, scores = _calibrate_and_score(task, logits, probe.counts, balance)
    probe_calibration, probe_scores = _calibrate_and_score(probe.task, probe.held_out, probe.counts, balance)
    name = task.defaults.best_metric
    value, probe_value = scores["metrics"][name], probe_scores["metrics"][name]
    intervals = with_intervals({**probe_scores, "rows": len(logits.rows)})["intervals"]
    noise = standard_error(intervals[name]) if name in intervals else 0
    if isinstance(task, Classify) and _is_skewed(probe.counts) and probe.counts.min() < _RARE_ROWS:
        noise = 0  # a label of a few rows makes the noise wide, and the probe usually knows such a label better

    outcome = Outcome(task, scores)
    # Only the starting model's head knows a label that has no training row.
    if probe.counts.all() and metric(name).gain(probe_value, value) > noise:
        warn(
            f"Fine-tuning reached {number(value)} in {metric(name).title}, and a linear probe on the "
            f"frozen encoder {number(probe_value)}. So the saved model is the probe."
        )
        task = new_task(type(task), replace(task.model, network=start.read_again().network), probe.task.settings)
        task.head.network.set_output_layer(probe.layer.weight, probe.layer.bias)
        calibration = probe_calibration
        outcome = Outcome(task, probe_scores, SavedModel.PROBE)
    calibration.fold_into(task)
    outcome.details = Run(probe=probe_scores["metrics"]) | calibration.report
    return outcome


def _calibrate_and_score(
    task: Task, logits: RowOutputs, counts: Tensor, balance: float | None
) -> tuple[Calibration, Evaluation]:
    calibration = fit_calibration(task, logits, counts, balance)
    return calibration, task.validation_metrics(logits.examples, calibration(logits).predictions(task))


def apply_balance(task: Task, training_rows: Sequence[Example], balance: float | None) -> Run:
    """For a run that has no held-out logits. Returns what to report."""
    if not isinstance(task, Classify):
        return {}
    calibration = _only_balance(task, rows_per_label(task, training_rows), balance)
    calibration.fold_into(task)
    return calibration.report


def _only_balance(task: Task, counts: Tensor, balance: float | None) -> Calibration:
    """With no held-out rows to measure its cost, a classifier is shifted only as far as the user asks."""
    if not isinstance(task, Classify):
        return Calibration(1, 0, {})
    return Calibration(1, balance * _rarity(counts) if balance else 0, {"balance": balance or 0.0})


def _is_skewed(counts: Tensor) -> bool:
    return bool(counts.max() > _EVEN_RATIO * counts.min())


def _rarity(counts: Tensor) -> Tensor:
    """The logit adjustment that evens out the labels (Menon et al., 2021). One with no row counts as the rarest."""
    logs = counts.clamp(min=counts[counts > 0].min()).log()
    return logs.max() - logs


def fit_calibration(task: Task, logits: RowOutputs, counts: Tensor, balance: float | None) -> Calibration:
    """`logits` are of held-out rows, and `counts` of the training rows. With no `balance`, one is chosen."""
    known = logits.take(index for index, row in enumerate(logits.rows) if row.targets)
    if not isinstance(task, Classifier) or len(known.rows) < (1 if counts.all() else _MIN_ROWS_TO_RECALIBRATE):
        return _only_balance(task, counts, balance)
    examples = known.targets
    if isinstance(task, Multilabel):
        if task.keeps_thresholds(len(logits.rows)):  # which are for the logits as they are
            return Calibration(1, 0, {})
        # Platt scaling. A label with no training row keeps the logits that the starting model gave it.
        trained = counts > 0
        scale, shift = _fit_scaling(lambda a, b: task.loss((known.values * a + b).where(trained, 0), examples))
        return Calibration(torch.where(trained, scale, 1), shift * trained, {"temperature": 1 / scale})

    values = task.merged(known.values, examples)
    truths = targets(examples, values)
    held_out_counts = torch.bincount(truths, minlength=len(counts))
    # Counts that lack a label are not those that the head learned from, and rows that lack the common labels
    # cannot show what a shift costs.
    is_measurable = counts.all() and counts[held_out_counts > 0].sum() > counts.sum() / 2
    if not (_is_skewed(counts) and is_measurable):
        given = _only_balance(task, counts, balance)
        scale, _ = _WeightedRows(truths, torch.ones(len(truths))).fit(values)
        return Calibration(scale, given.shift, Run(temperature=1 / scale) | given.report)
    weights = (counts / held_out_counts)[truths]
    return _fit_balance(values, _WeightedRows(truths, weights / weights.mean()), _rarity(counts), balance)


@dataclass(frozen=True)
class _WeightedRows:
    truths: Tensor
    weights: Tensor  # with a mean of 1

    def fit(self, logits: Tensor, shift: Tensor | float = 0) -> tuple[float, float]:
        """The scale of the logits, and the multiple of the shift, that make the true labels likeliest."""

        def loss(scale: Tensor, multiple: Tensor) -> Tensor:
            scaled = logits * scale + multiple * shift
            return functional.cross_entropy(scaled, self.truths, reduction="none") @ self.weights

        return _fit_scaling(loss)

    def mean(self, values: Tensor) -> float:
        return float((values * self.weights).mean())

    def calibration_error(self, logits: Tensor) -> float:
        scores, predicted = logits.softmax(1).max(1)
        bins = (scores * _ECE_BINS).long().clamp(max=_ECE_BINS - 1)
        gaps = (scores - (predicted == self.truths).float()) * self.weights
        return float(torch.bincount(bins, gaps).abs().sum() / len(gaps))


def _fit_balance(logits: Tensor, rows: _WeightedRows, rarity: Tensor, given: float | None) -> Calibration:
    """The largest shift towards the rare labels that costs little on rows as skewed as the training rows."""
    # A head seldom favours the common labels by just their frequencies, so first it is made to.
    scale, correction = rows.fit(logits, rarity)
    plain = logits * scale + correction * rarity
    probabilities = plain.softmax(1)
    top_probabilities, plain_predicted = probabilities.max(1)
    max_error = rows.calibration_error(plain) + _MAX_ECE_COST

    def accuracy_cost(shifted: Tensor) -> float:
        """As counted or as the scores expect, whichever is more: a lucky row or two could hide many mistakes."""
        predicted = shifted.argmax(1)
        counted = (plain_predicted == rows.truths).float() - (predicted == rows.truths).float()
        expected = top_probabilities - probabilities.gather(1, predicted[:, None])[:, 0]
        return round(max(rows.mean(counted), rows.mean(expected)), 6)

    candidates = [step / _BALANCE_STEPS for step in range(_BALANCE_STEPS, 0, -1)] if given is None else [given]
    for balance in filter(None, candidates):
        shifted = plain + balance * rarity
        if given is None and accuracy_cost(shifted) > _MAX_ACCURACY_COST:
            continue
        rescale, _ = rows.fit(shifted)  # as the shift makes the common labels less confident
        if given or rows.calibration_error(shifted * rescale) <= max_error:
            report = Run(temperature=1 / (scale * rescale), balance=balance)
            return Calibration(scale * rescale, (correction + balance) * rescale * rarity, report)
    return Calibration(scale, correction * rarity, {"temperature": 1 / scale, "balance": 0.0})


def _fit_scaling(loss: Callable[[Tensor, Tensor], Tensor]) -> tuple[float, float]:
    """Temperature scaling (Guo et al., 2017) with a shift. Returns the scale and the shift of the least loss."""
    log_scale = torch.zeros((), requires_grad=True)
    shift = torch.zeros((), requires_grad=True)

    def penalized() -> Tensor:
        # Without a penalty, rows that are all right would ask for an infinite scale.
        return loss(log_scale.clamp(-5, 5).exp(), shift) + (log_scale.square() + shift.square()) / 2

    minimize(penalized, [log_scale, shift])
    return log_scale.clamp(-5, 5).exp().item(), shift.item()
