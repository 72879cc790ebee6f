import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from bertsmith.kernels import linear
from bertsmith.kernels.linear import Linear
from bertsmith.runtime.hardware import CPU, Hardware


@pytest.fixture(scope="module", autouse=True)
def onednn_even_where_it_is_slower():
    with pytest.MonkeyPatch.context() as patch:
        if torch.backends.cpu.get_cpu_capability() == "AVX2":
            patch.setattr(linear, "_ONEDNN_TYPES", (torch.float32, *linear._ONEDNN_TYPES))
        yield


def twins(inputs, outputs):
    with CPU.seeded(0):
        ours, theirs = Linear(inputs, outputs), nn.Linear(inputs, outputs)
    theirs.load_state_dict(ours.state_dict())
    return ours, theirs


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("bf16", 2e-2)])
@given(rows=st.integers(0, 40), inputs=st.integers(1, 70), outputs=st.integers(1, 70), strided=st.booleans())
def test_values_and_gradients_equal_pytorchs_layer(precision, tolerance, rows, inputs, outputs, strided):
    hardware, results = Hardware.choose("cpu", precision), []
    with CPU.seeded(1):
        x = torch.randn(inputs, rows).T if strided else torch.randn(rows, inputs)
        x, pull = x.to(hardware.dtype).requires_grad_(), torch.randn(outputs).to(hardware.dtype).expand(rows, -1)
    for layer in twins(inputs, outputs):
        with hardware.autocast():
            y = layer(x)
        results.append((y, *torch.autograd.grad(y, (x, *layer.parameters()), pull)))
    torch.testing.assert_close(*results, atol=tolerance, rtol=tolerance)


def test_a_penalty_on_the_gradient_can_be_trained():
    results = []
    for layer in twins(5, 3):
        x = torch.eye(5, requires_grad=True)
        (slope,) = torch.autograd.grad(layer(x).square().sum(), x, create_graph=True)
        results.append(torch.autograd.grad(slope.square().sum(), layer.weight))
    torch.testing.assert_close(*results)
