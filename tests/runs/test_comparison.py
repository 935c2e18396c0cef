from pathlib import Path

import pytest

from tests.support import read_csv_rows, read_result, run_command, run_failing_command
from vgg_lab.runs.directory import RunDirectory
from vgg_lab.visualization.curves import average_curves


def write_run(name, status="finished", val=0.5, test=0.5, model="a", lr=0.1, seed=0):
    directory = RunDirectory(Path("s", name))
    directory.write_config(
        {
            "choices": {"model": model},
            "model": {"layers": [model]},
            "optimizer": {"lr": lr, "momentum": 0.9},
            "seed": seed,
        }
    )
    directory.write_result(
        {"status": status, "val": {"top1": val}, "test": {"top1": test}, "error": "test error"}
    )
    directory.curves_file.write_text(f"step,epoch,metric,value\n1,1,val/top1,{val}\n2,2,val/to")
    return directory


def test_seeds_are_grouped_and_ranked_by_validation_not_test():
    for seed, val in enumerate((0.6, 0.7, 0.8)):
        write_run(f"a{seed}", val=val, test=0.9, seed=seed)
    write_run("b", val=0.75, test=0.1, model="<b>|$x^{")
    write_run("failed", "failed", val=1)
    write_run("killed", "running")
    Path(write_run("damaged").path, "result.json").write_text("{")
    with write_run("live", "running").lock():
        output = run_command("report", "s", "s/b")
    best, second, *unfinished = read_csv_rows("outputs/report/report.csv")
    assert (best["model"], second["model"], second["runs"]) == ("<b>|$x^{", "a", "3")
    assert (float(second["val_top1"]), float(second["val_top1_std"])) == pytest.approx((0.7, 0.1))
    assert [row["status"] for row in unfinished] == ["damaged", "failed", "killed", "running"]
    assert "70.00% ± 10.00%" in output and "test error" in output
    assert not {"optimizer.lr", "model.layers", "seed"} & best.keys()
    assert Path("outputs/report/report.png").exists()
    assert r"\<b\>\|" in Path("outputs/report/report.md").read_text()


def test_a_repeated_seed_is_not_a_second_sample():
    write_run("a")
    write_run("repeated")
    run_command("report", "s")
    assert [row["runs"] for row in read_csv_rows("s/report.csv")] == ["1", "1"]
    assert "no directory" in run_failing_command("report", "nowhere")


def generate_report_rows():
    run_command("report", "s")
    return read_csv_rows("s/report.csv")


@pytest.mark.parametrize("result_key", ["data_fingerprint", "parameters"])
def test_runs_with_different_data_or_parameter_counts_get_separate_rows(result_key):
    for seed, value in enumerate((100, 100, 201)):
        write_run(f"seed={seed}", val=1 - seed / 10, seed=seed).update_result(**{result_key: value})
    rows = generate_report_rows()
    assert [(row["runs"], row[f"({result_key})"]) for row in rows] == [("2", "100"), ("1", "201")]


def test_a_run_records_which_data_it_trained_on(digits_run, image_run):
    assert read_result(digits_run)["data_fingerprint"] != read_result(image_run)["data_fingerprint"]


def test_evaluate_metrics_are_listed_under_their_split():
    for split in ("val", "train"):
        result = {"status": "finished", "split": split, "test": {"top1": 0.25}}
        write_run(split).write_result(result)
    val, train = generate_report_rows()
    assert (val["val_top1"], val["train_top1"], train["train_top1"]) == ("0.25", "", "0.25")
    assert "test_top1" not in val


@pytest.mark.parametrize(
    ("objective", "expected_best"),
    [("top1", "accurate"), ("loss", "low_loss"), ("mean_iou", "low_loss")],
)
def test_runs_are_ranked_by_the_objective(objective, expected_best):
    has_boxes = objective == "mean_iou"
    for name, value in (("accurate", 0.9), ("low_loss", 0.4)):
        directory = write_run(name, model=name)
        directory.write_config(directory.read_config() | {"objective": objective})
        box_metrics = {"localization_error": 1 - value, "mean_iou": 1 - value} if has_boxes else {}
        directory.update_result(val={"top1": value, "loss": value, **box_metrics})
    assert generate_report_rows()[0]["model"] == expected_best


def test_the_latex_table_is_rounded_and_escaped():
    for seed, val in enumerate((0.6, 0.8)):
        directory = write_run(
            f"a{seed}", val=val, seed=seed, lr=0.0123456789, model="[a]_50%\\input"
        )
        directory.update_result(multiply_adds=15_470_264_320)
    write_run("b", lr=0.0123498765)
    for _ in range(2):
        run_command("report", "s")
    table = Path("s/report.tex").read_text()
    row = r"{[}a]\_50\%\textbackslash{}input & 0.012346 & 2 & 70.00\% $\pm$ 14.14\% & "
    assert row in table and r"15.47 G \\" in table and not Path("s/report-2.tex").exists()
    assert read_csv_rows("s/report.csv")[0]["optimizer.lr"] == "0.0123456789"
    Path("s/report.tex").write_text(table + r"\caption{Mine}")
    run_command("report", "s")
    assert "Mine" in Path("s/report.tex").read_text()


@pytest.mark.parametrize(("suffix", "magic_bytes"), [("pdf", b"%PDF"), ("svg", b"<?xml")])
def test_vector_figures_do_not_overwrite_user_files(suffix, magic_bytes):
    write_run("a")
    Path(f"s/report.{suffix}").write_text("mine")
    for _ in range(2):
        run_command("report", "s", "--figures", suffix)
    assert sorted(file.stem for file in Path("s").glob(f"*.{suffix}")) == ["report", "report-2"]
    assert Path(f"s/report-2.{suffix}").read_bytes().startswith(magic_bytes)


def test_metrics_selects_the_columns():
    write_run("a").update_result(val={"top1": 0.5, "macro_f1": 0.25})
    assert "macro_f1" not in run_command("report", "s")
    assert "25.00%" in run_command("report", "s", "--metrics", "macro_f1")
    assert "no roc_auc" in run_failing_command("report", "s", "--metrics", "roc_auc")


def test_mean_curve_covers_the_epochs_common_to_all_seeds():
    epochs, mean, deviation = average_curves([[(1, 0.0), (2, 1.0), (3, 9.0)], [(1, 2.0), (2, 1.0)]])
    assert (list(epochs), list(mean), list(deviation)) == ([1, 2], [1, 1], [2**0.5, 0])
