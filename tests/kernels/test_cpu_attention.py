"""The kernel against its reference, which tests/nn/test_attention.py holds to the plain formula."""

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from bertsmith.kernels.cpu_attention import CpuAttention
from bertsmith.kernels.dropout import HashedDropout
from bertsmith.runtime.hardware import CPU
from support.kernels import assert_near, leaves, random, with_gradients

HEADS = 2
LENGTHS = st.lists(st.sampled_from([1, 2, 7, 16, 33, 64, 65, 150]), min_size=1, max_size=3)
WIDTHS = st.sampled_from([1, 4, 26, 32, 64])
TYPES = st.sampled_from([torch.float32, torch.bfloat16])
RATES = st.sampled_from([0, 0.25])


def compare(kernels, query_counts, lengths, width, dtype, window, has_bias, rate):
    attention = CpuAttention.of(kernels, np.array(query_counts), np.array(lengths), HEADS)
    key, value = random(sum(lengths), 2 * HEADS * width, dtype=dtype).chunk(2, dim=1)
    query = random(sum(query_counts), HEADS * width, dtype=dtype, seed=1)
    *inputs, bias = leaves(query, key, value, random(HEADS, 11) if has_bias else None)
    with CPU.seeded(3):
        found = with_gradients(attention(*inputs, window, bias, rate), (*inputs, bias))
    exact = leaves(*inputs, bias, dtype=torch.float64)
    with CPU.seeded(3):
        expected = attention.reference(*exact, window, HashedDropout.draw(rate))
    assert_near(found, with_gradients(expected, exact), dtype)


@settings(max_examples=25)
@given(
    lengths=LENGTHS,
    width=WIDTHS,
    dtype=TYPES,
    window=st.sampled_from([None, 0, 3, 64]),
    has_bias=st.booleans(),
    rate=RATES,
)
@example(lengths=[290], width=4, dtype=torch.bfloat16, window=40, has_bias=True, rate=0.25)
def test_values_and_gradients(kernels, lengths, width, dtype, window, has_bias, rate):
    compare(kernels, lengths, lengths, width, dtype, window, has_bias, rate)


@settings(max_examples=10)
@given(lengths=LENGTHS, width=WIDTHS, dtype=TYPES, rate=RATES, data=st.data())
def test_any_number_of_queries_for_each_text(kernels, lengths, width, dtype, rate, data):
    query_counts = [data.draw(st.sampled_from([0, 1, 5, 70])) for _ in lengths]
    compare(kernels, query_counts, lengths, width, dtype, None, False, rate)


@torch.no_grad()
def test_huge_scores_pick_one_key_and_a_nan_stays_in_its_text(kernels):
    lengths = np.array([3, 3])
    query = torch.eye(3).repeat(2, 1) * 1e4
    value = random(6, 3)
    key = query.clone()
    key[4, 0] = torch.nan
    found = CpuAttention.of(kernels, lengths, lengths, 1)(query, key, value, None, None, 0)
    assert torch.equal(found[:3], value[:3])
    assert found[3:].isnan().all()


def test_offsets_that_do_not_fit_are_refused(kernels):
    x = random(5, 4)
    with pytest.raises(RuntimeError, match="do not fit"):
        CpuAttention.of(kernels, np.array([6]), np.array([6]), 1)(x, x, x, None, None, 0)
