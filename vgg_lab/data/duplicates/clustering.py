"""Clustering duplicate images: signatures give candidate pairs, and pixels verify them."""

import functools
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.cluster.hierarchy import DisjointSet
from scipy.sparse.csgraph import reverse_cuthill_mckee

from vgg_lab.data.duplicates import array_cache
from vgg_lab.data.duplicates.fingerprints import UNREADABLE, ImageFingerprints, compute_digest
from vgg_lab.data.duplicates.graphs import create_graph, find_components
from vgg_lab.data.duplicates.neighbors import find_neighbors
from vgg_lab.data.duplicates.pixel_comparison import SampleReader, is_duplicate
from vgg_lab.data.duplicates.signatures import SIGNATURE_LENGTH, SIGNATURE_SCALE
from vgg_lab.data.duplicates.versions import link_versions
from vgg_lab.data.images import EncodedImages, Images, reset_decode_options
from vgg_lab.data.workers import map_batches

MAX_RADIUS = SIGNATURE_SCALE // 4
_CLOSE_DISTANCE, _CANDIDATE_DISTANCE = 0.1 * SIGNATURE_SCALE, 0.3 * SIGNATURE_SCALE
_CANDIDATE_COUNT = 3
_PAIRS_PER_BATCH = 512


@dataclass
class DuplicateClusters:
    """A row for each image. Cluster IDs are comparable across the collections of one search."""

    ids: np.ndarray  # equal for verified duplicates
    related_ids: np.ndarray  # equal for those, and for altered versions of one image
    # The signature distance within which another image counts as a duplicate where there are no
    # pixels to compare: half the distance to the nearest image that is known to be distinct.
    radii: np.ndarray


def find_duplicates(
    collections: Sequence[Images],
    fingerprints: Sequence[ImageFingerprints],
    workers: int | None = None,
) -> list[DuplicateClusters]:
    """Cluster the images of all collections. Without signatures, only digests are compared."""
    digests = np.concatenate([part.digests for part in fingerprints])
    descriptors = np.concatenate([part.descriptors for part in fingerprints])
    unique_digests, first_rows, nodes = np.unique(digests, return_index=True, return_inverse=True)
    offsets = np.cumsum([0, *(len(part.digests) for part in fingerprints)])
    reader = SampleReader(list(map(reset_decode_options, collections)), offsets, first_rows)
    compute = functools.partial(_compute_clusters, descriptors[first_rows], reader, workers)
    is_encoded = isinstance(collections[0], EncodedImages)
    if is_encoded and descriptors.size and len(unique_digests) >= array_cache.MIN_CACHED_COUNT:
        key = f"duplicates {collections[0].get_path(0)} {len(collections)}".encode(errors="replace")
        checksum = np.frombuffer(hashlib.sha256(unique_digests.tobytes()).digest(), np.uint8)
        with array_cache.lock_cache_file(compute_digest(key)) as file:
            cached = array_cache.load_arrays(file, ["checksum", *DuplicateClusters.__annotations__])
            if cached and np.array_equal(cached.pop("checksum"), checksum):
                result = DuplicateClusters(**cached)
            else:
                result = compute()
                array_cache.save_arrays(file, {"checksum": checksum, **vars(result)})
    else:
        result = compute()
    columns = {name: array[nodes] for name, array in vars(result).items()}
    unreadable = np.flatnonzero(digests == UNREADABLE)
    for name in ("ids", "related_ids"):
        columns[name][unreadable] = len(unique_digests) + np.arange(len(unreadable))
    parts = (np.split(column, offsets[1:-1]) for column in columns.values())
    return [DuplicateClusters(*part) for part in zip(*parts, strict=True)]


def _compute_clusters(
    descriptors: np.ndarray, reader: SampleReader, workers: int | None
) -> DuplicateClusters:
    if not descriptors.size:
        ids = np.arange(len(descriptors))
        return DuplicateClusters(ids, ids, np.zeros(len(ids), np.uint8))
    signatures, embeddings = np.split(descriptors, [SIGNATURE_LENGTH], axis=1)
    ids, radii, rejected = _merge_duplicates(descriptors, reader, workers)
    usable = np.flatnonzero(signatures.any(axis=1))
    related_ids = link_versions(ids, usable, embeddings, rejected, reader, workers)
    return DuplicateClusters(ids, related_ids, radii)


def _merge_duplicates(
    descriptors: np.ndarray, reader: SampleReader, workers: int | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Merge each cluster with its verified neighbours until none grows (Boruvka's algorithm).

    Each round has a fixed number of pairs per cluster, so a burst of any length takes linear time.
    Returns the cluster IDs, the radii, and the rejected pairs with the nearest first.
    """
    count, signatures = len(descriptors), descriptors[:, :SIGNATURE_LENGTH]
    ids, radii = np.arange(count), np.zeros(count, np.uint8)
    usable = active = np.flatnonzero(signatures.any(axis=1))
    verified, tested = np.zeros((0, 2), np.int64), np.zeros(0, np.int64)
    neighbors, distances = find_neighbors(signatures[usable], _CANDIDATE_COUNT)
    nearest, nearest_distances = usable[neighbors], distances
    while True:
        rows, ranks = np.nonzero(distances < _CANDIDATE_DISTANCE)
        pairs = np.sort(np.column_stack([active[rows], active[neighbors[rows, ranks]]]), axis=1)
        codes = np.setdiff1d(pairs.dot([count, 1]), tested)
        tested = np.concatenate([tested, codes])
        new_pairs = np.column_stack(np.divmod(codes, count))
        accepted = _verify_candidates(new_pairs, descriptors, reader, workers)
        if not len(accepted):
            break
        verified = np.concatenate([verified, accepted])
        ids = find_components(verified, count)
        # One image represents each cluster that had a candidate.
        active = np.unique(pairs)
        active = active[np.unique(ids[active], return_index=True)[1]]
        neighbors, distances = find_neighbors(signatures[active], _CANDIDATE_COUNT)
    nearest_distances[ids[nearest] == ids[usable, None]] = np.inf
    gaps = nearest_distances.min(axis=1)
    if len(verified) and np.isinf(gaps).any():
        _, distances = find_neighbors(signatures[usable], 1, ids[usable])
        gaps = np.minimum(gaps, distances[:, 0])
    radii[usable] = np.minimum(gaps / 2, MAX_RADIUS)
    pairs = np.column_stack(np.divmod(tested, count))
    pairs = pairs[ids[pairs[:, 0]] != ids[pairs[:, 1]]]
    return ids, radii, pairs[_compute_distances(descriptors, pairs).argsort(kind="stable")]


def _compute_distances(vectors: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    differences = vectors[pairs[:, 0]].astype(np.int16) - vectors[pairs[:, 1]]
    return np.sqrt(np.einsum("ij,ij->i", differences, differences, dtype=np.int32))


def _verify_candidates(
    pairs: np.ndarray, descriptors: np.ndarray, reader: SampleReader, workers: int | None
) -> np.ndarray:
    """Verify all close pairs, and then the others in order until a batch has no duplicate.

    Among a million images, nearly all have an unrelated one within `_CANDIDATE_DISTANCE`.
    """
    is_close = _compute_distances(descriptors[:, :SIGNATURE_LENGTH], pairs) < _CLOSE_DISTANCE
    accepted, pairs = [_verify_pairs(pairs[is_close], reader, workers)], pairs[~is_close]
    pairs = pairs[_compute_distances(descriptors, pairs).argsort(kind="stable")]
    batch_size = _PAIRS_PER_BATCH
    while len(pairs):
        accepted.append(_verify_pairs(pairs[:batch_size], reader, workers))
        if not len(accepted[-1]):
            break
        pairs, batch_size = pairs[batch_size:], _PAIRS_PER_BATCH + 2 * len(accepted[-1])
    return np.concatenate(accepted)


def _verify_pairs(pairs: np.ndarray, reader: SampleReader, workers: int | None) -> np.ndarray:
    """Return enough of the duplicates among `pairs` to connect them all."""
    if not len(pairs):
        return pairs
    # This order puts pairs that share an image into one batch, which decodes it once.
    positions = reverse_cuthill_mckee(create_graph(pairs, pairs.max() + 1)).argsort()
    pairs = pairs[positions[pairs].min(axis=1).argsort(kind="stable")]
    verify = functools.partial(_verify_batch, reader)
    results = map_batches(verify, pairs, _PAIRS_PER_BATCH, workers, "Comparing", "pairs")
    return pairs[np.concatenate(list(results))]


def _verify_batch(reader: SampleReader, pairs: np.ndarray) -> list[bool]:
    read = functools.lru_cache(maxsize=256)(reader.read)
    clusters = DisjointSet(pairs.ravel().tolist())

    def merge_if_duplicates(first: int, second: int) -> bool:
        if clusters.connected(first, second):
            return False
        sample, other = read(first), read(second)
        matches = sample and other and is_duplicate(sample, other)
        return bool(matches and clusters.merge(first, second))

    return [merge_if_duplicates(*pair) for pair in pairs.tolist()]
