"""Train a small 2x upscaler with the perceptual loss.

python examples/upscaler.py photo.jpg
"""

import sys
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional
from torchvision.transforms import v2

import vgg_lab
from vgg_lab.data.reading import read_image


class Upscaler(nn.Module):
    def __init__(self, weights):
        super().__init__()
        self.detail = nn.Sequential(
            nn.Conv2d(3, 32, 5, padding=2),
            nn.ReLU(),
            nn.Conv2d(32, 12, 3, padding=1),
            nn.PixelShuffle(2),
        )
        self.loss = vgg_lab.PerceptualLoss(content="relu2_1", weights=weights)

    def forward(self, small):
        return functional.interpolate(small, scale_factor=2, mode="bilinear") + self.detail(small)


def train(photo, weights="vgg16", steps=200):
    """Returns the model, and each step's loss."""
    image = v2.functional.pil_to_tensor(read_image(Path(photo))) / 255
    model, crop, losses = Upscaler(weights), v2.RandomCrop(32), []
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)  # VGG's weights are not among them
    for _ in range(steps):
        sharp = torch.stack([crop(image) for _ in range(8)])
        loss = model.loss(model(functional.avg_pool2d(sharp, 2)), sharp)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return model, losses


if __name__ == "__main__":
    _, losses = train(sys.argv[1])
    print(f"The loss fell from {losses[0]:.3f} to {losses[-1]:.3f}")
