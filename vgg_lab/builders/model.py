"""The initial model of a new run: random, or with the layers of `weights=` that fit it."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch

from vgg_lab.checkpoints.transfer import (
    copy_layers,
    find_matching_layers,
    find_matching_tensors,
    has_same_outputs,
)
from vgg_lab.config.base import WEIGHTS
from vgg_lab.config.data import DataConfig
from vgg_lab.config.train import LayerListConfig, TrainConfig
from vgg_lab.data.datamodule import ImageDataModule
from vgg_lab.data.datasets import get_source
from vgg_lab.data.preprocessing import match_teachers, resolve_preprocessing
from vgg_lab.models.base import ImageModel
from vgg_lab.models.factory import allocate_and_initialize
from vgg_lab.models.folding import fold_batch_norm
from vgg_lab.models.localization import LocalizationModel
from vgg_lab.models.preprocessing import Preprocessing
from vgg_lab.models.spec import Architecture
from vgg_lab.models.vgg import VGG, require_vgg
from vgg_lab.models.wrapper import ModuleWrapper, build_module_wrapper, get_pretrained_preprocessing
from vgg_lab.utils.errors import UserError, format_names

log = logging.getLogger(__name__)


@dataclass
class ModelSpec:
    """All that is known of a model before any data has loaded."""

    layers: Architecture | dict[str, Any]  # a layer list, or a `_target_` and its arguments
    preprocessing: Preprocessing


def resolve_model_spec(
    model: LayerListConfig | dict[str, Any],
    data: DataConfig,
    source: ImageModel | None = None,
    teachers: Sequence[Any] = (),
) -> ModelSpec:
    """Resolve the layers and the preprocessing. Keys that are null are as in `source`."""
    data = match_teachers(data, [teacher.preprocessing for teacher in teachers])
    keys = model.get_architecture_kwargs() if isinstance(model, LayerListConfig) else model
    expected = source.preprocessing if source else None
    if not isinstance(model, LayerListConfig):
        inherits = source is None and get_source(data.source).is_variable_size
        expected = expected or get_pretrained_preprocessing(model)
        return ModelSpec(model, resolve_preprocessing(data, expected, inherits))
    preprocessing = resolve_preprocessing(data, expected, inherits=model.layers is None)
    if unused := [name for name in model.blocks or () if name not in (model.layers or ())]:
        log.info("This model does not use these blocks: %s", format_names(unused))
    if model.layers is not None:
        return ModelSpec(Architecture(**keys), preprocessing)
    if source is None:
        raise UserError(f"Missing weights=. This recipe takes its layers from {WEIGHTS}.")
    if isinstance(source, ModuleWrapper) and source.description and not keys:
        return ModelSpec(source.description, preprocessing)
    inherited = require_vgg(source, f"model.{next(iter(keys), 'layers')}").architecture
    if "layers" not in keys:
        keys = asdict(inherited) | keys
    return ModelSpec(Architecture(**keys), preprocessing)


def build_initial_model(
    config: TrainConfig, spec: ModelSpec, data: ImageDataModule, source: ImageModel | None
) -> tuple[ImageModel, str | None]:
    """Return the starting model, and the name of its last frozen layer."""
    class_names, task = data.class_names, "localization" if config.localization else data.task
    if source is not None:
        _report_dropped_classes(source, class_names, config.weights)
    torch.manual_seed(config.seed)
    if not isinstance(spec.layers, Architecture):
        wrapper = build_module_wrapper(spec.layers, spec.preprocessing, class_names, not source)
        wrapper.task_name = task
        if config.localization:
            require_vgg(wrapper, "Localisation")
        if source is not None:
            tensors = find_matching_tensors(source, wrapper)
            _copy_output_affine(source, wrapper)
            missing = (
                format_names(wrapper.load_state_dict(tensors, strict=False).missing_keys)
                or "nothing"
            )
            log.info("Copied %d tensors from %s. New: %s", len(tensors), config.weights, missing)
        return wrapper, config.freeze
    assert isinstance(config.model, LayerListConfig)
    with torch.device("meta"):
        arguments = spec.layers, spec.preprocessing, class_names
        localization = config.localization
        model = (
            LocalizationModel(*arguments, localization.per_class)
            if localization
            else VGG(*arguments)
        )
    model.task_name, copied = task, []
    if source is not None:
        source = require_vgg(source, "Copying into a layer list")
        source = source if model.architecture.batch_norm else fold_batch_norm(source)
        copied = find_matching_layers(source, model)
    allocate_and_initialize(model, config.model.init, skip=copied)
    new_layers = [
        name for name, layer in model.plan.items() if layer.parameters and name not in copied
    ]
    if source is not None:
        copy_layers(source, model, copied)
        _copy_output_affine(source, model)
        log.info("Copied from %s: %s", config.weights, " ".join(copied))
        log.info("New: %s", " ".join(new_layers) or "nothing")
    return model, _resolve_freeze(model, config.freeze, new_layers)


def _report_dropped_classes(
    source: ImageModel, class_names: list[str], weights: str | None
) -> None:
    """Warn if the data has some of the classes of `source`, but not all."""
    dropped = sorted(set(source.class_names) - set(class_names))
    if 0 < len(dropped) < len(source.class_names):
        log.warning(
            "The data lacks %d of the %d classes of %s: %s. They are dropped, and the new model "
            "never predicts them. To keep them, add images of them to the data.",
            *(len(dropped), len(source.class_names), weights, format_names(dropped)),
        )


def _copy_output_affine(source: ImageModel, model: ImageModel) -> None:
    if has_same_outputs(source, model):  # A copied head is relative to these.
        model.output_scale, model.output_shift = source.output_scale, source.output_shift


def _resolve_freeze(model: VGG, freeze: str | None, new_layers: list[str]) -> str | None:
    if freeze == "copied":
        preceding = model.get_layer_names(stop=(new_layers or [model.last_layer.name])[0])[:-1]
        return next((name for name in reversed(preceding) if model.plan[name].parameters), None)
    if freeze is not None:
        frozen = model.get_layer_names(stop=model.get_layer(freeze, "freeze").name)
        if untrained := [name for name in frozen if name in new_layers]:
            log.warning("These layers are frozen at random values: %s", format_names(untrained))
    return freeze
