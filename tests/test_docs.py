"""The commands and Python examples of the docs, run at a tiny size."""

import pickle
import re
import runpy
import shlex
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch

import vgg_lab
from tests.support import (
    COLORS,
    generate_image,
    run_command,
    run_job,
    write_image_dataset,
    write_voc_dataset,
)
from vgg_lab.checkpoints.converters.foreign import to_torchvision
from vgg_lab.cli.python_api import Run
from vgg_lab.data.datasets.wordnet import load_imagenet_classes
from vgg_lab.utils.files import get_cache_directory

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXTENDING_PAGE = ROOT / "docs" / "extending.md"
CODE_BLOCK = re.compile(r"```(bash|python|yaml)\n(.*?)```", re.DOTALL)
SHORT = ["trainer.max_steps=1", "data.batch_size=4", "trainer.limit_val_batches=1"]
SIZE_OVERRIDES = {
    "stylize": ["size=64", "steps=2"],
    "dream": ["size=64", "steps=1"],
    "evaluate": ["limit=2"],
}


@pytest.fixture
def example_inputs(image_run):
    """Write small inputs under the paths that the docs use, and into the cache."""
    model = vgg_lab.build_model("vgg16", width=1 / 32)
    model.class_names = list(load_imagenet_classes().values())
    torch.save(to_torchvision(model), get_cache_directory("weights/vgg16") / "vgg16-397923af.pth")
    batch = {
        b"data": np.random.default_rng(0).integers(0, 256, (20, 3072), np.uint8),
        b"labels": [*range(10)] * 2,
    }
    for name in ("test_batch", *(f"data_batch_{n}" for n in range(1, 6))):
        (get_cache_directory("cifar10") / name).write_bytes(pickle.dumps(batch, protocol=4))
    for name in ("RUN", "OTHER_RUN"):
        shutil.copytree(image_run, name)
    write_image_dataset("photos", 4)
    for seed, split in enumerate(("train", "val")):
        write_image_dataset(
            f"DIR/{split}", 2, {"n01440764": COLORS["red"], "n01443537": COLORS["blue"]}, seed
        )
    write_voc_dataset(Path("voc"), count=10)
    generate_image(0).save("photo.jpg")
    generate_image(1).save("painting.jpg")


def get_size_overrides(command, overrides):
    if command != "train" or any(override.startswith("resume=") for override in overrides):
        return SIZE_OVERRIDES.get(command, [])
    if "--cfg" in overrides:
        return []
    inherits_model = any(override.startswith("weights=") for override in overrides) and not any(
        override.startswith("model=") for override in overrides
    )
    return SHORT if inherits_model else [*SHORT, "model.width=0.03125"]


def run_at_small_size(command, *overrides):
    """Replace the slower Python API, which test_notebook.py tests. int8 needs a trained model."""
    directory = Path(tempfile.mkdtemp(dir="."))
    overrides = [*overrides, "int8=false"] if command == "export" else overrides
    return Run(
        directory, run_job(command, directory, *overrides, *get_size_overrides(command, overrides))
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "page",
    [p for p in PAGES if p != EXTENDING_PAGE and CODE_BLOCK.search(p.read_text("utf-8"))],
    ids=lambda p: p.name,
)
def test_documented_examples_run(page, example_inputs, monkeypatch):
    monkeypatch.setattr(vgg_lab, "run", run_at_small_size)
    for language, code in CODE_BLOCK.findall(page.read_text("utf-8")):
        if file := re.match(r"# (\w+\.py)\n", code):
            Path(file[1]).write_text(code)
        elif language == "python":
            exec(code, {})
        elif language == "yaml":
            Path("my_conf/experiment").mkdir(parents=True)
            Path("my_conf/experiment/mine.yaml").write_text(code)
        for line in re.findall(r"^python -m vgg_lab\.(.*)", code, re.MULTILINE):
            command, *overrides = shlex.split(line, comments=True)
            run_command(
                command,
                *overrides,
                *get_size_overrides(command, overrides),
                env={"CUDA_VISIBLE_DEVICES": ""},
            )


def test_extending_page_quotes_the_tested_example_files():
    files = [file.read_text() for file in (ROOT / "examples" / "my_research").rglob("*.[py]*[yl]")]
    for language, code in CODE_BLOCK.findall(EXTENDING_PAGE.read_text("utf-8")):
        assert language == "bash" or any(code in text for text in files), code


def test_the_config_reference_is_current():
    generated = runpy.run_path(ROOT / "docs" / "write_config_reference.py")["render_page"]()
    assert (ROOT / "docs" / "config.md").read_text("utf-8") == generated, "Run: make docs"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8")):
        assert (page.parent / link).exists(), link
