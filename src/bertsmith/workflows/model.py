"""A trained model, ready to answer."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bertsmith.corpus.parts import Part
from bertsmith.corpus.token_cache import prepare
from bertsmith.errors import InputError, check_choice
from bertsmith.files.inputs import sides_of
from bertsmith.files.labelled import Rows, read_dataset
from bertsmith.files.model_files import ModelFiles
from bertsmith.files.options import AnyPath, ColumnNames, ReadOptions
from bertsmith.files.output_file import OutputFile
from bertsmith.files.roles import Expected
from bertsmith.files.sources import Paths, Texts, is_one, listed, open_source, text_and_pair
from bertsmith.inference.engine import SMALLER_MODEL, Choose, Engine
from bertsmith.inference.fixed import fix_for_inference
from bertsmith.nn.hardware import Hardware
from bertsmith.notes import counted, keeping_notes, note, warn
from bertsmith.report.page import Page
from bertsmith.store.folder import MASKED_WORD, TrainedBert, read_model
from bertsmith.store.head import Head, HeadSettings
from bertsmith.tasks.embed import Embed, Vector
from bertsmith.tasks.fill import Fill, mask_pattern
from bertsmith.tasks.likelihood import Likelihood
from bertsmith.tasks.next_sentence import NextSentence
from bertsmith.tasks.pretraining import Scorer
from bertsmith.tasks.protocol import Predictor
from bertsmith.tasks.table import TASKS, standard_task, task_of, task_type
from bertsmith.workflows.explain import explain
from bertsmith.workflows.export import export_model
from bertsmith.workflows.info import describe_shape
from bertsmith.workflows.labelled_data import check_labels, numbered_like

Input = str | Mapping[str, Any]
_PREDICTORS: dict[str, Callable[[TrainedBert, Hardware], Predictor]] = {
    "fill": Fill,
    "next": lambda model, _: NextSentence(model),
    "likelihood": Likelihood,
}


class Model:
    """Get one from `bertsmith.load`, `bertsmith.pretrain` or `bertsmith.finetune`."""

    def __init__(self, files: ModelFiles, hardware: Hardware) -> None:
        self._files, self._hardware = files, hardware
        with hardware.within_memory(SMALLER_MODEL):
            self._bert, self._record = read_model(files)
            fix_for_inference(self._bert, hardware)
        self._head = self._bert.own_head
        self._engine = Engine(self._bert, hardware)
        self.tokenizer = self._bert.tokenizer
        self.run: dict[str, Any] | None = self._record.run if self._record else None

    def predict(self, inputs: Input | Iterable[Input], *, task: str | None = None) -> Any:
        """One input gives one result, and a list gives a list.

        By default the task is the model's own. A pre-trained model's is `fill`, or `next` for a pair with no mask.
        """
        results = list(stream_predictions(self, listed(inputs), task))
        return results[0] if is_one(inputs) else results

    def embed(self, inputs: Input | Iterable[Input]) -> NDArray[np.float32]:
        """[H] for one input, and [N, H] for a list."""
        row = np.dtype((np.float32, (self._bert.network.config.hidden_size,)))
        vectors: NDArray[Any] = np.fromiter(stream_embeddings(self, listed(inputs)), row)
        return vectors[0] if is_one(inputs) else vectors

    def evaluate(
        self,
        data: Paths | None = None,
        *,
        texts: Texts | None = None,
        rows: Rows | None = None,
        text_column: ColumnNames | None = None,
        label_column: str | int | None = None,
        header: bool | None = None,
        format: str | None = None,
        sheet: str | int | None = None,
        encoding: str | None = None,
    ) -> dict[str, Any]:
        """Scores a task's model on labelled files or `rows`, and a pre-trained one on a corpus or `texts`."""
        reading = ReadOptions.given(text_column, header, format, encoding, sheet, label_column)
        if self._head is None and rows is None and label_column is None:
            return self._evaluate_pretraining(data, texts, reading)
        if self._head is None:
            raise InputError(f"{self._bert.name} has no head for labels. Train one with `bertsmith finetune`.")
        settings = self._head.settings
        if texts is not None:
            raise InputError(f"The task {settings.task} is scored on labelled data. Give files or rows=.")
        labelled = read_dataset(data, rows, reading, settings.expected)
        if self._record is None:
            settings = numbered_like(labelled, settings)
        task = task_type(settings)(self._bert, Head(settings, self._head.network))
        labelled = task.normalised(labelled, settings.labels)
        check_labels(labelled, settings, self._bert.name)
        report = task.evaluate(labelled.examples, Engine(self._bert, self._hardware, "row").ask)
        for warning in report["warnings"]:
            warn(warning)
        return {"task": settings.name, "rows": len(labelled.examples)} | report

    def _evaluate_pretraining(
        self, data: Paths | None, texts: Texts | None, reading: ReadOptions
    ) -> dict[str, Any]:
        self._bert.require(MASKED_WORD)
        corpus = prepare(open_source(data, texts, reading), self.tokenizer)
        note(f"Scoring {counted(len(corpus.tokens), 'token')}.")
        metrics = Scorer(self._bert, self._hardware)(Part.whole(corpus))
        return {"task": "fill", "rows": corpus.documents, "metrics": metrics}

    def info(self) -> dict[str, Any]:
        """The shape, where the parameters are, and what has been trained."""
        info = describe_shape(self._bert.network.config)
        settings = self._head.settings if self._head else None
        return info | {
            "task": settings.name if settings else "fill" if MASKED_WORD in self._bert.heads else None,
            "labels": list(settings.labels) if settings else [],
            "max_length": settings.length if settings else self._bert.positions,
            "head_parameters": {
                f"{head}_head": info["head_parameters"][f"{head}_head"] for head in sorted(self._bert.heads)
            },
            "finished": self._record.finished if self._record else True,
        }

    def export(self, output: AnyPath) -> dict[str, Any]:
        """Writes fp32 ONNX with its tokenizer and labels, once it has been checked against the model."""
        return export_model(self._as_stored(), output)

    def explain(
        self,
        text: Input,
        pair: str | None = None,
        *,
        choices: Sequence[str] | None = None,
        output: AnyPath | None = None,
    ) -> Page:
        """An HTML page that follows one input through the model, saved in `output` if given.

        It is a string, which a notebook shows as the page.
        """
        others = {name: value for name, value in (("pair", pair), ("choices", choices)) if value is not None}
        sides = sides_of({**(text if isinstance(text, Mapping) else {"text": text}), **others})
        file = None if output is None else OutputFile.checked(output, (".html", ".htm"))
        page = explain(self._engine, self._as_stored().network.bert, sides)
        if file:
            with file.writing() as draft:
                draft.write(page.encode(errors="replace"))
        return page

    def _as_stored(self) -> TrainedBert:
        """The weights in use have been laid out for this machine's kernels."""
        with keeping_notes(quiet=True):  # they were made when it was loaded
            stored, record = read_model(self._files)
        if record != self._record:
            raise InputError(f"{self._bert.name} has changed since it was loaded. Load it again.")
        return stored

    def __repr__(self) -> str:
        return f"<bertsmith.Model {self._bert.name!r} on {self._hardware}>"


def load(model: AnyPath, *, device: str | None = None, precision: str = "auto") -> Model:
    """Opens a model folder, or a BERT on the Hugging Face hub."""
    hardware = Hardware.choose(device, precision)
    loaded = Model(ModelFiles.locate(model), hardware)
    if loaded._record and not loaded._record.finished:
        warn(f"{model} is from a run that was interrupted or has not finished. Its training command resumes it.")
    return loaded


def engine_of(model: Model) -> Engine:
    return model._engine


def expected_input(model: Model, task: str | None) -> Expected | None:
    """What a model's task, and the file that it was trained on, say of the columns to read."""
    if model._head and task in (None, model._head.settings.name):
        return model._head.settings.expected
    return Expected(standard_task(task)) if task in TASKS else None


def _predictor(bert: TrainedBert, hardware: Hardware, task: str) -> Predictor:
    if task in _PREDICTORS:
        return _PREDICTORS[task](bert, hardware)
    if bert.head and bert.head.settings.name == task:
        return task_of(bert)
    if task == "similarity":
        return TASKS[task](bert, Head.new(bert.network.bert, HeadSettings(task, bert.positions)))
    raise InputError(f"{bert.name} has no trained head for the task {task}. Train one with `bertsmith finetune`.")


def predictor_choice(model: Model, task: str | None) -> Choose:
    predictor_for, mask = cache(partial(_predictor, model._bert, model._hardware)), mask_pattern(model.tokenizer)
    if task is not None:
        check_choice("--task", task, [*_PREDICTORS, *TASKS])
    task = task or (model._head.settings.name if model._head else None)
    takes_choices = task in TASKS and standard_task(task) == "choice"

    def choose(sides: Sequence[str]) -> Predictor:
        if len(sides) > 2 and not takes_choices:
            raise InputError(f"Choices are for the task choice, and this is {task or 'fill'}.")
        return predictor_for(task or ("next" if len(sides) == 2 and not any(map(mask.search, sides)) else "fill"))

    return choose


def stream_predictions(model: Model, inputs: Iterable[Input], task: str | None) -> Iterator[dict[str, Any]]:
    return model._engine.answers(map(sides_of, inputs), predictor_choice(model, task))


def stream_embeddings(model: Model, inputs: Iterable[Input]) -> Iterator[Vector]:
    return model._engine.ask(map(text_and_pair, inputs), Embed.of(model._bert))
