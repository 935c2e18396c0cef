import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import (
    TINY,
    TINY_SGD,
    Command,
    assert_same_weights,
    find_free_port,
    inject_fault,
    make_fault_env,
    make_srun_environments,
    read_csv_rows,
    read_result,
    run_job,
    write_image_dataset,
)

pytestmark = pytest.mark.usefixtures("skip_figures")

AUGMENTED = [
    *TINY_SGD,
    "data.augment.scale=[8,12]",
    "data.augment.cutmix=1",
    "data.augment.color=0.1",
]


@pytest.fixture(scope="module")
def single_rank_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("one_rank")
    run_job("train", directory, *AUGMENTED)
    return directory


@pytest.mark.parametrize(
    "parallelism_override",
    ["trainer.devices=2", "trainer.devices=4", "trainer.accumulate_grad_batches=3"],
)
def test_rank_count_and_accumulation_do_not_change_the_weights(
    single_rank_run, parallelism_override
):
    # A batch script sets SLURM_NTASKS=1, which must not prevent spawning the ranks.
    slurm = {"SLURM_NTASKS": "1", "SLURM_PROCID": "0", "SLURM_JOB_NAME": "job"}
    result = run_job("train", "a", *AUGMENTED, parallelism_override, env=slurm)
    assert_same_weights(single_rank_run, "a", 1e-5)
    assert result["test"] == pytest.approx(read_result(single_rank_run)["test"], abs=1e-4)
    assert ("processes" in result["hardware"]) == ("devices" in parallelism_override)


def test_muon_partitioned_across_ranks_matches_a_single_rank():
    overrides = [*TINY_SGD, "optimizer=muon", "trainer.max_steps=5"]
    run_job("train", "one", *overrides)
    run_job("train", "three", *overrides, "trainer.devices=3")
    assert_same_weights("one", "three", 1e-4)


def test_two_nodes_through_torchrun(single_rank_run):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={find_free_port()}"]
    overrides = ["-m", "vgg_lab.train", *AUGMENTED, "trainer.num_nodes=2"]
    nodes = [
        subprocess.Popen([*launcher, f"--node-rank={node}", *overrides], stderr=subprocess.PIPE)
        for node in (0, 1)
    ]
    assert all(b"Warning" not in node.communicate(timeout=200)[1] for node in nodes)
    assert [node.returncode for node in nodes] == [0, 0]
    (directory,) = Path("outputs").iterdir()
    assert_same_weights(single_rank_run, directory, 1e-5)


def test_tasks_started_by_srun_become_ranks(single_rank_run):
    tasks = [
        Command("train", *AUGMENTED, "hydra.run.dir=a", env=task)
        for task in make_srun_environments(2)
    ]
    assert [task.wait().exit_code for task in tasks] == [0, 0], tasks[0].output
    assert_same_weights(single_rank_run, "a", 1e-5)


@pytest.mark.parametrize(("image_count", "rank_count"), [(7, 2), (7, 3), (1, 2)])
def test_distributed_evaluation_counts_every_image_once(image_run, image_count, rank_count):
    write_image_dataset("x/train", 6)
    write_image_dataset("x/val", image_count, {"red": (120, 110, 100)})
    overrides = ["data=folder", "data.root=x", "data.batch_size=6"]
    training_metrics = run_job("train", "t", *TINY, *overrides, f"trainer.devices={rank_count}")[
        "val_selected"
    ]
    single_rank_metrics, multi_rank_metrics = (
        run_job(
            "evaluate",
            f"on{device_count}",
            "weights=t",
            "data.batch_size=2",
            "trainer.accelerator=cpu",
            "trainer.precision=32",
            f"trainer.devices={device_count}",
        )["test"]
        for device_count in (1, rank_count)
    )
    assert (
        single_rank_metrics == multi_rank_metrics
        and single_rank_metrics["count"]
        == len(read_csv_rows(f"on{rank_count}/predictions.csv"))
        == image_count
    )
    assert training_metrics == pytest.approx(
        {key: single_rank_metrics[key] for key in training_metrics}, abs=1e-5
    )


def test_exception_in_one_rank_terminates_all_ranks_and_logs_the_traceback():
    overrides = [*TINY, "trainer.devices=2", *inject_fault("raise_error", 3), "hydra.run.dir=a"]
    command = Command("train", *overrides, env=make_fault_env("a")).wait()
    assert command.exit_code == 1 and not command.list_surviving_pids()
    assert "ZeroDivisionError" in read_result("a")["error"]
    assert "Traceback" in Path("a/run.log").read_text()


@pytest.mark.gpu
def test_gpu_run_converges_and_evaluates_on_the_cpu():
    result = run_job("train", "a", "experiment=quickstart", "trainer=gpu")
    assert result["test"]["top1"] > 0.97
    on_cpu = run_job("evaluate", "b", "weights=a", "trainer.accelerator=cpu")["test"]
    assert on_cpu["top1"] == pytest.approx(result["test"]["top1"], abs=0.01)


def test_ranks_compile_only_the_model_and_only_once():
    overrides = "compile=true trainer.devices=2 trainer.max_steps=3 data.val_fraction=0"
    overrides += " trainer.limit_test_batches=0"
    overrides += " +callbacks.graphs._target_=tests.support.RecordCompiledGraphs"
    run_job("train", "a", *TINY, *overrides.split())
    (graph,) = Path("graphs0.txt").read_text().splitlines()
    assert "conv1_1" in graph and "fc8" in graph
