"""Images with Pascal VOC box files: a VOC directory, or ImageNet's localization data."""

import contextlib
import functools
import logging
import os
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from vgg_lab.data.datasets import LazySplits
from vgg_lab.data.datasets.groups import assign_groups
from vgg_lab.data.datasets.labels import LayoutConfig
from vgg_lab.data.datasets.wordnet import resolve_wordnet_ids
from vgg_lab.data.images import FileImages
from vgg_lab.data.listing import is_ignored_name, list_images, pack_strings
from vgg_lab.data.reading import read_size
from vgg_lab.data.split import Boxes, Split, encode_labels, normalize_class_name
from vgg_lab.utils.errors import UserError, format_names

log = logging.getLogger(__name__)

_CLIP_TOLERANCE = 2  # pixels; annotation tools differ on whether they count from 0 or from 1
Box = tuple[str, list[float]]


def find_splits(root: Path, config: LayoutConfig) -> LazySplits:
    """Return the splits of a VOC or ImageNet directory, with groups from the images' paths."""
    loaders = _find_loaders(root)
    if config.group_pattern is None and "val" in loaders:
        return loaders  # nothing is held out, and ImageNet's val must load without its train
    return assign_groups({name: load() for name, load in loaders.items()}, config, root)


def _find_loaders(root: Path) -> LazySplits:
    for base in (root, root / "ILSVRC"):
        images, annotations = base / "Data" / "CLS-LOC", base / "Annotations" / "CLS-LOC"
        if images.is_dir() and annotations.is_dir():
            names = [name for name in ("train", "val") if (annotations / name).is_dir()]
            return {n: functools.partial(_read_split, images / n, annotations / n) for n in names}
    images, annotations = root / "JPEGImages", root / "Annotations"
    if not (images.is_dir() and annotations.is_dir()):
        raise UserError(
            f"{root} has no boxes. Expected JPEGImages/ and Annotations/ (Pascal VOC), "
            "or Data/CLS-LOC/ and Annotations/CLS-LOC/ (ImageNet)."
        )
    lists = {name: root / "ImageSets" / "Main" / f"{name}.txt" for name in ("train", "val", "test")}
    stems = {name: _read_list(file) for name, file in lists.items() if file.is_file()}
    for name in ("val", "test"):
        if shared := sorted(set(stems.get("train", ())) & set(stems.get(name, ()))):
            raise UserError(f"{lists[name]} repeats images of train.txt: {format_names(shared)}")
    read = functools.partial(_read_split, images, annotations)
    return {name: functools.partial(read, stems[name]) for name in stems} or {"train": read}


def _read_list(file: Path) -> list[str]:
    try:
        return sorted({line.strip() for line in file.read_text("utf-8-sig").splitlines()} - {""})
    except UnicodeDecodeError as error:
        raise UserError(f"Cannot read {file}: {error}. Save it as UTF-8.") from None


def _read_split(root: Path, annotations: Path, stems: list[str] | None = None) -> Split:
    paths = {os.path.splitext(p)[0]: p for p in map(os.fsdecode, list_images(root).paths)}
    if stems is None:
        files = (file.relative_to(annotations) for file in annotations.rglob("*.xml"))
        files = (file for file in files if not any(map(is_ignored_name, file.parts)))
        stems = sorted(file.with_suffix("").as_posix() for file in files)
        if count := len(paths.keys() - set(stems)):
            log.info("Skipping %s images without annotations in %s", f"{count:,}", root)
    if not stems:
        raise UserError(f"{annotations} has no annotations for this split.")
    if missing := [stem for stem in stems if stem not in paths]:
        raise UserError(f"{root} has no image for: {format_names(missing)}")
    issues: list[tuple[str, str]] = []
    parsed = [_read_annotation(annotations / f"{s}.xml", root / paths[s], issues) for s in stems]
    if issues:
        details = "\n".join(f"  {file}: {issue}" for file, issue in issues[:8])
        log.warning("Found %d annotation issues, which check_data lists:\n%s", len(issues), details)
    if not (stems := [stem for stem, boxes in zip(stems, parsed, strict=True) if boxes]):
        raise UserError(f"{annotations} has no usable box for this split.")
    objects = list(filter(None, parsed))
    labels, classes = encode_labels([name for boxes in objects for name, _ in boxes])
    image_indices = np.repeat(np.arange(len(stems)), [len(boxes) for boxes in objects])
    corners = np.array([box for boxes in objects for _, box in boxes], dtype=np.float32)
    first_boxes = np.searchsorted(image_indices, np.arange(len(stems)))
    images = FileImages(root, pack_strings([paths[stem] for stem in stems]))
    boxes = Boxes(image_indices, labels, corners, issues)
    return Split(images, labels[first_boxes], resolve_wordnet_ids(classes), boxes)


def _read_annotation(file: Path, image: Path, issues: list[tuple[str, str]]) -> list[Box]:
    """Return class names and corners as fractions of the upright image, largest box first.

    Boxes are in the pixels of the size that the file declares, or else of the image. Those that
    are clipped or skipped are added to `issues`.
    """
    actual, boxes = read_size(image), []
    try:
        root = ElementTree.parse(file).getroot()
        declared = tuple(float(root.findtext(f"size/{name}") or 0) for name in ("width", "height"))
    except (OSError, ElementTree.ParseError, ValueError, LookupError) as error:
        raise UserError(f"Invalid annotation {file}: {error}") from None
    if declared == actual[::-1] != actual:
        issues.append((str(file), "it is skipped: its width and height are the image's, swapped"))
        return []
    size = np.tile(declared if min(declared) > 0 else actual, 2)
    for item in root.findall("object"):
        texts = [item.findtext(f"bndbox/{key}") or "" for key in ("xmin", "ymin", "xmax", "ymax")]
        name, box = normalize_class_name(item.findtext("name") or ""), np.zeros(4)
        with contextlib.suppress(ValueError):
            box = np.array(texts, dtype=float)
        clipped = box.clip(0, size)
        box_name = f"the box {format_names(texts)}"
        if not (name and (clipped[:2] < clipped[2:]).all()):
            issues.append((str(file), f"{box_name} is skipped: it has no area or no name"))
            continue
        if np.abs(box - clipped).max() > _CLIP_TOLERANCE:
            issues.append((str(file), f"{box_name} is clipped to the image"))
        boxes.append((name, (clipped / size).tolist()))
    if not boxes:
        issues.append((str(file), "it has no usable box, so its image is skipped"))
    return sorted(boxes, key=lambda box: -(box[1][2] - box[1][0]) * (box[1][3] - box[1][1]))
