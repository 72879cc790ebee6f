"""A model in memory, and what the workflows ask of it. `Model` adds the public methods."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import copy, deepcopy
from functools import cache, partial
from itertools import tee
from typing import Any, Self, cast

import torch

from bertsmith.data.inputs import InputFile, sides_of, with_choices
from bertsmith.data.sources import text_and_pair
from bertsmith.data.tables.roles import ColumnSchema
from bertsmith.disk.model_files import ModelFiles
from bertsmith.disk.paths import AnyPath
from bertsmith.disk.stamps import Stamp
from bertsmith.errors import InputError
from bertsmith.inference.engine import SMALLER_MODEL, Choose, Engine
from bertsmith.inference.optimize import optimize_for_inference
from bertsmith.inference.searching import Indexer
from bertsmith.results import Run
from bertsmith.runtime.hardware import Hardware
from bertsmith.store.folder import read_model
from bertsmith.store.weights import weight_files
from bertsmith.task_table import TASKS
from bertsmith.tasks.predictors import Predictors
from bertsmith.tasks.pretrained.embed import Embed, Vector
from bertsmith.tasks.protocol import Abstaining
from bertsmith.tasks.relevance import refuse_reranker
from bertsmith.tasks.selection import Selection
from bertsmith.tasks.text_options import PLAIN, TextOptions
from bertsmith.text.readability import check_readable

Input = str | Mapping[str, Any]


class LoadedModel:
    def __init__(self, files: ModelFiles, hardware: Hardware) -> None:
        _use_one_thread_after_fork()
        hardware = hardware.for_inference()
        self._files, self._hardware = files, hardware
        with hardware.within_memory(SMALLER_MODEL), torch.inference_mode(False):
            self._stored, self._record = read_model(files)
            self._bert = optimize_for_inference(self._stored, hardware)
        self._stamps = tuple(map(Stamp.of, weight_files(files)))
        self._head = self._bert.own_head
        self._engine = Engine(self._bert, hardware)
        self._predictors = Predictors(self._bert, hardware, files)
        self._indexer = Indexer(self._stored, self._engine)
        self._last_search: tuple[Any, Any] | None = None  # see `searcher_for`
        self.tokenizer = self._bert.tokenizer
        self.run: Run | None = cast(Run, deepcopy(self._record.run)) if self._record and self._record.run else None

    def _unchanged_files(self) -> ModelFiles:
        if any(Stamp.of(stamp.path) != stamp for stamp in self._stamps):
            raise InputError(
                f"{self._bert.name} has changed or moved since it was loaded, and this needs its files. "
                "Load it again."
            )
        return self._files

    def __copy__(self) -> Self:
        duplicate = object.__new__(type(self))
        vars(duplicate).update(vars(self))
        return duplicate

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Nothing changes the weights, so copies share them."""
        duplicate = copy(self)
        duplicate.run = deepcopy(self.run, memo)
        return duplicate

    def __repr__(self) -> str:
        return f"<bertsmith.Model {self._bert.name!r} on {self._hardware}>"


@cache
def _use_one_thread_after_fork() -> None:
    """OpenMP's threads do not survive a fork, and a child that asked for them would wait for ever."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=partial(torch.set_num_threads, 1))


def files_of(model: AnyPath | LoadedModel) -> AnyPath:
    """For the arguments that take a loaded model as well as a folder or a name."""
    return model._unchanged_files() if isinstance(model, LoadedModel) else model


def engine_of(model: LoadedModel) -> Engine:
    return model._engine


def expected_input(model: LoadedModel, task: str | None) -> ColumnSchema | None:
    """What a model's task, and the file that it was trained on, say of the columns to read."""
    if model._head and task in (None, model._head.settings.task):
        return model._head.settings.expected
    return ColumnSchema(task) if task in TASKS else None


def predictor_choice(model: LoadedModel, task: str | None, options: TextOptions = PLAIN) -> Choose:
    return model._predictors.choice(task, options)


def texts_to_read(
    model: LoadedModel, inputs: Iterable[Input], task: str | None, choices: Sequence[str] | None
) -> Iterator[Sequence[str]]:
    """Of each input, what has to be readable for it to get an answer."""
    choose = predictor_choice(model, task)
    for given in inputs:
        sides = sides_of(with_choices(given, choices))
        predictor = choose(sides)
        yield predictor.texts_to_read(sides) if isinstance(predictor, Abstaining) else sides


def refuse_unreadable_file(
    model: LoadedModel, file: InputFile, task: str | None, choices: Sequence[str] | None
) -> None:
    texts = texts_to_read(model, file.quietly(), task, choices)
    check_readable(model.tokenizer, texts, str(file.path), model._bert.name)


def stream_predictions(
    model: LoadedModel,
    inputs: Iterable[Input],
    task: str | None,
    options: TextOptions = PLAIN,
    selection: Selection = Selection(),  # noqa: B008 (immutable)
    choices: Sequence[str] | None = None,
) -> Iterator[dict[str, Any]]:
    asked, kept = tee(sides_of(with_choices(given, choices)) for given in inputs)
    results = model._engine.answers(asked, predictor_choice(model, task, options))
    return (selection(next(kept), result) for result in results)


def stream_embeddings(
    model: LoadedModel, inputs: Iterable[Input], options: TextOptions = PLAIN
) -> Iterator[Vector]:
    refuse_reranker(model._bert)
    if isinstance(inputs, InputFile):
        check_readable(model.tokenizer, map(text_and_pair, inputs.quietly()), str(inputs.path), model._bert.name)
    return model._engine.ask(map(text_and_pair, inputs), Embed.of(model._bert, options))


def embedding_width(model: LoadedModel) -> int:
    return model._bert.pooling().width(model._bert.network.config.hidden_size)
