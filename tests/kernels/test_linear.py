"""The linear layers of training and of inference, against the plain steps in fp64."""

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from bertsmith.kernels.dropout import HashedDropout
from bertsmith.kernels.fused_ops import ACTIVATION_CODES, ACTIVATIONS, Linear, epilogue, matmul
from bertsmith.kernels.packed_linear import int8_linear, packed_linear
from bertsmith.runtime import native
from bertsmith.runtime.hardware import CPU
from support.kernels import assert_near, leaves, random, with_gradients

SIZES = st.integers(1, 70)
TYPES = st.sampled_from([torch.float32, torch.bfloat16])
INTEGERS = [torch.int8, torch.int16]
SMOOTH_ACTIVATIONS = st.sampled_from([None, *(name for name in ACTIVATIONS if name != "relu")])


def layer_of(inputs, outputs, has_bias=True, integers=None):
    """With weights that bf16 holds exactly."""
    layer = Linear(inputs, outputs, bias=has_bias, device="meta")
    layer.integers = integers
    layer.weight = nn.Parameter((random(outputs, inputs, seed=1) / inputs**0.5).bfloat16().float())
    if has_bias:
        layer.bias = nn.Parameter(random(outputs, seed=2))
    return layer


def autocast(dtype):
    return torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16)


@pytest.mark.parametrize("integers", [None, *INTEGERS])
@settings(max_examples=20)
@given(
    shape=st.tuples(st.integers(8, 70), SIZES, SIZES),
    dtype=TYPES,
    activation=SMOOTH_ACTIVATIONS,
    rate=st.sampled_from([0, 0.1, 0.5]),
    residual_type=st.none() | TYPES,
    has_bias=st.booleans(),
    is_transposed=st.booleans(),
)
def test_values_and_gradients(
    kernels, integers, shape, dtype, activation, rate, residual_type, has_bias, is_transposed
):
    rows, inputs, outputs = shape
    layer = layer_of(inputs, outputs, has_bias, integers)
    x = random(inputs, rows, dtype=dtype).T if is_transposed else random(rows, inputs + 3, dtype=dtype)[:, 3:]
    x, residual = leaves(x, residual_type and random(rows, outputs, dtype=residual_type, seed=3))
    with CPU.seeded(5), autocast(dtype):
        y = layer(x, activation, rate, residual)
    assert y.dtype == torch.promote_types(dtype, residual_type or dtype)
    found = with_gradients(y, (x, layer.weight, layer.bias, residual))

    x, weight, bias, residual = exact = leaves(x, layer.weight, layer.bias, residual, dtype=torch.float64)
    with CPU.seeded(5):
        factors = HashedDropout.draw(rate).factors(torch.arange(rows), outputs)
    y = epilogue(functional.linear(x, weight, bias), activation, 0, residual, factors)
    types = integers, residual_type, dtype
    coarsest = next(each for each in (torch.int8, torch.bfloat16, torch.int16, torch.float32) if each in types)
    assert_near(found, with_gradients(y, exact), coarsest)


def errors_of_the_three_products(layer, x, pull):
    """The relative error of the output, and of the gradients of the input and of the weight."""
    (x,) = leaves(x)
    y = layer(x)
    found = y, *torch.autograd.grad(y, (x, layer.weight), pull)
    x, weight, pull = x.double(), layer.weight.double(), pull.double()
    exact = x @ weight.T, pull @ weight, pull.T @ x
    return [((ours - theirs).norm() / theirs.norm()).item() for ours, theirs in zip(found, exact, strict=True)]


@pytest.mark.parametrize(("integers", "lowest", "highest"), [(torch.int8, 3e-3, 0.03), (torch.int16, 1e-5, 1e-3)])
@pytest.mark.parametrize("shape", [(1100, 70, 40), (70, 1100, 300), (300, 40, 1100)], ids=str)
def test_all_three_products_are_in_integers_across_tasks_and_slices(kernels, integers, lowest, highest, shape):
    rows, inputs, outputs = shape
    layer = layer_of(inputs, outputs, has_bias=False, integers=integers)
    errors = errors_of_the_three_products(layer, 1e-3 * random(rows, inputs), 1e-6 * random(rows, outputs, seed=4))
    assert lowest < min(errors) and max(errors) < highest


def test_int8_trains_through_an_outlier_channel_and_an_outlier_token(kernels):
    layer, x, pull = layer_of(256, 64, has_bias=False, integers=torch.int8), random(300, 256), random(300, 64)
    # As in public models, what multiplies an outlier is small. Without smoothing, the errors are over 0.1.
    x[:, 7] *= 100
    layer.weight.data[:, 7] /= 100
    assert errors_of_the_three_products(layer, x, pull)[0] < 0.05
    x = random(300, 256)
    x[5] *= 100
    pull[5] /= 100
    assert errors_of_the_three_products(layer, x, pull)[2] < 0.05


@pytest.mark.parametrize("integers", INTEGERS)
@settings(max_examples=15)
@given(depth=st.integers(1, 300), period=st.sampled_from([1, 2, 16, 17, 32, 64]), low=st.sampled_from([-1, 0, 1]))
@example(depth=65_536, period=1, low=1)
def test_no_sum_overflows_where_both_operands_point_the_same_way(kernels, integers, depth, period, low):
    line = torch.where(torch.arange(depth) % (2 * period) < period, 1.0, low)
    lines = torch.stack([line, -line, torch.eye(1, depth)[0]])
    expected = lines @ lines.T
    torch.testing.assert_close(matmul(lines, lines, integers), expected, rtol=0.05, atol=0.05)


def test_more_rows_than_int8_can_sum_still_train(builds):
    layer, ones = layer_of(2, 2, has_bias=False, integers=torch.int8), torch.ones(70_000, 2)
    with native.using(builds("portable")):
        assert max(errors_of_the_three_products(layer, ones, ones)) < 0.01


@pytest.mark.parametrize("integers", INTEGERS)
@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
def test_integers_hide_no_divergence_and_keep_a_zero_gradient_at_zero(kernels, integers, fault):
    layer = layer_of(40, 5, integers=integers)
    x, broken = leaves(random(9, 40), random(9, 40))
    pull = random(9, 5)
    pull[2] = 0
    assert not torch.autograd.grad(layer(x), x, pull)[0][2].any()
    pull[3, 1] = broken.data[4, 7] = fault
    assert not layer(broken)[4].isfinite().any()
    assert not any(grad.isfinite().all() for grad in torch.autograd.grad(layer(x), (x, layer.weight), pull))


def test_a_layer_that_trains_in_integers_is_scored_in_floating_point(kernels):
    x = random(9, 40)
    with torch.no_grad():
        assert torch.equal(layer_of(40, 5, integers=torch.int8)(x), layer_of(40, 5)(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(1100, 9, 40), (9, 1100, 1100), (1, 1, 1), (530, 1030, 3)], ids=str)
def test_a_product_that_is_cut_into_tasks_and_slices_is_exact(kernels, dtype, shape):
    rows, inputs, outputs = shape
    x, weight = random(rows, inputs).round(), random(outputs, inputs, seed=1).round()
    expected = (x.double() @ weight.double().T).to(dtype)
    assert torch.equal(matmul(x.to(dtype), weight.to(dtype)), expected)
    assert torch.equal(matmul(x.to(dtype).T.contiguous().T, weight.to(dtype).T.contiguous().T), expected)


def test_the_gelu_of_low_precision_is_within_its_tolerance(kernels):
    values = torch.cat([torch.linspace(-6, 6, 2000), torch.tensor([30, -30, -1e9])]).bfloat16()
    output, slopes = torch.empty(2, len(values), 1)
    product = values[:, None], torch.ones(1, 1), native.TYPE_CODES[torch.bfloat16], output
    kernels.run("linear_forward", *product, None, ACTIVATION_CODES["gelu"], None, 0, 0, slopes, None, None)
    (x,) = leaves(values[:, None], dtype=torch.float64)
    y = functional.gelu(x)
    torch.testing.assert_close(output.double(), y, atol=2e-4, rtol=0)
    torch.testing.assert_close(slopes.double(), torch.autograd.grad(y.sum(), x)[0], atol=6e-4, rtol=0)


@pytest.mark.parametrize("shape", [(1, 3, 5), (300, 20, 70), (20, 1100, 1100)], ids=str)
@torch.no_grad()
def test_a_packed_layer_absorbs_a_norm(kernels, shape):
    rows, inputs, outputs = shape
    layer, norm = layer_of(inputs, outputs), nn.LayerNorm(outputs, eps=0.01)
    norm.weight.data, norm.bias.data = random(2, outputs)
    x, residual = random(rows, inputs), random(rows, outputs, seed=1)
    packed = packed_linear(kernels, [layer], torch.float32)
    packed.absorb(norm)
    expected = norm(nn.Linear.forward(layer, x) + residual)
    assert_near([packed(x, residual=residual)], [expected], torch.float32)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation_and_its_slope_over_the_whole_range(kernels, activation):
    values = torch.cat([torch.linspace(-12, 12, 2000), torch.tensor([0, 1e-20, -1e-4, 90, -90, 1e9, -1e9])])
    layer = layer_of(1, 1, has_bias=False)
    layer.weight.data.fill_(1)
    results = []
    for function, dtype in (
        (lambda x: layer(x, activation), torch.float32),
        (ACTIVATIONS[activation], torch.float64),
    ):
        (x,) = leaves(values[:, None], dtype=dtype)
        y = function(x)
        results.append([y.double(), torch.autograd.grad(y.sum(), x)[0].double()])
    torch.testing.assert_close(*results, atol=2e-6, rtol=1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("activation", [None, *ACTIVATIONS])
@torch.no_grad()
def test_a_nan_reaches_its_own_row_and_no_other(kernels, dtype, activation):
    x = random(9, 33)
    x[4, 32] = torch.nan
    y = packed_linear(kernels, [layer_of(33, 5)], dtype)(x, activation)
    assert y.isnan().tolist() == [[row == 4] * 5 for row in range(9)]


@settings(max_examples=20)
@given(
    shape=st.tuples(SIZES, SIZES, SIZES),
    dtype=TYPES,
    activation=st.sampled_from([None, *ACTIVATIONS]),
    extras=st.booleans(),
)
@torch.no_grad()
def test_packed_layers_concatenate_their_outputs(kernels, shape, dtype, activation, extras):
    rows, inputs, outputs = shape
    layers = [layer_of(inputs, outputs), layer_of(inputs, 7)]
    x = random(rows, inputs, dtype=dtype)
    residual, gate = random(2, rows, outputs + 7, dtype=dtype) if extras else (None, None)
    found = packed_linear(kernels, layers, dtype)(x, activation, residual=residual, gate=gate)
    joined = torch.cat([functional.linear(x.double(), one.weight.double(), one.bias.double()) for one in layers], 1)
    assert_near([found], [epilogue(joined, activation, 0, residual, gate)], dtype)


@settings(max_examples=20)
@given(shape=st.tuples(SIZES, st.integers(1, 300), SIZES))
@example(shape=(40, 2100, 33))
def test_int8_is_exact_on_whole_numbers(kernels, shape):
    rows, inputs, outputs = shape
    with CPU.seeded(rows):
        x, weight = (torch.randint(-30, 31, (lines, inputs)).float() for lines in (rows, outputs))
    # These make each line's scale 1. Each has a step to itself, as the narrow sums need.
    ends = torch.zeros(128).index_put((torch.tensor([0, 64]),), torch.tensor([127.0, -127]))
    x, weight = (torch.cat([ends.expand(len(lines), -1), lines], 1) for lines in (x, weight))
    layer = nn.Linear(128 + inputs, outputs, bias=False)
    layer.weight.data = weight
    torch.testing.assert_close(packed_linear(kernels, [layer], torch.int8)(x), x @ weight.T, atol=0, rtol=3e-7)


@pytest.mark.parametrize("after_activation", [False, True])
@torch.no_grad()
def test_int8_copes_with_an_outlier_channel_an_outlier_token_and_a_zero_token(kernels, after_activation):
    layer, x = layer_of(256, 64), random(300, 256)
    if after_activation:
        x = functional.gelu(x)
    else:
        x[:, 7] = 80 + 30 * x[:, 7]
        layer.weight[:, 7] /= 30
    quantized = int8_linear(kernels, [layer], x[:200], after_activation)
    x[-1] *= 1000
    x[-2] = 0
    expected = functional.linear(x[200:], layer.weight, layer.bias)
    gaps, sizes = (quantized(x[200:]) - expected).norm(dim=1), expected.norm(dim=1)
    assert (gaps / sizes.clamp(min=sizes.median())).max() < 0.03


@torch.no_grad()
def test_int8_cannot_overflow_when_a_row_has_one_large_weight_or_two(kernels):
    layer = nn.Linear(5, 3, bias=False)
    layer.weight.copy_(torch.tensor([[1, 0, 0, 0, 0], [1, 1, -1, -1, 1], [0.505, 0.495, 1, -1, 0]]))
    x = torch.tensor([[1.0, 1, 0, 0, 1], [0, 0, 1, 1, 0], [1, 1, 1, 0, 0]])
    found = int8_linear(kernels, [layer], torch.zeros(1, 5), after_activation=True)(x)
    torch.testing.assert_close(found.float(), torch.tensor([[1.0, 3, 1], [0, -2, 0], [1, 1, 2]]), atol=0.03, rtol=0)


@settings(max_examples=20)
@given(shape=st.tuples(SIZES, st.integers(1, 300), SIZES), dtype=TYPES, size=st.sampled_from([1e-8, 1, 1e8]))
@example(shape=(40, 4100, 33), dtype=torch.float32, size=1)
@torch.no_grad()
def test_int16_is_near_fp64_even_where_its_sums_are_largest(kernels, shape, dtype, size):
    rows, inputs, outputs = shape
    layer = layer_of(inputs, outputs)
    layer.bias.zero_()
    # No token gives a larger sum than one that points along a weight, and none a larger code than a lone value.
    x = torch.cat([random(rows, inputs), layer.weight[:1], -layer.weight[:1], torch.eye(1, inputs)])
    x = (size * x).to(dtype)
    errors = packed_linear(kernels, [layer], torch.int16)(x) - x.double() @ layer.weight.double().T
    assert (errors.abs() <= 1e-4 * x.double().norm(dim=1, keepdim=True) * layer.weight.norm(dim=1)).all()


@torch.no_grad()
def test_int16_keeps_a_zero_token_at_the_bias_and_hides_no_overflow(kernels):
    layer, x = layer_of(40, 5), torch.zeros(3, 40)
    x[1, 3] = torch.nan
    x[2, 3] = torch.inf
    found = packed_linear(kernels, [layer], torch.int16)(x)
    assert torch.equal(found[0], layer.bias)
    assert not found[1:].isfinite().any()


def test_shapes_that_do_not_fit_are_refused(kernels):
    with pytest.raises(RuntimeError, match="do not fit"):
        layer_of(100, 5)(random(9, 40))
    with pytest.raises(RuntimeError, match="do not fit"):
        layer_of(40, 5)(random(9, 40), residual=random(8, 5))


@pytest.mark.parametrize("rows", [0, 3, 20])
def test_without_the_kernels_linear_is_pytorchs_layer(rows):
    layer, x = layer_of(6, 4), random(rows, 6)
    with native.using(None):
        assert torch.equal(layer(x, "relu", gate=x[:, :4]), nn.Linear.forward(layer, x).relu() * x[:, :4])
