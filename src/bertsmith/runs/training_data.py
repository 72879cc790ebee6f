"""Reading the data of `finetune`, and showing what was understood. It imports no torch, so a dry run is quick."""

from functools import partial

from bertsmith.data.files import Paths
from bertsmith.data.labelled import Dataset, Rows, read_dataset
from bertsmith.data.labels.examples import KnownLabels
from bertsmith.data.options import ReadOptions
from bertsmith.data.tables.roles import ColumnSchema
from bertsmith.disk.model_files import ModelFiles
from bertsmith.disk.paths import AnyPath
from bertsmith.notes import counted, warn
from bertsmith.task_table import TASKS


def read_training_data(
    data: Paths | Rows | None, rows: Rows | None, reading: ReadOptions, schema: ColumnSchema, model: AnyPath | None
) -> Dataset:
    dataset = read_dataset(data, rows, reading, schema, KnownLabels(model_tags=partial(_tags_of, model)))
    if dataset.negatives:
        negatives = counted(sum(map(len, dataset.negatives.values())), "negative")
        warn(f"The {negatives} are unused in training, where a pair's wrong answers are the others in its batch.")
    return dataset


def _tags_of(model: AnyPath | None) -> list[str]:
    """Those of a tagger, from its config alone."""
    config = {} if model is None else ModelFiles.locate(model).settings("config.json")
    names = config.get("id2label")
    if TASKS["tag"].class_suffix not in str(config.get("architectures")) or not isinstance(names, dict):
        return []
    return [str(names.get(str(number))) for number in range(len(names))]
