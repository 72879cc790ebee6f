"""The task `choice`: the best of several choices for a prompt, each of which is scored as a pair with it."""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
from torch import Tensor

from bertsmith.checkpoint.folder import TrainedBert
from bertsmith.checkpoint.head import Head
from bertsmith.errors import InputError
from bertsmith.labels import Example
from bertsmith.nn.task_bert import reduce_groups
from bertsmith.notes import Counts, either
from bertsmith.results import Evaluation, Prediction
from bertsmith.tasks import metrics, task
from bertsmith.tasks.predictor import PLAIN, WINDOWED, TextOptions, Window, choice_scores
from bertsmith.tasks.task import Floats, SequenceTask, TrainingDefaults, TrainingExample
from bertsmith.text.tokenizer import CountingTokenizer


class Choice(SequenceTask):
    keys = ("choice", "scores")
    defaults = TrainingDefaults(best_metric="accuracy")

    def __init__(self, model: TrainedBert, head: Head, options: TextOptions = PLAIN) -> None:
        options.refuse(head.settings.task)
        super().__init__(model, head)

    @staticmethod
    def classes(label: int) -> Sequence[int]:
        return (label,)

    def texts_to_check(self, texts: Sequence[str]) -> Sequence[str]:
        """The texts are checked as one, since a single choice may be just a name."""
        return [" ".join(texts)]

    def encode(self, texts: Sequence[str], tokenizer: CountingTokenizer, counts: Counts) -> list[Window]:
        if len(texts) < 3:
            how = either("--choice", "choices=")
            raise InputError(f"{self.model.name} picks among choices. Give two or more with {how}, or in columns.")
        prompt, *choices = tokenizer.pieces(texts)
        windows = []
        for part, choice in enumerate(choices):
            windows += [window._replace(part=part) for window in self.split_into_windows([prompt, choice])]
        if len(windows) > len(choices):
            counts[WINDOWED.about(self.settings.length)] += 1
        return windows

    def loss(self, outputs: Tensor, examples: Sequence[TrainingExample]) -> Tensor:
        window_counts = [np.bincount([window.part for window in example.windows]) for example in examples]
        by_choice = reduce_groups(outputs, np.concatenate(window_counts))[:, 0]
        return task.ragged_cross_entropy(by_choice, list(map(len, window_counts)), task.targets(examples, outputs))

    def decode(self, texts: Sequence[str], windows: list[Window], outputs: list[Floats]) -> Prediction:
        scores = choice_scores(texts[1:], windows, np.concatenate(outputs)[:, 0])
        return {"choice": int(scores.argmax()), "scores": scores.tolist()}

    def to_label(self, prediction: Prediction) -> int | None:
        return prediction["choice"]

    def describe(self, label: int, texts: Sequence[str]) -> str:
        return texts[1 + label]

    def compute_metrics(self, examples: Sequence[Example], predictions: Iterable[Prediction]) -> Evaluation:
        truths = [example.label for example in examples]
        predicted = [prediction["choice"] for prediction in predictions]
        pairs = list(zip(truths, predicted, strict=True))
        ((commonest, count),) = Counter(truths).most_common(1)
        return {
            "metrics": {"accuracy": sum(truth == choice for truth, choice in pairs) / len(pairs)},
            "baseline": {"name": f"always {commonest}", "metrics": {"accuracy": count / len(pairs)}},
            "confusion": metrics.confusion(pairs),
            "warnings": metrics.constant_warning(truths, predicted),
        }
