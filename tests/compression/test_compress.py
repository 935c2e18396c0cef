import shutil
from pathlib import Path

import pytest
import torch

import vgg_lab
from tests.support import (
    Command,
    assert_same_weights,
    inject_fault,
    load_run_checkpoint,
    make_fault_env,
    read_result,
    run_command,
    run_failing_command,
    run_job,
)
from vgg_lab.config.composition import get_group_defaults
from vgg_lab.launch.inherited_data import inherit_data_config
from vgg_lab.utils.errors import UserError

CPU = ["trainer=cpu", "trainer.precision=32-true"]


def rank_by_index(channels):
    return -torch.arange(len(channels.weight))


def test_a_compressed_run_can_be_resumed_exported_and_compressed(digits_run):
    arguments = ["experiment=compress", f"weights={digits_run}", "speedup=2", *CPU]
    arguments += ["trainer.max_epochs=2", *inject_fault("SIGTERM", 14)]
    output = run_command("train", *arguments, "hydra.run.dir=small")
    compressed, original = read_result("small"), read_result(digits_run)
    assert compressed["multiply_adds"] <= original["multiply_adds"] / 2
    assert compressed["test"]["top1"] > 0.6
    assert compressed["compression"]["original"]["test_top1"] == original["test"]["top1"]
    layers = ",".join(map(str, vgg_lab.load_model("small").architecture.layers))
    assert f"'model.layers=[{layers}]'" in output and "latency" in output
    assert compressed["data_fingerprint"] == original["data_fingerprint"]

    assert (
        Command("train", *arguments, "hydra.run.dir=resumed", env=make_fault_env("resumed"))
        .wait()
        .exit_code
    )
    run_command("train", "resume=resumed")
    assert_same_weights("small", "resumed")
    assert run_job("export", "int8", "weights=small", "int8=true")["comparison"]["agreement"] > 0.9

    sweep_arguments = [
        "experiment=compress",
        "weights=small",
        "speedup=1.5,3",
        "trainer.max_epochs=1",
        *CPU,
    ]
    sweep_arguments += [f"ranking._target_={__name__}.rank_by_index", "trainer.devices=2"]
    output = run_command("train", "-m", *sweep_arguments, "hydra.sweep.dir=sweep")
    assert "multiply_adds" in output and Path("sweep/report_cost.png").exists()
    for result_file in Path("sweep").glob("*/result.json"):
        assert read_result(result_file.parent)["multiply_adds"] <= compressed["multiply_adds"] / 1.5
        assert load_run_checkpoint(result_file.parent)["vgg_lab"]["data"]["record"]


def test_the_data_config_is_inherited_unless_overridden(image_run, image_directory):
    data = get_group_defaults("data", "from_weights")
    config = {"weights": str(image_run / "checkpoints" / "best.ckpt"), "data": data}
    config["choices"] = {"data": "from_weights"}
    inherited = inherit_data_config(config, [])
    assert inherited["root"] == str(image_directory)
    assert inherited["batch_size"] == 32
    assert inherited["image_size"] is None
    assert inherited["val_fraction"] == 0.2 and inherited["augment"]["flip"]
    data["root"] = "moved"
    inherited = inherit_data_config(config, ["data.batch_size", "data.augment.flip"])
    assert inherited["root"] == "moved"
    assert inherited["batch_size"] == 128
    assert inherited["augment"]["flip"] is False
    shutil.copy(config["weights"], "standalone.ckpt")
    with pytest.raises(UserError, match="name the data too"):
        inherit_data_config(config | {"weights": "standalone.ckpt"}, [])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "speedup=12 go together"),
        ("speedup=2 model.width=0.5", "takes model.*"),
        ("speedup=2 data.augment.mixup=1", "distillation.cache=false"),
        ("speedup=2 data=digits", "Fine-tune the model first"),
    ],
)
def test_incompatible_overrides_are_rejected(image_run, arguments, message):
    assert message in run_failing_command(
        "train", "experiment=compress", f"weights={image_run}", *arguments.split()
    )
