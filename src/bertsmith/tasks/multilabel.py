"""Any number of labels for a text or a pair."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain, cycle
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from bertsmith.errors import InputError
from bertsmith.indexing import Ints
from bertsmith.labels import Dataset, Example, in_order, spellings
from bertsmith.runtime.hardware import to_device
from bertsmith.tasks.metrics import Intervals, bootstrap, macro_f1, numbered, retrieval
from bertsmith.tasks.protocol import Window
from bertsmith.tasks.task import (
    Ask,
    Claim,
    Floats,
    Report,
    TrainingExample,
    WholeText,
    constant_warning,
    log_odds,
    name_in_words,
    start_biases,
)

_CANDIDATES = np.arange(2, 99) / 100
# A threshold that is fitted to fewer true rows than this is noise, and the label takes the common one.
_FEWEST_FOR_OWN_THRESHOLD = 20
_FEWEST_TO_CHANGE_THRESHOLDS = 10  # validation rows, for those of a starting model
_FOLDS = 5


def threshold_levels(scores: NDArray[np.float64]) -> NDArray[np.intp]:
    """How many of the candidate thresholds each score reaches."""
    return np.searchsorted(_CANDIDATES, scores, side="right")


def best_threshold(scores_by_level: NDArray[np.int64], true_scores_by_level: NDArray[np.int64]) -> float:
    """The threshold of the best F1, from counts of scores. Among equals, the middle one has the widest margin."""
    guessed = scores_by_level.sum() - scores_by_level.cumsum()[:-1]
    hits = true_scores_by_level.sum() - true_scores_by_level.cumsum()[:-1]
    f1 = hits / np.maximum(1, guessed + true_scores_by_level.sum())
    best = _CANDIDATES[f1 == f1.max()]
    return float(best[len(best) // 2])


def _f1_intervals(truths: Sequence[Sequence[str]], guesses: Sequence[Sequence[str]]) -> Intervals:
    hits = [[label for label in guess if label in truth] for truth, guess in zip(truths, guesses, strict=True)]
    sides = (hits, guesses, truths)
    # For each side, the label and the row of each of its items.
    labels = numbered(*(list(chain.from_iterable(side)) for side in sides))
    owners = [np.repeat(np.arange(len(truths)), list(map(len, side))) for side in sides]
    label_count = 1 + max(side.max(initial=0) for side in labels)

    def measure(rows: Ints) -> dict[str, float]:
        repeats = np.bincount(rows, minlength=len(truths))
        hit, guessed, support = (
            np.bincount(side, repeats[owner], label_count) for side, owner in zip(labels, owners, strict=True)
        )
        micro = 2 * hit.sum() / max(1, guessed.sum() + support.sum())
        return {"micro_f1": float(micro), "macro_f1": macro_f1(hit, guessed, support)}

    return bootstrap(measure, len(truths))


class Multilabel(WholeText):
    headline = ("micro_f1",)
    # A label holds for a text if it holds anywhere in it.
    merge = "amax"
    probe_penalty = 0.1
    gives_probabilities = True
    _starting_thresholds: Sequence[float] = ()
    _untrained: Collection[int] = ()  # labels of the starting model that no training row has

    @staticmethod
    def normalised(data: Dataset, known: Sequence[str]) -> Dataset:
        spelling = spellings((label for example in data.examples for label in example.label), known, data.name)
        examples = [Example(texts, tuple(sorted({spelling[n] for n in names}))) for texts, names in data.examples]
        return replace(data, examples=examples)

    @staticmethod
    def settings_for(data: Dataset) -> dict[str, Any]:
        labels = in_order({label for example in data.examples for label in example.label})
        if not labels:
            raise InputError(f"No row of {data.name} has a label. Check --label-column.")
        return {"labels": labels, "label_type": data.label_type}

    @staticmethod
    def classes(label: Sequence[str]) -> Sequence[str]:
        return label

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {label: number for number, label in enumerate(self.settings.labels)}

    def target(self, label: Sequence[str]) -> list[int]:
        return [self._numbers[name] for name in label if name in self._numbers]

    def _marked(self, rows: Sequence[list[int]]) -> NDArray[np.bool_]:
        marks = np.zeros((len(rows), len(self.settings.labels)), dtype=bool)
        for row, numbers in enumerate(rows):
            marks[row, numbers] = True
        return marks

    def label_examples(self) -> list[Example]:
        return [Example((words,), (label,)) for label in self.settings.labels if (words := name_in_words(label))]

    def prior(self, examples: Sequence[TrainingExample]) -> tuple[NDArray[Any], float]:
        counts = np.bincount([n for example in examples for n in example.target], minlength=len(self._numbers))
        return np.log((counts + 1) / (len(examples) - counts + 1)), 1

    def start(self, examples: Sequence[TrainingExample], new_outputs: list[int]) -> None:
        start_biases(self.head, new_outputs, self.prior(examples)[0])
        self._starting_thresholds = self.settings.thresholds
        trained = {number for example in examples for number in example.target}
        self._untrained = set(self._numbers.values()) - trained

    def loss(self, outputs: Tensor, examples: Sequence[TrainingExample]) -> Tensor:
        marks = to_device(self._marked([example.target for example in examples]), outputs.device, outputs.dtype)
        return functional.binary_cross_entropy_with_logits(self.merged(outputs, examples), marks, reduction="sum")

    def answer(self, sides: Sequence[str], windows: list[Window], readings: list[Floats]) -> dict[str, Any]:
        scores = np.exp(-np.logaddexp(0, -self.merged_readings(readings)))
        return {
            "labels": self._chosen(scores),
            "scores": dict(zip(self.settings.labels, scores.tolist(), strict=True)),
        }

    def _chosen(self, scores: NDArray[np.float64]) -> list[str]:
        chosen = np.flatnonzero(scores >= (self.settings.thresholds or 0.5)).tolist()
        return [self.settings.labels[number] for number in sorted(chosen, key=lambda number: -scores[number])]

    def keeps_thresholds(self, validation_rows: int) -> bool:
        return bool(self._starting_thresholds) and validation_rows < _FEWEST_TO_CHANGE_THRESHOLDS

    def validate(self, examples: Sequence[Example], ask: Ask) -> Report:
        """Keeps the thresholds that all the rows give, but scores each fold of them with those of the others."""
        if self.keeps_thresholds(len(examples)):
            return self.evaluate(examples, ask)
        # A table of rows by labels would take gigabytes. Only scores that reach a candidate are kept.
        names = self.settings.labels
        counts = np.zeros((_FOLDS, len(names), len(_CANDIDATES) + 1), dtype=np.int32)
        true_counts = np.zeros_like(counts)
        contenders = []
        for row, (example, answer) in enumerate(zip(examples, self.answers(examples, ask), strict=True)):
            scores = np.fromiter(answer["scores"].values(), np.float64)
            numbers = np.flatnonzero(scores >= _CANDIDATES[0])
            levels = threshold_levels(scores[numbers])
            counts[row % _FOLDS, numbers, levels] += 1
            truths = self.target(example.label)
            true_counts[row % _FOLDS, truths, threshold_levels(scores[truths])] += 1
            contenders.append((numbers.astype(np.int32), levels.astype(np.uint8)))
        total, true_total = counts.sum(0), true_counts.sum(0)
        self.head.settings = replace(self.settings, thresholds=self._thresholds(total, true_total).tolist())
        needed = [
            threshold_levels(self._thresholds(total - own, true_total - true))
            for own, true in zip(counts, true_counts, strict=True)
        ]
        chosen = (numbers[levels >= fold[numbers]] for (numbers, levels), fold in zip(contenders, cycle(needed)))
        return self._report(examples, [[names[number] for number in numbers] for numbers in chosen])

    def _thresholds(self, counts: NDArray[np.int64], true_counts: NDArray[np.int64]) -> NDArray[np.float64]:
        """From each label's counts of scores by level: of all rows, and of those that have the label."""
        thresholds = np.full(len(counts), best_threshold(counts.sum(0), true_counts.sum(0)))
        for label in np.flatnonzero(true_counts.sum(1) >= _FEWEST_FOR_OWN_THRESHOLD).tolist():
            thresholds[label] = best_threshold(counts[label], true_counts[label])
        for label in self._untrained:
            thresholds[label] = self._starting_thresholds[label] if self._starting_thresholds else 0.5
        return thresholds

    def as_label(self, answer: dict[str, Any]) -> tuple[str, ...]:
        return tuple(answer["labels"])

    def in_words(self, label: Sequence[str], sides: Sequence[str]) -> str:
        return ", ".join(label) or "no label"

    def claims(self, sides: Sequence[str], answer: dict[str, Any]) -> list[Claim]:
        scores = answer["scores"]

        def claim(label: str, remark: str = "") -> Claim:
            return Claim.whole(
                f"{label} ({scores[label]:.1%}{remark})", lambda other: log_odds(other["scores"][label])
            )

        return list(map(claim, answer["labels"])) or [claim(max(scores, key=scores.get), ", too low to be given")]

    def error(self, example: Example, answer: dict[str, Any]) -> float:
        truths = set(example.label)
        wrong = truths ^ set(answer["labels"])
        return max((abs(answer["scores"].get(label, 0) - (label in truths)) for label in wrong), default=0)

    def evaluate(self, examples: Sequence[Example], ask: Ask) -> Report:
        return self._report(examples, [answer["labels"] for answer in self.answers(examples, ask)])

    def _report(self, examples: Sequence[Example], guesses: list[list[str]]) -> Report:
        truths = [example.label for example in examples]

        def scored(guesses: list[list[str]]) -> tuple[dict[str, float], dict[str, Any]]:
            overall, by_label = retrieval((zip(t), zip(g)) for t, g in zip(truths, guesses, strict=True))
            macro = fmean([metrics["f1"] for metrics in by_label.values()] or [0])
            return {"micro_f1": overall["f1"], "macro_f1": macro}, by_label

        commonest = [label for label, _ in Counter(label for labels in truths for label in labels).most_common(1)]
        metrics, by_label = scored(guesses)
        return {
            "metrics": metrics,
            "intervals": _f1_intervals(truths, guesses),
            "baseline": {"name": f"always {''.join(commonest)}", "metrics": scored([commonest] * len(truths))[0]},
            "labels": by_label,
            "warnings": constant_warning(truths, list(map(frozenset, guesses))),
        }
