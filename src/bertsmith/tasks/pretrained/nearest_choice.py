"""Classifying by the labels' names alone: the choice whose sentence vector is nearest to the text's."""

from collections import Counter
from collections.abc import Sequence
from itertools import chain, islice
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from bertsmith.data.labels.values import label_key
from bertsmith.errors import InputError
from bertsmith.store.folder import TrainedBert
from bertsmith.tasks.pretrained.embed import Embed, Vector, unit
from bertsmith.tasks.protocol import Abstaining, Stepwise, Window
from bertsmith.tasks.supervised.similarity import SHARPNESS
from bertsmith.tasks.supervised.task import softmax_of_distinct
from bertsmith.tasks.text_options import TextOptions
from bertsmith.text.counting import CountingTokenizer


class NearestChoice(Abstaining):
    answer_keys = ("choice", "label", "score", "scores")
    takes_pieces: ClassVar[bool] = False

    def __init__(self, model: TrainedBert, options: TextOptions) -> None:
        self._embed = Embed.of(model, options)
        self._tokenizer, self._name = model.tokenizer, model.name
        self.outputs = self._embed.outputs
        # Every row of a file has the same choices, which are embedded once.
        self._choices: Sequence[str] = ()
        self._keys: Sequence[str] = ()
        self._vectors: Vector = np.empty(0, np.float32)

    def texts_to_read(self, sides: Sequence[str]) -> Sequence[str]:
        return sides[:1]

    def windows(self, sides: Sequence[str], tokenizer: CountingTokenizer, remarks: Counter[str]) -> list[Window]:
        return self._embed.windows(sides[:1], tokenizer, remarks)

    def read(self, vectors: Tensor) -> Any:
        return self._embed.read(vectors)

    def answer(self, sides: Sequence[str], windows: list[Window], readings: list[Any]) -> Stepwise[dict[str, Any]]:
        text, *choices = sides
        if choices != self._choices:
            self._vectors = yield from self._embedding(choices)
            self._choices = choices
            self._keys = [label_key(choice.replace("_", " ")) for choice in choices]
        logits = SHARPNESS * self._vectors @ unit(self._embed.answer([text], windows, readings))
        scores = softmax_of_distinct(logits, self._keys)
        best = int(scores.argmax())
        return {"choice": best, "label": choices[best], "score": float(scores[best]), "scores": scores.tolist()}

    def _embedding(self, choices: Sequence[str]) -> Stepwise[Vector]:
        tokenizer = CountingTokenizer(self._tokenizer, names_culprits=False)
        by_choice = []
        for choice in choices:
            words = choice.replace("_", " ")
            by_choice.append(self._embed.windows([words], tokenizer, Counter()))
            if reason := tokenizer.why_unreadable(words):
                raise InputError(f"{self._name} cannot choose {choice[:40]!r}. {reason} Give it another name.")
        readings = iter((yield list(chain.from_iterable(by_choice))))
        vectors = [self._embed.answer((), windows, list(islice(readings, len(windows)))) for windows in by_choice]
        return unit(np.stack(vectors))
