"""Fingerprinting the user's Python modules that a config names, without importing them."""

import ast
import hashlib
import importlib.util
import sys
from collections.abc import Iterator, Mapping
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

from vgg_lab.config.base import as_list

_LIBRARIES = {"vgg_lab", "torch", "torchvision", "torchmetrics", "lightning", "timm", "hydra"}
_SKIPPED_PACKAGES = {"", *_LIBRARIES, *sys.stdlib_module_names}
_INSTALL_DIRECTORIES = {"site-packages", "dist-packages"}


def fingerprint_user_modules(config: Mapping[str, Any]) -> str | None:
    """Hash the modules in `_target_`s and `imports`, and the user's modules that those import.

    Comments and formatting do not count. An installed package counts only if `config` names it.
    Return None if `config` names no such module.
    """
    pending = [*as_list(config.get("imports")), *_find_targets(config)]
    named_packages = {name.partition(".")[0] for name in pending}
    visited, sources = set(), {}
    while pending:
        name = pending.pop()
        if name in visited or name.partition(".")[0] in _SKIPPED_PACKAGES:
            continue
        visited.add(name)
        pending.append(name.rpartition(".")[0])  # Importing a module runs its parent packages.
        spec = _find_spec(name)
        if spec is None or not (spec.origin or "").endswith(".py"):
            continue
        file = Path(str(spec.origin))
        if _INSTALL_DIRECTORIES & set(file.parts):
            if name in named_packages:  # It may be large, so it is hashed without parsing.
                files = file.parent.rglob("*.py") if spec.submodule_search_locations else [file]
                content = b"".join(map(Path.read_bytes, sorted(files)))
                sources[name] = hashlib.sha256(content).hexdigest()
            continue
        parent_package = name if spec.submodule_search_locations else name.rpartition(".")[0]
        sources[name], imported_names = _parse_module(file, parent_package)
        pending += imported_names
    if not sources:
        return None
    return hashlib.sha256(repr(sorted(sources.items())).encode()).hexdigest()[:16]


def _find_targets(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping):
        if isinstance(target := value.get("_target_"), str):
            yield target
        value = list(value.values())
    for item in value if isinstance(value, list | tuple) else ():
        yield from _find_targets(item)


def _find_spec(name: str) -> ModuleSpec | None:
    """Find a spec like `importlib.util.find_spec`, but without importing parent packages."""
    parent_name, _, module_name = name.rpartition(".")
    if not parent_name:
        try:
            return importlib.util.find_spec(name)
        except ValueError:  # `__main__` may have no spec.
            return None
    parent = _find_spec(parent_name)
    if parent is None or not parent.submodule_search_locations:
        return None
    return PathFinder.find_spec(module_name, list(parent.submodule_search_locations))


def _parse_module(file: Path, package: str) -> tuple[str, list[str]]:
    """Return a module's normalized source, and the dotted names that it imports."""
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):  # The import reports this, if it ever runs.
        return file.read_bytes().hex(), []
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            parents = package.split(".")[: package.count(".") + 2 - node.level]
            module = [*(parents if node.level else []), *filter(None, [node.module])]
            names += [".".join([*module, alias.name]) for alias in node.names]
    return ast.unparse(tree), names
