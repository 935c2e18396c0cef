"""A command's config keys, for --help and for suggestions after a typo."""

import string
from typing import Any

from omegaconf import OmegaConf

from vgg_lab.config.composition import compose, list_group_options
from vgg_lab.runs.directory import flatten_dict
from vgg_lab.utils.files import CONFIG_DIR


def format_help(command: str) -> str:
    """Render Hydra's --help text, without the second that Hydra spends listing its own groups."""
    groups = sorted({file.parent.name for file in CONFIG_DIR.glob("*/*.yaml")})
    options = "\n".join(f"{group}: {', '.join(list_group_options(group))}" for group in groups)
    template = string.Template(compose(command).hydra.help.template)
    config = OmegaConf.to_yaml(get_default_config(command))
    return template.substitute(CONFIG=config, APP_CONFIG_GROUPS=options)


def list_config_keys(command: str) -> list[str]:
    return [*get_default_config(command), *flatten_dict(get_default_config(command)), "experiment"]


def get_default_config(command: str) -> dict[str, Any]:
    """Return a command's composed defaults, without Hydra's own."""
    defaults: Any = OmegaConf.to_container(compose(command))
    del defaults["hydra"]
    return defaults
