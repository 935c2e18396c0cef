"""The part of `check_data` that `weights=` adds: a ranking of likely label errors."""

import logging
from typing import Any

import numpy as np
import torch

from vgg_lab.data.splits.dataset_splits import DataSplits
from vgg_lab.data.splits.holdout import join_groups
from vgg_lab.deploy.features import LayerExtractor
from vgg_lab.evaluation.label_errors import rank_labels
from vgg_lab.evaluation.protocols import choose_inference_batch_size
from vgg_lab.evaluation.reporting import MAX_EXAMPLES, read_example
from vgg_lab.evaluation.streaming import ImageStream
from vgg_lab.launch.job import Job
from vgg_lab.models.base import ImageModel
from vgg_lab.models.folding import optimize_for_inference
from vgg_lab.models.vgg import VGG
from vgg_lab.runs.tables import write_csv
from vgg_lab.utils.hardware import Hardware
from vgg_lab.visualization.canvas import save_png
from vgg_lab.visualization.image_grid import draw_image_grid

log = logging.getLogger(__name__)


def write_label_ranking(
    job: Job, model: ImageModel, hardware: Hardware, dataset: DataSplits, class_names: list[str]
) -> None:
    """Write label_errors.csv and label_errors.png for the images of all of the source's splits."""
    names = list(dataset.source_splits)
    splits = [dataset.get_original(name).remap_labels(class_names, name) for name in names]
    clusters = dataset.get_duplicate_index(*names).clusters
    groups = [np.full(len(s), b"") if s.groups is None else s.groups for s in splits]
    related_ids = np.concatenate([clusters[name].related_ids for name in names])
    extractor = _build_extractor(optimize_for_inference(model).to(hardware.device))
    batch_size = choose_inference_batch_size(model.preprocessing.size, hardware.device)

    @torch.no_grad()
    def extract_batch(views: list[Any]) -> np.ndarray:
        (values,) = hardware.run_with_fp32_fallback(extractor, views, hardware.device).values()
        return values.flatten(1).cpu().numpy()

    features = []
    for split in splits:
        stream = ImageStream(split.images, extractor.prepare, batch_size, hardware.device)
        features += [values for _, values in stream.iterate_results(extract_batch)]
        stream.require_all(job.display_path)
    ranking = rank_labels(
        np.concatenate(features), splits, join_groups(related_ids, np.concatenate(groups))
    )
    images = [
        (name, split, i)
        for name, split in zip(names, splits, strict=True)
        for i in range(len(split))
    ]
    rows: list[list[Any]] = []
    examples: list[Any] = []
    for row in np.argsort(-ranking.scores, kind="stable"):
        (name, split, index), suggestion = images[row], ranking.suggestions[row]
        label, score = split.format_label(index), round(float(ranking.scores[row]), 4)
        rows.append([split.images.get_path(index), name, label, suggestion, score])
        if len(examples) < 2 * MAX_EXAMPLES:
            examples.append(
                read_example(split, index, [f"label: {label}", f"suggested: {suggestion}"])
            )
    directory = job.run_directory.path
    write_csv(
        directory / "label_errors.csv", [["path", "split", "label", "suggested", "score"], *rows]
    )
    thumbnails, captions = zip(*examples, strict=True)
    save_png(
        draw_image_grid(thumbnails, captions, columns=6, cell=224), directory / "label_errors.png"
    )
    log.info(
        "The likeliest label errors are first in %s/label_errors.csv and .png", job.display_path
    )


def _build_extractor(model: ImageModel) -> LayerExtractor:
    """Read the backbone's output, because a trained head has memorized more of the labels."""
    layers = []
    if isinstance(model, VGG):
        layers = ["global_pool" if "global_pool" in model.plan else model.backbone_end.name]
    return LayerExtractor(model, layers, "avg")
