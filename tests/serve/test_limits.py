"""What bounds a request: the size of its answer, the pace of its upload, and the server's end."""

import json
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import numpy as np
import pytest

import bertsmith
from bertsmith.inference.engine import Engine
from bertsmith.serve import app, responses
from support.outside import needs_signals
from support.samples import story
from support.server import client_of, serving, wait_for_requests


@pytest.mark.parametrize(
    ("task", "route", "body"),
    [
        ("classify", "/predict", {"inputs": story(50)}),
        ("multilabel", "/predict", {"inputs": story(50)}),
        ("classify", "/", {"inputs": story(50)}),
        (None, "/predict", {"inputs": ["the [MASK] saw a [MASK]"] * 20}),
        (None, "/predict", {"inputs": story(2), "task": "likelihood"}),
        (None, "/embed", {"inputs": story(20)}),
        (None, "/v1/embeddings", {"input": story(20)}),
        (None, "/tokenize", {"inputs": story(20)}),
    ],
)
def test_too_large_a_response_is_refused_before_the_model_runs(trained, tuned, monkeypatch, task, route, body):
    with serving(bertsmith.load(tuned(task) if task else trained)) as client:
        size = len(client.post(route, json=body).raise_for_status().content)
        monkeypatch.setattr(responses, "MAX_RESPONSE_BYTES", int(1.4 * size))
        assert client.post(route, json=body).status_code == 200
        monkeypatch.setattr(responses, "MAX_RESPONSE_BYTES", int(0.7 * size))
        monkeypatch.setattr(Engine, "run_passes", lambda *_: 1 / 0)
        refused = client.post(route, json=body)
    assert refused.status_code == 413 and f"{responses.MAX_RESPONSE_BYTES:,}" in refused.text


def test_a_tagger_refuses_a_text_whose_scores_would_be_too_many(tuned, monkeypatch):
    model = bertsmith.load(tuned("tag"))
    monkeypatch.setattr(responses, "MAX_RESPONSE_BYTES", 100 * 4 * len(model.info()["labels"]))
    with serving(model) as client:
        fits, refused = (client.post("/predict", json={"inputs": "the " * words}) for words in (100, 101))
        many_choices = client.post("/predict", json={"inputs": {"text": "", "choices": [""] * 10_001}})
    assert refused.status_code == 413 and "101 tokens" in refused.text and "100" in refused.text
    assert "tokens" not in fits.text
    assert many_choices.status_code == 413 and "10,001 choices" in many_choices.text


@pytest.mark.parametrize("piece", [1, 7, 1000])
def test_a_response_that_is_sent_in_pieces_arrives_whole(trained, monkeypatch, piece):
    monkeypatch.setattr(responses, "_CHUNK_BYTES", piece)
    model = bertsmith.load(trained, precision="fp32")
    with serving(model) as client:
        vectors = client.post("/embed", json={"inputs": story(2), "normalize": False}).json()
    np.testing.assert_allclose(vectors, model.embed(story(2)), atol=1e-5)


def stalled_upload(client):
    connection = HTTPConnection(client.base_url.host, client.base_url.port, timeout=30)
    connection.request("POST", "/embed", b'{"inputs": ', {"Content-Type": "application/json", "Content-Length": 99})
    return closing(connection)


def test_a_stalled_upload_is_given_up(trained, monkeypatch):
    monkeypatch.setattr(app, "MAX_STALL_SECONDS", 0.2)
    with serving(bertsmith.load(trained)) as client, stalled_upload(client) as upload:
        response = upload.getresponse()
        assert response.status == 408 and "0.2 seconds" in json.load(response)["error"]


@pytest.fixture
def start_server(trained):
    """Runs `bertsmith serve` after a line of Python, which shortens its waits."""
    servers = []

    def start(setup):
        program = f"from bertsmith.serve import app; from bertsmith.cli.main import main; {setup}; main()"
        command = [sys.executable, "-c", program, "serve", trained, "--port", "0"]
        servers.append(server := subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
        return server, client_of(re.search(r"http://127\.0\.0\.1:\d+", server.stderr.readline())[0])

    yield start
    for server in servers:
        server.kill()
        server.communicate()


@needs_signals
def test_sigterm_ends_a_stalled_upload_and_a_long_job(start_server):
    server, client = start_server("app.GRACE_SECONDS = 0.5; app.EXIT_SECONDS = 600")
    with client, stalled_upload(client) as upload, ThreadPoolExecutor(1) as pool:
        job = pool.submit(client.post, "/predict", json={"inputs": ["the owl " * 1000] * 100, "task": "likelihood"})
        wait_for_requests(client, 1)
        server.send_signal(signal.SIGTERM)
        assert (job.result().status_code, upload.getresponse().status) == (503, 503)
    assert server.wait(30) == 143 and "Traceback" not in server.stderr.read()


@needs_signals
def test_sigterm_ends_a_batch_that_never_would(start_server):
    stuck = "import time, bertsmith.inference.engine as e; e.Engine.run_passes = lambda *_: time.sleep(600)"
    server, client = start_server(f"app.GRACE_SECONDS = 0.2; app.EXIT_SECONDS = 1; {stuck}")
    with client, ThreadPoolExecutor(1) as pool:
        pool.submit(client.post, "/embed", json={"inputs": "a"})
        wait_for_requests(client, 1)
        server.send_signal(signal.SIGTERM)
        assert server.wait(30) == 143
