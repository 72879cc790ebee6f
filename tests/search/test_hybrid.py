"""BM25 against `bm25s`, its index in the cache, codes, and the fusion with dense search."""

import math
import re
from unittest.mock import patch

import bm25s
import numpy as np
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

import bertsmith
from bertsmith import InputError
from bertsmith.search import word_index
from bertsmith.search.documents import Documents
from bertsmith.search.ranking import Ranking, WordMatches, fuse
from bertsmith.search.terms import codes_of, has_code, terms_of
from bertsmith.search.word_index import WordIndex
from support.beir import random_texts, write_beir
from support.commands import call
from support.oracle import TOKENS, random_reference, save_reference
from support.samples import write
from support.sbert import save_cross_encoder, save_encoder

pytestmark = pytest.mark.usefixtures("cache")
DOCUMENTS = list(dict.fromkeys(random_texts(300)))


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    """It can spell `tx-7311` and its like."""
    folder = tmp_path_factory.mktemp("encoder")
    tokens = [*TOKENS, "tx", "-", *(prefix + digit for prefix in ("", "##") for digit in "0123456789")]
    base = save_reference(random_reference(transformers.BertModel, vocab_size=len(tokens)), folder / "base", tokens)
    return bertsmith.load(save_encoder(folder / "model", base), precision="fp32")


@pytest.fixture
def small_blocks():
    with patch.multiple(word_index, _BLOCK_BYTES=2**12, _MAX_UNCACHED_BYTES=0):
        yield


def index_of(texts):
    return WordIndex.of(Documents.from_texts("texts", texts))


def rows(result):
    return [hit["row"] for hit in result["hits"]]


def test_bm25_follows_lucenes_formula():
    index = index_of(["owls hunt mice at night", "an owl, another owl", "cows chew grass", ""])
    idf, mean_length = math.log(1 + (4 - 2 + 0.5) / (2 + 0.5)), (4 + 3 + 3 + 0) / 4
    expected = [idf * tf / (tf + 1.5 * (0.25 + 0.75 * length / mean_length)) for tf, length in ((2, 3), (1, 4))]
    owl = index.match("The OWL", 10).bm25
    assert owl.documents.tolist() == [1, 0] and owl.scores.tolist() == pytest.approx(expected)
    assert [len(index.match(query, 10).bm25.documents) for query in ("bees", "the", "")] == [0, 0, 0]


@given(seed=st.integers(0, 1000), count=st.integers(1, 200))
def test_an_index_of_many_blocks_scores_as_bm25s(small_blocks, seed, count):
    documents = [f"{text} owl" for text in random_texts(count, seed)]
    (query,) = random_texts(1, seed + 1)
    oracle = bm25s.BM25()
    oracle.index(list(map(terms_of, documents)), show_progress=False)
    found = index_of(documents).match(f"{query} owl", count).bm25
    scores = np.zeros(count)
    scores[found.documents] = found.scores
    np.testing.assert_allclose(scores, oracle.get_scores(terms_of(f"{query} owl")), rtol=1e-4)


@pytest.mark.parametrize(
    ("text", "terms"),
    [
        ("Berries and the owl's berry, hunted", "berri owl berri hunt"),
        ("TX-7311, tx7311", "tx 7311 tx7311 tx 7311 tx7311"),
        ("vitamin D, 2.5mg for $1,200.", "vitamin d 2.5 mg 2.5mg 1200"),
        ("武汉的ＴＸ–7311码", "武 汉 的 武汉 汉的 tx 7311 tx7311 码"),
    ],
)
def test_terms(text, terms):
    assert terms_of(text) == terms.split()


def test_a_code_is_neither_a_year_nor_an_amount():
    text = "In Q1 2019, 24-hour 2.5mg, the 1990s, 5,000 or 250 of TX-7311/E42, order 48213 and 0x80070005, v2.1.3."
    assert codes_of(text) == ["tx7311", "e42", "48213", "0x80070005", "v2.1.3"]
    assert codes_of("$1234, 1,234, 1234.50, 1234元, 1500, mp3 and 24x7") == []
    assert codes_of("a well-known ERR_NO_ROUTE in v10.12") == ["errnoroute", "v10.12"]


@given(st.text("aTx-_/ 0179码", max_size=20))
def test_every_code_is_a_term_and_is_found_in_its_text(text):
    assert all(code in terms_of(text) and has_code(text, [code]) for code in codes_of(text))


def test_another_spelling_stands_in_only_for_a_code_that_no_document_has():
    documents = ["TX 7311", "tx-7311-B", "TX-73110", "RX-7311", "TX7311"]
    assert [has_code(text, ["tx7311"]) for text in documents] == [True, True, False, False, True]
    assert index_of(documents).match("TX-7311", 9).codes.documents.tolist() == [4]
    assert index_of(documents[:4]).match("TX-7311", 9).codes.documents.tolist() == [0, 1]


def test_an_edit_indexes_only_the_blocks_that_it_touches(encoder, small_blocks, tmp_path, cache):
    path = write(tmp_path / "documents.txt", "\n".join(DOCUMENTS))
    encoder.search("owl", path)
    edited = [*DOCUMENTS[:100], "the owl tx-7311", *DOCUMENTS[100:]]
    write(path, "\n".join(edited))
    with patch.object(word_index, "_index_block", wraps=word_index._index_block) as index_block:
        found = encoder.search("hen tx-7311", path)
    (entry,) = cache.glob("words-*")
    assert 1 <= index_block.call_count <= 2 and len(np.load(entry / "sizes.npy")) > 10
    assert rows(found)[0] == 100

    with (entry / "postings").open("r+b") as file:
        file.write(b"damage" * 100)
    with patch.object(word_index, "_MAX_UNCACHED_BYTES", 2**30):
        fresh = encoder.search("hen owl", edited, method="bm25", top_k=50)
    assert rows(encoder.search("hen owl", path, method="bm25", top_k=50)) == rows(fresh)
    path.unlink()
    encoder.search("owl", ["the hen"])  # the model keeps its last documents open
    assert call("cache").code == 0 and not entry.exists()


def test_fusion_by_hand():
    def ranking(**scores):
        return Ranking(np.array([int(name[1:]) for name in scores], int), np.array(list(scores.values()), "f"))

    dense, bm25 = ranking(d0=0.8, d1=0.6, d2=0.4), ranking(d1=6, d3=3)
    weak, strong = (fuse(dense, WordMatches(bm25, strength, ranking())) for strength in (0.5, 2))
    assert weak.documents.tolist() == [0, 1, 3, 2] and weak.scores.tolist() == pytest.approx([0.8, 0.6, 0.1, 0])
    assert strong.documents.tolist() == [1, 0, 3, 2] and strong.scores.tolist() == [0.75, 0.5, 0.25, 0]
    assert fuse(dense, WordMatches(bm25, 2, ranking(d3=1))).documents.tolist() == [3, 1, 0, 2]


def test_a_unique_code_comes_first_and_is_never_dropped(encoder):
    documents = [f"{text} tx-{7000 + number}" for number, text in enumerate(DOCUMENTS)]
    for number in range(1, 300, 37):
        query = f"{DOCUMENTS[number - 1]} TX{7000 + number}"  # all else in it fits the document before
        assert rows(encoder.search(query, documents))[0] == number
        for method in ("hybrid", "bm25"):
            assert rows(encoder.search(query, documents, method=method, min_score=2)) == [number]


def test_a_long_document_shows_the_window_with_the_code(encoder):
    filler = random_texts(2, words=(22, 22))
    (hit,) = encoder.search(f"{filler[0][:70]} tx-7311", [f"{filler[0]} {filler[1]} tx-7311"])["hits"]
    assert hit["text"].endswith("tx-7311") and hit["start"] > 0


@pytest.mark.parametrize("method", ["hybrid", "bm25"])
def test_the_score_is_the_similarity_whatever_orders_the_hits(encoder, method, caplog):
    hits = encoder.search("the owl hunts mice", DOCUMENTS, method=method, top_k=30)["hits"]
    assert ("Embedding" in caplog.text) == (method == "hybrid")
    dense = encoder.search("the owl hunts mice", DOCUMENTS, method="dense", top_k=300)["hits"]
    similarities = {hit["row"]: hit["score"] for hit in dense}
    assert [hit["score"] for hit in hits] == pytest.approx([similarities[hit["row"]] for hit in hits], abs=1e-5)
    assert hits == sorted(hits, key=lambda hit: -hit["rank_score"]) != sorted(hits, key=lambda hit: -hit["score"])

    least = float(np.median([hit["score"] for hit in hits])) + 1e-4
    kept = encoder.search("the owl hunts mice", DOCUMENTS, method=method, min_score=least)
    assert rows(kept) == [hit["row"] for hit in hits if hit["score"] >= least][:10]


def test_a_reranker_gets_the_fused_hits(encoder, tmp_path):
    reranker = save_cross_encoder(tmp_path / "model")
    fused, reranked = (encoder.search("owl mice", DOCUMENTS, top_k=100, rerank=one) for one in (None, reranker))
    dense = encoder.search("owl mice", DOCUMENTS, top_k=100, method="dense")
    assert set(rows(reranked)) == set(rows(fused)) != set(rows(dense))
    documents = [*DOCUMENTS, "the barn in the valley in the field tx-7311"]
    assert rows(encoder.search("owl mice in the barn tx-7311", documents, rerank=reranker))[0] == len(DOCUMENTS)


def test_evaluate_scores_each_method_as_search_ranks(encoder, tmp_path):
    queries = [" ".join(text.split()[:4]) for text in DOCUMENTS[:20]]
    qrels = {f"q{number}": {f"d{number}": 1} for number in range(20)}
    documents = {f"d{number}": text for number, text in enumerate(DOCUMENTS)}
    folder = write_beir(tmp_path, documents, dict(zip(qrels, queries, strict=True)), test=qrels)
    report = encoder.evaluate(folder)
    for method, metrics in (("hybrid", report["hybrid"]), ("dense", report["metrics"])):
        found = map(rows, encoder.search(queries, folder, method=method))
        reciprocal = [1 / (1 + own.index(number)) if number in own else 0 for number, own in enumerate(found)]
        assert metrics["mrr_at_10"] == pytest.approx(np.mean(reciprocal))
    assert re.search("model.*hybrid search.*BM25", call("evaluate", encoder._unchanged_files().folder, folder).out)


@pytest.mark.parametrize("bad", [{"method": "fuzzy"}, {"min_score": float("nan")}, {"min_score": "high"}])
def test_bad_options_are_refused(encoder, bad):
    with pytest.raises(InputError, match=next(iter(bad))):
        encoder.search("owl", DOCUMENTS, **bad)
