"""Approximate nearest neighbours in O(N log N) time, from a forest of random projection trees."""

from collections.abc import Iterator

import numpy as np

_MAX_EXHAUSTIVE_COUNT, _LEAF_SIZE = 4096, 384


def find_neighbors(
    vectors: np.ndarray, count: int, labels: np.ndarray | None = None, tree_count: int = 6
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices and distances of each row's `count` nearest rows, nearest first.

    Args:
        vectors: An int8 matrix. Its squared distances are exact in float32 on every machine.
        count: The number of neighbours. A missing one has an infinite distance.
        labels: Rows with equal labels are not neighbours.
        tree_count: More trees miss fewer neighbours, and take longer.
    """
    row_count, generator = len(vectors), np.random.default_rng(0)
    indices = np.zeros((row_count, count), np.int64)
    squares = np.full((row_count, count), np.inf, np.float32)
    leaf_size = row_count if row_count <= _MAX_EXHAUSTIVE_COUNT else _LEAF_SIZE
    for _ in range(1 if leaf_size == row_count else tree_count):
        new_indices, new_squares = np.zeros_like(indices), np.full_like(squares, np.inf)
        for leaf in generate_leaves(vectors, np.arange(row_count), generator, leaf_size):
            points = vectors[leaf].astype(np.float32)
            norms = np.einsum("ij,ij->i", points, points)
            partial = points @ (-2 * points.T)
            partial += norms
            np.fill_diagonal(partial, np.inf)
            if labels is not None:
                np.putmask(partial, labels[leaf, None] == labels[leaf], np.inf)
            for rank in range(min(count, len(leaf))):
                nearest = np.arange(len(leaf)), partial.argmin(axis=1)
                new_indices[leaf, rank] = leaf[nearest[1]]
                new_squares[leaf, rank] = partial[nearest] + norms
                partial[nearest] = np.inf
        for rank in range(count):  # A previous tree may have found the same neighbour.
            is_valid = squares[:, rank, None] < np.inf
            new_squares[(new_indices == indices[:, rank, None]) & is_valid] = np.inf
        squares, indices = np.hstack([squares, new_squares]), np.hstack([indices, new_indices])
        order = squares.argsort(axis=1, kind="stable")[:, :count]
        squares = np.take_along_axis(squares, order, 1)
        indices = np.take_along_axis(indices, order, 1)
    return indices, np.sqrt(squares)


def generate_leaves(
    vectors: np.ndarray, indices: np.ndarray, generator: np.random.Generator, leaf_size: int
) -> Iterator[np.ndarray]:
    """Halve `indices` along random directions until each part has at most `leaf_size` rows."""
    if len(indices) <= leaf_size:
        yield indices
        return
    direction = generator.standard_normal(vectors.shape[1], dtype=np.float32)
    order = np.argsort(vectors.take(indices, axis=0) @ direction)
    for half in np.array_split(indices[order], 2):
        yield from generate_leaves(vectors, half, generator, leaf_size)
