"""Shared by parquet and WebDataset shards: their splits, and a cache file with random access."""

import logging
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from vgg_lab.data.datasets.group_columns import is_id_title
from vgg_lab.data.datasets.labels import LayoutConfig, find_split_name
from vgg_lab.data.images import PackedImages
from vgg_lab.data.listing import pack_strings
from vgg_lab.utils.errors import format_names

log = logging.getLogger(__name__)


def group_shards(names_by_file: Mapping[Path, Iterable[str]]) -> dict[str, list[Path]]:
    """Group files by the first split that their names mention. Without any, all are "train"."""
    shards: dict[str, list[Path]] = {}
    for file, names in names_by_file.items():
        shards.setdefault(next(filter(None, map(find_split_name, names)), ""), []).append(file)
    if (unnamed := shards.pop("", None)) and shards:
        log.warning("Skipping shards that name no split: %s", format_names(unnamed))
    return shards or ({"train": unnamed} if unnamed else {})


def select_id_titles(titles: Iterable[str], config: LayoutConfig, *used_titles: str) -> list[str]:
    """Return the title that `data.group_column` names, or else all ID-like titles."""
    titles, requested = [title for title in titles if title not in used_titles], config.group_column
    return [title for title in titles if (title == requested if requested else is_id_title(title))]


def write_pack(directory: Path, images: Iterable[tuple[str, bytes]]) -> None:
    """Concatenate named, encoded images in one file. If names repeat, all get their row index."""
    names, offsets = [], [0]
    with (directory / "images").open("wb") as file:
        for name, data in images:
            names.append(name)
            offsets.append(offsets[-1] + file.write(data))
    if len(set(names)) < len(names):
        names = [f"{name}#{index}" for index, name in enumerate(names)]
    spans = np.stack([offsets[:-1], offsets[1:]], axis=1)
    np.savez(directory / "index.npz", names=pack_strings(names), spans=spans)


def read_pack(directory: Path) -> PackedImages:
    """Return the images that `write_pack` wrote."""
    with np.load(directory / "index.npz") as index:
        return PackedImages(directory / "images", index["spans"], index["names"])
