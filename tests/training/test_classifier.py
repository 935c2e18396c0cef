import functools
import math

import lightning
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import vgg_lab
from tests.support import build_small_model, write_image_dataset
from vgg_lab.backends.cpu import winograd
from vgg_lab.callbacks.health_check import HealthCheck
from vgg_lab.models.factory import list_model_names
from vgg_lab.training import classifier
from vgg_lab.training.schedules import Cosine, Linear, Plateau, Schedule, Step
from vgg_lab.utils.errors import TrainingStalledError, UserError

pytestmark = pytest.mark.filterwarnings("ignore")


def build_trainer(**options):
    defaults = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return lightning.Trainer(
        accelerator="cpu", **defaults | {"enable_checkpointing": False} | options
    )


def make_sgd_factory(lr):
    return functools.partial(torch.optim.SGD, lr=lr, momentum=0.9)


def test_default_trainer_checkpoint_loads_as_a_model():
    data = vgg_lab.ImageDataModule("folder", write_image_dataset("x"), image_size=16, batch_size=8)
    module = vgg_lab.Classifier(build_small_model())
    trainer = build_trainer(max_epochs=4, enable_checkpointing=True)
    trainer.fit(module, datamodule=data)
    model = vgg_lab.load_model(trainer.checkpoint_callback.best_model_path)
    images = torch.rand(2, 3, 16, 16)
    assert model.class_names == ["blue", "green", "red"] and not model.training
    torch.testing.assert_close(model(images), module.net.eval()(images), atol=1e-4, rtol=1e-4)
    with pytest.raises(UserError, match="num_classes=3"):
        build_trainer(max_epochs=1).fit(
            vgg_lab.Classifier(build_small_model(classes=5)), datamodule=data
        )


@pytest.mark.parametrize("name", list_model_names())
def test_every_model_converges_with_the_defaults(name):
    torch.manual_seed(0)
    module = vgg_lab.Classifier(vgg_lab.build_model(name, 10, 32, width=0.125))
    build_trainer(max_epochs=1).fit(
        module, datamodule=vgg_lab.ImageDataModule("digits", batch_size=16)
    )
    assert module.latest_metrics["val/top1"] > 0.3


def test_winograd_convolutions_reach_the_same_accuracy(monkeypatch):
    def compute_val_top1():
        module = vgg_lab.Classifier(build_small_model([48, 48, "M", 48], 10, 8))
        data = vgg_lab.ImageDataModule("digits", image_size=8)
        build_trainer(max_epochs=8).fit(
            module, datamodule=data
        )  # Earlier epochs vary with rounding.
        return module.latest_metrics["val/top1"]

    winograd_top1 = compute_val_top1()
    monkeypatch.setattr(winograd, "_should_use_winograd", lambda *arguments: False)
    assert winograd_top1 == pytest.approx(compute_val_top1(), abs=0.03) and winograd_top1 > 0.93


def test_constant_prediction_scores_the_majority_class_frequency():
    model = build_small_model(classes=2)
    model.layers["fc8"].weight.data.zero_()
    model.layers["fc8"].bias.data = torch.tensor([1.0, 0.0])
    loader = DataLoader(
        TensorDataset(torch.rand(100, 3, 16, 16), (torch.arange(100) < 10).long()), 32
    )
    (metrics,) = build_trainer().test(vgg_lab.Classifier(model), loader, verbose=False)
    assert (metrics["test/top1"], metrics["test/top5"]) == pytest.approx((0.9, 1.0))


def test_balanced_classes_have_equal_total_weight():
    write_image_dataset("x", 18, {"common": (99, 99, 99)})
    write_image_dataset("x", 2, {"rare": (99, 99, 98)})
    module = vgg_lab.Classifier(build_small_model(classes=2), balance_classes=True)
    data = vgg_lab.ImageDataModule("folder", "x", image_size=16, val_fraction=0)
    build_trainer(max_epochs=1).fit(module, datamodule=data)
    assert (module.class_weights * torch.tensor([18, 2])).tolist() == pytest.approx([10, 10])


def fit_with_frozen_layer(image_directory, **options):
    model, outputs = build_small_model(), []
    model.layers["conv1_1"].register_forward_hook(lambda _, inputs, output: outputs.append(output))
    augment = {"area": [0.5, 1], "flip": "alternate", "color": 0.1, "views": 2}
    data = vgg_lab.ImageDataModule(
        "folder", image_directory, image_size=16, batch_size=10, augment=augment
    )
    build_trainer(max_epochs=5, num_sanity_val_steps=0).fit(
        vgg_lab.Classifier(model, make_sgd_factory(0.01), freeze="conv1_1", **options),
        datamodule=data,
    )
    return model, outputs


def test_frozen_layers_are_cached_and_unchanged(image_directory, monkeypatch):
    cached, outputs = fit_with_frozen_layer(image_directory)
    assert sum(map(len, outputs)) == 2 * 30 + 6
    monkeypatch.setattr(classifier, "store_features", lambda *arguments: None)
    uncached, outputs = fit_with_frozen_layer(image_directory)
    assert sum(map(len, outputs)) == 5 * 36 and not any(output.requires_grad for output in outputs)
    torch.testing.assert_close(cached.state_dict(), uncached.state_dict(), atol=1e-4, rtol=1e-4)
    initial = build_small_model()
    torch.testing.assert_close(
        uncached.layers["bn1_1"].state_dict(), initial.layers["bn1_1"].state_dict()
    )
    assert not torch.equal(
        uncached.layers["bn2_1"].running_mean, initial.layers["bn2_1"].running_mean
    )


def test_backbone_learning_rate_is_scaled_separately(image_directory):
    model, _ = fit_with_frozen_layer(image_directory, trunk_lr_scale=0)
    assert torch.equal(model.layers["conv2_1"].weight, build_small_model().layers["conv2_1"].weight)
    assert not torch.equal(model.layers["fc6"].weight, build_small_model().layers["fc6"].weight)


def fit_with_health_check(model, labels, lr, step_count=200):
    torch.manual_seed(0)
    images = torch.rand(len(model.class_names), 3, 8, 8)[labels] + 0.1 * torch.rand(
        len(labels), 3, 8, 8
    )
    module = vgg_lab.Classifier(model, make_sgd_factory(lr), Schedule())
    trainer = build_trainer(
        max_steps=step_count, callbacks=[HealthCheck(patience=100)], log_every_n_steps=25
    )
    trainer.fit(module, DataLoader(TensorDataset(images, labels), 16, shuffle=True))
    return module


def test_dead_units_stop_the_run_and_are_named():
    model = build_small_model(size=8, batch_norm=False)
    model.layers["conv2_1"].bias.data.fill_(-100)
    with pytest.raises(
        TrainingStalledError,
        match=r"(?s)guessing gives 1.0986.*100% of the units of relu2_1 are dead.*Try",
    ):
        fit_with_health_check(model, torch.arange(320) % 3, 0.01)


def test_vanishing_activations_stop_the_run():
    model = vgg_lab.build_model([8] * 8, 3, 8, hidden=[], batch_norm=False, init="paper")
    with pytest.raises(TrainingStalledError, match=r"(?s)give the same output.*weakest gradient"):
        fit_with_health_check(model, torch.arange(320) % 3, 0.001)


@pytest.mark.parametrize(
    "labels", [torch.arange(4000) % 1000, (torch.arange(4000) < 20).long()], ids=["1000", "skewed"]
)
def test_slowly_converging_run_passes_the_health_check(labels):
    model = vgg_lab.build_model(
        [8, "M", 8], int(labels.max()) + 1, 8, hidden=[16], batch_norm=False
    )
    assert fit_with_health_check(model, labels, 0.001, step_count=300).global_step == 300


def test_schedules_compute_the_expected_factors():
    assert [Linear(0.2).factor(step, 10, 5) for step in (0, 1, 2, 6, 9)] == [0.5, 1, 1, 0.5, 0.125]
    assert Cosine().factor(25, 100, 5) == pytest.approx((1 + math.sqrt(0.5)) / 2)
    assert [Step(0, [1, 2], 0.5).factor(step, 99, 5) for step in (4, 5, 10)] == [1, 0.5, 0.25]
    plateau, factors = Plateau(patience=2, gamma=0.5, drops=2), []
    for compute_val_top1 in (1, 2, 2, 1, 3, 3, 3, 3, 3):
        plateau.observe(compute_val_top1)
        factors.append(plateau.factor(0, 99, 5))
    assert factors == [1, 1, 1, 0.5, 0.5, 0.5, 0.25, 0.25, 0.25]


def test_predict_takes_the_datamodule_and_any_loader():
    data = vgg_lab.ImageDataModule("digits", image_size=8)
    module = vgg_lab.Classifier(build_small_model(classes=10, size=8))
    images, labels = (torch.cat(tensors) for tensors in zip(*data.test_dataloader(), strict=True))
    expected = module.eval().net(images)
    for source in (data, DataLoader(TensorDataset(images, labels), 50), DataLoader(images, 50)):
        torch.testing.assert_close(torch.cat(build_trainer().predict(module, source)), expected)


def test_api_misuse_errors_name_the_expected_argument():
    model = build_small_model()
    with pytest.raises(UserError, match="partial"):
        vgg_lab.Classifier(model, torch.optim.SGD(model.parameters()))
    with pytest.raises(UserError, match="Cosine"):
        vgg_lab.Classifier(model, schedule="cosine")
    torch.save(model.state_dict(), "bare.pth")
    with pytest.raises(UserError, match="save_checkpoint"):
        vgg_lab.load_model("bare.pth")
