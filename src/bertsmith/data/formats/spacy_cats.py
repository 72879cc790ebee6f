"""spaCy's `cats`, which gives every label a 0 or a 1 (https://spacy.io/api/data-formats)."""

from typing import Any

from bertsmith.data.cells import parse_nested
from bertsmith.data.table import Records, Table
from bertsmith.errors import InputError
from bertsmith.notes import Counts


def read(table: Table, labelled: bool) -> Table | None:
    if not labelled or "cats" not in table.keys:
        return None
    column = table.keys.index("cats")
    rows = [(row, parse_nested(row.cells[column]) or {}) for row in table.rows(Counts()) if column < len(row.cells)]
    if not all(isinstance(cats, dict) for _, cats in rows):
        return None
    numbered: list[tuple[int, Any]] = []
    for row, cats in rows:
        if odd := [value for value in cats.values() if value not in (0, 1)]:
            raise InputError(f"{table.where(row)}: spaCy's cats are 0 or 1, and not {repr(odd[0])[:40]}.")
        names = [name for name, value in cats.items() if value] if cats else None
        numbered.append((row.number, dict(zip(table.keys, row.cells, strict=False)) | {"cats": names}))
    is_exclusive = all(fields["cats"] is None or len(fields["cats"]) == 1 for _, fields in numbered)
    task = "classify" if is_exclusive else "multilabel"
    return Records.like(table, "spaCy", numbered, annotated=["cats"], task=task)
