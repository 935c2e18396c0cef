"""Scoring saved weights: best.ckpt at the end of a run, and again when a run is resumed."""

import logging
import math
from pathlib import Path
from typing import Any

from lightning import Trainer

from vgg_lab.callbacks.checkpoint import RunCheckpoint
from vgg_lab.callbacks.image_logger import draw_first_weights
from vgg_lab.checkpoints.format import add_calibration, read_file
from vgg_lab.checkpoints.io import copy_best_checkpoint, write_weights
from vgg_lab.data.datamodule import ImageDataModule
from vgg_lab.loggers.tensorboard import RunLogger
from vgg_lab.models.pruning import match_masks
from vgg_lab.runs.directory import RunDirectory
from vgg_lab.runs.metrics import compute_monitored_score, parse_objective
from vgg_lab.tasks.operating_points import fit_thresholds
from vgg_lab.training.calibration import calibrate, is_balanced
from vgg_lab.training.classifier import Classifier
from vgg_lab.utils.errors import UserError
from vgg_lab.utils.hardware import Hardware
from vgg_lab.visualization.canvas import save_png
from vgg_lab.visualization.curves import plot_learning_curves
from vgg_lab.visualization.figures import render_figure

log = logging.getLogger(__name__)


def rescore_best_checkpoint(
    validator: Trainer,
    module: Classifier,
    data: ImageDataModule,
    checkpointer: RunCheckpoint,
    checkpoint: dict[str, Any],
) -> None:
    """Make the best score in a `checkpoint` that of best.ckpt, before the run resumes from it.

    best.ckpt may be missing, or newer than the checkpoint. The validation images may have changed.
    And if validation failed, the checkpoint's own weights have never been scored.
    """

    def score_checkpoint(saved: dict[str, Any]) -> dict[str, Any]:
        score = None
        if checkpointer.val_fingerprint:
            _load_state(module, saved["state_dict"])
            validator.validate(module, datamodule=data, verbose=False)
            metrics = module.compute_metrics("val")
            # The validator has no callbacks, so it lacks an objective that one of them logs.
            if parse_objective(module.objective or "loss")[0] in (
                *metrics,
                *module.task.metric_names,
            ):
                score = compute_monitored_score(metrics, module.objective)
        return {"step": saved["global_step"], "score": score}

    state = checkpoint["callbacks"][checkpointer.state_key]
    best, saved_best = state["best"], _read_best_checkpoint(checkpointer.run_directory)
    is_best_lost = bool(best) and saved_best is None
    has_new_val = (
        bool(best) and state.get("val_fingerprint", "unknown") != checkpointer.val_fingerprint
    )
    previous_score = best.get("score")
    if saved_best is None:
        best = {}
    elif has_new_val or saved_best["global_step"] != best.get("step"):
        best = score_checkpoint(saved_best)
    if has_new_val and not (
        previous_score
        and best.get("score")
        and math.isclose(previous_score[-1], best["score"][-1], rel_tol=1e-3)
    ):
        _reset_validation_scores(checkpoint)
    best_score = best.get("score") if checkpointer.select == "best" else None
    # Without a best score, the next save replaces best.ckpt with the weights of an earlier step.
    is_best_newer = best.get("step", 0) > checkpoint["global_step"]
    is_unscored = bool(best and previous_score and not best.get("score"))
    if best_score is None and (is_best_newer or is_unscored) and validator.is_global_zero:
        copy = copy_best_checkpoint(checkpointer.run_directory, f"step_{best['step']}")
        log.info(
            "best.ckpt is newer than last.ckpt or has no score. It is kept as checkpoints/%s",
            copy.name,
        )
    if is_best_lost or checkpoint.get("unvalidated"):
        last = score_checkpoint(checkpoint)
        if best_score is None or (last["score"] or []) > best_score:
            best = last
            if validator.is_global_zero:
                if is_best_lost and checkpointer.run_directory.best_checkpoint.exists():
                    copy_best_checkpoint(checkpointer.run_directory, "unreadable")
                write_weights(checkpoint, checkpointer.run_directory.best_checkpoint)
    if is_best_lost:
        log.warning("best.ckpt was missing or damaged, and now holds step %d.", best["step"])
    state["best"] = best


def _read_best_checkpoint(run_directory: RunDirectory) -> dict[str, Any] | None:
    try:
        return read_file(run_directory.best_checkpoint)
    except (FileNotFoundError, UserError):
        return None


def _reset_validation_scores(checkpoint: dict[str, Any]) -> None:
    """Make early stopping and the plateau schedules start from no best score."""
    for key in [key for key in checkpoint["callbacks"] if key.startswith("EarlyStopping")]:
        del checkpoint["callbacks"][key]
    for state in (checkpoint["schedule"], *checkpoint["lr_schedulers"]):
        if "best" in state:
            state["best"] = state.get("mode_worse", -math.inf)


def run_final_evaluation(
    trainer: Trainer,
    validator: Trainer,
    module: Classifier,
    logger: RunLogger,
    hardware: Hardware,
    best_step: int,
) -> dict[str, Any]:
    """Score the last weights on val, then calibrate best.ckpt and score it on test.

    The val score of best.ckpt is a maximum over epochs on those same images, so it is biased
    upwards. It is returned as `val_selected`, and `val` is always that of the last step.

    Args:
        trainer: The trainer that has fitted the module. It tests, so its callbacks take part.
        validator: A trainer without callbacks, for which validation is not part of training.
        module: The fitted module.
        logger: The run's own logger.
        hardware: The devices that they use.
        best_step: The optimizer step of the weights in best.ckpt.
    """
    run_directory, step, data = logger.run_directory, trainer.global_step, module.data
    assert data is not None
    has_val = bool(trainer.limit_val_batches) and data.dataset.has_split("val")
    is_selected = has_val and best_step != step
    results: dict[str, Any] = {"classes": data.num_classes, "temperature": None}

    def load_and_calibrate(file: Path) -> None:
        state = read_file(file)["state_dict"] if trainer.is_global_zero else {}
        _load_state(module, trainer.strategy.broadcast(state))
        # Only rank 0 calibrates, so that the result is the same on any number of devices.
        model = module.net
        if trainer.is_global_zero:
            calibrate(module, hardware, has_val, fit_novelty=file == run_directory.best_checkpoint)
        calibration = trainer.strategy.broadcast((model.temperature, model.logit_offsets))
        model.temperature, model.logit_offsets = calibration

    def score_split(split: str) -> dict[str, Any]:
        run = trainer.test if split == "test" else validator.validate
        run(module, datamodule=data, verbose=False)
        return module.compute_metrics(split)

    def report_split(split: str) -> None:
        metrics, task = score_split(split), module.task
        if split == "val":  # The validator has no callbacks, which may have logged these.
            metrics |= {
                key: value
                for key, value in last_val.items()
                if key not in (*metrics, *task.metric_names)
            }
        result, images = module.evaluation_result, data.get_split(split)
        results[split] = report = metrics | task.compute_details(result, images, False)
        log.info("%-4s  %s", split, "\n      ".join(task.describe_result(report, result)))
        final = {f"final/{split}_{key}": metrics[key] for key in metrics if key != "count"}
        for destination in trainer.loggers:
            destination.log_metrics(final, step)
        if trainer.is_global_zero:
            figures = task.write_details(result, images, run_directory.path, f"{split}_")
            for name, image in figures.items():
                logger.log_image(f"{split}/{name}", image, step)

    last_val = {k[4:]: v for k, v in module.latest_metrics.items() if k.startswith("val/")}
    has_test = bool(trainer.limit_test_batches) and data.dataset.has_split("test")
    if is_selected:
        load_and_calibrate(run_directory.last_checkpoint)
        log.info("The last weights, of step %d, score:", step)
        report_split("val")
    load_and_calibrate(run_directory.best_checkpoint)
    if has_val:
        results["temperature"] = module.net.temperature
    elif module.task.name != "regression":
        log.info("The probabilities are not calibrated, because that needs validation images.")
    if is_selected:
        results["val_selected"] = score_split("val")
        log.info(
            "best.ckpt holds step %d, which val selected, so its val score would be too high.%s",
            best_step,
            " It scores:" * has_test,
        )
    elif has_val or has_test:
        log.info("The weights of step %d score:", best_step)
    if has_val and not is_selected:
        report_split("val")
        results["val_selected"] = results["val"]
    # Thresholds are chosen after val is scored, so that they cannot raise its score.
    if has_val and (criterion := module.task.get_threshold_criterion(is_balanced(module))):
        classes = dict.fromkeys(module.task.get_threshold_classes("threshold"), 0.0)
        results["thresholds"] = fit_thresholds(
            module.task, module.evaluation_result, criterion, classes
        )
    if trainer.is_global_zero and (has_val or module.net.logit_offsets is not None):
        is_tuned = is_selected or module.net.thresholds is not None
        add_calibration(run_directory.best_checkpoint, module.net, is_tuned)
    if has_test:
        report_split("test")
    if trainer.is_global_zero and (weights := draw_first_weights(module.net)):
        save_png(weights, run_directory.path / "first_filters.png")
        logger.log_image("train/first_filters", weights, step)
    return results


def _load_state(module: Classifier, state: dict[str, Any]) -> None:
    match_masks(module, state)
    module.load_state_dict(state)


def draw_curves(directory: RunDirectory) -> None:
    if curves := directory.read_curves():
        figure = plot_learning_curves({directory.path.resolve().name: [curves]})
        save_png(render_figure(figure), directory.path / "curves.png")
