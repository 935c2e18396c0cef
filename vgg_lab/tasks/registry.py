"""Looking up a model's task."""

from typing import Any

from vgg_lab.tasks.base import Task
from vgg_lab.tasks.localization import LocalizationTask
from vgg_lab.tasks.multiclass import MulticlassTask
from vgg_lab.tasks.multilabel import MultilabelTask
from vgg_lab.tasks.regression import RegressionTask
from vgg_lab.utils.errors import UserError

_CLASSES: list[Any] = [MulticlassTask, MultilabelTask, RegressionTask, LocalizationTask]
TASKS: dict[str, type[Task]] = {task.name: task for task in _CLASSES}


def get_task(*models: Any) -> Task:
    """Return the task of a model, or of all the models of an ensemble."""
    if len(names := sorted({model.task_name for model in models})) > 1:
        raise UserError(f"An ensemble needs models of one task, not {' and '.join(names)}.")
    return TASKS[names[0]](models)
