"""Scoring and merging boxes."""

import numpy as np
import torch
from torch import Tensor

from vgg_lab.data.split import Boxes
from vgg_lab.evaluation.result import EvaluationResult


def compute_box_metrics(result: EvaluationResult, truth: Boxes | None) -> dict[str, float]:
    """A hit names a class in the image, and has IoU above 0.5 with any true box of that class.

    The IoU of a wrong class counts as zero. Without boxes there are no metrics.
    """
    from torchvision.ops import box_iou  # torchvision takes seconds to import

    if truth is None:
        return {}
    overlaps = np.zeros(len(result.indices))
    for row, index in enumerate(result.indices):
        rows = truth.get_rows(index)
        candidates = truth.corners[rows][truth.label[rows] == result.top_classes[row, 0]]
        if len(candidates):
            predicted = torch.from_numpy(result.boxes[row : row + 1])
            overlaps[row] = box_iou(predicted, torch.from_numpy(candidates).double()).max()
    return {
        "localization_error": float((overlaps <= 0.5).mean()),
        "mean_iou": float(overlaps.mean()),
    }


def merge_greedily(boxes: Tensor, scores: Tensor, threshold: float = 0.5) -> tuple[Tensor, Tensor]:
    """Merge each best remaining box with those close to it, as OverFeat did.

    Returns the merged boxes and their summed scores, best first.
    """
    from torchvision.ops import box_iou

    merged, totals = [], []
    scores = scores.clamp(min=1e-30)
    while len(boxes):
        best = int(scores.argmax())
        close = box_iou(boxes[best : best + 1], boxes)[0] > threshold
        close[best] = True  # an empty box does not overlap even itself
        totals.append(scores[close].sum())
        merged.append((scores[close] / totals[-1]) @ boxes[close])
        boxes, scores = boxes[~close], scores[~close]
    ranked = torch.stack(totals).sort(descending=True, stable=True)
    return torch.stack(merged)[ranked.indices], ranked.values
