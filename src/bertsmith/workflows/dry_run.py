"""What `finetune` would train on."""

from dataclasses import replace
from typing import Any

from bertsmith.corpus.split import held_out_share
from bertsmith.data.files import Paths
from bertsmith.data.frames import readable_twice
from bertsmith.data.labelled import Dataset, Rows, is_for_search, judgements_of, read_dataset
from bertsmith.data.labels.examples import KnownLabels
from bertsmith.data.labels.values import in_order, spellings
from bertsmith.data.options import ReadOptions
from bertsmith.data.preview import as_understood, label_names
from bertsmith.data.splits import training_and_validation
from bertsmith.disk.paths import AnyPath
from bertsmith.errors import check_choice
from bertsmith.notes import note
from bertsmith.results import DryRun
from bertsmith.runs.training_data import read_search_validation, read_training_data
from bertsmith.task_table import TASKS

_EXAMPLES = 5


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

    examples = [as_understood(dataset, example) for example in dataset.examples[:_EXAMPLES]]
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
    from bertsmith.disk.model_files import ModelFiles
    from bertsmith.runs.negatives import with_mined_negatives
    from bertsmith.runtime.hardware import Hardware
    from bertsmith.store.folder import read_model

    start, _ = read_model(ModelFiles.locate(model), to_train=True)
    hardware = Hardware.choose(None, "auto")
    mined = with_mined_negatives(judgements_of(dataset), dataset.task, negatives, start, hardware, first=_EXAMPLES)
    by_query = {query.text: query.negatives for query in mined.queries}
    shown = {texts: tuple(mined.documents.texts(by_query[texts[0]])) for texts, _ in dataset.examples[:_EXAMPLES]}
    return replace(dataset, negatives=shown)
