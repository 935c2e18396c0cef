"""Choosing the images to score, and scoring them on one or many ranks."""

import logging
from typing import Any

import numpy as np
import torch
import torch.distributed

from vgg_lab.data.batch import copy_to_device
from vgg_lab.data.samplers import SequentialBatchSampler
from vgg_lab.data.split import Split
from vgg_lab.data.splits.dataset_splits import DataSplits
from vgg_lab.evaluation.accumulator import PredictionAccumulator
from vgg_lab.evaluation.predictor import Predictor, iterate_prepared_batches, run_with_oom_retry
from vgg_lab.runs.progress import Progress
from vgg_lab.tasks.base import Task
from vgg_lab.utils.errors import UserError

log = logging.getLogger(__name__)


def choose_split(dataset: DataSplits, name: str | None) -> tuple[str, Split]:
    """Return the named split, or by default the best held-out one, with its name.

    Only `train` and `all` hold images that the models have trained on. Of data without splits,
    the default is every image that is new to the models.
    """
    if name == "all":
        return name, dataset.get_clustered("train")
    if name is None and dataset.is_undivided:
        split = dataset.get_unseen("train")
        name = "all" if len(split) == len(dataset.get_original("train")) else "val"
    else:
        name = name or next(
            filter(dataset.has_split, ("test", "val")),
            min(dataset.source_splits.keys() - {"train"}),
        )
        split = dataset.get_split(name)
    if not len(split):
        raise UserError(
            f"No held-out image of {dataset.location} is new to the weights. "
            "To score images that they have trained on, add split=train or split=all."
        )
    return name, split


def score_split(
    task: Task,
    predictor: Predictor,
    split: Split,
    batch_size: int | None = None,
    workers: int | None = None,
) -> Any:
    """Score each image once, on any number of ranks. An unreadable image is an error."""
    rank, world_size = 0, 1
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        rank, world_size = torch.distributed.get_rank(), torch.distributed.get_world_size()
    device = predictor.hardware.device
    sampler = SequentialBatchSampler(
        len(split), batch_size or predictor.batch_size, rank, world_size
    )
    accumulator = PredictionAccumulator().to(device)
    with Progress("Scoring", len(split), enabled=rank == 0) as progress:
        for request, batch in iterate_prepared_batches(
            split.images, predictor.prepare, sampler, device, workers
        ):
            readable = [image for image in batch if not image.error]
            for microbatch, (scores, boxes, _) in run_with_oom_retry(
                predictor, readable, split.images
            ):
                indices = np.array([image.index for image in microbatch])
                labels = copy_to_device(split.get_targets()[indices], device)
                columns = task.build_columns(scores, labels, boxes)
                accumulator.update(
                    columns, copy_to_device(indices, device), not request.loss_weight
                )
            if errors := [image.error for image in batch if image.error]:
                raise UserError("\n".join(errors))
            progress.advance(len(batch) * world_size)
    return task.build_result(*accumulator.pop_rows())
