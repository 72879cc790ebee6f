"""What every request passes: the key, the size of its body, the count of it, and one form for errors."""

import json
from collections.abc import Mapping
from hmac import compare_digest
from time import perf_counter
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from bertsmith.serve import limits

_OPEN_ROUTES = ("/", "/health", "/metrics", "/openapi.json")
_ERROR_TYPES = {401: "unauthorized", 429: "overloaded", 500: "backend"}


def json_response(content: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    # In ASCII, which can also hold the half of an emoji that a client sent.
    return Response(json.dumps(content, separators=(",", ":")), status, headers, "application/json")


def error_response(path: str, status: int, message: str) -> Response:
    kind = _ERROR_TYPES.get(status, "validation")
    for_openai = {"error": {"message": message, "type": kind, "code": status}}
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(status)
    return json_response(
        for_openai if path.startswith("/v1/") else {"error": message, "error_type": kind}, status, headers
    )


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


class Gate:
    def __init__(self, app: ASGIApp, api_key: str | None, metrics: Metrics) -> None:
        self._app, self._key, self._metrics = app, api_key, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        started, status, received = perf_counter(), 500, 0

        async def receive_within_limit() -> Message:
            nonlocal received
            message = await receive()
            if (received := received + len(message.get("body", b""))) > limits.MAX_BODY_BYTES:
                raise HTTPException(413, f"A body may have {limits.MAX_BODY_BYTES:,} bytes. Split the request.")
            return message

        async def send_and_note(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        locked = error_response(scope["path"], 401, "Send the API key, as `Authorization: Bearer KEY`.")
        try:
            await (self._app if self._admits(scope) else locked)(scope, receive_within_limit, send_and_note)
        finally:
            # By route and not by path, so that clients cannot add series without end.
            route = getattr(scope.get("route"), "path", "other")
            self._metrics.requests.labels(route, status).inc()
            self._metrics.seconds.labels(route).observe(perf_counter() - started)

    def _admits(self, scope: Scope) -> bool:
        if self._key is None or scope["path"] in _OPEN_ROUTES:
            return True
        scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
        return scheme.lower() == "bearer" and compare_digest(key.strip().encode("latin-1"), self._key.encode())
