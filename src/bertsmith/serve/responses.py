"""Labels, tokens and a model's description, in the forms of Hugging Face's Text Embeddings Inference (TEI)."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any, ClassVar

import numpy as np
from pydantic_core import PydanticSerializationError, to_json
from scipy.special import expit
from starlette.responses import Response
from starlette.types import Receive, Scope, Send
from torch import Tensor

from bertsmith import __version__
from bertsmith.checkpoint.folder import TrainedBert
from bertsmith.checkpoint.head import HeadSettings
from bertsmith.errors import InputError
from bertsmith.inference.engine import Choose, Engine, Steps
from bertsmith.serve import limits
from bertsmith.serve.limits import Refusal
from bertsmith.task_table import LabelKind, gives_embeddings
from bertsmith.tasks.classify import Classify
from bertsmith.tasks.embed import Vector
from bertsmith.tasks.fill import Fill, mask_pattern
from bertsmith.tasks.likelihood import Likelihood
from bertsmith.tasks.multilabel import Multilabel
from bertsmith.tasks.protocol import Abstaining, Predictor, Window
from bertsmith.tasks.regress import Regress
from bertsmith.tasks.tag import Tag
from bertsmith.tasks.task import Task, WholeText, softmax
from bertsmith.text.readability import CountingTokenizer
from bertsmith.text.tokenizer import Tokenizer

# Answers in JSON: how large one will be, writing it an item at a time, and sending it.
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


# Embeddings, in the forms that search clients expect.
def shaped(vector: Vector, dimensions: int | None, normalize: bool) -> Vector:
    cut = vector[:dimensions]
    return cut / np.linalg.norm(cut).clip(min=1e-12) if normalize else cut


_DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
_TOKENS_A_STEP = 1000
_USUAL_FUNCTIONS = {LabelKind.CLASS: "softmax", LabelKind.LABEL_SET: "sigmoid"}


def is_classifier(model: TrainedBert) -> bool:
    """To TEI, that is any model that scores a whole text or pair."""
    return model.own_head is not None and bool(model.own_head.settings.spec.problem_type)


def is_embedder(model: TrainedBert) -> bool:
    return model.own_head is None or gives_embeddings(model.own_head.settings.task)


def label_names(settings: HeadSettings) -> Sequence[str]:
    return settings.labels or ["LABEL_0"]


class LabelScores(Abstaining):
    """A list of `{label, score}`, best first. A regressor's one score is its value."""

    takes_pieces: ClassVar[bool] = True

    def __init__(self, task: Task, function: str | None, top_k: int | None, min_score: float | None) -> None:
        assert isinstance(task, WholeText)
        self._task = task
        self.outputs = task.outputs
        self.labels = label_names(task.settings)
        self._top_k = top_k
        self._min_score = min_score
        self._function = function or _USUAL_FUNCTIONS.get(task.settings.spec.label)
        if self._function == "softmax" and len(self.labels) == 1:
            raise InputError("The softmax of this model's one output is always 1. Leave out function_to_apply.")
        if min_score is not None and self._function not in ("softmax", "sigmoid"):
            raise InputError("min_score is for probabilities, and not for raw scores or a regressor's value.")

    def why_no_answer(self, sides: Sequence[str], tokenizer: CountingTokenizer) -> str | None:
        return self._task.why_no_answer(sides, tokenizer)

    def windows(self, sides: Sequence[str], tokenizer: CountingTokenizer, remarks: Counter[str]) -> list[Window]:
        return self._task.windows(sides, tokenizer, remarks)

    def read(self, vectors: Tensor) -> Any:
        return self._task.read(vectors)

    def answer(self, sides: Sequence[str], windows: list[Window], readings: list[Any]) -> list[dict[str, Any]]:
        if isinstance(self._task, Regress) and self._function is None:
            return [{"label": self.labels[0], "score": self._task.answer(sides, windows, readings)["value"]}]
        logits = scores = self._task.merged_readings(readings, sides)
        if self._function == "softmax":
            scores = softmax(logits)
        elif self._function == "sigmoid":
            scores = expit(logits)
        best = (-logits).argsort(kind="stable")[: self._top_k]
        if self._min_score is not None:
            best = best[scores[best] >= self._min_score]
        return [{"label": self.labels[index], "score": float(scores[index])} for index in best]


def tokenizing(texts: Sequence[str], tokenizer: Tokenizer, add_special_tokens: bool) -> Steps[bytearray]:
    """A list of tokens for each text. `start` and `stop` count bytes of UTF-8, as they do in TEI."""

    def special(index: int) -> dict[str, Any]:
        text = tokenizer.vocabulary.tokens[index]
        return {"id": index, "text": text, "special": True, "start": None, "stop": None}

    answer = JsonList()
    for text in texts:
        spans = tokenizer.spans(text)
        yield []
        places = [0, *accumulate(len(character.encode(errors="surrogatepass")) for character in text)]
        answer.open_list()
        if add_special_tokens:
            for index in tokenizer.template.opening:
                answer.append(special(index))
        for number, (index, (start, end)) in enumerate(zip(spans.ids, spans.offsets, strict=True)):
            answer.append(
                {
                    "id": index,
                    "text": text[start:end],
                    "special": False,
                    "start": places[start],
                    "stop": places[end],
                }
            )
            if number % _TOKENS_A_STEP == 0:
                yield []
        if add_special_tokens:
            for index in tokenizer.template.closing:
                answer.append(special(index))
        answer.close_list()
    return answer.closed()


def described(engine: Engine, name: str, max_length: int, batch_tokens: int, truncates: bool) -> dict[str, Any]:
    """The keys of TEI's `/info`."""
    precision = engine.hardware.precision
    return {
        "model_id": name,
        "model_sha": None,
        "model_dtype": _DTYPES.get(precision, precision),
        "model_type": _model_type(engine.model),
        "max_concurrent_requests": limits.MAX_WAITING_REQUESTS,
        "max_input_length": max_length,
        "max_batch_tokens": batch_tokens,
        "max_batch_requests": None,
        "max_client_batch_size": limits.MAX_INPUTS,
        "auto_truncate": truncates,
        "tokenization_workers": 1,
        "version": __version__,
        "sha": None,
        "docker_label": None,
    }


def _model_type(model: TrainedBert) -> dict[str, Any]:
    if is_embedder(model):
        return {"embedding": {"pooling": model.pooling().mode}}
    assert model.own_head is not None
    settings = model.own_head.settings
    if not is_classifier(model):
        return {settings.spec.pipeline: {}}  # TEI has no such type, so it goes by its name in `transformers`
    labels = label_names(settings)
    scores_pairs = settings.spec.label is LabelKind.NUMBER and settings.layout.sides != 1
    kind = "reranker" if scores_pairs else "classifier"
    id2label = {str(index): label for index, label in enumerate(labels)}
    return {kind: {"id2label": id2label, "label2id": {label: index for index, label in enumerate(labels)}}}
