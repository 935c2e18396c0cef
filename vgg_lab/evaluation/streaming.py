"""Processing a user's images so that one bad file does not stop the rest."""

import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch
from PIL import Image

from vgg_lab.data.images import Images
from vgg_lab.data.samplers import SequentialBatchSampler
from vgg_lab.evaluation.predictor import PreparedImage, iterate_prepared_batches, run_with_oom_retry
from vgg_lab.runs.progress import Progress
from vgg_lab.utils.errors import UserError

log = logging.getLogger(__name__)


class ImageStream:
    """Processes the images that can be read and fit in memory, and logs the others."""

    def __init__(
        self,
        images: Images,
        prepare: Callable[[Image.Image], Any],
        batch_size: int,
        device: torch.device,
    ) -> None:
        self.images, self.prepare, self.device = images, prepare, device
        self.sampler = SequentialBatchSampler(len(images.names), batch_size)
        self.done_count = 0
        self.errors: list[str] = []

    def iterate_results(
        self, compute: Callable[[list[Any]], Any]
    ) -> Iterator[tuple[list[PreparedImage], Any]]:
        """Yield batches of images, each with what `compute` makes of their prepared views."""
        with Progress("Images", self.sampler.image_count) as progress:
            for _, batch in iterate_prepared_batches(
                self.images, self.prepare, self.sampler, self.device
            ):
                readable = [image for image in batch if not image.error]
                for microbatch, result in run_with_oom_retry(compute, readable, self.images):
                    yield microbatch, result
                    self.done_count += len(microbatch)
                for error in filter(None, (image.error for image in batch)):
                    self.errors.append(error)
                    log.warning("%s", error)
                progress.advance(len(batch))

    def require_all(self, location: str) -> None:
        """Fail at the end, when the readable images' results are written."""
        if self.errors:
            raise UserError(
                f"{len(self.errors)} of {self.sampler.image_count} files could not be used, as "
                f"named above. The results for the other {self.done_count} are in {location}"
            )
