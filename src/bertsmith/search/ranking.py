"""Ranking documents for a query: by the nearest vectors, fused with BM25, or by scoring each pair with a model.

A long document scores by its best window. `search`, `Model.rerank` and the server's /rerank all use these scorers.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from time import monotonic
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bertsmith.checkpoint.folder import TrainedBert
from bertsmith.errors import InputError
from bertsmith.indexing import Ints
from bertsmith.inference.engine import Engine
from bertsmith.notes import Counts, option, warn
from bertsmith.tasks.embed import Embed, encode_pair, unit
from bertsmith.tasks.predictor import PLAIN, Predictor, TextOptions, Window
from bertsmith.tasks.rerankers import is_cross_encoder, is_sentence_encoder, logit_weights
from bertsmith.tasks.task import SequenceTask, task_of
from bertsmith.text.template import even_cuts, paired_cuts
from bertsmith.text.tokenizer import CountingTokenizer

Floats = NDArray[np.float32]
BLOCK_WINDOWS = 2**14
FUSED_HITS = 200  # of each method
_SCORES_AT_ONCE = 2**22


class Ranking(NamedTuple):
    """One query's best documents, by their numbers, and their scores."""

    documents: Ints
    scores: Floats

    def take(self, index: slice | NDArray[np.integer | np.bool_]) -> "Ranking":
        return Ranking(self.documents[index], self.scores[index])

    def best(self, count: int | None = None, tie_order: Ints | None = None) -> "Ranking":
        """Sorts by score. Ties go by `tie_order`, or else by the documents' numbers."""
        ties = self.documents if tie_order is None else tie_order[self.documents]
        return self.take(np.lexsort((ties, -self.scores))[:count])


class WordMatches(NamedTuple):
    """What the words of one query find."""

    bm25: Ranking
    strength: float  # of the best match: about 1 for a good one, and far less if it shares only a common word
    codes: Ranking  # every document with a code of the query. A code counts 1 if it is unique, and less if not


class Block(NamedTuple):
    """Consecutive documents, with a vector for each window of each."""

    vectors: Floats  # [W, D]
    window_counts: Ints  # [N]
    hidden: Sequence[int] = ()  # the documents that are never a hit

    @property
    def starts(self) -> Ints:
        """Each document's first window."""
        return np.cumsum(self.window_counts) - self.window_counts


def to_blocks(documents: Iterable[Floats], max_seconds: float = math.inf) -> Iterator[Block]:
    """Groups each document's vectors [W, D] into blocks. A block ends early if it has taken `max_seconds`."""
    remaining = iter(documents)
    while True:
        group = []
        windows = 0
        deadline = monotonic() + max_seconds
        for vectors in remaining:
            group.append(vectors)
            windows += len(vectors)
            if windows >= BLOCK_WINDOWS or monotonic() > deadline:
                break
        if not group:
            return
        yield Block(np.concatenate(group), np.array(list(map(len, group)), np.int64))


def window_scores(queries: Floats, windows: Floats, similarity: str) -> Tensor:
    """[Q, D] and [W, D] to [Q, W]. For the cosine both must be unit vectors. Distances count as negative."""
    firsts, seconds = torch.from_numpy(queries), torch.from_numpy(windows)
    if similarity in ("euclidean", "manhattan"):
        return -torch.cdist(firsts, seconds, 2 if similarity == "euclidean" else 1)
    scores = firsts @ seconds.T
    return scores.clamp_(-1, 1) if similarity == "cosine" else scores


def _document_scores(queries: Floats, block: Block, similarity: str) -> Tensor:
    """[Q, N]: a document scores by its best window."""
    scores = window_scores(queries, block.vectors, similarity)
    if len(block.window_counts) < len(block.vectors):
        scores = torch.from_numpy(np.maximum.reduceat(scores.numpy(), block.starts, axis=1))
    if block.hidden:
        scores[:, block.hidden] = -torch.inf
    return scores


def dense_rankings(
    queries: Floats, blocks: Iterable[Block], similarity: str, count: int, max_scores: Floats | None = None
) -> list[Ranking]:
    """Returns each query's `count` nearest documents, among those that score at most its `max_scores` [Q]."""
    best_scores = torch.full((len(queries), count), -torch.inf)
    best_documents = torch.zeros((len(queries), count), dtype=torch.int64)
    first_document = 0
    for block in blocks:
        step = max(1, _SCORES_AT_ONCE // len(block.vectors))
        for start in range(0, len(queries), step):
            rows = slice(start, start + step)
            scores = _document_scores(queries[rows], block, similarity)
            if max_scores is not None:
                scores.masked_fill_(scores > torch.from_numpy(max_scores[rows])[:, None], -torch.inf)
            new = scores.topk(min(count, scores.shape[1]), sorted=False)
            merged = torch.cat([best_scores[rows], new.values], 1).topk(count, sorted=False)
            candidates = torch.cat([best_documents[rows], first_document + new.indices], 1)
            best_scores[rows] = merged.values
            best_documents[rows] = candidates.gather(1, merged.indices)
        first_document += len(block.window_counts)
    rankings = map(Ranking, best_documents.numpy(), best_scores.numpy())
    return [ranking.take(ranking.scores > -np.inf).best() for ranking in rankings]


def fuse(dense: Ranking, words: WordMatches) -> Ranking:
    """Hybrid search: a weighted mean of the two scores, each scaled from 0 to 1, plus the score of any codes.

    BM25 weighs by the strength of its match. An even mean would let one shared word outvote a paraphrase.
    """
    word_weight = words.strength / 2
    documents = np.unique(np.concatenate([dense.documents, words.bm25.documents, words.codes.documents]))
    scores = np.zeros(len(documents), np.float32)
    # With fewer hits than were asked for, the next document's BM25 is known to be 0.
    for ranking, weight, floor in ((dense, 1, None), (words.bm25, word_weight, 0)):
        if best := ranking.scores[:FUSED_HITS].tolist():
            lowest = best[-1] if floor is None or len(best) == FUSED_HITS else floor
            spread = best[0] - lowest
            scaled = (ranking.scores - lowest) / spread if spread else 1.0 * (ranking.scores == lowest)
            scores[documents.searchsorted(ranking.documents)] += weight * scaled.clip(min=0) / (1 + word_weight)
    scores[documents.searchsorted(words.codes.documents)] += words.codes.scores

    # Past the best hits of both methods all scores are 0, and the dense order holds.
    dense_ranks = np.full(len(documents), len(documents))
    dense_ranks[documents.searchsorted(dense.documents)] = np.arange(len(dense.documents))
    return Ranking(documents, scores).take(np.lexsort((dense_ranks, -scores)))


class Score(NamedTuple):
    raw: float  # a cross-encoder's logit, or a bi-encoder's similarity
    shown: float  # the logit's sigmoid, or the similarity again
    window: int  # the index of the text's best window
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

    unit_length = False

    def texts_to_check(self, texts: Sequence[str]) -> Sequence[str]:
        return ()

    def decode(self, texts: Sequence[str], windows: list[Window], outputs: list[Any]) -> Floats:
        vectors = np.stack([self.pool([output]) for output in outputs])
        return unit(vectors) if self.unit_length else vectors


class BiEncoder(_PairScorer):
    """A sentence encoder, which embeds a query and each window of a document separately."""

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
        self.documents.unit_length = self.similarity == "cosine"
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
        return self.window_spans(text)[window]

    def window_spans(self, text: str) -> list[tuple[int, int]]:
        """Returns the characters of `text` at which each of its windows starts and ends."""
        prepare = self.documents.prepare
        prompt_ids, (ids,) = prepare([text], CountingTokenizer(self._tokenizer, False), Counts())
        edges = even_cuts(0, len(ids), self._tokenizer.template.room(self.documents.length) - len(prompt_ids))
        if len(edges) == 2:
            return [(0, len(text))]
        tokens = self._tokenizer.spans(prepare.prompt + text)
        spans = []
        for first, last in pairwise(edges):
            start, end = tokens.characters(len(prompt_ids) + first, len(prompt_ids) + last)
            end = len(text) if last == edges[-1] else end - len(prepare.prompt)
            spans.append((max(0, start - len(prepare.prompt)), end))
        return spans


Scorer = BiEncoder | CrossEncoder


def scorer_for(model: TrainedBert, options: TextOptions = PLAIN) -> Scorer:
    """Returns the model as a bi-encoder or a cross-encoder. A prompt applies to the query alone."""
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
            f"{model.name} scores pairs, and gives no embeddings to search with. "
            f"Search with a sentence encoder, and give this model to {option('rerank')}."
        )
    if not is_sentence_encoder(model):
        warn(
            f"{model.name} was not trained as a sentence encoder, so its hits may be poor. "
            "`bertsmith finetune --task similarity` trains one."
        )
