"""The rows of labelled data that are most likely mislabelled."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from bertsmith.checkpoint.head import HeadSettings
from bertsmith.data.dataset import read_dataset
from bertsmith.data.predictions import PredictionFile
from bertsmith.data.table import Row
from bertsmith.errors import InputError, check_choice
from bertsmith.files.paths import one_command, user_path
from bertsmith.finetuning.probe import Readings, TokenizedRow, fit_probe, tokenized
from bertsmith.finetuning.probing import (
    MOST_PROBED_LABELS,
    name_examples,
    read_vectors,
    sentence_pooling,
    with_new_head,
)
from bertsmith.inference.engine import SMALLER_MODEL
from bertsmith.inference.optimize import optimize_for_inference
from bertsmith.labels import ColumnSchema, Dataset, Example
from bertsmith.notes import counted, note, warn
from bertsmith.options import AuditOptions, files_of
from bertsmith.results import SuspectRow
from bertsmith.runtime.hardware import Hardware
from bertsmith.task_table import TASKS, HeadKind, LabelKind
from bertsmith.tasks.task import Task, softmax, task_class
from bertsmith.text.readability import check_readable
from bertsmith.training.fair_score import Seen
from bertsmith.training.labels import say_labels
from bertsmith.training.split import fold_rows, twin_key
from bertsmith.training.start import StartingModel, shares_labels, window_length
from bertsmith.training.tuning import TuningOptions

# Finding wrong labels: each row is answered by a linear probe that was fitted without it.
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


_KINDS = (LabelKind.CLASS, LabelKind.LABEL_SET, LabelKind.ENTITIES)
# Each window of a text has a vector and a row of logits, and so has each word of a tagged one.
_MOST_VALUES = 400_000_000


@one_command()
def audit(options: AuditOptions) -> list[SuspectRow]:
    tasks = [name for name, spec in TASKS.items() if spec.label in _KINDS and task_class(name).probe_penalty]
    if options.model is None:
        raise InputError("Give --model an encoder, such as sentence-transformers/all-MiniLM-L6-v2.")
    if options.task is not None:
        check_choice("--task", options.task, tasks)
    hardware = Hardware.choose(options.device, options.precision)
    path = None if options.output is None else PredictionFile.plan(user_path(options.output), None, None, ()).path
    dataset = read_dataset(
        options.data, options.rows, options.reading, ColumnSchema(options.task), keeps_places=True
    )
    if dataset.task not in tasks:
        raise InputError(
            f"{dataset.name} is for the task {dataset.task}, and audit takes {', '.join(tasks)}. "
            "If it is for one of those, pass --task, or check --label-column."
        )
    if not any(text.strip() for example in dataset.examples for text in example.texts):
        raise InputError(f"Every text of {dataset.name} is empty. Check --text-column.")
    dataset = task_class(dataset.task).normalised(dataset, ())
    say_labels(dataset)

    with torch.inference_mode(False), hardware.within_memory(SMALLER_MODEL):
        probed = _task_for(dataset, StartingModel.at(files_of(options.model)), hardware)
        tokenized_rows = _within_limit(probed, [*dataset.examples, *name_examples(probed)], dataset.name)
        note(f"Encoding {counted(len(dataset.examples), 'row')}.")
        found = opinions(probed, read_vectors(probed, tokenized_rows, hardware), len(dataset.examples))
    suspects = _suspects(probed, dataset, found)
    _say_what_was_found(len(suspects), len(dataset.examples))
    if path:
        _save(suspects, path)
    return suspects


def _task_for(dataset: Dataset, given: StartingModel, hardware: Hardware) -> Task:
    implementation = task_class(dataset.task)
    from_data = implementation.settings_for(dataset)
    if (count := len(from_data["labels"])) > MOST_PROBED_LABELS:
        raise InputError(f"{dataset.name} has {count:,} labels, and audit takes up to {MOST_PROBED_LABELS:,}.")
    start = given.model
    check_readable(start.tokenizer, [example.texts for example in dataset.examples], dataset.name, start.name)
    if start.head and shares_labels(start.head.settings, HeadSettings(dataset.task, 0, from_data["labels"])):
        _check_has_not_learned(given, dataset)
    if dataset.layout.sides == 2:
        note("A frozen encoder says little of a pair, so only equal pairs with different labels are listed.")
    pooling = sentence_pooling(start) if TASKS[dataset.task].head is HeadKind.PER_TEXT else ""
    length = window_length(start, dataset.task, TuningOptions())
    settings = HeadSettings(dataset.task, length, layout=dataset.layout, pooling=pooling, **from_data)
    model = optimize_for_inference(with_new_head(start, implementation, settings).model, hardware)
    assert model.head is not None
    return implementation(model, model.head)


def _check_has_not_learned(given: StartingModel, dataset: Dataset) -> None:
    seen = Seen.by(given.record).recognising(dataset.examples)
    count = int(seen.among(dataset.examples).sum())
    if count or not seen.is_complete:
        trained = f"was trained on {count:,} of these rows" if count else "may have been trained on these rows"
        raise InputError(
            f"{given.model.name} {trained}, and would hide the mistakes that it has learned. "
            "Give --model the encoder that it started from."
        )


def _within_limit(task: Task, examples: list[Example], name: str) -> list[TokenizedRow]:
    most = _MOST_VALUES // (task.model.network.config.hidden_size + len(task.settings.labels))
    unit = "words" if task.settings.spec.head is HeadKind.PER_TOKEN else "rows, or windows of long ones"
    refusal = InputError(f"With this model, audit takes up to {most:,} {unit}, and {name} has more. Split it.")
    if len(examples) > most:
        raise refusal
    rows = []
    vectors = 0
    for row in tokenized(task, examples):
        rows.append(row)
        vectors += sum(len(window.rows) for window in row.windows)
        if vectors > most:
            raise refusal
    if not vectors:
        raise InputError(f"No row of {name} has a word to read. Check --text-column.")
    return rows


def _suspects(task: Task, dataset: Dataset, found: Sequence[Opinion]) -> list[SuspectRow]:
    examples = dataset.examples
    clashes = conflicts(examples, by_offsets=task.settings.spec.label is LabelKind.ENTITIES)
    suspects = []
    for row, (example, (suggested, score)) in enumerate(zip(examples, found, strict=True)):
        if row in clashes:
            other, majority = clashes[row]
            other_label = task.in_words(examples[other].label, example.texts)
            reason = f"The same text has another label in {dataset.places[other].name}: {other_label}"
            if majority is not None:
                suggested = majority
                score = min(score, 0.5) if label_identity(majority) == label_identity(example.label) else 1.0
        elif dataset.layout.sides != 2 and label_identity(suggested) != label_identity(example.label):
            reason = f"Rows like it suggest: {task.in_words(suggested, example.texts)}"
        else:
            continue
        suspect = {
            "row": dataset.places[row].row,
            "where": dataset.places[row].name,
            **dict(zip(("text", "pair"), map(str, example.texts), strict=False)),
            "label": _as_json(example.label, example),
            "suggested": _as_json(suggested, example),
            "score": float(score),
            "reason": reason,
        }
        suspects.append(cast(SuspectRow, suspect))
    return sorted(suspects, key=lambda suspect: -suspect["score"])


def _as_json(label: Any, example: Example) -> Any:
    if not hasattr(label, "entities"):
        return label if isinstance(label, str) else list(label)
    text = example.texts[0]
    return [
        {"text": text[start:end], "label": name, "start": start, "end": end} for start, end, name in label.entities
    ]


def label_in_words(label: str | list[Any]) -> str:
    """A `SuspectRow`'s label, for a person to read and to correct."""
    if isinstance(label, str):
        return label
    return ", ".join(item if isinstance(item, str) else f"{item['text']} ({item['label']})" for item in label)


def _say_what_was_found(suspects: int, rows: int) -> None:
    note(f"Of {counted(rows, 'row')}, {suspects:,} {'is a suspect' if suspects == 1 else 'are suspects'}.")
    if suspects > rows / 3:
        warn(
            "The other rows predict these labels poorly, so most suspects are only hard rows. Read the first few, "
            "and stop when they look right. A sentence encoder in the data's language, or more rows, would help."
        )


def _save(suspects: list[SuspectRow], path: Path) -> None:
    lines: list[dict[str, Any]] = [dict(suspect) for suspect in suspects]
    rows = [Row(number, [], line) for number, line in enumerate(lines, 1)]
    file = PredictionFile.plan(path, None, None, rows)
    if not file.kind.startswith("JSON"):
        for line in lines:
            line |= {key: label_in_words(line[key]) for key in ("label", "suggested")}
    if not rows:
        file.names = ["row", "where", "text", "label", "suggested", "score", "reason"]
    note(f"Saved {counted(file.write((row, {}) for row in rows), 'row')} in {path}, as {file.kind}.")
