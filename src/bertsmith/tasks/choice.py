"""The best of several endings for a prompt."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from bertsmith.errors import InputError
from bertsmith.labels import Example
from bertsmith.nn.task_bert import reduce_groups
from bertsmith.tasks.metrics import confusion
from bertsmith.tasks.protocol import Window, read_in_windows
from bertsmith.tasks.task import (
    NO_ANSWER,
    Ask,
    Claim,
    Floats,
    Report,
    TrainingExample,
    WholeText,
    constant_warning,
    log_odds,
    loss_among_rows,
    softmax_of_distinct,
    targets,
)
from bertsmith.tasks.text_options import TextOptions
from bertsmith.text.readability import CountingTokenizer


class Choice(WholeText):
    headline = ("accuracy",)

    @staticmethod
    def classes(label: int) -> Sequence[int]:
        return (label,)

    def take_options(self, options: TextOptions) -> None:
        options.refuse(self.settings.task)

    def texts_to_read(self, sides: Sequence[str]) -> Sequence[str]:
        """As one text, since a single ending may be no more than a name."""
        return [" ".join(sides)]

    def windows(self, sides: Sequence[str], tokenizer: CountingTokenizer, remarks: Counter[str]) -> list[Window]:
        if len(sides) < 3:
            raise InputError(f"{self.model.name} picks an ending. Give two or more with --choice, or in columns.")
        prompt, *endings = tokenizer.pieces(sides)
        windows = []
        for part, ending in enumerate(endings):
            windows += [window._replace(part=part) for window in self.pieced([prompt, ending])]
        remarks[read_in_windows(self.settings.length)] += len(windows) > len(endings)
        return windows

    def loss(self, outputs: Tensor, examples: Sequence[TrainingExample]) -> Tensor:
        sizes = [np.bincount([window.part for window in example.windows]) for example in examples]
        by_ending = reduce_groups(outputs, np.concatenate(sizes))[:, 0]
        return loss_among_rows(by_ending, list(map(len, sizes)), targets(examples, outputs))

    def answer(self, sides: Sequence[str], windows: list[Window], readings: list[Floats]) -> dict[str, Any]:
        parts = [window.part for window in windows]
        logits = np.bincount(parts, np.concatenate(readings)[:, 0]) / np.bincount(parts)
        scores = softmax_of_distinct(logits, [ending.strip() for ending in sides[1:]])
        return {"choice": int(scores.argmax()), "scores": scores.tolist()}

    def as_label(self, answer: dict[str, Any]) -> int:
        return answer["choice"]

    def in_words(self, label: int, sides: Sequence[str]) -> str:
        return sides[1 + label]

    def claims(self, sides: Sequence[str], answer: dict[str, Any]) -> list[Claim]:
        choice = answer["choice"]
        name = f"{sides[1 + choice]} ({answer['scores'][choice]:.1%})"
        return [Claim.whole(name, lambda other: log_odds(other["scores"][choice]))]

    def evaluate(self, examples: Sequence[Example], ask: Ask) -> Report:
        truths = [example.label for example in examples]
        guesses = [answer["choice"] for answer in self.answers(examples, ask)]
        named = [str(guess) if guess >= 0 else NO_ANSWER for guess in guesses]
        ((commonest, count),) = Counter(truths).most_common(1)
        return {
            "metrics": {"accuracy": float(np.equal(truths, guesses).mean())},
            "baseline": {"name": f"always {commonest}", "metrics": {"accuracy": count / len(truths)}},
            "confusion": confusion(zip(map(str, truths), named, strict=True)),
            "warnings": constant_warning(truths, guesses),
        }
