"""Many requests, one thread that computes. Their windows take turns, so a large request holds up no small one."""

import asyncio
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from queue import SimpleQueue
from threading import Thread
from typing import Any, NamedTuple

from bertsmith.inference.engine import Choose, Engine, Job, Part, plan
from bertsmith.serve import limits
from bertsmith.serve.limits import Refusal
from bertsmith.text.unknowns import Unknowns


class Answered(NamedTuple):
    answers: list[Any]
    tokens: int
    remarks: Counter[str]


@dataclass(eq=False)
class _Request:
    inputs: list[Sequence[str]]
    choose: Choose
    outcome: Future[Answered] = field(default_factory=Future)
    remarks: Counter[str] = field(default_factory=Counter)
    jobs: list[Job] = field(default_factory=list)
    unread: deque[Part] = field(default_factory=deque)

    def start(self, encoder: Unknowns) -> None:
        self.jobs = list(plan(self.inputs, self.choose, encoder, self.remarks))
        self.unread.extend(part for job in self.jobs for part in job.parts())

    def finish(self) -> None:
        answers = [job.answer() for job in self.jobs]
        self.outcome.set_result(Answered(answers, sum(job.tokens for job in self.jobs), +self.remarks))


@contextmanager
def _errors_go_to(*requests: _Request) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        for request in requests:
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

    async def ask(self, inputs: list[Sequence[str]], choose: Choose) -> Answered:
        characters = sum(len(side) for sides in inputs for side in sides)
        if self.waiting >= limits.MAX_WAITING_REQUESTS or (
            self._characters + characters > limits.MAX_WAITING_CHARACTERS
        ):
            raise Refusal(429, "The queue is full. Try again shortly.")
        request = _Request(inputs, choose)
        request.outcome.set_running_or_notify_cancel()  # so that the thread can always deliver it
        self.waiting, self._characters = self.waiting + 1, self._characters + characters
        try:
            self._arrivals.put(request)
            return await asyncio.wrap_future(request.outcome)
        finally:
            self.waiting, self._characters = self.waiting - 1, self._characters - characters

    def _work(self) -> None:
        turns: deque[_Request] = deque()
        while True:
            if turns and self._arrivals.empty():
                self._read_a_batch(turns)
                continue
            if (request := self._arrivals.get()) is None:
                return
            with _errors_go_to(request):
                request.start(Unknowns(self._engine.model.tokenizer))
                if request.unread:
                    turns.append(request)
                else:
                    request.finish()

    def _read_a_batch(self, turns: deque[_Request]) -> None:
        parts, tokens, taking_part = list[Part](), 0, set[_Request]()
        while turns and (not parts or tokens + len(turns[0].unread[0].window.ids) <= self._engine.batch_tokens):
            request = turns.popleft()
            taking_part.add(request)
            parts.append(request.unread.popleft())
            tokens += len(parts[-1].window.ids)
            if request.unread:
                turns.append(request)
        with _errors_go_to(*taking_part):
            self._engine.read(parts)
            self._on_batch(tokens)
        for request in taking_part:
            if request.outcome.done():
                if request.unread:
                    turns.remove(request)
            elif not request.unread:
                with _errors_go_to(request):
                    request.finish()
