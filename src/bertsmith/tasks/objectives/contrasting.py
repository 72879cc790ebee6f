"""Fine-tuning a classifier of few rows on pairs of them too, after SetFit (Tunstall et al., 2022).

The cross-entropy of a few rows is soon satisfied, by whatever happens to tell them apart. Asking rows with one
label for the same vector goes on to remove what they do not share. Each step compares all its pairs.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from bertsmith.indexing import Ints
from bertsmith.nn.batch import PackedBatch
from bertsmith.tasks.objectives.finetuning import Finetuning
from bertsmith.tasks.supervised.task import TrainingExample, WholeText, targets

_PAIR_WEIGHT = 4


def pair_loss(vectors: Tensor, labels: Tensor) -> Tensor:
    """The squared error of cosines that should be 1 within a label and 0 across. Both kinds count equally."""
    units = functional.normalize(vectors)
    first, second = torch.triu_indices(len(units), len(units), offset=1, device=units.device)
    cosines = (units @ units.T)[first, second]
    same = labels[first] == labels[second]
    within = ((1 - cosines).square() * same).sum() / same.sum().clamp(min=1)
    across = (cosines.square() * ~same).sum() / (~same).sum().clamp(min=1)
    return (within + across) / 2


@dataclass
class Contrasting(Finetuning):
    """The output layer stays as it started. It is fitted again to the new vectors, once they have been trained."""

    def __post_init__(self) -> None:
        assert self.task.head.network.head is not None
        self.task.head.network.head.requires_grad_(False)

    @property
    def _compares_examples(self) -> bool:
        return True

    def _forward(self, batch: PackedBatch, rows: Ints | None) -> Tensor:
        return self.task.head.network.vectors(batch, rows)

    def _summed_loss(self, vectors: Tensor, examples: list[TrainingExample]) -> Tensor:
        layer = self.task.head.network.head
        assert layer is not None and isinstance(self.task, WholeText)
        pairs = pair_loss(self.task.merged(vectors, examples), targets(examples, vectors))
        return self.task.loss(layer(vectors), examples) + _PAIR_WEIGHT * len(examples) * pairs
