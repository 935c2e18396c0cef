"""Extending an ONNX export to take a uint8 image of any size, and to return its prediction."""

import logging
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from vgg_lab.data.transforms.resize import ResizePolicy, to_float_batch
from vgg_lab.evaluation.protocols import get_eval_transform
from vgg_lab.models.base import ImageModel
from vgg_lab.models.preprocessing import Preprocessing, get_eval_preprocessing
from vgg_lab.tasks.registry import get_task
from vgg_lab.utils.errors import UserError, import_extra
from vgg_lab.utils.sizes import get_shape, scale_size

log = logging.getLogger(__name__)

MIN_UNKNOWN_AGREEMENT = 0.85
Graph = tuple[list[str], dict[str, Any]]  # nodes in ONNX's text form, and their constants
# The attributes with which Resize matches Pillow's filters.
_FILTERS = {
    "bilinear": 'mode="linear", antialias=1, exclude_outside=1',
    "bicubic": 'mode="cubic", antialias=1, exclude_outside=1, cubic_coeff_a=-0.5',
    "nearest": 'mode="nearest", nearest_mode="round_prefer_ceil"',
}
# How `ResizePolicy.compute_scaled_size` gets from `ratios`, frame over image, to `scaled_shape`.
_SCALING = {
    "stretch": ["scaled_shape = Identity(frame)"],
    "crop": [
        "ratio = ReduceMax(ratios)",
        "exact_shape = Mul(float_shape, ratio)",
        "nudged_shape = Add(exact_shape, epsilon)",
        "scaled_shape = Floor(nudged_shape)",
    ],
    "pad": [
        "ratio = ReduceMin(ratios)",
        "exact_shape = Mul(float_shape, ratio)",
        "rounded_shape = Round(exact_shape)",
        "scaled_shape = Max(rounded_shape, one)",
    ],
}
_OUTPUT_TYPES = {"label": "string", "labels": "string[count]", "unknown": "bool", "box": "float[4]"}


def check_pipeline_support(model: ImageModel) -> None:
    if (interpolation := model.preprocessing.interpolation) not in _FILTERS:
        raise UserError(
            f"pipeline=true: ONNX has no {interpolation} resizing, which the model needs."
        )


def write_pipeline(
    model: ImageModel, file: Path, sample_images: Callable[[], Iterable[Image.Image]]
) -> dict[str, float]:
    """Extend the ONNX export of `model` in place, and return its agreement with the model."""
    plain_export = file.read_bytes()
    _add_pipeline(model, file, has_unknown=True)
    agreement = _compare_pipeline(model, file, sample_images())
    if (fraction := agreement.get("unknown_agreement", 1)) < MIN_UNKNOWN_AGREEMENT:
        log.warning(
            "The file has no `unknown` output, because that agreed with the model's on only "
            "%.0f%% of the images. int8 adds noise to the features that it reads.",
            100 * fraction,
        )
        file.write_bytes(plain_export)
        _add_pipeline(model, file, has_unknown=False)
        del agreement["unknown_agreement"]
    return agreement


def _add_pipeline(model: ImageModel, file: Path, has_unknown: bool) -> None:
    onnx = import_extra("onnx", "export")
    exported = onnx.load(file)
    graph, inner_nodes = exported.graph, list(exported.graph.node)
    before, constants = _build_resizing(get_eval_preprocessing(model))
    after, head_constants, outputs = get_task(model).get_onnx_head()
    constants |= head_constants | {"class_names": np.array(model.class_names, object)}
    products = [node for node in inner_nodes if node.op_type in ("Gemm", "MatMul")]
    if has_unknown and model.novelty and products:
        novelty_nodes, novelty_constants = _build_novelty(model, products[-1].input[0])
        after, outputs = [*after, *novelty_nodes], [*outputs, "unknown"]
        constants |= novelty_constants
    added = [onnx.parser.parse_node(text) for text in (*before, *after)]
    used = {name for node in added for name in node.input}
    # A prefix keeps the added values apart from the model's own.
    shared = {"images", *outputs, *(value.name for value in graph.output)}
    private = {*constants, *(name for node in added for name in node.output)} - shared
    for node in added:
        for names in (node.input, node.output):
            names[:] = [f"pipeline/{name}" if name in private else name for name in names]
    graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(value), f"pipeline/{name}")
        for name, value in constants.items()
        if name in used
    )
    default_type = f"float[{len(model.class_names)}]"
    signature = ", ".join(f"{_OUTPUT_TYPES.get(name, default_type)} {name}" for name in outputs)
    interface = onnx.parser.parse_graph(f"g (uint8[height, width, 3] image) => ({signature}) {{}}")
    nodes = [*added[: len(before)], *inner_nodes, *added[len(before) :]]
    for field, values in (
        ("node", nodes),
        ("input", interface.input),
        ("output", interface.output),
    ):
        copies = [type(value).FromString(value.SerializeToString()) for value in values]
        graph.ClearField(field)
        getattr(graph, field).extend(copies)
    graph.ClearField("value_info")  # Its shapes have a symbolic batch size.
    onnx.save(exported, file)


@torch.no_grad()
def _compare_pipeline(
    model: ImageModel, file: Path, images: Iterable[Image.Image]
) -> dict[str, float]:
    """Return the fractions of `images` on which the file's outputs agree with the model's."""
    onnx, runtime = import_extra("onnx", "export"), import_extra("onnxruntime", "export")
    exported, task = onnx.load(file), get_task(model)
    names = [output.name for output in exported.graph.output if output.name == "unknown"]
    exported.graph.output.append(onnx.ValueInfoProto(name=task.output_names[0]))
    session = runtime.InferenceSession(exported.SerializeToString())
    transform, rows = get_eval_transform(model), []
    for image in images:
        scores, *flags = session.run([task.output_names[0], *names], {"image": np.asarray(image)})
        with model.capture_last_features() as features:
            outputs = model(to_float_batch(transform(image)[None]))
        expected = outputs[0] if isinstance(outputs, tuple) else outputs
        row = {"agreement": float(task.measure_agreement(expected, torch.from_numpy(scores)))}
        if flags and model.novelty:
            row["unknown_agreement"] = float(bool(flags[0]) == bool(model.novelty(features[0]) > 1))
        rows.append(row)
    return {key: float(np.mean([row[key] for row in rows])) for key in rows[0]}


def _build_resizing(preprocessing: Preprocessing) -> Graph:
    """Return the equivalent of `ResizePolicy.resize_center`, from `image` to `images`."""
    policy = ResizePolicy.from_preprocessing(preprocessing)
    nodes = [
        "image_shape = Shape<end=2>(image)",
        "float_shape = Cast<to=11>(image_shape)",
        "ratios = Div(frame, float_shape)",
        *_SCALING[policy.mode],
        "sizes = Cast<to=7>(scaled_shape)",
        "planes = Transpose<perm=[2, 0, 1]>(image)",
        "batch = Unsqueeze(planes, axis_0)",
        "floats = Cast<to=1>(batch)",
        f"scaled = Resize<axes=[2, 3], {_FILTERS[policy.interpolation]}>(floats, , , sizes)",
        # A negative margin crops. Crops round to even and padding rounds down, as on the host.
        "margins = Sub(input_shape, scaled_shape)",
        "halves = Mul(margins, half)",
        "is_crop = Less(margins, half)",
        "crop_starts = Round(halves)",
        "pad_starts = Floor(halves)",
        "starts = Where(is_crop, crop_starts, pad_starts)",
        "ends = Sub(margins, starts)",
        "float_pads = Concat<axis=0>(starts, ends)",
        "pads = Cast<to=7>(float_pads)",
        "centered = Sub(scaled, pad_color)",
        "fitted = Pad(centered, pads, , spatial_axes)",
        "colored = Add(fitted, pad_color)",
        "rounded = Round(colored)",
        "clipped = Clip(rounded, black, white)",
        "unit_images = Div(clipped, white)",
        "images = Reshape(unit_images, batch_shape)",
    ]
    constants = {
        "frame": np.float64(get_shape(scale_size(preprocessing.size, preprocessing.resize))),
        "input_shape": np.float64(preprocessing.shape),
        "batch_shape": np.array([1, 3, *preprocessing.shape]),
        "pad_color": np.float32(policy.pad_color).reshape(3, 1, 1),
        "axis_0": np.array([0]),
        "spatial_axes": np.array([2, 3]),
        **{"epsilon": 1e-6, "half": 0.5, "one": 1.0},
        **{"black": np.float32(0), "white": np.float32(255)},
    }
    return nodes, constants


def _build_novelty(model: ImageModel, features: str) -> Graph:
    """Return the equivalent of `NoveltyDetector`, from the last layer's input to `unknown`."""
    assert model.novelty is not None
    nodes = [
        f'unit_features = LpNormalization("{features}")',
        "deviation = Sub(unit_features, feature_mean)",
        "coordinates = Gemm<transB=1>(deviation, directions)",
        "projection = MatMul(coordinates, directions)",
        "residual = Sub(deviation, projection)",
        "distance = ReduceL2<keepdims=0>(residual)",
        "unknown = Greater(distance, max_distance)",
    ]
    mean, directions, threshold = model.novelty
    constants = {"feature_mean": mean.numpy(), "directions": directions.numpy()}
    return nodes, constants | {"max_distance": np.float32(threshold)}
