"""Exact search and the metrics, each against a plain calculation or pytrec_eval."""

from unittest.mock import patch

import numpy as np
import pytest
import pytrec_eval
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from bertsmith.options import ReadOptions
from bertsmith.search.data import read_beir
from bertsmith.search.evaluation import ranking_metrics, top_hits
from bertsmith.search.ranking import Ranking, dense_rankings, to_blocks
from support.beir import write_beir

PLAIN_SCORES = {
    "dot": lambda queries, vectors: queries @ vectors.T,
    "euclidean": lambda queries, vectors: -cdist(queries, vectors),
    "manhattan": lambda queries, vectors: -cdist(queries, vectors, "cityblock"),
}


@given(
    windows=st.lists(st.integers(1, 4), min_size=1, max_size=30),
    count=st.integers(1, 35),
    similarity=st.sampled_from(list(PLAIN_SCORES)),
    has_limits=st.booleans(),
)
def test_search_in_blocks_equals_sorting_all_scores(windows, count, similarity, has_limits):
    random = np.random.default_rng(len(windows))
    documents = [random.normal(size=(size, 5)).astype(np.float32) for size in windows]
    queries = random.normal(size=(7, 5)).astype(np.float32)
    scores = np.stack([PLAIN_SCORES[similarity](queries, vectors).max(1) for vectors in documents], 1)
    limits = (np.median(scores, 1) + 0.01).astype(np.float32) if has_limits else np.full(7, np.inf)
    with patch.multiple("bertsmith.search.ranking", BLOCK_WINDOWS=6, _SCORES_AT_ONCE=20):
        rankings = dense_rankings(queries, to_blocks(documents), similarity, count, limits if has_limits else None)
    for ranking, own, limit in zip(rankings, scores, limits, strict=True):
        expected = [document for document in np.argsort(-own) if own[document] <= limit][:count]
        assert ranking.documents.tolist() == expected
        np.testing.assert_allclose(ranking.scores, own[expected], atol=1e-5)


@pytest.mark.parametrize("seed", range(4))
def test_metrics_equal_pytrec_evals_with_ties_grades_and_missing_documents(tmp_path, seed):
    random = np.random.default_rng(seed)
    ids = [f"d{number}" for number in range(150)]
    qrels = {
        f"q{number}": {
            str(key): int(random.integers(-1, 4)) for key in random.choice([*ids, "lost"], random.integers(1, 60))
        }
        for number in range(30)
    }
    qrels |= {"q0": {"d1": 0}, "q1": {"lost": 2, "d5": 1}}
    folder = write_beir(tmp_path, {key: key for key in ids}, dict.fromkeys(qrels, "?"), test=qrels)
    judgements = read_beir(folder, ReadOptions(), None, "test").judgements
    scores = random.integers(0, 40, (len(qrels), len(ids))).astype(np.float32)
    found = ranking_metrics(top_hits((Ranking(np.arange(len(ids)), own) for own in scores), judgements), judgements)

    run = {query: dict(zip(ids, own.tolist(), strict=True)) for query, own in zip(qrels, scores, strict=True)}
    rows = pytrec_eval.RelevanceEvaluator(qrels, {"ndcg_cut.10", "recall.100", "recip_rank"}).evaluate(run).values()
    assert found == pytest.approx(
        {
            "ndcg_at_10": np.mean([row["ndcg_cut_10"] for row in rows]),
            "mrr_at_10": np.mean([row["recip_rank"] * (row["recip_rank"] >= 0.1) for row in rows]),
            "recall_at_100": np.mean([row["recall_100"] for row in rows]),
        },
        abs=1e-12,
    )
