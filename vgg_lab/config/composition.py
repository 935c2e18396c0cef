"""The shipped defaults, as Hydra composes them, for code that runs outside a command."""

import functools
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from vgg_lab.utils.errors import require_choice
from vgg_lab.utils.files import CONFIG_DIR


@functools.cache
def compose(name: str) -> DictConfig:
    """Compose a file of conf/, such as "train" or "model/vgg16".

    `hydra.compose` needs Hydra's global state, which may belong to the caller's own program.
    """
    loader = ConfigLoaderImpl(create_config_search_path(str(CONFIG_DIR)))
    return loader.load_configuration(name, [], RunMode.RUN)


def list_group_options(group: str) -> list[str]:
    """Return the names that can follow `group=` on the command line."""
    return sorted(file.stem for file in (CONFIG_DIR / group).glob("*.yaml") if file.stem != "base")


def get_group_defaults(group: str, option: str) -> dict[str, Any]:
    """Return the settings that `group=option` stands for on the command line."""
    require_choice(group, option, list_group_options(group))
    config: Any = OmegaConf.to_container(compose(f"{group}/{option}")[group])
    return config
