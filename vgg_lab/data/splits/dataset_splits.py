"""The train, val and test splits of a source, without leakage between them."""

import functools
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from vgg_lab.data.datasets import get_source
from vgg_lab.data.datasets.labels import LayoutConfig
from vgg_lab.data.datasets.targets import decode_targets
from vgg_lab.data.datasets.user_dataset import build_dataset_splits
from vgg_lab.data.duplicates import fingerprints
from vgg_lab.data.duplicates.fingerprints import ImageFingerprints
from vgg_lab.data.images import EncodedImages, FileImages
from vgg_lab.data.split import Cutoffs, Split
from vgg_lab.data.splits import legacy, manifest
from vgg_lab.data.splits.holdout import join_groups, select_val
from vgg_lab.data.splits.manifest import Description, compute_group_digests, decode_array
from vgg_lab.data.splits.overlap import DuplicateIndex
from vgg_lab.utils.errors import UserError, format_names, require_number

log = logging.getLogger(__name__)

MAX_BENCHMARK_OVERLAP = 0.03  # CIFAR-100 and ImageNet have a few images in both train and test
SPLIT_VERSION = 2  # See `legacy` for version 1.
_TRAINED_REASON = "the weights have trained on them"


class DataSplits:
    """Loads each split on first access.

    Args:
        source: The value of `data=` on the command line.
        root: The value of `data.root`.
        val_fraction: The fraction of each class to hold out, if the source has no `val` split.
        cutoffs: Those of a previous run, which keep every image in its split. If they equal
            those of a description in `trained_on`, that run's splits are continued.
        trained_on: The result of `describe` for each trained model. Their training images are
            excluded from `val` and `test`.
        keys: The config keys that resolve an ambiguous layout.
        datasets: The user's torch Datasets, by split name.
        white_level: The value of white in 16-bit files. By default, it is inferred from them.
        workers: The number of processes that read files to find duplicates.
        fold: For cross-validation, which of the 1 / `val_fraction` folds to hold out.
        is_unrelated: Whether the data is only evaluated, with weights that have no manifest. Then
            `val` has not selected them, and splits are not compared by their pixels.
    """

    def __init__(
        self,
        source: str,
        root: str | Path | None,
        val_fraction: float,
        cutoffs: Cutoffs | None = None,
        *,
        trained_on: Sequence[Description | None] = (),
        keys: LayoutConfig | None = None,
        datasets: Mapping[str, Any] | None = None,
        white_level: int | None = None,
        workers: int | None = None,
        fold: int | None = None,
        is_unrelated: bool = False,
    ) -> None:
        require_number("data.val_fraction", val_fraction, 0, 0.9)
        self.source, self.root, self.location = get_source(source), root, str(root or source)
        self.val_fraction, self.cutoffs = val_fraction, dict(cutoffs or {})
        self.keys = keys or LayoutConfig()
        if source == "dataset":
            self.keys.reject_other_keys("data=dataset")
            self.source_splits = build_dataset_splits(datasets or {}, self.keys.task)
        else:
            self.source_splits = self.source.find_splits(root, keys)
        names = self.source_splits.keys()
        self.creates_val = val_fraction > 0 and "train" in names and "val" not in names
        if fold is not None and "val" in names:
            raise UserError(
                f"data.folds divides the training images, but {self.location} has a val split. "
                "Remove data.folds, or set data.root to the training images only."
            )
        self.fold = fold
        self.excluded_counts: dict[str, int] = {}  # by split name
        self._trained_on = [description for description in trained_on if description]
        run_keys = {"source": source, "val_fraction": val_fraction, "val_cutoffs": cutoffs}
        runs = [run for run in self._trained_on if all(run.get(k) == run_keys[k] for k in run_keys)]
        self._continued_run = runs[-1] if runs else {}
        self._split_version = runs[-1]["split_version"] if runs else SPLIT_VERSION
        self._is_unrelated = is_unrelated
        self._indexes: dict[tuple[str, ...], DuplicateIndex] = {}
        self._white_level, self._workers = white_level, workers
        self._originals: dict[str, Split] = {}
        self._splits: dict[str, Split] = {}

    @property
    def is_undivided(self) -> bool:
        """Whether the source has no predefined splits."""
        return list(self.source_splits) == ["train"]

    def has_split(self, name: str) -> bool:
        """Return whether the split exists and is not empty after exclusions."""
        exists = name in self.source_splits or (name == "val" and self.creates_val)
        return exists and (name == "train" or bool(self.get_split(name)))

    def get_split(self, name: str) -> Split:
        """Return `train`, `val` or `test`, without the images that would leak between them."""
        if name not in self._splits:
            if name == "train":
                mask = self._masks[name]  # first, as it attaches the fingerprints
                self._splits[name] = _select(self.get_clustered(name), mask)
            elif name == "val" and self.creates_val:
                self._splits[name] = self._select_for_evaluation("train", self._masks[name])
            else:
                self._splits[name] = self.get_unseen(name)
        return self._splits[name]

    def get_original(self, name: str) -> Split:
        """Return a split of the source, with no image excluded or held out."""
        split = self._load(name)
        if isinstance(images := split.images, EncodedImages):
            if self.source.is_benchmark:
                images.use_profile = False
            elif self.get_fingerprints(name).white_levels.any():
                images.white_level = self._white_level or self.white_level
        return split

    def get_clustered(self, name: str) -> Split:
        """Return a split of the source with its `cluster_ids`, unless the source is a benchmark."""
        split = self.get_original(name)
        if split.cluster_ids is None and not self.source.is_benchmark:
            related_ids = self.get_duplicate_index(name).clusters[name].related_ids
            split.cluster_ids = join_groups(related_ids, split.groups)
        return split

    def get_unseen(self, name: str) -> Split:
        """Return a split of the source, without the images that the models have trained on."""
        split = self.get_original(name)
        if self.source.is_benchmark and not self._manifest:
            return split
        index = self.get_duplicate_index(name)
        excluded = index.match_manifest(name, self._manifest)
        if self.source.is_benchmark and excluded.mean() <= MAX_BENCHMARK_OVERLAP:
            others = [entry for entry in self._manifest if entry.source != self.source.name]
            excluded = index.match_manifest(name, others)
        self._report_excluded(name if name != "train" else "all", excluded, _TRAINED_REASON)
        if name == "test" and "val" in index.clusters:
            in_val = index.match_splits(name, ["val"]) & ~excluded
            self._report_excluded(name, in_val, "they are also in val, which selects the weights")
            excluded |= in_val
        return self._select_for_evaluation(name, ~excluded)

    @functools.cached_property
    def white_level(self) -> int | None:
        """The value of white in the data's 16-bit files, or None if it has no such files."""
        if self.source.is_benchmark:
            return None
        levels = (self.get_fingerprints(name).white_levels.max() for name in self.source_splits)
        max_level = int(max(levels))
        return (self._white_level or max_level) if max_level else None

    def describe(self) -> Description:
        """Return the checkpoint metadata: how to rebuild the splits, and the training manifest."""
        digests = self.get_fingerprints("train").digests
        train, mask = self.get_original("train"), self._masks
        radii = self.get_duplicate_index("train").clusters["train"].radii
        entry = manifest.create_entry(self.source.name, train, radii).take(mask["train"])
        groups = np.union1d(self._manifest_groups, compute_group_digests(train)[mask["train"]])
        return {
            "source": self.source.name,
            "root": self.root and str(Path(self.root).expanduser().resolve()),
            **self.keys.to_dict(),
            "task": train.task,
            "white_level": self.white_level,
            "split_version": self._split_version,
            "val_fraction": self.val_fraction,
            "val_cutoffs": self.cutoffs,
            "val_digests": manifest.encode_array(np.unique(digests[mask["val"]])),
            "group_digests": manifest.encode_array(groups[groups != 0]),
            "fingerprint": train.compute_checksum(with_groups=self._split_version > 1),
            "record": manifest.encode_manifest([*self._manifest, entry]),
        }

    def update_manifest(self, description: Description) -> None:
        """Add to `description` the training files that were replaced since they were last read."""
        train = self.get_split("train")
        if not isinstance(train.images, FileImages):
            return
        changed = fingerprints.compute_stamps(train.images) != self._train_stamps
        if not changed.any():
            return
        split = train.take(changed)
        split.fingerprints = self._compute_fingerprints(split, use_cache=False)
        self._train_stamps[changed] = split.fingerprints.stamps
        radii = self.get_duplicate_index("train").clusters["train"].radii[self._masks["train"]]
        entry = manifest.create_entry(self.source.name, split, radii[changed])
        entries = [*manifest.decode_manifest(description["record"]), entry]
        description["record"] = manifest.encode_manifest(entries)

    def is_unchanged(self, description: Description) -> bool:
        """Return whether the training files match a result of `describe`."""
        names_only, with_groups = "record" not in description, description["split_version"] > 1
        if not names_only:
            self.get_fingerprints("train")
        checksum = self._load("train").compute_checksum(names_only, with_groups)
        return checksum == description["fingerprint"]

    def get_fingerprints(self, name: str) -> ImageFingerprints:
        """Return the fingerprints of a split of the source."""
        split = self._load(name)
        split.fingerprints = split.fingerprints or self._compute_fingerprints(split)
        return split.fingerprints

    def get_duplicate_index(self, *names: str) -> DuplicateIndex:
        """Return the index of these splits, and of all others that they are compared with."""
        if not (self.source.is_benchmark or (self._is_unrelated and "train" not in names)):
            names = tuple(self.source_splits)
        if names not in self._indexes:
            for name in names:
                self.get_fingerprints(name)
            splits = {name: self._load(name) for name in names}
            self._indexes[names] = DuplicateIndex(splits, self._workers)
        return self._indexes[names]

    def _load(self, name: str) -> Split:
        if name not in self.source_splits:
            names = format_names(self.source_splits)
            raise UserError(f"{self.location} has no {name} split, only: {names}")
        if name not in self._originals:
            self._originals |= decode_targets({name: self.source_splits[name]()}, self.keys.task)
        return self._originals[name]

    def _compute_fingerprints(self, split: Split, use_cache: bool = True) -> ImageFingerprints:
        descriptor = None if self.source.is_benchmark else fingerprints.SIGNATURE
        return fingerprints.compute_fingerprints(split.images, descriptor, self._workers, use_cache)

    @functools.cached_property
    def _train_stamps(self) -> np.ndarray:
        return self.get_fingerprints("train").stamps[self._masks["train"]]

    @functools.cached_property
    def _masks(self) -> dict[str, np.ndarray]:
        """The masks that select `train` and `val` from the source's `train`."""
        count = len(self.get_original("train"))
        eval_names = [name for name in self.source_splits if name != "train"]
        included, val = np.ones(count, bool), np.zeros(count, bool)
        if eval_names and not self.source.is_benchmark:
            index = self.get_duplicate_index("train")
            if self._split_version == 1:
                others = list(map(self._load, eval_names))
                included = ~legacy.match_splits(self._load("train"), others, self._workers)
            else:
                included = ~index.match_splits("train", eval_names)
            if not included.any():
                raise UserError(f"Every training image of {self.location} is also in val or test.")
            reason = f"they are duplicates of images in {' or '.join(eval_names)}"
            self._report_excluded("train", ~included, reason)
        if self.creates_val:
            is_val, is_trained = self._select_val(included)
            self._report_excluded("val", is_trained[is_val], _TRAINED_REASON)
            val[included] = is_val & ~is_trained
            self._check_val(included, val, bool(is_trained.any()))
        return {"train": included & ~val, "val": val}

    def _select_val(self, included: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return which of the images in `included` are held out, and which are trained on."""
        index, run = self.get_duplicate_index("train"), self._continued_run
        train, args = self.get_original("train"), (self.val_fraction, self.cutoffs, self.fold)
        if self._split_version == 1 and not self.source.is_benchmark:
            return legacy.select_val(train, included, self._manifest, *args, self._workers)
        split = _select(train, included)
        ids = join_groups(index.clusters["train"].related_ids[included], split.groups)
        is_trained = index.match_manifest("train", self._manifest)[included]
        if run:  # In another run's data, an equal group ID may be a coincidence.
            trained_groups = decode_array(run.get("group_digests", ""))
            is_trained |= np.isin(compute_group_digests(split), trained_groups)
        is_trained = np.isin(ids, ids[is_trained])
        digests = self.get_fingerprints("train").digests[included]
        was_val = np.isin(ids, ids[np.isin(digests, decode_array(run.get("val_digests", "")))])
        return select_val(split, ids, *args, was_val, is_trained), is_trained

    def _check_val(self, included: np.ndarray, val: np.ndarray, has_trained: bool) -> None:
        """Report why `val` is empty or lacks a class."""
        train = self.get_original("train")
        missing = np.setdiff1d(train.labels[included], train.labels[val])
        if not val.any() and not has_trained and train.groups is not None:
            parts = "two splits" if self.fold is None else f"{round(1 / self.val_fraction)} folds"
            raise UserError(
                f"{self.location} has too few groups for {parts} with each class in train. "
                "Set data.val_fraction=0, data.group_column=none or data.group_pattern=none."
            )
        cause = "too few images that are not duplicates or in one group"
        if not val.any():
            cause = "no image to hold out that is new to the weights" if has_trained else cause
            log.warning("There is no val split: %s has %s.", self.location, cause)
        elif len(missing) and not has_trained:
            names = format_names([train.class_names[label] for label in missing])
            log.warning("These classes have %s, and are not in val: %s.", cause, names)

    def _select_for_evaluation(self, name: str, mask: np.ndarray) -> Split:
        """Return a subset of a source's split, with the clusters that metrics need."""
        split = self.get_clustered(name)
        if self.source.is_benchmark:
            return _select(split, mask)
        index = self.get_duplicate_index(name)
        ids = index.clusters[name].related_ids
        trained_groups = [self._manifest_groups]
        shares_group = np.zeros(len(split), bool)
        if "train" in self.source_splits:
            train = self._load("train")
            trained = ~mask if name == "train" else np.ones(len(train), bool)
            trained_groups.append(compute_group_digests(train)[trained])
            if "train" in index.clusters:
                train_clusters = index.clusters["train"]
                if name != "train":  # Duplicates of held-out images are not trained on.
                    trained = ~index.match_splits("train", [name])
                shares_group = np.isin(ids, train_clusters.related_ids[trained])
        groups = compute_group_digests(split)
        shares_group |= (groups != 0) & np.isin(groups, np.concatenate(trained_groups))
        scored = replace(split, shares_group=shares_group)
        if count := int(shares_group[mask].sum()):
            log.warning(
                "%s of %s images%s share a group with training images, or are altered versions of "
                "them. The score on the unseen groups is reported beside the overall one.",
                *(f"{count:,}", f"{mask.sum():,}", f" of {name}" if name != "train" else ""),
            )
        return _select(scored, mask)

    def _report_excluded(self, name: str, excluded: np.ndarray, reason: str) -> None:
        if count := int(excluded.sum()):
            self.excluded_counts[name] = self.excluded_counts.get(name, 0) + count
            subject = f"{count:,} of {len(excluded):,} images"
            log.warning("%s are left out%s: %s.", subject, f" of {name}" * (name != "all"), reason)

    @functools.cached_property
    def _manifest_groups(self) -> np.ndarray:
        texts = ["", *(run.get("group_digests", "") for run in self._trained_on)]
        return np.concatenate(list(map(decode_array, texts)))

    @functools.cached_property
    def _manifest(self) -> list[manifest.ManifestEntry]:
        entries = []
        for description in self._trained_on:
            if "record" in description:
                entries += manifest.decode_manifest(description["record"])
            elif rebuilt := legacy.rebuild_manifest(description, self._workers):
                entries += rebuilt
            else:
                is_comparable = description["source"] == self.source.name and self.has_split(
                    "train"
                )
                train = self._load("train") if is_comparable else None
                entries += legacy.infer_manifest(description, train, self._workers)
        return entries


def redact_description(description: Description | None) -> Description | None:
    """Return the description for an exported file: without paths, group IDs or sketches."""
    if description is None:
        return None
    private_keys = ("root", "image_folder", "group_digests")
    public = {key: value for key, value in description.items() if key not in private_keys}
    if entries := legacy.export_manifest(description):
        public["record"] = entries
    return public


def _select(split: Split, mask: np.ndarray) -> Split:
    """Return `split.take(mask)`, without a copy if `mask` selects every image."""
    return split if mask.all() else split.take(mask)
