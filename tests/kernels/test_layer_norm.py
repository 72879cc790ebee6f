import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from bertsmith.kernels.fused_ops import LayerNorm, _FusedLayerNorm
from support.kernels import assert_near, leaves, random, with_gradients


@settings(max_examples=25)
@given(
    rows=st.sampled_from([1, 2, 37, 300]),
    width=st.integers(4, 130),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
    epsilon=st.sampled_from([1e-12, 0.1]),
    has_bias=st.booleans(),
)
def test_values_and_gradients(kernels, rows, width, dtype, epsilon, has_bias):
    norm = LayerNorm(width, epsilon, bias=has_bias)
    for seed, parameter in enumerate(norm.parameters()):
        parameter.data = random(width, seed=seed)
    (x,) = leaves((3 * random(rows, width + 1) + 2).to(dtype)[:, 1:])
    # The layer leaves fp32 to PyTorch, but only that type shows a small error of the kernel.
    output = (
        norm(x) if dtype == torch.bfloat16 else _FusedLayerNorm.apply(x, norm.weight, norm.bias, epsilon, kernels)
    )
    found = with_gradients(output, (x, norm.weight, norm.bias))
    assert found[0].dtype == dtype
    x, gain, bias = exact = leaves(x, norm.weight, norm.bias, dtype=torch.float64)
    assert_near(found, with_gradients(functional.layer_norm(x, (width,), gain, bias, epsilon), exact), dtype)


@torch.no_grad()
def test_a_large_mean_does_not_swamp_the_variance(kernels):
    x = torch.tensor([[9_999.0, 10_001] * 9, [5] * 18])
    assert _FusedLayerNorm.apply(x, torch.ones(18), None, 1e-12, kernels).tolist() == [[-1, 1] * 9, [0] * 18]
