"""The task `multilabel`: any number of labels for a text or a pair, each with its own threshold."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from itertools import cycle
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from bertsmith.errors import InputError
from bertsmith.labels import Dataset, Example, in_order, merge_label_variants
from bertsmith.notes import Counts, option
from bertsmith.results import Evaluation, Prediction
from bertsmith.runtime.hardware import to_device
from bertsmith.tasks.metrics import Matches, Measure, bootstrap, constant_warning
from bertsmith.tasks.predictor import Window
from bertsmith.tasks.task import Classifier, Floats, TrainingDefaults, TrainingExample

_CANDIDATES = np.arange(2, 99) / 100  # the thresholds that are tried
# A threshold that is fitted to fewer positive rows than this is noise, so the label takes the common threshold.
_MIN_POSITIVES = 20
_MIN_ROWS_TO_RETUNE = 10  # with fewer validation rows, a starting model keeps its thresholds
_FOLDS = 5


def threshold_levels(scores: NDArray[np.float64]) -> NDArray[np.intp]:
    """Returns how many of the candidate thresholds each score reaches."""
    return np.searchsorted(_CANDIDATES, scores, side="right")


def best_threshold(histogram: NDArray[np.int64], positives: NDArray[np.int64]) -> float:
    """Returns the threshold with the best F1, from histograms of all scores and of the positive rows' scores."""
    predicted = histogram.sum() - histogram.cumsum()[:-1]
    hits = positives.sum() - positives.cumsum()[:-1]
    f1 = hits / np.maximum(1, predicted + positives.sum())
    best = _CANDIDATES[f1 == f1.max()]
    return float(best[len(best) // 2])  # among equals, the middle one has the widest margin


class Multilabel(Classifier):
    keys = ("labels", "scores")
    defaults = TrainingDefaults(best_metric="micro_f1", probe_penalty=0.1)
    merge = "amax"  # a label holds for a text if it holds anywhere in it
    _starting_thresholds: Sequence[float] = ()
    _untrained: Collection[int] = ()  # labels of the starting model that no training row has

    @staticmethod
    def normalize_labels(data: Dataset, known: Sequence[str]) -> Dataset:
        given = (label for example in data.examples for label in example.label)
        spelling = merge_label_variants(given, known, data.name)
        examples = [Example(texts, tuple(sorted({spelling[n] for n in names}))) for texts, names in data.examples]
        return replace(data, examples=examples)

    @staticmethod
    def head_settings(data: Dataset) -> dict[str, Any]:
        labels = in_order({label for example in data.examples for label in example.label})
        if not labels:
            raise InputError(f"No row of {data.name} has a label. Check {option('label_column')}.")
        return {"labels": labels, "label_type": data.label_type}

    @staticmethod
    def classes(label: Sequence[str]) -> Sequence[str]:
        return label

    @staticmethod
    def label_of(name: str) -> tuple[str]:
        return (name,)

    def _known_ids(self, names: Sequence[str]) -> list[int]:
        return [self.label_ids[name] for name in names if name in self.label_ids]

    def encode_label(self, windows: list[Window], label: Sequence[str], counts: Counts) -> list[TrainingExample]:
        return [TrainingExample(windows, self._known_ids(label))]

    def prior(self, examples: Sequence[TrainingExample]) -> tuple[NDArray[Any], float]:
        counts = np.bincount([n for example in examples for n in example.target], minlength=len(self.label_ids))
        return np.log((counts + 1) / (len(examples) - counts + 1)), 1

    def init_head(self, examples: Sequence[TrainingExample], new_outputs: list[int]) -> None:
        super().init_head(examples, new_outputs)
        self._starting_thresholds = self.settings.thresholds
        trained = {index for example in examples for index in example.target}
        self._untrained = set(self.label_ids.values()) - trained

    def loss(self, outputs: Tensor, examples: Sequence[TrainingExample]) -> Tensor:
        multi_hot = np.zeros((len(examples), len(self.settings.labels)), dtype=bool)
        for row, example in enumerate(examples):
            multi_hot[row, example.target] = True
        targets = to_device(multi_hot, outputs.device, outputs.dtype)
        return functional.binary_cross_entropy_with_logits(self.merged(outputs, examples), targets, reduction="sum")

    def decode(self, texts: Sequence[str], windows: list[Window], outputs: list[Floats]) -> Prediction:
        names = self.settings.labels
        scores = np.exp(-np.logaddexp(0, -self.logits(texts, outputs)))
        chosen = np.flatnonzero(scores >= (self.settings.thresholds or 0.5)).tolist()
        return {
            "labels": [names[index] for index in sorted(chosen, key=lambda index: -scores[index])],
            "scores": dict(zip(names, scores.tolist(), strict=True)),
        }

    def to_label(self, prediction: Prediction) -> tuple[str, ...]:
        return tuple(prediction["labels"] or ())

    def describe(self, label: Sequence[str], texts: Sequence[str]) -> str:
        return ", ".join(label) or "no label"

    def is_correct(self, example: Example, prediction: Prediction) -> bool:
        return set(self.to_label(prediction)) == set(example.label)

    def measure(self, examples: Sequence[Example], predictions: Sequence[Prediction]) -> Measure:
        return Matches((label for _, label in examples), map(self.to_label, predictions)).micro_and_macro_f1

    def compute_metrics(self, examples: Sequence[Example], predictions: Iterable[Prediction]) -> Evaluation:
        truths = [example.label for example in examples]
        predicted = [frozenset(self.to_label(prediction)) for prediction in predictions]
        matches = Matches(truths, predicted)
        commonest = [label for label, _ in Counter(label for labels in truths for label in labels).most_common(1)]
        baseline = Matches(truths, [commonest] * len(truths)).micro_and_macro_f1(matches.all_rows)
        return {
            "metrics": matches.micro_and_macro_f1(matches.all_rows),
            "intervals": bootstrap(matches.micro_and_macro_f1, len(truths)),
            "baseline": {"name": f"always {''.join(commonest)}", "metrics": baseline},
            "labels": matches.by_label(),
            "warnings": constant_warning(truths, predicted),
        }

    def keeps_thresholds(self, validation_rows: int) -> bool:
        return bool(self._starting_thresholds) and validation_rows < _MIN_ROWS_TO_RETUNE

    def validation_metrics(self, examples: Sequence[Example], predictions: Iterable[Prediction]) -> Evaluation:
        """Fits the thresholds to all the rows, but scores each fold with thresholds from the other folds."""
        if self.keeps_thresholds(len(examples)):
            return self.compute_metrics(examples, predictions)
        # A table of rows by labels would take gigabytes, so only the scores that reach a candidate are kept.
        names = self.settings.labels
        histograms = np.zeros((_FOLDS, len(names), len(_CANDIDATES) + 1), dtype=np.int32)
        positives = np.zeros_like(histograms)
        kept = []
        for row, (example, prediction) in enumerate(zip(examples, predictions, strict=True)):
            is_null = "reason" in prediction
            scores = np.zeros(len(names)) if is_null else np.fromiter(prediction["scores"].values(), np.float64)
            ids = np.flatnonzero(scores >= _CANDIDATES[0])
            levels = threshold_levels(scores[ids])
            histograms[row % _FOLDS, ids, levels] += 1
            true_ids = self._known_ids(example.label)
            positives[row % _FOLDS, true_ids, threshold_levels(scores[true_ids])] += 1
            kept.append((ids.astype(np.int32), levels.astype(np.uint8)))

        total = histograms.sum(0)
        total_positives = positives.sum(0)
        self.head.settings = replace(self.settings, thresholds=self._thresholds(total, total_positives).tolist())
        levels_by_fold = [
            threshold_levels(self._thresholds(total - histograms[fold], total_positives - positives[fold]))
            for fold in range(_FOLDS)
        ]
        chosen = (ids[levels >= needed[ids]] for (ids, levels), needed in zip(kept, cycle(levels_by_fold)))
        return self.compute_metrics(examples, ({"labels": [names[index] for index in ids]} for ids in chosen))

    def _thresholds(self, histograms: NDArray[np.int64], positives: NDArray[np.int64]) -> NDArray[np.float64]:
        """Returns each label's threshold. The arguments are `best_threshold`'s, with a row for each label."""
        thresholds = np.full(len(histograms), best_threshold(histograms.sum(0), positives.sum(0)))
        for label in np.flatnonzero(positives.sum(1) >= _MIN_POSITIVES).tolist():
            thresholds[label] = best_threshold(histograms[label], positives[label])
        for label in self._untrained:
            thresholds[label] = self._starting_thresholds[label] if self._starting_thresholds else 0.5
        return thresholds
