"""The LightningDataModule for every source."""

import copy
import functools
import logging
import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from lightning import LightningDataModule

from vgg_lab.config.composition import get_group_defaults
from vgg_lab.config.data import CROP_AREA, DataConfig
from vgg_lab.data.batch import Batch, BatchIndices
from vgg_lab.data.datasets import get_source
from vgg_lab.data.datasets.labels import LayoutConfig
from vgg_lab.data.images import EncodedImages
from vgg_lab.data.loader import CachedFeatures, Loader
from vgg_lab.data.preprocessing import resolve_preprocessing
from vgg_lab.data.samplers import SequentialBatchSampler, TrainingBatchSampler, get_uniform_weights
from vgg_lab.data.split import Cutoffs, Split
from vgg_lab.data.splits.dataset_splits import DataSplits
from vgg_lab.data.transforms.augmentation import Augmentation
from vgg_lab.data.transforms.crops import ArrayCropReader, CropReader
from vgg_lab.data.transforms.flip_detection import find_oriented_classes, has_flip_transform
from vgg_lab.data.transforms.gpu_crops import GpuCropReader
from vgg_lab.data.transforms.resize import ResizePolicy
from vgg_lab.data.workers import choose_worker_count
from vgg_lab.models.base import ImageModel
from vgg_lab.models.preprocessing import Preprocessing
from vgg_lab.runs.metrics import TASK_NAMES
from vgg_lab.utils.errors import UserError, format_names, require_choice, require_number
from vgg_lab.utils.hardware import is_discrete
from vgg_lab.utils.sizes import (
    Size,
    count_pixels,
)

log = logging.getLogger(__name__)

MIN_BATCH_PIXEL_COUNT = 2**16  # of an inference batch whose size affects no result
_CPU = torch.device("cpu")


class ImageDataModule(LightningDataModule):
    """Serves a dataset as batches of floats in [0, 1], which unpack as `images, labels`.

    Args:
        source: The value of `data=` on the command line, such as "cifar10" or "folder".
        root: The path of the images, if the source needs one.
        seed: Determines the order of the images and their augmentation.
        task: "multiclass", "multilabel" or "regression". By default the labels determine it.
        **keys: Any other `data.*` keys, with the same defaults as on the command line.
            `batch_size` is the number of images per optimizer step, over all devices.
            `transforms` are callables, and `train`, `val` and `test` are Datasets.
    """

    def __init__(
        self,
        source: str = "cifar10",
        root: str | Path | None = None,
        *,
        seed: int = 0,
        task: str | None = None,
        **keys: Any,
    ) -> None:
        super().__init__()
        require_number("seed", seed, 0, 2**32 - 1, integer=True)
        get_source(source)  # rejects an unknown name
        if task is not None:
            require_choice("task", task, TASK_NAMES)
        self._task = task
        keys |= {"source": source, "root": root}
        if DataConfig.model_fields.keys() - keys.keys():  # A command passes every key.
            overrides = {key: value for key, value in keys.items() if value is not None}
            keys = get_group_defaults("data", source) | overrides
        config = DataConfig(**keys)
        self.config, self.preprocessing = config, resolve_preprocessing(config)
        self._is_preprocessing_fixed = False
        self._flip = config.augment.flip  # "auto" is resolved when training images are needed
        self.source, self.root, self.seed = source, root, seed
        self.val_fraction = 1 / config.folds if config.folds else config.val_fraction
        self.batch_size, self.num_workers = config.batch_size, config.num_workers
        self.step_offset = 0  # nonzero if the training set's size changed on resume
        self.val_cutoffs: Cutoffs | None = None  # from before the run was resumed
        self.cached_features: dict[str, CachedFeatures] = {}
        # Maps an epoch to each image's sampling weight. See `callbacks.hard_images`.
        self.sampling_weights: Callable[[int], np.ndarray | None] = get_uniform_weights
        self._splits: dict[str, Split] = {}
        self._trained_on: list[dict[str, Any] | None] = []
        self._white_level = config.white_level
        self._epochs_served = 0

    @functools.cached_property
    def dataset(self) -> DataSplits:
        """The splits. Downloads run here under a file lock, so only one rank fetches."""
        dataset = DataSplits(
            self.source,
            self.root,
            self.val_fraction,
            self.val_cutoffs,
            trained_on=self._trained_on,
            datasets=self.config.datasets,
            keys=LayoutConfig.from_mapping(dict(self.config) | {"task": self._task}),
            white_level=self._white_level,
            workers=self.num_workers,
            fold=self.config.fold,
        )
        if self.config.white_level and not dataset.white_level:
            raise UserError(f"data.white_level has no effect: no 16-bit file in {dataset.location}")
        return dataset

    @property
    def class_names(self) -> list[str]:
        return self.dataset.get_split("train").class_names

    @property
    def task(self) -> str:
        return self.dataset.get_split("train").task

    @property
    def num_classes(self) -> int:
        return len(self.class_names)

    @property
    def image_size(self) -> Size:
        return self.preprocessing.size

    @property
    def augment(self) -> Augmentation:
        """The augmentation of the training images, with `flip=auto` resolved from them."""
        if self._flip == "auto":
            self._flip = self._resolve_flip()
        augment = self._build_augmentation(self._flip)
        # A zoom would change a target such as a size or a count.
        is_fixed = self.config.augment.area == "auto" and self.task == "regression"
        return augment.model_copy(update={"area": None}) if is_fixed else augment

    def get_split(self, name: str) -> Split:
        """Return a split whose labels index the training classes."""
        if name not in self._splits:
            split, title = (
                self.dataset.get_split(name),
                f"The {name} split of {self.dataset.location}",
            )
            self._splits[name] = split.remap_labels(self.class_names, title)
        return self._splits[name]

    def describe(self) -> dict[str, Any]:
        """Return the checkpoint metadata: how to rebuild the splits, and the training manifest."""
        self.dataset.update_manifest(self._description)
        return self._description

    def add_training_history(self, trained_on: dict[str, Any] | None) -> None:
        """Register the data description of the initial weights or of a teacher."""
        if trained_on not in (None, *self._trained_on, vars(self).get("_description")):
            self._trained_on, self._splits = [*self._trained_on, trained_on], {}
            for attribute in ("dataset", "_description"):
                vars(self).pop(attribute, None)

    def restore(self, description: dict[str, Any]) -> None:
        """Resume from a result of `describe`. Call it before any split is loaded."""
        self.val_cutoffs = description["val_cutoffs"]
        self._white_level = description["white_level"]
        if self._flip == "auto":
            self._flip = description.get("flip", "auto")
        self.add_training_history(description)

    def copy_with_preprocessing(self, preprocessing: Preprocessing) -> "ImageDataModule":
        """Return a copy that serves the same splits with another model's preprocessing."""
        other = copy.copy(self)
        other.preprocessing, other.cached_features = preprocessing, {}
        other._is_preprocessing_fixed = True
        return other

    def match_model(self, model: ImageModel, is_training: bool) -> None:
        """Make this data's preprocessing and the model's agree.

        Training stores the data's in the model. Evaluation uses that of trained weights, unless
        `resize` or `resize_mode` was set.
        """
        config, expected = self.config, model.preprocessing
        is_automatic = config.resize_mode == "auto" and config.resize is None
        if not self._is_preprocessing_fixed:
            if is_automatic and not (is_training or model.has_default_preprocessing):
                self.preprocessing = expected
            else:
                keys = {"image_size": self.image_size, "mean": None, "std": None}
                self.preprocessing = resolve_preprocessing(config.model_copy(update=keys), expected)
        if is_training:
            model.has_default_preprocessing = False
            model.preprocessing = replace(
                expected,
                resize=self.preprocessing.resize,
                resize_mode=self.preprocessing.resize_mode,
                interpolation=self.preprocessing.interpolation,
                white_level=self.dataset.white_level,
                trained_with_flip=bool(self.augment.flip) or self._has_flip_transform(),
            )

    def check_batch_divisibility(self, world_size: int, accumulation_steps: int) -> None:
        if self.batch_size % (part_count := world_size * accumulation_steps):
            raise UserError(
                f"data.batch_size={self.batch_size} does not divide among {world_size} device(s) x "
                f"{accumulation_steps} accumulation step(s). "
                f"Use {math.ceil(self.batch_size / part_count) * part_count}."
            )

    def train_dataloader(self) -> Loader:
        topology = self._get_topology()
        self.check_batch_divisibility(*topology[1:])
        count = len(self.get_split("train"))
        sampler = TrainingBatchSampler(
            count, self.batch_size, self.seed, self._get_position, *topology
        )
        sampler.get_weights = lambda epoch: self.sampling_weights(epoch)  # which may be set later
        return self._build_loader("train", sampler)

    def val_dataloader(self) -> Loader | list[Loader]:
        return self.build_sequential_loader("val") if self.dataset.has_split("val") else []

    def test_dataloader(self) -> Loader | list[Loader]:
        return self.build_sequential_loader("test") if self.dataset.has_split("test") else []

    def predict_dataloader(self) -> Loader:
        name = next(filter(self.dataset.has_split, ("test", "val", "train")))
        return self.build_sequential_loader(name)

    def build_sequential_loader(self, name: str, epoch: int | None = None) -> Loader:
        """Return a loader of this rank's shard in order, augmented only if `epoch` is set."""
        (rank, world_size, _), size = self._get_topology(), self._get_device_batch_size()
        sampler = SequentialBatchSampler(len(self.get_split(name)), size, rank, world_size, epoch)
        return self._build_loader(name, sampler)

    def build_subset_loader(self, name: str, max_count: int, device: torch.device) -> Loader:
        """Return an unsharded loader of at most `max_count` evenly spaced, unaugmented images."""
        indices = self.get_split(name).get_spaced_indices(max_count)
        size = max(
            self._get_device_batch_size(), MIN_BATCH_PIXEL_COUNT // count_pixels(self.image_size)
        )
        requests = [BatchIndices(indices[i : i + size]) for i in range(0, len(indices), size)]
        reader = self.cached_features.get(name) or self._build_reader(name)
        return Loader(reader, requests, device, self._get_worker_count(len(indices), device))

    def build_crop_reader(self, name: str) -> CropReader:
        """Return a reader that crops a split's images one at a time."""
        size, resize = self.preprocessing.size, self.preprocessing.resize
        transforms = self.config.transforms if name == "train" else ()
        augment = self.augment if name == "train" else self._build_augmentation(False)
        policy = ResizePolicy.from_preprocessing(self.preprocessing)
        split = self.get_split(name)
        return CropReader(split, size, resize, augment, self.seed, transforms, policy=policy)

    def sample(self, count: int, epoch: int | None = None) -> Batch:
        """Return `count` training images, equal on every rank and augmented if `epoch` is set."""
        image_count = len(self.get_split("train"))
        sampler = TrainingBatchSampler(image_count, count, self.seed, lambda: (0, 0))
        request = next(iter(sampler))._replace(epoch=epoch)
        return next(iter(Loader(self._build_reader("train"), [request], _CPU)))

    @functools.cached_property
    def _description(self) -> dict[str, Any]:
        return self.dataset.describe() | {"flip": self.augment.flip}

    def _build_augmentation(self, flip: bool | str) -> Augmentation:
        keys: dict[str, Any] = dict(self.config.augment) | {"flip": flip}
        if keys["area"] == "auto" and self.preprocessing.resize_mode == "crop":
            keys["area"] = CROP_AREA
        return Augmentation(**keys)

    def _has_flip_transform(self) -> bool:
        return has_flip_transform([self.config.transforms, self.config.train])

    def _resolve_flip(self) -> bool | Literal["alternate"]:
        if self._has_flip_transform():
            log.info("Mirroring is on (data.augment.flip=auto), as in data.transforms")
        elif self.task == "regression":
            log.info("Mirroring is off (data.augment.flip=auto): it may change a regression target")
            return False
        elif class_names := find_oriented_classes(self.get_split("train"), self.num_workers):
            reason = f"left and right matter for {format_names(class_names)}"
            log.info("Mirroring is off (data.augment.flip=auto): %s", reason)
            return False
        else:
            log.info("Mirroring is on (data.augment.flip=auto): no class was found to depend on it")
        # A few fixed views must cover both orientations, which random flips do not ensure.
        return "alternate" if self.config.augment.views or self.source == "boxes" else True

    def _build_reader(self, name: str, device: torch.device = _CPU) -> CropReader:
        crops = self.build_crop_reader(name)
        # ResidentCrops scales arrays to the input size first, so a zoom would lose their detail.
        zooms_in = crops.augment.scale or crops.augment.area not in (None, "auto")
        needs_original = zooms_in and crops.policy.mode != "crop"
        if not needs_original and ArrayCropReader.can_load(crops.split, crops.size, crops.resize):
            # User transforms process one image at a time, so they run in the loader's workers.
            return ArrayCropReader(**vars(crops)).load(_CPU if crops.transforms else device)
        return crops

    def _build_loader(
        self, name: str, sampler: TrainingBatchSampler | SequentialBatchSampler
    ) -> Loader:
        device = self.trainer.strategy.root_device if self.trainer else _CPU
        reader = self.cached_features.get(name) or self._build_reader(name, device)
        if self.config.gpu_decoding and name == "train" and isinstance(reader, CropReader):
            reader = self._build_gpu_reader(reader, device)
        return Loader(reader, sampler, device, self._get_worker_count(sampler.image_count, device))

    def _build_gpu_reader(self, crops: CropReader, device: torch.device) -> GpuCropReader:
        requirements = {
            "a CUDA device": is_discrete(device.type),
            "image files": isinstance(crops.split.images, EncodedImages),
            "an empty data.transforms": not crops.transforms,
            "bilinear or bicubic resizing": crops.policy.interpolation in ("bilinear", "bicubic"),
        }
        if missing := [name for name, is_met in requirements.items() if not is_met]:
            raise UserError(f"data.gpu_decoding=true needs {missing[0]}. Set it to false.")
        return GpuCropReader(**vars(crops))

    def _get_worker_count(self, count: int, device: torch.device) -> int:
        return choose_worker_count(count, device) if self.num_workers is None else self.num_workers

    def _get_device_batch_size(self) -> int:
        _, world_size, accumulation_steps = self._get_topology()
        return math.ceil(self.batch_size / (world_size * accumulation_steps))

    def _get_topology(self) -> tuple[int, int, int]:
        """Return the rank, the world size and the number of accumulation steps."""
        if (trainer := self.trainer) is None:
            return 0, 1, 1
        return trainer.global_rank, trainer.world_size, trainer.accumulate_grad_batches

    def _get_position(self) -> tuple[int, int]:
        if (trainer := self.trainer) is None or not trainer.training:
            self._epochs_served += 1
            return self._epochs_served - 1, 0
        steps_per_epoch = math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)
        return divmod(trainer.global_step + self.step_offset, steps_per_epoch)
