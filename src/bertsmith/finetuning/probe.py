"""The linear probe: logistic or ridge regression on a frozen encoder's vectors.

It is a run's baseline, the start of a head that has few rows, and the saved model if fine-tuning does worse.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from random import Random
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bertsmith.checkpoint.folder import TrainedBert
from bertsmith.checkpoint.head import HeadSettings, storable_pooling
from bertsmith.checkpoint.sbert import SCORE_RANGES
from bertsmith.errors import InputError
from bertsmith.indexing import Ints, positions_within
from bertsmith.inference.engine import Engine
from bertsmith.labels import Example
from bertsmith.notes import Counts, Heartbeat, counted, note
from bertsmith.runtime.hardware import Hardware
from bertsmith.task_table import HeadKind, LabelKind
from bertsmith.tasks.multilabel import Multilabel
from bertsmith.tasks.predictor import Window
from bertsmith.tasks.task import Classifier, Task, TrainingExample, task_class
from bertsmith.text.tokenizer import CountingTokenizer
from bertsmith.training.objective import count_outputs, count_tokens, evenly_spaced, weighted
from bertsmith.training.split import Split
from bertsmith.training.start import new_task
from bertsmith.training.task_training import FinetuneRun

MAX_PROBED_LABELS = 2000
_MAX_HELD_OUT_ROWS = 10_000
# Of a large training set, the probe learns from a sample, which has at least a few rows of each label.
_SAMPLE_ROWS = 5000
_SAMPLE_TOKENS = 200_000
_SAMPLE_ROWS_PER_LABEL = 10
_NAME_REPEATS = 2
_WINDOWS_AT_ONCE = 4096
# A bias is penalized only so that a label with no rows has a finite one.
_BIAS_PENALTY = 0.01
# A head starts this far from chance towards certainty on its training rows, so that they still have much to teach.
_STARTING_CONFIDENCE = 0.3
_MULTILABEL_SOFTENING = 0.5


def has_probe(head: HeadSettings, start: TrainedBert) -> bool:
    if not task_class(head.task).defaults.probe_penalty or head.spec.head is not HeadKind.PER_TEXT:
        return False
    if head.spec.label is LabelKind.NUMBER and start.cross_encoder.activation in SCORE_RANGES:
        return False  # its outputs go through the activation, so they are not linear
    return len(head.labels) <= MAX_PROBED_LABELS


def sentence_pooling(model: TrainedBert) -> str:
    """The pooling that the encoder was trained for. A plain BERT's mean says more of a text than its [CLS] does."""
    if model.head and model.head.settings.pooling:
        return model.head.settings.pooling
    wanted = "mean"
    with suppress(InputError):  # a pooling that we cannot run
        wanted = "cls" if model.pooling().mode == "cls" else "mean"
    return storable_pooling(model.network.config, wanted)


def label_name_examples(task: Task) -> list[Example]:
    """The labels' names as rows, where the vocabulary can spell them. A pair's label makes no row."""
    if not isinstance(task, Classifier) or task.settings.layout.sides != 1:
        return []
    names = task.settings.labels
    examples = [Example((words,), task.label_of(name)) for name in names if (words := name_in_words(name))]
    pieces = task.tokenizer.pieces([example.texts[0] for example in examples])
    spelled = [example for example, ids in zip(examples, pieces, strict=True) if task.tokenizer.unk_id not in ids]
    return spelled * _NAME_REPEATS


def name_in_words(label: str) -> str | None:
    """Returns "card arrival" for `card_arrival` or `CardArrival`, and None for a number or a code."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|_+", " ", label).strip()
    if re.fullmatch(r"(?i)[\W\d]*(label|class|category|cluster|topic|[a-z])?[\W\d]*", words):
        return None
    return words if words == label else words.lower()


def rows_per_label(task: Task, examples: Iterable[Example]) -> Tensor:
    counts = Counter(name for example in examples for name in task.classes(example.label))
    return torch.tensor([counts[name] for name in task.settings.labels], dtype=torch.float32)


class EncodedRow(NamedTuple):
    example: Example
    windows: list[Window]
    targets: list[TrainingExample]  # empty if the head lacks the row's label


def encode_rows(task: Task, examples: Iterable[Example]) -> Iterator[EncodedRow]:
    tokenizer = CountingTokenizer(task.tokenizer)
    unreported = Counts()
    for example in tokenizer.read_ahead(examples, lambda example: example.texts if task.reads_ahead else ()):
        windows = task.encode(example.texts, tokenizer, unreported)
        yield EncodedRow(example, windows, task.encode_label(windows, example.label, unreported))


@dataclass(frozen=True)
class RowOutputs:
    """Rows of data, and the vectors or logits that a network gave for them."""

    rows: Sequence[EncodedRow]
    values: Tensor  # [R, C], for the output tokens of each window of each row, in order

    @staticmethod
    def concatenate(parts: Sequence["RowOutputs"]) -> "RowOutputs":
        return RowOutputs([row for part in parts for row in part.rows], torch.cat([part.values for part in parts]))

    @property
    def examples(self) -> list[Example]:
        return [row.example for row in self.rows]

    @property
    def targets(self) -> list[TrainingExample]:
        return [target for row in self.rows for target in row.targets]

    @cached_property
    def _edges(self) -> Ints:
        return np.cumsum([0, *(count_outputs(row.windows) for row in self.rows)])

    def of_row(self, row: int) -> Tensor:
        return self.values[self._edges[row] : self._edges[row + 1]]

    def take(self, rows: Iterable[int]) -> "RowOutputs":
        indices = np.fromiter(rows, np.int64)
        starts = self._edges[indices]
        sizes = self._edges[indices + 1] - starts
        values = self.values[np.repeat(starts, sizes) + positions_within(sizes)]
        return RowOutputs([self.rows[index] for index in indices], values)

    def without(self, rows: Iterable[int]) -> "RowOutputs":
        left_out = set(rows)
        return self.take(row for row in range(len(self.rows)) if row not in left_out)

    def predictions(self, task: Task) -> Iterator[Any]:
        """The task's prediction for each row, where these are its logits."""
        for row, (example, windows, _) in enumerate(self.rows):
            by_window = self.of_row(row).split([len(window.rows) for window in windows]) if windows else ()
            yield task.decode(example.texts, windows, list(map(task.reduce, by_window)))


def run_network(task: Task, rows: Sequence[EncodedRow], hardware: Hardware, vectors: bool = False) -> RowOutputs:
    """The rows' logits, or the `vectors` that the output layer reads."""
    network = task.head.network.to(hardware.device).eval()
    windows = [window for row in rows for window in row.windows]
    engine = Engine(task.model, hardware)
    heartbeat = Heartbeat("Encoded", "window")
    outputs = []
    for start in range(0, len(windows), _WINDOWS_AT_ONCE):
        chunk = windows[start : start + _WINDOWS_AT_ONCE]
        outputs.append(torch.cat(engine.run(chunk, network.vectors if vectors else network)))
        heartbeat.add(len(chunk))
    return RowOutputs(rows, torch.cat(outputs))


@dataclass(frozen=True)
class LinearLayer:
    weight: Tensor  # [C, H]
    bias: Tensor  # [C]

    def __call__(self, vectors: RowOutputs) -> RowOutputs:
        return RowOutputs(vectors.rows, vectors.values @ self.weight.T + self.bias)


def fit_linear(task: Task, vectors: RowOutputs, fixed: Tensor | None = None) -> LinearLayer:
    """Minimizes the task's own loss, under an L2 penalty.

    The vectors are centred and scaled to a mean length of 1, so that one penalty suits every encoder.
    `fixed` [R, C] has the logits of outputs that are not to be fitted, and NaN for the others.
    """
    examples = vectors.targets
    centre = vectors.values.mean(0)
    inputs = vectors.values - centre
    spread = float(inputs.square().sum(1).mean().sqrt()) or 1.0
    inputs /= spread
    prior, unit = task.prior(examples)
    start = torch.tensor(prior, dtype=torch.float32)
    weight = torch.zeros(len(start), len(centre), requires_grad=True)
    bias = torch.zeros(len(start), requires_grad=True)

    def loss() -> Tensor:
        logits = start + unit * (inputs @ weight.T + bias)
        if fixed is not None:
            logits = logits.where(fixed.isnan(), fixed)
        penalty = task.defaults.probe_penalty * weight.square().sum() + _BIAS_PENALTY * bias.square().sum()
        return (task.loss(logits, examples) + penalty / 2) / len(inputs)

    minimize(loss, [weight, bias])
    scaled = weight.detach() * unit / spread
    return LinearLayer(scaled, start + unit * bias.detach() - scaled @ centre)


class _Lbfgs(torch.optim.LBFGS):
    """PyTorch's `add_param_group` and `zero_grad` import its compiler, which takes longer than most fits."""

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.param_groups.append(self.defaults | param_group)


@torch.enable_grad()
def minimize(loss: Callable[[], Tensor], parameters: list[Tensor]) -> None:
    lbfgs = _Lbfgs(parameters, max_iter=40, history_size=10, line_search_fn="strong_wolfe")

    def closure() -> Tensor:
        for parameter in parameters:
            parameter.grad = None
        value = loss()
        value.backward()
        return value.detach()

    lbfgs.step(closure)


@dataclass
class Probe:
    task: Task  # whose head reads the probe's vectors. Its encoder may have been trained since they were read
    vectors: RowOutputs  # of the training rows, and then of the labels' names
    layer: LinearLayer
    counts: Tensor  # of each label, among all the training rows
    hardware: Hardware
    held_out: RowOutputs = field(init=False)  # its logits on rows that did not train it

    @staticmethod
    def fit(run: FinetuneRun, like: Task, examples: Sequence[Example], on_all_rows: bool = False) -> "Probe":
        """Fits a probe for the task `like`, on the starting model's encoder."""
        start = run.start.model
        settings = replace(like.settings, frozen=False, pooling=like.settings.pooling or sentence_pooling(start))
        task = new_task(type(like), replace(like.model, network=start.network, positions=start.positions), settings)
        rows = list(encode_rows(task, examples)) if on_all_rows else _sample(task, examples, run.options.seed)
        if len(rows) < len(examples):
            note(f"The linear probe learns from a sample of {counted(len(rows), 'training row')}.")
        note("Fitting a linear probe on the frozen encoder.")
        rows += encode_rows(task, label_name_examples(task))
        rows = [row._replace(targets=weighted(row.targets, row.example, run.row_weights)) for row in rows]
        vectors = run_network(task, rows, run.hardware, vectors=True)
        return Probe(task, vectors, fit_linear(task, vectors), rows_per_label(task, examples), run.hardware)

    @staticmethod
    def for_split(run: FinetuneRun, like: Task, split: Split, on_all_rows: bool) -> "Probe":
        """Fits a probe on the training rows, and predicts the held-out rows before training changes the encoder."""
        probe = Probe.fit(run, like, split.train, on_all_rows)
        valid = split.valid.examples
        if valid and not split.folds:
            rows = list(encode_rows(probe.task, evenly_spaced(valid, _MAX_HELD_OUT_ROWS)))
            probe.held_out = probe.layer(run_network(probe.task, rows, run.hardware, vectors=True))
        return probe

    def without(self, rows: Iterable[int]) -> "Probe":
        vectors = self.vectors.without(rows)
        return Probe(self.task, vectors, fit_linear(self.task, vectors), self.counts, self.hardware)

    def init_head(self, task: Task, outputs: list[int]) -> None:
        """A new head starts as the probe, less confident. An old head's new outputs are fitted beside the rest."""
        network = task.head.network
        weight, bias = (network.tensors()[f"head.{kind}"].cpu().clone() for kind in ("weight", "bias"))
        if len(outputs) == len(bias):
            layer = self._softened()
        else:
            fixed = self.vectors.values @ weight.T + bias
            fixed[:, outputs] = math.nan
            layer = fit_linear(self.task, self.vectors, fixed)
        weight[outputs], bias[outputs] = layer.weight[outputs], layer.bias[outputs]
        # Devices round differently, and the ranks must start from the same weights.
        ranks, device = self.hardware.ranks, self.hardware.device
        network.set_output_layer(*(ranks.all_sum(x.to(device)) / ranks.size for x in (weight, bias)))

    def _softened(self) -> LinearLayer:
        weight, bias = self.layer.weight, self.layer.bias
        if isinstance(self.task, Multilabel):  # towards the logits of an average text
            average = weight @ self.vectors.values.mean(0) + bias
            scale = _MULTILABEL_SOFTENING
            return LinearLayer(weight * scale, bias * scale + (1 - scale) * average)
        if not isinstance(self.task, Classifier):
            return self.layer

        logits = self.layer(self.vectors).values
        chance = 1 / logits.shape[1]
        wanted = chance + _STARTING_CONFIDENCE * (1 - chance)
        low, high = 0.0, 1.0
        for _ in range(12):  # bisects for the scale
            middle = (low + high) / 2
            if (logits * middle).softmax(1).amax(1).mean() < wanted:
                low = middle
            else:
                high = middle
        return LinearLayer(weight * high, bias * high)

    def refit_head(self, task: Task) -> None:
        """Fits the task's output layer again, to the trained encoder's vectors of the probe's rows."""
        layer = fit_linear(self.task, run_network(task, self.vectors.rows, self.hardware, vectors=True))
        task.head.network.set_output_layer(layer.weight, layer.bias)


def _sample(task: Task, examples: Sequence[Example], seed: int) -> list[EncodedRow]:
    counts = Counter[object]()
    needed, others = [], []
    for example in Random(seed).sample(list(examples), len(examples)):
        classes = task.classes(example.label)
        if any(counts[name] < _SAMPLE_ROWS_PER_LABEL for name in classes):
            needed.append(example)
            counts.update(classes)
        else:
            others.append(example)
    rows = list(encode_rows(task, needed))
    tokens = sum(count_tokens(row.windows) for row in rows)
    for row in encode_rows(task, others):
        if len(rows) >= _SAMPLE_ROWS or tokens >= _SAMPLE_TOKENS:
            break
        rows.append(row)
        tokens += count_tokens(row.windows)
    return rows
