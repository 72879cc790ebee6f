"""One label for a text or a pair."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from bertsmith.errors import InputError
from bertsmith.indexing import Ints
from bertsmith.labels import Dataset, Example, in_order, spellings
from bertsmith.tasks.metrics import (
    bootstrap,
    calibration_error,
    class_metrics,
    confusion,
    coverage,
    numbered,
    retrieval,
    wilson,
)
from bertsmith.tasks.protocol import Window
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
    name_in_words,
    softmax,
    start_biases,
    targets,
)


class Classify(WholeText):
    # Accuracy would prefer an epoch that never names a rare label.
    headline = ("macro_f1",)
    probe_penalty = 0.1
    gives_probabilities = True

    @staticmethod
    def normalised(data: Dataset, known: Sequence[str]) -> Dataset:
        spelling = spellings((example.label for example in data.examples), known, data.name)
        return replace(data, examples=[Example(texts, spelling[label]) for texts, label in data.examples])

    @staticmethod
    def settings_for(data: Dataset) -> dict[str, Any]:
        labels = in_order({example.label for example in data.examples})
        if len(labels) < 2:
            raise InputError(
                f"Every row of {data.name} has the label {labels[0][:40]!r}. It takes two to classify."
            )
        if len(labels) > max(20, 0.8 * len(data.examples)):
            raise InputError(
                f"{data.name} has {len(labels):,} labels in {len(data.examples):,} rows, such as "
                f"{labels[0][:40]!r}, which leaves nothing to learn. Check --label-column and --task."
            )
        return {"labels": labels, "label_type": data.label_type}

    @staticmethod
    def classes(label: str) -> Sequence[str]:
        return (label,)

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {label: number for number, label in enumerate(self.settings.labels)}

    def target(self, label: str) -> int:
        return self._numbers[label]

    def examples_in(self, windows: list[Window], example: Example, remarks: Counter[str]) -> list[TrainingExample]:
        return super().examples_in(windows, example, remarks) if example.label in self._numbers else []

    def label_examples(self) -> list[Example]:
        return [Example((words,), label) for label in self.settings.labels if (words := name_in_words(label))]

    def prior(self, examples: Sequence[TrainingExample]) -> tuple[NDArray[Any], float]:
        counts = np.bincount([example.target for example in examples], minlength=len(self._numbers)) + 1
        return np.log(counts / counts.mean()), 1

    def start(self, examples: Sequence[TrainingExample], new_outputs: list[int]) -> None:
        start_biases(self.head, new_outputs, self.prior(examples)[0])

    def loss(self, outputs: Tensor, examples: Sequence[TrainingExample]) -> Tensor:
        return functional.cross_entropy(self.merged(outputs, examples), targets(examples, outputs), reduction="sum")

    def answer(self, sides: Sequence[str], windows: list[Window], readings: list[Floats]) -> dict[str, Any]:
        chances = softmax(self.merged_readings(readings, sides))
        scores = dict(zip(self.settings.labels, chances.tolist(), strict=True))
        label = self.settings.labels[int(chances.argmax())]
        return {"label": label, "score": scores[label], "scores": scores}

    def as_label(self, answer: dict[str, Any]) -> str:
        return answer["label"]

    def claims(self, sides: Sequence[str], answer: dict[str, Any]) -> list[Claim]:
        label = answer["label"]
        return [Claim.whole(f"{label} ({answer['score']:.1%})", lambda other: log_odds(other["scores"][label]))]

    def evaluate(self, examples: Sequence[Example], ask: Ask) -> Report:
        truths = [example.label for example in examples]
        answers = [(answer["label"], answer["score"]) for answer in self.answers(examples, ask)]
        guesses = [label for label, _ in answers]
        scores = np.array([score for _, score in answers])
        ((commonest, _),) = Counter(truths).most_common(1)
        true_ids, guessed_ids, constant_ids = numbered(truths, guesses, [commonest] * len(truths))
        right = true_ids == guessed_ids
        unanswered = np.array([guess == NO_ANSWER for guess in guesses])

        def measure(rows: Ints) -> dict[str, float]:
            metrics = class_metrics(true_ids[rows], guessed_ids[rows])
            if unanswered[rows].any():  # that is no label, and has no part in the mean over labels
                count = len(np.union1d(true_ids[rows], guessed_ids[rows]))
                metrics["macro_f1"] *= count / max(1, count - 1)
            return metrics | {"ece": calibration_error(scores[rows], right[rows])}

        metrics = measure(np.arange(len(truths)))
        baseline = class_metrics(true_ids, constant_ids)
        pairs = list(zip(truths, guesses, strict=True))
        _, by_label = retrieval(([(truth,)], [(guess,)]) for truth, guess in pairs)
        return {
            "metrics": metrics,
            "intervals": bootstrap(measure, len(truths)) | {"accuracy": wilson(metrics["accuracy"], len(truths))},
            # The baseline is always certain, so its calibration error is its error rate.
            "baseline": {"name": f"always {commonest}", "metrics": baseline | {"ece": 1 - baseline["accuracy"]}},
            "coverage": coverage(scores, right),
            "labels": {label: own for label, own in by_label.items() if label != NO_ANSWER},
            "confusion": confusion(pairs),
            "warnings": constant_warning(truths, guesses),
        }
