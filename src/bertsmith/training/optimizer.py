"""From a step's losses to new weights: gradient accumulation, clipping, AdamW and the learning rate schedule."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.adamw import adamw

from bertsmith.errors import InputError
from bertsmith.notes import option
from bertsmith.runtime.hardware import AsyncCopy, Hardware

# Runs the forward pass of one micro-batch.
Loss = Callable[[], Tensor]
_WEIGHT_DECAY = 0.01
_CLIP_NORM = 1.0
ADAM_STATE = ("step", "exp_avg", "exp_avg_sq")
# Where fused AdamW can clip, and skip a step.
_FUSED_DEVICES = ("cpu", "cuda")
# How many steps the host may be ahead of the losses that it has read.
_MAX_STEPS_AHEAD = {"cuda": 1}


@dataclass(frozen=True)
class OptimizerSettings:
    """AdamW's hyperparameters, and the learning rate schedule: a linear warm-up, a constant and a linear decay.

    Runs store these fields by name, so a new field needs a default, which runs from before it resume with.
    """

    lr: float
    warmup_share: float  # the first fraction of the budget
    decay_share: float  # the last fraction of the budget
    beta2: float
    epsilon: float
    fewest_warmup_steps: int = 20  # Adam's estimates are noise for its first steps, however short the run
    # Learning rate multipliers:
    token_share: float = 1.0  # for the rows of the token embeddings that fine-tuning trains
    embedding_share: float = 1.0  # for the whole token, position and segment embeddings
    head_factor: float = 1.0  # for a task's output layer

    def lr_at(self, spent: float, step: int) -> float:
        warmup = min(spent / self.warmup_share, (step + 1) / self.fewest_warmup_steps)
        return self.lr * min(warmup, 1, (1 - spent) / self.decay_share)

    def lr_multiplier(self, parameter: str) -> float:
        if parameter == "seen_tokens":
            return self.token_share
        if parameter.endswith((".tokens", ".positions", ".segments")):
            return self.embedding_share
        return self.head_factor if parameter.startswith("head.") else 1.0


def total_norm(gradients: Sequence[Tensor]) -> Tensor:
    if gradients[0].is_cpu:
        # A dot product is several times quicker on a CPU than PyTorch's norm.
        return torch.stack([flat.dot(flat) for flat in map(Tensor.flatten, gradients)]).sum().sqrt()
    return nn.utils.get_total_norm(gradients)  # on CUDA, one launch takes many tensors


class AdamW:
    """PyTorch's AdamW, by its function. Its class imports the compiler, which adds a second to every run."""

    def __init__(self, parameters: dict[str, nn.Parameter], settings: OptimizerSettings, fused: bool) -> None:
        self._settings = settings
        self._fused = fused
        groups: dict[tuple[float, float], list[nn.Parameter]] = {}
        for name, parameter in parameters.items():
            decay = _WEIGHT_DECAY if parameter.ndim > 1 else 0.0  # biases and norms are not decayed
            groups.setdefault((decay, settings.lr_multiplier(name)), []).append(parameter)
        self.param_groups: list[dict[str, Any]] = [  # `GradScaler` reads them too
            {"params": group, "weight_decay": decay, "scale": scale} for (decay, scale), group in groups.items()
        ]
        self.state: dict[Tensor, dict[str, Tensor]] = {}

    @torch.no_grad()
    def step(self, lr: float, divisor: Tensor, skips: Tensor) -> None:
        """Divides the gradients, takes a step unless it `skips`, and drops the gradients."""
        for group in self.param_groups:
            parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
            if parameters and self._fused:
                # It divides as it reads, so clipping needs no pass of its own, and a GPU need not wait for `skips`.
                self._update(group, parameters, lr, fused=True, grad_scale=divisor, found_inf=skips.float())
            elif parameters and not skips:
                for parameter in parameters:
                    parameter.grad /= divisor
                self._update(group, parameters, lr)
            for parameter in parameters:
                parameter.grad = None

    def _update(self, group: dict[str, Any], parameters: list[Any], lr: float, **options: Any) -> None:
        states = [self.state.get(parameter) or self._start(parameter) for parameter in parameters]
        steps, means, mean_squares = ([state[kind] for state in states] for kind in ADAM_STATE)
        adamw(
            parameters,
            [parameter.grad for parameter in parameters],
            exp_avgs=means,
            exp_avg_sqs=mean_squares,
            max_exp_avg_sqs=[],
            state_steps=steps,
            lr=lr * group["scale"],
            beta1=0.9,
            beta2=self._settings.beta2,
            eps=self._settings.epsilon,
            weight_decay=group["weight_decay"],
            amsgrad=False,
            maximize=False,
            **options,
        )

    def _start(self, parameter: Tensor) -> dict[str, Tensor]:
        step = torch.zeros((), dtype=torch.float32, device=parameter.device if self._fused else "cpu")
        moments = torch.zeros_like(parameter), torch.zeros_like(parameter)
        self.state[parameter] = dict(zip(ADAM_STATE, (step, *moments), strict=True))
        return self.state[parameter]


class _LossModule(nn.Module):
    """DDP tracks only what happens inside `forward`."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, compute: Loss) -> Tensor:
        loss = compute()
        if loss.requires_grad:
            return loss
        # A rank with no rows must join the all-reduce too, and only a gradient starts that.
        return loss + 0 * next(p for p in self.network.parameters() if p.requires_grad).sum()


class Optimizer:
    def __init__(self, network: nn.Module, schedule: OptimizerSettings, hardware: Hardware) -> None:
        self._hardware = hardware
        self._network = network
        self._schedule = schedule
        self.scaler = torch.GradScaler(hardware.device.type, enabled=hardware.precision == "fp16")
        self._unread = deque[AsyncCopy]()
        self.start_again()

    def start_again(self) -> None:
        """Takes the network's parameters as they are now, with no memory of earlier steps."""
        network, hardware = self._network, self._hardware
        self.parameters = {name: p for name, p in network.named_parameters() if p.requires_grad}
        self.adamw = AdamW(self.parameters, self._schedule, fused=hardware.device.type in _FUSED_DEVICES)
        self._ddp = None
        if hardware.ranks.size > 1:
            hardware.ranks.barrier()  # DDP's own wait would time out during another rank's preparation
            self._ddp = DistributedDataParallel(_LossModule(network), find_unused_parameters=True)

    def update(self, losses: Sequence[Loss], lr: float) -> list[float]:
        """Takes one step, and returns the losses that are ready to read. On a GPU they are a step late.

        The weights stay as they were if the loss is not finite.
        """
        loss = self._backward(losses)
        gradients = [p.grad for p in self.parameters.values() if p.grad is not None]
        if not gradients:
            return []
        self.scaler.unscale_(self.adamw)  # type: ignore[arg-type]
        norm = total_norm(gradients)
        self.adamw.step(lr, divisor=(norm / _CLIP_NORM).clamp(min=1), skips=~(loss + norm).isfinite())
        self.scaler.update()
        self._unread.append(AsyncCopy(torch.stack([loss, norm])))
        return self.read_losses(leaving=_MAX_STEPS_AHEAD.get(self._hardware.device.type, 0))

    def _backward(self, losses: Sequence[Loss]) -> Tensor:
        """Accumulates the gradients of this rank's micro-batches, and returns the loss summed over all ranks."""
        hardware, ddp = self._hardware, self._ddp
        total = torch.zeros((), device=hardware.device)
        if ddp and not losses:
            losses = [total.clone]
        for number, compute in enumerate(losses, 1):
            with ddp.no_sync() if ddp and number < len(losses) else nullcontext():
                loss = ddp(compute) if ddp else compute()
                self.scaler.scale(loss * hardware.ranks.size).backward()  # DDP takes the mean over the ranks
            total += loss.detach()
            hardware.after_batch()
        return hardware.ranks.all_sum(total)

    def read_losses(self, leaving: int = 0) -> list[float]:
        """Waits for the losses of all but the last `leaving` steps, and raises if training has diverged."""
        losses = []
        while len(self._unread) > leaving:
            loss, norm = self._unread.popleft().read()
            # In fp16 gradients overflow now and then. The scaler skips that step and lowers its scale.
            if not math.isfinite(loss) or not (math.isfinite(norm) or self.scaler.is_enabled()):
                raise InputError(
                    "Training diverged: the loss is not finite. "
                    f"Try a lower {option('lr')}, or {option('precision', 'fp32')}."
                )
            losses.append(loss)
        return losses
