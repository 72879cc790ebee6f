"""What the tasks that learn from labelled rows have in common."""

import math
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from functools import cache
from pkgutil import resolve_name
from statistics import fmean
from typing import Any, ClassVar, NamedTuple, Self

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
from bertsmith.nn.batch import PackedBatch
from bertsmith.nn.task_bert import reduce_groups
from bertsmith.runtime.hardware import to_device
from bertsmith.task_table import TASKS, LabelKind, gives_embeddings
from bertsmith.tasks.protocol import Abstaining, Predictor, Stepwise, Window, read_in_windows
from bertsmith.tasks.rerankers import is_reranker, learned_mean, logit_weights
from bertsmith.tasks.text_options import PLAIN, TextOptions, TextPreparer
from bertsmith.text.readability import CountingTokenizer
from bertsmith.text.template import paired_cuts

# What a task tells the pages about an answer.
LOG_ODDS = "log-odds"


class Outcome(NamedTuple):
    """An answer, and the outputs behind it."""

    answer: dict[str, Any]
    windows: list[Window]
    readings: list[Any]


class Claim(NamedTuple):
    """Something that an answer says."""

    name: str
    # How strongly an outcome says each part of it. A part is missing if its words are gone from the input.
    strengths: Callable[[Outcome], dict[Hashable, float]]
    unit: str = LOG_ODDS
    span: tuple[int, int, int] | None = None  # the side, start and end of the text that it names

    @staticmethod
    def whole(name: str, strength: Callable[[dict[str, Any]], float], unit: str = LOG_ODDS) -> "Claim":
        return Claim(name, lambda outcome: {name: strength(outcome.answer)}, unit)


def log_odds(chance: float) -> float:
    return math.log(max(chance, 1e-15) / max(1 - chance, 1e-15))


Floats = NDArray[np.float32]
# Has a predictor answer these inputs.
Ask = Callable[[Iterable[Sequence[str]], Predictor], Iterator[Any]]
# `metrics`, `baseline`, any `warnings`, and whatever else shows how a model did.
Report = dict[str, Any]
NO_ANSWER = "(no answer)"


class TrainingExample(NamedTuple):
    """Windows whose outputs make one term of the loss."""

    windows: Sequence[Window]
    target: Any
    weight: int = 1  # how many answers that term sums over


class Task(Abstaining, ABC):
    """A predictor that can also be taught and scored."""

    headline: ClassVar[tuple[str, ...]]  # the metric that picks the best epoch, as `Best` takes it
    # Whether a step's examples are compared with each other, so that the step cannot be divided.
    compares_examples: ClassVar[bool] = False
    # Whether a quickly learning token table would learn the answers by heart, as it does a tagger's names.
    memorises_words: ClassVar[bool] = False
    # Whether a new head needs large weights, as it does to single out one token among hundreds.
    needs_sharp_head: ClassVar[bool] = False
    # Whether it takes skills that a briefly pre-trained encoder lacks, and so must learn in fine-tuning.
    needs_new_skills: ClassVar[bool] = False
    takes_pieces: ClassVar[bool] = True
    # The L2 penalty of its linear probe, which needs `prior` and `examples_in`. With 0 the task has no probe.
    probe_penalty: ClassVar[float] = 0
    gives_probabilities: ClassVar[bool] = False  # of labels, which can be calibrated

    def __init__(self, model: TrainedBert, head: Head) -> None:
        self.model, self.head, self.tokenizer = model, head, model.tokenizer

    def outputs(self, batch: PackedBatch, rows: Ints | None) -> Tensor:
        return self.head.network(batch, rows)

    @property
    def settings(self) -> HeadSettings:
        return self.head.settings

    def set_window(self, length: int) -> None:
        self.head.settings = replace(self.settings, length=length)
        self.take_options(PLAIN)  # what reads the texts depends on the length

    def with_options(self, options: TextOptions) -> Self:
        if options == PLAIN:
            return self
        other = copy(self)
        other.outputs = self.outputs  # type: ignore[method-assign]  # so that the two can share a batch
        other.take_options(options)
        return other

    def take_options(self, options: TextOptions) -> None:
        options.refuse(self.settings.task)

    @staticmethod
    def normalised(data: Dataset, known: Sequence[str]) -> Dataset:
        """The data with one spelling for each label."""
        return data

    @staticmethod
    def settings_for(data: Dataset) -> dict[str, Any]:
        """The fields of `HeadSettings` that the training data decides."""
        return {}

    @staticmethod
    def classes(label: Any) -> Sequence[Hashable]:
        """The classes of a row, for a split that is fair to each."""
        return ()

    @staticmethod
    def twin_texts(example: Example) -> Sequence[str]:
        """Rows that have these alike must not be on both sides of a split."""
        return example.texts

    def start(self, examples: Sequence[TrainingExample], new_outputs: list[int]) -> None:
        """Readies the head for these examples."""

    def prior(self, examples: Sequence[TrainingExample]) -> tuple[NDArray[Any], float]:
        """The best outputs for a model that cannot see the text, and the size of a usual change to them."""
        raise NotImplementedError

    def examples_in(self, windows: list[Window], example: Example, remarks: Counter[str]) -> list[TrainingExample]:
        """As `training_examples`, for a row that has been tokenized. None for a label that the head lacks."""
        raise NotImplementedError

    def label_examples(self) -> list[Example]:
        """Rows that the labels' names make by themselves."""
        return []

    @abstractmethod
    def windows(
        self, sides: Sequence[str], tokenizer: CountingTokenizer, remarks: Counter[str]
    ) -> list[Window]: ...

    def texts_to_read(self, sides: Sequence[str]) -> Sequence[str]:
        if self.settings.by_character and self.tokenizer.vocabulary.whitespace:
            return [" ".join(side) for side in sides]
        return sides

    def no_answer(self, reason: str) -> dict[str, Any]:
        return dict.fromkeys(self._stand_in()) | {"reason": reason}

    def _stand_in(self) -> dict[str, Any]:
        """What a row with no answer is scored by: an answer that is wrong, or that finds nothing."""
        if gives_embeddings(self.settings.task):
            return {"similarity": 0.0}
        scores = dict.fromkeys(self.settings.labels, 0.0)
        stand_ins: dict[LabelKind, dict[str, Any]] = {
            LabelKind.CLASS: {"label": NO_ANSWER, "score": 0.0, "scores": scores},
            LabelKind.LABEL_SET: {"labels": [], "scores": scores},
            LabelKind.NUMBER: {"value": 0.0},
            LabelKind.CHOICE: {"choice": -1, "scores": [0.0]},
            LabelKind.ENTITIES: {"entities": []},
            LabelKind.ANSWERS: {"answer": None, "start": None, "end": None, "score": 0.0},
        }
        return stand_ins.get(self.settings.spec.label, {})

    def read(self, vectors: Tensor) -> Any:
        return vectors.cpu().numpy()

    @abstractmethod
    def answer(
        self, sides: Sequence[str], windows: list[Window], readings: list[Any]
    ) -> dict[str, Any] | Stepwise[dict[str, Any]]: ...

    @abstractmethod
    def training_examples(
        self, example: Example, tokenizer: CountingTokenizer, remarks: Counter[str]
    ) -> list[TrainingExample]: ...

    def as_step(self, examples: list[TrainingExample]) -> list[TrainingExample]:
        """What a step trains on, given the examples that were drawn for it."""
        return examples

    def unlabelled_examples(
        self, example: Example, tokenizer: CountingTokenizer, remarks: Counter[str]
    ) -> list[TrainingExample]:
        """Training examples with no target, for a teacher to give one."""
        windows = self.windows(example.texts, tokenizer, remarks)
        return [TrainingExample(windows, None)] if windows else []

    @abstractmethod
    def as_label(self, answer: dict[str, Any]) -> Any:
        """The label of a row for which this answer is the right one."""

    def in_words(self, label: Any, sides: Sequence[str]) -> str:
        if not isinstance(label, float):
            return str(label)
        digits = 7 if abs(label) >= 1000 else 4
        return f"{label:.{digits}g}"

    @abstractmethod
    def claims(self, sides: Sequence[str], answer: dict[str, Any]) -> list[Claim]:
        """What the answer says. `explain` finds the words that each claim rests on."""

    def error(self, example: Example, answer: dict[str, Any]) -> float:
        """0 for a right answer."""
        return float(self.as_label(answer) != example.label)

    @abstractmethod
    def loss(self, outputs: Tensor, examples: Sequence[TrainingExample]) -> Tensor:
        """Summed over the examples. `outputs` [R, C] has their windows' rows, in order."""

    @abstractmethod
    def evaluate(self, examples: Sequence[Example], ask: Ask) -> Report: ...

    def validate(self, examples: Sequence[Example], ask: Ask) -> Report:
        """As `evaluate`, but settings may be chosen on these examples."""
        return self.evaluate(examples, ask)

    def answers(self, examples: Sequence[Example], ask: Ask) -> Iterator[dict[str, Any]]:
        """For scoring. A row with no answer keeps its `reason`, and is a mistake, or the baseline's number."""
        mean_label = cache(lambda: fmean(example.label or 0 for example in examples))
        for answer in ask((example.texts for example in examples), self):
            if "reason" in answer:
                answer |= self._stand_in()
                if "value" in answer:
                    answer["value"] = mean_label()
            yield answer


class WholeText(Task):
    """One answer for a text or a pair. A long one is read in windows, whose outputs are merged before the loss."""

    merge: ClassVar[str] = "mean"

    def __init__(self, model: TrainedBert, head: Head) -> None:
        super().__init__(model, head)
        self.needs_both_texts = is_reranker(self.settings)
        self.take_options(PLAIN)

    def take_options(self, options: TextOptions) -> None:
        self.prepare = TextPreparer(self.model, self.model.cross_encoder.prompts, self.settings.length, options)

    def windows(self, sides: Sequence[str], tokenizer: CountingTokenizer, remarks: Counter[str]) -> list[Window]:
        # Only a cross-encoder declares an activation.
        wanted = self.settings.layout.sides or (2 if self.model.cross_encoder.activation else None)
        if len(sides) > 2 or wanted not in (None, len(sides)):
            remedy = "Give the second with --pair, or in a second column." if wanted == 2 else "Give just one."
            raise InputError(f"{self.model.name} takes {'pairs of' if wanted == 2 else 'single'} texts. {remedy}")
        prompt, pieces = self.prepare(sides, tokenizer, remarks)
        windows = self.pieced(pieces, prompt)
        remarks[read_in_windows(self.settings.length)] += len(windows) > 1
        return windows

    def pieced(self, sides: list[list[int]], prompt: Sequence[int] = ()) -> list[Window]:
        template = self.tokenizer.template
        room = template.room(self.settings.length, len(sides)) - len(prompt)
        windows = []
        for cuts in paired_cuts([len(side) for side in sides], room):
            parts = [side[cut] for side, cut in zip(sides, cuts, strict=True)]
            parts[0][:0] = prompt
            windows.append(Window.of(template, parts, rows=(0,)))
        return windows

    def training_examples(
        self, example: Example, tokenizer: CountingTokenizer, remarks: Counter[str]
    ) -> list[TrainingExample]:
        return [TrainingExample(self.windows(example.texts, tokenizer, remarks), self.target(example.label))]

    def examples_in(self, windows: list[Window], example: Example, remarks: Counter[str]) -> list[TrainingExample]:
        return [TrainingExample(windows, self.target(example.label))]

    def target(self, label: Any) -> Any:
        return label

    def merged(self, outputs: Tensor, examples: Sequence[TrainingExample]) -> Tensor:
        return reduce_groups(outputs, [len(example.windows) for example in examples], self.merge)

    def merged_readings(self, readings: list[Floats], sides: Sequence[str] = ()) -> NDArray[np.float64]:
        logits = np.concatenate(readings, dtype=np.float64)
        if len(logits) == 1:
            return logits[0]
        if len(sides) == 2 and (weights := logit_weights(self.settings)) and not learned_mean(self.settings):
            return logits[(logits @ weights).argmax()]  # a document is as relevant as its best window
        return logits.max(0) if self.merge == "amax" else logits.mean(0)


def targets(examples: Sequence[TrainingExample], like: Tensor) -> Tensor:
    return to_device([example.target for example in examples], like.device)


def loss_among_rows(logits: Tensor, lengths: list[int], right_rows: Tensor) -> Tensor:
    """Each run of rows competes for its example's target."""
    padded = pad_sequence(list(logits.split(lengths)), batch_first=True, padding_value=-torch.inf)
    return functional.cross_entropy(padded, right_rows, reduction="sum")


def softmax(logits: NDArray[Any]) -> NDArray[np.float64]:
    powers = np.exp(logits - logits.max(-1, keepdims=True), dtype=np.float64)
    return powers / powers.sum(-1, keepdims=True)


def softmax_of_distinct(logits: NDArray[Any], choices: Sequence[str]) -> NDArray[np.float64]:
    """A repeated choice has its whole score where it first stands, and 0 after that."""
    firsts = {choice: index for index, choice in reversed(list(enumerate(choices)))}
    is_first = [firsts[choice] == index for index, choice in enumerate(choices)]
    return softmax(np.where(is_first, logits, -np.inf))


@torch.no_grad()
def start_biases(head: Head, new_outputs: list[int], logits: NDArray[Any]) -> None:
    """A new head that knows how rare each label is does not spend its first steps bending the encoder to that."""
    layer = head.network.head
    if layer is not None and len(new_outputs) == len(logits):
        layer.bias.copy_(torch.from_numpy(logits))


def name_in_words(label: str) -> str | None:
    """`card_arrival` and `CardArrival` are "card arrival". None for a number or a code, which means nothing."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|_+", " ", label).strip()
    if re.fullmatch(r"(?i)[\W\d]*(label|class|category|cluster|topic|[a-z])?[\W\d]*", words):
        return None
    return words if words == label else words.lower()


def constant_warning(truths: Sequence[Hashable], guesses: Sequence[Hashable]) -> list[str]:
    if len(set(guesses)) == 1 < len(set(truths)):
        return ["The predictions are constant: the model gives every row the same answer."]
    return []


# From a row of the task table to the class that implements it.
def task_class(name: str) -> type[Task]:
    implementation: type[Task] = resolve_name(TASKS[name].implementation)
    return implementation


def task_of(model: TrainedBert) -> Task:
    assert model.head is not None
    return task_class(model.head.settings.task)(model, model.head)
