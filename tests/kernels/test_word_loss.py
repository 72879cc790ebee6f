import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.nn import functional

from bertsmith.kernels.fused_ops import word_loss
from bertsmith.runtime import native
from support.kernels import assert_near, leaves, random


def compare(rows, width, words, spare, dtype, integers=None):
    """With cross-entropy in fp64, without the spare rows."""
    weight = (random(words + spare, width, seed=1) / width**0.5).bfloat16().float()
    inputs = leaves(random(rows, width, dtype=dtype), weight, random(words + spare))
    targets = torch.randint(words, (rows,), generator=torch.Generator().manual_seed(0))
    targets[0] = words - 1
    found = word_loss(*inputs, targets, words, integers) * 0.75
    x, weight, bias = exact = leaves(*inputs, dtype=torch.float64)
    expected = functional.cross_entropy((x @ weight.T + bias)[:, :words], targets, reduction="sum") * 0.75
    assert_near([found], [expected], integers or torch.float32)
    coarsest = dtype if dtype == torch.bfloat16 and integers != torch.int8 else integers or dtype
    assert_near(torch.autograd.grad(found, inputs), torch.autograd.grad(expected, exact), coarsest)


@pytest.mark.parametrize("integers", [None, torch.int8, torch.int16])
@settings(max_examples=10)
@given(
    rows=st.integers(1, 70),
    width=st.integers(1, 50),
    words=st.integers(2, 600),
    spare=st.integers(0, 5),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
)
@example(rows=5, width=8, words=2600, spare=0, dtype=torch.float32)
def test_loss_and_gradients(kernels, integers, rows, width, words, spare, dtype):
    compare(rows, width, words, spare, dtype, integers)


def test_loss_and_gradients_without_the_kernels():
    with native.using(None):
        compare(9, 8, 70, 3, torch.float32)


def test_a_very_unlikely_target_has_its_true_loss(kernels):
    loss = word_loss(torch.ones(1, 1), torch.tensor([[0.0], [500]]), torch.zeros(2), torch.tensor([0]), 2)
    assert loss.item() == 500


def test_a_target_outside_the_vocabulary_is_refused(kernels):
    with pytest.raises(RuntimeError, match="do not fit"):
        word_loss(random(1, 4), random(6, 4), random(6), torch.tensor([5]), 5)
