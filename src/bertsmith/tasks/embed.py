"""One vector for a text, and how alike two vectors are."""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bertsmith.checkpoint.folder import TrainedBert
from bertsmith.checkpoint.pooling import Pooling
from bertsmith.tasks.protocol import Abstaining, JoinedText, Window, read_in_windows
from bertsmith.tasks.text_options import PLAIN, TextOptions, TextPreparer
from bertsmith.text.readability import CountingTokenizer
from bertsmith.text.template import Span, even_cuts

Vector = NDArray[np.float32]


def unit(vectors: NDArray[Any]) -> NDArray[Any]:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(min=1e-12)


def similarities(function: str, firsts: NDArray[Any], seconds: NDArray[Any]) -> NDArray[Any]:
    """[N, D] and [M, D] to [N, M], by a function that `Pooling.similarity` names. Distances count as negative."""
    if function == "cosine":
        return np.clip(unit(firsts) @ unit(seconds).T, -1, 1)
    if function == "dot":
        return firsts @ seconds.T
    power = 2 if function == "euclidean" else 1
    return -torch.cdist(torch.tensor(firsts), torch.tensor(seconds), power).numpy()


class Embed(Abstaining):
    takes_pieces: ClassVar[bool] = True

    def __init__(self, model: TrainedBert, pooling: Pooling, length: int, options: TextOptions = PLAIN) -> None:
        self._template, self._pooling = model.tokenizer.template, pooling
        self.length = max(self._template.size() + 1, min(length, pooling.max_length or length))
        self.width = pooling.width(model.network.config.hidden_size)
        self.prepare = TextPreparer(model, pooling.prompts, self.length, options)
        # A frozen sentence encoder has learned nothing but its mix of layers.
        head = model.head if model.head and model.head.settings.task == "similarity" else None
        self.outputs: Callable[..., Tensor] = head.network if head else model.network.bert.encode

    @staticmethod
    def of(model: TrainedBert, options: TextOptions = PLAIN) -> "Embed":
        """With the pooling and the length that the model declares."""
        head = model.head
        length = head.settings.length if head and head.settings.task == "similarity" else model.positions
        return Embed(model, model.pooling(), length, options)

    def windows(self, sides: Sequence[str], tokenizer: CountingTokenizer, remarks: Counter[str]) -> list[Window]:
        prompt, pieces = self.prepare(sides, tokenizer, remarks)
        text = JoinedText(self._template, pieces)
        windows = []
        for start, end in pairwise(even_cuts(0, len(text.ids), self._template.room(self.length) - len(prompt))):
            ids, first_length, *_ = text.window(Span(start, end, range(start, end)))
            opening = len(self._template.opening)
            ids = [*ids[:opening], *prompt, *ids[opening:]] if prompt else ids
            windows.append(Window(ids, first_length + len(prompt), self._pooled_rows(len(ids))))
        remarks[read_in_windows(self.length)] += len(windows) > 1
        return windows

    def _pooled_rows(self, tokens: int) -> range:
        first = 0
        if self.prepare.prompt and not self._pooling.include_prompt:
            first = min(len(self._template.opening) + len(self.prepare.prompt_ids), tokens - 1)
        return range(first, first + 1 if self._pooling.mode == "cls" else tokens)

    def read(self, vectors: Tensor) -> tuple[Tensor, int]:
        return self._reduced(vectors).cpu(), len(vectors)

    def answer(self, sides: Sequence[str], windows: list[Window], readings: list[tuple[Tensor, int]]) -> Vector:
        vector = self._reduced(torch.stack([vector for vector, _ in readings]))
        if self._pooling.mode != "max":
            vector /= sum(rows for _, rows in readings)
        return self._pooling.finish(vector).numpy()

    def texts_to_read(self, sides: Sequence[str]) -> Sequence[str]:
        """A blank text keeps the vector that sentence-transformers gives it, which hides none of its words."""
        return [side for side in sides if side.strip()]

    def no_answer(self, reason: str) -> Vector:
        """Zeros keep an array's rows in place, and are like no other vector."""
        return np.zeros(self.width, np.float32)

    def _reduced(self, vectors: Tensor) -> Tensor:
        return vectors.amax(0) if self._pooling.mode == "max" else vectors.sum(0)
