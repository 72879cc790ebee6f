"""`--student`: a small pre-trained model learns the teacher's outputs, whatever the two tokenizers."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from bertsmith.checkpoint.folder import TrainedBert
from bertsmith.distillation.student import MEASURED_EXAMPLES, variance
from bertsmith.inference.engine import Engine
from bertsmith.nn.task_bert import reduce_groups
from bertsmith.notes import Counts
from bertsmith.task_table import HeadKind
from bertsmith.tasks.predictor import Window
from bertsmith.tasks.similarity import Similarity
from bertsmith.tasks.task import SequenceTask, Task, TrainingExample
from bertsmith.text.tokenizer import CountingTokenizer
from bertsmith.training.objective import TaskObjective, count_outputs, evenly_spaced
from bertsmith.training.start import inherit_sbert_settings, new_task, window_length


def with_teachers_task(model: TrainedBert, teacher: Task, length: int | None, seed: int) -> Task:
    """The model with a new head for the teacher's labels."""
    length = window_length(model, teacher.settings.task, length)
    head = replace(teacher.settings, length=length, frozen=False, pooling="")
    model = replace(inherit_sbert_settings(model, head, ()), cross_encoder=teacher.model.cross_encoder)
    return new_task(type(teacher), model, head, seed)


@dataclass(kw_only=True)
class OutputDistillation(TaskObjective):
    """The squared error of the logits. A sentence encoder, of its own width, learns the cosines in a batch."""

    teacher: Task
    _targets_by_texts: dict[Sequence[str], Tensor] = field(default_factory=dict)

    @torch.no_grad()
    def __post_init__(self) -> None:
        """The head starts at the teacher's mean outputs, and learns in units of their spread."""
        network = self.task.head.network
        network.select_trainable_weights(self.dataset.token_ids)
        if network.head is not None:
            network.head.bias.copy_(self._sample.mean(0))
            network.standardize_targets(float(self._sample.mean()), self._variance**0.5)

    @cached_property
    def _sample(self) -> Tensor:
        return self._targets(evenly_spaced(self.dataset.examples, MEASURED_EXAMPLES))

    @cached_property
    def _variance(self) -> float:
        sample = self._sample
        return float(variance((sample @ sample.T).view(-1, 1) if isinstance(self.task, Similarity) else sample))

    def summed_loss(self, outputs: Tensor, examples: list[TrainingExample]) -> Tensor:
        ours = _merged(self.task, outputs, [example.windows for example in examples])
        targets = self._targets(examples).to(ours.device)
        if isinstance(self.task, Similarity):
            ours, targets = ours @ ours.T, targets @ targets.T
        return functional.mse_loss(ours, targets) / self._variance * len(examples)

    @torch.no_grad()
    def _targets(self, examples: Sequence[TrainingExample]) -> Tensor:
        """The teacher runs on a row when it is first drawn."""
        known = self._targets_by_texts
        new = {
            example.target: _encode(self.teacher, example.target)
            for example in examples
            if example.target not in known
        }
        all_windows = [window for windows in new.values() for window in windows]
        all_outputs = iter(
            Engine(self.teacher.model, self.hardware.for_teaching()).run(all_windows, self.teacher.forward)
        )
        for texts, windows in new.items():
            outputs = [next(all_outputs) for _ in windows]
            if self.task.settings.spec.head is HeadKind.PER_TOKEN:
                known[texts] = _aligned(_encode(self.task, texts), windows, outputs, self.task)
            else:
                known[texts] = _merged(self.teacher, torch.cat(outputs), [windows])
        return torch.cat([known[example.target] for example in examples])


def _encode(task: Task, texts: Sequence[str]) -> list[Window]:
    return task.encode(texts, CountingTokenizer(task.tokenizer, find_characters=False), Counts())


def _merged(task: Task, outputs: Tensor, windows_by_row: Sequence[Sequence[Window]]) -> Tensor:
    """One output for each text, pair or choice, however many windows it took. Tokens keep their own."""
    row_counts = [
        int(count)
        for windows in windows_by_row
        for count in np.bincount([window.part for window in windows], [len(window.rows) for window in windows])
    ]
    if isinstance(task, Similarity):
        return task.unit_vectors(outputs, row_counts)
    return reduce_groups(outputs, row_counts, task.merge) if isinstance(task, SequenceTask) else outputs


def _aligned(ours: list[Window], theirs: list[Window], outputs: list[Tensor], task: Task) -> Tensor:
    """For each of the student's rows, the teacher's outputs at the same place in the text."""
    if not any(window.offsets for window in theirs):  # only the student sees a token there
        return torch.zeros(count_outputs(ours), task.settings.spec.outputs or len(task.settings.labels))
    # Rows without offsets come first. In `qa` that is [CLS], which stands for "no answer in this window".
    extra = len(theirs[0].rows) - len(theirs[0].offsets)
    starts, firsts = np.unique([start for window in theirs for start, _ in window.offsets], return_index=True)
    logits = torch.cat([own[extra:] for own in outputs])[firsts]

    def at(characters: list[int]) -> Tensor:
        return logits[(np.searchsorted(starts, characters, side="right") - 1).clip(min=0)]

    parts = []
    for window in ours:
        targets = at([start for start, _ in window.offsets])
        if extra:  # an answer's end is scored at a token's last character
            targets[:, 1] = at([end - 1 for _, end in window.offsets])[:, 1]
            nearest = np.argmin([abs(_middle(other) - _middle(window)) for other in theirs])
            parts.append(outputs[nearest][:extra])
        parts.append(targets)
    return torch.cat(parts)


def _middle(window: Window) -> float:
    return (window.offsets[0][0] + window.offsets[-1][1]) / 2 if window.offsets else 0
