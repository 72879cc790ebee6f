"""What every request passes: the key, the size of its body, the count of it, and one form for errors."""

import asyncio
from hmac import compare_digest
from time import perf_counter

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from bertsmith.serve import limits
from bertsmith.serve.responses import json_response

_OPEN_TO_READ = ("/", "/health", "/metrics", "/openapi.json")
_CLIENT_LEFT = 499  # as nginx counts it
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 408: {"Connection": "close"}, 429: {"Retry-After": "1"}}
_ERROR_TYPES = {401: "unauthorized", 429: "overloaded", 500: "backend", 503: "unhealthy"}


def error_response(path: str, status: int, message: str) -> Response:
    kind = _ERROR_TYPES.get(status, "validation")
    for_openai = {"error": {"message": message, "type": kind, "code": status}}
    is_openai = path.startswith("/v1/") or path == "/embeddings"
    content = for_openai if is_openai else {"error": message, "error_type": kind}
    return json_response(content, status, _ERROR_HEADERS.get(status))


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        self.requests = Counter("bertsmith_requests", "Requests answered.", ["route", "status"], registry=registry)
        self.seconds = Histogram("bertsmith_request_seconds", "Time to answer.", ["route"], registry=registry)
        self.batch_tokens = Histogram(
            "bertsmith_batch_tokens", "Tokens in a batch.", buckets=[2**n for n in range(4, 12)], registry=registry
        )
        self.waiting = Gauge("bertsmith_waiting_requests", "Requests in the queue or at work.", registry=registry)
        self.remarks = Counter("bertsmith_remarks", "Inputs that were long or odd.", ["remark"], registry=registry)


class _Exchange:
    """One request's messages. The work is given up if its client leaves before the answer starts."""

    def __init__(self, receive: Receive, send: Send) -> None:
        self._receive = receive
        self._send = send
        self._received = 0
        self._has_body = asyncio.Event()
        self.status: int | None = None

    async def run(self, app: ASGIApp, scope: Scope) -> None:
        work = asyncio.ensure_future(app(scope, self._receive_within_limit, self._send_and_note))
        watch = asyncio.ensure_future(self._cancel_when_left(work))
        try:
            await work
        except asyncio.CancelledError:
            # Either the client has left, or the server is stopping and will wait no longer.
            if self.status is None:
                stopping = error_response(scope["path"], 503, "The server is stopping. Send the request again.")
                await stopping(scope, self._receive, self._send_and_note)
        finally:
            watch.cancel()

    async def _cancel_when_left(self, work: asyncio.Future[None]) -> None:
        await self._has_body.wait()
        if (await self._receive())["type"] == "http.disconnect" and self.status is None:
            self.status = _CLIENT_LEFT
            work.cancel()

    async def _receive_within_limit(self) -> Message:
        try:
            async with asyncio.timeout(limits.MAX_STALL_SECONDS):
                message = await self._receive()
        except TimeoutError:
            raise HTTPException(408, f"No more of the body came for {limits.MAX_STALL_SECONDS} seconds.") from None
        self._received += len(message.get("body", b""))
        if self._received > limits.MAX_BODY_BYTES:
            raise HTTPException(413, f"A body may have {limits.MAX_BODY_BYTES:,} bytes. Split the request.")
        if not message.get("more_body"):
            self._has_body.set()
        return message

    async def _send_and_note(self, message: Message) -> None:
        self.status = message.get("status", self.status)
        await self._send(message)


class Gate:
    def __init__(self, app: ASGIApp, api_key: str | None, metrics: Metrics) -> None:
        self._app = app
        self._key = api_key
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        started = perf_counter()
        exchange = _Exchange(receive, send)
        locked = error_response(scope["path"], 401, "Send the API key, as `Authorization: Bearer KEY`.")
        try:
            await exchange.run(self._app if self._admits(scope) else locked, scope)
        finally:
            # By route and not by path, so that clients cannot add series without end.
            route = getattr(scope.get("route"), "path", "other")
            self._metrics.requests.labels(route, exchange.status or 500).inc()
            self._metrics.seconds.labels(route).observe(perf_counter() - started)

    def _admits(self, scope: Scope) -> bool:
        if self._key is None or (scope["method"] in ("GET", "HEAD") and scope["path"] in _OPEN_TO_READ):
            return True
        scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
        return scheme.lower() == "bearer" and compare_digest(key.strip().encode("latin-1"), self._key.encode())
