"""`finetune` on queries and documents, and the starting model's score beside the new one."""

import json
import re
from unittest.mock import patch

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer

import bertsmith
from bertsmith import InputError
from support.beir import habits_folder, random_texts
from support.commands import call
from support.oracle import random_reference, save_reference
from support.samples import HABITS, PLACES, write
from support.sbert import save_cross_encoder, save_encoder
from support.tasks import QUICK, rows_for
from support.training import interrupted_after

TRIPLES = [
    (f"the {animal} in the {place}", " ".join(HABITS[animal]), place) for animal in HABITS for place in PLACES
]
NEW_PAIRS = [("a new query", "its answer"), ("another query", "another answer")]


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    """It has no dropout, so that its training loss can be computed exactly."""
    folder = tmp_path_factory.mktemp("encoder")
    network = random_reference(transformers.BertModel, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    base = save_reference(network, folder / "base")
    return save_encoder(folder / "model", base, prompts={"query": "cat ", "document": "dog "})


def loss_of_one_step(model, rows, output):
    """Trains on all the rows in a single step."""
    options = {"valid": NEW_PAIRS, "steps": 1, "batch_tokens": 100_000, "precision": "fp32"}
    bertsmith.finetune(rows=rows, output=output, model=model, task="similarity", **options)
    history = map(json.loads, (output / "metrics.jsonl").read_text().splitlines())
    return next(row["train_loss"] for row in history if "train_loss" in row)


@pytest.mark.parametrize("negative_count", [1, 400], ids=["one micro-batch", "several micro-batches"])
def test_the_loss_equals_its_formula_on_the_vectors_of_sentence_transformers(encoder, tmp_path, negative_count):
    windows = random_texts(2, words=(21, 21))
    negatives = random_texts(negative_count, seed=1, words=(21, 21))
    queries, documents = ["the owl", "a hen", "bee"], ["mice", "eggs", *negatives, " ".join(windows)]
    relevant = np.zeros((len(queries), len(documents)), bool)
    relevant[[0, 0, 1, 2], [0, -1, 1, 0]] = True
    rows = [
        {"query": query, "pos": np.array(documents)[own].tolist(), "neg": negatives}
        for query, own in zip(queries, relevant, strict=True)
    ]

    oracle = SentenceTransformer(str(encoder), device="cpu")
    cosines = oracle.similarity(oracle.encode_query(queries), oracle.encode_document([*documents[:-1], *windows]))
    powers = np.exp(14 * np.column_stack([cosines[:, :-2], cosines[:, -2:].amax(1)]).astype(float))
    terms, weights = [], []
    for query, document in zip(*relevant.nonzero(), strict=True):
        own = powers[query, document]
        for rivals in (powers[query, ~relevant[query]], powers[~relevant[:, document], document]):
            terms.append(-np.log(own / (own + rivals.sum())))
            weights.append(relevant[query].sum() ** -0.5)
    expected = np.average(terms, weights=weights)
    assert loss_of_one_step(encoder, rows, tmp_path) == pytest.approx(expected, abs=1e-4)


def test_a_step_with_no_negative_leaves_finite_weights(encoder, tmp_path):
    assert loss_of_one_step(encoder, [{"query": "owl", "pos": ["mice", "night"]}], tmp_path) == 0
    assert np.isfinite(bertsmith.load(tmp_path).embed("owl")).all()


def test_a_beir_folder_trains_on_train_and_validates_on_dev(trained, tmp_path):
    folder = habits_folder(tmp_path / "beir")
    test = (folder / "qrels" / "test.tsv").rename(tmp_path / "test.tsv")
    model = bertsmith.finetune(folder, tmp_path / "model", model=trained, epochs=6, negatives=2, **QUICK)
    assert model.run["queries"] == 6 and model.run["metrics"]["mrr_at_10"] == 1
    before = bertsmith.load(trained, precision="fp32").evaluate(folder / "qrels" / "dev.tsv")["metrics"]
    assert model.run["metrics_before"] == pytest.approx(before) and before["ndcg_at_10"] < 0.5
    test.rename(folder / "qrels" / "test.tsv")
    report = model.evaluate(folder)
    assert report["metrics"]["mrr_at_10"] == 1 > report["baseline"]["metrics"]["mrr_at_10"]


def test_validation_and_mining_share_their_vectors_with_search(encoder, tmp_path, cache, caplog):
    folder = habits_folder(tmp_path / "beir")
    bertsmith.load(encoder).search("owl", folder)
    caplog.clear()
    bertsmith.finetune(folder, tmp_path / "model", model=encoder, negatives=1, epochs=1)
    bertsmith.load(tmp_path / "model").search("owl", folder)
    assert "Embedding" not in caplog.text
    assert re.search("'cat '.*'dog '", caplog.text)
    assert len(list(cache.glob("vectors-*/vectors"))) == 2  # the starting model's, and the trained one's


def test_an_encoder_adapts_in_fewer_epochs_than_a_plain_bert_learns_in(encoder, trained, tmp_path_factory):
    def epochs(model):
        output = tmp_path_factory.mktemp("model")
        with interrupted_after(1):
            bertsmith.finetune(rows, output, model=model, task="similarity", valid=NEW_PAIRS, batch_tokens=1)
        return json.loads((output / "bertsmith.json").read_text())["settings"]["tuning"]["budget"]["epochs"]

    rows = list(zip(random_texts(300, seed=1), random_texts(300, seed=2), strict=True))
    assert epochs(encoder) == 1 and epochs(trained) >= 3


def test_a_reranker_gets_three_negatives_for_each_positive(trained, tmp_path, caplog):
    folder = habits_folder(tmp_path / "beir")
    model = bertsmith.finetune(folder, tmp_path / "model", model=trained, task="classify", steps=2, **QUICK)
    assert re.search(f"{36 * 8 * 3} negatives.*BM25", caplog.text) and model.info()["labels"] == ["0", "1"]
    assert model.run["baseline"]["name"] == "BM25" and "metrics_before" not in model.run
    for example in bertsmith.finetune(folder, model=trained, task="classify", negatives=3, dry_run=True)[
        "examples"
    ]:
        assert len(example["negatives"]) == 24 and not any("lays eggs" in text for text in example["negatives"])


def test_triples_train_a_reranker(trained, tmp_path):
    path = write(tmp_path / "triples.tsv", "query\tpositive\tnegative\n" + "\n".join(map("\t".join, TRIPLES)))
    valid = [
        {"query": query.removeprefix("the "), "positive": right, "negative": wrong}
        for query, right, wrong in TRIPLES
    ]
    model = bertsmith.finetune(
        path, tmp_path / "model", model=trained, task="classify", valid=valid, epochs=25, **QUICK
    )
    best, *others = model.rerank("the owl in the barn", ["barn", "hunts mice", "field"])
    assert best["index"] == 1 and best["score"] > 0.75 > 0.25 > others[0]["score"]
    assert model.evaluate(rows=valid)["metrics"] == pytest.approx(model.run["metrics"])


def test_a_reranker_starts_from_the_logit_of_a_cross_encoder(tmp_path):
    start = save_cross_encoder(tmp_path / "start", activation_fn=torch.nn.Sigmoid())
    rows = [dict(zip(("query", "pos", "neg"), triple, strict=True)) for triple in TRIPLES]
    options = QUICK | {"task": "classify", "steps": 1, "lr": 1e-12}
    model = bertsmith.finetune(rows=rows, output=tmp_path / "model", model=start, **options)
    old, new = (own.rerank("owl", ["mice", "milk"]) for own in (bertsmith.load(start, precision="fp32"), model))
    assert [rank["score"] for rank in new] == pytest.approx([rank["score"] for rank in old], abs=1e-5)
    assert model.run["metrics_before"] == model.run["metrics"]


def test_texts_with_few_distinct_answers_are_still_classes():
    rows = [{"question": query, "answer": answer} for query, answer, _ in TRIPLES]
    assert len(bertsmith.finetune(rows=iter(rows), task="classify", dry_run=True)["labels"]) == 6
    assert bertsmith.finetune(rows=rows, task="classify", negatives=1, dry_run=True)["labels"] == []
    with pytest.raises(InputError, match=r"negatives=.*labels"):
        bertsmith.finetune(rows=rows_for("classify", 20), negatives=1, dry_run=True)
    with pytest.raises(InputError, match=r"negatives=.*-1"):
        bertsmith.finetune(rows=rows, negatives=-1, dry_run=True)


def test_mined_negatives_are_the_nearest_that_score_clearly_under_the_positive(encoder, tmp_path):
    queries, answers = random_texts(60, seed=1), random_texts(60, seed=2)
    answers[10] = answers[0].upper() + "!"  # a near-duplicate
    queries[11] = queries[1] + "?"  # so that its answer is right for query 1 too
    lines = [json.dumps({"query": query, "pos": [answer]}) for query, answer in zip(queries, answers, strict=True)]
    path = write(tmp_path / "pairs.jsonl", "\n".join(lines))
    with patch("bertsmith.runtime.hardware._native_precision", return_value="fp32"):
        shown = call("finetune", path, "--model", encoder, "--negatives", 3, "--dry-run", "--json").json["examples"]

    oracle = SentenceTransformer(str(encoder), device="cpu")
    scores = oracle.similarity(oracle.encode_query(queries), oracle.encode_document(answers)).numpy()
    for row, example in enumerate(shown):
        ceiling = scores[row, row] - 0.05 * abs(scores[row, row] - scores[row].mean())
        likely_right = {(0, 10), (1, 11)}
        under = [n for n in np.argsort(-scores[row]) if scores[row, n] <= ceiling and (row, n) not in likely_right]
        assert example["negatives"] == [answers[number] for number in under[:3]]
    assert sum(len(example["negatives"]) for example in shown) > 10


def test_a_run_that_resumes_ends_as_one_that_never_stopped(encoder, tmp_path):
    def train(name):
        return bertsmith.finetune(folder, tmp_path / name, model=encoder, negatives=1, steps=6, **QUICK)

    folder = habits_folder(tmp_path / "beir")
    (folder / "qrels" / "dev.tsv").unlink()
    with interrupted_after(3):
        train("stopped")
    resumed, whole = train("stopped"), train("whole")
    np.testing.assert_array_equal(resumed.embed("the owl"), whole.embed("the owl"))
    assert resumed.run["metrics_before"] == whole.run["metrics_before"] and whole.run["queries"] == 7


@pytest.mark.parametrize("task", ["classify", "regress", "tag", "similarity"])
def test_a_run_shows_the_starting_models_metrics(tuned, tmp_path, task):
    valid = rows_for(task, 40, seed=2)
    options = QUICK | {"task": task, "steps": 1, "lr": 1e-12}
    rows = rows_for(task, 60)
    before = bertsmith.load(tuned(task), precision="fp32").evaluate(rows=valid)["metrics"]
    run = bertsmith.finetune(rows=rows, output=tmp_path, model=tuned(task), valid=valid, **options).run
    assert run["metrics_before"] == pytest.approx(before, rel=1e-3, abs=1e-3)


def test_of_epochs_that_tie_with_the_starting_model_the_first_is_kept(tuned, tmp_path):
    pairs = [{"query": f"the {animal}", "positive": f"the {animal} {animal}"} for animal in ("owl", "cat", "dog")]
    valid = [pair | {"query": pair["query"].removeprefix("the ")} for pair in pairs]
    options = QUICK | {"task": "similarity", "epochs": 3, "lr": 1e-12}
    run = bertsmith.finetune(rows=pairs, output=tmp_path, model=tuned("similarity"), valid=valid, **options).run
    assert run["metrics"] == run["metrics_before"] and (run["best_epoch"], run["epochs"]) == (1, 3)
