"""The gradient of a step, summed over its micro-batches and over the ranks."""

from collections.abc import Sequence
from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from bertsmith.runtime.hardware import Hardware
from bertsmith.tasks.protocol import Loss


def total_norm(gradients: Sequence[Tensor]) -> Tensor:
    if gradients[0].is_cpu:
        # A dot product is several times quicker on a CPU than PyTorch's norm.
        return torch.stack([gradient.flatten() @ gradient.flatten() for gradient in gradients]).sum().sqrt()
    return nn.utils.get_total_norm(gradients)  # on CUDA, one launch takes many tensors


class _Runner(nn.Module):
    """DDP follows only what happens inside `forward`."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, compute: Loss) -> Tensor:
        loss = compute()
        if loss.requires_grad:
            return loss
        # A rank with no rows joins the exchange too, which takes a gradient to set off.
        return loss + 0 * next(p for p in self.network.parameters() if p.requires_grad).sum()


class Gradients:
    def __init__(self, network: nn.Module, hardware: Hardware, scaler: torch.GradScaler) -> None:
        self._hardware = hardware
        self._ranks = hardware.ranks
        self._scaler = scaler
        self._parallel = None
        if self._ranks.size > 1:
            self._ranks.wait()  # DDP's own wait would run out during another rank's preparation
            self._parallel = DistributedDataParallel(_Runner(network), find_unused_parameters=True)

    def accumulate(self, losses: Sequence[Loss]) -> Tensor:
        """Takes this rank's losses, and returns the sum of every rank's."""
        total = torch.zeros((), device=self._hardware.device)
        parallel = self._parallel
        if parallel and not losses:
            losses = [total.clone]
        for number, compute in enumerate(losses, 1):
            with parallel.no_sync() if parallel and number < len(losses) else nullcontext():
                loss = parallel(compute) if parallel else compute()
                # DDP takes the mean over the ranks.
                self._scaler.scale(loss * self._ranks.size).backward()
            total += loss.detach()
            self._hardware.after_batch()
        return self._ranks.summed(total)
