"""The splits and training manifests of checkpoint formats 1 and 2, which must not change.

Format 1 (release 0.1.0) has no manifest. Format 2 (up to 0.4.0) has sketches instead of signatures.
Runs of both have `split_version` 1, which ignores groups and finds duplicates by sketches.
"""

import contextlib
import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from vgg_lab.data.datasets import get_source
from vgg_lab.data.datasets.labels import LayoutConfig
from vgg_lab.data.duplicates import sketches
from vgg_lab.data.duplicates.clustering import find_duplicates
from vgg_lab.data.duplicates.fingerprints import SIGNATURE, compute_fingerprints
from vgg_lab.data.split import Cutoffs, Split
from vgg_lab.data.splits import manifest
from vgg_lab.data.splits.manifest import Description, ManifestEntry
from vgg_lab.utils.errors import UserError

log = logging.getLogger(__name__)

_NO_MANIFEST = "These weights are from release 0.1.0, which did not record their training images"


def match_splits(split: Split, others: Sequence[Split], workers: int | None) -> np.ndarray:
    """Return whether each image of `split` has a duplicate in `others`."""
    references = [_compute_sketches(other, workers) for other in others]
    return sketches.match_sketches(_compute_sketches(split, workers), references)


def match_manifest(
    split: Split, entries: Sequence[ManifestEntry], workers: int | None
) -> np.ndarray:
    """Return whether each image of `split` matches a sketch in `entries`."""
    references = [(e.digests, e.arrays["sketches"]) for e in entries if "sketches" in e.arrays]
    if not references:
        return np.zeros(len(split), bool)
    return sketches.match_sketches(_compute_sketches(split, workers), references)


def select_val(
    split: Split,
    mask: np.ndarray,
    entries: Sequence[ManifestEntry],
    fraction: float,
    cutoffs: Cutoffs,
    fold: int | None,
    workers: int | None,
) -> tuple[np.ndarray, np.ndarray]:
    """Return which of the images in `mask` are held out, and which match the manifest `entries`."""
    assert split.fingerprints is not None
    digests, vectors = _compute_sketches(split, workers)
    references = [(e.digests, e.arrays.get("sketches", np.zeros(0))) for e in entries]
    ids, *trained_ids = sketches.compute_clusters([(digests[mask], vectors[mask]), *references])
    absent = manifest.exclude_digests(entries, split.fingerprints.digests)
    matches = manifest.match_signatures(split.fingerprints.signatures, absent)[mask]
    is_trained = np.isin(ids, np.concatenate([ids[matches], *trained_ids]))
    return split.take(mask).select_holdout(fraction, cutoffs, ids, fold), is_trained


def rebuild_manifest(description: Description, workers: int | None = None) -> list[ManifestEntry]:
    """Return the manifest of a format-1 description, or [] if its data is not at its root."""
    split = _load_train_split(description)
    return [] if split is None else [_rebuild_entry(description, split, workers)]


def infer_manifest(
    description: Description, split: Split | None, workers: int | None
) -> list[ManifestEntry]:
    """Return the images of `split` that format-1 weights may have trained on.

    `split` is the current `train` before any exclusion, or None if it is from another source.
    """
    if split is not None:
        is_published = get_source(description["source"]).is_benchmark
        if is_published or split.compute_checksum(names_only=True) == description["fingerprint"]:
            return [_rebuild_entry(description, split, workers)]
        shared_classes = set(split.class_names) & set(description["val_cutoffs"])
        if shared_classes or not description["val_fraction"]:
            log.warning(
                "%s. Each image counts as one unless its name would have been held out. "
                "If all are new to the model, evaluate them with split=all.",
                _NO_MANIFEST,
            )
            return [_rebuild_entry(description, split, workers)]
    if description["source"] in ("folder", "boxes"):
        log.warning("%s, and those cannot be found. Keep them out of val and test.", _NO_MANIFEST)
    return []


def export_manifest(description: Description) -> list[dict[str, str]]:
    """Return the encoded manifest of any format, with signatures instead of sketches."""
    entries = manifest.decode_manifest(description.get("record", ()))
    has_sketches = any("sketches" in entry.arrays for entry in entries)
    if "record" not in description:
        entries = rebuild_manifest(description)
    elif has_sketches and (split := _load_train_split(description)):
        entry = _compute_entry(description["source"], split)
        entries.append(entry.take(np.isin(entry.digests, manifest.concatenate_digests(entries))))
    encoded = manifest.encode_manifest(entries)
    if sum(bool(fields.pop("sketches", None)) for fields in encoded):
        log.warning(
            "These weights are from release 0.4.0 or earlier, and some of their training files "
            "are missing. The export will recognise only exact duplicates of those."
        )
    return encoded


def _compute_sketches(split: Split, workers: int | None) -> sketches.SketchSet:
    assert split.fingerprints is not None
    if len(split) > sketches.MAX_SKETCHED_COUNT:
        return split.fingerprints.digests, split.fingerprints.signatures[:, :0]
    fingerprints = compute_fingerprints(split.images, sketches.SKETCH, workers)
    return fingerprints.digests, fingerprints.descriptors


def _rebuild_entry(description: Description, split: Split, workers: int | None) -> ManifestEntry:
    cutoffs = dict.fromkeys(split.class_names, 0) | description["val_cutoffs"]
    is_val = split.select_holdout(0, cutoffs)
    return _compute_entry(description["source"], split, workers).take(~is_val)


def _compute_entry(source: str, split: Split, workers: int | None = None) -> ManifestEntry:
    descriptor = None if get_source(source).is_benchmark else SIGNATURE
    fingerprints = compute_fingerprints(split.images, descriptor, workers)
    (clusters,) = find_duplicates([split.images], [fingerprints], workers)
    return manifest.create_entry(source, replace(split, fingerprints=fingerprints), clusters.radii)


def _load_train_split(description: Description) -> Split | None:
    if (root := description.get("root")) and Path(root).exists():
        with contextlib.suppress(UserError, KeyError):  # `root` may contain other data by now.
            source = get_source(description["source"])
            return source.find_splits(root, LayoutConfig.from_mapping(description))["train"]()
    return None
