"""`search`, `rerank`, and `evaluate` on rankings, against sentence-transformers and pytrec_eval."""

import csv
import json
import pickle
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow
import pytest
import pytrec_eval
import torch
from scipy.stats import binomtest
from sentence_transformers import CrossEncoder, SentenceTransformer

import bertsmith
from bertsmith import InputError
from bertsmith.data.opening import are_texts
from support.beir import random_texts, write_beir
from support.commands import COMMAND, call
from support.samples import write
from support.sbert import save_cross_encoder, save_encoder
from support.server import serving

pytestmark = pytest.mark.usefixtures("cache")
PROMPTS = {"query": "the cat . ", "document": "dog "}
DOCUMENTS = list(dict.fromkeys(random_texts(120)))
QUERIES = random_texts(5, seed=1)
# Each fills a window, which has room for 21 tokens beside the document's prompt.
PASSAGES = random_texts(3, seed=2, words=(21, 21))
FAQ = "id,question,answer\n7,the cat drinks milk,=Yes\n8,,None\n9,the owl hunts mice,At night\n"


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return save_encoder(tmp_path_factory.mktemp("encoder") / "model", prompts=PROMPTS)


@pytest.fixture(scope="module")
def cross_encoder(tmp_path_factory):
    return save_cross_encoder(tmp_path_factory.mktemp("cross") / "model", activation_fn=torch.nn.Sigmoid())


def ours(folder):
    return bertsmith.load(folder, precision="fp32")


def their_scores(folder, queries, documents):
    oracle = SentenceTransformer(str(folder), device="cpu")
    return oracle.similarity(oracle.encode_query(queries), oracle.encode_document(documents)).numpy()


def embeddings_logged(caplog):
    """For each search since the last call: how many documents were embedded, and how many were cached, if any."""
    messages = [message for message in caplog.messages if message.startswith("Embedding")]
    caplog.clear()
    return [tuple(map(int, re.findall(r"\d+", message))) for message in messages]


@pytest.mark.parametrize("similarity", ["cosine", "dot", "manhattan"])
def test_hits_equal_those_of_sentence_transformers(tmp_path, similarity):
    folder = save_encoder(tmp_path / "model", prompts=PROMPTS, similarity_fn_name=similarity)
    documents = [*DOCUMENTS, " ".join(PASSAGES)]
    results = ours(folder).search(QUERIES, documents, top_k=500, truncate=True, method="dense")
    for result, scores in zip(results, their_scores(folder, QUERIES, documents), strict=True):
        rows, found = ([hit[key] for hit in result["hits"]] for key in ("row", "score"))
        assert sorted(rows) == list(range(len(documents))) and found == sorted(found, reverse=True)
        assert [hit["text"] for hit in result["hits"]] == [documents[row] for row in rows]
        np.testing.assert_allclose(found, scores[rows], atol=1e-4)


def test_a_long_document_scores_by_its_best_window_and_shows_it(encoder):
    document, model = " ".join(PASSAGES), ours(encoder)
    queries = [*(passage[:60] for passage in PASSAGES), *QUERIES]
    shown = set()
    for query, scores in zip(queries, their_scores(encoder, queries, PASSAGES), strict=True):
        (hit,) = model.search(query, [document])["hits"]
        assert hit["text"] == document[hit["start"] : hit["end"]] == PASSAGES[scores.argmax()]
        assert hit["score"] == pytest.approx(scores.max(), abs=1e-5)
        assert model.rerank(query, [document])[0]["score"] == pytest.approx(scores.max(), abs=1e-5)
        shown.add(hit["text"])
    assert len(shown) > 1


def test_given_prompts_replace_the_models(encoder):
    model = ours(encoder)
    (hit,) = model.search("owl", ["milk"], prompt="hen ", document_prompt="bee ")["hits"]
    query, document = SentenceTransformer(str(encoder), device="cpu").encode(
        ["hen owl", "bee milk"], normalize_embeddings=True
    )
    assert hit["score"] == pytest.approx(query @ document, abs=1e-5)


def test_only_new_texts_are_embedded_and_only_by_the_same_model(encoder, tmp_path, cache, caplog):
    path = write(tmp_path / "documents.txt", "\n".join(DOCUMENTS[:20]))
    model = ours(encoder)
    first = model.search("owl", path)
    assert embeddings_logged(caplog) == [(20,)]
    in_memory = ours(shutil.copytree(encoder, tmp_path / "copy")).search("owl", DOCUMENTS[:20])
    assert [hit | {"line": hit["row"] + 1, "heading": None} for hit in in_memory["hits"]] == first["hits"]
    assert model.search("owl", path) == first and embeddings_logged(caplog) == []

    write(path, "\n".join(["the owl", *DOCUMENTS[:20]]))
    assert len(model.search("owl", path, top_k=99)["hits"]) == 21
    assert embeddings_logged(caplog) == [(1, 20)]
    assert len(list(cache.glob("documents-*"))) == 1

    model.search("owl", path, document_prompt="")
    ours(save_encoder(tmp_path / "other", mode="max", prompts=PROMPTS)).search("owl", path)
    shutil.rmtree(cache, ignore_errors=True)  # Windows keeps the empty files that mark an entry as in use
    model.search("owl", path, document_prompt="")
    assert embeddings_logged(caplog) == [(21,)] * 3
    assert pickle.loads(pickle.dumps(model)).search("owl", DOCUMENTS[:20]) == in_memory


def cache_holds(cache, text):
    return any(text.encode() in path.read_bytes() for path in cache.rglob("*") if path.is_file())


ANSWERS = ["plain", 'two\r\nlines, "quoted"', "", "=1+1", "鸟", "secret-4711"]


@pytest.mark.parametrize("held_bytes", [0, 2**20])
@pytest.mark.parametrize(
    "name", ["a.csv", "a.tsv", "a.csv.gz", "cr.csv", "utf-16.csv", "gbk.csv", "a.jsonl", "a.json", "a.parquet"]
)
def test_fields_come_from_the_source_and_never_reach_the_cache(
    encoder, tmp_path, cache, monkeypatch, name, held_bytes
):
    monkeypatch.setattr("bertsmith.search.documents._MAX_BYTES_HELD", held_bytes)
    frame = pd.DataFrame(
        {"text": ["owl", "cat", "dog", " ", "hen", "bee", "owl"], "answer": [*ANSWERS[:3], "x", *ANSWERS[3:]]}
    )
    path = tmp_path / name
    encoding = {"utf-16.csv": "utf-16", "gbk.csv": "gbk"}.get(name)
    if "json" in name:
        frame.to_json(path, orient="records", lines=name.endswith("l"))
    elif name == "a.parquet":
        frame.to_parquet(path, row_group_size=3)
    else:
        end = "\r" if name == "cr.csv" else "\r\n"
        frame.to_csv(
            path,
            sep="\t" if "tsv" in name else ",",
            index=False,
            encoding=encoding or "utf-8-sig",
            lineterminator=end,
        )
    for _ in ("cold", "warm"):
        model = ours(encoder)
        hits = model.search("owl", path, encoding=encoding)["hits"]
        assert [hit["fields"]["answer"] for hit in sorted(hits, key=lambda hit: hit["row"])] == ANSWERS
        assert model.search("owl", path, encoding=encoding, top_k=2)["hits"] == hits[:2]
    assert cache_holds(cache, "hen") and not cache_holds(cache, "secret-4711")


def test_skipped_rows_are_reported_from_the_cache_too(encoder, tmp_path, caplog):
    path = write(tmp_path / "faq.csv", FAQ)
    for _ in ("cold", "warm"):
        caplog.clear()
        ours(encoder).search("owl", path)
        assert re.search("1 row.*no text", caplog.text)


def test_each_table_of_a_folder_gives_its_own_fields(encoder, tmp_path):
    first = write(tmp_path / "docs" / "a.csv", "text,answer\nthe owl,one\n\n\nthe cat,two\n")
    second = write(tmp_path / "docs" / "b.csv", "text\nthe dog\n")
    third = write(tmp_path / "docs" / "c.jsonl", '\n{"text": "the hen", "n": 3}')
    hits = ours(encoder).search("owl", tmp_path / "docs")["hits"]
    assert {hit["row"]: hit["fields"] for hit in hits} == {
        0: {"file": str(first), "answer": "one"},
        1: {"file": str(first), "answer": "two"},
        2: {"file": str(second)},
        3: {"file": str(third), "n": 3},
    }


def test_the_cache_drops_a_deleted_file_and_keeps_a_renamed_one(encoder, tmp_path, cache, caplog):
    model = ours(encoder)
    path = write(tmp_path / "docs" / "a.txt", "the owl hunts mice\nthe cat")
    archive = Path(shutil.make_archive(tmp_path / "docs", "zip", tmp_path / "docs"))
    model.search("owl", path)
    path = path.rename(tmp_path / "b.txt")
    model.search("owl", path)
    model.search("owl", archive)
    assert embeddings_logged(caplog) == [(2,)]
    path.unlink()
    archive.unlink()
    model.search("owl", write(tmp_path / "other.txt", "the hen"))
    assert not cache_holds(cache, "hunts mice") and len(list(cache.iterdir())) == 2


def test_a_search_goes_on_while_its_file_is_edited_and_searched_again(encoder, tmp_path):
    path = write(tmp_path / "faq.csv", FAQ)
    queries = write(tmp_path / "queries.txt", "owl\n" * 3000)  # their hits fill the pipe, so the command waits
    command = [*COMMAND, "search", encoder, path, "--input", queries, "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, encoding="utf-8") as search:
        lines = [search.stdout.readline()]
        write(path, "id,question,answer\n1,the hen,new\n")
        assert bertsmith.load(encoder).search("owl", path)["hits"][0]["fields"]["answer"] == "new"
        lines += search.stdout
    answers = [sorted(hit["fields"]["answer"] for hit in json.loads(line)["hits"]) for line in lines]
    assert answers == [["=Yes", "At night"]] * 3000


def test_damage_to_any_file_of_the_cache_is_repaired(encoder, tmp_path, cache):
    path = write(tmp_path / "faq.csv", FAQ)
    expected = ours(encoder).search("owl", path)["hits"]
    files = [file for file in cache.rglob("*") if file.is_file() and file.stat().st_size]
    assert len(files) == 8
    for file in files:
        size = file.stat().st_size
        with file.open("r+b") as opened:
            opened.seek(size - min(size, 8) if file.name != "texts" else 4)
            opened.write(np.float32("nan").tobytes())
        hits = ours(encoder).search("owl", path)["hits"]
        assert hits == [
            hit | {key: pytest.approx(hit[key], abs=1e-5) for key in ("score", "rank_score")} for hit in expected
        ]


def test_text_that_the_model_cannot_read_neither_finds_nor_is_found(encoder, cross_encoder, tmp_path):
    model, foreign = ours(encoder), ["Привет мир", "Где моя посылка"]
    documents = ["the owl", foreign[0], "the cat"]
    for rerank in (None, cross_encoder):
        found, blank, unreadable = model.search(["owl", " ", foreign[1]], documents, rerank=rerank)
        assert sorted(hit["row"] for hit in found["hits"]) == [0, 2] and "reason" not in found
        assert blank["hits"] == unreadable["hits"] == []
        assert "blank" in blank["reason"] and "unreadable" in unreadable["reason"]
    for mostly_foreign in (foreign[:1], [*foreign, "the owl"]):
        with pytest.raises(InputError, match="cannot read"):
            model.search("owl", mostly_foreign)
    path = write(tmp_path / "documents.txt", "\n".join(documents))
    assert "unreadable" in call("search", encoder, path, foreign[1]).out
    assert "cannot read" in call("search", encoder, path, "--input", write(tmp_path / "q.txt", foreign[1])).err
    last = ours(cross_encoder).rerank("owl", documents)[-1]
    assert (last["index"], last["score"]) == (1, None) and "unreadable" in last["reason"]


def test_a_list_that_changes_in_place_is_read_again(encoder):
    model, rows = ours(encoder), [{"text": "the owl", "answer": "old"}]
    model.search("owl", rows)
    rows[0]["answer"] = "new"
    assert model.search("owl", rows)["hits"][0]["fields"] == {"answer": "new"}


@pytest.mark.parametrize(
    ("name", "content", "options", "expected"),
    [
        (
            "faq.csv",
            FAQ,
            {},
            [
                (0, "the cat drinks milk", {"id": "7", "answer": "=Yes"}),
                (2, "the owl hunts mice", {"id": "9", "answer": "At night"}),
            ],
        ),
        (
            "both.csv",
            "id,title,body\n1,cat,drinks milk\n",
            {"text_column": ["title", "body"]},
            [(0, "cat drinks milk", {"id": "1"})],
        ),
        (
            "pairs.tsv",
            "who drinks the milk?\tthe cat in the barn\nwho hunts the mice?\tthe owl in the field\n",
            {},
            [
                (0, "who drinks the milk?", {"column_2": "the cat in the barn"}),
                (1, "who hunts the mice?", {"column_2": "the owl in the field"}),
            ],
        ),
        (
            "rows.jsonl",
            '{"text": "the cat", "tags": [1], "x": NaN}\n',
            {},
            [(0, "the cat", {"tags": [1], "x": None})],
        ),
        ("lines.txt", "the cat\nthe owl\n", {}, [(0, "the cat", {}), (1, "the owl", {})]),
        (
            "corpus.txt",
            "The cat.\nMilk.\n\nThe owl.\n",
            {"format": "paragraphs"},
            [(0, "The cat.\nMilk.", {}), (1, "The owl.", {})],
        ),
        ("corpus.txt", "cat\nmilk\n\nowl\n", {"format": "text"}, [(0, "cat", {}), (1, "milk", {}), (3, "owl", {})]),
        (
            "wiki",
            '<doc id="1">\ncat\n\nmilk\n</doc>\n<doc id="2">\nowl\n</doc>\n',
            {},
            [(0, "cat\nmilk", {}), (1, "owl", {})],
        ),
    ],
)
def test_a_hit_has_its_row_and_the_other_columns(encoder, tmp_path, name, content, options, expected):
    hits = ours(encoder).search("cat", write(tmp_path / name, content), **options)["hits"]
    assert sorted((hit["row"], hit["text"], hit["fields"]) for hit in hits) == expected


def test_folders_archives_and_frames_are_documents_too(encoder, tmp_path):
    def found(documents, field):
        return {hit["text"]: hit["fields"][field] for hit in ours(encoder).search("cat", documents)["hits"]}

    files = {text: str(write(tmp_path / "notes" / f"{text}.txt", text)) for text in ("cat", "owl")}
    assert found(tmp_path / "notes", "file") == files
    beir = write_beir(tmp_path / "beir", {"a": "cat", "b": "owl"}, {"q": "?"})
    archive = shutil.make_archive(tmp_path / "beir", "zip", tmp_path, "beir")
    assert found(beir, "_id") == found(archive, "_id") == {"cat": "a", "owl": "b"}
    assert found(pd.DataFrame({"text": ["cat", "owl"], "n": [1.5, None]}), "n") == {"cat": 1.5, "owl": None}


def test_every_way_to_rerank_equals_the_cross_encoder(encoder, cross_encoder):
    query, reranker = QUERIES[0], ours(cross_encoder)
    texts = [hit["text"] for hit in ours(encoder).search(query, DOCUMENTS, top_k=100)["hits"]]
    expected = CrossEncoder(str(cross_encoder), device="cpu").rank(query, texts)
    ranks = reranker.rerank(query, texts)
    assert [rank["index"] for rank in ranks[:10]] == [rank["corpus_id"] for rank in expected[:10]]
    scores = pytest.approx([rank["score"] for rank in expected], abs=1e-5)
    with serving(reranker) as client:
        served = client.post("/rerank", json={"query": query, "texts": texts}).json()
    assert [rank["score"] for rank in ranks] == scores and [rank["score"] for rank in served] == scores
    hits = ours(encoder).search(query, DOCUMENTS, top_k=3, rerank=cross_encoder)["hits"]
    assert [hit["text"] for hit in hits] == [rank["text"] for rank in ranks[:3]]
    assert [hit["score"] for hit in hits] == pytest.approx([rank["score"] for rank in ranks[:3]], abs=1e-5)


def test_a_reranked_long_document_scores_by_its_best_window_and_shows_it(encoder, cross_encoder):
    passages = random_texts(3, seed=3, words=(20, 20))  # each fills a window, beside a query of one token
    oracle, reranker = CrossEncoder(str(cross_encoder), device="cpu"), ours(cross_encoder)
    for query in ("owl", "cat", "milk"):
        scores = oracle.predict([(query, passage) for passage in passages])
        (hit,) = ours(encoder).search(query, [" ".join(passages)], rerank=reranker)["hits"]
        (rank,) = reranker.rerank(query, [" ".join(passages)])
        assert hit["text"] == passages[scores.argmax()]
        assert hit["score"] == rank["score"] == pytest.approx(scores.max(), abs=1e-5)


def test_the_command_prints_a_line_a_query_and_saves_a_row_a_hit(encoder, tmp_path):
    faq, queries = write(tmp_path / "faq.csv", FAQ), write(tmp_path / "q.csv", "id,query\na,the owl\nb,\n")
    command = ["search", encoder, faq, "--precision", "fp32"]
    expected = ours(encoder).search(["the owl", ""], faq)
    assert call(*command, "--input", queries, "-o", tmp_path / "hits.csv", "--json").lines == expected
    with (tmp_path / "hits.csv").open(encoding="utf-8-sig", newline="") as file:
        saved = list(csv.DictReader(file))
    assert [(row["id"], row["hit_rank"]) for row in saved] == [("a", "1"), ("a", "2"), ("b", "")]
    assert {(row["hit_row"], row["hit_id"], row["hit_answer"]) for row in saved[:2]} == {
        ("0", "7", "'=Yes"),
        ("2", "9", "At night"),
    }
    assert call(*command, "owl", "-o", tmp_path / "hits.parquet", "--top-k", 1).code == 0
    assert pd.read_parquet(tmp_path / "hits.parquet")["hit_rank"].tolist() == [1]
    assert "answer: At night" in call(*command, "owl").out
    assert str(faq) in call(*command, "owl", "-o", faq).err and faq.read_text("utf-8") == FAQ


@pytest.mark.parametrize("header", ["query", "Question", "问题"])
def test_queries_are_found_by_their_header_beside_another_text(encoder, tmp_path, header):
    faq = write(tmp_path / "faq.csv", FAQ)
    queries = write(tmp_path / "q.csv", f"text,{header}\nthe cat drinks milk,the owl hunts mice\n")
    found = call("search", encoder, faq, "--precision", "fp32", "--input", queries, "--json").lines
    assert found == ours(encoder).search(["the owl hunts mice"], faq)


def test_bad_arguments_are_refused_before_any_embedding(encoder, cross_encoder, tuned, tmp_path, caplog):
    model = ours(encoder)
    wide = write(
        tmp_path / "wide.csv", "a,b,c\n" + "the cat drinks milk,the owl hunts mice,the hen lays eggs\n" * 3
    )
    for message, search in {
        "top_k=.*0": lambda: model.search("owl", DOCUMENTS, top_k=0),
        re.escape(str(tuned("classify"))): lambda: model.search("owl", DOCUMENTS, rerank=tuned("classify")),
        "rerank=": lambda: ours(cross_encoder).search("owl", DOCUMENTS),
        "no text": lambda: model.search("owl", ["", " "]),
        "queries.*None": lambda: model.search([None], DOCUMENTS),
        "strings.*7": lambda: model.search("owl", ["cat", 7]),
        "pathlib.Path": lambda: model.search("owl", [str(wide)]),
        "one text": lambda: model.search("owl", "one text"),
        "Document 1.*2,000,000": lambda: model.search("owl", ["cat", "a" * 2_000_001]),
        "(?s)wide.csv.*text_column=": lambda: model.search("owl", wide, header=True),
    }.items():
        with pytest.raises(InputError, match=message):
            search()
    assert embeddings_logged(caplog) == []


def test_the_command_refuses_bad_input_before_it_loads_a_model(tmp_path):
    faq, model = write(tmp_path / "faq.csv", FAQ), tmp_path / "absent-model"
    for named, arguments in {
        "absent.txt": [faq, "--input", tmp_path / "absent.txt"],
        "absent.csv": [tmp_path / "absent.csv", "owl"],
        "--top-k": [faq, "owl", "--top-k", 0],
        "--prompt-name": [faq, "owl", "--prompt", "a", "--prompt-name", "b"],
        "headline": [faq, "owl", "--text-column", "headline"],
        str(faq): [faq, "owl", "-o", faq],
        "absent-model": [faq, "owl"],
    }.items():
        refused = call("search", model, *arguments, "--rerank", model)
        assert refused.code != 0 and named in refused.err
        assert ("absent-model" in refused.err) == (named == "absent-model")


def test_a_folder_of_texts_that_changes_while_it_is_opened_is_refused(encoder, tmp_path, monkeypatch):
    """Otherwise the cache would keep the old texts under the hash of the new ones."""
    first, _ = (write(tmp_path / "notes" / f"{text}.txt", text) for text in ("cat", "owl"))

    def open_and_edit(*arguments, **keywords):
        answer = are_texts(*arguments, **keywords)
        write(first, "the hen")
        return answer

    monkeypatch.setattr("bertsmith.search.documents.are_texts", open_and_edit)
    with pytest.raises(InputError, match=r"cat\.txt changed"):
        ours(encoder).search("owl", first.parent)


def trec_metrics(qrels, ids, scores):
    run = {query: dict(zip(ids, map(float, own), strict=True)) for query, own in zip(qrels, scores, strict=True)}
    rows = pytrec_eval.RelevanceEvaluator(qrels, {"ndcg_cut.10", "recall.100", "recip_rank"}).evaluate(run).values()
    return {
        "ndcg_at_10": np.mean([row["ndcg_cut_10"] for row in rows]),
        "mrr_at_10": np.mean([row["recip_rank"] * (row["recip_rank"] >= 0.1) for row in rows]),
        "recall_at_100": np.mean([row["recall_100"] for row in rows]),
    }


def test_evaluate_on_a_beir_folder_equals_pytrec_eval(encoder, cross_encoder, tmp_path):
    documents = {f"d{number}": text for number, text in enumerate(DOCUMENTS)}
    queries = {f"q{number}": text for number, text in enumerate(QUERIES)}
    qrels = {
        query: {key: 1 + n % 2 for n, key in enumerate(documents) if n % 5 == int(query[1])} for query in queries
    }
    folder = write_beir(tmp_path / "beir", documents, queries, test=qrels, dev={"q0": {"d0": 1}})
    report = call("evaluate", encoder, folder, "--precision", "fp32", "--json").json
    assert report["metrics"] == pytest.approx(
        trec_metrics(qrels, documents, their_scores(encoder, QUERIES, DOCUMENTS))
    )
    assert (report["baseline"]["name"], report["queries"], report["candidates"]) == ("BM25", 5, len(DOCUMENTS))
    assert ours(encoder).evaluate(folder / "qrels" / "dev.tsv")["queries"] == 1

    # Every document has the word "hen", so that BM25 hands them all to the reranker.
    few = {key: f"hen {text}" for key, text in list(documents.items())[:40]}
    asked = {key: f"hen {text}" for key, text in queries.items()}
    oracle = CrossEncoder(str(cross_encoder), device="cpu")
    scores = [oracle.predict([(query, text) for text in few.values()]) for query in asked.values()]
    reranked = ours(cross_encoder).evaluate(write_beir(tmp_path / "few", few, asked, test=qrels))
    assert reranked["metrics"] == pytest.approx(trec_metrics(qrels, few, scores))


def test_a_file_of_pairs_has_the_same_metrics(encoder):
    queries, answers = random_texts(30, seed=5), DOCUMENTS[:30]
    report = ours(encoder).evaluate(
        rows=[{"query": q, "positive": a} for q, a in zip(queries, answers, strict=True)]
    )
    scores, ids = their_scores(encoder, queries, answers), list(map(str, range(30)))
    expected = trec_metrics({key: {key: 1} for key in ids}, ids, scores)
    assert report["metrics"] == pytest.approx(expected | {"recall_at_1": np.mean(scores.argmax(1) == range(30))})

    wilson = binomtest(int((scores.argmax(1) == range(30)).sum()), 30).proportion_ci(method="wilson")
    assert report["intervals"]["recall_at_1"] == pytest.approx(list(wilson), abs=1e-4)

    ranks = 1 + (scores > scores.diagonal()[:, None]).sum(1)
    standard_error = np.std((ranks <= 10) / ranks) / 30**0.5
    high = report["intervals"]["mrr_at_10"][1]
    assert high - expected["mrr_at_10"] == pytest.approx(1.96 * standard_error, rel=0.15)


def test_a_prompt_applies_to_both_texts_of_pairs_unless_documents_have_their_own(encoder):
    queries, answers = random_texts(30, seed=5), DOCUMENTS[:30]
    rows = [{"query": query, "positive": answer} for query, answer in zip(queries, answers, strict=True)]
    shared, same, other = (
        ours(encoder).evaluate(rows=rows, prompt="hen ", document_prompt=prompt)["metrics"]
        for prompt in (None, "hen ", PROMPTS["document"])
    )
    assert shared == same != other


def test_a_query_in_the_corpus_is_not_its_own_hit(tuned, tmp_path):
    documents = {"1": "the owl hunts", "2": "the owl hunts mice", "3": "milk"}
    folder = write_beir(
        tmp_path, documents, {"1": "the owl hunts", "3": "owl"}, test={"1": {"2": 1}, "3": {"3": 1}}
    )
    assert ours(tuned("similarity")).evaluate(folder)["baseline"]["metrics"]["mrr_at_10"] == 0.5


def test_qrels_are_read_by_their_header(encoder, tmp_path):
    folder = write_beir(tmp_path, {"7": "owl", "8": "owl owl", "9": "owl cat hen"}, {"1": "owl"})
    write(
        folder / "qrels" / "test.tsv", "score\tremark\tCorpus_ID\tquery-id\n2\tsure\t7\t1\n0\t\t8\t1\n1\t\t9\t1\n"
    )
    expected = trec_metrics({"1": {"7": 2, "8": 0, "9": 1}}, ["8", "7", "9"], [[3, 2, 1]])
    assert ours(encoder).evaluate(folder)["baseline"]["metrics"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("qrels/test.tsv", "q\td\t1\nq\td\thigh\n", "test.tsv, line 2"),
        ("qrels/test.tsv", "d\tq\t1\n", "test.tsv.*query 'd'.*document 'q'"),
        ("qrels/test.tsv", None, "test.tsv.*dev.tsv"),
        ("queries.jsonl", None, "queries.jsonl"),
        ("corpus.jsonl", "[\n", "corpus.jsonl, line 1.*BEIR"),
        ("corpus.jsonl", '{"id": "d", "text": "owl"}\n', "corpus.jsonl, line 1.*'_id'"),
        ("corpus.jsonl", (json.dumps({"_id": "d", "text": "owl"}) + "\n") * 2, "corpus.jsonl.*_id 'd'"),
    ],
)
def test_a_faulty_beir_folder_is_refused(encoder, tmp_path, file, content, message):
    folder = write_beir(tmp_path, {"d": "owl"}, {"q": "owl"}, test={"q": {"d": 1}}, dev={"q": {"d": 1}})
    (folder / file).unlink()
    if content:
        write(folder / file, content)
    with pytest.raises(InputError, match=message):
        ours(encoder).evaluate(folder)


@pytest.mark.parametrize(
    "column",
    [pd.Series(["the dog", None, float("nan"), "the cat"]), pyarrow.array(["the dog", None, "", "the cat"])],
)
def test_a_blank_cell_of_a_column_is_skipped(encoder, column):
    hits = bertsmith.load(encoder).search("the cat", column)["hits"]
    assert [(hit["row"], hit["text"]) for hit in hits] == [(3, "the cat"), (0, "the dog")]
