"""Undirected graphs that are given as (N, 2) arrays of node pairs."""

import numpy as np
from scipy.sparse import coo_array, csr_array
from scipy.sparse.csgraph import connected_components


def find_components(pairs: np.ndarray, node_count: int) -> np.ndarray:
    """Return each node's connected component in the graph whose edges are `pairs`, (N, 2)."""
    graph = create_graph(pairs, node_count)
    return connected_components(graph, directed=False)[1].astype(np.int64)


def create_graph(pairs: np.ndarray, node_count: int) -> csr_array:
    return coo_array((np.ones(len(pairs), bool), tuple(pairs.T)), (node_count,) * 2).tocsr()
