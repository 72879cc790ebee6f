"""`finetune`: from labelled rows and a starting model to a saved model for their task.

`_train` has the steps in order: read, split, build, tokenize, fit, calibrate, score and save.
`few_rows.choose_strategy` decides between ordinary fine-tuning and the few-rows strategy.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from bertsmith.checkpoint.folder import TrainedBert
from bertsmith.checkpoint.head import HeadSettings
from bertsmith.errors import InputError
from bertsmith.files.model_files import ModelFiles
from bertsmith.files.paths import hash_values
from bertsmith.finetuning import calibration, few_rows, forgetting
from bertsmith.finetuning.data import read_training_data, resolve_inputs
from bertsmith.finetuning.probe import Probe, has_probe, run_network
from bertsmith.labels import Dataset
from bertsmith.notes import counted, note, option, quietly
from bertsmith.options import AnyPath, FinetuneOptions, files_of
from bertsmith.report.examples import show_examples
from bertsmith.runtime.hardware import Hardware
from bertsmith.search.data import SearchData
from bertsmith.search.train import train_for_search
from bertsmith.task_table import gives_embeddings
from bertsmith.tasks import lexical
from bertsmith.tasks.classify import Classify
from bertsmith.tasks.task import Task, task_class
from bertsmith.text.tokenizer import check_readable
from bertsmith.training import labels
from bertsmith.training.hyperparameters import default_settings
from bertsmith.training.objective import RowWeights, TaskObjective, TokenizedDataset, tokenize
from bertsmith.training.run_folder import RunFolder, open_run
from bertsmith.training.settings import TuningSettings, validate_options
from bertsmith.training.split import ScoredRows, Seen, Split, fold_rows, hold_out, validation_data
from bertsmith.training.start import StartingModel, continue_from, embedding_task, head_for_data, window_length
from bertsmith.training.task_training import FinetuneRun, Outcome, TaskRun, TaskTraining, cached_baseline


def finetune(options: FinetuneOptions) -> tuple[ModelFiles, Hardware]:
    with _open(options) as (options, model, folder):
        options = resolve_inputs(options)
        data = read_training_data(options)
        run = TaskRun(options, StartingModel.at(model), folder)
        if isinstance(data, SearchData):
            train_for_search(run, data)
        else:
            _train(run, data)
        return folder.files, folder.hardware


def fit(options: FinetuneOptions, data: Dataset, row_weights: RowWeights) -> tuple[ModelFiles, Hardware]:
    """For a scikit-learn estimator, whose rows are in memory, and whose folder nobody reads."""
    with _open(options) as (options, model, folder):
        _train(TaskRun(options, StartingModel.at(model), folder, row_weights, reports=False), data)
        return folder.files, folder.hardware


@contextmanager
def _open(options: FinetuneOptions) -> Iterator[tuple[FinetuneOptions, AnyPath, RunFolder]]:
    """Yields the validated options, the starting model and the output folder."""
    if options.output is None:
        raise InputError(f"Give an output folder to save the model in, with {option('output')}.")
    if options.model is None:
        raise InputError(f"Give the model to start from, with {option('model')}.")
    output, model = options.output, files_of(options.model)
    options = validate_options(options)
    with open_run(options, output, Hardware.for_training(options.device, options.precision), model) as folder:
        yield options, model, folder


def _train(run: FinetuneRun, data: Dataset) -> None:
    options, start, hardware = run.options, run.start, run.hardware

    # 1. Read the labels and the validation data. The folder may already hold this run, finished or not.
    data, head, valid = _read(run, data)
    data_files = run.begin(data.task, hash_values(data.examples), hash_values(valid.examples) if valid else None)
    if run.folder.is_finished:
        return
    model = run.model_to_train(options.freeze)
    if run.earlier:
        head = head_for_data(data, model, options.freeze)  # with the labels that the run began with

    # 2. Choose the strategy, and split. With few rows, all train, and cross-validation replaces held-out rows.
    seen = start.seen_rows(head, data.examples)
    strategy = few_rows.choose_strategy(run, data, head, seen)
    split = Split.given(data.examples, valid, seen) if valid else _split(run, data, seen, strategy.folds)

    # 3. Build a head on the encoder. It continues from the starting model's head, if that has these labels.
    task, new_outputs = _build(run, model, data, replace(head, pooling=strategy.pooling))

    # 4. Tokenize. With few rows, a label's name counts as a row. Labels that the data lacks get rows to rehearse.
    names = few_rows.name_rows(task) if strategy.few_rows else []
    absent_labels = forgetting.absent_labels(head, data)
    rehearsed = forgetting.rehearsal_rows(run, task, split, absent_labels)
    dataset = replace(
        tokenize(task, [*split.train, *names, *rehearsed], row_weights=run.row_weights), rows=len(split.train)
    )
    task = dataset.limit_window(task)
    head = replace(head, length=task.settings.length)

    # 5. Initialize the head. A linear probe on the frozen encoder is a baseline, and may give the first weights.
    task.init_head(dataset.examples, new_outputs)
    probe = Probe.for_split(run, task, split, strategy.few_rows) if has_probe(head, task.model) else None
    if probe and new_outputs and (strategy.few_rows or strategy.pooling):
        # A new label must not start by taking the texts of the labels that have no row.
        initializer = Probe.fit(run, task, [*split.train, *rehearsed]) if rehearsed else probe
        initializer.init_head(task, new_outputs)

    # 6. Fine-tune. The best epoch on the validation rows is kept.
    settings = default_settings(run, task, dataset, new_head=bool(new_outputs))
    if strategy.few_rows:
        settings = few_rows.adjust_settings(settings, options, task, dataset, bool(split.folds))
    settings = run.resume_settings(settings)
    training = TaskTraining(run, split, _objective(task, dataset, settings, hardware, absent_labels))
    training.score_start(_starting_task(start.model, data, head))
    if hardware.ranks.is_main and run.reports:
        forgetting.cache_sample(run.folder.record, task, split.train, data_files)
    outcome = training.fit()
    if not hardware.ranks.is_main:
        return  # under torchrun, rank 0 does the rest
    if absent_labels:
        forgetting.shrink_update(task, start.read_again(), [*split.train, *rehearsed], hardware)
    if probe and settings.contrasts:
        probe.refit_head(task)

    # 7. Calibrate. If fine-tuning did clearly worse than the probe, the probe becomes the model.
    if probe and split.valid.examples:
        outcome = _calibrate(training, probe)
    else:
        outcome.details = calibration.apply_balance(task, split.train, options.balance)
        if absent_labels or options.balance:
            outcome.scores = training.objective.evaluate()

    # 8. Keep the starting model if it scores higher, unless the user asked for a balance at that cost. Then save.
    if training.is_worse_than_start(outcome) and not options.balance:
        outcome = training.revert_to(_starting_task(start.read_again(), data, head))
    training.save(
        outcome, _lexical_baseline(start, outcome.task, data, split, absent_labels) if run.reports else None
    )


def _read(run: FinetuneRun, data: Dataset) -> tuple[Dataset, HeadSettings, Dataset | None]:
    """Returns the data with one spelling for each label, the settings of a head for it, and the validation data."""
    options, model = run.options, run.start.model
    if options.balance is not None and not issubclass(task_class(data.task), Classify):
        raise InputError(f"{option('balance')} is for the task classify, and {data.name} is for {data.task}.")
    # A model that bertsmith trained keeps the spelling of its labels.
    old = model.head.settings if model.head and run.start.record else None
    data = task_class(data.task).normalize_labels(data, old.labels if old and old.task == data.task else ())
    head = head_for_data(data, model, options.freeze)
    labels.note_labels(data)
    show_examples(data)

    valid = None
    if validation_data(options.valid) is not None:
        valid = labels.read_like(options.valid, options.reading, data.layout, head.labels)
        labels.check_labels(valid, head, "the training data")
    for dataset in filter(None, (data, valid)):
        check_readable(model.tokenizer, [example.texts for example in dataset.examples], dataset.name, model.name)
    return data, head, valid


def _split(run: FinetuneRun, data: Dataset, seen: Seen, fold_count: int) -> Split:
    """Holds rows out, or divides them all into folds for cross-validation."""
    examples, options = data.examples, run.options
    if fold_count and not run.reports:
        return Split(examples, seen)
    keys, classes = labels.keys_and_classes(data)
    folds = fold_rows(keys, classes, fold_count, options.seed) if fold_count else []
    if len(folds) < 2:
        return hold_out(examples, keys, classes, seen, options)
    note(
        f"Training on all {counted(len(examples), 'row')}. {len(folds)} more models, each without a part of them, "
        f"will measure it by cross-validation. They take most of the time, and {option('valid')} skips them."
    )
    scored = ScoredRows([examples[row] for fold in folds for row in fold], seen.counted(0))
    return Split(examples, seen, scored, folds=folds)


def _build(run: FinetuneRun, model: TrainedBert, data: Dataset, head: HeadSettings) -> tuple[Task, list[int]]:
    """Returns the task to train, and those of its outputs that `model` has not learned."""
    if not run.earlier:
        # A pair loses most by being cut into windows: each repeats one text, and sees only part of the other.
        is_pair = len(data.examples[0].texts) > 1 and not gives_embeddings(head.task)
        past_trained = is_pair and model.continued_positions and not head.frozen
        length = window_length(model, head.task, run.options.max_length, head.frozen, past_trained)
        return continue_from(model, replace(head, length=length), data.examples, run.options.seed)

    with quietly():
        head = replace(head, length=run.earlier.settings["length"])
        task, new_outputs = continue_from(model, head, data.examples, run.options.seed)
    if new_outputs and len(new_outputs) == len(head.labels):
        raise InputError(
            f"{run.earlier.files.name} holds an unfinished run on other labels. "
            f"Pass {option('overwrite', True)} to replace it, or save elsewhere."
        )
    return task, new_outputs


def _objective(
    task: Task, dataset: TokenizedDataset, settings: TuningSettings, hardware: Hardware, absent_labels: list[str]
) -> TaskObjective:
    """Chooses the weights to train, and the loss."""
    if settings.fixed_blocks is not None:
        return few_rows.objective(task, dataset, settings, hardware)
    task.head.network.select_trainable_weights(dataset.token_ids)
    if absent_labels:
        return forgetting.AbsentLabelObjective(task, dataset, settings, hardware, labels=absent_labels)
    return TaskObjective(task, dataset, settings, hardware)


def _starting_task(start: TrainedBert, data: Dataset, head: HeadSettings) -> Task | None:
    """The task as the starting model does it without training. None if that model cannot do it."""
    old = start.head.settings if start.head else None
    with quietly():
        if gives_embeddings(head.task):
            return embedding_task(task_class(head.task), start, head)
        if not old or old.task != head.task or old.layout.sides not in (None, head.layout.sides):
            return None
        head = replace(head, pooling=old.pooling, frozen=old.frozen)
        task, new_outputs = continue_from(start, head, data.examples)
    return None if new_outputs else task


def _calibrate(training: TaskTraining, probe: Probe) -> Outcome:
    """Calibrates on the logits of rows that did not train the model: held out, or from cross-validation."""
    run, split, objective = training.run, training.split, training.objective
    if split.folds:
        with run.folder.interruptible():
            logits = few_rows.cross_validate(probe, split.folds, run.start.read_again(), objective.settings)
    else:
        logits = run_network(objective.task, probe.held_out.rows, run.hardware)

    outcome = calibration.calibrate_best(objective.task, logits, probe, run.start, objective.settings.balance)
    if split.folds:
        outcome.details["folds"] = len(split.folds)
    elif len(logits.rows) < len(split.valid.examples):  # calibration took a sample
        outcome.scores = training.score(outcome.task)
    return outcome


def _lexical_baseline(
    start: StartingModel, task: Task, data: Dataset, split: Split, absent_labels: list[str]
) -> lexical.Lexical | None:
    """For a file of corrections it is the starting model's, as one fitted on that file is too easy to beat."""
    if not absent_labels and len(split.seen.keys) <= len(data.examples):
        return lexical.fit(task, split.train)
    old = start.model.head.settings if start.model.head else None
    if old and old.task == task.settings.task and set(old.labels) == set(task.settings.labels):
        return cached_baseline(task, start.record)
    return None
