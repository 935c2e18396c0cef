"""Expanding a layer list into named layers with their geometry."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from vgg_lab.models.spec import TOKEN_HELP, Architecture, Layer
from vgg_lab.utils.errors import UserError
from vgg_lab.utils.sizes import (
    Size,
    format_size,
    get_shape,
    normalize_size,
)

_CONVOLUTION = re.compile(r"([1-9][0-9]{0,8})(?:k([13579]|11))?(?:s([1-4]))?")


def plan_layers(architecture: Architecture, image_size: Size, output_count: int) -> list[Layer]:
    """Return all layers in order, by arithmetic alone unless the list has a user's block."""
    image_size = normalize_size(image_size)
    backbone = list(_plan_backbone(architecture, image_size))
    if architecture.pool == "multiscale":
        backbone += _plan_concat(backbone)
    return backbone + list(_plan_head(architecture, backbone[-1], output_count))


def _plan_concat(backbone: list[Layer]) -> Iterator[Layer]:
    """The layer that appends the last stage's input to its output, unless there is one stage."""
    last = backbone[-1]
    deepest = next((layer for layer in reversed(backbone) if layer.kind != "pool"), last)
    preceding = backbone[: backbone.index(deepest)]
    skip = next((layer for layer in reversed(preceding) if layer.kind == "pool"), None)
    if skip and (skip.spatial_size, skip.total_stride) == (
        deepest.spatial_size,
        deepest.total_stride,
    ):
        joined = last.create_next("concat", "concat", last.channels + skip.channels)
        yield replace(joined, skip=skip.name, kernel=last.total_stride // skip.total_stride)


def _plan_backbone(architecture: Architecture, image_size: Size) -> Iterator[Layer]:
    last = Layer("input", "input", 3, 3, get_shape(image_size))
    stage, conv_index, lrn_count = 1, 0, 0
    blocks: Counter[str] = Counter()
    for position, token in enumerate(architecture.layers, start=1):
        location = f"model.layers: {token!r} at position {position}"
        if token in ("M", "W") and min(last.spatial_size) < 2:
            raise UserError(
                f"{location} would halve a {'x'.join(map(str, last.spatial_size))} map: "
                f"{format_size(image_size)}-pixel images allow no more pools. "
                "Remove it, or raise data.image_size."
            )
        if token == "M":
            yield (last := last.create_next(f"pool{stage}", "pool", kernel=2, stride=2))
            stage, conv_index = stage + 1, 0
        elif token == "LRN":
            lrn_count += 1
            yield (last := last.create_next(f"lrn{lrn_count}", "lrn"))
        elif token in ("W", "Ws1") and position == 1:
            stride = 2 if token == "W" else 1
            last = replace(
                last.create_next("whiten", "whiten", 24, 2, stride),
                spatial_size=tuple(length // stride for length in last.spatial_size),
            )
            yield last
            yield (last := last.create_next("relu0", "activation"))
        elif str(token) in architecture.blocks:
            from vgg_lab.models.blocks import plan_block  # It needs torch, which loads slowly.

            blocks[stem := f"{str(token).lower()}{stage}"] += 1
            name = f"{stem}_{blocks[stem]}"
            yield (last := plan_block(name, str(token), architecture.blocks[str(token)], last))
        elif match := _CONVOLUTION.fullmatch(str(token)):
            conv_index += 1
            width, kernel, stride = int(match[1]), int(match[2] or 3), int(match[3] or 1)
            suffix = f"{stage}_{conv_index}"
            last = last.create_next(
                f"conv{suffix}", "conv", architecture.scale_width(width), kernel, stride
            )
            yield last
            if architecture.batch_norm:
                yield (last := last.create_next(f"bn{suffix}", "norm"))
            yield (last := last.create_next(f"relu{suffix}", "activation"))
        else:
            raise UserError(f"{location} is not a layer. {TOKEN_HELP}")


def _plan_head(architecture: Architecture, last: Layer, output_count: int) -> Iterator[Layer]:
    is_flat = architecture.pool == "flatten"
    features = math.prod(last.shape) if is_flat else last.channels
    name = "flatten" if is_flat else "global_pool"
    yield (
        last := last.create_next(name, architecture.pool, features, kernel=max(last.spatial_size))
    )
    for number, width in enumerate(architecture.hidden, start=6):
        yield (last := last.create_next(f"fc{number}", "linear", architecture.scale_width(width)))
        yield (last := last.create_next(f"relu{number}", "activation"))
        yield (last := last.create_next(f"drop{number}", "dropout"))
    yield last.create_next(f"fc{max(8, 6 + len(architecture.hidden))}", "linear", output_count)
