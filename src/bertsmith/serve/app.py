"""The application: which route has which path, and how each failure is answered."""

import os
import re
import signal
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from ipaddress import ip_address
from threading import Timer
from types import FrameType

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from bertsmith import __version__
from bertsmith.api import load
from bertsmith.errors import InputError, check_range, require_extra
from bertsmith.files.lines import TOO_DEEP
from bertsmith.model import Model
from bertsmith.notes import note, warn
from bertsmith.serve import limits
from bertsmith.serve.gate import Gate, error_response
from bertsmith.serve.limits import Refusal
from bertsmith.serve.routes import Routes
from bertsmith.tasks.text_options import PLAIN, TextOptions


async def _explain(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        status = 422
        message = _first_fault(error, request)
    elif isinstance(error, HTTPException):
        status = error.status_code
        message = f"The body is not JSON in UTF-8, or is {TOO_DEEP}." if status == 400 else error.detail
    elif isinstance(error, Refusal | InputError):
        status = error.status if isinstance(error, Refusal) else 422
        message = str(error)
    else:
        status = 500
        message = "The server failed on this request. Its log has the cause."
    return error_response(request.url.path, status, message)


def _first_fault(error: RequestValidationError, request: Request) -> str:
    if "json" not in request.headers.get("content-type", "").lower():
        return "Send JSON, with the header `Content-Type: application/json`."
    fault = error.errors()[0]
    if fault["type"] == "json_invalid":
        return f"The body is not valid JSON, from character {fault['loc'][-1]}."
    return f"{'.'.join(map(str, fault['loc']))[:100]}: {fault['msg']}."


def create_app(model: Model, api_key: str | None = None, defaults: TextOptions = PLAIN) -> FastAPI:
    """`defaults` are for the requests that do not say."""
    routes = Routes(model, defaults)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        with routes.queue.working():
            yield

    # FastAPI's own documentation pages load their scripts from outside.
    app = FastAPI(title="bertsmith", version=__version__, docs_url=None, redoc_url=None, lifespan=lifespan)
    app.add_middleware(Gate, api_key=api_key, metrics=routes.counts)
    for kind in (RequestValidationError, HTTPException, Refusal, InputError, Exception):
        app.add_exception_handler(kind, _explain)
    app.post("/predict")(routes.predict)
    app.post("/embed")(routes.embed)
    app.post("/rerank")(routes.rerank)
    app.post("/similarity")(routes.similarity)
    app.post("/tokenize")(routes.tokenize)
    app.post("/")(routes.by_model_type)
    app.post("/embeddings")(routes.embeddings)
    app.post("/v1/embeddings")(routes.embeddings)
    app.get("/v1/models")(routes.models)
    app.get("/info")(routes.info)
    app.get("/health")(routes.health)
    app.head("/health", include_in_schema=False)(routes.health)
    app.get("/metrics")(routes.metrics)
    app.get("/", include_in_schema=False)(routes.page)
    return app


# Taking a port, and serving on it until a signal.
def serve(
    model: str, host: str, port: int, api_key: str | None, device: str | None, precision: str, defaults: TextOptions
) -> None:
    require_extra("serve", "serve", "fastapi", "uvicorn", "prometheus_client")
    import uvicorn

    class Server(uvicorn.Server):
        def handle_exit(self, sig: int, frame: FrameType | None) -> None:
            if sig == signal.SIGINT and self.should_exit:
                os._exit(128 + sig)  # a batch cannot be interrupted, and nothing needs saving
            if sig == signal.SIGINT:
                note("Finishing what is in flight. Ctrl-C again stops at once.")
            if not self.should_exit:
                last_resort = Timer(limits.LAST_SECOND, os._exit, [128 + sig])
                last_resort.daemon = True
                last_resort.start()
            super().handle_exit(sig, frame)

    check_range("--port", port, 0, 65_535)
    if api_key is not None and not re.fullmatch("[!-~]+", api_key):
        raise InputError("The --api-key is empty, or has a space or a character outside ASCII. Give another.")
    # Before the model is loaded, so that a port in use shows at once.
    with _listening(host, port) as listener:
        app = create_app(load(model, device=device, precision=precision), api_key, defaults)
        address, port = listener.getsockname()[:2]
        if api_key is None and not ip_address(address).is_loopback:
            warn("Anyone who can reach this machine can use the model. Pass --api-key to limit that.")
        note(f"Serving {model} at http://{f'[{address}]' if ':' in address else address}:{port}/")
        config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=limits.GRACE_SECONDS)
        Server(config).run([listener])


def _listening(host: str, port: int) -> socket.socket:
    if not host.strip():
        raise InputError("The --host is empty. Give 127.0.0.1 for this machine alone, or 0.0.0.0 for all.")
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:
        raise InputError(f"Cannot listen on {host}, port {port}: {error}. Give another --host or --port.") from None
    # Connections inherit it. Without it, each answer waits 40 ms between its header and its body.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
