"""Which words drove an answer: each is left out in turn, and the model is asked again (Li et al., 2016)."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from statistics import fmean
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from bertsmith.indexing import Ints
from bertsmith.inference.engine import Engine
from bertsmith.nn.batch import PackedBatch
from bertsmith.report.explanation_page import Influence, Stretch
from bertsmith.tasks.claims import Claim, Outcome
from bertsmith.tasks.protocol import Stepwise, Window, stepwise
from bertsmith.tasks.supervised.task import Task
from bertsmith.text.counting import CountingTokenizer
from bertsmith.text.windows import even_cuts

# Each stretch costs a pass over the whole input, so a long one is left out several words at a time.
_MOST_STRETCHES, _MOST_CLAIMS = 128, 12


class _Place(NamedTuple):
    side: int
    start: int
    end: int


def _words(task: Task, side: int, text: str) -> list[_Place]:
    spans = task.tokenizer.spans(text)
    words = groupby(zip(spans.word_ids, spans.offsets, strict=True), lambda token: token[0])
    places = ([offsets for _, offsets in tokens] for _, tokens in words)
    return [_Place(side, tokens[0][0], tokens[-1][1]) for tokens in places]


def _without(sides: Sequence[str], place: _Place) -> list[str]:
    """Spaces take its place, so an entity or an answer keeps its offsets."""
    side, start, end = place
    return [*sides[:side], sides[side][:start] + " " * (end - start) + sides[side][end:], *sides[side + 1 :]]


@dataclass(frozen=True)
class _Weighing:
    """A predictor that reads as the task does, and answers with the strengths of some claims."""

    task: Task
    claims: list[Claim]
    takes_pieces: ClassVar[bool] = False

    def outputs(self, batch: PackedBatch, rows: Ints | None) -> Tensor:
        return self.task.outputs(batch, rows)

    def windows(self, sides: Sequence[str], tokenizer: CountingTokenizer, remarks: Counter[str]) -> list[Window]:
        return self.task.windows(sides, tokenizer, remarks)

    def read(self, vectors: Tensor) -> Any:
        return self.task.read(vectors)

    def answer(
        self, sides: Sequence[str], windows: list[Window], readings: list[Any]
    ) -> Stepwise[list[dict[Hashable, float]]]:
        answer = yield from stepwise(self.task.answer(sides, windows, readings))
        outcome = Outcome(answer, windows, readings)
        return [claim.strengths(outcome) for claim in self.claims]


def _loss(before: dict[Hashable, float], after: dict[Hashable, float]) -> float | None:
    losses = [before[part] - after[part] for part in before if part in after]
    return fmean(losses) if losses else None


def influences(task: Task, engine: Engine, sides: Sequence[str], answer: dict[str, Any]) -> dict[str, Any]:
    words = [_words(task, side, text) for side, text in enumerate(sides)]
    at_once = max(1, -(-sum(map(len, words)) // _MOST_STRETCHES))
    places = [
        own[first]._replace(end=own[after - 1].end)
        for own in words
        if own
        for first, after in pairwise(even_cuts(0, len(own), at_once))
    ]
    claims, shown = task.claims(sides, answer), []
    if weighed := claims[:_MOST_CLAIMS]:
        whole, *lacking = engine.ask(
            [sides, *(_without(sides, place) for place in places)], _Weighing(task, weighed)
        )
        for n, claim in enumerate(weighed):
            effects = {place: _loss(whole[n], other[n]) for place, other in zip(places, lacking, strict=True)}
            shown.append(Influence(claim.name, claim.unit, _stretches(sides, effects, claim.span)))
    return {"influences": shown, "words_at_once": at_once, "claims_left_out": len(claims) - len(shown)}


def _stretches(
    sides: Sequence[str], effects: dict[_Place, float | None], span: tuple[int, int, int] | None
) -> list[list[Stretch]]:
    """Each side whole, as it was given: its words with their effects, and what stands between them."""
    result: list[list[Stretch]] = [[] for _ in sides]
    done = [0] * len(sides)
    for (side, start, end), effect in effects.items():
        start = max(start, done[side])  # one character can be normalised into two words
        named = span is not None and side == span[0] and start < span[2] and end > span[1]
        result[side] += [Stretch(sides[side][done[side] : start]), Stretch(sides[side][start:end], effect, named)]
        done[side] = end
    return [[*own, Stretch(text[end:])] for own, text, end in zip(result, sides, done, strict=True)]
