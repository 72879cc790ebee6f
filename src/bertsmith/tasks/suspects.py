"""Finding wrong labels: each row is answered by a linear probe that was fitted without it."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from bertsmith.corpus.split import fold_rows, twin_key
from bertsmith.data.labels.examples import Example
from bertsmith.notes import note
from bertsmith.task_table import LabelKind
from bertsmith.tasks.probe import Readings, fit_probe
from bertsmith.tasks.supervised.task import Task, softmax

_FOLDS = 5
# A row that scores this much in the first round is left out of the second round's probes.
_SURELY_WRONG = 0.9
# Of a label's probability. Between the two, a multilabel probe has no opinion of it.
_ABSENT, _PRESENT = 0.1, 0.5


class Opinion(NamedTuple):
    """What the other rows say of one row's label."""

    suggested: Any
    score: float  # that the label is wrong, from 0 to 1


def opinions(task: Task, vectors: Readings, rows: int) -> list[Opinion]:
    """`vectors` are those of `rows` rows of data, and then of any rows that only train."""
    examples = vectors.examples[:rows]
    keys = [twin_key(example.texts) for example in examples]
    classes = [task.classes(example.label) for example in examples]
    folds = fold_rows(keys, classes, _FOLDS, seed=0, keeps_classes=False)
    found = [Opinion(example.label, 0.0) for example in examples]
    # Most of a tagger's rows have some word in doubt, so a second round would leave out too much.
    for number in range(1, 2 if task.settings.spec.label is LabelKind.ENTITIES else 3):
        note(f"Answering each row from the others, round {number}.")
        doubted = {row for row, opinion in enumerate(found) if opinion.score >= _SURELY_WRONG}
        for fold in folds:
            left_out = doubted.union(fold)
            training = vectors.take(row for row in range(len(vectors.rows)) if row not in left_out)
            if not training.targets:
                continue
            logits = fit_probe(task, training)(vectors.take(fold))
            for place, row in enumerate(fold):
                found[row] = _opinion(task, logits, place)
    return found


def _opinion(task: Task, logits: Readings, row: int) -> Opinion:
    example, _, targets = logits.rows[row]
    answer = logits.answer(row, task)
    kind = task.settings.spec.label
    if kind is LabelKind.CLASS:
        return Opinion(answer["label"], 1 - _share(answer["scores"][example.label], answer["score"]))
    if kind is LabelKind.LABEL_SET:
        scores = answer["scores"]
        kept = [label for label in example.label if scores[label] >= _ABSENT]
        suggested = tuple(sorted({*kept, *(label for label, score in scores.items() if score >= _PRESENT)}))
        changed = set(suggested) ^ set(example.label)
        return Opinion(suggested, max((abs(scores[name] - (name in example.label)) for name in changed), default=0))
    if not targets or not task.error(example, answer):
        return Opinion(example.label, 0.0)
    chances = softmax(logits.of_row(row).numpy())
    given = chances[np.arange(len(chances)), np.concatenate([target.target for target in targets])]
    return Opinion(task.as_label(answer), float(1 - _share(given, chances.max(1)).min()))


def _share(given: Any, best: Any) -> Any:
    """The given label's part of the probability that it and the best label have. A half if they are the same."""
    return given / (given + best)


def label_identity(label: Any) -> Any:
    return frozenset(label.entities) if hasattr(label, "entities") else label


def conflicts(examples: Sequence[Example], by_offsets: bool) -> dict[int, tuple[int, Any]]:
    """For each row whose text also has another label: a row with that label, and the label of most such rows.

    The latter is None in a tie. Entities are compared `by_offsets`, so their texts must be equal exactly.
    """
    groups = defaultdict(list)
    for row, example in enumerate(examples):
        key = example.texts if by_offsets else tuple(" ".join(text.casefold().split()) for text in example.texts)
        groups[key].append(row)
    found = {}
    for rows in groups.values():
        identities = [label_identity(examples[row].label) for row in rows]
        ranked = Counter(identities).most_common(2)
        if len(ranked) == 1:
            continue
        (commonest, most), (second, next_most) = ranked
        first_rows = {identity: rows[identities.index(identity)] for identity in (commonest, second)}
        majority = examples[first_rows[commonest]].label if most > next_most else None
        for row, identity in zip(rows, identities, strict=True):
            found[row] = (first_rows[second if identity == commonest else commonest], majority)
    return found
