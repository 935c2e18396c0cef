"""Recognising altered versions of an image: rotated, cropped, shifted or strongly re-exposed.

The comparison is less strict than that for duplicates, so a match never removes an image.
"""

import hashlib
import itertools

import numpy as np
from PIL import Image
from scipy import ndimage

from vgg_lab.data.duplicates.pixel_comparison import Sample
from vgg_lab.data.duplicates.signatures import THUMBNAIL_SIZE, TO_LUMA_CHROMA

EMBEDDING_LENGTH = 32
_SIZE = 48
_ANGLE_COUNT = 48
_MIN_CORRELATION = 0.93
# The zooms, and shifts in pixels, from which alignment starts.
_POSES = np.array(list(itertools.product([0.82, 1, 1.22], [-3.5, 0, 3.5], [-3.5, 0, 3.5])))


def _create_disc_weights(size: int) -> np.ndarray:
    """Return the pixel weights of a central disc and of a ring. Both are rotation-invariant."""
    radii = np.hypot(*np.mgrid[:size, :size] - (size - 1) / 2).ravel() / size
    weights = np.exp(-(((radii - np.array([[0], [0.27]])) / np.array([[0.2], [0.11]])) ** 2))
    return (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)


_DISC_WEIGHTS = _create_disc_weights(THUMBNAIL_SIZE // 2)
_RANDOM_BYTES = np.frombuffer(hashlib.shake_128(b"colour").digest(24), np.int8).reshape(8, 3)
_FREQUENCIES = _RANDOM_BYTES / 128 * [3, 14, 14] @ TO_LUMA_CHROMA
# The last row gives the brightness.
_PAIR_FREQUENCIES = np.tile(np.vstack([_FREQUENCIES, [1 / 3] * 3]) / 4, 2).astype(np.float32)


def compute_color_embeddings(thumbnails: np.ndarray) -> np.ndarray:
    """Return random Fourier features of each thumbnail's central colours, as int8 rows."""
    rows = np.add(thumbnails[:, ::2], thumbnails[:, 1::2], dtype=np.float32)
    planes = rows.reshape(-1, 6) @ _PAIR_FREQUENCIES.T  # also adds each two adjacent pixels
    planes = planes.reshape(len(thumbnails), -1, len(_PAIR_FREQUENCIES))
    brightness = planes[..., -1] @ _DISC_WEIGHTS.mean(axis=0) + 8
    phases = planes[..., :-1] / brightness[:, None, None]
    features = np.concatenate([_DISC_WEIGHTS @ np.cos(phases), _DISC_WEIGHTS @ np.sin(phases)], 1)
    return (127 * features).round().astype(np.int8).reshape(len(thumbnails), -1)


def is_altered_version(first: Sample, second: Sample) -> bool:
    """Return whether an affine transform or a change of exposure maps one image to the other."""
    if min(*first.size, *second.size) < _SIZE // 2:
        return False
    # Equal aspect ratios mean that neither is stretched, so a rotation is rigid in their centres.
    aspects = [max(sample.size) / min(sample.size) for sample in (first, second)]
    is_rigid = abs(aspects[0] - aspects[1]) < 0.02
    fixed, moving = (_compute_luma(sample, is_rigid) for sample in (first, second))
    if _has_uniform_background(fixed) and _has_uniform_background(moving):
        return False
    coarse = ndimage.gaussian_filter(fixed, 2), ndimage.gaussian_filter(moving, 2)
    for matrix in _find_initial_transforms(*coarse):
        matrix, correlation = _optimize_transform(*coarse, matrix, step=2)
        if correlation < 0.85:
            continue
        fine = ndimage.gaussian_filter(fixed, 0.7), ndimage.gaussian_filter(moving, 0.7)
        matrix, _ = _optimize_transform(*fine, matrix, step=1)
        # With one camera and pose, what the strict comparison found is a difference in the scene.
        is_identity = np.abs(matrix - np.eye(2, 3)) @ [_SIZE / 4, _SIZE / 4, 1] < 0.2
        is_reexposed = abs(np.log((fixed.mean() + 1) / (moving.mean() + 1))) > 0.08
        if is_identity.all() and first.size == second.size and not is_reexposed:
            return False
        if _has_equal_texture(*fine, matrix):
            return True
    return False


def _compute_luma(sample: Sample, central_square: bool) -> np.ndarray:
    x, y = ((1 - min(sample.size) / length) / 2 * central_square for length in sample.size)
    width, height = sample.image.size
    box = x * width, y * height, (1 - x) * width, (1 - y) * height
    luma = sample.image.convert("L").resize((_SIZE, _SIZE), Image.Resampling.BILINEAR, box)
    return np.asarray(luma, np.float32)


def _create_grid(step: int) -> np.ndarray:
    """Return homogeneous coordinates, (3, N), relative to the centre."""
    rows, columns = np.mgrid[:_SIZE:step, :_SIZE:step].reshape(2, -1) - (_SIZE - 1) / 2
    return np.stack([rows, columns, np.ones_like(rows)])


_GRIDS = {step: _create_grid(step) for step in (1, 2)}
_ANGLES = np.linspace(0, 2 * np.pi, _ANGLE_COUNT, endpoint=False)
_RINGS = np.stack([np.sin(_ANGLES), np.cos(_ANGLES)])[:, None] * np.linspace(4, 17, 5)[:, None]


def _sample_bilinear(image: np.ndarray, points: np.ndarray) -> np.ndarray:
    return ndimage.map_coordinates(image, points + (_SIZE - 1) / 2, order=1, mode="nearest")


def _find_initial_transforms(fixed: np.ndarray, moving: np.ndarray) -> list[np.ndarray]:
    """Return the rotations, mirrors, zooms and shifts under which rings correlate best."""

    def compute_spectra(rings: np.ndarray) -> np.ndarray:
        centred = rings - rings.mean(axis=(1, 2), keepdims=True)
        return np.fft.rfft(centred / (centred.std(axis=(1, 2), keepdims=True) + 1e-3))

    zooms, shifts = _POSES[:, 0], _POSES[:, 1:]
    points = _RINGS[:, None] * zooms[:, None, None] + shifts.T[..., None, None]
    reference = compute_spectra(_sample_bilinear(fixed, _RINGS)[None])
    posed = compute_spectra(_sample_bilinear(moving, points))
    scores = np.fft.irfft(np.stack([reference.conj() * posed, reference * posed]).sum(axis=2))
    by_angle = scores.max(axis=1)
    is_peak = by_angle == ndimage.maximum_filter1d(by_angle, 5, mode="wrap")
    peaks = np.argwhere(is_peak & (by_angle > 0.7 * _RINGS[0].size))
    matrices = []
    for mirror, angle in sorted(peaks.tolist(), key=lambda peak: -by_angle[*peak])[:2]:
        cosine, sine, sign = np.cos(_ANGLES[angle]), np.sin(_ANGLES[angle]), 1 - 2 * mirror
        rotation = np.array([[sign * cosine, sine], [-sign * sine, cosine]])
        pose = scores[mirror, :, angle].argmax()
        matrices.append(np.column_stack([zooms[pose] * rotation, shifts[pose]]))
    return matrices


def _optimize_transform(
    fixed: np.ndarray, moving: np.ndarray, matrix: np.ndarray, step: int
) -> tuple[np.ndarray, float]:
    """Return the Lucas-Kanade estimate of the affine transform, and the resulting correlation."""
    grid, target = _GRIDS[step], fixed[::step, ::step].ravel()
    gradients = np.stack(np.gradient(fixed))[:, ::step, ::step].reshape(2, 1, -1)
    # The last two rows absorb a change of contrast and brightness.
    jacobian = np.vstack([(gradients * grid).reshape(6, -1), target, grid[2]])
    correlation = 0.0
    for _ in range(4 * step):
        inside = _get_overlap(grid, matrix, margin=step)
        if inside.mean() < 0.25:
            return matrix, 0.0
        expected, actual = target[inside], _sample_bilinear(moving, matrix @ grid[:, inside])
        expected, actual = ((a - a.mean()) / (a.std() + 1e-3) for a in (expected, actual))
        correlation, rows = float(expected @ actual) / len(actual), jacobian[:, inside]
        error = (expected - actual) * target[inside].std()
        update = np.linalg.solve(rows @ rows.T + 1e-3 * np.eye(8), rows @ error)
        matrix = matrix + matrix[:, :2] @ update[:6].reshape(2, 3)
    return matrix, correlation


def _get_overlap(grid: np.ndarray, matrix: np.ndarray, margin: int) -> np.ndarray:
    """Return the points within both images' inscribed circles, which no rotation pads."""
    limit = _SIZE / 2 - margin
    return (np.hypot(*grid[:2]) < limit) & (np.hypot(*matrix @ grid) < limit)


def _has_equal_texture(fixed: np.ndarray, moving: np.ndarray, matrix: np.ndarray) -> bool:
    """Return whether the texture agrees over most of the overlap. Flat backgrounds fail."""
    scales = np.linalg.svd(matrix[:, :2], compute_uv=False)
    inside = _get_overlap(_GRIDS[1], matrix, margin=4).reshape(_SIZE, _SIZE)
    if not 0.55 < scales[1] <= scales[0] < min(1.8, 1.5 * scales[1]) or inside.mean() < 0.2:
        return False
    warped = _sample_bilinear(moving, matrix @ _GRIDS[1]).reshape(_SIZE, _SIZE)
    first, second = (image - ndimage.uniform_filter(image, 5) for image in (fixed, warped))
    products = np.stack([first * second, first**2, second**2])
    cross, *powers = products[:, inside].mean(axis=1)
    local_cross, *local_powers = ndimage.uniform_filter(products, (1, 5, 5))[:, inside]
    local = local_cross / np.sqrt((local_powers[0] + 0.05) * (local_powers[1] + 0.05))
    correlation = cross / np.sqrt(powers[0] * powers[1] + 1e-6)
    return bool(correlation > _MIN_CORRELATION and np.percentile(local, 20) > 0.6)


def _has_uniform_background(luma: np.ndarray) -> bool:
    """Return whether one grey level dominates, as around digits, whose shapes recur."""
    levels = luma.ravel().astype(np.int64)
    return bool(np.convolve(np.bincount(levels), np.ones(3)).max() > 0.2 * len(levels))
