import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import vgg_lab
from tests.support import (
    COLORS,
    TINY,
    TINY_SGD,
    Command,
    assert_same_weights,
    inject_fault,
    load_run_checkpoint,
    make_fault_env,
    read_result,
    run_command,
    run_failing_command,
    run_job,
    write_image_dataset,
)
from vgg_lab.cli import COMMANDS


def test_default_run_prints_no_warnings_and_writes_all_outputs():
    output = run_command("train", *TINY, "trainer.max_epochs=5")
    (directory,) = Path("outputs").iterdir()
    assert not re.search(r"warn|\x1b|\r|Tip", output, re.IGNORECASE), output
    assert f"vgg_lab.evaluate weights={directory}" in output and "images/s" in output
    result = read_result(directory)
    assert (result["status"], result["step"]) == ("finished", 50)
    assert (result["val"]["count"], result["test"]["count"]) == (143, 359)
    assert result["test"]["top1"] > 0.85
    assert {"command", "versions", "git_commit", "hardware", "train_seconds"} <= result.keys()
    assert all(
        (directory / name).stat().st_size for name in ("config.yaml", "run.log", "curves.png")
    )
    tags = EventAccumulator(str(directory)).Reload().Tags()
    scalars = "train/loss train/top1 val/loss val/top1 train/learning_rate train/images_per_second"
    assert {*scalars.split(), "layer_gradient_norm/conv1_1", "layer_dead_units/relu2_1"} <= set(
        tags["scalars"]
    )
    images = {"train/augmented_batch", "train/first_filters", "test/confusion", "test/mistakes"}
    assert images <= set(tags["images"])


@pytest.mark.parametrize(
    "choice",
    [
        "optimizer=sgd scheduler=cosine",
        "optimizer=adam optimizer.lr=0.01 scheduler=step",
        "optimizer=adamw optimizer.lr=0.01 scheduler=plateau",
    ],
)
def test_other_optimizers_and_schedulers_converge(choice):
    assert (
        run_job("train", "a", *TINY, *choice.split(), "trainer.max_epochs=5")["test"]["top1"] > 0.6
    )


def test_clipping_works_with_a_fused_optimizer_in_bf16():
    overrides = [
        "trainer.precision=bf16-mixed",
        "trainer.max_steps=1",
        "optimizer.weight_decay=0",
        "scheduler=constant",
    ]
    run_job("train", "initial", *TINY_SGD, *overrides, "optimizer.lr=0")
    run_job(
        "train",
        "clipped",
        *TINY_SGD,
        *overrides,
        "optimizer.lr=1",
        "trainer.gradient_clip_val=0.001",
    )
    before, after = (load_run_checkpoint(name)["state_dict"] for name in ("initial", "clipped"))
    update_norm = torch.cat([(after[key] - before[key]).flatten() for key in before]).norm()
    assert update_norm == pytest.approx(
        0.001 * 1.9, rel=0.01
    )  # Nesterov's first step is 1 + momentum


def test_compiled_run_resumes_in_eager_mode():
    run_job(
        "train",
        "a",
        *TINY,
        "compile=true",
        "trainer.max_epochs=1",
        env={"TORCHDYNAMO_DISABLE": "1"},
    )
    assert not any("_orig_mod" in key for key in load_run_checkpoint("a")["state_dict"])
    run_command("train", "resume=a", "compile=false", "trainer.max_epochs=2")
    assert read_result("a")["step"] == 20


def test_concurrent_runs_get_separate_directories_and_equal_weights():
    commands = [Command("train", *TINY, "trainer.max_steps=2") for _ in range(3)]
    assert [command.wait().exit_code for command in commands] == [0, 0, 0]
    first, second, _ = Path("outputs").iterdir()
    assert_same_weights(first, second)


def test_existing_run_directory_is_rejected_and_unmodified(digits_run):
    before = {file: file.read_bytes() for file in digits_run.rglob("[!.]*.*")}
    assert "resume=" in run_failing_command("train", *TINY, f"hydra.run.dir={digits_run}")
    assert before == {file: file.read_bytes() for file in digits_run.rglob("[!.]*.*")}


def test_test_labels_do_not_affect_checkpoint_selection():
    for root, names in (("x", ["red", "green", "blue"]), ("y", ["blue", "red", "green"])):
        write_image_dataset(f"{root}/train")
        write_image_dataset(
            f"{root}/test", 4, dict(zip(names, COLORS.values(), strict=True)), seed=1
        )
        run_job(
            "train",
            f"{root}_run",
            *TINY,
            "data=folder",
            f"data.root={root}",
            "data.batch_size=8",
            "trainer.max_epochs=6",
        )
    assert_same_weights("x_run", "y_run", name="best")
    assert read_result("x_run")["test"]["top1"] > 0.8 > 0.2 > read_result("y_run")["test"]["top1"]


@pytest.mark.parametrize(
    "batch_size", [28, 1000]
)  # For 29 images: a remainder of 1; a partial batch.
def test_incomplete_batches_train_with_batch_norm(batch_size):
    write_image_dataset("x", 10)
    Path("x/red/0.png").unlink()
    overrides = ["data=folder", "data.root=x", "data.val_fraction=0", "model.layers=[8,M,M,M,8]"]
    result = run_job("train", "a", *TINY, *overrides, f"data.batch_size={batch_size}")
    assert result["step"] == 2 and "val" not in result


def test_deeper_model_loads_shallower_weights_by_stage_and_position(digits_run):
    overrides = [
        "model.layers=[8,8,M,16,16]",
        f"weights={digits_run}",
        "optimizer.lr=0",
        "hydra.run.dir=a",
    ]
    output = run_command("train", *TINY, *overrides, "trainer.max_steps=1")
    assert "conv1_1 bn1_1 conv2_1 bn2_1 fc6 fc8\nNew: conv1_2 bn1_2 conv2_2 bn2_2" in output
    old, new = vgg_lab.load_model(digits_run), vgg_lab.load_model("a")
    torch.testing.assert_close(old.layers["conv2_1"].weight, new.layers["conv2_1"].weight)


@pytest.mark.parametrize(
    ("action", "expected_message"),
    [("write_nan", "diverged"), ("allocate", "trainer.accumulate_grad_batches")],
)
def test_failed_run_reports_the_cause_and_keeps_its_last_finite_checkpoint(
    action, expected_message
):
    assert expected_message in run_failing_command(
        "train", *TINY, *inject_fault(action, 14), "hydra.run.dir=a", env=make_fault_env("a")
    )
    assert read_result("a")["status"] == "failed" and load_run_checkpoint("a")["global_step"] == 10
    assert all(
        tensor.isfinite().all() for tensor in load_run_checkpoint("a")["state_dict"].values()
    )


@pytest.mark.parametrize(
    ("invalid_overrides", "expected_message"),
    [
        ("trainer.max_epoch=3", "Did you mean trainer.max_epochs?"),
        ("epochs=3", "Did you mean trainer.max_epochs?"),
        ("+epochs=3", "Did you mean trainer.max_epochs?"),
        ("+health.patiense=3", "Did you mean health.patience?"),
        ("--epochs 3", "'--epochs 3' is not of the form"),
        ("model=vgg61", "There is no model=vgg61"),
        ("model.layers=[8,X]", "'X' at position 2"),
        ("model.layers=[8,M,M,M,M]", "position 5"),
        ("model.hidden=[9000000,9000000]", "GB of memory"),
        ("data=folder", "data.root"),
        ("data=folder data.root=nowhere", "nowhere does not exist"),
        ("data=folder data.root=.", "no images"),
        ("data=folder data.root=my photos", "quotes"),
        ("data.batch_size=0", "data.batch_size=0"),
        ("trainer.devices=7", "does not divide among 7"),
        ("trainer.accelerator=gpu trainer.devices=99", "GPU"),
        ("trainer.sync_batchnorm=true", "sync_batchnorm works only on GPUs"),
        ("trainer.precision=fp8", "trainer.precision=fp8"),
        ("trainer.num_nodes=2", "torchrun"),
        ("optimizer.lr=-1", "optimizer"),
        ("+optimizer.beta=1", "beta"),
        ("compile=no", "true or false"),
        ("seed=0,1", "add -m"),
        ("weights=vgg61", "not a pretrained name"),
        ("model=from_weights model.layers=null", "Missing weights="),
        ("resume=nowhere", "not a run directory"),
        ("freeze=conv9_9", "freeze=conv9_9"),
        ("scheduler=plateau data.val_fraction=0", "needs validation"),
    ],
)
def test_invalid_override_prints_a_short_error_and_creates_no_directory(
    invalid_overrides, expected_message
):
    output = run_failing_command("train", *TINY, *invalid_overrides.split())
    assert expected_message in output and len(output.splitlines()) <= 4, output
    assert not list(Path().glob("outputs/*"))


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("seed: 3", "# @package _global_"),
        ("# @package _global_\nlable_smoothing: 0", "Did you mean label_smoothing?"),
        ("# @package _global_\nscheduler: cosine", "- override /scheduler: cosine"),
    ],
)
def test_invalid_experiment_file_is_rejected(text, expected_message):
    Path("custom/experiment").mkdir(parents=True)
    Path("custom/experiment/mine.yaml").write_text(text)
    assert expected_message in run_failing_command(
        "train", "--config-dir", "custom", "experiment=mine", *TINY
    )
    assert not list(Path().glob("outputs/*"))


def test_console_script_imports_a_callback_from_the_working_directory():
    Path("custom.py").write_text(
        "import lightning\nclass Hello(lightning.Callback):\n"
        "    def on_fit_end(self, *_): print('hello')\n"
    )
    assert "hello" in run_command("__main__", "train", *TINY, "+callbacks.a._target_=custom.Hello")


def test_run_resumes_after_an_unreadable_file_is_removed():
    write_image_dataset("x", 4)
    Path("x/red/truncated.png").write_bytes(Path("x/red/0.png").read_bytes()[:200])
    output = run_failing_command("train", *TINY, "data=folder", "data.root=x", "hydra.run.dir=s/a")
    assert "truncated.png" in output and "check_data" in output and "resume=s/a" in output
    assert "hydra.sweep.dir" in run_failing_command("train", "resume=s")
    Path("x/red/truncated.png").unlink()
    run_command("train", "resume=s/a")


@pytest.mark.parametrize("command_line", ["train --help", "train typo=1", "summary", "report ."])
def test_lightweight_commands_do_not_import_torch(command_line):
    command = [sys.executable, "-X", "importtime", "-m", *f"vgg_lab.{command_line}".split()]
    imports = subprocess.run(command, capture_output=True, text=True).stderr
    assert "vgg_lab.utils.errors" in imports and not re.search(r"\| +torch$", imports, re.MULTILINE)


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_examples(command):
    assert f"python -m vgg_lab.{command} " in run_command(command, "--help")


def test_help_matches_hydra_output():
    actual, expected = (
        run_command("train", *overrides, "--help") for overrides in ([], ["seed=0"])
    )
    assert actual.split() == expected.replace("base, ", "").split()


def test_summary_prints_the_published_costs_and_draws_the_model():
    output = run_command("summary", "model=vgg16", "data=imagenet", "picture=net.png")
    assert re.search(r"conv5_3 +512x14x14 +2,359,808 +462,422,016 +196", output)
    assert "138,357,544" in output and "15.47 G" in output and "527.8 MiB" in output
    assert [path.name for path in Path().iterdir()] == ["net.png"]
