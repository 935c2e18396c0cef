import contextlib
import json
import os
import shlex
import sqlite3
from pathlib import Path

import pytest
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata

from tests.support import (
    TINY,
    TINY_SGD,
    Command,
    assert_same_weights,
    inject_fault,
    make_fault_env,
    read_csv_rows,
    read_result,
    run_command,
    run_failing_command,
    run_job,
)

pytestmark = pytest.mark.usefixtures("skip_figures")

SWEEP = ["train", "-m", "hydra.sweep.dir=s"]


def read_statuses():
    return {
        file.parent.name: json.loads(file.read_text())["status"]
        for file in Path("s").glob("*/result.json")
    }


def test_failed_jobs_do_not_stop_the_sweep_and_jobs_match_standalone_runs():
    output = run_failing_command(*SWEEP, *TINY_SGD, "optimizer.lr=1e30,0.02", "trainer.devices=1,2")
    assert sorted(read_statuses().values()) == ["failed", "failed", "finished", "finished"]
    assert "2 failed" in output and "2 finished" in output
    for name, status in read_statuses().items():
        assert ("diverged" in Path("s", name, "run.log").read_text()) == (status == "failed")
    run_job("train", "standalone", *TINY_SGD, "optimizer.lr=0.02", "trainer.devices=2")
    job = "s/optimizer.lr=0.02+trainer.devices=2"
    assert_same_weights("standalone", job)
    assert len(read_csv_rows("s/report.csv")) == 4

    events = EventAccumulator(job).Reload()
    (content,) = events.PluginTagToContent("hparams").values()  # and no experiment summary
    hparams = metadata.parse_session_start_info_plugin_data(content).hparams
    assert hparams["optimizer.lr"].number_value == 0.02 and hparams["data"].string_value == "digits"
    assert (
        "final/val_top1" in events.Tags()["scalars"] and "hp_metric" not in events.Tags()["scalars"]
    )


def test_job_with_an_invalid_config_is_listed_as_failed():
    assert "position 2" in run_failing_command(
        *SWEEP,
        *[override for override in TINY if "layers" not in override],
        "model.layers=[8,Q],[8,M]",
    )
    assert read_statuses() == {"model.layers=8-Q": "failed", "model.layers=8-M": "finished"}


def test_repeated_sweep_skips_finished_jobs_and_resumes_the_interrupted_job():
    argv = [*SWEEP, *TINY, *inject_fault("SIGINT", 15)]
    run_command(*argv, "seed=choice(0)")
    finished_result = Path("s/seed=0/result.json").read_bytes()
    command = Command(*argv, "seed=0,1,2", env=make_fault_env("s")).wait()
    assert command.exit_code == 130 and read_statuses() == {
        "seed=0": "finished",
        "seed=1": "interrupted",
    }
    assert "1 finished, 1 interrupted, 1 not started" in run_command("report", "s")
    output = run_command("train", *shlex.split(command.output.partition("To continue: ")[2])[3:])
    assert "Resuming at step 15" in output and "3 finished" in output and "±" in output
    assert Path("s/seed=0/result.json").read_bytes() == finished_result
    run_job("train", "standalone", *TINY, "seed=1")
    assert_same_weights("standalone", "s/seed=1")
    assert "other settings: optimizer.lr" in run_failing_command(
        *argv, "seed=0,1", "optimizer.lr=0.5"
    )
    assert set(read_statuses().values()) == {"finished"}


def test_repeated_sweep_identifies_jobs_by_config():
    argv = [*SWEEP, *TINY, "trainer.max_epochs=1"]
    run_command(*argv, "seed=0,1")
    narrowed_output = run_command(*argv, "seed=1")
    assert "Job seed=1 has already finished" in narrowed_output and "2 finished" in narrowed_output
    assert len(list(Path("s").glob("[!.]*/"))) == 2
    for change in ("trainer.gradient_clip_val=0.01", "trainer.precision=bf16-mixed"):
        output = run_failing_command(*argv, "seed=0,1", change)
        assert f"other settings: {change.partition('=')[0]}" in output and "top1" not in output
    widened_output = run_command(*argv, "seed=choice(0)", "label_smoothing=0.1,0")
    assert "Job seed=0 has already finished" in widened_output and len(read_statuses()) == 3


def test_parallel_jobs_divide_the_cores_and_stop_gracefully():

    argv = [*SWEEP, *TINY, "seed=0,1,2", "hydra/launcher=parallel", *inject_fault("SIGINT", 5)]
    command = Command(*argv, env=make_fault_env("s")).wait()
    assert command.exit_code == 130 and "interrupted" in read_statuses().values(), command.output
    assert "running" not in read_statuses().values() and not command.list_surviving_pids()
    assert "Resuming at step 5" in run_command(*argv)
    cores_per_job = max(1, len(os.sched_getaffinity(0)) // 2)
    assert all(
        read_result(f"s/seed={seed}")["hardware"].startswith(f"{cores_per_job} core")
        for seed in (0, 1)
    )


def test_optuna_continues_after_a_failed_trial():
    run_failing_command(
        *SWEEP,
        *TINY_SGD,
        "hydra/sweeper=tune",
        "hydra.sweeper.n_trials=6",
        "hydra.sweeper.storage=sqlite:///study.db",
        "optimizer.lr=choice(0.05,1e30)",
    )
    assert set(read_statuses().values()) == {"failed", "finished"}
    best = yaml.safe_load(Path("s/optimization_results.yaml").read_text())
    assert best["best_params"] == {"optimizer.lr": 0.05}
    assert best["best_value"] == read_result("s/optimizer.lr=0.05")["val"]["top1"]
    with contextlib.closing(sqlite3.connect("study.db")) as database:
        assert database.execute("SELECT COUNT(*) FROM trials").fetchone() == (6,)


def test_tuning_localization_error_requires_the_minimize_direction():
    overrides = ["experiment=localize", "weights=x", "hydra/sweeper=tune", "seed=choice(0,1)"]
    assert "localization_error needs hydra.sweeper.direction=minimize" in run_failing_command(
        *SWEEP, *overrides
    )


def test_submitit_requeues_and_the_job_resumes():
    launcher = ["hydra/launcher=submitit_local", "hydra.launcher.timeout_min=10"]
    run_command(
        *SWEEP,
        *TINY,
        *launcher,
        "seed=choice(0)",
        *inject_fault("requeue", 13),
        env=make_fault_env("s"),
    )
    result = read_result("s/seed=0")
    assert result["status"] == "finished" and len(result["resumes"]) == 1
    run_job("train", "standalone", *TINY)
    assert_same_weights("standalone", "s/seed=0")


def test_slurm_config_requests_one_task_per_gpu():
    output = run_command(
        "train",
        "hydra/launcher=slurm",
        "trainer.devices=4",
        "--cfg",
        "all",
        "-p",
        "hydra.launcher",
        "--resolve",
    )
    assert "tasks_per_node: 4" in output and "gpus_per_node: 4" in output
