"""`distill`: from a fine-tuned teacher to a faster student, and how the two compare."""

from collections.abc import Sequence
from dataclasses import replace
from numbers import Real

from bertsmith.checkpoint.folder import TrainedBert, read_model
from bertsmith.checkpoint.head import HeadSettings
from bertsmith.checkpoint.output import is_same_folder
from bertsmith.data.files import training_and_validation
from bertsmith.distillation.data import StudentData, read_student_data
from bertsmith.distillation.pretrained_student import OutputDistillation, with_teachers_task
from bertsmith.distillation.pruning import Pruning
from bertsmith.distillation.sampling import even_sample
from bertsmith.distillation.settings import lesson_tokens, student_settings
from bertsmith.distillation.speed import Stopwatch
from bertsmith.distillation.student import Distillation, copy_of
from bertsmith.errors import InputError, check_range
from bertsmith.files.model_files import ModelFiles
from bertsmith.files.paths import hash_values
from bertsmith.finetuning.forgetting import cache_sample
from bertsmith.inference.engine import Engine
from bertsmith.inference.loaded import optimize_for_inference
from bertsmith.inputs import reiterable
from bertsmith.labels import Example, PairsDataset
from bertsmith.nn.memory import check_memory, describe_shape
from bertsmith.notes import counted, note, option, quietly, warn
from bertsmith.options import DistillOptions, files_of
from bertsmith.results import ComparedModel, Evaluation, Metrics
from bertsmith.runtime.hardware import Hardware
from bertsmith.search.data import Judgements
from bertsmith.search.evaluation import RankingEvaluator
from bertsmith.search.vector_index import Indexer
from bertsmith.tasks.task import Task, task_of
from bertsmith.text.tokenizer import check_readable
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

_MAX_SPEEDUP = 40
_MIN_ROWS = 20


def distill(options: DistillOptions) -> tuple[ModelFiles, Hardware]:
    teacher = files_of(options.teacher)
    if options.output is None or is_same_folder(teacher, options.output):
        raise InputError("Give an output folder that is not the teacher's.")
    if options.student is not None and is_same_folder(files_of(options.student), options.output):
        raise InputError(f"Give an output folder that is not that of {option('student')}.")
    hardware = Hardware.for_training(options.device, options.precision)
    with open_run(options, options.output, hardware, teacher) as folder:
        _train(folder, options, StartingModel.at(teacher))
        return folder.files, hardware


def _train(folder: RunFolder, options: DistillOptions, start: StartingModel) -> None:
    hardware = folder.hardware

    # 1. Read the teacher and the data. The folder may already hold this run, finished or not.
    original, record = read_model(start.files)
    head, options = _check_method(original, options)
    given, valid = training_and_validation(reiterable(options.data), reiterable(options.valid))
    options = validate_options(replace(options, data=given, valid=valid))
    data = read_student_data(options, original.name, head)
    if options.layers is None:
        _check_enough_rows(data.examples, head)
    pretrained = None if options.student is None else StartingModel.at(files_of(options.student))
    for model in [original, pretrained.model] if pretrained else [original]:
        check_readable(model.tokenizer, [example.texts for example in data.examples], "the data", model.name)
    valid_hash = hash_values(data.valid.examples) if data.valid else None
    run = TaskRun(options, start, folder)
    data_files = run.begin(head.task, hash_values(data.examples), valid_hash)
    if folder.is_finished:
        return

    # 2. Split. Both models are scored on rows that are new to the teacher.
    teacher = task_of(optimize_for_inference(original, hardware))
    seen = Seen.by(record)
    if pretrained:
        seen = seen.plus(pretrained.seen_rows(head, data.examples).keys)
    for dataset in filter(None, (data.labelled, data.valid)):
        seen = seen.with_known_dataset(dataset.examples)
    split, on_labels = _split(run, data, teacher, seen)
    teacher_metrics: Metrics = {}
    if split.valid.examples and not on_labels:
        teacher_metrics = _label_by_teacher(split, teacher, hardware)
    is_ranking = isinstance(data.valid, PairsDataset)

    def score(task: Task) -> Evaluation:
        """Unlike validation in fine-tuning, this fits no thresholds: the student keeps its teacher's."""
        rows = split.valid.examples
        if is_ranking:
            evaluator = RankingEvaluator(Judgements.from_pairs("the validation data", rows))
            return evaluator.evaluate_retriever(Indexer(task.model, Engine(task.model, hardware, None)))
        return task.compute_metrics(rows, predict_examples(task, rows, hardware, "validation row"))

    # 3. Build the student, and tokenize as many texts as suit the budget.
    student = _new_student(run, original, pretrained)
    check_memory(student.model.network.config, 0, hardware)
    fast_teacher = task_of(optimize_for_inference(original, hardware.for_teaching()))
    tokens = lesson_tokens(run, Stopwatch.of(fast_teacher, split.train, hardware.for_teaching()))
    tokenized = tokenize(student, _sample(data, split, tokens, options.seed), with_labels=False)
    student = tokenized.limit_window(student)

    # 4. Fit, and prune on the way.
    settings = run.resume_settings(student_settings(run, student, tokenized, tokens))
    objective = (OutputDistillation if pretrained else Distillation)(
        student, tokenized, settings, hardware, teacher=fast_teacher
    )
    stopwatch = Stopwatch.of(teacher, split.valid.examples or data.examples, hardware)
    pruning = None
    if options.speedup and isinstance(objective, Distillation):
        if hardware.device.type != "cpu":  # a GPU's time on a few texts is all in launching kernels
            cpu = Hardware.choose("cpu", "auto")
            stopwatch = Stopwatch(task_of(optimize_for_inference(original, cpu)), stopwatch.rows, cpu)
        pruning = Pruning(objective, stopwatch, options.speedup)
        if not run.earlier:
            pruning.check_reachable()
    training = TaskTraining(run, split, objective, score, "recall_at_1" if is_ranking else None, pruning)
    if hardware.ranks.is_main:
        cache_sample(folder.record, student, split.train, data_files)
    outcome = training.fit()
    if not hardware.ranks.is_main:
        return

    # 5. Score and time both models, and save. The lexical baseline is the teacher's, as these rows may lack labels.
    if split.valid.examples and not teacher_metrics:
        note("Scoring the teacher.")
        with quietly():
            teacher_metrics = score(teacher)["metrics"]
    note("Timing both models.")
    teacher_speed, student_speed = stopwatch.rows_per_second(student.model)
    if student_speed < (options.speedup or 0) * teacher_speed:
        warn(
            f"In the last timing, the student fell short of {option('speedup', options.speedup)}. "
            "If the machine was busy, time it again. If not, ask for a little more, or use int8."
        )
    outcome.details = {
        "scored_against": "labels" if on_labels else "teacher",
        "speedup": student_speed / teacher_speed,
        "teacher": _summary(teacher, teacher_metrics, teacher_speed),
        "student": _summary(student, outcome.scores["metrics"], student_speed),
    }
    training.save(outcome, None if is_ranking else cached_baseline(student, record))


def _check_method(teacher: TrainedBert, options: DistillOptions) -> tuple[HeadSettings, DistillOptions]:
    """Returns the teacher's head, and options that name exactly one way to make the student."""
    if teacher.own_head is None:
        raise InputError(f"{teacher.name} has no task to teach. Give it one with `bertsmith finetune`.")
    head, layers = teacher.own_head.settings, teacher.network.config.num_hidden_layers
    if sum(given is not None for given in (options.speedup, options.student, options.layers)) > 1:
        raise InputError(f"Give only one of {option('speedup')}, {option('student')} and {option('layers')}.")
    if options.student is not None:
        return head, options

    if head.frozen:
        raise InputError(
            f"{teacher.name} reads all its layers as they are, so none can shrink. "
            f"Give {option('student')} a small model, or fine-tune a teacher without {option('freeze', True)}."
        )
    if options.max_length is not None:
        check_range(f"With this teacher, {option('max_length')}", options.max_length, MIN_LENGTH, head.length)
    if options.speedup is not None:
        if not (isinstance(options.speedup, Real) and 1 < options.speedup <= _MAX_SPEEDUP):
            raise InputError(
                f"{option('speedup')} must be above 1 and at most {_MAX_SPEEDUP}, such as 8, "
                f"not {options.speedup!r}."
            )
        return head, options

    if layers == 1:
        raise InputError(f"{teacher.name} has one layer, so no student can be shallower. Try {option('speedup')}.")
    if options.layers is not None:
        check_range(f"With this teacher, {option('layers')}", options.layers, 1, layers - 1)
    return head, replace(options, layers=int(options.layers or layers // 2))


def _check_enough_rows(examples: Sequence[Example], head: HeadSettings) -> None:
    """Pruning keeps only what the texts use, and a new student knows nothing else."""
    rows = len({example.texts for example in examples})
    if rows < (needed := max(_MIN_ROWS, len(head.labels))):
        raise InputError(
            f"The data has {counted(rows, 'distinct row')}, and a student would learn next to nothing. "
            f"Give at least {needed:,}, and thousands if you can. They need no labels."
        )


def _new_student(run: TaskRun[DistillOptions], teacher: TrainedBert, pretrained: StartingModel | None) -> Task:
    """A run that resumes gets all the trained weights from its checkpoint, and a pruned shape from its save."""
    options = run.options
    if pretrained:
        return with_teachers_task(pretrained.model, task_of(teacher), options.max_length, options.seed)
    if options.layers:
        note(f"The student has {counted(options.layers, 'layer')}.")
    elif run.earlier:
        teacher = read_model(run.earlier.files)[0]
    return task_of(copy_of(teacher, options.layers, options.max_length))


def _sample(data: StudentData, split: Split, tokens: int | None, seed: int) -> Sequence[Example]:
    if tokens is None:
        return split.train
    in_training = set(map(id, split.train))
    sources = [[row for row in rows if id(row) in in_training] for rows in data.sources]
    sample = even_sample(sources, tokens, seed)
    if len(sample) == len(split.train):
        return split.train
    note(f"The budget suits a sample of {len(sample):,} of the {counted(len(split.train), 'training row')}.")
    return sample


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
    valid = ScoredRows(held_out, seen.counted(rows - len(candidates)))
    return Split(train, seen, valid, is_held_out=True, why_unscored=TOO_FEW_ROWS), on_labels


def _label_by_teacher(split: Split, teacher: Task, hardware: Hardware) -> Metrics:
    """Gives the validation rows the teacher's predictions as labels, and returns its own metrics on those."""
    note("With no labels, the student is scored on how often it agrees with its teacher.")
    predicted = zip(split.valid.examples, predict_examples(teacher, split.valid.examples, hardware), strict=True)
    answered = [(row, prediction) for row, prediction in predicted if "reason" not in prediction]
    rows = [Example(row.texts, teacher.to_label(prediction)) for row, prediction in answered]
    split.valid = ScoredRows(rows, split.valid.seen_rows)
    return teacher.compute_metrics(rows, [prediction for _, prediction in answered])["metrics"] if rows else {}


def _summary(task: Task, metrics: Metrics, speed: float) -> ComparedModel:
    shape = describe_shape(task.model.network.config)
    return ComparedModel(
        metrics=metrics, layers=shape["layers"], parameters=shape["parameters"], rows_per_second=speed
    )
