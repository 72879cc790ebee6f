"""Scoring a model on data."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import cast

from bertsmith.checkpoint.head import Head
from bertsmith.checkpoint.sbert import refuse_setfit
from bertsmith.data.dataset import read_dataset
from bertsmith.data.examples import KnownLabels
from bertsmith.data.files import without_training_split
from bertsmith.data.labelled import is_for_search, judgements_of
from bertsmith.data.texts import open_source
from bertsmith.errors import InputError
from bertsmith.inference.engine import Engine
from bertsmith.inference.loaded import LoadedModel
from bertsmith.inputs import readable_twice
from bertsmith.labels import ColumnSchema, Dataset
from bertsmith.notes import note, warn
from bertsmith.options import Paths, ReadOptions, Rows, Texts
from bertsmith.pretraining.evaluate import evaluate_text
from bertsmith.report import verdict
from bertsmith.results import Evaluation
from bertsmith.search.evaluate import DEPTH, RankingTest
from bertsmith.search.finding import holds_queries_and_documents
from bertsmith.search.judgements import BeirFolder, Judgements, read_judgements
from bertsmith.search.relevance import is_cross_encoder, relevance_of
from bertsmith.search.run import search_encoder
from bertsmith.task_table import gives_embeddings
from bertsmith.tasks import lexical
from bertsmith.tasks.task import Report, Task, task_of
from bertsmith.tasks.text_options import TextOptions
from bertsmith.text.readability import check_readable
from bertsmith.training.fair_score import FairRows, Seen, kept_baseline
from bertsmith.training.labels import check_labels, keys_and_classes, numbered_like
from bertsmith.training.split import fold_rows

_RERANKED_OF_PAIRS = 10
_LEXICAL_FOLDS = 5


def evaluate_model(
    model: LoadedModel,
    data: Paths | Rows | None,
    texts: Texts | None,
    rows: Rows | None,
    reading: ReadOptions,
    options: TextOptions,
) -> Evaluation:
    data, rows = without_training_split(readable_twice(data)), readable_twice(rows)
    seen = Seen.by(model._record)
    if rows is None and texts is None and (beir := BeirFolder.find(data)):
        judgements = read_judgements(beir, beir.judgements_file("test"), reading)
        return _evaluate_ranking(model, judgements, seen, replace(options, query_only=True))
    if is_cross_encoder(model._bert) and holds_queries_and_documents(data, rows, reading):
        pairs = read_dataset(data, rows, reading, ColumnSchema("similarity"))
        return _evaluate_ranking(model, judgements_of(pairs), seen.recognising(pairs.examples), options)
    if model._head is None and rows is None and reading.label_header is None:
        options.refuse("fill")
        return evaluate_text(model._bert, model._hardware, model._record, open_source(data, texts, reading))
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
    if is_for_search(labelled):
        return _evaluate_ranking(model, judgements_of(labelled), seen.recognising(labelled.examples), options)
    options.refuse_document_prompt()
    if model._record is None:
        settings = numbered_like(labelled, settings)
    task = task_of(replace(model._bert, head=Head(settings, model._head.network))).with_options(options)
    labelled = task.normalised(labelled, settings.labels)
    check_labels(labelled, settings, model._bert.name)
    check_readable(
        model.tokenizer, [example.texts for example in labelled.examples], labelled.name, model._bert.name
    )
    fair = FairRows.of(labelled.examples, seen.recognising(labelled.examples), labelled.name)
    report = task.evaluate(fair.examples, Engine(model._bert, model._hardware, "row").ask)
    for warning in report["warnings"]:
        warn(warning)
    report |= _lexical_baseline(model, task, replace(labelled, examples=list(fair.examples)))
    return _with_verdict(fair.describe({"task": settings.task} | report), task.headline, settings.labels)


def _lexical_baseline(model: LoadedModel, task: Task, data: Dataset) -> Report:
    """As it was fitted on the model's training rows, or else cross-validated on these."""
    if baseline := kept_baseline(task, model._record):
        return {"lexical": baseline.score(task, data.examples)}
    folds = fold_rows(*keys_and_classes(data), _LEXICAL_FOLDS, seed=0, keeps_classes=False)
    metrics = lexical.cross_validate(task, data.examples, folds) if len(folds) > 1 else None
    return {"lexical": metrics, "lexical_folds": len(folds)} if metrics else {}


def _with_verdict(report: Report, headline: tuple[str, ...], labels: Sequence[str] = ()) -> Evaluation:
    return cast(Evaluation, report | {"verdict": verdict.of_evaluation(report, headline, labels)})


def _evaluate_ranking(model: LoadedModel, given: Judgements, seen: Seen, options: TextOptions) -> Evaluation:
    fair = FairRows.of_ranking(given, seen)
    judgements = fair.judgements or given
    test = RankingTest(judgements)
    if is_cross_encoder(model._bert):
        options.refuse_document_prompt()
        depth = _RERANKED_OF_PAIRS if judgements.from_pairs else DEPTH
        chosen = "its own texts and BM25's best others" if judgements.from_pairs else "BM25's best hits"
        note(f"For each query, the model reorders {depth} candidates: {chosen}.")
        ask = replace(model._engine, noun="pair").ask
        report = test.of_reranker(relevance_of(model._bert, options), ask, depth)
    else:
        encoder = search_encoder(model, options)
        ask = replace(model._engine, noun="text").ask
        blocks = None if judgements.from_pairs else model._indexer.index(judgements.documents, encoder).blocks()
        report = test.of_encoder(encoder, ask, blocks)
    for warning in report["warnings"]:
        warn(warning)
    task = model._head.settings.task if model._head and is_cross_encoder(model._bert) else "similarity"
    return _with_verdict(fair.describe({"task": task} | report), ())
