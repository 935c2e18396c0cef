"""A tuned torchvision script for a GPU, which imports nothing of vgg-lab.

python -m benchmarks.torchvision_predict WEIGHTS ROOT classifies the images. Without ROOT, it
writes untrained weights, which take as long as trained ones.
"""

import multiprocessing
import os
import sys

import torch
import torchvision
from torchvision import transforms


@torch.inference_mode()
def predict_labels(weights, root):
    with torch.device("meta"):
        model = torchvision.models.vgg16()
    model.load_state_dict(torch.load(weights, mmap=True), assign=True)
    dtype = torch.bfloat16 if torch.cuda.is_bf16_supported(False) else torch.float16
    model.to("cuda", dtype, memory_format=torch.channels_last).eval()
    crop = [transforms.Resize(256), transforms.CenterCrop(224), transforms.PILToTensor()]
    batches = torch.utils.data.DataLoader(
        torchvision.datasets.ImageFolder(root, transforms.Compose(crop)),
        batch_size=128,
        num_workers=min(16, len(os.sched_getaffinity(0))),
        pin_memory=True,
        multiprocessing_context=multiprocessing.get_context("fork"),
    )
    statistics = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], device="cuda")
    mean, std = 255 * statistics[:, :, None, None]
    labels = []
    for pixels, _ in batches:
        images = (pixels.cuda(non_blocking=True) - mean) / std
        labels.append(model(images.to(dtype, memory_format=torch.channels_last)).argmax(1))
    return torch.cat(labels).tolist()


if __name__ == "__main__":
    if len(sys.argv) == 2:
        torch.save(torchvision.models.vgg16().state_dict(), sys.argv[1])
    else:
        print(predict_labels(*sys.argv[1:]))
