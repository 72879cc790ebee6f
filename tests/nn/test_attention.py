"""The plain formula against PyTorch's own, and every fast implementation against the plain formula."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

from bertsmith.indexing import positions_within
from bertsmith.kernels import torch_attention
from bertsmith.kernels.cpu_attention import CpuAttention
from bertsmith.kernels.dropout import HashedDropout
from bertsmith.kernels.torch_attention import GroupedAttention, SameLengthAttention
from bertsmith.nn.attention import PlainAttention
from bertsmith.runtime.hardware import CPU

HEADS, WIDTH = 2, 4
LENGTHS = st.lists(st.sampled_from([1, 2, 7, 7, 40, 40, 150, 300]), min_size=1, max_size=5).map(np.array)
WINDOWS = st.sampled_from([None, 0, 3, 64])


def random_inputs(lengths, dtype=torch.float64, width=WIDTH):
    """Query, key, value and a bias."""
    with CPU.seeded(0):
        inputs = [*torch.randn(3, lengths.sum(), HEADS * width), torch.randn(HEADS, 11)]
    return [x.to(dtype).requires_grad_() for x in inputs]


def plain(lengths):
    texts = np.repeat(np.arange(len(lengths)), lengths)
    return PlainAttention(torch.from_numpy(texts), torch.from_numpy(positions_within(lengths)), HEADS)


def grouped(lengths, dtype=torch.float64):
    return GroupedAttention.of(lengths, int(lengths.sum()), HEADS, CPU.device, dtype)


def test_the_plain_formula_equals_pytorchs():
    lengths = np.array([9, 12])
    *inputs, bias = random_inputs(lengths)
    found = plain(lengths)(*inputs, 7, bias, 0)[9:]
    query, key, value = (x[9:].view(12, HEADS, WIDTH).transpose(0, 1) for x in inputs)
    mask = torch.full((HEADS, 12, 12), -torch.inf, dtype=torch.float64)
    for looking in range(12):
        for seen in range(max(0, looking - 7), min(12, looking + 8)):
            mask[:, looking, seen] = bias[:, min(max(seen - looking, -5), 5) + 5]
    expected = functional.scaled_dot_product_attention(query, key, value, mask)
    torch.testing.assert_close(found, expected.transpose(0, 1).flatten(1))


@pytest.mark.parametrize("kernel", [torch_attention.cpu_training_kernel, functional.scaled_dot_product_attention])
@given(lengths=LENGTHS, window=WINDOWS, has_bias=st.booleans())
def test_grouped_attention_matches_the_formula_and_its_gradients(monkeypatch, kernel, lengths, window, has_bias):
    monkeypatch.setattr(torch_attention, "cpu_training_kernel", kernel)
    inputs = random_inputs(lengths)[: 4 if has_bias else 3]
    results = []
    for attention in (grouped(lengths), plain(lengths)):
        attended = attention(*inputs[:3], window, inputs[3] if has_bias else None, 0)
        results.append((attended, torch.autograd.grad(attended.sin().sum(), inputs)))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(("dtype", "width", "tolerance"), [(torch.float32, 4, 1e-5), (torch.bfloat16, 64, 0.04)])
@given(lengths=LENGTHS, window=WINDOWS, has_bias=st.booleans())
@torch.no_grad()
def test_same_length_attention_matches_the_formula(dtype, width, tolerance, lengths, window, has_bias):
    *inputs, bias = random_inputs(lengths, dtype, width)
    found = SameLengthAttention(lengths, lengths, HEADS)(*inputs, window, bias if has_bias else None, 0)
    expected = plain(lengths)(*(x.double() for x in inputs), window, bias.double() if has_bias else None, 0)
    torch.testing.assert_close(found.double(), expected, atol=tolerance, rtol=0)


@torch.no_grad()
def test_a_text_too_long_to_hold_its_scores_has_the_same_values():
    lengths = np.array([1100])
    inputs = random_inputs(lengths, torch.bfloat16, 64)[:3]
    expected = plain(lengths)(*(x.float() for x in inputs), None, None, 0)
    for attention in (grouped(lengths, torch.bfloat16), SameLengthAttention(lengths, lengths, HEADS)):
        torch.testing.assert_close(attention(*inputs, None, None, 0).float(), expected, atol=0.02, rtol=0)


@given(lengths=LENGTHS, window=WINDOWS, has_bias=st.booleans())
def test_the_reference_of_the_cpu_kernel_matches_the_formula(lengths, window, has_bias):
    *inputs, bias = random_inputs(lengths)
    bias = bias if has_bias else None
    found = CpuAttention.of(None, lengths, lengths, HEADS).reference(*inputs, bias, window, HashedDropout(0, 0))
    torch.testing.assert_close(found, plain(lengths)(*inputs, window, bias, 0))


def test_a_window_makes_the_work_linear_in_the_length():
    def operations(length):
        lengths = np.array([length])
        with FlopCounterMode(display=False) as counter:
            grouped(lengths)(*random_inputs(lengths)[:3], 64, None, 0)
        return counter.get_total_flops()

    assert operations(4096) / operations(1024) == pytest.approx(4, rel=0.05)


def test_dropout_drops_weights_and_keeps_their_mean():
    lengths = np.array([200])
    ones = torch.ones(200, HEADS * WIDTH, dtype=torch.float64)
    for attention in (plain(lengths), grouped(lengths)):
        with CPU.seeded(0):
            attended = attention(ones, ones, ones, None, None, 0.5)
        # Each is the mean of 200 coin flips that pay 0 or 2.
        assert (attended.mean().item(), attended.std().item()) == pytest.approx((1, 200**-0.5), abs=0.015)


def test_one_long_text_does_not_pad_all_the_short_ones():
    assert grouped(np.array([512] + [8] * 100)).keys.shapes == [(1, HEADS, 512), (100, HEADS, 8)]
