"""The best weights that a run has had at the end of an epoch."""

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from bertsmith.tasks.protocol import Progress


@dataclass
class Best:
    headline: tuple[str, ...]  # the first of these metrics that a validation has decides. `-rmse` prefers less
    score: float | None = None
    step: int = 0
    epoch: float = 0
    judged: int = 0  # the last step that was considered
    weights: dict[str, Tensor] = field(default_factory=dict)
    start: dict[str, float] | None = None  # the starting model's metrics, if it is worth staying near
    keeps_last: bool = False  # where the best of many scores would be luck

    def is_due(self, progress: Progress) -> bool:
        return progress.epochs % 1 == 0 and progress.steps > self.judged

    def consider(self, metrics: dict[str, float], progress: Progress, parameters: dict[str, nn.Parameter]) -> None:
        """Of two equal scores the later wins: on a few validation rows, an early perfect score is luck.

        If they are no better than `start`, the earlier wins, because it has forgotten less.
        """
        score = self._score_of(metrics)
        has_gained = self.start is None or score > self._score_of(self.start)
        self.judged = progress.steps
        is_better = self.score is None or score > self.score or (score == self.score and has_gained)
        if is_better or (self.keeps_last and has_gained):
            self.score = score
            self.step = progress.steps
            self.epoch = progress.epochs
            self.weights.clear()  # so that two copies are never held at once
            self.weights = {name: parameter.detach().to("cpu", copy=True) for name, parameter in parameters.items()}

    def _score_of(self, metrics: dict[str, float]) -> float:
        name = next(name for name in self.headline if name.lstrip("-") in metrics)
        return -metrics[name[1:]] if name[0] == "-" else metrics[name]

    @torch.no_grad()
    def give_to(self, parameters: dict[str, nn.Parameter]) -> None:
        for name, parameter in parameters.items():
            parameter.copy_(self.weights[name])
