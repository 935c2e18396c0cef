"""Recognizing segmentation masks among a dataset's images."""

import os
import re
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np

from vgg_lab.data.reading import UnreadableImageError, read_image

_MASK_NAME = (
    rb"masks?|seg|segs|segmentations?|segmaps?|trimaps?|gt|ground[ _-]?truths?|anno|annotations?"
    rb"|labels?|labelmaps?"
)
_MASK_TOKEN = re.compile(rb"(?<![a-z])(?:%s)(?![a-z])" % _MASK_NAME)
_MASK_AFFIX = re.compile(rb"[ _.-](?:%s)(?:[ _-]?\d+)?$|^(?:%s)[ _.-]" % (_MASK_NAME, _MASK_NAME))
_SUBSTRINGS = (b"mask", b"seg", b"trimap", b"gt", b"truth", b"anno", b"label")
_SAMPLE_SIZE = 8
_MAX_LEVELS, _MIN_COVERAGE = 6, 0.97  # a mask has a few values, apart from edges and JPEG noise


def detect_masks(root: Path, paths: np.ndarray) -> np.ndarray:
    """Return which of `paths` below `root` are masks.

    A mask is named after its image (1_mask.png beside 1.png), or is in masks/ beside images/.
    Where only a name or a suffix suggests one, a sample of the files must also be uniform,
    because mask/ may be a class of faces.
    """
    is_mask = np.zeros(len(paths), bool)
    buffer = paths.tobytes().lower()  # one search of all paths is quick for any number of them
    lowercase = np.frombuffer(buffer, paths.dtype)
    is_match = np.zeros(len(paths), bool)
    for substring in _SUBSTRINGS:
        if substring in buffer:
            is_match |= np.char.find(lowercase, substring) >= 0
    indices = [n for n in np.flatnonzero(is_match).tolist() if _MASK_TOKEN.search(lowercase[n])]
    png_indices = np.flatnonzero(np.char.endswith(lowercase, b".png"))
    has_png_pairs = len(png_indices) < len(paths) and _has_png_pairs(root, paths[png_indices])
    if not (indices or has_png_pairs):
        return is_mask
    stems = [path.rpartition(b".")[0] for path in lowercase.tolist()]
    known_stems, directories = set(stems), {stem.rpartition(b"/")[0] for stem in stems}
    candidates: dict[bytes, list[int]] = defaultdict(list)
    for index in indices:
        directory, separator, name = stems[index].rpartition(b"/")
        parent, _, directory_name = directory.rpartition(b"/")
        siblings = {os.path.join(path, b"images") for path in (parent, os.path.dirname(parent))}
        image_name = _MASK_AFFIX.sub(b"", name, count=1)
        if (image_name != name and directory + separator + image_name in known_stems) or (
            _MASK_TOKEN.fullmatch(directory_name) and siblings & directories
        ):
            is_mask[index] = True
        else:
            # A class called mask/ and the masks of another class are tested separately.
            in_name = _MASK_TOKEN.search(name) is not None
            candidates[b" ".join(_MASK_TOKEN.findall(stems[index])) + b"/" * in_name].append(index)
    if has_png_pairs:
        stem_counts = Counter(stems)
        candidates[b""] = [n for n in png_indices.tolist() if stem_counts[stems[n]] > 1]
    is_other = ~is_mask
    for indices in candidates.values():
        is_other[indices] = False
    masks = [group for group in candidates.values() if _has_uniform_regions(root, paths[group])]
    if masks and is_other.any() and not _has_uniform_regions(root, paths[is_other]):
        is_mask[np.concatenate(masks)] = True
    return is_mask


def _sample_paths(root: Path, paths: np.ndarray) -> list[Path]:
    indices = np.linspace(0, len(paths) - 1, min(len(paths), _SAMPLE_SIZE), dtype=int)
    return [root / os.fsdecode(path) for path in paths[indices].tolist()]


def _has_png_pairs(root: Path, png_paths: np.ndarray) -> bool:
    """Return whether PNG files are beside images of the same stem, as 1.png beside 1.jpg."""
    suffixes = (".jpg", ".jpeg", ".JPG", ".JPEG", ".tif", ".tiff", ".bmp", ".dcm")
    files = _sample_paths(root, png_paths)
    return any(file.with_suffix(suffix).exists() for file in files for suffix in suffixes)


def _has_uniform_regions(root: Path, paths: np.ndarray) -> bool:
    """Return whether a sample of the files consists of a few uniform regions each."""
    for file in _sample_paths(root, paths):
        try:
            image = read_image(file)
        except UnreadableImageError:
            return False
        counts = np.array(image.convert("L").histogram())
        if file.suffix.lower() in (".jpg", ".jpeg"):
            coverage = (counts[:16].sum() + counts[-16:].sum()) / counts.sum()
        else:
            coverage = np.sort(counts)[-_MAX_LEVELS:].sum() / counts.sum()
        if coverage < _MIN_COVERAGE:
            return False
    return len(paths) > 0
