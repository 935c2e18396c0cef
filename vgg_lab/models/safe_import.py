"""Building the modules that a model's description names with `_target_`.

A description may come from a checkpoint, so it is not given to Hydra's `instantiate`, which
imports and calls whatever it is told to. Only subclasses of `nn.Module` are built here, and only
from well-known libraries or from modules that the user has imported.
"""

import functools
import importlib
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from vgg_lab.utils.errors import UserError, import_extra

if TYPE_CHECKING:
    from torch import nn

LIBRARIES = ("torch", "torchvision", "timm", "vgg_lab")
_trusted_modules: set[str] = set()
_is_strict = False


def register_trusted_modules(modules: Iterable[str], only: bool = False) -> None:
    """Import modules that the user has named, and allow their classes.

    Args:
        modules: Their dotted names.
        only: Whether to distrust other modules even if they are loaded. In a command, it is not
            the user who has imported those.
    """
    global _is_strict
    _is_strict |= only
    for name in modules:
        try:
            importlib.import_module(name)
        except ModuleNotFoundError as error:
            raise UserError(
                f"Cannot import {name}: {error}. Your own modules must be in the current "
                "directory, installed, or on PYTHONPATH."
            ) from None
        _trusted_modules.add(name)


def build_module(key: str, description: Any, channels: int | None = None) -> Any:
    """Build a description, and the descriptions inside it.

    Args:
        key: The setting to name in an error.
        description: A mapping with a `_target_` and its arguments, or any plain value.
        channels: What the value CHANNELS stands for.
    """
    if isinstance(description, list | tuple):
        return [build_module(key, item, channels) for item in description]
    if not isinstance(description, Mapping):
        return channels if channels and description == "CHANNELS" else description
    values = {name: build_module(key, value, channels) for name, value in description.items()}
    if "_target_" not in values:
        return values
    target, partial = values.pop("_target_"), values.pop("_partial_", False)
    constructor = functools.partial(
        _resolve_module_class(key, target), *values.pop("_args_", ()), **values
    )
    try:
        return constructor if partial else constructor()
    except (TypeError, ValueError) as error:
        raise UserError(f"{key}: {target} rejects its arguments: {error}") from None


def find_user_modules(description: Any) -> Iterator[str]:
    """Return the Python modules that a description names, apart from the well-known libraries."""
    if isinstance(description, Mapping):
        module = str(description.get("_target_", "")).rpartition(".")[0]
        if module and module.partition(".")[0] not in LIBRARIES:
            yield module
        description = list(description.values())
    for item in description if isinstance(description, list | tuple) else ():
        yield from find_user_modules(item)


def _resolve_module_class(key: str, target: Any) -> Callable[..., "nn.Module"]:
    from torch import nn  # here, so that `summary` runs without torch

    module, _, name = str(target).rpartition(".")
    if (library := module.partition(".")[0]) in LIBRARIES:
        import_extra(library, library)  # but none of its scripts, some of which run on import
    is_trusted = any(f"{module}.".startswith(f"{trusted}.") for trusted in _trusted_modules)
    if module and not (
        module in sys.modules and (is_trusted or library in LIBRARIES or not _is_strict)
    ):
        raise UserError(
            f"The model needs {target}, and its description is never allowed to import code. "
            f"If you trust {module}, add 'imports=[{module}]' to the command. In Python, import it."
        )
    if (module_class := getattr(sys.modules.get(module), name, None)) is None:
        raise UserError(f"{key}: there is no class {target}.")
    if not (isinstance(module_class, type) and issubclass(module_class, nn.Module)):
        raise UserError(f"{key}: {target} is not a subclass of torch.nn.Module.")
    return module_class
