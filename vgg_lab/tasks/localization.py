"""Predicting a class and a box for each image, as in the paper's appendix A."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from vgg_lab.data.batch import Batch
from vgg_lab.data.split import Split
from vgg_lab.evaluation.predictor import BatchPrediction, PreparedImage
from vgg_lab.evaluation.reporting import BOX_COLUMNS
from vgg_lab.evaluation.result import EvaluationResult
from vgg_lab.models.localization import convert_to_corners
from vgg_lab.tasks.base import LabelLoss
from vgg_lab.tasks.box_metrics import compute_box_metrics
from vgg_lab.tasks.localization_predictor import LocalizationPredictor
from vgg_lab.tasks.multiclass import MulticlassTask
from vgg_lab.utils.errors import UserError
from vgg_lab.utils.hardware import Hardware


class LocalizationTask(MulticlassTask):
    """Adds a Euclidean loss on the centre, width and height of the largest object."""

    name = "localization"
    metric_names = ("localization_error", "mean_iou", *MulticlassTask.metric_names)
    output_names = ("logits", "boxes")
    supports_novelty = False
    box_weight = 10.0  # of that loss, relative to the classification loss

    def forward(self, inputs: Tensor, after: str | None) -> Tensor:
        return self.model.run(inputs, after)

    def compute_losses(
        self, outputs: Tensor, batch: Batch, label_loss: LabelLoss
    ) -> tuple[Tensor, Tensor]:
        from torchvision.ops import box_convert  # torchvision takes seconds to import

        if batch.boxes is None or batch.partner_labels is not None:
            raise UserError("Localization needs data with boxes, and no MixUp or CutMix.")
        logits, boxes = self.model.decode(outputs, batch.labels)
        targets = box_convert(batch.boxes, "xyxy", "cxcywh")
        is_visible = (targets[:, 2:] > 0).all(1)  # A crop can miss its object.
        box_losses = (boxes - targets).square().sum(1) * is_visible
        return logits, label_loss(logits, batch) + self.box_weight * box_losses

    def decode(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        logits, boxes = self.model.decode(outputs.float())
        return logits, convert_to_corners(boxes).clamp(0, 1)

    def compute_metrics(self, result: EvaluationResult, split: Split | None) -> dict[str, Any]:
        boxes = split.boxes if split else None
        return result.compute_metrics() | compute_box_metrics(result, boxes)

    def build_predictor(
        self, hardware: Hardware, protocol: str, scales: Any, novelty: bool
    ) -> LocalizationPredictor:
        return LocalizationPredictor(self.models, hardware, protocol, scales)

    def get_prediction_columns(self) -> list[str]:
        titles = super().get_prediction_columns()
        return [*titles[:2], *BOX_COLUMNS, *titles[2:]]

    def build_predictions(
        self, batch: BatchPrediction, images: Sequence[PreparedImage], paths: Sequence[str]
    ) -> list[Any]:
        assert batch.boxes is not None
        predictions = super().build_predictions(batch, images, paths)
        for prediction, image, corners in zip(
            predictions, images, batch.boxes.tolist(), strict=True
        ):
            prediction.box = np.multiply(corners, image.size * 2).round(1).tolist()
        return predictions

    def get_onnx_head(self) -> tuple[list[str], dict[str, Any], list[str]]:
        nodes, constants, outputs = super().get_onnx_head()
        nodes += [
            "lengths = Gather(image_shape, box_axes)",
            "float_lengths = Cast<to=1>(lengths)",
            "fractions = Squeeze(boxes, axis_0)",
            "box = Mul(fractions, float_lengths)",
        ]
        return nodes, constants | {"box_axes": np.array([1, 0, 1, 0])}, [*outputs, "box"]
