"""`--speedup`: pruning a student in rounds while it trains, until it is measured to be fast enough.

A time is a fraction of the teacher's. A cost is a count of multiplications for a token. Costs divide the work among
the layers, and measured times say how much of it may stay.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from bertsmith.checkpoint.folder import TrainedBert
from bertsmith.distillation.saliency import Ranking, measure
from bertsmith.distillation.speed import Stopwatch
from bertsmith.distillation.student import Distillation, copy_of
from bertsmith.errors import InputError
from bertsmith.indexing import Ints
from bertsmith.nn.pruned import Sublayer, record_shapes, sublayers_of
from bertsmith.notes import counted, note, option
from bertsmith.training.budget import Progress
from bertsmith.training.objective import all_windows

_ROUNDS = 12
_TIMED_ROUNDS = 3  # the last ones. Before them, a time is estimated from the cost
_LAST_ROUND_TRIES = 4
_PRUNING_FRACTION = 0.5  # of the budget. The rest trains the student in its final shape
_PACE = 0.7  # the first rounds do little harm, so they follow each other sooner
_MEASURED_TOKENS = 8192
_UNIT_MULTIPLE = 32  # the kernels compute this many outputs at a time
_SUBLAYER_COST = 96  # for each dimension of the hidden size: what a sublayer costs besides its units
_ATTENTION_COST = 4  # for each dimension of a head, and each token that it attends to
_SMALLEST_STUDENT = 0.02  # of the teacher's cost
# Timings vary by a few percent, so a student is kept at the first margin, and is pruned to the second.
_MARGIN, _AIMED_MARGIN = 1.03, 1.06


class Pruning:
    def __init__(self, objective: Distillation, stopwatch: Stopwatch, speedup: float) -> None:
        self._objective = objective
        self._student = objective.task.model
        self._stopwatch = stopwatch
        self._speedup = speedup
        lengths = [len(window.ids) for window in all_windows(objective.dataset.examples)]
        self._length = float(np.average(lengths, weights=lengths))  # of the text that the average token is in
        self._teacher_cost = self._cost(stopwatch.teacher.model)

        # Tokenizing, the embeddings and decoding take their time however much is pruned.
        empty = copy_of(self._student, layers=1, length=None)
        for sublayer in sublayers_of(empty.network.bert):
            sublayer.keep(torch.arange(0))
        record_shapes(empty.network.bert, empty.network)
        assert empty.head is not None
        for parameter in empty.head.network.parameters():
            parameter.detach().zero_()  # random tags would be slow to decode
        self._fixed_time = self._time(empty)

    def check_reachable(self) -> None:
        limit = 1 / (self._estimated_time(_SMALLEST_STUDENT) * _AIMED_MARGIN)
        if self._speedup > limit:
            raise InputError(
                f"On these texts, {min(self._fixed_time, 1):.0%} of the teacher's time goes to tokenizing and "
                "other work that pruning cannot save. "
                f"So {option('speedup')} can be at most about {max(limit, 1):.1f}."
            )

    def __call__(self, progress: Progress, spent: float) -> bool:
        """Runs the rounds that are due, as one. Returns whether any was."""
        done = progress.pruning_rounds
        due = min(_ROUNDS, 1 + math.floor((_ROUNDS - 1) * (spent / _PRUNING_FRACTION) ** _PACE))
        if due <= done:
            return False
        progress.pruning_rounds = due
        if due == _ROUNDS:
            self._finish()
            return True
        time = self._estimated_time(self._cost(self._student) / self._teacher_cost)
        if due > _ROUNDS - _TIMED_ROUNDS:
            time = self._time(self._student)
        self._shrink(time, way=(due - done) / (_ROUNDS - done), seed=due)
        return True

    def _finish(self) -> None:
        for attempt in range(_LAST_ROUND_TRIES):
            time = self._time(self._student)
            if time * self._speedup * _MARGIN <= 1:
                break
            self._shrink(time, way=1, seed=_ROUNDS + attempt)
        shapes = [block.shape for block in self._student.network.bert.block_list]
        heads, units = sum(len(shape.heads) for shape in shapes), sum(shape.units for shape in shapes)
        note(f"Pruned to {counted(heads, 'attention head')} and {counted(units, 'feed-forward unit')} in all.")

    def _time(self, student: TrainedBert) -> float:
        teacher_speed, speed = self._stopwatch.rows_per_second(student)
        return self._objective.hardware.ranks.all_max(teacher_speed / speed)[0]

    def _estimated_time(self, cost_fraction: float) -> float:
        return self._fixed_time + cost_fraction * (1 - self._fixed_time)

    def _shrink(self, time: float, way: float, seed: int) -> None:
        """Goes this fraction of the way from the student's `time` to the goal, on a log scale."""
        aim = 1 / (self._speedup * _AIMED_MARGIN)
        if time <= max(aim, self._fixed_time):
            return
        cost = self._cost(self._student)
        final_cost = cost * (aim - self._fixed_time) / (time - self._fixed_time)
        final_cost = max(final_cost, _SMALLEST_STUDENT * self._teacher_cost)
        if final_cost >= cost:
            return

        objective, bert = self._objective, self._student.network.bert
        sublayers = [sublayer for sublayer in sublayers_of(bert) if sublayer.units]
        statistics = measure(
            sublayers, objective.random_projections(_MEASURED_TOKENS, seed), objective.hardware.ranks
        )
        rankings = [Ranking(sublayer, statistics.pop(0)) for sublayer in sublayers]  # each is freed once it is used
        sizes = list(map(_possible_sizes, sublayers))
        losses = [ranking.losses[own] for ranking, own in zip(rankings, sizes, strict=True)]
        costs = list(map(self._costs, sublayers, sizes))
        chosen = allocate(losses, costs, limit=cost * (final_cost / cost) ** way)
        for ranking, own, index in zip(rankings, sizes, chosen, strict=True):
            ranking.keep(int(own[index]))
        record_shapes(bert, self._student.network, objective.task.head.network)

    def _costs(self, sublayer: Sublayer, sizes: Ints) -> NDArray[np.float64]:
        """For each of these numbers of units."""
        config, window = sublayer.block.config, sublayer.block.kind.window
        if sublayer.is_attention:
            keys = min(self._length, 2 * window) if window else self._length
            unit = config.head_width * (4 * config.hidden_size + _ATTENTION_COST * keys)
        else:
            unit = (3.0 if config.gated else 2.0) * config.hidden_size
        return sizes * unit + (sizes > 0) * _SUBLAYER_COST * config.hidden_size

    def _cost(self, model: TrainedBert) -> float:
        sublayers = sublayers_of(model.network.bert)
        return sum(float(self._costs(sublayer, np.array(sublayer.units))) for sublayer in sublayers)


def _possible_sizes(sublayer: Sublayer) -> Ints:
    step = 1 if sublayer.is_attention else _UNIT_MULTIPLE
    return np.append(np.arange(0, sublayer.units, step), sublayer.units)


def allocate(
    losses: Sequence[NDArray[np.float64]], costs: Sequence[NDArray[np.float64]], limit: float
) -> list[int]:
    """Picks one of each sublayer's sizes, for a small total loss within a limit on the total cost.

    The sizes are in rising order, from 0. Each turn makes the cut that loses least for the cost that it saves.
    """
    chosen = [len(cost) - 1 for cost in costs]
    while (excess := sum(cost[index] for cost, index in zip(costs, chosen, strict=True)) - limit) > 0:
        cuts = []
        for sublayer, (loss, cost, index) in enumerate(zip(losses, costs, chosen, strict=True)):
            if index:
                saved = np.minimum(cost[index] - cost[:index], excess)  # to save more is worth nothing
                prices = (loss[:index] - loss[index]) / saved
                cuts.append((prices.min(), sublayer, int(prices.argmin())))
        _, sublayer, index = min(cuts)
        chosen[sublayer] = index
    return chosen
