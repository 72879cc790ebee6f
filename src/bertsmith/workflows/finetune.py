"""From labelled rows to a model for their task."""

import os
from collections.abc import Sequence
from typing import Any

from bertsmith.data.frames import readable_twice
from bertsmith.data.labelled import Rows, is_for_search
from bertsmith.data.options import ColumnNames, ReadOptions
from bertsmith.data.sources import Paths
from bertsmith.data.splits import training_and_validation
from bertsmith.disk.paths import AnyPath
from bertsmith.errors import InputError, check_choice
from bertsmith.runs.finetuning import FinetuneJob
from bertsmith.runs.run import train
from bertsmith.runs.search_training import SearchJob
from bertsmith.runs.task_job import TaskJob
from bertsmith.runs.training_data import read_training_data
from bertsmith.runs.tuning import TuningOptions
from bertsmith.runtime.hardware import Hardware
from bertsmith.task_table import TASKS
from bertsmith.workflows.dry_run import preview
from bertsmith.workflows.loaded import files_of
from bertsmith.workflows.model import Model


def finetune(
    data: Paths | Rows | None = None,
    output: AnyPath | None = None,
    *,
    rows: Rows | None = None,
    model: AnyPath | Model | None = None,
    task: str | None = None,
    freeze: bool = False,
    dry_run: bool = False,
    negatives: int | None = None,
    balance: float | None = None,
    text_column: ColumnNames | None = None,
    label_column: str | int | None = None,
    labels: Sequence[str] | str | None = None,
    header: bool | None = None,
    format: str | None = None,
    sheet: str | int | None = None,
    encoding: str | None = None,
    encoding_errors: str = "strict",
    time: str | float | None = None,
    tokens: str | float | None = None,
    steps: int | None = None,
    epochs: float | None = None,
    valid: Paths | Rows | float | None = None,
    max_length: int | None = None,
    batch_tokens: int | None = None,
    lr: float | None = None,
    seed: int = 0,
    overwrite: bool = False,
    device: str | None = None,
    precision: str = "auto",
) -> Model | Any:
    """Teaches a model a task from labelled data. The same call resumes its run.

    Args:
        data: A file, a folder, a list of files, a BEIR folder, or a data frame.
        output: The folder to save the model in.
        rows: Dicts, tuples or a data frame, in place of `data`.
        model: The model to start from: a folder, a name on the Hugging Face hub, or a `Model`.
        task: "classify", "multilabel", "regress", "tag", "qa", "choice" or "similarity". Inferred by default.
        freeze: Keep the encoder fixed, and learn a mix of its layers.
        dry_run: Read the data and return what was understood. It needs no `output` or `model`, and trains nothing.
        negatives: For queries and their documents: how many hard negatives to mine for each query.
        balance: From 0, which keeps the labels' frequencies, to 1, which evens them out. Chosen by default.
        text_column: A table's column of texts, by header or by number from 1, or a list of two for pairs.
        label_column: The column of labels.
        labels: The names of labels that the data gives as numbers, in the order of those numbers.
        header: Whether a table's first row names its columns.
        format: The files' format, such as "text", "csv" or "jsonl". It is inferred by default, as are the columns.
        sheet: The sheet of a workbook that has several, by name or by number from 1.
        encoding: The files' encoding, UTF-8 by default.
        encoding_errors: "strict" refuses a byte that the encoding cannot read, and "replace" gives U+FFFD.
        time: A budget of training time, in seconds or as "90s", "10m" or "2h". Give one budget at most.
        tokens: A budget in tokens, such as 3_000_000 or "3M".
        steps: A budget in updates of the weights.
        epochs: A budget in passes over the data. By default, what suits the data and the model.
        valid: The files or rows that pick the best epoch, or the share to hold out for that, such as 0.2.
        max_length: The tokens in one window. A longer text is read in several.
        batch_tokens: The tokens in one step.
        lr: The peak learning rate.
        seed: The seed of all that is random.
        overwrite: Replace another model in `output`, once this run has finished.
        device: "cpu", "cuda", "cuda:1" or "mps". By default CUDA if there is one.
        precision: "fp32", "bf16" or "fp16". "auto" follows the hardware.

    Returns:
        The model of the best epoch, whose `run` has the metrics on the validation rows. With `dry_run`, a
        `bertsmith.results.DryRun`.

    Raises:
        InputError: For a mistake in a file, an argument or a model folder.
    """
    reading = ReadOptions.from_arguments(locals())
    if not isinstance(output, str | os.PathLike | None):
        raise InputError(
            "The second argument is the folder to save the model in. For texts and their labels, give "
            'finetune([{"text": text, "label": label} for text, label in zip(X, y)], "my-model", model=...).'
        )
    if dry_run:
        return preview(data, rows, valid, reading, task, None if model is None else files_of(model), negatives)
    if output is None or model is None:
        raise InputError("Give an output folder, and the model to start from.")
    if task is not None:
        check_choice("--task", task, TASKS)
    options = TuningOptions.from_arguments(locals())
    hardware = Hardware.for_training(device, precision)
    start = files_of(model)

    def read_job() -> TaskJob:
        files, scored = training_and_validation(readable_twice(data), readable_twice(valid))
        dataset = read_training_data(files, rows, reading, task, start, negatives)
        job_type = SearchJob if is_for_search(dataset) else FinetuneJob
        job = job_type.read(options, hardware, dataset, scored, reading, start)
        job.identify(files, scored, reading)
        return job

    return Model(train(read_job, output, hardware, overwrite, start), hardware)
