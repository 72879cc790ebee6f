"""Labels, tokens and a model's description, in the forms of Hugging Face's Text Embeddings Inference (TEI)."""

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, ClassVar

from scipy.special import expit
from torch import Tensor

from bertsmith import __version__
from bertsmith.errors import InputError
from bertsmith.inference.engine import Engine, Steps
from bertsmith.serve import limits
from bertsmith.serve.answers import JsonList
from bertsmith.store.folder import TrainedBert
from bertsmith.store.head import HeadSettings
from bertsmith.task_table import LabelKind, gives_embeddings
from bertsmith.tasks.protocol import Abstaining, Window
from bertsmith.tasks.supervised.regress import Regress
from bertsmith.tasks.supervised.task import Task, WholeText, softmax
from bertsmith.text.counting import CountingTokenizer
from bertsmith.text.tokenizer import Tokenizer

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
