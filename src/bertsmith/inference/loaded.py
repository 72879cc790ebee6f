"""A model in memory, and what the workflows ask of it. `Model` adds the public methods."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy, deepcopy
from functools import cache, partial
from itertools import tee
from typing import Any, Self, cast

import torch

from bertsmith.checkpoint.folder import TrainedBert, read_model
from bertsmith.checkpoint.head import Head, HeadSettings
from bertsmith.checkpoint.sbert import refuse_setfit
from bertsmith.checkpoint.weights import weight_files
from bertsmith.data.texts import InputFile
from bertsmith.errors import InputError, check_choice
from bertsmith.files.model_files import ModelFiles
from bertsmith.files.paths import Stamp
from bertsmith.inference.engine import SMALLER_MODEL, Choose, Engine
from bertsmith.inference.optimize import optimize_for_inference
from bertsmith.inference.selection import Selection
from bertsmith.inputs import sides_of, text_and_pair, with_choices
from bertsmith.labels import ColumnSchema
from bertsmith.options import AnyPath, Input
from bertsmith.results import Run
from bertsmith.runtime.hardware import Hardware
from bertsmith.search.index import Indexer
from bertsmith.search.relevance import refuse_reranker
from bertsmith.task_table import TASKS, LabelKind, gives_embeddings, label_kind
from bertsmith.tasks.embed import Embed, Vector
from bertsmith.tasks.fill import Fill, mask_pattern
from bertsmith.tasks.likelihood import Likelihood
from bertsmith.tasks.next_sentence import NextSentence
from bertsmith.tasks.protocol import Abstaining, Predictor
from bertsmith.tasks.similarity import NearestChoice
from bertsmith.tasks.task import Task, task_class, task_of
from bertsmith.tasks.text_options import PLAIN, TextOptions
from bertsmith.text.readability import check_readable

# Which predictor answers an input: the model's own task, or one that it can do without a head.
_PRETRAINED_TASKS: dict[str, Callable[[TrainedBert, Hardware], Predictor]] = {
    "fill": Fill,
    "next": lambda model, _: NextSentence(model),
    "likelihood": Likelihood,
}


class Predictors:
    """Those of one model. Each is made when it is first needed."""

    def __init__(self, model: TrainedBert, hardware: Hardware, files: ModelFiles) -> None:
        self._model = model
        self._hardware = hardware
        self._files = files
        self._mask = mask_pattern(model.tokenizer)
        self._made: dict[str, Predictor] = {}

    def choice(self, task: str | None, options: TextOptions) -> Callable[[Sequence[str]], Predictor]:
        """A function that gives the predictor for an input's texts. With no `task`, it is the model's own."""
        if task is not None:
            check_choice("--task", task, [*_PRETRAINED_TASKS, *TASKS])
        elif self._model.own_head:
            task = self._model.own_head.settings.task
        takes_choices = label_kind(task) is LabelKind.CHOICE

        @cache
        def predictor_for(name: str) -> Predictor:
            if name not in self._made:
                self._made[name] = self._new(name)
            predictor = self._made[name]
            if isinstance(predictor, Task):
                return predictor.with_options(options)
            options.refuse(name)
            return predictor

        @cache
        def nearest_choice() -> Predictor:
            refuse_setfit(self._files)
            refuse_reranker(self._model)
            return NearestChoice(self._model, options)

        def choose(sides: Sequence[str]) -> Predictor:
            if len(sides) > 2 and gives_embeddings(task):
                return nearest_choice()
            if len(sides) > 2 and not takes_choices:
                raise InputError(
                    f"Choices are for the task choice or a sentence encoder, and this is {task or 'fill'}. "
                    "To choose by this model's vectors all the same, pass --task similarity."
                )
            if task is None:
                is_plain_pair = len(sides) == 2 and not any(map(self._mask.search, sides))
                return predictor_for("next" if is_plain_pair else "fill")
            if len(sides) == 1 and task == "similarity":
                refuse_setfit(self._files)
            return predictor_for(task)

        if options.given():
            predictor_for(task or "fill")  # so that a refusal comes before any input is read
        return choose

    def _new(self, task: str) -> Predictor:
        model = self._model
        if task in _PRETRAINED_TASKS:
            return _PRETRAINED_TASKS[task](model, self._hardware)
        if model.head and model.head.settings.task == task:
            return task_of(model)
        if gives_embeddings(task):
            refuse_reranker(model)
            return task_class(task)(model, Head.new(model.network.bert, HeadSettings(task, model.positions)))
        raise InputError(
            f"{model.name} has no trained head for the task {task}. Train one with `bertsmith finetune`."
        )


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
