"""From labelled rows to a model for their task."""

from dataclasses import asdict, dataclass, replace
from typing import Any

import torch

from bertsmith.corpus.split import held_out_share
from bertsmith.data.labelled import Dataset, Rows, read_dataset
from bertsmith.data.labels.values import label_key
from bertsmith.data.options import ColumnNames, ReadOptions
from bertsmith.data.sources import Paths
from bertsmith.data.tables.roles import ColumnSchema
from bertsmith.disk.model_files import ModelFiles
from bertsmith.disk.paths import AnyPath, hash_files, hash_values
from bertsmith.errors import InputError, check_choice, check_range
from bertsmith.inference.engine import Engine
from bertsmith.notes import note, status
from bertsmith.runs.labelled_data import check_labels, listing, read_like, say_labels, say_overlap, split
from bertsmith.runs.recipes import SHORTEST_PAIR
from bertsmith.runs.run import run_once, training_output
from bertsmith.runs.starting import check_memory
from bertsmith.runs.task_runs import train_and_save
from bertsmith.runs.tuning import Tuning, TuningOptions
from bertsmith.runtime.hardware import CPU, Hardware
from bertsmith.store.config import Pooling
from bertsmith.store.folder import TrainedBert, read_model
from bertsmith.store.head import MAX_LABELS, Head, HeadSettings
from bertsmith.store.output import Output, is_same_folder
from bertsmith.store.record import MODEL, Record, base_model
from bertsmith.store.weights import weight_files
from bertsmith.task_table import TASKS, gives_embeddings
from bertsmith.tasks.objectives.finetuning import Finetuning, TokenizedDataset
from bertsmith.tasks.supervised.task import Report, Task
from bertsmith.tasks.table import task_class
from bertsmith.training.best import Best
from bertsmith.training.loop import Trainer
from bertsmith.workflows.model import Model, files_of

_LONGEST_DEFAULT = 512


@dataclass(frozen=True)
class Job:
    """A command's inputs, once they have been found and checked."""

    options: TuningOptions
    hardware: Hardware
    start: ModelFiles
    data: Dataset
    valid: Dataset | None
    head: HeadSettings  # but for its length, which follows from the model
    valid_share: float | None = None


def finetune(
    data: Paths | Rows | None = None,
    output: AnyPath | None = None,
    *,
    rows: Rows | None = None,
    model: AnyPath | Model | None = None,
    task: str | None = None,
    freeze: bool = False,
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
    """Teaches a model a task from labelled data. The same call resumes its run.

    Args:
        data: A file, a folder, a list of files, or a data frame.
        output: The folder to save the model in.
        rows: Dicts, tuples or a data frame, in place of `data`.
        model: The model to start from: a folder, a name on the Hugging Face hub, or a `Model`.
        task: "classify", "multilabel", "regress", "tag", "qa", "choice" or "similarity". Inferred by default.
        freeze: Keep the encoder fixed, and learn a mix of its layers.
        text_column: A table's column of texts, by header or by number from 1, or a list of two for pairs.
        label_column: The column of labels.
        header: Whether a table's first row names its columns.
        format: The files' format, such as "text", "csv" or "jsonl". It is inferred by default, as are the columns.
        sheet: The sheet of a workbook that has several, by name or by number from 1.
        encoding: The files' encoding, UTF-8 by default.
        time: A budget of training time, in seconds or as "90s", "10m" or "2h". Give one budget at most.
        tokens: A budget in tokens, such as 3_000_000 or "3M".
        steps: A budget in updates of the weights.
        epochs: A budget in passes over the data. By default, what suits the data and the model.
        valid: The files or rows that pick the best epoch, or the share to hold out for that, such as 0.2.
        max_length: The tokens in one window. A longer text is read in several.
        batch_tokens: The tokens in one step.
        lr: The peak learning rate.
        seed: The seed of all that is random.
        overwrite: Replace another model in `output`, once this run has finished.
        device: "cpu", "cuda", "cuda:1" or "mps". By default CUDA if there is one.
        precision: "fp32", "bf16" or "fp16". "auto" follows the hardware.

    Returns:
        The model of the best epoch, whose `run` has the metrics on the validation rows.

    Raises:
        InputError: For a mistake in a file, an argument or a model folder.
    """
    if output is None or model is None:
        raise InputError("Give an output folder, and the model to start from.")
    if task is not None:
        check_choice("--task", task, TASKS)
    expected = ColumnSchema(task)
    options = TuningOptions.from_arguments(locals())
    hardware = Hardware.for_training(device, precision)
    reading = ReadOptions.from_arguments(locals())
    model = files_of(model)
    in_place = is_same_folder(model, output)
    with training_output(output, hardware, in_place, overwrite) as out:
        job = read_job(options, hardware, read_dataset(data, rows, reading, expected), valid, reading, model)
        hashes = {
            "data": hash_values(job.data.examples),
            "valid": hash_values(job.valid.examples) if job.valid else job.valid_share,
            "model": hash_files(weight_files(job.start)),
        }
        asked = Record(
            MODEL, task=job.data.task, options=asdict(job.options), hashes=hashes, base_model=base_model(job.start)
        )
        run_once(out, hardware.ranks, asked, overwrite, in_place, lambda earlier: _train(job, out, asked, earlier))
        return Model(ModelFiles.locate(out.folder), hardware)


def read_job(
    options: TuningOptions, hardware: Hardware, data: Dataset, valid: Any, reading: ReadOptions, model: AnyPath
) -> Job:
    task = task_class(data.task)
    data = task.normalised(data, ())
    head = HeadSettings(data.task, 0, frozen=options.freeze, layout=data.layout, **task.settings_for(data))
    if len(head.labels) > MAX_LABELS:
        raise InputError(f"{data.name} has {len(head.labels):,} labels, and the limit is {MAX_LABELS:,}.")
    say_labels(data)
    share = held_out_share(valid)
    if share is not None:
        valid = None
    elif valid is not None:
        valid = read_like(valid, reading, data.layout, head.labels)
        check_labels(valid, head, "the training data")
        say_overlap(data, valid)
    return Job(replace(options, task=data.task), hardware, ModelFiles.locate(model), data, valid, head, share)


def _train(job: Job, out: Output, asked: Record, earlier: Record | None) -> None:
    if earlier:
        job = replace(job, start=ModelFiles.locate(out.working.folder))
    trainer, objective, tuning = set_up(job, earlier)
    train_and_save(out, asked, earlier, trainer, objective, tuning)


def set_up(job: Job, earlier: Record | None = None) -> tuple[Trainer, Finetuning, Tuning]:
    """Everything up to the first step."""
    return set_up_task(job, read_model(job.start)[0], task_class(job.head.task), earlier)


def set_up_task(
    job: Job, start: TrainedBert, kind: type[Task], earlier: Record | None = None
) -> tuple[Trainer, Finetuning, Tuning]:
    options, hardware = job.options, job.hardware
    length = earlier.settings["length"] if earlier else _window_length(start, job)
    if not options.freeze:
        check_memory(start.network.config, 0, hardware)
    train, valid = (job.data, job.valid) if job.valid else split(job.data, options.seed, job.valid_share)
    with CPU.seeded(options.seed):
        head = Head.new(start.network.bert, replace(job.head, length=length))
    new_outputs = _inherit(head, start, quiet=bool(earlier))
    model = replace(start, head=head, heads=frozenset())
    if gives_embeddings(head.settings.task):
        pooling = Pooling() if options.freeze else replace(start.pooling(), normalize=True, max_length=None)
        model = replace(model, pooling=lambda: pooling)

    task = kind(model, head)
    course = TokenizedDataset.of(task, train.examples, task.training_examples)
    if not course.lessons:
        raise InputError(f"No row of {train.name} has anything to train on. Check --text-column and --max-length.")
    task.start(course.lessons, new_outputs)
    head.network.prepare_to_learn(course.token_ids)
    if start.sinusoidal:
        start.network.bert.embeddings.train_positions(False)
    if earlier:
        tuning = Tuning.restore(earlier.settings["tuning"])
    else:
        tuning = Tuning.derive(options, start.network.config, course, task)
    status(f"Training{' the head alone' * options.freeze} {tuning.describe(course, task, hardware)}")
    engine = Engine(model, hardware, "validation row")

    def score() -> Report:
        report = {"rows": len(valid.examples)} | task.validate(valid.examples, engine.ask)
        engine.noun = None  # it has said all there is to say of these rows
        return report

    objective = Finetuning(
        task,
        hardware,
        course,
        score,
        tuning.batch_tokens,
        tuning.micro_batch_tokens,
        tuning.seed,
        lambda: valid.examples,
    )
    best = Best(task.headline)
    trainer = Trainer(
        head.network, objective, hardware, tuning.budget, tuning.schedule, dropout=True, seed=tuning.seed, best=best
    )
    return trainer, objective, tuning


def _window_length(start: TrainedBert, job: Job) -> int:
    declared = start.pooling().max_length if gives_embeddings(job.head.task) else None
    length = job.options.max_length or max(SHORTEST_PAIR, min(start.positions, declared or _LONGEST_DEFAULT))
    # Positions that a frozen encoder never learned would stay unlearned.
    most = start.positions if job.options.freeze else start.network.config.max_position_embeddings
    check_range("With this model, --max-length", length, SHORTEST_PAIR, most)
    return length


@torch.no_grad()
def _inherit(head: Head, start: TrainedBert, quiet: bool) -> list[int]:
    """Copies what the starting model's head has learned of this task, label by label. Returns the new outputs."""
    old, layer, settings = start.head, head.network.head, head.settings
    same_kind = old and old.settings.spec.has_same_head(settings.spec) and old.settings.frozen == settings.frozen
    outputs = list(range(len(layer.bias))) if layer else []
    names: list[Any] = list(settings.labels) or outputs
    old_rows: dict[Any, int] = {}
    if old and same_kind:
        spelling = {label_key(name): name for name in settings.labels}
        old_names = [name if name in names else spelling.get(label_key(name), name) for name in old.settings.labels]
        old_rows = {name: row for row, name in enumerate(old_names or outputs)}
        for name, module in head.network.named_children():
            if name not in ("bert", "head"):
                module.load_state_dict(old.network.get_submodule(name).state_dict())
        for row, name in enumerate(names):
            if layer and old.network.head and name in old_rows:
                layer.weight[row], layer.bias[row] = (p[old_rows[name]] for p in old.network.head.parameters())
    new = [row for row, name in enumerate(names) if name not in old_rows]
    if quiet or not outputs:
        return new
    if len(new) == len(names):
        note(f"{start.name} has no head for {'these labels' if same_kind else 'this task'}, so the head is new.")
    else:
        changes = {"new": [names[row] for row in new], "dropped": [name for name in old_rows if name not in names]}
        listed = "".join(f"; {change}: {listing(labels)}" for change, labels in changes.items() if labels)
        note(f"Going on from the head of {start.name}{listed}.")
    return new
