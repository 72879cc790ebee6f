"""A task's lessons as the steps of a run."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count, pairwise

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from bertsmith.data.labels.examples import Example
from bertsmith.indexing import Ints, runs_within
from bertsmith.notes import Heartbeat
from bertsmith.runtime.hardware import Hardware
from bertsmith.tasks.protocol import Loss, Progress, Window, pack_windows, say_remarks
from bertsmith.tasks.supervised.task import Report, Task, TrainingExample
from bertsmith.text.counting import CountingTokenizer


@dataclass(frozen=True)
class TokenizedDataset:
    lessons: list[TrainingExample]
    sizes: Ints  # of each lesson, in tokens
    token_ids: Ints  # those that the lessons have
    rows: int = 0

    @staticmethod
    def of(
        task: Task, examples: Iterable[Example], lessons_of: Callable[..., list[TrainingExample]]
    ) -> "TokenizedDataset":
        encoder, remarks, heartbeat = (
            CountingTokenizer(task.tokenizer),
            Counter[str](),
            Heartbeat("Tokenized", "row"),
        )
        lessons, seen = [], np.zeros(len(task.tokenizer), dtype=bool)
        rows = 0
        for example in encoder.read_ahead(examples, lambda example: example.texts * task.takes_pieces):
            rows += 1
            for windows, target, weight in lessons_of(example, encoder, remarks):
                # A list of ids takes nine times the memory.
                compact = [w._replace(ids=np.array(w.ids, dtype=np.int32), places=()) for w in windows]
                lessons.append(TrainingExample(compact, target, weight))
                for window in compact:
                    seen[window.ids] = True
            heartbeat.add()
        encoder.say()
        say_remarks(remarks, "training row")
        sizes = np.array([_size(lesson.windows) for lesson in lessons], dtype=np.int64)
        return TokenizedDataset(lessons, sizes, np.flatnonzero(seen), rows)

    def steps_an_epoch(self, batch_tokens: int) -> int:
        return min(len(self.sizes), -(-int(self.sizes.sum()) // batch_tokens))


def _size(windows: Sequence[Window]) -> int:
    return sum(len(window.ids) for window in windows)


def _windows(lessons: list[TrainingExample]) -> list[Window]:
    return [window for lesson in lessons for window in lesson.windows]


@dataclass(frozen=True)
class TrainingStep:
    lessons: list[TrainingExample]
    tokens: int
    longest: int
    cursor: Sequence[int]
    epochs: float
    tallies: dict[str, int] = field(default_factory=dict)


@dataclass
class Finetuning:
    task: Task
    hardware: Hardware
    course: TokenizedDataset
    score: Callable[[], Report]  # on the validation rows
    batch_tokens: int
    micro_batch_tokens: int
    seed: int
    validation_rows: Callable[[], Sequence[Example]] = list
    report: Report = field(default_factory=dict)  # the latest

    def steps(self, cursor: Sequence[int]) -> Iterator[TrainingStep]:
        first_epoch, first_step = cursor or (0, 0)
        sizes = self.course.sizes
        for epoch in count(first_epoch):
            order = np.random.default_rng([self.seed, epoch]).permutation(len(sizes))
            # Steps of even size, so that an epoch does not end on a noisy scrap.
            marks = np.linspace(0, sizes.sum(), self.course.steps_an_epoch(self.batch_tokens) + 1)
            edges = np.unique(np.searchsorted(np.cumsum(sizes[order]) - sizes[order] / 2, marks)).tolist()
            steps = len(edges) - 1
            for step, (start, end) in enumerate(pairwise(edges), 1):
                if epoch > first_epoch or step > first_step:
                    lessons = [self.course.lessons[index] for index in order[start:end]]
                    longest = max(len(window.ids) for lesson in lessons for window in lesson.windows)
                    tokens = int(sizes[order[start:end]].sum())
                    yield TrainingStep(lessons, tokens, longest, (epoch, step), epoch + step / steps)

    def losses(self, step: TrainingStep) -> list[Loss]:
        weight = sum(lesson.weight for lesson in step.lessons)
        if self.task.compares_examples:
            return [lambda: self._compared(step.lessons) / weight]

        def loss_of(lessons: list[TrainingExample]) -> Tensor:
            return self.task.loss(self._outputs(_windows(lessons)), lessons) / weight

        sizes = [_size(lesson.windows) for lesson in step.lessons]
        own = self.hardware.ranks.share(sizes)
        return [
            partial(loss_of, step.lessons[own][run]) for run in runs_within(sizes[own], self.micro_batch_tokens)
        ]

    def _compared(self, lessons: list[TrainingExample]) -> Tensor:
        """Every rank works out the loss on all the vectors, and takes the gradient through its own."""
        ranks, windows = self.hardware.ranks, _windows(lessons)
        own = ranks.share([len(window.ids) for window in windows])
        before, within, after = (
            sum(len(window.rows) for window in part)
            for part in (windows[: own.start], windows[own], windows[own.stop :])
        )
        vectors = torch.zeros(
            before + within + after, self.task.head.network.config.hidden_size, device=self.hardware.device
        )
        if within:
            vectors[before : before + within] = self._outputs(windows[own])
        others = ranks.summed(vectors.detach().clone()) - vectors.detach()
        loss = self.task.loss(vectors + others, lessons)
        return loss if ranks.leads else loss - loss.detach()  # so that its value counts once

    def _outputs(self, windows: list[Window]) -> Tensor:
        network = self.task.head.network
        runs = runs_within((len(window.ids) for window in windows), self.micro_batch_tokens)
        *earlier, last = (pack_windows(windows[run]) for run in runs)
        with self.hardware.autocast():
            # What must meet in one loss and does not fit is computed twice, so that memory has a bound. The tensor
            # tells `checkpoint` whose random numbers to replay.
            anchor = torch.empty(0, device=self.hardware.device)
            parts = [checkpoint(lambda _, b: network(*b), anchor, batch, use_reentrant=False) for batch in earlier]
            return torch.cat([*parts, network(*last)]) if parts else network(*last)

    def validate(self, progress: Progress, quick: bool) -> dict[str, float]:
        if quick:
            return {}  # the figures of a sample would be too noisy to compare with those of an epoch's end
        self.task.head.network.eval().settle()
        self.report = self.score()
        return self.report["metrics"]
