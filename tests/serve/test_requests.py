"""Every key of a request is honoured or refused, and no route gives a sure answer to a text that says nothing."""

import math
from contextlib import ExitStack
from functools import cache

import numpy as np
import pytest
import torch
import transformers

import bertsmith
from support.oracle import random_reference, save_reference
from support.samples import write
from support.sbert import save_cross_encoder
from support.server import served
from support.tasks import QUICK, TASKS, as_input, rows_for, sentence

TEXT, OTHER = sentence("owl", "barn"), sentence("cat", "field")
NONSENSE = pytest.mark.parametrize(
    ("text", "reason"), [("", "blank"), (" \n", "blank"), ("这家店太差了", "unreadable")]
)
# A model, a route and a body that it takes.
REQUESTS = [
    ("classify", "/predict", {"inputs": TEXT}),
    ("classify", "/", {"inputs": TEXT}),
    ("similarity", "/", {"inputs": TEXT}),
    ("similarity", "/embed", {"inputs": TEXT}),
    ("similarity", "/v1/embeddings", {"input": TEXT, "model": "any", "user": "me"}),
    ("similarity", "/tokenize", {"inputs": TEXT}),
    ("similarity", "/similarity", {"inputs": {"source_sentence": TEXT, "sentences": [OTHER]}}),
    ("similarity", "/", {"inputs": {"source_sentence": TEXT, "sentences": [OTHER]}}),
    ("reranker", "/rerank", {"query": TEXT, "texts": [OTHER]}),
    ("reranker", "/", {"query": TEXT, "texts": [OTHER]}),
]


@pytest.fixture(scope="module")
def post(tuned, tmp_path_factory):
    with ExitStack() as clients:

        @cache
        def client_for(task):
            if task == "reranker":
                return clients.enter_context(served(save_cross_encoder(tmp_path_factory.mktemp(task) / "model")))
            return clients.enter_context(served(tuned(task)))

        yield lambda task, route, body: client_for(task).post(route, json=body)


def assert_refused(response, *words):
    assert response.status_code == 422
    assert all(word in response.text for word in words), response.text


@pytest.mark.parametrize(("task", "route", "body"), REQUESTS)
def test_a_key_that_is_not_read_is_refused_by_name(post, task, route, body):
    harmless = {"parameters": None, "options": {"wait_for_model": True}, "truncate": None}
    assert post(task, route, body | harmless).json() == post(task, route, body).raise_for_status().json()
    assert_refused(post(task, route, body | {"truncat": True}), "'truncat'")
    assert_refused(post(task, route, body | {"parameters": {"truncat": True}}), "'truncat'")
    assert_refused(post(task, route, body | {"options": {"truncate": True}}), "options.truncate")


def test_a_key_inside_an_input_is_read_or_refused(post):
    assert_refused(
        post("classify", "/predict", {"inputs": [TEXT, {"text": TEXT, "context": OTHER}]}), "1: 'context'"
    )
    inputs = {"source_sentence": TEXT, "sentences": [OTHER], "weights": [1]}
    assert_refused(post("similarity", "/similarity", {"inputs": inputs}), "inputs.weights")


@pytest.mark.parametrize("route", ["/embed", "/"])
def test_parameters_mean_what_they_mean_at_the_top(tmp_path, route):
    reference = random_reference(transformers.BertModel)
    tokenizer = transformers.AutoTokenizer.from_pretrained(save_reference(reference, tmp_path))
    with torch.no_grad():
        mean = reference(**tokenizer(TEXT, return_tensors="pt"))[0].mean(1)
    body = {"inputs": TEXT, "parameters": {"normalize": False, "dimensions": 5}}
    with served(tmp_path) as client:
        np.testing.assert_allclose(client.post(route, json=body).json(), mean[:, :5], atol=1e-5)
        assert_refused(client.post(route, json=body | {"normalize": True}), "normalize", "parameters")


def test_the_root_gives_a_regressors_value(post, tuned):
    values = [
        result["value"] for result in bertsmith.load(tuned("regress"), precision="fp32").predict([TEXT, OTHER])
    ]
    found = post("regress", "/", {"inputs": [TEXT, OTHER]}).json()
    assert min(values) > 100_000
    assert [one["score"] for (one,) in found] == pytest.approx(values, rel=1e-5)
    assert_refused(post("regress", "/", {"inputs": TEXT, "min_score": 0.5}), "min_score")
    assert_refused(post("regress", "/", {"inputs": TEXT, "function_to_apply": "softmax"}), "function_to_apply")


def test_the_root_applies_the_activation_that_a_cross_encoder_declares(post):
    pair = {"inputs": [TEXT, OTHER]}
    (logit,), (score,) = (post("reranker", "/", pair | {"raw_scores": raw}).json() for raw in (True, False))
    assert score["score"] == pytest.approx(1 / (1 + math.exp(-logit["score"])))


def test_the_root_leaves_out_labels_under_min_score(tmp_path):
    reference = random_reference(transformers.BertForSequenceClassification, num_labels=3)
    reference.classifier.weight.data.zero_()
    reference.classifier.bias.data = torch.tensor([0.2, 0.5, 0.3]).log()
    with served(save_reference(reference, tmp_path)) as client:
        for keys, labels in [
            ({"min_score": 0.25}, ["LABEL_1", "LABEL_2"]),
            ({"min_score": 0.25, "top_k": 1}, ["LABEL_1"]),
            ({"min_score": 0.99}, []),
        ]:
            flat = client.post("/", json={"inputs": TEXT} | keys).json()
            assert [one["label"] for one in flat] == labels
            assert client.post("/", json={"inputs": TEXT, "parameters": keys}).json() == [flat]
        assert_refused(client.post("/", json={"inputs": TEXT, "min_score": 0.5, "raw_scores": True}), "min_score")
        both = {"inputs": TEXT, "raw_scores": True, "function_to_apply": "sigmoid"}
        assert_refused(client.post("/", json=both), "raw_scores", "function_to_apply")


@NONSENSE
@pytest.mark.parametrize("task", TASKS)
def test_predict_gives_a_null_and_answers_the_other_inputs(post, task, text, reason):
    given = as_input(rows_for(task, 1)[0])
    nonsense = {key: [text, text] if key == "choices" else text for key in given}
    null, answer = post(task, "/predict", {"inputs": [nonsense, given]}).json()
    assert reason in null.pop("reason")
    assert null == dict.fromkeys(answer)


@NONSENSE
@pytest.mark.parametrize(
    ("task", "route", "body", "place"),
    [
        ("classify", "/", lambda text: {"inputs": [TEXT, text]}, "Input 1"),
        ("regress", "/", lambda text: {"inputs": text}, "Input 0"),
        ("similarity", "/", lambda text: {"inputs": [TEXT, text]}, "Input 1"),
        ("similarity", "/embed", lambda text: {"inputs": [TEXT, text], "prompt": "the owl "}, "Input 1"),
        ("similarity", "/v1/embeddings", lambda text: {"input": [TEXT, text]}, "Input 1"),
        ("similarity", "/", lambda text: {"inputs": {"source_sentence": text, "sentences": [TEXT]}}, "source_"),
        ("similarity", "/", lambda text: {"inputs": {"source_sentence": TEXT, "sentences": [text]}}, "Sentence 0"),
        ("similarity", "/rerank", lambda text: {"query": text, "texts": [TEXT]}, "query"),
        ("reranker", "/rerank", lambda text: {"query": text, "texts": [TEXT]}, "query"),
    ],
)
def test_a_route_that_has_no_null_names_the_input(post, task, route, body, place, text, reason):
    assert_refused(post(task, route, body(text)), place, reason)


@NONSENSE
@pytest.mark.parametrize("task", ["similarity", "reranker"])
def test_rerank_puts_such_a_text_last_with_no_score(post, task, text, reason):
    first, last = post(task, "/rerank", {"query": TEXT, "texts": [text, OTHER]}).json()
    assert (first.keys(), last["index"], last["score"]) == ({"index", "score"}, 0, None)
    assert reason in last["reason"]


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/embed", {"inputs": TEXT}),
        ("/v1/embeddings", {"input": TEXT}),
        ("/similarity", {"inputs": {"source_sentence": TEXT, "sentences": [OTHER]}}),
        ("/predict", {"inputs": [[TEXT, OTHER]], "task": "similarity"}),
    ],
)
def test_a_reranker_gives_no_vectors(post, route, body):
    assert_refused(post("reranker", route, body), "reranker")


@pytest.mark.parametrize("route", ["/predict", "/"])
def test_a_reranker_scores_no_query_without_a_document(post, route):
    assert_refused(post("reranker", route, {"inputs": TEXT}), "pair")


def test_a_text_that_names_a_file_is_only_a_text(post, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    asked = [("/predict", {"inputs": "the owl"}), ("/", {"inputs": "the owl"}), ("/embed", {"inputs": "the owl"})]
    before = [post("classify", *request).raise_for_status().json() for request in asked]
    write(tmp_path / "the owl", f"{OTHER}\n{OTHER}\n")
    assert [post("classify", *request).json() for request in asked] == before


def test_a_label_that_was_given_as_an_integer_is_a_key_of_the_scores(trained, tmp_path):
    rows = [row | {"label": 7 * (row["label"] == "beast")} for row in rows_for("classify", 40)]
    bertsmith.finetune(rows, tmp_path, model=trained, task="classify", steps=1, **QUICK)
    with served(tmp_path) as client:
        (result,) = client.post("/predict", json={"inputs": TEXT}).json()
    assert result["label"] in result["scores"].keys() == {"0", "7"}
