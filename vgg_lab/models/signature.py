"""Checking whether a module is still the one that a checkpoint's description would build."""

import re
from typing import Any

from torch import nn

from vgg_lab.backends.cpu.winograd import WinogradConv2d
from vgg_lab.models.pruning import remove_masks

_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.SyncBatchNorm)
_EQUIVALENT_CLASSES = {WinogradConv2d: nn.Conv2d, **dict.fromkeys(_NORMS, nn.BatchNorm2d)}
_TRAINING_ONLY = re.compile(r"(, )?\b(inplace|momentum|p)=[^,]+")


def compute_signature(module: nn.Module) -> tuple[Any, ...]:
    """Return the classes, options and tensor shapes of a module and of all modules inside it.

    Speeding it up, pruning it, or changing what only acts in training leaves this as it is.
    """
    entries = []
    for name, submodule in module.named_modules():
        module_class = _EQUIVALENT_CLASSES.get(type(submodule), type(submodule))
        # Another class may print what it has learnt among its options.
        options = submodule.extra_repr() if module_class.__module__.startswith("torch.nn.") else ""
        entries.append((name, module_class, _TRAINING_ONLY.sub("", options)))
    return entries, {key: value.shape for key, value in remove_masks(module.state_dict()).items()}
