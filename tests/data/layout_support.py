"""Helpers that write and load dataset layouts. Images that are never decoded are empty files."""

from pathlib import Path

from vgg_lab.data.datasets import get_source
from vgg_lab.data.datasets.labels import LayoutConfig


def write_files(*paths, root="x"):
    for path in paths:
        Path(root, path).parent.mkdir(parents=True, exist_ok=True)
        Path(root, path).touch()


def write_lines(path, lines, root="x"):
    write_files(path, root=root)
    Path(root, path).write_text("".join(f"{line}\n" for line in lines))


def load_splits(root="x", source="folder", **keys):
    loaders = get_source(source).find_splits(root, LayoutConfig(**keys))
    return {name: load() for name, load in loaders.items()}


def get_labels(split):
    """Return each image's class, by file stem."""
    return {
        Path(split.images.get_path(index)).stem: split.class_names[label]
        for index, label in enumerate(split.labels)
    }


def load_labels(root="x", **keys):
    return {name: get_labels(split) for name, split in load_splits(root, **keys).items()}
