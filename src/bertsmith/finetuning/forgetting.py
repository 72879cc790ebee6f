"""Keeping the starting model's labels that the training data lacks, against catastrophic forgetting.

The data's own labels would spread over the texts of the others, and no row would show it. So the absent labels are
rehearsed in training and masked in the loss. Afterwards the weights go back towards the starting model's,
as far as the score on the training rows allows.
"""

import gzip
import json
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from heapq import nlargest
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bertsmith.checkpoint.folder import TrainedBert
from bertsmith.checkpoint.head import Head, HeadSettings
from bertsmith.checkpoint.record import Record
from bertsmith.errors import InputError
from bertsmith.files.cache import cached, find_entry
from bertsmith.finetuning.probe import label_name_examples
from bertsmith.labels import Annotation, Dataset, Entity, Example, in_order, label_key
from bertsmith.notes import counted, note, quietly
from bertsmith.runtime.hardware import CPU, Hardware, to_device
from bertsmith.task_table import LabelKind
from bertsmith.tasks.multilabel import Multilabel
from bertsmith.tasks.task import Classifier, Task, TrainingExample, task_of
from bertsmith.training.labels import known_labels, label_counts, list_labels
from bertsmith.training.objective import TaskObjective, count_outputs, evenly_spaced
from bertsmith.training.split import Split, duplicate_key
from bertsmith.training.start import inherit_head
from bertsmith.training.task_training import FinetuneRun, predict_examples

# The kinds of label that can be rehearsed, and the metric that shows how much of an update to keep.
_METRICS = {LabelKind.CLASS: "accuracy", LabelKind.LABEL_SET: "micro_f1", LabelKind.ENTITIES: "f1"}
_MIN_PER_LABEL = 4
_MAX_REHEARSED = 1000
# The cached sample of a run's rows:
_SAMPLE_FILE = "rows.json.gz"
_MAX_CACHED_PER_LABEL = 50
_MAX_CACHED_CHARACTERS = 20_000  # of a row
# Synthetic rows:
_TRIED_WORDS = 5000  # a vocabulary has its commonest words first
_WORDS_PER_LABEL = 30
_TRIES_PER_ROW = 3
_MAX_SYNTHETIC_TOKENS = 64
# Shrinking the update:
_FRACTIONS = (0.1, 0.2, 0.35, 0.5, 0.75, 1)
_KEPT_GAIN = 0.95
_MAX_SCORED_ROWS = 1000
_MASKED_LOGIT = -1e4


def absent_labels(head: HeadSettings, data: Dataset) -> list[str]:
    absent = in_order(set(known_labels(head)) - label_counts(data).keys())
    if absent:
        note(f"The model keeps {counted(len(absent), 'label')} that the data lacks: {list_labels(absent)}.")
    return absent


def cache_sample(record: Record, task: Task, rows: Sequence[Example], files: Sequence[Path]) -> None:
    """Keeps some rows of each label in the private cache, for a later run to rehearse, while their files exist."""
    if task.settings.spec.label not in _METRICS or rows[0].label is None or rows[-1].label is None:
        return
    limit = max(_MIN_PER_LABEL, min(_MAX_CACHED_PER_LABEL, _MAX_REHEARSED // len(known_labels(task.settings))))
    counts = Counter[Hashable]()
    sample = []
    for texts, label in Random(0).sample(list(rows), len(rows)):
        classes = task.classes(label)
        if sum(map(len, texts)) <= _MAX_CACHED_CHARACTERS and any(counts[name] < limit for name in classes):
            counts.update(classes)
            sample.append((texts, label.entities if isinstance(label, Annotation) else label))

    def write(entry: Path) -> None:
        content = json.dumps({"task": task.settings.task, "rows": sample})
        (entry / _SAMPLE_FILE).write_bytes(gzip.compress(content.encode()))

    with suppress(InputError):  # with no cache to write in, synthetic rows take their place
        cached("sample", record.run_id, write, files)


def rehearsal_rows(run: FinetuneRun, task: Task, split: Split, absent: Sequence[str]) -> list[Example]:
    """The cached rows of the starting model's runs, and synthetic ones for the `absent` labels that have none."""
    head = task.settings
    if not absent or head.spec.label not in _METRICS:
        return []
    corrected = {duplicate_key(row.texts) for row in split.train}
    known = set(known_labels(head))
    examples = []
    for entry in filter(None, (find_entry("sample", run_id) for run_id in split.seen.lineage)):
        sample = json.loads(gzip.decompress((entry / _SAMPLE_FILE).read_bytes()))
        for texts, stored in sample["rows"] if sample["task"] == head.task else ():
            label = _label_from_json(stored, task)
            fits = len(texts) == head.layout.sides and known.issuperset(task.classes(label))
            if fits and duplicate_key(texts) not in corrected:
                examples.append(Example(tuple(texts), label))

    covered = {name for example in examples for name in task.classes(example.label)}
    uncovered = [label for label in absent if label not in covered]
    takes_pairs = 2 in (head.layout.sides, task_of(run.start.model).settings.layout.sides)
    if uncovered and isinstance(task, Classifier) and not takes_pairs:
        examples += _synthetic_rows(run, task, split.train, uncovered)
    return examples


def _label_from_json(stored: Any, task: Task) -> Any:
    if not isinstance(task, Classifier):
        return Annotation(tuple(Entity(*entity) for entity in stored))
    return tuple(stored) if isinstance(stored, list) else stored


def _synthetic_rows(
    run: FinetuneRun, task: Classifier, rows: Sequence[Example], labels: list[str]
) -> list[Example]:
    """Single texts that the starting model gives these labels.

    They are the data's own rows with some words swapped for a label's, so they resemble what it would forget.
    """
    tokenizer = run.start.model.tokenizer
    ids = [index for index in tokenizer.vocabulary.ordinary_ids if tokenizer.spelling.shown(index).isalpha()]
    words_by_label = _group_by_prediction(run, [[index] for index in ids[:_TRIED_WORDS]])
    rows_per_label = len(rows) // max(1, len(task.settings.labels) - len(labels))
    wanted = max(_MIN_PER_LABEL, min(rows_per_label, _MAX_REHEARSED // len(labels)))

    random = Random(0)
    mixed = []
    for label in labels:
        words = [word for _, (word,) in nlargest(_WORDS_PER_LABEL, words_by_label[label_key(label)])]
        texts = [row.texts[0] for row in random.choices(rows, k=_TRIES_PER_ROW * wanted)] if words else []
        for pieces in tokenizer.pieces(texts):
            rate = random.uniform(0.1, 0.9)
            mixed.append(
                [random.choice(words) if random.random() < rate else own for own in pieces[:_MAX_SYNTHETIC_TOKENS]]
            )
    mixed_by_label = _group_by_prediction(run, mixed)

    examples = [name for name in label_name_examples(task) if set(task.classes(name.label)) <= set(labels)]
    for label in labels:
        key = label_key(label)
        found = nlargest(_MIN_PER_LABEL, words_by_label[key]) + mixed_by_label[key][:wanted]
        examples += [Example((tokenizer.decode(pieces),), task.label_of(label)) for _, pieces in found]
    return examples


def _group_by_prediction(run: FinetuneRun, texts: list[list[int]]) -> dict[str, list[tuple[float, list[int]]]]:
    """For each label, the texts (as token ids) that the starting model gives it, with their scores."""
    task = task_of(run.start.model)
    task.head.network.to(run.hardware.device).eval()
    rows = [Example((task.tokenizer.decode(pieces),), None) for pieces in texts]
    by_label = defaultdict(list)
    for pieces, prediction in zip(texts, predict_examples(task, rows, run.hardware), strict=True):
        if scores := prediction["scores"]:
            top = max(scores, key=scores.get)
            by_label[label_key(top)].append((scores[top], pieces))
    return by_label


@dataclass(kw_only=True)
class AbsentLabelObjective(TaskObjective):
    """A label with no row would be pushed down at every step. Here it counts in the loss only where it wins."""

    labels: Sequence[str]  # that the model knows and the data lacks

    def __post_init__(self) -> None:
        head, absent = self.task.settings, set(self.labels)
        names = (known_labels(replace(head, labels=[label])) for label in head.labels)  # a tag's is its entity type
        self._absent_outputs = [output for output, own in enumerate(names) if not absent.isdisjoint(own)]

    def summed_loss(self, outputs: Tensor, examples: list[TrainingExample]) -> Tensor:
        is_absent = torch.zeros(outputs.shape[1], dtype=torch.bool, device=outputs.device)
        is_absent[self._absent_outputs] = True
        if isinstance(self.task, Multilabel):
            wins = outputs > 0
        else:
            wins = outputs > outputs.masked_fill(is_absent, -torch.inf).amax(1, keepdim=True)
        has_absent_label = [np.isin(example.target, self._absent_outputs).any() for example in examples]
        is_rehearsed = np.repeat(has_absent_label, [count_outputs(example.windows) for example in examples])
        is_masked = is_absent & ~wins & ~to_device(is_rehearsed, outputs.device)[:, None]
        return self.task.loss(outputs.masked_fill(is_masked, _MASKED_LOGIT), examples)


@torch.no_grad()
def shrink_update(task: Task, start: TrainedBert, examples: Sequence[Example], hardware: Hardware) -> None:
    """Keeps the smallest fraction of the update that has nearly all its gain (WiSE-FT; Wortsman et al., 2022)."""
    network = task.head.network.eval()
    trained = {name: tensor.cpu().clone() for name, tensor in network.tensors().items()}
    network.seen_tokens = None  # `tensors` has copied them into the whole embedding matrix
    sample = evenly_spaced(examples, _MAX_SCORED_ROWS)

    def score_at(fraction: float) -> float:
        network.load_state_dict({name: initial[name].lerp(trained[name], fraction) for name in trained})
        metrics = task.compute_metrics(sample, predict_examples(task, sample, hardware))["metrics"]
        return metrics[_METRICS[task.settings.spec.label]]

    with quietly(), CPU.seeded(0):
        head = Head.new(start.network.bert, task.settings)
        head.network.set_output_layer(trained["head.weight"], trained["head.bias"])  # for the new labels
        inherit_head(head, start)
        initial = head.network.tensors()
        before, after = score_at(0), score_at(1)
        for fraction in _FRACTIONS:
            if score_at(fraction) >= min(after, before + _KEPT_GAIN * (after - before)):
                break
