"""A researcher's own code. The files in conf/ plug each piece into vgg-lab.

Copy this directory anywhere, and run this inside it:

    python -m vgg_lab.train --config-dir conf experiment=squeeze_excite
"""

import torch
from lightning import Callback
from PIL import Image, ImageDraw
from torch import nn
from torch.nn import functional

import vgg_lab


class SqueezeExcite(nn.Module):
    """A block: it weighs each channel by what the whole map holds (Hu, Shen and Sun, 2018)."""

    def __init__(self, width, reduction=4):
        super().__init__()
        hidden = max(1, width // reduction)
        self.gate = nn.Sequential(
            nn.Linear(width, hidden), nn.ReLU(), nn.Linear(hidden, width), nn.Sigmoid()
        )

    def forward(self, maps):
        return maps * self.gate(maps.mean((2, 3)))[:, :, None, None]


class TwoLayerNet(nn.Module):
    """A whole model. It gets normalised images, and must take `num_classes`."""

    def __init__(self, num_classes, width=32):
        super().__init__()
        self.conv = nn.Conv2d(3, width, 3, padding=1)
        self.fc = nn.Linear(width * 4 * 4, num_classes)

    def forward(self, images):
        maps = functional.adaptive_max_pool2d(self.conv(images).relu(), 4)
        return self.fc(maps.view(len(maps), -1))


def poly_loss(logits, targets, epsilon=1.0):
    """A loss: PolyLoss (Leng et al., 2022), for class indices and for MixUp's soft targets."""
    entropy = functional.cross_entropy(logits, targets, reduction="none")
    return entropy + epsilon * (1 - torch.exp(-entropy))


class ConfidencePenalty(vgg_lab.Classifier):
    """A training step that also rewards uncertain answers (Pereyra et al., 2017)."""

    def __init__(self, beta=0.1, **arguments):
        super().__init__(**arguments)
        self.beta = beta

    def losses(self, outputs, batch):
        logits, losses = super().losses(outputs, batch)
        entropy = -(logits.softmax(1) * logits.log_softmax(1)).sum(1)
        return logits, losses - self.beta * entropy


def salt(image, share=0.02):
    """A transform: it turns a few pixels of a uint8 crop white."""
    return image.masked_fill(torch.rand(image.shape[1:]) < share, 255)


class Shapes(torch.utils.data.Dataset):
    """A Dataset: circles and squares of random places and colours."""

    classes = ("circle", "square")

    def __init__(self, count, seed):
        self.draws = torch.rand(count, 6, generator=torch.Generator().manual_seed(seed))

    def __len__(self):
        return len(self.draws)

    def __getitem__(self, index):
        left, top, side, *color = self.draws[index].tolist()
        left, top, side = 5 * left, 5 * top, 7 + 3 * side
        image, label = Image.new("RGB", (16, 16)), index % 2
        draw = ImageDraw.Draw(image)
        paint = draw.rectangle if label else draw.ellipse
        paint((left, top, left + side, top + side), tuple(int(80 + 175 * c) for c in color))
        return image, label


def adam_without_momentum(groups, lr):
    """An optimizer, made by a function from the parameter groups."""
    return torch.optim.Adam(groups, lr=lr, betas=(0.0, 0.99))


class Announce(Callback):
    """A callback. Its test hooks run too."""

    def on_test_end(self, trainer, module):
        print(f"My callback saw a test accuracy of {trainer.callback_metrics['test/top1']:.1%}.")


class RobustAccuracy(vgg_lab.Classifier):
    """A custom metric: accuracy under the FGSM attack (Goodfellow et al., 2015)."""

    def __init__(self, epsilon=8 / 255, **arguments):
        super().__init__(**arguments)
        self.epsilon = epsilon

    def validation_step(self, batch, batch_idx):  # test_step calls this too
        super().validation_step(batch, batch_idx)
        with torch.enable_grad():
            images = batch.images.clone().requires_grad_()
            loss = functional.cross_entropy(self(images), batch.labels)
            (gradient,) = torch.autograd.grad(loss, images)
        attacked = (batch.images + self.epsilon * gradient.sign()).clamp(0, 1)
        is_correct = self(attacked).argmax(1) == batch.labels
        split = "test" if self.trainer.testing else "val"
        self.log(f"{split}/robust_top1", is_correct.float().mean())
