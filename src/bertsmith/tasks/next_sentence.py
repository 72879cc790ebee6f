"""Judging whether the second text of a pair follows the first."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from bertsmith.checkpoint.folder import NEXT_SENTENCE, TrainedBert
from bertsmith.errors import InputError
from bertsmith.indexing import Ints
from bertsmith.nn.batch import PackedBatch
from bertsmith.pretraining.stream import NEXT
from bertsmith.tasks.protocol import Abstaining, Window
from bertsmith.text.readability import CountingTokenizer
from bertsmith.text.template import trim_longer


class NextSentence(Abstaining):
    answer_keys = ("label", "score", "scores")
    takes_pieces: ClassVar[bool] = True

    def __init__(self, model: TrainedBert) -> None:
        model.require(NEXT_SENTENCE)
        self._model = model

    def outputs(self, batch: PackedBatch, rows: Ints | None) -> Tensor:
        network = self._model.network
        vectors = network.bert.encode(batch, rows).float()
        with torch.autocast(vectors.device.type, enabled=False):
            return network.next_logits(vectors).softmax(-1)

    def windows(self, sides: Sequence[str], tokenizer: CountingTokenizer, remarks: Counter[str]) -> list[Window]:
        if len(sides) == 1:
            raise InputError("The task next judges two texts. Give the second with --pair, or in a second column.")
        template, positions = self._model.tokenizer.template, self._model.positions
        first, second = tokenizer.pieces(sides)
        before, after = trim_longer(len(first), len(second), template.room(positions, sides=2))
        cut = before + after < len(first) + len(second)
        remarks[f"longer than the model's {positions} tokens, and cut to where the two texts meet"] += cut
        return [Window.of(template, [first[len(first) - before :], second[:after]], rows=[0])]

    def read(self, vectors: Tensor) -> float:
        return float(vectors[0, NEXT])

    def answer(self, sides: Sequence[str], windows: list[Window], readings: list[float]) -> dict[str, Any]:
        scores = {"next": readings[0], "random": 1 - readings[0]}
        label = max(scores, key=scores.__getitem__)
        return {"label": label, "score": scores[label], "scores": scores}
