"""List and deduplicate a generated tree of ImageNet's size, and measure a loader worker's memory.

python -m benchmarks.large_tree SCRATCH_DIRECTORY [FILES_PER_CLASS]

The tree has 1,000 classes of distinct 128x128 JPEGs, about 5 GB. Every hundredth is a mirror.
"""

import contextlib
import itertools
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import psutil
from PIL import Image, ImageOps

import vgg_lab

CLASS_COUNT = 1000


def write_class(directory, label, file_count):
    directory.mkdir(parents=True, exist_ok=True)
    if len(os.listdir(directory)) == file_count:
        return
    generator = np.random.default_rng(label)
    for index in range(file_count):
        pixels = generator.integers(0, 256, (12, 12, 3), dtype=np.uint8)
        if index % 100 != 1:
            image = Image.fromarray(pixels).resize((128, 128), Image.Resampling.BICUBIC)
        else:
            image = ImageOps.mirror(image)
        image.save(directory / f"{label}_{index}.JPEG")


@contextlib.contextmanager
def report_time(title):
    before = os.times()
    yield
    *cpu_seconds, wall_seconds = np.subtract(os.times(), before)
    print(f"{title}: {wall_seconds:.1f} s, {sum(cpu_seconds):.1f} CPU seconds", flush=True)


def main(root, file_count=1281):
    with ProcessPoolExecutor() as pool:
        directories = [root / f"n{label:04}" for label in range(CLASS_COUNT)]
        list(pool.map(write_class, directories, itertools.count(), itertools.repeat(file_count)))
    time.sleep(3)  # A listing is cached only once its directories have stopped changing.
    for attempt in ("first", "cached"):
        data = vgg_lab.ImageDataModule("folder", root, image_size=8, augment={}, val_fraction=0.01)
        with report_time(f"{attempt} listing"):
            data.dataset.source_splits["train"]()
        with report_time(f"{attempt} detection, split and manifest"):
            description = data.describe()
    with report_time("check for replaced files"):
        data.describe()
    ids = data.dataset.get_duplicate_index("train").clusters["train"].related_ids
    expected = CLASS_COUNT * len(range(1, file_count, 100))
    print(f"{len(ids):,} files, {len(ids) - len(np.unique(ids)):,} of {expected:,} mirrors found")
    print(f"manifest: {len(str(description)) / 1e6:.0f} MB")
    split, data.num_workers = data.get_split("train"), 1
    print(f"index: {(split.images.names.nbytes + split.labels.nbytes) / 1e6:.0f} MB")
    existing_children = set(psutil.Process().children())
    for step, _ in enumerate(itertools.islice(data.train_dataloader(), 301)):
        if step % 100 == 0:
            (worker,) = set(psutil.Process().children()) - existing_children
            private_mb = worker.memory_full_info().uss / 1e6
            print(f"worker after {step * data.batch_size:,} images: {private_mb:.0f} MB private")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache_directory:
        os.environ["VGG_LAB_CACHE"] = cache_directory
        main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
