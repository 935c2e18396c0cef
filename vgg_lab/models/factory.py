"""Building models by name, from the specs in conf/model/."""

from collections.abc import Collection, Sequence
from typing import Any

import torch

from vgg_lab.config.composition import get_group_defaults, list_group_options
from vgg_lab.models.initialization import initialize
from vgg_lab.models.layers import Whiten
from vgg_lab.models.preprocessing import Preprocessing, get_default_resize
from vgg_lab.models.safe_import import find_user_modules, register_trusted_modules
from vgg_lab.models.spec import Architecture
from vgg_lab.models.vgg import VGG
from vgg_lab.runs.metrics import TASK_NAMES
from vgg_lab.utils.errors import require_choice
from vgg_lab.utils.sizes import (
    normalize_size,
)


def list_model_names() -> list[str]:
    """Return the models that have a layer list of their own."""
    excluded = ("from_weights", "pooled", "timm", "custom")
    return [name for name in list_group_options("model") if name not in excluded]


def get_model_config(name: str) -> dict[str, Any]:
    """Return the `model.*` keys of a named model."""
    require_choice("model", name, list_model_names())
    return get_group_defaults("model", name)


def build_model(
    model: str | Sequence[int | str],
    num_classes: int = 1000,
    image_size: int | Sequence[int] = 224,
    task: str = "multiclass",
    **overrides: Any,
) -> VGG:
    """Build a model with newly initialised weights.

    Args:
        model: A name such as "vgg16", or a layer list such as [64, "M", 128, "M"].
        num_classes: The number of logits.
        image_size: The side of the images that it takes, or their height and width.
        task: "multiclass", "multilabel" or "regression".
        **overrides: Any other `model.*` keys, such as `width=0.5` or `blocks={...}`.
    """
    require_choice("task", task, TASK_NAMES)
    if isinstance(model, str):
        config = get_model_config(model) | overrides
    else:
        config = get_model_config("vgg16_bn") | overrides | {"layers": model}
    scheme = config.pop("init")
    register_trusted_modules(find_user_modules(config))
    size = normalize_size(image_size)
    preprocessing = Preprocessing(size, get_default_resize(size))
    with torch.device("meta"):
        vgg = VGG(
            Architecture(**config), preprocessing, [str(index) for index in range(num_classes)]
        )
    vgg.has_default_preprocessing, vgg.task_name = True, task
    return allocate_and_initialize(vgg, scheme)


def allocate_and_initialize(model: VGG, scheme: str, skip: Collection[str] = ()) -> VGG:
    """Allocate and initialise the parameters of a model that was built on the meta device."""
    for name, module in model.layers.items():
        if not model.plan[name].block:
            module.to_empty(device="cpu")
    initialize(model, scheme, skip)
    for module in model.modules():
        if isinstance(module, Whiten):
            module.fitted.zero_()
    return model
