"""What the multilabel and regression tasks share: one target for each image and output."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from vgg_lab.data.batch import Batch
from vgg_lab.data.split import Split
from vgg_lab.evaluation.predictor import BatchPrediction
from vgg_lab.evaluation.protocols import OUTPUT_AVERAGING
from vgg_lab.evaluation.reporting import MAX_EXAMPLES, describe_headline, draw_examples
from vgg_lab.evaluation.vector_result import ColumnMetrics, VectorResult, average_columns
from vgg_lab.tasks.base import Loss, Task
from vgg_lab.utils.errors import UserError


class VectorTask(Task[VectorResult]):
    averaging = OUTPUT_AVERAGING
    unsupported_keys: ClassVar[tuple[str, ...]] = (
        "label_smoothing",
        "balance_classes",
        "repeat_hard_images",
    )
    mean_names: ClassVar[dict[str, str]]  # for each metric of a column, the name of its mean

    @abstractmethod
    def prepare_loss_inputs(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return the two arguments of the loss."""

    @abstractmethod
    def compute_column_metrics(self, result: VectorResult) -> list[ColumnMetrics]:
        """Return the metrics of each output."""

    def apply_loss(
        self, loss: Loss, logits: Tensor, batch: Batch, weights: Tensor | None
    ) -> Tensor:
        targets = self._as_matrix(batch.labels, logits)
        if batch.partner_labels is not None and batch.mix_lambda is not None:
            targets = batch.partner_labels.lerp(targets, batch.mix_lambda[:, None])
        losses = loss(*self.prepare_loss_inputs(logits, targets))
        return losses.masked_fill(targets.isnan(), 0).mean(1) if losses.ndim == 2 else losses

    def build_columns(self, scores: Tensor, labels: Tensor, boxes: Tensor | None) -> list[Tensor]:
        batch = Batch(scores, self._as_matrix(labels, scores), labels)
        losses = self.apply_loss(self.build_loss(None), scores, batch, None)
        return [losses[:, None], batch.labels, scores]

    def build_result(self, indices: np.ndarray, rows: np.ndarray) -> VectorResult:
        return VectorResult(indices, rows[:, 0], *np.split(rows[:, 1:], 2, axis=1))

    def compute_metrics(self, result: VectorResult, split: Split | None) -> dict[str, Any]:
        is_finite = np.isfinite(result.outputs).all()  # If not, the run is about to stop.
        means = (
            average_columns(self.compute_column_metrics(result), self.mean_names)
            if is_finite
            else {}
        )
        return means | {"loss": float(result.losses.mean()), "count": len(result.indices)}

    def compute_details(
        self, result: VectorResult, split: Split, with_intervals: bool
    ) -> dict[str, Any]:
        columns = self.compute_column_metrics(result)
        details: dict[str, Any] = {"per_class": dict(zip(self.class_names, columns, strict=True))}
        ids = result.indices if split.cluster_ids is None else split.cluster_ids[result.indices]
        if (group_count := len(np.unique(ids))) < len(ids):
            details["group_count"] = group_count
        if split.shares_group is not None and (is_seen := split.shares_group[result.indices]).any():
            unseen = (
                {"count": 0}
                if is_seen.all()
                else self.compute_metrics(result.take(~is_seen), split)
            )
            details["unseen_groups"] = unseen
        return details

    def describe_result(self, metrics: Mapping[str, Any], result: VectorResult) -> list[str]:
        return describe_headline(metrics)

    def build_tables(self, result: VectorResult, split: Split) -> dict[str, Iterable[list[Any]]]:
        columns = self.compute_column_metrics(result)
        rows = [[name, *row.values()] for name, row in zip(self.class_names, columns, strict=True)]
        per_class: list[Any] = [["class", *columns[0]], *rows]
        return {"predictions": self._iterate_rows(result, split), "per_class": per_class}

    def draw_figures(self, result: VectorResult, split: Split) -> dict[str, Image.Image]:
        worst = result.take(np.argsort(-result.losses)[:MAX_EXAMPLES])
        captions = [
            [f"true: {split.format_label(index)}", f"predicted: {prediction.describe()[0]}"]
            for index, prediction in zip(worst.indices, self._predict(worst, split), strict=True)
        ]
        return {"mistakes": draw_examples(split, worst.indices, captions)}

    def _predict(self, result: VectorResult, split: Split) -> list[Any]:
        paths = [split.images.get_path(index) for index in result.indices]
        return self.build_predictions(BatchPrediction(torch.from_numpy(result.outputs)), (), paths)

    def _iterate_rows(self, result: VectorResult, split: Split) -> Iterable[list[Any]]:
        true_titles = [f"true_{name}" for name in self.class_names]
        yield ["path", *self.get_prediction_columns(), *true_titles, "loss"]
        rows = zip(self._predict(result, split), result.targets, result.losses, strict=True)
        for prediction, targets, loss in rows:
            truth = [None if np.isnan(value) else float(f"{value:.7g}") for value in targets]
            yield [prediction.path, *prediction.to_cells(), *truth, round(loss, 6)]

    def _as_matrix(self, labels: Tensor, outputs: Tensor) -> Tensor:
        if labels.numel() != outputs.numel():
            raise UserError(
                f"task={self.name} needs targets of shape {tuple(outputs.shape)}, "
                f"but the batch has {tuple(labels.shape)}."
            )
        return labels.reshape(outputs.shape).float()
