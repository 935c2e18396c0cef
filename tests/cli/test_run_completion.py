"""A run's status is `finished` only when it is complete, and no training progress is lost."""

import shlex
import shutil
from pathlib import Path

import pytest
import torch

from tests.cli.test_resuming import run_with_fault
from tests.support import (
    COLORS,
    TINY,
    TINY_SGD,
    assert_same_weights,
    load_run_checkpoint,
    read_csv_rows,
    read_result,
    run_command,
    run_failing_command,
    run_job,
    write_image_dataset,
)

pytestmark = pytest.mark.usefixtures("skip_figures")

IMAGE_OVERRIDES = [*TINY, "data=folder", "data.root=x", "data.batch_size=8", "data.num_workers=0"]


def read_metric_values(directory, metric):
    rows = read_csv_rows(f"{directory}/curves.csv")
    return [float(row["value"]) for row in rows if row["metric"] == metric]


@pytest.mark.parametrize(
    ("change", "step_count"), [("remove", 2 * 5 + 1 * 5), ("add", 2 * 5 + 3 * 5)]
)
def test_run_completes_all_epochs_after_files_are_added_or_removed(change, step_count):
    write_image_dataset("x", 8, {"red": COLORS["red"], "blue": COLORS["blue"]})
    run_with_fault(
        "a", [*IMAGE_OVERRIDES, "data.val_fraction=0", "trainer.max_epochs=10"], "SIGTERM", 10
    )
    if change == "remove":
        Path("x/red/0.png").unlink()
    else:
        write_image_dataset("x/red/more", 8, {"red": COLORS["red"]}, seed=1)
    run_command("train", "resume=a")
    learning_rates = read_metric_values("a", "train/learning_rate")
    assert (read_result("a")["status"], read_result("a")["step"], len(learning_rates)) == (
        "finished",
        step_count,
        10,
    )
    assert (
        learning_rates == sorted(learning_rates, reverse=True)
        and learning_rates[-1] < 0.11 * learning_rates[0] / 0.9
    )


def test_time_limit_interrupts_the_run_and_the_printed_command_resumes_it(digits_run):
    overrides = [*TINY, "trainer.max_epochs=6", "trainer.max_time=0.001", "hydra.run.dir=a"]
    output = run_failing_command("train", *overrides)
    assert read_result("a")["status"] == "interrupted" and "test" not in read_result("a")
    run_command("train", *shlex.split(output.partition("To continue: ")[2])[3:])
    assert_same_weights(digits_run, "a")


def test_max_time_alone_requires_a_schedule_without_total_steps():
    overrides = [*TINY, "trainer.max_epochs=-1", "trainer.max_time=00:00:00:01"]
    assert "needs to know the run's length" in run_failing_command(
        "train", *overrides, "scheduler=cosine"
    )
    result = run_job("train", "a", *overrides, "scheduler=constant")
    assert result["status"] == "finished" and result["train_seconds"] >= 1


def test_high_ema_decay_keeps_the_accuracy_of_a_short_run(digits_run):
    result = run_job("train", "a", *TINY, "trainer.max_epochs=6", "ema=0.999")
    assert result["test"]["top1"] > read_result(digits_run)["test"]["top1"] - 0.03


def test_run_killed_after_early_stopping_does_not_train_further():
    run_job("train", "a", *TINY_SGD, "optimizer.lr=0", "early_stopping=1", "trainer.max_epochs=9")
    file = Path("a/result.json")
    file.write_text(file.read_text().replace('"finished"', '"running"'))
    run_command("train", "resume=a")
    assert (read_result("a")["status"], read_result("a")["step"]) == ("finished", 20)


def test_best_score_is_recomputed_after_validation_images_change():
    write_image_dataset("x/train", 8)
    write_image_dataset("x/val", 3, seed=1)
    run_with_fault(
        "a", [*IMAGE_OVERRIDES, "trainer.max_epochs=12", "early_stopping=50"], "SIGTERM", 24
    )
    shutil.rmtree("x/val")
    write_image_dataset("x/val", 3, dict.fromkeys(COLORS, (128, 128, 128)), seed=2)
    initial_metrics = run_job("evaluate", "old", "weights=a", "trainer.precision=32")["test"]
    run_command("train", "resume=a")
    later_scores = zip(
        read_metric_values("a", "val/top1")[8:],
        read_metric_values("a", "val/loss")[8:],
        strict=True,
    )
    best = max(
        [(initial_metrics["top1"], initial_metrics["loss"]), *later_scores],
        key=lambda score: (round(score[0], 3), -score[1]),
    )
    state = load_run_checkpoint("a")["callbacks"]
    assert state["RunCheckpoint"]["best"]["score"] == pytest.approx([best[0], -best[1]], abs=1e-4)
    (early_stopping_state,) = (state[key] for key in state if key.startswith("EarlyStopping"))
    assert early_stopping_state["best_score"] == pytest.approx(
        min(read_metric_values("a", "val/loss")[8:]), abs=1e-4
    )


def test_extending_a_finished_run_keeps_its_final_checkpoint():
    run_job("train", "a", *TINY, "data.val_fraction=0", "trainer.max_epochs=1")
    final_state = load_run_checkpoint("a", "best")["state_dict"]
    assert "finished_at_step_11.ckpt" in run_command("train", "resume=a", "trainer.max_epochs=2")
    torch.testing.assert_close(
        load_run_checkpoint("a", "finished_at_step_11")["state_dict"], final_state
    )


@pytest.mark.parametrize("extra_overrides", [["ema=0.9"], ["trainer.devices=2"]])
def test_unreadable_validation_file_loses_no_training_step(extra_overrides):
    write_image_dataset("x/train", 8)
    write_image_dataset("x/val", 3, seed=1)
    overrides = [*IMAGE_OVERRIDES, "trainer.max_epochs=1", *extra_overrides]
    uninterrupted = run_job("train", "uninterrupted", *overrides)
    Path("x/val/red/truncated.png").write_bytes(Path("x/val/red/0.png").read_bytes()[:200])
    assert "truncated.png" in run_failing_command("train", *overrides, "hydra.run.dir=a")
    assert load_run_checkpoint("a")["global_step"] == 3
    Path("x/val/red/truncated.png").unlink()
    assert "Resuming at step 3" in run_command("train", "resume=a")
    assert_same_weights(
        "uninterrupted", "a", 0 if "ema" in extra_overrides[0] else 0.1, name="best"
    )
    assert read_result("a")["val"]["count"] == uninterrupted["val"]["count"]


@pytest.mark.parametrize(
    "scheduler",
    [
        "scheduler._target_=torch.optim.lr_scheduler.ExponentialLR +scheduler.gamma=0.5",
        "scheduler._target_=torch.optim.lr_scheduler.ReduceLROnPlateau +scheduler.patience=0 "
        "+scheduler.factor=0.5 +scheduler.threshold=0.99",
    ],
)
def test_torch_epoch_schedulers_set_the_learning_rate_and_resume(scheduler):
    overrides = [*TINY, "trainer.max_epochs=4", *scheduler.split()]
    run_with_fault("a", overrides, "SIGTERM", 20)
    run_command("train", "resume=a")
    expected = [0.1, 0.1, 0.05, 0.025] if "Plateau" in scheduler else [0.1, 0.05, 0.025, 0.0125]
    assert read_metric_values("a", "train/learning_rate") == pytest.approx(expected)


def test_one_cycle_schedule_is_rescaled_when_the_run_is_extended():
    overrides = [*TINY, "scheduler=one_cycle"]
    run_job("train", "long", *overrides, "trainer.max_epochs=4")
    run_job("train", "a", *overrides)
    run_command("train", "resume=a", "trainer.max_epochs=4")
    assert (
        read_metric_values("a", "train/learning_rate")[2:]
        == read_metric_values("long", "train/learning_rate")[2:]
    )
