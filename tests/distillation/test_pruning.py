"""The parts of `--speedup` and `--student`, and the sampling of texts, each against a calculation of its own."""

from collections import Counter
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bertsmith.checkpoint.head import HeadSettings
from bertsmith.distillation.pretrained_student import _aligned
from bertsmith.distillation.pruning import allocate
from bertsmith.distillation.saliency import Ranking, Statistics
from bertsmith.distillation.sampling import even_sample, reservoir, size_of
from bertsmith.labels import Example
from bertsmith.nn.bert import Block
from bertsmith.nn.config import Architecture
from bertsmith.nn.pruned import Sublayer
from bertsmith.tasks.predictor import Window


@pytest.mark.parametrize("is_attention", [True, False])
def test_the_refit_and_its_loss_are_those_of_weighted_least_squares(monkeypatch, is_attention):
    monkeypatch.setattr("bertsmith.distillation.saliency._RIDGE", 0)
    torch.manual_seed(0)
    config = Architecture(hidden_size=12, num_attention_heads=4, intermediate_size=12, initializer_range=0.5)
    sublayer = Sublayer(Block(config, 0), is_attention)
    layer = sublayer.output_layer.requires_grad_(False)
    inputs, gradient = torch.randn(500, 12) @ (torch.eye(12) + 0.2 * torch.randn(12, 12)) + 1, torch.randn(500, 12)
    inputs[:, 3:6] = 0.01 * inputs[:, 3:6] + inputs[:, :3] * torch.tensor([1, 2, 3])
    outputs, statistics = layer(inputs), Statistics(layer)
    statistics.add(inputs, gradient)
    ranking, count = Ranking(sublayer, statistics), sublayer.units // 2
    assert ranking.order[-1] < 6 // sublayer.unit_width  # one of those that nearly repeat each other

    kept = inputs[:, sublayer.columns(ranking.order[:count].sort().values)]
    weights = gradient.norm(dim=1, keepdim=True)
    design = torch.cat([kept, torch.ones(500, 1)], dim=1)
    fitted = design @ torch.linalg.lstsq(design * weights.sqrt(), outputs * weights.sqrt()).solution
    ranking.keep(count)
    torch.testing.assert_close(layer(kept), fitted, atol=0.02, rtol=0)
    loss = (((outputs - fitted) @ gradient.T).square() * weights).sum() / weights.sum()
    assert ranking.losses[count] == pytest.approx(float(loss), rel=0.02) and ranking.losses[-1] == 0


@given(st.lists(st.lists(st.integers(1, 50), min_size=1, max_size=3), min_size=1, max_size=3), st.integers(0, 9))
def test_units_of_equal_cost_are_allocated_as_well_as_can_be(worths, limit):
    losses = [np.cumsum([0.0, *sorted(own)])[::-1] for own in worths]
    costs = [np.arange(len(own), dtype=float) for own in losses]

    def total(sizes):
        return sum(own[size] for own, size in zip(losses, sizes, strict=True))

    chosen = allocate(losses, costs, limit)
    allowed = [sizes for sizes in product(*(range(len(own)) for own in losses)) if sum(sizes) <= limit]
    assert sum(chosen) <= limit and total(chosen) == min(map(total, allowed))


def test_a_sublayer_goes_whole_where_that_saves_its_fixed_cost():
    losses = [np.array([4.0, 1, 0]), np.array([9.0, 3, 0])]
    assert allocate(losses, [np.array([0.0, 11, 12]), np.array([0.0, 11, 12])], limit=21) == [0, 2]


@given(st.lists(st.text("ab", max_size=300), max_size=30), st.integers(500, 5000))
def test_a_reservoir_keeps_the_order_and_its_limit_and_all_that_fit(texts, limit):
    rows = [Example((text,), number) for number, text in enumerate(texts)]
    kept = reservoir(iter(rows), limit)
    assert sum(map(size_of, kept)) <= limit and kept == [row for row in rows if row in kept]
    assert kept == rows or sum(map(size_of, rows)) > limit


def test_a_reservoir_draws_from_the_whole_file():
    kept = reservoir((Example(("",), number) for number in range(10_000)), 200 * 1000)
    assert len(kept) == 1000 and np.mean([row.label for row in kept]) == pytest.approx(5000, abs=300)


def test_a_small_file_is_not_drowned_by_a_large_one():
    sources = [
        [Example(("8 bytes.",), name)] * rows for name, rows in (("small", 10), ("mid", 100), ("large", 5000))
    ]
    # A row counts as 4 tokens.
    assert Counter(row.label for row in even_sample(sources, 400, seed=0)) == {"small": 10, "mid": 45, "large": 45}


def test_a_reader_learns_the_start_of_a_words_first_piece_and_the_end_of_its_last():
    """The teacher reads "ab c" as a, b and c in two windows, and the student as ab and c."""
    theirs = [
        Window([], 0, [0, 1, 2], offsets=[(0, 1), (1, 2)]),
        Window([], 0, [0, 1, 2], offsets=[(1, 2), (3, 4)]),
    ]
    outputs = [torch.tensor([[9.0, 9], [1, 2], [3, 4]]), torch.tensor([[7.0, 7], [0, 0], [5, 6]])]
    ours = [Window([], 0, [0, 1, 2], offsets=[(0, 2), (3, 4)])]
    task = SimpleNamespace(settings=HeadSettings("qa", 8))
    assert _aligned(ours, theirs, outputs, task).tolist() == [[7, 7], [1, 4], [5, 6]]
    assert _aligned(ours, [], [], task).tolist() == [[0, 0]] * 3
