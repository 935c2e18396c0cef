"""The loader, which turns batch indices into augmented batches on the device."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vgg_lab.data.batch import Batch, BatchIndices, copy_to_device
from vgg_lab.data.samplers import SequentialBatchSampler, TrainingBatchSampler
from vgg_lab.data.transforms.batch_augmentation import augment_batch
from vgg_lab.data.transforms.crops import ArrayCropReader, CropReader
from vgg_lab.data.transforms.gpu_crops import EncodedBatch, GpuCropReader
from vgg_lab.data.transforms.resize import to_float_batch
from vgg_lab.data.workers import WorkerPool
from vgg_lab.utils.hardware import is_discrete
from vgg_lab.utils.sizes import (
    count_pixels,
)

CHUNK_PIXEL_COUNT = 2**23  # 100 MB of floats


@dataclass
class CachedFeatures:
    """A frozen layer's cached output for each augmented version of a split's images."""

    after: str
    values: Tensor  # (views, images, ...)
    labels: np.ndarray
    boxes: Tensor | None

    def __getitem__(self, request: BatchIndices) -> Batch:
        rows = (request.epoch or 0) % len(self.values), torch.from_numpy(request.indices)
        boxes = None if self.boxes is None else self.boxes[rows]
        labels = torch.from_numpy(self.labels[request.indices])
        values = self.values[rows]
        return Batch(values, labels, rows[1], request.loss_weight, boxes, after=self.after)


class Loader:
    """An iterable of batches. It starts at the first `next`, after a checkpoint is restored."""

    def __init__(
        self,
        reader: CropReader | CachedFeatures,
        sampler: TrainingBatchSampler | SequentialBatchSampler | list[BatchIndices],
        device: torch.device,
        workers: int = 0,
    ) -> None:
        if isinstance(reader, CropReader) and not isinstance(sampler, list):
            is_eval = isinstance(sampler, SequentialBatchSampler) and sampler.epoch is None
            reader = reader.copy_with_cache(is_eval)
        # Lightning would treat an attribute named `sampler` as a DataLoader's.
        self.reader, self.requests, self.device = reader, sampler, device
        in_memory = isinstance(reader, CachedFeatures) or (
            isinstance(reader, ArrayCropReader) and not reader.transforms
        )
        self._is_pinned = is_discrete(device.type) and not in_memory
        self._pool = WorkerPool(reader, sampler, 0 if in_memory else workers, self._is_pinned)
        self._chunk_step_count = self._choose_chunk_step_count()

    def __len__(self) -> int:
        return len(self.requests)

    def __iter__(self) -> Iterator[Batch]:
        if self._chunk_step_count > 1:
            yield from self._iterate_in_chunks()
        elif self._is_pinned:
            yield from self._iterate_on_copy_stream()
        else:
            yield from itertools.starmap(self._finish_batch, self._pool)

    def _iterate_on_copy_stream(self) -> Iterator[Batch]:
        """Copy, decode and augment a batch while the device still computes the previous step."""
        cuda = torch.get_device_module(self.device)
        copy_stream = cuda.Stream(self.device)
        copy_stream.wait_stream(cuda.current_stream(self.device))
        for request, raw_batch in self._pool:
            with cuda.stream(copy_stream):
                batch = self._finish_batch(request, raw_batch)
            consumer_stream = cuda.current_stream(self.device)
            consumer_stream.wait_stream(copy_stream)
            for value in vars(batch).values():
                if isinstance(value, Tensor):  # The allocator must not reuse it while a step runs.
                    value.record_stream(consumer_stream)
            yield batch

    def _iterate_in_chunks(self) -> Iterator[Batch]:
        """Augment many steps' images at once, so that a step costs the host only slicing."""
        sampler, step_count = self.requests, self._chunk_step_count
        assert isinstance(sampler, TrainingBatchSampler)
        epoch, first_step = sampler.get_position()
        # A resumed run builds the same chunks, because rounding can depend on a tensor's shape.
        requests = sampler.iterate_epoch(epoch, first_step - first_step % step_count)
        skipped_count = first_step % step_count * sampler.micro_batch_count
        for chunk in itertools.batched(requests, step_count * sampler.micro_batch_count):
            indices, _, _, repeats = zip(*chunk, strict=True)
            request = BatchIndices(np.concatenate(indices), epoch, 1.0, np.concatenate(repeats))
            batch = self._finish_batch(request, self.reader[request])
            parts = {
                name: value.split(len(chunk[0].indices))
                for name, value in vars(batch).items()
                if isinstance(value, Tensor)
            }
            for index in range(skipped_count, len(chunk)):
                yield Batch(**{name: values[index] for name, values in parts.items()})
            skipped_count = 0

    def _choose_chunk_step_count(self) -> int:
        reader, sampler = self.reader, self.requests
        if not (isinstance(reader, ArrayCropReader) and isinstance(sampler, TrainingBatchSampler)):
            return 1
        part_count = sampler.world_size * sampler.micro_batch_count
        part_size, remainder = divmod(sampler.batch_size, part_count)
        splits_pairs = reader.augment.has_mixing and part_size % 2  # MixUp pairs neighbours.
        if reader.pixels.is_cpu or sampler.step_count == 1 or remainder or splits_pairs:
            return 1
        return CHUNK_PIXEL_COUNT // (
            part_size * sampler.micro_batch_count * count_pixels(reader.size)
        )

    def _finish_batch(self, request: BatchIndices, batch: Batch) -> Batch:
        if isinstance(self.reader, GpuCropReader) and isinstance(batch.images, EncodedBatch):
            batch.images = self.reader.decode(batch.images, self.device)
        for key, value in vars(batch).items():
            if isinstance(value, Tensor):
                # A worker's tensor holds a file descriptor, and callers keep the labels.
                tensor = value if key == "images" else value.clone()
                setattr(batch, key, copy_to_device(tensor, self.device))
        if batch.images.dtype == torch.uint8:
            batch.images = to_float_batch(batch.images)
        if request.epoch is not None and isinstance(self.reader, CropReader):
            augment_batch(batch, self.reader.augment, self.reader.generate_uniforms(request))
        return batch

    # These tell Lightning that the loader can resume. The global step is its only state.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass
