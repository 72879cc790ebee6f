"""The student and its loss: it learns the teacher's hidden states and outputs, so it needs no labels."""

from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor, nn

from bertsmith.checkpoint.folder import TrainedBert
from bertsmith.indexing import Ints, batch_slices
from bertsmith.nn.batch import PackedBatch
from bertsmith.nn.config import Architecture
from bertsmith.nn.task_bert import TaskBert
from bertsmith.tasks.predictor import Window, pack_windows
from bertsmith.training.objective import TaskObjective, TrainingStep, all_windows, evenly_spaced
from bertsmith.training.optimizer import Loss

# This fraction of the tokens is swapped for random ones, so the student also learns words that its text lacks.
_SWAPPED_FRACTION = 0.1
_MEASURED_EXAMPLES = 32


def new_student(teacher: TrainedBert, layers: int, length: int | None) -> TrainedBert:
    """The student starts as a copy, with evenly spaced blocks from the first to the last."""
    network, head = deepcopy((teacher.network, teacher.head))
    assert head is not None
    bert = network.bert
    bert.blocks = nn.ModuleList(bert.blocks[index] for index in _spread_blocks(network.config, layers))
    config = replace(network.config, num_hidden_layers=layers, block_kinds=network.config.block_kinds[:layers])
    network.config = bert.config = bert.embeddings.config = head.network.config = config
    head.settings = replace(head.settings, length=length or head.settings.length)
    # With the teacher's own embeddings, the two models' hidden states are comparable.
    network.bert.embeddings.requires_grad_(False)
    head.network.train_pooler_if_used()
    return replace(teacher, network=network, head=head, heads=frozenset())


def _spread_blocks(teacher: Architecture, layers: int) -> list[int]:
    """The student keeps the teacher's pattern of local and global blocks, which a config gives by its period."""
    chosen: list[int] = []
    for index, ideal in enumerate(np.linspace(0, teacher.num_hidden_layers - 1, layers).round().tolist()):
        candidates = [
            other
            for other in range(teacher.num_hidden_layers)
            if other not in chosen and teacher.kind_of_block(other) == teacher.kind_of_block(index)
        ]
        chosen.append(candidates[np.abs(np.array(candidates) - ideal).argmin()])
    return chosen


@dataclass(kw_only=True)
class Distillation(TaskObjective):
    teacher: TaskBert

    dropout = False

    def losses(self, step: TrainingStep) -> list[Loss]:
        windows = all_windows(step.examples)
        sizes = [len(window.ids) for window in windows]
        rows = sum(len(window.rows) for window in windows)
        own = self.hardware.ranks.shard(sizes)
        runs = batch_slices(sizes[own], self.settings.micro_batch_tokens)
        return [partial(self._loss, windows[own][run], step.tokens, rows) for run in runs]

    def _loss(self, windows: list[Window], step_tokens: int, step_rows: int) -> Tensor:
        batch, rows = pack_windows(windows)
        batch = self._with_swapped_tokens(batch)
        outputs = self._run(self.task.head.network, batch, rows)
        targets = self._targets(batch, rows)
        # The squared gap between logits teaches as well as a softened softmax (Kim et al., 2021), for any task.
        errors = []
        for output, target, variance in zip(outputs, targets, self._variances, strict=True):
            errors.append((output - target).square().mean(1).sum() / variance)
        *in_layers, at_head = errors
        return torch.stack(in_layers).mean() / step_tokens + at_head / step_rows

    def _run(self, network: TaskBert, batch: PackedBatch, rows: Ints | None) -> list[Tensor]:
        """Returns each layer's hidden states, and then the head's outputs."""
        with self.hardware.autocast():
            _, *layers = (x.float() for x in network.bert.hidden_states(batch))
        return [*layers, network.read(network.gather(layers[-1], batch, rows))]

    @torch.no_grad()
    def _targets(self, batch: PackedBatch, rows: Ints | None) -> list[Tensor]:
        *layers, outputs = self._run(self.teacher, batch, rows)
        depth = self.task.head.network.config.num_hidden_layers
        matched = [layers[(n + 1) * len(layers) // depth - 1] for n in range(depth)]
        return [*matched, outputs]

    @cached_property
    def _variances(self) -> list[Tensor]:
        """The variance of each target over some of the text, so that a price, a logit and a layer count alike."""
        windows = [example.windows[0] for example in evenly_spaced(self.dataset.examples, _MEASURED_EXAMPLES)]
        runs = batch_slices((len(window.ids) for window in windows), self.settings.micro_batch_tokens)
        by_batch = [self._targets(*pack_windows(windows[run])) for run in runs]
        targets = [torch.cat(parts) for parts in zip(*by_batch, strict=True)]
        return [x.var(0, correction=0).mean() + 1e-4 * x.square().mean() + 1e-12 for x in targets]

    def _with_swapped_tokens(self, batch: PackedBatch) -> PackedBatch:
        swapped = (torch.rand(len(batch.ids)).numpy() < _SWAPPED_FRACTION) & np.isin(batch.ids, self._words)
        others = self._words[torch.randint(len(self._words), (len(batch.ids),)).numpy()]
        return replace(batch, ids=np.where(swapped, others, batch.ids))

    @cached_property
    def _words(self) -> Ints:
        return np.array(self.task.tokenizer.vocabulary.ordinary_ids, dtype=np.int64)
