import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from bertsmith.kernels.word_loss import word_loss


@given(rows=st.integers(1, 40), words=st.integers(2, 200), spare=st.integers(0, 5))
def test_loss_and_gradients_equal_cross_entropy_without_the_spare_rows(rows, words, spare):
    generator = torch.Generator().manual_seed(0)
    shapes = [(rows, 8), (words + spare, 8), (words + spare,)]
    x, weight, bias = inputs = [torch.randn(shape, generator=generator, requires_grad=True) for shape in shapes]
    targets = torch.randint(words, (rows,), generator=generator)
    got = word_loss(x, weight, bias, targets, words) / rows
    expected = functional.cross_entropy((x @ weight.T + bias)[:, :words], targets)
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(torch.autograd.grad(got, inputs), torch.autograd.grad(expected, inputs))
