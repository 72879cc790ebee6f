"""A trained model, ready to answer."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from copy import copy
from functools import lru_cache
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any, cast, overload

import numpy as np
from numpy.typing import NDArray

from bertsmith.checkpoint.folder import MASKED_WORD
from bertsmith.checkpoint.record import base_model
from bertsmith.checkpoint.weights import Snapshot, take_snapshot, unpack_snapshot, weight_files
from bertsmith.conversion.onnx import export_model
from bertsmith.data.frames import Frame
from bertsmith.data.inputs import InputFile, given_in_python, sides_of
from bertsmith.data.labelled import Rows
from bertsmith.data.labels.values import typed_labels, with_typed_labels
from bertsmith.data.options import ColumnNames, ReadOptions
from bertsmith.data.sources import Paths, Texts, is_one
from bertsmith.errors import InputError
from bertsmith.explain.run import explain
from bertsmith.files.atomic import OutputFile
from bertsmith.files.model_files import ModelFiles
from bertsmith.files.paths import AnyPath, Stamp
from bertsmith.finetuning.evaluate import evaluate_model
from bertsmith.inference.loaded import (
    Input,
    LoadedModel,
    embedding_width,
    expected_input,
    refuse_unreadable_file,
    stream_embeddings,
    stream_predictions,
)
from bertsmith.inference.selection import Selection
from bertsmith.nn.memory import describe_shape
from bertsmith.notes import quietly, warn
from bertsmith.report.page import Page
from bertsmith.results import Evaluation, Export, Info, Prediction, Rank
from bertsmith.runtime.hardware import Hardware
from bertsmith.search.run import Reranking, check_top_k, checked_texts, searcher_for
from bertsmith.tasks.text_options import TextOptions


class Model(LoadedModel):
    """A trained model. Get one from `bertsmith.load`, `bertsmith.pretrain` or `bertsmith.finetune`.

    It can be copied, pickled, and sent to a process pool.

    Attributes:
        tokenizer: Its `Tokenizer`.
        run: How its training went, as a `bertsmith.results.Run`. None for a third-party model.
    """

    @overload
    def predict(  # type: ignore[overload-overlap]
        self,
        inputs: Input,
        *,
        task: str | None = None,
        choices: Sequence[str] | None = None,
        min_score: float | None = None,
        top_k: int | None = None,
        truncate: bool = False,
        prompt: str | None = None,
        prompt_name: str | None = None,
    ) -> Prediction: ...

    @overload
    def predict(
        self,
        inputs: Iterable[Input] | Frame | Path,
        *,
        task: str | None = None,
        choices: Sequence[str] | None = None,
        min_score: float | None = None,
        top_k: int | None = None,
        truncate: bool = False,
        prompt: str | None = None,
        prompt_name: str | None = None,
    ) -> list[Prediction]: ...

    def predict(
        self,
        inputs: Input | Iterable[Input] | Frame | Path,
        *,
        task: str | None = None,
        choices: Sequence[str] | None = None,
        min_score: float | None = None,
        top_k: int | None = None,
        truncate: bool = False,
        prompt: str | None = None,
        prompt_name: str | None = None,
    ) -> Any:
        """Answers the model's task.

        Args:
            inputs: A string, a dict of `text` with `pair` or `choices`, a list of those, a data frame, or a `Path`.
            task: By default the model's own. A pre-trained model's is "fill", or "next" for a pair with no mask,
                and it can do "likelihood". Any model can do "similarity".
            choices: The same choices for every input. A sentence encoder takes them as the names of labels.
            min_score: Under this score, the label or answer is None, and an entity is left out.
            top_k: Give only this many of the best `scores`.
            truncate: Cut a long text to the model's length, where by default it is read whole, in windows.
            prompt: Words to put in front of each text, such as "query: ". "" turns the model's default prompt off.
            prompt_name: The name of one of the prompts that the model declares, in place of `prompt`.

        Returns:
            A `bertsmith.results.Prediction` for one input, and otherwise a list with one for each, in order.
            For a blank or unreadable text its values are None, and `reason` says why.
        """
        options = TextOptions(truncate, prompt, prompt_name)
        selection = Selection(min_score, top_k)
        schema = expected_input(self, task) if choices is None else None
        given = given_in_python(inputs, schema)
        if isinstance(given, InputFile):
            refuse_unreadable_file(self, given, task, choices)
        results = list(stream_predictions(self, given, task, options, selection, choices))
        own = self._head.settings if self._head else None
        if own and task in (None, own.task) and (values := typed_labels(own.labels, own.label_type)):
            results = [with_typed_labels(result, values) for result in results]
        return results[0] if is_one(inputs) else results

    def embed(
        self,
        inputs: Input | Iterable[Input] | Frame | Path,
        *,
        truncate: bool = False,
        prompt: str | None = None,
        prompt_name: str | None = None,
    ) -> NDArray[np.float32]:
        """Turns texts into vectors.

        Args:
            inputs: A string, a dict of `text` with `pair`, a list of those, a data frame, or a file's `Path`.
            truncate: Cut a long text to the model's length, where by default it is read whole, in windows.
            prompt: Words to put in front of each text, such as "query: ". "" turns the model's default prompt off.
            prompt_name: The name of one of the prompts that the model declares, in place of `prompt`.

        Returns:
            An array [H] for one input, and otherwise [N, H]. An unreadable text gets zeros.
        """
        options = TextOptions(truncate, prompt, prompt_name)
        row = np.dtype((np.float32, (embedding_width(self),)))
        vectors: NDArray[Any] = np.fromiter(stream_embeddings(self, given_in_python(inputs, None), options), row)
        return vectors[0] if is_one(inputs) else vectors

    def search(
        self,
        queries: str | Iterable[str],
        documents: Paths | Texts,
        *,
        top_k: int = 10,
        rerank: "AnyPath | Model | None" = None,
        text_column: ColumnNames | None = None,
        header: bool | None = None,
        format: str | None = None,
        sheet: str | int | None = None,
        encoding: str | None = None,
        encoding_errors: str = "strict",
        truncate: bool = False,
        prompt: str | None = None,
        prompt_name: str | None = None,
        document_prompt: str | None = None,
    ) -> Any:
        """Finds the documents that best answer each query. Their vectors are cached for the next search.

        Args:
            queries: A string, or a list of them.
            documents: The path of a file, a folder or a BEIR folder; a data frame; or a list of strings or dicts.
            top_k: How many hits each query gets.
            rerank: A cross-encoder, which rescores the best 100 hits: a folder, a name on the hub, or a `Model`.
            text_column: The column to search, by header or by number from 1. A list is searched as one text.
            header: Whether a table's first row names its columns.
            format: The files' format, such as "text", "csv" or "jsonl". Inferred by default.
            sheet: The sheet of a workbook that has several, by name or by number from 1.
            encoding: The files' encoding, UTF-8 by default.
            encoding_errors: "strict" refuses a byte that the encoding cannot read, and "replace" gives U+FFFD.
            truncate: Cut a long document to the model's length, where by default it scores by its best window.
            prompt: Words to put in front of each query. By default, the model's prompt for queries.
            prompt_name: The name of one of the prompts that the model declares, in place of `prompt`.
            document_prompt: Words to put in front of each document. By default, the model's prompt for those.

        Returns:
            A `bertsmith.results.SearchResult` for one query, and otherwise a list with one for each, in order.
        """
        reading = ReadOptions.from_arguments(locals())
        options = TextOptions(truncate, prompt, prompt_name, document_prompt=document_prompt)
        check_top_k(top_k)
        asked = checked_texts(queries, "queries")
        if rerank is not None and not isinstance(rerank, Model):
            rerank = _shared_load(ModelFiles.locate(rerank), self._hardware)
        reranking = None if rerank is None else Reranking.by(rerank, TextOptions(truncate))
        results = list(searcher_for(self, documents, reading, options).search(asked, top_k, reranking))
        return results[0] if is_one(queries) else results

    def rerank(
        self,
        query: str,
        texts: Iterable[str],
        *,
        raw_scores: bool = False,
        truncate: bool = False,
        prompt: str | None = None,
        prompt_name: str | None = None,
    ) -> list[Rank]:
        """Orders texts by how well they answer a query, as the server's /rerank does.

        Args:
            query: The query.
            texts: A list of strings.
            raw_scores: Give a cross-encoder's logits, and not their sigmoids.
            truncate: Cut a long text to the model's length, where by default it scores by its best window.
            prompt: Words to put in front of the query.
            prompt_name: The name of one of the prompts that the model declares, in place of `prompt`.

        Returns:
            A `bertsmith.results.Rank` for each text, best first.
        """
        reranking = Reranking.by(self, TextOptions(truncate, prompt, prompt_name))
        (query,) = checked_texts([query], "queries")
        return reranking.ranks(query, checked_texts(texts, "texts"), raw_scores)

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
        document_prompt: str | None = None,
    ) -> Evaluation:
        """Scores a fine-tuned model on labelled data, and a pre-trained one on raw text.

        Args:
            data: A file, a folder, a list of files, a BEIR folder, or a data frame.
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
            document_prompt: Words to put in front of each document, where the data has queries and documents.

        Returns:
            A `bertsmith.results.Evaluation`: the `metrics`, and for a task the trivial `baseline` beside them.
        """
        reading = ReadOptions.from_arguments(locals())
        options = TextOptions(truncate, prompt, prompt_name, document_prompt=document_prompt)
        return evaluate_model(self, data, texts, rows, reading, options)

    def info(self) -> Info:
        """Describes the model.

        Returns:
            A `bertsmith.results.Info`: the shape, where the parameters are, and what has been trained.
        """
        info = describe_shape(self._bert.network.config)
        settings = self._head.settings if self._head else None
        info |= {
            "task": settings.task if settings else "fill" if MASKED_WORD in self._bert.heads else None,
            "labels": list(settings.labels) if settings else [],
            "max_length": settings.length if settings else self._bert.positions,
            "head_parameters": {
                f"{head}_head": info["head_parameters"][f"{head}_head"] for head in sorted(self._bert.heads)
            },
            "finished": self._record.finished if self._record else True,
            "kernels": self._hardware.kernels,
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

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the model's files, so it also opens on a machine that lacks the folder."""
        with suppress(InputError):
            self._bert.pooling()  # so that a model of the hub has downloaded these settings
        snapshot = take_snapshot(self._unchanged_files())
        name = base_model(self._files)["name"]  # a path may name its user
        return _from_snapshot, (name, snapshot, str(self._hardware.device), self._hardware.precision)


def _from_snapshot(name: str, snapshot: Snapshot, device: str, precision: str) -> Model:
    """Stored pickles name this function."""
    files = unpack_snapshot(name, snapshot)
    return _reopen(files, tuple(map(Stamp.of, weight_files(files))), device, precision)


def _by_reference(model: Model) -> tuple[Any, ...]:
    """A process pool pickles the model with every task, and its workers can read the folder."""
    hardware = model._hardware
    return _reopen, (model._unchanged_files(), model._stamps, str(hardware.device), hardware.precision)


ForkingPickler.register(Model, _by_reference)


def _shared_load(files: ModelFiles, hardware: Hardware) -> Model:
    return _reopen(files, tuple(map(Stamp.of, weight_files(files))), str(hardware.device), hardware.precision)


def _reopen(files: ModelFiles, stamps: tuple[Stamp, ...], device: str, precision: str) -> Model:
    return copy(_load_once(files, stamps, device, precision))


@lru_cache(maxsize=2)
def _load_once(files: ModelFiles, stamps: tuple[Stamp, ...], device: str, precision: str) -> Model:
    """`stamps` is part of the cache's key, so that a folder which has been trained again is read again."""
    with quietly():
        return Model(files, Hardware.choose(device, precision))


def load(model: AnyPath, *, device: str | None = None, precision: str = "auto") -> Model:
    """Opens a model.

    Args:
        model: A model folder, or a name on the Hugging Face hub. `NAME@REVISION` picks a branch, a tag or a commit.
        device: "cpu", "cuda", "cuda:1" or "mps". By default CUDA if there is one.
        precision: "fp32", "bf16", "fp16", or on a CPU "int16" or "int8". "auto" follows the hardware.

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
