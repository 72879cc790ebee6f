"""How good a ranking is, by the definitions of trec_eval."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from bertsmith.data.retrieval.judgements import Judgements, Query
from bertsmith.retrieval.nearest import Ranking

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
