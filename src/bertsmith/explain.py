"""`explain`: a page with one input's prediction, the words that drove it, its tokens, masking and attention.

A word's influence is measured by leaving it out and running the model again (Li et al., 2016).
"""

import math
import re
from base64 import b64encode
from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from heapq import nlargest
from itertools import chain, pairwise
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bertsmith.checkpoint.folder import MASKED_WORD, NEXT_SENTENCE
from bertsmith.errors import InputError
from bertsmith.files.atomic import OutputFile
from bertsmith.inference.engine import Engine, Job
from bertsmith.inference.loaded import LoadedModel
from bertsmith.inputs import segments_of
from bertsmith.labels import bare_role, split_tag
from bertsmith.nn.attention import PlainAttention
from bertsmith.nn.batch import PackedBatch, pack
from bertsmith.nn.bert import Bert
from bertsmith.nn.layout import Layout
from bertsmith.notes import Counts, warn, warn_counts
from bertsmith.options import AnyPath, Input
from bertsmith.pretraining.masking import NO_LABEL, Masker
from bertsmith.report.page import Page, describe_network, render
from bertsmith.results import Guess
from bertsmith.tasks.predictor import Window, mask_pattern, softmax
from bertsmith.tasks.pretrained import MaskedWordHead, ids_with_masks
from bertsmith.tasks.rerankers import is_sentence_encoder
from bertsmith.tasks.similarity import Similarity
from bertsmith.tasks.task import Task
from bertsmith.text.spans import Spans
from bertsmith.text.template import even_cuts, truncate_lengths
from bertsmith.text.tokenizer import UNREADABLE, CountingTokenizer, Tokenizer, why_unreadable

_MAX_TOKENS = 5000
_SHOWN_TOKENS = 128  # the page holds every head's weight for every pair of these
_PAPER_MASK_RATE, _DRAWS, _SHOWN_DRAWS = 0.15, 400, 20
# Each span that is left out costs a pass over the whole input, so a long input has several words in each span.
_MAX_SPANS, _MAX_TARGETS, _LISTED_WORDS = 128, 12, 6
_LOG_ODDS = "log-odds"
# It stands for each character that is left out. Unicode keeps it for a program's own use.
_GAP = "\ufdd0"
# A gap, and the space before it unless the next word needs that.
_GAP_AND_SPACE = re.compile(rf"(?: ?{_GAP})+(?![\w{_GAP}])|{_GAP}+")

Content = dict[str, Any]  # variables of the template
Draw = dict[int, tuple[str, str]]  # by position: "masked", "replaced" or "kept", and the token that the model sees


def explain(
    model: LoadedModel,
    text: Input,
    pair: str | None = None,
    choices: Sequence[str] | None = None,
    output: AnyPath | None = None,
) -> Page:
    """Returns the page, and saves it in `output` if that is given."""
    others = {name: value for name, value in (("pair", pair), ("choices", choices)) if value is not None}
    texts = segments_of({**(text if isinstance(text, Mapping) else {"text": text}), **others})
    file = None if output is None else OutputFile.checked(output, (".html", ".htm"))
    tokenizer = model.tokenizer
    size = sum(map(len, tokenizer.pieces(texts)))
    if not 0 < size <= _MAX_TOKENS:
        raise InputError(
            f"explain takes a text of 1 to {_MAX_TOKENS:,} tokens, and this one has {size:,}. "
            "A sentence or two reads best."
        )

    # A sentence encoder predicts nothing for a single text.
    has_prediction = model.head and not (is_sentence_encoder(model.bert) and len(texts) == 1)
    content, segments, warnings = (_with_head if has_prediction else _without_head)(model, texts)

    room = tokenizer.template.room(min(_SHOWN_TOKENS, model.bert.positions), len(segments))
    lengths = truncate_lengths(list(map(len, segments)), room)
    if sum(lengths) < sum(map(len, segments)):
        warnings.append(f"The tokens and attention cover {sum(lengths)} of the input's {size:,} tokens, run alone.")
    for warning in warnings:
        warn(warning)
    excerpts = [_excerpt(ids, length, tokenizer.mask_id) for ids, length in zip(segments, lengths, strict=True)]
    window = Window.of(tokenizer.template, excerpts)
    is_readable = UNREADABLE not in warnings
    content |= _tokens_and_attention(model, window) | {
        "name": model.bert.name,
        "shape": describe_network(model.bert.network.config),
        "texts": texts,
        "warnings": warnings,
        "is_readable": is_readable,
        "guessed": _guess_each_token(model, window) if is_readable and MASKED_WORD in model.bert.heads else None,
    }
    page = render("explain.html", content)
    if file:
        with file.writing() as draft:
            draft.write(page.encode(errors="replace"))
    return page


def _predict(model: LoadedModel, texts: Sequence[str], task: str | None) -> Job:
    """Returns the finished job, whose windows and outputs the page needs too."""
    tokenizer = CountingTokenizer(model.tokenizer)
    counts = Counts()
    job = Job.encode(model.chooser(task)(texts), texts, tokenizer, counts)
    if job.skip_reason:
        raise InputError(f"{model.bert.name} has no prediction to explain. {job.skip_reason}")
    if task is None:  # `_without_head` has warned of unknown tokens
        tokenizer.warn()
    warn_counts(counts, "input")
    return next(model.engine.complete(iter([job])))


def _with_head(model: LoadedModel, texts: Sequence[str]) -> tuple[Content, list[list[int]], list[str]]:
    """Returns the content on a fine-tuned model's prediction, the token ids to show, and warnings."""
    job = _predict(model, texts, None)
    if not job.windows:
        raise InputError("The text has no word for the model to read.")
    task, prediction = job.predictor, job.prediction
    choice = None
    if isinstance(task, Task):
        content = _word_influences(model.engine, job, len(texts))
        content |= {"task": task.settings.task, "answer": task.describe(task.to_label(prediction), texts)}
        choice = prediction.get("choice")
    else:  # a sentence encoder picks among choices
        content = _word_influences(model.engine, job, 1)
        content |= {"answer": prediction["label"], "choices": zip(texts[1:], prediction["scores"], strict=True)}
    window = next(window for window in job.windows if window.part == (choice or 0))
    segments = model.tokenizer.template.unwrap(list(window.ids), window.first_length)
    which = "the first" if choice is None else "the one with the predicted choice"
    passes = len(job.windows)
    warning = f"The model reads this input in {passes:,} passes. The tokens and attention are those of {which}."
    return content, segments, [warning] if passes > 1 else []


def _without_head(model: LoadedModel, texts: Sequence[str]) -> tuple[Content, list[list[int]], list[str]]:
    """As `_with_head`, for a pre-trained model. It fills any masks, or else predicts the next sentence."""
    if len(texts) > 2:
        raise InputError(f"Choices are for the task choice or a sentence encoder. {model.bert.name} is neither.")
    tokenizer = model.tokenizer
    counting = CountingTokenizer(tokenizer)
    segments = [ids_with_masks(text, tokenizer, counting) for text in texts]
    counting.warn()
    content = {}
    has_mask = tokenizer.mask_id in chain(*segments)
    if has_mask and MASKED_WORD in model.bert.heads:
        content["masks"] = _predict(model, texts, "fill").prediction["masks"]
    if not has_mask and len(texts) == 2 and NEXT_SENTENCE in model.bert.heads:
        content["follows"] = _predict(model, texts, "next").prediction["scores"]["next"]
    # With no prediction to refuse, the tokens show a user why a text is unreadable.
    reasons = [why_unreadable(tokenizer, mask_pattern(tokenizer).sub(" ", text)) for text in texts]
    return content, segments, [UNREADABLE] if UNREADABLE in reasons else []


# The tokens, their masking and attention.


def _excerpt(ids: list[int], length: int, mask_id: int) -> list[int]:
    """Returns the first tokens, or those around the first mask."""
    middle = ids.index(mask_id) if mask_id in ids else 0
    start = max(0, min(middle - length // 2, len(ids) - length))
    return ids[start : start + length]


def _tokens_and_attention(model: LoadedModel, window: Window) -> Content:
    tokenizer = model.tokenizer
    batch = pack([window.ids], [window.first_length])
    ids = batch.ids.tolist()
    tokens = tokenizer.spelling.shown_sequence(ids)
    meanings = dict.fromkeys(tokenizer.template.ids, "ends a text")
    meanings |= dict.fromkeys(tokenizer.template.opening, "opens every input, and a classifier may read its vector")
    if tokenizer.unk_id is not None:
        meanings[tokenizer.unk_id] = "stands for a word or character that the vocabulary lacks"
    meanings[tokenizer.mask_id] = "hides a token for the model to guess"
    attention = attention_maps(model.stored.network.bert, batch).numpy()
    # A byte for each weight. The square root spends its steps on the small weights, which are most.
    packed = b64encode((np.sqrt(attention) * 255).round().astype(np.uint8).tobytes()).decode()
    return {
        "tokens": tokens,
        "ids": ids,
        "segments": batch.segments.tolist(),
        "holds_spaces": tokenizer.spelling.holds_spaces,
        "specials": {tokenizer.spelling.shown(index): meanings[index] for index in ids if index in meanings},
        "mask_rate": _PAPER_MASK_RATE,
        "data": {  # for the page's script
            "tokens": tokens,
            "examples": _masking_examples(tokenizer, batch, tokens),
            "layers": attention.shape[0],
            "heads": attention.shape[1],
            "attention": packed,
        },
    }


def _masking_examples(tokenizer: Tokenizer, batch: PackedBatch, tokens: list[str]) -> list[Draw]:
    """Returns draws of pre-training's own masker. The first is picked to show masked, replaced and kept tokens."""
    masker = Masker(tokenizer, _PAPER_MASK_RATE)
    generator = np.random.default_rng(0)
    draws: list[Draw] = [{} for _ in range(_DRAWS)]
    for draw in draws:
        masked = masker(batch, np.array([NO_LABEL]), generator)
        for row, truth in zip(masked.rows.tolist(), masked.targets.tolist(), strict=True):
            seen = int(masked.packed.ids[row])
            if seen == truth:
                draw[row] = ("kept", tokens[row])
            else:
                draw[row] = ("masked" if seen == tokenizer.mask_id else "replaced", tokenizer.spelling.shown(seen))

    def variety(draw: Draw) -> tuple[int, bool]:
        kinds = {kind for kind, _ in draw.values()}
        return len(kinds), "masked" in kinds

    return [max(draws, key=variety), *draws[: _SHOWN_DRAWS - 1]]


def _guess_each_token(model: LoadedModel, window: Window) -> list[tuple[int, float | None, list[Guess]]]:
    """Returns each token's position, its probability when masked (None for a typed mask), and the best guesses."""
    tokenizer = model.tokenizer
    head = MaskedWordHead(model.bert)
    rows = [row for row, index in enumerate(window.ids) if index not in tokenizer.template.ids]
    vectors = model.engine.run([head.mask(window, row, row + 1) for row in rows], model.bert.network.bert.encode)
    scores = head.score(torch.cat(vectors), [window.ids[row] for row in rows])
    return [
        (row, None if window.ids[row] == tokenizer.mask_id else math.exp(own), guesses)
        for row, (own, guesses) in zip(rows, scores, strict=True)
    ]


@dataclass
class _RecordingAttention(PlainAttention):
    """The fast kernels never hold the attention weights, so the plain formula is run."""

    recorded: list[Tensor] = field(default_factory=list)

    def weights(self, query: Tensor, key: Tensor, window: int | None, bias: Tensor | None) -> Tensor:
        weights = super().weights(query, key, window, bias)
        self.recorded.append(weights)
        return weights


@torch.no_grad()
def attention_maps(bert: Bert, text: PackedBatch) -> Tensor:
    """Returns the weights [layers, heads, T, T] of one text. A query's row sums to 1, or in a pruned head to 0."""
    ids, segments, positions = map(torch.from_numpy, (text.ids, text.segments, text.positions))
    recorded: list[Tensor] = []
    attention = partial(_RecordingAttention, torch.from_numpy(text.text_of_row), positions, recorded=recorded)
    deque(bert.eval().layers(Layout(ids, segments, positions, attention)), maxlen=0)
    maps = torch.zeros(len(bert.blocks), bert.config.num_attention_heads, len(ids), len(ids))
    for block, own_maps in zip(bert.block_list, maps, strict=True):
        if block.shape.heads:
            own_maps[list(block.shape.heads)] = recorded.pop(0)
    return maps


# Which words drove the prediction.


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
    effect: float | None = None  # how far the target's score drops without it. None between words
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


def _word_influences(engine: Engine, job: Job, shown_texts: int) -> Content:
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
    for target, (whole, *occluded) in zip(targets, zip(*scores, strict=True), strict=True):
        effects = {span: _mean_drop(whole, other) for span, other in zip(spans, occluded, strict=True)}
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
    """Returns the targets by the prediction's keys, so a new task with the same keys is explained too."""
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
    title = f"{name} ({scores[key]:.1%}{comment})"
    return _Target(title, lambda job: {0: _log_odds(job.prediction["scores"][key])})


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
        """The log-odds of the start and of the end, in their best window. For no answer, in its worst."""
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
