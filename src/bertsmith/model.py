"""A trained model, ready to answer."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from copy import copy
from functools import lru_cache, partial
from multiprocessing.reduction import ForkingPickler
from typing import TYPE_CHECKING, Any, Protocol, cast, overload

import numpy as np
from numpy.typing import NDArray

from bertsmith.checkpoint.folder import MASKED_WORD
from bertsmith.checkpoint.record import base_model
from bertsmith.checkpoint.weights import Snapshot, take_snapshot, unpack_snapshot, weight_files
from bertsmith.data.inputs import given_in_python
from bertsmith.data.texts import InputFile
from bertsmith.errors import InputError
from bertsmith.files.atomic import OutputFile
from bertsmith.files.model_files import ModelFiles
from bertsmith.files.paths import Stamp
from bertsmith.inference.loaded import (
    LoadedModel,
    embedding_width,
    expected_input,
    refuse_unreadable_file,
    stream_embeddings,
    stream_predictions,
)
from bertsmith.inference.selection import Selection
from bertsmith.inputs import is_one, sides_of
from bertsmith.labels import typed_labels, with_typed_labels
from bertsmith.nn.memory import describe_shape
from bertsmith.notes import quietly, warn
from bertsmith.options import (
    AnyPath,
    EmbedOptions,
    EvaluateOptions,
    Input,
    Inputs,
    LoadOptions,
    PredictOptions,
    RerankOptions,
    SearchOptions,
)
from bertsmith.results import Evaluation, Export, Info, Prediction, Rank
from bertsmith.runtime.hardware import Hardware
from bertsmith.signatures import Keywords, expand_options, method_of
from bertsmith.tasks.text_options import TextOptions

if TYPE_CHECKING:
    from bertsmith.report.page import Page


class _Predict(Protocol[Keywords]):
    """Tells type checkers that one input gets one prediction, and that many get a list."""

    @overload
    def __call__(self, inputs: Input, *args: Keywords.args, **kwargs: Keywords.kwargs) -> Prediction: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, inputs: Inputs, *args: Keywords.args, **kwargs: Keywords.kwargs) -> list[Prediction]: ...


def _predict_method(options_type: Callable[Keywords, Any]) -> Callable[[Any], _Predict[Keywords]]:
    return partial(expand_options, options_type=options_type)


class Model(LoadedModel):
    """A trained model. Get one from `bertsmith.load`, `bertsmith.pretrain` or `bertsmith.finetune`.

    It can be copied, pickled, and sent to a process pool.

    Attributes:
        tokenizer: Its `Tokenizer`.
        run: How its training went, as a `bertsmith.results.Run`. None for a third-party model.
    """

    @_predict_method(PredictOptions)
    def predict(self, inputs: Inputs, options: PredictOptions) -> Any:
        """Predicts with the model's task.

        Args:
            inputs: A string, a dict of `text` with `pair` or `choices`, a list of those, a data frame, or a `Path`.

        Returns:
            A `bertsmith.results.Prediction` for one input, and otherwise a list with one for each, in order.
            For a blank or unreadable text its values are None, and `reason` says why.
        """
        task, choices = options.task, options.choices
        text_options = TextOptions.of(options)
        selection = Selection(options.min_score, options.top_k)
        schema = expected_input(self, task) if choices is None else None
        given = given_in_python(inputs, schema)
        if isinstance(given, InputFile):
            refuse_unreadable_file(self, given, task, choices)
        results = list(stream_predictions(self, given, task, text_options, selection, choices))
        own = self._head.settings if self._head else None
        if own and task in (None, own.task) and (values := typed_labels(own.labels, own.label_type)):
            results = [with_typed_labels(result, values) for result in results]
        return results[0] if is_one(inputs) else results

    @method_of(EmbedOptions)
    def embed(self, options: EmbedOptions) -> NDArray[np.float32]:
        """Turns texts into vectors.

        Returns:
            An array [H] for one input, and otherwise [N, H]. An unreadable text gets zeros.
        """
        text_options = TextOptions.of(options)
        row = np.dtype((np.float32, (embedding_width(self),)))
        inputs = given_in_python(options.inputs, None)
        vectors: NDArray[Any] = np.fromiter(stream_embeddings(self, inputs, text_options), row)
        return vectors[0] if is_one(options.inputs) else vectors

    @method_of(SearchOptions)
    def search(self, options: SearchOptions) -> Any:
        """Finds the documents that best match each query. Their vectors are cached for the next search.

        Returns:
            A `bertsmith.results.SearchResult` for one query, and otherwise a list with one for each, in order.
        """
        from bertsmith.search.run import Reranking, check_top_k, checked_texts, searcher_for

        text_options = TextOptions.of(options)
        check_top_k(options.top_k)
        asked = checked_texts(options.queries, "queries")
        rerank = options.rerank
        if rerank is not None and not isinstance(rerank, Model):
            rerank = _shared_load(ModelFiles.locate(rerank), self._hardware)
        reranking = None if rerank is None else Reranking.by(rerank, TextOptions(options.truncate))
        searcher = searcher_for(self, options.documents, options.reading, text_options)
        results = list(searcher.search(asked, options.top_k, reranking))
        return results[0] if is_one(options.queries) else results

    @method_of(RerankOptions)
    def rerank(self, options: RerankOptions) -> list[Rank]:
        """Orders texts by their relevance to a query, as the server's /rerank does.

        Returns:
            A `bertsmith.results.Rank` for each text, best first.
        """
        from bertsmith.search.run import Reranking, checked_texts

        reranking = Reranking.by(self, TextOptions.of(options))
        (query,) = checked_texts([options.query], "queries")
        return reranking.ranks(query, checked_texts(options.texts, "texts"), options.raw_scores)

    @method_of(EvaluateOptions)
    def evaluate(self, options: EvaluateOptions) -> Evaluation:
        """Scores a fine-tuned model on labelled data, and a pre-trained one on raw text.

        Returns:
            A `bertsmith.results.Evaluation`: the `metrics`, and for a task the trivial `baseline` beside them.
        """
        from bertsmith.finetuning.evaluate import evaluate_model

        text_options = TextOptions.of(options)
        return evaluate_model(self, options.data, options.texts, options.rows, options.reading, text_options)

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
        from bertsmith.conversion.onnx import export_model

        return cast(Export, export_model(self._stored, output))

    def explain(
        self,
        text: Input,
        pair: str | None = None,
        *,
        choices: Sequence[str] | None = None,
        output: AnyPath | None = None,
    ) -> "Page":
        """Follows one input through the model, on an HTML page.

        Args:
            text: The text, or a dict as for `predict`.
            pair: The second text of a pair.
            choices: The endings, for a model that chooses.
            output: An `.html` file to save the page in.

        Returns:
            The page as a string, which a notebook shows as the page.
        """
        from bertsmith.explain.run import explain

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


def load_model(options: LoadOptions) -> Model:
    hardware = Hardware.choose(options.device, options.precision)
    loaded = Model(ModelFiles.locate(options.model), hardware)
    if loaded._record and not loaded._record.finished:
        warn(
            f"{options.model} is from a run that was interrupted or has not finished. "
            "Its training command resumes it."
        )
    return loaded
