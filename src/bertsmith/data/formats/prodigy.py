"""Prodigy's exports, in which each row's `answer` accepts, rejects or ignores the annotation beside it."""

from collections import defaultdict
from typing import Any

from bertsmith.data.cells import as_text, fraction
from bertsmith.data.table import Records, Table
from bertsmith.errors import InputError
from bertsmith.notes import counted, warn

_ANSWERS = {"accept", "reject", "ignore"}


def read(table: Table, labelled: bool) -> Table | None:
    tasks: list[Any] = [row.fields or {} for row in table.sample]
    answers = {as_text(task.get("answer")) for task in tasks} - {""} if labelled else set()
    if not answers or not answers <= _ANSWERS:
        return None
    key = next((key for key in ("accept", "label", "spans") if any(task.get(key) for task in tasks)), "label")
    if key == "spans" and fraction(map(_judges_one_span, tasks)) > 0.5:
        problem = "each row judges one suggested span, as `ner.teach` asks, so its other entities are not marked."
        raise InputError(f"{table.name}: {problem} Complete them with `ner.silver-to-gold`.")
    if key == "label" and len({as_text(task.get(key)) for task in tasks}) == 1:
        labels: list[Any] = [None if task.get("answer") == "ignore" else task.get("answer") for task in tasks]
    else:
        labels = _accepted(tasks, key)
    if left_out := labels.count(None):
        warn(f"{table.name} has {counted(left_out, 'annotation')} that Prodigy has as rejected or ignored.")
    rows = zip(table.sample, tasks, labels, strict=True)
    numbered = [(row.number, {"text": task.get("text"), key: label}) for row, task, label in rows]
    return Records.like(table, "Prodigy", numbered, annotated=[key], fields_used="")


def _judges_one_span(task: Any) -> bool:
    spans = task.get("spans") or []
    return task.get("_view_id") == "ner" or (len(spans) == 1 and '"score"' in as_text(spans))


def _accepted(tasks: list[Any], key: str) -> list[Any]:
    """Labels and spans may be judged one at a time, so a row gets all that were accepted for its text."""
    by_text: dict[str, dict[str, Any]] = defaultdict(dict)
    for task in tasks:
        items = [task[key]] if key == "label" and task.get(key) else task.get(key) or []
        for item in items if task.get("answer") == "accept" else ():
            if not isinstance(item, dict) or item.get("answer", "accept") == "accept":
                place = [item.get(name) for name in ("start", "end", "label")] if isinstance(item, dict) else item
                by_text[as_text(task.get("text"))][as_text(place)] = item
    accepted = {text: list(items.values()) for text, items in by_text.items()}
    return [accepted.get(as_text(own.get("text")), []) if own.get("answer") == "accept" else None for own in tasks]
