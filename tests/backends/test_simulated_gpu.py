"""Every experiment and command runs on the simulated GPU, and matches the CPU."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import vgg_lab
from tests.support import (
    COLORS,
    TINY,
    Command,
    assert_same_weights,
    build_small_model,
    inject_fault,
    make_fault_env,
    make_srun_environments,
    read_csv_rows,
    read_result,
    run_command,
    run_failing_command,
    run_job,
    save_model,
    write_image_dataset,
    write_voc_dataset,
)
from vgg_lab.cli import COMMANDS
from vgg_lab.utils.files import CONFIG_DIR

pytestmark = pytest.mark.usefixtures("skip_figures")

SIMULATED_GPU = {"SIMULATED_GPU": "1"}
ON_GPU = [*TINY, "trainer.accelerator=gpu"]
SHORT = "trainer.max_steps=2 data.batch_size=4 trainer.limit_test_batches=1".split()
SHORT += ["trainer.limit_val_batches=1"]
EXAMPLE_PROJECT = Path(__file__).parents[2] / "examples" / "my_research"


def compare_with_cpu_run(command, *overrides):
    """Run `command` in fp32 in the run directories cpu and gpu, and compare their outputs."""
    overrides = [*overrides, "trainer.precision=32-true"]
    result = run_job(command, "gpu", *overrides, env=SIMULATED_GPU)
    expected = run_job(command, "cpu", *overrides, "trainer.accelerator=cpu")
    assert "simulated GPU" in result["hardware"] and "cpu" in expected["hardware"]
    for split in {"val", "test"} & expected.keys():
        assert result[split]["loss"] == pytest.approx(expected[split]["loss"], rel=1e-3)
    if command == "train":
        assert_same_weights("cpu", "gpu", 1e-3)
        return result
    files = [file for file in Path("cpu").iterdir() if file.suffix in (".csv", ".npy", ".png")]
    assert files
    for file in files:
        assert_files_close(file, Path("gpu", file.name))
    return result


def assert_files_close(expected_file, actual_file):
    if expected_file.suffix == ".csv":
        for expected, actual in zip(
            read_csv_rows(expected_file), read_csv_rows(actual_file), strict=True
        ):
            for key in (key for key in expected if expected[key] != actual[key]):
                assert float(expected[key]) == pytest.approx(float(actual[key]), rel=1e-3, abs=1e-4)
    elif expected_file.suffix == ".npy":
        np.testing.assert_allclose(np.load(expected_file), np.load(actual_file), atol=1e-4)
    else:
        expected, actual = (
            np.asarray(Image.open(file), float) for file in (expected_file, actual_file)
        )
        assert np.abs(expected - actual).mean() < 0.5


EXPERIMENTS = sorted(file.stem for file in CONFIG_DIR.glob("experiment/*"))


def prepare_experiment(experiment):
    """Write an experiment's inputs, and return the overrides that make it small."""
    overrides = [f"experiment={experiment}", *SHORT]
    if experiment in ("finetune", "localize", "paper_384", "paper_jitter"):
        overrides.append(f"weights={save_model(build_small_model(), 'model.ckpt')}")
    elif experiment == "compress":
        overrides += [
            f"weights={save_model(build_small_model(classes=10), 'model.ckpt')}",
            "speedup=2",
        ]
    else:
        overrides.append("model.width=0.0625")
    if experiment == "localize":
        write_voc_dataset(Path("voc"), count=10)
        overrides.append("data.root=voc")
    elif experiment.startswith(("paper", "imagenet", "finetune")):
        write_image_dataset(
            "tree/train", 4, {"n01440764": COLORS["red"], "n01443537": COLORS["blue"]}
        )
        overrides += ["data.root=tree", "data.image_size=32"]
    elif experiment == "compress":  # Its teacher scores every training image.
        write_image_dataset("tree", 4, {str(digit): (20 * digit,) * 3 for digit in range(10)})
        overrides += ["data=folder", "data.root=tree"]
    else:
        overrides.append("data=digits")
    return overrides


@pytest.mark.parametrize("experiment", EXPERIMENTS)
def test_every_experiment_trains_as_on_the_cpu(experiment):
    assert compare_with_cpu_run("train", *prepare_experiment(experiment))["step"] == 2
    assert vgg_lab.load_model("gpu").class_names


@pytest.mark.parametrize("experiment", EXPERIMENTS)
def test_replayed_run_equals_eager_run_for_every_experiment(experiment):
    has_resizing = experiment in ("cifar10_speedrun", "cifar10_95", "cifar100_small")
    overrides = [*prepare_experiment(experiment), f"trainer.max_steps={12 if has_resizing else 5}"]
    overrides += ["trainer.max_epochs=-1", "trainer.limit_test_batches=0"]
    if not experiment.startswith("paper"):  # whose scheduler needs validation
        overrides.append("trainer.limit_val_batches=0")
    output = run_command(
        "train", *overrides, "cuda_graphs=true", "hydra.run.dir=graphs", env=SIMULATED_GPU
    )
    assert "A CUDA graph replays the training step" in output
    run_job("train", "eager", *overrides, "cuda_graphs=false", env=SIMULATED_GPU)
    assert_same_weights("graphs", "eager")


@pytest.mark.parametrize(
    "overrides",
    [
        "experiment=squeeze_excite +module._target_=my_ideas.ConfidencePenalty teacher=TEACHER "
        "loss._target_=my_ideas.poly_loss data.augment.mixup=1 balance_classes=true ema=0.9",
        "experiment=own_net data=shapes scheduler=one_cycle optimizer=sgd "
        "trainer.gradient_clip_val=0.1",
        "experiment=pruning model.batch_norm=false model.init=he trainer.limit_train_batches=1",
        "experiment=transforms model=timm model.name=test_resnet",
    ],
    ids=lambda overrides: overrides.split()[0],
)
def test_custom_components_train_as_on_the_cpu(overrides, digits_run):
    overrides = overrides.replace("TEACHER", str(digits_run)).split()
    shutil.copytree(EXAMPLE_PROJECT, ".", dirs_exist_ok=True)
    compare_with_cpu_run("train", "--config-dir=conf", *overrides, *SHORT)


OTHER_COMMANDS = [
    "evaluate data=folder data.root=x protocol=both",
    "predict images=x",
    "features images=x layers=[conv1_1,fc6]",
    "explain images=x/red/0.png",
    "dream images=x/red/0.png size=24 steps=2",
    "stylize content=x/red/0.png style=x/blue/0.png size=24 steps=3",
]


@pytest.mark.parametrize(
    "command_line", OTHER_COMMANDS, ids=lambda command_line: command_line.split()[0]
)
def test_every_command_matches_the_cpu(command_line):
    write_image_dataset("x", 2)
    model = build_small_model()
    model.class_names = list(COLORS)
    compare_with_cpu_run(*command_line.split(), f"weights={save_model(model, 'model.ckpt')}")


def test_cpu_only_commands_do_not_use_the_gpu(digits_run):
    remaining = COMMANDS.keys() - {command_line.split()[0] for command_line in OTHER_COMMANDS}
    assert remaining == {"train", "doctor", "export", "check_data", "summary", "report"}
    exported = run_job("export", "a", f"weights={digits_run}", "format=pt2", env=SIMULATED_GPU)
    assert "cpu" in exported["hardware"]
    assert run_job("check_data", "b", "data=digits", env=SIMULATED_GPU)["status"] == "finished"


def test_trivial_augment_trains_as_on_the_cpu():
    compare_with_cpu_run(
        "train", "experiment=quickstart", *SHORT, "data.batch_size=128", "data.augment.trivial=true"
    )


def test_predicted_boxes_match_the_cpu():
    write_voc_dataset(Path("voc"), count=10)
    weights = f"weights={save_model(build_small_model(), 'model.ckpt')}"
    trained = run_job(
        "train", "a", "experiment=localize", weights, "data.root=voc", *SHORT, env=SIMULATED_GPU
    )
    assert trained["precision"] == "bf16-mixed"
    compare_with_cpu_run("predict", "weights=a", "images=voc/JPEGImages/0.png", "protocol=dense")


def test_an_interrupted_run_resumes_exactly_in_fp16():
    env = SIMULATED_GPU | {"SIMULATED_GPU_GENERATION": "7"}
    overrides = [*ON_GPU, "trainer.precision=auto", "ema=0.9", "trainer.limit_train_batches=4"]
    overrides += inject_fault("SIGTERM", 6)
    result = run_job("train", "uninterrupted", *overrides, env=env)
    assert result["precision"] == "16-mixed" and result["test"]["top1"] > 0.3
    assert (
        Command("train", *overrides, "hydra.run.dir=resumed", env=env | make_fault_env("resumed"))
        .wait()
        .exit_code
        == 143
    )
    run_command("train", "resume=resumed", env=env)
    assert_same_weights("uninterrupted", "resumed")


def test_eager_vgg19_step_launches_few_operations_and_never_synchronizes():
    overrides = "model=vgg19 model.width=0.0625 data=digits data.batch_size=2 trainer.max_steps=7"
    overrides += " trainer.limit_val_batches=0 trainer.limit_test_batches=0 trainer.precision=32"
    overrides += " +callbacks.count._target_=tests.simulated_gpu.CountOneStep cuda_graphs=false"
    counts = []
    for directory, extra_overrides in (("without_ema", []), ("with_ema", ["ema=0.99"])):
        run_job("train", directory, *overrides.split(), *extra_overrides, env=SIMULATED_GPU)
        counts.append(json.loads(Path("counts.json").read_text()))
    without_ema, with_ema = counts
    assert 100 < without_ema["operations"] <= 300 and without_ema["waits"] == with_ema["waits"] == 0
    assert 0 < with_ema["operations"] - without_ema["operations"] <= 10


def test_doctor_reports_only_the_model_that_uses_a_faulty_kernel():
    output = run_failing_command("doctor", env=SIMULATED_GPU | {"SIMULATED_GPU_FAULT": "sigmoid"})
    assert f"torch {torch.__version__.partition('+')[0]}" in output and "crops a second" in output
    assert "simulated GPU, bf16-mixed" in output and output.count("\nok ") == 4
    assert output.count("CUDA graph agrees") >= 4
    assert "FAILED speedrun" in output and "site-packages" not in output


def test_srun_single_gpu_tasks_match_a_cpu_run():
    overrides = [*ON_GPU, "model.batch_norm=false", "model.dropout=0", "trainer.max_steps=3"]
    run_job("train", "cpu", *overrides, "trainer.accelerator=cpu")
    tasks = [
        Command("train", *overrides, "hydra.run.dir=gpu", env=SIMULATED_GPU | task)
        for task in make_srun_environments(2)
    ]
    assert [task.wait().exit_code for task in tasks] == [0, 0], tasks[0].output
    assert read_result("gpu")["hardware"].startswith("2 x simulated GPU")
    assert_same_weights("cpu", "gpu", 1e-4)
