"""Frozen layers: which they are, and running them once for input that repeats."""

import logging
import math
from dataclasses import replace

import psutil
import torch
import torch.distributed
from lightning import Trainer

from vgg_lab.data.batch import Batch
from vgg_lab.data.datamodule import ImageDataModule
from vgg_lab.data.loader import CachedFeatures
from vgg_lab.data.transforms.augmentation import Augmentation
from vgg_lab.evaluation.dense import MAX_BATCH_PIXELS
from vgg_lab.models.base import ImageModel
from vgg_lab.models.vgg import VGG, require_vgg
from vgg_lab.runs.progress import Progress
from vgg_lab.utils.errors import UserError
from vgg_lab.utils.sizes import (
    count_pixels,
)

log = logging.getLogger(__name__)


def freeze_layers(model: ImageModel, freeze: str | None) -> list[str]:
    """Freeze the layers up to `freeze`, with its batch norm, activation and pool, and name them."""
    if freeze is not None:
        require_vgg(model, f"freeze={freeze}")
    if not isinstance(model, VGG):
        return []
    names = _get_frozen_names(model, freeze) if freeze else []
    for name, layer in model.plan.items():
        if name in names:
            model.layers[name].requires_grad_(False)
        elif layer.kind == "conv" and model.architecture.batch_norm:  # The norm cancels the bias.
            model.layers[name].get_parameter("bias").requires_grad_(False)
    return names


def _get_frozen_names(model: VGG, freeze: str) -> list[str]:
    names = model.get_layer_names(stop=model.get_layer(freeze, "freeze").name)
    for name in model.get_layer_names(after=freeze):
        if model.plan[name].kind in ("conv", "linear", "dropout", "block"):
            return names
        names.append(name)
    raise UserError(f"freeze={freeze} leaves nothing to train.")


def store_features(model: VGG, after: str, data: ImageDataModule, trainer: Trainer) -> None:
    """Replace splits whose views repeat by the output of the frozen layer `after`.

    The store lives in memory for one fit, so it cannot outlive the weights or files it came from.
    """
    augment = data.augment
    is_augmented = augment != Augmentation() or data.config.transforms or data.source == "dataset"
    views = augment.views if is_augmented else 1
    epochs: dict[str, list[int | None]] = {"val": [None]} if data.dataset.has_split("val") else {}
    if views and not augment.has_mixing and not 0 <= (trainer.max_epochs or -1) < views:
        epochs["train"] = list(range(views))
    limits = {"train": trainer.limit_train_batches, "val": trainer.limit_val_batches}
    free_bytes = psutil.virtual_memory().total / 4 / trainer.num_devices
    for name, view_epochs in epochs.items():
        count = len(view_epochs) * len(data.get_split(name))
        free_bytes -= 4 * count * math.prod(model.plan[after].shape)
        if limits[name] != 1.0 or isinstance(limits[name], int):
            continue  # Most of the split would never be read.
        if free_bytes < 0:
            log.info("The %s split's %s outputs are too large to keep in memory", name, after)
            continue
        with Progress(
            f"Frozen layers on {name}", count, enabled=trainer.is_global_zero
        ) as progress:
            batches = [
                _compute_view_features(model, after, data, trainer, name, epoch, progress)
                for epoch in view_epochs
            ]
        labels = data.get_split(name).get_targets()
        values = torch.stack([torch.cat([batch.images for batch in view]) for view in batches])
        boxes = [batch.boxes for view in batches for batch in view if batch.boxes is not None]
        stacked = torch.cat(boxes).view(len(view_epochs), -1, 4) if boxes else None
        data.cached_features[name] = CachedFeatures(after, values, labels, stacked)


@torch.no_grad()
def _compute_view_features(
    model: VGG,
    after: str,
    data: ImageDataModule,
    trainer: Trainer,
    name: str,
    epoch: int | None,
    progress: Progress,
) -> list[Batch]:
    """One view of every image, in order. The ranks share the work."""
    batches = []
    for batch in data.build_sequential_loader(name, epoch):
        chunks = batch.images.split(max(1, MAX_BATCH_PIXELS // count_pixels(data.image_size)))
        with trainer.precision_plugin.forward_context():
            values = torch.cat([model.run(chunk, stop=after) for chunk in chunks]).float().cpu()
        if batch.loss_weight:
            boxes = None if batch.boxes is None else batch.boxes.cpu()
            labels, indices = batch.labels.cpu(), batch.indices.cpu()
            batches.append(
                replace(batch, images=values, labels=labels, indices=indices, boxes=boxes)
            )
        progress.advance(len(values) * trainer.world_size)
    if trainer.world_size > 1:
        gathered: list[list[Batch]] = [[] for _ in range(trainer.world_size)]
        torch.distributed.all_gather_object(gathered, batches)
        batches = [batch for rank_batches in gathered for batch in rank_batches]
    return sorted(batches, key=lambda batch: int(batch.indices[0]))
