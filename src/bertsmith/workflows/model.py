"""A trained model, ready to answer."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import copy, deepcopy
from dataclasses import replace
from functools import cache, lru_cache, partial
from multiprocessing.reduction import ForkingPickler
from typing import Any, cast, overload

import numpy as np
import torch
from numpy.typing import NDArray

from bertsmith.corpus.parts import CorpusPart
from bertsmith.corpus.token_cache import prepare
from bertsmith.data.frames import Frame
from bertsmith.data.inputs import given_in_python, sides_of
from bertsmith.data.labelled import Rows, read_dataset
from bertsmith.data.labels.examples import KnownLabels
from bertsmith.data.options import ColumnNames, ReadOptions
from bertsmith.data.sources import Paths, Texts, is_one, open_source, text_and_pair
from bertsmith.data.tables.roles import ColumnSchema
from bertsmith.disk.model_files import ModelFiles
from bertsmith.disk.output_file import OutputFile
from bertsmith.disk.paths import AnyPath
from bertsmith.disk.stamps import Stamp
from bertsmith.errors import InputError
from bertsmith.inference.engine import SMALLER_MODEL, Choose, Engine
from bertsmith.inference.optimize import optimize_for_inference
from bertsmith.nn.parameters import describe_shape
from bertsmith.notes import counted, keeping_notes, note, warn
from bertsmith.report.page import Page
from bertsmith.results import Evaluation, Export, Info, Prediction, Run
from bertsmith.runs.labelled_data import check_labels, numbered_like
from bertsmith.runtime.hardware import Hardware
from bertsmith.store.folder import MASKED_WORD, read_model
from bertsmith.store.head import Head
from bertsmith.store.sbert.settings import refuse_setfit
from bertsmith.store.snapshot import Snapshot, take_snapshot, unpack_snapshot
from bertsmith.store.weights import weight_files
from bertsmith.task_table import TASKS, gives_embeddings
from bertsmith.tasks.objectives.pretraining import Scorer
from bertsmith.tasks.predictors import Predictors
from bertsmith.tasks.pretrained.embed import Embed, Vector
from bertsmith.tasks.table import task_of
from bertsmith.tasks.text_options import PLAIN, TextOptions
from bertsmith.workflows.explain.page import explain
from bertsmith.workflows.export import export_model

Input = str | Mapping[str, Any]


class Model:
    """A trained model. Get one from `bertsmith.load`, `bertsmith.pretrain` or `bertsmith.finetune`.

    It can be copied, pickled, and sent to a process pool.

    Attributes:
        tokenizer: Its `Tokenizer`.
        run: How its training went, as a `bertsmith.results.Run`. None for a third-party model.
    """

    def __init__(self, files: ModelFiles, hardware: Hardware) -> None:
        _use_one_thread_after_fork()
        self._files, self._hardware = files, hardware
        with hardware.within_memory(SMALLER_MODEL), torch.inference_mode(False):
            self._stored, self._record = read_model(files)
            self._bert = optimize_for_inference(self._stored, hardware)
        self._stamps = tuple(map(Stamp.of, weight_files(files)))
        self._head = self._bert.own_head
        self._engine = Engine(self._bert, hardware)
        self._predictors = Predictors(self._bert, hardware, files)
        self.tokenizer = self._bert.tokenizer
        self.run: Run | None = cast(Run, deepcopy(self._record.run)) if self._record and self._record.run else None

    @overload
    def predict(  # type: ignore[overload-overlap]
        self,
        inputs: Input,
        *,
        task: str | None = None,
        truncate: bool = False,
        prompt: str | None = None,
        prompt_name: str | None = None,
    ) -> Prediction: ...

    @overload
    def predict(
        self,
        inputs: Iterable[Input] | Frame,
        *,
        task: str | None = None,
        truncate: bool = False,
        prompt: str | None = None,
        prompt_name: str | None = None,
    ) -> list[Prediction]: ...

    def predict(
        self,
        inputs: Input | Iterable[Input] | Frame,
        *,
        task: str | None = None,
        truncate: bool = False,
        prompt: str | None = None,
        prompt_name: str | None = None,
    ) -> Any:
        """Answers the model's task.

        Args:
            inputs: A string, a dict of `text` with `pair` or `choices`, a list of those, or a data frame.
            task: By default the model's own. A pre-trained model's is "fill", or "next" for a pair with no mask,
                and it can do "likelihood". Any model can do "similarity".
            truncate: Cut a long text to the model's length, where by default it is read whole, in windows.
            prompt: Words to put in front of each text, such as "query: ". "" turns the model's default prompt off.
            prompt_name: The name of one of the prompts that the model declares, in place of `prompt`.

        Returns:
            A `bertsmith.results.Prediction` for one input, and otherwise a list with one for each, in order.
        """
        options = TextOptions(truncate, prompt, prompt_name)
        results = list(stream_predictions(self, given_in_python(inputs, expected_input(self, task)), task, options))
        return results[0] if is_one(inputs) else results

    def embed(
        self,
        inputs: Input | Iterable[Input] | Frame,
        *,
        truncate: bool = False,
        prompt: str | None = None,
        prompt_name: str | None = None,
    ) -> NDArray[np.float32]:
        """Turns texts into vectors.

        Args:
            inputs: A string, a dict of `text` with `pair`, a list of those, or a data frame.
            truncate: Cut a long text to the model's length, where by default it is read whole, in windows.
            prompt: Words to put in front of each text, such as "query: ". "" turns the model's default prompt off.
            prompt_name: The name of one of the prompts that the model declares, in place of `prompt`.

        Returns:
            An array [H] for one input, and otherwise [N, H].
        """
        options = TextOptions(truncate, prompt, prompt_name)
        row = np.dtype((np.float32, (embedding_width(self),)))
        vectors: NDArray[Any] = np.fromiter(stream_embeddings(self, given_in_python(inputs, None), options), row)
        return vectors[0] if is_one(inputs) else vectors

    def evaluate(
        self,
        data: Paths | Rows | None = None,
        *,
        texts: Texts | None = None,
        rows: Rows | None = None,
        text_column: ColumnNames | None = None,
        label_column: str | int | None = None,
        labels: Sequence[str] | str | None = None,
        header: bool | None = None,
        format: str | None = None,
        sheet: str | int | None = None,
        encoding: str | None = None,
        encoding_errors: str = "strict",
        truncate: bool = False,
        prompt: str | None = None,
        prompt_name: str | None = None,
    ) -> Evaluation:
        """Scores a fine-tuned model on labelled data, and a pre-trained one on raw text.

        Args:
            data: A file, a folder, a list of files, or a data frame.
            texts: Raw text in memory, in place of `data`.
            rows: Labelled dicts, tuples or a data frame, in place of `data`.
            text_column: A table's column of texts, by header or by number from 1, or a list of two for pairs.
            label_column: The column of labels.
            labels: The names of labels that the data gives as numbers, in the order of those numbers.
            header: Whether a table's first row names its columns.
            format: The files' format, such as "text", "csv" or "jsonl". Inferred by default.
            sheet: The sheet of a workbook that has several, by name or by number from 1.
            encoding: The files' encoding, UTF-8 by default.
            encoding_errors: "strict" refuses a byte that the encoding cannot read, and "replace" gives U+FFFD.
            truncate: Cut a long text to the model's length, where by default it is read whole, in windows.
            prompt: Words to put in front of each text, such as "query: ". "" turns the model's default prompt off.
            prompt_name: The name of one of the prompts that the model declares, in place of `prompt`.

        Returns:
            A `bertsmith.results.Evaluation`: the `metrics`, and for a task the trivial `baseline` beside them.
        """
        reading = ReadOptions.from_arguments(locals())
        options = TextOptions(truncate, prompt, prompt_name)
        if self._head is None and rows is None and label_column is None:
            options.refuse("fill")
            return self._evaluate_pretraining(data, texts, reading)
        if self._head is None:
            raise InputError(f"{self._bert.name} has no head for labels. Train one with `bertsmith finetune`.")
        settings = self._head.settings
        if texts is not None:
            raise InputError(f"The task {settings.task} is scored on labelled data. Give files or rows=.")
        known = KnownLabels(settings.labels, model_tags=partial(list, settings.labels))
        try:
            labelled = read_dataset(data, rows, reading, settings.expected, known)
        except InputError:
            if gives_embeddings(settings.task):
                refuse_setfit(self._files)
            raise
        if self._record is None:
            settings = numbered_like(labelled, settings)
        task = task_of(replace(self._bert, head=Head(settings, self._head.network))).with_options(options)
        labelled = task.normalised(labelled, settings.labels)
        check_labels(labelled, settings, self._bert.name)
        report = task.evaluate(labelled.examples, Engine(self._bert, self._hardware, "row").ask)
        for warning in report["warnings"]:
            warn(warning)
        return cast(Evaluation, {"task": settings.name, "rows": len(labelled.examples)} | report)

    def _evaluate_pretraining(self, data: Any, texts: Texts | None, reading: ReadOptions) -> Evaluation:
        self._bert.require(MASKED_WORD)
        corpus = prepare(open_source(data, texts, reading), self.tokenizer)
        note(f"Scoring {counted(len(corpus.tokens), 'token')}.")
        metrics = Scorer(self._bert, self._hardware)(CorpusPart.whole(corpus))
        return {"task": "fill", "rows": corpus.documents, "metrics": metrics}

    def info(self) -> Info:
        """Describes the model.

        Returns:
            A `bertsmith.results.Info`: the shape, where the parameters are, and what has been trained.
        """
        info = describe_shape(self._bert.network.config)
        settings = self._head.settings if self._head else None
        info |= {
            "task": settings.name if settings else "fill" if MASKED_WORD in self._bert.heads else None,
            "labels": list(settings.labels) if settings else [],
            "max_length": settings.length if settings else self._bert.positions,
            "head_parameters": {
                f"{head}_head": info["head_parameters"][f"{head}_head"] for head in sorted(self._bert.heads)
            },
            "finished": self._record.finished if self._record else True,
        }
        return cast(Info, info)

    def export(self, output: AnyPath) -> Export:
        """Writes fp32 ONNX with its tokenizer and labels, once it has been checked against the model.

        Args:
            output: The folder to write.

        Returns:
            A `bertsmith.results.Export`: the graph's inputs and outputs, and how closely it matches the model.
        """
        return cast(Export, export_model(self._stored, output))

    def explain(
        self,
        text: Input,
        pair: str | None = None,
        *,
        choices: Sequence[str] | None = None,
        output: AnyPath | None = None,
    ) -> Page:
        """Follows one input through the model, on an HTML page.

        Args:
            text: The text, or a dict as for `predict`.
            pair: The second text of a pair.
            choices: The endings, for a model that chooses.
            output: An `.html` file to save the page in.

        Returns:
            The page as a string, which a notebook shows as the page.
        """
        others = {name: value for name, value in (("pair", pair), ("choices", choices)) if value is not None}
        sides = sides_of({**(text if isinstance(text, Mapping) else {"text": text}), **others})
        file = None if output is None else OutputFile.checked(output, (".html", ".htm"))
        page = explain(self._engine, self._stored.network.bert, sides)
        if file:
            with file.writing() as draft:
                draft.write(page.encode(errors="replace"))
        return page

    def _unchanged_files(self) -> ModelFiles:
        if any(Stamp.of(stamp.path) != stamp for stamp in self._stamps):
            raise InputError(
                f"{self._bert.name} has changed or moved since it was loaded, and this needs its files. "
                "Load it again."
            )
        return self._files

    def __copy__(self) -> "Model":
        duplicate = object.__new__(type(self))
        vars(duplicate).update(vars(self))
        return duplicate

    def __deepcopy__(self, memo: dict[int, Any]) -> "Model":
        """Nothing changes the weights, so copies share them."""
        duplicate = copy(self)
        duplicate.run = deepcopy(self.run, memo)
        return duplicate

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the model's files, so it also opens on a machine that lacks the folder."""
        with suppress(InputError):
            self._bert.pooling()  # so that a model of the hub has downloaded these settings
        snapshot = take_snapshot(self._unchanged_files())
        return _from_snapshot, (self._files.name, snapshot, str(self._hardware.device), self._hardware.precision)

    def __repr__(self) -> str:
        return f"<bertsmith.Model {self._bert.name!r} on {self._hardware}>"


def _from_snapshot(name: str, snapshot: Snapshot, device: str, precision: str) -> Model:
    """Stored pickles name this function."""
    files = unpack_snapshot(name, snapshot)
    return _reopen(files, tuple(map(Stamp.of, weight_files(files))), device, precision)


def _by_reference(model: Model) -> tuple[Any, ...]:
    """A process pool pickles the model with every task, and its workers can read the folder."""
    hardware = model._hardware
    return _reopen, (model._unchanged_files(), model._stamps, str(hardware.device), hardware.precision)


ForkingPickler.register(Model, _by_reference)


def _reopen(files: ModelFiles, stamps: tuple[Stamp, ...], device: str, precision: str) -> Model:
    return copy(_load_once(files, stamps, device, precision))


@lru_cache(maxsize=2)
def _load_once(files: ModelFiles, stamps: tuple[Stamp, ...], device: str, precision: str) -> Model:
    """`stamps` is part of the cache's key, so that a folder which has been trained again is read again."""
    with keeping_notes(quiet=True):
        return Model(files, Hardware.choose(device, precision))


@cache
def _use_one_thread_after_fork() -> None:
    """OpenMP's threads do not survive a fork, and a child that asked for them would wait for ever."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=partial(torch.set_num_threads, 1))


def files_of(model: AnyPath | Model) -> AnyPath:
    """For the arguments that take a loaded model as well as a folder or a name."""
    return model._unchanged_files() if isinstance(model, Model) else model


def load(model: AnyPath, *, device: str | None = None, precision: str = "auto") -> Model:
    """Opens a model.

    Args:
        model: A model folder, or a name on the Hugging Face hub. `NAME@REVISION` picks a branch, a tag or a commit.
        device: "cpu", "cuda", "cuda:1" or "mps". By default CUDA if there is one.
        precision: "fp32", "bf16", "fp16", or "int8" on an x86 CPU. "auto" follows the hardware.

    Returns:
        The model, ready to answer.

    Raises:
        InputError: If the model cannot be found, fetched or read.
    """
    hardware = Hardware.choose(device, precision)
    loaded = Model(ModelFiles.locate(model), hardware)
    if loaded._record and not loaded._record.finished:
        warn(f"{model} is from a run that was interrupted or has not finished. Its training command resumes it.")
    return loaded


def engine_of(model: Model) -> Engine:
    return model._engine


def expected_input(model: Model, task: str | None) -> ColumnSchema | None:
    """What a model's task, and the file that it was trained on, say of the columns to read."""
    if model._head and task in (None, model._head.settings.name):
        return model._head.settings.expected
    return ColumnSchema(task) if task in TASKS else None


def predictor_choice(model: Model, task: str | None, options: TextOptions = PLAIN) -> Choose:
    return model._predictors.choice(task, options)


def stream_predictions(
    model: Model, inputs: Iterable[Input], task: str | None, options: TextOptions = PLAIN
) -> Iterator[dict[str, Any]]:
    return model._engine.answers(map(sides_of, inputs), predictor_choice(model, task, options))


def stream_embeddings(model: Model, inputs: Iterable[Input], options: TextOptions = PLAIN) -> Iterator[Vector]:
    return model._engine.ask(map(text_and_pair, inputs), Embed.of(model._bert, options))


def embedding_width(model: Model) -> int:
    return model._bert.pooling().width(model._bert.network.config.hidden_size)
