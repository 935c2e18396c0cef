"""The one definition of a better result, for checkpoints, schedules, sweeps and reports."""

import re
from collections.abc import Collection, Mapping

TASK_NAMES = ("multiclass", "multilabel", "regression")  # the values of `task=`
# The built-in metrics, with the format of their values.
METRIC_FORMATS = {
    **dict.fromkeys(("top1", "top5", "map", "macro_f1", "balanced_accuracy"), ".2%"),
    **dict.fromkeys(("macro_precision", "macro_recall", "localization_error"), ".2%"),
    **dict.fromkeys(("mae", "rmse"), ".4g"),
    **dict.fromkeys(("r2", "loss", "roc_auc", "calibration_error", "mean_iou"), ".3f"),
}
HEADLINE_METRICS = ("localization_error", "top1", "map", "r2")  # the first that a task has
COUNT_KEYS = ("count", "group_count")
_LOWER_IS_BETTER = {"loss", "error", "err", "mae", "mse", "rmse", "nll", "ece", "distance"}


def parse_objective(objective: str) -> tuple[str, bool]:
    """Return the metric's name, and whether higher is better: as a sign says, or else its name."""
    name = objective.lstrip("+-").removeprefix("val/")
    if objective.startswith(("+", "-")):
        return name, objective[0] == "+"
    return name, _LOWER_IS_BETTER.isdisjoint(re.split(r"[\W_]+", name.lower()))


def find_headline_metric(names: Collection[str]) -> str:
    """Return the default objective of a result with these metrics."""
    return next((name for name in HEADLINE_METRICS if name in names), "loss")


def list_custom_metrics(metrics: Mapping[str, object]) -> list[str]:
    """Return the names in a split's result that user code has logged."""
    names = [name for name, value in metrics.items() if isinstance(value, int | float)]
    return [name for name in names if name not in (*METRIC_FORMATS, *COUNT_KEYS)]


def get_tiebreak_metric(has_boxes: bool) -> str:
    """Return the metric that changes with every step. Early stopping also monitors it."""
    return "mean_iou" if has_boxes else "loss"


def compute_monitored_score(
    metrics: Mapping[str, float], objective: str | None = None
) -> list[float]:
    """Return a sort key for validation results. Of two lists, the greater is the better.

    Args:
        metrics: One validation result, such as {"top1": 0.9, "loss": 0.3}.
        objective: The primary metric. The tiebreak metric follows it.
    """
    tiebreak = get_tiebreak_metric("localization_error" in metrics)
    pairs = map(parse_objective, (objective or find_headline_metric(metrics), tiebreak))
    return [
        metrics[name] * (1 if is_higher else -1) for name, is_higher in pairs if name in metrics
    ]
