"""`Task`: a `Predictor` that can also be trained and scored. Each row of `task_table.py` names a subclass."""

from abc import abstractmethod
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pkgutil import resolve_name
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from bertsmith.checkpoint.folder import TrainedBert
from bertsmith.checkpoint.head import Head, HeadSettings
from bertsmith.errors import InputError
from bertsmith.indexing import Ints
from bertsmith.labels import Dataset, Example
from bertsmith.nn.task_bert import reduce_groups
from bertsmith.notes import Counts, either
from bertsmith.results import Evaluation, Metrics, Prediction
from bertsmith.runtime.hardware import to_device
from bertsmith.task_table import TASKS
from bertsmith.tasks.metrics import METRICS, Measure
from bertsmith.tasks.predictor import PLAIN, WINDOWED, Predictor, TextOptions, TextPreparer, Window
from bertsmith.tasks.rerankers import has_label_column, is_reranker, logit_weights
from bertsmith.text.template import paired_cuts
from bertsmith.text.tokenizer import CountingTokenizer

Floats = NDArray[np.float32]


class TrainingExample(NamedTuple):
    """The windows whose outputs make one term of the loss, and their target."""

    windows: Sequence[Window]
    target: Any
    weight: int = 1  # how many predictions that term sums over
    row_weight: float = 1  # by which the user's `sample_weight` multiplies that term


@dataclass(frozen=True)
class TrainingDefaults:
    """What the trainer needs to know of a task to choose its settings."""

    best_metric: str  # it picks the best epoch, and has a row in `metrics.METRICS`
    probe_penalty: float = 0  # the L2 penalty of a linear probe, which needs `Task.prior`. 0 for no probe
    in_batch_loss: bool = False  # the loss compares a batch's examples, so the batch cannot be split
    slow_embeddings: bool = False  # lower the token embeddings' learning rate, or they would memorise the labels
    high_lr: bool = False  # raise the learning rate of a new head, and of a briefly pre-trained encoder

    def __post_init__(self) -> None:
        if self.best_metric not in METRICS:
            raise ValueError(f"Add {self.best_metric!r} to tasks.metrics.METRICS, to say whether lower is better.")


class Task(Predictor):
    """A subclass sets `keys` and `defaults`, and writes `decode` and the abstract methods."""

    defaults: ClassVar[TrainingDefaults]

    def __init__(self, model: TrainedBert, head: Head, options: TextOptions = PLAIN) -> None:
        options.refuse(head.settings.task)  # a subclass that takes options does not pass them on
        self.model = model
        self.head = head
        self.tokenizer = model.tokenizer
        self.forward = head.network

    @property
    def settings(self) -> HeadSettings:
        return self.head.settings

    @cached_property
    def label_ids(self) -> dict[str, int]:
        """Maps each of the head's labels to its output."""
        return {label: index for index, label in enumerate(self.settings.labels)}

    # The training data, before there is a head.

    @staticmethod
    def normalize_labels(data: Dataset, known: Sequence[str]) -> Dataset:
        """Merges the spelling variants of each label. `known` are the labels of the starting model."""
        return data

    @staticmethod
    def head_settings(data: Dataset) -> dict[str, Any]:
        """Validates the labels, and returns the fields of `HeadSettings` that they decide."""
        return {}

    @staticmethod
    def classes(label: Any) -> Sequence[Hashable]:
        """Returns a row's classes, by which a split is stratified."""
        return ()

    @staticmethod
    def group_texts(example: Example) -> Sequence[str]:
        """Returns the texts by which a split groups near-duplicate rows."""
        return example.texts

    # Training.

    def encode_label(self, windows: list[Window], label: Any, counts: Counts) -> list[TrainingExample]:
        """Returns the training examples of one row, given the windows that `encode` made of its texts."""
        return [TrainingExample(windows, label)]

    def prior(self, examples: Sequence[TrainingExample]) -> tuple[NDArray[Any], float]:
        """Returns the best constant outputs, and the usual deviation from them."""
        raise NotImplementedError

    @torch.no_grad()
    def init_head(self, examples: Sequence[TrainingExample], new_outputs: list[int]) -> None:
        """Starts a new head at the task's `prior`, or the first steps would distort the encoder to learn it."""
        layer = self.head.network.head
        if self.defaults.probe_penalty and layer is not None and len(new_outputs) == len(layer.bias):
            layer.bias.copy_(torch.from_numpy(self.prior(examples)[0]))

    def collate(self, examples: list[TrainingExample]) -> list[TrainingExample]:
        """Returns what one step trains on, given the examples that were drawn for it."""
        return examples

    @abstractmethod
    def loss(self, outputs: Tensor, examples: Sequence[TrainingExample]) -> Tensor:
        """Returns the sum over the examples. `outputs` [R, C] has the rows of all their windows, in order."""

    # Predictions and metrics.

    @abstractmethod
    def to_label(self, prediction: Prediction) -> Any:
        """Returns a prediction in the form of the data's labels."""

    def describe(self, label: Any, texts: Sequence[str]) -> str:
        """Returns a label as it is shown to a reader."""
        if not isinstance(label, float):
            return str(label)
        digits = 7 if abs(label) >= 1000 else 4
        return f"{label:.{digits}g}"

    @abstractmethod
    def compute_metrics(self, examples: Sequence[Example], predictions: Iterable[Prediction]) -> Evaluation:
        """Returns at least `metrics`, `baseline` and `warnings`. A null prediction counts as a mistake.

        It also scores the lexical baseline, whose predictions have no `scores`.
        """

    def measure(self, examples: Sequence[Example], predictions: Sequence[Prediction]) -> Measure:
        """For resampling. Override it if `compute_metrics` is slow, or resamples too."""

        def of_rows(rows: Ints) -> Metrics:
            return self.compute_metrics([examples[n] for n in rows], [predictions[n] for n in rows])["metrics"]

        return of_rows

    def is_correct(self, example: Example, prediction: Prediction) -> bool:
        return bool(self.to_label(prediction) == example.label)

    def errors(self, examples: Sequence[Example], predictions: Sequence[Prediction]) -> NDArray[np.float64]:
        """How wrong each prediction is: 0 or 1, unless the labels are numbers."""
        return 1.0 - np.array(list(map(self.is_correct, examples, predictions)))

    def validation_metrics(self, examples: Sequence[Example], predictions: Iterable[Prediction]) -> Evaluation:
        """As `compute_metrics`, but the task may also tune its settings on these examples."""
        return self.compute_metrics(examples, predictions)


class SequenceTask(Task):
    """A task with one prediction for a text or a pair. A long input's windows have their outputs merged."""

    merge: ClassVar[str] = "mean"  # or "amax"

    def __init__(self, model: TrainedBert, head: Head, options: TextOptions = PLAIN) -> None:
        super().__init__(model, head)
        self.needs_both_texts = is_reranker(self.settings)  # a classifier can do without a title
        self.prepare = TextPreparer(model, model.cross_encoder.prompts, self.settings.length, options)

    def encode(self, texts: Sequence[str], tokenizer: CountingTokenizer, counts: Counts) -> list[Window]:
        # Only a cross-encoder declares an activation.
        expected = self.settings.layout.sides or (2 if self.model.cross_encoder.activation else None)
        if expected == 2 and len(texts) != 2:
            raise pair_needed(self.model.name)
        if len(texts) > (expected or 2):
            raise InputError(f"{self.model.name} takes single texts. Give just one.")
        prompt, segments = self.prepare(texts, tokenizer, counts)
        windows = self.split_into_windows(segments, prompt)
        if len(windows) > 1:
            counts[WINDOWED.about(self.settings.length)] += 1
        return windows

    def split_into_windows(self, segments: list[list[int]], prompt: Sequence[int] = ()) -> list[Window]:
        """Cuts the ids of a text or a pair into windows, each with the prompt in front and one output at [CLS]."""
        template = self.tokenizer.template
        room = template.room(self.settings.length, len(segments)) - len(prompt)
        windows = []
        for cuts in paired_cuts(list(map(len, segments)), room):
            parts = [segment[cut] for segment, cut in zip(segments, cuts, strict=True)]
            parts[0][:0] = prompt
            windows.append(Window.of(template, parts, rows=(0,)))
        return windows

    def merged(self, outputs: Tensor, examples: Sequence[TrainingExample]) -> Tensor:
        """For the loss: from a row for each window to a row for each example."""
        return reduce_groups(outputs, [len(example.windows) for example in examples], self.merge)

    def logits(self, texts: Sequence[str], outputs: list[Floats]) -> NDArray[np.float64]:
        """For decoding: merges the outputs of one input's windows."""
        logits = np.concatenate(outputs, dtype=np.float64)
        if len(logits) == 1:
            return logits[0]
        if len(texts) == 2 and (weights := logit_weights(self.settings)) and not has_label_column(self.settings):
            return logits[(logits @ weights).argmax()]  # a document is as relevant as its best window
        return logits.max(0) if self.merge == "amax" else logits.mean(0)


class Classifier(SequenceTask):
    """A task that gives each of its named labels a probability, which can be calibrated."""

    @staticmethod
    @abstractmethod
    def label_of(name: str) -> Any:
        """Returns the label of a row that has just this class."""


def task_class(name: str) -> type[Task]:
    implementation: type[Task] = resolve_name(TASKS[name].implementation)
    return implementation


def task_of(model: TrainedBert, options: TextOptions = PLAIN) -> Task:
    """Returns the task of a model's head."""
    assert model.head is not None
    return task_class(model.head.settings.task)(model, model.head, options)


def pair_needed(who: str, advice: str = "") -> InputError:
    how = either("with --pair", 'under the key "pair"')
    return InputError(f"{who} takes pairs of texts. Give the second {how}, or in a second column.{advice}")


def targets(examples: Sequence[TrainingExample], like: Tensor) -> Tensor:
    """Returns the examples' targets as one tensor, on the device of `like`."""
    return to_device([example.target for example in examples], like.device)


def weighted_sum(losses: Tensor, examples: Sequence[TrainingExample]) -> Tensor:
    weights = [example.row_weight for example in examples]
    return losses.sum() if min(weights) == max(weights) == 1 else (losses * to_device(weights, losses.device)).sum()


def ragged_cross_entropy(logits: Tensor, lengths: list[int], target_rows: Tensor) -> Tensor:
    """The summed cross-entropy, where each example's softmax is over its own number of rows."""
    padded = pad_sequence(list(logits.split(lengths)), batch_first=True, padding_value=-torch.inf)
    return functional.cross_entropy(padded, target_rows, reduction="sum")
