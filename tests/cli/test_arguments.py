from pathlib import Path

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import given, strategies
from omegaconf import OmegaConf

from vgg_lab.cli.arguments import Arguments, format_directory_name


def parse_override_value(*argv):
    (override,) = OverridesParser.create().parse_overrides(Arguments.parse(argv).overrides)
    return (
        list(override.sweep_string_iterator()) if override.is_sweep_override() else override.value()
    )


@pytest.mark.parametrize(
    "name",
    [
        "données (1)",
        "2024_01",
        "epoch=9-step=100.ckpt",
        "[a]",
        "a,b",
        "it's",
        "'q'",
        "${x}",
        "1e3",
        "a\\",
    ],
)
def test_existing_path_is_parsed_literally(name):
    Path(name).mkdir()
    assert OmegaConf.create({"root": parse_override_value(f"data.root={name}")}).root == name


def test_lists_sweeps_and_the_home_directory_are_parsed():
    assert parse_override_value("weights=[a=1+b=2, é (1)]") == ["a=1+b=2", "é (1)"]
    assert len(parse_override_value("-m", "weights=a,[b,c],d")) == 3
    assert parse_override_value("data.root=~/x") == str(Path.home() / "x")


@given(strategies.text(strategies.characters(codec="utf-8"), max_size=300))
def test_directory_name_is_one_short_path_component(overrides):
    name = format_directory_name(overrides)
    assert Path(name).name == name and name != ".." and 0 < len(name.encode()) < 140
