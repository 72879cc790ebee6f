"""From a row of the task table to the class that implements it."""

from pkgutil import resolve_name

from bertsmith.store.folder import TrainedBert
from bertsmith.task_table import TASKS
from bertsmith.tasks.supervised.task import Task


def task_class(name: str) -> type[Task]:
    implementation: type[Task] = resolve_name(TASKS[name].implementation)
    return implementation


def task_of(model: TrainedBert) -> Task:
    assert model.head is not None
    return task_class(model.head.settings.task)(model, model.head)
