"""A model that is not built from a layer list: timm's, torchvision's or a user's class."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from vgg_lab.models.base import ImageModel
from vgg_lab.models.preprocessing import TIMM_CROP_MODES, Preprocessing
from vgg_lab.models.safe_import import build_module
from vgg_lab.models.signature import compute_signature
from vgg_lab.models.tracing import trace
from vgg_lab.utils.errors import UserError, import_extra, suggest_match
from vgg_lab.utils.hub import resolve_timm_weights

TIMM = "timm.create_model"
# Arguments of timm's and torchvision's functions that fetch or read initial weights.
_PRETRAINED_KEYS = ("pretrained", "checkpoint_path", "pretrained_cfg", "weights")


class ModuleWrapper(ImageModel):
    """Any module that maps normalised images to logits, with its preprocessing and classes.

    Args:
        module: The module, which becomes `net.module`.
        preprocessing: The input size, and the mean and deviation to normalise by.
        class_names: The classes, in the order of the logits.
    """

    description: dict[str, Any] | None = None  # the `model.*` keys, for building it again
    multiply_adds = 0

    def __init__(
        self, module: nn.Module, preprocessing: Preprocessing, class_names: Sequence[str]
    ) -> None:
        super().__init__(preprocessing, class_names)
        self.module = module
        self._executed_names: list[
            str
        ] = []  # the modules with parameters, in the order in which they ran

    def forward(self, images: Tensor) -> Tensor:
        self.check_input(images)
        return self.apply_calibration(self.module(self.normalize(images)))

    def check_unchanged(self) -> None:
        if self.description and compute_signature(self.module) != self._signature:
            raise UserError(
                "net.module has been edited, so a checkpoint would load as another model. Make the "
                "change in the constructor of a class of your own, and use model=custom."
            )

    def get_last_layer_name(self) -> str:
        """The name of the module that scores the classes: the last with parameters that runs."""
        return (
            self._executed_names or [name.rpartition(".")[0] for name, _ in self.named_parameters()]
        )[-1]

    def inspect(self, description: Mapping[str, Any]) -> tuple[int, ...]:
        """Run the module once, and note what it is. Returns the shape of its output."""
        hooks = [
            submodule.register_forward_hook(lambda *_, name=name: self._executed_names.append(name))
            for name, submodule in self.named_modules()
            if list(submodule.parameters(recurse=False))
        ]
        output, self.multiply_adds = trace("model", self.module, (3, *self.preprocessing.shape))
        for hook in hooks:
            hook.remove()
        self.description, self._signature = dict(description), compute_signature(self.module)
        return output


def build_module_wrapper(
    description: Mapping[str, Any],
    preprocessing: Preprocessing,
    class_names: Sequence[str],
    starting_weights: bool = True,
) -> ModuleWrapper:
    """Build the model that `model._target_` and the keys beside it describe.

    Args:
        description: The `model.*` keys. `num_classes` is added to them.
        preprocessing: The input size, and the mean and deviation to normalise by.
        class_names: The classes.
        starting_weights: Whether pretrained weights may be fetched. A checkpoint needs none.
    """
    class_count = len(class_names)
    if description.get("num_classes", class_count) != class_count:
        raise UserError(
            f"model.num_classes must be {class_count}, as in the data. Leave the key out."
        )
    with torch.device("cpu"):
        module = _build_module({**description, "num_classes": class_count}, starting_weights)
        model = ModuleWrapper(module, preprocessing, class_names)
        output = model.inspect(description)
    if output != (class_count,):
        raise UserError(f"model must return logits (N, {class_count}), but returns (N, *{output}).")
    return model


def get_pretrained_preprocessing(description: Mapping[str, Any]) -> Preprocessing | None:
    """Return the input of the pretrained weights that timm or torchvision will fetch, if any."""
    target = description["_target_"]
    if target == TIMM and description.get("pretrained"):
        config = _import_timm(description["name"]).get_pretrained_cfg(description["name"])
        if config is None or not config.has_weights:
            raise UserError(f"timm has no pretrained weights for {description['name']}.")
        size = config.input_size[-1]
        return Preprocessing(
            size,
            max(size, int(size / config.crop_pct)),
            config.mean,
            config.std,
            resize_mode=TIMM_CROP_MODES[config.crop_mode],
            interpolation=config.interpolation,
        )
    if (name := _get_torchvision_name(target)) and description.get("weights"):
        from torchvision.models import get_model_weights

        transforms = get_model_weights(name).verify(description["weights"]).transforms()
        size, resize, interpolation = (
            transforms.crop_size[0],
            transforms.resize_size[0],
            transforms.interpolation,
        )
        return Preprocessing(
            size, resize, transforms.mean, transforms.std, interpolation=interpolation.value
        )
    return None


def _build_module(description: dict[str, Any], starting_weights: bool) -> nn.Module:
    target = description["_target_"]
    if target != TIMM and not _get_torchvision_name(target):
        return build_module("model", description)
    excluded_keys = ("_target_", *(() if starting_weights else _PRETRAINED_KEYS))
    options = build_module(
        "model", {k: v for k, v in description.items() if k not in excluded_keys}
    )
    try:
        if target == TIMM:
            name = options.pop("name")
            if options.get("pretrained") and not any("pretrained_cfg" in key for key in options):
                config = _import_timm(name).get_pretrained_cfg(name)
                overlay = resolve_timm_weights(config, options.get("cache_dir"))
                options["pretrained_cfg_overlay"] = overlay
            return _import_timm(name).create_model(name, **options)
        from torchvision.models import get_model

        return get_model(_get_torchvision_name(target), **options)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UserError(f"model: {error}") from None


def _import_timm(name: str) -> Any:
    timm = import_extra("timm", "timm")
    if ":" in str(name) or not timm.is_model(str(name)):  # a name with a colon is a remote address
        hint = suggest_match(str(name), timm.list_models())
        raise UserError(f"model.name={name} is not one of timm's models.{hint}")
    return timm


def _get_torchvision_name(target: str) -> str | None:
    """Return the name of a model, if `target` is one of torchvision's functions that build them."""
    if not target.startswith("torchvision.models."):
        return None
    from torchvision.models import list_models

    return name if (name := target.rpartition(".")[2]) in list_models() else None
