"""Transfer the style of one image to another."""

import logging
import time
from pathlib import Path

from vgg_lab.applications.image_writer import ImageWriter
from vgg_lab.applications.style_transfer import build_style_loss, transfer_colors, transfer_style
from vgg_lab.commands.inputs import load_single_model, resolve_hardware
from vgg_lab.config.base import as_list
from vgg_lab.config.commands import StylizeConfig
from vgg_lab.data.reading import read_image
from vgg_lab.launch.job import Job
from vgg_lab.models.vgg import require_vgg

log = logging.getLogger(__name__)


def run(job: Job[StylizeConfig]) -> None:
    config, hardware = job.config, resolve_hardware(job.config.trainer)
    model = require_vgg(load_single_model(config).model, "stylize")
    content = read_image(Path(str(config.content)), white_level=model.preprocessing.white_level)
    style = read_image(Path(str(config.style)))
    style_layers = as_list(config.style_layers) if config.style_layers else None
    loss = build_style_loss(model, config.content_layer, style_layers)
    job.start(hardware.describe())
    start_time = time.monotonic()
    image, final_loss = transfer_style(
        loss, content, style, config.size, config.steps, config.strength, hardware
    )
    seconds = time.monotonic() - start_time
    if config.keep_colors:
        image = transfer_colors(image, content)
    with ImageWriter(job.run_directory.path) as writer:
        name = writer.add(str(config.content), "stylized", image)
    log.info("%s: loss %.4g after %.0f s", name, final_loss, seconds)
    job.finish(picture=name, loss=final_loss, seconds=round(seconds, 2))
