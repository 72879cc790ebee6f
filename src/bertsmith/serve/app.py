"""The application: which route has which path, and how each failure is answered."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from bertsmith import __version__
from bertsmith.disk.limits import TOO_DEEP
from bertsmith.errors import InputError
from bertsmith.serve.gate import Gate, error_response
from bertsmith.serve.limits import Refusal
from bertsmith.serve.routes import Routes
from bertsmith.tasks.text_options import PLAIN, TextOptions
from bertsmith.workflows.model import Model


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
