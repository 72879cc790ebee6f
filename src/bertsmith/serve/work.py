"""One request's inputs on their way through the model, in steps short enough to take turns with others."""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any
from urllib.parse import quote

from bertsmith.data.inputs import unused_keys
from bertsmith.inference.engine import Choose, Job, Steps
from bertsmith.serve.bodies import checked_inputs
from bertsmith.serve.limits import characters_of
from bertsmith.text.counting import CountingTokenizer
from bertsmith.text.tokenizer import Tokenizer

# Enough is tokenized ahead to fill several batches.
_TOKENS_AHEAD = 8192
_UNUSED_KEYS = "with keys that were not read"
_UNKNOWN_TOKENS = "with words or characters that the vocabulary lacks"
_NAMED_KEYS = 5
_KEY_CHARACTERS = 30


class Work:
    def __init__(self, given: Any, tokenizer: Tokenizer) -> None:
        """`given` is one input or a list of them, as the client sent it."""
        self._tokenizer = tokenizer
        self.inputs = checked_inputs(given)
        self.characters = sum(map(characters_of, self.inputs))
        self.tokens = 0
        self.remarks = Counter[str]()
        self._unused_keys: dict[str, None] = {}
        for one in given if isinstance(given, list) else [given]:
            if keys := unused_keys(one):
                self.remarks[_UNUSED_KEYS] += 1
                self._unused_keys |= dict.fromkeys(keys[:_NAMED_KEYS])

    def answering(self, choose: Choose, take: Callable[[Any], None]) -> Steps[None]:
        """Hands each answer to `take`, in order, and keeps none."""
        tokenizer = CountingTokenizer(self._tokenizer, names_culprits=False)
        jobs: list[Job] = []
        ahead = 0
        for sides in self.inputs:
            if jobs:
                yield []
            predictor = choose(sides)
            unknown_before = tokenizer.unknown_tokens
            jobs.append(Job(predictor, sides, predictor.windows(sides, tokenizer, self.remarks)))
            self.remarks[_UNKNOWN_TOKENS] += tokenizer.unknown_tokens > unknown_before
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
        """The text of a header, so the client's keys are escaped as in a URL."""
        named = list(self._unused_keys)[:_NAMED_KEYS]
        keys = ", ".join(quote(key[:_KEY_CHARACTERS], errors="replace") for key in named)
        return "; ".join(
            f"{count} {remark} ({keys})" if remark == _UNUSED_KEYS else f"{count} {remark}"
            for remark, count in (+self.remarks).items()
        )
