"""Write the tables of config.md from the config classes, their docstrings and their defaults."""

import ast
import inspect
import itertools
import json
import re
import typing
from pathlib import Path

from vgg_lab.cli.help import get_default_config
from vgg_lab.config.base import RESUMABLE, BaseConfig
from vgg_lab.config.commands import SCHEMAS
from vgg_lab.config.composition import compose
from vgg_lab.runs.directory import flatten_dict

PAGE = Path(__file__).with_name("config.md")
TYPES = {"integer": "integer", "number": "number", "boolean": "`true`, `false`"}
TYPES |= {"string": "text", "array": "list", "object": "mapping"}
BOUNDS = {"minimum": "≥", "ge": "≥", "exclusiveMinimum": ">", "gt": ">"}
BOUNDS |= {"maximum": "≤", "le": "≤", "exclusiveMaximum": "<", "lt": "<"}


def parse_field_docstrings(config_class):
    """Return the docstring of each field of `config_class`, including inherited fields."""
    docstrings = {}
    for base in reversed([base for base in config_class.__mro__ if issubclass(base, BaseConfig)]):
        for assignment, expression in itertools.pairwise(
            ast.parse(inspect.getsource(base)).body[0].body
        ):
            if isinstance(assignment, ast.AnnAssign) and isinstance(expression, ast.Expr):
                docstrings[assignment.target.id] = expression.value.value
    return docstrings


def format_allowed_values(schema):
    """Describe the values that the JSON schema `schema` allows."""
    if "anyOf" in schema:
        return ", ".join(dict.fromkeys(filter(None, map(format_allowed_values, schema["anyOf"]))))
    if "enum" in schema or "const" in schema:
        return ", ".join(f"`{value}`" for value in schema.get("enum") or [schema["const"]])
    bounds = " and ".join(f"{sign} {schema[key]}" for key, sign in BOUNDS.items() if key in schema)
    return f"{TYPES.get(schema.get('type'), '')} {bounds}".strip()


def iterate_rows(config_class, defaults, choices, is_train):
    descriptions = parse_field_docstrings(config_class)
    schema = config_class.model_json_schema()["properties"]
    for name, field in config_class.model_fields.items():
        key = config_class.prefix + name
        annotations = [field.annotation, *typing.get_args(field.annotation)]
        if nested_classes := [
            annotation
            for annotation in annotations
            if inspect.isclass(annotation) and BaseConfig in annotation.__mro__
        ]:
            if is_train or key not in ("data", "model"):  # These are listed only under train.
                yield from iterate_rows(nested_classes[0], defaults, choices, is_train)
        elif name != "choices":
            default = choices.get(key) or defaults.get(
                key, None if field.is_required() else field.default
            )
            text = default if isinstance(default, str) else json.dumps(default, separators=",:")
            default_cell = (
                "" if default in (None, {}) else f"`{text}`" if len(text) < 20 else "by `model=`"
            )
            marker = " †" * (is_train and RESUMABLE in field.metadata)
            values = format_allowed_values(schema[name])
            yield f"| `{key}`{marker} | {default_cell} | {values} | {descriptions[name]} |"


def render_page():
    sections = []
    for command, config_class in SCHEMAS.items():
        choices = compose(command).hydra.runtime.choices
        lines = iterate_rows(
            config_class, flatten_dict(get_default_config(command)), choices, command == "train"
        )
        header = f"## {command}\n\n| key | default | values | meaning |\n|---|---|---|---|"
        sections.append("\n".join([header, *lines, ""]))
    preamble = re.split("(?<=<!-- generated -->\n)", PAGE.read_text("utf-8"))[0]
    return "\n".join([preamble, *sections])


if __name__ == "__main__":
    PAGE.write_text(render_page(), "utf-8")
