"""From a row of the task table to the class that implements it."""

from pkgutil import resolve_name

from bertsmith.store.folder import TrainedBert
from bertsmith.store.head import check_task_exists
from bertsmith.task_table import TASKS
from bertsmith.tasks.supervised.task import Task


def task_class(name: str) -> type[Task]:
    implementation: type[Task] = resolve_name(TASKS[name].implementation)
    return implementation


def task_of(model: TrainedBert) -> Task:
    assert model.head is not None
    name = model.head.settings.name
    check_task_exists(name)
    return task_class(name)(model, model.head)
