"""Reading a VGG's layers from Keras's .h5, .weights.h5 and .keras files, without Keras."""

import io
import json
import re
import zipfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vgg_lab.checkpoints.converters.assembly import NORM_EPSILON, ParsedLayer
from vgg_lab.utils.errors import UserError, format_names, import_extra

SUFFIXES = (".h5", ".hdf5", ".keras")
# For each supported Keras class: the `ParsedLayer.kind`, and the required config values.
_LAYER_CLASSES: dict[str, tuple[str, dict[str, Any]]] = {
    "Conv2D": ("conv", {"strides": [1, 1], "dilation_rate": [1, 1], "groups": 1}),
    "BatchNormalization": ("norm", {"center": True, "scale": True}),
    "MaxPooling2D": ("pool", {"pool_size": [2, 2], "strides": [2, 2]}),
    "ReLU": ("relu", {"max_value": None, "negative_slope": 0, "threshold": 0}),
    "Flatten": ("flatten_hwc", {}),
    "GlobalAveragePooling2D": ("avg", {}),
    "GlobalMaxPooling2D": ("max", {}),
    "Dense": ("linear", {}),
}
_IGNORED = re.compile(r"InputLayer|Activation|Softmax|\w*Dropout\w*|Gaussian\w+|Random(?!Crop)\w+")
_STAGE_DEPTHS = {8: "11222", 10: "22222", 13: "22333", 16: "22444"}  # by the number of convolutions


@dataclass
class KerasModel:
    """The layers of a Keras model, and its input size and rescaling."""

    layers: list[ParsedLayer] = field(default_factory=list)
    size: int | None = None
    rescaling: tuple[float, float] | None = None  # the scale and offset of a first Rescaling layer


def read_keras(file: Path) -> KerasModel:
    """Read a Keras file. Its config is only parsed, so Lambda layers never execute."""
    h5py = import_extra("h5py", "keras")
    try:
        source, config = file, None
        if zipfile.is_zipfile(file) and not h5py.is_hdf5(file):
            with zipfile.ZipFile(file) as archive:
                config = archive.read("config.json")
                source = io.BytesIO(archive.read("model.weights.h5"))  # type: ignore[assignment]
        with h5py.File(source, "r") as h5_file:
            if _decode(h5_file.attrs.get("backend", "")) == "theano":
                raise UserError(f"{file} is from Keras on Theano, whose kernels are flipped.")
            config = config or h5_file.attrs.get("model_config")
            root = h5_file.get("model_weights", h5_file)
            tensors, by_class = _read_tensors(root), "layer_names" not in root.attrs
        if config is None:
            return _infer_standard_vgg(tensors, file)
        return _parse_config(json.loads(config), tensors, by_class, file)
    except UserError:
        raise
    except (OSError, zipfile.BadZipFile, LookupError, TypeError, ValueError, RuntimeError) as error:
        raise UserError(f"{file} is corrupt or not a complete Keras model: {error}") from None


def _decode(value: Any) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)


def _get_sort_key(name: str) -> tuple[str, int]:
    """Return a key that sorts conv2d < conv2d_2 < conv2d_10."""
    stem, _, number = name.rpartition("_")
    return (stem, int(number)) if number.isdigit() else (name, 0)


def _read_tensors(root: Any) -> dict[str, list[Tensor]]:
    """Return each layer's tensors by its path, of names or, since Keras 3, of classes."""
    h5_objects: dict[str, Any] = {}
    root.visititems(h5_objects.__setitem__)  # does not follow external links
    paths: dict[str, list[str]] = {}
    for layer in map(_decode, root.attrs.get("layer_names", ())):
        names = [_decode(name) for name in h5_objects[layer].attrs["weight_names"]]
        nested = len({name.rpartition("/")[0] for name in names}) > 1
        paths[layer] = []
        if nested:  # a nested model lists its frozen layers last
            names.sort(key=lambda name: _get_sort_key(name.split("/")[-2]))
        for name in names:
            key = f"{layer}/{name.split('/')[-2]}" if nested else layer
            paths.setdefault(key, []).append(f"{layer}/{name}")
    for path in sorted(h5_objects, key=lambda path: list(map(_get_sort_key, path.split("/")))):
        if match := re.fullmatch(r"((?:(?:layers|_layer_checkpoint\w+)/\w+/)+)vars", path):
            key = "/".join(match[1].split("/")[1::2])
            paths[key] = [f"{path}/{number}" for number in range(len(h5_objects[path]))]
    if not paths:
        raise ValueError(f"it has no list of layers, but only {format_names(list(root))}")
    datasets = {key: [h5_objects[path] for path in group] for key, group in paths.items()}
    if any(x.external or x.is_virtual for group in datasets.values() for x in group):
        raise ValueError("its tensors are stored in external files")
    return {key: [torch.as_tensor(x[()]) for x in group] for key, group in datasets.items()}


def _convert_layer(kind: str, name: str, tensors: list[Tensor], eps: float = 0.0) -> ParsedLayer:
    """Convert a layer's tensors from Keras's layout to torch's."""
    state = dict(zip(("weight", "bias", "running_mean", "running_var"), tensors, strict=False))
    if kind == "norm":
        state["running_var"] = state["running_var"] + (eps - NORM_EPSILON)
    elif kind in ("conv", "linear"):
        state["weight"] = state["weight"].permute((3, 2, 0, 1) if kind == "conv" else (1, 0))
    return ParsedLayer(kind, name, state)


def _walk_layers(model: dict[str, Any], file: Path) -> Iterator[tuple[str, Any, str, str]]:
    """Yield each layer's class, its config, and its paths by name and by class."""
    class_counts: Counter[str] = Counter()
    previous = None
    config = model["config"]
    for layer in config if isinstance(config, list) else config["layers"]:
        kind, options, name = layer["class_name"], layer["config"], layer["config"]["name"]
        nodes = layer.get("inbound_nodes")
        if nodes and json.dumps(previous) not in json.dumps(nodes):
            raise UserError(f"{file} is not a VGG: its Keras model branches at {name}.")
        previous = name
        stem = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", kind).lower()
        class_path = f"{stem}_{class_counts[stem]}" if class_counts[stem] else stem
        class_counts[stem] += 1
        if kind in ("Functional", "Sequential", "Model"):
            for kind, options, by_name, by_class in _walk_layers(layer, file):
                yield kind, options, f"{name}/{by_name.split('/')[-1]}", f"{class_path}/{by_class}"
        else:
            yield kind, options, name, class_path


def _parse_config(
    config: dict[str, Any], tensors: dict[str, list[Tensor]], by_class: bool, file: Path
) -> KerasModel:
    """Build the layer sequence that the `config` stored in `file` describes."""
    model, final_activation = KerasModel(), None
    for kind, options, *paths in _walk_layers(config, file):
        name = options["name"]
        prefix = f"{file} is not a VGG: its Keras layer {name}"
        if final_activation and kind != "Softmax":
            raise UserError(f"{prefix} comes after a {final_activation}.")
        shape = options.get("batch_shape") or options.get("batch_input_shape")
        if shape and len(shape) == 4 and not model.layers and not model.size:
            if shape[1] != shape[2]:
                raise UserError(f"{prefix} takes images of shape {shape[1:]}, not square ones.")
            model.size = shape[1]
        if kind == "Rescaling" and not model.layers and not model.rescaling:
            model.rescaling = float(options["scale"]), float(options["offset"])
        elif kind == "Flatten" and any(x.kind in ("avg", "max") for x in model.layers):
            continue
        elif kind in _LAYER_CLASSES:
            parsed_kind, required = _LAYER_CLASSES[kind]
            required = required | {"data_format": "channels_last"}
            if parsed_kind == "conv" and options["kernel_size"] != [1, 1]:
                required["padding"] = "same"
            pool_count = sum(layer.kind == "pool" for layer in model.layers)
            if parsed_kind == "pool" and ((model.size or 224) >> pool_count) % 2:
                required["padding"] = "valid"  # This differs from "same" only for odd sizes.
            for key, value in required.items():
                if options.get(key, value) != value:
                    raise UserError(f"{prefix} has {key}={options[key]}; expected {value}.")
            weights, path, epsilon = [], paths[by_class], options.get("epsilon", 0.0)
            if parsed_kind in ("conv", "norm", "linear"):
                # A nested model's only weighted layer is stored under the model's name.
                weights = tensors.get(path) or tensors[path.partition("/")[0]]
            model.layers.append(_convert_layer(parsed_kind, name, weights, epsilon))
        elif not _IGNORED.fullmatch(kind):
            raise UserError(f"{prefix} is of the class {kind}.")
        activation = "softmax" if kind == "Softmax" else options.get("activation", "linear")
        if activation == "relu":
            model.layers.append(ParsedLayer("relu", name))
        elif activation != "linear":
            previous = model.layers[-1]
            is_binary = activation == "sigmoid" and len(previous.tensors.get("weight", ())) == 1
            if previous.kind != "linear" or not (is_binary or activation == "softmax"):
                raise UserError(f"{prefix} has the activation {activation}.")
            final_activation = activation
    return model


def _infer_standard_vgg(tensors: dict[str, list[Tensor]], file: Path) -> KerasModel:
    """Match a weights-only file, which stores no layer order, to one of the paper's models."""
    weighted = {path: group for path, group in tensors.items() if group}
    convolutions = [path for path, group in weighted.items() if group[0].ndim == 4]
    dense = [path for path, group in weighted.items() if group[0].ndim == 2]
    names = [path.rpartition("/")[2] for path in tensors if path not in weighted]
    pool_count = sum(bool(re.search(r"^max_pool|block\d_pool", name)) for name in names)
    unsupported = [path for path in weighted if path not in convolutions + dense]
    pattern = "average|leaky|elu|lambda|rescal|zero|add|concat"
    unsupported += [name for name in names if re.match(pattern, name)]
    hint = "Save the full model in Keras, with model.save('model.keras')."
    if unsupported:
        raise UserError(f"{file} does not store the position of {unsupported[0]}. {hint}")
    depths = _STAGE_DEPTHS.get(len(convolutions), "")
    stages = [[convolutions.pop(0) for _ in range(int(depth))] for depth in depths]
    widths = [{weighted[path][0].shape[3] for path in stage} for stage in stages]
    if not stages or pool_count not in (0, 5) or any(len(group) > 1 for group in widths):
        raise UserError(
            f"{file} has Keras weights for {len(weighted) - len(dense)} convolution(s) and "
            f"{len(dense)} dense layer(s), but no list of its layers. Without one it must be a "
            f"full VGG11, 13, 16 or 19, with 8, 10, 13 or 16 convolutions in five stages. {hint}"
        )
    layers = []
    for stage in stages:
        for path in stage:
            layers += [_convert_layer("conv", path, weighted[path]), ParsedLayer("relu")]
        layers.append(ParsedLayer("pool"))
    global_pools = [n[7:10].replace("ave", "avg") for n in names if n.startswith("global_")]
    is_1x1 = dense and {len(weighted[dense[0]][0])} == widths[-1]
    is_adaptive = is_1x1 and not any(name.startswith("flatten") for name in names)
    head_pool = global_pools[0] if global_pools else "adaptive" if is_adaptive else "flatten_hwc"
    layers.append(ParsedLayer(head_pool))
    for path in dense:
        layers += [_convert_layer("linear", path, weighted[path]), ParsedLayer("relu")]
    return KerasModel(layers[:-1])
