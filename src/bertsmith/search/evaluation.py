"""Evaluating a retriever or a reranker beside BM25, with the metrics as trec_eval defines them."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import cast

import numpy as np

from bertsmith.errors import InputError
from bertsmith.indexing import Ints
from bertsmith.inference.engine import Engine
from bertsmith.inference.loaded import LoadedModel
from bertsmith.notes import note, option, warn
from bertsmith.options import EvaluateOptions
from bertsmith.report import verdict
from bertsmith.results import Evaluation, Metrics
from bertsmith.search import ranking
from bertsmith.search.data import Judgements, Query, SearchData
from bertsmith.search.ranking import FUSED_HITS, BiEncoder, Ranking, WordMatches
from bertsmith.search.vector_index import Indexer
from bertsmith.search.word_index import WordIndex
from bertsmith.tasks.metrics import Measure, bootstrap, constant_warning, paired_differences
from bertsmith.tasks.predictor import PLAIN, TextOptions
from bertsmith.tasks.rerankers import is_cross_encoder
from bertsmith.training.split import ScoredRows, Seen, unseen_rows

_DEPTH = 100  # of recall, and of the hits that a reranker reorders
_CANDIDATES_OF_PAIRS = 10  # that a reranker reorders, if the data is a table of pairs
_DISCOUNTS = 1 / np.log2(np.arange(10) + 2)

Hits = list[list[int]]  # for each query, the numbers of its best documents


def evaluate_search(
    model: LoadedModel, data: SearchData, options: EvaluateOptions, other: LoadedModel | None = None
) -> Evaluation:
    if options.output is not None:
        raise InputError(f"{option('output')} is for labelled rows. For each query's hits, use `bertsmith search`.")
    if other and is_cross_encoder(other.bert) != is_cross_encoder(model.bert):
        raise InputError("A reranker and a sentence encoder rank different candidates, so they cannot be compared.")
    seen = Seen.by_any((each.record for each in (model, other) if each), data.pairs.examples)
    judgements, scored = unseen_queries(data.judgements, seen)
    evaluator = RankingEvaluator(judgements)

    rankings, details = _rank(model, evaluator, options)
    report = evaluator.report(rankings) | details
    if other:
        theirs, _ = _rank(other, evaluator, options)
        measures = _measure(rankings, judgements), _measure(theirs, judgements)
        report["against"] = {"name": other.bert.name, "metrics": ranking_metrics(theirs, judgements)}
        report["difference"] = paired_differences(*measures, len(rankings), scored.independent_rows)
    for warning in report["warnings"]:
        warn(warning)
    report = cast(Evaluation, scored.describe(report))
    report["verdict"] = verdict.of_evaluation(report)
    return report


def _rank(model: LoadedModel, evaluator: "RankingEvaluator", options: EvaluateOptions) -> tuple[Hits, Evaluation]:
    """Returns the model's hits, and what else to report of it."""
    judgements, text_options = evaluator.judgements, TextOptions.of(options)
    if model.head and is_cross_encoder(model.bert):
        if options.document_prompt is not None:
            raise InputError(f"{option('document_prompt')} is for a sentence encoder, and this is a cross-encoder.")
        depth = _DEPTH if judgements.is_beir else _CANDIDATES_OF_PAIRS
        candidates = "BM25's best hits" if judgements.is_beir else "its own texts and BM25's best others"
        note(f"For each query, the model reorders {depth} candidates: {candidates}.")
        hits = evaluator.rerank(replace(model.engine, noun="pair"), depth, text_options)
        return hits, {"task": model.head.settings.task}

    ranking.check_can_search(model.bert)
    encoder = BiEncoder(model.bert, text_options, options.document_prompt)
    has_prompt = options.prompt is not None or options.prompt_name is not None
    if has_prompt and options.document_prompt is None and not judgements.is_beir:
        # As for scored pairs, the prompt applies to both texts.
        encoder = BiEncoder(model.bert, text_options, encoder.queries.prepare.prompt)
    dense = evaluator.retrieve(Indexer.for_loaded(model), encoder)
    hybrid = top_hits(map(ranking.fuse, dense, evaluator.word_matches), judgements)
    return top_hits(dense, judgements), {"task": "similarity", "hybrid": ranking_metrics(hybrid, judgements)}


def unseen_queries(judgements: Judgements, seen: Seen) -> tuple[Judgements, ScoredRows]:
    """Leaves out the queries that the model was trained on."""
    unseen = judgements.select(unseen_rows(judgements.query_examples(), seen, judgements.name, "query"))
    return unseen, ScoredRows(unseen.query_examples(), seen.counted(len(judgements.queries) - len(unseen.queries)))


class RankingEvaluator:
    """Scores models on one set of judgements. BM25 runs only once, however many models there are."""

    def __init__(self, judgements: Judgements) -> None:
        self.judgements = judgements
        self._texts = [query.text for query in judgements.queries]

    def evaluate_retriever(self, indexer: Indexer) -> Evaluation:
        return self.report(top_hits(self.retrieve(indexer, BiEncoder(indexer.engine.model)), self.judgements))

    def retrieve(self, indexer: Indexer, encoder: BiEncoder) -> list[Ranking]:
        """A BEIR corpus goes through the cache, which it shares with searches."""
        engine = replace(indexer.engine, noun="text" if indexer.engine.noun else None)
        documents = self.judgements.documents
        if self.judgements.is_beir:
            blocks = indexer.index(documents, encoder).blocks()
        else:
            blocks = ranking.to_blocks(engine.predict(zip(documents.texts()), encoder.documents))
        queries = encoder.embed_queries(self._texts, engine)
        return ranking.dense_rankings(queries, blocks, encoder.similarity, FUSED_HITS)

    def rerank(self, engine: Engine, depth: int, options: TextOptions = PLAIN) -> Hits:
        """The model reorders `depth` candidates for each query, and BM25's other hits follow them."""
        queries, documents = self.judgements.queries, self.judgements.documents
        candidates = [self._candidates(query, hits, depth) for query, hits in zip(queries, self._bm25, strict=True)]
        pairs = (
            (query.text, text)
            for query, numbers in zip(queries, candidates, strict=True)
            for text in documents.texts(numbers)
        )
        scorer = ranking.scorer_for(engine.model, options)
        scores = iter([score.raw for score in engine.predict(pairs, scorer)])
        rankings = []
        for numbers, hits in zip(candidates, self._bm25, strict=True):
            scored = Ranking(np.array(numbers, np.int64), np.fromiter(islice(scores, len(numbers)), np.float32))
            reordered = scored.best(tie_order=self.judgements.tie_order).documents.tolist()
            rankings.append(list(dict.fromkeys(reordered + hits)))
        return rankings

    @cached_property
    def word_matches(self) -> list[WordMatches]:
        words = WordIndex.of(self.judgements.documents)
        return [words.match(text, FUSED_HITS) for text in self._texts]

    @cached_property
    def _bm25(self) -> Hits:
        return top_hits((matches.bm25 for matches in self.word_matches), self.judgements)

    def _candidates(self, query: Query, hits: list[int], depth: int) -> list[int]:
        if self.judgements.is_beir:
            return hits[:depth]
        # A short answer may share no word with its question, and then BM25 alone would leave nothing to reorder.
        judged = [*query.grades, *query.negatives]
        candidates = dict.fromkeys([*judged, *hits[:depth], *self._filler_documents[:depth]])
        return list(candidates)[: max(depth, len(judged))]

    @cached_property
    def _filler_documents(self) -> list[int]:
        return self.judgements.tie_order.argsort()[:_DEPTH].tolist()

    def report(self, rankings: Hits) -> Evaluation:
        queries = self.judgements.queries
        measure = _measure(rankings, self.judgements)
        intervals = bootstrap(measure, len(queries))
        intervals.pop("recall_at_1", None)  # Wilson's interval, which `with_intervals` adds, is better
        relevant = [tuple(query.grades) for query in queries]
        return {
            "metrics": measure(np.arange(len(queries))),
            "intervals": intervals,
            "baseline": {"name": "BM25", "metrics": ranking_metrics(self._bm25, self.judgements)},
            "rows": sum(query.rows for query in queries),
            "queries": len(queries),
            "candidates": len(self.judgements.documents),
            "warnings": constant_warning(relevant, [tuple(hits[:1]) for hits in rankings]),
        }


def top_hits(rankings: Iterable[Ranking], judgements: Judgements) -> Hits:
    """Puts ties in a fixed order, and drops each query's own copy."""
    return [
        hits.take(hits.documents != query.own_copy).best(_DEPTH, judgements.tie_order).documents.tolist()
        for query, hits in zip(judgements.queries, rankings, strict=True)
    ]


def ranking_metrics(rankings: Sequence[list[int]], judgements: Judgements) -> dict[str, float]:
    """Means over the queries. A table of pairs also gets `recall_at_1`, which is a fraction of its rows."""
    return _measure(rankings, judgements)(np.arange(len(rankings)))


def _measure(rankings: Sequence[list[int]], judgements: Judgements) -> Measure:
    queries = judgements.queries
    by_query = _metrics_by_query(rankings, queries)
    rows = np.array([query.rows for query in queries])
    is_right = np.array(
        [bool(hits) and hits[0] in query.grades for query, hits in zip(queries, rankings, strict=True)]
    )

    def measure(drawn: Ints) -> Metrics:
        metrics = {name: float(values[drawn].mean()) for name, values in by_query.items()}
        if not judgements.is_beir:
            metrics["recall_at_1"] = float(np.average(is_right[drawn], weights=rows[drawn]))
        return metrics

    return measure


def _metrics_by_query(rankings: Sequence[list[int]], queries: Sequence[Query]) -> dict[str, np.ndarray]:
    ndcg, mrr, recall = np.zeros((3, len(queries)))
    for row, (query, hits) in enumerate(zip(queries, rankings, strict=True)):
        gains = [query.grades.get(document, 0) for document in hits[:_DEPTH]]
        ideal_gains = sorted([*query.grades.values(), *query.missing_grades], reverse=True)
        if ranks := [rank for rank, gain in enumerate(gains, 1) if gain]:
            ndcg[row] = _dcg_at_10(gains) / _dcg_at_10(ideal_gains)
            mrr[row] = 1 / ranks[0] if ranks[0] <= 10 else 0
            recall[row] = len(ranks) / len(ideal_gains)
    return {"ndcg_at_10": ndcg, "mrr_at_10": mrr, "recall_at_100": recall}


def _dcg_at_10(gains: list[int]) -> float:
    return float(np.dot(gains[:10], _DISCOUNTS[: len(gains)]))
