"""The duplicate detection of checkpoint formats 1 and 2, which must not change.

It compares sketches, which are 64-dimensional perceptual hashes. See `splits.legacy`.
"""

from collections.abc import Sequence

import numpy as np
from PIL import Image
from scipy.fft import dctn

from vgg_lab.data.duplicates.fingerprints import UNREADABLE, Descriptor
from vgg_lab.data.duplicates.graphs import find_components
from vgg_lab.data.duplicates.neighbors import generate_leaves

SketchSet = tuple[np.ndarray, np.ndarray]  # digests, and their sketches or an empty array
MAX_SKETCHED_COUNT = 200_000  # images in a split
_MAX_DISTANCE = 0.25
# A duplicate is this many times nearer than the image's neighbour of this rank.
_DISTANCE_RATIO, _REFERENCE_RANK = 4, 32
_LEAF_SIZE, _TREE_COUNT = 1024, 8
_WEIGHTS = np.hypot(np.arange(7)[:, None], np.arange(7))


def _compute_sketch(thumbnail: Image.Image) -> np.ndarray:
    pixels = np.sqrt(np.asarray(thumbnail) + 8.0)
    grey = pixels.mean(axis=2)
    planes = np.stack([grey, pixels[..., 0] - grey, pixels[..., 2] - grey])
    spectra = dctn(planes, axes=(1, 2), norm="ortho")[:, :7, :7] * _WEIGHTS
    vector = np.concatenate([part.ravel()[1:] for part in (spectra[0], *spectra[1:, :3, :3])])
    norm = float(np.linalg.norm(vector))
    return (vector * (127 / norm if norm > 1 else 0)).round()


def _compute_sketches(thumbnails: Sequence[Image.Image]) -> np.ndarray:
    return np.array([_compute_sketch(thumbnail) for thumbnail in thumbnails], np.int8)


SKETCH = Descriptor("sketch", 64, _compute_sketches)


def compute_clusters(parts: Sequence[SketchSet]) -> list[np.ndarray]:
    """Return the cluster IDs of each part's images."""
    lengths = [len(part[0]) for part in parts]
    digests = np.concatenate([part[0] for part in parts])
    ids = digest_ids = np.unique(digests, return_inverse=True)[1]
    if arrays := [part[1] for part in parts if part[1].size]:
        sketches = np.concatenate(arrays)
        has_sketch = np.repeat([part[1].size > 0 for part in parts], lengths)
        usable = sketches.any(axis=1)
        nodes, first_rows = np.unique(digest_ids[has_sketch][usable], return_index=True)
        pairs = _find_pairs(sketches[usable][first_rows])
        ids = find_components(nodes[pairs], len(digests))[digest_ids]
    unreadable = np.flatnonzero(digests == UNREADABLE)
    ids[unreadable] = -1 - unreadable
    return np.split(ids, np.cumsum(lengths)[:-1])


def match_sketches(queries: SketchSet, others: Sequence[SketchSet]) -> np.ndarray:
    """Return whether each query has a duplicate in `others`."""
    ids, *other_ids = compute_clusters([queries, *others])
    return np.isin(ids, np.concatenate([ids[:0], *other_ids]))


def _find_pairs(sketches: np.ndarray) -> np.ndarray:
    vectors = sketches.astype(np.float32)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    count, generator = len(vectors), np.random.default_rng(0)
    scales = np.full(count, np.inf)
    parts = [np.zeros((0, 2), np.int64)]
    for _ in range(_TREE_COUNT if count > _LEAF_SIZE else 1):
        for leaf in generate_leaves(vectors, np.arange(count), generator, _LEAF_SIZE):
            pairs = _search_leaf(leaf, vectors, scales)
            parts.append(_filter_pairs(pairs, vectors, scales))
    return _filter_pairs(np.concatenate(parts), vectors, scales)


def _search_leaf(leaf: np.ndarray, vectors: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Return the close pairs in `leaf`, and lower `scales`: each reference neighbour's distance."""
    rank = min(_REFERENCE_RANK, max(8, len(vectors) // 2))
    cosines = vectors[leaf] @ vectors[leaf].T
    rows = np.flatnonzero((cosines > 1 - _MAX_DISTANCE**2 / 2).sum(axis=1) > 1)
    nearest = (-cosines[rows]).argsort(axis=1)[:, : rank + 1]
    distances = np.sqrt((2 - 2 * cosines[rows[:, None], nearest]).clip(min=0))
    images = leaf[rows]
    if len(vectors) > 8:
        farthest = distances.max(axis=1, initial=0)  # The columns are in ascending order.
        scales[images] = scales[images].clip(max=farthest)
    row, column = (distances < _MAX_DISTANCE).nonzero()
    return np.column_stack([images[row], leaf[nearest[row, column]]])


def _filter_pairs(pairs: np.ndarray, vectors: np.ndarray, scales: np.ndarray) -> np.ndarray:
    distances = np.linalg.norm(vectors[pairs[:, 0]] - vectors[pairs[:, 1]], axis=1)
    return pairs[distances * _DISTANCE_RATIO <= scales[pairs].min(axis=1)]
