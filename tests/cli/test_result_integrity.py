"""Reported scores are unbiased and current, and resuming loses no checkpoint."""

import shutil
from pathlib import Path

import pytest

from tests.support import (
    TINY,
    generate_image,
    load_run_checkpoint,
    read_csv_rows,
    read_result,
    run_command,
    run_failing_command,
    run_job,
    write_image_dataset,
)
from vgg_lab.runs.comparison import Comparison
from vgg_lab.runs.directory import RunDirectory

pytestmark = pytest.mark.usefixtures("skip_figures")

CALLBACKS = """
import shutil
from lightning import Callback

class ZeroLogits(Callback):
    '''Makes the third epoch the worst, and keeps the first epoch's last.ckpt.'''

    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == 1:
            shutil.copy("run/checkpoints/last.ckpt", "first_epoch.ckpt")

    def on_train_batch_end(self, trainer, module, *arguments):
        if trainer.current_epoch == 2:
            module.net.layers["fc8"].weight.data.zero_()
"""


@pytest.fixture(scope="module")
def collapsed_run(tmp_path_factory):
    """Return a directory with the run "run", whose best step is 20 and last step is 30."""
    directory = tmp_path_factory.mktemp("collapsed")
    (directory / "collapse.py").write_text(CALLBACKS)
    overrides = ["trainer.max_epochs=3", "+callbacks.zero._target_=collapse.ZeroLogits"]
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        run_job("train", "run", *TINY, *overrides, "+trainer.profiler=simple")
    return directory


def test_val_metrics_use_the_last_step_and_test_metrics_the_best(collapsed_run):
    result = read_result(collapsed_run / "run")
    curve = [top1 for _, top1 in RunDirectory(collapsed_run / "run").read_curves()["val/top1"]]
    assert (result["step"], result["best_step"]) == (30, 20)
    assert result["val"]["top1"] == pytest.approx(curve[-1], abs=1e-5) and curve[-1] < 0.2
    assert result["val_selected"]["top1"] == pytest.approx(max(curve), abs=1e-5)
    assert result["test"]["top1"] > 0.5
    rows = read_csv_rows(collapsed_run / "run/val_predictions.csv")
    correct_count = sum(row["label"] == row["true_label"] for row in rows)
    assert correct_count / len(rows) == result["val"]["top1"]
    log = (collapsed_run / "run/run.log").read_text()
    assert f"val   top-1 {result['val']['top1']:.2%}" in log and "best.ckpt holds step 20" in log


def test_report_shows_the_last_val_score_for_old_and_new_results(collapsed_run):
    for name in ("new", "old"):
        shutil.copytree(collapsed_run / "run", f"runs/{name}")
    result = read_result("runs/old")
    expected = result["val"]["top1"]
    result["val"] = result.pop("val_selected")
    RunDirectory(Path("runs/old")).write_result(result)
    means = [
        group.summarize_metric("val", "top1")[0] for group in Comparison([Path("runs")]).groups
    ]
    assert means == pytest.approx([expected] * 2, abs=1e-5)


def test_the_profiler_prints_its_report(collapsed_run):
    assert "FIT Profiler Report" in (collapsed_run / "run/run.log").read_text()


def test_resuming_never_overwrites_a_better_checkpoint(collapsed_run):
    shutil.copytree(collapsed_run, ".", dirs_exist_ok=True)
    directory = RunDirectory(Path("run"))
    directory.update_result(status="interrupted")
    best_bytes = directory.best_checkpoint.read_bytes()
    directory.last_checkpoint.unlink()
    assert "last.ckpt is missing" in run_failing_command("train", "resume=run")
    assert directory.best_checkpoint.read_bytes() == best_bytes

    shutil.copy("first_epoch.ckpt", directory.last_checkpoint)
    run_command("train", "resume=run", "trainer.max_steps=12")  # It beats step 10, but not step 20.
    assert (
        load_run_checkpoint("run", "best")["global_step"] == read_result("run")["best_step"] == 20
    )

    directory.best_checkpoint.unlink()
    assert "best.ckpt was missing" in run_command("train", "resume=run", "trainer.max_steps=12")
    assert load_run_checkpoint("run", "best")["global_step"] == 12


def test_a_sweep_rejects_jobs_whose_inputs_changed_and_never_averages_them():
    write_image_dataset("data/train", 4)
    write_image_dataset("data/val", 1, seed=1)
    source = "from torch import nn\nclass Gate(nn.Module):\n  def forward(self, x): return {}\n"
    Path("ideas.py").write_text(source.format("x"))
    sweep = [override for override in TINY if not override.startswith(("data=", "model.layers"))]
    sweep += "data=folder data.root=data data.num_workers=0 trainer.max_epochs=1".split()
    sweep += "model.layers=[4,G] +model.blocks.G._target_=ideas.Gate hydra.sweep.dir=s".split()
    run_command("train", "-m", *sweep, "seed=choice(0)")
    result = read_result("s/seed=0")

    Path("ideas.py").write_text(source.format("x * x.sigmoid()"))
    output = run_failing_command("train", "-m", *sweep, "seed=0,1")
    assert "changes to the source of your Python modules" in output
    assert read_result("s/seed=0") == result and read_result("s/seed=1")["status"] == "finished"
    comparison = Comparison([Path("s")])
    assert comparison.headings == ["(inputs.modules)"] and len(comparison.groups) == 2

    generate_image(99).save("data/val/red/0.png")
    assert "changes to the data" in run_failing_command("train", "-m", *sweep, "seed=choice(1)")


def test_summary_rejects_multirun():
    assert "summary does not take -m" in run_failing_command("summary", "-m", "model=vgg11,vgg16")
    assert not Path("outputs").exists()
