"""Skipping, resuming or running each job of a sweep. A failed job does not stop the others."""

import contextlib
import dataclasses
import logging
import math
import multiprocessing
import signal
import time
from pathlib import Path
from typing import Any

from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.experimental.callback import Callback
from omegaconf import DictConfig

from vgg_lab.launch import console
from vgg_lab.launch.job import Job, is_first_rank
from vgg_lab.launch.launcher import launch
from vgg_lab.launch.optuna_storage import patch_optuna_storage
from vgg_lab.launch.report import write_report
from vgg_lab.launch.slots import acquire_slot
from vgg_lab.runs import signals
from vgg_lab.runs.comparison import Comparison
from vgg_lab.runs.directory import find_runs
from vgg_lab.runs.metrics import parse_objective
from vgg_lab.runs.sweep_directory import SweepDirectory
from vgg_lab.utils.errors import Interrupted, UserError, require_number

log = logging.getLogger(__name__)

SAVE_TIMEOUT_SECONDS = 300


class SweepWatcher(Callback):
    """Initializes the sweep directory, and exposes its path to the main process."""

    directory: Path | None = None

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        SweepWatcher.directory = directory = Path(config.hydra.sweep.dir)
        if config.hydra.sweeper.get("storage"):
            patch_optuna_storage()
        if not is_first_rank():
            return
        try:
            SweepDirectory(directory).register_jobs(_plan_jobs(config.hydra))
        except (UserError, OSError) as error:  # Hydra would only log a warning and continue.
            raise SystemExit(f"Error: {error}") from None


def _plan_jobs(hydra: Any) -> dict[tuple[str, ...], str]:
    """Map each job's overrides to a name, which consists of those that vary between jobs."""
    if "n_trials" in hydra.sweeper:
        return {(str(index),): f"trial {index}" for index in range(hydra.sweeper.n_trials)}
    params = [f"{key}={value}" for key, value in (hydra.sweeper.get("params") or {}).items()]
    parser = OverridesParser.create(GlobalHydra.instance().config_loader())
    overrides = parser.parse_overrides([*params, *hydra.overrides.task])
    (jobs,) = BasicSweeper.split_arguments(overrides, None)
    shared = set(jobs[0]).intersection(*jobs)
    return {tuple(job): "+".join(sorted(set(job) - shared)) or "default" for job in jobs}


def stop_parallel_jobs(signal_number: int, frame: Any) -> None:
    """Handle a stop signal by letting joblib's workers save before joblib kills them."""
    directory, workers = SweepWatcher.directory, multiprocessing.active_children()
    if directory is not None and workers:
        signals.install_stop_handler(lambda signal_number, frame: None)
        SweepDirectory(directory).stop_marker.touch()
        running = [run for run in find_runs(directory) if run.is_locked()]
        for worker in workers:
            signals.send_stop_signal(worker.pid or 0)
        deadline = time.monotonic() + SAVE_TIMEOUT_SECONDS
        while any(run.is_locked() for run in running) and time.monotonic() < deadline:
            time.sleep(0.1)
    signals.raise_interrupted(signal_number, frame)


def run_in_sweep(job: Job, hydra: Any) -> float:
    """Run one job. Return its objective, or the worst possible value if it failed."""
    # Apart from localization's, which its config states, all default objectives are maximized.
    objective = getattr(job.config, "objective", None) or "top1"
    higher_is_better = parse_objective(objective)[1]
    direction = hydra.sweeper.get("direction")
    expected = "maximize" if higher_is_better else "minimize"
    if direction is not None and expected not in str(direction):
        raise UserError(f"objective={objective} needs hydra.sweeper.direction={expected}")
    console.log_to_console(is_first_rank())
    requeue = signal.getsignal(signal.SIGUSR2) if hasattr(signal, "SIGUSR2") else None
    failed = False
    try:
        with signals.use_stop_handler(signals.raise_interrupted):
            _skip_resume_or_run(job, hydra)
    except Interrupted as interrupted:
        if hydra.launcher.get("n_jobs", 1) != 1 and multiprocessing.parent_process():
            return math.nan  # an error here would make joblib kill the others while they save
        if callable(requeue) and interrupted.signal_number == signal.SIGUSR2:
            requeue(signal.SIGUSR2, None)  # submitit's handler, now that the run is saved
            # It returns on the other ranks. If they exited, SLURM could kill rank 0 too soon.
            time.sleep(SAVE_TIMEOUT_SECONDS)
        raise
    except Exception as error:
        failed = True
        message = console.format_user_error(error) or error
        log.error("Job %s failed: %s", job.run_directory.path.name, message)
        if job.run_directory.read_result().get("status") != "failed":
            SweepDirectory(Path(hydra.sweep.dir)).rejection_marker.touch()
    result = {} if failed else job.run_directory.read_result()
    name = parse_objective(result.get("objective", objective))[0]
    value = job.run_directory.read_last_val_metrics(result, name).get(name)
    return value if value is not None else -math.inf if higher_is_better else math.inf


def _skip_resume_or_run(job: Job, hydra: Any) -> None:
    # pydantic loads here, so that --help does not wait for it.
    from vgg_lab.launch.resume import check_same_job, find_same_job

    sweep, n_jobs = SweepDirectory(Path(hydra.sweep.dir)), hydra.launcher.get("n_jobs")
    if sweep.stop_marker.exists():
        job.run_directory.discard_if_empty()
        return
    # A directory is named after the swept keys, and a previous command may have swept others.
    if existing := find_same_job(sweep.path, job.run_directory, job.command, job.config):
        job.run_directory.discard_if_empty()
        job.run_directory = existing
    with contextlib.ExitStack() as stack:
        if is_first_rank():
            job_id = [str(hydra.job.num)] if "n_trials" in hydra.sweeper else hydra.overrides.task
            sweep.assign_directory(job_id, job.run_directory.path)
            stack.enter_context(job.run_directory.lock())
        result = job.run_directory.read_result()
        if (
            result.get("command")
            and check_same_job(job.run_directory, job.command, job.config)
            and result["status"] == "finished"
            and job.command == "train"  # Other commands record no inputs, so they run again.
        ):
            launch(dataclasses.replace(job, verify_only=True))
            log.info("Job %s has already finished", job.run_directory.path.name)
            if is_first_rank():  # Add the keys that its release lacked, as in the other jobs.
                job.save_config()
            return
        slot = None
        if n_jobs is not None:
            require_number("hydra.launcher.n_jobs", n_jobs, 1, integer=True)
            slot = stack.enter_context(acquire_slot(sweep.path, n_jobs))
        log.info("\nJob %s", job.run_directory.path.name)
        launch(job, slot)


def finish_sweep(directory: Path) -> bool:
    """Print and write the report. Return whether every job finished."""
    if SweepDirectory(directory).rejection_marker.exists():
        # Their directories hold results of other configs, which a report would attribute to them.
        log.error("Some jobs were rejected (see the errors above), so no report was written.")
        return False
    comparison = Comparison([directory])
    write_report(comparison, directory)
    return not comparison.unfinished
