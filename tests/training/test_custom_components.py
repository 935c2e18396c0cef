"""The Python API with custom modules, schedulers and transforms, and with invalid input."""

import functools

import pytest
import torch
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import vgg_lab
from tests.support import build_small_model, write_image_dataset
from tests.training.test_classifier import build_trainer, make_sgd_factory
from vgg_lab.config.composition import get_group_defaults
from vgg_lab.data.randomness import generate_uniform_samples
from vgg_lab.data.transforms.augmentation import Augmentation
from vgg_lab.models.preprocessing import Preprocessing
from vgg_lab.models.wrapper import build_module_wrapper
from vgg_lab.training.distillation import Distillation
from vgg_lab.training.losses import FocalLoss
from vgg_lab.training.parameter_groups import build_parameter_groups
from vgg_lab.utils.errors import UserError

pytestmark = pytest.mark.filterwarnings("ignore")


def build_digits_datamodule(**options):
    return vgg_lab.ImageDataModule("digits", image_size=8, **options)


class UnusualBlock(nn.Module):
    """Has a non-persistent buffer, a lazy layer and a view that fails on channels-last input."""

    def __init__(self, width):
        super().__init__()
        self.register_buffer("two", torch.tensor(2.0), persistent=False)
        self.gain = nn.Parameter(torch.full((width, 1, 1), 0.5))
        self.conv, self.fc = nn.Conv2d(width, 2 * width, 3, 2, 1), nn.LazyLinear(1)

    def forward(self, feature_maps):
        feature_maps = self.conv(feature_maps * self.gain * self.two)
        return feature_maps + self.fc(feature_maps.view(len(feature_maps), -1))[:, :, None, None]


BLOCKS = {"Odd": {"_target_": f"{__name__}.UnusualBlock", "width": "CHANNELS"}}


def test_custom_block_keeps_its_initialization_and_loads_from_a_checkpoint():
    model = vgg_lab.build_model([8, "Odd", 8], 10, 8, hidden=[], blocks=BLOCKS)
    assert model.plan["odd1_1"].shape == (16, 4, 4) and model.plan["conv1_2"].total_stride == 2
    assert model.plan["odd1_1"].multiply_adds == 8 * 16 * 9 * 16 + 256
    assert model.layers["odd1_1"].gain.unique().tolist() == [0.5]
    kinds = {
        parameter: group["kind"]
        for group in build_parameter_groups(model)
        for parameter in group["params"]
    }
    assert kinds[model.layers["odd1_1"].fc.weight] == "matrices"
    trainer, images = build_trainer(max_steps=3), torch.rand(2, 3, 8, 8)
    trainer.fit(vgg_lab.Classifier(model), datamodule=build_digits_datamodule())
    trainer.save_checkpoint("x.ckpt")
    torch.testing.assert_close(vgg_lab.load_model("x.ckpt")(images), model.eval()(images))


@pytest.mark.parametrize("change", ["swap", "edit", "insert"])
def test_model_that_differs_from_its_spec_is_rejected(change):
    model = build_small_model()
    if change == "edit":
        model.layers["conv1_1"].dilation = (2, 2)
    else:
        model.layers["relu1_1" if change == "swap" else "extra"] = nn.Tanh()
    with pytest.raises(UserError, match="blocks="):
        vgg_lab.Classifier(model)


class HeadFirst(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.head = nn.Linear(4, num_classes)
        self.body = nn.Sequential(nn.Conv2d(3, 4, 1), nn.ReLU())

    def forward(self, images):
        return self.head(self.body(images).mean((2, 3)))


def test_wrapped_module_finds_its_last_layer_and_detects_modification():
    model = build_module_wrapper(
        {"_target_": f"{__name__}.HeadFirst"}, Preprocessing(8, 8), ["a", "b"]
    )
    assert model.get_last_layer_name() == "module.head"
    vgg_lab.Classifier(model)
    model.module.body[1] = nn.Identity()
    with pytest.raises(UserError, match="edited"):
        vgg_lab.Classifier(model)


def test_training_only_attributes_may_be_modified():
    model = build_small_model()
    model.layers["bn1_1"].momentum, model.layers["drop6"].p = 0.01, 0.2
    model.layers["relu1_1"].inplace = False
    assert vgg_lab.Classifier(model).net is model


@pytest.mark.parametrize("rescale", [lambda x: (x - 0.45) / 0.225, lambda x: x * 255])
def test_input_outside_the_unit_range_is_rejected(rescale):
    model, images = build_small_model(), rescale(torch.rand(4, 3, 16, 16))
    loader = DataLoader(TensorDataset(images, torch.zeros(4).long()), 2)
    for call in (
        lambda: model(images),
        lambda: vgg_lab.feature_trunk(model)(images),
        lambda: vgg_lab.PerceptualLoss("relu1_1", weights=model)(torch.rand(4, 3, 16, 16), images),
        lambda: build_trainer(max_epochs=1).fit(vgg_lab.Classifier(model), loader),
    ):
        with pytest.raises(UserError, match=r"values in \[0, 1\]"):
            call()
    data = build_digits_datamodule(transforms=[lambda image: rescale(image / 255)], num_workers=0)
    with pytest.raises(UserError, match="Normalize"):
        next(iter(data.train_dataloader()))


def test_mixup_training_accuracy_uses_the_dominant_label():
    data = vgg_lab.ImageDataModule(
        "folder", write_image_dataset("x", 40), image_size=16, batch_size=24, augment={"mixup": 0.4}
    )
    module = vgg_lab.Classifier(build_small_model(dropout=0))
    build_trainer(max_epochs=8).fit(module, datamodule=data)
    assert module.latest_metrics["val/top1"] == 1 and module.latest_metrics["train/top1"] > 0.85


def test_a_scheduler_from_configure_optimizers_is_not_overwritten():
    class CustomOptimizerClassifier(vgg_lab.Classifier):
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

    module = CustomOptimizerClassifier(build_small_model(classes=10, size=8))
    build_trainer(max_epochs=3, limit_train_batches=2).fit(
        module, datamodule=build_digits_datamodule()
    )
    assert module.latest_metrics["train/learning_rate"] == pytest.approx(0.025)


def test_lr_find_suggests_a_learning_rate_that_trains_an_unwrapped_module():
    torch.manual_seed(0)
    module = vgg_lab.Classifier(
        nn.Sequential(nn.Flatten(), nn.Linear(192, 10)), make_sgd_factory(1e-9)
    )
    trainer = build_trainer(max_epochs=8)
    lr_finder = Tuner(trainer).lr_find(
        module, datamodule=build_digits_datamodule(), min_lr=1e-5, num_training=40
    )
    assert (
        min(lr_finder.results["loss"]) < 0.9 * lr_finder.results["loss"][1]
        and 0.01 < module.lr <= 1
    )
    trainer.fit(module, datamodule=build_digits_datamodule())
    assert module.latest_metrics["val/top1"] > 0.8


def test_backbone_lr_scale_applies_with_torch_schedulers():
    model, initial = (build_small_model(classes=10, size=8) for _ in range(2))
    schedule = functools.partial(torch.optim.lr_scheduler.OneCycleLR, max_lr=0.1)
    module = vgg_lab.Classifier(model, make_sgd_factory(0.1), schedule, trunk_lr_scale=0)
    build_trainer(max_steps=5).fit(module, datamodule=build_digits_datamodule())
    assert torch.equal(model.layers["conv1_1"].weight, initial.layers["conv1_1"].weight)
    assert not torch.equal(model.layers["fc6"].weight, initial.layers["fc6"].weight)


def test_teacher_is_frozen_and_its_classes_are_matched_by_name():
    teacher = build_small_model(classes=10, size=8)
    teacher.class_names.reverse()
    images, distillation = torch.rand(4, 3, 8, 8), Distillation([teacher], weight=1)
    expected = teacher(images)
    module = vgg_lab.Classifier(
        build_small_model(classes=10, size=8, seed=1), distillation=distillation
    )
    build_trainer(max_steps=3).fit(module, datamodule=build_digits_datamodule())
    assert not distillation.teachers[0].training and torch.equal(teacher(images), expected)
    assert distillation(images, expected.flip(1), torch.zeros(4)).abs().max() < 1e-4
    assert distillation(images, expected, torch.zeros(4)).min() > 1e-2


def test_focal_loss_is_cross_entropy_times_the_modulating_factor():
    logits, labels = torch.randn(5, 3), torch.tensor([0, 1, 2, 0, 1])
    entropy = functional.cross_entropy(logits, labels, reduction="none")
    torch.testing.assert_close(FocalLoss(2)(logits, labels), (1 - (-entropy).exp()) ** 2 * entropy)
    soft_targets = torch.rand(5, 3).softmax(1)
    smoothed = functional.cross_entropy(logits, soft_targets, reduction="none", label_smoothing=0.1)
    torch.testing.assert_close(FocalLoss(0, 0.1)(logits, soft_targets), smoothed)


def test_transforms_differ_by_image_and_epoch_but_not_by_workers():
    def generate_noise(image):
        return torch.rand(3, 8, 8)

    def load_two_epochs(worker_count):
        loader = build_digits_datamodule(
            transforms=[generate_noise], num_workers=worker_count, batch_size=1000
        ).train_dataloader()
        return torch.cat([batch.images for _ in range(2) for batch in loader])

    in_process = load_two_epochs(0)
    assert (
        torch.equal(in_process, load_two_epochs(2))
        and len(in_process.flatten(1).unique(dim=0)) == 2000
    )


def test_a_transform_may_reuse_its_output_buffer():
    buffer = torch.empty(3, 8, 8, dtype=torch.uint8)

    def load_first_batch(transform):
        return next(iter(build_digits_datamodule(transforms=[transform]).train_dataloader())).images

    assert torch.equal(load_first_batch(buffer.copy_), load_first_batch(torch.clone))


def test_shift_moves_a_resized_crop_past_the_edge():
    samples = generate_uniform_samples(0, 0, torch.arange(500).numpy())
    for shift, expected_minimum in ((0, 0), (4, -4)):
        windows = Augmentation(area=[1, 1], shift=shift).sample_windows(samples, 32, 32, 32, 32)
        assert windows[:, :2].min() == pytest.approx(expected_minimum, abs=0.3)


def test_python_defaults_match_the_command_line():
    data = vgg_lab.ImageDataModule("folder", "x")
    assert data.batch_size == get_group_defaults("data", "folder")["batch_size"] == 32
    assert vgg_lab.ImageDataModule("imagenet", "x").batch_size == 256
