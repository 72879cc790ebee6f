"""Answers in JSON: how large one will be, writing it an item at a time, and sending it."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic_core import PydanticSerializationError, to_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from bertsmith.inference.engine import Choose, Steps
from bertsmith.serve import limits
from bertsmith.serve.limits import Refusal
from bertsmith.tasks.pretrained.fill import Fill, mask_pattern
from bertsmith.tasks.pretrained.likelihood import Likelihood
from bertsmith.tasks.protocol import Predictor
from bertsmith.tasks.supervised.classify import Classify
from bertsmith.tasks.supervised.multilabel import Multilabel
from bertsmith.tasks.supervised.tag import Tag
from bertsmith.text.tokenizer import Tokenizer

# The usual bytes in JSON of a float, of a result's other fields, of a mask's guesses, and of a token's likelihood.
FLOAT_BYTES = 22
_RESULT_BYTES = 40
_MASK_BYTES = 230
_LIKELIHOOD_BYTES = 360
_SENT_AT_ONCE = 2**20


def encoded(content: Any) -> bytes:
    try:
        return to_json(content)  # ten times as quick as the standard library at a vector
    except PydanticSerializationError:
        return json.dumps(content).encode()  # in ASCII, which can hold the half of an emoji that a client sent


def json_response(content: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(encoded(content), status, headers, "application/json")


def check_answer_size(size: int) -> None:
    if size > limits.MAX_ANSWER_BYTES:
        raise Refusal(
            413,
            f"The answer would reach {size:,} bytes, and the limit is {limits.MAX_ANSWER_BYTES:,}. "
            "Send fewer or shorter inputs at a time.",
        )


def checking_predictions(
    inputs: list[Sequence[str]], choose: Choose, tokenizer: Tokenizer, top_k: int | None = None
) -> Steps[None]:
    """Refuses a request whose results would be too large, before the model has read any of it."""
    size = 0
    mask = mask_pattern(tokenizer)
    score_bytes: dict[Predictor, int] = {}
    for sides in inputs:
        predictor = choose(sides)
        if isinstance(predictor, Classify | Multilabel):
            if predictor not in score_bytes:
                labels = predictor.settings.labels[:top_k]
                score_bytes[predictor] = _RESULT_BYTES + len(encoded(labels)) + FLOAT_BYTES * len(labels)
            size += score_bytes[predictor]
        elif isinstance(predictor, Fill):
            size += _MASK_BYTES * sum(len(mask.findall(side)) for side in sides)
        elif isinstance(predictor, Likelihood):
            size += _LIKELIHOOD_BYTES * sum(map(len, tokenizer.pieces(sides)))
        elif isinstance(predictor, Tag):
            _check_tag_scores(sides, len(predictor.settings.labels), tokenizer)
        yield []
    check_answer_size(size)


def _check_tag_scores(sides: Sequence[str], tags: int, tokenizer: Tokenizer) -> None:
    """A tagger's entities are few, but decoding holds a float32 for every tag at every word of one text."""
    most_tokens = limits.MAX_ANSWER_BYTES // (4 * tags)
    if len(sides[0]) > most_tokens:
        (ids,) = tokenizer.pieces(sides[:1])
        limits.check_size(f"An input to this model of {tags:,} tags", len(ids), "tokens", most_tokens)


class JsonList:
    """Only its bytes are kept, which take a fraction of the memory of the objects."""

    def __init__(self, opening: bytes = b"[") -> None:
        self._body = bytearray(opening)
        self._needs_comma = False
        self.length = 0

    def append(self, item: Any) -> None:
        self._write(encoded(item))
        self._needs_comma = True
        self.length += 1

    def open_list(self) -> None:
        """Starts a list inside it, which takes the items until `close_list`."""
        self._write(b"[")
        self._needs_comma = False

    def close_list(self) -> None:
        self._body += b"]"
        self._needs_comma = True

    def _write(self, item: bytes) -> None:
        if self._needs_comma:
            self._body += b","
        self._body += item
        check_answer_size(len(self._body))

    def closed(self, closing: bytes = b"]") -> bytearray:
        self._body += closing
        return self._body


class LargeResponse(Response):
    """Sent a piece at a time, as the client takes them, so that the body is never copied whole."""

    def __init__(self, body: bytes | bytearray, headers: Mapping[str, str]) -> None:
        super().__init__(None, 200, {**headers, "Content-Length": str(len(body))}, "application/json")
        self._whole = memoryview(body)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        for start in range(0, len(self._whole), _SENT_AT_ONCE):
            end = start + _SENT_AT_ONCE
            piece = bytes(self._whole[start:end])
            await send({"type": "http.response.body", "body": piece, "more_body": end < len(self._whole)})
