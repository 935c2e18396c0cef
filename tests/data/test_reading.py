import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageCms, PngImagePlugin
from torchvision.transforms import functional

from tests.support import generate_image
from vgg_lab.data import reading
from vgg_lab.data.reading import UnreadableImageError, read_image, read_size
from vgg_lab.data.splits.dataset_splits import DataSplits
from vgg_lab.data.transforms.resize import DEFAULT_POLICY

RGB_IMAGE = generate_image(0)
GRAY_IMAGE = RGB_IMAGE.convert("L")


@pytest.mark.parametrize(
    ("image", "expected", "image_format"),
    [
        (GRAY_IMAGE, GRAY_IMAGE, "PNG"),
        (Image.fromarray(np.array(GRAY_IMAGE, dtype=np.uint16) * 257), GRAY_IMAGE, "PNG"),
        (Image.fromarray(np.array(GRAY_IMAGE, dtype=np.uint16) * 257), GRAY_IMAGE, "TIFF"),
        (Image.fromarray(np.array(GRAY_IMAGE, dtype=np.float32) / 255), GRAY_IMAGE, "TIFF"),
        (RGB_IMAGE.quantize(), RGB_IMAGE.quantize(), "GIF"),
        (RGB_IMAGE.convert("RGBA"), RGB_IMAGE, "PNG"),
        (Image.new("RGBA", (4, 4), (9, 9, 9, 0)), Image.new("RGB", (4, 4), "white"), "PNG"),
        (RGB_IMAGE.convert("CMYK"), RGB_IMAGE, "TIFF"),
    ],
)
def test_any_mode_and_format_is_decoded_despite_a_wrong_suffix(image, expected, image_format):
    image.save("x.JPEG", image_format)
    assert np.array_equal(read_image(Path("x.JPEG")), expected.convert("RGB"))


@pytest.mark.parametrize("image_format", ["PNG", "JPEG", "TIFF", "WEBP"])
@pytest.mark.parametrize(
    ("orientation", "transpose_method"),
    [(6, "ROTATE_90"), (8, "ROTATE_270"), (3, "ROTATE_180"), (5, "TRANSPOSE")],
)
def test_exif_orientation_is_applied(image_format, orientation, transpose_method):
    exif = Image.Exif()
    exif[0x0112] = orientation
    options = {"quality": 98} if image_format in ("JPEG", "WEBP") else {}
    RGB_IMAGE.transpose(Image.Transpose[transpose_method]).save(
        "x", image_format, exif=exif, **options
    )
    assert read_size(Path("x")) == RGB_IMAGE.size
    assert np.abs(np.array(read_image(Path("x")), dtype=int) - RGB_IMAGE).mean() < 4


def test_a_corrupt_exif_block_is_ignored():
    RGB_IMAGE.save("x.jpg", exif=b"Exif\x00\x00broken block")
    assert read_image(Path("x.jpg")).size == RGB_IMAGE.size


@pytest.mark.parametrize("fraction", [0, 0.1, 0.9])
def test_a_truncated_file_is_reported(fraction):
    generate_image(0, (200, 200)).save("truncated.jpg")
    data = Path("truncated.jpg").read_bytes()
    Path("truncated.jpg").write_bytes(data[: int(len(data) * fraction)])
    with pytest.raises(UnreadableImageError, match=r"truncated\.jpg"):
        read_image(Path("truncated.jpg"))


def test_the_pixel_limit_is_independent_of_pillows_limit(monkeypatch):
    RGB_IMAGE.save("x.png")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    assert read_image(Path("x.png")).size == RGB_IMAGE.size and Image.MAX_IMAGE_PIXELS == 10
    monkeypatch.setattr(reading, "MAX_PIXELS", 1000)
    with pytest.raises(UnreadableImageError, match="40x30 is over the limit"):
        read_image(Path("x.png"))


@pytest.mark.parametrize("size", [(500, 375), (333, 500), (100, 61), (256, 256)])
def test_the_center_crop_matches_torchvision(size):
    image = Image.fromarray(
        np.random.default_rng(0).integers(0, 256, (*size[::-1], 3), dtype=np.uint8)
    )
    expected = torch.tensor(np.array(functional.center_crop(functional.resize(image, 256), 224)))
    difference = (DEFAULT_POLICY.resize_center(image, 224, 256).int() - expected).abs()
    assert difference.max() <= 1  # rounding


def write_16_bit_png(file, values):
    """Encode the PNG manually, because Pillow cannot write 16-bit color."""

    def encode_chunk(chunk_type, data):
        return (
            struct.pack(">I", len(data))
            + chunk_type
            + data
            + struct.pack(">I", zlib.crc32(chunk_type + data))
        )

    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    header = struct.pack(
        ">IIBBBBB", *values.shape[1::-1], 16, {3: 2, 4: 6}[values.shape[2]], 0, 0, 0
    )
    chunks = (
        encode_chunk(b"IHDR", header)
        + encode_chunk(b"IDAT", zlib.compress(rows))
        + encode_chunk(b"IEND", b"")
    )
    Path(file).write_bytes(b"\x89PNG\r\n\x1a\n" + chunks)


@pytest.mark.parametrize("white_level", [1023, 4095, 65535])
def test_low_bit_depths_in_16_bit_files_keep_their_contrast(white_level):
    values = (np.array(RGB_IMAGE) * (white_level / 255)).round().astype(np.uint16)
    write_16_bit_png("color.png", values)
    write_16_bit_png("opaque.png", np.dstack([values, np.full(values.shape[:2], 65535)]))
    assert np.array_equal(read_image(Path("opaque.png")), RGB_IMAGE)
    values[0, 0] = 65535  # a hot pixel
    Image.fromarray(values[..., 0]).save("gray.tif")
    assert np.array_equal(read_image(Path("color.png")), RGB_IMAGE)
    assert np.array_equal(
        np.array(read_image(Path("gray.tif")))[1:, :, 0], np.array(RGB_IMAGE)[1:, :, 0]
    )
    with pytest.raises(UnreadableImageError, match="white level is 255"):
        read_image(Path("gray.tif"), white_level=255)


def test_icc_profiles_are_applied_to_user_images_but_not_to_imagenet():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"....", 1).replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    Path("x/train/a").mkdir(parents=True)
    RGB_IMAGE.save("x/train/a/0.png", icc_profile=swapped)
    user_image, imagenet_image = (
        DataSplits(source, "x", 0).get_split("train").images.read(0)
        for source in ("folder", "imagenet")
    )
    assert np.abs(np.array(user_image, dtype=int)[..., ::-1] - RGB_IMAGE).max() <= 1
    assert np.array_equal(imagenet_image, RGB_IMAGE)


def test_pngs_with_large_metadata_are_read():
    text = PngImagePlugin.PngInfo()
    text.add_itxt("history", "edit " * 400_000, zip=True)
    RGB_IMAGE.save("x.png", pnginfo=text, icc_profile=bytes(2_000_000))
    assert np.array_equal(read_image(Path("x.png")), RGB_IMAGE)


def test_heic_orientation_is_applied_and_a_missing_extra_is_reported(monkeypatch):
    exif = Image.Exif()
    exif[0x0112] = 6
    RGB_IMAGE.transpose(Image.Transpose.ROTATE_90).save("x.heic", exif=exif.tobytes(), quality=95)
    assert read_size(Path("x.heic")) == RGB_IMAGE.size
    assert np.abs(np.array(read_image(Path("x.heic")), dtype=int) - RGB_IMAGE).mean() < 4
    monkeypatch.setattr(reading, "_FORMATS", ("JPEG",))
    with pytest.raises(UnreadableImageError, match=r"vgg-lab\[heic\]"):
        read_image(Path("x.heic"))
