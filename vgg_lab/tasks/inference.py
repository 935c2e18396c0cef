"""Predictions for users' images, which the predict command and `net.predict` share."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from vgg_lab.checkpoints.converters.assembly import raise_missing_head
from vgg_lab.data.datasets.user_dataset import as_pixels
from vgg_lab.data.listing import find_images
from vgg_lab.data.reading import DetailCallback, read_image, to_upright_rgb
from vgg_lab.evaluation.predictor import Predictor, PreparedImage
from vgg_lab.evaluation.streaming import ImageStream
from vgg_lab.models.base import ImageModel
from vgg_lab.tasks.base import Task
from vgg_lab.tasks.registry import get_task
from vgg_lab.utils.errors import UserError
from vgg_lab.utils.hardware import choose_hardware

_PILLOW_ARRAY_TYPES = (
    ((), "uint16"),
    ((4,), "uint8"),
)  # arrays of 16-bit grey, and with transparency


def iterate_predictions(
    task: Task, predictor: Predictor, stream: ImageStream
) -> Iterator[list[tuple[PreparedImage, Any]]]:
    """Yield each batch's images, with their predictions."""
    for images, batch in stream.iterate_results(predictor):
        paths = [stream.images.get_path(image.index) for image in images]
        predictions = task.build_predictions(batch, images, paths)
        if batch.novelty is not None:
            for prediction, novelty in zip(predictions, batch.novelty.tolist(), strict=True):
                prediction.unknown = novelty > 1
        yield list(zip(images, predictions, strict=True))


def attach_predictor[ModelT: ImageModel](model: ModelT) -> ModelT:
    """Enable `model.predict`. The function is an attribute, so that it survives pickling."""
    model.predict_function = predict
    return model


def predict(model: ImageModel, images: Any, protocol: str, scales: Any) -> Any:
    """Implement `ImageModel.predict`, which documents the arguments."""
    if not model.class_names:
        raise_missing_head()
    device = model.normalize.mean.device
    hardware = choose_hardware(device.type, [device.index or 0])
    task = get_task(model)
    predictor = task.build_predictor(hardware, protocol, scales, novelty=True)
    items = list(_iterate_images(images))
    inputs = _InputImages(items, np.arange(len(items)), model.preprocessing.white_level)
    stream = ImageStream(inputs, predictor.prepare, predictor.batch_size, hardware.device)
    predictions = [
        prediction
        for batch in iterate_predictions(task, predictor, stream)
        for _, prediction in batch
    ]
    if stream.errors:
        raise UserError("\n".join(stream.errors[:10]))
    if isinstance(images, str | os.PathLike):
        return predictions[0] if Path(images).expanduser().is_file() else predictions
    return predictions if _is_batch(images) else predictions[0]


def _is_batch(images: Any) -> bool:
    return images.ndim == 4 if isinstance(images, np.ndarray | Tensor) else np.iterable(images)


def _iterate_images(images: Any) -> Iterator[Any]:
    if isinstance(images, str | os.PathLike):
        yield from (Path(os.fsdecode(path)) for path in find_images([os.fspath(images)]))
    elif isinstance(images, bytes):
        raise UserError("predict takes no bytes. Open them with PIL.Image.open(io.BytesIO(data)).")
    elif _is_batch(images):
        for item in images:
            yield from _iterate_images(item)
    else:
        yield images.detach().cpu() if isinstance(images, Tensor) else images


@dataclass
class _InputImages:
    """Files, and images in memory."""

    items: list[Any]
    names: np.ndarray
    white_level: int | None

    def get_path(self, index: int) -> str:
        item = self.items[self.names[index]]
        return str(item) if isinstance(item, Path) else f"image {self.names[index]}"

    def read(self, index: int, detail: DetailCallback | None = None) -> Image.Image:
        item = self.items[self.names[index]]
        if isinstance(item, Path):
            return read_image(item, detail=detail, white_level=self.white_level)
        if (
            isinstance(item, np.ndarray)
            and (item.shape[2:], item.dtype.name) in _PILLOW_ARRAY_TYPES
        ):
            item = Image.fromarray(item)
        if isinstance(item, Image.Image):
            return to_upright_rgb(item, self.white_level)
        return Image.fromarray(as_pixels(item, "The input").numpy())

    def take(self, indices: np.ndarray) -> "_InputImages":
        return replace(self, names=self.names[indices])
