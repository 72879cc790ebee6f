"""Changing the logits after training, so that scores are probabilities and rare labels get predicted."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from bertsmith.finetuning.probe import Readings, minimise
from bertsmith.labels import Example
from bertsmith.task_table import LabelKind
from bertsmith.tasks.multilabel import Multilabel
from bertsmith.tasks.task import Task, WholeText, targets

# A file that lacks some of a starting model's labels is often its mistakes, which are no sample of its inputs.
_FEWEST_ROWS_TO_RECALIBRATE = 100
# Labels count as even unless the commonest has more than so many times the rows of the rarest.
_EVEN_RATIO = 1.5
_BALANCE_STEPS = 20
_MOST_ACCURACY_COST = 0.01
_MOST_ECE_COST = 0.02
_ECE_BINS = 10


class Calibration(NamedTuple):
    """The saved logits are `logits * scale + shift`."""

    scale: Tensor | float  # for all labels, or for each
    shift: Tensor | float
    report: dict[str, float]  # the `temperature`, if one could be fitted, and a classifier's `balance`

    def __call__(self, logits: Readings) -> Readings:
        return replace(logits, values=logits.values * self.scale + self.shift)

    def fold_into(self, task: Task) -> None:
        task.head.network.rescale_logits(torch.as_tensor(self.scale), torch.as_tensor(self.shift))


def label_counts(task: Task, examples: Iterable[Example]) -> Tensor:
    """The rows of each of the head's labels."""
    counts = Counter(name for example in examples for name in task.classes(example.label))
    return torch.tensor([counts[name] for name in task.settings.labels], dtype=torch.float32)


def is_skewed(counts: Tensor) -> bool:
    return bool(len(counts) and counts.max() > _EVEN_RATIO * counts.min())


def _rarity(counts: Tensor) -> Tensor:
    """The shift that evens out the labels (Menon et al., 2021). One with no row counts as the rarest."""
    logs = counts.clamp(min=counts[counts > 0].min()).log()
    return logs.max() - logs


def uncalibrated(task: Task, counts: Tensor, balance: float | None) -> Calibration:
    """With no held-out rows to measure its cost, a classifier is shifted only as far as the user asks."""
    if task.settings.spec.label is not LabelKind.CLASS:
        return Calibration(1, 0, {})
    return Calibration(1, balance * _rarity(counts) if balance else 0, {"balance": balance or 0.0})


def fit_calibration(task: Task, logits: Readings, counts: Tensor, balance: float | None) -> Calibration:
    """`logits` are of held-out rows, and `counts` of the training rows. With no `balance`, it is chosen."""
    known = logits.take(number for number, row in enumerate(logits.rows) if row.targets)
    if not task.gives_probabilities or len(known.rows) < (1 if counts.all() else _FEWEST_ROWS_TO_RECALIBRATE):
        return uncalibrated(task, counts, balance)
    assert isinstance(task, WholeText)
    examples = known.targets
    if isinstance(task, Multilabel):
        if task.keeps_thresholds(len(logits.rows)):  # which are for the logits as they are
            return uncalibrated(task, counts, balance)
        # Platt's method. A label with no training row keeps the logits that the starting model gave it.
        trained = counts > 0
        scale, shift = _fit(lambda a, b: task.loss((known.values * a + b).where(trained, 0), examples))
        return Calibration(torch.where(trained, scale, 1), shift * trained, {"temperature": 1 / scale})

    values = task.merged(known.values, examples)
    truths = targets(examples, values)
    held_out_counts = torch.bincount(truths, minlength=len(counts))
    # Counts that lack a label are not those that the head learned from, and rows that lack the common labels
    # cannot show what a shift costs.
    is_measurable = counts.all() and counts[held_out_counts > 0].sum() > counts.sum() / 2
    if not (is_skewed(counts) and is_measurable):
        given = uncalibrated(task, counts, balance)
        scale, _ = _HeldOutRows(truths, torch.ones(len(truths))).fit(values)
        return Calibration(scale, given.shift, {"temperature": 1 / scale} | given.report)
    weights = (counts / held_out_counts)[truths]
    return _balanced(values, _HeldOutRows(truths, weights / weights.mean()), _rarity(counts), balance)


@dataclass(frozen=True)
class _HeldOutRows:
    truths: Tensor
    weights: Tensor  # with a mean of 1

    def fit(self, logits: Tensor, shift: Tensor | float = 0) -> tuple[float, float]:
        """The scale of the logits, and the multiple of the shift, that make the truths likeliest."""

        def loss(scale: Tensor, multiple: Tensor) -> Tensor:
            scaled = logits * scale + multiple * shift
            return functional.cross_entropy(scaled, self.truths, reduction="none") @ self.weights

        return _fit(loss)

    def mean(self, values: Tensor) -> float:
        return float((values * self.weights).mean())

    def calibration_error(self, logits: Tensor) -> float:
        scores, guesses = logits.softmax(1).max(1)
        bins = (scores * _ECE_BINS).long().clamp(max=_ECE_BINS - 1)
        gaps = (scores - (guesses == self.truths).float()) * self.weights
        return float(torch.bincount(bins, gaps).abs().sum() / len(gaps))


def _balanced(logits: Tensor, rows: _HeldOutRows, rarity: Tensor, given: float | None) -> Calibration:
    """The largest shift towards the rare labels that costs little on rows as skewed as the training rows."""
    # A head seldom favours the common labels by just their frequencies, so first it is made to.
    scale, correction = rows.fit(logits, rarity)
    plain = logits * scale + correction * rarity
    chances = plain.softmax(1)
    best_chances, plain_guesses = chances.max(1)
    most_error = rows.calibration_error(plain) + _MOST_ECE_COST

    def accuracy_cost(shifted: Tensor) -> float:
        """As it is counted or as the scores expect it, whichever is more: a lucky row or two would hide a flood."""
        guesses = shifted.argmax(1)
        counted = (plain_guesses == rows.truths).float() - (guesses == rows.truths).float()
        expected = best_chances - chances.gather(1, guesses[:, None])[:, 0]
        return round(max(rows.mean(counted), rows.mean(expected)), 6)

    candidates = [step / _BALANCE_STEPS for step in range(_BALANCE_STEPS, 0, -1)] if given is None else [given]
    for balance in filter(None, candidates):
        shifted = plain + balance * rarity
        if given is None and accuracy_cost(shifted) > _MOST_ACCURACY_COST:
            continue
        again, _ = rows.fit(shifted)  # as the shift makes the common answers less sure
        if given or rows.calibration_error(shifted * again) <= most_error:
            report = {"temperature": 1 / (scale * again), "balance": balance}
            return Calibration(scale * again, (correction + balance) * again * rarity, report)
    return Calibration(scale, correction * rarity, {"temperature": 1 / scale, "balance": 0.0})


def _fit(loss: Callable[[Tensor, Tensor], Tensor]) -> tuple[float, float]:
    """Temperature scaling (Guo et al., 2017) with a shift: the scale and the shift of the least summed loss."""
    log_scale = torch.zeros((), requires_grad=True)
    shift = torch.zeros((), requires_grad=True)

    def penalised() -> Tensor:
        # Without a penalty, rows that are all right would ask for an infinite scale.
        return loss(log_scale.clamp(-5, 5).exp(), shift) + (log_scale.square() + shift.square()) / 2

    minimise(penalised, [log_scale, shift])
    return log_scale.clamp(-5, 5).exp().item(), shift.item()
