"""A VGG trunk as the backbone of torchvision's Faster R-CNN."""

import torch
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.ops import MultiScaleRoIAlign

import vgg_lab


def detector(weights="vgg16", num_classes=21, **options):
    trunk = vgg_lab.feature_trunk(weights)  # relu5_3 in VGG16: 512 channels at stride 16
    return FasterRCNN(
        trunk,
        num_classes,
        image_mean=[0, 0, 0],  # the trunk normalises for itself
        image_std=[1, 1, 1],
        rpn_anchor_generator=AnchorGenerator([(32, 64, 128, 256)], [(0.5, 1, 2)]),
        box_roi_pool=MultiScaleRoIAlign(list(trunk.channels), output_size=7, sampling_ratio=2),
        **options,
    )


if __name__ == "__main__":
    target = {"boxes": torch.tensor([[40.0, 60, 200, 220]]), "labels": torch.tensor([1])}
    print(detector(min_size=300)([torch.rand(3, 300, 400)], [target]))
