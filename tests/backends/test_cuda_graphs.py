"""Replayed steps equal eager steps, on the simulated GPU and on CUDA."""

import json
from pathlib import Path
from unittest import mock

import pytest
import torch
from lightning import Callback

import vgg_lab
from tests.backends.stateful_components import FALLBACK_CASES, REPLAY_CASES, format_block_overrides
from tests.support import (
    TINY,
    Command,
    assert_same_weights,
    inject_fault,
    load_run_checkpoint,
    make_fault_env,
    make_srun_environments,
    read_csv_rows,
    run_command,
    run_failing_command,
    run_job,
)
from vgg_lab.callbacks.compilation import CompileLongRuns
from vgg_lab.training import stop_monitor

pytestmark = pytest.mark.usefixtures("skip_figures")

SIMULATED_GPU = {"SIMULATED_GPU": "1"}
SHORT = [*TINY, "trainer.accelerator=gpu", "trainer.deterministic=true", "trainer.max_steps=8"]
SHORT += ["data.batch_size=8", "trainer.limit_val_batches=0", "trainer.limit_test_batches=0"]


@pytest.fixture(
    params=[SIMULATED_GPU, pytest.param({}, marks=pytest.mark.gpu)], ids=["sim", "cuda"]
)
def environment(request):
    return request.param


def read_curves(run_directory):
    rows = read_csv_rows(Path(run_directory, "curves.csv"))
    return [row for row in rows if row["metric"] != "train/images_per_second"]


def compare_with_eager_run(overrides, environment):
    """Return the output of a run with graphs, after checking that they changed nothing."""
    output = run_command("train", *SHORT, *overrides, "hydra.run.dir=graphs", env=environment)
    run_job("train", "eager", *SHORT, *overrides, "cuda_graphs=false", env=environment)
    assert_same_weights("graphs", "eager")
    assert read_curves("graphs") == read_curves("eager")
    states = [load_run_checkpoint(name)["optimizer_states"][0] for name in ("graphs", "eager")]
    assert states[0]["param_groups"] == states[1]["param_groups"]
    return output


@pytest.mark.parametrize("case", REPLAY_CASES)
def test_replayed_run_equals_eager_run(case, environment):
    overrides, expected_message = REPLAY_CASES[case]
    output = compare_with_eager_run(overrides.split(), environment)
    assert expected_message in output and "without CUDA graphs" not in output


@pytest.mark.parametrize("case", FALLBACK_CASES)
def test_python_state_is_detected_and_the_run_continues_eagerly(case, environment):
    overrides, expected_message = FALLBACK_CASES[case]
    output = compare_with_eager_run(overrides.split(), environment)
    assert expected_message in output and "continues without CUDA graphs" in output


@pytest.mark.gpu
def test_run_continues_after_cuda_invalidates_the_capture():
    output = compare_with_eager_run(format_block_overrides("SynchronizesDevice").split(), {})
    assert "capturing the step failed" in output


def test_required_graphs_turn_a_fallback_into_an_error(environment):
    overrides = [*SHORT, "cuda_graphs=true", *format_block_overrides("HidesState").split()]
    assert "cuda_graphs=true, but a replay is" in run_failing_command(
        "train", *overrides, env=environment
    )


def test_required_graphs_are_rejected_on_the_cpu():
    assert "needs a CUDA device" in run_failing_command("train", *TINY, "cuda_graphs=true")


def test_step_that_exceeds_free_memory_is_not_captured():
    output = run_command("train", *SHORT, env=SIMULATED_GPU | {"SIMULATED_GPU_FREE": "0"})
    assert "without CUDA graphs, because a step needs" in output


def test_resuming_inside_a_chunk_is_exact_in_either_mode(environment):
    overrides = [*SHORT, "trainer.max_steps=12", "ema=0.9", "repeat_hard_images=true"]
    overrides += ["data.augment.trivial=true", *inject_fault("SIGTERM", 6)]
    run_job("train", "uninterrupted", *overrides, "cuda_graphs=false", env=environment)
    interrupted = Command(
        "train", *overrides, "hydra.run.dir=resumed", env=environment | make_fault_env("resumed")
    )
    assert interrupted.wait().exit_code == 143
    run_command("train", "resume=resumed", "cuda_graphs=true", env=environment)
    assert_same_weights("uninterrupted", "resumed")


def test_ranks_replay_the_passes_and_reduce_outside_the_graph():
    for mode in ("true", "false"):
        overrides = [*SHORT, f"cuda_graphs={mode}", f"hydra.run.dir={mode}"]
        tasks = [
            Command("train", *overrides, env=SIMULATED_GPU | task)
            for task in make_srun_environments(2)
        ]
        assert [task.wait().exit_code for task in tasks] == [0, 0], tasks[0].output
        assert ("reduced between the ranks" in tasks[0].output) == (mode == "true")
    assert_same_weights("true", "false")


def test_replayed_vgg19_step_launches_few_operations_and_never_synchronizes():
    overrides = "model=vgg19 model.width=0.0625 data=digits data.batch_size=2 trainer.max_steps=7"
    overrides += " trainer.limit_val_batches=0 trainer.limit_test_batches=0 ema=0.99"
    overrides += " repeat_hard_images=true data.augment.trivial=true"
    overrides += " +callbacks.count._target_=tests.simulated_gpu.CountOneStep"
    run_job("train", "run", *overrides.split(), env=SIMULATED_GPU)
    counts = json.loads(Path("counts.json").read_text())
    assert counts["operations"] <= 15 and counts["replays"] == 1 and counts["waits"] == 0


@pytest.mark.parametrize(
    ("device", "step_count", "expected"),
    [("cuda", 10**6, True), ("cuda", 1000, False), ("cpu", 10**6, False)],
)
def test_compile_auto_compiles_only_long_runs_on_a_gpu(device, step_count, expected):
    model = vgg_lab.build_model([64, 64, "M"], 2, 224, pool="avg", hidden=[])
    module = mock.Mock(net=model, total_steps=step_count, device=torch.device(device))
    module.datamodule.batch_size, module.datamodule.cached_features = 256, {}
    CompileLongRuns().on_train_start(mock.Mock(world_size=4), module)
    assert module.compile_model.called == expected


class RecordCollectives(Callback):
    """Writes the collectives that Python code starts in steps 6 to 15, by name."""

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if trainer.global_step == 0:
            stop_monitor.POLL_SECONDS = 1000  # Simulate steps as short as on a GPU.
        if trainer.global_step == 5:
            self.mocks = {}
            for name in ("all_reduce", "all_gather", "broadcast", "_broadcast_coalesced"):
                self.mocks[name] = mock.Mock(wraps=getattr(torch.distributed, name))
                setattr(torch.distributed, name, self.mocks[name])
        if trainer.global_step == 15 and trainer.is_global_zero:
            counts = {name: spy.call_count for name, spy in self.mocks.items() if spy.called}
            Path("collectives.json").write_text(json.dumps(counts))


def test_only_muon_calls_a_collective_during_a_step():
    overrides = [*SHORT, "trainer.max_steps=16", "repeat_hard_images=true", "hydra.run.dir=run"]
    overrides.append(f"+callbacks.record._target_={__name__}.RecordCollectives")
    tasks = [
        Command("train", *overrides, env=SIMULATED_GPU | task) for task in make_srun_environments(2)
    ]
    assert [task.wait().exit_code for task in tasks] == [0, 0], tasks[0].output
    assert json.loads(Path("collectives.json").read_text()) == {"all_gather": 10}
