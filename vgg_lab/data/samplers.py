"""Batch samplers that divide the images among ranks and steps."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from vgg_lab.data.batch import BatchIndices
from vgg_lab.data.randomness import sample_weighted_indices, shuffle_indices


def get_uniform_weights(epoch: int) -> None:
    """Return None, so that every image is sampled once."""


@dataclass
class TrainingBatchSampler:
    """Divides each global batch among the ranks and accumulation steps.

    The last incomplete batch is dropped, unless it is the only one.
    """

    image_count: int
    batch_size: int
    seed: int
    get_position: Callable[[], tuple[int, int]]  # the epoch, and the steps already taken in it
    rank: int = 0
    world_size: int = 1
    micro_batch_count: int = 1
    get_weights: Callable[[int], np.ndarray | None] = get_uniform_weights  # of an epoch's images

    @property
    def step_count(self) -> int:
        return max(1, self.image_count // self.batch_size)

    def __len__(self) -> int:
        return self.step_count * self.micro_batch_count

    def __iter__(self) -> Iterator[BatchIndices]:
        # A generator, because a DataLoader also creates iterators that it never starts.
        yield from self.iterate_epoch(*self.get_position())

    def iterate_epoch(self, epoch: int, first_step: int) -> Iterator[BatchIndices]:
        if (weights := self.get_weights(epoch)) is None:
            order = shuffle_indices(self.seed, epoch, self.image_count)
        else:
            order = sample_weighted_indices(self.seed, epoch, weights)
        for step in range(first_step, self.step_count):
            batch = order[step * self.batch_size : (step + 1) * self.batch_size]
            parts = np.array_split(batch, self.world_size * self.micro_batch_count)
            for part in parts[self.rank :: self.world_size]:
                loss_weight = len(part) * len(parts) / len(batch)
                is_repeat, indices = np.divmod(part if len(part) else batch[:1], self.image_count)
                yield BatchIndices(indices, epoch, loss_weight, is_repeat)


@dataclass
class SequentialBatchSampler:
    """Assigns batches round-robin, so that each image occurs once for any `world_size`.

    A rank without a batch gets a padding batch, which is not scored.
    """

    image_count: int
    batch_size: int
    rank: int = 0
    world_size: int = 1
    epoch: int | None = None

    def __len__(self) -> int:
        return math.ceil(self.image_count / self.batch_size / self.world_size)

    def __iter__(self) -> Iterator[BatchIndices]:
        for step in range(len(self)):
            start = (step * self.world_size + self.rank) * self.batch_size
            if start < self.image_count:
                stop = min(start + self.batch_size, self.image_count)
                yield BatchIndices(np.arange(start, stop), self.epoch)
            else:
                yield BatchIndices(np.zeros(1, dtype=np.int64), self.epoch, loss_weight=0.0)
