"""Inputs to answers: in order, in packed batches, and in memory that does not grow with their number."""

from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from bertsmith.errors import InputError
from bertsmith.indexing import runs_within
from bertsmith.notes import Heartbeat
from bertsmith.runtime.hardware import Hardware
from bertsmith.runtime.streams import side_by_side, split_evenly
from bertsmith.store.folder import TrainedBert
from bertsmith.store.weights import is_finite
from bertsmith.tasks.protocol import Predictor, Result, Window, pack_windows, say_remarks, stepwise
from bertsmith.text.counting import CountingTokenizer

# On a CPU, a batch's widest tensor should stay in the cache.
_CACHED_VALUES, _FEWEST_BATCH_TOKENS, _MOST_BATCH_TOKENS = 3 * 2**20, 512, 2048
# This much is sorted by length at once, which makes attention's groups few and large.
_SORTED_BATCHES, _MOST_WAITING = 8, 1024
SMALLER_MODEL = "Use another --device, or a smaller model, such as one from `bertsmith distill`."
Choose = Callable[[Sequence[str]], Predictor]
# Work that returns a result. It yields the parts that must be read before it goes on, or none, just to pause.
Steps = Generator[list["Part"], None, Result]


@dataclass
class Job:
    """An input on its way to its answer."""

    predictor: Predictor
    sides: Sequence[str]
    windows: list[Window]

    def __post_init__(self) -> None:
        self.readings: list[Any] = [None] * len(self.windows)

    @property
    def tokens(self) -> int:
        return sum(len(window.ids) for window in self.windows)

    def parts(self) -> list["Part"]:
        return [Part(self, number, window) for number, window in enumerate(self.windows)]

    def answering(self) -> Steps[Any]:
        """The steps to its answer, once its windows have been read."""
        steps = stepwise(self.predictor.answer(self.sides, self.windows, self.readings))
        try:
            windows = next(steps)
            while True:
                follow_up = Job(self.predictor, self.sides, list(windows))
                yield follow_up.parts()
                windows = steps.send(follow_up.readings)
        except StopIteration as end:
            return end.value


class Part(NamedTuple):
    job: Job
    number: int
    window: Window

    def tokens(self) -> int:
        return len(self.window.ids)


def plan(
    inputs: Iterable[Sequence[str]], choose: Choose, tokenizer: CountingTokenizer, remarks: Counter[str]
) -> Iterator[Job]:
    for sides in tokenizer.read_ahead(inputs, lambda sides: sides if choose(sides).takes_pieces else ()):
        predictor = choose(sides)
        yield Job(predictor, sides, predictor.windows(sides, tokenizer, remarks))


@dataclass
class Engine:
    model: TrainedBert
    hardware: Hardware
    noun: str | None = "input"  # what its notes call an input. With None it makes none

    @property
    def batch_tokens(self) -> int:
        if self.hardware.device.type != "cpu":
            return _MOST_BATCH_TOKENS
        cached = _CACHED_VALUES // self.model.network.config.intermediate_size
        return min(max(cached, _FEWEST_BATCH_TOKENS), _MOST_BATCH_TOKENS)

    @property
    def _streams(self) -> int:
        """A model that is still learning leaves the threads as its training has them."""
        return torch.get_num_threads() if self.model.network.bert.planner.for_cpu_inference else 1

    def ask(self, inputs: Iterable[Sequence[str]], predictor: Predictor) -> Iterator[Any]:
        return self.answers(inputs, lambda _: predictor)

    def answers(self, inputs: Iterable[Sequence[str]], choose: Choose) -> Iterator[Any]:
        remarks, tokenizer = Counter[str](), CountingTokenizer(self.model.tokenizer)
        heartbeat = Heartbeat("Answered", self.noun) if self.noun else None
        for job in self._done(plan(inputs, choose, tokenizer, remarks)):
            yield self._answer(job)
            if heartbeat:
                heartbeat.add()
        if self.noun:
            tokenizer.say()
            say_remarks(remarks, self.noun)

    def _answer(self, job: Job) -> Any:
        steps = job.answering()
        while True:
            try:
                parts = next(steps)
            except StopIteration as end:
                return end.value
            if parts:
                self.read(parts)

    def _done(self, jobs: Iterator[Job]) -> Iterator[Job]:
        while True:
            waiting, room = [], max(_SORTED_BATCHES, self._streams) * self.batch_tokens
            for job in jobs:
                waiting.append(job)
                if (room := room - job.tokens) <= 0 or len(waiting) == _MOST_WAITING:
                    break
            if not waiting:
                return
            self.read([part for job in waiting for part in job.parts()])
            yield from waiting

    def read(self, parts: Iterable[Part]) -> None:
        """Hands each job the readings of these windows."""
        by_network = defaultdict(list)
        for part in parts:
            by_network[part.job.predictor.outputs].append(part)
        for alike in by_network.values():
            shares = split_evenly(alike, Part.tokens, self._streams)
            budget = max(self.batch_tokens // len(shares), _FEWEST_BATCH_TOKENS)  # the streams share the cache
            batches = [share[run] for share in shares for run in runs_within(map(Part.tokens, share), budget)]
            batches.sort(key=lambda batch: -sum(map(Part.tokens, batch)))  # so that the streams end together
            side_by_side(self._read_batch, batches, len(shares))

    @torch.inference_mode()
    def _read_batch(self, parts: list[Part]) -> None:
        windows = [part.window for part in parts]
        with self.hardware.within_memory(SMALLER_MODEL), self.hardware.autocast():
            outputs = parts[0].job.predictor.outputs(*pack_windows(windows)).float()
        if not is_finite(outputs):
            raise InputError(f"{self.model.name} overflows on {self.hardware}. Try --precision fp32.")
        rows = outputs.split([len(window.rows) for window in windows])
        for (job, number, _), own in zip(parts, rows, strict=True):
            job.readings[number] = job.predictor.read(own)
