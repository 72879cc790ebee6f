"""The tasks that `finetune` teaches."""

from bertsmith.data.options import STANDARD_TASKS
from bertsmith.errors import InputError, check_choice
from bertsmith.store.folder import TrainedBert
from bertsmith.store.head import HeadSettings
from bertsmith.tasks.supervised.choice import Choice
from bertsmith.tasks.supervised.classify import Classify
from bertsmith.tasks.supervised.multilabel import Multilabel
from bertsmith.tasks.supervised.qa import QuestionAnswering
from bertsmith.tasks.supervised.regress import Regress
from bertsmith.tasks.supervised.similarity import Similarity
from bertsmith.tasks.supervised.tag import Tag
from bertsmith.tasks.supervised.task import Task

TASKS: dict[str, type[Task]] = {
    "classify": Classify,
    "multilabel": Multilabel,
    "regress": Regress,
    "tag": Tag,
    "qa": QuestionAnswering,
    "choice": Choice,
    "similarity": Similarity,
}


def standard_task(name: str) -> str:
    """The one of the seven whose files and head this task has: itself, or the one that it extends."""
    check_choice("--task", name, TASKS)
    return next(standard for standard in STANDARD_TASKS if issubclass(TASKS[name], TASKS[standard]))


def task_type(settings: HeadSettings) -> type[Task]:
    if settings.name not in TASKS:
        raise InputError(f"The model is for the task {settings.name}, which this release of bertsmith lacks.")
    return TASKS[settings.name]


def task_of(model: TrainedBert) -> Task:
    assert model.head is not None
    return task_type(model.head.settings)(model, model.head)
