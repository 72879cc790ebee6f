"""From queries to their hits among one set of documents: rank, score, filter, and find each hit's passage."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from bertsmith.files.cache import prune_cache
from bertsmith.files.paths import Stamp
from bertsmith.inference.engine import Engine
from bertsmith.inference.loaded import LoadedModel
from bertsmith.notes import counted, warn
from bertsmith.options import SearchOptions
from bertsmith.results import Hit, SearchResult
from bertsmith.search.documents import Documents
from bertsmith.search.ranking import (
    FUSED_HITS,
    BiEncoder,
    Floats,
    Ranking,
    Score,
    Scorer,
    best_first,
    dense_rankings,
    fuse,
    window_scores,
)
from bertsmith.search.terms import codes_of, has_code
from bertsmith.search.vector_index import Indexer, VectorIndex, unreadable_reasons
from bertsmith.search.word_index import WordIndex

METHODS = ("hybrid", "dense", "bm25")
_CANDIDATES = 100  # that a reranker reorders, or that `min_score` picks from
_HITS_AT_ONCE = 2**16
_MAX_QUERIES_AT_ONCE = 1024


class PairModel(NamedTuple):
    """A model that scores each query with each of its candidates."""

    engine: Engine
    scorer: Scorer


class _Candidate(NamedTuple):
    number: int
    text: str
    score: Score
    rank_score: float


@dataclass(frozen=True)
class Searcher:
    """A model with the indexes of one set of documents. Hybrid search has both."""

    engine: Engine
    encoder: BiEncoder
    documents: Documents
    words: WordIndex | None
    vectors: VectorIndex | None

    @staticmethod
    def open(model: LoadedModel, encoder: BiEncoder, documents: Documents, method: str) -> "Searcher":
        # The words come first, because opening the vectors prunes the cache of the index that they are copied from.
        words = None if method == "dense" else WordIndex.of(documents)
        vectors = None if method == "bm25" else Indexer.for_loaded(model).index(documents, encoder)
        if not vectors:
            prune_cache()
        return Searcher(model.engine, encoder, documents, words, vectors)

    def is_current(self) -> bool:
        """Whether the user's files and the cache's are as they were."""
        stamps = [*self.documents.stamps, *self.documents.cache_stamps]
        stamps += [self.vectors.stamp] if self.vectors else []
        return all(Stamp.of(stamp.path) == stamp for stamp in stamps)

    def search(
        self, queries: Iterator[str], options: SearchOptions, reranker: PairModel | None
    ) -> Iterator[SearchResult]:
        depth = max(options.top_k, _CANDIDATES) if reranker or options.min_score is not None else options.top_k
        depth = min(depth, len(self.documents))
        skipped = 0
        while batch := list(islice(queries, min(_MAX_QUERIES_AT_ONCE, _HITS_AT_ONCE // depth))):
            reasons = list(unreadable_reasons(self.engine.model.tokenizer, batch))
            readable = [query for query, reason in zip(batch, reasons, strict=True) if not reason]
            skipped += len(batch) - len(readable)
            results = self._results(readable, depth, options, reranker)
            for reason in reasons:
                yield {"hits": [], "reason": reason} if reason else next(results)
        if skipped:
            warn(f"Found nothing for {counted(skipped, 'blank or unreadable query')}.")

    def _results(
        self, queries: list[str], depth: int, options: SearchOptions, reranker: PairModel | None
    ) -> Iterator[SearchResult]:
        # 1. Rank, and give each candidate its score. Without vectors, only the candidates are embedded.
        vectors = self.encoder.embed_queries(queries if self.vectors else [], replace(self.engine, noun="query"))
        dense = self._dense_rankings(vectors, depth)
        rankings = [ranking.take(slice(depth)) for ranking in self._rankings(queries, dense, depth)]
        if reranker or not self.vectors:
            model = reranker or PairModel(replace(self.engine, noun="hit"), self.encoder)
            all_scores = self._pair_scores(queries, rankings, model)
        else:
            all_scores = [self._similarities(*found) for found in zip(vectors, rankings, dense, strict=True)]

        # 2. Keep the best that score enough.
        results: list[SearchResult] = []
        hits_by_document: dict[int, list[Hit]] = {}
        for query, ranking, scores in zip(queries, rankings, all_scores, strict=True):
            numbers = ranking.documents.tolist()
            texts = self.documents.texts(numbers)
            candidates = list(map(_Candidate, numbers, texts, scores, ranking.scores.tolist()))
            if reranker:
                candidates = self._reranked(candidates)
            codes = codes_of(query)
            kept = (candidate for candidate in candidates if _is_kept(candidate, codes, options.min_score))
            hits = []
            for candidate in islice(kept, options.top_k):
                hits.append(self._hit(candidate, self._span(query, codes, candidate, reranker)))
                hits_by_document.setdefault(candidate.number, []).append(hits[-1])
            reason = candidates[0].score.reason if candidates and not hits else None
            results.append({"hits": [], "reason": reason} if reason else {"hits": hits})

        # 3. One pass over the user's file gives the fields of all the hits.
        numbers = sorted(hits_by_document)
        for number, fields in zip(numbers, self.documents.fields_as_json(np.array(numbers, np.int64)), strict=True):
            for hit in hits_by_document[number]:
                hit["fields"] = json.loads(fields)
        return iter(results)

    def _reranked(self, candidates: list[_Candidate]) -> list[_Candidate]:
        """Only a code lifts a fused score above 1. Such hits stay first, as a reranker confuses codes."""
        reranked = []
        for index in best_first([candidate.score for candidate in candidates]):
            candidate = candidates[index]
            stays_first = bool(self.words and self.vectors and candidate.rank_score > 1 + 1e-6)
            reranked.append(candidate._replace(rank_score=candidate.score.shown + stays_first))
        return sorted(reranked, key=lambda candidate: -candidate.rank_score)

    def _dense_rankings(self, vectors: Floats, depth: int) -> list[Ranking]:
        count = min(max(depth, FUSED_HITS), len(self.documents)) if self.words else depth
        blocks = self.vectors.blocks() if self.vectors else ()
        return dense_rankings(vectors, blocks, self.encoder.similarity, count)

    def _rankings(self, queries: list[str], dense: list[Ranking], depth: int) -> list[Ranking]:
        if not self.words:
            return dense
        if not self.vectors:
            return [self.words.match(query, depth).bm25 for query in queries]
        matches = (self.words.match(query, FUSED_HITS, self.vectors.is_hidden) for query in queries)
        return list(map(fuse, dense, matches))

    def _pair_scores(self, queries: list[str], rankings: list[Ranking], model: PairModel) -> list[list[Score]]:
        by_query = zip(queries, rankings, strict=True)
        pairs = ((query, text) for query, ranking in by_query for text in self.documents.texts(ranking.documents))
        scores = iter(list(model.engine.predict(pairs, model.scorer)))
        return [list(islice(scores, len(ranking.documents))) for ranking in rankings]

    def _similarities(self, query: Floats, ranking: Ranking, dense: Ranking) -> list[Score]:
        """Vectors are read again for a document that only its words found, or to find its best window."""
        assert self.vectors is not None
        known = dict(zip(dense.documents.tolist(), dense.scores.tolist(), strict=True))
        scores = []
        for number in ranking.documents.tolist():
            window = 0
            if number not in known or self.vectors.window_counts[number] > 1:
                windows = self.vectors.read_block(np.array([number])).vectors
                (of_windows,) = window_scores(query[None], windows, self.encoder.similarity)
                window = int(of_windows.argmax())
                known.setdefault(number, float(of_windows[window]))
            scores.append(Score(known[number], known[number], window))
        return scores

    def _span(self, query: str, codes: list[str], hit: _Candidate, reranker: PairModel | None) -> tuple[int, int]:
        """The part of a long document to show: its best window, or else one that has a code of the query."""
        if reranker:
            return reranker.scorer.window_span(query, hit.text, hit.score.window)
        if self.vectors and self.vectors.window_counts[hit.number] == 1:
            return 0, len(hit.text)
        spans = self.encoder.window_spans(hit.text)
        spans.insert(0, spans[hit.score.window])
        return next((span for span in spans if has_code(hit.text[slice(*span)], codes)), spans[0])

    def _hit(self, candidate: _Candidate, span: tuple[int, int]) -> Hit:
        row, line, body = self.documents.records[["row", "line", "body"]][candidate.number].item()
        headings, text = candidate.text[:body], candidate.text[body:]
        start, end = (max(0, span[0] - body), span[1] - body) if span[1] > body else (0, len(text))
        hit = Hit(
            row=row,
            text=text[start:end],
            score=candidate.score.shown,
            rank_score=candidate.rank_score,
            start=start,
            end=end,
            fields={},
        )
        if line:
            hit["line"] = line
            hit["heading"] = headings.split("\n")[-2] if headings else None
        return hit


def _is_kept(candidate: _Candidate, codes: list[str], min_score: float | None) -> bool:
    if candidate.score.reason:
        return False
    return min_score is None or candidate.score.shown >= min_score or has_code(candidate.text, codes)
