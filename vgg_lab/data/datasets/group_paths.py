"""Detecting group IDs in image paths: patient directories, and names such as TRACK_FRAME."""

import os
import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from vgg_lab.data.datasets.group_columns import ENTITY_TOKENS, count_groups_per_class, has_repeats

MIN_GROUPS_PER_CLASS = 3  # if no token such as "patient" marks a number as an ID
_MIN_NON_ID_DIRECTORIES = 8  # per class, if their names do not resemble IDs
_MIN_MATCH_FRACTION = 0.9
_SAMPLE_RUNS, _SAMPLE_RUN_LENGTH = 10, 500
# "sample_1.png" and "item_1.png" usually number the images themselves.
_ENTITIES = "|".join(sorted(ENTITY_TOKENS - {"sample", "item", "object"})).encode()
_ENTITY_ID = re.compile(rb"(?<![a-z])(?:%s|sub|subj|pat|vid)[ _-]?(?:id)?[ _-]?\d+" % _ENTITIES)
_ROBOFLOW_NAME = re.compile(rb"([^/]+)\.rf\.[0-9a-f]+\.\w+$")
# Directories that divide files for storage, or by magnification.
_STORAGE_DIRECTORY = re.compile(rb"(?i)(part|batch|chunk|shard|fold|images?|set)\W?_?\d+$|^\d+x$")
_ID_DIRECTORY = re.compile(rb"(?i)\d|^(?:%s)[ _-]" % _ENTITIES)


class _Samples(NamedTuple):
    paths: list[bytes]
    labels: np.ndarray
    split_names: np.ndarray


def detect_path_groups(
    paths: np.ndarray, labels: np.ndarray, split_names: np.ndarray
) -> np.ndarray | None:
    """Return each image's group ID from the first rule that matches the paths, or else None."""
    rules: list[Callable[[_Samples], np.ndarray | None]] = [
        _match_entity_ids,
        *(partial(_match_directories, depth=depth) for depth in range(5)),
        _match_roboflow_names,
        *(partial(_match_prefixes, number_count=count) for count in (1, 2, 3)),
    ]
    # Consecutive paths reveal repeats, so a large tree without groups is never matched in full.
    starts = np.linspace(0, len(paths), _SAMPLE_RUNS, endpoint=False, dtype=int)
    subset = np.unique((starts[:, None] + np.arange(_SAMPLE_RUN_LENGTH)).clip(max=len(paths) - 1))
    for rule in rules:
        ids = rule(_Samples(paths[subset].tolist(), labels[subset], split_names[subset]))
        if ids is not None and len(subset) < len(paths):
            ids = rule(_Samples(paths.tolist(), labels, split_names))
        if ids is not None:
            return ids
    return None


def _match_entity_ids(samples: _Samples) -> np.ndarray | None:
    """Match patient00012/view1.jpg and person7_virus_3.jpeg."""
    matches = (_ENTITY_ID.search(path.lower()) for path in samples.paths)
    ids = np.array([match[0] if match else b"" for match in matches], np.bytes_)
    if not np.any(ids != b""):
        return None
    # leaf_1.jpg in every class directory only numbers the images.
    tails = np.array([path.split(b"/", 1)[-1] for path in samples.paths], np.bytes_)
    indices = np.unique(samples.split_names + b"/" + tails + ids, return_index=True)[1]
    splits = samples.split_names[indices]
    is_repeated = any(has_repeats(ids[indices][splits == name]) for name in np.unique(splits))
    return ids if is_repeated and count_groups_per_class(ids, samples.labels) > 1 else None


def _match_directories(samples: _Samples, depth: int) -> np.ndarray | None:
    """Match benign/P0012/1.png."""
    names = [b"".join(path.split(b"/")[:-1][depth : depth + 1]) for path in samples.paths]
    id_names = {name for name in set(names) if not _STORAGE_DIRECTORY.search(name)}
    ids = np.array([name if name in id_names else b"" for name in names], np.bytes_)
    if not _is_grouping(ids, samples):
        return None
    # A few directories whose names are not ID-like are more likely subclasses than people.
    id_fraction = np.mean([_ID_DIRECTORY.search(name) is not None for name in id_names - {b""}])
    has_many_groups = count_groups_per_class(ids, samples.labels) >= _MIN_NON_ID_DIRECTORIES
    return ids if id_fraction >= _MIN_MATCH_FRACTION or has_many_groups else None


def _match_roboflow_names(samples: _Samples) -> np.ndarray | None:
    """Match NAME_jpg.rf.HASH.jpg, the augmented versions of one image."""
    matches = map(_ROBOFLOW_NAME.search, samples.paths)
    ids = np.array([match[1] if match else b"" for match in matches], np.bytes_)
    return ids if _is_grouping(ids, samples) else None


def _match_prefixes(samples: _Samples, number_count: int) -> np.ndarray | None:
    """Match 00012_00029.ppm and 10_left.jpeg: an ID, then a suffix that recurs under other IDs."""
    pattern = re.compile(rb"((?:\D*+\d[^ _.-]*+){%d})[ _.-]+(.+)" % number_count)
    stems = [path.rpartition(b"/")[2].rpartition(b".")[0] for path in samples.paths]
    parts = [match.groups() if match else (b"", b"") for match in map(pattern.fullmatch, stems)]
    ids = np.array([prefix for prefix, _ in parts], np.bytes_)
    suffix_count = len({suffix for _, suffix in parts})
    if not (1 < suffix_count <= len(ids) / 2 and _is_grouping(ids, samples)):
        return None
    matched_stems = [stem for stem, (prefix, _) in zip(stems, parts, strict=True) if prefix]
    if len(set(matched_stems)) == len(matched_stems):
        return ids
    # Equal names in several directories show that each directory numbers its own groups.
    directories = np.array([os.path.dirname(path) + b"/" for path in samples.paths], np.bytes_)
    ids = np.where(ids == b"", b"", samples.split_names + b"/" + directories + ids)
    return ids if has_repeats(ids) else None


def _is_grouping(ids: np.ndarray, samples: _Samples) -> bool:
    """Return whether `ids` cover and divide the training classes. Test names may differ."""
    labels = samples.labels
    if (is_train := samples.split_names == b"train").any():
        ids, labels = ids[is_train], labels[is_train]
    is_covered = np.mean(ids != b"") >= _MIN_MATCH_FRACTION and has_repeats(ids)
    return bool(is_covered and count_groups_per_class(ids, labels) >= MIN_GROUPS_PER_CLASS)
