"""How much each head and feed-forward unit matters, and how the others make up for one that goes.

This is Optimal Brain Surgeon (Hassibi and Stork, 1993) on whole units, as in ZipLM (Kurtic et al., 2023). The
curvature of the loss is taken as a product of two factors (Martens and Grosse, 2015), so layers can be compared.
"""

from collections.abc import Iterable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from bertsmith.kernels.fused_ops import matmul
from bertsmith.nn.pruned import Sublayer
from bertsmith.runtime.ranks import Ranks
from bertsmith.training.optimizer import Loss

_RIDGE = 0.02  # relative to the mean square of a unit. It keeps the units that the measured texts happen to lack


class Statistics:
    """Sums over tokens, of what a sublayer's output layer reads and of the gradient at its output.

    A token counts by the size of its gradient, so a classifier keeps the units that serve its few telling words.
    """

    def __init__(self, layer: nn.Linear) -> None:
        outputs, inputs = layer.weight.shape
        self.moments = layer.weight.new_zeros(inputs + 1, inputs + 1)  # of the inputs, with a 1 after them
        self.fisher = layer.weight.new_zeros(outputs, outputs)

    def add(self, inputs: Tensor, gradient: Tensor) -> None:
        gradient = gradient.float()
        weights = gradient.norm(dim=1, keepdim=True)
        weighted = nn.functional.pad(inputs.float(), (0, 1), value=1) * weights.sqrt()
        self.moments += _gram(weighted)
        self.fisher += _gram(gradient)


def _gram(x: Tensor) -> Tensor:
    columns = x.T.contiguous()
    return matmul(columns, columns)


def measure(sublayers: Sequence[Sublayer], losses: Iterable[Loss], ranks: Ranks) -> list[Statistics]:
    """Runs each loss forward and backward. Every rank gets the sums over all ranks."""
    statistics = [Statistics(sublayer.output_layer) for sublayer in sublayers]
    recorded: list[tuple[Statistics, Tensor, Tensor]] = []

    def record(sums: Statistics, layer: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> None:
        recorded.append((sums, arguments[0].detach(), output))

    hooks = [
        sublayer.output_layer.register_forward_hook(partial(record, sums))
        for sublayer, sums in zip(sublayers, statistics, strict=True)
    ]
    try:
        for loss in losses:
            with torch.enable_grad():
                gradients = torch.autograd.grad(loss(), [output for _, _, output in recorded])
            for (sums, inputs, _), gradient in zip(recorded, gradients, strict=True):
                sums.add(inputs, gradient)
            recorded.clear()
    finally:
        for hook in hooks:
            hook.remove()
    for sums in statistics:
        ranks.all_sum(sums.moments)
        ranks.all_sum(sums.fisher)
    return statistics


class Ranking:
    """A sublayer's units from the most needed to the least, and the loss from keeping only the first of them."""

    @torch.no_grad()
    def __init__(self, sublayer: Sublayer, statistics: Statistics) -> None:
        self.sublayer = sublayer
        layer, width = sublayer.output_layer, sublayer.unit_width
        moments = statistics.moments / statistics.moments[-1, -1].clamp(min=1e-30)
        # A bias can take over the mean of a unit that goes.
        self._mean = moments[-1, :-1] * (layer.bias is not None)
        covariance = moments[:-1, :-1] - self._mean[:, None] * self._mean
        covariance.diagonal().add_(_RIDGE * moments.diagonal()[:-1].mean() + 1e-12)

        # A unit's saliency is the loss from the part of it that the other units cannot predict.
        precision = torch.cholesky_inverse(torch.linalg.cholesky(covariance))
        units = sublayer.units
        own_precision = precision.view(units, width, units, width).diagonal(dim1=0, dim2=2).permute(2, 0, 1)
        weight = layer.weight.T.reshape(units, width, -1)
        unexplained = torch.linalg.inv(own_precision) @ weight
        saliency = (unexplained * (weight @ statistics.fisher)).sum((1, 2))
        self.order = saliency.argsort(descending=True, stable=True)

        # In that order, the Cholesky factor gives what each unit adds to those before it.
        columns = sublayer.columns(self.order)
        self._factor = torch.linalg.cholesky(covariance[columns][:, columns])
        self._additions = layer.weight[:, columns] @ self._factor
        gains = (self._additions * (statistics.fisher @ self._additions)).sum(0).view(units, width).sum(1)
        self.losses = nn.functional.pad(gains.flip(0).cumsum(0).flip(0), (0, 1)).cpu().numpy()  # by units kept

    @torch.no_grad()
    def keep(self, count: int) -> None:
        """Prunes the sublayer to its first units, and refits its output layer by least squares."""
        sublayer, layer = self.sublayer, self.sublayer.output_layer
        kept = self.order[:count]
        columns = sublayer.columns(kept)
        size = len(columns)
        factor, additions = self._factor[:size, :size], self._additions[:, :size]
        weight = torch.linalg.solve_triangular(factor, additions, upper=False, left=False)
        if layer.bias is not None:
            layer.bias.add_(layer.weight @ self._mean - weight @ self._mean[columns])
        layer.weight[:, columns] = weight
        sublayer.keep(kept.sort().values)
