"""The server: listening on a port, the middleware, and error responses."""

import asyncio
import os
import re
import signal
import socket
from collections.abc import Sequence
from hmac import compare_digest
from ipaddress import ip_address
from threading import Timer
from time import perf_counter
from types import FrameType

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from prometheus_client import CollectorRegistry, Counter, Histogram
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from bertsmith import __version__
from bertsmith.errors import InputError, check_range
from bertsmith.files.lines import TOO_DEEP
from bertsmith.model import Model, load_model, loaded_model
from bertsmith.notes import command_line_messages, note, option, warn
from bertsmith.options import LoadOptions, PromptOptions
from bertsmith.serve.responses import json_response
from bertsmith.serve.routes import Routes
from bertsmith.tasks.predictor import PLAIN, TextOptions

MAX_BODY_BYTES = 4 * 2**20
MAX_STALL_SECONDS = 60
# After a signal: how long requests have to finish, and when the process exits whatever it is doing.
GRACE_SECONDS, EXIT_SECONDS = 20, 27

_PUBLIC_PATHS = ("/", "/health", "/metrics", "/openapi.json")  # readable without the key
_CLIENT_LEFT = 499  # as nginx counts it
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 408: {"Connection": "close"}, 429: {"Retry-After": "1"}}
_ERROR_TYPES = {401: "unauthorized", 429: "overloaded", 500: "backend", 503: "unhealthy"}


def serve(
    options: LoadOptions,
    defaults: PromptOptions,
    host: str,
    port: int,
    api_key: str | None,
    origins: Sequence[str] = (),
) -> None:
    """Serves a model until a signal comes."""
    check_range(option("port"), port, 0, 65_535)
    if api_key is not None and not re.fullmatch("[!-~]+", api_key):
        raise InputError(f"The {option('api_key')} is empty, or has a space or a non-ASCII character.")
    origins = list(map(_checked_origin, origins))
    # The port is taken before the model is loaded, so that one in use shows at once.
    with _listen(host, port) as listener:
        app = create_app(load_model(options), api_key, defaults, origins)
        address, port = listener.getsockname()[:2]
        if api_key is None and not ip_address(address).is_loopback:
            warn(f"Anyone who can reach this machine can use the model. Pass {option('api_key')} to limit that.")
        note(f"Serving {options.model} at http://{f'[{address}]' if ':' in address else address}:{port}/")
        config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=GRACE_SECONDS)
        with command_line_messages(False):  # a request's keys are Python's keywords, and not the flags
            _Server(config).run([listener])


def create_app(
    model: Model, api_key: str | None = None, defaults: PromptOptions = PLAIN, origins: Sequence[str] = ()
) -> FastAPI:
    """`defaults` are the options of requests that give none. Web pages of the `origins` may call the server."""
    routes = Routes(loaded_model(model), TextOptions.of(defaults))
    # FastAPI's own documentation pages are off, as they load their scripts from outside.
    app = FastAPI(
        title="bertsmith", version=__version__, docs_url=None, redoc_url=None, lifespan=routes.queue.lifespan
    )
    app.add_middleware(_Middleware, api_key=api_key, registry=routes.registry)
    if origins:  # added last, so that it answers a browser's preflight, which has no API key
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["X-Bertsmith-Notes"],
        )
    for kind in (RequestValidationError, HTTPException, InputError, Exception):
        app.add_exception_handler(kind, _handle_error)
    routes.add_to(app)
    return app


def _checked_origin(given: str) -> str:
    """Returns it as a browser spells it."""
    origin = given.lower().removesuffix("/")
    if not re.fullmatch(r"\*|[a-z][a-z+.-]*://[^\s/?#*,]+", origin):
        raise InputError(
            f"{option('allow_origin')} takes a site, such as https://example.com, or *, not {given!r}."
        )
    return re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin)


def _listen(host: str, port: int) -> socket.socket:
    if not host.strip():
        raise InputError(f"The {option('host')} is empty. Give 127.0.0.1 for this machine, or 0.0.0.0 for all.")
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:
        remedy = f"Give another {option('host')} or {option('port')}."
        raise InputError(f"Cannot listen on {host}, port {port}: {error}. {remedy}") from None
    # Connections inherit it. Without it, each response waits 40 ms between its header and its body.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


class _Server(uvicorn.Server):
    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if sig == signal.SIGINT and self.should_exit:
            os._exit(128 + sig)  # a batch cannot be interrupted, and nothing needs saving
        if sig == signal.SIGINT:
            note("Finishing what is in flight. Ctrl-C again stops at once.")
        if not self.should_exit:
            last_resort = Timer(EXIT_SECONDS, os._exit, [128 + sig])
            last_resort.daemon = True
            last_resort.start()
        super().handle_exit(sig, frame)


async def _handle_error(request: Request, error: Exception) -> Response:
    match error:
        case RequestValidationError():
            status, message = 422, _validation_message(error, request)
        case HTTPException(status_code=400):
            status, message = 400, f"The body is not JSON in UTF-8, or is {TOO_DEEP}."
        case HTTPException():
            status, message = error.status_code, error.detail
        case InputError():
            status, message = 422, str(error)
        case _:
            status, message = 500, "The server failed on this request. Its log has the cause."
    return _error_response(request.url.path, status, message)


def _validation_message(error: RequestValidationError, request: Request) -> str:
    if "json" not in request.headers.get("content-type", "").lower():
        return "Send JSON, with the header `Content-Type: application/json`."
    first = error.errors()[0]
    if first["type"] == "json_invalid":
        return f"The body is not valid JSON, from character {first['loc'][-1]}."
    return f"{'.'.join(map(str, first['loc']))[:100]}: {first['msg']}."


def _error_response(path: str, status: int, message: str) -> Response:
    kind = _ERROR_TYPES.get(status, "validation")
    for_openai = {"error": {"message": message, "type": kind, "code": status}}
    is_openai = path.startswith("/v1/") or path == "/embeddings"
    content = for_openai if is_openai else {"error": message, "error_type": kind}
    return json_response(content, status, _ERROR_HEADERS.get(status))


class _Middleware:
    """Checks the API key, and counts and times each request."""

    def __init__(self, app: ASGIApp, api_key: str | None, registry: CollectorRegistry) -> None:
        self._app = app
        self._key = api_key
        self._requests = Counter("bertsmith_requests", "Requests answered.", ["route", "status"], registry=registry)
        self._seconds = Histogram("bertsmith_request_seconds", "Time to answer.", ["route"], registry=registry)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        started = perf_counter()
        exchange = _Exchange(receive, send)
        app = self._app
        if not self._is_authorized(scope):
            app = _error_response(scope["path"], 401, "Send the API key, as `Authorization: Bearer KEY`.")
        try:
            await exchange.run(app, scope)
        finally:
            # By route and not by path, so that clients cannot add series without end.
            route = getattr(scope.get("route"), "path", "other")
            self._requests.labels(route, exchange.status or 500).inc()
            self._seconds.labels(route).observe(perf_counter() - started)

    def _is_authorized(self, scope: Scope) -> bool:
        if self._key is None or (scope["method"] in ("GET", "HEAD") and scope["path"] in _PUBLIC_PATHS):
            return True
        scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
        return scheme.lower() == "bearer" and compare_digest(key.strip().encode("latin-1"), self._key.encode())


class _Exchange:
    """One request's ASGI messages. It limits the upload, and cancels the work if the client leaves."""

    def __init__(self, receive: Receive, send: Send) -> None:
        self._receive = receive
        self._send = send
        self._received = 0
        self._has_body = asyncio.Event()
        self.status: int | None = None

    async def run(self, app: ASGIApp, scope: Scope) -> None:
        work = asyncio.ensure_future(app(scope, self._receive_within_limits, self._send_and_note_status))
        watch = asyncio.ensure_future(self._cancel_on_disconnect(work))
        try:
            await work
        except asyncio.CancelledError:
            # Either the client has left, or the server is stopping and will wait no longer.
            if self.status is None:
                stopping = _error_response(scope["path"], 503, "The server is stopping. Send the request again.")
                await stopping(scope, self._receive, self._send_and_note_status)
        finally:
            watch.cancel()

    async def _cancel_on_disconnect(self, work: asyncio.Future[None]) -> None:
        await self._has_body.wait()
        if (await self._receive())["type"] == "http.disconnect" and self.status is None:
            self.status = _CLIENT_LEFT
            work.cancel()

    async def _receive_within_limits(self) -> Message:
        try:
            async with asyncio.timeout(MAX_STALL_SECONDS):
                message = await self._receive()
        except TimeoutError:
            raise HTTPException(408, f"No more of the body came for {MAX_STALL_SECONDS} seconds.") from None
        self._received += len(message.get("body", b""))
        if self._received > MAX_BODY_BYTES:
            raise HTTPException(413, f"A body may have {MAX_BODY_BYTES:,} bytes. Split the request.")
        if not message.get("more_body"):
            self._has_body.set()
        return message

    async def _send_and_note_status(self, message: Message) -> None:
        self.status = message.get("status", self.status)
        await self._send(message)
