import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bertsmith.report.page import Chart, Line, tick_label, ticks
from bertsmith.training.budget import Progress

VALUES = st.floats(-1e12, 1e12).map(lambda value: round(value, 12))


def test_ticks_are_round():
    assert ticks(3.9, 6.6) == [3, 4, 5, 6, 7]
    assert list(map(tick_label, ticks(0, 19_000))) == ["0", "5k", "10k", "15k", "20k"]
    assert list(map(tick_label, ticks(0.5, 0.68))) == ["0.5", "0.55", "0.6", "0.65", "0.7"]


@given(st.lists(VALUES, min_size=1, max_size=6))
def test_every_point_is_inside_its_chart(values):
    chart = Chart("", "", [Line("", list(enumerate(values)))])
    assert 2 <= len(chart.y_ticks) <= 8
    assert all(chart.top <= chart.y(value) <= chart.bottom for value in values)


@pytest.mark.parametrize("steps", [1, 256, 257, 3000])
def test_the_curve_of_losses_stays_short_and_keeps_each_mean(steps):
    progress, losses = Progress(), np.random.default_rng(0).random(steps)
    for loss in losses.tolist():
        progress.add_loss(loss)
    sizes, sums = np.array(progress.losses).T
    assert min(steps, 128) <= len(sizes) <= 256 and len(set(sizes[:-1])) <= 1 and sizes.sum() == steps
    assert sums == pytest.approx(np.add.reduceat(losses, (np.cumsum(sizes) - sizes).astype(int)))
