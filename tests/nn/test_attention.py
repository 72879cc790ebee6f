import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bertsmith.nn import attention
from bertsmith.nn.attention import Boundaries, attend

HEADS, WIDTH = 2, 4


def one_text_at_a_time(query, key, value, lengths):
    results = []
    for parts in zip(*(x.split(lengths) for x in (query, key, value)), strict=True):
        q, k, v = (part.view(-1, HEADS, WIDTH) for part in parts)
        weights = (torch.einsum("qad,kad->aqk", q, k) / WIDTH**0.5).softmax(-1)
        results.append(torch.einsum("aqk,kad->qad", weights, v).flatten(1))
    return torch.cat(results)


@pytest.mark.parametrize("kernel", ["_products", "_fused"])
@given(lengths=st.lists(st.integers(1, 300), min_size=1, max_size=8))
def test_values_and_gradients_equal_plain_attention(monkeypatch, kernel, lengths):
    monkeypatch.setattr(attention, "_products", getattr(attention, kernel))
    generator = torch.Generator().manual_seed(0)
    *inputs, pull = torch.randn(4, sum(lengths), HEADS * WIDTH, generator=generator, dtype=torch.float64)
    inputs = [x.requires_grad_() for x in inputs]
    got = attend(*inputs, Boundaries.of(np.array(lengths), sum(lengths), HEADS, like=pull), 0)
    expected = one_text_at_a_time(*inputs, lengths)
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(torch.autograd.grad(got, inputs, pull), torch.autograd.grad(expected, inputs, pull))


def test_one_long_text_does_not_pad_all_the_short_ones():
    boundaries = Boundaries.of(np.array([512] + [8] * 100), 1312, HEADS, like=torch.zeros(1))
    assert boundaries.keys.shapes == [(HEADS, 512), (100 * HEADS, 8)]
