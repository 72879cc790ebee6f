"""Responses: how large one will be, writing its JSON an item at a time, and the forms of TEI."""

import json
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

from pydantic_core import PydanticSerializationError, to_json
from scipy.special import expit
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from bertsmith.errors import InputError
from bertsmith.inference.engine import Chooser
from bertsmith.notes import Counts
from bertsmith.serve import bodies
from bertsmith.tasks.classify import Classify
from bertsmith.tasks.multilabel import Multilabel
from bertsmith.tasks.predictor import Predictor, Steps, Window, mask_pattern, softmax
from bertsmith.tasks.pretrained import Fill, Likelihood
from bertsmith.tasks.tag import Tag
from bertsmith.tasks.task import Classifier, SequenceTask, Task
from bertsmith.text.tokenizer import CountingTokenizer, Tokenizer

MAX_RESPONSE_BYTES = 128 * 2**20
# The usual bytes in JSON of a float, of a prediction's other fields, of a mask's guesses and of a scored token.
FLOAT_BYTES, _PREDICTION_BYTES, _MASK_BYTES, _TOKEN_BYTES = 22, 40, 230, 360
_CHUNK_BYTES = 2**20
_TOKENS_PER_STEP = 1000


def dump_json(content: Any) -> bytes:
    try:
        return to_json(content)  # ten times as quick as the standard library at a vector
    except PydanticSerializationError:
        return json.dumps(content).encode()  # in ASCII, which can hold the half of an emoji that a client sent


def json_response(content: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(dump_json(content), status, headers, "application/json")


class JsonList:
    """A list that keeps only its JSON, which takes a fraction of the memory of the objects."""

    def __init__(self, opening: bytes = b"[") -> None:
        self._body = bytearray(opening)
        self.length = 0

    def append(self, item: Any) -> None:
        self.append_json(dump_json(item))

    def append_json(self, item: bytes | bytearray) -> None:
        if self.length:
            self._body += b","
        self._body += item
        self.length += 1
        check_response_size(len(self._body))

    def close(self, closing: bytes = b"]") -> bytearray:
        self._body += closing
        return self._body


class LargeResponse(Response):
    """Sent a piece at a time, as the client takes them, so that the body is never copied whole."""

    def __init__(self, body: bytes | bytearray, headers: Mapping[str, str]) -> None:
        super().__init__(None, 200, {**headers, "Content-Length": str(len(body))}, "application/json")
        self._whole = memoryview(body)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        for start in range(0, len(self._whole), _CHUNK_BYTES):
            end = start + _CHUNK_BYTES
            piece = bytes(self._whole[start:end])
            await send({"type": "http.response.body", "body": piece, "more_body": end < len(self._whole)})


def check_response_size(size: int) -> None:
    if size > MAX_RESPONSE_BYTES:
        raise HTTPException(
            413,
            f"The response would reach {size:,} bytes, and the limit is {MAX_RESPONSE_BYTES:,}. "
            "Send fewer or shorter inputs at a time.",
        )


def check_predictions_size(
    inputs: list[Sequence[str]], choose: Chooser, tokenizer: Tokenizer, top_k: int | None
) -> Steps[None]:
    """Refuses a request whose predictions would be too large, before the model has run on any of it."""
    size = 0
    mask = mask_pattern(tokenizer)
    scores_bytes: dict[Predictor, int] = {}
    for texts in inputs:
        match predictor := choose(texts):
            case Classifier():
                if predictor not in scores_bytes:
                    labels = predictor.settings.labels[:top_k]
                    scores_bytes[predictor] = _PREDICTION_BYTES + len(dump_json(labels)) + FLOAT_BYTES * len(labels)
                size += scores_bytes[predictor]
            case Fill():
                size += _MASK_BYTES * sum(len(mask.findall(text)) for text in texts)
            case Likelihood():
                size += _TOKEN_BYTES * sum(map(len, tokenizer.pieces(texts)))
            case Tag():
                # Entities are few, but decoding holds a float32 for every tag at every word of one text.
                tags = len(predictor.settings.labels)
                max_tokens = MAX_RESPONSE_BYTES // (4 * tags)
                if len(texts[0]) > max_tokens:
                    (ids,) = tokenizer.pieces(texts[:1])
                    bodies.check_size(f"An input to this model of {tags:,} tags", len(ids), "tokens", max_tokens)
        yield []
    check_response_size(size)


def label_names(task: Task) -> Sequence[str]:
    return task.settings.labels or ["LABEL_0"]


class LabelScores(Predictor):
    """TEI's form of a classification: a list of `{label, score}`, best first. A regressor's score is its value."""

    def __init__(self, task: SequenceTask, body: bodies.Classify) -> None:
        self.forward = task.forward
        self.needs_both_texts = task.needs_both_texts
        self._task = task
        self._body = body
        self._labels = label_names(task)
        usual = "softmax" if isinstance(task, Classify) else "sigmoid" if isinstance(task, Multilabel) else None
        self._function = body.function or usual
        if self._function == "softmax" and len(self._labels) == 1:
            raise InputError("The softmax of this model's one output is always 1. Leave out function_to_apply.")
        if body.min_score is not None and self._function not in ("softmax", "sigmoid"):
            raise InputError("min_score is for probabilities, and not for raw scores or a regressor's value.")

    def bytes_per_input(self) -> int:
        result = [{"label": label, "score": 0} for label in self._labels[: self._body.top_k]]
        return len(dump_json(result)) + FLOAT_BYTES * len(result)

    def encode(self, texts: Sequence[str], tokenizer: CountingTokenizer, counts: Counts) -> list[Window]:
        return self._task.encode(texts, tokenizer, counts)

    def decode(self, texts: Sequence[str], windows: list[Window], outputs: list[Any]) -> list[dict[str, Any]]:
        if self._function is None and "value" in self._task.keys:
            return [{"label": self._labels[0], "score": self._task.decode(texts, windows, outputs)["value"]}]
        logits = scores = self._task.logits(texts, outputs)
        if self._function == "softmax":
            scores = softmax(logits)
        elif self._function == "sigmoid":
            scores = expit(logits)
        best = (-logits).argsort(kind="stable")[: self._body.top_k]
        if self._body.min_score is not None:
            best = best[scores[best] >= self._body.min_score]
        return [{"label": self._labels[index], "score": float(scores[index])} for index in best]


def write_tokens(results: JsonList, texts: Sequence[str], tokenizer: Tokenizer, add_specials: bool) -> Steps[None]:
    """Appends a list of tokens for each text. `start` and `stop` count bytes of UTF-8, as they do in TEI."""

    def write_specials(ids: Sequence[int]) -> None:
        for index in ids if add_specials else ():
            name = tokenizer.vocabulary.tokens[index]
            tokens.append({"id": index, "text": name, "special": True, "start": None, "stop": None})

    for text in texts:
        spans = tokenizer.spans(text)
        yield []
        offsets = [0, *accumulate(len(character.encode(errors="surrogatepass")) for character in text)]
        tokens = JsonList()
        write_specials(tokenizer.template.opening)
        for index, (start, end) in zip(spans.ids, spans.offsets, strict=True):
            piece = text[start:end]
            tokens.append(
                {"id": index, "text": piece, "special": False, "start": offsets[start], "stop": offsets[end]}
            )
            if tokens.length % _TOKENS_PER_STEP == 0:
                yield []
        write_specials(tokenizer.template.closing)
        results.append_json(tokens.close())
