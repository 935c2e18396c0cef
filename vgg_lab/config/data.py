"""The `data.*` settings."""

import contextlib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from vgg_lab.config.base import RESUMABLE, BaseConfig, Count, NonNegative
from vgg_lab.config.composition import get_group_defaults
from vgg_lab.utils.errors import UserError
from vgg_lab.utils.sizes import (
    Size,
    normalize_size,
)

Length = Annotated[int, Field(ge=1, le=16384)]
Fraction = Annotated[float, Field(ge=0, le=0.9)]
CROP_AREA = (0.4, 1.0)  # what `augment.area=auto` means with `resize_mode=crop`


def _parse_size(size: Any) -> Size | None:
    return None if size is None else normalize_size(size)


class AugmentConfig(BaseConfig):
    """How training images vary. The defaults change nothing."""

    prefix = "data.augment."
    scale: Length | Sequence[Length] | None = None
    """Scale the short side to this, or to a random length in this range, then crop at random."""
    area: Sequence[Annotated[float, Field(ge=0.001, le=16)]] | Literal["auto"] | None = None
    """In place of `scale`: crop a random fraction of the area. `auto` keeps the whole image."""
    shift: NonNegativeInt | Literal["auto"] = 0
    """Move the crop by up to this many pixels. `auto` is 2 for ten epochs, and 4 after them."""
    flip: bool | Literal["alternate", "auto"] = False
    """Mirror at random; `alternate`: in every other epoch; `auto`: if the labels allow it."""
    trivial: bool = False
    """TrivialAugment: one of 14 operations for each image, at a random strength."""
    color: NonNegative = 0.0
    """The strength of AlexNet's colour shift. The paper's is 0.1."""
    cutout: NonNegativeInt = 0
    """The side of a grey square that hides a part of the crop."""
    mixup: NonNegative = 0.0
    """MixUp's alpha. It blends each image with another."""
    cutmix: NonNegative = 0.0
    """CutMix's alpha. It pastes a square of another image."""
    views: Count | None = None
    """Use only this many fixed augmentations of each image, so frozen layers can be cached."""

    @model_validator(mode="after")
    def _check_ranges(self) -> Self:
        area = None if isinstance(self.area, str) else self.area
        for key, bounds in (("scale", self.scale), ("area", area)):
            if isinstance(bounds, Sequence) and (len(bounds) != 2 or bounds[0] > bounds[1]):
                raise UserError(f"data.augment.{key}={bounds} must be [smallest,largest].")
        if self.scale is not None and self.area is not None:
            raise UserError(
                "data.augment.scale and data.augment.area are two ways to choose a crop. "
                "Set one of them to null."
            )
        return self


class DataConfig(BaseConfig):
    """Which images to use, and how to serve them."""

    prefix = "data."
    source: str | None
    """The kind of data. `data=NAME` sets it, with that kind's usual settings."""
    root: Annotated[str | Path | None, RESUMABLE]
    """Where the images are."""
    batch_size: Count
    """The images behind one optimizer step, over all devices and accumulation steps."""
    num_workers: Annotated[int | None, Field(ge=0, le=256), RESUMABLE]
    """The loader processes for each device. By default the number of cores decides."""
    gpu_decoding: Annotated[bool, RESUMABLE] = False
    """Whether to decode and crop the training JPEGs on the GPU, for a host with few cores."""
    val_fraction: Fraction
    """The fraction of each class to hold out, where the data has no `val` of its own."""
    folds: Annotated[int, Field(ge=2, le=1000)] | None
    """For cross-validation, the number of parts to divide the training images into."""
    fold: NonNegativeInt | None
    """Which of those parts to hold out, counted from 0."""
    image_size: Annotated[Size | None, BeforeValidator(_parse_size)]
    """The input's side, or `[height,width]`. By default, that of the weights or the source."""
    resize: Length | None
    """The length that a test image's short side is scaled to, before its centre is cropped."""
    resize_mode: Literal["auto", "crop", "stretch", "pad"] | None = None
    """How an image is fitted to the input. `auto` keeps all of it; null is as in the weights."""
    mean: Sequence[float] | None
    """What the model subtracts from red, green and blue in [0, 1]."""
    std: Sequence[float] | None
    """What it then divides them by."""
    white_level: Annotated[int, Field(ge=1, le=65535)] | None
    """The value of white in 16-bit files, such as 4095. By default their values decide."""
    image_column: str | int | None
    """The title or number of the column that names the images in a table."""
    label_column: str | int | Annotated[list[str | int], Field(min_length=1)] | None
    """The same for the labels. `task=multilabel` and `task=regression` also take a list."""
    split_column: Annotated[str | int | None, RESUMABLE]
    """The same for the splits, or `none`."""
    image_folder: str | None
    """Where a table's images are, relative to the table."""
    label_pattern: str | None
    """A regular expression whose first group finds the label in an image's path."""
    group_column: Annotated[str | int | None, RESUMABLE] = None
    """The column whose equal values stay in one split, or `none`. By default, a repeating ID."""
    group_pattern: str | None = None
    """A regular expression whose first group finds that ID in an image's path, or `none`."""
    augment: AugmentConfig
    # In Python, each of these four holds the objects themselves.
    transforms: Sequence[Any]
    """Your own transforms, each with a `_target_`. They run on each training crop."""
    train: Any = None
    """With `data=dataset`, your training Dataset, as a `_target_` and its arguments."""
    val: Any = None
    """The same for validation. It is optional."""
    test: Any = None
    """The same for testing. It is optional."""

    @property
    def datasets(self) -> dict[str, Any]:
        """The user's own Datasets, by split."""
        named = {"train": self.train, "val": self.val, "test": self.test}
        return {name: dataset for name, dataset in named.items() if dataset is not None}

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.datasets and self.source != "dataset":
            raise UserError(f"data.{next(iter(self.datasets))} needs data=dataset.")
        if self.root and self.source == "dataset":
            raise UserError(
                "data=dataset has no data.root. Give it to the Dataset: data.train.root"
            )
        if self.transforms and self.source == "boxes":
            raise UserError("data.transforms cannot move boxes. Use data.augment.* instead.")
        if self.resize_mode in ("crop", "pad") and self.source == "boxes":
            raise UserError(
                f"data.resize_mode={self.resize_mode} cannot be used with data=boxes, whose "
                "images are always stretched."
            )
        if self.augment.trivial and self.source == "boxes":
            raise UserError("data.augment.trivial cannot move boxes. Set it to false.")
        return self

    @model_validator(mode="after")
    def _check_folds(self) -> Self:
        if (self.folds, self.fold) == (None, None):
            return self
        if self.folds is None or self.fold is None or self.fold >= self.folds:
            raise UserError(
                "data.folds needs a data.fold from 0 to one less, as in the sweep: "
                "-m data.folds=5 'data.fold=range(5)'"
            )
        if (
            self.source
            and self.val_fraction != get_group_defaults("data", self.source)["val_fraction"]
        ):
            raise UserError("data.folds decides what is held out, so leave out data.val_fraction.")
        return self

    @field_validator("label_pattern", "group_pattern")
    @classmethod
    def _check_pattern(cls, pattern: str | None, info: ValidationInfo) -> str | None:
        if pattern is None or (info.field_name, pattern) == ("group_pattern", "none"):
            return pattern
        with contextlib.suppress(re.error):
            if re.compile(pattern).groups:
                return pattern
        raise UserError(
            f"data.{info.field_name}={pattern} must be a regular expression with a group in "
            "parentheses, such as '([a-z]+)_'."
        )

    @field_validator("augment", mode="before")
    @classmethod
    def _replace_default_crop(cls, augment: Any, info: ValidationInfo) -> Any:
        """A `scale` that the user sets replaces the source's usual `area`, and the reverse."""
        source = info.data.get("source")
        if source and isinstance(augment, dict) and augment.get("scale") and augment.get("area"):
            defaults = get_group_defaults("data", source)["augment"]
            return augment | {
                key: None for key in ("scale", "area") if augment[key] == defaults[key]
            }
        return augment


class EvaluationDataConfig(DataConfig):
    """The data of `evaluate`, where a `val_fraction` of null means the one used in training."""

    val_fraction: Fraction | None  # type: ignore[assignment]
