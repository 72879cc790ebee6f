"""One vector for a text."""

from collections import Counter
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from bertsmith.store.config import Pooling
from bertsmith.store.folder import TrainedBert
from bertsmith.tasks.protocol import Encode, Tokens, Window, read_in_windows
from bertsmith.text.windows import Span, even_cuts

Vector = NDArray[np.float32]


class Embed:
    def __init__(self, model: TrainedBert, pooling: Pooling) -> None:
        self._tokenizer, self._pooling = model.tokenizer, pooling
        self._length = max(3, min(model.positions, pooling.max_length or model.positions))

    def windows(self, sides: list[str], encode: Encode, remarks: Counter[str]) -> list[Window]:
        tokenizer = self._tokenizer
        tokens = Tokens.joined(tokenizer, encode(sides))
        windows = []
        for start, end in pairwise(even_cuts(0, len(tokens.ids), self._length - 2)):
            rows = range(1 if self._pooling.mode == "cls" else end - start + 2)
            windows.append(tokens.window(tokenizer, Span(start, end, range(start, end)), rows))
        remarks[read_in_windows(self._length)] += len(windows) > 1
        return windows

    def read(self, vectors: Tensor) -> tuple[Tensor, int]:
        return self._reduced(vectors).cpu(), len(vectors)

    def answer(self, readings: list[tuple[Tensor, int]]) -> Vector:
        vector = self._reduced(torch.stack([vector for vector, _ in readings]))
        if self._pooling.mode != "max":
            vector /= sum(rows for _, rows in readings)
        return (functional.normalize(vector, dim=0) if self._pooling.normalize else vector).numpy()

    def _reduced(self, vectors: Tensor) -> Tensor:
        return vectors.amax(0) if self._pooling.mode == "max" else vectors.sum(0)
