"""A model's input preprocessing, which is stored with its weights."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from vgg_lab.utils.errors import UserError, format_names, require_choice, require_number
from vgg_lab.utils.sizes import (
    MAX_LENGTH,
    Size,
    get_shape,
    get_short_side,
    normalize_size,
)

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
RESIZE_MODES = ("crop", "stretch", "pad")
INTERPOLATIONS = ("bilinear", "bicubic", "lanczos", "nearest")
TIMM_CROP_MODES = {"center": "crop", "squash": "stretch", "border": "pad"}


@dataclass(frozen=True)
class Preprocessing:
    """Scale an image to `resize`, crop `size` from the centre, then normalise.

    Args:
        size: The side of the crop, or its height and width.
        resize: The short side of the frame that an image is scaled to, which has the crop's aspect
            ratio. If it equals the crop's short side, there is no margin.
        mean: What is subtracted from red, green and blue in [0, 1].
        std: What they are then divided by.
        white_level: The value of white in the 16-bit files that the model trained on. None if
            it trained on none; then the values of the input files decide.
        resize_mode: Whether the image covers the frame ("crop"), is stretched to it ("stretch"),
            or fits in it, with the rest filled with `mean` ("pad").
        interpolation: The resampling filter.
        trained_with_flip: Whether training included mirrored images. Only then do test
            protocols mirror. The default applies to weights that do not record it.
    """

    size: Size
    resize: int
    mean: Sequence[float] = IMAGENET_MEAN
    std: Sequence[float] = IMAGENET_STD
    white_level: int | None = None
    resize_mode: str = "crop"
    interpolation: str = "bilinear"
    trained_with_flip: bool = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "size", normalize_size(self.size))
        require_number("data.resize", self.resize, self.short_side, MAX_LENGTH, integer=True)
        require_choice("data.resize_mode", self.resize_mode, RESIZE_MODES)
        require_choice("preprocessing.interpolation", self.interpolation, INTERPOLATIONS)
        if self.white_level is not None:
            require_number("data.white_level", self.white_level, 1, 65535, integer=True)
        for key, low in (("mean", 0.0), ("std", 1e-6)):
            values = getattr(self, key)
            if not isinstance(values, list | tuple) or len(values) != 3:
                raise UserError(f"data.{key}={values} must be three numbers: red, green, blue.")
            for value in values:
                require_number(f"data.{key}", value, low, 1)
            object.__setattr__(self, key, tuple(values))

    @property
    def shape(self) -> tuple[int, int]:
        """The input's height and width."""
        return get_shape(self.size)

    @property
    def short_side(self) -> int:
        return get_short_side(self.size)


def get_eval_preprocessing(model: Any) -> Preprocessing:
    """Return the preprocessing of a model's one evaluation view. Boxes need the whole image."""
    preprocessing = model.preprocessing
    if model.task_name == "localization":
        return replace(preprocessing, resize=preprocessing.short_side, resize_mode="stretch")
    return preprocessing


def get_white_level(models: Iterable[Any]) -> int | None:
    """The white level at which an ensemble's 16-bit files are read, once for all its models."""
    levels = {model.preprocessing.white_level for model in models} - {None}
    if len(levels) > 1:
        raise UserError(
            f"These models expect different white levels: {format_names(sorted(levels))}."
        )
    return levels.pop() if levels else None


def get_default_resize(size: Size) -> int:
    """Return the customary margin around a crop from an image: 256 for 224."""
    return round(get_short_side(size) * 256 / 224)
