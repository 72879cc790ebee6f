"""Which predictor answers an input: the model's own task, or one that it can do without a head."""

from collections.abc import Callable, Sequence
from functools import cache

from bertsmith.disk.model_files import ModelFiles
from bertsmith.errors import InputError, check_choice
from bertsmith.runtime.hardware import Hardware
from bertsmith.store.folder import TrainedBert
from bertsmith.store.head import Head, HeadSettings
from bertsmith.store.sbert.settings import refuse_setfit
from bertsmith.task_table import TASKS, LabelKind, gives_embeddings, label_kind
from bertsmith.tasks.pretrained.fill import Fill, mask_pattern
from bertsmith.tasks.pretrained.likelihood import Likelihood
from bertsmith.tasks.pretrained.nearest_choice import NearestChoice
from bertsmith.tasks.pretrained.next_sentence import NextSentence
from bertsmith.tasks.protocol import Predictor
from bertsmith.tasks.relevance import refuse_reranker
from bertsmith.tasks.supervised.task import Task
from bertsmith.tasks.table import task_class, task_of
from bertsmith.tasks.text_options import TextOptions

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
