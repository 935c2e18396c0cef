"""Compare a compressed VGG16 with ResNet-18, on images in train/, val/ and test/ directories.

python -m benchmarks.compression DATA_ROOT

A command that has finished in the output directory is skipped. Latency is always measured.
"""

import argparse
import json
import math
import resource
import shutil
import statistics
import subprocess
import sys
import time
import timeit
from pathlib import Path

import numpy as np
import onnxruntime

from vgg_lab.runs.tables import format_markdown_table

RESNET = (
    "model=timm model.name=resnet18 model.pretrained=true data=folder "
    "optimizer=adamw scheduler=cosine"
).split()
RESNET_LEARNING_RATES, TRIAL_EPOCHS = (3e-4, 1e-3, 3e-3), 2


def get_child_cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def run_cached(directory, command, *overrides):
    """Run `command` unless cached, and return its result.json with wall and CPU seconds."""
    timing_file = directory.with_name(f"{directory.name}.json")
    if not timing_file.exists():
        shutil.rmtree(directory, ignore_errors=True)
        wall_start, cpu_start = time.perf_counter(), get_child_cpu_seconds()
        argv = [
            sys.executable,
            "-m",
            f"vgg_lab.{command}",
            *overrides,
            f"hydra.run.dir={directory}",
        ]
        subprocess.run(argv, check=True)
        timing_file.write_text(
            json.dumps(
                {
                    "wall": time.perf_counter() - wall_start,
                    "cpu": get_child_cpu_seconds() - cpu_start,
                }
            )
        )
    return json.loads((directory / "result.json").read_text()) | json.loads(timing_file.read_text())


def train_vgg(output_directory, data_override, speedup):
    """Fine-tune and compress VGG16, and return the total CPU seconds."""
    tuned = run_cached(
        output_directory / "tuned", "train", "experiment=finetune", "weights=vgg16", data_override
    )
    overrides = [
        "experiment=compress",
        f"weights={output_directory / 'tuned'}",
        f"speedup={speedup}",
    ]
    return tuned["cpu"] + run_cached(output_directory / "vgg", "train", *overrides)["cpu"]


def train_resnet(output_directory, data_override, cpu_seconds):
    """Select the learning rate on val (not timed), then train for about `cpu_seconds`."""
    trial_overrides = [
        *RESNET,
        data_override,
        f"trainer.max_epochs={TRIAL_EPOCHS}",
        "trainer.limit_test_batches=0",
    ]
    trials = {
        lr: run_cached(
            output_directory / f"trial_{lr:g}", "train", *trial_overrides, f"optimizer.lr={lr}"
        )
        for lr in RESNET_LEARNING_RATES
    }
    lr = max(trials, key=lambda lr: trials[lr]["val"]["top1"])
    trial = trials[lr]
    seconds_per_epoch = trial["cpu"] * trial["train_seconds"] / trial["wall"] / TRIAL_EPOCHS
    overrides = [
        f"optimizer.lr={lr}",
        f"trainer.max_epochs={math.ceil(cpu_seconds / seconds_per_epoch)}",
    ]
    return run_cached(output_directory / "resnet", "train", *RESNET, data_override, *overrides)[
        "cpu"
    ]


def measure_latencies(files, rounds=10):
    """Return each file's median latency in ms. Rounds are interleaved to equalize noise."""
    samples = {file: [] for file in files}
    for _ in range(rounds):
        for file in files:
            session = onnxruntime.InferenceSession(file)
            feed = {"images": np.random.rand(1, *session.get_inputs()[0].shape[1:]).astype("f")}
            seconds = timeit.repeat(lambda s=session, f=feed: s.run(None, f), number=1, repeat=25)
            samples[file] += seconds[5:]
    return [1000 * statistics.median(samples[file]) for file in files]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_root", type=Path)
    parser.add_argument("--speedup", type=float, default=12)
    parser.add_argument("--out", type=Path, default=Path("outputs/compression_benchmark"))
    options = parser.parse_args()
    output_directory, data_override = options.out, f"data.root={options.data_root}"
    seconds = {"vgg": train_vgg(output_directory, data_override, options.speedup)}
    seconds["resnet"] = train_resnet(output_directory, data_override, seconds["vgg"])
    rows, files = [], []
    for precision in ("fp32", "int8"):
        for model, cpu in seconds.items():
            directory = output_directory / f"{model}_{precision}"
            export = run_cached(
                directory,
                "export",
                f"weights={output_directory / model}",
                f"int8={precision == 'int8'}",
            )
            files.append(directory / export["file"])
            overrides = [f"weights={files[-1]}", "data=folder", data_override, "split=test"]
            top1 = run_cached(output_directory / f"{directory.name}_test", "evaluate", *overrides)[
                "test"
            ]["top1"]
            rows.append(
                [model, precision, f"{cpu:.0f}", f"{top1:.1%}", f"{export['bytes'] / 1e6:.1f}"]
            )
    header = ["model", "precision", "CPU seconds", "test top-1", "MB", "latency, ms"]
    rows_with_latency = [
        [*row, f"{ms:.1f}"] for row, ms in zip(rows, measure_latencies(files), strict=True)
    ]
    print(format_markdown_table([header, *rows_with_latency]))


if __name__ == "__main__":
    main()
