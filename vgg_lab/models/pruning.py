"""Keeping models usable that `torch.nn.utils.prune` has masked, as Lightning's ModelPruning does.

Pruning replaces a `weight` by `weight_orig` and `weight_mask`, whose product it is.
"""

from collections.abc import Mapping

from torch import Tensor, nn
from torch.nn.utils import prune


def _find_pruned_names(state: Mapping[str, Tensor]) -> list[str]:
    names = (key.removesuffix("_orig") for key in state if key.endswith("_orig"))
    return [name for name in names if f"{name}_mask" in state]


def remove_masks(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return a state dict as the unpruned model has it, with zeros for the pruned weights."""
    unmasked = dict(state)
    for name in _find_pruned_names(state):
        unmasked[name] = unmasked.pop(f"{name}_orig") * unmasked.pop(f"{name}_mask")
    return unmasked


def match_masks(module: nn.Module, state: Mapping[str, Tensor]) -> None:
    """Add masks to a module, or remove them, so that it can load this state dict."""
    expected, actual = set(_find_pruned_names(state)), set(_find_pruned_names(module.state_dict()))
    for name in sorted(expected ^ actual):
        owner, _, tensor = name.rpartition(".")
        (prune.identity if name in expected else prune.remove)(module.get_submodule(owner), tensor)
