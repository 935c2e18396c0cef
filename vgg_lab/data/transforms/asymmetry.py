"""Thumbnail features that change sign when the image is mirrored horizontally."""

import numpy as np

THUMBNAIL_SIZE = 48
_NEIGHBOR_OFFSETS = ((0, 1), (0, 0), (1, 0), (2, 0), (2, 1), (2, 2), (1, 2), (0, 2))  # a ring


def compute_asymmetry_features(thumbnails: np.ndarray) -> np.ndarray:
    """Return a feature row for each uint8 image of (N, THUMBNAIL_SIZE, THUMBNAIL_SIZE, 3)."""
    red, green, blue = np.ascontiguousarray(thumbnails.transpose(3, 0, 1, 2), dtype=np.float32)
    gray = red + green + blue
    channels = np.stack([gray, red - green, red + green - 2 * blue], axis=1)
    features = [_compute_mirror_difference(maps) for maps in _compute_layout_maps(channels)]
    for factor in (1, 2, 4):  # Pattern counts find a shape at any position.
        maps = _sum_blocks(gray, factor)
        features.append(_count_patterns(maps) - _count_patterns(maps[..., ::-1]))
    return np.hstack(features)


def _compute_layout_maps(channels: np.ndarray) -> list[np.ndarray]:
    """Return coarse maps of colour and local contrast, whose last axis is horizontal."""
    fine = _sum_blocks(channels, 2)
    neighbors = fine[..., :-2, 1:-1] + fine[..., 2:, 1:-1] + fine[..., 1:-1, :-2]
    contrast = fine[..., 1:-1, 1:-1] - (neighbors + fine[..., 1:-1, 2:]) / 4
    maps = [_sum_blocks(fine, 2), _sum_blocks(fine, 6), _sum_blocks(np.abs(contrast), 2)]
    for values in (fine, -fine, contrast, -contrast):  # The extremes locate a small marker.
        column_peaks = values.max(2)
        maps += [column_peaks, column_peaks.reshape(len(values), 3, 2, -1).max(3)]
    return maps


def _compute_mirror_difference(maps: np.ndarray) -> np.ndarray:
    return (maps - maps[..., ::-1])[..., : maps.shape[-1] // 2].reshape(len(maps), -1)


def _sum_blocks(maps: np.ndarray, factor: int) -> np.ndarray:
    """Sum over `factor` x `factor` blocks. Integer sums are exact, which preserves symmetry."""
    rows = np.add.reduce([maps[..., offset::factor, :] for offset in range(factor)])
    return np.add.reduce([rows[..., offset::factor] for offset in range(factor)])


def _count_patterns(maps: np.ndarray) -> np.ndarray:
    """Return square-root histograms of local ternary patterns (Tan and Triggs, 2010)."""
    count, size = len(maps), maps.shape[1] - 2
    center = maps[:, 1:-1, 1:-1]
    threshold = 0.15 * np.ptp(maps, axis=(1, 2), keepdims=True)
    histograms = []
    for compare, bound in ((np.greater, center + threshold), (np.less, center - threshold)):
        codes = np.zeros(center.shape, np.uint8)
        for row, column in _NEIGHBOR_OFFSETS:
            codes += codes + compare(maps[:, row : row + size, column : column + size], bound)
        bins = (codes + 256 * np.arange(count)[:, None, None]).ravel()
        histograms.append(np.bincount(bins, minlength=256 * count).reshape(count, 256))
    return np.sqrt(np.hstack(histograms).astype(np.float32))
