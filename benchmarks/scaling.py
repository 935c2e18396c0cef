"""Time each command on generated inputs, and on inputs ten times as large."""

import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.processes import measure_process, run_command


def write_random_images(root, count):
    rng = np.random.default_rng(count)
    for index in range(count):
        (directory := root / f"class {index % 10}").mkdir(parents=True, exist_ok=True)
        low_resolution = Image.fromarray(rng.integers(0, 256, (4, 4, 3), dtype=np.uint8))
        low_resolution.resize(rng.integers(40, 80, 2).tolist()).save(directory / f"{index}.jpg")
    return root


def measure_scaling():
    """Yield each command's name, its larger input size, and the two measurements."""
    with tempfile.TemporaryDirectory() as root:
        directories = [
            write_random_images(Path(root, str(count)), count) for count in (1500, 15_000)
        ]
        small_directories = [
            write_random_images(Path(root, str(count)), count) for count in (5, 50)
        ]
        content_file, style_file = sorted(small_directories[0].rglob("*.jpg"))[:2]
        model_overrides = ["data=folder", "data.image_size=32", "model.layers=[16,M,32,M]"]

        def train_weights(hidden):
            run_directory = f"{root}/model{hidden}"
            overrides = [
                *model_overrides,
                f"data.root={small_directories[1]}",
                f"model.hidden=[{hidden}]",
                "trainer.max_steps=1",
            ]
            measure_process("-m", "vgg_lab.train", *overrides, f"hydra.run.dir={run_directory}")
            return f"weights={run_directory}"

        small, large = train_weights(2048), train_weights(20_480)
        roots, images = (
            [f"{key}={directory}" for directory in directories] for key in ("data.root", "images")
        )
        sizes = ["size=128", "size=405"]
        plan = [
            (
                "train",
                "15,000 files",
                [*model_overrides, "model.hidden=[]", "trainer.max_epochs=1"],
                roots,
            ),
            ("evaluate", "15,000 files", [small], roots),
            ("check_data", "15,000 files", ["data=folder"], roots),
            ("predict", "15,000 files", [small], images),
            ("features", "15,000 files", [small], images),
            (
                "explain",
                "50 files",
                [small],
                [f"images={directory}" for directory in small_directories],
            ),
            ("export", "42 million parameters", [], [small, large]),
            ("dream", "405 px", [small, f"images={content_file}"], sizes),
            ("stylize", "405 px", [small, f"content={content_file}", f"style={style_file}"], sizes),
        ]
        for name, input_size, overrides, inputs in plan:
            yield (
                name,
                input_size,
                *(run_command(name, *overrides, input_override) for input_override in inputs),
            )
    specs = (f"model.layers={[64] * depth}" for depth in (100, 1000))
    yield (
        "summary",
        "1,000 layers",
        *(measure_process("-m", "vgg_lab.summary", spec) for spec in specs),
    )
