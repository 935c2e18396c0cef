"""No command overwrites or deletes a file that it did not write."""

from pathlib import Path

import pytest

from tests.support import (
    TINY,
    generate_image,
    read_csv_rows,
    run_command,
    run_failing_command,
    run_job,
)
from vgg_lab.runs.directory import RunDirectory


def write_user_files(*names):
    """Write the files `names`, and return a function that checks that they are unmodified."""
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(f"user data {name}")
    return lambda: all(Path(name).read_bytes() == f"user data {name}".encode() for name in names)


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("check_data", "classes.csv"),
        ("train", "curves.png"),
        ("evaluate", "per_class.csv"),
        ("predict", "predictions.csv"),
        ("export", "model.onnx"),
        ("features", "relu6.npy"),
        ("dream", "run.log"),
    ],
)
def test_directory_with_a_conflicting_file_is_rejected(image_run, image_directory, command, name):
    overrides_by_command = {
        "check_data": ["data=digits"],
        "train": TINY,
        "evaluate": [f"weights={image_run}"],
    }
    default_overrides = [f"weights={image_run}", f"images={image_directory}"]
    is_intact = write_user_files(f"mine/{name}")
    assert name in run_failing_command(
        command, *overrides_by_command.get(command, default_overrides), "hydra.run.dir=mine"
    )
    assert is_intact() and [file.name for file in Path("mine").iterdir()] == [name]


def test_unrelated_files_are_kept_and_every_output_name_is_protected():
    is_intact = write_user_files(
        "a/.video.mp4.part", "a/.film.1080.part", "a/slurm-1.out", "a/images/1.png"
    )
    original = set(Path("a").iterdir())
    run_job("train", "a", *TINY)
    assert is_intact()
    for file in set(Path("a").iterdir()) - original:
        if not file.name.startswith("events.out"):  # these are named after the time and process
            write_user_files(f"{file.name}.directory/{file.name}")
            directory = RunDirectory(Path(f"{file.name}.directory"))
            with pytest.raises(ValueError, match="might overwrite"), directory.lock():
                pass


def test_summary_overwrites_only_a_figure_that_it_wrote():
    generate_image(0).save("mine.png")
    original = Path("mine.png").read_bytes()
    assert "mine.png exists" in run_failing_command("summary", "model=tiny", "picture=mine.png")
    assert Path("mine.png").read_bytes() == original
    for _ in range(2):
        assert "Drew net.png" in run_command("summary", "model=tiny", "picture=net.png")


def test_sweep_and_report_do_not_overwrite_user_files():
    sweep = ["train", "-m", *TINY, "trainer.max_epochs=1", "seed=0,1"]
    is_intact = write_user_files("theirs/multirun.yaml")
    assert "multirun.yaml" in run_failing_command(*sweep, "hydra.sweep.dir=theirs") and is_intact()

    reports = ["s/report.md", "s/report.tex", "s/report.csv", "s/report.png"]
    is_intact = write_user_files(
        *reports, "s/.refused", "s/seed=1/result.json", "s/seed=1/curves.csv"
    )
    assert "curves.csv" in run_failing_command(*sweep, "hydra.sweep.dir=s")
    for _ in range(2):
        assert "Wrote report-2.md, report-2.tex, report-2.csv, report-2.png" in run_command(
            "report", "s"
        )
    assert is_intact()
    assert [row["status"] for row in read_csv_rows("s/report-2.csv")] == ["finished", "not started"]
    with open("s/report-2.md", "a") as file:
        file.write("My notes.\n")
    assert "Wrote report-3.md, report-2.tex" in run_command("report", "s")
