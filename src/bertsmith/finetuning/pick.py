"""`pick`: the unlabelled rows that are most worth labelling, because they are unsure and unlike each other.

One pass keeps the least sure rows. Those are clustered by their embeddings, and each cluster gives its most central
row (Zhdanov, 2019). So time is linear in the pool, and memory does not grow with it.
"""

import warnings
from collections.abc import Iterable, Iterator
from heapq import heappush, heappushpop, nlargest
from itertools import islice, tee
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from bertsmith.data.cells import as_text
from bertsmith.data.columns import Columns
from bertsmith.data.headers import LABELS, PREDICTED, header_key
from bertsmith.data.predictions import PredictionFile, as_cell, save_records
from bertsmith.data.table import Row, Table
from bertsmith.data.texts import open_inputs
from bertsmith.errors import InputError, check_range
from bertsmith.files.paths import protecting_inputs
from bertsmith.inference.loaded import LoadedModel
from bertsmith.inputs import inputs_in_memory, is_path_or_frame, text_and_pair
from bertsmith.labels import ColumnSchema, Example, typed_labels, with_typed_labels
from bertsmith.notes import Counts, Event, counted, note, option, quietly, warn_counts
from bertsmith.options import AnyPath, PickOptions, ReadOptions
from bertsmith.results import PickedRow
from bertsmith.task_table import gives_embeddings
from bertsmith.tasks.embed import unit
from bertsmith.tasks.predictor import PLAIN
from bertsmith.text.tokenizer import CountingTokenizer, check_readable
from bertsmith.training.split import Seen, row_hashes

_TASKS = ("classify", "multilabel")
_MAX_ROWS = 2000
_CANDIDATES_PER_ROW = 10
_MIN_SAMPLE = 2000  # of the pool, for a model that has no labels to be unsure of
_ROWS_AT_ONCE = 4096
_LABELLED = Event("labelled", "Left out {counted} that already had a label.")
_TRAINED_ON = Event("trained_on", "Left out {counted} that the model was trained on.")
_NO_TEXT = Event("no_text", "Left out {counted} with a blank or unreadable text.")


class _Row(NamedTuple):
    number: int
    texts: tuple[str, ...]
    key: int = 0  # equal for near-duplicates


class _Candidate(NamedTuple):
    doubt: float  # from 0 to 1
    key: int  # which also breaks ties, as if at random
    row: _Row
    prediction: dict[str, Any]


@protecting_inputs()
def pick(model: LoadedModel, options: PickOptions) -> list[PickedRow]:
    check_range(option("rows"), options.rows, 1, _MAX_ROWS)
    head = model.head.settings if model.head and not gives_embeddings(model.head.settings.task) else None
    if head and head.task not in _TASKS:
        takes = f"pick takes a model for {' or '.join(_TASKS)}, or an encoder"
        raise InputError(f"{takes}, and {model.bert.name} is for {head.task}.")
    embedder = model.embedder(PLAIN)
    schema = head.expected if head else ColumnSchema("classify")
    path = None if options.output is None else _checked_sheet(options.output)

    left_out = Counts()
    rows = _new_rows(_read_pool(model, options, schema, left_out), Seen.by(model.record), left_out)
    if head:
        candidates = _least_sure(_predict(model, rows), _CANDIDATES_PER_ROW * options.rows)
    else:
        note(f"{model.bert.name} has no labels to be unsure of, so the rows are only unlike each other.")
        sample = max(_MIN_SAMPLE, _CANDIDATES_PER_ROW * options.rows)
        candidates = _least_sure(_without_predictions(model, rows, left_out), sample)
    warn_counts(left_out)
    if not candidates:
        advice = f" To ignore the labels, pass {option('label_column', '')}." if left_out[_LABELLED] else ""
        raise InputError(f"No row is left to pick.{advice}")

    if len(candidates) > options.rows:
        with quietly():
            vectors = np.stack(list(model.engine.predict((each.row.texts for each in candidates), embedder)))
        doubts = np.array([candidate.doubt for candidate in candidates])
        candidates = [candidates[index] for index in _central_rows(unit(vectors), doubts, options.rows)]
    values = typed_labels(head.labels, head.label_type) if head else {}
    picked = [_describe(candidate, values) for candidate in candidates]
    if path:
        _save(picked, schema, path)
    return picked


def _read_pool(model: LoadedModel, options: PickOptions, schema: ColumnSchema, left_out: Counts) -> Iterator[_Row]:
    """Yields the rows that have no label."""
    if not is_path_or_frame(options.inputs):
        for number, given in enumerate(inputs_in_memory(options.inputs)):
            yield _Row(number, tuple(text_and_pair(given)))
        return
    file = open_inputs(options.inputs, options.reading, schema)
    check_readable(model.tokenizer, map(text_and_pair, file.quietly()), str(file.path), model.bert.name)
    column = _label_column(file.data, options.reading, schema) if isinstance(file.data, Table) else None
    for number, (row, given) in enumerate(file.rows(left_out)):
        if column not in file.roles.texts and _has_label(row, column):
            left_out[_LABELLED] += 1
        else:
            yield _Row(number, tuple(text_and_pair(given)))


def _label_column(table: Table, options: ReadOptions, schema: ColumnSchema) -> int | None:
    if options.label_header is not None:
        return Columns(table).find(options.label_header).index if options.label_header else None
    named = Columns(table).first_named([header_key(_sheet_names(schema)["label"]), *LABELS])
    return named.index if named else None


def _has_label(row: Row, column: int | None) -> bool:
    return column is not None and column < len(row.cells) and bool(as_text(row.cells[column]).strip())


def _new_rows(rows: Iterator[_Row], seen: Seen, left_out: Counts) -> Iterator[_Row]:
    while batch := list(islice(rows, _ROWS_AT_ONCE)):
        keys = row_hashes(row.texts for row in batch).tolist()
        is_seen = seen.contains([Example(row.texts, None) for row in batch])
        left_out[_TRAINED_ON] += int(is_seen.sum())
        yield from (row._replace(key=key) for row, key, old in zip(batch, keys, is_seen, strict=True) if not old)


def _predict(model: LoadedModel, rows: Iterator[_Row]) -> Iterator[_Candidate]:
    """Doubt is by the margin: between the two best classes, or between yes and no for the least sure label."""
    asked, kept = tee(rows)
    for prediction, row in zip(model.engine.predict((row.texts for row in asked), model.task()), kept, strict=True):
        if "reason" in prediction:
            continue
        scores = prediction["scores"]
        if "labels" in prediction:
            name = min(scores, key=lambda name: abs(scores[name] - 0.5))
            margin, prediction["score"] = abs(2 * scores[name] - 1), scores[name]
        else:
            first, second = nlargest(2, scores.values())
            margin = first - second
        yield _Candidate(1 - margin, row.key, row, prediction | {"scores": {}})


def _without_predictions(model: LoadedModel, rows: Iterator[_Row], left_out: Counts) -> Iterator[_Candidate]:
    tokenizer = CountingTokenizer(model.tokenizer)
    for row in tokenizer.read_ahead(rows, lambda row: row.texts):
        if any(map(tokenizer.why_unreadable, row.texts)):
            left_out[_NO_TEXT] += 1
        else:
            yield _Candidate(1, row.key, row, {"label": None, "score": None})


def _least_sure(candidates: Iterable[_Candidate], count: int) -> list[_Candidate]:
    """The least sure comes first. Of near-duplicates, only one is kept."""
    heap: list[_Candidate] = []
    keys: set[int] = set()
    for candidate in candidates:
        if candidate.key in keys:
            continue
        keys.add(candidate.key)
        if len(heap) < count:
            heappush(heap, candidate)
        else:
            keys.remove(heappushpop(heap, candidate).key)
    return sorted(heap, reverse=True)


def _central_rows(vectors: np.ndarray, doubts: np.ndarray, count: int) -> list[int]:
    """Returns the row nearest to each cluster's centre, starting with the cluster that holds the most doubt."""
    from sklearn.cluster import KMeans
    from sklearn.exceptions import ConvergenceWarning

    weights = doubts + 1e-6  # a model may be certain of every row
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # of fewer clusters than were asked
        means = KMeans(count, n_init=1, max_iter=20, random_state=0).fit(vectors, sample_weight=weights)
    clusters = means.labels_
    distances = np.linalg.norm(vectors - means.cluster_centers_[clusters], axis=1)
    order = np.lexsort((distances, clusters, -np.bincount(clusters, weights)[clusters]))
    is_central = np.diff(clusters[order], prepend=-1) != 0
    return [*order[is_central].tolist(), *np.sort(order[~is_central]).tolist()][:count]


def _describe(candidate: _Candidate, label_values: dict[str, Any]) -> PickedRow:
    row, prediction = candidate.row, candidate.prediction
    if label_values:
        prediction = with_typed_labels(prediction, label_values)
    texts = dict(zip(("text", "pair"), map(str, row.texts), strict=False))
    label = prediction["labels" if "labels" in prediction else "label"]
    return cast(PickedRow, {"row": row.number, **texts, "label": label, "score": prediction["score"]})


# The sheet to fill in.


def _sheet_names(schema: ColumnSchema) -> dict[str, str]:
    """The headers of the model's training file, so that `finetune` reads both files with the same options."""
    names = {"text": "text", "pair": "pair", "label": "label"}
    if not schema.width and schema.label and len(schema.texts) == schema.sides:
        names |= dict(zip(("text", "pair"), schema.texts, strict=False)) | {"label": schema.label}
    return names


def _checked_sheet(output: AnyPath) -> Path:
    """A person may have typed labels anywhere in an earlier sheet."""
    path = PredictionFile.for_records(output).path
    if path.is_file() and path.stat().st_size:
        raise InputError(f"{path} exists, and any labels in it would be lost. Give {option('output')} a new file.")
    return path


def _save(picked: list[PickedRow], schema: ColumnSchema, path: Path) -> None:
    names = _sheet_names(schema)
    records = []
    for row in cast(list[dict[str, Any]], picked):
        record = {"row_id": row["row"], **{names[key]: row[key] for key in ("text", "pair") if key in row}}
        record[names["label"]] = None
        if row["score"] is not None:
            guess = (
                as_cell("labels", list(map(str, row["label"]))) if isinstance(row["label"], list) else row["label"]
            )
            record |= {f"{PREDICTED}label": guess, f"{PREDICTED}score": round(row["score"], 4)}
        records.append(record)
    save_records(records, path)
    note(f"Fill in the column {names['label']} of these {counted(len(picked), 'row')}, and give it to `finetune`.")
