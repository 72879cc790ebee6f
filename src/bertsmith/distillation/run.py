"""`distill`: from a fine-tuned teacher to a shallower student, and how the two compare."""

from collections.abc import Sequence
from dataclasses import replace
from time import perf_counter

from bertsmith.checkpoint.folder import TrainedBert, read_model
from bertsmith.checkpoint.head import HeadSettings
from bertsmith.checkpoint.output import is_same_folder
from bertsmith.data.files import training_and_validation
from bertsmith.distillation.data import StudentData, read_student_data
from bertsmith.distillation.student import Distillation, new_student
from bertsmith.errors import InputError, check_range
from bertsmith.files.model_files import ModelFiles
from bertsmith.files.paths import hash_values
from bertsmith.finetuning.forgetting import cache_sample
from bertsmith.inference.engine import Engine
from bertsmith.inference.loaded import optimize_for_inference
from bertsmith.inputs import reiterable
from bertsmith.labels import Example, PairsDataset
from bertsmith.nn.memory import check_memory, describe_shape
from bertsmith.notes import counted, note, option, quietly
from bertsmith.options import DistillOptions, files_of
from bertsmith.results import ComparedModel, Evaluation, Metrics
from bertsmith.runtime.hardware import Hardware
from bertsmith.search.data import Judgements
from bertsmith.search.evaluation import RankingEvaluator
from bertsmith.search.vector_index import Indexer
from bertsmith.tasks.task import Task, task_of
from bertsmith.text.tokenizer import check_readable
from bertsmith.training.hyperparameters import default_settings
from bertsmith.training.objective import tokenize
from bertsmith.training.run_folder import RunFolder, open_run
from bertsmith.training.settings import MIN_LENGTH, validate_options
from bertsmith.training.split import (
    ALL_SEEN,
    TOO_FEW_ROWS,
    ScoredRows,
    Seen,
    Split,
    default_fraction,
    duplicate_key,
    held_out_fraction,
    validation_rows,
)
from bertsmith.training.start import StartingModel
from bertsmith.training.task_training import TaskRun, TaskTraining, cached_baseline, predict_examples

_TIMED_CHARACTERS = 8000
_TIMED_ROUNDS = 3


def distill(options: DistillOptions) -> tuple[ModelFiles, Hardware]:
    teacher = files_of(options.teacher)
    if options.output is None or is_same_folder(teacher, options.output):
        raise InputError("Give an output folder that is not the teacher's.")
    hardware = Hardware.for_training(options.device, options.precision)
    with open_run(options, options.output, hardware, teacher) as folder:
        _train(folder, options, StartingModel.at(teacher))
        return folder.files, hardware


def _train(folder: RunFolder, options: DistillOptions, start: StartingModel) -> None:
    hardware = folder.hardware

    # 1. Read the teacher and the data. The folder may already hold this run, finished or not.
    original, record = read_model(start.files)
    head, layers = _check_teacher(original, options)
    given, valid = training_and_validation(reiterable(options.data), reiterable(options.valid))
    options = validate_options(replace(options, data=given, valid=valid, layers=layers))
    data = read_student_data(options, original.name, head, may_be_numbered=record is None)
    check_readable(original.tokenizer, [example.texts for example in data.examples], "the data", original.name)
    valid_hash = hash_values(data.valid.examples) if data.valid else None
    run = TaskRun(options, start, folder)
    data_files = run.begin(head.task, hash_values(data.examples), valid_hash)
    if folder.is_finished:
        return

    # 2. Split. Both models are scored on rows that are new to the teacher.
    teacher = task_of(optimize_for_inference(original, hardware))
    seen = Seen.by(record)
    for dataset in filter(None, (data.labelled, data.valid)):
        seen = seen.with_known_dataset(dataset.examples)
    split, on_labels = _split(run, data, teacher, seen)
    is_ranking = isinstance(data.valid, PairsDataset)

    def score(task: Task) -> Evaluation:
        """Unlike validation in fine-tuning, this fits no thresholds: the student keeps its teacher's."""
        rows = split.valid.examples
        if is_ranking:
            evaluator = RankingEvaluator(Judgements.from_pairs("the validation data", rows))
            return evaluator.evaluate_retriever(Indexer(task.model, Engine(task.model, hardware, None)))
        return task.compute_metrics(rows, predict_examples(task, rows, hardware, "validation row"))

    # 3. Build the student, and tokenize. A run that resumes gets all the trained weights from its checkpoint.
    note(f"The student has {counted(layers, 'layer')}.")
    student = task_of(new_student(original, layers, options.max_length))
    check_memory(student.model.network.config, 0, hardware)
    tokenized = tokenize(student, split.train, with_labels=False)
    student = tokenized.limit_window(student)

    # 4. Fit.
    settings = run.resume_settings(default_settings(run, student, tokenized))
    objective = Distillation(student, tokenized, settings, hardware, teacher=teacher.head.network)
    training = TaskTraining(run, split, objective, score, "recall_at_1" if is_ranking else None)
    if hardware.ranks.is_main:
        cache_sample(folder.record, student, split.train, data_files)
    outcome = training.fit()
    if not hardware.ranks.is_main:
        return

    # 5. Score and time both models, and save. The lexical baseline is the teacher's, as these rows may lack labels.
    note("Scoring the teacher, and timing both models." if split.valid.examples else "Timing both models.")
    with quietly():
        teacher_metrics = score(teacher)["metrics"] if split.valid.examples else {}
    optimized = task_of(optimize_for_inference(student.model, hardware))
    speeds = _rows_per_second([teacher, optimized], split.valid.examples or data.examples, hardware)
    outcome.details = {
        "scored_against": "labels" if on_labels else "teacher",
        "teacher": _summary(teacher, teacher_metrics, speeds[0]),
        "student": _summary(optimized, outcome.scores["metrics"], speeds[1]),
    }
    training.save(outcome, cached_baseline(student, record) if on_labels and not is_ranking else None)


def _check_teacher(teacher: TrainedBert, options: DistillOptions) -> tuple[HeadSettings, int]:
    """Returns the teacher's head, and the student's number of layers."""
    if teacher.own_head is None:
        raise InputError(f"{teacher.name} has no task to teach. Give it one with `bertsmith finetune`.")
    head, layers = teacher.own_head.settings, teacher.network.config.num_hidden_layers
    if head.frozen:
        raise InputError(
            f"{teacher.name} reads all its layers, so none can go. "
            f"Fine-tune a teacher without {option('freeze', True)}."
        )
    if layers == 1:
        raise InputError(f"{teacher.name} has one layer, so no student can be shallower.")
    if options.layers is not None:
        check_range(f"With this teacher, {option('layers')}", options.layers, 1, layers - 1)
    if options.max_length is not None:
        check_range(f"With this teacher, {option('max_length')}", options.max_length, MIN_LENGTH, head.length)
    return head, int(options.layers or layers // 2)


def _split(run: TaskRun[DistillOptions], data: StudentData, teacher: Task, seen: Seen) -> tuple[Split, bool]:
    """Also returns whether the validation rows have true labels. If not, the teacher's predictions stand in."""
    options, examples = run.options, data.examples
    if data.valid:
        return Split.given(examples, data.valid, seen), True

    def key(example: Example) -> str:
        return duplicate_key(teacher.group_texts(example))

    unseen = [example for example, is_seen in zip(examples, seen.contains(examples), strict=True) if not is_seen]
    candidates = [example for example in unseen if example.label is not None] or unseen
    if not candidates:
        return Split(examples, seen, why_unscored=ALL_SEEN), data.labelled is not None
    on_labels = candidates[0].label is not None

    # As many are held out as would be of all the rows. A student needs no labels, so that may be every candidate.
    rows = sum((example.label is not None) == on_labels for example in examples)
    wanted = (held_out_fraction(options.valid) or default_fraction(rows)) * rows
    held_out = candidates
    if len(candidates) > wanted:
        classes = [teacher.classes(example.label) if on_labels else () for example in candidates]
        chosen = validation_rows(list(map(key, candidates)), classes, options.seed, wanted / len(candidates))
        held_out = [candidates[row] for row in sorted(chosen)]
    held_out_keys = set(map(key, held_out))
    train = [example for example in examples if key(example) not in held_out_keys]
    if not (train and held_out):
        return Split(examples, seen, why_unscored=TOO_FEW_ROWS), on_labels

    note(f"Training on {counted(len(train), 'row')}, and scoring both models on {len(held_out):,} others.")
    if not on_labels:
        note("With no labels, the student is scored on how often it agrees with its teacher.")
        predicted = zip(held_out, predict_examples(teacher, held_out, run.hardware), strict=True)
        held_out = [Example(row.texts, teacher.to_label(own)) for row, own in predicted if "reason" not in own]
    valid = ScoredRows(held_out, seen.counted(rows - len(candidates)))
    return Split(train, seen, valid, is_held_out=True, why_unscored=TOO_FEW_ROWS), on_labels


def _rows_per_second(tasks: Sequence[Task], examples: Sequence[Example], hardware: Hardware) -> list[float]:
    """Each task's best of a few rounds, in which they take turns."""
    rows = []
    characters = 0
    for row in examples:
        rows.append(row)
        characters += sum(map(len, row.texts))
        if characters >= _TIMED_CHARACTERS:
            break
    speeds = [0.0] * len(tasks)
    for _ in range(_TIMED_ROUNDS):
        for index, task in enumerate(tasks):
            started = perf_counter()
            list(predict_examples(task, rows, hardware))
            speeds[index] = max(speeds[index], len(rows) / (perf_counter() - started))
    return speeds


def _summary(task: Task, metrics: Metrics, speed: float) -> ComparedModel:
    shape = describe_shape(task.model.network.config)
    return ComparedModel(
        metrics=metrics, layers=shape["layers"], parameters=shape["parameters"], rows_per_second=speed
    )
