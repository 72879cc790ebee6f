"""Labelled rows, from files or from memory, with their labels in the form that their task needs."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from bertsmith.data.formats.prose import Prose
from bertsmith.data.frames import Frame, files_or_rows, table_in_memory
from bertsmith.data.labels.examples import Example, reader_for
from bertsmith.data.labels.tags import BIO
from bertsmith.data.opening import open_data_file
from bertsmith.data.options import ReadOptions
from bertsmith.data.sources import Paths, note_skipped
from bertsmith.data.tables.cells import as_text
from bertsmith.data.tables.roles import ColumnSchema, find_roles
from bertsmith.data.tables.table import Table
from bertsmith.data.tables.totals import FOOT_ROWS, looks_like_totals
from bertsmith.disk.paths import list_files
from bertsmith.disk.stamps import Stamp
from bertsmith.errors import InputError
from bertsmith.notes import counted, note, warn
from bertsmith.task_table import LabelKind, label_kind

Rows = Iterable[Mapping[str, Any] | Sequence[Any]] | Frame
# Taken from all over the file, which may be sorted by label.
_SAMPLE_ROWS = 1000


@dataclass(frozen=True)
class Dataset:
    name: str
    task: str
    examples: list[Example]
    layout: ColumnSchema  # what to expect of the next file
    scheme: str = BIO
    by_character: bool = False


def read_dataset(
    data: Paths | Rows | None, rows: Rows | None, options: ReadOptions, schema: ColumnSchema
) -> Dataset:
    if (data is None) == (rows is None):
        raise InputError("Give either files or rows=, and not both.")
    paths, rows = files_or_rows(data) if rows is None else (None, rows)
    if rows is not None:
        return _read_table(table_in_memory(rows), options, schema)
    parts: list[Dataset] = []
    for path in list_files(paths or []):
        known = parts[0].layout if parts else schema
        with Stamp.of(path).unchanged():
            parts.append(_read_table(_open_labelled(path, options, known), options, known))
    if not parts:
        raise InputError("Give at least one file.")
    if len({example.label is None for part in parts for example in part.examples[:1]}) > 1:
        raise InputError("Some of the files have scored pairs and some bare ones. Give files of one kind.")
    return replace(parts[0], examples=[example for part in parts for example in part.examples])


def _open_labelled(path: Path, options: ReadOptions, schema: ColumnSchema) -> Table:
    data = open_data_file(path, options, schema.task, schema.headers)
    if isinstance(data, Prose) and not options.format:
        # Labelled data is never mere text, whatever the file's name.
        format = "conll" if label_kind(schema.task) is LabelKind.ENTITIES else "csv"
        data = open_data_file(path, replace(options, format=format), schema.task, schema.headers)
    if isinstance(data, Prose):
        raise InputError(f"Plain text has no labels. Give {path} another --format.")
    if any(as_text(cells[0]).startswith("__label__") for cells in data.sample[:1]):
        raise InputError(f"{path} is in fastText's form. Save it as a table, with a column for the labels.")
    return data


def _read_table(table: Table, options: ReadOptions, schema: ColumnSchema) -> Dataset:
    everything = [row.cells for row in table.rows(Counter())]
    if not everything:
        raise InputError(f"{table.name} has no rows.")
    roles = find_roles(table, everything[:: -(-len(everything) // _SAMPLE_ROWS)], options, schema, labelled=True)
    del everything
    skipped: Counter[str] = Counter()
    rows = list(table.rows(skipped, roles.texts, roles.labels))
    reader, examples = reader_for(table, roles, rows, schema), []
    task = reader.roles.task or ""
    for row in rows:
        try:
            example = reader.read(row)
        except InputError as error:
            located = str(error).startswith(table.where(row))
            raise (error if located else InputError(f"{table.where(row)}: {error}")) from None
        if example is None:
            skipped["rows with no label"] += 1
        else:
            examples.append(example)
    note(f"Reading {table.name} as {roles.describe(table)}: {counted(len(examples), 'row')}, task {task}.")
    note_skipped(skipped)
    for row in (row for row in rows[-FOOT_ROWS:] if looks_like_totals(row.cells)):
        warn(
            f"{table.where(row)} looks like totals, but does not add up, so it is kept. Remove it if it is no data."
        )
    reader.remarks["rows with an empty text"] += sum(not example.texts[0].strip() for example in examples)
    for remark, count in (+reader.remarks).items():
        warn(f"In {table.name}, {remark}: {count:,}.")
    if not examples:
        raise InputError(f"{table.name} has no row with a label. Check --label-column.")
    layout = ColumnSchema(
        task,
        None if label_kind(task) is LabelKind.CHOICE else len(examples[0].texts),
        list(map(table.title_of, roles.texts)),
        table.title_of(roles.labels[0]) if len(roles.labels) == 1 else None,
        None if table.names else table.width,
        reader.first_choice,
    )
    return Dataset(table.name, task, examples, layout, reader.scheme, reader.by_character)
