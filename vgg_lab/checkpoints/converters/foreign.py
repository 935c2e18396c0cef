"""Converting other libraries' weights and preprocessing to and from `VGG`."""

import json
import logging
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, NoReturn

from torch import Tensor

from vgg_lab.checkpoints import pretrained
from vgg_lab.checkpoints.converters.assembly import ExpectedInput, assemble_model
from vgg_lab.checkpoints.converters.keras import read_keras
from vgg_lab.checkpoints.converters.state_dict import read_state_dict
from vgg_lab.checkpoints.format import describe
from vgg_lab.checkpoints.migrations import KEY
from vgg_lab.models.preprocessing import TIMM_CROP_MODES, Preprocessing
from vgg_lab.models.vgg import VGG
from vgg_lab.utils.errors import UserError, format_names, require_choice, require_number

log = logging.getLogger(__name__)

PREPROCESSING = {
    "torchvision": ExpectedInput(),
    # BGR from 0 to 255, minus the mean. Loading converts the first convolution to RGB.
    "caffe": ExpectedInput((123.68 / 255, 116.779 / 255, 103.939 / 255), (1 / 255,) * 3, bgr=True),
    "cifar10": ExpectedInput(
        (0.4914, 0.4822, 0.4465),
        (0.2023, 0.1994, 0.2010),
        classes="airplane automobile bird cat deer dog frog horse ship truck".split(),
    ),
    "0-1": ExpectedInput((0, 0, 0), (1, 1, 1)),
    "0-255": ExpectedInput((0, 0, 0), (1 / 255,) * 3),
}
_STATE_DICT_KEYS = ("state_dict", "model", "model_state_dict", "net")
_TORCHVISION_AVGPOOL = {"_target_": "torch.nn.AdaptiveAvgPool2d", "output_size": 7}


def parse_preprocessing(preprocessing: str | Mapping[str, Any]) -> ExpectedInput:
    """Parse `preprocessing=`: a preset's name, or a mapping with `name` and overrides."""
    overrides = {**preprocessing} if isinstance(preprocessing, Mapping) else {"name": preprocessing}
    for key in overrides:
        require_choice("preprocessing", key, ["name", *(f.name for f in fields(ExpectedInput))])
    if "name" not in overrides and not {"mean", "std"} <= set(overrides):
        raise UserError("preprocessing= needs a name, or both mean and std.")
    require_choice("preprocessing", name := overrides.pop("name", "0-1"), PREPROCESSING)
    expected = replace(PREPROCESSING[name], **overrides)
    for key in {"size", "resize"} & set(overrides):
        require_number(f"preprocessing.{key}", overrides[key], 1, 16384, integer=True)
    if not isinstance(expected.bgr, bool):
        raise UserError(f"preprocessing.bgr={expected.bgr} must be true or false.")
    if not isinstance(expected.classes, list | None):
        raise UserError(
            f"preprocessing.classes={expected.classes} must list names in output order."
        )
    Preprocessing(1, 1, expected.mean, expected.std)  # validates mean and std
    return expected


def from_checkpoint(
    contents: Mapping[str, Any],
    state: Mapping[str, Any],
    file: Path,
    expected: ExpectedInput | None,
) -> VGG:
    """Convert the state dict `state`, which is `contents` or is nested in it, to a VGG."""
    layers = read_state_dict(state, file)
    timm_config = _read_timm_config(file)
    timm = timm_config.get("pretrained_cfg", {})
    if expected is None and {"input_size", "crop_pct", "mean", "std"} <= set(timm):
        size, crop_mode = timm["input_size"][-1], timm.get("crop_mode") or "center"
        expected = ExpectedInput(
            timm["mean"],
            timm["std"],
            size=size,
            resize=int(size / timm["crop_pct"]),
            resize_mode=TIMM_CROP_MODES.get(crop_mode, crop_mode),
            interpolation=timm.get("interpolation", "bilinear"),
        )
    if expected is None and pretrained.is_published(file):
        expected = PREPROCESSING["torchvision"]
    expected = expected or _raise_missing_preprocessing(file)
    class_names = _find_class_names({**timm_config, **contents}, file)
    return assemble_model(layers, file, expected, class_names)


def from_keras(file: Path, expected: ExpectedInput | None) -> VGG:
    """Convert a Keras file to a VGG."""
    model = read_keras(file)
    if model.rescaling:  # This implies inputs in [0, 255], unless `expected` is given.
        (scale, offset), expected = model.rescaling, expected or PREPROCESSING["0-255"]
        std = [round(value / scale, 7) for value in expected.std]
        mean = [old - offset * new for old, new in zip(expected.mean, std, strict=True)]
        expected = replace(expected, mean=mean, std=std)
    expected = expected or _raise_missing_preprocessing(file)
    return assemble_model(model.layers, file, replace(expected, size=expected.size or model.size))


def find_state_dict(contents: Mapping[str, Any], file: Path) -> Mapping[str, Any]:
    """Find the model's state dict in the `contents` of a training script's checkpoint."""
    keys = [key for key, value in contents.items() if _has_conv_weights(value)]
    if not keys:
        return contents
    key = next((key for key in _STATE_DICT_KEYS if key in keys), keys[0])
    if len(keys) > 1:
        message = f"contains several models: {format_names(keys)}"
        if key not in _STATE_DICT_KEYS:
            raise UserError(f"{file} {message}. Save one in a separate file.")
        log.info("%s %s. Using %s.", file.name, message, key)
    return find_state_dict(contents[key], file)


def _has_conv_weights(value: Any, key: object = "", depth: int = 3) -> bool:
    """Check the key too, because optimizer state has tensors of the same shapes."""
    if isinstance(value, Mapping):
        return depth > 0 and any(_has_conv_weights(v, k, depth - 1) for k, v in value.items())
    return isinstance(value, Tensor) and value.ndim == 4 and str(key).endswith("weight")


def _raise_missing_preprocessing(file: Path) -> NoReturn:
    raise UserError(
        f"{file} does not store its preprocessing, and a wrong one gives wrong predictions. Add "
        "preprocessing=torchvision (RGB, ImageNet's mean and std; timm's too), "
        "preprocessing=caffe (BGR, as Keras's preprocess_input gives), cifar10, 0-1 or 0-255, or "
        "explicit values: 'preprocessing={mean:[0.5,0.5,0.5],std:[0.25,0.25,0.25]}'."
    )


def _read_timm_config(file: Path) -> dict[str, Any]:
    """Read the config.json that timm saves in the same directory as its weights."""
    config = file.with_name("config.json")
    if file.name not in ("model.safetensors", "pytorch_model.bin") or not config.is_file():
        return {}
    try:
        return dict(json.loads(config.read_bytes()))
    except (TypeError, ValueError) as error:
        raise UserError(f"{config} is corrupt: {error}") from None


def _find_class_names(contents: Mapping[str, Any], file: Path) -> list[str] | None:
    """Return the class names stored in a checkpoint, in output order."""
    for key in ("class_to_idx", "idx_to_class", "class_names", "classes", "label_names"):
        if (names := contents.get(key)) is None or isinstance(names, int):  # a class count
            continue
        if isinstance(names, Mapping):
            pairs = [pair[::-1] if key == "class_to_idx" else pair for pair in names.items()]
            by_index = {str(index): name for index, name in pairs}
            names = [by_index.get(str(index)) for index in range(len(pairs))]
        if not isinstance(names, list | tuple) or not all(isinstance(n, str | int) for n in names):
            raise UserError(f"In {file}, {key} must map each output index from 0 to a str or int.")
        return list(names)
    return None


def to_torchvision(
    model: VGG, trained_on: dict[str, Any] | None = None
) -> OrderedDict[str, Tensor]:
    """Return a state dict for torchvision's VGG with the same layers.

    The model description and `trained_on` go in `_metadata`, which `load_state_dict` ignores.
    """
    architecture = model.architecture
    tokens = list(architecture.layers)
    if architecture.blocks.get(str(tokens[-1])) == _TORCHVISION_AVGPOOL:
        tokens.pop()
    is_supported = type(model) is VGG and all(x == "M" or str(x).isdigit() for x in tokens)
    if not is_supported or (architecture.activation, architecture.pool) != ("relu", "flatten"):
        raise UserError(
            "torchvision's VGG is a classifier of 3x3 convolutions, ReLUs and max-pools with a "
            "flattened head. This model has other layers; use format=onnx or format=pt2."
        )
    state: OrderedDict[str, Tensor] = OrderedDict()
    parts = {
        "features": model.get_layer_names(stop=model.backbone_end.name),
        "classifier": model.get_layer_names("flatten"),
    }
    for part, names in parts.items():
        for index, name in enumerate(names):
            for key, value in model.layers[name].state_dict().items():
                state[f"{part}.{index}.{key}"] = value.contiguous()
    # torchvision's VGG has no calibration step, so it is folded into the last layer.
    weight_key, bias_key = list(state)[-2:]
    state[weight_key] = state[weight_key] / model.temperature
    if model.output_scale is not None:
        state[weight_key] = state[weight_key] * model.output_scale[:, None]
    state[bias_key] = model.apply_calibration(state[bias_key])
    state._metadata = {KEY: describe(model) | {"data": trained_on, "temperature": 1.0}}  # type: ignore[attr-defined]
    return state
