"""`finetune`: from labelled rows and a starting model to a saved model for their task.

`_train` has the steps in order: read, split, build, tokenize, fit, calibrate, score and save.
"""

from dataclasses import replace
from functools import partial

from bertsmith.checkpoint.folder import TrainedBert
from bertsmith.checkpoint.head import HeadSettings
from bertsmith.data.dataset import show_examples
from bertsmith.errors import InputError
from bertsmith.files.model_files import ModelFiles
from bertsmith.files.paths import hash_values
from bertsmith.finetuning import few_rows, forgetting
from bertsmith.finetuning.calibration import apply_balance, calibrate_best
from bertsmith.finetuning.data import read_training_data, resolve_inputs
from bertsmith.finetuning.few_rows import Strategy
from bertsmith.finetuning.probe import Probe, has_probe, run_network
from bertsmith.labels import Dataset, Example
from bertsmith.notes import counted, note, option, quietly
from bertsmith.options import FinetuneOptions, files_of
from bertsmith.results import Evaluation
from bertsmith.runtime.hardware import Hardware
from bertsmith.search.data import SearchData
from bertsmith.search.train import train_for_search
from bertsmith.task_table import gives_embeddings
from bertsmith.tasks import lexical
from bertsmith.tasks.task import Task, task_class, task_of
from bertsmith.text.tokenizer import check_readable
from bertsmith.training.hyperparameters import default_settings
from bertsmith.training.labels import check_labels, keys_and_classes, note_labels, read_like
from bertsmith.training.objective import TaskObjective, TokenizedDataset, tokenize
from bertsmith.training.run_folder import EarlierRun, RunFolder, open_run
from bertsmith.training.settings import validate_options
from bertsmith.training.split import (
    ScoredRows,
    Seen,
    Split,
    fold_rows,
    held_out_fraction,
    hold_out,
    validation_data,
)
from bertsmith.training.start import (
    StartingModel,
    embedding_task,
    inherit_head,
    inherit_sbert_settings,
    new_task,
    shares_labels,
    window_length,
)
from bertsmith.training.task_training import (
    Outcome,
    TaskTraining,
    cached_baseline,
    limit_window,
    model_to_train,
    predict_rows,
    resumed_settings,
    start_run,
)


def finetune(options: FinetuneOptions) -> tuple[ModelFiles, Hardware]:
    if options.output is None or options.model is None:
        raise InputError(
            f"Give a folder to save in ({option('output')}), and the model to start from ({option('model')})."
        )
    output, model = options.output, files_of(options.model)
    options = validate_options(options)
    hardware = Hardware.for_training(options.device, options.precision)
    with open_run(options, output, hardware, model) as folder:
        options = resolve_inputs(options)
        data = read_training_data(options)
        if isinstance(data, SearchData):
            train_for_search(folder, options, data, StartingModel.at(model))
        else:
            _train(folder, options, data, StartingModel.at(model))
        return folder.files, hardware


def _train(folder: RunFolder, options: FinetuneOptions, data: Dataset, start: StartingModel) -> None:
    hardware = folder.hardware

    # Read the labels and the validation data. The folder may hold this run already, finished or not.
    data, head, valid = _read(options, data, start)
    valid_hash = hash_values(valid.examples) if valid else None
    files = start_run(folder, options, start, data.task, hash_values(data.examples), valid_hash)
    if folder.is_finished:
        return
    earlier = folder.earlier
    model = model_to_train(folder, start, options.freeze)
    if earlier:
        head = forgetting.head_settings(data, model, options.freeze)  # it keeps the labels that it began with

    # Split. With few rows, all of them train, and cross-validation takes the place of held-out rows.
    knows_the_job = start.model.head and shares_labels(start.model.head.settings, head)
    seen = Seen.by(start.record).with_known_dataset(data.examples) if knows_the_job else Seen()
    strategy = Strategy.of_run(earlier) if earlier else Strategy.choose(options, data, head, model, seen, hardware)
    split = _split(options, data, valid, seen, strategy.folds)

    # Build a head on the encoder. It continues from the starting model's head, if that has these labels.
    task, new_outputs = _build(options, data, replace(head, pooling=strategy.pooling), model, earlier)

    # Tokenize. With few rows, a label's name counts as a row. Labels that the data lacks get rows to rehearse.
    names = few_rows.name_rows(task) if strategy.few_rows else []
    absent = forgetting.absent_labels(head, data)
    rehearsed = forgetting.rehearsal_rows(task, start.model, seen.lineage, split.train, absent, hardware)
    dataset = replace(tokenize(task, [*split.train, *names, *rehearsed]), rows=len(split.train))
    limit_window(task.head, model.positions, dataset)
    task = task_of(task.model)  # a task reads its window's length when it is made

    # Initialize the head, and fit a linear probe on the frozen encoder as a baseline.
    task.init_head(dataset.examples, new_outputs)
    probe = None
    if has_probe(head, task.model):
        probe = _fit_probe(task, new_outputs, start.model, split, rehearsed, strategy, options.seed, hardware)

    # Fit. The best epoch on the validation rows is kept.
    objective = _objective(folder, options, task, dataset, strategy, split, absent, new_head=bool(new_outputs))
    training = TaskTraining(folder, options, split, objective, partial(_validate, split, hardware))
    training.score_start(_starting_task(options, data, head, task.settings.length, start.model))
    if hardware.ranks.is_main:
        forgetting.cache_sample(folder.record, task, split.train, files)
    outcome = training.fit()
    if not hardware.ranks.is_main:
        return  # under torchrun, the main process does the rest
    if absent:
        forgetting.shrink_update(task, start.read_again(), [*split.train, *rehearsed], hardware)
    if probe and objective.settings.contrasts:
        probe.refit_head(task, hardware)

    # Calibrate. If fine-tuning did clearly worse than the probe, the probe becomes the model.
    if probe and split.valid.examples:
        outcome = _calibrate(folder, training, objective, probe, split, start)
    else:
        outcome.details = apply_balance(task, split.train, options.balance)
        if absent or options.balance:
            outcome.scores = objective.evaluate()

    # Score against the starting model, unless the user asked for a shift that may cost some score. Then save.
    if training.is_worse_than_start(outcome) and not options.balance:
        outcome = training.revert_to(_starting_task(options, data, head, task.settings.length, start.read_again()))
    training.save(outcome, _lexical_baseline(outcome.task, data, split, start, bool(absent)))


def _read(
    options: FinetuneOptions, data: Dataset, start: StartingModel
) -> tuple[Dataset, HeadSettings, Dataset | None]:
    """Returns the data with one spelling for each label, the settings of a head for it, and the validation data."""
    if options.balance is not None and data.task != "classify":
        raise InputError(f"{option('balance')} is for the task classify, and {data.name} is for {data.task}.")
    # A model of ours keeps the spelling of its labels.
    old = start.model.head.settings if start.model.head and start.record else None
    data = task_class(data.task).normalize_labels(data, old.labels if old and old.task == data.task else ())
    head = forgetting.head_settings(data, start.model, options.freeze)
    note_labels(data)
    show_examples(data)

    valid = None
    if validation_data(options.valid) is not None:
        valid = read_like(options.valid, options.reading, data.layout, head.labels)
        check_labels(valid, head, "the training data")
    for dataset in filter(None, (data, valid)):
        texts = [example.texts for example in dataset.examples]
        check_readable(start.model.tokenizer, texts, dataset.name, start.model.name)
    return data, head, valid


def _split(options: FinetuneOptions, data: Dataset, valid: Dataset | None, seen: Seen, fold_count: int) -> Split:
    examples = data.examples
    if valid:
        split = Split(examples, seen)
        trained = seen.with_known_dataset(valid.examples).plus(split.train_hashes)
        split.valid = ScoredRows.unseen(valid.examples, trained, valid.name)
        return split

    keys, classes = keys_and_classes(data)
    folds = fold_rows(keys, classes, fold_count, options.seed) if fold_count else []
    if len(folds) < 2:
        return hold_out(examples, keys, classes, seen, options.seed, held_out_fraction(options.valid))
    note(
        f"Training on all {counted(len(examples), 'row')}. {len(folds)} more models, each without a part of them, "
        f"will measure it by cross-validation. They take most of the time, and {option('valid')} skips them."
    )
    scored = ScoredRows([examples[row] for fold in folds for row in fold], seen.counted(0))
    return Split(examples, seen, scored, folds=folds)


def _build(
    options: FinetuneOptions, data: Dataset, head: HeadSettings, model: TrainedBert, earlier: EarlierRun | None
) -> tuple[Task, list[int]]:
    """Returns the task to train, and those of its outputs that `model` has not learned."""
    if not earlier:
        # A pair loses most by being cut into windows: each repeats one text, and sees only part of the other.
        is_pair = len(data.examples[0].texts) > 1 and not gives_embeddings(head.task)
        past_trained = is_pair and model.continued_positions and not options.freeze
        length = window_length(model, head.task, options.max_length, options.freeze, past_trained)
        return _continue_from(model, replace(head, length=length), data, options.seed)

    with quietly():
        task, new_outputs = _continue_from(
            model, replace(head, length=earlier.settings["length"]), data, options.seed
        )
    if new_outputs and len(new_outputs) == len(head.labels):
        raise InputError(
            f"{earlier.files.name} holds an unfinished run on other labels. "
            f"Pass {option('overwrite', True)} to replace it, or save elsewhere."
        )
    return task, new_outputs


def _continue_from(model: TrainedBert, head: HeadSettings, data: Dataset, seed: int) -> tuple[Task, list[int]]:
    task = new_task(task_class(head.task), inherit_sbert_settings(model, head, data.examples), head, seed)
    return task, inherit_head(task.head, model)


def _fit_probe(
    task: Task,
    new_outputs: list[int],
    start: TrainedBert,
    split: Split,
    rehearsed: list[Example],
    strategy: Strategy,
    seed: int,
    hardware: Hardware,
) -> Probe:
    """Also starts the new outputs of a head that reads the same sentence vector as the probe."""
    probe = Probe.fit(task, start, split.train, hardware, seed, on_a_sample=not strategy.few_rows)
    if new_outputs and (strategy.few_rows or strategy.pooling):
        # A new label must not start by taking the texts of the labels that have no row.
        starter = Probe.fit(task, start, [*split.train, *rehearsed], hardware, seed) if rehearsed else probe
        starter.init_head(task, new_outputs, hardware)
    if split.valid.examples and not split.folds:
        probe.predict_held_out(split.valid.examples, hardware)  # now, as training will change its encoder
    return probe


def _objective(
    folder: RunFolder,
    options: FinetuneOptions,
    task: Task,
    dataset: TokenizedDataset,
    strategy: Strategy,
    split: Split,
    absent_labels: list[str],
    new_head: bool,
) -> TaskObjective:
    """Chooses the hyperparameters, the weights to train and the loss."""
    hardware = folder.hardware
    settings = default_settings(options, task, dataset, hardware, new_head)
    if strategy.few_rows:
        settings = few_rows.adjust_settings(settings, options, task, dataset, bool(split.folds))
        return few_rows.objective(task, dataset, resumed_settings(folder, settings), hardware)

    settings = resumed_settings(folder, settings)
    task.head.network.select_trainable_weights(dataset.token_ids)
    if absent_labels:
        return forgetting.KeepingLabels(task, dataset, settings, hardware, labels=absent_labels)
    return TaskObjective(task, dataset, settings, hardware)


def _validate(split: Split, hardware: Hardware, task: Task) -> Evaluation:
    rows = split.valid.examples
    return task.validation_metrics(rows, predict_rows(task, rows, hardware, "validation row"))


def _starting_task(
    options: FinetuneOptions, data: Dataset, head: HeadSettings, length: int, start: TrainedBert
) -> Task | None:
    """The task as the starting model does it without training. None if that model cannot do it."""
    old = start.head.settings if start.head else None
    with quietly():
        if gives_embeddings(head.task):
            return embedding_task(task_class(head.task), start, replace(head, length=length))
        if not old or old.task != head.task or old.layout.sides not in (None, head.layout.sides):
            return None
        head = replace(head, length=length, pooling=old.pooling, frozen=old.frozen)
        task, new_outputs = _continue_from(start, head, data, options.seed)
    return None if new_outputs else task


def _calibrate(
    folder: RunFolder,
    training: TaskTraining,
    objective: TaskObjective,
    probe: Probe,
    split: Split,
    start: StartingModel,
) -> Outcome:
    """Calibrates on the logits of rows that did not train the model: held out, or from cross-validation."""
    task, settings, hardware = objective.task, objective.settings, objective.hardware
    if split.folds:
        with folder.interruptible():
            logits = few_rows.cross_validate(probe, split.folds, start.read_again(), settings, hardware)
    else:
        logits = run_network(task, probe.held_out.rows, hardware)

    outcome = calibrate_best(task, logits, probe, start, settings.balance)
    if split.folds:
        outcome.details["folds"] = len(split.folds)
    elif len(logits.rows) < len(split.valid.examples):  # calibration took a sample
        outcome.scores = training.score(outcome.task)
    return outcome


def _lexical_baseline(
    task: Task, data: Dataset, split: Split, start: StartingModel, lacks_labels: bool
) -> lexical.Lexical | None:
    """For a file of corrections it is the starting model's, as one fitted on that file is too easy to beat."""
    if not lacks_labels and len(split.seen.keys) <= len(data.examples):
        return lexical.fit(task, split.train)
    old = start.model.head.settings if start.model.head else None
    if old and old.task == task.settings.task and set(old.labels) == set(task.settings.labels):
        return cached_baseline(task, start.record)
    return None
