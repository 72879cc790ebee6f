"""What `finetune` would train on."""

import os
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from bertsmith.checkpoint.record import read_record
from bertsmith.data.dataset import example_as_dict, label_names, read_dataset
from bertsmith.data.examples import KnownLabels
from bertsmith.data.files import training_and_validation
from bertsmith.data.labelled import is_for_search, judgements_of, read_beir
from bertsmith.errors import InputError, check_choice, check_range
from bertsmith.files.model_files import ModelFiles
from bertsmith.inputs import readable_twice
from bertsmith.labels import ColumnSchema, Dataset, in_order, spellings
from bertsmith.notes import note
from bertsmith.options import AnyPath, FinetuneOptions, Paths, ReadOptions, Rows
from bertsmith.results import DryRun
from bertsmith.search.finding import holds_queries_and_documents
from bertsmith.search.judgements import BeirFolder, Judgements, read_judgements
from bertsmith.task_table import TASKS
from bertsmith.training.split import held_out_share

# Reading the data of `finetune`, and showing what was understood. It imports no torch, so a dry run is quick.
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


_EXAMPLES = 5


def dry_run(options: FinetuneOptions) -> DryRun:
    model = options.model
    if not isinstance(model, str | os.PathLike | None):
        model = model._unchanged_files()
    return preview(
        options.data, options.rows, options.valid, options.reading, options.task, model, options.negatives
    )


def preview(
    data: Paths | Rows | None,
    rows: Rows | None,
    valid: Any,
    reading: ReadOptions,
    task: str | None,
    model: AnyPath | None,
    negatives: int | None = None,
) -> DryRun:
    if task is not None:
        check_choice("--task", task, TASKS)
    data, valid = training_and_validation(readable_twice(data), valid)
    dataset = read_training_data(data, rows, reading, task, model, negatives)
    names = (name for example in dataset.examples for name in label_names(dataset, example))
    spelling = spellings(names, (), dataset.name)
    labels = in_order(set(spelling.values()))
    if is_for_search(dataset):
        read_search_validation(dataset, valid, reading)
        dataset = _with_some_negatives(dataset, model, negatives)
    elif valid is not None and held_out_share(valid) is None:
        read_dataset(valid, None, reading, dataset.layout, KnownLabels(labels))  # so that its mistakes show too

    examples = [example_as_dict(dataset, example) for example in dataset.examples[:_EXAMPLES]]
    for example in examples:
        for labelled in [example, *example.get("entities", [])]:
            if labelled.get("label") in spelling:
                labelled["label"] = spelling[labelled["label"]]
        if "labels" in example:
            example["labels"] = in_order({spelling[name] for name in example["labels"]})
    return {"task": dataset.task, "rows": len(dataset.examples), "labels": labels, "examples": examples}


def _with_some_negatives(dataset: Dataset, model: AnyPath | None, negatives: int | None) -> Dataset:
    """Mines for the examples that are shown. Only this loads the model."""
    if not negatives:
        return dataset
    if model is None:
        note("To see the negatives that would be mined, give --model too.")
        return dataset
    from bertsmith.checkpoint.folder import read_model
    from bertsmith.files.model_files import ModelFiles
    from bertsmith.runtime.hardware import Hardware
    from bertsmith.search.negatives import with_mined_negatives

    start, _ = read_model(ModelFiles.locate(model), to_train=True)
    hardware = Hardware.choose(None, "auto")
    mined = with_mined_negatives(judgements_of(dataset), dataset.task, negatives, start, hardware, first=_EXAMPLES)
    by_query = {query.text: query.negatives for query in mined.queries}
    shown = {texts: tuple(mined.documents.texts(by_query[texts[0]])) for texts, _ in dataset.examples[:_EXAMPLES]}
    return replace(dataset, negatives=shown)
