"""doccano's zip of a project that shares no annotations: for each member a file, with every text in it."""

from typing import Any

from bertsmith.data.table import Records, Table
from bertsmith.errors import InputError
from bertsmith.notes import Counts


def merge(tables: list[Table]) -> Table | None:
    """Each text once, with the annotation of the members that have labelled it."""
    keys = tables[0].keys
    key = "entities" if "entities" in keys else "label"
    if not {"id", "text", "comments", key} <= set(keys) or any(table.keys != keys for table in tables):
        return None
    by_id: dict[str, dict[str, Any]] = {}
    for table in tables:
        for row in table.rows(Counts()):
            fields = dict(zip(table.keys, row.cells, strict=False))
            kept = by_id.setdefault(repr([fields.get("id"), fields.get("text")]), fields)
            if not kept.get(key):
                kept[key] = fields.get(key)
            elif fields.get(key) and _without_ids(fields[key]) != _without_ids(kept[key]):
                remedy = "Settle that in doccano, or give one member's file."
                raise InputError(f"{table.where(row)}: another member has labelled this text otherwise. {remedy}")
    return Records.like(tables[0], "doccano", list(enumerate(by_id.values(), 1)))


def _without_ids(labels: Any) -> Any:
    items = labels if isinstance(labels, list) else [labels]
    return sorted(repr(item | {"id": None} if isinstance(item, dict) else item) for item in items)
