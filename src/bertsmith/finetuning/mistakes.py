"""The rows of `evaluate` that a model gets wrong, and those on which two models differ."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from bertsmith.labels import Example, Place
from bertsmith.results import ChangedRow, Prediction
from bertsmith.tasks.task import Task

MISTAKE_COLUMNS = ("row", "where", "text", "label", "predicted", "score")
CHANGE_COLUMNS = ("row", "where", "text", "label", "predicted", "other", "change")


@dataclass
class Answers:
    """One model's predictions for labelled rows."""

    task: Task
    examples: Sequence[Example]
    places: Sequence[Place]
    predictions: list[Prediction]

    @staticmethod
    def collect(
        task: Task, examples: Sequence[Example], places: Sequence[Place], predictions: Iterable[Any]
    ) -> "Answers":
        """Each prediction keeps one score, as a score for each of thousands of labels would take gigabytes."""
        kept = []
        for example, prediction in zip(examples, predictions, strict=True):
            kept.append(prediction | {"score": _sureness(example, prediction), "scores": None})
        return Answers(task, examples, places, kept)

    @cached_property
    def errors(self) -> NDArray[np.float64]:
        return self.task.errors(self.examples, self.predictions)

    def mistakes(self) -> list[dict[str, Any]]:
        """The surest first. Where the label is a number, the largest first."""
        scores = {}
        for row in np.flatnonzero(self.errors).tolist():
            score = self.predictions[row]["score"]
            scores[row] = self.errors[row] if score is None else score
        order = sorted(scores, key=lambda row: -scores[row])
        return [self._describe(row) | {"score": round(scores[row], 4)} for row in order]

    def changes(self, other: "Answers") -> list[ChangedRow]:
        """The rows that got worse come first, and those that got better last."""
        gains = other.errors - self.errors
        rows = []
        for row in gains.argsort(kind="stable").tolist():
            # Two models may spell a label differently.
            is_same = self._predicted(row).casefold() == other._predicted(row).casefold()
            if not is_same and (self.errors[row] or other.errors[row]):
                change = "better" if gains[row] > 0 else "worse" if gains[row] < 0 else "neither"
                rows.append(self._describe(row) | {"other": other._predicted(row), "change": change})
        return cast(list[ChangedRow], rows)

    def _predicted(self, row: int) -> str:
        prediction = self.predictions[row]
        if "reason" in prediction:
            return "no prediction"
        return self.task.describe(self.task.to_label(prediction), self.examples[row].texts)

    def _describe(self, row: int) -> dict[str, Any]:
        (texts, label), place = self.examples[row], self.places[row]
        shown = dict(zip(("text", "pair") if len(texts) == 2 else ("text",), map(str, texts), strict=False))
        labels = {"label": self.task.describe(label, texts), "predicted": self._predicted(row)}
        return {"row": place.row, "where": place.name, **shown, **labels}


def _sureness(example: Example, prediction: Any) -> float | None:
    """How sure a prediction is of the part that is wrong, if any is. None for a number."""
    match prediction:
        case {"reason": _}:
            return 0.0
        case {"score": score}:
            return score
        case {"labels": labels, "scores": scores}:
            wrong = set(labels) ^ set(example.label)
            return max((abs(scores.get(name, 0) - (name in example.label)) for name in wrong), default=0.0)
        case {"scores": scores}:
            return max(scores)
        case {"entities": entities}:
            truth = set(example.label.entities)
            false = [one for one in entities if (one["start"], one["end"], one["label"]) not in truth]
            return max((one["score"] for one in false), default=0.0)
    return None
