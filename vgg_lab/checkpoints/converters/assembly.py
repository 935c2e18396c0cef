"""Building a VGG from the layers parsed from another library's file."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor

from vgg_lab.checkpoints.format import describe, rebuild
from vgg_lab.data.datasets.wordnet import load_imagenet_classes, resolve_wordnet_ids
from vgg_lab.data.split import normalize_class_name
from vgg_lab.models.plan import plan_layers
from vgg_lab.models.preprocessing import (
    IMAGENET_MEAN,
    IMAGENET_STD,
    Preprocessing,
    get_default_resize,
)
from vgg_lab.models.spec import Architecture
from vgg_lab.models.vgg import VGG
from vgg_lab.utils.errors import UserError, format_names

log = logging.getLogger(__name__)

Tensors = dict[str, Tensor]
NORM_EPSILON = 1e-5  # of our batch-norm layers, and torch's
ADAPTIVE_POOL = "AdaptivePool"  # the token of a foreign model's adaptive pool
_POOL_CLASSES = {
    "adaptive": "torch.nn.AdaptiveAvgPool2d",
    "adaptive_max": "torch.nn.AdaptiveMaxPool2d",
}


@dataclass(frozen=True)
class ExpectedInput:
    """The preprocessing of foreign weights. `mean` and `std` are for RGB in [0, 1]."""

    mean: Sequence[float] = IMAGENET_MEAN
    std: Sequence[float] = IMAGENET_STD
    bgr: bool = False
    size: int | None = None
    resize: int | None = None
    classes: list[Any] | None = None  # for a file that does not name its classes
    resize_mode: str = "crop"
    interpolation: str = "bilinear"


@dataclass
class ParsedLayer:
    """A layer of a foreign model, with its tensors in torch's layout.

    The kinds are conv, norm, relu, pool and linear, and those that lead to the head: flatten,
    flatten_hwc (with channels last), avg, max, and adaptive or adaptive_max (an average or max
    pool whose output size is unknown).
    """

    kind: str
    name: str = ""
    tensors: Tensors = field(default_factory=dict)


def assemble_model(
    layers: list[ParsedLayer], file: Path, expected: ExpectedInput, classes: list[str] | None = None
) -> VGG:
    """Build the VGG that is equivalent to `layers`, or raise `UserError` if there is none.

    `classes` are the class names stored in `file`, which take precedence over `expected.classes`.
    """
    head_start = len(list(takewhile(lambda x: x.kind in ("conv", "norm", "relu", "pool"), layers)))
    tokens, backbone = _parse_backbone(layers[:head_start], file)
    head = _parse_head(layers[head_start + 1 :], file)
    if expected.bgr:
        backbone[0]["weight"] = backbone[0]["weight"].flip(1)
    channels = len(backbone[-1]["weight"])
    blocks = {}
    if head:
        kind, pool_count = layers[head_start].kind, tokens.count("M")
        size, pool = _infer_size_and_pool(head[0], kind, channels, pool_count, expected.size, file)
        if pool in _POOL_CLASSES:
            output_size = math.isqrt(head[0]["weight"].shape[1] // channels)
            blocks[ADAPTIVE_POOL] = {"_target_": _POOL_CLASSES[pool], "output_size": output_size}
            tokens, pool = [*tokens, ADAPTIVE_POOL], "flatten"
        names = classes or expected.classes
        class_names = _resolve_class_names(names, len(head[-1]["weight"]), file)
    else:
        size, pool, class_names = expected.size or 224, "avg", []
    hidden = [len(tensors["weight"]) for tensors in head[:-1]]
    batch_norm = "running_mean" in backbone[-1]
    # Small images, such as CIFAR's, are evaluated without cropping.
    has_margin = size > 64 and expected.resize_mode == "crop"
    resize = expected.resize or (get_default_resize(size) if has_margin else size)
    resizing: Any = {"resize_mode": expected.resize_mode, "interpolation": expected.interpolation}
    with torch.device("meta"):
        model = VGG(
            Architecture(tokens, batch_norm, hidden, pool=pool, blocks=blocks),
            Preprocessing(size, resize, expected.mean, expected.std, **resizing),
            class_names,
        )
    if not head:  # A headless backbone needs a placeholder last layer, which never runs.
        state = model.layers[model.last_layer.name].state_dict()
        head = [{key: torch.zeros(tensor.shape) for key, tensor in state.items()}]
    model = build_from_tensors(describe(model), [*backbone, *head], file)
    if not class_names:
        model.layers[model.last_layer.name].register_forward_pre_hook(raise_missing_head)
    summary = f"hidden={hidden} pool={pool}, {len(class_names)} classes"
    summary = f"layers={tokens} with ReLU, {summary if class_names else 'no head'}"
    log.info("Read %s for %d-pixel images: %s", file.name, size, summary)
    return model


def build_from_tensors(description: dict[str, Any], modules: list[Tensors], file: Path) -> VGG:
    """Build the described model from the tensors of its parameterized layers, in order."""
    architecture = Architecture(**description["architecture"])
    layers = plan_layers(architecture, description["preprocessing"]["size"], 1)
    names = [layer.name for layer in layers if layer.parameters]
    if len(names) != len(modules):
        raise UserError(f"{file} has {len(modules)} layers, but describes {len(names)}.")
    state = {
        f"layers.{name}.{key}": tensor
        for name, tensors in zip(names, modules, strict=True)
        for key, tensor in tensors.items()
    }
    return rebuild(description, state, file)


def raise_missing_head(*_: object) -> NoReturn:
    """Raise the error for classifying with a headless backbone. Usable as a forward hook."""
    raise UserError(
        "These weights are a backbone without a head, so they cannot classify. Use them with "
        "stylize, dream, features or the perceptual loss, or add a head with train."
    )


def _fill_default_tensors(layer: ParsedLayer) -> Tensors:
    """Return the tensors of `layer` in float32, with defaults for the optional ones."""
    tensors = {key: tensor.float() for key, tensor in layer.tensors.items()}
    if layer.kind == "norm":
        tensors.setdefault("weight", torch.ones_like(tensors["running_mean"]))
        tensors["num_batches_tracked"] = layer.tensors.get("num_batches_tracked", torch.tensor(0))
    tensors.setdefault("bias", torch.zeros(len(tensors["weight"])))
    return tensors


def _parse_backbone(layers: list[ParsedLayer], file: Path) -> tuple[list[int | str], list[Tensors]]:
    """Return the backbone's layer list and tensors."""
    kinds = [layer.kind for layer in layers]
    unit = ["conv", "norm", "relu"] if "norm" in kinds else ["conv", "relu"]
    tokens: list[int | str] = []
    index, channels = 0, 3
    while index < len(layers) or not tokens:
        if kinds[index : index + len(unit)] != unit:
            actual = format_names([layer.name or layer.kind for layer in layers[index : index + 3]])
            raise UserError(
                f"{file} is not a VGG: where {', '.join(unit)} should follow, "
                f"it has {actual or 'no convolution'}."
            )
        width, *shape = layers[index].tensors["weight"].shape
        if not width or shape not in ([channels, 3, 3], [channels, 1, 1]):
            raise UserError(
                f"{file} is not a VGG: {layers[index].name} has kernels of shape {shape}; "
                f"expected [{channels}, 3, 3] or [{channels}, 1, 1]."
            )
        index, channels = index + len(unit), width
        tokens.append(width if shape[1] == 3 else f"{width}k1")
        if kinds[index : index + 1] == ["pool"]:
            tokens.append("M")
            index += 1
    return tokens, [_fill_default_tensors(layer) for layer in layers if layer.tensors]


def _parse_head(layers: list[ParsedLayer], file: Path) -> list[Tensors]:
    """Return the head's linear layers, fusing adjacent layers that no ReLU separates."""
    merged: list[Tensors] = []
    follows_relu = True
    for layer in layers:
        if layer.kind == "relu" and merged and layer is not layers[-1]:
            follows_relu = True
            continue
        if layer.kind not in ("linear", "norm"):
            raise UserError(f"{file} is not a VGG: its head has {layer.kind} layer {layer.name}.")
        tensors = _fill_default_tensors(layer)
        weight, bias = tensors["weight"], tensors["bias"]
        if layer.kind == "norm":  # a diagonal matrix, of which we keep only the diagonal
            weight = weight / (tensors["running_var"] + NORM_EPSILON).sqrt()
            bias = bias - weight * tensors["running_mean"]
        else:
            weight = weight.flatten(1)  # timm and Caffe's ports store these as convolutions
        if merged and weight.shape[-1] != len(merged[-1]["bias"]):
            raise UserError(f"In {file}, {layer.name} does not match the previous layer's width.")
        if not follows_relu:
            previous = merged.pop()
            bias = bias + _compute_product(weight, previous["bias"][:, None])[:, 0]
            weight = _compute_product(weight, previous["weight"])
        merged.append({"weight": weight, "bias": bias})
        follows_relu = False
    if any(tensors["weight"].ndim == 1 for tensors in merged):
        raise UserError(f"{file} is not a VGG: its head has batch norm without a linear layer.")
    if merged and len(merged[-1]["bias"]) == 1:  # softmax([0, z])[1] == sigmoid(z)
        merged[-1] = {key: torch.cat([0 * value, value]) for key, value in merged[-1].items()}
    return merged


def _compute_product(left: Tensor, right: Tensor) -> Tensor:
    """Return the matrix product, where a vector represents a diagonal matrix."""
    if right.ndim == 1:
        return left * right
    return left[:, None] * right if left.ndim == 1 else left @ right


def _infer_size_and_pool(
    linear: Tensors, kind: str, channels: int, pool_count: int, size: int | None, file: Path
) -> tuple[int, str]:
    """Return the input size, and the `model.pool` or adaptive pool before the head."""
    if kind in ("avg", "max"):
        return size or 224, kind
    in_features = linear["weight"].shape[1]
    map_size = math.isqrt(in_features // channels)
    prefix = f"{file} seems to have {pool_count} pools, and its head has {in_features:,} inputs"
    if map_size * map_size * channels != in_features:
        raise UserError(f"{prefix}. That is not a square map of {channels} channels.")
    if kind == "flatten_hwc":
        weight_hwc = linear["weight"].unflatten(1, (map_size, map_size, channels))
        linear["weight"] = weight_hwc.permute(0, 3, 1, 2).flatten(1)
    if size is None:
        # A state dict cannot distinguish pooling from dropout, so only five pools are trusted.
        size = 224 if 224 >> pool_count == map_size else map_size << pool_count
        if (size != 224 and pool_count != 5) or (kind in _POOL_CLASSES and map_size == 1):
            raise UserError(
                f"{prefix}, so its input size is ambiguous. Set it, as in "
                f"'preprocessing={{name:torchvision,size:{size}}}'."
            )
    if size >> pool_count == map_size:
        return size, "flatten"
    if map_size == 1 and size >> pool_count and kind != "flatten_hwc":
        return size, "max" if kind == "adaptive_max" else "avg"
    if kind in _POOL_CLASSES and size >> pool_count:
        return size, kind
    raise UserError(f"{prefix}. That needs input size {map_size << pool_count}, not {size}.")


def _resolve_class_names(names: list[Any] | None, count: int, file: Path) -> list[str]:
    if names is None:
        return list(load_imagenet_classes().values() if count == 1000 else map(str, range(count)))
    names = resolve_wordnet_ids([normalize_class_name(str(name)) for name in names])
    if len(names) != count or len(set(names)) != count:
        raise UserError(
            f"{file} has {count} outputs, but {len(names)} classes: {format_names(names)}."
        )
    return names
