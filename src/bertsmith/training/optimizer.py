"""From a step's losses to new weights: AdamW, clipping and the schedule of the learning rate."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from bertsmith.errors import InputError
from bertsmith.runtime.gpu import Download
from bertsmith.runtime.hardware import Hardware
from bertsmith.tasks.protocol import Loss


# The gradient of a step, summed over its micro-batches and over the ranks.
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


# Adam's estimates are noise for its first steps, however short the run.
FEWEST_WARMUP_STEPS = 20
_WEIGHT_DECAY = 0.01
_CLIP_NORM = 1.0
# Where fused AdamW can clip, and skip a step.
_FUSED_DEVICES = ("cpu", "cuda")
# How many steps the host may be ahead of the losses that it has read.
_LEAD = {"cuda": 1}


@dataclass(frozen=True)
class Schedule:
    lr: float
    warmup_share: float
    decay_share: float  # the last part of the budget, over which the learning rate falls to zero
    beta2: float
    epsilon: float
    # A default budget of a few dozen steps warms up for just its share of them.
    fewest_warmup_steps: int = field(default=FEWEST_WARMUP_STEPS, kw_only=True)

    def lr_at(self, spent: float, step: int) -> float:
        rising = min(spent / self.warmup_share, (step + 1) / self.fewest_warmup_steps)
        return self.lr * min(rising, 1, (1 - spent) / self.decay_share)


def full_lr(parameter: str) -> float:
    return 1.0


class Optimizer:
    def __init__(
        self,
        network: nn.Module,
        schedule: Schedule,
        hardware: Hardware,
        on_loss: Callable[[float], None] | None = None,
        lr_scale: Callable[[str], float] = full_lr,
    ) -> None:
        """`lr_scale` gives a parameter's share of the learning rate, by its name."""
        self._on_loss = on_loss
        self.parameters = {name: p for name, p in network.named_parameters() if p.requires_grad}
        groups: dict[tuple[float, float], list[nn.Parameter]] = {}
        for name, parameter in self.parameters.items():
            # Biases and norms are not decayed.
            decay = _WEIGHT_DECAY if parameter.ndim > 1 else 0.0
            groups.setdefault((decay, lr_scale(name)), []).append(parameter)
        self.adamw = torch.optim.AdamW(
            [{"params": group, "weight_decay": decay, "share": share} for (decay, share), group in groups.items()],
            betas=(0.9, schedule.beta2),
            eps=schedule.epsilon,
            fused=hardware.device.type in _FUSED_DEVICES,
        )
        self.scaler = torch.GradScaler(hardware.device.type, enabled=hardware.precision == "fp16")
        self._gradients = Gradients(network, hardware, self.scaler)
        self._lead = _LEAD.get(hardware.device.type, 0)
        self._unread = deque[Download]()
        self.losses: list[float] = []  # of the steps that have been read

    def update(self, losses: Sequence[Loss], lr: float) -> None:
        """The weights stay as they were if the loss is not finite. On a GPU, that is raised a step later."""
        loss = self._gradients.accumulate(losses)
        gradients = [p.grad for p in self.parameters.values() if p.grad is not None]
        if not gradients:
            return
        self.scaler.unscale_(self.adamw)
        norm = total_norm(gradients)
        excess = (norm / _CLIP_NORM).clamp(min=1)
        finite = (loss + norm).isfinite()
        for group in self.adamw.param_groups:
            group["lr"] = lr * group["share"]
        if fused := self.adamw.defaults["fused"]:
            # It divides the gradients as it reads them, so clipping needs no pass of its own.
            self.adamw.grad_scale = excess  # type: ignore[attr-defined]
            self.adamw.found_inf = (~finite).float()  # type: ignore[attr-defined]
        else:
            for gradient in gradients:
                gradient /= excess
        if fused or finite:
            self.scaler.step(self.adamw)
        self.scaler.update()
        self.adamw.zero_grad()
        self._unread.append(Download(torch.stack([loss, norm])))
        self.read_losses(leaving=self._lead)

    def read_losses(self, leaving: int = 0) -> None:
        while len(self._unread) > leaving:
            loss, norm = self._unread.popleft().read()
            # In fp16 gradients overflow now and then. The scaler skips that step and lowers its scale.
            if not math.isfinite(loss) or not (math.isfinite(norm) or self.scaler.is_enabled()):
                raise InputError(
                    "Training diverged: the loss is not finite. Try a lower --lr, or --precision fp32."
                )
            self.losses.append(loss)
            if self._on_loss:
                self._on_loss(loss)
