"""Clients of Text Embeddings Inference (TEI) and of OpenAI, against models of `transformers`."""

from pathlib import Path

import cohere
import numpy as np
import openai
import pytest
import torch
import transformers
from fastapi.testclient import TestClient
from huggingface_hub import InferenceClient
from huggingface_hub.errors import HfHubHTTPError

import bertsmith
from bertsmith.serve.app import _checked_origin, create_app
from support.commands import call
from support.oracle import random_reference, save_reference
from support.server import served, serving

KEY = "sesame"
LABELS = ["sad", "calm", "glad"]


def hub_client(client, key=KEY, route=""):
    return InferenceClient(f"{client.base_url}{route}", token=key)


def oracle_and_server(folder, kind, **settings):
    reference = random_reference(kind, **settings)
    tokenizer = transformers.AutoTokenizer.from_pretrained(save_reference(reference, folder))

    @torch.no_grad()
    def outputs(*texts):
        return reference(**tokenizer(*texts, return_tensors="pt"))[0][0]

    with serving(bertsmith.load(folder, precision="fp32"), KEY) as client:
        client.headers["Authorization"] = f"Bearer {KEY}"
        yield outputs, client


@pytest.fixture(scope="module")
def encoder_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("encoder")


@pytest.fixture(scope="module")
def encoder(encoder_folder):
    yield from oracle_and_server(encoder_folder, transformers.BertModel)


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    kind = transformers.BertForSequenceClassification
    yield from oracle_and_server(tmp_path_factory.mktemp("classifier"), kind, id2label=dict(enumerate(LABELS)))


@pytest.fixture(scope="module")
def cross_encoder(tmp_path_factory):
    kind = transformers.BertForSequenceClassification
    yield from oracle_and_server(tmp_path_factory.mktemp("cross"), kind, num_labels=1)


def ranked(scores):
    order = scores.argsort(descending=True)
    return [{"label": LABELS[index], "score": pytest.approx(float(scores[index]), abs=1e-5)} for index in order]


def test_feature_extraction_and_sentence_similarity(encoder):
    (outputs, client), texts = encoder, ["the cat", "a dog", "the cat dog"]
    means = torch.stack([outputs(text).mean(0) for text in texts])
    units, hub = torch.nn.functional.normalize(means).numpy(), hub_client(client)
    np.testing.assert_allclose(hub.feature_extraction(texts[0]), units[:1], atol=1e-5)
    np.testing.assert_allclose(hub.feature_extraction(texts, normalize=False, truncate=True), means, atol=1e-5)
    options = {"dimensions": 32, "encoding_format": "float", "truncation_direction": "left"}
    np.testing.assert_allclose(
        hub_client(client, route="/embed").feature_extraction(texts, **options), units, atol=1e-5
    )
    for asked in (hub, hub_client(client, route="/similarity")):
        np.testing.assert_allclose(asked.sentence_similarity(texts[0], texts), units @ units[0], atol=1e-5)


def test_posting_to_the_root_needs_the_key_though_the_page_does_not(encoder):
    _, client = encoder
    with pytest.raises(HfHubHTTPError, match="API key"):
        hub_client(client, "wrong").feature_extraction("a")
    assert client.get("/", headers={"Authorization": ""}).status_code == 200
    assert client.post("/", json={"inputs": "a", "normalize": "maybe"}).json()["error"].startswith("normalize: ")
    assert client.post("/", json=["a"]).status_code == 422


def test_text_classification(classifier):
    outputs, client = classifier
    logits, hub = outputs("the cat"), hub_client(client)
    for options, expected in (
        ({}, ranked(logits.softmax(0))),
        ({"top_k": 2, "function_to_apply": "sigmoid"}, ranked(logits.sigmoid())[:2]),
    ):
        found = hub.text_classification("the cat", **options)
        assert [{"label": item.label, "score": item.score} for item in found] == expected


def test_the_root_reads_pairs_and_batches_as_tei_does(classifier):
    outputs, client = classifier
    single, pair = ranked(outputs("a dog")), ranked(outputs("a dog", "the cat"))
    for inputs, expected in (
        ("a dog", single),
        (["a dog", "the cat"], pair),
        ([["a dog"], ["a dog", "the cat"]], [single, pair]),
    ):
        assert client.post("/", json={"inputs": inputs, "raw_scores": True}).json() == expected


def test_two_strings_are_never_taken_for_what_they_may_not_be(cross_encoder, classifier, tuned):
    two = {"inputs": ["a dog", "the cat"]}
    singles = classifier[1].post("/predict", json=two)
    assert len(singles.json()) == 2
    assert singles.headers["X-Bertsmith-Notes"].startswith("2 ")
    assert "[[text, pair]]" in singles.headers["X-Bertsmith-Notes"]
    assert "[[first], [second]]" in classifier[1].post("/", json=two | {"parameters": {}}).json()["error"]
    outputs, client = cross_encoder
    assert "[[text, pair]]" in client.post("/predict", json=two).json()["error"]
    for pair in (["a dog", "the cat"], {"text": "a dog", "text_pair": "the cat"}):
        response = client.post("/predict", json={"inputs": [pair]})
        assert response.json() == [{"value": pytest.approx(float(outputs("a dog", "the cat")), abs=1e-5)}]
        assert response.headers["X-Bertsmith-Notes"].startswith("1 ")
        assert "vocabulary" in response.headers["X-Bertsmith-Notes"]
    with serving(bertsmith.load(tuned("similarity"))) as client:
        assert "[[text, pair]]" in client.post("/predict", json={"inputs": ["a", "b"]}).json()["error"]


def test_rerank_keeps_the_top_n(cross_encoder):
    (outputs, client), texts = cross_encoder, ["owl", "the cat", "dog dog", "cat"]
    best = sorted(range(4), key=lambda index: -float(outputs("the", texts[index])))
    for route, key in (("/rerank", "top_n"), ("/", "top_n"), ("/rerank", "top_k")):
        ranks = client.post(route, json={"query": "the", "texts": texts, key: 2}).json()
        assert [rank["index"] for rank in ranks] == best[:2]


def test_tokenize_counts_bytes_as_tei_does(encoder, encoder_folder):
    (_, client), text = encoder, "The 好 cat"
    ids = transformers.AutoTokenizer.from_pretrained(encoder_folder)(text)["input_ids"]
    places = [("[CLS]", None, None), ("The", 0, 3), ("好", 4, 7), ("cat", 8, 11), ("[SEP]", None, None)]
    expected = [
        {"id": index, "text": piece, "special": start is None, "start": start, "stop": stop}
        for index, (piece, start, stop) in zip(ids, places, strict=True)
    ]
    assert client.post("/tokenize", json={"inputs": text}).json() == [expected]
    bare = client.post("/tokenize", json={"inputs": ["", text], "add_special_tokens": False})
    assert bare.json() == [[], expected[1:-1]]


def test_info_has_the_keys_of_tei(encoder, classifier, cross_encoder):
    urls = [str(client.base_url) for _, client in (encoder, classifier, cross_encoder)]
    infos = [InferenceClient(url, provider="hf-inference", token=KEY).get_endpoint_info() for url in urls]
    assert [info["model_type"] for info in infos] == [
        {"embedding": {"pooling": "mean"}},
        {
            "classifier": {
                "id2label": {"0": "sad", "1": "calm", "2": "glad"},
                "label2id": {"sad": 0, "calm": 1, "glad": 2},
            }
        },
        {"reranker": {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}},
    ]
    assert (infos[0]["model_dtype"], infos[0]["max_client_batch_size"]) == ("float32", 2048)
    assert (infos[0]["model_id"], infos[0]["max_input_length"]) == (infos[0]["model"], infos[0]["max_length"])


def test_reranking_in_the_form_of_cohere_open_webui_and_dify(cross_encoder):
    (outputs, client), texts = cross_encoder, ["the cat", "a dog", "the cat dog"]
    expected = [pytest.approx(float(outputs("owl", text).sigmoid()), abs=1e-5) for text in texts]
    order = sorted(range(3), key=lambda index: -expected[index].expected)
    request = {"model": "any", "query": "owl", "documents": texts}

    settings = {"api_key": KEY, "base_url": str(client.base_url)}
    second = cohere.ClientV2(**settings).rerank(**request, top_n=2, max_tokens_per_doc=4000).results
    assert [(one.index, one.relevance_score) for one in second] == [(index, expected[index]) for index in order[:2]]
    objects = {"documents": [{"text": text, "id": "x"} for text in texts], "return_documents": True}
    first = cohere.Client(**settings).rerank(**request | objects).results
    assert [one.document.text for one in first] == [texts[index] for index in order]

    open_webui = client.post("/v1/rerank", json=request | {"top_n": 3}).json()["results"]
    assert [one["relevance_score"] for one in sorted(open_webui, key=lambda one: one["index"])] == expected
    dify = request | {"documents": [" ", *texts], "top_n": None, "return_documents": True}
    last = client.post("/rerank", json=dify).json()["results"][-1]
    assert (last["index"], last["relevance_score"], last["document"]) == (0, 0, {"text": " "})
    assert client.post("/v1/rerank", json=request | {"texts": texts}).status_code == 422


def test_a_reranker_that_we_trained_says_so_in_its_info():
    with served(Path(__file__).parents[1] / "stored" / "format-1-568657c" / "reranker") as client:
        assert list(client.get("/info").json()["model_type"]) == ["reranker"]


def test_only_an_allowed_origin_passes_a_browsers_preflight(trained):
    def allowed(origins, origin):
        with TestClient(create_app(bertsmith.load(trained), KEY, origins=origins)) as client:
            asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
            preflight = client.options("/embed", headers={"Origin": origin} | asked)
            assert client.post("/embed", json={"inputs": "owl"}, headers={"Origin": origin}).status_code == 401
        return preflight.status_code == 200 and preflight.headers["Access-Control-Allow-Origin"] == origin

    origins = [_checked_origin("HTTPS://App.example:443/")]
    assert allowed(origins, "https://app.example")
    assert not allowed(origins, "https://other.example") and not allowed([], "https://app.example")
    assert "--allow-origin" in call("serve", trained, "--allow-origin", "app.example").err


def test_openai_lists_the_model_and_is_told_how_to_stop_sending_ids(encoder, encoder_folder):
    _, client = encoder
    versioned, bare = (
        openai.OpenAI(base_url=f"{client.base_url}{path}", api_key=KEY, http_client=client) for path in ("/v1", "")
    )
    assert [model.id for model in versioned.models.list()] == [encoder_folder.name]
    request = {"model": "any", "input": "owl", "user": "me"}
    assert bare.embeddings.create(**request) == versioned.embeddings.create(**request)
    for ids in ([[1, 2, 3]], [1] * 3000):
        with pytest.raises(openai.UnprocessableEntityError, match="check_embedding_ctx_length=False"):
            bare.embeddings.create(model="any", input=ids)


@pytest.mark.parametrize(("task", "kind"), [("qa", "question-answering"), ("tag", "token-classification")])
def test_info_names_a_type_that_tei_lacks(tuned, task, kind):
    with served(tuned(task)) as client:
        assert client.get("/info").json()["model_type"] == {kind: {}}
