"""Fine-tuning a classifier of few rows on pairs of them too, after SetFit (Tunstall et al., 2022).

The cross-entropy of a few rows is soon satisfied, by whatever happens to tell them apart. Asking rows with one
label for the same vector goes on to remove what they do not share. Each step compares all its pairs.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, count, pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from bertsmith.indexing import Ints, batch_slices
from bertsmith.labels import Example
from bertsmith.nn.batch import PackedBatch
from bertsmith.notes import Heartbeat
from bertsmith.runtime.hardware import Hardware, to_device
from bertsmith.task_table import LabelKind
from bertsmith.tasks.protocol import Window, pack_windows, say_remarks
from bertsmith.tasks.task import Report, Task, TrainingExample, WholeText, targets
from bertsmith.text.readability import CountingTokenizer
from bertsmith.training.budget import Progress
from bertsmith.training.optimizer import Loss

# A task's training examples as the steps of a run.
_NEVER = -1e4  # a logit that counts for nothing


@dataclass(frozen=True)
class TokenizedDataset:
    examples: list[TrainingExample]
    sizes: Ints  # of each example, in tokens
    token_ids: Ints  # those that the examples have
    window: int  # the length that the rows were cut to
    rows: int = 0

    @staticmethod
    def of(
        task: Task, rows: Iterable[Example], examples_of: Callable[..., list[TrainingExample]]
    ) -> "TokenizedDataset":
        tokenizer = CountingTokenizer(task.tokenizer)
        remarks = Counter[str]()
        heartbeat = Heartbeat("Tokenized", "row")
        examples = []
        row_count = 0
        for row in tokenizer.read_ahead(rows, lambda row: row.texts if task.takes_pieces else ()):
            row_count += 1
            for windows, target, weight in examples_of(row, tokenizer, remarks):
                # A list of ids takes nine times the memory.
                compact = [w._replace(ids=np.array(w.ids, dtype=np.int32), places=()) for w in windows]
                examples.append(TrainingExample(compact, target, weight))
            heartbeat.add()
        tokenizer.say()
        say_remarks(remarks, "training row")
        return TokenizedDataset.of_examples(task, examples, row_count)

    @staticmethod
    def of_examples(task: Task, examples: list[TrainingExample], row_count: int) -> "TokenizedDataset":
        seen = np.zeros(len(task.tokenizer), dtype=bool)
        for window in all_windows(examples):
            seen[window.ids] = True
        sizes = np.array([_size(example.windows) for example in examples], dtype=np.int64)
        return TokenizedDataset(examples, sizes, np.flatnonzero(seen), task.settings.length, row_count)

    def longest(self) -> int:
        return max((len(window.ids) for window in all_windows(self.examples)), default=0)

    def steps_an_epoch(self, batch_tokens: int) -> int:
        return min(len(self.sizes), math.ceil(self.sizes.sum() / batch_tokens))


def _size(windows: Sequence[Window]) -> int:
    return sum(len(window.ids) for window in windows)


def _output_rows(windows: Sequence[Window]) -> int:
    return sum(len(window.rows) for window in windows)


def all_windows(examples: list[TrainingExample]) -> list[Window]:
    return list(chain.from_iterable(example.windows for example in examples))


@dataclass(frozen=True)
class TrainingStep:
    examples: list[TrainingExample]
    tokens: int
    longest: int
    cursor: Sequence[int]
    epochs: float
    tallies: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Batching:
    batch_tokens: int
    micro_batch_tokens: int
    seed: int  # of the order of the examples


@dataclass
class Finetuning:
    task: Task
    hardware: Hardware
    dataset: TokenizedDataset
    score: Callable[[], Report]  # on the validation rows
    batching: Batching
    report: Report = field(default_factory=dict)  # the latest
    kept_outputs: Sequence[int] = ()  # of labels that the model knows and the data lacks

    def steps(self, cursor: Sequence[int]) -> Iterator[TrainingStep]:
        first_epoch, first_step = cursor or (0, 0)
        sizes = self.dataset.sizes
        for epoch in count(first_epoch):
            order = np.random.default_rng([self.batching.seed, epoch]).permutation(len(sizes))
            # Steps of even size, so that an epoch does not end on a noisy scrap.
            marks = np.linspace(0, sizes.sum(), self.dataset.steps_an_epoch(self.batching.batch_tokens) + 1)
            middles = np.cumsum(sizes[order]) - sizes[order] / 2
            edges = np.unique(np.searchsorted(middles, marks)).tolist()
            steps = len(edges) - 1
            for step, (start, end) in enumerate(pairwise(edges), 1):
                if epoch > first_epoch or step > first_step:
                    examples = self.task.as_step([self.dataset.examples[index] for index in order[start:end]])
                    longest = max(len(window.ids) for window in all_windows(examples))
                    tokens = _size(all_windows(examples))
                    yield TrainingStep(examples, tokens, longest, (epoch, step), epoch + step / steps)

    def losses(self, step: TrainingStep) -> list[Loss]:
        weight = sum(example.weight for example in step.examples)
        if self._compares_examples:
            return [lambda: self._compared(step.examples) / weight]

        def loss_of(examples: list[TrainingExample]) -> Tensor:
            return self._summed_loss(self._outputs(all_windows(examples)), examples) / weight

        sizes = [_size(example.windows) for example in step.examples]
        own = self.hardware.ranks.shard(sizes)
        return [
            partial(loss_of, step.examples[own][run])
            for run in batch_slices(sizes[own], self.batching.micro_batch_tokens)
        ]

    @property
    def _compares_examples(self) -> bool:
        return self.task.compares_examples

    def _forward(self, batch: PackedBatch, rows: Ints | None) -> Tensor:
        return self.task.head.network(batch, rows)

    def _summed_loss(self, outputs: Tensor, examples: list[TrainingExample]) -> Tensor:
        return self.task.loss(
            self._sparing_kept_outputs(outputs, examples) if self.kept_outputs else outputs, examples
        )

    def _sparing_kept_outputs(self, logits: Tensor, examples: list[TrainingExample]) -> Tensor:
        """A label with no row would be pushed down at every step, and forgotten. It counts only where it wins."""
        is_kept = torch.zeros(logits.shape[1], dtype=torch.bool, device=logits.device)
        is_kept[list(self.kept_outputs)] = True
        if self.task.settings.spec.label is LabelKind.LABEL_SET:
            wins = logits > 0
        else:
            wins = logits > logits.masked_fill(is_kept, -torch.inf).amax(1, keepdim=True)
        is_rehearsed = [np.isin(example.target, self.kept_outputs).any() for example in examples]
        in_full = np.repeat(is_rehearsed, [_output_rows(example.windows) for example in examples])
        return logits.masked_fill(is_kept & ~wins & ~to_device(in_full, logits.device)[:, None], _NEVER)

    def _compared(self, examples: list[TrainingExample]) -> Tensor:
        """Every rank works out the loss on all the vectors, and takes the gradient through its own."""
        ranks = self.hardware.ranks
        windows = all_windows(examples)
        own = ranks.shard([len(window.ids) for window in windows])
        own_start = _output_rows(windows[: own.start])
        own_end = _output_rows(windows[: own.stop])
        width = self.task.head.network.config.hidden_size
        vectors = torch.zeros(_output_rows(windows), width, device=self.hardware.device)
        if own_end > own_start:
            vectors[own_start:own_end] = self._outputs(windows[own])
        others = ranks.all_sum(vectors.detach().clone()) - vectors.detach()
        loss = self._summed_loss(vectors + others, examples)
        return loss if ranks.is_main else loss - loss.detach()  # so that its value counts once

    def _outputs(self, windows: list[Window]) -> Tensor:
        forward = self._forward
        runs = batch_slices((len(window.ids) for window in windows), self.batching.micro_batch_tokens)
        *earlier, last = (pack_windows(windows[run]) for run in runs)
        with self.hardware.autocast():
            # What must meet in one loss and does not fit is computed twice, so that memory has a bound. The tensor
            # tells `checkpoint` whose random numbers to replay.
            anchor = torch.empty(0, device=self.hardware.device)
            parts = [checkpoint(lambda _, b: forward(*b), anchor, batch, use_reentrant=False) for batch in earlier]
            return torch.cat([*parts, forward(*last)]) if parts else forward(*last)

    def validate(self, progress: Progress, quick: bool) -> dict[str, float]:
        if quick:
            return {}  # the metrics of a sample would be too noisy to compare with those of an epoch's end
        self.task.head.network.eval().write_back_embeddings()
        self.report = self.score()
        return self.report["metrics"]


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
