"""Which words drove an answer: each is left out in turn, and the model is asked again (Li et al., 2016)."""

import re
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from statistics import fmean
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from bertsmith.explain.page import Influence, Stretch
from bertsmith.indexing import Ints
from bertsmith.inference.engine import Engine
from bertsmith.nn.batch import PackedBatch
from bertsmith.tasks.protocol import Predictor, Stepwise, Window, stepwise
from bertsmith.tasks.task import LOG_ODDS, Claim, Outcome
from bertsmith.text.readability import CountingTokenizer
from bertsmith.text.spans import Spans
from bertsmith.text.template import even_cuts
from bertsmith.text.tokenizer import Tokenizer

# Each stretch costs a pass over the whole input, so a long one is left out several words at a time.
_MOST_STRETCHES, _MOST_CLAIMS = 128, 12
# It stands for each character that is left out. Unicode keeps it for a program's own use.
_GAP = "\ufdd0"
# A gap, and the space before it unless the next word needs that.
_GAP_AND_SPACE = re.compile(rf"(?: ?{_GAP})+(?![\w{_GAP}])|{_GAP}+")


class _Place(NamedTuple):
    side: int
    start: int
    end: int


def _words(tokenizer: Tokenizer, side: int, text: str) -> list[_Place]:
    return [_Place(side, word.start, word.end) for word in tokenizer.spans(text).words()]


def _without(sides: Sequence[str], place: _Place, filler: str) -> list[str]:
    """The filler takes the place of each character, so an entity or an answer keeps its offsets."""
    side, start, end = place
    return [*sides[:side], sides[side][:start] + filler * (end - start) + sides[side][end:], *sides[side + 1 :]]


class _GapSkipper(CountingTokenizer):
    """A tokenizer that reads a text as if its gaps were not there, for a vocabulary in which spaces make tokens."""

    def pieces(self, texts: Sequence[str]) -> list[list[int]]:
        return super().pieces([_GAP_AND_SPACE.sub("", text) for text in texts])

    def spans(self, text: str) -> Spans:
        skipped = {place for gap in _GAP_AND_SPACE.finditer(text) for place in range(*gap.span())}
        kept = [place for place in range(len(text) + 1) if place not in skipped]
        spans = super().spans(_GAP_AND_SPACE.sub("", text))
        offsets = [(kept[start], kept[end - 1] + 1 if start < end else kept[start]) for start, end in spans.offsets]
        return replace(spans, offsets=offsets)


@dataclass(frozen=True)
class _Weighing:
    """A predictor that reads as the task does, and answers with the strengths of some claims."""

    task: Predictor
    tokenizer: Tokenizer
    claims: list[Claim]
    takes_pieces: ClassVar[bool] = False

    def outputs(self, batch: PackedBatch, rows: Ints | None) -> Tensor:
        return self.task.outputs(batch, rows)

    def windows(self, sides: Sequence[str], tokenizer: CountingTokenizer, remarks: Counter[str]) -> list[Window]:
        if self.tokenizer.spelling.holds_spaces:
            tokenizer = _GapSkipper(self.tokenizer, names_culprits=False)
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


def influences(
    task: Predictor, engine: Engine, sides: Sequence[str], claims: list[Claim], weighed_sides: int
) -> dict[str, Any]:
    """Only the words of the first `weighed_sides` sides are left out, and only those sides are shown."""
    tokenizer, texts = engine.model.tokenizer, sides[:weighed_sides]
    words = [_words(tokenizer, side, text) for side, text in enumerate(texts)]
    at_once = max(1, -(-sum(map(len, words)) // _MOST_STRETCHES))
    places = [
        own[first]._replace(end=own[after - 1].end)
        for own in words
        if own
        for first, after in pairwise(even_cuts(0, len(own), at_once))
    ]
    shown = []
    if weighed := claims[:_MOST_CLAIMS]:
        filler = _GAP if tokenizer.spelling.holds_spaces else " "
        inputs = [sides, *(_without(sides, place, filler) for place in places)]
        whole, *lacking = engine.ask(inputs, _Weighing(task, tokenizer, weighed))
        for n, claim in enumerate(weighed):
            effects = {place: _loss(whole[n], other[n]) for place, other in zip(places, lacking, strict=True)}
            # A value has no scale of its own, so a tenth of it counts as much.
            size = max(map(abs, whole[n].values()), default=0)
            strong_effect = 1.0 if claim.unit == LOG_ODDS else size / 10
            shown.append(Influence(claim.name, claim.unit, _stretches(texts, effects, claim.span), strong_effect))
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
