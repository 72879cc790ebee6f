"""From a fine-tuned teacher to a shallower student."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import cache, cached_property
from itertools import accumulate, takewhile
from time import perf_counter

from bertsmith.data.labelled import Rows
from bertsmith.data.labels.examples import Example
from bertsmith.data.options import ColumnNames, ReadOptions
from bertsmith.data.sources import Paths, Texts
from bertsmith.disk.model_files import ModelFiles
from bertsmith.disk.paths import AnyPath, hash_files, hash_values
from bertsmith.errors import InputError, check_range
from bertsmith.inference.engine import Engine
from bertsmith.inference.optimize import optimize_for_inference
from bertsmith.nn.parameters import describe_shape
from bertsmith.notes import counted, status
from bertsmith.runs.recipes import SHORTEST_PAIR
from bertsmith.runs.run import run_once, training_output
from bertsmith.runs.starting import check_memory
from bertsmith.runs.task_runs import train_and_save
from bertsmith.runs.teaching_data import TeachingData, TeachingReader
from bertsmith.runs.tuning import Tuning, TuningOptions
from bertsmith.runtime.hardware import Hardware
from bertsmith.store.folder import TrainedBert, read_model
from bertsmith.store.head import Head
from bertsmith.store.output import Output, is_same_folder
from bertsmith.store.record import MODEL, Record, base_model
from bertsmith.store.weights import weight_files
from bertsmith.tasks.objectives.distilling import Distilling, student_of
from bertsmith.tasks.objectives.finetuning import TokenizedDataset
from bertsmith.tasks.supervised.task import Report
from bertsmith.tasks.table import task_of
from bertsmith.training.best import Best
from bertsmith.training.loop import Trainer
from bertsmith.workflows.model import Model, files_of

# A student has far to go from where it starts, and a teacher's targets are not noisy, as labels are.
_RATE_FACTOR = 4
_TIMED_CHARACTERS, _TIMED_ROUNDS = 8000, 3


@dataclass(frozen=True, kw_only=True)
class StudentOptions(TuningOptions):
    layers: int


def distill(
    teacher: AnyPath | Model,
    data: Paths | Rows | None = None,
    output: AnyPath | None = None,
    *,
    texts: Texts | None = None,
    rows: Rows | None = None,
    layers: int | None = None,
    text_column: ColumnNames | None = None,
    label_column: str | int | None = None,
    header: bool | None = None,
    format: str | None = None,
    sheet: str | int | None = None,
    encoding: str | None = None,
    time: str | float | None = None,
    tokens: str | float | None = None,
    steps: int | None = None,
    epochs: float | None = None,
    valid: Paths | Rows | float | None = None,
    max_length: int | None = None,
    batch_tokens: int | None = None,
    lr: float | None = None,
    seed: int = 0,
    overwrite: bool = False,
    device: str | None = None,
    precision: str = "auto",
) -> Model:
    """Trains a shallower, faster copy of a fine-tuned model. The same call resumes its run.

    Args:
        teacher: The fine-tuned model: a folder, a name on the Hugging Face hub, or a `Model`.
        data: Files or a data frame to learn on, with labels or without.
        output: The folder to save the student in.
        texts: Texts with no labels, in place of `data`.
        rows: Labelled dicts, tuples or a data frame, in place of `data`.
        layers: The student's layers. By default, half of the teacher's.
        text_column: A table's column of texts, by header or by number from 1, or a list of two for pairs.
        label_column: The column of labels.
        header: Whether a table's first row names its columns.
        format: The files' format, such as "text", "csv" or "jsonl". It is inferred by default, as are the columns.
        sheet: The sheet of a workbook that has several, by name or by number from 1.
        encoding: The files' encoding, UTF-8 by default.
        time: A budget of training time, in seconds or as "90s", "10m" or "2h". Give one budget at most.
        tokens: A budget in tokens, such as 3_000_000 or "3M".
        steps: A budget in updates of the weights.
        epochs: A budget in passes over the data. By default, what suits the data and the student.
        valid: The labelled files or rows to score both models on, or the share to hold out, such as 0.2.
        max_length: The tokens in one window, up to the teacher's.
        batch_tokens: The tokens in one step.
        lr: The peak learning rate.
        seed: The seed of all that is random.
        overwrite: Replace another model in `output`, once this run has finished.
        device: "cpu", "cuda", "cuda:1" or "mps". By default CUDA if there is one.
        precision: "fp32", "bf16" or "fp16". "auto" follows the hardware.

    Returns:
        The student, whose `run` compares it with the teacher.

    Raises:
        InputError: For a mistake in a file, an argument or a model folder.
    """
    teacher = files_of(teacher)
    if output is None or is_same_folder(teacher, output):
        raise InputError("Give an output folder that is not the teacher's.")
    hardware = Hardware.for_training(device, precision)
    reading = ReadOptions.from_arguments(locals())
    with training_output(output, hardware, in_place=False, overwrite=overwrite) as out:
        files = ModelFiles.locate(teacher)
        model, record = read_model(files)
        head = _teaching_head(model).settings
        most = model.network.config.num_hidden_layers - 1
        if layers is not None:
            check_range("With this teacher, --layers", layers, 1, most)
        layers = layers or (most + 1) // 2
        options = StudentOptions.from_arguments(locals())
        if max_length is not None:
            check_range("With this teacher, --max-length", max_length, SHORTEST_PAIR, head.length)
        taught = TeachingReader(model.name, head, reading, record is None).read(data, texts, rows, valid, seed)
        hashes = {
            "data": hash_values(taught.train),
            "valid": hash_values(taught.valid),
            "teacher": hash_files(weight_files(files)),
        }
        asked = Record(MODEL, task=head.task, options=asdict(options), hashes=hashes, base_model=base_model(files))
        run = _Run(model, taught, options, hardware)
        run_once(out, hardware.ranks, asked, overwrite, False, lambda earlier: run.train(out, asked, earlier))
        return Model(ModelFiles.locate(out.folder), hardware)


def _teaching_head(model: TrainedBert) -> Head:
    if model.own_head is None:
        raise InputError(f"{model.name} has no task to teach. Give it one with `bertsmith finetune`.")
    if model.own_head.settings.frozen:
        raise InputError(
            f"{model.name} reads all its layers, so none can go. Fine-tune a teacher without --freeze."
        )
    if model.network.config.num_hidden_layers == 1:
        raise InputError(f"{model.name} has one layer, so no student can be shallower.")
    return model.own_head


@dataclass(frozen=True)
class _Run:
    stored_teacher: TrainedBert
    data: TeachingData
    options: StudentOptions
    hardware: Hardware

    @cached_property
    def teacher(self) -> TrainedBert:
        return optimize_for_inference(self.stored_teacher, self.hardware)

    def train(self, out: Output, asked: Record, earlier: Record | None) -> None:
        options, hardware = self.options, self.hardware
        task = task_of(student_of(self.stored_teacher, options.layers, options.max_length))
        config = task.model.network.config
        check_memory(config, 0, hardware)
        course = TokenizedDataset.of(task, self.data.train, task.unlabelled_examples)
        if not course.lessons:
            raise InputError("No row has anything to train on. Check --text-column.")
        if earlier:
            tuning = Tuning.restore(earlier.settings["tuning"])
        else:
            tuning = Tuning.derive(options, config, course, task, _RATE_FACTOR)
        status(
            f"Training a student of {counted(options.layers, 'layer')} {tuning.describe(course, task, hardware)}"
        )
        truths = cache(self._truths)
        engine = Engine(task.model, hardware, None)
        objective = Distilling(
            task,
            hardware,
            course,
            lambda: {"rows": len(truths())} | task.evaluate(truths(), engine.ask),
            tuning.batch_tokens,
            tuning.micro_batch_tokens,
            tuning.seed,
            truths,
            teacher=task_of(self.teacher).head.network,
        )
        best = Best(task.headline)
        trainer = Trainer(
            task.head.network,
            objective,
            hardware,
            tuning.budget,
            tuning.schedule,
            dropout=False,
            seed=tuning.seed,
            best=best,
        )
        train_and_save(out, asked, earlier, trainer, objective, tuning, lambda: self._compare(objective, truths))

    def _truths(self) -> list[Example]:
        if self.data.labelled:
            return self.data.valid
        task = task_of(self.teacher)
        answers = task.answers(self.data.valid, Engine(self.teacher, self.hardware, "validation row").ask)
        return [Example(e.texts, task.as_label(answer)) for e, answer in zip(self.data.valid, answers, strict=True)]

    def _compare(self, objective: Distilling, truths: Callable[[], list[Example]]) -> Report:
        status("Scoring the teacher, and timing both models.")
        models = {"teacher": self.teacher, "student": optimize_for_inference(objective.task.model, self.hardware)}
        of_teacher = task_of(self.teacher).evaluate(truths(), Engine(self.teacher, self.hardware, None).ask)
        sizes = accumulate((sum(map(len, example.texts)) for example in truths()), initial=0)
        timed = truths()[: sum(1 for _ in takewhile(lambda size: size < _TIMED_CHARACTERS, sizes))]
        rounds = [
            {name: self._seconds(model, timed) for name, model in models.items()} for _ in range(_TIMED_ROUNDS)
        ]
        return {"scored_against": "labels" if self.data.labelled else "teacher"} | {
            name: {
                "metrics": report["metrics"],
                **_size(models[name]),
                "rows_per_second": len(timed) / min(seconds[name] for seconds in rounds),
            }
            for name, report in (("teacher", of_teacher), ("student", objective.report))
        }

    def _seconds(self, model: TrainedBert, examples: list[Example]) -> float:
        started = perf_counter()
        list(task_of(model).answers(examples, Engine(model, self.hardware, None).ask))
        return perf_counter() - started


def _size(model: TrainedBert) -> dict[str, int]:
    shape = describe_shape(model.network.config)
    return {"layers": shape["layers"], "parameters": shape["parameters"]}
