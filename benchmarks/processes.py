"""Run a command or a baseline, and measure its wall time and peak memory."""

import csv
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PRECISION_VARIABLE = "BENCHMARK_PRECISION"  # inherited by the baselines' processes
_COMMANDS_WITH_PRECISION = ("train", "evaluate", "predict", "stylize")


def measure_process(*argv, check=True):
    """Run `python ARGV`. Peak memory is that of the largest process, on the host."""
    with tempfile.TemporaryFile("w+") as output:
        start_time = time.perf_counter()
        process = subprocess.Popen([sys.executable, *map(str, argv)], stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
        wall_seconds, process.returncode = time.perf_counter() - start_time, status
        output.seek(0)
        text = output.read()
    if status and check:
        sys.exit(text)
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return {
        "wall": wall_seconds,
        "gigabytes": usage.ru_maxrss * bytes_per_unit / 1e9,
        "output": text,
    }


def run_baseline(name, *arguments):
    measured = measure_process("-m", "benchmarks.baselines", name, *map(json.dumps, arguments))
    return measured | json.loads(measured["output"].splitlines()[-1])


def run_command(name, *overrides, run_directory=None):
    """Run a vgg-lab command, and return its measurements, result.json and CSV files."""
    if name in _COMMANDS_WITH_PRECISION and not any(
        "trainer.precision" in str(override) for override in overrides
    ):
        overrides += (f"trainer.precision={os.environ.get(PRECISION_VARIABLE, 'auto')}",)
    with tempfile.TemporaryDirectory() as temporary_directory:
        run_directory = run_directory or temporary_directory
        measured = measure_process(
            "-m", f"vgg_lab.{name}", *overrides, f"hydra.run.dir={run_directory}"
        )
        for file in Path(run_directory).glob("*.csv"):
            with file.open(encoding="utf-8") as stream:
                measured[file.stem] = list(csv.DictReader(stream))
        return measured | json.loads(Path(run_directory, "result.json").read_text())


def measure_throughput(step_count, warmup_steps, *overrides, log_interval=None):
    """Train, and return the logged images per second after `warmup_steps`."""
    limits = [
        "trainer.limit_val_batches=0",
        "trainer.limit_test_batches=0",
        "trainer.max_epochs=-1",
    ]
    limits += [
        f"trainer.max_steps={warmup_steps + step_count}",
        f"trainer.log_every_n_steps={log_interval or warmup_steps}",
    ]
    measured = run_command("train", *overrides, *limits)
    points = [row for row in measured["curves"] if row["metric"] == "train/images_per_second"]
    points = [row for row in points if int(row["step"]) >= warmup_steps]
    intervals = itertools.pairwise(points)
    duration = sum(
        (int(end["step"]) - int(start["step"])) / float(end["value"]) for start, end in intervals
    )
    return measured | {"rate": (int(points[-1]["step"]) - int(points[0]["step"])) / duration}
