"""One model or an ensemble under a protocol, and the loop that feeds it images."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from vgg_lab.checkpoints.exports import OnnxModel
from vgg_lab.data.batch import BatchIndices, copy_to_device
from vgg_lab.data.images import Images
from vgg_lab.data.reading import UnreadableImageError
from vgg_lab.data.samplers import SequentialBatchSampler
from vgg_lab.data.workers import WorkerPool, choose_worker_count
from vgg_lab.evaluation.protocols import (
    POSTERIOR_AVERAGING,
    Averaging,
    TestProtocol,
    choose_inference_batch_size,
)
from vgg_lab.models.base import ImageModel
from vgg_lab.models.folding import optimize_for_inference
from vgg_lab.utils.errors import UserError, format_names, is_out_of_memory
from vgg_lab.utils.hardware import Hardware, is_discrete, release_freed_memory

MAX_PACKED_BYTES = 2**28  # Larger batches stay on the host, where they can be split.


class BatchPrediction(NamedTuple):
    """A predictor's output for a batch."""

    scores: Tensor  # log-probabilities; or for multilabel and regression, the outputs
    boxes: Tensor | None = None  # corners, as fractions of each image
    novelty: Tensor | None = None  # above 1 for an image that is unlike the training images


class Predictor:
    """Averages the scores of its models. Each model sees the views that it was trained for.

    Args:
        models: One model, or an ensemble.
        hardware: Where they run.
        protocol: Which views of an image they see.
        scales: The lengths of its short side.
        novelty: Whether to measure how unfamiliar each image is, if all the models can.
        averaging: How the scores of views and of models are averaged.
    """

    def __init__(
        self,
        models: Sequence[ImageModel | OnnxModel],
        hardware: Hardware,
        protocol: str = "center",
        scales: int | Sequence[int] | None = None,
        novelty: bool = False,
        averaging: Averaging = POSTERIOR_AVERAGING,
    ) -> None:
        self.class_names = models[0].class_names
        for number, model in enumerate(models[1:], start=2):
            if model.class_names != self.class_names:
                raise UserError(
                    "An ensemble needs the same classes in the same order. Model 1 has "
                    f"{format_names(self.class_names)}; model {number} has "
                    f"{format_names(model.class_names)}."
                )
        self.hardware, self.averaging = hardware, averaging
        self.models = [
            optimize_for_inference(model).to(hardware.device)
            if isinstance(model, ImageModel)
            else model
            for model in models
        ]
        self.protocols = [
            TestProtocol.from_config(protocol, scales, model.preprocessing) for model in models
        ]
        self.has_novelty = novelty and all(getattr(model, "novelty", None) for model in models)
        # A detector's threshold holds for the view that its model was validated on.
        self._validation_protocols = [
            TestProtocol.from_config("center", None, model.preprocessing) for model in models
        ]
        required = {*self.protocols, *(self._validation_protocols if self.has_novelty else ())}
        self.prepare: Callable[[Image.Image], Any] = _ViewPreparer(required)

    @property
    def batch_size(self) -> int:
        protocol = self.protocols[0]
        cost = {"center": 1, "six_views": 1, "dense": 4}.get(protocol.name, 50)
        cost *= len(protocol.scales)
        return max(1, choose_inference_batch_size(protocol.size, self.hardware.device) // cost)

    @torch.no_grad()
    def __call__(self, prepared: Sequence[Any]) -> BatchPrediction:
        """Predict for a batch, given what `prepare` made of each image."""
        return self.hardware.run_with_fp32_fallback(self._predict, prepared)

    def _predict(self, prepared: Sequence[Any]) -> BatchPrediction:
        def run(model: Any, protocol: TestProtocol) -> Tensor:
            views = [image_views[protocol] for image_views in prepared]
            return protocol.compute_scores(model, views, self.hardware.device, self.averaging)

        member_scores, novelties = [], []
        for model, protocol, validation_protocol in zip(
            self.models, self.protocols, self._validation_protocols, strict=True
        ):
            scores = None
            if self.has_novelty and isinstance(model, ImageModel) and model.novelty:
                with model.capture_last_features() as features:
                    scores = run(model, validation_protocol)
                novelties.append(model.novelty(torch.cat(features)))
            member_scores.append(
                run(model, protocol)
                if scores is None or protocol != validation_protocol
                else scores
            )
        novelty = torch.stack(novelties).mean(0) if novelties else None
        return BatchPrediction(
            self.averaging.average(torch.stack(member_scores), 0), novelty=novelty
        )


@dataclass
class _ViewPreparer:
    protocols: set[TestProtocol]

    def __call__(self, image: Image.Image) -> dict[TestProtocol, list[Tensor]]:
        return {protocol: protocol.prepare(image) for protocol in self.protocols}


@dataclass
class PreparedImage:
    """One preprocessed image, or the error that prevented it."""

    index: int
    size: tuple[int, int] = (0, 0)
    views: Any = None
    error: str | None = None


@dataclass
class _PackedView:
    """Stands for the next this many bytes of a batch's packed tensor."""

    shape: torch.Size


def _restore_views(batch: list[PreparedImage], pixels: Tensor | None) -> None:
    offset = 0

    def restore(view: _PackedView | np.ndarray) -> Tensor:
        nonlocal offset
        if isinstance(view, np.ndarray):
            return torch.from_numpy(view)
        assert pixels is not None
        offset += view.shape.numel()
        return pixels[offset - view.shape.numel() : offset].view(view.shape)

    for image in batch:
        image.views = tree_map_only((_PackedView, np.ndarray), restore, image.views)


@dataclass
class _PreparedImageDataset:
    images: Images
    prepare: Callable[[Image.Image], Any]
    packs_views: bool

    def __getitem__(self, request: BatchIndices) -> tuple[list[PreparedImage], np.ndarray | None]:
        """Return the images and, if their views are packed, the one array that holds them.

        That array reaches the GPU in one copy. Unlike a tensor, it needs no shared memory.
        """
        batch = [self._prepare(int(index)) for index in request.indices]
        views, structure = tree_flatten([image.views for image in batch])
        tensors = [view for view in views if isinstance(view, Tensor)]
        is_packed = self.packs_views and 0 < sum(map(Tensor.numel, tensors)) <= MAX_PACKED_BYTES
        # Sent as a tensor, each view would hold a file descriptor.
        convert = (lambda view: _PackedView(view.shape)) if is_packed else Tensor.numpy
        leaves = [convert(view) if isinstance(view, Tensor) else view for view in views]
        for image, converted in zip(batch, tree_unflatten(leaves, structure), strict=True):
            image.views = converted
        pixels = np.concatenate([view.numpy().ravel() for view in tensors]) if is_packed else None
        return batch, pixels

    def _prepare(self, index: int) -> PreparedImage:
        try:
            image = self.images.read(index)
            return PreparedImage(index, image.size, self.prepare(image))
        except UnreadableImageError as error:
            return PreparedImage(index, error=str(error))
        except UserError as error:
            return PreparedImage(index, error=f"Cannot use {self.images.get_path(index)}: {error}")
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
        return PreparedImage(index, error=_describe_oom(self.images, index))


def _describe_oom(images: Images, index: int) -> str:
    release_freed_memory()  # what the failed attempt took
    return (
        f"Cannot use {images.get_path(index)}: out of memory. Shrink it, or lower scales or size."
    )


def iterate_prepared_batches(
    images: Images,
    prepare: Callable[[Image.Image], Any],
    sampler: SequentialBatchSampler,
    device: torch.device,
    workers: int | None = None,
) -> Iterator[tuple[BatchIndices, list[PreparedImage]]]:
    """Read and prepare images in order, in worker processes if there are many."""
    if workers is None:  # on a CPU the model keeps every core busy anyway
        workers = 0 if device.type == "cpu" else choose_worker_count(sampler.image_count, device)
    on_gpu = is_discrete(device.type)
    # With `pin`, a thread receives the workers' batches while the GPU computes.
    pool = WorkerPool(_PreparedImageDataset(images, prepare, on_gpu), sampler, workers, pin=on_gpu)
    for request, (batch, pixels) in pool:
        _restore_views(batch, None if pixels is None else copy_to_device(pixels, device))
        yield request, batch


def run_with_oom_retry(
    compute: Callable[[list[Any]], Any], batch: list[PreparedImage], images: Images
) -> Iterator[tuple[list[PreparedImage], Any]]:
    """Yield a batch with `compute(its views)`, in smaller parts if memory runs out.

    An image that does not fit by itself is left out, and gets an `error`.
    """
    try:
        results = [(batch, compute([image.views for image in batch]))] if batch else []
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
    else:
        yield from results
        return
    if len(batch) == 1:
        batch[0].error = _describe_oom(images, batch[0].index)
    else:
        for half in (batch[: len(batch) // 2], batch[len(batch) // 2 :]):
            yield from run_with_oom_retry(compute, half, images)
