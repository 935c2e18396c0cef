"""Changing any config key of any command must have an effect, or fail with an error naming it."""

import json
import re
import shutil
from pathlib import Path

import psutil
import pytest
import torch
from lightning import Callback

from tests.support import (
    Command,
    build_small_model,
    generate_image,
    save_model,
    write_image_dataset,
)
from vgg_lab.cli.help import get_default_config
from vgg_lab.config.commands import SCHEMAS
from vgg_lab.runs.directory import flatten_dict

pytestmark = pytest.mark.usefixtures("skip_figures")

BASE_OVERRIDES = {
    "train": "data=folder data.root=x data.image_size=8 data.batch_size=4 model.layers=[4,M,4] "
    "model.hidden=[8] trainer.max_epochs=3 trainer.precision=32 data.augment.area=[0.5,1] "
    f"+callbacks.record._target_={__name__}.RecordTrainerState",
    "evaluate": "weights=net data.root=x trainer.precision=32",
    "predict": "weights=net images=x/test trainer.precision=32",
    "export": "weights=net format=torchvision",
    "features": "weights=net images=x/test layers=relu1_1 trainer.precision=32",
    "summary": "model=vgg11_bn",
    "check_data": "data.root=y data.image_size=16",
    "explain": "weights=net images=a.png trainer.precision=32",
    "stylize": "weights=net content=a.png style=b.png size=16 steps=2 trainer.precision=32",
    "dream": "weights=net images=a.png size=32 steps=1 trainer.precision=32",
    "doctor": "",
}
# A non-default value for each key. Overrides after "with" also apply to the baseline run.
CHANGES = """
seed=1 | weights=other | preprocessing=caffe | imports=[missing] | resume=missing
freeze=conv1_1 | trunk_lr_scale=0.5 | label_smoothing=0.3 | balance_classes=true | teacher=net
distillation.weight=0.9 with teacher=net | distillation.temperature=1 with teacher=net
early_stopping=1 with optimizer.lr=0 model.batch_norm=false | ema=0.5 | compile=true
localization={per_class:false} | objective=loss | checkpoint.minutes=0 | health.patience=7
checkpoint.select=last with optimizer.lr=0 model.batch_norm=false
model.batch_norm=false | model.width=2 | model.activation=gelu | model.pool=avg | model.hidden=[]
model.dropout=0.2 | model.init=glorot | model.layers=[4,M]
data.source=imagenet | data.root=z | data.batch_size=2 | data.num_workers=1 | data.val_fraction=0.5
data.image_size=48
data.resize=256 with data.augment.area=null | data.resize_mode=pad
data.mean=[0,0,0] | data.std=[1,1,1] | data.white_level=4095
data.image_column=1 | data.label_column=2 | data.split_column=3 | data.image_folder=images
data.label_pattern='([0-9])' | data.transforms=[{_target_:torchvision.transforms.v2.RandomInvert}]
data.augment.scale=[100,120] | data.augment.area=[0.1,0.2] | data.augment.shift=3
data.augment.flip=false | data.augment.color=0.5 | data.augment.cutout=4 | data.augment.mixup=1
data.augment.cutmix=1 | data.augment.views=1 | data.augment.trivial=true
loss._target_=vgg_lab.training.losses.FocalLoss | optimizer._target_=torch.optim.SGD
optimizer.lr=0.01 | optimizer.momentum=0.1 | optimizer.weight_decay=0.5
scheduler._target_=vgg_lab.training.schedules.Cosine | scheduler.warmup=0.5
trainer.accelerator=gpu | trainer.devices=2 | trainer.num_nodes=2 | trainer.precision=bf16
trainer.strategy=ddp_find_unused_parameters_true | trainer.max_epochs=1 | trainer.max_steps=1
trainer.max_time=0.0001 | trainer.accumulate_grad_batches=2 | trainer.gradient_clip_val=0.001
trainer.sync_batchnorm=true | trainer.deterministic=true | trainer.limit_train_batches=1
trainer.limit_val_batches=0 | trainer.limit_test_batches=1 | trainer.log_every_n_steps=1
trainer.fast_dev_run=true
split=train | protocol=dense | scales=[20] | limit=2 | images=b.png | format=pt2 | int8=true
layers=pool1 | pool=max | descriptor=average | svm=true | classes=3 | picture=out/net.png
label=green | layer=conv1_1 | content=b.png | style=a.png | size=24 | steps=3 | strength=9
keep_colors=true | content_layer=relu1_1 | style_layers=[relu1_1] | filter=1 | octaves=1
progressive_resizing=[0.5,1] with model.pool=avg | repeat_hard_images=true
callbacks.health_check._target_=lightning.Callback
callbacks.run_progress._target_=lightning.Callback
callbacks.image_logger._target_=lightning.Callback
task=regression | recall=0.9 | precision=0.9 | threshold=0.3 | pipeline=true
cuda_graphs=true | data.gpu_decoding=true
speedup=2 | distillation.cache=true with teacher=net
data.group_column=4 | data.group_pattern='([0-9])'
data.folds=3 with data.folds=2 data.fold=0 | data.fold=1 with data.folds=2 data.fold=0
"""
CHANGES = {
    change.strip().partition("=")[0]: change.strip().partition(" with ")[::2]
    for change in CHANGES.replace("\n", "|").strip("|").split("|")
}
# These change only the speed or the memory of these commands, which the outputs cannot show.
SPEED_ONLY = {
    "train": {"trainer.strategy"},  # on several GPUs
    "evaluate": {"data.batch_size", "data.num_workers"},
    "check_data": {"data.num_workers"},
}


class RecordTrainerState(Callback):
    """Records the trainer state that no output file of a run contains."""

    save_count = 0

    def on_save_checkpoint(self, trainer, module, checkpoint):
        self.save_count += 1

    def on_train_epoch_end(self, trainer, module):
        state = [
            self.save_count,
            len(psutil.Process().children()) if trainer.world_size == 1 else 0,
            torch.are_deterministic_algorithms_enabled(),
            "forward" in vars(module),  # it is compiled
            [(type(callback), getattr(callback, "patience", 0)) for callback in trainer.callbacks],
            trainer.callbacks[-1].best.get("score"),
        ]
        Path("out/trainer_state.txt").write_text(repr(state))


def collect_outputs(command, overrides):
    """Return the command's error output, or else its files without timestamps and the config."""
    shutil.rmtree("out", ignore_errors=True)
    directory_overrides = (
        [] if command == "summary" or "resume=missing" in overrides else ["hydra.run.dir=out"]
    )
    env = {"TORCHDYNAMO_DISABLE": "1", "CUDA_VISIBLE_DEVICES": ""}
    process = Command(command, *overrides, *directory_overrides, env=env).wait()
    assert "Traceback" not in process.output, process.output
    if process.exit_code:
        return process.output
    outputs = {"stdout": process.output} if command == "summary" else {}
    for file in Path("out").rglob("*.*"):
        if file.name == "result.json":
            result = json.loads(file.read_text())
            outputs[file.name] = {
                key: value
                for key, value in flatten_dict(result).items()
                if not re.search("command|started|second|git_commit|^inputs|^preprocessing", key)
            }
        elif file.name == "curves.csv":
            outputs[file.name] = [row for row in file.read_text().split() if "second" not in row]
        elif file.suffix in (".csv", ".png", ".npy", ".txt", ".pth", ".pt2"):
            outputs[file.name] = file.read_bytes()
    return outputs


@pytest.mark.parametrize("command", [name for name in SCHEMAS if BASE_OVERRIDES[name]])
def test_every_key_has_an_effect_or_is_rejected(command, image_run):
    for directory, count, seed in (("x/train", 4, 5), ("x/test", 3, 6), ("y", 3, 7), ("z", 4, 8)):
        write_image_dataset(directory, count, seed=seed)
    generate_image(99).save("x/train/red/one_more.png")
    generate_image(1).save("a.png")
    generate_image(2).save("b.png")
    shutil.copytree(image_run, "net")
    save_model(build_small_model([4, "M", 4]), "other")
    base_overrides, failures = BASE_OVERRIDES[command].split(), []
    baselines = {"": collect_outputs(command, base_overrides)}
    assert isinstance(baselines[""], dict) and baselines[""] == collect_outputs(
        command, base_overrides
    )
    for key in flatten_dict(get_default_config(command)).keys() - SPEED_ONLY.get(command, set()):
        change, prerequisites = CHANGES[key]
        if prerequisites not in baselines:
            baselines[prerequisites] = collect_outputs(
                command, [*base_overrides, *prerequisites.split()]
            )
        if isinstance(baselines[prerequisites], str):  # This command rejects the prerequisites.
            prerequisites = ""
        changed = collect_outputs(command, [*base_overrides, *prerequisites.split(), change])
        name, value = key.rpartition(".")[2], change.partition("=")[2].strip("[]")
        if isinstance(changed, str) and not any(
            fragment in changed.lower() for fragment in (name, value)
        ):
            failures.append(f"{change} is rejected without being named: {changed}")
        elif changed == baselines[prerequisites]:
            failures.append(f"{change} has no effect")
    assert not failures, "\n".join(failures)
