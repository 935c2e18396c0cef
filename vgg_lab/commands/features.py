"""Write features for images, or for a labeled dataset with a linear SVM's score."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
import torch

from vgg_lab.backends.cpu.winograd import optimize_convolutions
from vgg_lab.checkpoints.loading import LoadedWeights
from vgg_lab.commands.inputs import load_single_model, resolve_hardware, resolve_images
from vgg_lab.config.base import as_list
from vgg_lab.config.commands import FeaturesConfig
from vgg_lab.data.images import Images
from vgg_lab.data.split import Split
from vgg_lab.data.splits.dataset_splits import DataSplits
from vgg_lab.deploy.features import DescriptorExtractor, LayerExtractor, append_rows
from vgg_lab.evaluation.protocols import choose_inference_batch_size
from vgg_lab.evaluation.reporting import describe_metrics
from vgg_lab.evaluation.result import compute_confidence_interval
from vgg_lab.evaluation.streaming import ImageStream
from vgg_lab.launch.job import Job
from vgg_lab.models.base import ImageModel
from vgg_lab.models.folding import optimize_for_inference
from vgg_lab.models.vgg import require_vgg
from vgg_lab.runs.tables import open_csv_writer
from vgg_lab.utils.errors import UserError
from vgg_lab.utils.hardware import Hardware

log = logging.getLogger(__name__)

Extractor = DescriptorExtractor | LayerExtractor


def run(job: Job[FeaturesConfig]) -> None:
    hardware = resolve_hardware(job.config.trainer)
    loaded = load_single_model(job.config)
    splits = _load_splits(job.config, loaded) if job.config.svm else {}
    images = None if splits else resolve_images(job.config.images, loaded.model)
    extractor = _build_extractor(job.config, loaded.model.to(hardware.device))
    job.start(hardware.describe())
    directory = job.run_directory.path
    if images is not None:
        job.finish(count=_write_features(job, extractor, hardware, images, directory))
        return
    for name, split in splits.items():
        (directory / name).mkdir(exist_ok=True)
        _write_features(job, extractor, hardware, split.images, directory / name, split)
    job.finish(**_score_svm(directory, extractor.names, splits))


def _load_splits(config: FeaturesConfig, loaded: LoadedWeights) -> dict[str, Split]:
    if len(roots := as_list(config.images)) > 1:
        raise UserError("svm=true takes one directory of class directories, or one CSV file.")
    level = loaded.model.preprocessing.white_level
    dataset = DataSplits("folder", roots[0], 0.2, trained_on=[loaded.trained_on], white_level=level)
    classes, task = dataset.get_split("train").class_names, dataset.get_split("train").task
    if task != "multiclass":
        raise UserError(f"svm=true needs one class per image, but {roots[0]} has task={task}.")
    if len(classes) < 2:
        raise UserError(f"{roots[0]} has one class. An SVM needs two.")
    names = [name for name in ("train", "val", "test") if dataset.has_split(name)]
    if names == ["train"]:
        raise UserError(f"No image of {roots[0]} is new to the weights, so none can score the SVM.")
    return {
        name: dataset.get_split(name).remap_labels(classes, f"The {name} split") for name in names
    }


def _build_extractor(config: FeaturesConfig, model: ImageModel) -> Extractor:
    # Folding changes what the convolutions return, and removes the batch norm layers.
    if any(name.startswith(("conv", "bn")) for name in as_list(config.layers)):
        optimize_convolutions(model)
    else:
        model = optimize_for_inference(model)
    if config.descriptor:
        if config.layers:
            raise UserError("descriptor= reads the layer before the last, so it takes no layers=.")
        return DescriptorExtractor(
            require_vgg(model, "descriptor="), config.descriptor, config.scales
        )
    if config.scales:
        raise UserError("scales= needs descriptor=average or descriptor=stack.")
    return LayerExtractor(model, as_list(config.layers), config.pool or "none")


def _write_features(
    job: Job[FeaturesConfig],
    extractor: Extractor,
    hardware: Hardware,
    images: Images,
    directory: Path,
    split: Split | None = None,
) -> int:
    batch_size = choose_inference_batch_size(extractor.model.preprocessing.size, hardware.device)
    stream = ImageStream(images, extractor.prepare, batch_size, hardware.device)

    @torch.no_grad()
    def extract_batch(views: list[Any]) -> dict[str, torch.Tensor]:
        return hardware.run_with_fp32_fallback(extractor, views, hardware.device)

    with open_csv_writer(directory / "paths.csv") as write_rows:
        write_rows([["path", "label"] if split else ["path"]])
        for batch, features in stream.iterate_results(extract_batch):
            for name, values in features.items():
                append_rows(directory / f"{name}.npy", values.cpu().numpy(), stream.done_count)
            labels = [[split.class_names[split.labels[i.index]]] if split else [] for i in batch]
            write_rows(
                [images.get_path(i.index), *row] for i, row in zip(batch, labels, strict=True)
            )
    stream.require_all(job.display_path)
    for name in extractor.names:
        file = directory / f"{name}.npy"
        shape = np.load(file, mmap_mode="r").shape
        log.info("%s: %s", file.relative_to(job.run_directory.path), shape)
    return stream.done_count


def _score_svm(directory: Path, names: list[str], splits: dict[str, Split]) -> dict[str, Any]:
    from sklearn.preprocessing import normalize
    from sklearn.svm import LinearSVC

    def load_features(split: str) -> np.ndarray:
        arrays = [np.load(directory / split / f"{name}.npy") for name in names]
        return normalize(np.hstack([array.reshape(len(array), -1) for array in arrays]))

    svm = LinearSVC(random_state=0).fit(load_features("train"), splits["train"].labels)
    classes = np.array(splits["train"].class_names)[svm.classes_]
    np.savez(directory / "svm.npz", weights=svm.coef_, biases=svm.intercept_, classes=classes)
    results = {}
    for name in list(splits)[1:]:
        top1, count = svm.score(load_features(name), splits[name].labels), len(splits[name])
        interval = compute_confidence_interval(top1, count)
        results[name] = {"top1": top1, "count": count, "top1_ci95": interval}
        log.info("Linear SVM on %s: %s", name, describe_metrics(results[name]))
    return results
