"""The loader's two decoding optimizations: the image cache and partial JPEG decoding."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import vgg_lab
from tests.support import generate_image
from vgg_lab.data import images as image_collections
from vgg_lab.data.batch import BatchIndices
from vgg_lab.data.io import image_cache
from vgg_lab.data.reading import UnreadableImageError, read_image


def create_noisy_image(size, seed=0):
    noise = np.random.default_rng(seed).integers(-25, 25, (size[1], size[0], 3))
    return Image.fromarray((np.asarray(generate_image(seed, size)) + noise).astype(np.uint8))


@pytest.mark.parametrize(
    "options", [{}, {"progressive": True}, {"subsampling": 0}, {"restart_marker_rows": 1}], ids=str
)
@pytest.mark.parametrize("fraction", [1, 0.25])
def test_partial_decoding_gives_the_same_rows_and_detects_truncation(options, fraction):
    file = Path("a.jpg")
    create_noisy_image((101, 203)).save(file, **options)
    full_image = np.asarray(read_image(file, detail=lambda *size: fraction))
    for row_fraction in (0.1, 32 / 203, 0.5):
        partial_image = np.asarray(
            read_image(
                file, detail=lambda *size, row_fraction=row_fraction: (fraction, row_fraction)
            )
        )
        row_count = round(row_fraction * len(full_image)) + 1
        assert np.array_equal(partial_image[:row_count], full_image[:row_count])
        assert not partial_image[-1].any()
    file.write_bytes(file.read_bytes()[:-200])
    with pytest.raises(UnreadableImageError, match="truncated"):
        read_image(file, detail=lambda *size: (fraction, 0.1))


@pytest.mark.parametrize("augment", [{"area": [0.3, 1]}, {"scale": [40, 80]}], ids=str)
def test_images_are_decoded_once_and_caching_does_not_change_crops(augment, monkeypatch):
    for index in range(6):
        os.makedirs(directory := f"x/{'train' if index < 4 else 'val'}/{index % 2}", exist_ok=True)
        create_noisy_image((400, 300), index).save(
            f"{directory}/{index}.{'png' if index % 3 else 'jpg'}"
        )

    def iterate_epochs(num_workers):
        data = vgg_lab.ImageDataModule(
            "folder", "x", image_size=32, batch_size=2, augment=augment, num_workers=num_workers
        )
        loaders = data.train_dataloader(), data.val_dataloader()
        for _ in range(3):
            yield data, [batch for loader in loaders for batch in loader]

    def read_and_log(file, *arguments):
        with open("decoded", "a") as log:  # a file, because decoding runs in worker processes
            log.write(f"{file}\n")
        return read_image(file, *arguments)

    monkeypatch.setattr(image_collections, "read_image", read_and_log)
    epochs = iterate_epochs(num_workers=2)
    cached_epochs = [next(epochs)]
    os.remove("decoded")
    cached_epochs += epochs
    assert not Path("decoded").exists()
    monkeypatch.setattr(image_cache, "_get_free_disk_bytes", lambda: 0)
    for epoch, ((data, batches), (_, uncached_batches)) in enumerate(
        zip(cached_epochs, iterate_epochs(0), strict=True)
    ):
        assert all(
            torch.equal(a.images, b.images) for a, b in zip(batches, uncached_batches, strict=True)
        )
        for name, batch, tolerance in (("train", batches[0], 4), ("val", batches[-1], 1e-4)):
            request = BatchIndices(batch.indices.numpy(), epoch if name == "train" else None)
            expected = data.build_crop_reader(name)[request].images
            assert (batch.images.permute(0, 2, 3, 1) * 255 - expected).abs().mean() < tolerance
    assert Path("decoded").exists()
