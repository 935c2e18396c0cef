"""Predicting one or several numbers for each image."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from vgg_lab.data.split import Split
from vgg_lab.evaluation.predictor import BatchPrediction, PreparedImage
from vgg_lab.evaluation.reporting import describe_metrics
from vgg_lab.evaluation.vector_result import ColumnMetrics, VectorResult, compute_value_metrics
from vgg_lab.tasks.predictions import VectorPrediction
from vgg_lab.tasks.vector import VectorTask
from vgg_lab.utils.errors import UserError

AGREEMENT_TOLERANCE = 0.2  # standard deviations of the training targets


class RegressionTask(VectorTask):
    """The model returns the targets' own units. Losses see standardized values."""

    name = "regression"
    metric_names = ("r2", "mae", "rmse", "loss")
    mean_names: ClassVar = {name: name for name in ("mae", "rmse", "r2")}
    output_names = ("values",)
    unsupported_keys = (*VectorTask.unsupported_keys, "distillation.temperature")

    def build_loss(self, label_smoothing: float | None) -> nn.Module:
        return nn.MSELoss(reduction="none")

    def prepare_model(self, train: Split) -> None:
        if self.model.output_scale is None:
            targets = train.get_targets().astype(np.float64)
            for name, std in zip(self.class_names, targets.std(0), strict=True):
                if not std:
                    raise UserError(f"The target {name} has one value in all training images.")
            self.model.output_scale = torch.from_numpy(targets.std(0)).float()
            self.model.output_shift = torch.from_numpy(targets.mean(0)).float()

    def get_chance_loss(self) -> float:
        return 0.0 if self.model.output_scale is None else 1.0

    def prepare_loss_inputs(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        return self._standardize(outputs), self._standardize(targets)

    def soften(self, outputs: Tensor, temperature: float) -> Tensor:
        # Distillation multiplies the loss by the squared temperature, which this cancels.
        return self._standardize(outputs) / temperature

    def compute_divergence(self, student: Tensor, teacher: Tensor) -> Tensor:
        return (student - teacher).square().mean(1)

    def calibrate(self, outputs: Tensor, labels: Tensor, log_priors: Tensor | None) -> None:
        """Leave the values as they are."""

    def compute_column_metrics(self, result: VectorResult) -> list[ColumnMetrics]:
        return list(map(compute_value_metrics, result.outputs.T, result.targets.T))

    def describe_result(self, metrics: Mapping[str, Any], result: VectorResult) -> list[str]:
        lines, columns = super().describe_result(metrics, result), metrics["per_class"]
        for name, row in list(columns.items())[:10] if len(columns) > 1 else ():
            values = {key: row[key] for key in self.mean_names if row[key] is not None}
            lines.append(f"{name}: {describe_metrics(values)}")
        return lines

    def draw_figures(self, result: VectorResult, split: Split) -> dict[str, Image.Image]:
        from vgg_lab.visualization.scores import draw_predicted_against_true  # imports matplotlib

        scatter = draw_predicted_against_true(result.outputs, result.targets, self.class_names)
        return super().draw_figures(result, split) | {"scatter": scatter}

    def get_prediction_columns(self) -> list[str]:
        reserved = ("path", "unknown", "loss")
        return [f"predicted_{name}" if name in reserved else name for name in self.class_names]

    def build_predictions(
        self, batch: BatchPrediction, images: Sequence[PreparedImage], paths: Sequence[str]
    ) -> list[Any]:
        return [
            VectorPrediction(path, dict(zip(self.class_names, values, strict=True)))
            for path, values in zip(paths, batch.scores.tolist(), strict=True)
        ]

    def describe_output(self, outputs: Tensor, index: int | None) -> tuple[int, str]:
        return index or 0, f"{self.class_names[index or 0]}: {outputs[index or 0]:.5g}"

    def measure_agreement(self, expected: Tensor, actual: Tensor) -> Tensor:
        differences = self._standardize(expected) - self._standardize(actual)
        return (differences.abs() <= AGREEMENT_TOLERANCE).float().mean(1)

    def get_onnx_head(self) -> tuple[list[str], dict[str, Any], list[str]]:
        return ["prediction = Squeeze(values, axis_0)"], {}, ["prediction"]

    def _standardize(self, values: Tensor) -> Tensor:
        scale, shift = self.model.output_scale, self.model.output_shift
        return values if scale is None else (values - shift.to(values)) / scale.to(values)
