"""Reading the data of `finetune`, and showing what was understood. It imports no torch, so a dry run is quick."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from bertsmith.corpus.split import held_out_share
from bertsmith.data.files import Paths
from bertsmith.data.frames import readable_twice
from bertsmith.data.labelled import Dataset, Rows, is_for_search, read_beir, read_dataset
from bertsmith.data.labels.examples import KnownLabels
from bertsmith.data.options import ReadOptions
from bertsmith.data.retrieval.beir import BeirFolder
from bertsmith.data.retrieval.finding import holds_queries_and_documents
from bertsmith.data.retrieval.judgements import Judgements, read_judgements
from bertsmith.data.tables.roles import ColumnSchema
from bertsmith.disk.model_files import ModelFiles
from bertsmith.disk.paths import AnyPath
from bertsmith.errors import InputError, check_range
from bertsmith.notes import note
from bertsmith.store.record import read_record
from bertsmith.task_table import TASKS

MAX_NEGATIVES = 100


def read_training_data(
    data: Paths | Rows | None,
    rows: Rows | None,
    reading: ReadOptions,
    task: str | None,
    model: AnyPath | None,
    negatives: int | None = None,
) -> Dataset:
    """Queries with their documents train a sentence encoder, or with the task classify a reranker."""
    if negatives is not None:
        check_range("--negatives", negatives, 0, MAX_NEGATIVES)
    data, rows = readable_twice(data), readable_twice(rows)
    schema = _schema_for(task, model)
    beir = BeirFolder.find(data) if rows is None and schema.task in (None, "similarity", "classify") else None
    if beir:
        dataset = read_beir(beir, reading)
    elif schema.task == "classify" and (negatives is not None or holds_queries_and_documents(data, rows, reading)):
        dataset = read_dataset(data, rows, reading, ColumnSchema("similarity"))
    else:
        dataset = read_dataset(data, rows, reading, schema, KnownLabels(model_tags=partial(_tags_of, model)))

    if not is_for_search(dataset):
        if negatives is not None:
            raise InputError(f"--negatives is for pairs of a query and its answer, and {dataset.name} has labels.")
        return dataset
    if schema.task == "classify":
        note("These are queries and their documents, so the task classify trains a reranker.")
        return replace(dataset, task="classify", layout=ColumnSchema("classify", sides=2))
    return dataset


def read_search_validation(data: Dataset, valid: Any, reading: ReadOptions) -> Dataset | Judgements | None:
    """What --valid names, or else a BEIR folder's dev split. None if queries are to be held out."""
    if valid is None:
        dev = data.beir.split("dev") if data.beir else None
        return (
            read_judgements(data.beir, dev, reading) if data.beir and dev and not dev.samefile(data.name) else None
        )
    if held_out_share(valid) is not None:
        return None
    valid = readable_twice(valid)
    if beir := BeirFolder.find(valid):
        return read_judgements(beir, beir.judgements_file("dev"), reading)
    pairs = read_dataset(valid, None, reading, replace(data.layout, task="similarity"))
    if not is_for_search(pairs):
        raise InputError(f"{pairs.name} has scores, and the training data has none. Give --valid bare pairs.")
    return pairs


def _schema_for(task: str | None, model: AnyPath | None) -> ColumnSchema:
    """A file that has the headers of the starting model's training file is read by them."""
    record = None
    with suppress(InputError):  # a dry run needs no model
        record = read_record(ModelFiles.locate(model)) if model else None
    layout = record.settings.get("head", {}).get("layout", {}) if record else {}
    if layout.get("width") or not layout.get("label") or task not in (None, layout.get("task")):
        return ColumnSchema(task)
    return ColumnSchema(task, texts=layout.get("texts", ()), label=layout["label"])


def _tags_of(model: AnyPath | None) -> list[str]:
    """Those of a tagger, from its config alone."""
    config = {} if model is None else ModelFiles.locate(model).settings("config.json")
    names = config.get("id2label")
    if TASKS["tag"].class_suffix not in str(config.get("architectures")) or not isinstance(names, dict):
        return []
    return [str(names.get(str(number))) for number in range(len(names))]
