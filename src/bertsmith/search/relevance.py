"""How well a text answers a query. `Model.rerank`, `search --rerank` and the server all rank by this."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
from torch import Tensor

from bertsmith.checkpoint.folder import TrainedBert
from bertsmith.errors import InputError
from bertsmith.search.nearest import window_scores
from bertsmith.search.scoring import SearchEncoder
from bertsmith.task_table import gives_embeddings
from bertsmith.tasks.protocol import Abstaining, Window
from bertsmith.tasks.rerankers import is_reranker, logit_weights
from bertsmith.tasks.task import Task, WholeText, task_of
from bertsmith.tasks.text_options import PLAIN, TextOptions
from bertsmith.text.readability import CountingTokenizer
from bertsmith.text.template import paired_cuts


class Score(NamedTuple):
    """A text scores by its best window."""

    raw: float  # a cross-encoder's logit, or a sentence encoder's similarity
    shown: float  # the logit's sigmoid, or the similarity again
    window: int
    reason: str | None = None  # why the text has no score, and so comes last

    def given(self, raw: bool) -> float | None:
        if self.reason:
            return None
        return self.raw if raw else self.shown


def best_first(scores: Sequence[Score]) -> list[int]:
    """By the raw scores, because the sigmoid rounds large ones to the same number."""
    return sorted(range(len(scores)), key=lambda index: -scores[index].raw)


def is_sentence_encoder(model: TrainedBert) -> bool:
    return model.own_head is not None and gives_embeddings(model.own_head.settings.task)


def is_cross_encoder(model: TrainedBert) -> bool:
    return model.own_head is not None and logit_weights(model.own_head.settings) is not None


def refuse_reranker(model: TrainedBert) -> None:
    """Wherever vectors are asked for. A reranker's are alike for any two texts."""
    if model.own_head and is_reranker(model.own_head.settings):
        raise InputError(
            f"{model.name} is a reranker: it scores pairs, and gives no vectors that are fit for use. "
            "Embed with a sentence encoder, such as sentence-transformers/all-MiniLM-L6-v2."
        )


class _Scoring(Abstaining):
    def no_answer(self, reason: str) -> Score:
        return Score(-math.inf, -math.inf, 0, reason)


class CrossEncoderRelevance(_Scoring):
    """Reads the query and the text together. A prompt goes in front of the query."""

    takes_pieces: ClassVar[bool] = True

    def __init__(self, task: WholeText, weights: list[float]) -> None:
        self._task = task
        self._weights = np.array(weights)
        self.outputs = task.outputs

    def windows(self, sides: Sequence[str], tokenizer: CountingTokenizer, remarks: Counter[str]) -> list[Window]:
        return self._task.windows(sides, tokenizer, remarks)

    def read(self, vectors: Tensor) -> Any:
        return self._task.read(vectors)

    def answer(self, sides: Sequence[str], windows: list[Window], readings: list[Any]) -> Score:
        logits = np.concatenate(readings) @ self._weights
        best = int(logits.argmax())
        sigmoid = np.exp(-np.logaddexp(0, -logits[best]))
        return Score(float(logits[best]), float(sigmoid), best)

    def passage(self, query: str, text: str, window: int) -> tuple[int, int]:
        """Where in the text one of the pair's windows starts and ends."""
        tokenizer = self._task.tokenizer
        prompt, sides = self._task.prepare([query, text], CountingTokenizer(tokenizer, False), Counter())
        room = tokenizer.template.room(self._task.settings.length, 2) - len(prompt)
        _, cut = paired_cuts(list(map(len, sides)), room)[window]
        first, last, _ = cut.indices(len(sides[1]))
        if last - first == len(sides[1]):
            return 0, len(text)
        start, end = tokenizer.spans(text).characters(first, last)
        return start, len(text) if last == len(sides[1]) else end


class EncoderRelevance(_Scoring):
    """Embeds the query and the text apart, as `search` does."""

    takes_pieces: ClassVar[bool] = True

    def __init__(self, encoder: SearchEncoder) -> None:
        self._encoder = encoder
        self.outputs = encoder.queries.outputs

    def windows(self, sides: Sequence[str], tokenizer: CountingTokenizer, remarks: Counter[str]) -> list[Window]:
        of_texts: Counter[str] = Counter()
        windows = self._encoder.queries.windows(sides[:1], tokenizer, of_texts)
        windows += [
            window._replace(part=1) for window in self._encoder.documents.windows(sides[1:], tokenizer, of_texts)
        ]
        remarks.update((+of_texts).keys())  # once for the pair
        return windows

    def read(self, vectors: Tensor) -> Any:
        return self._encoder.queries.read(vectors)

    def answer(self, sides: Sequence[str], windows: list[Window], readings: list[Any]) -> Score:
        encoder = self._encoder
        second = next(index for index, window in enumerate(windows) if window.part)
        query = encoder.scaled(encoder.queries.answer((), [], readings[:second])[None])
        (scores,) = window_scores(query, encoder.documents.answer((), [], readings[second:]), encoder.similarity)
        best = int(scores.argmax())
        return Score(float(scores[best]), float(scores[best]), best)

    def passage(self, query: str, text: str, window: int) -> tuple[int, int]:
        return self._encoder.passage(text, window)


Relevance = CrossEncoderRelevance | EncoderRelevance


def relevance_of(model: TrainedBert, options: TextOptions = PLAIN, task: Task | None = None) -> Relevance:
    """`task` is the model's own. Those that are made from one can share a batch."""
    if is_sentence_encoder(model):
        return EncoderRelevance(SearchEncoder(model, replace(options, query_only=True)))
    head = model.own_head
    weights = logit_weights(head.settings) if head else None
    if weights is None:
        raise InputError(
            f"{model.name} cannot rank. That takes a model that gives a pair a number, a similarity, "
            "or one of the labels 0 and 1."
        )
    cross_encoder = (task or task_of(model)).with_options(options)
    assert isinstance(cross_encoder, WholeText)
    return CrossEncoderRelevance(cross_encoder, weights)
