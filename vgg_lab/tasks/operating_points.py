"""Setting thresholds from `threshold=`, `recall=` and `precision=`, and drawing their curves."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

from vgg_lab.data.split import normalize_class_name
from vgg_lab.evaluation.thresholds import choose_threshold, count_outcomes
from vgg_lab.tasks.base import Task
from vgg_lab.utils.errors import UserError, format_names, require_choice

log = logging.getLogger(__name__)

ClassValues = float | Mapping[str | int, float]


def resolve_class_values(task: Task, key: str, values: ClassValues) -> dict[int, float]:
    """Return the value of `key=` for each class that it refers to, by class index."""
    default_classes = task.get_threshold_classes(key)
    if not isinstance(values, Mapping):
        return dict.fromkeys(default_classes, values)
    if not 0 < len(values) <= len(default_classes):
        raise UserError(f"{key}={values} must name from 1 to {len(default_classes)} class(es).")
    names = [normalize_class_name(str(name)) for name in values]
    for name in names:
        require_choice(f"The class in {key}", name, task.class_names)
    return dict(zip(map(task.class_names.index, names), values.values(), strict=True))


def apply_thresholds(task: Task, values: ClassValues | None) -> None:
    """Set the thresholds in `threshold=`."""
    if values is not None:
        task.set_thresholds(thresholds := resolve_class_values(task, "threshold", values))
        log.info("Thresholds: %s", _describe_thresholds(task, thresholds))


def fit_thresholds(
    task: Task, result: Any, criterion: str, minimums: Mapping[int, float]
) -> dict[str, float]:
    """Choose and set the thresholds of the classes in `minimums`. Return them by class name."""
    thresholds = {}
    for index, minimum in minimums.items():
        scores = task.get_class_scores(result, index)
        if (threshold := choose_threshold(*scores, criterion, minimum)) is not None:
            thresholds[index] = threshold
        elif minimum:
            raise UserError(
                f"No threshold gives {task.class_names[index]} {criterion}={minimum} on val, which "
                f"has it in {int(np.nansum(scores[1]))} of {len(scores[1])} images."
            )
    if thresholds:
        task.set_thresholds(thresholds)
        log.info("Thresholds for %s on val: %s", criterion, _describe_thresholds(task, thresholds))
    return {task.class_names[index]: threshold for index, threshold in thresholds.items()}


def draw_operating_curves(task: Task, result: Any) -> dict[str, Image.Image]:
    """Draw the ROC and precision-recall curves of the most frequent classes that have them."""
    from vgg_lab.visualization.scores import MAX_CURVES, draw_roc_and_pr  # imports matplotlib

    scores = {i: task.get_class_scores(result, i) for i in task.get_threshold_classes("threshold")}
    indices = [index for index, (_, truth) in scores.items() if {0, 1} <= set(np.unique(truth))]
    curves = {}
    for index in sorted(indices, key=lambda i: -np.nansum(scores[i][1]))[:MAX_CURVES]:
        logits, *counts = count_outcomes(*scores[index])
        threshold = task.get_threshold(index)
        position = int((logits >= np.log(threshold) - np.log(max(1 - threshold, 1e-300))).sum())
        curves[task.class_names[index]] = (counts[0], counts[1], position)
    return {"roc_pr": draw_roc_and_pr(curves)} if curves else {}


def _describe_thresholds(task: Task, thresholds: Mapping[int, float]) -> str:
    return format_names([f"{task.class_names[i]} {value:.4g}" for i, value in thresholds.items()])
