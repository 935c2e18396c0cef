"""No held-out metric includes an image that the model was trained on.

The labels are random, so a model can only memorize them, and accuracy without leakage is 50%.
"""

import json
import shutil
from pathlib import Path

import pytest
from PIL import Image, ImageEnhance

from tests.support import TINY, generate_image, read_csv_rows, run_failing_command, run_job
from vgg_lab import ImageDataModule
from vgg_lab.data.splits.dataset_splits import DataSplits, redact_description
from vgg_lab.tasks.scoring import choose_split
from vgg_lab.utils.errors import UserError

pytestmark = pytest.mark.usefixtures("skip_figures")

OVERFIT = [
    *TINY,
    *"data=folder data.resize=8 data.batch_size=40 data.augment.area=null".split(),
    *"data.augment.flip=false model.dropout=0 model.hidden=[128]".split(),
]


def write_random_dataset(root, count=200, start=0, suffix="png"):
    for index in range(start, start + count):
        (directory := Path(root, "ab"[index % 2])).mkdir(parents=True, exist_ok=True)
        generate_image(index, (64, 64)).save(directory / f"{index}.{suffix}")
    return Path(root)


def create_near_duplicates(image):
    """Return the original, a resized and a brightened version of `image`."""
    return [image, image.resize((40, 40)), ImageEnhance.Brightness(image).enhance(1.3)]


def get_image_ids(split):
    """Return the image IDs in `split`, parsed from file names such as 12.png or 12-copy.jpg."""
    return {Path(split.images.get_path(index)).stem.split("-")[0] for index in range(len(split))}


def select_held_out(root, *trained_on, source="folder"):
    return choose_split(DataSplits(source, root, 0.2, trained_on=trained_on), None)[1]


@pytest.fixture(scope="module")
def overfitted_run(tmp_path_factory):
    """Return a dataset root, and a checkpoint that has memorized its 160 training images."""
    directory = tmp_path_factory.mktemp("overfitted")
    root = write_random_dataset(directory / "images")
    run_job("train", directory / "run", *OVERFIT, f"data.root={root}", "trainer.max_epochs=25")
    return root, directory / "run" / "checkpoints" / "last.ckpt"


@pytest.mark.parametrize("export_format", [None, "onnx", "pt2", "torchvision"])
def test_a_copy_of_the_training_directory_scores_at_chance(overfitted_run, export_format):
    root, weights = overfitted_run
    write_random_dataset(shutil.copytree(root, "copy"), 1, start=200)
    if export_format:
        weights = (
            "out/"
            + run_job("export", "out", f"weights={weights}", f"format={export_format}")["file"]
        )
        assert str(root).encode() not in Path(weights).read_bytes()
    result = run_job("evaluate", "a", f"weights={weights}", "data=folder", "data.root=copy")
    assert (result["test"]["count"], result["left_out"]) == (41, 160)
    assert result["test"]["top1"] < 0.7


def test_fine_tuning_validates_only_on_unseen_images(overfitted_run):
    root, weights = overfitted_run
    arguments = [*OVERFIT, f"data.root={root}", f"weights={weights}", "trainer.max_epochs=1"]
    val = run_job("train", "tuned", *arguments, "data.val_fraction=0.5")["val"]
    assert val["count"] == 40 and val["top1"] < 0.7


def test_an_svm_is_scored_only_on_unseen_images(overfitted_run):
    root, weights = overfitted_run
    shutil.copytree(root, "x/test")
    write_random_dataset("x/train", 20, start=300)
    assert (
        run_job("features", "a", f"weights={weights}", "images=x", "svm=true")["test"]["count"]
        == 40
    )


def test_evaluate_applies_or_rejects_every_data_key(overfitted_run):
    weights = f"weights={overfitted_run[1]}"
    train_metrics = run_job("evaluate", "a", weights, "split=train")["test"]
    assert train_metrics["count"] == 160 and train_metrics["top1"] > 0.9
    assert run_job("evaluate", "b", weights, "data.val_fraction=0.1")["test"]["count"] == 20
    assert "no effect" in run_failing_command(
        "evaluate", weights, "data.val_fraction=0.1", "split=all"
    )
    assert "no effect on evaluate" in run_failing_command(
        "evaluate", weights, "data.augment.flip=true"
    )


@pytest.mark.parametrize("suffix", ["png", "jpg"])
def test_the_manifest_identifies_images_by_content(suffix):
    dataset = DataSplits("folder", write_random_dataset("x", 60, suffix=suffix), 0.2)
    description, val_ids = dataset.describe(), get_image_ids(dataset.get_split("val"))
    rows = []
    for file in Path("x").glob("*/*"):
        rows.append(f"{shutil.copy(file, file.stem + '-renamed' + file.suffix)},{file.parent.name}")
        Path("saved", file.parent.name).mkdir(parents=True, exist_ok=True)
        for index, image in enumerate(create_near_duplicates(Image.open(file))):
            image.save(f"saved/{file.parent.name}/{file.stem}-{index}.jpg", quality=80)
    Path("all.csv").write_text("\n".join(rows))
    shutil.rmtree("x")
    export_description = json.loads(json.dumps(redact_description(description)))
    assert get_image_ids(select_held_out("all.csv", export_description)) == val_ids
    assert get_image_ids(select_held_out("saved", description)) == val_ids
    assert get_image_ids(select_held_out("saved", export_description)) == val_ids
    assert "root" not in export_description
    assert export_description["record"][0].keys() == {"source", "digests", "signatures", "radii"}


def test_the_manifest_accumulates_over_fine_tuning_teachers_resuming_and_ensembles():
    initial, teacher = (
        DataSplits("folder", write_random_dataset(f"x{start}", 20, start), 0).describe()
        for start in (0, 20)
    )
    data = ImageDataModule("folder", write_random_dataset("student", 20, 40))
    data.add_training_history(initial)
    data.add_training_history(teacher)
    resumed = ImageDataModule("folder", "student")
    resumed.restore(data.describe())
    assert resumed.describe() == data.describe()
    write_random_dataset("everything", 70)
    new_ids = {str(index) for index in range(60, 70)} | get_image_ids(data.get_split("val"))
    assert get_image_ids(select_held_out("everything", resumed.describe())) == new_ids
    assert len(select_held_out("everything", initial, None, teacher)) == 30
    with pytest.raises(UserError, match="No held-out image"):
        select_held_out("x0", initial)
    continued = DataSplits("folder", "x0", 0.5, trained_on=[initial])
    assert not continued.has_split("val") and len(continued.get_split("train")) == 20
    write_random_dataset("presplit/train", 10, 100)
    write_random_dataset("presplit/test", 10, 15)
    assert len(DataSplits("folder", "presplit", 0, trained_on=[initial]).get_split("test")) == 5


def test_duplicates_of_held_out_images_are_excluded_from_training(caplog):
    write_random_dataset("x/train", 40)
    write_random_dataset("x/val", 10)
    write_random_dataset("x/test", 4, 100)
    generate_image(20, (64, 64)).save("x/test/b/20-saved.jpg")
    dataset = DataSplits("folder", "x", 0.2)
    assert get_image_ids(dataset.get_split("train")) == {str(index) for index in range(10, 40)} - {
        "20"
    }
    assert len(dataset.get_split("val")) == 10 and "11 of 40 images are left out" in caplog.text


def test_near_duplicates_stay_in_one_split_and_are_reported():
    for file in sorted(write_random_dataset("x", 50).glob("*/*")):
        for index, image in enumerate(create_near_duplicates(Image.open(file))):
            image.save(file.with_name(f"{file.stem}-{index}.jpg"))
    Path("x/a/0-1.jpg").rename("x/b/0-1.jpg")
    train, val = map(DataSplits("folder", "x", 0.2).get_split, ("train", "val"))
    assert len(val) == 40 and not get_image_ids(train) & get_image_ids(val)
    run_job("check_data", "checked", "data.root=x")
    kinds = sorted(row["kind"] for row in read_csv_rows("checked/problems.csv"))
    assert kinds == ["near-copy across classes"] + ["near-copy within a split"] * 49


def test_a_benchmark_keeps_its_published_test_split_unless_it_was_trained_on():
    digits = DataSplits("digits", None, 0.1)
    description, test = digits.describe(), digits.get_split("test")
    assert len(DataSplits("digits", None, 0.5, trained_on=[description]).get_split("val")) == len(
        digits.get_split("val")
    )
    for index in range(4):
        Path("x", str(index)).mkdir(parents=True)
        test.images.read(index).save(f"x/{index}/0.png")
    leaked = DataSplits("folder", "x", 0).describe()
    assert len(select_held_out(None, description, leaked, source="digits")) == len(test) - 4
    leaked["record"][0]["source"] = "digits"  # simulates duplicates within the benchmark
    assert len(select_held_out(None, description, leaked, source="digits")) == len(test)


def test_weights_of_release_0_1_0_are_scored_on_their_held_out_images():
    dataset = DataSplits("folder", write_random_dataset("x", 40), 0.2)
    legacy = dataset.describe() | {
        "fingerprint": dataset.get_original("train").compute_checksum(names_only=True)
    }
    for key in ("record", "val_digests", "group_digests"):
        del legacy[key]
    legacy["split_version"] = 1
    val_ids = get_image_ids(dataset.get_split("val"))
    write_random_dataset(shutil.copytree("x", "copy"), 10, start=40)
    new_ids = {str(index) for index in range(40, 50)}
    assert get_image_ids(select_held_out("copy", legacy)) == val_ids | new_ids
    exported = redact_description(legacy)
    shutil.move("x", "moved")
    assert get_image_ids(select_held_out("copy", exported)) == val_ids | new_ids
    assert get_image_ids(select_held_out("moved", legacy)) == val_ids
    assert val_ids <= get_image_ids(select_held_out("copy", legacy)) < val_ids | new_ids


def test_the_fingerprint_depends_on_image_contents():
    before = (
        DataSplits("folder", write_random_dataset("x", 4), 0).get_split("train").compute_checksum()
    )
    generate_image(9, (64, 64)).save("x/a/0.png")
    assert DataSplits("folder", "x", 0).get_split("train").compute_checksum() != before
