"""Which words drove a prediction: each is left out in turn, and the model is run again (Li et al., 2016)."""

import math
import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from heapq import nlargest
from itertools import pairwise
from statistics import fmean
from typing import Any, NamedTuple

from bertsmith.inference.engine import Engine, Job
from bertsmith.labels import bare_role, split_tag
from bertsmith.notes import Counts
from bertsmith.tasks.similarity import Similarity
from bertsmith.tasks.task import Task, softmax
from bertsmith.text.spans import Spans
from bertsmith.text.template import even_cuts
from bertsmith.text.tokenizer import CountingTokenizer

# Each span that is left out costs a pass over the whole input, so a long input has several words in each span.
_MAX_SPANS, _MAX_TARGETS, _LISTED_WORDS = 128, 12, 6
_LOG_ODDS = "log-odds"
# It stands for each character that is left out. Unicode keeps it for a program's own use.
_GAP = "\ufdd0"
# A gap, and the space before it unless the next word needs that.
_GAP_AND_SPACE = re.compile(rf"(?: ?{_GAP})+(?![\w{_GAP}])|{_GAP}+")


class _Span(NamedTuple):
    text: int  # which of the input's texts
    start: int
    end: int


class _Target(NamedTuple):
    """A part of a prediction that is explained, such as one label or one entity."""

    name: str
    # How strongly a finished job supports each piece of the target. A piece is missing if its words are left out.
    scores: Callable[[Job], dict[Hashable, float]]
    unit: str = _LOG_ODDS
    span: _Span | None = None  # of an entity or an answer


class Fragment(NamedTuple):
    text: str
    effect: float | None = None  # what the target's score loses without it. What lies between words has none
    in_target: bool = False  # whether it is part of the entity or the answer


class Influence(NamedTuple):
    """What the page shows for one target."""

    target: str
    unit: str
    texts: list[list[Fragment]]
    strongest: list[Fragment]
    strong_effect: float  # if all effects are weaker, the colours are pale

    @property
    def full_colour(self) -> float:
        return max([self.strong_effect, *(abs(fragment.effect or 0) for fragment in self.strongest)])


def word_influences(engine: Engine, job: Job, shown_texts: int) -> dict[str, Any]:
    """Returns the page's content for a finished job. Words are left out of its first `shown_texts` texts."""
    tokenizer = engine.model.tokenizer
    texts = job.texts[:shown_texts]
    words = [list(tokenizer.spans(text).words()) for text in texts]
    words_at_once = max(1, math.ceil(sum(map(len, words)) / _MAX_SPANS))
    spans = [
        _Span(number, own[first].start, own[after - 1].end)
        for number, own in enumerate(words)
        if own
        for first, after in pairwise(even_cuts(0, len(own), words_at_once))
    ]
    all_targets = _targets(job)
    targets = all_targets[:_MAX_TARGETS]

    # Each left-out character is replaced, so that an entity or an answer keeps its offsets.
    filler, reader = (_GAP, _GapSkipper) if tokenizer.spelling.holds_spaces else (" ", CountingTokenizer)
    counting = reader(tokenizer, False)
    inputs = [job.texts, *(_blank_out(job.texts, span, filler) for span in spans)] if targets else []
    jobs = (Job(job.predictor, given, job.predictor.encode(given, counting, Counts())) for given in inputs)
    scores = [[target.scores(done) for target in targets] for done in engine.complete(jobs)]

    influences = []
    for target, (whole, *lacking) in zip(targets, zip(*scores, strict=True), strict=True):
        effects = {span: _mean_drop(whole, other) for span, other in zip(spans, lacking, strict=True)}
        fragments = _fragments(texts, effects, target.span)
        with_effect = (fragment for of_text in fragments for fragment in of_text if fragment.effect)
        strongest = nlargest(_LISTED_WORDS, with_effect, lambda fragment: abs(fragment.effect or 0))
        # A value has no scale of its own, so a tenth of it counts as a strong effect.
        strong_effect = 1.0 if target.unit == _LOG_ODDS else max(map(abs, whole.values())) / 10
        influences.append(Influence(target.name, target.unit, fragments, strongest, strong_effect))
    return {
        "influences": influences,
        "words_at_once": words_at_once,
        "targets_left_out": len(all_targets) - len(targets),
        "has_spans": any(target.span for target in targets),
    }


def _targets(job: Job) -> list[_Target]:
    """Goes by the prediction's keys, so a new task with the same keys is explained too."""
    task = job.predictor
    match job.prediction:
        case {"entities": entities} if isinstance(task, Task):
            return [_entity_target(entity, task.settings.labels) for entity in entities]
        case {"answer": _}:
            return [_answer_target(job.prediction)]
        case {"labels": labels, "scores": scores}:
            if labels:
                return [_label_target(label, label, scores) for label in labels]
            best = max(scores, key=scores.get)
            return [_label_target(best, best, scores, ", too low to be predicted")]
        case {"choice": choice, "scores": scores}:
            return [_label_target(job.texts[1 + choice], choice, scores)]
        case {"label": label, "scores": scores}:
            return [_label_target(label, label, scores)]
        case {"value": value} if isinstance(task, Task):
            return [_Target(task.describe(value, job.texts), lambda job: {0: job.prediction["value"]}, "the value")]
        case {"similarity": value} if isinstance(task, Similarity):
            unit = f"the {task.embed.pooling.similarity} similarity"
            return [_Target(f"similarity {value:.3f}", lambda job: {0: job.prediction["similarity"]}, unit)]
    return []


def _label_target(name: str, key: str | int, scores: Any, comment: str = "") -> _Target:
    return _Target(
        f"{name} ({scores[key]:.1%}{comment})", lambda job: {0: _log_odds(job.prediction["scores"][key])}
    )


def _entity_target(entity: dict[str, Any], tags: Sequence[str]) -> _Target:
    def scores(job: Job) -> dict[Hashable, float]:
        """The log-odds that each of the entity's words has its label, whatever the entity's bounds."""
        return {
            place: _log_odds(softmax(row)[own_tags].sum())
            for window, logits in zip(job.windows, job.outputs, strict=True)
            for place, row in zip(window.offsets, logits, strict=True)
            if entity["start"] <= place[0] < entity["end"]
        }

    bare = bare_role(tags)
    own_tags = [index for index, tag in enumerate(tags) if split_tag(tag, bare)[1] == entity["label"]]
    name = f"{entity['text']} is {entity['label']} ({entity['score']:.1%})"
    return _Target(name, scores, span=_Span(0, entity["start"], entity["end"]))


def _answer_target(prediction: dict[str, Any]) -> _Target:
    answer = prediction["answer"]
    edges = prediction["start"], prediction["end"]

    def scores(job: Job) -> dict[Hashable, float]:
        """The log-odds of the start and of the end, in the surest window. For no answer, in the least sure."""
        found: dict[Hashable, list[float]] = {}
        for window, logits in zip(job.windows, job.outputs, strict=True):
            for edge, probabilities in enumerate(softmax(logits.T)):
                for row, place in enumerate([(None, None), *window.offsets] if window.offsets else ()):
                    if place[edge] == edges[edge]:
                        found.setdefault(edge, []).append(_log_odds(probabilities[row]))
        return {edge: (max if answer else min)(values) for edge, values in found.items()}

    name = f"{answer or 'no answer'} ({prediction['score']:.1%})"
    return _Target(name, scores, span=_Span(1, *edges) if answer else None)


def _log_odds(probability: float) -> float:
    return math.log(max(probability, 1e-15) / max(1 - probability, 1e-15))


def _blank_out(texts: Sequence[str], span: _Span, filler: str) -> list[str]:
    number, start, end = span
    changed = list(texts)
    changed[number] = texts[number][:start] + filler * (end - start) + texts[number][end:]
    return changed


class _GapSkipper(CountingTokenizer):
    """Tokenizes a text as if its gaps were not there. It is for a vocabulary in which spaces make tokens."""

    def pieces(self, texts: Sequence[str]) -> list[list[int]]:
        return super().pieces([_GAP_AND_SPACE.sub("", text) for text in texts])

    def spans(self, text: str) -> Spans:
        skipped = {index for gap in _GAP_AND_SPACE.finditer(text) for index in range(*gap.span())}
        kept = [index for index in range(len(text) + 1) if index not in skipped]
        spans = super().spans(_GAP_AND_SPACE.sub("", text))
        offsets = [(kept[start], kept[end - 1] + 1 if start < end else kept[start]) for start, end in spans.offsets]
        return replace(spans, offsets=offsets)


def _mean_drop(before: dict[Hashable, float], after: dict[Hashable, float]) -> float | None:
    drops = [before[piece] - after[piece] for piece in before if piece in after]
    return fmean(drops) if drops else None


def _fragments(
    texts: Sequence[str], effects: dict[_Span, float | None], target: _Span | None
) -> list[list[Fragment]]:
    """Cuts each text, as it was given, into its words with their effects and what lies between them."""
    fragments: list[list[Fragment]] = [[] for _ in texts]
    done = [0] * len(texts)
    for (number, start, end), effect in effects.items():
        text = texts[number]
        start = max(start, done[number])  # one character can be normalised into two words
        in_target = target is not None and number == target.text and start < target.end and end > target.start
        fragments[number] += [Fragment(text[done[number] : start]), Fragment(text[start:end], effect, in_target)]
        done[number] = end
    return [[*own, Fragment(text[end:])] for own, text, end in zip(fragments, texts, done, strict=True)]
