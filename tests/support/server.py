"""A server on a free port of this machine, for the length of a test."""

import socket
import time
from contextlib import contextmanager
from threading import Thread

import httpx2
import uvicorn
from fastapi.testclient import TestClient
from prometheus_client.parser import text_string_to_metric_families

import bertsmith
from bertsmith.serve.app import create_app


@contextmanager
def serving(model, api_key=None):
    server = uvicorn.Server(uvicorn.Config(create_app(model, api_key), log_level="critical"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            with client_of(f"http://127.0.0.1:{listener.getsockname()[1]}") as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()


def served(folder):
    """A client of an app that runs in this process, with no socket."""
    return TestClient(create_app(bertsmith.load(folder, precision="fp32")))


def client_of(url):
    return httpx2.Client(base_url=url, timeout=60, trust_env=False)


def figures(client):
    families = text_string_to_metric_families(client.get("/metrics").text)
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


def wait_until(client, figure, count):
    deadline = time.monotonic() + 30
    while figures(client).get(figure, 0) < count:
        assert time.monotonic() < deadline


def wait_for_requests(client, count):
    wait_until(client, ("bertsmith_waiting_requests",), count)
