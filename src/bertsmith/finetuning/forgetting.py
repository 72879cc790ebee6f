"""Keeping the starting model's labels that the training data lacks.

The data's own labels spread over the texts of the others, and no row shows it. So those labels are rehearsed
in training. Afterwards the weights go back towards the starting model's as far as the rows allow.
"""

import gzip
import json
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from heapq import nlargest
from pathlib import Path
from random import Random
from typing import Any

import torch

from bertsmith.checkpoint.folder import TrainedBert
from bertsmith.checkpoint.head import Head
from bertsmith.checkpoint.record import Record
from bertsmith.errors import InputError
from bertsmith.files.cache import cached, kept
from bertsmith.finetuning.probing import name_examples
from bertsmith.inference.engine import Engine
from bertsmith.labels import Annotation, Entity, Example, label_key
from bertsmith.notes import quietly
from bertsmith.runtime.hardware import CPU, Hardware
from bertsmith.task_table import LabelKind
from bertsmith.tasks.task import Task, task_of
from bertsmith.training.labels import known_labels
from bertsmith.training.split import twin_key
from bertsmith.training.start import inherit_head

_REHEARSED_KINDS = (LabelKind.CLASS, LabelKind.LABEL_SET, LabelKind.ENTITIES)
_SAMPLE_FILE = "rows.json.gz"
_KEPT_A_LABEL = 50
_LONGEST_KEPT = 20_000  # characters
_TRIED_WORDS = 5000  # a vocabulary has its commonest words first
_WORDS_A_LABEL = 30
_FEWEST_A_LABEL = 4
_MOST_REHEARSED = 1000
_TRIES = 3  # for each text that is wanted
_LONGEST = 64  # tokens
_FRACTIONS = (0.1, 0.2, 0.35, 0.5, 0.75, 1)
_KEPT_GAIN = 0.95
_MOST_ROWS = 1000
_METRICS = ("accuracy", "micro_f1", "f1")  # of a classifier, a multilabel model and a tagger


def keep_rows(record: Record, task: Task, rows: Sequence[Example], files: Sequence[Path]) -> None:
    """Keeps some rows of each label in the private cache, for as long as their files are there."""
    labels = known_labels(task.settings)
    if task.settings.spec.label not in _REHEARSED_KINDS or rows[0].label is None or rows[-1].label is None:
        return
    most = max(_FEWEST_A_LABEL, min(_KEPT_A_LABEL, _MOST_REHEARSED // len(labels)))
    counts = Counter[Hashable]()
    sample = []
    for texts, label in Random(0).sample(list(rows), len(rows)):
        if sum(map(len, texts)) <= _LONGEST_KEPT and any(counts[name] < most for name in task.classes(label)):
            counts.update(task.classes(label))
            sample.append((texts, label.entities if isinstance(label, Annotation) else label))

    def write(entry: Path) -> None:
        (entry / _SAMPLE_FILE).write_bytes(
            gzip.compress(json.dumps({"task": task.settings.task, "rows": sample}).encode())
        )

    with suppress(InputError):  # with no cache to write in, made-up rows take their place
        cached("sample", record.run_id, write, files)


def rehearsal_examples(
    task: Task,
    start: TrainedBert,
    run_ids: Iterable[str],
    rows: Sequence[Example],
    labels: Sequence[str],
    hardware: Hardware,
) -> list[Example]:
    """The rows that the starting model's runs have kept, and made-up ones for those of `labels` that have none."""
    if not labels or task.settings.spec.label not in _REHEARSED_KINDS:
        return []
    corrected = {twin_key(row.texts) for row in rows}
    known = set(known_labels(task.settings))
    examples = []
    for entry in filter(None, (kept("sample", run_id) for run_id in run_ids)):
        sample = json.loads(gzip.decompress((entry / _SAMPLE_FILE).read_bytes()))
        for texts, stored in sample["rows"] if sample["task"] == task.settings.task else ():
            label = _label_of(stored, task.settings.spec.label)
            fits = len(texts) == task.settings.layout.sides and known.issuperset(task.classes(label))
            if fits and twin_key(texts) not in corrected:
                examples.append(Example(tuple(texts), label))
    covered = {name for example in examples for name in task.classes(example.label)}
    return examples + _made_up(task, start, rows, [label for label in labels if label not in covered], hardware)


def _label_of(stored: Any, kind: LabelKind) -> Any:
    if kind is LabelKind.ENTITIES:
        return Annotation(tuple(Entity(*entity) for entity in stored))
    return stored if kind is LabelKind.CLASS else tuple(stored)


def _made_up(
    task: Task, start: TrainedBert, rows: Sequence[Example], labels: Sequence[str], hardware: Hardware
) -> list[Example]:
    """Single texts that the starting model gives these labels.

    They are the data's own rows with some words swapped for a label's, so they lie where the labels would spread.
    """
    kind = task.settings.spec.label
    if (
        not labels
        or kind is LabelKind.ENTITIES
        or 2 in (task.settings.layout.sides, task_of(start).settings.layout.sides)
    ):
        return []
    tokenizer = start.tokenizer
    ids = [index for index in tokenizer.vocabulary.ordinary_ids if tokenizer.spelling.shown(index).isalpha()]
    surest = _by_label(start, [[index] for index in ids[:_TRIED_WORDS]], hardware)
    rows_a_label = len(rows) // max(1, len(task.settings.labels) - len(labels))
    wanted = max(_FEWEST_A_LABEL, min(rows_a_label, _MOST_REHEARSED // len(labels)))

    random = Random(0)
    mixed = []
    for label in labels:
        words = [word for _, (word,) in nlargest(_WORDS_A_LABEL, surest[label_key(label)])]
        texts = [row.texts[0] for row in random.choices(rows, k=_TRIES * wanted)] if words else []
        for pieces in tokenizer.pieces(texts):
            swapped = random.uniform(0.1, 0.9)
            mixed.append([random.choice(words) if random.random() < swapped else own for own in pieces[:_LONGEST]])
    answered = _by_label(start, mixed, hardware)

    examples = [name for name in name_examples(task) if set(task.classes(name.label)) <= set(labels)]
    for label in labels:
        found = nlargest(_FEWEST_A_LABEL, surest[label_key(label)]) + answered[label_key(label)][:wanted]
        target = label if kind is LabelKind.CLASS else (label,)
        examples += [Example((tokenizer.decode(pieces),), target) for _, pieces in found]
    return examples


def _by_label(
    start: TrainedBert, texts: list[list[int]], hardware: Hardware
) -> dict[str, list[tuple[float, list[int]]]]:
    """The texts that the model gives each label, with their scores. A text is its tokens."""
    task = task_of(start)
    task.head.network.to(hardware.device).eval()
    answers = Engine(start, hardware, None).ask(zip(map(start.tokenizer.decode, texts)), task)
    by_label = defaultdict(list)
    for pieces, answer in zip(texts, answers, strict=True):
        if scores := answer["scores"]:
            top = max(scores, key=scores.get)
            by_label[label_key(top)].append((scores[top], pieces))
    return by_label


@torch.no_grad()
def shrink_update(task: Task, start: TrainedBert, examples: Sequence[Example], hardware: Hardware) -> None:
    """Keeps the smallest fraction of the update that has nearly all its gain (Wortsman et al., 2022)."""
    network = task.head.network.eval()
    trained = {name: tensor.cpu().clone() for name, tensor in network.tensors().items()}
    network.seen_tokens = None  # it has been copied into the whole table, and must not be again
    sample = examples[:: math.ceil(len(examples) / _MOST_ROWS)]

    def score_at(fraction: float) -> float:
        network.load_state_dict({name: initial[name].lerp(trained[name], fraction) for name in trained})
        metrics = task.evaluate(sample, Engine(task.model, hardware, None).ask)["metrics"]
        return next(metrics[name] for name in _METRICS if name in metrics)

    with quietly(), CPU.seeded(0):
        head = Head.new(start.network.bert, task.settings)
        head.network.set_output_layer(trained["head.weight"], trained["head.bias"])  # for the new labels
        inherit_head(head, start)
        initial = head.network.tensors()
        before, after = score_at(0), score_at(1)
        for fraction in _FRACTIONS:
            if score_at(fraction) >= min(after, before + _KEPT_GAIN * (after - before)):
                break
