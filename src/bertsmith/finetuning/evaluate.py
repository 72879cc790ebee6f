"""`evaluate`: scoring a model on labelled rows. Queries go to `search`, and raw text to `pretraining`."""

from dataclasses import replace
from functools import partial
from typing import cast

from bertsmith.checkpoint.head import Head
from bertsmith.checkpoint.sbert import refuse_setfit
from bertsmith.data.dataset import read_dataset
from bertsmith.data.examples import KnownLabels
from bertsmith.data.files import without_training_split
from bertsmith.data.texts import open_source
from bertsmith.errors import InputError
from bertsmith.inference.loaded import LoadedModel
from bertsmith.inputs import reiterable
from bertsmith.labels import Dataset
from bertsmith.notes import option, warn
from bertsmith.options import EvaluateOptions
from bertsmith.pretraining.evaluate import evaluate_text
from bertsmith.report import verdict
from bertsmith.results import Evaluation
from bertsmith.search.data import as_search_data, read_beir
from bertsmith.search.evaluation import evaluate_search
from bertsmith.task_table import gives_embeddings
from bertsmith.tasks import lexical
from bertsmith.tasks.predictor import TextOptions
from bertsmith.tasks.rerankers import is_cross_encoder
from bertsmith.tasks.task import Task, task_of
from bertsmith.text.tokenizer import check_readable
from bertsmith.training.labels import check_labels, keys_and_classes, known_labels, with_numbers_as_labels
from bertsmith.training.split import ScoredRows, Seen, fold_rows
from bertsmith.training.task_training import cached_baseline, predict_examples

_LEXICAL_FOLDS = 5


def evaluate(model: LoadedModel, options: EvaluateOptions) -> Evaluation:
    data, rows = without_training_split(reiterable(options.data)), reiterable(options.rows)
    task = "classify" if is_cross_encoder(model.bert) else None
    if options.texts is None and rows is None and (queries := read_beir(data, options.reading, task, "test")):
        return evaluate_search(model, queries, options)

    if model.head is None:
        if rows is not None or options.label_column is not None:
            raise InputError(f"{model.bert.name} has no head for labels. Train one with `bertsmith finetune`.")
        _text_options(options).refuse("fill")
        return evaluate_text(
            model.bert, model.hardware, model.record, open_source(data, options.texts, options.reading)
        )

    head = model.head.settings
    if options.texts is not None:
        raise InputError(f"The task {head.task} is scored on labelled data. Give files or rows=.")
    known = KnownLabels(head.labels, model_tags=partial(list, head.labels))
    try:
        dataset = read_dataset(data, rows, options.reading, head.expected, known, takes_pairs=bool(task))
    except InputError:
        if gives_embeddings(head.task):
            refuse_setfit(model.files)
        raise
    if queries := as_search_data(dataset, task):
        return evaluate_search(model, queries, options)
    head = with_numbers_as_labels(head, dataset)
    renamed = replace(model.bert, head=Head(head, model.head.network))
    return _evaluate_labels(model, task_of(renamed, _text_options(options)), dataset)


def _text_options(options: EvaluateOptions) -> TextOptions:
    if options.document_prompt is not None:
        raise InputError(f"{option('document_prompt')} is for queries and their documents, and this data has none.")
    return TextOptions.of(options)


def _evaluate_labels(model: LoadedModel, task: Task, data: Dataset) -> Evaluation:
    head = task.settings
    data = task.normalize_labels(data, head.labels)
    check_labels(data, head, model.bert.name)
    check_readable(model.tokenizer, [example.texts for example in data.examples], data.name, model.bert.name)
    scored = ScoredRows.unseen(data.examples, Seen.by(model.record).with_known_dataset(data.examples), data.name)
    rows = scored.examples
    report = task.compute_metrics(rows, predict_examples(task, rows, model.hardware, "row"))
    for warning in report["warnings"]:
        warn(warning)

    # The lexical baseline is the one of the model's training rows, or else is cross-validated on these.
    if baseline := cached_baseline(task, model.record):
        report["lexical"] = baseline.score(task, rows)
    else:
        keys, classes = keys_and_classes(replace(data, examples=list(rows)))
        folds = fold_rows(keys, classes, _LEXICAL_FOLDS, seed=0, keeps_classes=False)
        if len(folds) > 1 and (metrics := lexical.cross_validate(task, rows, folds)):
            report |= {"lexical": metrics, "lexical_folds": len(folds)}

    report = cast(Evaluation, scored.describe({"task": head.task, **report}))
    report["verdict"] = verdict.of_evaluation(report, task.defaults.best_metric, known_labels(head))
    return report
