"""Score a model or an ensemble on a split."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from vgg_lab.builders.data import instantiate_user_objects
from vgg_lab.checkpoints.format import write_model
from vgg_lab.commands.inputs import load_ensemble, resolve_hardware
from vgg_lab.config.commands import EvaluateConfig
from vgg_lab.config.composition import get_group_defaults
from vgg_lab.data.datasets.labels import LayoutConfig
from vgg_lab.data.splits.dataset_splits import DataSplits
from vgg_lab.evaluation.paper_results import get_paper_metrics
from vgg_lab.evaluation.reporting import (
    describe_metrics,
)
from vgg_lab.launch.job import Job, is_first_rank
from vgg_lab.launch.processes import is_launched_externally
from vgg_lab.models.base import ImageModel
from vgg_lab.models.preprocessing import get_white_level
from vgg_lab.models.vgg import VGG
from vgg_lab.tasks.operating_points import fit_thresholds, resolve_class_values
from vgg_lab.tasks.registry import get_task
from vgg_lab.tasks.scoring import choose_split, score_split
from vgg_lab.utils.errors import UserError

log = logging.getLogger(__name__)


def run(job: Job[EvaluateConfig]) -> None:
    config, data = job.config, job.config.data
    hardware = resolve_hardware(job.config.trainer)
    models, trained_on = load_ensemble(job.config)
    task = get_task(*models)
    predictor = task.build_predictor(hardware, config.protocol, config.scales, False)
    dataset = _build_dataset(config, trained_on, get_white_level(models), task.name)
    requested_split = config.split or (None if data.val_fraction is None else "val")
    if data.val_fraction is not None and not (
        dataset.creates_val and requested_split in ("train", "val")
    ):
        raise UserError(
            f"data.val_fraction={data.val_fraction} would have no effect: it only divides data "
            "that has no val of its own into split=train and split=val."
        )
    name, split = choose_split(dataset, requested_split)
    split = split.remap_labels(predictor.class_names, f"The {name} split of {dataset.location}")
    if config.limit is not None:
        split = split.select_evenly_spaced(config.limit)

    if config.recall and config.precision:
        raise UserError("recall= and precision= both choose the thresholds. Set one.")
    criterion, minimums, val = "recall" if config.recall else "precision", {}, None
    if values := config.recall or config.precision:
        minimums = resolve_class_values(task, criterion, values)
        if not dataset.has_split("val"):
            raise UserError(f"{criterion}= needs a val split, which {dataset.location} lacks.")
        title = f"The val split of {dataset.location}"
        val = dataset.get_split("val").remap_labels(task.class_names, title)

    job.start(hardware.describe())
    log.info(
        "Scoring %s of %s on %s",
        "all" if name == "all" else f"the {name} split",
        dataset.location,
        hardware.describe(),
    )
    if is_launched_externally():
        hardware.init_process_group()
    options = min(data.batch_size, predictor.batch_size), data.num_workers
    thresholds = val and fit_thresholds(
        task, score_split(task, predictor, val, *options), criterion, minimums
    )
    evaluation = score_split(task, predictor, split, *options)
    if not is_first_rank():
        return
    metrics = task.compute_metrics(evaluation, split) | task.compute_details(
        evaluation, split, True
    )
    task.write_details(evaluation, split, job.run_directory.path)
    log.info("%s", "\n".join(task.describe_result(metrics, evaluation)))
    is_tuned = thresholds or any((entry or {}).get("selected_on_val") for entry in trained_on)
    if name == "val" and is_tuned:
        log.warning(
            "These weights are the best of many epochs on val, or their thresholds were chosen on "
            "it, so a score on those images is too high. Quote `val` in that run's result.json, "
            "or a test split."
        )
    if thresholds and len(models) == 1 and isinstance(model := models[0], ImageModel):
        description = trained_on[0] and trained_on[0] | {"selected_on_val": True}
        write_model(model, description, job.run_directory.path / "model.ckpt")
        log.info("To use these thresholds: weights=%s/model.ckpt", job.display_path)
    scales = list(predictor.protocols[0].scales)
    result: dict[str, Any] = {
        "split": name,
        "classes": len(split.class_names),
        "left_out": dataset.excluded_counts.get("all", 0) + dataset.excluded_counts.get(name, 0),
        "protocol": config.protocol,
        "scales": scales,
        "precision": hardware.precision,
        **({"thresholds": thresholds} if thresholds else {}),
    }
    if (dataset.source.name, name) == ("imagenet", "val") and all(
        isinstance(model, VGG) for model in models
    ):
        architectures = [model.architecture for model in models if isinstance(model, VGG)]
        if published := get_paper_metrics(architectures, config.protocol, scales):
            log.info(
                "The paper's own weights, on all 50,000 images: %s", describe_metrics(published)
            )
            result["published"] = published
    job.finish(test=metrics, **result)


def _build_dataset(
    config: EvaluateConfig,
    trained_on: list[dict[str, Any] | None],
    white_level: int | None,
    task: str,
) -> DataSplits:
    """Build the splits that `data.*` names. Keys that are null are as in training."""
    data = config.data
    for key in ("image_size", "resize", "mean", "std", "white_level"):
        if getattr(data, key) is not None:
            hint = " To test at other sizes, use scales=." if "size" in key else ""
            raise UserError(f"data.{key} comes with the weights.{hint}")
    descriptions = [description for description in trained_on if description]
    source = data.source or next((description["source"] for description in descriptions), None)
    if source is None:
        raise UserError(
            "These weights do not say what data they are for. "
            "Add data=imagenet or data=folder, and data.root=."
        )
    defaults = next(
        (description for description in descriptions if description["source"] == source), None
    )
    defaults = defaults or get_group_defaults("data", source)
    fraction, cutoffs = defaults["val_fraction"], defaults.get("val_cutoffs")
    if data.val_fraction not in (None, fraction):
        fraction, cutoffs = data.val_fraction, None
    root = data.root or defaults.get("root")
    keys = LayoutConfig.from_mapping(dict(data))
    if (
        not keys.to_dict()
        and root
        and str(Path(root).expanduser().resolve()) == defaults.get("root")
    ):
        keys = LayoutConfig.from_mapping(defaults)
    return DataSplits(
        source,
        root,
        fraction,
        cutoffs,
        trained_on=descriptions,
        keys=replace(keys, task=task),
        datasets=instantiate_user_objects(data).datasets,
        white_level=white_level,
        workers=data.num_workers,
        is_unrelated=not descriptions,
    )
