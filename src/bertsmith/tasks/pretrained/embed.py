"""One vector for a text."""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from bertsmith.store.config import Pooling
from bertsmith.store.folder import TrainedBert
from bertsmith.tasks.protocol import JoinedText, Window, read_in_windows
from bertsmith.text.counting import CountingTokenizer
from bertsmith.text.windows import Span, even_cuts

Vector = NDArray[np.float32]


class Embed:
    takes_pieces: ClassVar[bool] = True

    def __init__(self, model: TrainedBert, pooling: Pooling, length: int) -> None:
        self._tokenizer, self._pooling = model.tokenizer, pooling
        self.length = max(model.tokenizer.template.size() + 1, min(length, pooling.max_length or length))
        # A frozen sentence encoder has learned nothing but its mix of layers.
        head = model.head if model.head and model.head.settings.task == "similarity" else None
        self.outputs: Callable[..., Tensor] = head.network if head else model.network.bert.encode

    @staticmethod
    def of(model: TrainedBert) -> "Embed":
        """With the pooling and the length that the model declares."""
        head = model.head
        length = head.settings.length if head and head.settings.task == "similarity" else model.positions
        return Embed(model, model.pooling(), length)

    def windows(self, sides: Sequence[str], tokenizer: CountingTokenizer, remarks: Counter[str]) -> list[Window]:
        windows = self.pieced(*tokenizer.pieces(sides))
        remarks[read_in_windows(self.length)] += len(windows) > 1
        return windows

    def pieced(self, *sides: list[int]) -> list[Window]:
        template = self._tokenizer.template
        text = JoinedText(template, sides)
        windows = []
        for start, end in pairwise(even_cuts(0, len(text.ids), template.room(self.length))):
            rows = range(1 if self._pooling.mode == "cls" else end - start + template.size())
            windows.append(text.window(Span(start, end, range(start, end)), rows))
        return windows

    def read(self, vectors: Tensor) -> tuple[Tensor, int]:
        return self._reduced(vectors).cpu(), len(vectors)

    def answer(self, sides: Sequence[str], windows: list[Window], readings: list[tuple[Tensor, int]]) -> Vector:
        vector = self._reduced(torch.stack([vector for vector, _ in readings]))
        if self._pooling.mode != "max":
            vector /= sum(rows for _, rows in readings)
        return (functional.normalize(vector, dim=0) if self._pooling.normalize else vector).numpy()

    def _reduced(self, vectors: Tensor) -> Tensor:
        return vectors.amax(0) if self._pooling.mode == "max" else vectors.sum(0)
