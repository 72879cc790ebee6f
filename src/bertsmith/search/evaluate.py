"""Scoring a model as a search engine or as a reranker, beside BM25."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from bertsmith.search.judgements import Judgements, Query
from bertsmith.search.nearest import Block, Ranking, bm25_rankings, in_blocks, nearest
from bertsmith.search.relevance import Relevance
from bertsmith.search.scoring import SearchEncoder
from bertsmith.tasks.metrics import bootstrap
from bertsmith.tasks.task import Ask, Report, constant_warning

# How good a ranking is, by the definitions of trec_eval.
_TOP = 10
DEPTH = 100
# How many documents to ask for. One of them may be the query itself.
FETCHED = DEPTH + 1
_DISCOUNTS = 1 / np.log2(np.arange(_TOP) + 2)


def settled(rankings: Iterable[Ranking], judgements: Judgements) -> list[Ranking]:
    """The rankings as they are scored: with ties in a fixed order, and without each query's own copy."""
    return [
        ranking.in_order(judgements.tie_order).without(query.itself).first(DEPTH)
        for query, ranking in zip(judgements.queries, rankings, strict=True)
    ]


def metrics_by_query(rankings: Sequence[Ranking], judgements: Judgements) -> dict[str, NDArray[np.float64]]:
    rows = [_of_query(ranking, query) for query, ranking in zip(judgements.queries, rankings, strict=True)]
    names = [name for name in rows[0] if judgements.from_pairs or name != "recall_at_1"]
    return {name: np.array([row[name] for row in rows]) for name in names}


def ranking_metrics(rankings: Sequence[Ranking], judgements: Judgements) -> dict[str, float]:
    """Means over the queries, but for `recall_at_1`, which is a share of the rows of a file of pairs."""
    rows = [query.rows for query in judgements.queries]
    return {
        name: float(np.average(values, weights=rows if name == "recall_at_1" else None))
        for name, values in metrics_by_query(rankings, judgements).items()
    }


def _of_query(ranking: Ranking, query: Query) -> dict[str, float]:
    gains = [query.grades.get(document, 0) for document in ranking.documents[:DEPTH].tolist()]
    ideal_gains = sorted([*query.grades.values(), *query.missing], reverse=True)
    ranks = [rank for rank, gain in enumerate(gains, 1) if gain]
    return {
        "ndcg_at_10": _discounted(gains) / _discounted(ideal_gains) if ideal_gains else 0.0,
        "mrr_at_10": 1 / ranks[0] if ranks and ranks[0] <= _TOP else 0.0,
        "recall_at_100": len(ranks) / max(1, len(ideal_gains)),
        "recall_at_1": float(ranks[:1] == [1]),
    }


def _discounted(gains: Sequence[int]) -> float:
    top = gains[:_TOP]
    return float(np.dot(top, _DISCOUNTS[: len(top)]))


class RankingTest:
    """Queries with known answers."""

    def __init__(self, judgements: Judgements) -> None:
        self.judgements = judgements
        self._texts = [query.text for query in judgements.queries]

    @cached_property
    def _bm25(self) -> list[Ranking]:
        return settled(bm25_rankings(self._texts, self.judgements.documents.texts(), FETCHED), self.judgements)

    def of_encoder(self, encoder: SearchEncoder, ask: Ask, blocks: Iterable[Block] | None = None) -> Report:
        """`blocks` are the documents' vectors, where they are known."""
        queries = encoder.embed_queries(self._texts, ask)
        if blocks is None:
            blocks = in_blocks(encoder.embed_documents(self.judgements.documents.texts(), ask))
        return self._report(settled(nearest(queries, blocks, encoder.similarity, FETCHED), self.judgements))

    def of_reranker(self, relevance: Relevance, ask: Ask, depth: int = DEPTH) -> Report:
        """It reorders BM25's first `depth` hits, and the others follow as they were."""
        queries = self.judgements.queries
        candidates = [self._candidates(query, hits, depth) for query, hits in zip(queries, self._bm25, strict=True)]

        def pairs() -> Iterator[tuple[str, str]]:
            for query, own in zip(queries, candidates, strict=True):
                for text in self.judgements.documents.texts(own):
                    yield query.text, text

        scores = iter([score.raw for score in ask(pairs(), relevance)])
        rankings = []
        for own, hits in zip(candidates, self._bm25, strict=True):
            head = Ranking(np.array(own, np.int64), np.fromiter(islice(scores, len(own)), np.float32))
            head = head.in_order(self.judgements.tie_order)
            tail = hits.documents[~np.isin(hits.documents, own)]
            no_scores = np.full(len(tail), -np.inf, np.float32)
            rankings.append(Ranking(np.append(head.documents, tail), np.append(head.scores, no_scores)))
        return self._report(rankings)

    def _candidates(self, query: Query, hits: Ranking, depth: int) -> list[int]:
        found = hits.documents[:depth].tolist()
        if not self.judgements.from_pairs:
            return found
        # A short answer may share no word with its question, and then BM25 alone would leave nothing to reorder.
        others = islice(self._in_tie_order, depth)
        candidates = dict.fromkeys([*query.grades, *query.negatives, *found, *others])
        return list(candidates)[: max(depth, len(query.grades) + len(query.negatives))]

    @cached_property
    def _in_tie_order(self) -> list[int]:
        return self.judgements.tie_order.argsort()[:DEPTH].tolist()

    def _report(self, rankings: list[Ranking]) -> Report:
        truths = [tuple(query.grades) for query in self.judgements.queries]
        firsts = [tuple(ranking.documents[:1].tolist()) for ranking in rankings]
        by_query = metrics_by_query(rankings, self.judgements)
        by_query.pop("recall_at_1", None)  # a share, whose interval has a formula
        return {
            "metrics": ranking_metrics(rankings, self.judgements),
            "intervals": bootstrap(
                lambda drawn: {name: float(values[drawn].mean()) for name, values in by_query.items()},
                len(rankings),
            ),
            "baseline": {"name": "BM25", "metrics": ranking_metrics(self._bm25, self.judgements)},
            "queries": len(rankings),
            "candidates": len(self.judgements.documents),
            "warnings": constant_warning(truths, firsts),
        }
