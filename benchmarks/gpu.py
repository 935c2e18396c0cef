"""The single-GPU cases. By default CIFAR-10 is downloaded and the JPEGs are generated."""

import contextlib
import io
import itertools
import os
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.cases import SECONDS, THROUGHPUT, make_row
from benchmarks.processes import measure_process, measure_throughput, run_baseline, run_command

IMAGE_COUNT, CORE_COUNT = 20_000, 8


def get_cifar_overrides(options):
    return [f"data.root={options.cifar}"] if options.cifar else []


def benchmark_gpu_steps(options):
    step_counts = 900, 150
    for name in ("vgg16_bn", "vgg19"):
        overrides = [f"model={name}", *get_cifar_overrides(options)]
        loops = {
            "tuned eager loop, SGD": run_baseline(
                "measure_torchvision_loop", name, None, *step_counts
            ),
            "the same with `reduce-overhead`": run_baseline(
                "measure_torchvision_loop", name, "reduce-overhead", *step_counts
            ),
        }
        for optimizer in ("muon", "sgd"):
            result = measure_throughput(
                *step_counts, *overrides, f"optimizer={optimizer}", log_interval=25
            )
            for description, baseline in loops.items():
                workload = f"`model={name} optimizer={optimizer}` on CIFAR, batch 128"
                yield make_row(workload, description, THROUGHPUT, result, baseline)


def benchmark_gpu_speedrun(options):
    baseline = run_baseline("train_airbench94", options.cifar, options.repeat)
    overrides = ["experiment=cifar10_speedrun", f"seed={options.repeat}"]
    with tempfile.TemporaryDirectory() as directory:
        result = run_command(
            "train", *overrides, *get_cifar_overrides(options), run_directory=directory
        )
        top1 = run_command("evaluate", f"weights={directory}", "protocol=six_views")["test"]["top1"]
    note = f"six views {top1:.2%} against {baseline['six_views']:.2%}; ours includes its warm-up, "
    note += f"theirs excludes {baseline['warm_up_seconds']:.0f} s of compilation and warm-up"
    keys = "train_seconds", "seconds"
    yield make_row(
        "`cifar10_speedrun`", "airbench94, compiled", SECONDS, result, baseline, keys, note
    )


def benchmark_gpu_jpeg_steps(options):
    batch_size, step_counts = 128, (100, 25)  # less than an epoch, so each crop is decoded
    with write_image_tree(options.photos) as root, limit_cores(CORE_COUNT):
        baseline = run_baseline("measure_jpeg_loop", "vgg16_bn", root, batch_size, *step_counts)
        overrides = ["data=imagenet", f"data.root={root}", f"data.batch_size={batch_size}"]
        overrides += ["data.augment.scale=[256,512]", "data.val_fraction=0", "optimizer=sgd"]
        for is_compiled in ("false", "true"):
            result = measure_throughput(*step_counts, *overrides, f"compile={is_compiled}")
            workload = f"VGG16-BN at 224 px from JPEGs, {CORE_COUNT} cores, `compile={is_compiled}`"
            yield make_row(
                workload, "torchvision's loader, tuned loop", THROUGHPUT, result, baseline
            )


def benchmark_gpu_predict(options):
    with write_image_tree(options.photos) as root, tempfile.TemporaryDirectory() as directory:
        script = ["-m", "benchmarks.torchvision_predict"]
        measure_process(*script, weights := Path(directory, "vgg16.pth"))
        baseline = measure_process(*script, weights, root)
        result = run_command(
            "predict", f"weights={weights}", "preprocessing=torchvision", f"images={root}"
        )
    workload = f"`predict`, VGG16, {IMAGE_COUNT:,} photos, whole command"
    yield make_row(workload, "torchvision, tuned", SECONDS, result, baseline, ("wall", "wall"))


@contextlib.contextmanager
def limit_cores(core_count):
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(cores)[:core_count])
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


@contextlib.contextmanager
def write_image_tree(image_directory):
    """Yield a directory whose train/ has `IMAGE_COUNT` JPEGs in two of ImageNet's classes."""
    if image_directory:
        files = itertools.islice(sorted(Path(image_directory).glob("*/*")), 1000)
        contents = [file.read_bytes() for file in files]
    else:
        contents = list(map(generate_jpeg, range(250)))
    with tempfile.TemporaryDirectory() as root:
        for index, content in zip(range(IMAGE_COUNT), itertools.cycle(contents)):
            directory = Path(root, "train", ("n01440764", "n01443537")[index % 2])
            directory.mkdir(parents=True, exist_ok=True)
            (directory / f"{index}.jpg").write_bytes(content)
        yield root


def generate_jpeg(seed):
    """Return a JPEG with the dimensions and file size of a typical ImageNet image."""
    noise = np.random.default_rng(seed).integers(256, size=(120, 160, 3), dtype=np.uint8)
    Image.fromarray(noise).resize((500, 375)).save(stream := io.BytesIO(), "JPEG", quality=92)
    return stream.getvalue()


GPU_CASES = (
    benchmark_gpu_steps,
    benchmark_gpu_speedrun,
    benchmark_gpu_jpeg_steps,
    benchmark_gpu_predict,
)
