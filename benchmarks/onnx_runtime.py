"""Classify images with ONNX Runtime, without importing torch.

python -m benchmarks.onnx_runtime MODEL.onnx IMAGE_DIRECTORY
"""

import json
import sys
from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image

from vgg_lab.launch.processes import keep_freed_memory


def load_center_crop(file):
    image = Image.open(file).convert("RGB")
    scaled = 256 * np.array(image.size) // min(image.size)
    corner = ((scaled - 224) / 2).round()
    box = np.array([corner, corner + 224]) * image.size / scaled
    crop = image.resize((224, 224), Image.Resampling.BILINEAR, tuple(box.flat))
    return np.float32(crop).transpose(2, 0, 1) / 255


if __name__ == "__main__":
    keep_freed_memory()
    session, predictions = onnxruntime.InferenceSession(sys.argv[1]), []
    files = sorted(Path(sys.argv[2]).glob("*/*"))
    for start in range(0, len(files), 16):
        images = np.stack([load_center_crop(file) for file in files[start : start + 16]])
        predictions += session.run(None, {"images": images})[0].argmax(1).tolist()
    print(json.dumps({"class_indices": predictions}))
