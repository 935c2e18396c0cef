"""A user's map-style torch Datasets, whose items are (image, label)."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import IterableDataset

from vgg_lab.config.data import DataConfig
from vgg_lab.data.datasets import LazySplits
from vgg_lab.data.datasets.targets import VECTOR_TASKS, build_raw_targets
from vgg_lab.data.io.colors import to_rgb
from vgg_lab.data.randomness import use_seed
from vgg_lab.data.reading import DetailCallback
from vgg_lab.data.split import Split, encode_labels, normalize_class_name
from vgg_lab.utils.errors import UserError


@dataclass
class DatasetImages:
    """The images of a Dataset. Its random transforms are seeded per image."""

    dataset: Any
    names: np.ndarray  # indices into the Dataset
    key: str  # such as "data.train"
    seed: int = 0
    epoch: int = 0

    def get_path(self, index: int) -> str:
        return f"{self.key}[{self.names[index]}]"

    def get_item(self, index: int) -> tuple[Any, Any]:
        with use_seed(self.seed, self.epoch, self.names[index]):
            item = self.dataset[int(self.names[index])]
        if not isinstance(item, tuple | list) or len(item) != 2:
            raise UserError(f"{self.get_path(index)} must be a pair, (image, label).")
        return item[0], item[1]

    def read(self, index: int, detail: DetailCallback | None = None) -> Image.Image:
        return Image.fromarray(as_pixels(self.get_item(index)[0], self.get_path(index)).numpy())

    def take(self, indices: np.ndarray) -> "DatasetImages":
        return replace(self, names=self.names[indices])


def as_pixels(image: Any, origin: str) -> Tensor:
    """Convert a user's grey or RGB image to uint8 (H, W, 3).

    Args:
        image: A PIL image, a tensor (C, H, W) or an array (H, W, C), as in torchvision.
        origin: The config key to name in an error.
    """
    if isinstance(image, Image.Image):
        image = np.array(to_rgb(image, None))
    if isinstance(image, np.ndarray):
        image = torch.from_numpy(np.array(image, order="C"))
        image = image.permute(2, 0, 1) if image.ndim == 3 and image.shape[2] in (1, 3) else image
    if isinstance(image, Tensor) and image.ndim == 2:
        image = image[None]
    if not (isinstance(image, Tensor) and image.ndim == 3 and len(image) in (1, 3)):
        actual = f"the shape {tuple(image.shape)}" if isinstance(image, Tensor) else type(image)
        raise UserError(f"{origin} must give grey or RGB images, but gives {actual}.")
    if image.dtype != torch.uint8:
        low, high = float(image.min()), float(image.max())
        if not (image.is_floating_point() and -0.1 <= low <= high <= 1.1):
            raise UserError(
                f"{origin} must give uint8, or floats in [0, 1], but gives {image.dtype} from "
                f"{low:.3g} to {high:.3g}. Remove any Normalize: the model normalises its input."
            )
        image = image.clamp(0, 1).mul(255).round().byte()
    return image.expand(3, -1, -1).permute(1, 2, 0)


def build_dataset_splits(datasets: Mapping[str, Any], task: str | None) -> LazySplits:
    """Return the splits for the Datasets in `data.train`, `data.val` and `data.test`."""
    if not datasets:
        raise UserError(
            "data=dataset needs +data.train._target_=my_module.MyDataset, or data.test to "
            "evaluate. A checkpoint does not name its Dataset, as loading one never runs code."
        )
    default_classes = next(filter(None, map(_get_class_names, datasets.values())), [])
    images = {name: _wrap_dataset(dataset, name) for name, dataset in datasets.items()}
    load = _load_targets if task in VECTOR_TASKS else _load_split
    return {name: functools.partial(load, images[name], default_classes) for name in images}


def infer_image_size(config: DataConfig) -> int | None:
    """Return the default crop size for a Dataset: its first image's shorter edge, up to 224."""
    for split, dataset in config.datasets.items():
        return min(224, *_wrap_dataset(dataset, split).read(0).size)
    return None


def _wrap_dataset(dataset: Any, split: str) -> DatasetImages:
    is_map_style = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    if not is_map_style or isinstance(dataset, IterableDataset) or not len(dataset):
        raise UserError(f"data.{split} must be a map-style Dataset, with a length above zero.")
    return DatasetImages(dataset, np.arange(len(dataset)), f"data.{split}")


def _get_class_names(dataset: Any) -> list[str]:
    """Return `classes`, as torchvision's Datasets define it. A Subset wraps `dataset`."""
    if not hasattr(dataset, "classes"):
        return _get_class_names(dataset.dataset) if hasattr(dataset, "dataset") else []
    return [normalize_class_name(str(name)) for name in dataset.classes]


def _load_targets(images: DatasetImages, default_classes: list[str]) -> Split:
    labels, classes = _read_labels(images), _get_class_names(images.dataset) or default_classes
    columns = {"target": labels}
    is_vector = (
        isinstance(x, list) and len(x) == len(classes) and str not in map(type, x) for x in labels
    )
    if classes and all(is_vector):
        columns = dict(zip(classes, map(list, zip(*labels, strict=True)), strict=True))
    targets = build_raw_targets(columns, map(images.get_path, range(len(labels))))
    return Split(images, np.arange(len(labels)), targets)


def _load_split(images: DatasetImages, default_classes: list[str]) -> Split:
    labels, classes = _read_labels(images), _get_class_names(images.dataset) or default_classes
    if all(isinstance(label, str) for label in labels):
        return Split(images, *encode_labels([normalize_class_name(label) for label in labels]))
    for index, label in enumerate(labels):
        if not isinstance(label, int) or not 0 <= label < (len(classes) if classes else 10**6):
            raise UserError(
                f"{images.get_path(index)} has the label {label!r}. It must be a class name or a "
                "zero-based class index, unless task=multilabel or task=regression."
            )
    names = classes or [str(index) for index in range(max(labels) + 1)]
    return Split(images, np.array(labels, np.int64), names)


def _read_labels(images: DatasetImages) -> list[Any]:
    """Return the Dataset's `targets` if a sample of its items confirms them, or else read all."""

    def to_python(label: Any) -> Any:
        return label.tolist() if hasattr(label, "tolist") else label

    count = len(images.names)
    targets = [to_python(label) for label in getattr(images.dataset, "targets", ())]
    if len(targets) == count and not getattr(images.dataset, "target_transform", None):
        sample = np.random.default_rng(0).permutation(count)[:500]
        if all(to_python(images.get_item(int(index))[1]) == targets[index] for index in sample):
            return targets
    return [to_python(images.get_item(index)[1]) for index in range(count)]
