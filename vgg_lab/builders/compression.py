"""The steps that `experiment=compress` adds to a run: pruning first, and a comparison last."""

import logging
import math
import statistics
import timeit
from dataclasses import replace
from typing import Any

import torch
from lightning import Trainer

from vgg_lab.builders.instantiation import instantiate_callable
from vgg_lab.compression.pruning import MAX_BATCH_PIXELS, list_input_sizes, prune_model
from vgg_lab.config.train import TrainConfig
from vgg_lab.data.datamodule import ImageDataModule
from vgg_lab.models.base import ImageModel
from vgg_lab.models.cost import sum_costs
from vgg_lab.models.folding import optimize_for_inference
from vgg_lab.models.localization import LocalizationModel
from vgg_lab.models.vgg import VGG, require_vgg
from vgg_lab.runs.metrics import METRIC_FORMATS
from vgg_lab.runs.tables import format_table
from vgg_lab.training.classifier import Classifier
from vgg_lab.utils.errors import UserError, format_names
from vgg_lab.utils.sizes import (
    count_pixels,
    get_shape,
    get_short_side,
    scale_size,
)

log = logging.getLogger(__name__)


def build_pruned_model(config: TrainConfig, original: ImageModel, data: ImageDataModule) -> VGG:
    """Prune on the CPU and from the seed, so that all ranks get the same initial model."""
    assert config.speedup and config.ranking
    model = require_vgg(original, "Compression")
    if isinstance(model, LocalizationModel) or model.architecture.blocks:
        raise UserError(
            "Compression cannot narrow a localization model, or a model with model.blocks."
        )
    if (data.task, data.class_names) != (model.task_name, model.class_names):
        raise UserError(
            "Compression keeps the task, but the model's classes are "
            f"{format_names(model.class_names)}, and the data's are "
            f"{format_names(data.class_names)}. Fine-tune the model first."
        )
    model.reset_calibration()
    if (requested := data.preprocessing).resize_mode != model.preprocessing.resize_mode:
        resize = round(model.preprocessing.short_side * requested.resize / requested.short_side)
        model.preprocessing = replace(
            model.preprocessing, resize_mode=requested.resize_mode, resize=resize
        )
    ranking = instantiate_callable("ranking", config.ranking)
    sizes = [data.image_size] if config.data.image_size else list_input_sizes(model, config.speedup)
    size = model.preprocessing.size
    pixel_count = max(
        count_pixels(sizes[0]), count_pixels(scale_size(size, get_short_side(size) // 2))
    )
    count = min(1024, max(12, 3 * MAX_BATCH_PIXELS // 2 // pixel_count))
    sample = data.copy_with_preprocessing(model.preprocessing).sample(count)
    log.info("Pruning %s with %d training images", config.weights, len(sample.labels))
    torch.manual_seed(config.seed)
    return prune_model(model.eval(), sample.images, sample.labels, config.speedup, sizes, ranking)


def compare_with_original(
    validator: Trainer,
    original: ImageModel,
    model: ImageModel,
    data: ImageDataModule,
    metrics: dict[str, Any],
) -> dict[str, Any]:
    """Print the two models side by side, and return the same for result.json."""
    assert isinstance(original, VGG) and isinstance(model, VGG)
    comparison = {"original": _measure_costs(original), "compressed": _measure_costs(model)}
    formats = {"multiply_adds": ",", "parameters": ",", "megabytes": ".2f", "latency_ms": ".2f"}
    if split := next((name for name in ("test", "val") if name in metrics), None):
        score = validator.test if split == "test" else validator.validate
        module = Classifier(original)
        name = module.task.metric_names[0]
        key = f"{split}_{name}"
        score(
            module, datamodule=data.copy_with_preprocessing(original.preprocessing), verbose=False
        )
        comparison["original"][key] = module.compute_metrics(split).get(name, math.nan)
        comparison["compressed"][key] = metrics[split].get(name, math.nan)
        formats = {key: METRIC_FORMATS[name]} | formats
    rows = [
        [key.replace("_", " "), *(format(costs[key], format_spec) for costs in comparison.values())]
        for key, format_spec in (formats | {"image_size": ""}).items()
    ]
    layers, hidden = (
        ",".join(map(str, widths))
        for widths in (model.architecture.layers, model.architecture.hidden)
    )
    log.info("\n%s", format_table([["", *comparison], *rows]))
    log.info("The latency is that of torch on the CPU, in fp32 and for one image.")
    log.info("New layers: 'model.layers=[%s]' 'model.hidden=[%s]'\n", layers, hidden)
    return comparison


@torch.no_grad()
def _measure_costs(model: VGG) -> dict[str, Any]:
    cost, size = sum_costs(model.plan.values()), model.preprocessing.size
    optimized, image = optimize_for_inference(model.cpu()), torch.rand(1, 3, *get_shape(size))
    seconds = statistics.median(timeit.repeat(lambda: optimized(image), number=1, repeat=11))
    megabytes = cost.pop("bytes") / 1e6
    return cost | {"megabytes": megabytes, "latency_ms": 1000 * seconds, "image_size": size}
