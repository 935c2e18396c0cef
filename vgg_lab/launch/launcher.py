"""Running a job on its ranks, and recording its failure."""

import contextlib
import functools
import gc
import importlib
import logging
import os
import traceback
from types import ModuleType
from typing import Any

from vgg_lab.launch import console
from vgg_lab.launch.job import Job, is_first_rank
from vgg_lab.launch.processes import is_launched_externally, keep_freed_memory, run_ranks
from vgg_lab.launch.slots import Slot
from vgg_lab.utils.errors import Interrupted, TimeLimitError, UserError, format_command

log = logging.getLogger(__name__)


def launch(job: Job, slot: Slot | None = None) -> None:
    """Run a job on its ranks. A sweep's job runs in a child process even on one device."""
    initial_result = job.run_directory.read_result()
    try:
        _import_command(job)
        rank_count = 1 if job.verify_only else _count_local_ranks(job)
        if is_launched_externally() or (rank_count == 1 and not job.in_sweep):
            _run_rank(job, slot, rank_count)
        else:
            run_ranks(functools.partial(_run_rank, job, slot, rank_count), rank_count)
    except (Exception, Interrupted) as error:
        if is_first_rank():
            with contextlib.suppress(OSError):  # a full disk must not hide the first error
                _record_failure(job, error, initial_result)
        raise


def _import_command(job: Job) -> ModuleType:
    """Import the command's module. Before a fork, this serves all ranks and jobs."""
    gc.disable()  # Imports create a million long-lived objects, which it would scan repeatedly.
    try:
        module = importlib.import_module(f"vgg_lab.commands.{job.command}")
        if hasattr(job.config, "data") and job.config.data.source == "digits":
            importlib.import_module("vgg_lab.data.datasets.digits")  # scikit-learn takes a second
        return module
    finally:
        gc.enable()


def _count_local_ranks(job: Job) -> int:
    from vgg_lab.utils.hardware import choose_devices

    trainer: Any = getattr(job.config, "trainer", None)
    if is_launched_externally():
        return int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if getattr(trainer, "num_nodes", 1) != 1:
        raise UserError("trainer.num_nodes: start the command on each node with torchrun or srun.")
    if not hasattr(trainer, "devices"):
        return 1
    return len(choose_devices(trainer.accelerator, trainer.devices)[1])


def _run_rank(job: Job, slot: Slot | None, rank_count: int) -> None:
    import torch

    from vgg_lab.config.base import as_list
    from vgg_lab.models.safe_import import find_user_modules, register_trusted_modules
    from vgg_lab.utils.hardware import count_cores_per_process

    module = _import_command(job)
    console.log_to_console(verbose=is_first_rank())
    console.suppress_library_warnings()
    keep_freed_memory()
    if slot is not None:
        slot.bind_resources(rank_count)
    if slot is not None or (rank_count > 1 and "OMP_NUM_THREADS" not in os.environ):
        torch.set_num_threads(count_cores_per_process())
    config = job.config.model_dump(include={"imports", "model"})
    trusted_modules = [*as_list(config.get("imports")), *find_user_modules(config.get("model"))]
    register_trusted_modules(trusted_modules, only=True)
    module.run(job)
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


def _record_failure(job: Job, error: BaseException, initial_result: dict[str, Any]) -> None:
    result = job.run_directory.read_result()
    started = result != initial_result
    if not started and (initial_result.get("command") or not job.in_sweep):
        return  # The job was rejected before it started, so its directory is unchanged.
    if isinstance(error, Interrupted):
        if started and result["status"] != "finished":
            job.run_directory.update_result(status="interrupted")
        if started and job.command == "train" and not job.in_sweep:
            error.add_note(f"To continue: {format_command('train', f'resume={job.display_path}')}")
        return
    if started and isinstance(error, TimeLimitError):
        job.run_directory.update_result(status="interrupted", error=str(error))
        return
    if not started:
        job.save_config()
    last_line = str(error).strip().rpartition("\n")[2]
    message = console.format_user_error(error) or last_line or repr(error)
    job.run_directory.update_result(status="failed", error=message)
    with job.run_directory.log_file.open("a", encoding="utf-8", errors="backslashreplace") as file:
        file.writelines(traceback.format_exception(error))
