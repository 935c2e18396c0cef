"""The torch module behind each kind of layer."""

import torch
from torch import Tensor, nn

from vgg_lab.models.blocks import make_block
from vgg_lab.models.spec import Architecture, Layer


class Normalize(nn.Module):
    """Turns RGB or grey in [0, 1] into what the first convolution expects."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: list[float], std: list[float]) -> None:
        super().__init__()
        for name, values in (("mean", mean), ("std", std)):
            constant = torch.tensor(values, dtype=torch.float32, device="cpu").view(1, 3, 1, 1)
            self.register_buffer(name, constant, persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        if not images.is_floating_point():
            raise TypeError("Images must be floats in [0, 1]; divide bytes by 255.")
        return (images - self.mean) / self.std


class Whiten(nn.Conv2d):
    """A 2x2 convolution whose frozen filters decorrelate the patches."""

    fitted: Tensor

    def __init__(self, stride: int) -> None:
        padding = "same" if stride == 1 else "valid"
        super().__init__(3, 24, 2, stride, padding, padding_mode="replicate")
        self.requires_grad_(False)  # the bias too, which spares the next layer half its backward
        self.register_buffer("fitted", torch.zeros(()))

    @torch.no_grad()
    def fit(self, images: Tensor) -> None:
        """Take plus and minus the scaled eigenvectors of these normalised images' patches."""
        patches = nn.functional.unfold(images.cpu().double(), 2, stride=2).mT.flatten(0, 1)
        values, vectors = torch.linalg.eigh(patches.T @ patches / len(patches))
        kernels = (vectors / (values + 5e-4).sqrt()).T.reshape(12, 3, 2, 2)
        self.weight.copy_(torch.cat([kernels, -kernels]))
        self.fitted.fill_(1)


class LocalResponseNorm(nn.Module):
    """AlexNet's, over five channels. torch's own takes longer than all of VGG11's other layers."""

    def forward(self, features: Tensor) -> Tensor:
        channels = torch.arange(features.shape[1], device=features.device)
        is_neighbor = ((channels[:, None] - channels).abs() <= 2).to(features.dtype)
        root = (
            nn.functional.conv2d(features.square(), 1e-4 * is_neighbor[:, :, None, None]) + 2
        ).rsqrt()
        return features * (root * root.sqrt())


class Concat(nn.AvgPool2d):
    """Appends an earlier layer's maps, averaged down to the same size."""

    def forward(self, features: Tensor, skip_features: Tensor) -> Tensor:  # type: ignore[override]
        return torch.cat([features, super().forward(skip_features)], dim=1)


class GlobalPool(nn.Module):
    """The mean or maximum of each channel. Adaptive pooling is not deterministic on CUDA.

    The kind "multiscale" takes the square roots of the means, so that a few strong channels do
    not drown the others, and gives each image's values a mean of 0 and a variance of 1.
    """

    def __init__(self, kind: str) -> None:
        super().__init__()
        self.kind = kind

    def forward(self, features: Tensor) -> Tensor:
        # The gradient comes back in the order of these cells, which should be the maps' own.
        if not features.is_contiguous():
            positions, axis = features.permute(0, 2, 3, 1).flatten(1, 2), 1
        else:
            positions, axis = features.flatten(2), 2
        if self.kind == "multiscale":
            means = positions.mean(axis).to(torch.promote_types(features.dtype, torch.float32))
            roots = means * (means.abs() + 1e-3).rsqrt()  # This form has a finite slope at zero.
            return nn.functional.layer_norm(roots, roots.shape[1:]).to(features.dtype)
        return positions.mean(axis) if self.kind == "avg" else positions.max(axis).values


def build_layer(layer: Layer, architecture: Architecture) -> nn.Module:
    """Return the module for a planned layer."""
    match layer.kind:
        case "conv":
            padding = layer.kernel // 2
            return nn.Conv2d(layer.inputs, layer.channels, layer.kernel, layer.stride, padding)
        case "block":
            assert layer.block is not None
            token, shape, *_ = layer.block
            return make_block(token, architecture.blocks[token], shape)[0]
        case "whiten":
            return Whiten(layer.stride)
        case "norm":
            return nn.BatchNorm2d(layer.channels)
        case "activation" if architecture.activation == "relu":
            return nn.ReLU(inplace=True)
        case "activation":
            return nn.GELU() if architecture.activation == "gelu" else nn.SiLU()
        case "pool":
            return nn.MaxPool2d(2)
        case "lrn":
            return LocalResponseNorm()
        case "concat":
            return Concat(layer.kernel)
        case "flatten":
            return nn.Flatten()
        case "linear":
            return nn.Linear(layer.inputs, layer.channels)
        case "dropout":
            return nn.Dropout(architecture.dropout)
        case _:
            return GlobalPool(layer.kind)
