"""Scoring a model on data."""

from dataclasses import replace
from functools import partial
from typing import Any, cast

from bertsmith.corpus.parts import CorpusPart
from bertsmith.corpus.token_cache import prepare
from bertsmith.data.labelled import Rows, read_dataset
from bertsmith.data.labels.examples import KnownLabels
from bertsmith.data.options import ReadOptions
from bertsmith.data.sources import Paths, Texts, open_source
from bertsmith.errors import InputError
from bertsmith.inference.engine import Engine
from bertsmith.notes import counted, note, warn
from bertsmith.results import Evaluation
from bertsmith.runs.labelled_data import check_labels, numbered_like
from bertsmith.store.folder import MASKED_WORD
from bertsmith.store.head import Head
from bertsmith.store.sbert.settings import refuse_setfit
from bertsmith.task_table import gives_embeddings
from bertsmith.tasks.objectives.pretraining import Scorer
from bertsmith.tasks.table import task_of
from bertsmith.tasks.text_options import TextOptions
from bertsmith.workflows.loaded import LoadedModel


def evaluate_model(
    model: LoadedModel,
    data: Paths | Rows | None,
    texts: Texts | None,
    rows: Rows | None,
    reading: ReadOptions,
    options: TextOptions,
) -> Evaluation:
    if model._head is None and rows is None and reading.label_column is None:
        options.refuse("fill")
        return _evaluate_pretraining(model, data, texts, reading)
    if model._head is None:
        raise InputError(f"{model._bert.name} has no head for labels. Train one with `bertsmith finetune`.")
    settings = model._head.settings
    if texts is not None:
        raise InputError(f"The task {settings.task} is scored on labelled data. Give files or rows=.")
    known = KnownLabels(settings.labels, model_tags=partial(list, settings.labels))
    try:
        labelled = read_dataset(data, rows, reading, settings.expected, known)
    except InputError:
        if gives_embeddings(settings.task):
            refuse_setfit(model._files)
        raise
    if model._record is None:
        settings = numbered_like(labelled, settings)
    task = task_of(replace(model._bert, head=Head(settings, model._head.network))).with_options(options)
    labelled = task.normalised(labelled, settings.labels)
    check_labels(labelled, settings, model._bert.name)
    report = task.evaluate(labelled.examples, Engine(model._bert, model._hardware, "row").ask)
    for warning in report["warnings"]:
        warn(warning)
    return cast(Evaluation, {"task": settings.name, "rows": len(labelled.examples)} | report)


def _evaluate_pretraining(model: LoadedModel, data: Any, texts: Texts | None, reading: ReadOptions) -> Evaluation:
    model._bert.require(MASKED_WORD)
    corpus = prepare(open_source(data, texts, reading), model.tokenizer)
    note(f"Scoring {counted(len(corpus.tokens), 'token')}.")
    metrics = Scorer(model._bert, model._hardware)(CorpusPart.whole(corpus))
    return {"task": "fill", "rows": corpus.documents, "metrics": metrics}
