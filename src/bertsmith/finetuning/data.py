"""Reading the data of `finetune`, and the dry run that shows how it was read. A dry run imports no torch."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from bertsmith.checkpoint.record import read_record
from bertsmith.data.dataset import read_dataset
from bertsmith.data.examples import KnownLabels
from bertsmith.data.files import training_and_validation
from bertsmith.errors import InputError, check_choice, check_range
from bertsmith.files.model_files import ModelFiles
from bertsmith.inputs import reiterable
from bertsmith.labels import ColumnSchema, Dataset, Entity, Example, in_order, merge_label_variants
from bertsmith.notes import counted, note, option, shortened, warn
from bertsmith.options import AnyPath, FinetuneOptions, files_of
from bertsmith.report.examples import example_as_dict, label_names
from bertsmith.results import DryRun
from bertsmith.search.data import SearchData, as_search_data, read_beir, read_validation
from bertsmith.task_table import TASKS, LabelKind, label_kind
from bertsmith.training.split import validation_data

MAX_NEGATIVES = 100
_SHOWN_EXAMPLES = 5


def resolve_inputs(options: FinetuneOptions) -> FinetuneOptions:
    """Checks the options on the data, and sorts files that are named as splits into `data` and `valid`."""
    if options.task is not None:
        check_choice(option("task"), options.task, TASKS)
    if options.negatives is not None:
        check_range(option("negatives"), options.negatives, 0, MAX_NEGATIVES)
    if options.balance is not None and not (isinstance(options.balance, int | float) and 0 <= options.balance <= 1):
        raise InputError(f"{option('balance')} must be from 0 to 1, not {options.balance!r}.")
    data, valid = training_and_validation(reiterable(options.data), reiterable(options.valid))
    return replace(options, data=data, valid=valid, rows=reiterable(options.rows))


def read_training_data(options: FinetuneOptions) -> Dataset | SearchData:
    """Labelled rows, or queries with their documents."""
    data, task, reading = options.data, options.task, options.reading
    model = None if options.model is None else files_of(options.model)
    found: Dataset | SearchData | None = read_beir(data, reading, task) if options.rows is None else None
    if found is None:
        known = KnownLabels(model_tags=partial(_model_tags, model))
        has_queries = task == "classify" and options.negatives is not None
        schema = ColumnSchema("similarity") if has_queries else _expected_columns(task, model)
        dataset = read_dataset(data, options.rows, reading, schema, known, takes_pairs=task == "classify")
        found = as_search_data(dataset, task, options.negatives) or dataset
    if isinstance(found, SearchData) and found.for_reranker:
        note("These are queries and their documents, so the task classify trains a reranker.")
    return found


def _expected_columns(task: str | None, model: AnyPath | None) -> ColumnSchema:
    """A file that has the headers of the starting model's training file is read by them."""
    record = None
    with suppress(InputError):  # a dry run needs no model
        record = read_record(ModelFiles.locate(model)) if model else None
    layout = record.settings.get("head", {}).get("layout", {}) if record else {}
    if layout.get("width") or not layout.get("label") or task not in (None, layout.get("task")):
        return ColumnSchema(task)
    return ColumnSchema(
        task, **{key: layout[key] for key in ("texts", "label", "missing", "decimal") if key in layout}
    )


def _model_tags(model: AnyPath | None) -> list[str]:
    """A tagger's tags, from its config alone."""
    config = {} if model is None else ModelFiles.locate(model).settings("config.json")
    names = config.get("id2label")
    if TASKS["tag"].class_suffix not in str(config.get("architectures")) or not isinstance(names, dict):
        return []
    return [str(names.get(str(number))) for number in range(len(names))]


def dry_run(options: FinetuneOptions) -> DryRun:
    """The validation data is read too, so that its mistakes show."""
    options = resolve_inputs(options)
    data = read_training_data(options)
    if isinstance(data, SearchData):
        read_validation(data, options.valid, options.reading)
        return _preview(_with_mined_negatives(data, options))
    preview = _preview(data)
    if (valid := validation_data(options.valid)) is not None:
        read_dataset(valid, None, options.reading, data.layout, KnownLabels(preview["labels"]))
    return preview


def _preview(data: Dataset) -> DryRun:
    spelling = merge_label_variants(
        (name for example in data.examples for name in label_names(data, example)), (), data.name
    )
    _warn_of_conflicts(data, spelling)
    if label_kind(data.task) is LabelKind.ENTITIES:
        data = _without_overlaps(data)
    examples = [example_as_dict(data, example) for example in data.examples[:_SHOWN_EXAMPLES]]
    for example in examples:
        for labelled in [example, *example.get("entities", [])]:
            if labelled.get("label") in spelling:
                labelled["label"] = spelling[labelled["label"]]
        if "labels" in example:
            example["labels"] = in_order({spelling[name] for name in example["labels"]})
    labels = in_order(set(spelling.values()))
    return {"task": data.task, "rows": len(data.examples), "labels": labels, "examples": examples}


def _without_overlaps(data: Dataset) -> Dataset:
    """The entities that would train. Of two that overlap, that is the one that starts first, or the longer."""
    examples = []
    for texts, annotation in data.examples:
        kept: list[Entity] = []
        for entity in sorted(annotation.entities, key=lambda entity: (entity.start, -entity.end)):
            if not kept or entity.start >= kept[-1].end:
                kept.append(entity)
        examples.append(Example(texts, annotation._replace(entities=tuple(kept))))
    if changed := sum(
        len(new.label.entities) < len(old.label.entities) for new, old in zip(examples, data.examples, strict=True)
    ):
        warn(f"{counted(changed, 'row')} had overlapping entities. Only the first is trained on, and is shown.")
    return replace(data, examples=examples)


def _warn_of_conflicts(data: Dataset, spelling: dict[str, str]) -> None:
    first_labels: dict[tuple[str, ...], Any] = {}
    conflicts: dict[tuple[str, ...], None] = {}
    for example in data.examples:
        first = first_labels.setdefault(example.texts, example)
        if first.label != example.label:
            one, other = ({spelling[name] for name in label_names(data, own)} for own in (first, example))
            conflicts |= {example.texts: None} if one != other else {}
    if conflicts:
        text = shortened(next(iter(conflicts))[0], 60)
        found = f"{counted(len(conflicts), 'text')} with conflicting labels, such as {text!r}"
        warn(f"{data.name} has {found}. `bertsmith audit` lists them.")


def _with_mined_negatives(data: SearchData, options: FinetuneOptions) -> Dataset:
    """Mines for the examples that are shown. Nothing else in a dry run loads the model."""
    if not options.negatives:
        return data.pairs
    if options.model is None:
        note(f"To see the negatives that would be mined, give {option('model')} too.")
        return data.pairs
    from bertsmith.runtime.hardware import Hardware
    from bertsmith.search.negatives import mine_negatives
    from bertsmith.training.start import StartingModel

    model = StartingModel.at(files_of(options.model)).model
    hardware = Hardware.choose(None, "auto")
    mined = mine_negatives(
        data.judgements, data.for_reranker, options.negatives, model, hardware, max_queries=_SHOWN_EXAMPLES
    )
    by_query = {query.text: query.negatives for query in mined.queries}
    shown = data.pairs.examples[:_SHOWN_EXAMPLES]
    return replace(
        data.pairs, negatives={texts: tuple(mined.documents.texts(by_query[texts[0]])) for texts, _ in shown}
    )
