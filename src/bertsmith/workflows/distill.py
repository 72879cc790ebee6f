"""From a fine-tuned teacher to a shallower student."""

from collections.abc import Sequence

from bertsmith.data.frames import readable_twice
from bertsmith.data.labelled import Rows
from bertsmith.data.options import ColumnNames, ReadOptions
from bertsmith.data.sources import Paths, Texts
from bertsmith.data.splits import training_and_validation
from bertsmith.disk.paths import AnyPath, hash_values
from bertsmith.errors import InputError, check_range
from bertsmith.runs.distilling import DistillJob, DistillOptions, teaching_head
from bertsmith.runs.run import train
from bertsmith.runs.settings import SHORTEST_PAIR
from bertsmith.runs.start import StartingModel
from bertsmith.runs.teaching_data import TeachingReader
from bertsmith.runtime.hardware import Hardware
from bertsmith.store.folder import read_model
from bertsmith.store.output import is_same_folder
from bertsmith.text.readability import check_readable
from bertsmith.workflows.loaded import files_of
from bertsmith.workflows.model import Model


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
    labels: Sequence[str] | str | None = None,
    header: bool | None = None,
    format: str | None = None,
    sheet: str | int | None = None,
    encoding: str | None = None,
    encoding_errors: str = "strict",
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
        labels: The names of labels that the data gives as numbers, in the order of those numbers.
        header: Whether a table's first row names its columns.
        format: The files' format, such as "text", "csv" or "jsonl". It is inferred by default, as are the columns.
        sheet: The sheet of a workbook that has several, by name or by number from 1.
        encoding: The files' encoding, UTF-8 by default.
        encoding_errors: "strict" refuses a byte that the encoding cannot read, and "replace" gives U+FFFD.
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
    arguments = dict(locals())
    source = files_of(teacher)
    if output is None or is_same_folder(source, output):
        raise InputError("Give an output folder that is not the teacher's.")
    hardware = Hardware.for_training(device, precision)
    reading = ReadOptions.from_arguments(arguments)

    def read_job() -> DistillJob:
        start = StartingModel.at(source)
        model, record = read_model(start.files)
        head = teaching_head(model)
        teacher_layers = model.network.config.num_hidden_layers
        if layers is not None:
            check_range("With this teacher, --layers", layers, 1, teacher_layers - 1)
        options = DistillOptions.from_arguments(arguments | {"layers": layers or teacher_layers // 2})
        if max_length is not None:
            check_range("With this teacher, --max-length", max_length, SHORTEST_PAIR, head.length)
        files, scored = training_and_validation(readable_twice(data), readable_twice(valid))
        given_texts, given_rows = readable_twice(texts), readable_twice(rows)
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

    return Model(train(read_job, output, hardware, overwrite, source), hardware)
