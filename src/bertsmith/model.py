"""`Model`: the public methods of a loaded model, and how it is copied and pickled."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import deepcopy
from functools import lru_cache, partial
from multiprocessing.reduction import ForkingPickler
from typing import TYPE_CHECKING, Any, Protocol, cast, overload

import numpy as np
from numpy.typing import NDArray

from bertsmith.checkpoint.folder import Snapshot, take_snapshot, unpack_snapshot
from bertsmith.checkpoint.record import base_model
from bertsmith.checkpoint.weights import weight_files
from bertsmith.errors import InputError
from bertsmith.files.model_files import ModelFiles
from bertsmith.files.paths import Stamp
from bertsmith.inference.loaded import LoadedModel
from bertsmith.inference.predict import embed, predict
from bertsmith.inputs import is_single_input
from bertsmith.notes import quietly, warn
from bertsmith.options import (
    AnyPath,
    EmbedOptions,
    EvaluateOptions,
    Input,
    Inputs,
    LoadOptions,
    PickOptions,
    PredictOptions,
    RerankOptions,
    SearchOptions,
)
from bertsmith.results import Evaluation, Export, Info, PickedRow, Prediction, Rank, Run, SearchResult
from bertsmith.runtime.hardware import Hardware
from bertsmith.signatures import Keywords, expand_options, method_of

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


class Model:
    """A trained model. Get one from `bertsmith.load`, `bertsmith.pretrain` or `bertsmith.finetune`.

    It can be copied, pickled, and sent to a process pool.

    Attributes:
        tokenizer: Its `Tokenizer`.
        run: How its training went, as a `bertsmith.results.Run`. None for a third-party model.
    """

    def __init__(self, loaded: LoadedModel) -> None:
        self._loaded = loaded
        self.tokenizer = loaded.tokenizer
        self.run = cast(Run, deepcopy(loaded.record.run)) if loaded.record and loaded.record.run else None

    @_predict_method(PredictOptions)
    def predict(self, inputs: Inputs, options: PredictOptions) -> Any:
        """Predicts with the model's task.

        Args:
            inputs: A string, a dict of `text` with `pair` or `choices`, a list of those, a data frame, or a `Path`.

        Returns:
            A `bertsmith.results.Prediction` for one input, and otherwise a list with one for each, in order.
            For a blank or unreadable text its values are None, and `reason` says why.
        """
        return predict(self._loaded, inputs, options)

    @method_of(EmbedOptions)
    def embed(self, options: EmbedOptions) -> NDArray[np.float32]:
        """Turns texts into vectors.

        Returns:
            An array [H] for one input, and otherwise [N, H]. An unreadable text gets zeros.
        """
        return embed(self._loaded, options)

    @method_of(SearchOptions)
    def search(self, options: SearchOptions) -> Any:
        """Finds the documents that best match each query, by meaning and by words. Their index is cached.

        Returns:
            A `bertsmith.results.SearchResult` for one query, and otherwise a list with one for each, in order.
        """
        from bertsmith.search.run import Search

        search = Search(options)
        if options.rerank is not None:
            search.set_reranker(self._load_beside(options.rerank))
        results: list[SearchResult] = []
        search.run(self._loaded, lambda _, result: results.append(result))
        return results[0] if is_single_input(options.queries) else results

    @method_of(RerankOptions)
    def rerank(self, options: RerankOptions) -> list[Rank]:
        """Orders texts by their relevance to a query, as the server's /rerank does.

        Returns:
            A `bertsmith.results.Rank` for each text, best first.
        """
        from bertsmith.search.run import rerank

        return rerank(self._loaded, options)

    @method_of(EvaluateOptions)
    def evaluate(self, options: EvaluateOptions) -> Evaluation:
        """Scores a fine-tuned model on labelled data, and a pre-trained one on raw text.

        Returns:
            A `bertsmith.results.Evaluation`: the `metrics`, and for a task the trivial `baseline` beside them.
        """
        from bertsmith.finetuning.evaluate import evaluate

        other = None if options.against is None else self._load_beside(options.against)
        return evaluate(self._loaded, options, other)

    @method_of(PickOptions)
    def pick(self, options: PickOptions) -> list[PickedRow]:
        """Chooses the unlabelled rows that are most worth labelling: unsure, and unlike each other.

        Returns:
            A `bertsmith.results.PickedRow` for each, the most useful first.
        """
        from bertsmith.finetuning.pick import pick

        return pick(self._loaded, options)

    def info(self) -> Info:
        """Describes the model.

        Returns:
            A `bertsmith.results.Info`: the shape, where the parameters are, and what has been trained.
        """
        return self._loaded.info()

    def export(self, output: AnyPath, *, precision: str = "fp32") -> Export:
        """Writes ONNX with its tokenizer and labels, once it has been checked against the model.

        Args:
            output: The folder to write.
            precision: "fp32", or "int8" for a quarter of the size.

        Returns:
            A `bertsmith.results.Export`: the graph's inputs and outputs, and how closely it matches the model.
        """
        from bertsmith.conversion.onnx import export_model

        return export_model(self._loaded.stored, output, precision)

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
            choices: The choices, for a model that chooses.
            output: An `.html` file to save the page in.

        Returns:
            The page as a string, which a notebook shows as the page.
        """
        from bertsmith.explain import explain

        return explain(self._loaded, text, pair, choices, output)

    def _load_beside(self, other: "AnyPath | Model") -> LoadedModel:
        """Another model, on this one's device."""
        if not isinstance(other, Model):
            other = _reopen(ModelFiles.locate(other), *self._device_and_precision())
        return other._loaded

    def _unchanged_files(self) -> ModelFiles:
        return self._loaded.unchanged_files()

    def _device_and_precision(self) -> tuple[str, str]:
        return str(self._loaded.hardware.device), self._loaded.hardware.precision

    def __repr__(self) -> str:
        return f"<bertsmith.Model {self._loaded.bert.name!r} on {self._loaded.hardware}>"

    def __copy__(self) -> "Model":
        duplicate = Model(self._loaded)
        duplicate.run = self.run
        return duplicate

    def __deepcopy__(self, memo: dict[int, Any]) -> "Model":
        """Nothing changes the weights, so copies share them."""
        duplicate = Model(self._loaded)
        duplicate.run = deepcopy(self.run, memo)
        return duplicate

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the model's files, so it also opens on a machine that lacks the folder."""
        with suppress(InputError):
            self._loaded.bert.pooling()  # so that a model of the hub has downloaded these settings
        snapshot = take_snapshot(self._unchanged_files())
        name = base_model(self._loaded.files)["name"]  # a path may name its user
        return _from_snapshot, (name, snapshot, *self._device_and_precision())


def load_model(options: LoadOptions) -> Model:
    hardware = Hardware.choose(options.device, options.precision)
    loaded = LoadedModel(ModelFiles.locate(options.model), hardware)
    if loaded.record and not loaded.record.finished:
        warn(f"{options.model} is from a run that was interrupted or has not finished. Its command resumes it.")
    return Model(loaded)


def loaded_model(model: Model) -> LoadedModel:
    """Returns the object that the features take, for the command line and the server."""
    return model._loaded


def _from_snapshot(name: str, snapshot: Snapshot, device: str, precision: str) -> Model:
    """Stored pickles name this function, so it must stay where it is."""
    return _reopen(unpack_snapshot(name, snapshot), device, precision)


def _pickle_by_reference(model: Model) -> tuple[Any, ...]:
    """A process pool pickles the model with every task, and its workers can read the folder."""
    return _reopen, (model._unchanged_files(), *model._device_and_precision(), model._loaded.stamps)


ForkingPickler.register(Model, _pickle_by_reference)


def _reopen(files: ModelFiles, device: str, precision: str, stamps: tuple[Stamp, ...] = ()) -> Model:
    stamps = stamps or tuple(map(Stamp.of, weight_files(files)))
    return Model(_load_once(files, device, precision, stamps))


@lru_cache(maxsize=2)
def _load_once(files: ModelFiles, device: str, precision: str, stamps: tuple[Stamp, ...]) -> LoadedModel:
    """`stamps` is part of the cache's key, so that a folder which has been trained again is read again."""
    with quietly():
        return LoadedModel(files, Hardware.choose(device, precision))
