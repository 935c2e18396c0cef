"""Random numbers that are a function of (seed, epoch, image) alone.

There is no generator state, so a resumed run, or one with any number of workers or devices, sees
the same images in the same order with the same augmentation.
"""

import contextlib
import random
from collections.abc import Iterator

import numpy as np
import torch

# An image's counter offsets. The first 14 are fixed for resumed runs, so new ones are distant.
_STRIDE, _OFFSETS = np.uint64(14), np.array([*range(14), 2**48, 2**49], dtype=np.uint64)
UNIFORM_COUNT = len(_OFFSETS)


def shuffle_indices(seed: int, epoch: int, count: int) -> np.ndarray:
    """Return the order of the images in an epoch."""
    return np.random.default_rng([seed, epoch]).permutation(count)


def sample_weighted_indices(seed: int, epoch: int, weights: np.ndarray) -> np.ndarray:
    """Return `len(weights)` indices, each at most twice and in proportion to its weight.

    An image's second occurrence is its index plus the number of images.
    """
    count, generator = len(weights), np.random.default_rng([seed, epoch, 1])
    # The excess of weights above two occurrences is redistributed to the others.
    sorted_weights = np.sort(weights)[::-1]
    scale = ((count - 2 * np.arange(count)) / sorted_weights[::-1].cumsum()[::-1]).max()
    order = generator.permutation(count)
    cumulative_counts = np.minimum(scale * weights[order], 2).cumsum()
    # Systematic sampling gives each image its expected count, rounded up or down.
    points = np.arange(count) + generator.uniform(0.001, 0.999)
    samples = order[np.searchsorted(cumulative_counts, points)]
    return generator.permutation(samples + count * (np.diff(samples, prepend=-1) == 0))


def generate_uniform_samples(seed: int, epoch: int, indices: np.ndarray) -> np.ndarray:
    """Return a row of uniforms in (0, 1) per image, from SplitMix64 as a counter-based RNG."""
    key = np.random.SeedSequence([seed, epoch]).generate_state(1, np.uint64)
    counters = indices.astype(np.uint64)[:, None] * _STRIDE + _OFFSETS
    bits = key + counters * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    bits ^= bits >> np.uint64(31)
    return ((bits >> np.uint64(12)) + 0.5) / 2.0**52


def seed_globally(seed: int, epoch: int, index: int) -> None:
    """Seed torch, NumPy and Python for one image. User transforms and Datasets use them."""
    value = int(np.random.SeedSequence([seed, epoch, int(index)]).generate_state(1)[0])
    torch.default_generator.manual_seed(value)
    np.random.seed(value)
    random.seed(value)


@contextlib.contextmanager
def use_seed(seed: int, epoch: int, index: int) -> Iterator[None]:
    """Seed the global generators inside the block, and then restore their states."""
    states = torch.get_rng_state(), np.random.get_state(), random.getstate()
    seed_globally(seed, epoch, index)
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        np.random.set_state(states[1])
        random.setstate(states[2])
