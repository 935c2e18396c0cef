import pytest
import torch
from lightning import Callback, Trainer

import vgg_lab
from tests.support import TINY, build_small_model, read_csv_rows, run_failing_command, run_job
from vgg_lab.training.learning_rate import compute_auto_lr
from vgg_lab.training.schedules import Schedule

pytestmark = pytest.mark.usefixtures("skip_figures")

# A run of 4,000 steps, which stops after the first.
LONG_RUN = [*TINY, "trainer.max_epochs=400", f"+callbacks.stop._target_={__name__}.StopEarly"]


class StopEarly(Callback):
    def on_train_batch_end(self, trainer, *args):
        trainer.should_stop = True


def test_quadrupling_the_steps_halves_the_learning_rate():
    step_counts = 10, 1000, 4000, 16_000, float("inf")
    assert list(map(compute_auto_lr, step_counts)) == pytest.approx([0.1, 0.1, 0.05, 0.025, 0.1])


@pytest.mark.parametrize(
    ("overrides", "expected_lr"),
    [
        ("scheduler=constant", 0.05),
        ("scheduler=constant optimizer.lr=0.1", 0.1),
        ("scheduler=constant optimizer._target_=torch.optim.SGD", 0.1),
        ("scheduler=one_cycle", 0.05 / 25),  # OneCycleLR's initial learning rate
    ],
)
def test_only_the_default_muon_learning_rate_depends_on_total_steps(overrides, expected_lr):
    run_job("train", "a", *LONG_RUN, *overrides.split())
    (point,) = (
        row for row in read_csv_rows("a/curves.csv") if row["metric"] == "train/learning_rate"
    )
    assert float(point["value"]) == pytest.approx(expected_lr)


def test_python_api_has_the_same_default_learning_rate():
    module = vgg_lab.Classifier(build_small_model(), schedule=Schedule())
    trainer_options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = Trainer(accelerator="cpu", max_steps=4000, callbacks=StopEarly(), **trainer_options)
    trainer.fit(module, torch.utils.data.DataLoader([(torch.rand(3, 16, 16), 0)] * 4, 4))
    assert trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(0.05)


def test_other_optimizers_reject_auto():
    assert "for optimizer=muon" in run_failing_command(
        "train", *TINY, "optimizer=sgd", "optimizer.lr=auto"
    )
