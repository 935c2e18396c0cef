"""Names of the unsupported file formats, for error messages."""

from collections import Counter
from collections.abc import Iterable

from vgg_lab.utils.errors import UserError

_CONVERT_IMAGES = "Convert the images to PNG or TIFF."
_CONVERT_ARRAYS = "Save the images and labels as arrays in one .npz file, or as image files."
# A hint, and then each format's name with its suffixes.
_FORMATS = {
    _CONVERT_IMAGES: {
        "NIfTI": ".nii .nii.gz",
        "NRRD": ".nrrd",
        "MetaImage": ".mha .mhd",
        "whole-slide": ".svs .ndpi .mrxs .scn",
        "microscope": ".czi .nd2 .lif",
        "FITS": ".fits",
        "camera raw": ".cr2 .cr3 .nef .arw .dng .raf .orf .rw2",
        "JPEG 2000": ".jp2 .j2k",
        "JPEG XL": ".jxl",
        "OpenEXR": ".exr",
        "Photoshop": ".psd",
        "SVG": ".svg",
        "PDF": ".pdf",
    },
    "Extract the frames as images.": {"video": ".mp4 .avi .mov .mkv .webm"},
    _CONVERT_ARRAYS: {
        "HDF5": ".h5 .hdf5 .h5.gz",
        "MATLAB": ".mat",
        "NumPy": ".npy",
        "PyTorch": ".pt .pth",
        "pickle": ".pkl .pickle .p",
        "TFRecord": ".tfrecord .tfrecords .tfrec",
        "LMDB": ".mdb .lmdb",
        "RecordIO": ".rec",
        "Zarr": ".zarr .zarray",
    },
    "Save the dataset as parquet.": {"Arrow": ".arrow .feather"},
    'Save the table as "CSV UTF-8".': {
        "Excel": ".xlsx .xls",
        "OpenDocument": ".ods",
        "XML": ".xml",
        "SQLite": ".sqlite .sqlite3",
    },
    "Unpack it first.": {
        "RAR": ".rar",
        "7-Zip": ".7z",
        "Zstandard": ".zst",
        "gzip": ".gz",
        "bzip2": ".bz2",
        "xz": ".xz",
    },
}


def describe_format(file_name: str) -> str | None:
    """Return a sentence that names a file's unsupported format, or None for any other file."""
    name = file_name.lower()
    if ".tfrecord-" in name:  # train.tfrecord-00000-of-00004
        name = ".tfrecord"
    for hint, formats in _FORMATS.items():
        for format_name, suffixes in formats.items():
            for suffix in suffixes.split():
                if name.endswith(suffix):
                    return f"{format_name} files ({suffix}) are not supported. {hint}"
    return None


def describe_formats(file_names: Iterable[str]) -> str | None:
    """Return `describe_format` for the most frequent unsupported format among `file_names`."""
    counts = Counter(filter(None, map(describe_format, file_names)))
    return counts.most_common(1)[0][0] if counts else None


def reject_unsupported_files(origin: object, file_names: Iterable[str]) -> None:
    """Raise UserError if any of `file_names` has an unsupported format."""
    if description := describe_formats(file_names):
        raise UserError(f"{origin}: {description}")
