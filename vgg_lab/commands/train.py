"""Train a model, or resume from the checkpoint in the job's directory."""

import contextlib
import copy
import logging
import shlex
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

from lightning.pytorch.loggers import Logger
from lightning.pytorch.profilers import PassThroughProfiler

from vgg_lab.builders.compression import build_pruned_model, compare_with_original
from vgg_lab.builders.data import build_data, instantiate_user_objects, load_splits
from vgg_lab.builders.instantiation import instantiate_all
from vgg_lab.builders.lightning_module import build_lightning_module, has_user_callbacks
from vgg_lab.builders.model import build_initial_model, resolve_model_spec
from vgg_lab.builders.trainer import build_callbacks, build_trainer, check_trainer, get_world_size
from vgg_lab.callbacks.checkpoint import RunCheckpoint
from vgg_lab.checkpoints.format import describe, get_model_state, read_file, rebuild
from vgg_lab.checkpoints.io import copy_best_checkpoint
from vgg_lab.checkpoints.migrations import KEY
from vgg_lab.commands.final_evaluation import (
    draw_curves,
    rescore_best_checkpoint,
    run_final_evaluation,
)
from vgg_lab.commands.inputs import load_ensemble, load_single_model, resolve_hardware
from vgg_lab.config.train import CROSS_ENTROPY, TrainConfig
from vgg_lab.data.datamodule import ImageDataModule
from vgg_lab.data.reading import UnreadableImageError
from vgg_lab.launch.job import Job, is_first_rank
from vgg_lab.launch.job_inputs import (
    check_inputs_unchanged,
    fingerprint_inputs,
    merge_resumed_inputs,
)
from vgg_lab.launch.source_files import fingerprint_user_modules
from vgg_lab.loggers.tensorboard import RunLogger, open_loggers
from vgg_lab.models.base import ImageModel
from vgg_lab.models.cost import check_memory, compute_model_costs
from vgg_lab.models.plan import plan_layers
from vgg_lab.models.safe_import import find_user_modules
from vgg_lab.models.spec import Architecture
from vgg_lab.runs.directory import RunDirectory
from vgg_lab.utils.errors import UserError, format_command, format_names
from vgg_lab.utils.hardware import Hardware

log = logging.getLogger(__name__)


def run(job: Job[TrainConfig]) -> None:
    config, directory = job.config, job.run_directory
    modules_fingerprint = fingerprint_user_modules(config.model_dump())
    if job.verify_only:
        dataset = build_data(
            instantiate_user_objects(config.data), config.seed, config.task
        ).dataset
        inputs = fingerprint_inputs(config, dataset, modules_fingerprint)
        check_inputs_unchanged(directory, inputs, dataset)
        return
    _check_can_resume(directory)
    hardware = resolve_hardware(config.trainer)
    check_trainer(config.trainer, hardware)
    teachers, teachers_data = _load_teachers(config)
    original = load_single_model(config).model if config.speedup and config.weights else None
    checkpoint = (
        read_file(directory.last_checkpoint) if directory.last_checkpoint.exists() else None
    )
    if checkpoint:
        data, model, freeze = _restore_data_and_model(job, checkpoint)
    else:
        data, model, freeze = _build_data_and_model(config, hardware, teachers, teachers_data)
    inputs = fingerprint_inputs(config, data.dataset, modules_fingerprint)
    if checkpoint:
        if job.in_sweep:
            check_inputs_unchanged(directory, inputs, data.dataset)
        inputs = merge_resumed_inputs(directory.read_result().get("inputs", {}), inputs)
    data.check_batch_divisibility(get_world_size(), config.trainer.accumulate_grad_batches)
    has_val = data.dataset.has_split("val") and config.trainer.limit_val_batches != 0
    module = build_lightning_module(config, model, freeze, teachers, data, has_val)
    # A user's code may change frozen weights, and their stored outputs would then be stale.
    module.keeps_features = not (has_user_callbacks(config) or config.module)

    checkpointer = RunCheckpoint(
        directory, **dict(config.checkpoint), max_seconds=config.trainer.max_time
    )
    checkpointer.val_fingerprint = data.get_split("val").compute_checksum() if has_val else None
    first_step = checkpoint["global_step"] if checkpoint else 0
    logger = RunLogger(directory, first_step, lambda: module.steps_per_epoch)
    loggers = [logger, *instantiate_all("loggers", config.loggers, Logger)]
    callbacks = [*build_callbacks(config, directory, model), checkpointer]
    trainer = build_trainer(config.trainer, hardware, callbacks, loggers, checkpoint)
    validator = build_trainer(config.trainer, hardware)
    # Otherwise each of its passes prints a profiler report too.
    validator.profiler = PassThroughProfiler()  # type: ignore[attr-defined]

    _keep_finished_weights(job)
    job.start(hardware.describe(), inputs=inputs)
    costs = compute_model_costs(model)
    location = f"{hardware.describe()}, in {job.display_path}"
    trainable_count = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    prefix = f"{trainable_count:,} of " if module.frozen_layers else ""
    log.info("Training %s parameters on %s", f"{prefix}{costs['parameters']:,}", location)
    with open_loggers(loggers, config.model_dump(mode="json")):
        with _wrap_fit(job):
            if checkpoint:
                rescore_best_checkpoint(validator, module, data, checkpointer, checkpoint)
            resume_from = directory.last_checkpoint if checkpoint else None
            del checkpoint  # frees its memory
            trainer.fit(module, datamodule=data, ckpt_path=resume_from)
            seconds = checkpointer.train_seconds
        step, best_step = trainer.global_step, checkpointer.best["step"]
        log.info("\nTrained for %d steps in %.1f s.", step, seconds)
        metrics = run_final_evaluation(trainer, validator, module, logger, hardware, best_step)
    if original:
        metrics["compression"] = compare_with_original(validator, original, model, data, metrics)
    job.finish(
        step=step,
        best_step=best_step,
        task=model.task_name,
        objective=module.objective,
        balance_classes=module.balance_classes,
        label_smoothing=getattr(module.loss, "label_smoothing", None)
        if config.loss == CROSS_ENTROPY
        else config.label_smoothing,
        parameters=costs["parameters"],
        multiply_adds=costs["multiply_adds"],
        data_fingerprint=data.describe()["fingerprint"],
        preprocessing=asdict(model.preprocessing),
        train_seconds=round(seconds, 2),
        precision=hardware.precision,
        **metrics,
    )
    if not job.in_sweep:
        _suggest_commands(job, model)


def _check_can_resume(run_directory: RunDirectory) -> None:
    """Reject a restart from step 0 that would overwrite a trained best.ckpt."""
    if run_directory.last_checkpoint.exists() or not run_directory.best_checkpoint.exists():
        return
    result = run_directory.read_result()
    if result.get("command") and "step" not in result:
        return  # The run was killed during its first save, which writes best.ckpt first.
    raise UserError(
        f"{run_directory.last_checkpoint} is missing, and training from step 0 would overwrite "
        f"best.ckpt. To start a new run from those weights, use weights={run_directory.path}. "
        f"To start this run again, delete {run_directory.best_checkpoint}."
    )


def _load_teachers(config: TrainConfig) -> tuple[list[Any], list[dict[str, Any] | None]]:
    """Load the models in `teacher=`, and the description of each one's training data."""
    preprocessing = None if config.weights else config.preprocessing
    changes = {"weights": config.teacher, "preprocessing": preprocessing}
    return load_ensemble(config.model_copy(update=changes))


def _build_data_and_model(
    config: TrainConfig,
    hardware: Hardware,
    teachers: list[Any],
    teachers_data: list[dict[str, Any] | None],
) -> tuple[ImageDataModule, ImageModel, str | None]:
    """Return the data, the model and the name of its last frozen layer, for a new run."""
    loaded = load_single_model(config) if config.weights else None
    source = loaded.model if loaded else None
    data_config = instantiate_user_objects(config.data)
    spec = resolve_model_spec(config.model, data_config, source, teachers)
    if isinstance(spec.layers, Architecture):  # No data has loaded, so one class stands for all.
        microbatch_count = get_world_size() * config.trainer.accumulate_grad_batches
        microbatch_size = -(-config.data.batch_size // microbatch_count)
        layers = plan_layers(spec.layers, spec.preprocessing.size, 1)
        check_memory(layers, microbatch_size, hardware.get_memory_bytes(), bool(config.freeze))
    data = build_data(data_config, config.seed, config.task, spec.preprocessing)
    for trained_on in [*teachers_data, *([loaded.trained_on] if loaded else [])]:
        data.add_training_history(trained_on)
    load_splits(data)
    spec.preprocessing = replace(spec.preprocessing, white_level=data.dataset.white_level)
    if source and config.speedup:
        model = build_pruned_model(config, source, data)
        preprocessing = spec.preprocessing if config.data.image_size else model.preprocessing
        return data.copy_with_preprocessing(preprocessing), model, config.freeze
    return data, *build_initial_model(config, spec, data, source)


def _restore_data_and_model(
    job: Job[TrainConfig], checkpoint: dict[str, Any]
) -> tuple[ImageDataModule, ImageModel, str | None]:
    """Return the same from a checkpoint. The run's initial weights need not exist any more."""
    config, description = job.config, checkpoint[KEY]
    reached = {"max_steps": checkpoint["global_step"], "max_epochs": checkpoint["epoch"] + 1}
    for key, count in reached.items():
        if 0 < (limit := getattr(config.trainer, key) or -1) < count:
            raise UserError(f"trainer.{key}={limit}, but the run has already reached {count}.")
    # The model gets copies of the tensors, because Lightning has yet to load the checkpoint.
    model = rebuild(
        description, copy.deepcopy(get_model_state(checkpoint)), job.run_directory.last_checkpoint
    )
    data = build_data(
        instantiate_user_objects(config.data), config.seed, config.task, model.preprocessing
    )
    data.restore(description["data"])
    load_splits(data)
    if data.class_names != model.class_names:
        raise UserError(
            f"The classes were {format_names(model.class_names)}, "
            f"but are {format_names(data.class_names)}."
        )
    if not data.dataset.is_unchanged(description["data"]):
        log.warning("The training files have changed, so the run continues in a new order.")
    log.info("Resuming at step %d", checkpoint["global_step"])
    return data, model, checkpoint["freeze"]


def _keep_finished_weights(job: Job[TrainConfig]) -> None:
    """Copy best.ckpt before a run is extended, because the learning rate then rises again."""
    result = job.run_directory.read_result()
    if (
        is_first_rank()
        and result.get("status") == "finished"
        and job.run_directory.best_checkpoint.exists()
    ):
        backup = copy_best_checkpoint(job.run_directory, f"finished_at_step_{result['step']}")
        log.info("The weights that the run finished with are kept as checkpoints/%s", backup.name)


@contextlib.contextmanager
def _wrap_fit(job: Job[TrainConfig]) -> Iterator[None]:
    """Draw the curves however fitting ends, and say how to resume after an unreadable image."""
    try:
        yield
    except UnreadableImageError as error:
        command = format_command("train", f"resume={job.display_path}")
        raise UserError(
            f"{error}\nThe command check_data lists all such files. Repair or remove them, "
            f"then continue with: {command}"
        ) from None
    finally:
        if is_first_rank():
            with contextlib.suppress(OSError):  # A full disk must not hide the first error.
                draw_curves(job.run_directory)


def _suggest_commands(job: Job[TrainConfig], model: ImageModel) -> None:
    overrides = [f"weights={job.display_path}"]
    if modules := sorted(set(find_user_modules(describe(model)))):
        overrides.append(f"imports=[{','.join(modules)}]")
    log.info("Next:\n  tensorboard --logdir %s", shlex.quote(job.display_path))
    for command, *extra in (["evaluate"], ["predict", "images=IMAGES"], ["export"]):
        log.info("  %s", format_command(command, *overrides, *extra))
