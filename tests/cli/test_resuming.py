import shlex
import shutil
import signal
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.kill_and_resume import kill_and_resume
from tests.support import (
    TINY,
    TINY_SGD,
    Command,
    assert_same_weights,
    inject_fault,
    load_run_checkpoint,
    make_fault_env,
    read_csv_rows,
    read_result,
    run_command,
    run_failing_command,
    run_job,
)

pytestmark = pytest.mark.usefixtures("skip_figures")

CURRICULUM = ["model.pool=max", "progressive_resizing=[0.5,1]", "repeat_hard_images=true"]


def run_with_fault(directory, overrides, action, step):
    overrides = [*overrides, *inject_fault(action, step), f"hydra.run.dir={directory}"]
    command = Command("train", *overrides, env=make_fault_env(directory)).wait()
    assert not command.list_surviving_pids()
    return command


@pytest.mark.parametrize(
    ("action", "step", "extra_overrides"),
    [
        ("SIGTERM", 13, []),
        ("SIGTERM", 13, [*CURRICULUM, "trainer.devices=2", "trainer.accumulate_grad_batches=2"]),
        ("SIGINT", 10, [*CURRICULUM, "data.augment.mixup=1", "data.augment.trivial=true"]),
        ("SIGINT", 10, ["trainer.max_steps=17"]),
        ("SIGTERM", 4, ["trainer.devices=3", "trainer.accumulate_grad_batches=2"]),
        (
            "SIGINT",
            15,
            ["ema=0.9", "data.augment.mixup=1", "scheduler=plateau", "early_stopping=3"],
        ),
    ],
)
def test_signal_saves_a_checkpoint_and_the_printed_command_resumes_exactly(
    action, step, extra_overrides
):
    uninterrupted = run_job("train", "uninterrupted", *TINY, *extra_overrides)
    command = run_with_fault("données (1)", [*TINY, *extra_overrides], action, step)
    assert command.exit_code == 128 + getattr(signal, action), command.output
    assert (read_result("données (1)")["status"], read_result("données (1)")["step"]) == (
        "interrupted",
        step,
    )
    resume_argv = shlex.split(command.output.partition("To continue: ")[2])
    assert resume_argv[:3] == ["python", "-m", "vgg_lab.train"]
    run_command("train", *resume_argv[3:])
    assert_same_weights("uninterrupted", "données (1)")
    assert read_result("données (1)")["test"] == uninterrupted["test"]


def test_signal_during_startup_terminates_all_ranks():
    command = run_with_fault("a", [*TINY, "trainer.devices=2"], "ignore_sigterm", 0)
    assert command.exit_code == 143 and read_result("a")["status"] == "interrupted"


@pytest.mark.parametrize("rank_count", [1, 2])
def test_run_with_loader_workers_resumes_exactly_after_random_kills(tmp_path, rank_count):
    assert kill_and_resume(tmp_path, kill_count=2, rank_count=rank_count) == 2


def test_moved_run_resumes_in_its_new_directory_without_duplicate_metrics():
    overrides = [*TINY, "trainer.log_every_n_steps=2"]
    run_with_fault("before", overrides, "SIGKILL", 17)
    shutil.move("before", "after")
    run_command("train", "resume=after")
    assert sorted(path.name for path in Path("after/checkpoints").iterdir()) == [
        "best.ckpt",
        "last.ckpt",
    ]
    assert not Path("outputs").exists() and not Path("before").exists()
    steps = [
        int(row["step"])
        for row in read_csv_rows("after/curves.csv")
        if row["metric"] == "train/loss"
    ]
    assert steps == list(range(2, 21, 2))
    events = [event.step for event in EventAccumulator("after").Reload().Scalars("val/top1")]
    assert events == sorted(set(events)) and events[-1] == 20


def test_only_the_last_checkpoint_updates_when_the_metric_never_improves():
    run_job("train", "a", *TINY_SGD, "optimizer.lr=0", "trainer.max_epochs=1")
    run_command("train", "resume=a", "trainer.max_epochs=3")
    assert load_run_checkpoint("a")["global_step"] == read_result("a")["step"] == 30
    assert load_run_checkpoint("a", "best")["global_step"] == read_result("a")["best_step"] == 10


def test_run_stopped_by_max_steps_extends_on_other_devices():
    overrides = [*TINY_SGD, "scheduler=constant"]
    run_job("train", "uninterrupted", *overrides)
    assert "val" in run_job("train", "a", *overrides, "trainer.max_steps=7")
    run_command(
        "train",
        "resume=a",
        "trainer.max_steps=-1",
        "trainer.devices=2",
        "trainer.accumulate_grad_batches=3",
    )
    assert_same_weights("uninterrupted", "a", 1e-5)
    assert "has finished" in run_command("train", "resume=a")


@pytest.mark.parametrize(
    "override", ["optimizer.lr=0.5", "model=vgg11", "seed=3", "trainer.max_epochs=1"]
)
def test_non_resumable_override_is_rejected_by_name(digits_run, override):
    shutil.copytree(digits_run, "a")
    assert override.partition("=")[0] in run_failing_command("train", "resume=a", override)
    for name in ("result.json", "config.yaml"):
        assert Path("a", name).read_bytes() == (digits_run / name).read_bytes()


def test_a_full_disk_fails_the_run_and_keeps_the_last_checkpoint():
    command = run_with_fault("a", TINY, "fill_disk", 15)
    assert (
        command.exit_code == 1
        and "Cannot write" in command.output
        and "Traceback" not in command.output
    )
    assert read_result("a")["status"] == "failed" and load_run_checkpoint("a")["global_step"] == 10
    assert len(list(Path("a/checkpoints").iterdir())) == 2
    run_command("train", "resume=a")
    assert read_result("a")["step"] == 20 and "error" not in read_result("a")


def test_checkpoint_of_a_newer_format_is_rejected_by_name(digits_run):
    shutil.copytree(digits_run, "a")
    checkpoint = load_run_checkpoint("a")
    checkpoint["vgg_lab"]["format_version"] = 99
    torch.save(checkpoint, "a/checkpoints/last.ckpt")
    output = run_failing_command("train", "resume=a", "trainer.max_epochs=9")
    assert "format 99" in output and "last.ckpt" in output
