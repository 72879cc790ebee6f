"""Label Studio's exports: JSON, JSON-MIN and CSV. See https://labelstud.io/guide/export."""

from collections import Counter
from dataclasses import replace
from functools import partial
from typing import Any

from bertsmith.data.tables.cells import as_text, header_key, structured
from bertsmith.data.tables.table import Objects, Table

_BOOKKEEPING = {"id", "annotator", "annotation_id", "created_at", "updated_at", "lead_time"}
_NOT_ANNOTATED = "tasks with no annotation"

Fields = dict[str, Any]


def is_full_export(table: Table) -> bool:
    """The sign is a task's `data` beside its `annotations`."""
    keys = list(map(header_key, table.names or []))
    if "data" not in keys or "annotations" not in keys or not table.sample:
        return False
    return isinstance(table.sample[0][keys.index("data")], dict)


def is_flat_export(table: Table) -> bool:
    """JSON-MIN and CSV have a row for each annotation, with its id and its annotator."""
    return {"annotation_id", "annotator"} <= set(map(header_key, table.names or []))


def read_full_export(table: Table, labelled: bool, skipped: Counter[str]) -> Objects:
    """A row for each task: its data, and a column for each control that was annotated."""
    rows = []
    controls: dict[str, None] = {}
    for row in table.with_all_columns().rows(skipped):
        task = row.fields or {}
        results = _results(task, skipped) if labelled else {}
        if results is not None:
            controls |= dict.fromkeys(results)
            data = task.get("data")
            rows.append((row.number, (data if isinstance(data, dict) else {}) | results))
    return _as_table(table, rows, list(controls))


def _results(task: Any, skipped: Counter[str]) -> Fields | None:
    """From each control's name to its value, in the annotation that is marked as ground truth, or else the last."""
    given = _objects(task.get("annotations"))
    annotations = [annotation for annotation in given if not annotation.get("was_cancelled")]
    skipped["cancelled annotations"] += len(given) - len(annotations)
    if not annotations:
        skipped[_NOT_ANNOTATED] += not given
        return None
    skipped["further annotations of a task (its ground truth is used, or else its last)"] += len(annotations) - 1
    chosen = next((annotation for annotation in annotations if annotation.get("ground_truth")), annotations[-1])

    results: Fields = {}
    for result in _objects(chosen.get("result")):
        control, kind, value = str(result.get("from_name")), result.get("type"), result.get("value")
        if not isinstance(value, dict):
            skipped[f"results of the type {kind}"] += 1
        elif kind == "labels":
            results.setdefault(control, []).append(value)
        elif kind in ("choices", "taxonomy", "rating", "number") and "start" not in value:
            results[control] = _value(value)
        else:
            skipped[f"results of the type {kind}"] += 1
    return results


def _objects(value: Any) -> list[Fields]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def read_flat_export(table: Table, skipped: Counter[str]) -> Objects:
    table = table.with_all_columns()
    names = [name.strip() for name in table.names or []]
    annotation_id = list(map(header_key, names)).index("annotation_id")
    rows = []
    for row in table.rows(skipped, others=() if isinstance(table, Objects) else [table.width - 1]):
        if as_text(row.cells[annotation_id]).strip():
            cells = zip(names, row.cells, strict=False)
            rows.append((row.number, {n: _value(cell) for n, cell in cells if header_key(n) not in _BOOKKEEPING}))
        else:
            skipped[_NOT_ANNOTATED] += 1
    return _as_table(table, rows, [])


def _value(cell: Any) -> Any:
    """Unwraps `{"choices": [...]}`, `{"rating": 4}` and their like. Any other cell stays as it is."""
    value = structured(cell)
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if not isinstance(value, dict):
        return cell
    if isinstance(value.get("taxonomy"), list):
        return [" > ".join(map(str, path)) if isinstance(path, list) else path for path in value["taxonomy"]]
    return next((value[key] for key in ("choices", "rating", "number") if key in value), cell)


def _as_table(table: Table, rows: list[tuple[int, Fields]], controls: list[str]) -> Objects:
    """Evens out the rows: a control that was left empty has no key, and a single choice may be no list."""
    names = dict.fromkeys(name for _, fields in rows for name in fields)
    with_lists = {name for _, fields in rows for name, cell in fields.items() if isinstance(cell, list)}
    for _, fields in rows:
        for name in names:
            cell = fields.setdefault(name, None)
            if name in with_lists and not isinstance(cell, list):
                fields[name] = [cell] if as_text(cell) else []
    export = Objects.open(table.name, "Label Studio", table.unit, partial(iter, rows))
    return replace(export, annotated=controls)
