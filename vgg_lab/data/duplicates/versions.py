"""Linking altered versions of an image: colour embeddings give candidates, alignment verifies."""

import functools

import numpy as np

from vgg_lab.data.duplicates.alignment import is_altered_version
from vgg_lab.data.duplicates.graphs import find_components
from vgg_lab.data.duplicates.neighbors import find_neighbors
from vgg_lab.data.duplicates.pixel_comparison import SampleReader
from vgg_lab.data.workers import choose_worker_count, map_batches

_CANDIDATE_COUNT, _TREE_COUNT = 4, 3
_MAX_CONSECUTIVE_FAILURES = 64


def link_versions(
    ids: np.ndarray,
    nodes: np.ndarray,
    embeddings: np.ndarray,
    rejected: np.ndarray,
    reader: SampleReader,
    workers: int | None,
) -> np.ndarray:
    """Return cluster IDs that also join the altered versions of an image.

    Args:
        ids: Each distinct image's duplicate cluster.
        nodes: The images to search among.
        embeddings: Each image's colour embedding.
        rejected: Pairs with close signatures that are not duplicates, the nearest first.
        reader: Decodes the images.
        workers: The number of processes that align them.
    """
    nodes = nodes[np.unique(ids[nodes], return_index=True)[1]]
    links, tested = np.zeros((0, 2), np.int64), np.zeros(0, np.int64)
    related_ids, labels, queues = ids, None, [rejected]
    while len(nodes) > 1:
        neighbors, distances = find_neighbors(
            embeddings[nodes], _CANDIDATE_COUNT, labels, _TREE_COUNT
        )
        rows, ranks = np.nonzero(np.isfinite(distances))
        pairs = np.sort(np.stack([nodes[rows], nodes[neighbors[rows, ranks]]], axis=1))
        # An isolated pair ranks high by its distance ratio, and burst frames by their distance.
        sort_keys = distances[rows, ranks] / (distances[rows, -1] + 1), distances[rows, ranks]
        queues += [pairs[np.argsort(key, kind="stable")] for key in sort_keys]
        link_count = len(links)
        for queue in queues:
            codes = queue @ [len(ids), 1]
            is_unlinked = related_ids[queue[:, 0]] != related_ids[queue[:, 1]]
            rows = np.flatnonzero(is_unlinked & ~np.isin(codes, tested))
            rows = rows[np.sort(np.unique(codes[rows], return_index=True)[1])]
            results = _verify_with_early_stopping(queue[rows], len(nodes), reader, workers)
            rows = rows[: len(results)]
            tested = np.concatenate([tested, codes[rows]])
            links = np.concatenate([links, ids[queue[rows[results]]]])
            related_ids = find_components(links, len(ids))[ids]
        if len(links) == link_count:
            break
        nodes = nodes[np.isin(ids[nodes], links)]  # Only the clusters that grew are searched again.
        labels, queues = related_ids[nodes], []
    return related_ids


def _verify_with_early_stopping(
    pairs: np.ndarray, node_count: int, reader: SampleReader, workers: int | None
) -> np.ndarray:
    """Align `pairs` in order until many consecutive ones fail, and return the results so far.

    Alignment is slow, so its total time must scale with the number of matches, not of images.
    """
    limit = min(8 + node_count // 8, _MAX_CONSECUTIVE_FAILURES)
    results: list[bool] = []
    workers = choose_worker_count(node_count) if workers is None else workers * (node_count >= 1000)
    align = functools.partial(_align_pairs, reader)
    for batch in map_batches(align, pairs, 8, workers, "Aligning", "pairs"):
        results += batch
        if len(results) >= limit and not any(results[-limit:]):
            break
    return np.array(results, bool)


def _align_pairs(reader: SampleReader, pairs: np.ndarray) -> list[bool]:
    read = functools.cache(reader.read)
    samples = (map(read, pair) for pair in pairs.tolist())
    return [bool(a and b and is_altered_version(a, b)) for a, b in samples]
