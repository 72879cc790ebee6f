"""`evaluate`: scoring a model on labelled rows. Queries go to `search`, and raw text to `pretraining`."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import cast

from bertsmith.checkpoint.head import Head
from bertsmith.checkpoint.sbert import refuse_setfit
from bertsmith.data.dataset import read_dataset
from bertsmith.data.examples import KnownLabels
from bertsmith.data.files import without_training_split
from bertsmith.data.predictions import PredictionFile, save_records
from bertsmith.data.texts import open_source
from bertsmith.errors import InputError
from bertsmith.files.paths import protecting_inputs
from bertsmith.finetuning.mistakes import CHANGE_COLUMNS, MISTAKE_COLUMNS, Answers
from bertsmith.inference.loaded import LoadedModel
from bertsmith.inputs import reiterable
from bertsmith.labels import Dataset, label_key
from bertsmith.notes import option, warn
from bertsmith.options import EvaluateOptions
from bertsmith.pretraining.evaluate import evaluate_text
from bertsmith.report import verdict
from bertsmith.results import Evaluation
from bertsmith.runtime.hardware import Hardware
from bertsmith.search.data import as_search_data, read_beir
from bertsmith.search.evaluation import evaluate_search
from bertsmith.task_table import gives_embeddings
from bertsmith.tasks import lexical
from bertsmith.tasks.metrics import paired_differences
from bertsmith.tasks.predictor import TextOptions
from bertsmith.tasks.rerankers import is_cross_encoder
from bertsmith.tasks.task import Task, task_of
from bertsmith.text.tokenizer import check_readable
from bertsmith.training.labels import check_labels, keys_and_classes, known_labels, with_numbers_as_labels
from bertsmith.training.split import ScoredRows, Seen, fold_rows, unseen_rows
from bertsmith.training.task_training import cached_baseline, predict_examples

_LEXICAL_FOLDS = 5


@protecting_inputs()
def evaluate(model: LoadedModel, options: EvaluateOptions, other: LoadedModel | None = None) -> Evaluation:
    """`other` is the model that `options.against` names."""
    output = None if options.output is None else PredictionFile.for_records(options.output).path
    data, rows = without_training_split(reiterable(options.data)), reiterable(options.rows)
    task = "classify" if is_cross_encoder(model.bert) else None
    if options.texts is None and rows is None and (queries := read_beir(data, options.reading, task, "test")):
        return evaluate_search(model, queries, options, other)

    if model.head is None:
        if rows is not None or options.label_column is not None:
            raise InputError(f"{model.bert.name} has no head for labels. Train one with `bertsmith finetune`.")
        if other or output:
            raise InputError(f"{option('against' if other else 'output')} is for a model that has a task to score.")
        _text_options(options).refuse("fill")
        return evaluate_text(
            model.bert, model.hardware, model.record, open_source(data, options.texts, options.reading)
        )

    head = model.head.settings
    if options.texts is not None:
        raise InputError(f"The task {head.task} is scored on labelled data. Give files or rows=.")
    known = KnownLabels(head.labels, model_tags=partial(list, head.labels))
    try:
        dataset = read_dataset(data, rows, options.reading, head.expected, known, bool(other or output), bool(task))
    except InputError:
        if gives_embeddings(head.task):
            refuse_setfit(model.files)
        raise
    if queries := as_search_data(dataset, task):
        return evaluate_search(model, queries, options, other)
    return _evaluate_labels([model, other] if other else [model], dataset, _text_options(options), output)


def _text_options(options: EvaluateOptions) -> TextOptions:
    if options.document_prompt is not None:
        raise InputError(f"{option('document_prompt')} is for queries and their documents, and this data has none.")
    return TextOptions.of(options)


def _task_for(model: LoadedModel, data: Dataset, options: TextOptions) -> tuple[Task, Dataset]:
    """Returns the model's task, and the data with the model's spelling of each label."""
    if model.head is None or model.head.settings.task != data.task:
        raise InputError(f"{model.bert.name} is not a model for the task {data.task}, so it cannot be compared.")
    head = with_numbers_as_labels(model.head.settings, data)
    task = task_of(replace(model.bert, head=Head(head, model.head.network)), options)
    data = task.normalize_labels(data, head.labels)
    check_labels(data, head, model.bert.name)
    check_readable(model.tokenizer, [example.texts for example in data.examples], data.name, model.bert.name)
    return task, data


def _evaluate_labels(
    models: list[LoadedModel], given: Dataset, options: TextOptions, output: Path | None
) -> Evaluation:
    """Scores the first model, on the rows that are new to all."""
    model = models[0]
    tasks = [_task_for(each, given, options) for each in models]
    task, data = tasks[0]
    head = task.settings
    seen = Seen.by_any((each.record for each in models), data.examples)
    new = unseen_rows(data.examples, seen, data.name)
    rows = [data.examples[row] for row in new]
    scored = ScoredRows(rows, seen.counted(len(data.examples) - len(rows)))

    def answers_of(task: Task, data: Dataset, hardware: Hardware) -> Answers:
        examples, places = [data.examples[row] for row in new], [data.places[row] for row in new]
        return Answers.collect(task, examples, places, predict_examples(task, examples, hardware, "row"))

    if len(models) == 1 and not output:
        report = task.compute_metrics(rows, predict_examples(task, rows, model.hardware, "row"))
    else:
        answers = answers_of(task, data, model.hardware)
        report = task.compute_metrics(rows, answers.predictions)
        if len(models) > 1:
            report |= _compare(answers, answers_of(*tasks[1], models[1].hardware), report, scored)
        if output and len(models) > 1:
            save_records(report["changed"], output, CHANGE_COLUMNS)
        elif output:
            save_records(answers.mistakes(), output, MISTAKE_COLUMNS)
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


def _compare(own: Answers, other: Answers, report: Evaluation, scored: ScoredRows) -> Evaluation:
    theirs = other.task.compute_metrics(other.examples, other.predictions)
    own_measure, other_measure = (each.task.measure(each.examples, each.predictions) for each in (own, other))
    comparison: Evaluation = {
        "against": {"name": other.task.model.name, "metrics": theirs["metrics"]},
        "difference": paired_differences(own_measure, other_measure, len(own.examples), scored.independent_rows),
        "changed": own.changes(other),
    }
    if theirs.get("labels"):
        comparison["against"]["labels"] = theirs["labels"]
        their_f1 = {label_key(label): metrics["f1"] for label, metrics in theirs["labels"].items()}
        comparison["label_differences"] = {
            label: metrics["f1"] - their_f1.get(label_key(label), 0) for label, metrics in report["labels"].items()
        }
    return comparison
