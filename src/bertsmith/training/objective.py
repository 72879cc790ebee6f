"""A task's rows as the training loop takes them: tokenized, drawn into steps, and turned into losses."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count, pairwise
from typing import ClassVar, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from bertsmith.errors import InputError
from bertsmith.indexing import Ints, batch_slices
from bertsmith.labels import Example
from bertsmith.nn.batch import PackedBatch
from bertsmith.notes import Counts, Heartbeat, option, quietly, warn_counts
from bertsmith.results import Evaluation
from bertsmith.runtime.hardware import Hardware
from bertsmith.tasks.predictor import Window, pack_windows
from bertsmith.tasks.task import Task, TrainingExample
from bertsmith.text.tokenizer import CountingTokenizer
from bertsmith.training.budget import Progress
from bertsmith.training.optimizer import Loss
from bertsmith.training.settings import TuningSettings

Item = TypeVar("Item")
RowWeights = Mapping[Example, float]  # in the loss. A row that is absent weighs 1


def all_windows(examples: Iterable[TrainingExample]) -> list[Window]:
    return [window for example in examples for window in example.windows]


def count_tokens(windows: Sequence[Window]) -> int:
    return sum(len(window.ids) for window in windows)


def count_outputs(windows: Sequence[Window]) -> int:
    return sum(len(window.rows) for window in windows)


def evenly_spaced(items: Sequence[Item], limit: int) -> Sequence[Item]:
    return items[:: math.ceil(len(items) / limit)]


@dataclass(frozen=True)
class TokenizedDataset:
    examples: list[TrainingExample]
    sizes: Ints  # of each example, in tokens
    token_ids: Ints  # the distinct ones that occur
    max_length: int  # of the windows that the rows were cut into
    rows: int  # of the user's data. A row may give several examples, or none

    @staticmethod
    def of(task: Task, examples: list[TrainingExample], rows: int) -> "TokenizedDataset":
        if not examples:
            raise InputError(
                f"No row has anything to train on. Check {option('text_column')} and {option('max_length')}."
            )
        occurs = np.zeros(len(task.tokenizer), dtype=bool)
        for window in all_windows(examples):
            occurs[window.ids] = True
        sizes = np.array([count_tokens(example.windows) for example in examples], dtype=np.int64)
        return TokenizedDataset(examples, sizes, np.flatnonzero(occurs), task.settings.length, rows)

    def steps_per_epoch(self, batch_tokens: int) -> int:
        return min(len(self.sizes), math.ceil(self.sizes.sum() / batch_tokens))

    def limit_window(self, task: Task) -> Task:
        """Shortens the task's window to what training reaches, so that validation reads as the saved model will."""
        longest = max(len(window.ids) for window in all_windows(self.examples))
        length = min(task.settings.length, max(task.model.positions, longest))
        task.head.settings = replace(task.settings, length=length)
        return type(task)(task.model, task.head)  # a task reads its window's length when it is made


def tokenize(
    task: Task, rows: Iterable[Example], with_labels: bool = True, row_weights: RowWeights | None = None
) -> TokenizedDataset:
    """Without labels, an example's target is its texts."""
    tokenizer = CountingTokenizer(task.tokenizer)
    counts = Counts()
    heartbeat = Heartbeat("Tokenized", "row")
    examples: list[TrainingExample] = []
    row_count = 0
    for texts, label in tokenizer.read_ahead(rows, lambda row: row.texts if task.reads_ahead else ()):
        windows = task.encode(texts, tokenizer, counts)
        if with_labels:
            examples += map(
                _compact, weighted(task.encode_label(windows, label, counts), Example(texts, label), row_weights)
            )
        elif windows:
            examples.append(_compact(TrainingExample(windows, texts)))
        row_count += 1
        heartbeat.add()
    tokenizer.warn()
    warn_counts(counts, "training row")
    return TokenizedDataset.of(task, examples, row_count)


def _compact(example: TrainingExample) -> TrainingExample:
    return example._replace(windows=[window.compact() for window in example.windows])


def weighted(examples: list[TrainingExample], row: Example, weights: RowWeights | None) -> list[TrainingExample]:
    return [example._replace(row_weight=weights.get(row, 1)) for example in examples] if weights else examples


@dataclass(frozen=True)
class TrainingStep:
    examples: list[TrainingExample]
    tokens: int
    longest: int
    cursor: Sequence[int]
    epochs: float
    tallies: dict[str, int] = field(default_factory=dict)


@dataclass
class TaskObjective:
    """The task's own loss. A subclass may change `forward`, `summed_loss` or all of `losses`."""

    task: Task
    dataset: TokenizedDataset
    settings: TuningSettings
    hardware: Hardware
    score: Callable[[Task], Evaluation] | None = None  # on the validation rows, if there are any
    scores: Evaluation = field(default_factory=lambda: Evaluation(metrics={}))  # the latest

    dropout: ClassVar[bool] = True

    def steps(self, cursor: Sequence[int]) -> Iterator[TrainingStep]:
        first_epoch, first_step = cursor or (0, 0)
        sizes = self.dataset.sizes
        # Steps of even size, so that an epoch does not end on a small and noisy one.
        marks = np.linspace(0, sizes.sum(), self.dataset.steps_per_epoch(self.settings.batch_tokens) + 1)
        for epoch in count(first_epoch):
            order = np.random.default_rng([self.settings.seed, epoch]).permutation(len(sizes))
            middles = np.cumsum(sizes[order]) - sizes[order] / 2
            edges = np.unique(np.searchsorted(middles, marks)).tolist()
            steps = len(edges) - 1
            for step, (start, end) in enumerate(pairwise(edges), 1):
                if epoch > first_epoch or step > first_step:
                    examples = self.task.collate([self.dataset.examples[index] for index in order[start:end]])
                    lengths = [len(window.ids) for window in all_windows(examples)]
                    yield TrainingStep(examples, sum(lengths), max(lengths), (epoch, step), epoch + step / steps)

    @property
    def has_in_batch_loss(self) -> bool:
        """Whether a step's examples are compared with each other, so that its loss cannot be divided."""
        return self.task.defaults.in_batch_loss

    def forward(self, batch: PackedBatch, rows: Ints | None) -> Tensor:
        return self.task.head.network(batch, rows)

    def summed_loss(self, outputs: Tensor, examples: list[TrainingExample]) -> Tensor:
        return self.task.loss(outputs, examples)

    def losses(self, step: TrainingStep) -> list[Loss]:
        weight = sum(example.weight for example in step.examples)
        if self.has_in_batch_loss:
            return [lambda: self._in_batch_loss(step.examples) / weight]

        def loss_of(examples: list[TrainingExample]) -> Tensor:
            return self.summed_loss(self._outputs(all_windows(examples)), examples) / weight

        sizes = [count_tokens(example.windows) for example in step.examples]
        own = self.hardware.ranks.shard(sizes)
        micro_batches = batch_slices(sizes[own], self.settings.micro_batch_tokens)
        return [partial(loss_of, step.examples[own][micro_batch]) for micro_batch in micro_batches]

    def _in_batch_loss(self, examples: list[TrainingExample]) -> Tensor:
        """Every rank computes the loss on all the vectors, and takes the gradient through its own."""
        ranks = self.hardware.ranks
        windows = all_windows(examples)
        own = ranks.shard([len(window.ids) for window in windows])
        own_start = count_outputs(windows[: own.start])
        own_end = count_outputs(windows[: own.stop])
        width = self.task.head.network.config.hidden_size
        vectors = torch.zeros(count_outputs(windows), width, device=self.hardware.device)
        if own_end > own_start:
            vectors[own_start:own_end] = self._outputs(windows[own])
        others = ranks.all_sum(vectors.detach().clone()) - vectors.detach()
        loss = self.summed_loss(vectors + others, examples)
        return loss if ranks.is_main else loss - loss.detach()  # so that its value counts once

    def _outputs(self, windows: list[Window]) -> Tensor:
        """Windows that must meet in one loss and exceed a micro-batch use gradient checkpointing."""
        forward = self.forward
        runs = batch_slices((len(window.ids) for window in windows), self.settings.micro_batch_tokens)
        *earlier, last = (pack_windows(windows[run]) for run in runs)
        with self.hardware.autocast():
            anchor = torch.empty(0, device=self.hardware.device)  # tells `checkpoint` whose random state to replay
            parts = [checkpoint(lambda _, b: forward(*b), anchor, batch, use_reentrant=False) for batch in earlier]
            return torch.cat([*parts, forward(*last)]) if parts else forward(*last)

    def validate(self, progress: Progress, quick: bool) -> dict[str, float]:
        # The metrics of a sample would be too noisy to compare with those at the end of an epoch.
        return {} if quick else self.evaluate()["metrics"]

    def evaluate(self) -> Evaluation:
        """Scores the weights as they are now. Only the first time does it warn about the rows."""
        self.task.head.network.eval().write_back_embeddings()
        if self.score:
            with quietly() if self.scores["metrics"] else nullcontext():
                self.scores = self.score(self.task)
        return self.scores
