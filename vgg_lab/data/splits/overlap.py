"""Matching the images of a dataset against each other and against a training manifest."""

from collections.abc import Mapping, Sequence

import numpy as np

from vgg_lab.data.duplicates.clustering import DuplicateClusters, find_duplicates
from vgg_lab.data.split import Split
from vgg_lab.data.splits import legacy, manifest


class DuplicateIndex:
    """The duplicate clusters of some fingerprinted splits, by split name."""

    def __init__(self, splits: Mapping[str, Split], workers: int | None) -> None:
        self._splits, self._workers = splits, workers
        self._fingerprints = {name: s.fingerprints for name, s in splits.items() if s.fingerprints}
        collections = [split.images for split in splits.values()]
        clusters = find_duplicates(collections, list(self._fingerprints.values()), workers)
        _split_class_wide_clusters(list(splits.values()), clusters)
        self.clusters = dict(zip(splits, clusters, strict=True))

    def match_splits(self, name: str, other_names: Sequence[str]) -> np.ndarray:
        """Return whether each image of a split has a duplicate in one of the other splits."""
        ids = self.clusters[name].ids
        other_ids = [self.clusters[other].ids for other in other_names]
        return np.isin(ids, np.concatenate([ids[:0], *other_ids]))

    def match_manifest(self, name: str, entries: Sequence[manifest.ManifestEntry]) -> np.ndarray:
        """Return whether each image of a split is in `entries`, or has a duplicate there.

        A manifest image that is in one of the splits has been compared by its pixels. Only the
        others are compared by their signatures.
        """
        ids, signatures = self.clusters[name].ids, self._fingerprints[name].signatures
        if not entries:
            return np.zeros(len(ids), bool)
        all_digests = np.concatenate([part.digests for part in self._fingerprints.values()])
        all_ids = np.concatenate([part.ids for part in self.clusters.values()])
        absent = manifest.exclude_digests(entries, all_digests)
        matches = manifest.match_signatures(signatures, absent)
        if signatures.size:
            matches |= legacy.match_manifest(self._splits[name], absent, self._workers)
        trained_ids = all_ids[np.isin(all_digests, manifest.concatenate_digests(entries))]
        return np.isin(ids, np.concatenate([trained_ids, ids[matches]]))


def _split_class_wide_clusters(splits: list[Split], clusters: list[DuplicateClusters]) -> None:
    """Split related clusters that cover most of a class: they indicate a common template."""
    ids = np.concatenate([part.ids for part in clusters])
    related_ids = np.concatenate([part.related_ids for part in clusters])
    if len(np.unique(ids)) == len(np.unique(related_ids)):
        return
    names = dict.fromkeys(name for split in splits for name in split.class_names)
    indices = {name: index for index, name in enumerate(names)}
    labels = np.concatenate(
        [np.array([indices[name] for name in split.class_names])[split.labels] for split in splits]
    )
    pairs, counts = np.unique(np.stack([related_ids, labels]), axis=1, return_counts=True)
    is_wide = (counts > 2 / 3 * np.bincount(labels)[pairs[1]]) & (counts > 1)
    for part in clusters:
        mask = np.isin(part.related_ids, pairs[0, is_wide])
        part.related_ids = np.where(mask, -1 - part.ids, part.related_ids)
