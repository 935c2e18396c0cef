"""Export a model. The file gets its name only after it has been run and compared."""

import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from vgg_lab.checkpoints.converters.assembly import raise_missing_head
from vgg_lab.checkpoints.integrity import append_onnx_checksum
from vgg_lab.checkpoints.loading import LoadedWeights
from vgg_lab.commands.inputs import load_single_model, resolve_images
from vgg_lab.config.commands import ExportConfig
from vgg_lab.data.datasets.labels import LayoutConfig
from vgg_lab.data.images import Images
from vgg_lab.data.splits.dataset_splits import DataSplits
from vgg_lab.deploy.formats import SUFFIXES, WRITERS, open_export
from vgg_lab.deploy.onnx_pipeline import check_pipeline_support, write_pipeline
from vgg_lab.deploy.quantization import write_int8
from vgg_lab.deploy.verification import compare_models
from vgg_lab.evaluation.protocols import get_eval_transform
from vgg_lab.launch.job import Job
from vgg_lab.models.base import ImageModel
from vgg_lab.tasks.operating_points import apply_thresholds
from vgg_lab.tasks.registry import get_task
from vgg_lab.utils.errors import UserError, import_extra
from vgg_lab.utils.hardware import choose_hardware

log = logging.getLogger(__name__)

CALIBRATION_IMAGES, CHECK_IMAGES, PIPELINE_IMAGES = 48, 208, 48
TOLERANCE = 1e-3  # for outputs up to 10; beyond that, in proportion
MIN_AGREEMENT = 0.8  # below this, an int8 file is a different classifier


def run(job: Job[ExportConfig]) -> None:
    export_format, int8 = job.config.format, job.config.int8
    if (int8 or job.config.pipeline) and export_format != "onnx":
        raise UserError(f"{'int8' if int8 else 'pipeline'}=true needs format=onnx.")
    if export_format == "onnx":
        import_extra("onnxruntime", "export")
    loaded = load_single_model(job.config)
    if not loaded.model.class_names:
        raise_missing_head()
    model, training_data = loaded.model, _load_training_data(loaded) if int8 else None
    apply_thresholds(get_task(model), job.config.threshold)
    if job.config.pipeline:
        check_pipeline_support(model)
    images = _find_images(job.config, model, training_data)
    pixels, held_out = _sample_views(model, images, CALIBRATION_IMAGES + CHECK_IMAGES), {}
    job.start(choose_hardware("cpu", precision="32-true").describe())
    with tempfile.TemporaryDirectory(dir=job.run_directory.path, prefix=".") as temporary_directory:
        file = Path(temporary_directory) / f"model{SUFFIXES[export_format]}"
        if int8:
            count = min(CALIBRATION_IMAGES, len(pixels) // 2)
            log.info("Calibrating on %d images", count)
            write_int8(model, file, pixels[:count], loaded.trained_on)
            pixels = pixels[count:]
        else:
            WRITERS[export_format](model, file, loaded.trained_on)
        if export_format == "onnx":
            append_onnx_checksum(file)
        exported = open_export(file)
        metrics: dict[str, Any] = compare_models(model, exported, pixels)
        _check_agreement(metrics, int8)
        # Images like those that calibrated the file cannot show that they were untypical.
        if training_data and (name := next(filter(training_data.has_split, ("val", "test")), None)):
            held_out = compare_models(
                model,
                exported,
                _sample_views(model, training_data.get_split(name).images, CHECK_IMAGES),
            )
            _check_agreement(held_out, int8, "its own held-out images")
        if job.config.pipeline:
            agreement = write_pipeline(model, file, lambda: _sample_images(images, PIPELINE_IMAGES))
            if (fraction := agreement["agreement"]) < MIN_AGREEMENT:
                raise UserError(f"The pipeline agrees with the model on only {fraction:.0%}.")
            metrics["pipeline"] = agreement
        file = file.rename(job.run_directory.path / file.name)
    size = file.stat().st_size
    original = sum(tensor.nbytes for tensor in model.state_dict().values())
    speed = metrics["images_per_second"]
    ratio = speed / metrics["torch_images_per_second"]
    log.info("file       %s/%s", job.display_path, file.name)
    log.info(f"size       {size / 1e6:,.1f} MB, {size / original:.0%} of the model's")
    log.info(f"speed      {speed:,.1f} images/s, {ratio:.1f} times torch in fp32")
    input_kind = "other images" if int8 else "images" if job.config.images else "random inputs"
    log.info(
        f"agreement  {metrics['agreement']:.1%} of predictions on {len(pixels)} {input_kind}; "
        f"outputs differ by at most {metrics['max_difference']:.2g}"
    )
    for key, value in metrics.get("pipeline", {}).items():
        log.info(f"pipeline   {value:.1%} {key.replace('_', ' flag ')}, on whole images")
    if held_out:
        log.info(f"agreement  {held_out['agreement']:.1%} on {held_out['count']} held-out images")
    job.finish(file=file.name, bytes=size, comparison=metrics, held_out=held_out or None)


def _load_training_data(loaded: LoadedWeights) -> DataSplits | None:
    """The data that the model trained on, divided as it was then, if it can still be found."""
    if not (data := loaded.trained_on):
        return None
    try:
        splits = DataSplits(
            *(data["source"], data.get("root"), data["val_fraction"], data["val_cutoffs"]),
            trained_on=[data],
            keys=LayoutConfig.from_mapping(data),
            white_level=loaded.model.preprocessing.white_level,
        )
        splits.get_split("train")
    except UserError as error:
        log.warning("The model's own images cannot be used to check the file: %s", error)
        return None
    return splits


def _find_images(
    config: ExportConfig, model: ImageModel, training_data: DataSplits | None
) -> Images | None:
    """Return the images to calibrate and check with, or None if random inputs suffice."""
    images: Images
    if config.images:
        images = resolve_images(config.images, model)
    elif not config.int8:
        return None
    elif training_data:
        images = training_data.get_split("train").images
    else:
        raise UserError("int8=true needs images=: a few dozen images typical of the inputs.")
    if config.int8 and len(images.names) < 4:
        raise UserError("int8=true needs at least 4 images, and does best with 100 or more.")
    return images


def _sample_images(images: Images | None, max_count: int) -> Iterator[Image.Image]:
    """Yield some of the images in a fixed random order, or else random ones of several sizes."""
    generator = np.random.default_rng(0)
    if images is None:
        for size in generator.integers(40, 400, (12, 2)).tolist():
            yield Image.fromarray(generator.integers(256, size=(9, 9, 3), dtype=np.uint8)).resize(
                size
            )
    else:
        yield from map(images.read, generator.permutation(len(images.names))[:max_count].tolist())


def _sample_views(model: ImageModel, images: Images | None, max_count: int) -> torch.Tensor:
    return torch.stack(list(map(get_eval_transform(model), _sample_images(images, max_count))))


def _check_agreement(metrics: dict[str, Any], int8: bool, images: str = "the images") -> None:
    if int8 and metrics["agreement"] < MIN_AGREEMENT:
        raise UserError(
            f"The int8 file agrees with the model on only {metrics['agreement']:.0%} of {images}, "
            "so it was not kept. Calibrate on more typical images, or export without int8."
        )
    if not int8 and not metrics["max_difference"] <= TOLERANCE * max(1, metrics["max_output"] / 10):
        raise UserError(
            f"The export is off by {metrics['max_difference']:.2g}, so it was not kept."
        )
