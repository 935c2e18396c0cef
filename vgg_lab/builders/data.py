"""The datamodule that the `data.*` settings describe."""

import logging
from typing import Any

from vgg_lab.builders.instantiation import instantiate_callable, instantiate_component
from vgg_lab.config.data import DataConfig
from vgg_lab.data.datamodule import ImageDataModule
from vgg_lab.data.randomness import use_seed
from vgg_lab.models.preprocessing import Preprocessing
from vgg_lab.utils.errors import UserError, format_names
from vgg_lab.utils.sizes import (
    format_size,
)

log = logging.getLogger(__name__)


def instantiate_user_objects(config: DataConfig) -> DataConfig:
    """Return the settings, with the user's transforms and Datasets made from their `_target_`s."""
    transforms = [
        instantiate_callable("data.transforms", component) for component in config.transforms
    ]
    datasets = {}
    for name, component in config.datasets.items():
        with use_seed(0, 0, 0):  # A `random_split` must draw the same for each split, rank and run.
            datasets[name] = instantiate_component(f"data.{name}", component)
    return config.model_copy(update={"transforms": transforms, **datasets})


def build_data(
    config: DataConfig, seed: int, task: str | None, preprocessing: Preprocessing | None = None
) -> ImageDataModule:
    """Return the datamodule for what `instantiate_user_objects` gave. No image is loaded yet."""
    keys: dict[str, Any] = dict(config) | {"task": task}
    if preprocessing is None:
        return ImageDataModule(**keys, seed=seed)
    keys |= {"image_size": preprocessing.size, "resize": preprocessing.resize}
    return ImageDataModule(**keys, seed=seed).copy_with_preprocessing(preprocessing)


def load_splits(data: ImageDataModule) -> None:
    """Load all splits now, so that a fault in the test set does not show only after training."""
    if not data.num_classes:
        raise UserError(f"No training image of {data.dataset.location} has a tag.")
    if data.num_classes < 2 and data.source != "boxes" and data.task == "multiclass":
        raise UserError(
            f"{data.dataset.location} has one class, {data.class_names[0]}. A classifier needs two."
        )
    data.describe()  # reads every file, which must not wait until a signal asks for a checkpoint
    names = filter(data.dataset.has_split, ("train", "val", "test"))
    counts = ", ".join(f"{len(data.get_split(name)):,} {name}" for name in names)
    names_text = f"for task={data.task} ({format_names(data.class_names)})"
    outputs = f"in {data.num_classes} classes" if data.task == "multiclass" else names_text
    log.info(
        "Data: %s images %s, at %s pixels (resize_mode=%s)",
        *(counts, outputs, format_size(data.image_size), data.preprocessing.resize_mode),
    )
