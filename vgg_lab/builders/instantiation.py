"""Instantiating the `_target_`s of a config, with short error messages."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import get_object, instantiate

from vgg_lab.config.base import Component
from vgg_lab.config.composition import get_group_defaults, list_group_options
from vgg_lab.utils.errors import UserError


@contextlib.contextmanager
def wrap_config_errors(key: str) -> Iterator[None]:
    """Report a constructor's argument error as an error in the config key `key`."""
    try:
        yield
    except (InstantiationException, ImportError, TypeError, ValueError) as error:
        cause = error.__cause__ or error if isinstance(error, InstantiationException) else error
        if isinstance(cause, UserError):
            raise cause from None
        raise UserError(f"{key}: {' '.join(str(cause).splitlines()[:2])}") from None


def resolve_target(key: str, component: Component) -> Callable[..., Any]:
    """Return the class or function that a component names."""
    if not isinstance(component, Mapping) or "_target_" not in component:
        raise UserError(f"{key} needs a _target_, the dotted name of a class or a function.")
    with wrap_config_errors(f"{key}._target_"):
        return get_object(component["_target_"])


def instantiate_component(
    key: str, component: Component, expected_type: type | None = None, **arguments: Any
) -> Any:
    """Make a component with Hydra's `instantiate`.

    Args:
        key: The setting to name in an error.
        component: The `_target_` and its arguments.
        expected_type: The class that the result must be an instance of.
        **arguments: More arguments, such as `_partial_=True`.
    """
    resolve_target(key, component)
    with wrap_config_errors(key):
        instance = instantiate(component, _convert_="all", **arguments)
    if expected_type is not None and not isinstance(instance, expected_type):
        raise UserError(
            f"{key}._target_={component['_target_']} is not a {expected_type.__name__}."
        )
    return instance


def instantiate_callable(key: str, component: Component) -> Callable[..., Any]:
    """Make a loss or a transform. A function that still lacks arguments is itself the result."""
    target = resolve_target(key, component)
    needs_arguments = False
    if inspect.isfunction(target) and "_args_" not in component:
        parameters = list(inspect.signature(target).parameters.values())[:1]
        needs_arguments = any(
            parameter.name not in component and parameter.default is parameter.empty
            for parameter in parameters
        )
    instance = instantiate_component(
        key, component, _partial_=needs_arguments or component.get("_partial_", False)
    )
    if not callable(instance):
        raise UserError(f"{key}._target_={component['_target_']} makes nothing that can be called.")
    return instance


def instantiate_all(
    key: str, components: Mapping[str, Component | None], expected_type: type
) -> list[Any]:
    """Make the named callbacks or loggers. One that is set to null is left out."""
    return [
        instantiate_component(f"{key}.{name}", component, expected_type)
        for name, component in components.items()
        if component
    ]


def drop_inherited_keys(
    group: str, component: Component, option: str | None, foreign: bool = False
) -> Component:
    """Return a component without the keys that were only meant for the `_target_` that it replaced.

    Args:
        group: The group, such as "optimizer".
        component: The user's keys, laid over those of `group=option`.
        option: The option that was chosen.
        foreign: Whether to drop even the inherited keys that the new `_target_` would take.
    """
    parameters = inspect.signature(resolve_target(group, component)).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    candidates = [key for key in component if foreign or not (takes_any or key in parameters)]
    if candidates in ([], ["_target_"]) or option not in list_group_options(group):
        return component
    defaults = get_group_defaults(group, option)
    if defaults["_target_"] == component["_target_"]:
        return component
    inherited_keys = [
        key for key in candidates if key in defaults and defaults[key] == component[key]
    ]
    return {key: value for key, value in component.items() if key not in inherited_keys}


def instantiate_partial(key: str, component: Component) -> functools.partial[Any]:
    """Make a callable that builds the component once it is given the remaining arguments."""
    return instantiate_component(key, component, _partial_=True)
