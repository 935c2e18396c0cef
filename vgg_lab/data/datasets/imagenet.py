"""ImageNet as class directories, with a flat val and its devkit, from Kaggle, as parquet, or V2."""

import functools
import io
import os
import re
import tarfile
from pathlib import Path

import numpy as np

from vgg_lab.data.datasets import LazySplits, parquet
from vgg_lab.data.datasets.path_labels import read_class_tree
from vgg_lab.data.datasets.table_files import read_rows
from vgg_lab.data.datasets.wordnet import load_imagenet_classes, resolve_wordnet_ids
from vgg_lab.data.images import FileImages, Images
from vgg_lab.data.listing import list_entries, list_images
from vgg_lab.data.split import Split, encode_labels
from vgg_lab.utils.errors import UserError, format_names

_DEVKIT = "ILSVRC2012_devkit_t12"
_DEVKIT_FILES = ("meta.mat", "ILSVRC2012_validation_ground_truth.txt")
_KAGGLE_LABELS = "LOC_val_solution.csv"


def find_splits(root: Path) -> LazySplits:
    if not root.is_dir():
        raise UserError(f"data.root: {root} is not a directory.")
    splits: LazySplits = {}
    for split, name in (("train", "train"), ("val", "val"), ("val", "validation")):
        for base in ("", "ILSVRC/Data/CLS-LOC", "Data/CLS-LOC"):
            if (directory := root / base / name).is_dir():
                splits.setdefault(split, functools.partial(_read_directory, root, directory))
    if splits:
        return splits
    if (directories := list_entries(root)) and all(path.name.isdecimal() for path in directories):
        return {"test": functools.partial(_read_imagenet_v2, root)}
    if names := {"train", "val"} & parquet.find_shards(root).keys():
        return {split: functools.partial(_read_shards, root, split) for split in names}
    raise UserError(
        f"{root} is not ImageNet: it has no train/ or val/, no ILSVRC/Data/CLS-LOC/, "
        "no numbered directories and no parquet shards."
    )


def _read_shards(root: Path, split: str) -> Split:
    shards, ids = parquet.Shards.from_split(root, split), list(load_imagenet_classes())
    has_wordnet_ids = (shards.class_names or [""])[0] == ids[0]
    shards.require_classes("imagenet", ids if has_wordnet_ids else resolve_wordnet_ids(ids))
    images = shards.load_images()
    if not shards.class_names and not re.search(r"ILSVRC|n\d{8}", images.get_path(0)):
        raise UserError(f"Nothing identifies {shards.files[0]} as ImageNet. Use data=folder.")
    return _build_split(images, [ids[label] for label in shards.labels])


def _read_imagenet_v2(root: Path) -> Split:
    """Read directories that are named by class index."""
    split, ids = read_class_tree(root), list(load_imagenet_classes())
    if (max_index := max(indices := list(map(int, split.class_names)))) >= len(ids):
        raise UserError(f"{root} has a directory {max_index}, but ImageNet's classes are 0 to 999.")
    return _build_split(split.images, [ids[indices[label]] for label in split.labels])


def _read_directory(root: Path, directory: Path) -> Split:
    if directory.name == "train" or not (listing := list_images(directory)).counts[0]:
        return read_class_tree(directory)
    if len(listing.paths) > listing.counts[0]:
        raise UserError(f"{directory} has both top-level images and class directories.")
    stems = [Path(os.fsdecode(path)).stem for path in listing.paths]
    ids = _read_val_labels(root, directory)
    if missing := [stem for stem in stems if stem not in ids]:
        raise UserError(f"The labels of {directory} do not cover: {format_names(missing)}")
    return _build_split(FileImages(directory, listing.paths), [ids[stem] for stem in stems])


def _build_split(images: Images, wordnet_ids: list[str]) -> Split:
    labels, classes = encode_labels(wordnet_ids)
    return Split(images, labels, resolve_wordnet_ids(classes))


def _read_val_labels(root: Path, directory: Path) -> dict[str, str]:
    """Return WordNet IDs by file stem, for a val directory that is not sorted into classes."""
    for base in (root, *directory.resolve().parents[:4]):
        if (base / _KAGGLE_LABELS).is_file():
            rows = (cells for _, cells in read_rows(base / _KAGGLE_LABELS) if len(cells) > 1)
            return {cells[0]: cells[1][:9] for cells in rows if re.match(r"n\d{8}", cells[1])}
    if contents := _read_devkit(root):
        from scipy.io import loadmat

        synsets = loadmat(io.BytesIO(contents[0]), squeeze_me=True)["synsets"]
        ids = {int(synset[0]): str(synset[1]) for synset in np.atleast_1d(synsets)}
        labels = enumerate(contents[1].split(), start=1)
        return {f"ILSVRC2012_val_{number:08d}": ids[int(label)] for number, label in labels}
    raise UserError(
        f"{directory} is not sorted into classes, and its labels are missing. "
        f"Put {_DEVKIT}.tar.gz (or its directory), or Kaggle's {_KAGGLE_LABELS}, in {root}"
    )


def _read_devkit(root: Path) -> list[bytes] | None:
    for base in (root, *list_entries(root)):
        if all((base / "data" / name).is_file() for name in _DEVKIT_FILES):
            return [(base / "data" / name).read_bytes() for name in _DEVKIT_FILES]
    if not (path := root / f"{_DEVKIT}.tar.gz").is_file():
        return None
    try:
        with tarfile.open(path) as archive:
            members = (archive.extractfile(f"{_DEVKIT}/data/{name}") for name in _DEVKIT_FILES)
            return [member.read() for member in members if member]
    except (tarfile.TarError, KeyError, EOFError) as error:
        raise UserError(f"Cannot read the devkit {path}: {error}") from None
