"""One generated data set in each layout that `data=folder` reads."""

import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
from PIL import Image

from benchmarks.scaling import write_random_images


def write_layouts(directory, count):
    """Write `count` images in each layout, and yield its name and the overrides that read it."""
    class_tree = write_random_images(Path(directory, "classes"), count)
    files = sorted(class_tree.glob("*/*"))
    labels = [int(file.parent.name[-1]) for file in files]

    def link_files(name, get_file_name=lambda file, label: file.name):
        (root := Path(directory, name)).mkdir()
        for file, label in zip(files, labels, strict=True):
            (root / get_file_name(file, label)).hardlink_to(file)
        return root

    roots = {"class folders": class_tree}
    rows = [(file.name, label) for file, label in zip(files, labels, strict=True)]
    roots["a CSV table"] = root = link_files("csv")
    (root / "labels.csv").write_text(
        "path,label\n" + "".join(f"{name},{label}\n" for name, label in rows)
    )
    roots["JSON Lines"] = root = link_files("jsonl")
    lines = (json.dumps({"file_name": name, "label": label}) + "\n" for name, label in rows)
    (root / "metadata.jsonl").write_text("".join(lines))
    roots["labels in file names"] = link_files(
        "names", lambda file, label: f"{'abcdefghij'[label] * 3}.{file.name}"
    )
    roots["`.cls` files"] = root = link_files("cls")
    for name, label in rows:
        (root / name).with_suffix(".cls").write_text(str(label))
    roots["parquet"] = Path(directory, "train.parquet")
    images = [{"bytes": file.read_bytes(), "path": file.name} for file in files]
    pyarrow.parquet.write_table(pyarrow.table({"image": images, "label": labels}), roots["parquet"])
    roots["`.npz`"] = Path(directory, "arrays.npz")
    pixels = np.stack([Image.open(file).resize((60, 60)) for file in files])
    np.savez_compressed(roots["`.npz`"], x_train=pixels, y_train=labels)
    roots["a zip file"] = shutil.make_archive(str(Path(directory, "images")), "zip", class_tree)
    for name, root in roots.items():
        yield name, ["data=folder", f"data.root={root}"]
    dataset_overrides = (
        "+data.train._target_=torchvision.datasets.ImageFolder",
        f"+data.train.root={class_tree}",
    )
    yield "your own Dataset", ["data=dataset", *dataset_overrides]
