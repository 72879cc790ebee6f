"""`audit`: the rows that are most likely mislabelled. Each is predicted by a linear probe fitted without it."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from bertsmith.checkpoint.head import HeadSettings
from bertsmith.data.dataset import read_dataset
from bertsmith.data.predictions import PredictionFile, save_records
from bertsmith.errors import InputError, check_choice
from bertsmith.files.paths import protecting_inputs
from bertsmith.finetuning import probe
from bertsmith.finetuning.probe import MAX_PROBED_LABELS, EncodedRow, RowOutputs
from bertsmith.inference.engine import SMALLER_MODEL
from bertsmith.inference.loaded import optimize_for_inference
from bertsmith.labels import Annotation, ColumnSchema, Dataset, Example
from bertsmith.notes import counted, note, option, warn
from bertsmith.options import AuditOptions, files_of
from bertsmith.results import SuspectRow
from bertsmith.runtime.hardware import Hardware
from bertsmith.task_table import TASKS, LabelKind
from bertsmith.tasks.multilabel import Multilabel
from bertsmith.tasks.predictor import softmax
from bertsmith.tasks.tag import Tag
from bertsmith.tasks.task import Task, task_class, task_of
from bertsmith.text.tokenizer import check_readable
from bertsmith.training.labels import note_labels
from bertsmith.training.objective import count_outputs
from bertsmith.training.split import duplicate_key, fold_rows
from bertsmith.training.start import StartingModel, new_task, window_length

_LABEL_KINDS = (LabelKind.CLASS, LabelKind.LABEL_SET, LabelKind.ENTITIES)
_TASKS = [name for name, spec in TASKS.items() if spec.label in _LABEL_KINDS]
_FOLDS = 5
# A row that scores this much in the first round is left out of the second round's probes.
_SURELY_WRONG = 0.9
# Of a label's probability. Between the two, a multilabel probe suggests no change.
_ABSENT, _PRESENT = 0.1, 0.5
# Each window of a text has a vector and a row of logits, and so has each word of a tagged one.
_MAX_VALUES = 400_000_000


class Suggestion(NamedTuple):
    """What the other rows say of one row's label."""

    label: Any
    score: float  # that the row's own label is wrong, from 0 to 1


@protecting_inputs()
def audit(options: AuditOptions) -> list[SuspectRow]:
    if options.model is None:
        raise InputError(f"Give {option('model')} an encoder, such as sentence-transformers/all-MiniLM-L6-v2.")
    hardware = Hardware.choose(options.device, options.precision)
    file = None if options.output is None else PredictionFile.for_records(options.output)
    data = _read(options)
    with torch.inference_mode(False), hardware.within_memory(SMALLER_MODEL):
        task = _probe_task(data, StartingModel.at(files_of(options.model)), hardware)
        rows = _encode_within_limit(task, [*data.examples, *probe.label_name_examples(task)], data.name)
        note(f"Encoding {counted(len(data.examples), 'row')}.")
        vectors = probe.run_network(task, rows, hardware, vectors=True)
        suggestions = _cross_validate(task, vectors, data.examples)

    suspects = _suspects(task, data, suggestions)
    note(f"Found {counted(len(suspects), 'suspect')} among {counted(len(data.examples), 'row')}.")
    if len(suspects) > len(data.examples) / 3:
        warn(
            "The other rows predict these labels poorly, so most suspects are only hard rows. Read the first few, "
            "and stop when they look right. A sentence encoder in the data's language, or more rows, would help."
        )
    if file:
        _save(suspects, file)
    return suspects


def _read(options: AuditOptions) -> Dataset:
    if options.task is not None:
        check_choice(option("task"), options.task, _TASKS)
    data = read_dataset(options.data, options.rows, options.reading, ColumnSchema(options.task), keeps_places=True)
    if data.task not in _TASKS:
        raise InputError(
            f"{data.name} is for the task {data.task}, and audit takes {', '.join(_TASKS)}. "
            f"If it is for one of those, pass {option('task')}, or check {option('label_column')}."
        )
    data = task_class(data.task).normalize_labels(data, ())
    note_labels(data)
    return data


def _probe_task(data: Dataset, start: StartingModel, hardware: Hardware) -> Task:
    task_type = task_class(data.task)
    from_data = task_type.head_settings(data)
    if (count := len(from_data["labels"])) > MAX_PROBED_LABELS:
        raise InputError(f"{data.name} has {count:,} labels, and audit takes up to {MAX_PROBED_LABELS:,}.")
    model = start.model
    check_readable(model.tokenizer, [example.texts for example in data.examples], data.name, model.name)
    pooling = "" if issubclass(task_type, Tag) else probe.sentence_pooling(model)
    length = window_length(model, data.task)
    head = HeadSettings(data.task, length, layout=data.layout, pooling=pooling, **from_data)

    seen = start.seen_rows(head, data.examples)
    count = int(seen.contains(data.examples).sum())
    if count or not seen.is_complete:
        trained = f"was trained on {count:,} of these rows" if count else "may have been trained on these rows"
        raise InputError(
            f"{model.name} {trained}, and would hide the mistakes that it has learned. "
            f"Give {option('model')} the encoder that it started from."
        )
    if data.layout.sides == 2:
        note("A frozen encoder says little of a pair, so only equal pairs with different labels are listed.")
    return task_of(optimize_for_inference(new_task(task_type, model, head).model, hardware))


def _encode_within_limit(task: Task, examples: list[Example], name: str) -> list[EncodedRow]:
    limit = _MAX_VALUES // (task.model.network.config.hidden_size + len(task.settings.labels))
    rows = []
    vectors = 0
    for row in probe.encode_rows(task, examples):
        rows.append(row)
        vectors += count_outputs(row.windows)
        if max(vectors, len(examples)) > limit:
            unit = "words" if isinstance(task, Tag) else "rows, or windows of long ones"
            raise InputError(f"With this model, audit takes up to {limit:,} {unit}, and {name} has more. Split it.")
    if not vectors:
        raise InputError(f"No row of {name} has a word to read. Check {option('text_column')}.")
    return rows


def _cross_validate(task: Task, vectors: RowOutputs, examples: Sequence[Example]) -> list[Suggestion]:
    """`vectors` are those of the examples, and then of rows that only train."""
    keys = [duplicate_key(example.texts) for example in examples]
    classes = [task.classes(example.label) for example in examples]
    folds = fold_rows(keys, classes, _FOLDS, seed=0, keeps_classes=False)
    suggestions = [Suggestion(example.label, 0.0) for example in examples]
    # Most of a tagger's rows have some word in doubt, so a second round would leave out too much.
    for number in (1,) if isinstance(task, Tag) else (1, 2):
        note(f"Predicting each row from the others, round {number}.")
        doubted = {row for row, suggestion in enumerate(suggestions) if suggestion.score >= _SURELY_WRONG}
        for fold in folds:
            training = vectors.without(doubted.union(fold))
            if training.targets:
                logits = probe.fit_linear(task, training)(vectors.take(fold))
                for index, prediction in enumerate(logits.predictions(task)):
                    suggestions[fold[index]] = _suggest(task, logits.rows[index], logits.of_row(index), prediction)
    return suggestions


def _suggest(task: Task, row: EncodedRow, logits: torch.Tensor, prediction: Any) -> Suggestion:
    """For a class or a tag, the score is p(best) / (p(best) + p(given))."""
    label = row.example.label
    if isinstance(task, Multilabel):
        scores = prediction["scores"]
        kept = [name for name in label if scores[name] >= _ABSENT]
        suggested = tuple(sorted({*kept, *(name for name, score in scores.items() if score >= _PRESENT)}))
        changed = set(suggested) ^ set(label)
        return Suggestion(suggested, max((abs(scores[name] - (name in label)) for name in changed), default=0))
    if not isinstance(task, Tag):
        given, best = prediction["scores"][label], prediction["score"]
        return Suggestion(prediction["label"], best / (given + best))
    if not row.targets or task.is_correct(row.example, prediction):
        return Suggestion(label, 0.0)
    probabilities = softmax(logits.numpy())
    given = probabilities[np.arange(len(probabilities)), np.concatenate([window.target for window in row.targets])]
    best = probabilities.max(1)
    return Suggestion(task.to_label(prediction), float((best / (given + best)).max()))


def _comparable(label: Any) -> Any:
    return frozenset(label.entities) if isinstance(label, Annotation) else label


def _conflicts(examples: Sequence[Example], exact_texts: bool) -> dict[int, tuple[int, Any]]:
    """For each row whose text also has another label: a row with that label, and the majority's label or None."""
    groups = defaultdict(list)
    for row, (texts, _) in enumerate(examples):
        groups[texts if exact_texts else tuple(" ".join(text.casefold().split()) for text in texts)].append(row)
    conflicts = {}
    for rows in groups.values():
        labels = [_comparable(examples[row].label) for row in rows]
        ranked = Counter(labels).most_common(2)
        if len(ranked) == 1:
            continue
        (commonest, most), (second, next_most) = ranked
        commonest_row, second_row = rows[labels.index(commonest)], rows[labels.index(second)]
        majority = examples[commonest_row].label if most > next_most else None
        for row, label in zip(rows, labels, strict=True):
            conflicts[row] = (second_row if label == commonest else commonest_row, majority)
    return conflicts


def _suspects(task: Task, data: Dataset, suggestions: Sequence[Suggestion]) -> list[SuspectRow]:
    examples = data.examples
    conflicts = _conflicts(examples, exact_texts=isinstance(task, Tag))  # entities are compared by their offsets
    suspects = []
    for row, ((texts, label), (suggested, score)) in enumerate(zip(examples, suggestions, strict=True)):
        if row in conflicts:
            other, majority = conflicts[row]
            other_label = task.describe(examples[other].label, texts)
            reason = f"The same text has another label in {data.places[other].name}: {other_label}"
            if majority is not None:
                suggested = majority
                score = min(score, 0.5) if _comparable(majority) == _comparable(label) else 1.0
        elif data.layout.sides != 2 and _comparable(suggested) != _comparable(label):
            reason = f"Rows like it suggest: {task.describe(suggested, texts)}"
        else:
            continue
        suspect = {
            "row": data.places[row].row,
            "where": data.places[row].name,
            **dict(zip(("text", "pair"), map(str, texts), strict=False)),
            "label": _label_to_json(label, texts[0]),
            "suggested": _label_to_json(suggested, texts[0]),
            "score": float(score),
            "reason": reason,
        }
        suspects.append(cast(SuspectRow, suspect))
    return sorted(suspects, key=lambda suspect: -suspect["score"])


def _label_to_json(label: Any, text: str) -> Any:
    if not isinstance(label, Annotation):
        return label if isinstance(label, str) else list(label)
    return [
        {"text": text[start:end], "label": name, "start": start, "end": end} for start, end, name in label.entities
    ]


def format_label(label: str | list[Any]) -> str:
    """A `SuspectRow`'s label, for a person to read and to correct."""
    if isinstance(label, str):
        return label
    return ", ".join(item if isinstance(item, str) else f"{item['text']} ({item['label']})" for item in label)


def _save(suspects: list[SuspectRow], file: PredictionFile) -> None:
    lines: list[dict[str, Any]] = [dict(suspect) for suspect in suspects]
    if not file.kind.startswith("JSON"):
        for line in lines:
            line |= {key: format_label(line[key]) for key in ("label", "suggested")}
    save_records(lines, file.path, ["row", "where", "text", "label", "suggested", "score", "reason"])
