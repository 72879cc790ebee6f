"""One request's inputs on their way through the model, in steps short enough to take turns with others."""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

from bertsmith.errors import InputError
from bertsmith.inference.engine import Choose, Job, Steps
from bertsmith.serve.bodies import checked_inputs
from bertsmith.serve.limits import characters_of
from bertsmith.text.counting import CountingTokenizer
from bertsmith.text.readability import BLANK
from bertsmith.text.tokenizer import Tokenizer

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
