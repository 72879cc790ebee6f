"""Many requests, one thread that computes. Their windows take turns, so a large request holds up no small one."""

import asyncio
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from queue import Empty, SimpleQueue
from threading import Thread
from time import monotonic
from typing import Any, NamedTuple

from bertsmith.inference.engine import Choose, Engine, Job, Part, plan
from bertsmith.serve import limits
from bertsmith.serve.limits import Refusal, characters_of
from bertsmith.text.unknowns import Unknowns

Shorten = Callable[[Sequence[str], Counter[str]], Sequence[str]]
# The longest wait for the next batch to fill, as a share of the time that the last one took.
_PATIENCE = 0.2


class Answered(NamedTuple):
    answers: list[Any]
    tokens: int
    remarks: Counter[str]


class _Request:
    """Its inputs are tokenized and answered as its turns come."""

    def __init__(self, jobs: Iterable[Job], remarks: Counter[str]) -> None:
        self.outcome: Future[Answered] = Future()
        self.outcome.set_running_or_notify_cancel()  # so that the thread can always deliver it
        self.wanted = True
        self.upcoming: Part | None = None
        self._remarks, self._tokens, self._answers = remarks, 0, list[Any]()
        self._started: deque[Job] = deque()
        self._parts = self._parts_of(jobs)

    def _parts_of(self, jobs: Iterable[Job]) -> Iterator[Part]:
        for job in jobs:
            self._started.append(job)
            self._tokens += job.tokens
            yield from job.parts()

    def advance(self) -> None:
        self.upcoming = next(self._parts, None)

    def answer_what_is_read(self) -> None:
        while self._started and not (self.upcoming and self.upcoming.job is self._started[0]):
            self._answers.append(self._started.popleft().answer())
        if not self.upcoming:
            self.outcome.set_result(Answered(self._answers, self._tokens, +self._remarks))

    @property
    def is_open(self) -> bool:
        return self.wanted and not self.outcome.done()


@contextmanager
def _errors_go_to(*requests: _Request) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        for request in requests:
            if request.is_open:
                request.outcome.set_exception(error)


class RequestQueue:
    def __init__(self, engine: Engine, on_batch: Callable[[int], None]) -> None:
        self._engine, self._on_batch = engine, on_batch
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

    async def ask(self, inputs: list[Sequence[str]], choose: Choose, shorten: Shorten | None = None) -> Answered:
        characters, remarks = sum(map(characters_of, inputs)), Counter[str]()
        if self.waiting >= limits.MAX_WAITING_REQUESTS or (
            self._characters + characters > limits.MAX_WAITING_CHARACTERS
        ):
            raise Refusal(429, "The queue is full. Try again shortly.")
        kept = (shorten(sides, remarks) if shorten else sides for sides in inputs)
        request = _Request(plan(kept, choose, Unknowns(self._engine.model.tokenizer), remarks), remarks)
        self.waiting, self._characters = self.waiting + 1, self._characters + characters
        try:
            self._arrivals.put(request)
            return await asyncio.wrap_future(request.outcome)
        finally:
            request.wanted = False
            self.waiting, self._characters = self.waiting - 1, self._characters - characters

    def _work(self) -> None:
        turns: deque[_Request] = deque()
        expected, patient_until = 0, 0.0
        while True:
            patience = max(0, patient_until - monotonic()) if len(turns) < expected else 0
            try:
                request = self._arrivals.get(timeout=patience if turns else None)
            except Empty:
                started = monotonic()
                served = self._read_a_batch(turns)
                # Clients that have their answers tend to ask again, and the first few would waste a batch.
                expected = 0 if any(request.is_open for request in served) else len(served)
                patient_until = (now := monotonic()) + _PATIENCE * (now - started)
                turns = deque(request for request in turns if request.is_open)
                continue
            if request is None:
                return
            with _errors_go_to(request):
                request.advance()
                request.answer_what_is_read()
            turns.append(request)

    def _read_a_batch(self, turns: deque[_Request]) -> set[_Request]:
        """Gives the requests that took part."""
        parts, tokens, taking_part = list[Part](), 0, set[_Request]()
        while turns:
            request, part = turns[0], turns[0].upcoming
            if not (part and request.is_open):
                turns.popleft()
                continue
            if parts and tokens + part.tokens() > self._engine.batch_tokens:
                break
            turns.rotate(-1)
            taking_part.add(request)
            parts.append(part)
            tokens += part.tokens()
            with _errors_go_to(request):
                request.advance()
        if not parts:
            return taking_part
        with _errors_go_to(*taking_part):
            self._engine.read(parts)
            self._on_batch(tokens)
        for request in taking_part:
            if request.is_open:
                with _errors_go_to(request):
                    request.answer_what_is_read()
        return taking_part
