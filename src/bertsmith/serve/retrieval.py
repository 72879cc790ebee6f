"""Embeddings and relevance scores, in the forms that search clients expect."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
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
from bertsmith.tasks.supervised.regress import Regress
from bertsmith.tasks.supervised.task import Task
from bertsmith.tasks.text_options import TextOptions
from bertsmith.text.counting import CountingTokenizer


def shaped(vector: Vector, dimensions: int | None, normalize: bool) -> Vector:
    cut = vector[:dimensions]
    return cut / np.linalg.norm(cut).clip(min=1e-12) if normalize else cut


class Relevance:
    """How well a text suits a query. A cross-encoder gives a long text the score of its best window."""

    takes_pieces: ClassVar[bool] = True

    def __init__(self, model: TrainedBert, task: Task | None, options: TextOptions) -> None:
        """`task` is the model's own. A prompt goes in front of the query."""
        head = model.own_head
        kind = head.settings.spec.label if head else None
        labels = head.settings.labels if head else ()
        self._labels = {}
        for label in labels:
            flag = label.removeprefix("LABEL_")
            if is_flag(flag):
                self._labels[is_set(flag)] = label
        says_yes_or_no = kind is LabelKind.CLASS and len(self._labels) == len(labels) == 2
        if (
            not head
            or not task
            or head.settings.layout.sides == 1
            or not (says_yes_or_no or kind is LabelKind.NUMBER)
        ):
            raise InputError(
                f"{model.name} cannot rank. That takes a model that gives a pair a number, a similarity, "
                "or one of the labels 0 and 1."
            )
        self._task = task.with_options(replace(options, query_only=True))
        self.outputs = self._task.outputs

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
            if isinstance(self._task, Regress):
                own = float(self._task.merged_readings([reading])[0])  # before any activation
            else:
                own = self._logit((yield from stepwise(self._task.answer(sides, [window], [reading]))))
            logit = max(logit, own)
        return logit, float(expit(logit))

    def _logit(self, answer: dict[str, Any]) -> float:
        if "value" in answer:
            return answer["value"]
        no = max(answer["scores"][self._labels[False]], 1e-300)
        yes = max(answer["scores"][self._labels[True]], 1e-300)
        return float(np.log(yes / no))
