"""Many requests, and one thread that computes. The requests take turns, so a costly one holds up no small one.

A request's work is a generator. Between batches it gets a little time for its own steps: tokenizing, decoding and
writing JSON. Whenever it yields passes, it waits until batches, which all requests share, have run them.
Slow decoding takes steps too. On a second thread it would compete for the GIL, and go on after its client left.
"""

import asyncio
import heapq
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future
from contextlib import asynccontextmanager
from operator import attrgetter
from queue import Empty, SimpleQueue
from threading import Thread
from time import monotonic
from typing import Any

from prometheus_client import CollectorRegistry, Gauge, Histogram
from starlette.exceptions import HTTPException

from bertsmith.errors import InputError
from bertsmith.inference.engine import Chooser, Engine, Job, passes_of
from bertsmith.notes import Counts, Event
from bertsmith.serve.bodies import count_characters, validate_inputs
from bertsmith.tasks.predictor import Pass, Steps
from bertsmith.text.tokenizer import BLANK, CountingTokenizer, Tokenizer

MAX_WAITING_REQUESTS = 256
MAX_WAITING_CHARACTERS = 16_000_000

# The longest wait for the next batch to fill, as a fraction of the time that the last one took.
_MAX_WAIT_FRACTION = 0.2
# What one request, and all together, may spend on their own steps before and after each batch. The total must
# cover a whole batch of small requests, or the batches would run part empty.
_TURN_SECONDS = 0.01
_ALL_TURNS_SECONDS = 0.1
_TOKENS_AHEAD = 8192  # enough is tokenized ahead to fill several batches
_UNKNOWN_TOKENS = Event("unknown_tokens", "{counted} had words or characters that the vocabulary lacks.")


class Work:
    """One request's inputs, and what was counted on their way through the model."""

    def __init__(self, given: Any, tokenizer: Tokenizer, name_of: Callable[[int], str] = "Input {}".format) -> None:
        """`given` is one input or a list of them, as the client sent it. `name_of` names an input in errors."""
        self._name_of = name_of
        self._tokenizer = tokenizer
        self.inputs = validate_inputs(given)
        self.characters = sum(map(count_characters, self.inputs))
        self.tokens = 0
        self.counts = Counts()

    def predict(self, choose: Chooser, take: Callable[[Job], None], nullable: bool = False) -> Steps[None]:
        """Hands each finished job to `take`, in order, and keeps none.

        A blank or unreadable input fails the request, unless the response can hold a null for it.
        """
        tokenizer = CountingTokenizer(self._tokenizer, False)
        jobs: list[Job] = []
        ahead = 0
        for index, texts in enumerate(self.inputs):
            if jobs:
                yield []
            unknown_before = tokenizer.unknown_tokens
            jobs.append(Job.encode(choose(texts), texts, tokenizer, self.counts))
            reason = jobs[-1].skip_reason if any(map(str.strip, texts)) else BLANK  # which `Embed` does not skip
            if reason and not nullable:
                raise InputError(f"{self._name_of(index)}: {reason}")
            self.counts[_UNKNOWN_TOKENS] += tokenizer.unknown_tokens > unknown_before and not reason
            ahead += jobs[-1].tokens
            if ahead >= _TOKENS_AHEAD:
                yield from self._finish(jobs, take)
                jobs = []
                ahead = 0
        yield from self._finish(jobs, take)

    def _finish(self, jobs: list[Job], take: Callable[[Job], None]) -> Steps[None]:
        yield passes_of(jobs)
        for job in jobs:
            job.prediction = yield from job.decode()
            self.tokens += job.tokens
            take(job)
            job.prediction = None  # it may be large
            if job is not jobs[-1]:
                yield []


class _Request:
    def __init__(self, steps: Iterator[list[Pass]]) -> None:
        self._steps = steps
        self.outcome: Future[None] = Future()
        self.outcome.set_running_or_notify_cancel()  # so that the thread can always deliver it
        self.has_client = True
        self.pending: deque[Pass] = deque()
        self.waiting_since = monotonic()
        self.seconds_used = 0.0
        self.tokens_run = 0

    @property
    def is_open(self) -> bool:
        return self.has_client and not self.outcome.done()

    def take_steps(self, deadline: float) -> None:
        """Takes at least one step, and stops when the request needs a batch."""
        started = monotonic()
        try:
            self.pending.extend(next(self._steps))
            while not self.pending and monotonic() < deadline:
                self.pending.extend(next(self._steps))
        except StopIteration:
            self.outcome.set_result(None)
        except Exception as error:
            self.outcome.set_exception(error)
        self.seconds_used += monotonic() - started

    def tokens_after_next_pass(self) -> int:
        return self.tokens_run + self.pending[0].tokens()

    def take_pass(self) -> Pass:
        self.tokens_run = self.tokens_after_next_pass()
        self.waiting_since = monotonic()
        return self.pending.popleft()


def _take_steps(requests: list[_Request]) -> None:
    """The requests that have used the least time go first."""
    deadline = monotonic() + _ALL_TURNS_SECONDS
    for request in sorted(requests, key=attrgetter("seconds_used")):
        if request.is_open and not request.pending:
            request.take_steps(monotonic() + _TURN_SECONDS)
            if monotonic() >= deadline:
                return


def _fill_batch(waiting: list[_Request], room: int) -> tuple[list[Pass], set[_Request]]:
    """Returns the passes of the next batch, and the requests that they belong to.

    The request that has waited longest gets one window, so that none starves. The rest of the room goes to those
    that have had the fewest tokens run, so that a small request never queues behind costly ones.
    """
    oldest = min(waiting, key=attrgetter("waiting_since"))
    batch = [oldest.take_pass()]
    served = {oldest}
    room -= batch[0].tokens()
    turns = [(request.tokens_after_next_pass(), index) for index, request in enumerate(waiting) if request.pending]
    heapq.heapify(turns)
    while turns:
        _, index = heapq.heappop(turns)
        request = waiting[index]
        if request.pending[0].tokens() > room:
            continue
        batch.append(request.take_pass())
        served.add(request)
        room -= batch[-1].tokens()
        if request.pending:
            heapq.heappush(turns, (request.tokens_after_next_pass(), index))
    return batch, served


class RequestQueue:
    def __init__(self, engine: Engine, registry: CollectorRegistry) -> None:
        self._engine = engine
        # There is always room for a second window beside the oldest request's.
        self.batch_tokens = max(engine.batch_tokens, 2 * engine.model.positions)
        self._arrivals: SimpleQueue[_Request | None] = SimpleQueue()
        self._waiting = self._characters = 0  # only the event loop changes these
        buckets = [2**n for n in range(4, 12)]
        self._sizes = Histogram("bertsmith_batch_tokens", "Tokens in a batch.", buckets=buckets, registry=registry)
        gauge = Gauge("bertsmith_waiting_requests", "Requests in the queue or at work.", registry=registry)
        gauge.set_function(lambda: self._waiting)

    @asynccontextmanager
    async def lifespan(self, app: object = None) -> AsyncIterator[None]:
        """Runs the computing thread."""
        thread = Thread(target=self._work, daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._arrivals.put(None)
            thread.join()

    async def run(self, work: Work, steps: Iterator[list[Pass]]) -> None:
        """Returns once the steps are done. Cancelling this drops the steps that are left."""
        if self._waiting >= MAX_WAITING_REQUESTS or self._characters + work.characters > MAX_WAITING_CHARACTERS:
            raise HTTPException(429, "The queue is full. Try again shortly.")
        request = _Request(steps)
        self._waiting += 1
        self._characters += work.characters
        try:
            self._arrivals.put(request)
            await asyncio.wrap_future(request.outcome)
        finally:
            request.has_client = False
            self._waiting -= 1
            self._characters -= work.characters

    def _work(self) -> None:
        """Admits all new requests, takes a turn, and repeats. It waits briefly for `expected` requests."""
        requests: list[_Request] = []
        expected = 0
        wait_until = 0.0
        while True:
            timeout = max(0, wait_until - monotonic()) if len(requests) < expected else 0
            try:
                arrival = self._arrivals.get(timeout=timeout if requests else None)
            except Empty:
                started = monotonic()
                expected = self._take_turns(requests)
                wait_until = monotonic() + _MAX_WAIT_FRACTION * (monotonic() - started)
                requests = [request for request in requests if request.is_open]
                continue
            if arrival is None:
                return
            requests.append(arrival)
            del arrival  # or an idle server would keep its last response

    def _take_turns(self, requests: list[_Request]) -> int:
        """Runs one batch, with steps before and after it. Returns how many requests are worth waiting for."""
        _take_steps(requests)
        waiting = [request for request in requests if request.is_open and request.pending]
        if not waiting:
            return 0
        batch, served = _fill_batch(waiting, self.batch_tokens)
        try:
            self._engine.run_passes(batch)
            self._sizes.observe(sum(map(Pass.tokens, batch)))
        except Exception as error:
            for request in served:
                request.outcome.set_exception(error)
        _take_steps(requests)
        # Clients that have their responses tend to ask again, and the first few would waste a batch.
        return 0 if any(request.is_open for request in served) else len(served)
