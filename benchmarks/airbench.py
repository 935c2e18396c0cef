"""Keller Jordan's airbench94 with Muon, rewritten from its published description."""

import math

import torch
from torch import nn
from torch.nn import functional


def build_model(images):
    """Build the model, whose first layer whitens patches of the normalized `images`."""
    patches = functional.unfold(images[:5000], 2).mT.flatten(0, 1)
    eigenvalues, eigenvectors = torch.linalg.eigh(patches.T @ patches / len(patches))
    whiten = nn.Conv2d(3, 24, 2)
    weights = (eigenvectors / (eigenvalues + 5e-4).sqrt()).T.reshape(12, 3, 2, 2)
    whiten.weight = nn.Parameter(torch.cat([weights, -weights]), requires_grad=False)
    layers = [whiten, nn.GELU()]
    for in_channels, width in ((24, 64), (64, 256), (256, 256)):
        for is_first in (True, False):
            convolution = nn.Conv2d(
                in_channels if is_first else width, width, 3, padding=1, bias=False
            )
            nn.init.dirac_(convolution.weight.data[: convolution.in_channels])
            norm = nn.BatchNorm2d(width, eps=1e-12, momentum=0.4)
            norm.weight.requires_grad_(False)
            layers += [convolution, *[nn.MaxPool2d(2)] * is_first, norm, nn.GELU()]
    head = nn.Linear(256, 10, bias=False)
    head.weight.data /= head.weight.data.std()
    return nn.Sequential(*layers, nn.MaxPool2d(3), nn.Flatten(), head)


def orthogonalize(update, dtype):
    update = update.to(dtype)
    update = update / (update.norm() + 1e-7)
    for _ in range(3):
        gram = update @ update.T
        update = 3.4445 * update + (2.0315 * gram @ gram - 4.7750 * gram) @ update
    return update


@torch.no_grad()
def apply_muon_step(weight, velocity, lr, dtype, orthogonalize):
    velocity.mul_(0.6).add_(weight.grad)
    update = orthogonalize(weight.grad.add(velocity, alpha=0.6).flatten(1), dtype)
    weight.mul_(len(weight) ** 0.5 / weight.norm()).sub_(update.view(weight.shape), alpha=lr)


def iterate_training_steps(model, images, labels, crop, hardware, epochs=8, batch_size=2000):
    """Train `model`, and yield after each step. `crop` shifts and flips the images of a batch."""
    weights = [weight for weight in model.parameters() if weight.ndim == 4 and weight.requires_grad]
    velocities = [torch.zeros_like(weight) for weight in weights]
    norm_biases = [layer.bias for layer in model if isinstance(layer, nn.BatchNorm2d)]
    parameters_by_lr = {0.053: [model[0].bias, *norm_biases], 0.67: [model[-1].weight]}
    groups = [
        {"params": parameters, "lr": group_lr, "weight_decay": 2e-6 * batch_size / group_lr}
        for group_lr, parameters in parameters_by_lr.items()
    ]
    optimizer = torch.optim.SGD(groups, momentum=0.85, nesterov=True, fused=True)
    dtype = torch.float32 if hardware.precision == "32-true" else torch.bfloat16
    # As in the original, the model and the Newton-Schulz steps are compiled on a GPU.
    forward, compiled_orthogonalize = (
        torch.compile(function, dynamic=False, disable=not images.is_cuda)
        for function in (model, orthogonalize)
    )
    step, total_steps = 0, math.ceil(epochs * (len(images) // batch_size))
    for epoch in range(epochs):
        model[0].bias.requires_grad_(epoch < 3)
        for indices in torch.randperm(len(images), device=images.device).split(batch_size):
            with hardware.autocast():
                logits = forward(crop(indices, (indices + epoch) % 2 == 0)) / 256
                loss = functional.cross_entropy(
                    logits, labels[indices], label_smoothing=0.2, reduction="sum"
                )
            loss.backward()
            for group, lr in zip(optimizer.param_groups, parameters_by_lr, strict=True):
                group["lr"] = lr * (1 - step / total_steps)
            optimizer.step()
            for weight, velocity in zip(weights, velocities, strict=True):
                apply_muon_step(
                    weight, velocity, 0.24 * (1 - step / total_steps), dtype, compiled_orthogonalize
                )
            model.zero_grad()
            yield (step := step + 1)
