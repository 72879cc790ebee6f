"""A server on a free port of this machine, for the length of a test."""

import socket
from contextlib import contextmanager
from threading import Thread

import httpx2
import uvicorn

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


def client_of(url):
    return httpx2.Client(base_url=url, timeout=60, trust_env=False)
