"""List the duplicates in a data set, and measure the recall on altered images.

python -m benchmarks.near_copies DATA_ROOT [SAMPLE_COUNT]
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

from vgg_lab.data.duplicates.clustering import find_duplicates
from vgg_lab.data.duplicates.fingerprints import SIGNATURE, compute_fingerprints
from vgg_lab.data.images import FileImages
from vgg_lab.data.listing import list_images
from vgg_lab.data.splits.manifest import ManifestEntry, match_signatures

TRANSFORMS = {
    "unchanged": lambda image: image,
    "half the size": lambda image: image.resize((image.width // 2, image.height // 2)),
    "mirrored": ImageOps.mirror,
    "rotated by 90 degrees": lambda image: image.rotate(90, expand=True),
    "20% brighter": lambda image: ImageEnhance.Brightness(image).enhance(1.2),
    "40% brighter": lambda image: ImageEnhance.Brightness(image).enhance(1.4),
    "rotated by 15 degrees": lambda image: image.rotate(15, Image.Resampling.BILINEAR),
    "cropped by 15%": lambda image: image.crop((0, 0, 0.85 * image.width, 0.85 * image.height)),
}


def main(root, sample_count=200):
    images, start_time = FileImages(root, list_images(root).paths), time.process_time()
    fingerprints = compute_fingerprints(images, SIGNATURE, workers=0, use_cache=False)
    (clusters,) = find_duplicates([images], [fingerprints], workers=0)
    print(f"{len(images.names):,} images, {time.process_time() - start_time:.1f} CPU seconds")
    for related_id in np.flatnonzero(np.bincount(clusters.related_ids) > 1):
        rows = np.flatnonzero(clusters.related_ids == related_id)
        kind = "duplicates" if np.ptp(clusters.ids[rows]) == 0 else "altered versions"
        print(f"  {kind}:", *map(images.get_path, rows))
    arrays = {"signatures": fingerprints.signatures, "radii": clusters.radii}
    manifest = [ManifestEntry("folder", fingerprints.digests, arrays)]
    rows = np.random.default_rng(0).permutation(len(images.names))[:sample_count]
    print("At JPEG quality 60: found as duplicates, kept in one split, matched by the manifest")
    for name, transform in TRANSFORMS.items() if len(rows) else ():
        with tempfile.TemporaryDirectory() as directory:
            for index, row in enumerate(rows):
                transform(images.read(row)).save(f"{directory}/{index:08}.jpg", quality=60)
            altered = FileImages(Path(directory), list_images(Path(directory)).paths)
            queries = compute_fingerprints(altered, SIGNATURE, workers=0, use_cache=False)
            original_clusters, altered_clusters = find_duplicates(
                [images, altered], [fingerprints, queries], workers=0
            )
        matches = (
            original_clusters.ids[rows] == altered_clusters.ids,
            original_clusters.related_ids[rows] == altered_clusters.related_ids,
            match_signatures(queries.signatures, manifest),
        )
        print(f"{name}:", *(f"{match.mean():.1%}" for match in matches), flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
