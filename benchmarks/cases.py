"""The benchmark cases. Each yields rows with a workload, a baseline and both measurements."""

import itertools
import json
import os
import shutil
import tempfile
from pathlib import Path
from unittest import mock

from PIL import Image

from benchmarks.layouts import write_layouts
from benchmarks.processes import measure_process, measure_throughput, run_baseline, run_command
from benchmarks.scaling import measure_scaling
from vgg_lab.data.datasets.wordnet import load_imagenet_classes

THROUGHPUT, SECONDS = "images/s", "s"


def make_row(
    workload,
    baseline_name,
    unit,
    result,
    baseline,
    keys=("rate", "rate"),
    note="",
    is_lower_bound=False,
):
    return {
        "work": workload,
        "baseline": baseline_name,
        "unit": unit,
        "ours": result[keys[0]],
        "theirs": baseline[keys[1]],
        "gigabytes": [result["gigabytes"], baseline["gigabytes"]],
        "note": note,
        "stopped": is_lower_bound,  # True if the baseline missed the target.
    }


def benchmark_cifar_steps(options):
    for batch_size in (128, 512):
        steps, warmup_steps = (200, 50) if options.gpu else (1024 // batch_size, 2)
        overrides = [
            f"data.root={options.cifar}",
            "model.hidden=[]",
            f"data.batch_size={batch_size}",
        ]
        workload = f"VGG16-BN on CIFAR, batch {batch_size}"
        baseline = run_baseline("measure_cifar_loop", batch_size, steps, warmup_steps)
        result = measure_throughput(steps, warmup_steps, *overrides, "optimizer=sgd")
        yield make_row(f"{workload}, SGD", "tuned loop", THROUGHPUT, result, baseline)
        yield make_row(
            f"{workload}, Muon",
            "tuned loop, SGD",
            THROUGHPUT,
            measure_throughput(steps, warmup_steps, *overrides),
            baseline,
        )


def benchmark_custom_models(options):
    steps = (50, 10) if options.gpu else (4, 2)
    overrides = [f"data.root={options.cifar}", "optimizer=sgd"]
    layers = "[64,64,M,SE,128,128,M,SE,256,256,256,M,SE,512,512,512,M,SE,512,512,512,M,SE]"
    block = "{_target_:examples.my_research.my_ideas.SqueezeExcite,width:CHANNELS}"
    blocks = [f"model.layers={layers}", f"+model.blocks.SE={block}", "model.hidden=[]"]
    for workload, name, image_size, batch_size, extra_overrides in (
        ("VGG16-BN with five blocks of your own", "blocks", 32, 128, blocks),
        ("timm's ResNet-18", "resnet18", 32, 128, ["model=timm"]),
        ("timm's ResNet-18", "resnet18", 224, 32, ["model=timm"]),
    ):
        baseline = run_baseline("measure_custom_model_loop", name, image_size, batch_size, *steps)
        extra_overrides = [
            *extra_overrides,
            f"data.image_size={image_size}",
            f"data.batch_size={batch_size}",
        ]
        result = measure_throughput(*steps, *overrides, *extra_overrides)
        yield make_row(
            f"{workload}, {image_size} px, SGD", "tuned loop", THROUGHPUT, result, baseline
        )


def benchmark_transforms(options):
    for image_size, count in ((32, 12_800), (224, 1280)):
        implementations = "batched", "custom", "tensors", "pillow"
        batched, custom, *baselines = (
            run_baseline("measure_transform", kind, image_size, count) for kind in implementations
        )
        best = max(baselines, key=lambda candidate: candidate["rate"])
        workload = f"`data.augment.trivial`, {image_size} px, one core"
        yield make_row(
            workload, "torchvision, the faster of tensors and Pillow", THROUGHPUT, batched, best
        )
        workload = f"`TrivialAugmentWide` in `data.transforms`, {image_size} px, one core"
        yield make_row(workload, "a bare loop over tensors", THROUGHPUT, custom, baselines[0])


def benchmark_cifar_speedrun(options):
    baseline = run_baseline("train_airbench94", options.cifar, options.repeat)
    overrides = [
        "experiment=cifar10_speedrun",
        f"data.root={options.cifar}",
        f"seed={options.repeat}",
    ]
    with tempfile.TemporaryDirectory() as directory:
        result = run_command("train", *overrides, run_directory=directory)
        top1 = run_command("evaluate", f"weights={directory}", "protocol=six_views")["test"]["top1"]
    note = f"test top-1 {result['test']['top1']:.2%} against {baseline['top1']:.2%}, "
    note += f"and with six views {top1:.2%} against {baseline['six_views']:.2%}"
    keys = "train_seconds", "seconds"
    yield make_row("`cifar10_speedrun`", "airbench94", SECONDS, result, baseline, keys, note)


def benchmark_cifar_accuracy(options):
    baseline = run_baseline("train_cifar_recipe", options.cifar, 8, options.width)
    overrides = ["model.hidden=[]", f"model.width={options.width}", "trainer.max_epochs=4"]
    result = run_command("train", f"data.root={options.cifar}", *overrides)
    workload = f"VGG16-BN at width {options.width}, 4 default epochs"
    note = f"test top-1 {result['test']['top1']:.2%} against {baseline['top1']:.2%}"
    yield make_row(
        workload,
        "8 epochs of one-cycle SGD, tuned loop",
        SECONDS,
        result,
        baseline,
        ("train_seconds", "seconds"),
        note,
    )


def benchmark_precision(options):
    """Compare `trainer.precision=auto` with fp32."""
    choices = "trainer.precision=auto", "trainer.precision=32-true"
    overrides = [f"data.root={options.cifar}", "model.hidden=[]", "data.batch_size=128"]
    steps = (200, 50) if options.gpu else (8, 2)
    result, baseline = (measure_throughput(*steps, *overrides, choice) for choice in choices)
    yield make_row(
        "VGG16-BN on CIFAR, batch 128, Muon", "ours in fp32", THROUGHPUT, result, baseline
    )
    overrides = [f"weights={options.weights}", f"images={options.photos}"]
    result, baseline = (run_command("predict", *overrides, choice) for choice in choices)
    yield make_row(
        "`predict`, VGG16, whole command", "ours in fp32", SECONDS, result, baseline, ("wall",) * 2
    )


def benchmark_host_cost(options):
    """Measure host overhead, with a model and a batch so small that arithmetic is negligible."""
    overrides = "model=vgg19 model.width=0.03125 model.hidden=[64,64] data=digits data.batch_size=2"
    overrides = [*overrides.split(), "trainer.precision=32", "health.patience=null"]
    measured = {}
    for name in ("muon", "sgd"):
        timing = measure_throughput(500, 100, *overrides, f"optimizer={name}", "trainer=cpu")
        counts = run_baseline(
            "count_step_operations", *overrides, f"optimizer={name}", "model.width=0.0625"
        )
        measured[name] = timing | counts | {"time": 2000 / timing["rate"]}
    result, baseline = measured.values()
    note = f"{result['operations']} operations against {baseline['operations']}; "
    note += f"{result['waits']} waits"
    workload = "The host's cost of a VGG19 step, Muon"
    yield make_row(workload, "ours with SGD", "ms", result, baseline, ("time", "time"), note)


def benchmark_loader(options):
    result, baseline = (
        run_baseline("measure_loader", options.photos, use_vgg_lab, 6)
        for use_vgg_lab in (True, False)
    )
    yield make_row(
        "Multi-scale crops from JPEGs, one core", "torchvision", THROUGHPUT, result, baseline
    )


def benchmark_large_images(options):
    """Time loading of 8x8 mosaics of real images, which have a realistic entropy per pixel."""
    files = itertools.cycle(sorted(Path(options.photos).glob("*/*")))
    with tempfile.TemporaryDirectory() as root:
        for index in range(16):
            mosaic = Image.new("RGB", (4000, 3000))
            for corner in itertools.product(range(0, 4000, 500), range(0, 3000, 375)):
                mosaic.paste(Image.open(next(files)).convert("RGB").resize((500, 375)), corner)
            Path(root, str(index % 2)).mkdir(exist_ok=True)
            mosaic.save(Path(root, str(index % 2), f"{index}.jpg"), quality=90)
        result, baseline = (
            run_baseline("measure_large_image_loader", root, cached) for cached in (True, False)
        )
    workload = "Later epochs on 12-megapixel JPEGs, one core"
    yield make_row(workload, "our loader, decoding each time", THROUGHPUT, result, baseline)


def benchmark_jpeg_steps(options):
    batch_size, steps, warmup_steps = (64, 30, 10) if options.gpu else (8, 4, 2)
    for name in ("vgg16", "vgg19"):
        baseline = run_baseline(
            "measure_jpeg_loop", name, options.photos, batch_size, steps, warmup_steps
        )
        overrides = [
            f"model={name}",
            "data=folder",
            f"data.root={options.photos}",
            "data.image_size=224",
        ]
        overrides += [
            "data.augment.scale=[256,512]",
            f"data.batch_size={batch_size}",
            "data.val_fraction=0",
        ]
        result = measure_throughput(
            steps, warmup_steps, *overrides, "optimizer=sgd", "optimizer.lr=1e-4"
        )
        yield make_row(
            f"{name.upper()} at 224 px, batch {batch_size}, with loading",
            "tuned loop",
            THROUGHPUT,
            result,
            baseline,
        )


def benchmark_predict(options):
    weights, names = f"weights={options.weights}", list(load_imagenet_classes().values())
    result = run_command("predict", weights, f"images={options.photos}")
    baselines = {
        "torchvision, tuned": run_baseline("predict_labels", options.weights, options.photos)
    }
    with tempfile.TemporaryDirectory() as directory:  # The export is not timed.
        file = Path(directory, run_command("export", weights, run_directory=directory)["file"])
        measured = measure_process("-m", "benchmarks.onnx_runtime", file, options.photos)
    baselines["ONNX Runtime, fp32"] = measured | json.loads(measured["output"].splitlines()[-1])
    for baseline_name, baseline in baselines.items():
        pairs = list(zip(result["predictions"], baseline["class_indices"], strict=True))
        match_count = sum(prediction["label"] == names[index] for prediction, index in pairs)
        note = f"{match_count} of {len(pairs)} agree"
        yield make_row(
            "`predict`, VGG16, whole command",
            baseline_name,
            SECONDS,
            result,
            baseline,
            ("wall",) * 2,
            note,
        )


def benchmark_finetune(options):
    overrides = [
        "experiment=finetune",
        f"weights={options.weights}",
        f"data.root={options.finetune}",
    ]
    result = run_command("train", *overrides, "trainer.limit_test_batches=0")
    target_top1 = result["val"]["top1"]
    baseline = run_baseline("train_head", options.weights, options.finetune, target_top1, 20)
    note = f"val top-1 {target_top1:.2%} against {baseline['top1']:.2%} "
    note += f"after {baseline['epochs']} epoch(s)"
    workload = "`finetune`, whole command"
    baseline_name = "frozen convolutions, to the same accuracy"
    yield make_row(
        workload,
        baseline_name,
        SECONDS,
        result,
        baseline,
        ("wall",) * 2,
        note,
        baseline["top1"] < target_top1 - 1e-9,
    )


def benchmark_stylize(options):
    arguments = {key: getattr(options, key) for key in ("weights", "content", "style", "size")}
    result = run_command("stylize", *(f"{key}={value}" for key, value in arguments.items()))
    baseline = run_baseline(
        "run_gatys", *arguments.values(), result["loss"], 10 * result["seconds"]
    )
    note = f"loss {result['loss']:.3f} against {baseline['loss']:.3f} "
    note += f"after {baseline['steps']} steps"
    yield make_row(
        f"`stylize` at {options.size} px",
        "L-BFGS at one scale, to the same loss",
        SECONDS,
        result,
        baseline,
        ("seconds", "seconds"),
        note,
        baseline["loss"] > result["loss"],
    )


def make_timing_row(workload, measured, note=""):
    """Return a row without a baseline."""
    return {"work": workload, "seconds": measured["wall"], "note": note}


def benchmark_start_up(options):
    yield make_timing_row("`--help`", measure_process("-m", "vgg_lab.train", "--help"))
    yield make_timing_row(
        "A mistyped key", measure_process("-m", "vgg_lab.train", "sed=1", check=False)
    )
    with tempfile.TemporaryDirectory() as directory:
        sweep = ["-m", "vgg_lab.train", "-m", "experiment=quickstart", "trainer.max_steps=1"]
        single_job = measure_process(*sweep, "seed=0", f"hydra.sweep.dir={directory}/one")
        twenty_jobs = measure_process(
            *sweep,
            "optimizer.lr=range(0.01,0.105,0.01)",
            "seed=0,1",
            f"hydra.sweep.dir={directory}/many",
        )
        note = f"{(twenty_jobs['wall'] - single_job['wall']) / 19:.2f} s for each further job"
        yield make_timing_row("A sweep of 20 one-step jobs", twenty_jobs, note)
        yield make_timing_row(
            "`report`, 20 runs", measure_process("-m", "vgg_lab.report", f"{directory}/many")
        )
        ignore_binary_files = shutil.ignore_patterns("checkpoints", "*.png", "events*")
        for copy in range(50):
            shutil.copytree(
                Path(directory, "many"),
                Path(directory, "thousand", str(copy)),
                ignore=ignore_binary_files,
            )
        yield make_timing_row(
            "`report`, 1,000 runs", measure_process("-m", "vgg_lab.report", f"{directory}/thousand")
        )


def benchmark_scaling(options):
    for name, input_size, small, large in measure_scaling():
        yield make_timing_row(
            f"`{name}`, {input_size}", large, f"{small['wall']:.1f} s for a tenth of that"
        )


def benchmark_readers(options):
    """Train a tiny model for one epoch, so that listing, checking and decoding dominate."""
    overrides = "data.image_size=32 model.layers=[8,M] model.hidden=[] trainer.max_epochs=1".split()
    with (
        tempfile.TemporaryDirectory() as directory,
        mock.patch.dict(os.environ, VGG_LAB_CACHE=directory),
    ):
        datasets = (write_layouts(Path(directory, str(count)), count) for count in (600, 6000))
        for (name, small), (_, large) in zip(*datasets, strict=True):
            note = f"{run_command('train', *small, *overrides)['wall']:.1f} s for a tenth of that"
            yield make_timing_row(
                f"6,000 images as {name}", run_command("train", *large, *overrides), note
            )


# The command-line options that each case requires.
CASES = {
    benchmark_cifar_steps: ["cifar"],
    benchmark_custom_models: ["cifar"],
    benchmark_transforms: [],
    benchmark_cifar_speedrun: ["cifar"],
    benchmark_cifar_accuracy: ["cifar"],
    benchmark_precision: ["cifar", "photos", "weights"],
    benchmark_host_cost: [],
    benchmark_loader: ["photos"],
    benchmark_large_images: ["photos"],
    benchmark_jpeg_steps: ["photos"],
    benchmark_predict: ["photos", "weights"],
    benchmark_finetune: ["finetune", "weights"],
    benchmark_stylize: ["content", "style", "weights"],
    benchmark_start_up: [],
    benchmark_scaling: [],
    benchmark_readers: [],
}
# Cases without an external baseline have separate tables.
TABLES = {
    "Against our own other settings": (
        benchmark_precision,
        benchmark_host_cost,
        benchmark_large_images,
    ),
    "Start-up": (benchmark_start_up,),
    "Ten times the input": (benchmark_scaling,),
    "An epoch from each layout": (benchmark_readers,),
}
