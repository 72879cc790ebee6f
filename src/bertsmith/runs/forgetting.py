"""Keeping the starting model's labels that the training data lacks.

The data's own labels spread over the texts of the others, and no row shows it. So those labels are rehearsed
in training. Afterwards the weights go back towards the starting model's as far as the rows allow.
"""

import math
from collections.abc import Sequence
from heapq import nlargest
from itertools import islice

import torch

from bertsmith.data.labels.examples import Example
from bertsmith.data.labels.values import label_key
from bertsmith.inference.engine import Engine
from bertsmith.notes import quietly
from bertsmith.runs.probing import name_examples
from bertsmith.runs.start import inherit_head
from bertsmith.runtime.hardware import CPU, Hardware
from bertsmith.store.folder import TrainedBert
from bertsmith.store.head import Head
from bertsmith.task_table import LabelKind
from bertsmith.tasks.supervised.task import Task
from bertsmith.tasks.table import task_of

_TRIED_WORDS = 5000  # a vocabulary has its commonest words first
_WORDS_A_LABEL = 4
_FRACTIONS = (0.1, 0.2, 0.35, 0.5, 0.75, 1)
_KEPT_GAIN = 0.95
_MOST_ROWS = 1000
_METRICS = ("accuracy", "micro_f1", "f1")  # of a classifier, a multilabel model and a tagger


def rehearsal_examples(task: Task, start: TrainedBert, labels: Sequence[str], hardware: Hardware) -> list[Example]:
    """Each label's name, and the words that the model most surely gives it. Pairs and tags have none."""
    kind = task.settings.spec.label
    if not labels or kind not in (LabelKind.CLASS, LabelKind.LABEL_SET) or task.settings.layout.sides != 1:
        return []
    examples = [name for name in name_examples(task) if set(task.classes(name.label)) <= set(labels)]
    for label, words in _surest_words(start, labels, hardware).items():
        examples += [Example((word,), label if kind is LabelKind.CLASS else (label,)) for word in words]
    return examples


def _surest_words(start: TrainedBert, labels: Sequence[str], hardware: Hardware) -> dict[str, list[str]]:
    task = task_of(start)
    if task.settings.layout.sides == 2:
        return {}
    tokens = map(start.tokenizer.spelling.shown, start.tokenizer.vocabulary.ordinary_ids)
    words = list(islice(filter(str.isalpha, tokens), _TRIED_WORDS))
    task.head.network.to(hardware.device).eval()
    wanted = {label_key(label): label for label in labels}
    best: dict[str, list[tuple[float, str]]] = {}
    for word, answer in zip(words, Engine(start, hardware, None).ask(zip(words), task), strict=True):
        if scores := answer["scores"]:
            top = max(scores, key=scores.get)
            best.setdefault(label_key(top), []).append((scores[top], word))
    return {
        label: [word for _, word in nlargest(_WORDS_A_LABEL, best.get(key, []))] for key, label in wanted.items()
    }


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
