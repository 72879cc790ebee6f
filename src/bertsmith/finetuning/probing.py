"""The linear probe of a run: a baseline, a start for the head, and the model if fine-tuning does worse."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from random import Random
from typing import NamedTuple

from torch import Tensor

from bertsmith.checkpoint.folder import TrainedBert
from bertsmith.checkpoint.head import Head, HeadSettings, storable_pooling
from bertsmith.checkpoint.sbert import SCORE_RANGES
from bertsmith.errors import InputError
from bertsmith.finetuning.calibration import Calibration, fit_calibration, is_skewed, label_counts, uncalibrated
from bertsmith.finetuning.probe import LinearLayer, Readings, TokenizedRow, fit_probe, tokenized
from bertsmith.labels import Example
from bertsmith.notes import counted, note, warn
from bertsmith.report.page import number
from bertsmith.report.verdict import deciding_metric
from bertsmith.runtime.hardware import CPU, Hardware
from bertsmith.task_table import HeadKind, LabelKind
from bertsmith.tasks.metrics import metric, standard_error, with_intervals
from bertsmith.tasks.task import Report, Task
from bertsmith.training.tuning import TuningSettings

MOST_PROBED_LABELS = 2000
MOST_JUDGED_ROWS = 10_000
# Of a large training set, the probe learns from a sample, which has at least a few rows of each label.
_SAMPLE_ROWS = 5000
_SAMPLE_TOKENS = 200_000
_SAMPLE_ROWS_A_LABEL = 10
_NAME_REPEATS = 2
_RARE_ROWS = 10
# A head starts this far from chance towards certainty on its training rows, so that they still have much to teach.
_STARTING_CONFIDENCE = 0.3
_MULTILABEL_SOFTENING = 0.5


def has_probe(task: type[Task], settings: HeadSettings, start: TrainedBert) -> bool:
    spec = settings.spec
    if not task.probe_penalty or spec.head is not HeadKind.PER_TEXT or spec.extra_module:
        return False
    if spec.label is LabelKind.NUMBER and start.cross_encoder.activation in SCORE_RANGES:
        return False
    return len(settings.labels) <= MOST_PROBED_LABELS


def sentence_pooling(model: TrainedBert) -> str:
    """The pooling that the encoder was trained for. A plain BERT's mean says more of a text than its [CLS] does."""
    if model.head and model.head.settings.pooling:
        return model.head.settings.pooling
    wanted = "mean"
    with suppress(InputError):  # a pooling that we cannot run
        wanted = "cls" if model.pooling().mode == "cls" else "mean"
    return storable_pooling(model.network.config, wanted)


def with_new_head(model: TrainedBert, task: type[Task], settings: HeadSettings) -> Task:
    with CPU.seeded(0):
        head = Head.new(model.network.bert, settings)
    return task(replace(model, head=head, heads=frozenset()), head)


def name_examples(task: Task) -> list[Example]:
    """Those that the vocabulary can spell. A pair's label has no text of its own."""
    if task.settings.layout.sides != 1:
        return []
    examples = task.label_examples()
    pieces = task.tokenizer.pieces([example.texts[0] for example in examples])
    spelled = [example for example, ids in zip(examples, pieces, strict=True) if task.tokenizer.unk_id not in ids]
    return spelled * _NAME_REPEATS


def read_vectors(task: Task, rows: Sequence[TokenizedRow], hardware: Hardware) -> Readings:
    return Readings.by(task.head.network.to(hardware.device).eval().vectors, rows, hardware)


def read_logits(task: Task, rows: Sequence[TokenizedRow], hardware: Hardware) -> Readings:
    return Readings.by(task.head.network.eval(), rows, hardware)


def _sample(task: Task, examples: Sequence[Example], seed: int) -> list[TokenizedRow]:
    shuffled = Random(seed).sample(list(examples), len(examples))
    counts = Counter[object]()
    needed, others = [], []
    for example in shuffled:
        classes = task.classes(example.label)
        if any(counts[name] < _SAMPLE_ROWS_A_LABEL for name in classes):
            needed.append(example)
            counts.update(classes)
        else:
            others.append(example)
    rows = list(tokenized(task, needed))
    tokens = sum(row.tokens for row in rows)
    for row in tokenized(task, others):
        if len(rows) >= _SAMPLE_ROWS or tokens >= _SAMPLE_TOKENS:
            break
        rows.append(row)
        tokens += row.tokens
    return rows


@dataclass
class Probe:
    task: Task  # whose head reads the probe's vectors. Its encoder may have been trained since they were read
    vectors: Readings  # of the training rows, and then of the labels' names
    layer: LinearLayer
    counts: Tensor  # of each label, among all the training rows

    @staticmethod
    def fit(task: Task, examples: Sequence[Example], whole: bool, hardware: Hardware, seed: int) -> "Probe":
        rows = list(tokenized(task, examples)) if whole else _sample(task, examples, seed)
        if len(rows) < len(examples):
            note(f"The linear probe learns from a sample of {counted(len(rows), 'training row')}.")
        note("Fitting a linear probe on the frozen encoder.")
        vectors = read_vectors(task, [*rows, *tokenized(task, name_examples(task))], hardware)
        return Probe(task, vectors, fit_probe(task, vectors), label_counts(task, examples))

    def without(self, held_out: Sequence[int]) -> "Probe":
        left_out = set(held_out)
        vectors = self.vectors.take(row for row in range(len(self.vectors.rows)) if row not in left_out)
        return replace(self, vectors=vectors, layer=fit_probe(self.task, vectors))

    def start_head(self, task: Task, outputs: list[int], hardware: Hardware) -> None:
        """A new head starts as the probe, but less sure. New outputs of an old one are fitted beside the others."""
        network = task.head.network
        weight, bias = (network.tensors()[f"head.{kind}"].cpu().clone() for kind in ("weight", "bias"))
        if len(outputs) == len(bias):
            layer = self._softened()
        else:
            fixed = self.vectors.values @ weight.T + bias
            fixed[:, outputs] = math.nan
            layer = fit_probe(self.task, self.vectors, fixed)
        weight[outputs], bias[outputs] = layer.weight[outputs], layer.bias[outputs]
        # Devices round differently, and the ranks must start from the same weights.
        ranks = hardware.ranks
        network.set_output_layer(*(ranks.all_sum(x.to(hardware.device)) / ranks.size for x in (weight, bias)))

    def _softened(self) -> LinearLayer:
        kind = self.task.settings.spec.label
        if kind is LabelKind.LABEL_SET:
            return self.layer.softened(_MULTILABEL_SOFTENING, keeps_mean=True)
        if kind is not LabelKind.CLASS:
            return self.layer
        logits = self.layer(self.vectors).values
        chance = 1 / logits.shape[1]
        wanted = chance + _STARTING_CONFIDENCE * (1 - chance)
        low, high = 0.0, 1.0
        for _ in range(12):
            middle = (low + high) / 2
            if (logits * middle).softmax(1).amax(1).mean() < wanted:
                low = middle
            else:
                high = middle
        return self.layer.softened(high, keeps_mean=False)


class Delivery(NamedTuple):
    task: Task
    report: Report
    is_probe: bool


class _Scored(NamedTuple):
    calibration: Calibration
    report: Report


def _scored(task: Task, logits: Readings, counts: Tensor, balance: float | None) -> _Scored:
    calibration = fit_calibration(task, logits, counts, balance)
    logits = calibration(logits)
    report = {"rows": len(logits.rows)} | task.validate(logits.examples, logits.ask)
    return _Scored(calibration, with_intervals(report))


def finish_head(task: Task, probe: Probe, settings: TuningSettings, hardware: Hardware) -> None:
    """After training on pairs of rows, the head is fitted again, to the vectors of the trained encoder."""
    if settings.contrasts:
        layer = fit_probe(probe.task, read_vectors(task, probe.vectors.rows, hardware))
        task.head.network.set_output_layer(layer.weight, layer.bias)


def deliver_unjudged(
    task: Task, examples: Sequence[Example], settings: TuningSettings, hardware: Hardware, probe: Probe | None
) -> Report:
    """Finishes the head of a run that has no probe, or no held-out row. `examples` are the training rows."""
    if probe:
        finish_head(task, probe, settings, hardware)
    if not task.gives_probabilities:
        return {}
    calibration = uncalibrated(task, label_counts(task, examples), settings.balance)
    calibration.fold_into(task)
    return calibration.report


def deliver(
    task: Task,
    logits: Readings,
    probe: Probe,
    probe_logits: Readings,
    read_start: Callable[[], TrainedBert],
    balance: float | None,
) -> Delivery:
    """Calibrates the fine-tuned model or, if that is clearly worse, the probe.

    Both logits are for the same held-out rows.
    """
    tuned = _scored(task, logits, probe.counts, balance)
    frozen = _scored(probe.task, probe_logits, probe.counts, balance)
    name = deciding_metric(tuned.report, task.headline)
    tuned_value, frozen_value = tuned.report["metrics"][name], frozen.report["metrics"][name]
    noise = standard_error(frozen.report["intervals"][name]) if name in frozen.report["intervals"] else 0
    if task.settings.spec.label is LabelKind.CLASS and is_skewed(probe.counts) and probe.counts.min() < _RARE_ROWS:
        noise = 0  # a label of a few rows makes the noise wide, and the probe usually knows such a label better
    # Only the starting model's head knows a label that has no training row.
    is_probe = bool(probe.counts.all()) and metric(name, task.headline).gain(frozen_value, tuned_value) > noise
    chosen = frozen if is_probe else tuned
    if is_probe:
        warn(
            f"Fine-tuning reached {number(tuned_value)} in {metric(name).title}, and a linear probe on the "
            f"frozen encoder {number(frozen_value)}. So the saved model is the probe."
        )
        task = with_new_head(replace(task.model, network=read_start().network), type(task), probe.task.settings)
        task.head.network.set_output_layer(probe.layer.weight, probe.layer.bias)

    chosen.calibration.fold_into(task)
    report = chosen.report | {"probe": frozen.report["metrics"]} | chosen.calibration.report
    return Delivery(task, report, is_probe)
