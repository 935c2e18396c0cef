"""Duplicates are detected at any size and verified on pixels. Merely similar images are kept."""

import io
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageEnhance, ImageOps
from sklearn.datasets import load_digits

from tests.support import generate_image
from vgg_lab import ImageDataModule
from vgg_lab.data.duplicates import array_cache, fingerprints, neighbors
from vgg_lab.data.duplicates import sketches as legacy_duplicates
from vgg_lab.data.duplicates.clustering import find_duplicates
from vgg_lab.data.duplicates.fingerprints import SIGNATURE, compute_fingerprints
from vgg_lab.data.images import ArrayImages
from vgg_lab.data.splits.dataset_splits import DataSplits, redact_description
from vgg_lab.data.splits.manifest import decode_manifest, encode_array
from vgg_lab.tasks.scoring import choose_split
from vgg_lab.utils.files import get_cache_directory


def save_image(image, path, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)


def write_scenes(root, seeds, suffix="png", transform=lambda image: image):
    for seed in seeds:
        save_image(
            transform(generate_image(seed, (48, 48))), f"{root}/{'ab'[seed % 2]}/{seed}.{suffix}"
        )


def add_noise(image, sigma, generator):
    pixels = np.asarray(image) + generator.normal(0, sigma, (image.height, image.width, 1))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def draw_scratched_part(label, generator):
    """Draw a shape on a fixed background. Images of one `label` differ only in a scratch."""
    image = Image.new("RGB", (64, 64), (30, 30, 35))
    draw = ImageDraw.Draw(image)
    (draw.ellipse if label else draw.rectangle)([8, 12, 55, 50], fill=(150, 190, 140))
    draw.line(generator.integers(18, 46, 4).tolist(), fill=(60, 60, 60), width=2)
    return add_noise(image, 4, generator)


def cluster_arrays(images):
    collection = ArrayImages(np.stack(images), np.arange(len(images)), "")
    return find_duplicates([collection], [compute_fingerprints(collection, SIGNATURE, 0)], 0)[0]


def get_stems(split):
    return {Path(split.images.get_path(index)).stem for index in range(len(split))}


def get_unseen_stems(root, description):
    return get_stems(
        choose_split(DataSplits("folder", root, 0.2, trained_on=[description]), None)[1]
    )


def reencode_jpeg(image):
    image.save(stream := io.BytesIO(), "JPEG", quality=60)
    return Image.open(stream)


TRANSFORMS = {
    "jpeg": reencode_jpeg,
    "mirror": ImageOps.mirror,
    "flip": ImageOps.flip,
    "rotate_90": lambda image: image.rotate(90),
    "stretch": lambda image: image.resize((100, 36)),
    "brighten": lambda image: ImageEnhance.Brightness(image).enhance(1.3),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_duplicates_of_val_images_are_removed_from_train(name):
    write_scenes("x/train", range(12))
    write_scenes("x/val", range(4), transform=TRANSFORMS[name])
    assert get_stems(DataSplits("folder", "x", 0.2).get_split("train")) == set(
        map(str, range(4, 12))
    )


@pytest.mark.parametrize("name", TRANSFORMS)
def test_export_and_checkpoint_exclude_the_same_images(name):
    write_scenes("x", range(10))
    dataset = DataSplits("folder", "x", 0.2)
    description, expected = dataset.describe(), get_stems(dataset.get_split("val")) | {"10", "11"}
    write_scenes("altered", range(12), "jpg", TRANSFORMS[name])
    shutil.rmtree("x")
    assert get_unseen_stems("altered", description) == expected
    assert get_unseen_stems("altered", redact_description(description)) == expected


def test_a_burst_of_any_length_is_one_cluster():
    generator, lengths = np.random.default_rng(0), [150, 40, 2, 1]
    scenes = np.repeat(np.arange(4), lengths)
    ids = cluster_arrays([add_noise(generate_image(scene), 2, generator) for scene in scenes]).ids
    assert len(set(ids)) == len(set(zip(ids, scenes, strict=True))) == 4


def test_clusters_of_clusters_are_merged():
    generator = np.random.default_rng(0)
    frames = [add_noise(generate_image(0), 3, generator) for _ in range(6)]
    duplicates = [add_noise(frame, 0.5, generator) for frame in frames for _ in range(8)]
    assert len(set(cluster_arrays(duplicates).ids)) == 1


def test_bursts_stay_in_one_split():
    generator = np.random.default_rng(0)
    for scene in range(6):
        for frame in range(40):
            image = add_noise(generate_image(scene, (32, 32)), 2, generator)
            save_image(image, f"x/{'ab'[scene % 2]}/{scene}_{frame}.jpg", quality=90)
    scenes = [stem[0] for stem in get_stems(DataSplits("folder", "x", 0.2).get_split("val"))]
    assert np.unique(scenes, return_counts=True)[1].tolist() == [40, 40]


def test_similar_images_are_not_duplicates():
    generator = np.random.default_rng(0)
    digits = np.repeat(load_digits().images[:200, ..., None] * 15, 3, axis=-1).astype(np.uint8)
    textured = (np.array(generate_image(0)) + generator.integers(-20, 20, (30, 30, 40, 3))).astype(
        np.uint8
    )
    recolored = [
        np.roll(np.array(generate_image(0, color=(190, 70, 70))), shift, 2) for shift in range(3)
    ]
    for images in (digits, textured, recolored):
        assert len(set(cluster_arrays(images).related_ids)) == len(images)


def test_similar_images_are_neither_dropped_nor_matched_by_the_manifest():
    generator = np.random.default_rng(0)
    for directory, count in (("x/train", 20), ("x/test", 5), ("new", 10)):
        for index in range(2 * count):
            save_image(
                draw_scratched_part(index % 2, generator), f"{directory}/{index % 2}/{index}.png"
            )
    dataset = DataSplits("folder", "x", 0.2)
    assert [len(dataset.get_split(name)) for name in ("train", "val", "test")] == [32, 8, 10]
    assert not dataset.get_split("test").shares_group.any()
    assert len(get_unseen_stems("new", redact_description(dataset.describe()))) == 20


def test_augmented_exports_stay_in_one_split_and_are_not_dropped():
    for seed in range(10):
        scene = generate_image(seed, (64, 64))
        versions = scene, scene.rotate(12, Image.Resampling.BILINEAR), scene.crop((6, 2, 62, 58))
        for index, image in enumerate(versions):
            save_image(image, f"x/{'ab'[seed % 2]}/{seed}_{index}.png")
    train, val = map(DataSplits("folder", "x", 0.2).get_split, ("train", "val"))
    assert (len(train), len(val), len({stem[0] for stem in get_stems(val)})) == (24, 6, 2)


def test_shifted_views_of_one_design_still_give_a_val():
    for index in range(20):
        left, top = divmod(index // 2, 4)
        view = generate_image(index % 2, (72, 72)).crop(
            (2 * left, 2 * top, 2 * left + 64, 2 * top + 64)
        )
        save_image(view, f"x/{index % 2}/{index}.png")
    assert len(DataSplits("folder", "x", 0.2).get_split("val")) == 4


def test_the_forest_finds_neighbors_beyond_the_exhaustive_size():
    generator = np.random.default_rng(0)
    vectors = generator.normal(0, 30, (3000, 32))
    vectors = np.concatenate([vectors, vectors + generator.normal(0, 2, vectors.shape)])
    indices, _ = neighbors.find_neighbors(vectors.clip(-127, 127).astype(np.int8), 2)
    assert np.array_equal(indices[:3000, 0], np.arange(3000, 6000))
    assert (indices[:, 0] != indices[:, 1]).all()


def test_a_missing_val_split_is_logged(caplog):
    for index in range(6):
        save_image(generate_image(index % 2), f"x/{'ab'[index % 2]}/{index}.png")
    assert not DataSplits("folder", "x", 0.2).has_split("val")
    assert "There is no val split" in caplog.text


@pytest.mark.parametrize(("seeds", "test_count"), [(range(10, 14), 0), (range(12, 18), 4)])
def test_images_in_val_do_not_count_as_test(seeds, test_count, caplog):
    write_scenes("x/train", range(6))
    write_scenes("x/val", range(10, 14))
    write_scenes("x/test", seeds, "jpg")
    dataset = DataSplits("folder", "x", 0.2)
    assert (len(dataset.get_split("val")), len(dataset.get_split("test"))) == (4, test_count)
    assert "also in val" in caplog.text
    assert len(DataSplits("folder", "x", 0.2, is_unrelated=True).get_split("test")) == len(seeds)


def test_files_replaced_during_a_run_are_recorded():
    write_scenes("x", range(6))
    data = ImageDataModule("folder", "x", val_fraction=0)
    data.describe()
    generate_image(6, (48, 48)).save("x/a/0.png")
    write_scenes("all", range(8), "jpg")
    assert get_unseen_stems("all", data.describe()) == {"7"}


def test_only_changed_files_are_reread(monkeypatch):
    monkeypatch.setattr(array_cache, "MIN_CACHED_COUNT", 5)
    write_scenes("x", range(10), "jpg")
    description, calls = DataSplits("folder", "x", 0).describe(), []
    generate_image(99).save("x/a/0.jpg")
    compute = fingerprints._compute_jpeg_digest
    monkeypatch.setattr(
        fingerprints, "_compute_jpeg_digest", lambda file: calls.append(file) or compute(file)
    )
    assert not DataSplits("folder", "x", 0).is_unchanged(description) and len(calls) == 1


@pytest.mark.parametrize("corruption", ["truncate", "empty", "zero", "purge"])
def test_a_corrupt_cache_is_rebuilt(corruption, monkeypatch, tmp_path):
    monkeypatch.setattr(array_cache, "MIN_CACHED_COUNT", 5)
    monkeypatch.setenv("VGG_LAB_CACHE", str(tmp_path / "cache"))
    write_scenes("x", range(10))
    expected = DataSplits("folder", "x", 0.2).describe()
    sizes = {file: file.stat().st_size for file in get_cache_directory("contents").glob("*.npz")}
    for file in sizes:
        data = file.read_bytes()
        zeroed = data[:180] + bytes(40) + data[220:]
        file.write_bytes({"truncate": data[:500], "zero": zeroed}.get(corruption, b""))
    if corruption == "purge":
        shutil.rmtree(tmp_path / "cache")
    assert DataSplits("folder", "x", 0.2).describe() == expected
    assert len(sizes) == 2 and sizes == {file: file.stat().st_size for file in sizes}


@pytest.fixture
def format_2_description():
    """Return release 0.4.0's description of images and their flipped copies, and its val stems."""
    write_scenes("x", range(20))
    for seed in range(20):
        save_image(
            ImageOps.mirror(generate_image(seed, (48, 48))), f"x/{'ab'[seed % 2]}/m{seed}.png"
        )
    full_split, cutoffs = DataSplits("folder", "x", 0).get_original("train"), {}
    is_val = full_split.select_holdout(0.2, cutoffs)
    train_fingerprints = compute_fingerprints(
        full_split.take(~is_val).images, legacy_duplicates.SKETCH
    )
    entry = {"source": "folder", "digests": encode_array(train_fingerprints.digests)}
    entry["sketches"] = encode_array(train_fingerprints.descriptors, "i1")
    description = {"source": "folder", "root": "x", "val_fraction": 0.2, "val_cutoffs": cutoffs}
    description |= {"fingerprint": full_split.compute_checksum(), "record": [entry]}
    description |= {"white_level": None, "split_version": 1}
    return description, get_stems(full_split.take(is_val))


def test_a_format_2_run_resumes_with_its_split(format_2_description):
    description, expected = format_2_description
    for _ in range(2):
        data = ImageDataModule("folder", "x")
        data.restore(description)
        assert get_stems(data.get_split("val")) == expected and len(data.get_split("train")) == 32
        assert data.dataset.is_unchanged(description) and data.get_split("val").shares_group.any()
        description = data.describe()


def test_format_2_perceptual_hashes_match_reencoded_images(format_2_description):
    description, val_stems = format_2_description
    exported = redact_description(description)
    write_scenes("saved", range(22), "jpg")
    shutil.rmtree("x")
    expected = {stem for stem in val_stems if stem.isdigit()} | {"20", "21"}
    assert get_unseen_stems("saved", description) == expected
    assert {"20", "21"} <= get_unseen_stems("saved", exported) <= expected
    for export_description in (exported, redact_description(description)):
        assert not any(
            "sketches" in entry.arrays for entry in decode_manifest(export_description["record"])
        )
