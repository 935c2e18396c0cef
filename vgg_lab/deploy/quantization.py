"""int8 ONNX files, by ONNX Runtime's static quantization."""

import copy
import itertools
import logging
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vgg_lab.data.transforms.resize import to_float_batch
from vgg_lab.deploy.formats import write_onnx
from vgg_lab.models.base import ImageModel
from vgg_lab.models.folding import fold_batch_norm, optimize_for_inference
from vgg_lab.models.vgg import VGG
from vgg_lab.utils.errors import import_extra


def write_int8(
    model: ImageModel, file: Path, pixels: Tensor, trained_on: dict[str, Any] | None = None
) -> None:
    """Quantize weights per channel, and activations to their ranges on the uint8 `pixels`."""
    quantization = import_extra("onnxruntime.quantization", "export")
    onnx = import_extra("onnx", "export")
    write_onnx(equalize_channels(model, pixels), file, trained_on)
    nodes = onnx.load(file).graph.node
    weighted_nodes = [node.name for node in nodes if node.op_type in ("Conv", "Gemm", "MatMul")]
    batches = iter(
        [{"images": to_float_batch(batch).contiguous().numpy()} for batch in pixels.split(4)]
    )

    class CalibrationReader(quantization.CalibrationDataReader):  # type: ignore[name-defined]
        def get_next(self) -> dict[str, Any] | None:
            return next(batches, None)

    logging.disable(logging.WARNING)  # It recommends a preprocessing step that the exporter did.
    try:
        quantization.quantize_static(
            file,
            file,
            CalibrationReader(),
            op_types_to_quantize=["Conv", "Gemm", "Relu", "MaxPool", "Reshape"],
            per_channel=True,
            # Without VNNI, x86 adds two products in 16 bits, which 8-bit weights would overflow.
            reduce_range=True,
            activation_type=quantization.QuantType.QUInt8,
            weight_type=quantization.QuantType.QInt8,
            nodes_to_exclude=weighted_nodes[-1:],  # 8-bit logits would have ties.
        )
    finally:
        logging.disable(logging.NOTSET)


@torch.no_grad()
def equalize_channels(model: ImageModel, pixels: Tensor, strength: float = 0.5) -> ImageModel:
    """Return an equivalent model with cross-layer equalization (Nagel et al., 2019).

    ReLU and max-pool commute with a positive factor, so a channel can be scaled up in one layer
    and down in the next. Low-range channels then use more of a tensor's 256 quantization levels.
    """
    model = copy.deepcopy(fold_batch_norm(model))
    if not isinstance(model, VGG) or model.architecture.activation != "relu":
        return model
    if any(layer.kind in ("lrn", "block") for layer in model.plan.values()):
        return model  # These do not commute with a factor, or are not known to.
    names = [name for name, layer in model.plan.items() if layer.weights]
    # The square root of multiscale pooling does not commute either, so its inputs are excluded.
    end = model.backbone_end
    excluded = {end.skip, end.name} if model.architecture.pool == "multiscale" else set()
    next_layers = {
        name: next_name
        for name, next_name in itertools.pairwise(names)
        if model.plan[name].spatial_size
        if excluded.isdisjoint(model.get_layer_names(name, next_name))
    }
    peaks: dict[str, Tensor] = {}
    inference_model = optimize_for_inference(copy.deepcopy(model))
    for batch in pixels.split(4):
        for name, outputs in inference_model.taps(to_float_batch(batch), list(next_layers)).items():
            peak = outputs.amax((0, 2, 3))
            peaks[name] = peak.maximum(peaks.get(name, peak))
    for name, next_name in next_layers.items():
        max_peak = peaks[name].max().clamp(min=1e-12)
        factor = (max_peak / peaks[name].clamp(min=max_peak / 16)) ** strength
        for tensor in model.layers[name].parameters():
            tensor.mul_(factor.view(-1, *[1] * (tensor.ndim - 1)))
        weight = model.layers[next_name].state_dict()["weight"]
        weight.view(len(weight), len(factor), -1).div_(factor[:, None])
    return model
