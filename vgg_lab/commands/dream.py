"""Run DeepDream on images, or on noise."""

import copy
import logging

from vgg_lab.applications.deep_dream import DeepDream
from vgg_lab.applications.image_writer import ImageWriter
from vgg_lab.commands.inputs import load_single_model, resolve_hardware, resolve_images
from vgg_lab.config.commands import DreamConfig
from vgg_lab.evaluation.streaming import ImageStream
from vgg_lab.launch.job import Job
from vgg_lab.models.vgg import require_vgg

log = logging.getLogger(__name__)


def run(job: Job[DreamConfig]) -> None:
    config, hardware = job.config, resolve_hardware(job.config.trainer)
    model = require_vgg(load_single_model(config).model, "dream")
    images = resolve_images(config.images, model) if config.images else None
    dreamer = DeepDream(model, config.layer, config.filter, hardware, config.seed)
    options = config.size, config.steps, config.octaves
    job.start(hardware.describe())
    with ImageWriter(job.run_directory.path) as writer:
        if images is None:
            suffix = "" if dreamer.channel is None else f"_filter{dreamer.channel}"
            output = dreamer.optimize_image(dreamer.generate_noise(config.size), *options)
            log.info("%s", writer.add(dreamer.layer.name + suffix, "dream", output))
        else:
            stream = ImageStream(images, copy.copy, 1, hardware.device)
            results = stream.iterate_results(
                lambda views: dreamer.optimize_image(views[0], *options)
            )
            for (image,), output in results:
                log.info("%s", writer.add(images.get_path(image.index), "dream", output))
            stream.require_all(job.display_path)
    job.finish(layer=dreamer.layer.name)
