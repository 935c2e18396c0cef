"""Initializing a model from another model's weights."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from vgg_lab.models.base import ImageModel
from vgg_lab.models.factory import allocate_and_initialize
from vgg_lab.models.localization import LocalizationModel
from vgg_lab.models.vgg import VGG
from vgg_lab.models.wrapper import ModuleWrapper, build_module_wrapper
from vgg_lab.runs.metrics import TASK_NAMES
from vgg_lab.utils.errors import UserError, require_choice

_NO_MATCH = "weights: no layer matches this model in name and shape. Use model=from_weights."


def replace_classes(source: ImageModel, class_names: Sequence[str], task: str | None = None) -> Any:
    """Return a copy of `source` in eval mode, with a new last layer for `class_names`."""
    names = [] if isinstance(class_names, str) else list(map(str, class_names))
    if task is not None:
        require_choice("task", task, TASK_NAMES)
    task = task or source.task_name
    if len(set(names)) < max(len(names), 2 if task == "multiclass" else 1):
        raise UserError(f"class_names={class_names!r} must list two or more different names.")
    source.class_names = []  # This prevents its last layer from being copied.
    if isinstance(source, ModuleWrapper):
        config = {k: v for k, v in (source.description or {}).items() if k != "num_classes"}
        wrapper = build_module_wrapper(config, source.preprocessing, names, starting_weights=False)
        wrapper.load_state_dict(find_matching_tensors(source, wrapper), strict=False)
        wrapper.task_name = task
        return wrapper.eval()
    assert isinstance(source, VGG)
    arguments = source.architecture, source.preprocessing, names
    with torch.device("meta"):
        if isinstance(source, LocalizationModel) and task == "localization":
            model: VGG = LocalizationModel(*arguments, source.per_class)
        else:
            model = VGG(*arguments)
    model.task_name = task
    copied = find_matching_layers(source, model)
    copy_layers(source, allocate_and_initialize(model, "identity", skip=copied), copied)
    return model.eval()


def has_same_outputs(source: ImageModel, target: ImageModel) -> bool:
    """Return whether the last layers score the same classes or targets in the same way."""
    tasks = {model.task_name.replace("localization", "multiclass") for model in (source, target)}
    return source.class_names == target.class_names and len(tasks) == 1


def find_matching_tensors(source: ImageModel, target: ModuleWrapper) -> dict[str, Tensor]:
    """Return the tensors of equal name and shape; the last layer's only for equal classes."""
    target_state, last_layer = target.state_dict(), target.get_last_layer_name()
    matches = {
        key: value
        for key, value in source.state_dict().items()
        if key in target_state and target_state[key].shape == value.shape
        if has_same_outputs(source, target) or key.rpartition(".")[0] != last_layer
    }
    if not matches:
        raise UserError(_NO_MATCH)
    return matches


def find_matching_layers(source: VGG, target: VGG) -> list[str]:
    """Return the layers of equal name and shape; the last layer only for equal classes."""

    def get_shapes(model: VGG, name: str) -> list[torch.Size]:
        return [tensor.shape for tensor in model.layers[name].state_dict().values()]

    names = [
        name
        for name, layer in target.plan.items()
        if layer.parameters and name in source.plan
        if get_shapes(source, name) == get_shapes(target, name)
        if has_same_outputs(source, target) or name != target.last_layer.name
    ]
    # Batch norm statistics are valid only for the convolution that produced them.
    names = [n for n in names if not n.startswith("bn") or n.replace("bn", "conv") in names]
    if not names:
        raise UserError(_NO_MATCH)
    return names


@torch.no_grad()
def copy_layers(source: VGG, target: VGG, names: list[str]) -> None:
    """Copy the tensors of the named layers from `source` to `target`."""
    for name in names:
        target.layers[name].load_state_dict(source.layers[name].state_dict())
    # A localization model adds outputs to a classifier's last layer, and keeps its class logits.
    last_layer, class_count = target.last_layer, len(target.class_names)
    uncopied = [name for name, x in target.plan.items() if x.parameters and name not in names]
    same_features = uncopied == [last_layer.name] and source.last_layer.inputs == last_layer.inputs
    if same_features and has_same_outputs(source, target):
        for key, tensor in source.layers[source.last_layer.name].state_dict().items():
            target.layers[last_layer.name].state_dict()[key][:class_count] = tensor[:class_count]
