"""The training manifest: the images that a model has trained on, stored with its weights.

In a description from `DataSplits.describe`, it is the list under "record". Each entry has the
"source" of its images, and the arrays of a `ManifestEntry` in base64.
"""

import base64
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from vgg_lab.data.duplicates.fingerprints import UNREADABLE, compute_digest
from vgg_lab.data.duplicates.neighbors import find_neighbors
from vgg_lab.data.split import Split

Description = dict[str, Any]
_DTYPES = {"digests": "<u8", "signatures": "i1", "radii": "u1", "sketches": "i1"}


@dataclass
class ManifestEntry:
    """Images from one source. Each of `arrays` has a row per image; a benchmark has no arrays.

    Its keys are "signatures" and "radii", or "sketches" in checkpoint formats 1 and 2.
    """

    source: str
    digests: np.ndarray
    arrays: dict[str, np.ndarray] = field(default_factory=dict)

    def take(self, indices: np.ndarray) -> "ManifestEntry":
        arrays = {key: array[indices] for key, array in self.arrays.items()}
        return ManifestEntry(self.source, self.digests[indices], arrays)


def create_entry(source: str, split: Split, radii: np.ndarray) -> ManifestEntry:
    """Return the entry for a split that has been fingerprinted."""
    assert split.fingerprints is not None
    signatures = split.fingerprints.signatures
    arrays = {"signatures": signatures, "radii": radii} if signatures.size else {}
    return ManifestEntry(source, split.fingerprints.digests, arrays)


def encode_manifest(manifest: Sequence[ManifestEntry]) -> list[dict[str, str]]:
    """Return the manifest as text, with each image once and with its signature if it has one."""
    entries, seen_digests = [], np.array([UNREADABLE], np.uint64)
    for entry in sorted(manifest, key=lambda entry: "signatures" not in entry.arrays):
        digests, first_rows = np.unique(entry.digests, return_index=True)
        if (is_new := ~np.isin(digests, seen_digests)).any():
            seen_digests = np.concatenate([seen_digests, digests])
            new_entry = entry.take(first_rows[is_new])
            arrays = {"digests": new_entry.digests, **new_entry.arrays}
            texts = {key: encode_array(array, _DTYPES[key]) for key, array in arrays.items()}
            entries.append({"source": entry.source, **texts})
    return entries


def decode_manifest(entries: Sequence[dict[str, str]]) -> list[ManifestEntry]:
    manifest = []
    for entry in entries:
        arrays = {key: decode_array(entry[key], _DTYPES[key]) for key in _DTYPES if entry.get(key)}
        digests = arrays.pop("digests")
        for key in arrays.keys() - {"radii"}:
            arrays[key] = arrays[key].reshape(len(digests), -1)
        manifest.append(ManifestEntry(entry["source"], digests, arrays))
    return manifest


def encode_array(array: np.ndarray, dtype: str = "<u8") -> str:
    return base64.b64encode(array.astype(dtype).tobytes()).decode()


def decode_array(text: str, dtype: str = "<u8") -> np.ndarray:
    return np.frombuffer(base64.b64decode(text), dtype)


def concatenate_digests(manifest: Sequence[ManifestEntry]) -> np.ndarray:
    digests = np.concatenate([np.zeros(0, np.uint64), *(entry.digests for entry in manifest)])
    return digests[digests != UNREADABLE]


def exclude_digests(manifest: Sequence[ManifestEntry], digests: np.ndarray) -> list[ManifestEntry]:
    entries = (entry.take(~np.isin(entry.digests, digests)) for entry in manifest)
    return [entry for entry in entries if len(entry.digests)]


def compute_group_digests(split: Split) -> np.ndarray:
    """Return a digest of each image's group ID, or 0 if it has none."""
    if split.groups is None:
        return np.zeros(len(split), np.uint64)
    groups, inverse = np.unique(split.groups, return_inverse=True)
    digests = [compute_digest(group) if group else 0 for group in groups.tolist()]
    return np.array(digests, np.uint64)[inverse]


def match_signatures(signatures: np.ndarray, manifest: Sequence[ManifestEntry]) -> np.ndarray:
    """Return whether each signature lies within the radius of an image in `manifest`."""
    parts = [entry.arrays for entry in manifest if "signatures" in entry.arrays]
    if not parts or not signatures.size:
        return np.zeros(len(signatures), bool)
    vectors = np.concatenate([signatures, *(part["signatures"] for part in parts)])
    radii = np.concatenate([np.zeros(len(signatures)), *(part["radii"] for part in parts)])
    neighbors, distances = find_neighbors(vectors, 2, np.arange(len(vectors)) < len(signatures))
    return (distances < radii[neighbors]).any(axis=1)[: len(signatures)] & signatures.any(axis=1)
