"""Batched inference: inputs in, answers out, in order, and in memory that does not grow with their number.

An input becomes a `Job`, and its text one or more windows that fit the model. The engine packs the windows of many
jobs into batches and runs the network. A job's predictor then turns the results, or "readings", into the answer.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from bertsmith.checkpoint.folder import TrainedBert
from bertsmith.checkpoint.weights import is_finite
from bertsmith.errors import InputError
from bertsmith.indexing import batch_slices
from bertsmith.nn.memory import inference_batch_tokens
from bertsmith.notes import Heartbeat
from bertsmith.runtime.cpu import run_in_workers, split_evenly
from bertsmith.runtime.hardware import Download, Hardware
from bertsmith.tasks.protocol import (
    Abstaining,
    Predictor,
    Result,
    Window,
    pack_windows,
    say_remarks,
    stepwise,
    unanswered,
)
from bertsmith.text.readability import CountingTokenizer

# On a CPU, a batch's largest tensor, that of the feed-forward network, should fit in the cache.
_VALUES_IN_CACHE = 3 * 2**20
_FEWEST_BATCH_TOKENS, _MOST_BATCH_TOKENS = 512, 2048
# Inputs are sorted by length this many batches at a time, so that attention finds large groups of equal length.
_SORTED_BATCHES = 8
_MOST_SORTED_JOBS = 1024
SMALLER_MODEL = "Use another --device, or a smaller model, such as one from `bertsmith distill`."
# Picks the predictor for an input, which is one text or a pair.
Choose = Callable[[Sequence[str]], Predictor]
# A coroutine that returns a result. It yields the parts that the network must run before it can go on. It yields
# an empty list only to pause, which lets a server attend to other requests.
Steps = Generator[list["Part"], None, Result]


@dataclass
class Job:
    """One input, its windows, and the network's result for each window once it has run."""

    predictor: Predictor
    sides: Sequence[str]  # one text, or the two of a pair
    windows: list[Window]
    reason: str | None = None  # why it gets no answer

    @staticmethod
    def of(
        predictor: Predictor, sides: Sequence[str], tokenizer: CountingTokenizer, remarks: Counter[str]
    ) -> "Job":
        windows = predictor.windows(sides, tokenizer, remarks)  # first, as it refuses an input of the wrong form
        if isinstance(predictor, Abstaining) and (reason := predictor.why_no_answer(sides, tokenizer)):
            remarks[unanswered(reason)] += 1
            return Job(predictor, sides, [], reason)
        return Job(predictor, sides, windows)

    def __post_init__(self) -> None:
        self.readings: list[Any] = [None] * len(self.windows)

    @property
    def tokens(self) -> int:
        return sum(len(window.ids) for window in self.windows)

    def parts(self) -> list["Part"]:
        return [Part(self, number, window) for number, window in enumerate(self.windows)]

    def answering(self) -> Steps[Any]:
        """Computes the answer from the readings. A predictor may first ask for further windows to be run."""
        if self.reason and isinstance(self.predictor, Abstaining):
            return self.predictor.no_answer(self.reason)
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
    """One window of a job: the unit that batches are made of."""

    job: Job
    number: int
    window: Window

    def tokens(self) -> int:
        return len(self.window.ids)


class _StartedBatch(NamedTuple):
    parts: list[Part]
    outputs: Download


def _parts_of(jobs: list[Job]) -> list[Part]:
    return [part for job in jobs for part in job.parts()]


def _jobs_for(
    inputs: Iterable[Sequence[str]], choose: Choose, tokenizer: CountingTokenizer, remarks: Counter[str]
) -> Iterator[Job]:
    def texts_to_tokenize(sides: Sequence[str]) -> Sequence[str]:
        return sides if choose(sides).takes_pieces else ()

    for sides in tokenizer.read_ahead(inputs, texts_to_tokenize):
        yield Job.of(choose(sides), sides, tokenizer, remarks)


def _next_jobs(jobs: Iterator[Job], wanted_tokens: int) -> list[Job]:
    taken = []
    tokens = 0
    for job in jobs:
        taken.append(job)
        tokens += job.tokens
        if tokens >= wanted_tokens or len(taken) == _MOST_SORTED_JOBS:
            break
    return taken


@dataclass
class Engine:
    model: TrainedBert
    hardware: Hardware
    noun: str | None = "input"  # the word for an input in progress messages and warnings. None silences them

    @property
    def batch_tokens(self) -> int:
        config = self.model.network.config
        if self._on_cuda:
            return inference_batch_tokens(config, self.model.positions, self.hardware)
        if self.hardware.device.type != "cpu":
            return _MOST_BATCH_TOKENS
        tokens_in_cache = _VALUES_IN_CACHE // config.intermediate_size
        return min(max(tokens_in_cache, _FEWEST_BATCH_TOKENS), _MOST_BATCH_TOKENS)

    @property
    def _on_cuda(self) -> bool:
        return self.hardware.device.type == "cuda"

    @property
    def _streams(self) -> int:
        """How many batches run at once, a thread each. During training, PyTorch's threads are left as they are."""
        if self.model.network.bert.planner.for_cpu_inference:
            return torch.get_num_threads()
        return 1

    def ask(self, inputs: Iterable[Sequence[str]], predictor: Predictor) -> Iterator[Any]:
        return self.answers(inputs, lambda _: predictor)

    def answers(self, inputs: Iterable[Sequence[str]], choose: Choose) -> Iterator[Any]:
        remarks = Counter[str]()
        tokenizer = CountingTokenizer(self.model.tokenizer)
        heartbeat = Heartbeat("Answered", self.noun) if self.noun else None
        for job in self._with_readings(_jobs_for(inputs, choose, tokenizer, remarks)):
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

    def _with_readings(self, jobs: Iterator[Job]) -> Iterator[Job]:
        """The same jobs in the same order, each after the network has run on its windows."""
        if self._on_cuda:
            yield from self._with_readings_overlapped(jobs)
            return
        while group := _next_jobs(jobs, max(_SORTED_BATCHES, self._streams) * self.batch_tokens):
            self.read(_parts_of(group))
            yield from group

    def _with_readings_overlapped(self, jobs: Iterator[Job]) -> Iterator[Job]:
        """While the GPU runs one group of jobs, the host answers the group before it and tokenizes the next."""
        # A group stops a window short of a full batch, so that its last job does not spill into a second.
        group_tokens = max(self.batch_tokens - self.model.positions, 1)
        earlier_group: list[Job] = []
        earlier_batches: list[_StartedBatch] = []
        while (group := _next_jobs(jobs, group_tokens)) or earlier_group:
            started = [self._start(batch) for batches, _ in self._batched(_parts_of(group)) for batch in batches]
            for batch in earlier_batches:
                self._finish(batch)
            yield from earlier_group
            earlier_group, earlier_batches = group, started

    def read(self, parts: Iterable[Part]) -> None:
        """Runs the network on these windows, and stores each result in its job's `readings`."""
        for batches, streams in self._batched(parts):
            run_in_workers(lambda batch: self._finish(self._start(batch)), batches, streams)

    def _batched(self, parts: Iterable[Part]) -> Iterator[tuple[list[list[Part]], int]]:
        """For each network that the parts need: their batches, and how many streams should run them."""
        parts_by_network = defaultdict(list)
        for part in parts:
            parts_by_network[part.job.predictor.outputs].append(part)

        for same_network in parts_by_network.values():
            shares = split_evenly(same_network, Part.tokens, self._streams)
            budget = max(self.batch_tokens // len(shares), _FEWEST_BATCH_TOKENS)  # the streams share the cache
            batches = []
            for share in shares:
                for run in batch_slices(map(Part.tokens, share), budget):
                    batches.append(share[run])
            # Largest first, so that the streams finish together.
            batches.sort(key=lambda batch: sum(map(Part.tokens, batch)), reverse=True)
            yield batches, len(shares)

    @torch.inference_mode()
    def _start(self, parts: list[Part]) -> _StartedBatch:
        """On CUDA this only queues the work."""
        windows = [part.window for part in parts]
        with self.hardware.within_memory(SMALLER_MODEL), self.hardware.autocast():
            outputs = parts[0].job.predictor.outputs(*pack_windows(windows)).float()
        self.hardware.after_batch()
        return _StartedBatch(parts, Download(outputs))

    @torch.inference_mode()
    def _finish(self, batch: _StartedBatch) -> None:
        parts = batch.parts
        outputs = batch.outputs.wait()
        if not is_finite(outputs):
            raise InputError(f"{self.model.name} overflows on {self.hardware}. Try --precision fp32.")
        by_window = outputs.split([len(part.window.rows) for part in parts])
        for part, window_outputs in zip(parts, by_window, strict=True):
            part.job.readings[part.number] = part.job.predictor.read(window_outputs)
