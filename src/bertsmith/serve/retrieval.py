"""Embeddings and relevance scores, in the forms that search clients expect."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from scipy.special import expit
from torch import Tensor

from bertsmith.data.labels.values import is_flag, is_set
from bertsmith.errors import InputError
from bertsmith.store.folder import TrainedBert
from bertsmith.task_table import LabelKind, gives_embeddings
from bertsmith.tasks.pretrained.embed import Vector
from bertsmith.tasks.protocol import Stepwise, Window, stepwise
from bertsmith.tasks.table import task_of
from bertsmith.text.counting import CountingTokenizer
from bertsmith.text.tokenizer import Tokenizer
from bertsmith.text.windows import trim_sides


def truncated(
    tokenizer: Tokenizer, length: int, direction: str, sides: Sequence[str], remarks: Counter[str]
) -> list[str]:
    """Cut between words to what one window holds, from the longer text first."""
    lengths = [len(ids) for ids in tokenizer.pieces(sides)]
    rooms = trim_sides(lengths, tokenizer.template.room(length, len(sides)))
    kept = [
        side if room == size else _cut(tokenizer, side, room, keep_start=direction.lower() == "right")
        for side, size, room in zip(sides, lengths, rooms, strict=False)
    ]
    remarks[f"cut to the window of {length} tokens"] += kept != list(sides)
    return kept


def _cut(tokenizer: Tokenizer, text: str, room: int, keep_start: bool) -> str:
    # What is left can have other tokens than it had within the whole, so it is measured again.
    while len(spans := tokenizer.spans(text)) > room:
        if keep_start:
            ends = [word.end for word in spans.words() if word.tokens.stop <= room and word.end < len(text)]
            text = text[: max(ends, default=0)]
        else:
            first = len(spans) - room
            starts = [word.start for word in spans.words() if word.tokens.start >= first and word.start > 0]
            text = text[min(starts, default=len(text)) :]
    return text


def shaped(vector: Vector, dimensions: int | None, normalize: bool) -> Vector:
    cut = vector[:dimensions]
    return cut / np.linalg.norm(cut).clip(min=1e-12) if normalize else cut


class Relevance:
    """How well a text suits a query. A cross-encoder gives a long text the score of its best window."""

    takes_pieces: ClassVar[bool] = True

    def __init__(self, model: TrainedBert) -> None:
        head = model.own_head
        kind = head.settings.spec.label if head else None
        labels = head.settings.labels if head else ()
        self._labels = {}
        for label in labels:
            flag = label.removeprefix("LABEL_")
            if is_flag(flag):
                self._labels[is_set(flag)] = label
        says_yes_or_no = kind is LabelKind.CLASS and len(self._labels) == len(labels) == 2
        if not head or head.settings.layout.sides == 1 or not (says_yes_or_no or kind is LabelKind.NUMBER):
            raise InputError(
                f"{model.name} cannot rank. That takes a model that gives a pair a number, a similarity, "
                "or one of the labels 0 and 1."
            )
        self._task = task_of(model)
        self.outputs = self._task.outputs
        self.length = head.settings.length

    def windows(self, sides: Sequence[str], tokenizer: CountingTokenizer, remarks: Counter[str]) -> list[Window]:
        return self._task.windows(sides, tokenizer, remarks)

    def read(self, vectors: Tensor) -> Any:
        return self._task.read(vectors)

    def answer(
        self, sides: Sequence[str], windows: list[Window], readings: list[Any]
    ) -> Stepwise[tuple[float, float]]:
        """The raw score, and the one that is shown by default."""
        if gives_embeddings(self._task.settings.task):
            answer = yield from stepwise(self._task.answer(sides, windows, readings))
            return answer["similarity"], answer["similarity"]
        logit = -np.inf
        for window, reading in zip(windows, readings, strict=True):
            answer = yield from stepwise(self._task.answer(sides, [window], [reading]))
            logit = max(logit, self._logit(answer))
        return logit, float(expit(logit))

    def _logit(self, answer: dict[str, Any]) -> float:
        if "value" in answer:
            return answer["value"]
        no = max(answer["scores"][self._labels[False]], 1e-300)
        yes = max(answer["scores"][self._labels[True]], 1e-300)
        return float(np.log(yes / no))
