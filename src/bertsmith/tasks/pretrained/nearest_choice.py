"""Classifying by the labels' names alone: the choice whose sentence vector is nearest to the text's."""

from collections import Counter
from collections.abc import Sequence
from itertools import chain, islice
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from bertsmith.store.folder import TrainedBert
from bertsmith.tasks.pretrained.embed import Embed, Vector, unit
from bertsmith.tasks.protocol import Stepwise, Window
from bertsmith.tasks.supervised.similarity import SHARPNESS
from bertsmith.tasks.supervised.task import softmax
from bertsmith.tasks.text_options import TextOptions
from bertsmith.text.counting import CountingTokenizer


class NearestChoice:
    takes_pieces: ClassVar[bool] = False

    def __init__(self, model: TrainedBert, options: TextOptions) -> None:
        self._embed = Embed.of(model, options)
        self._tokenizer = model.tokenizer
        self.outputs = self._embed.outputs
        # Every row of a file has the same choices, which are embedded once.
        self._choices: Sequence[str] = ()
        self._vectors: Vector = np.empty(0, np.float32)

    def windows(self, sides: Sequence[str], tokenizer: CountingTokenizer, remarks: Counter[str]) -> list[Window]:
        return self._embed.windows(sides[:1], tokenizer, remarks)

    def read(self, vectors: Tensor) -> Any:
        return self._embed.read(vectors)

    def answer(self, sides: Sequence[str], windows: list[Window], readings: list[Any]) -> Stepwise[dict[str, Any]]:
        text, *choices = sides
        if choices != self._choices:
            self._vectors = yield from self._embedding(choices)
            self._choices = choices
        scores = softmax(SHARPNESS * self._vectors @ unit(self._embed.answer([text], windows, readings)))
        best = int(scores.argmax())
        return {"choice": best, "label": choices[best], "score": float(scores[best]), "scores": scores.tolist()}

    def _embedding(self, choices: Sequence[str]) -> Stepwise[Vector]:
        tokenizer = CountingTokenizer(self._tokenizer, names_culprits=False)
        by_choice = [self._embed.windows([choice.replace("_", " ")], tokenizer, Counter()) for choice in choices]
        readings = iter((yield list(chain.from_iterable(by_choice))))
        vectors = [self._embed.answer((), windows, list(islice(readings, len(windows)))) for windows in by_choice]
        return unit(np.stack(vectors))
