"""From a fine-tuned teacher to a shallower student."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from time import perf_counter

from bertsmith import options as declared
from bertsmith.checkpoint.folder import TrainedBert, read_model
from bertsmith.checkpoint.head import HeadSettings
from bertsmith.checkpoint.output import is_same_folder
from bertsmith.data.files import training_and_validation
from bertsmith.distillation.data import TeachingData, TeachingReader
from bertsmith.distillation.objective import Distilling, student_of
from bertsmith.errors import InputError, check_range
from bertsmith.files.model_files import ModelFiles
from bertsmith.files.paths import hash_values
from bertsmith.inference.engine import Engine
from bertsmith.inference.optimize import optimize_for_inference
from bertsmith.inputs import readable_twice
from bertsmith.labels import Example
from bertsmith.nn.memory import describe_shape
from bertsmith.notes import counted, note
from bertsmith.options import files_of
from bertsmith.runtime.hardware import Hardware
from bertsmith.tasks import lexical
from bertsmith.tasks.task import Report, Task, task_class, task_of
from bertsmith.text.readability import check_readable
from bertsmith.training.fair_score import FairRows, Seen, kept_baseline, keys_of
from bertsmith.training.objective import TokenizedDataset
from bertsmith.training.run_folder import EarlierRun, train
from bertsmith.training.settings import SHORTEST_PAIR
from bertsmith.training.split import default_fraction, twin_key, validation_rows
from bertsmith.training.start import StartingModel
from bertsmith.training.task_job import ALL_SEEN, TOO_FEW, Method, Split, TaskJob
from bertsmith.training.tuning import TuningOptions, TuningSettings

# `distill`: a student, and how it compares with its teacher.
_TIMED_CHARACTERS = 8000
_TIMED_ROUNDS = 3


@dataclass(frozen=True, kw_only=True)
class DistillOptions(TuningOptions):
    layers: int


def teaching_head(model: TrainedBert) -> HeadSettings:
    """Refuses a model that cannot be a teacher."""
    if model.own_head is None:
        raise InputError(f"{model.name} has no task to teach. Give it one with `bertsmith finetune`.")
    if model.own_head.settings.frozen:
        raise InputError(
            f"{model.name} reads all its layers, so none can go. Fine-tune a teacher without --freeze."
        )
    if model.network.config.num_hidden_layers == 1:
        raise InputError(f"{model.name} has one layer, so no student can be shallower.")
    return model.own_head.settings


@dataclass(kw_only=True)
class DistillJob(TaskJob):
    options: DistillOptions
    stored_teacher: TrainedBert
    data: TeachingData
    is_scored_on_labels: bool = True  # otherwise the teacher's answers stand for the truth

    start_role = "teacher"
    dropout = False
    shape_why = "Fewer layers than the teacher: half, unless --layers says."

    @property
    def activity(self) -> str:
        return f"Training a student of {counted(self.options.layers, 'layer')}"

    @property
    def length_why(self) -> str:
        return "The teacher's."

    @cached_property
    def seen(self) -> Seen:
        seen = Seen.by(self.start.record)
        for data in filter(None, (self.data.labelled, self.data.valid)):
            seen = seen.recognising(data.examples)
        return seen

    @cached_property
    def _teacher(self) -> TrainedBert:
        return optimize_for_inference(self.stored_teacher, self.hardware)

    def split(self, model: TrainedBert, earlier: EarlierRun | None) -> Split:
        examples, given = self.data.examples, self.data.valid
        if given:
            return Split(examples, FairRows.of(given.examples, self.seen.plus(keys_of(examples)), given.name))

        unseen = [example for example, seen in zip(examples, self.seen.among(examples), strict=True) if not seen]
        candidates = [example for example in unseen if example.label is not None] or unseen
        if not candidates:
            self.is_scored_on_labels = self.data.labelled is not None
            return Split(examples, FairRows(), why_unscored=ALL_SEEN)
        self.is_scored_on_labels = candidates[0].label is not None
        rows = sum((example.label is not None) == self.is_scored_on_labels for example in examples)
        held_out = self._held_out(candidates, rows)
        held_keys = set(map(self._key, held_out))
        train = [example for example in examples if self._key(example) not in held_keys]
        if not (train and held_out):
            return Split(examples, FairRows(), why_unscored=TOO_FEW)
        note(f"Training on {counted(len(train), 'row')}, and scoring both models on {len(held_out):,} others.")
        if not self.is_scored_on_labels:
            note("With no labels, the student is scored on how often it agrees with its teacher.")
            held_out = self._answered_by_teacher(held_out)
        valid = FairRows(held_out, self.seen.counted(rows - len(candidates)))
        return Split(train, valid, is_held_out=True, why_unscored=TOO_FEW)

    def _held_out(self, candidates: list[Example], rows: int) -> list[Example]:
        """As many as would be held out of all the rows. A student needs no labels, so it may be every candidate."""
        wanted = (self.data.valid_share or default_fraction(rows)) * rows
        if len(candidates) <= wanted:
            return candidates
        task = task_class(self.task_name)
        classes = [task.classes(example.label) if self.is_scored_on_labels else () for example in candidates]
        chosen = validation_rows(
            list(map(self._key, candidates)), classes, self.options.seed, wanted / len(candidates)
        )
        return [candidates[row] for row in sorted(chosen)]

    def _key(self, example: Example) -> str:
        return twin_key(task_class(self.task_name).twin_texts(example))

    def _answered_by_teacher(self, rows: list[Example]) -> list[Example]:
        task = task_of(self._teacher)
        answers = zip(rows, task.answers(rows, Engine(self._teacher, self.hardware, None).ask), strict=True)
        return [Example(row.texts, task.as_label(answer)) for row, answer in answers if "reason" not in answer]

    def new_task(self, model: TrainedBert, length: int | None) -> tuple[Task, list[int]]:
        """A run that resumes gets all the student's trained weights from its checkpoint."""
        return task_of(student_of(self.stored_teacher, self.options.layers, self.options.max_length)), []

    def tokenize(self, task: Task, split: Split) -> TokenizedDataset:
        return TokenizedDataset.of(task, split.train, task.unlabelled_examples)

    def method(
        self,
        task: Task,
        dataset: TokenizedDataset,
        new_outputs: list[int],
        split: Split,
        earlier: EarlierRun | None,
    ) -> Method:
        settings = TuningSettings.derive(self.options, task, dataset, self.hardware, distilling=True)
        objective = partial(Distilling, teacher=task_of(self._teacher).head.network)
        return Method(self.restored(settings, earlier), objective)

    def score(self, task: Task, valid: FairRows, noun: str | None = None) -> Report:
        """The student keeps its teacher's thresholds."""
        return task.evaluate(valid.examples, Engine(task.model, self.hardware, noun).ask)

    def lexical(self, task: Task, split: Split) -> lexical.Lexical | None:
        """The teacher's, as the student's own rows may have no labels."""
        return kept_baseline(task, self.start.record) if self.is_scored_on_labels else None

    def final_results(self, task: Task, valid: FairRows, report: Report) -> Report:
        note("Scoring the teacher, and timing both models." if valid.examples else "Timing both models.")
        models = {"teacher": self._teacher, "student": optimize_for_inference(task.model, self.hardware)}
        metrics = {"teacher": {}, "student": report["metrics"]}
        if valid.examples:
            metrics["teacher"] = self.score(task_of(self._teacher), valid)["metrics"]
        speeds = self._rows_per_second(models, valid.examples or self.data.examples)
        comparison: Report = {"scored_against": "labels" if self.is_scored_on_labels else "teacher"}
        for name, model in models.items():
            shape = describe_shape(model.network.config)
            comparison[name] = {
                "metrics": metrics[name],
                "layers": shape["layers"],
                "parameters": shape["parameters"],
                "rows_per_second": speeds[name],
            }
        return comparison

    def _rows_per_second(self, models: dict[str, TrainedBert], examples: Sequence[Example]) -> dict[str, float]:
        """The best of a few rounds, in which the models take turns."""
        rows = []
        characters = 0
        for row in examples:
            rows.append(row)
            characters += sum(map(len, row.texts))
            if characters >= _TIMED_CHARACTERS:
                break
        speeds = dict.fromkeys(models, 0.0)
        for _ in range(_TIMED_ROUNDS):
            for name, model in models.items():
                started = perf_counter()
                list(task_of(model).answers(rows, Engine(model, self.hardware, None).ask))
                speeds[name] = max(speeds[name], len(rows) / (perf_counter() - started))
        return speeds


def distill(given: declared.DistillOptions) -> tuple[ModelFiles, Hardware]:
    source = files_of(given.teacher)
    if given.output is None or is_same_folder(source, given.output):
        raise InputError("Give an output folder that is not the teacher's.")
    hardware = Hardware.for_training(given.device, given.precision)
    reading = given.reading

    def read_job() -> DistillJob:
        start = StartingModel.at(source)
        model, record = read_model(start.files)
        head = teaching_head(model)
        teacher_layers = model.network.config.num_hidden_layers
        if given.layers is not None:
            check_range("With this teacher, --layers", given.layers, 1, teacher_layers - 1)
        options = DistillOptions.from_arguments(vars(given) | {"layers": given.layers or teacher_layers // 2})
        if given.max_length is not None:
            check_range("With this teacher, --max-length", given.max_length, SHORTEST_PAIR, head.length)
        files, scored = training_and_validation(readable_twice(given.data), readable_twice(given.valid))
        given_texts, given_rows = readable_twice(given.texts), readable_twice(given.rows)
        reader = TeachingReader(model.name, head, reading, numbered=record is None)
        read = reader.read(files, given_texts, given_rows, scored)
        check_readable(model.tokenizer, [example.texts for example in read.examples], "the data", model.name)
        valid_rows = hash_values(read.valid.examples) if read.valid else read.valid_share
        job = DistillJob(
            options=options,
            hardware=hardware,
            start=start,
            task_name=head.task,
            hashes={"rows": hash_values(read.examples), "valid_rows": valid_rows},
            stored_teacher=model,
            data=read,
        )
        job.identify(files, scored, reading)
        return job

    return train(read_job, given.output, hardware, given.overwrite, source), hardware
