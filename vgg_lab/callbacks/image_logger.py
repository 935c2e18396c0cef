"""Logging images to TensorBoard during training."""

import time
from typing import cast

from lightning import Callback, Trainer
from PIL import Image
from torch import nn

from vgg_lab.data.datamodule import ImageDataModule
from vgg_lab.data.transforms.resize import to_image
from vgg_lab.loggers.tensorboard import RunLogger
from vgg_lab.training.classifier import Classifier
from vgg_lab.visualization.canvas import GREEN, save_png
from vgg_lab.visualization.image_grid import draw_box, draw_image_grid

INTERVAL_SECONDS = 60


class ImageLogger(Callback):
    """Logs an augmented batch at the start, and validation figures about once a minute."""

    _logger: RunLogger | None = None

    def on_train_start(self, trainer: Trainer, pl_module: Classifier) -> None:
        # Under fast_dev_run, Lightning replaces the loggers.
        is_active = trainer.is_global_zero and isinstance(trainer.logger, RunLogger)
        self._logger = cast(RunLogger, trainer.logger) if is_active else None
        self._log_time = time.monotonic()
        if self._logger and trainer.global_step == 0:
            image_grid = draw_augmented_batch(pl_module.datamodule)
            save_png(image_grid, self._logger.run_directory.path / "augmented_batch.png")
            self._logger.log_image("train/augmented_batch", image_grid, 0)

    def on_validation_end(self, trainer: Trainer, pl_module: Classifier) -> None:
        if self._logger is None or trainer.sanity_checking:
            return
        if time.monotonic() - self._log_time > INTERVAL_SECONDS:
            self._log_time, result = time.monotonic(), pl_module.evaluation_result
            assert result is not None
            for name, image in pl_module.task.draw_figures(
                result, pl_module.datamodule.get_split("val")
            ).items():
                self._logger.log_image(f"val/{name}", image, trainer.global_step)
            if weights := draw_first_weights(pl_module.net):
                self._logger.log_image("train/first_filters", weights, trainer.global_step)


def draw_augmented_batch(data: ImageDataModule) -> Image.Image:
    """Draw training images as the model receives them."""
    batch = data.sample(24, epoch=0)
    images = [to_image(image) for image in batch.images]
    if batch.boxes is not None:
        for image, corners in zip(images, batch.boxes.tolist(), strict=True):
            draw_box(image, corners, GREEN)
    return draw_image_grid(
        images, [[data.get_split("train").format_label(index)] for index in batch.indices.tolist()]
    )


def draw_first_weights(model: nn.Module) -> Image.Image | None:
    """Draw the first convolution's kernels, each at full contrast, if its input is RGB."""
    first = next((layer for layer in model.modules() if isinstance(layer, nn.Conv2d)), None)
    if first is None or first.weight.shape[1] != 3:
        return None
    kernels = first.weight.detach()[:128].float()
    kernels = kernels / kernels.abs().amax((1, 2, 3), keepdim=True).clamp(min=1e-12) / 2 + 0.5
    return draw_image_grid([to_image(kernel) for kernel in kernels], columns=16, cell=36)
