"""Draw a model's Grad-CAM heat maps, and the feature maps of one of its layers."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from vgg_lab.applications.grad_cam import (
    FIGURE_SIZE,
    compute_grad_cam,
    draw_feature_maps,
    draw_heatmap,
)
from vgg_lab.applications.image_writer import ImageWriter
from vgg_lab.backends.cpu.winograd import optimize_convolutions
from vgg_lab.commands.inputs import load_single_model, resolve_hardware, resolve_images
from vgg_lab.config.commands import ExplainConfig
from vgg_lab.data.split import normalize_class_name
from vgg_lab.data.transforms.resize import to_float_batch
from vgg_lab.evaluation.dense import compute_feature_maps
from vgg_lab.evaluation.protocols import TestProtocol, get_eval_transform
from vgg_lab.evaluation.streaming import ImageStream
from vgg_lab.launch.job import Job
from vgg_lab.models.localization import LocalizationModel
from vgg_lab.models.vgg import VGG, require_vgg
from vgg_lab.tasks.registry import get_task
from vgg_lab.utils.errors import UserError, format_names, suggest_match
from vgg_lab.utils.sizes import (
    scale_size,
)
from vgg_lab.visualization.image_grid import draw_image_grid

log = logging.getLogger(__name__)


def run(job: Job[ExplainConfig]) -> None:
    config, hardware = job.config, resolve_hardware(job.config.trainer)
    model = require_vgg(load_single_model(config).model, "explain")
    model.requires_grad_(False).to(hardware.device)
    images = resolve_images(config.images, model)
    optimize_convolutions(model)
    requested_label = _find_class_index(model, config.label)
    activations = model.get_activation_layers() or [model.backbone_end]
    layer = model.get_layer(config.layer or activations[len(activations) // 2].name)
    if not layer.spatial_size:
        last_name = model.backbone_end.name
        raise UserError(f"layer={layer.name} has no feature maps. Name one up to {last_name}.")
    job.start(hardware.describe())
    transform, protocol = get_eval_transform(model), None
    if not isinstance(model, LocalizationModel):  # Its default transform does not crop.
        protocol = TestProtocol.from_config("dense", None, model.preprocessing)
    prepare = functools.partial(_prepare_views, transform, protocol)
    stream = ImageStream(images, prepare, 1, hardware.device)

    @torch.no_grad()
    def explain_image(batch: list[Any]) -> tuple[str, Tensor, Tensor]:
        crop, uncropped = (to_float_batch(view[None].to(hardware.device)) for view in batch[0][1:])
        logits = model.run(crop)[0, : len(model.class_names)].float()
        label, caption = get_task(model).describe_output(
            model.apply_calibration(logits), requested_label
        )
        heat_map = compute_grad_cam(model, uncropped, label)
        return caption, heat_map, compute_feature_maps(model, uncropped, layer.name)

    with ImageWriter(job.run_directory.path) as writer:
        results = stream.iterate_results(
            functools.partial(hardware.run_with_fp32_fallback, explain_image)
        )
        for (sample,), (caption, heat_map, feature_maps) in results:
            image, _, uncropped = sample.views
            path = images.get_path(sample.index)
            heat_grid = draw_image_grid(
                [draw_heatmap(image, heat_map)], [[caption]], cell=FIGURE_SIZE
            )
            feature_grid = draw_feature_maps(feature_maps[0], uncropped.shape[:2], image, layer)
            heat_name = writer.add(path, "gradcam", heat_grid)
            feature_name = writer.add(path, layer.name, feature_grid)
            log.info("%s, %s: %s, %s", path, caption, heat_name, feature_name)
    stream.require_all(job.display_path)
    job.finish(count=stream.done_count)


def _prepare_views(
    transform: Callable[[Image.Image], Tensor], protocol: TestProtocol | None, image: Image.Image
) -> tuple[Image.Image, Tensor, Tensor]:
    """Return the image to display, the evaluation crop, and the uncropped input."""
    crop = transform(image)
    if protocol is None:
        return image, crop, crop
    uncropped = protocol.prepare(image)[0]
    if protocol.policy.mode == "pad":  # The maps cover the padding, so the figure includes it.
        frame = scale_size(protocol.size, FIGURE_SIZE)
        image = Image.fromarray(protocol.policy.resize_uncropped(image, frame).numpy())
    return image, crop, uncropped


def _find_class_index(model: VGG, label: object) -> int | None:
    if label is None:
        return None
    if (name := normalize_class_name(str(label))) not in model.class_names:
        hint, choices = suggest_match(name, model.class_names), format_names(model.class_names)
        raise UserError(f"label={name} is not a class of this model.{hint} It has: {choices}")
    return model.class_names.index(name)
