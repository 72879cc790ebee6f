"""Batched inference: inputs in, predictions out, in order, and in memory that does not grow with their number.

An input becomes a `Job`, and its texts one or more windows that fit the model. The engine packs the windows of many
jobs into batches and runs the network. Each job's predictor then decodes the outputs.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from bertsmith.checkpoint.folder import TrainedBert
from bertsmith.checkpoint.weights import is_finite
from bertsmith.errors import InputError
from bertsmith.indexing import batch_slices
from bertsmith.nn.memory import inference_batch_tokens
from bertsmith.notes import Counts, Event, Heartbeat, option, warn_counts
from bertsmith.runtime.hardware import AsyncCopy, Hardware
from bertsmith.runtime.workers import run_in_workers, split_evenly
from bertsmith.tasks.predictor import Forward, Pass, Predictor, Steps, Window, pack_windows, run_steps
from bertsmith.text.tokenizer import BLANK, UNREADABLE, CountingTokenizer

# On a CPU, a batch's largest tensor, that of the feed-forward network, should fit in the cache.
_VALUES_IN_CACHE = 3 * 2**20
_MIN_BATCH_TOKENS, _MAX_BATCH_TOKENS = 512, 2048
# Inputs are sorted by length this many batches at a time, so that attention finds large groups of equal length.
_SORTED_BATCHES = 8
_MAX_SORTED_JOBS = 1024
_SKIPPED = {
    BLANK: Event("blank", "{counted} {were} blank, and got no prediction."),
    UNREADABLE: Event(
        "unreadable",
        "{counted} {were} unreadable with this vocabulary, and got a null or a vector of zeros.",
    ),
}
SMALLER_MODEL = "Use another device, or a smaller model, such as one from `bertsmith distill`."

Chooser = Callable[[Sequence[str]], Predictor]  # picks the predictor for an input's texts


@dataclass(eq=False)
class Job:
    """One input on its way through the engine."""

    predictor: Predictor
    texts: Sequence[str]
    windows: list[Window]
    skip_reason: str | None = None
    prediction: Any = None

    def __post_init__(self) -> None:
        self.passes = self.predictor.passes(self.windows)
        self.tokens = sum(len(window.ids) for window in self.windows)

    @staticmethod
    def encode(predictor: Predictor, texts: Sequence[str], tokenizer: CountingTokenizer, counts: Counts) -> "Job":
        """The job of a blank or unreadable input has no windows, and decodes to a null prediction."""
        windows = predictor.encode(texts, tokenizer, counts)  # first, as it refuses an input of the wrong form
        if reason := predictor.skip_reason(texts, tokenizer):
            counts[_SKIPPED[reason]] += 1
            return Job(predictor, texts, [], reason)
        return Job(predictor, texts, windows)

    @property
    def outputs(self) -> list[Any]:
        return [each.output for each in self.passes]

    def decode(self) -> Steps[Any]:
        """Returns the prediction, once the passes have run."""
        if self.skip_reason:
            return self.predictor.null_prediction(self.skip_reason)
        return (yield from self.predictor.decode_in_steps(self.texts, self.windows, self.outputs))


def passes_of(jobs: list[Job]) -> list[Pass]:
    return [each for job in jobs for each in job.passes]


def _take_jobs(jobs: Iterator[Job], wanted_tokens: int) -> list[Job]:
    taken = []
    tokens = 0
    for job in jobs:
        taken.append(job)
        tokens += job.tokens
        if tokens >= wanted_tokens or len(taken) == _MAX_SORTED_JOBS:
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
            return _MAX_BATCH_TOKENS
        return min(max(_VALUES_IN_CACHE // config.intermediate_size, _MIN_BATCH_TOKENS), _MAX_BATCH_TOKENS)

    @property
    def _on_cuda(self) -> bool:
        return self.hardware.device.type == "cuda"

    @property
    def _streams(self) -> int:
        """How many batches run at once, a thread each. During training, PyTorch's threads are left as they are."""
        return torch.get_num_threads() if self.model.network.bert.planner.for_cpu_inference else 1

    def predict(self, inputs: Iterable[Sequence[str]], predictor: Predictor | Chooser) -> Iterator[Any]:
        """Yields a prediction for each input's texts, and after the last one warns of what was cut or skipped."""
        choose: Chooser = (lambda _: predictor) if isinstance(predictor, Predictor) else predictor
        tokenizer = CountingTokenizer(self.model.tokenizer)
        counts = Counts()
        ahead = tokenizer.read_ahead(inputs, lambda texts: texts if choose(texts).reads_ahead else ())
        heartbeat = Heartbeat("Predicted", self.noun) if self.noun else None
        for job in self.complete(Job.encode(choose(texts), texts, tokenizer, counts) for texts in ahead):
            yield job.prediction
            if heartbeat:
                heartbeat.add()
        if self.noun:
            tokenizer.warn()
            warn_counts(counts, self.noun)

    def run(self, windows: Sequence[Window], forward: Forward) -> list[Tensor]:
        """Returns a network's outputs for each window, in fp32 on the CPU."""
        passes = [Pass(window, forward, torch.clone) for window in windows]
        self.run_passes(passes)
        return [each.output for each in passes]

    def complete(self, jobs: Iterator[Job]) -> Iterator[Job]:
        """Yields the jobs in order, each with its outputs and its prediction."""
        for job in self._run_overlapped(jobs) if self._on_cuda else self._run_in_groups(jobs):
            job.prediction = run_steps(job.decode(), self.run_passes)
            yield job

    def _run_in_groups(self, jobs: Iterator[Job]) -> Iterator[Job]:
        while group := _take_jobs(jobs, max(_SORTED_BATCHES, self._streams) * self.batch_tokens):
            self.run_passes(passes_of(group))
            yield from group

    def _run_overlapped(self, jobs: Iterator[Job]) -> Iterator[Job]:
        """While the GPU runs one group of jobs, the host decodes the group before it and tokenizes the next."""
        # A group stops a window short of a full batch, so that its last job does not spill into a second.
        group_tokens = max(self.batch_tokens - self.model.positions, 1)
        earlier_group: list[Job] = []
        earlier_batches: list[tuple[list[Pass], AsyncCopy]] = []
        while (group := _take_jobs(jobs, group_tokens)) or earlier_group:
            batches = [batch for batches, _ in self._batches(passes_of(group)) for batch in batches]
            started = [(batch, self._start(batch)) for batch in batches]
            for batch, download in earlier_batches:
                self._finish(batch, download)
            yield from earlier_group
            earlier_group, earlier_batches = group, started

    def run_passes(self, passes: Iterable[Pass]) -> None:
        """Fills in each pass's `output`."""
        for batches, streams in self._batches(passes):
            run_in_workers(lambda batch: self._finish(batch, self._start(batch)), batches, streams)

    def _batches(self, passes: Iterable[Pass]) -> Iterator[tuple[list[list[Pass]], int]]:
        """Yields, for each network that the passes need, their batches and how many streams should run those."""
        by_network = defaultdict(list)
        for each in passes:
            by_network[each.forward].append(each)
        for same_network in by_network.values():
            shares = split_evenly(same_network, Pass.tokens, self._streams)
            budget = max(self.batch_tokens // len(shares), _MIN_BATCH_TOKENS)  # the streams share the cache
            batches = [share[run] for share in shares for run in batch_slices(map(Pass.tokens, share), budget)]
            # Largest first, so that the streams finish together.
            batches.sort(key=lambda batch: sum(map(Pass.tokens, batch)), reverse=True)
            yield batches, len(shares)

    @torch.inference_mode()
    def _start(self, batch: list[Pass]) -> AsyncCopy:
        """On CUDA this only queues the work."""
        with self.hardware.within_memory(SMALLER_MODEL), self.hardware.autocast():
            outputs = batch[0].forward(*pack_windows([each.window for each in batch])).float()
        self.hardware.after_batch()
        return AsyncCopy(outputs)

    def _finish(self, batch: list[Pass], download: AsyncCopy) -> None:
        outputs = download.wait()
        if not is_finite(outputs):
            raise InputError(f"{self.model.name} overflows on {self.hardware}. Try {option('precision', 'fp32')}.")
        row_counts = [len(each.window.rows) for each in batch]
        for each, own in zip(batch, outputs.split_with_sizes(row_counts), strict=True):
            each.output = each.reduce(own)
