"""How relevant a text is to a query, by a bi-encoder or a cross-encoder. A long text scores by its best window.

Searching, `Model.rerank` and the server's /rerank all score through these, so they agree.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from bertsmith.checkpoint.folder import TrainedBert
from bertsmith.errors import InputError
from bertsmith.inference.engine import Engine
from bertsmith.notes import Counts, option, warn
from bertsmith.search.ranking import Floats, window_scores
from bertsmith.tasks.embed import Embed, encode_pair, unit
from bertsmith.tasks.predictor import PLAIN, Predictor, TextOptions, Window
from bertsmith.tasks.task import SequenceTask, is_cross_encoder, is_sentence_encoder, logit_weights, task_of
from bertsmith.text.readability import CountingTokenizer
from bertsmith.text.template import even_cuts, paired_cuts


class Score(NamedTuple):
    raw: float  # a cross-encoder's logit, or a bi-encoder's similarity
    shown: float  # the logit's sigmoid, or the similarity again
    window: int  # the text's best
    reason: str | None = None  # why the text has no score

    def value(self, raw: bool) -> float | None:
        if self.reason:
            return None
        return self.raw if raw else self.shown


def best_first(scores: Sequence[Score]) -> list[int]:
    """Sorts the indices by the raw scores, because the sigmoid rounds large logits to the same number."""
    return sorted(range(len(scores)), key=lambda index: -scores[index].raw)


class _PairScorer(Predictor):
    """Predicts a `Score` for a query and a text."""

    def null_prediction(self, reason: str) -> Score:
        return Score(-math.inf, -math.inf, 0, reason)


class CrossEncoder(_PairScorer):
    """Reads the query and the text together. A prompt goes in front of the query."""

    def __init__(self, task: SequenceTask, logit_weights: list[float]) -> None:
        self._task = task
        self._logit_weights = np.array(logit_weights)
        self.forward = task.forward

    def encode(self, texts: Sequence[str], tokenizer: CountingTokenizer, counts: Counts) -> list[Window]:
        return self._task.encode(texts, tokenizer, counts)

    def decode(self, texts: Sequence[str], windows: list[Window], outputs: list[Any]) -> Score:
        logits = np.concatenate(outputs) @ self._logit_weights
        best = int(logits.argmax())
        sigmoid = np.exp(-np.logaddexp(0, -logits[best]))
        return Score(float(logits[best]), float(sigmoid), best)

    def window_span(self, query: str, text: str, window: int) -> tuple[int, int]:
        """Returns the characters of `text` at which one of the pair's windows starts and ends."""
        tokenizer = self._task.tokenizer
        prompt_ids, (query_ids, ids) = self._task.prepare(
            [query, text], CountingTokenizer(tokenizer, False), Counts()
        )
        room = tokenizer.template.room(self._task.settings.length, 2) - len(prompt_ids)
        _, cut = paired_cuts([len(query_ids), len(ids)], room)[window]
        first, last, _ = cut.indices(len(ids))
        if last - first == len(ids):
            return 0, len(text)
        start, end = tokenizer.spans(text).characters(first, last)
        return start, len(text) if last == len(ids) else end


class _EmbedWindows(Embed):
    """Predicts [W, D] for a text: a vector for each window, where `Embed` pools them into one."""

    as_units = False

    def texts_to_check(self, texts: Sequence[str]) -> Sequence[str]:
        return ()

    def decode(self, texts: Sequence[str], windows: list[Window], outputs: list[Any]) -> Floats:
        vectors = np.stack([self.pool([output]) for output in outputs])
        return unit(vectors) if self.as_units else vectors


class BiEncoder(_PairScorer):
    """A sentence encoder, which embeds apart a query and each window of a document."""

    def __init__(
        self, model: TrainedBert, options: TextOptions = PLAIN, document_prompt: str | None = None
    ) -> None:
        """The prompt of `options` is for queries. Both prompts default to those that the model declares."""
        if not isinstance(document_prompt, str | None):
            raise InputError(f"{option('document_prompt')} must be a string, not {repr(document_prompt)[:60]}.")
        pooling = model.pooling()
        if options.prompt is None and options.prompt_name is None:
            options = replace(options, prompt=pooling.prompts.for_queries)
        if document_prompt is None:
            document_prompt = pooling.prompts.for_documents
        self._tokenizer = model.tokenizer
        self.similarity = pooling.similarity
        self.queries = Embed(model, options)
        self.documents = _EmbedWindows(model, replace(options, prompt=document_prompt, prompt_name=None))
        self.documents.as_units = self.similarity == "cosine"
        self.forward = self.queries.forward
        # All that a document's vectors depend on, beside the model.
        self.document_settings = [self.documents.length, document_prompt, options.truncate, options.keep_end]

    def embed_queries(self, texts: Iterable[str], engine: Engine) -> Floats:
        row = np.dtype((np.float32, (self.queries.width,)))
        return self._normalize(np.fromiter(engine.predict(zip(texts), self.queries), row))

    def _normalize(self, queries: Floats) -> Floats:
        return unit(queries) if self.similarity == "cosine" else queries

    def encode(self, texts: Sequence[str], tokenizer: CountingTokenizer, counts: Counts) -> list[Window]:
        return encode_pair(self.queries, self.documents, texts, tokenizer, counts)

    def reduce(self, outputs: Tensor) -> Any:
        return self.queries.reduce(outputs)

    def decode(self, texts: Sequence[str], windows: list[Window], outputs: list[Any]) -> Score:
        query_windows = sum(window.part == 0 for window in windows)
        query = self._normalize(self.queries.pool(outputs[:query_windows])[None])
        (scores,) = window_scores(query, self.documents.decode((), [], outputs[query_windows:]), self.similarity)
        best = int(scores.argmax())
        return Score(float(scores[best]), float(scores[best]), best)

    def window_span(self, query: str, text: str, window: int) -> tuple[int, int]:
        """Returns the characters of `text` at which one of its windows starts and ends."""
        prepare = self.documents.prepare
        prompt_ids, (ids,) = prepare([text], CountingTokenizer(self._tokenizer, False), Counts())
        edges = even_cuts(0, len(ids), self._tokenizer.template.room(self.documents.length) - len(prompt_ids))
        if len(edges) == 2:
            return 0, len(text)
        first, last = (len(prompt_ids) + edge for edge in edges[window : window + 2])
        start, end = self._tokenizer.spans(prepare.prompt + text).characters(first, last)
        is_last = window == len(edges) - 2
        return max(0, start - len(prepare.prompt)), len(text) if is_last else end - len(prepare.prompt)


Scorer = BiEncoder | CrossEncoder


def scorer_for(model: TrainedBert, options: TextOptions = PLAIN) -> Scorer:
    """Returns whichever of the two the model is. A prompt applies to the query alone."""
    if is_sentence_encoder(model):
        return BiEncoder(model, options)
    weights = logit_weights(model.own_head.settings) if model.own_head else None
    if weights is None:
        raise InputError(
            f"{model.name} cannot rank. That takes a model that gives a pair a number, a similarity, "
            "or one of the labels 0 and 1."
        )
    task = task_of(model, options)
    assert isinstance(task, SequenceTask)
    return CrossEncoder(task, weights)


def check_can_search(model: TrainedBert) -> None:
    if is_cross_encoder(model):
        raise InputError(
            f"{model.name} scores pairs, and gives no vectors that are fit for search. "
            f"Search with a sentence encoder, and give this model to {option('rerank')}."
        )
    if not is_sentence_encoder(model):
        warn(
            f"{model.name} was not trained as a sentence encoder, so its hits may be poor. "
            "`bertsmith finetune --task similarity` trains one."
        )
