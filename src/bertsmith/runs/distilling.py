"""Setting up a run of `distill`, and comparing the student with its teacher."""

from dataclasses import asdict, dataclass
from functools import cached_property
from time import perf_counter

from bertsmith.data.labels.examples import Example
from bertsmith.disk.model_files import ModelFiles
from bertsmith.disk.paths import hash_files, hash_values
from bertsmith.errors import InputError
from bertsmith.inference.engine import Engine
from bertsmith.inference.optimize import optimize_for_inference
from bertsmith.nn.parameters import describe_shape
from bertsmith.notes import counted, status
from bertsmith.runs.run import EarlierRun
from bertsmith.runs.task_runs import TaskRun, keep_to_trained_positions, tuning_settings
from bertsmith.runs.teaching_data import TeachingData
from bertsmith.runs.tuning import TuningOptions
from bertsmith.runtime.hardware import Hardware
from bertsmith.store.folder import TrainedBert
from bertsmith.store.head import HeadSettings
from bertsmith.store.record import MODEL, Record, base_model
from bertsmith.store.weights import weight_files
from bertsmith.tasks.objectives.distilling import Distilling, student_of
from bertsmith.tasks.objectives.finetuning import TokenizedDataset
from bertsmith.tasks.objectives.memory import check_memory
from bertsmith.tasks.supervised.task import Report
from bertsmith.tasks.table import task_of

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


@dataclass(frozen=True)
class DistillJob:
    options: DistillOptions
    hardware: Hardware
    teacher_files: ModelFiles
    stored_teacher: TrainedBert
    data: TeachingData

    def record(self) -> Record:
        hashes = {
            "data": hash_values(self.data.train),
            "valid": hash_values(self.data.valid),
            "teacher": hash_files(weight_files(self.teacher_files)),
        }
        task = teaching_head(self.stored_teacher).task
        options = asdict(self.options)
        return Record(MODEL, task=task, options=options, hashes=hashes, base_model=base_model(self.teacher_files))

    def set_up(self, earlier: EarlierRun | None = None) -> TaskRun:
        options = self.options
        hardware = self.hardware
        task = task_of(student_of(self.stored_teacher, options.layers, options.max_length))
        check_memory(task.model.network.config, 0, hardware)
        dataset = TokenizedDataset.of(task, self.data.train, task.unlabelled_examples)
        if not dataset.examples:
            raise InputError("No row has anything to train on. Check --text-column.")
        keep_to_trained_positions(task, dataset)
        settings = tuning_settings(options, task, dataset, hardware, earlier, distilling=True)
        status(
            f"Training a student of {counted(options.layers, 'layer')} {settings.describe(dataset, task, hardware)}"
        )
        engine = Engine(task.model, hardware, None)

        def score() -> Report:
            return {"rows": len(self._validation_rows)} | task.evaluate(self._validation_rows, engine.ask)

        objective = Distilling(
            task,
            hardware,
            dataset,
            score,
            settings.batching,
            validation_rows=lambda: self._validation_rows,
            teacher=task_of(self._teacher).head.network,
        )
        return TaskRun(
            objective=objective,
            options=options,
            settings=settings,
            dropout=False,
            shape_why="Fewer layers than the teacher: half, unless --layers says.",
            length_why="The teacher's.",
            final_results=lambda: self._compare(objective),
            doubt=self.data.doubt,
        )

    @cached_property
    def _teacher(self) -> TrainedBert:
        return optimize_for_inference(self.stored_teacher, self.hardware)

    @cached_property
    def _validation_rows(self) -> list[Example]:
        """Rows that have no labels get the teacher's answers."""
        rows = self.data.valid
        if self.data.labelled:
            return rows
        task = task_of(self._teacher)
        answers = task.answers(rows, Engine(self._teacher, self.hardware, "validation row").ask)
        return [Example(row.texts, task.as_label(answer)) for row, answer in zip(rows, answers, strict=True)]

    def _compare(self, objective: Distilling) -> Report:
        status("Scoring the teacher, and timing both models.")
        models = {"teacher": self._teacher, "student": optimize_for_inference(objective.task.model, self.hardware)}
        teacher_engine = Engine(self._teacher, self.hardware, None)
        reports = {
            "teacher": task_of(self._teacher).evaluate(self._validation_rows, teacher_engine.ask),
            "student": objective.report,
        }
        speeds = self._rows_per_second(models)
        comparison: Report = {"scored_against": "labels" if self.data.labelled else "teacher"}
        for name, model in models.items():
            shape = describe_shape(model.network.config)
            comparison[name] = {
                "metrics": reports[name]["metrics"],
                "layers": shape["layers"],
                "parameters": shape["parameters"],
                "rows_per_second": speeds[name],
            }
        return comparison

    def _rows_per_second(self, models: dict[str, TrainedBert]) -> dict[str, float]:
        """The best of a few rounds, in which the models take turns."""
        rows = []
        characters = 0
        for row in self._validation_rows:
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
