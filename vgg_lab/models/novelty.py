"""Out-of-distribution detection from the input of a model's last layer."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

INLIER_FRACTION = 0.95  # of the held-out images, which are not flagged


class NoveltyDetector(NamedTuple):
    """Training images' features lie near a flat subspace, and other images' features leave it.

    This is the residual score that Wang et al. (2022) study in their paper on ViM.
    """

    mean: Tensor
    directions: Tensor  # the principal components of the training features, as rows
    threshold: float = 1.0

    def __call__(self, features: Tensor) -> Tensor:
        """Return each row's distance from the subspace. Above 1, its image counts as unknown."""
        with torch.autocast("cpu", enabled=False):
            centered = functional.normalize(features.float().cpu()) - self.mean
            residual = centered - centered @ self.directions.T @ self.directions
        return residual.norm(dim=1) / self.threshold


def fit_detector(training: Tensor, held_out: Tensor, class_count: int) -> NoveltyDetector | None:
    """Return a detector for these features, or None if there are too few to set its threshold.

    Args:
        training: A row of features for each of some training images.
        held_out: The same for images that the model has not trained on.
        class_count: The number of classes, each of which needs a direction.
    """
    # At this rank, a new image of the same kind is flagged at most one time in twenty.
    rank = math.ceil((len(held_out) + 1) * INLIER_FRACTION)
    if rank > len(held_out):
        return None
    training = functional.normalize(training)
    component_count = min(class_count + 32, 256, len(training) // 2, training.shape[1] // 2)
    directions = torch.linalg.svd(training - training.mean(0), full_matrices=False).Vh
    detector = NoveltyDetector(training.mean(0), directions[:component_count].clone())
    threshold = float(detector(held_out).kthvalue(rank).values)
    return detector._replace(threshold=max(threshold, 1e-6))
