"""Label images, writing each batch's rows as soon as they are known."""

import logging
from pathlib import Path
from typing import Any

from PIL import Image

from vgg_lab.commands.inputs import load_ensemble, resolve_hardware, resolve_images
from vgg_lab.config.commands import PredictConfig
from vgg_lab.data.images import Images
from vgg_lab.evaluation.predictor import PreparedImage
from vgg_lab.evaluation.streaming import ImageStream
from vgg_lab.launch.job import Job
from vgg_lab.runs.tables import open_csv_writer
from vgg_lab.tasks.inference import iterate_predictions
from vgg_lab.tasks.operating_points import apply_thresholds
from vgg_lab.tasks.registry import get_task
from vgg_lab.visualization.canvas import RED, save_png
from vgg_lab.visualization.image_grid import draw_box, draw_image_grid, make_thumbnail

log = logging.getLogger(__name__)

MAX_DISPLAY_COUNT = 48  # images that are printed and drawn; all are in the CSV file


def run(job: Job[PredictConfig]) -> None:
    hardware, models = resolve_hardware(job.config.trainer), load_ensemble(job.config)[0]
    images = resolve_images(job.config.images, *models)
    protocol, scales = job.config.protocol, job.config.scales
    task = get_task(*models)
    apply_thresholds(task, job.config.threshold)
    predictor = task.build_predictor(hardware, protocol, scales, novelty=True)
    header = ["path", *task.get_prediction_columns(), *["unknown"] * predictor.has_novelty]
    job.start(hardware.describe())
    stream = ImageStream(images, predictor.prepare, predictor.batch_size, hardware.device)
    tiles: list[Image.Image] = []
    captions, unknown_count = [], 0
    with open_csv_writer(job.run_directory.path / "predictions.csv") as write:
        write([header])
        for batch in iterate_predictions(task, predictor, stream):
            write(_build_row(prediction) for _, prediction in batch)
            unknown_count += sum(bool(prediction.unknown) for _, prediction in batch)
            for image, prediction in batch[: MAX_DISPLAY_COUNT - len(tiles)]:
                labels = prediction.describe()
                labels[0] = "unknown; " * bool(prediction.unknown) + labels[0]
                log.info("%s: %s", prediction.path, ", ".join(labels))
                tiles.append(_draw_thumbnail(images, image, prediction.box))
                captions.append([labels[0], Path(prediction.path).name])
    if tiles:
        save_png(
            draw_image_grid(tiles, captions, columns=6, cell=192),
            job.run_directory.path / "predictions.png",
        )
    if stream.done_count > MAX_DISPLAY_COUNT:
        log.info("... and %s more in predictions.csv", f"{stream.done_count - MAX_DISPLAY_COUNT:,}")
    if unknown_count:
        log.info(
            "%s of %s images are marked unknown, because they are unlike the training images. "
            "About 5%% of images like the training images are marked too.",
            f"{unknown_count:,}",
            f"{stream.done_count:,}",
        )
    stream.require_all(job.display_path)
    flagged_count = unknown_count if predictor.has_novelty else None
    job.finish(count=stream.done_count, unknown=flagged_count, precision=hardware.precision)


def _build_row(prediction: Any) -> list[object]:
    flag = [] if prediction.unknown is None else [str(prediction.unknown).lower()]
    return [prediction.path, *prediction.to_cells(), *flag]


def _draw_thumbnail(images: Images, image: PreparedImage, box: list[float] | None) -> Image.Image:
    tile = make_thumbnail(images.read(image.index, lambda *size: 192 / max(size)), 192)
    if box:
        draw_box(
            tile,
            [coordinate / length for coordinate, length in zip(box, image.size * 2, strict=True)],
            RED,
        )
    return tile
