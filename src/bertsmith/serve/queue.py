"""Many requests, one thread that computes. They take turns, so a costly request holds up no small one.

A request is a generator. Between batches it gets a little time for its own steps: tokenizing, decoding, writing
JSON. Whenever it yields windows, it waits until batches, which all requests share, have read them.
"""

import asyncio
import heapq
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from itertools import chain
from operator import attrgetter
from queue import Empty, SimpleQueue
from threading import Thread
from time import monotonic
from typing import Any

from bertsmith.errors import InputError
from bertsmith.inference.engine import Choose, Engine, Job, Part, Steps
from bertsmith.serve import limits
from bertsmith.serve.bodies import checked_inputs
from bertsmith.serve.limits import Refusal, characters_of
from bertsmith.tasks.protocol import Result
from bertsmith.text.readability import BLANK, CountingTokenizer
from bertsmith.text.tokenizer import Tokenizer

# The longest wait for the next batch to fill, as a share of the time that the last one took.
_PATIENCE = 0.2
# What one request, and all together, may spend on their own steps before and after each batch. The total must
# cover a whole batch of small requests, or the batches would run part empty.
_TURN_SECONDS = 0.01
_ALL_TURNS_SECONDS = 0.1


class _Request:
    def __init__(self, steps: Steps[Any]) -> None:
        self._steps = steps
        self.outcome: Future[Any] = Future()
        self.outcome.set_running_or_notify_cancel()  # so that the thread can always deliver it
        self.wanted = True
        self.unread: deque[Part] = deque()
        self.waiting_since = monotonic()
        self.seconds_used = 0.0
        self.tokens_read = 0

    @property
    def is_open(self) -> bool:
        return self.wanted and not self.outcome.done()

    def take_steps(self, deadline: float) -> None:
        """Takes at least one, and stops when it needs a batch."""
        started = monotonic()
        try:
            self.unread.extend(next(self._steps))
            while not self.unread and monotonic() < deadline:
                self.unread.extend(next(self._steps))
        except StopIteration as end:
            self.outcome.set_result(end.value)
        except Exception as error:
            self.outcome.set_exception(error)
        self.seconds_used += monotonic() - started

    def tokens_after_next_part(self) -> int:
        return self.tokens_read + self.unread[0].tokens()

    def take_part(self) -> Part:
        part = self.unread.popleft()
        self.tokens_read += part.tokens()
        self.waiting_since = monotonic()
        return part


def _take_steps(requests: list[_Request]) -> None:
    """The requests that have used the least time go first."""
    deadline = monotonic() + _ALL_TURNS_SECONDS
    for request in sorted(requests, key=attrgetter("seconds_used")):
        if request.is_open and not request.unread:
            request.take_steps(monotonic() + _TURN_SECONDS)
            if monotonic() >= deadline:
                return


def _fill_batch(waiting: list[_Request], room: int) -> tuple[list[Part], set[_Request]]:
    """The parts of the next batch, and the requests that they belong to.

    The request that has waited longest gets one window, so that none starves. The rest of the room goes to those
    that have had the fewest tokens read, so that a small one never queues behind costly ones.
    """
    oldest = min(waiting, key=attrgetter("waiting_since"))
    parts = [oldest.take_part()]
    served = {oldest}
    room -= parts[0].tokens()
    turns = [(request.tokens_after_next_part(), index) for index, request in enumerate(waiting) if request.unread]
    heapq.heapify(turns)
    while turns:
        _, index = heapq.heappop(turns)
        request = waiting[index]
        if request.unread[0].tokens() > room:
            continue
        parts.append(request.take_part())
        served.add(request)
        room -= parts[-1].tokens()
        if request.unread:
            heapq.heappush(turns, (request.tokens_after_next_part(), index))
    return parts, served


class RequestQueue:
    def __init__(self, engine: Engine, on_batch: Callable[[int], None]) -> None:
        self._engine = engine
        self._on_batch = on_batch
        # There is always room for a second window beside the oldest request's.
        self.batch_tokens = max(engine.batch_tokens, 2 * engine.model.positions)
        self._arrivals: SimpleQueue[_Request | None] = SimpleQueue()
        self.waiting = self._characters = 0  # only the event loop changes these

    @contextmanager
    def working(self) -> Iterator[None]:
        thread = Thread(target=self._work, daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._arrivals.put(None)
            thread.join()

    async def run(self, steps: Steps[Result], characters: int) -> Result:
        """Cancelling this drops the steps that are left."""
        if self.waiting >= limits.MAX_WAITING_REQUESTS or (
            self._characters + characters > limits.MAX_WAITING_CHARACTERS
        ):
            raise Refusal(429, "The queue is full. Try again shortly.")
        request = _Request(steps)
        self.waiting += 1
        self._characters += characters
        try:
            self._arrivals.put(request)
            return await asyncio.wrap_future(request.outcome)
        finally:
            request.wanted = False
            self.waiting -= 1
            self._characters -= characters

    def _work(self) -> None:
        requests: list[_Request] = []
        expected = 0
        patient_until = 0.0
        while True:
            patience = max(0, patient_until - monotonic()) if len(requests) < expected else 0
            try:
                arrival = self._arrivals.get(timeout=patience if requests else None)
            except Empty:
                started = monotonic()
                expected = self._take_turns(requests)
                patient_until = monotonic() + _PATIENCE * (monotonic() - started)
                requests = [request for request in requests if request.is_open]
                continue
            if arrival is None:
                return
            requests.append(arrival)
            del arrival  # or an idle server would keep its last answer

    def _take_turns(self, requests: list[_Request]) -> int:
        """Runs one batch, with steps before and after it. Returns how many requests are worth waiting for."""
        _take_steps(requests)
        waiting = [request for request in requests if request.is_open and request.unread]
        if not waiting:
            return 0
        parts, served = _fill_batch(waiting, self.batch_tokens)
        try:
            self._engine.read(parts)
            self._on_batch(sum(part.tokens() for part in parts))
        except Exception as error:
            for request in served:
                request.outcome.set_exception(error)
        _take_steps(requests)
        # Clients that have their answers tend to ask again, and the first few would waste a batch.
        return 0 if any(request.is_open for request in served) else len(served)


# One request's inputs on their way through the model, in steps short enough to take turns with others.
# Enough is tokenized ahead to fill several batches.
_TOKENS_AHEAD = 8192
_UNKNOWN_TOKENS = "with words or characters that the vocabulary lacks"


class Work:
    def __init__(self, given: Any, tokenizer: Tokenizer, name_of: Callable[[int], str] = "Input {}".format) -> None:
        """`given` is one input or a list of them, as the client sent it."""
        self._name_of = name_of
        self._tokenizer = tokenizer
        self.inputs = checked_inputs(given)
        self.characters = sum(map(characters_of, self.inputs))
        self.tokens = 0
        self.remarks = Counter[str]()

    def answering(self, choose: Choose, take: Callable[[Any], None], nullable: bool = False) -> Steps[None]:
        """Hands each answer to `take`, in order, and keeps none.

        A blank or unreadable input fails the request, unless the form of the answer has a null for it.
        """
        tokenizer = CountingTokenizer(self._tokenizer, names_culprits=False)
        jobs: list[Job] = []
        ahead = 0
        for index, sides in enumerate(self.inputs):
            if jobs:
                yield []
            predictor = choose(sides)
            unknown_before = tokenizer.unknown_tokens
            jobs.append(Job.of(predictor, sides, tokenizer, self.remarks))
            reason = jobs[-1].reason if any(map(str.strip, sides)) else BLANK  # which `Embed` would answer
            if reason and not nullable:
                raise InputError(f"{self._name_of(index)}: {reason}")
            self.remarks[_UNKNOWN_TOKENS] += tokenizer.unknown_tokens > unknown_before and not reason
            ahead += jobs[-1].tokens
            if ahead >= _TOKENS_AHEAD:
                yield from self._finishing(jobs, take)
                jobs = []
                ahead = 0
        yield from self._finishing(jobs, take)

    def _finishing(self, jobs: Sequence[Job], take: Callable[[Any], None]) -> Steps[None]:
        yield list(chain.from_iterable(job.parts() for job in jobs))
        for job in jobs:
            self.tokens += job.tokens
            take((yield from job.answering()))
            if job is not jobs[-1]:
                yield []

    def notes(self) -> str:
        """The text of a header."""
        return "; ".join(f"{count} {remark}" for remark, count in (+self.remarks).items())
