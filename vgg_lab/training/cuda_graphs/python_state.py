"""Detecting changes of the Python values that a CUDA graph holds as constants."""

import itertools
import pickle
import random
import types
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from lightning import LightningDataModule, Trainer
from torch import Tensor, nn

_LIBRARIES = ("abc", "builtins", "lightning", "timm", "torch", "torchvision", "typing", "vgg_lab")
_MAX_DEPTH, _MAX_ITEM_COUNT = 3, 256
_SCALARS = (bool, int, float, str, bytes, types.NoneType)
_PICKLED = (np.generic, np.ndarray, np.random.Generator, np.random.RandomState, random.Random)
_OPAQUE = (nn.Module, Trainer, LightningDataModule, type, types.ModuleType)


def is_user_code(value: Any) -> bool:
    """Whether a class or a function, or else an object's class, is from none of `_LIBRARIES`."""
    value = getattr(value, "func", value)  # of a functools.partial
    return str(getattr(value, "__module__", "torch")).partition(".")[0] not in _LIBRARIES


def read_python_state(
    module: nn.Module, optimizer: torch.optim.Optimizer, ignored_names: Collection[str]
) -> dict[str, Any]:
    """Return comparable copies of the values that a training step may read, by name.

    Args:
        module: Its attributes and its submodules' are read, and for users' classes also the class
            attributes and the global variables that their methods name.
        optimizer: Its parameter groups are read, except for their learning rates.
        ignored_names: The attributes of `module` itself that the step does not read.
    """
    state: dict[str, Any] = {}
    for prefix, part in module.named_modules():
        ignored = ignored_names if part is module else ("_modules", "_call_count")
        for name, value in vars(part).items():
            if name not in ignored and not (isinstance(value, dict) and not value):
                state[f"{prefix or 'module'}.{name}"] = _fingerprint(value, _MAX_DEPTH)
        for name in ("task", "distillation") if part is module else ():
            attributes = getattr(getattr(part, name), "__dict__", None)
            state[f"module.{name}"] = _fingerprint(attributes, 1)
        for base in filter(is_user_code, type(part).__mro__):
            for name, value in vars(base).items():
                state[f"{base.__name__}.{name}"] = _fingerprint(value, _MAX_DEPTH)
    for index, group in enumerate(optimizer.param_groups):
        for name in group.keys() - {"lr", "initial_lr"}:
            state[f"optimizer.param_groups[{index}].{name}"] = _fingerprint(group[name], 1)
    return state


def find_changed_name(before: Mapping[str, Any], after: Mapping[str, Any]) -> str | None:
    """Return the first name whose value differs between two results of `read_python_state`."""
    if before == after:
        return None
    return next(name for name in (*after, *before) if before.get(name, ()) != after.get(name, ()))


def _fingerprint(value: Any, depth: int) -> Any:
    if isinstance(value, _SCALARS):
        return value if value == value else "nan"
    if isinstance(value, Tensor):  # A graph reads a device tensor's memory, not a copy of it.
        if value.is_cpu and value.numel() == 1:
            return value.item()
        return value.data_ptr(), value.requires_grad
    if isinstance(value, _PICKLED):
        return id(value) if getattr(value, "size", 0) > _MAX_ITEM_COUNT else pickle.dumps(value)
    if isinstance(value, torch.Generator):
        return value.get_state().numpy().tobytes()
    if isinstance(value, itertools.count):
        return repr(value)
    if depth == 0 or isinstance(value, _OPAQUE):
        return id(value)
    items = list(itertools.islice(_iterate_items(value), _MAX_ITEM_COUNT))
    length = len(value) if isinstance(value, dict | list | tuple | set) else id(value)
    return length, [_fingerprint(item, depth - 1) for item in items]


def _iterate_items(value: Any) -> Iterator[Any]:
    if isinstance(value, dict):
        yield from value.values()
    elif isinstance(value, list | tuple | set):
        yield from value
    elif hasattr(value, "func"):  # a functools.partial
        yield from (value.func, *getattr(value, "args", ()), getattr(value, "keywords", None))
    elif isinstance(value, types.FunctionType):
        if is_user_code(value):
            yield from map(value.__globals__.get, value.__code__.co_names)
            yield from (cell.cell_contents for cell in value.__closure__ or ())
    elif is_user_code(value) or isinstance(value, types.SimpleNamespace):
        yield from getattr(value, "__dict__", {}).values()
