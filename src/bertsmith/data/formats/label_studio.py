"""Label Studio's JSON, JSON-MIN and CSV exports, as the converter in `label-studio-sdk` writes them."""

from typing import Any

from bertsmith.data.cells import as_text, parse_nested
from bertsmith.data.files import warn_file_counts
from bertsmith.data.table import Records, Table
from bertsmith.notes import Counts, Event

_BOOKKEEPING = {"id", "annotator", "annotation_id", "created_at", "updated_at", "lead_time", "agreement", "history"}
_NOT_ANNOTATED = Event("not_annotated", "Skipped {counted} with no annotation.", "task")
_CANCELLED = Event("cancelled", "Skipped {counted}.", "cancelled annotation")
_EXTRA = Event("extra_annotation", "Skipped {counted}, for a task's ground truth or its last.", "other annotation")
_UNSUPPORTED = Event("unsupported_result", "Skipped {counted} of the type {detail}.", "result")

Fields = dict[str, Any]
Task = tuple[int, Any, Fields | None]  # its row's number, its data, and each control's value if it is annotated


def read(table: Table, labelled: bool) -> Table | None:
    """A row for each annotated task: its data, and a column for each control."""
    counts = Counts()
    first = table.sample[0].fields or {}
    tasks: list[Task]
    if "annotations" in first and isinstance(first.get("data"), dict):
        records = ((row.number, row.fields or {}) for row in table.rows(counts))
        tasks = [(n, task.get("data"), _results(task, counts) if labelled else {}) for n, task in records]
    elif labelled and {"annotation_id", "annotator"} <= set(table.keys):
        rows = table.rows(counts, others=() if first else [table.width - 1])
        tasks = [
            _flat_task(row.number, row.fields or dict(zip(table.keys, row.cells, strict=False))) for row in rows
        ]
    else:
        return None
    annotated = [(n, data, results) for n, data, results in tasks if results is not None and isinstance(data, dict)]
    counts[_NOT_ANNOTATED] += len(tasks) - len(annotated)
    warn_file_counts(table.name, counts)

    # A control that was left empty has no key, and a single choice may not be in a list.
    controls = list(dict.fromkeys(name for _, _, results in annotated for name in results))
    listed = {name for _, _, results in annotated for name, cell in results.items() if isinstance(cell, list)}
    for _, _, results in annotated:
        for name in controls:
            cell = results.setdefault(name, None)
            if name in listed and not isinstance(cell, list):
                results[name] = [cell] if as_text(cell) else []
    numbered = [(number, data | results) for number, data, results in annotated]
    return Records.like(table, "Label Studio", numbered, annotated=controls)


def _results(task: Any, counts: Counts) -> Fields | None:
    """Of the annotation that is marked as ground truth, or else of the last."""
    given = _dicts_in(task.get("annotations"))
    kept = [annotation for annotation in given if not annotation.get("was_cancelled")]
    counts[_CANCELLED] += len(given) - len(kept)
    if not kept:
        return None
    counts[_EXTRA] += len(kept) - 1
    chosen = next((annotation for annotation in kept if annotation.get("ground_truth")), kept[-1])

    results: Fields = {}
    for result in _dicts_in(chosen.get("result")):
        control, kind, value = str(result.get("from_name")), result.get("type"), result.get("value")
        if isinstance(value, dict) and kind == "labels":
            results.setdefault(control, []).append(value)
        elif (
            isinstance(value, dict) and kind in ("choices", "taxonomy", "rating", "number") and "start" not in value
        ):
            results[control] = _unwrap(value)
        else:
            counts[_UNSUPPORTED.about(str(kind))] += 1
    return results


def _dicts_in(value: Any) -> list[Fields]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def _flat_task(number: int, record: Any) -> Task:
    """JSON-MIN has its controls between `id` and `annotator`. CSV sorts its columns, so any may be a control."""
    names = list(record)
    start, end = (names.index(name) if name in names else len(names) for name in ("id", "annotator"))
    fields = {name: _unwrap(cell) for name, cell in record.items() if name and name not in _BOOKKEEPING}
    results = {name: fields[name] for name in (names[start:end] if start < end else names) if name in fields}
    return number, fields, results if as_text(record.get("annotation_id")).strip() else None


def _unwrap(cell: Any) -> Any:
    """The value in `{"choices": [...]}`, `{"rating": 4}` and their like. Any other cell stays as it is."""
    value = parse_nested(cell)
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if not isinstance(value, dict):
        return cell
    if isinstance(value.get("taxonomy"), list):
        return [" > ".join(map(str, path)) if isinstance(path, list) else path for path in value["taxonomy"]]
    return next((value[key] for key in ("choices", "rating", "number") if key in value), cell)
