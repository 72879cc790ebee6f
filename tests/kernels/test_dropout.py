import pytest
import torch

from bertsmith.kernels.dropout import HashedDropout, dropout
from bertsmith.runtime.hardware import CPU


@pytest.mark.parametrize("rate", [0.1, 0.5])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_rate_holds_and_the_mean_is_kept(rate, dtype):
    with CPU.seeded(0):
        dropped = dropout(torch.ones(1001, 999, dtype=dtype), rate).double()
    assert (dropped == 0).double().mean().item() == pytest.approx(rate, abs=0.002)
    assert dropped.mean().item() == pytest.approx(1, abs=0.005)
    both = (dropped[:, 1:] == 0) & (dropped[:, :-1] == 0)
    assert both.double().mean().item() == pytest.approx(rate**2, abs=0.002)


def test_the_gradient_goes_through_the_same_mask():
    x, residual = torch.ones(500, requires_grad=True), torch.full((500,), 3.0, requires_grad=True)
    result = dropout(x, 0.25, residual)
    result.sum().backward()
    torch.testing.assert_close(x.grad, result.detach() - 3)
    assert x.grad.unique().tolist() == pytest.approx([0, 4 / 3])
    assert residual.grad.eq(1).all()


def test_masks_follow_the_seed_and_differ_between_calls():
    def two_masks():
        with CPU.seeded(7):
            return torch.stack([dropout(torch.ones(200), 0.5) for _ in range(2)])

    assert torch.equal(two_masks(), two_masks())
    assert not torch.equal(*two_masks())


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_the_hash_drops_at_its_rate_with_no_pattern(rate):
    dropped, other_seed = (HashedDropout(rate, seed).factors(torch.arange(1000), 1024) == 0 for seed in (7, 8))
    assert dropped.double().mean().item() == pytest.approx(rate, abs=0.002)
    for neighbour in (other_seed, dropped.roll(1, 0), dropped.roll(1, 1), dropped.roll(16, 1)):
        assert (dropped & neighbour).double().mean().item() == pytest.approx(rate**2, abs=0.002)
    # Rows and columns vary as much as coin flips do.
    for axis in (0, 1):
        expected = (rate * (1 - rate) / dropped.shape[axis]) ** 0.5
        assert dropped.double().mean(axis).std().item() == pytest.approx(expected, rel=0.08)
