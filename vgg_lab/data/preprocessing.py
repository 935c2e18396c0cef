"""Resolving a run's preprocessing from its `data.*` config and its initial weights."""

from collections.abc import Sequence
from dataclasses import replace

from vgg_lab.config.data import DataConfig
from vgg_lab.data.datasets import get_source
from vgg_lab.data.datasets.user_dataset import infer_image_size
from vgg_lab.models.preprocessing import Preprocessing
from vgg_lab.utils.sizes import (
    get_short_side,
)


def resolve_preprocessing(
    config: DataConfig, expected: Preprocessing | None = None, inherits: bool = False
) -> Preprocessing:
    """Merge `config` over `expected`, and that over the source's defaults.

    Args:
        config: The `data.*` config.
        expected: The preprocessing of the initial weights, if there are any.
        inherits: Whether the geometry of `expected` applies to a benchmark source too.
    """
    source, size, resize = get_source(config.source), config.image_size, config.resize
    inherited = expected if inherits or source.name in ("folder", "dataset") else None
    resize_mode = _resolve_resize_mode(config, inherited.resize_mode if inherited else "crop")
    if inherited and size is None:
        size = inherited.size
        keeps_margin = resize_mode == "crop" or config.resize_mode is None
        if source.is_variable_size and keeps_margin and resize_mode == inherited.resize_mode:
            resize = resize or inherited.resize
    size = size or infer_image_size(config) or source.image_size
    resize = resize or (None if resize_mode == "crop" else get_short_side(size))
    default = source.get_preprocessing(size, resize)
    fallback = expected or default
    return replace(
        default,
        mean=config.mean or fallback.mean,
        std=config.std or fallback.std,
        resize_mode=resize_mode,
        interpolation=fallback.interpolation,
    )


def match_teachers(config: DataConfig, teachers: Sequence[Preprocessing]) -> DataConfig:
    """Resolve `resize_mode=auto` to "pad" if all teachers pad, as they see the student's input."""
    is_automatic = config.resize_mode == "auto" and config.source != "boxes"
    if is_automatic and {teacher.resize_mode for teacher in teachers} == {"pad"}:
        return config.model_copy(update={"resize_mode": "pad"})
    return config


def _resolve_resize_mode(config: DataConfig, inherited_mode: str) -> str:
    if config.resize_mode != "auto":
        return config.resize_mode or inherited_mode
    if config.source == "boxes":
        return "stretch"
    if config.resize or config.augment.scale:  # Both are short-side lengths for a crop.
        return "crop"
    return "pad" if inherited_mode == "pad" else "stretch"
