"""A model in memory, ready for inference. The public `Model` holds one, and the features take one."""

import os
from collections.abc import Sequence
from functools import cache, partial
from pkgutil import resolve_name
from typing import cast

import torch

from bertsmith.checkpoint.folder import MASKED_WORD, read_model
from bertsmith.checkpoint.head import Head, HeadSettings
from bertsmith.checkpoint.sbert import refuse_setfit
from bertsmith.checkpoint.weights import weight_files
from bertsmith.errors import InputError, check_choice
from bertsmith.files.model_files import ModelFiles
from bertsmith.files.paths import Stamp
from bertsmith.inference.engine import SMALLER_MODEL, Chooser, Engine
from bertsmith.inference.optimize import optimize_for_inference
from bertsmith.nn.memory import describe_shape
from bertsmith.notes import option
from bertsmith.results import Info
from bertsmith.runtime.hardware import Hardware
from bertsmith.task_table import PRETRAINING_TASK, TASKS, LabelKind, gives_embeddings, label_kind
from bertsmith.tasks.embed import Embed, NearestChoice
from bertsmith.tasks.predictor import PLAIN, Predictor, TextOptions, mask_pattern
from bertsmith.tasks.task import Task, refuse_reranker, task_class, task_of

# The tasks that need no fine-tuned head. As in the task table, each is imported only when it is needed.
_PRETRAINED_TASKS = {
    "fill": "bertsmith.tasks.fill:Fill",
    "next": "bertsmith.tasks.fill:NextSentence",
    "likelihood": "bertsmith.tasks.likelihood:Likelihood",
}


class LoadedModel:
    def __init__(self, files: ModelFiles, hardware: Hardware) -> None:
        _use_one_thread_after_fork()
        self.files = files
        self.hardware = hardware.for_inference()
        with self.hardware.within_memory(SMALLER_MODEL), torch.inference_mode(False):
            self.stored, self.record = read_model(files)
            self.bert = optimize_for_inference(self.stored, self.hardware)
        self.stamps = tuple(map(Stamp.of, weight_files(files)))
        self.head = self.bert.own_head
        self.tokenizer = self.bert.tokenizer
        self.engine = Engine(self.bert, self.hardware)
        self._predictors: dict[str, Predictor] = {}  # by task, each made when it is first needed

    def unchanged_files(self) -> ModelFiles:
        """Returns the model's files, or raises if its weights there are no longer those that were loaded."""
        if any(Stamp.of(stamp.path) != stamp for stamp in self.stamps):
            raise InputError(
                f"{self.bert.name} has changed or moved since it was loaded, and this needs its files. "
                "Load it again."
            )
        return self.files

    def info(self) -> Info:
        info = describe_shape(self.bert.network.config)
        settings = self.head.settings if self.head else None
        heads = [f"{head}_head" for head in sorted(self.bert.heads)]
        info |= {
            "task": settings.task if settings else PRETRAINING_TASK if MASKED_WORD in self.bert.heads else None,
            "labels": list(settings.labels) if settings else [],
            "max_length": settings.length if settings else self.bert.positions,
            "head_parameters": {head: info["head_parameters"][head] for head in heads},
            "finished": self.record.finished if self.record else True,
            "kernels": self.hardware.kernels,
        }
        return cast(Info, info)

    def task(self, options: TextOptions = PLAIN) -> Task:
        """Returns the task of the model's own head."""
        assert self.head is not None
        return cast(Task, self._predictor(self.head.settings.task, options))

    def embedder(self, options: TextOptions, normalize: bool = True) -> Embed:
        refuse_reranker(self.bert)
        return Embed(self.bert, options, normalize)

    def chooser(self, task: str | None, options: TextOptions = PLAIN) -> Chooser:
        """Returns a function from an input's texts to their predictor. By default the task is the model's own."""
        if task is not None:
            check_choice(option("task"), task, [*_PRETRAINED_TASKS, *TASKS])
        elif self.head:
            task = self.head.settings.task
        mask = mask_pattern(self.tokenizer)
        predictor = cache(partial(self._predictor, options=options))
        if options != PLAIN:
            predictor(task or "fill")  # so that options are refused before any input is read

        @cache
        def nearest_choice() -> Predictor:
            refuse_setfit(self.files)
            refuse_reranker(self.bert)
            return NearestChoice(self.bert, options)

        def choose(texts: Sequence[str]) -> Predictor:
            if len(texts) > 2 and gives_embeddings(task):
                return nearest_choice()
            if len(texts) > 2 and label_kind(task) is not LabelKind.CHOICE:
                raise InputError(
                    f"Choices are for the task choice or a sentence encoder, and this is {task or 'fill'}. "
                    f"To choose by this model's embeddings all the same, pass {option('task', 'similarity')}."
                )
            if task is None:
                return predictor("next" if len(texts) == 2 and not any(map(mask.search, texts)) else "fill")
            if len(texts) == 1 and gives_embeddings(task):
                refuse_setfit(self.files)
            return predictor(task)

        return choose

    def _predictor(self, task: str, options: TextOptions) -> Predictor:
        if task not in self._predictors:
            self._predictors[task] = self._new_predictor(task)
        predictor = self._predictors[task]
        if isinstance(predictor, Task) and options != PLAIN:
            return type(predictor)(self.bert, predictor.head, options)
        options.refuse(task)
        return predictor

    def _new_predictor(self, task: str) -> Predictor:
        bert = self.bert
        if task in _PRETRAINED_TASKS:
            return resolve_name(_PRETRAINED_TASKS[task])(bert)
        if bert.head and bert.head.settings.task == task:
            return task_of(bert)
        if gives_embeddings(task):
            refuse_reranker(bert)
            return task_class(task)(bert, Head.new(bert.network.bert, HeadSettings(task, bert.positions)))
        raise InputError(
            f"{bert.name} has no trained head for the task {task}. Train one with `bertsmith finetune`."
        )


@cache
def _use_one_thread_after_fork() -> None:
    """OpenMP's threads do not survive a fork, and a child that asked for them would wait for ever."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=partial(torch.set_num_threads, 1))
