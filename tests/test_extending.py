"""The extensions in examples/my_research, run from a copy outside the checkout."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch

import vgg_lab
from tests.support import (
    Command,
    assert_same_weights,
    generate_image,
    inject_fault,
    load_run_checkpoint,
    make_fault_env,
    read_csv_rows,
    read_result,
    run_command,
    run_failing_command,
    run_job,
)
from vgg_lab.utils.errors import UserError

pytestmark = pytest.mark.usefixtures("skip_figures")

EXAMPLE = Path(__file__).parent.parent / "examples" / "my_research"
BASE_OVERRIDES = ["--config-dir", "conf", "trainer=cpu", "trainer.precision=32-true"]
SHORT = [*BASE_OVERRIDES, "data.image_size=8", "trainer.max_epochs=3"]


@pytest.fixture(autouse=True)
def copy_example_project(tmp_path):
    shutil.copytree(EXAMPLE, tmp_path, dirs_exist_ok=True)


@pytest.mark.parametrize(
    ("overrides", "min_top1"),
    [
        ("experiment=own_loss data.augment.mixup=0.2", 0.9),
        ("experiment=robust_accuracy", 0.9),
        ("experiment=own_step loss=focal scheduler=one_cycle", 0.9),
        ("experiment=own_optimizer", 0.9),
        ("experiment=transforms data.num_workers=0", 0.8),
        ("experiment=own_dataset data.image_size=16 data.batch_size=32", 0.9),
    ],
)
def test_example_experiment_reaches_its_accuracy(overrides, min_top1):
    result = run_job("train", "a", *SHORT, *overrides.split())["test"]
    assert result["top1"] > min_top1
    if "own_dataset" in overrides:
        evaluation = run_job("evaluate", "b", "--config-dir", "conf", "weights=a", "data=shapes")
        assert (
            evaluation["test"]["count"] + evaluation["left_out"] == 200
            and evaluation["test"]["top1"] > 0.9
        )


def test_custom_block_trains_and_loads_only_from_a_listed_module():
    result = run_job("train", "a", *SHORT, "experiment=squeeze_excite")
    assert result["test"]["top1"] > 0.95
    Path("my_ideas.py").write_text(f"open('imported', 'w')\n{Path('my_ideas.py').read_text()}")
    assert "'imports=[my_ideas]'" in run_failing_command("evaluate", "weights=a")
    assert not Path("imported").exists()
    evaluation = run_job("evaluate", "b", "weights=a", "imports=[my_ideas]", "trainer.precision=32")
    assert evaluation["test"]["loss"] == pytest.approx(result["test"]["loss"], abs=1e-4)
    output = run_command("summary", "--config-dir", "conf", "experiment=squeeze_excite")
    assert "se1_1" in output and f"{result['parameters']:,}" in output


def test_custom_model_supports_commands_that_need_no_named_layers():
    result = run_job("train", "a", *SHORT, "experiment=own_net", "trainer.max_epochs=6")
    assert result["test"]["top1"] > 0.8 and result["parameters"] == 448 + 2570
    weights = ["weights=a", "imports=[my_ideas]"]
    evaluation = run_job("evaluate", "b", *weights, "trainer.precision=32")
    assert evaluation["test"]["loss"] == pytest.approx(result["test"]["loss"], abs=1e-4)
    generate_image(0).save("x.png")
    assert run_job("predict", "c", *weights, "images=x.png", "protocol=multicrop")["count"] == 1
    assert "named layers" in run_failing_command("explain", *weights, "images=x.png")
    assert "named layers" in run_failing_command(
        "train", *SHORT, "experiment=own_net", "freeze=conv"
    )
    run_job("train", "d", *SHORT, "experiment=quickstart", "model=from_weights", *weights)
    assert read_result("d")["test"]["loss"] < result["test"]["loss"]


def test_custom_components_resume_exactly_on_two_ranks_with_workers():
    Path("conf/experiment/all.yaml").write_text(
        "# @package _global_\n"
        "defaults: [own_loss, transforms, squeeze_excite, override /data: shapes]\n"
    )
    overrides = [*SHORT, "experiment=all", "scheduler=one_cycle", "data.train.count=72"]
    overrides += [
        "data.test.count=8",
        "data.batch_size=16",
        "model.width=0.25",
        "trainer.devices=2",
    ]
    run_job("train", "uninterrupted", *overrides, "data.num_workers=0")
    fault_overrides = [
        *overrides,
        "data.num_workers=2",
        "checkpoint.minutes=0",
        *inject_fault("SIGKILL", 7),
    ]
    assert (
        Command("train", *fault_overrides, "hydra.run.dir=a", env=make_fault_env("a"))
        .wait()
        .exit_code
        == -9
    )
    assert load_run_checkpoint("a")["global_step"] == 6
    run_command("train", "resume=a")
    assert_same_weights("uninterrupted", "a")


def test_report_compares_a_custom_block_the_baseline_and_a_resnet():
    overrides = [
        "-m",
        *SHORT,
        "experiment=squeeze_excite,plain,resnet",
        "seed=0,1",
        "optimizer=sgd",
    ]
    run_command("train", *overrides, "trainer.max_steps=1", "hydra.sweep.dir=s")
    rows = {row["experiment"]: row for row in read_csv_rows("s/report.csv")}
    assert {row["runs"] for row in rows.values()} == {"2"}
    parameter_counts = {name: int(float(row["parameters"])) for name, row in rows.items()}
    assert (
        parameter_counts["squeeze_excite"] - parameter_counts["plain"] == 552
        and parameter_counts["resnet"] == 11_181_642
    )
    resnet = next(Path("s").glob("*resnet*seed=0"))
    assert vgg_lab.load_model(resnet)(torch.rand(2, 3, 8, 8)).shape == (2, 10)


def test_other_loggers_get_the_config_and_the_final_metrics():
    wandb = "+loggers.wandb={_target_:lightning.pytorch.loggers.WandbLogger,offline:true}"
    env = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(Path.cwd())}
    output = run_command("train", *SHORT, "experiment=logging", wandb, "hydra.run.dir=a", env=env)
    top1 = read_result("a")["test"]["top1"]
    assert f"My callback saw a test accuracy of {top1:.1%}" in output
    (directory,) = Path("logs/lightning_logs").iterdir()
    assert "optimizer.lr: auto" in (directory / "hparams.yaml").read_text()
    rows = read_csv_rows(directory / "metrics.csv")
    assert float(rows[-1]["final/test_top1"]) == top1 and any(row["train/loss"] for row in rows)
    (file,) = Path("wandb").glob("offline-run-*/*.wandb")
    for text in ("final/test_top1", json.dumps(top1), "optimizer.lr"):
        assert text.encode() in file.read_bytes()


def test_pruned_run_resumes_with_masks_and_loads_without_them():
    overrides = [*SHORT, "experiment=pruning"]
    result = run_job("train", "uninterrupted", *overrides)
    Command(
        "train",
        *overrides,
        *inject_fault("SIGTERM", 25),
        "hydra.run.dir=a",
        env=make_fault_env("a"),
    ).wait()
    run_command("train", "resume=a")
    assert_same_weights("uninterrupted", "a")
    sparsity = (vgg_lab.load_model("a").layers["conv2_1"].weight == 0).float().mean()
    assert sparsity == pytest.approx(1 - 0.8**3, abs=0.01)
    evaluation = run_job("evaluate", "b", "weights=a", "split=val", "trainer.precision=32")
    assert evaluation["test"]["loss"] == pytest.approx(result["val_selected"]["loss"], abs=1e-4)


def test_student_trains_on_the_distillation_loss_only(digits_run):
    overrides = [*SHORT, "experiment=student", f"teacher={digits_run}", "distillation.weight=1"]
    overrides += ["trainer.max_epochs=4"]
    assert (
        run_job("train", "a", *overrides, "data.image_size=12")["test"]["top1"] > 0.5
    )  # chance is 0.1
    student_keys = {f"net.{key}" for key in vgg_lab.load_model("a").state_dict()}
    assert load_run_checkpoint("a")["state_dict"].keys() == student_keys


@pytest.mark.parametrize(
    "block",
    [
        {"_target_": "os.mkdir", "path": "called"},
        {"_target_": "torch.nn.Sequential", "_args_": [{"_target_": "os.mkdir", "path": "called"}]},
        {"_target_": "torch.hub.load", "repo_or_dir": ".", "model": "called", "source": "local"},
        {"_target_": "torch.utils.model_dump.__main__.X"},
    ],
)
def test_checkpoint_instantiates_only_module_subclasses(digits_run, block):
    checkpoint = load_run_checkpoint(digits_run)
    checkpoint["vgg_lab"]["architecture"] |= {"layers": [8, "X"], "blocks": {"X": block}}
    torch.save(checkpoint, "x.ckpt")
    with pytest.raises(UserError, match=r"not a subclass of torch\.nn\.Module|never allowed"):
        vgg_lab.load_model("x.ckpt")
    assert not Path("called").exists()


def test_command_does_not_trust_transitively_imported_modules(digits_run):
    checkpoint, block = load_run_checkpoint(digits_run), {"_target_": "torchmetrics.MeanMetric"}
    checkpoint["vgg_lab"]["architecture"] |= {"layers": [8, "X"], "blocks": {"X": block}}
    torch.save(checkpoint, "x.ckpt")
    assert "imports=[torchmetrics]" in run_failing_command("evaluate", "weights=x.ckpt")


def test_run_resumes_with_numpy_scalars_and_a_second_checkpoint_callback():
    Path("schedulers.py").write_text(
        "import numpy, torch\n"
        "def cosine(optimizer, warmup=2):\n"
        "    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: numpy.cos(n / warmup))\n"
    )
    callback_config = (
        "_target_:lightning.pytorch.callbacks.ModelCheckpoint,filename:best,save_last:true"
    )
    overrides = [
        "experiment=quickstart",
        "scheduler._target_=schedulers.cosine",
        "trainer.max_epochs=1",
    ]
    run_job(
        "train",
        "a",
        *SHORT,
        *overrides,
        f"+callbacks.custom={{{callback_config},save_weights_only:true}}",
    )
    run_command("train", "resume=a", "trainer.max_epochs=2")
    learning_rates = [
        row["value"] for row in read_csv_rows("a/curves.csv") if "learning_rate" in row["metric"]
    ]
    assert float(learning_rates[-1]) == pytest.approx(0.1 * math.cos(0.5), rel=1e-4)
    assert Path("a/callback_checkpoints/best.ckpt").exists()


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ("+callbacks.t._target_=lightning.pytorch.callbacks.Timer", "trainer.max_time"),
        ("+trainer.logger=false", "loggers.NAME"),
        ("scheduler=one_cycle +scheduler.interval=epoch", "TOTAL_STEPS"),
        ("loss._target_=torch.nn.MSELoss", "one value for each image"),
    ],
)
def test_incompatible_component_fails_with_an_explanation(overrides, expected_message):
    assert expected_message in run_failing_command(
        "train", *SHORT, "experiment=quickstart", *overrides.split()
    )
