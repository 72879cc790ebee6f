"""The linear layers of training and of inference, against the plain steps in fp64."""

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from bertsmith.kernels.dropout import HashedDropout
from bertsmith.kernels.fused_ops import ACTIVATIONS, Linear, epilogue, matmul, pack_weight, run_linear
from bertsmith.kernels.packed_linear import PackedLinear, float_linear, int8_linear, int16_linear
from bertsmith.runtime import native
from bertsmith.runtime.hardware import CPU
from support.kernels import assert_near, leaves, random, with_gradients

SIZES = st.integers(1, 70)
TYPES = st.sampled_from([torch.float32, torch.bfloat16])
SMOOTH_ACTIVATIONS = st.sampled_from([None, *(name for name in ACTIVATIONS if name != "relu")])


def layer_of(inputs, outputs, has_bias=True):
    """With weights that bf16 holds exactly."""
    layer = Linear(inputs, outputs, bias=has_bias, device="meta")
    layer.weight = nn.Parameter((random(outputs, inputs, seed=1) / inputs**0.5).bfloat16().float())
    if has_bias:
        layer.bias = nn.Parameter(random(outputs, seed=2))
    return layer


def autocast(dtype):
    return torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16)


@settings(max_examples=30)
@given(
    shape=st.tuples(st.integers(8, 70), SIZES, SIZES),
    dtype=TYPES,
    activation=SMOOTH_ACTIVATIONS,
    rate=st.sampled_from([0, 0.1, 0.5]),
    residual_type=st.none() | TYPES,
    has_bias=st.booleans(),
    is_transposed=st.booleans(),
)
def test_values_and_gradients(kernels, shape, dtype, activation, rate, residual_type, has_bias, is_transposed):
    rows, inputs, outputs = shape
    layer = layer_of(inputs, outputs, has_bias)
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
    assert_near(found, with_gradients(y, exact), torch.bfloat16 if residual_type == torch.bfloat16 else dtype)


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
    one = pack_weight(kernels, torch.ones(1, 1), torch.bfloat16)
    run_linear(kernels, values[:, None], one, output, activation="gelu", slopes=slopes)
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
    packed = float_linear(kernels, [layer], torch.float32)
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
    y = float_linear(kernels, [layer_of(33, 5)], dtype)(x, activation)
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
    found = float_linear(kernels, layers, dtype)(x, activation, residual=residual, gate=gate)
    joined = torch.cat([functional.linear(x.double(), one.weight.double(), one.bias.double()) for one in layers], 1)
    assert_near([found], [epilogue(joined, activation, 0, residual, gate)], dtype)


@settings(max_examples=20)
@given(
    shape=st.tuples(SIZES, st.integers(2, 300), SIZES),
    lowest=st.sampled_from([0, -20, -254]),
    at_the_limit=st.booleans(),
)
@example(shape=(40, 2100, 33), lowest=0, at_the_limit=True)
def test_int8_is_exact_on_whole_numbers_even_at_the_ends_of_its_range(kernels, shape, lowest, at_the_limit):
    rows, inputs, outputs = shape
    limit = kernels.largest_int8_pair // 2
    with CPU.seeded(rows):
        x = torch.randint(254 if at_the_limit else 0, 255, (rows, inputs)) + lowest
        codes = torch.randint(limit if at_the_limit else -limit, limit + 1, (outputs, inputs))
        codes *= torch.randint(2, (outputs, 1)) * 2 - 1
    x[:, :2] = torch.tensor([lowest, lowest + 254])  # which makes each token's scale 1
    scaling = torch.tensor([[1.0], [0.0]]).repeat(1, inputs), torch.stack([torch.ones(outputs), codes.sum(1)])
    packed = pack_weight(kernels, codes.to(torch.int8), torch.int8)
    found = PackedLinear(kernels, packed, torch.zeros(outputs), torch.float32, scaling)(x.float())
    torch.testing.assert_close(found, (x @ codes.T).float(), atol=0, rtol=2e-7)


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
    errors = int16_linear(kernels, [layer])(x) - x.double() @ layer.weight.double().T
    assert (errors.abs() <= 1e-4 * x.double().norm(dim=1, keepdim=True) * layer.weight.norm(dim=1)).all()


@torch.no_grad()
def test_int16_keeps_a_zero_token_at_the_bias_and_hides_no_overflow(kernels):
    layer, x = layer_of(40, 5), torch.zeros(3, 40)
    x[1, 3] = torch.nan
    x[2, 3] = torch.inf
    found = int16_linear(kernels, [layer])(x)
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
