"""Resolving the config keys that several commands share: devices, weights and images."""

import os
from pathlib import Path
from typing import Any

from vgg_lab.checkpoints.converters.assembly import raise_missing_head
from vgg_lab.checkpoints.exports import OnnxModel
from vgg_lab.checkpoints.loading import (
    LoadedWeights,
    check_preprocessing_is_used,
    find_file,
    load_weights,
)
from vgg_lab.config.base import DeviceConfig, Names, WeightsConfig, as_list
from vgg_lab.data.images import FileImages
from vgg_lab.data.listing import find_images
from vgg_lab.launch.processes import is_launched_externally
from vgg_lab.models.preprocessing import get_white_level
from vgg_lab.models.vgg import VGG
from vgg_lab.utils.errors import UserError
from vgg_lab.utils.hardware import Hardware, choose_hardware


def resolve_hardware(trainer: DeviceConfig) -> Hardware:
    """Return the devices and precision that the `trainer.*` keys stand for on this machine."""
    devices: Any = getattr(trainer, "devices", 1)
    if is_launched_externally():
        process_count = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        if devices in (1, "auto", -1):
            devices = process_count
        if (len(devices) if isinstance(devices, list) else devices) != process_count:
            raise UserError(
                f"trainer.devices={devices}, but {process_count} processes run on this node."
            )
    return choose_hardware(trainer.accelerator, devices, trainer.precision)


def load_single_model(config: WeightsConfig) -> LoadedWeights:
    """Return the model in `weights=`."""
    if len(names := as_list(config.weights)) > 1:
        raise UserError("This command takes one model, not a list of weights.")
    loaded = load_weights(names[0], config.preprocessing)
    check_preprocessing_is_used(config.preprocessing, [loaded])
    return loaded


def resolve_images(patterns: Names, *models: Any) -> FileImages:
    """Return the files that `images=` stands for, to be read at the white level of these models."""
    return FileImages(Path(), find_images(as_list(patterns)), white_level=get_white_level(models))


def load_ensemble(
    config: WeightsConfig,
) -> tuple[list[VGG | OnnxModel], list[dict[str, Any] | None]]:
    """Return the models in `weights=`, and what each was trained on."""
    models: list[VGG | OnnxModel] = []
    trained_on, files = [], []
    for name in as_list(config.weights):
        if name.endswith(".onnx"):
            models.append(exported := OnnxModel(find_file(name)))
            trained_on.append(exported.trained_on)
        else:
            files.append(loaded := load_weights(name, config.preprocessing))
            if not loaded.model.class_names:
                raise_missing_head()
            models.append(loaded.model)
            trained_on.append(loaded.trained_on)
    check_preprocessing_is_used(config.preprocessing, files)
    return models, trained_on
