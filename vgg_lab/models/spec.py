"""The layer spec: a list of tokens, and the named layers that it stands for."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from vgg_lab.utils.errors import UserError, require_choice, require_number

ACTIVATIONS = ("relu", "gelu", "silu")
HEAD_POOLS = ("flatten", "avg", "max", "multiscale")
MAX_TOKENS = 1000
TOKEN_HELP = (
    "Tokens are a width such as 64 (3x3 convolution), 64k1 or 64k7s2 (odd kernel, stride), "
    "M (max-pool), LRN, W or Ws1 (whitening, first only), and the names in model.blocks."
)
# A block's layers are named after it, so it must not look like a token or a layer of ours.
_BLOCK_NAME = re.compile(r"(?!(m|w|ws1|lrn|conv|bn|relu)$)[a-z]\w*", re.IGNORECASE | re.ASCII)


@dataclass(frozen=True)
class Architecture:
    """Everything about a model's layers that does not follow from the data.

    Args:
        layers: The layer list, such as [64, "M", 128, "M"].
        batch_norm: Whether batch norm follows each convolution.
        hidden: The widths of the fully connected layers before the last.
        dropout: The fraction of their units that training drops.
        width: A factor on the width of every convolution and hidden layer.
        activation: "relu", "gelu" or "silu".
        pool: How the last map reaches the fully connected layers: "flatten", "avg", "max",
            or "multiscale", which averages both the input and the output of the last stage.
        blocks: The user's own tokens, each with a `_target_` and its arguments.
    """

    layers: Sequence[int | str]
    batch_norm: bool = False
    hidden: Sequence[int] = (4096, 4096)
    dropout: float = 0.5
    width: float = 1.0
    activation: str = "relu"
    pool: str = "flatten"
    blocks: Mapping[str, Mapping[str, Any]] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        for key, example in (("layers", "[32,M,64,M]"), ("hidden", "[512] or []")):
            value = getattr(self, key)
            if not isinstance(value, list | tuple) or len(value) > MAX_TOKENS:
                raise UserError(
                    f"model.{key} must be a list of up to {MAX_TOKENS} items, such as {example}."
                )
            object.__setattr__(self, key, tuple(value))
        if not self.layers:
            raise UserError(f"model.layers is empty. {TOKEN_HELP}")
        if not isinstance(self.batch_norm, bool):
            raise UserError(f"model.batch_norm={self.batch_norm} must be true or false.")
        for name in self.blocks:
            if not _BLOCK_NAME.fullmatch(str(name)):
                raise UserError(f"model.blocks.{name} needs another name, such as SE or MyBlock.")
        # A sweep may define a block once, and compare layer lists with and without it.
        used = {name: block for name, block in self.blocks.items() if name in self.layers}
        object.__setattr__(self, "blocks", used)
        for width in self.hidden:
            require_number("model.hidden", width, 1, integer=True)
        require_number("model.dropout", self.dropout, 0, 0.99)
        require_number("model.width", self.width, 0.001, 1000)
        require_choice("model.activation", self.activation, ACTIVATIONS)
        require_choice("model.pool", self.pool, HEAD_POOLS)

    def scale_width(self, width: int) -> int:
        return max(1, round(width * self.width))


@dataclass(frozen=True)
class Layer:
    """One layer and its geometry at the model's own input size."""

    name: str
    kind: str
    inputs: int  # channels, or the fan-in of a fully connected layer
    channels: int
    spatial_size: tuple[int, ...]  # the output map's height and width; empty for a vector
    kernel: int = 1
    stride: int = 1
    total_stride: int = 1
    receptive_field: int = 1
    field_start: int = 0  # the input pixel at which the first unit's field starts
    # Of a user's block: its token, its input's shape, its parameters and its multiply-adds.
    block: tuple[str, tuple[int, ...], int, int] | None = None
    skip: str | None = None  # the earlier layer whose maps a `concat` layer appends

    @property
    def shape(self) -> tuple[int, ...]:
        return self.channels, *self.spatial_size

    @property
    def weights(self) -> int:
        has_weights = self.kind in ("conv", "whiten", "linear")
        return self.inputs * self.channels * self.kernel**2 if has_weights else 0

    @property
    def parameters(self) -> int:
        if self.block:
            return self.block[2]
        if self.kind == "norm":
            return 2 * self.channels
        return self.weights + self.channels if self.weights else 0

    @property
    def multiply_adds(self) -> int:
        return self.block[3] if self.block else self.weights * math.prod(self.spatial_size)

    def create_next(
        self, name: str, kind: str, channels: int = 0, kernel: int = 1, stride: int = 1
    ) -> "Layer":
        """Return the layer that follows this one."""
        padding = kernel // 2 if kind == "conv" else 0
        size = tuple((length + 2 * padding - kernel) // stride + 1 for length in self.spatial_size)
        if kind in HEAD_POOLS:
            size = ()
        return Layer(
            name,
            kind,
            self.channels,
            channels or self.channels,
            size,
            kernel,
            stride,
            self.total_stride * stride,
            self.receptive_field + (kernel - 1) * self.total_stride,
            self.field_start - padding * self.total_stride,
        )
