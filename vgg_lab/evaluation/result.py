"""Per-image predictions, and the metrics computed from them."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

CALIBRATION_BINS = 15
TOP_K = 5
Z_95 = 1.959964


@dataclass
class EvaluationResult:
    """A row for each image, in the split's order."""

    indices: np.ndarray
    labels: np.ndarray
    losses: np.ndarray
    top_classes: np.ndarray  # the five most likely classes, or all if there are fewer
    probabilities: np.ndarray
    boxes: np.ndarray  # (N, 4) from a localization model, otherwise (N, 0)

    @classmethod
    def from_rows(cls, indices: np.ndarray, rows: np.ndarray, class_count: int) -> Self:
        """Parse the gathered results of `build_result_columns`."""
        count = min(TOP_K, class_count)
        top_classes, probabilities, boxes = np.split(rows[:, 2:], [count, 2 * count], axis=1)
        labels, top_classes = rows[:, 0].astype(np.int64), top_classes.astype(np.int64)
        return cls(indices, labels, rows[:, 1], top_classes, probabilities, boxes)

    def compute_log_odds(self) -> np.ndarray:
        """Return the log-odds of the second of two classes. Probabilities near 1 would tie."""
        log_probabilities = np.log(self.probabilities.clip(min=1e-300))
        return (log_probabilities[:, 0] - log_probabilities[:, 1]) * (
            2 * self.top_classes[:, 0] - 1
        )

    @property
    def is_correct(self) -> np.ndarray:
        """Whether each image's most likely class is its own."""
        return self.top_classes[:, 0] == self.labels

    @property
    def in_top5(self) -> np.ndarray:
        """Whether each image's own class is among its five most likely."""
        return (self.top_classes == self.labels[:, None]).any(1)

    def take(self, mask: np.ndarray) -> "EvaluationResult":
        return EvaluationResult(*(column[mask] for column in vars(self).values()))

    def compute_metrics(self) -> dict[str, Any]:
        return {
            "top1": float(self.is_correct.mean()),
            "top5": float(self.in_top5.mean()),
            "loss": float(self.losses.mean()),
            **self._compute_secondary_metrics(),
            "count": len(self.labels),
        }

    def _compute_secondary_metrics(self) -> dict[str, float]:
        from torchmetrics.functional import classification  # slow, and predict has no use for it

        if not np.isfinite(self.probabilities).all():  # The run is about to stop as diverged.
            return {}
        # Only the classes that occur are numbered, because the table of counts is square.
        present_labels, numbers = np.unique(
            [self.top_classes[:, 0], self.labels], return_inverse=True
        )
        predictions, labels = torch.from_numpy(numbers).view(2, -1)
        arguments = predictions, labels, max(2, len(present_labels))
        confidence, is_correct = (
            torch.from_numpy(self.probabilities[:, 0]),
            torch.from_numpy(self.is_correct),
        )
        with allow_nondeterministic_algorithms():
            metrics = {
                "macro_f1": classification.multiclass_f1_score(*arguments),
                "balanced_accuracy": classification.multiclass_recall(*arguments, average=None)[
                    labels.unique()
                ].mean(),
                "calibration_error": classification.binary_calibration_error(
                    confidence.clamp(max=1 - 1e-9), is_correct.long(), CALIBRATION_BINS
                ),
            }
            if self.top_classes.shape[1] == len(labels.unique()) == 2:
                ranks = to_ranks(self.compute_log_odds())
                metrics["roc_auc"] = classification.binary_auroc(ranks, labels)
        return {name: float(value) for name, value in metrics.items()}


@contextlib.contextmanager
def allow_nondeterministic_algorithms() -> Iterator[None]:
    """In deterministic mode torchmetrics counts in memory of images x classes x classes."""
    mode = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode(0)
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(mode)


def build_result_columns(
    logits: Tensor, labels: Tensor, boxes: Tensor | None, offsets: Tensor | None
) -> list[Tensor]:
    """Return what `EvaluationResult.from_rows` needs of a batch."""
    log_probabilities = logits.float().log_softmax(1)
    top_classes = rank_classes(log_probabilities, TOP_K, offsets)
    losses = -log_probabilities.gather(1, labels[:, None])
    columns = [labels[:, None], losses, top_classes, log_probabilities.gather(1, top_classes).exp()]
    return columns if boxes is None else [*columns, boxes]


def to_ranks(scores: np.ndarray) -> Tensor:
    """Return ranks in [0, 1), which torchmetrics takes without a sigmoid that would saturate."""
    return torch.from_numpy(np.unique(scores, return_inverse=True)[1] / len(scores))


def rank_classes(scores: Tensor, count: int, logit_offsets: Tensor | None = None) -> Tensor:
    """Return the best classes. Ties, which bf16 makes common, go to the lower index as in argmax.

    `logit_offsets` are subtracted first, so that a balanced model still finds its rare classes.
    """
    if logit_offsets is not None:
        scores = scores - logit_offsets.to(scores.device)
    return scores.argsort(dim=1, descending=True, stable=True)[:, :count]


def compute_confidence_interval(proportion: float, count: float) -> list[float]:
    """Return Wilson's 95% interval. scipy's takes no fractional `count`, as groups give."""
    z = Z_95
    half_width = z * math.sqrt(proportion * (1 - proportion) / count + (z / count) ** 2 / 4)
    center = proportion + z**2 / count / 2
    return [min(max((center + sign * half_width) / (1 + z**2 / count), 0), 1) for sign in (-1, 1)]


def compute_effective_count(correct: np.ndarray, cluster_ids: np.ndarray) -> float:
    """Return the number of independent images that would give a mean as precise as `correct`'s.

    This is Korn and Graubard's effective sample size, from the cluster-robust variance.
    """
    from scipy.special import stdtrit  # slow, and predict has no use for it

    _, inverse, sizes = np.unique(cluster_ids, return_inverse=True, return_counts=True)
    count, cluster_count, mean = len(correct), len(sizes), float(correct.mean())
    lowest = count**2 / float((sizes**2).sum())  # if each cluster were all right or all wrong
    if cluster_count in (1, count) or mean in (0, 1):
        return lowest
    residuals = np.bincount(inverse, correct - mean)
    variance = cluster_count / (cluster_count - 1) * float((residuals**2).sum()) / count**2
    estimate = min(mean * (1 - mean) / max(variance, 1e-300), count)
    return max(
        estimate * float(Z_95 / stdtrit(cluster_count - 1, 0.975)) ** 2, min(lowest, estimate)
    )
