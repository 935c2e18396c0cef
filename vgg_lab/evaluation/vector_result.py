"""Per-image outputs and targets of the multilabel and regression tasks, and their metrics."""

from dataclasses import dataclass

import numpy as np
import torch

from vgg_lab.evaluation.result import allow_nondeterministic_algorithms, to_ranks

ColumnMetrics = dict[str, float | None]  # None where a metric is undefined


@dataclass
class VectorResult:
    """A row for each image, in the split's order."""

    indices: np.ndarray
    losses: np.ndarray
    targets: np.ndarray  # NaN where a label is masked
    outputs: np.ndarray  # logits, or values in the targets' units

    def take(self, mask: np.ndarray) -> "VectorResult":
        return VectorResult(*(column[mask] for column in vars(self).values()))


def compute_label_metrics(
    logits: np.ndarray, targets: np.ndarray, min_logit: float
) -> ColumnMetrics:
    """Return the metrics of one label over its unmasked images. They need a positive image."""
    from torchmetrics.functional import classification  # slow, and predict has no use for it

    is_known = ~np.isnan(targets)
    logits, truth = logits[is_known], torch.from_numpy(targets[is_known]).long()
    names = ("average_precision", "precision", "recall", "f1")
    if not (count := int(truth.sum())):
        return {"count": 0, **dict.fromkeys(names)}
    decisions = torch.from_numpy(logits >= min_logit).long()
    with allow_nondeterministic_algorithms():
        values = (
            classification.binary_average_precision(to_ranks(logits), truth, validate_args=False),
            classification.binary_precision(decisions, truth, validate_args=False),
            classification.binary_recall(decisions, truth, validate_args=False),
            classification.binary_f1_score(decisions, truth, validate_args=False),
        )
    return {"count": count, **dict(zip(names, map(float, values), strict=True))}


def compute_value_metrics(outputs: np.ndarray, targets: np.ndarray) -> ColumnMetrics:
    """Return the metrics of one regression target. R² needs targets that vary."""
    from torchmetrics.functional import regression

    pair = torch.from_numpy(outputs.copy()), torch.from_numpy(targets.copy())
    r2 = None
    if std := float(targets.std()):  # torchmetrics treats a variance below 1e-4 as zero.
        r2 = float(regression.r2_score(*((values - targets.mean()) / std for values in pair)))
    mae, rmse = regression.mean_absolute_error(*pair), regression.mean_squared_error(*pair, False)
    return {"count": len(targets), "mae": float(mae), "rmse": float(rmse), "r2": r2}


def average_columns(columns: list[ColumnMetrics], names: dict[str, str]) -> dict[str, float]:
    """Return the mean of each metric over the columns that define it, under its name in `names`."""
    defined = {name: [c[key] for c in columns if c[key] is not None] for key, name in names.items()}
    return {name: float(np.mean(values)) for name, values in defined.items() if values}
