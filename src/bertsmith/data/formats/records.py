"""The formats whose rows are records with named fields: JSON, SQuAD, fastText, Parquet and Label Studio."""

import json
import re
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from bertsmith.data.cells import as_text, parse_nested
from bertsmith.data.files import numbered_lines, warn_file_counts
from bertsmith.data.headers import header_key
from bertsmith.data.table import Records, Table
from bertsmith.errors import InputError, require_extra
from bertsmith.files import lines
from bertsmith.notes import Counts, Event
from bertsmith.options import ReadOptions

Fields = dict[str, Any]

_FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__([^\s,]+)(?: ?,)?\s*")  # its own scripts leave a comma after it

_PARQUET_BATCH = 8  # few rows, because a value that is stored once may be in every row
_PARQUET_SEEK_BATCH = 1024
_MAX_ROW_BYTES = 4 * lines.MAX_ROW

# See https://labelstud.io/guide/export.
_BOOKKEEPING = {"id", "annotator", "annotation_id", "created_at", "updated_at", "lead_time"}
_NOT_ANNOTATED = Event("not_annotated", "Skipped {counted} with no annotation.", "task")
_CANCELLED = Event("cancelled", "Skipped {counted}.", "cancelled annotation")
_EXTRA = Event("extra_annotation", "Skipped {counted}, for a task's ground truth or its last.", "other annotation")
_UNSUPPORTED = Event("unsupported_result", "Skipped {counted} of the type {detail}.", "result")


def read_json_lines(path: Path, options: ReadOptions) -> Records:
    read = partial(lines.read_objects, path, options.codec, options.encoding_errors)
    return Records.open(str(path), "JSON Lines", "line", read, parse_row=lines.first_object)


def read_json(path: Path, options: ReadOptions) -> Records:
    """Reads an array of objects, an object that holds them, or the format of SQuAD and CMRC."""
    document = lines.read_document(path, options.codec, options.encoding_errors)
    articles = document.get("data") if isinstance(document, dict) else document
    first = articles[0] if isinstance(articles, list) and articles else None
    if options.format == "squad" or (isinstance(first, dict) and "paragraphs" in first):
        return Records.open(str(path), "SQuAD", "question", partial(enumerate, _squad_questions(document, path), 1))
    return Records.open(str(path), "JSON", "item", partial(enumerate, lines.json_rows(document, path), 1))


def _squad_questions(document: Any, path: Path) -> list[Fields]:
    rows: list[Fields] = []
    try:
        for article in document["data"] if isinstance(document, dict) else document:
            for paragraph in article["paragraphs"]:
                for qa in paragraph["qas"]:
                    row = {"id": qa.get("id"), "question": qa["question"], "context": paragraph["context"]}
                    if str(qa.get("is_impossible")).lower() == "true":
                        row["answers"] = []
                    elif "answers" in qa:
                        row["answers"] = qa["answers"]
                    rows.append(row)
    except (AttributeError, KeyError, TypeError) as error:
        fault = f"{error} is missing" if isinstance(error, KeyError) else "a part has the wrong type"
        raise InputError(
            f"{path}, question {len(rows) + 1}: {fault}. SQuAD's format is data, paragraphs, then context and qas."
        ) from None
    return rows


def is_fasttext(first_lines: list[str]) -> bool:
    """Whether most lines have a word that starts with `__label__`. A table may too, but under a header."""
    labelled = [bool(_FASTTEXT_LABEL.search(line)) for line in first_lines]
    has_header = not labelled[0] and "\t" in first_lines[0]
    return not has_header and 2 * sum(labelled) > len(first_lines)


def read_fasttext(path: Path, options: ReadOptions) -> Records:
    def read() -> Iterator[tuple[int, Fields]]:
        for number, line in numbered_lines(path, options):
            if line.strip():
                yield (
                    number,
                    {"text": _FASTTEXT_LABEL.sub("", line).strip(), "label": _FASTTEXT_LABEL.findall(line)},
                )

    return Records.open(str(path), "fastText", "line", read, fields_used="")


def import_pyarrow() -> Any:
    require_extra("parquet", "Parquet", "pyarrow")
    import pyarrow.parquet

    return pyarrow


def read_parquet(path: Path) -> Records:
    table = Records.open(str(path), "Parquet", "row", partial(_parquet_rows, path))
    return replace(table, label_names=_parquet_label_names(path), rows_at=partial(_parquet_rows_at, path))


def _parquet_rows(path: Path) -> Iterator[tuple[int, Fields]]:
    pyarrow = import_pyarrow()
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            # The limits are checked before anything is decompressed.
            if file.metadata.num_columns > lines.MAX_COLUMNS:
                raise lines.too_many_columns(str(path))
            for group in map(file.metadata.row_group, range(file.num_row_groups)):
                if group.total_byte_size > _MAX_ROW_BYTES * max(1, group.num_rows):
                    raise lines.row_too_long(str(path))
            batches = file.iter_batches(_PARQUET_BATCH, use_threads=False)
            for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
                if sum(len(cell) for cell in row.values() if isinstance(cell, str)) > lines.MAX_ROW:
                    raise lines.row_too_long(f"{path}, row {number}")
                yield number, row
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"Cannot read {path} as Parquet: {error}") from None


def _parquet_rows_at(path: Path, numbers: Iterable[int]) -> Iterator[Fields]:
    """The rows with these ascending numbers from 0. Only the row groups that have one are read."""
    wanted = deque(numbers)
    end = 0
    with import_pyarrow().parquet.ParquetFile(path) as file:
        for group in range(file.num_row_groups):
            start, end = end, end + file.metadata.row_group(group).num_rows
            batches = file.iter_batches(_PARQUET_SEEK_BATCH, [group])
            while wanted and wanted[0] < end:
                batch = next(batches)
                while wanted and wanted[0] < start + len(batch):
                    yield from batch.slice(wanted.popleft() - start, 1).to_pylist()
                start += len(batch)


def _parquet_label_names(path: Path) -> dict[str, list[str]]:
    """Hugging Face's `datasets` stores the names of numbered labels in the schema's metadata."""
    pyarrow = import_pyarrow()
    try:
        features = json.loads(pyarrow.parquet.read_schema(path).metadata[b"huggingface"])["info"]["features"]
        return {header_key(column): class_names(feature) for column, feature in features.items()}
    except (pyarrow.ArrowException, OSError, AttributeError, KeyError, TypeError, ValueError, RecursionError):
        return {}


def class_names(feature: Any) -> list[str]:
    """The names of a `datasets.ClassLabel`, alone or in a list, given as the object or as its JSON."""
    if isinstance(feature, list) and feature:
        return class_names(feature[0])
    fields = feature if isinstance(feature, dict) else getattr(feature, "__dict__", {})
    if "feature" in fields:
        return class_names(fields["feature"])
    return list(map(str, fields["names"])) if isinstance(fields.get("names"), list) else []


def is_label_studio(table: Table) -> bool:
    """The JSON export has each task's `data` beside its `annotations`."""
    if "data" not in table.keys or "annotations" not in table.keys or not table.sample:
        return False
    return isinstance(table.sample[0][table.keys.index("data")], dict)


def is_flat_label_studio(table: Table) -> bool:
    """The JSON-MIN and CSV exports have a row for each annotation, with its id and its annotator."""
    return {"annotation_id", "annotator"} <= set(table.keys)


def read_label_studio(table: Table, labelled: bool) -> Records:
    """A row for each task: its data, and a column for each control that was annotated."""
    rows = []
    controls: dict[str, None] = {}
    counts = Counts()
    for row in table.with_all_columns().rows(counts):
        task = row.fields or {}
        results = _annotation_results(task.get("annotations"), counts) if labelled else {}
        if results is not None:
            controls |= dict.fromkeys(results)
            data = task.get("data")
            rows.append((row.number, (data if isinstance(data, dict) else {}) | results))
    warn_file_counts(table.name, counts)
    return _label_studio_table(table, rows, list(controls))


def _annotation_results(annotations: Any, counts: Counts) -> Fields | None:
    """Each control's value, in the annotation that is marked as ground truth, or else the last."""
    given = _dicts_in(annotations)
    kept = [annotation for annotation in given if not annotation.get("was_cancelled")]
    counts[_NOT_ANNOTATED] += not given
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


def read_flat_label_studio(table: Table) -> Records:
    table = table.with_all_columns()
    names = [name.strip() for name in table.names or []]
    rows = []
    counts = Counts()
    for row in table.rows(counts, others=() if isinstance(table, Records) else [table.width - 1]):
        if as_text(row.cells[table.keys.index("annotation_id")]).strip():
            cells = zip(names, row.cells, strict=False)
            rows.append((row.number, {n: _unwrap(cell) for n, cell in cells if header_key(n) not in _BOOKKEEPING}))
        else:
            counts[_NOT_ANNOTATED] += 1
    warn_file_counts(table.name, counts)
    return _label_studio_table(table, rows, [])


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


def _label_studio_table(export: Table, rows: list[tuple[int, Fields]], controls: list[str]) -> Records:
    """Makes the rows alike: a control that was left empty has no key, and a single choice may not be a list."""
    names = dict.fromkeys(name for _, fields in rows for name in fields)
    with_lists = {name for _, fields in rows for name, cell in fields.items() if isinstance(cell, list)}
    for _, fields in rows:
        for name in names:
            cell = fields.setdefault(name, None)
            if name in with_lists and not isinstance(cell, list):
                fields[name] = [cell] if as_text(cell) else []
    return Records.open(export.name, "Label Studio", export.unit, partial(iter, rows), annotated=controls)
