"""Embedding a text as one vector, and comparing two vectors."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bertsmith.checkpoint.folder import TrainedBert
from bertsmith.notes import Counts
from bertsmith.tasks.predictor import (
    PLAIN,
    WINDOWED,
    JoinedText,
    Predictor,
    TextOptions,
    TextPreparer,
    Window,
)
from bertsmith.text.template import Span, even_cuts
from bertsmith.text.tokenizer import CountingTokenizer

COSINE_SCALE = 20  # an inverse temperature: cosines lie close together, and a softmax needs them spread

Vector = NDArray[np.float32]
Pooled = tuple[Vector, int]  # the sum or the maximum of one window's token vectors, and how many there were


def unit(vectors: NDArray[Any]) -> NDArray[Any]:
    """Scales each vector to length 1. Zeros stay zeros."""
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(min=1e-12)


def similarities(function: str, firsts: NDArray[Any], seconds: NDArray[Any]) -> NDArray[Any]:
    """[N, D] and [M, D] to [N, M], by a function that `Pooling.similarity` names. Distances are negated."""
    if function == "cosine":
        return np.clip(unit(firsts) @ unit(seconds).T, -1, 1)
    if function == "dot":
        return firsts @ seconds.T
    power = 2 if function == "euclidean" else 1
    return -torch.cdist(torch.tensor(firsts), torch.tensor(seconds), power).numpy()


class Embed(Predictor):
    """Embeds a text or a pair with the pooling that the model declares. A long one is pooled over its windows."""

    def __init__(self, model: TrainedBert, options: TextOptions = PLAIN, normalize: bool = True) -> None:
        """Without `normalize`, the vector keeps its length even if the model declares unit vectors."""
        self.pooling = model.pooling() if normalize else replace(model.pooling(), normalize=False)
        self._combine: np.ufunc = np.maximum if self.pooling.mode == "max" else np.add
        self._template = model.tokenizer.template
        # A frozen sentence encoder's head holds its mix of layers.
        head = model.head if model.head and model.head.settings.task == "similarity" else None
        self.forward = head.network if head and head.settings.frozen else model.network.bert.encode
        self.length = model.embedding_length
        self.width = self.pooling.width(model.network.config.hidden_size)
        self.prepare = TextPreparer(model, self.pooling.prompts, self.length, options)

    def encode(self, texts: Sequence[str], tokenizer: CountingTokenizer, counts: Counts) -> list[Window]:
        prompt, segments = self.prepare(texts, tokenizer, counts)
        text = JoinedText(self._template, segments)
        opening = len(self._template.opening)
        windows = []
        for start, end in pairwise(even_cuts(0, len(text.ids), self._template.room(self.length) - len(prompt))):
            ids, first_length, *_ = text.window(Span(start, end, range(start, end)))
            ids = [*ids[:opening], *prompt, *ids[opening:]] if prompt else ids
            windows.append(Window(ids, first_length + len(prompt), self._pooled_rows(len(ids))))
        if len(windows) > 1:
            counts[WINDOWED.about(self.length)] += 1
        return windows

    def _pooled_rows(self, tokens: int) -> range:
        first = 0
        if self.prepare.prompt and not self.pooling.include_prompt:
            first = min(len(self._template.opening) + len(self.prepare.prompt_ids), tokens - 1)
        return range(first, first + 1 if self.pooling.mode == "cls" else tokens)

    def reduce(self, outputs: Tensor) -> Pooled:
        vectors = outputs.numpy()  # NumPy's calls cost less than PyTorch's
        return self._combine.reduce(vectors), len(vectors)

    def pool(self, outputs: Sequence[Pooled]) -> Vector:
        """Returns the embedding of these windows together."""
        vectors, rows = zip(*outputs, strict=True)
        vector = reduce(self._combine, vectors)
        if self.pooling.mode != "max":
            vector = vector / sum(rows)
        return self.pooling.finish(torch.from_numpy(vector)).numpy()

    def decode(self, texts: Sequence[str], windows: list[Window], outputs: list[Pooled]) -> Vector:
        return self.pool(outputs)

    def texts_to_check(self, texts: Sequence[str]) -> Sequence[str]:
        """A blank text is not skipped: it gets the vector that sentence-transformers gives it."""
        return [text for text in texts if text.strip()]

    def null_prediction(self, reason: str) -> Vector:
        """Zeros keep an array's rows in place, and are similar to no other vector."""
        return np.zeros(self.width, np.float32)


def encode_pair(
    first: Embed, second: Embed, texts: Sequence[str], tokenizer: CountingTokenizer, counts: Counts
) -> list[Window]:
    """Encodes two texts separately, as windows with `part` 0 and 1. An event is counted once for the pair."""
    events = Counts()
    windows = first.encode(texts[:1], tokenizer, events)
    windows += [window._replace(part=1) for window in second.encode(texts[1:], tokenizer, events)]
    counts.update(events.keys())
    return windows
