"""Report on a dataset before training."""

import contextlib
import logging

import numpy as np

from vgg_lab.builders.data import build_data, instantiate_user_objects
from vgg_lab.callbacks.image_logger import draw_augmented_batch
from vgg_lab.commands.inputs import load_single_model, resolve_hardware
from vgg_lab.commands.label_errors import write_label_ranking
from vgg_lab.config.commands import CheckDataConfig
from vgg_lab.data.audit import audit_dataset
from vgg_lab.data.reading import UnreadableImageError
from vgg_lab.evaluation.label_errors import check_ranking_size
from vgg_lab.launch.job import Job
from vgg_lab.runs.tables import format_table, write_csv
from vgg_lab.utils.errors import UserError
from vgg_lab.visualization.canvas import save_png

log = logging.getLogger(__name__)

MAX_PRINTED_ROWS = 30  # The CSV files have all rows.


def run(job: Job[CheckDataConfig]) -> None:
    """Count the classes, read every image, and fail if there are problems."""
    config = job.config
    if config.preprocessing and not config.weights:
        raise UserError("preprocessing= describes the file in weights=, but none is named.")
    if not config.weights and (config.trainer.accelerator, config.trainer.precision) != (
        "auto",
        "auto",
    ):
        raise UserError(
            "trainer.accelerator and trainer.precision have no effect without weights=."
        )
    model = load_single_model(config).model if config.weights else None
    hardware = resolve_hardware(config.trainer) if model else None
    data = build_data(instantiate_user_objects(config.data), config.seed, config.task)
    dataset, directory = data.dataset, job.run_directory.path
    splits = {
        name: dataset.get_split(name)
        for name in ("train", "val", "test")
        if dataset.has_split(name)
    }
    classes = list(dict.fromkeys(name for split in splits.values() for name in split.class_names))
    counts = np.column_stack(
        [s.remap_labels(classes, "").count_by_class() for s in splits.values()]
    )
    if model:
        check_ranking_size(sum(map(len, splits.values())), len(classes))
    rows = [["class", *splits]]
    rows += [[name, *map(str, row)] for name, row in zip(classes, counts, strict=True)]
    totals = [f"all {len(classes)} classes", *(str(len(split)) for split in splits.values())]
    job.start(hardware.describe() if hardware else "cpu")
    write_csv(directory / "classes.csv", rows)
    log.info("%s\n", format_table([*rows[: MAX_PRINTED_ROWS + 1], totals]))

    audit_report = audit_dataset(dataset, data.num_workers)
    problems, notes = audit_report.problems, audit_report.notes
    if "train" in splits:
        for name in classes[len(splits["train"].class_names) :]:
            locations = (split.tag_locations or {} for split in splits.values())
            location = next((f" ({rows[name]})" for rows in locations if name in rows), "")
            problems.append(
                ["class not in train", name, f"{name} has no training images{location}"]
            )
    if dataset.creates_val and "val" not in splits:
        detail = "no class has two images that are neither duplicates nor in one group"
        problems.append(["no val", dataset.location, detail])
    if (
        len(classes) < 2
        and data.source != "boxes"
        and all(s.targets is None for s in splits.values())
    ):
        problems.append(["one class", dataset.location, f"every image is labelled {classes[0]}"])
    write_csv(directory / "problems.csv", [["kind", "path", "detail"], *problems, *notes])
    if audit_report.min_dimensions:
        low, median, high = np.percentile(audit_report.min_dimensions, [0, 50, 100])
        log.info("Short sides: %d to %d pixels, median %d", low, high, median)
    if dataset.white_level:
        log.info("White level of the 16-bit files: %d", dataset.white_level)
    for category, _, detail in (problems + notes)[:MAX_PRINTED_ROWS]:
        log.info("%s: %s", category, detail)
    if "train" in splits:
        with contextlib.suppress(UnreadableImageError):  # It is already among the problems.
            save_png(draw_augmented_batch(data), directory / "augmented_batch.png")
    if model and hardware and not any(kind == "unreadable" for kind, *_ in problems):
        write_label_ranking(job, model, hardware, dataset, classes)
    if problems:
        file = f"{job.display_path}/problems.csv"
        raise UserError(f"{len(problems)} problem(s). Fix or remove the paths in {file}")
    log.info("No problems were found.")
    job.finish(counts={name: len(split) for name, split in splits.items()})
