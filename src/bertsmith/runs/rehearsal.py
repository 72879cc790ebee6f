"""Examples of the labels that a file of corrections lacks, so that its own labels do not spread over their texts.

The starting model's training rows are not at hand. A label's name stands in for them, with the words that the model
most surely gives that label.
"""

from collections.abc import Sequence
from heapq import nlargest
from itertools import islice

from bertsmith.data.labels.examples import Example
from bertsmith.data.labels.values import label_key
from bertsmith.inference.engine import Engine
from bertsmith.runs.probing import name_examples
from bertsmith.runtime.hardware import Hardware
from bertsmith.store.folder import TrainedBert
from bertsmith.task_table import LabelKind
from bertsmith.tasks.supervised.task import Task
from bertsmith.tasks.table import task_of

_TRIED_WORDS = 5000  # a vocabulary has its commonest words first
_WORDS_A_LABEL = 4


def rehearsal_examples(task: Task, start: TrainedBert, labels: Sequence[str], hardware: Hardware) -> list[Example]:
    """There are none for pairs and for tags, whose labels no word has by itself."""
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
