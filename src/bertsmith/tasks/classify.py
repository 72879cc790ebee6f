"""The task `classify`: one label for a text or a pair."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from bertsmith.errors import InputError
from bertsmith.indexing import Ints
from bertsmith.labels import Dataset, Example, in_order, merge_label_variants
from bertsmith.notes import Counts, option
from bertsmith.results import Evaluation, Metrics, Prediction
from bertsmith.tasks import metrics
from bertsmith.tasks.predictor import Window, softmax
from bertsmith.tasks.task import Classifier, Floats, TrainingDefaults, TrainingExample, targets, weighted_sum


class Classify(Classifier):
    keys = ("label", "score", "scores")
    # Accuracy would prefer an epoch that never predicts a rare label.
    defaults = TrainingDefaults(best_metric="macro_f1", probe_penalty=0.1)

    @staticmethod
    def normalize_labels(data: Dataset, known: Sequence[str]) -> Dataset:
        spelling = merge_label_variants((example.label for example in data.examples), known, data.name)
        return replace(data, examples=[Example(texts, spelling[label]) for texts, label in data.examples])

    @staticmethod
    def head_settings(data: Dataset) -> dict[str, Any]:
        labels = in_order({example.label for example in data.examples})
        if len(labels) < 2:
            raise InputError(f"Every row of {data.name} has the label {labels[0][:40]!r}. Classifying takes two.")
        if len(labels) > max(20, 0.8 * len(data.examples)):
            raise InputError(
                f"{data.name} has {len(labels):,} labels in {len(data.examples):,} rows, "
                f"such as {labels[0][:40]!r}, which leaves nothing to learn. "
                f"Check {option('label_column')} and {option('task')}."
            )
        return {"labels": labels, "label_type": data.label_type}

    @staticmethod
    def classes(label: str) -> Sequence[str]:
        return (label,)

    @staticmethod
    def label_of(name: str) -> str:
        return name

    def encode_label(self, windows: list[Window], label: str, counts: Counts) -> list[TrainingExample]:
        return [TrainingExample(windows, self.label_ids[label])] if label in self.label_ids else []

    def prior(self, examples: Sequence[TrainingExample]) -> tuple[NDArray[Any], float]:
        counts = np.bincount([example.target for example in examples], minlength=len(self.label_ids)) + 1
        return np.log(counts / counts.mean()), 1

    def loss(self, outputs: Tensor, examples: Sequence[TrainingExample]) -> Tensor:
        logits = self.merged(outputs, examples)
        return weighted_sum(
            functional.cross_entropy(logits, targets(examples, outputs), reduction="none"), examples
        )

    def decode(self, texts: Sequence[str], windows: list[Window], outputs: list[Floats]) -> Prediction:
        probabilities = softmax(self.logits(texts, outputs))
        scores = dict(zip(self.settings.labels, probabilities.tolist(), strict=True))
        label = self.settings.labels[int(probabilities.argmax())]
        return {"label": label, "score": scores[label], "scores": scores}

    def to_label(self, prediction: Prediction) -> str | None:
        return prediction["label"]

    def measure(self, examples: Sequence[Example], predictions: Sequence[Prediction]) -> metrics.Measure:
        return _Answers(examples, predictions).measure

    def compute_metrics(self, examples: Sequence[Example], predictions: Iterable[Prediction]) -> Evaluation:
        answers = _Answers(examples, predictions)
        truths, predicted, matches = answers.truths, answers.predicted, answers.matches
        intervals = metrics.bootstrap(answers.measure, len(truths))
        intervals.pop("accuracy", None)  # Wilson's interval, which `with_intervals` adds, is better
        ((commonest, _),) = Counter(truths).most_common(1)
        baseline = metrics.Matches(zip(truths), [(commonest,)] * len(truths)).classification(matches.all_rows)
        baseline["ece"] = 1 - baseline["accuracy"]  # it is always certain
        return {
            "metrics": answers.measure(matches.all_rows),
            "intervals": intervals,
            "baseline": {"name": f"always {commonest}", "metrics": baseline},
            "coverage": metrics.coverage(answers.scores, answers.is_correct),
            "labels": matches.by_label(),
            "confusion": metrics.confusion(zip(truths, predicted, strict=True)),
            "warnings": metrics.constant_warning(truths, predicted),
        }


class _Answers:
    def __init__(self, examples: Sequence[Example], predictions: Iterable[Prediction]) -> None:
        self.truths = [example.label for example in examples]
        best = [(prediction["label"], prediction["score"] or 0.0) for prediction in predictions]
        self.predicted = [label for label, _ in best]
        self.scores = np.array([score for _, score in best])
        self.is_correct = np.array(
            [label == truth for label, truth in zip(self.predicted, self.truths, strict=True)]
        )
        self.matches = metrics.Matches(zip(self.truths), [() if one is None else (one,) for one in self.predicted])

    def measure(self, rows: Ints) -> Metrics:
        ece = metrics.calibration_error(self.scores[rows], self.is_correct[rows])
        return self.matches.classification(rows) | {"ece": ece}
