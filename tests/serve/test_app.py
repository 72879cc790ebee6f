import json
import math
import re
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import httpx2
import numpy as np
import openai
import pytest
import torch
import transformers

import bertsmith
from bertsmith.inference.engine import Engine
from bertsmith.serve import queue
from support.commands import COMMAND, call
from support.oracle import random_reference, save_reference
from support.outside import needs_signals
from support.samples import story
from support.server import client_of, figures, served, serving, wait_for_requests, wait_until
from support.tasks import TASKS, as_input, rows_for

JSON = {"Content-Type": "application/json"}


@pytest.fixture(scope="module")
def model(trained):
    return bertsmith.load(trained, precision="fp32")


@pytest.fixture(scope="module")
def client(model):
    with serving(model) as client:
        yield client


def assert_alike(found, expected):
    """Equal, but for the last digits of their floats."""
    floats = [], []
    shapes = [
        json.loads(json.dumps(x), parse_float=own.append) for x, own in zip((found, expected), floats, strict=True)
    ]
    assert shapes[0] == shapes[1]
    np.testing.assert_allclose(*np.array(floats, dtype=float), rtol=1e-4, atol=1e-5)


@pytest.fixture
def held(monkeypatch):
    """No batch is read until this is set."""
    release, read = Event(), Engine.run_passes
    monkeypatch.setattr(Engine, "run_passes", lambda *given: release.wait(30) and read(*given))
    return release


@pytest.mark.parametrize("task", TASKS)
def test_predict_gives_the_models_results(tuned, task):
    model, inputs = bertsmith.load(tuned(task), precision="fp32"), list(map(as_input, rows_for(task, 5)))
    with serving(model) as client:
        assert_alike(client.post("/predict", json={"inputs": inputs}).json(), model.predict(inputs))


def test_a_string_and_a_list_of_one_agree(client, model):
    alone, listed = (client.post("/predict", json={"inputs": i}).json() for i in ("The [MASK].", ["The [MASK]."]))
    assert alone == listed == [model.predict("The [MASK].")]


def test_each_of_many_clients_gets_its_own_response_or_error(client, model):
    texts = [text[: 20 + 9 * n] for n, text in enumerate(story(16))]
    faulty = [
        (422, "Input 1", '{"inputs": ["fine", 7]}'),
        (422, "blank", '{"inputs": ""}'),
        (422, "inputs", "{}"),
        (422, "JSON", '{"inputs": '),
        (400, "nested", "[" * 100_000),
        (400, "100 levels", '{"inputs": "a", "unread": ' + "[" * 100 + "]" * 100 + "}"),
        (422, "/predict", '{"inputs": {"text": "a", "choices": ["b", "c"]}}'),
        (413, "200,000", json.dumps({"inputs": "a" * 200_001})),
        (413, "2,049 inputs", json.dumps({"inputs": ["a"] * 2049})),
        (413, "4,194,304 bytes", json.dumps({"inputs": ["a" * 100_000] * 42})),
    ]
    bodies = [*(json.dumps({"inputs": t, "normalize": False}) for t in (*texts, [])), *(f[2] for f in faulty)]
    with ThreadPoolExecutor(len(bodies)) as pool:
        responses = list(pool.map(lambda body: client.post("/embed", content=body, headers=JSON), bodies))
    np.testing.assert_allclose([r.json()[0] for r in responses[:16]], model.embed(texts), atol=1e-5)
    assert responses[16].json() == []
    for response, (status, message, _) in zip(responses[17:], faulty, strict=True):
        assert response.status_code == status and message in response.json()["error"]


def test_waiting_requests_share_a_batch_and_a_full_queue_refuses_at_once(model, held, monkeypatch):
    monkeypatch.setattr(queue, "MAX_WAITING_REQUESTS", 8)
    with serving(model) as client, ThreadPoolExecutor(8) as pool:
        waiting = [pool.submit(client.post, "/embed", json={"inputs": "the owl"}) for _ in range(8)]
        wait_for_requests(client, 8)
        refused = client.post("/embed", json={"inputs": "the owl"})
        assert (refused.status_code, refused.json()["error_type"]) == (429, "overloaded")
        held.set()
        assert [request.result().status_code for request in waiting] == [200] * 8
        counts = figures(client)
    assert counts["bertsmith_batch_tokens_count",] <= 2
    assert counts["bertsmith_batch_tokens_sum",] == 8 * len(model.tokenizer.encode("the owl"))
    assert (
        counts["bertsmith_requests_total", "/embed", "200"],
        counts["bertsmith_requests_total", "/embed", "429"],
    ) == (8, 1)


def test_a_small_request_does_not_wait_for_a_large_one(model, monkeypatch):
    turns, read, release = [], Engine.run_passes, Event()

    def noting(engine, passes):
        release.wait(30)
        turns.append(any(each.window.ids == model.tokenizer.encode("small") for each in passes))
        read(engine, passes)

    monkeypatch.setattr(Engine, "run_passes", noting)
    with serving(model) as client, ThreadPoolExecutor(2) as pool:
        for count, inputs in enumerate((story(200), "small"), 1):
            pool.submit(client.post, "/embed", json={"inputs": inputs})
            wait_for_requests(client, count)
        release.set()
    assert len(turns) > 5 and any(turns[:2])


def test_a_failed_batch_does_not_end_the_server(client, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Engine, "run_passes", lambda *_: 1 / 0)
        failed = client.post("/embed", json={"inputs": story(100)}, headers={"Connection": "close"})
    assert failed.status_code == 500 and "log" in failed.json()["error"]
    assert client.post("/embed", json={"inputs": "a"}).status_code == 200


@pytest.mark.parametrize("direction", ["Right", "left"])
def test_a_long_text_is_read_whole_or_cut_as_asked_and_that_is_reported(client, model, direction):
    words, length = ["owl"] * 20 + ["hen"] * 20, model.info()["max_length"]
    text, kept = " ".join(words), " ".join(words[: length - 2] if direction == "Right" else words[2 - length :])
    for options, same, said in (
        ({}, text, "windows"),
        ({"truncate": True}, kept, f"{length} tokens"),
    ):
        response = client.post("/embed", json={"inputs": text, "truncation_direction": direction} | options)
        expected = model.embed(same)
        np.testing.assert_allclose(response.json()[0], expected / np.linalg.norm(expected), atol=1e-6)
        assert said in response.headers["X-Bertsmith-Notes"]
    assert {("bertsmith_remarks_total", "windowed"), ("bertsmith_remarks_total", "truncated")} <= figures(
        client
    ).keys()


def test_the_openai_client_works_and_the_key_is_checked(model):
    with serving(model, "sesame") as client:
        right, wrong = (
            openai.OpenAI(base_url=f"{client.base_url}/v1", api_key=k, http_client=client) for k in ("sesame", "x")
        )
        expected = model.embed(["the owl", "a"])[:, :8]
        for options in ({}, {"encoding_format": "float"}):
            result = right.embeddings.create(model="any", input=["the owl", "a"], dimensions=8, **options)
            found = [item.embedding for item in result.data]
            np.testing.assert_allclose(found, expected / np.linalg.norm(expected, axis=1)[:, None], atol=1e-6)
            assert result.usage.total_tokens == 7
        with pytest.raises(openai.AuthenticationError, match="API key"):
            wrong.embeddings.create(model="any", input="a")
        with pytest.raises(openai.UnprocessableEntityError, match="string"):
            right.embeddings.create(model="any", input=[[1, 2, 3]])
        assert [client.get(route).status_code for route in ("/health", "/", "/info")] == [200, 200, 401]
        assert client.post("/predict", json={"inputs": "a"}).status_code == 401


@pytest.mark.parametrize("labels", [1, 2])
def test_rerank_orders_by_the_scores_of_transformers(tmp_path, labels):
    reference = random_reference(transformers.BertForSequenceClassification, num_labels=labels)
    tokenizer, texts = (
        transformers.AutoTokenizer.from_pretrained(save_reference(reference, tmp_path)),
        ["owl", "the cat", "dog dog", "."],
    )
    with torch.no_grad():
        logits = reference(**tokenizer(["the"] * 4, texts, padding=True, return_tensors="pt")).logits
    raw = (logits[:, 0] if labels == 1 else logits[:, 1] - logits[:, 0]).tolist()
    order = sorted(range(4), key=lambda n: -raw[n])
    with serving(bertsmith.load(tmp_path, precision="fp32")) as client:
        plain, full = (
            client.post(
                "/rerank", json={"query": "the", "texts": texts, "raw_scores": on, "return_text": on}
            ).json()
            for on in (False, True)
        )
    assert_alike(plain, [{"index": n, "score": 1 / (1 + math.exp(-raw[n]))} for n in order])
    assert_alike(full, [{"index": n, "score": raw[n], "text": texts[n]} for n in order])


def test_a_long_text_ranks_by_its_best_window(tmp_path):
    reference = random_reference(
        transformers.BertForSequenceClassification, num_labels=1, max_position_embeddings=14
    )
    halves = ["the cat " * 5, "in dog " * 5]
    with serving(bertsmith.load(save_reference(reference, tmp_path), precision="fp32")) as client:
        ranks = client.post("/rerank", json={"query": "owl", "texts": [*halves, "".join(halves)]}).json()
        assert client.post("/rerank", json={"query": "a" * 9000, "texts": ["b"] * 2000}).status_code == 413
    first, second, whole = (rank["score"] for rank in sorted(ranks, key=lambda rank: rank["index"]))
    assert first != pytest.approx(second, abs=1e-4) and whole == pytest.approx(max(first, second), abs=1e-6)


def test_the_work_of_a_client_that_has_left_is_dropped(model, held):
    with serving(model) as client:
        with pytest.raises(httpx2.ReadTimeout):
            client.post("/embed", json={"inputs": story(300)}, timeout=1)
        wait_until(client, ("bertsmith_requests_total", "/embed", "499"), 1)
        held.set()
        assert client.post("/embed", json={"inputs": "a"}).status_code == 200
        assert figures(client)["bertsmith_batch_tokens_sum",] <= 2048 + 3


def test_requests_that_cannot_be_met_say_why(client):
    assert "cannot rank" in client.post("/rerank", json={"query": "a", "texts": ["b"]}).json()["error"]
    assert "Content-Type" in client.post("/predict", data={"inputs": "a"}).json()["error"]
    assert "likelihood" in client.post("/predict", json={"inputs": "a", "task": "sing"}).json()["error"]
    assert "64 dimensions" in client.post("/embed", json={"inputs": "a", "dimensions": 65}).json()["error"]


@needs_signals
def test_sigterm_finishes_what_is_in_flight(trained):
    with subprocess.Popen([*COMMAND, "serve", trained, "--port", "0"], stderr=subprocess.PIPE, text=True) as server:
        try:
            url = re.search(r"http://127\.0\.0\.1:\d+", server.stderr.readline())[0]
            with client_of(url) as client, ThreadPoolExecutor(1) as pool:
                request = pool.submit(client.post, "/embed", json={"inputs": story(1000)})
                wait_for_requests(client, 1)
                server.send_signal(signal.SIGTERM)
                assert len(request.result().json()) == 1000
            assert server.wait(30) == 143 and not server.stderr.read()
        finally:
            server.kill()


def test_a_taken_port_and_an_empty_key_are_refused(trained):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        outcome = call("serve", trained, "--port", taken.getsockname()[1])
    assert outcome.code == 2 and "--port" in outcome.err
    assert "--api-key" in call("serve", trained, "--port", 0, "--api-key", "").err


def test_half_an_emoji_goes_back_as_it_came(tuned):
    text = "The owl hunts mice in the barn \ud83d"
    body = json.dumps({"query": "the owl", "texts": [text], "return_text": True})
    with served(tuned("similarity")) as client:
        (rank,) = client.post("/rerank", content=body, headers=JSON).json()
    assert rank["text"] == text
