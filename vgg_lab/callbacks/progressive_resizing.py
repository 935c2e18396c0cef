"""Training on smaller inputs early in a run."""

import math
from collections.abc import Sequence

import torch
from lightning import Callback, Trainer
from torch.nn import functional

from vgg_lab.data.batch import Batch
from vgg_lab.models.base import ImageModel
from vgg_lab.models.vgg import VGG
from vgg_lab.training.classifier import Classifier
from vgg_lab.utils.errors import UserError
from vgg_lab.utils.sizes import (
    Size,
    format_size,
    get_shape,
    scale_size,
)


class ProgressiveResizing(Callback):
    """Downsamples the training batches while the model learns only coarse features.

    Args:
        scales: The input sizes as fractions of the model's, for equal parts of the run.
    """

    def __init__(self, scales: Sequence[float]) -> None:
        self.scales = scales

    def compute_sizes(self, model: ImageModel) -> list[Size]:
        size, side = model.preprocessing.size, model.preprocessing.short_side
        return [scale_size(size, max(1, round(scale * side))) for scale in self.scales]

    def check_model(self, model: ImageModel) -> None:
        """Reject a model that fails on the smaller inputs, before anything is written."""
        hint = "Set progressive_resizing=null"
        if isinstance(model, VGG) and model.architecture.pool == "flatten":
            raise UserError(f"model.pool=flatten takes one size only. {hint}, or model.pool=max.")
        for size in set(self.compute_sizes(model)):
            try:
                with torch.no_grad():
                    model.eval()(torch.zeros(2, 3, *get_shape(size)))
            except (RuntimeError, AssertionError, ValueError):
                raise UserError(
                    f"progressive_resizing={list(self.scales)} gives input size "
                    f"{format_size(size)}, which the model does not accept. {hint}."
                ) from None
            finally:
                model.train()

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: Classifier, batch: Batch, batch_idx: int
    ) -> None:
        progress = min((pl_module.schedule_step + 1) / pl_module.schedule_length, 1)
        size = self.compute_sizes(pl_module.net)[math.ceil(progress * len(self.scales)) - 1]
        if get_shape(size) != batch.images.shape[2:]:  # Antialiasing would blur the finest detail.
            batch.images = functional.interpolate(batch.images, size, mode="bicubic").clamp_(0, 1)
